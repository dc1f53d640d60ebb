"""The manual is true: its snippets run, its pictures show today's output, and its links and pointers lead somewhere.

Each snippet runs in an empty repository. Those of the guide build on each other, so they run in order, in a terminal.
"""

import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.policy import PolicySource
from tests.support import git

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs/guide.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def snippets(*languages):
    for page in PAGES:
        text = page.read_text()
        for fence in FENCE.finditer(text):
            if fence[1] in languages and (page, fence[1]) != (GUIDE, "bash"):
                yield pytest.param(fence[1], fence[2], id=f"{page.name}:{text.count(chr(10), 0, fence.start()) + 1}")


@pytest.mark.parametrize(("language", "code"), list(snippets("python", "bash")))
def test_a_snippet_runs(language, code, workspace, tmp_path):
    git(workspace, "init", "--quiet")
    (tmp_path / "home").mkdir()
    path = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"
    kept = {name: value for name, value in os.environ.items() if name.startswith(("XDG_", "DOCKER_"))}
    done = subprocess.run(
        [sys.executable, "-c", code] if language == "python" else ["bash", "-euo", "pipefail", "-c", code],
        cwd=workspace,
        env={**kept, "PATH": path, "HOME": str(tmp_path / "home"), "LANG": "C.UTF-8"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("language", "code"), list(snippets("yaml")))
def test_a_policy_loads(language, code, workspace):
    (workspace / "policy.yaml").write_text(code)
    default = PolicySource(workspace).current()
    assert PolicySource(workspace, workspace / "policy.yaml").current().digest != default.digest


def test_the_guide_works_in_a_terminal_and_looks_like_its_pictures(tmp_path):
    def pictures(folder):
        """Ids and times differ from run to run."""
        varying = r"\b[0-9a-f]{12,16}\b|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
        return {file.name: re.sub(varying, "", file.read_text()) for file in folder.glob("*.svg")}

    done = subprocess.run([sys.executable, ROOT / "scripts/pictures", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert pictures(tmp_path) == pictures(ROOT / "docs/pictures"), "Run scripts/pictures, and look at the result."


def leads_somewhere(file, anchor):
    if not anchor or not file.exists():
        return file.exists()
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", file.read_text()), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = FENCE.sub("", page.read_text())
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text)
    assert [link for link in links if not leads_somewhere(page.parent / (link[0] or page.name), link[1])] == []
    paths = re.findall(r"`((?:sandbox|tests|scripts|examples|benchmarks|fuzz)/[\w./-]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_source_names_only_pages_that_exist():
    files = [*ROOT.glob("sandbox/**/*.py"), *ROOT.glob("examples/*.py"), *ROOT.glob("policies/*.*")]
    pointers = [found for file in files for found in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", file.read_text())]
    assert [pointer for pointer in pointers if not leads_somewhere(ROOT / pointer[0], pointer[1])] == []


def test_dotted_names_can_be_imported():
    for page in PAGES:
        for name in re.findall(r"`(sandbox\.(?:integrations|shell|text)[\w.]*)", page.read_text()):
            pkgutil.resolve_name(name)
