"""Every snippet in the README and the manual runs, each in an empty repository, and every link leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.policy import PolicySource

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def snippets(*languages):
    for page in PAGES:
        text = page.read_text()
        for fence in FENCE.finditer(text):
            if fence[1] in languages:
                yield pytest.param(fence[1], fence[2], id=f"{page.name}:{text.count(chr(10), 0, fence.start()) + 1}")


@pytest.mark.parametrize(("language", "code"), list(snippets("python", "bash")))
def test_a_snippet_runs(language, code, workspace, tmp_path):
    subprocess.run(["git", "init", "--quiet"], cwd=workspace, check=True)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", FENCE.sub("", page.read_text())):
        file = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor and file.exists() else []
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        if not file.exists() or (anchor and anchor not in anchors):
            broken.append(f"{target}#{anchor}")
    assert broken == []
