import os
from dataclasses import replace

import pytest

from sandbox.audit import AuditLog, database
from sandbox.audit.query.filters import Filter
from sandbox.audit.query.logs import Log, Logs
from sandbox.audit.verify import verify
from sandbox.model import Action, Call, Effect, Lane, Part, Result, Status, Verdict
from sandbox.policy import PolicySource
from sandbox.workspace.repository import Repository


class CallRecorder:
    """Writes calls as the pipeline does, with verdicts and results of the test's choosing."""

    def __init__(self, workspace):
        self.workspace = str(workspace)
        self.policy = PolicySource(workspace).current()
        self.log = AuditLog(Repository(self.workspace))
        self.path = database.log_path(self.workspace)

    def begin(self, command="echo hi", *, tool="bash", args=None, action="allow", rule=None, durable=False, **call):
        effect, lane = (Effect.READ_ONLY, Lane.READ) if action == "allow" else (Effect.MUTATING, Lane.WRITE)
        reason = f"Because of `{command[:200]}`."
        parts = (Part(command, effect, Action(action or "deny"), reason, rule),)
        verdict = Verdict(effect, Action(action), reason, rule, parts, lane) if action else None
        made = Call(os.urandom(6).hex(), tool, {"command": command} if args is None else args, self.workspace)
        made = replace(made, **call)
        self.log.begin(made, verdict, self.policy)
        if durable:
            self.log.sync()
        return made.id

    def finish(self, call_id, status="ok", output="hi\n", touched=None, lane=Lane.READ, **result):
        self.log.finish(Result(Status(status), output, id=call_id, lane=lane, **result), touched)
        return call_id

    def call(self, command="echo hi", result=None, **begin):
        return self.finish(self.begin(command, **begin), **result or {})

    def entries(self, **wanted):
        with Logs.of(self.workspace) as logs:
            return list(logs.entries(Filter(**wanted)))

    def problems(self, *anchors):
        with Log(self.path) as log:
            return [problem.text for problem in verify(log, anchors).problems]

    def stored(self):
        """Every byte that the log has put on disk."""
        return b"".join(path.read_bytes() for path in self.path.parent.glob("audit.db*") if path.is_file())


@pytest.fixture
def recorders():
    made = []

    def make(workspace):
        os.makedirs(workspace, exist_ok=True)
        made.append(CallRecorder(workspace))
        return made[-1]

    yield make
    for each in made:
        each.log.close()


@pytest.fixture
def recorder(recorders, workspace):
    return recorders(workspace)
