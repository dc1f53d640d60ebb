"""`@tool`: a user's own function as a tool. Its Python runs on the host, behind the same policy and audit."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_args, get_origin, overload

from pydantic import BaseModel, Field, create_model
from pydantic_core import to_json, to_jsonable_python

from sandbox.cancel import await_value
from sandbox.errors import SetupError, ToolError
from sandbox.model import Effect, Image
from sandbox.policy import Intent, PolicyContext
from sandbox.tools.base import Outcome, Tool, ToolArguments, ToolContext

P = ParamSpec("P")
R = TypeVar("R")

NeedsApproval = bool | Callable[[Mapping[str, Any]], bool]

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class FunctionTool(Tool[BaseModel], Generic[P, R]):
    """What `@tool` makes. Calling it calls the plain function, with no policy and no audit."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None,
        read_only: bool,
        needs_approval: NeedsApproval,
        concurrent: bool,
        max_result: int,
    ) -> None:
        self.name = name or function.__name__
        if not _NAME.fullmatch(self.name):
            raise SetupError(f"{self.name!r} cannot name a tool. Use up to 64 letters, digits, _ and -.")
        self.description, described = _docstring(function)
        self.effect = Effect.READ_ONLY if read_only else Effect.MUTATING
        self.concurrent = read_only and concurrent
        self.max_result = max_result
        self._function: Callable[..., R] = function
        self._needs_approval = needs_approval
        self._parameters = list(inspect.signature(function, eval_str=True).parameters.values())
        # Aliases let a parameter have any name, also one that BaseModel uses (`json`, `schema`, `copy`).
        fields: dict[str, Any] = {
            f"p{index}": _field(self.name, parameter, described.get(parameter.name))
            for index, parameter in enumerate(self._parameters)
        }
        self.arguments = create_model(self.name, __base__=ToolArguments, **fields)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def intent(self, args: BaseModel, policy_context: PolicyContext) -> Intent:
        needs = self._needs_approval
        return Intent(
            self.name,
            self.effect,
            on_host=True,
            needs_approval=bool(needs(self._values(args))) if callable(needs) else needs,
        )

    def run(self, args: BaseModel, context: ToolContext) -> Outcome:
        try:
            value: object = await_value(self._function(**self._values(args)), context.loop, context.cancel)
            if isinstance(value, Image):
                return Outcome(f"An image ({value.mime_type}).", images=(value,))
            plain = to_jsonable_python(value, fallback=repr, bytes_mode="base64")
        except ToolError:
            raise
        except Exception as error:
            raise ToolError(f"{self.name} failed: {type(error).__name__}: {error}") from error
        if value is None:
            return Outcome("Done.", data={"result": None})
        return Outcome(value if isinstance(value, str) else to_json(plain).decode(), data={"result": plain})

    def _values(self, args: BaseModel) -> dict[str, Any]:
        return {parameter.name: value for parameter, (_, value) in zip(self._parameters, args, strict=True)}


@overload
def tool(function: Callable[P, R], /) -> FunctionTool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = ...,
    read_only: bool = ...,
    needs_approval: NeedsApproval = ...,
    concurrent: bool = ...,
    max_result: int = ...,
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    read_only: bool = False,
    needs_approval: NeedsApproval = False,
    concurrent: bool = True,
    max_result: int = Tool.max_result,
) -> Any:
    """Make a tool of a sync or async function, from its signature, `Annotated` descriptions and docstring.

    `read_only` is your word that the function changes nothing: no kernel checks it. Such a tool runs with no
    prompt, and beside other reads unless `concurrent` is false. Any other tool asks, unless a rule allows it.
    `needs_approval`, or a function of the arguments that returns true, asks even then.
    """

    def make(function: Callable[..., Any]) -> FunctionTool[..., Any]:
        return FunctionTool(function, name, read_only, needs_approval, concurrent, max_result)

    return make if function is None else make(function)


def _docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description of the function, and of each parameter that its docstring lists."""
    from docstring_parser import parse

    parsed = parse(inspect.getdoc(function) or "")
    described = {param.arg_name: param.description for param in parsed.params if param.description}
    return (parsed.description or "").strip(), described


def _field(tool_name: str, parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise SetupError(f"{tool_name}: a model passes arguments by name, so {parameter} cannot be a parameter.")
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    if get_origin(hint) is Annotated:
        description = next((extra for extra in get_args(hint)[1:] if isinstance(extra, str)), description)
    described: dict[str, Any] = {"description": description} if description else {}
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[hint, Field(alias=parameter.name, **described)], default
