import os

import pytest

from sandbox.workspace.door import Workspace
from sandbox.workspace.mounts.toolchain import mounted_under
from sandbox.workspace.policy_context import policy_context
from sandbox.workspace.repository import Repository


def test_a_context_made_with_no_sandbox_knows_all_about_git(repo, host):
    host("git config alias.p push; git config core.hooksPath checks; mkdir sub; echo two > a.txt")
    context = policy_context(Repository(str(repo)))
    assert context.git_root(f"{repo}/sub") == str(repo)
    assert context.git_aliases([f"{repo}/sub"]) == (("p", "push"),)
    assert context.rewrites(str(repo), ()) == (f"{repo}/a.txt",)
    assert context.host_runs(f"{repo}/checks/pre-commit") and not context.host_runs(f"{repo}/a.txt")


@pytest.mark.parametrize("rules", ["", "image: example.com/tools"])
def test_it_knows_the_same_toolchain_as_a_sandbox(workspace, home, policy_for, monkeypatch, rules):
    program = home / "tool/bin/tool"
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    policy, paths = policy_for(workspace, rules), [str(program), str(home / ".gitconfig")]
    door = Workspace(str(workspace), policy, "docker")
    try:
        in_a_sandbox = list(map(door.mounts.shows, paths))
    finally:
        door.close()
    assert list(map(mounted_under(policy), paths)) == in_a_sandbox == [not rules, False]
