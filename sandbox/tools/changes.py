"""changes: the tool with which a model sees and takes back what its own calls changed. The pipeline carries it out."""

from typing import Literal

from pydantic import Field

from sandbox.model import Effect
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import BaseTool, ToolArguments


class ChangesArguments(ToolArguments):
    action: Literal["list", "diff", "undo", "rewind"] = Field(
        "list",
        description="list: your calls that changed files, and the checkpoints. diff: your net changes since id. "
        "undo: take back the one call id. rewind: take back all your calls since id.",
    )
    id: str | None = Field(
        None,
        description="A checkpoint or a call from the list. A call counts as part of what follows it. "
        "By default your first call, or for undo your last.",
    )

    @property
    def takes_back(self) -> bool:
        return self.action in ("undo", "rewind")


class ChangesTool(BaseTool[ChangesArguments]):
    name = "changes"
    description = (
        "See or take back what your own calls changed in the workspace, including through bash and in git. "
        "Prefer it to git checkout, reset or stash for going back: it keeps the user's own edits."
    )
    arguments = ChangesArguments
    effect = Effect.MUTATING

    def intent(self, args: ChangesArguments, policy_context: PolicyContext) -> Intent:
        return Intent(self.name, Effect.MUTATING if args.takes_back else Effect.READ_ONLY)
