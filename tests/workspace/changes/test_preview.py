"""Previews from end to end, on each backend."""

import os
import random
import shlex
import subprocess
import sys

import pytest

from sandbox import Sandbox
from sandbox.errors import AuditError
from tests.support import GUEST, Person, bash
from tests.workspace.changes.overlays import policy_file, sh, snapshot, summary

NAMES = ["a", "b", "c", "d", "sp ace", "-dash", "new\nline", "é", "\udcff", ".wh.a", "q'\"$x", "back\\slash", "*"]
COMMIT = "git init -q; git add -A; git -c user.name=t -c user.email=t@example.com commit -qm first"


def quoted(path):
    return "$'./" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(path)) + "'"


def random_script(rng, folder, steps):
    """Operations that make sense one after the other. Each is run in `folder`, which so ends up as it should."""
    lines = []
    while len(lines) < steps:
        tree = snapshot(folder)
        files, folders = ([path for path in sorted(tree) if tree[path][0] == kind] for kind in ("file", "folder"))
        fresh = os.path.join(rng.choice(folders), rng.choice(NAMES))
        if fresh in tree:
            continue
        new, word = quoted(fresh), rng.randrange(4)
        choices = [f"echo {word} > {new}", f"mkdir {new}", f"mkdir {new} && echo {word} > {new}/a"]
        choices.append(f"ln -s {rng.choice(['a', '..', '/nowhere', 'b/c'])} {new}")
        if files:
            file = quoted(rng.choice(files))
            choices += [f"echo {word} > {file}", f"echo {word} >> {file}", f"mv {file} {new}", f"cp -p {file} {new}"]
            choices += [f"chmod {rng.choice(['600', '755', '644'])} {file}", f"rm {file} && mkdir {file}"]
            choices.append(f"rm {file} && ln -s b {file}")
        if folders[1:]:
            path = rng.choice(folders[1:])
            old = quoted(path)
            choices += [f"rm -r {old} && mkdir {old} && echo {word} > {old}/a", f"rm -r {old} && echo {word} > {old}"]
            choices.append(f"chmod {rng.choice(['700', '775', '1777'])} {old}")
            choices += [] if fresh.startswith(path + "/") else [f"mv {old} {new}"] * 3
        if len(tree) > 1:
            choices.append(f"rm -r {quoted(rng.choice(sorted(tree)[1:]))}")
        lines.append(rng.choice(choices))
        sh(folder, lines[-1])
    return "set -e; umask 022\n" + "\n".join(lines)


def test_accepting_equals_running_directly_and_declining_or_undoing_equals_nothing(workspace, tmp_path, backend):
    rng = random.Random(int(os.environ.get("SEED", 1)))
    twin = tmp_path / "twin"
    twin.mkdir()
    sh(workspace, random_script(rng, twin, 40))
    approver = Person(True)
    with Sandbox(workspace, approver=approver, backend=backend) as box:
        for _ in range(int(os.environ.get("ROUNDS", 3))):
            before = snapshot(workspace, times=True)
            script = random_script(rng, twin, 15)
            command = f"echo {shlex.quote(script)} | bash"
            approver.answers = [False]
            assert bash(box, command).status == "denied", script
            assert snapshot(workspace, times=True) == before, script
            approver.answers = [True]
            result = bash(box, command)
            assert (result.status, result.applied, result.lane) == ("ok", True, "preview"), result.output
            assert snapshot(workspace) == snapshot(twin), script
            assert box.undo().status == "ok", script
            assert snapshot(workspace, times=True) == before, script
            sh(workspace, script)


def test_what_was_shown_is_applied_without_running_again(workspace, backend):
    approver = Person(True)
    with Sandbox(workspace, approver=approver, backend=backend) as box:
        result = bash(box, "echo run >> /tmp/runs; head -c 20 /dev/urandom | base64 > f; exit 3")
        (request,) = approver.asked
        assert request.exit_code == result.exit_code == 3
        assert request.changes[0].diff == "@@ -0,0 +1 @@\n+" + (workspace / "f").read_text()
        assert bash(box, "cat /tmp/runs").stdout == "run\n"


def test_an_undo_that_cannot_be_recorded_is_an_error_and_changes_nothing(workspace, monkeypatch):
    def full(*_):
        raise AuditError("The disk is full.")

    with Sandbox(workspace, approver=Person(True), backend="bubblewrap") as box:
        bash(box, "touch f")
        monkeypatch.setattr(type(box._services.audit), "begin", full)
        result = box.undo()
    assert (result.status, result.output, os.listdir(workspace)) == ("error", "The disk is full.", ["f"])


def test_edit_rules_decide_without_a_prompt_but_never_after_a_timeout(workspace):
    rules = "allow: [{edit: docs/**}]\ndeny: [{edit: '*.lock', reason: Use the package manager.}]"
    approver = Person(False)
    with Sandbox(workspace, policy_file(workspace, rules), approver=approver, backend="bubblewrap") as box:
        assert bash(box, "mkdir docs; echo a > docs/a").applied
        denied = bash(box, "python3 -c \"open('docs/b', 'w'); open('x.' + 'lock', 'w')\"")
        assert (denied.status, "Use the package manager." in denied.output) == ("denied", True)
        assert approver.asked == []
        assert bash(box, "echo c > docs/c; sleep 30", timeout=1).status == "timeout"
        assert summary(approver.asked[0].changes) == ["created docs/c"]
    assert snapshot(workspace).keys() == {"", "docs", "docs/a"}


def test_the_lane_is_free_while_changes_wait_and_a_host_edit_then_is_a_conflict(workspace):
    (workspace / "f").write_text("old\n")

    def meanwhile(request):
        assert bash(box, "python3 -c \"print(open('f').read(), end='')\"").stdout == "old\n"
        (workspace / "f").write_text("host\n")
        return True

    with Sandbox(workspace, approver=meanwhile, backend="bubblewrap") as box:
        result = bash(box, "echo new > f; touch g")
    assert (result.applied, "Nothing was applied: f changed" in result.output) == (False, True)
    assert (os.listdir(workspace), (workspace / "f").read_text()) == (["f"], "host\n")


@pytest.mark.parametrize("host", ["echo host >> d/f", "rm d/f"])
def test_a_host_edit_while_the_command_runs_is_a_conflict_and_asks_nobody(workspace, host):
    sh(workspace, "mkdir d; echo old > d/f; touch d/go")
    approver = Person(True)
    command = "sed -i s/old/new/ d/f; echo edited; until test -s d/go; do sleep 0.02; done"
    with Sandbox(workspace, approver=approver, backend="bubblewrap") as box:
        result = box.call(
            "bash", {"command": command}, on_output=lambda *_: sh(workspace, f"test -s d/go || {host}; echo > d/go")
        )
    assert "Nothing was applied: d/f changed" in result.output
    assert approver.asked == []


def test_a_hidden_file_is_neither_read_nor_moved_nor_lost(workspace, backend):
    sh(workspace, "mkdir conf; echo marker > conf/.env; echo plain > conf/plain")
    approver = Person(True)
    with Sandbox(workspace, approver=approver, backend=backend) as box:
        for action in ("os.system('cat conf/.e* > copy')", "os.rename('conf', 'moved')", "shutil.rmtree('conf', True)"):
            result = bash(box, f'python3 -c "import os, shutil; {action}"')
            assert "marker" not in repr(result)
    assert [path for path, facts in snapshot(workspace).items() if b"marker\n" in facts] == ["conf/.env"]


def test_moving_a_folder_shows_nothing_that_a_mask_in_it_covers(workspace, backend):
    sh(workspace, "mkdir conf; echo marker > conf/plain-name; ln -s conf/plain-name .env")
    with Sandbox(workspace, approver=Person(True), backend=backend) as box:
        assert "marker" not in bash(box, "cat conf/*").output
        assert "marker" not in repr(bash(box, "mv conf moved"))
    assert (workspace / ".env").read_text() == "marker\n"


def test_renaming_a_folder_works_or_the_result_says_why_not(workspace, backend):
    sh(workspace, "mkdir -p a/sub b; echo 1 > a/sub/f; echo 2 > a/g")
    script = "import os; os.rename('a', 'z'); os.rename('z/sub', 'b/sub'); os.remove('z/g'); open('b/sub/h', 'w')"
    with Sandbox(workspace, approver=Person(True), backend=backend) as box:
        result = bash(box, f'python3 -c "{script}" 2>/dev/null')
    if backend == "docker" and os.geteuid() == 0 and not GUEST:
        assert snapshot(workspace).keys() == {"", "z", "b", "b/sub", "b/sub/f", "b/sub/h"}
        assert (workspace / "b/sub/f").read_text() == "1\n"
    else:
        assert "rename() fails on a folder" in result.output


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    download = ["download", "-q", "--no-deps", "--no-binary", "inflection", "inflection==0.5.1"]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=folder, check=True)
    (archive,) = folder.iterdir()
    return archive


def test_fixing_a_real_project_takes_one_prompt_that_shows_the_diff(sdist, tmp_path, backend):
    subprocess.run(["tar", "--no-same-owner", "-xf", sdist], cwd=tmp_path, check=True)
    project, module = tmp_path / "inflection-0.5.1", "inflection/__init__.py"
    sh(project, f"""sed -i "s/replace('_', '-')/replace('_', '+')/" {module}; {COMMIT}; touch setup.py""")
    variables = f"PATH: '{sys.prefix}/bin:/usr/bin:/bin', PYTEST_DISABLE_PLUGIN_AUTOLOAD: '1'"
    tools = f"mounts: [{sys.prefix}]\nenv: {{{variables}}}"
    approver = Person(True)
    with Sandbox(project, policy_file(project, tools), approver=approver, backend=backend) as box:
        assert "inflection" in bash(box, "ls; git log --oneline; grep -rn 'def dasherize' . | head").output
        failing = bash(box, "pytest -q 2>&1 | tail -5; git status --short; git diff")
        assert " failed" in failing.output
        scratch = "cat > /tmp/try.py <<'EOF'\nimport inflection\nprint(inflection.dasherize('a_b'))\nEOF\n"
        assert bash(box, scratch + "PYTHONPATH=. python /tmp/try.py").stdout == "a+b\n"
        assert approver.asked == []
        assert bash(box, f"""sed -i "s/replace('_', '+')/replace('_', '-')/" {module}""").applied
        passing = bash(box, "pytest -q; git status")
        assert " passed" in passing.output
        assert " failed" not in passing.output
    ((change,),) = (request.changes for request in approver.asked)
    assert change.path == module
    assert "-    return word.replace('_', '+')\n+    return word.replace('_', '-')\n" in change.diff
