from textwrap import dedent

import pytest

from sandbox import places
from sandbox.model import Change, ChangeKind, Effect
from sandbox.policy import Intent, PolicyContext, PolicySource, workspace_file
from sandbox.policy.layers import Loader, record_trust, trust_record
from sandbox.workspace.policy_context import resolver
from sandbox.workspace.repository import Repository


class PolicyProject:
    """A workspace, a home folder, and a policy given inline."""

    def __init__(self, workspace, home):
        self.folder, self.workspace, self.home = workspace, str(workspace), str(home)
        self.tracked = set()
        self.can_preview = True
        self.facts = {}
        self.source = PolicySource(workspace)

    def use(self, text):
        """As `--policy`."""
        self.file = self.folder.parent / "chosen.yaml"
        self.file.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        return self.choose(self.file)

    def choose(self, policy):
        self.source = PolicySource(self.workspace, policy)
        return self

    def layer(self, name, text):
        path = {
            "system": places.system_config_dirs()[0] / "policy.yaml",
            "user": places.config_dir() / "policy.yaml",
            "workspace": workspace_file(self.workspace),
        }[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"))
        return path

    def trust(self):
        record_trust(self.workspace, trust_record(Loader(self.workspace).workspace_chain()))

    @property
    def policy(self):
        return self.source.current()

    @property
    def context(self):
        resolve, repository = resolver(self.workspace), Repository(self.workspace)
        return PolicyContext(
            self.workspace,
            self.workspace,
            self.home,
            self.can_preview,
            resolve,
            self.tracked.__contains__,
            **{"git_root": repository.root_of, "git_aliases": repository.aliases} | self.facts,
        )

    def path(self, name):
        return self.home + name[1:] if name.startswith("~") else str(self.folder / name)

    def bash(self, command, **more):
        return self.policy.judge(Intent("bash", Effect.UNKNOWN, command, **more), self.context)

    def read(self, name):
        return self.policy.judge(Intent("read_file", Effect.READ_ONLY, reads=(self.path(name),)), self.context)

    def edit(self, name):
        return self.policy.judge(Intent("write_file", Effect.MUTATING, edits=(self.path(name),)), self.context)

    def tool(self, name, effect=Effect.MUTATING, **more):
        return self.policy.judge(Intent(name, effect, on_host=True, **more), self.context)

    def changes(self, *changes):
        made = [Change(change, ChangeKind.CREATED) if isinstance(change, str) else change for change in changes]
        return self.policy.judge_changes(made, self.context)

    def hidden(self, name, folder=False):
        return self.policy.hidden(self.path(name), self.context, folder) is not None

    def protected(self, name, folder=False):
        return self.policy.protected(self.path(name), folder) is not None


@pytest.fixture
def project(workspace, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    return PolicyProject(workspace, home)
