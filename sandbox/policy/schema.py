"""What a policy file may say, with durations and sizes as people write them.

The descriptions of the fields become the JSON Schema that editors show.
"""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    WithJsonSchema,
    model_validator,
)

from sandbox.http_post import checked_address
from sandbox.model import Action
from sandbox.policy.command_match import split_rule
from sandbox.policy.hosts import HostPattern
from sandbox.policy.path_patterns import check_pattern

_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_BYTES = {"b": 1} | {
    letter + suffix: (1000 if suffix == "b" else 1024) ** power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "i", "ib", "b")
}
_AMOUNT = r"([0-9]{1,15}(?:\.[0-9]{1,15})?) *([a-z]*) *"
MIN_SIZE = 1 << 10


def parse_duration(value: object) -> float:
    """`90`, `90s`, `10m` or `1h30m`."""
    text = str(value).strip().lower()
    if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", text):
        text += "s"
    amounts = re.findall(_AMOUNT, text)
    if not amounts or re.sub(_AMOUNT, "", text) or any(unit not in _SECONDS for _, unit in amounts):
        raise ValueError("expected a duration, such as 90s, 10m or 2h")
    total = sum(float(number) * _SECONDS[unit] for number, unit in amounts)
    if total == 0:
        raise ValueError("a duration must be more than zero")
    return total


def byte_count(value: object) -> int:
    """`2GiB` and `2G` count in powers of 1024, and `2GB` in powers of 1000."""
    found = re.fullmatch(_AMOUNT, str(value).strip().lower())
    if not found or (found[2] or "b") not in _BYTES:
        raise ValueError("expected a size, such as 512MiB or 2GiB")
    count = int(float(found[1]) * _BYTES[found[2] or "b"])
    if count < MIN_SIZE:
        raise ValueError(f"that is only {count} bytes. Give a unit, as in 512MiB or 2GiB")
    return count


def duration_text(count: float) -> str:
    for unit in "dhms":
        if count % _SECONDS[unit] == 0:
            return f"{count / _SECONDS[unit]:.0f}{unit}"
    return f"{count:.6f}".rstrip("0") + "s"


def size_text(count: int) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if count % _BYTES[unit.lower()] == 0:
            return f"{count // _BYTES[unit.lower()]}{unit}"
    return str(count)


VERSION = 1
KINDS = ("bash", "read", "edit", "host", "tool")
SECTIONS = (Action.DENY, Action.ASK, Action.ALLOW)


def _printable(text: str) -> str:
    if "\0" in text:
        raise ValueError("text cannot hold a NUL character")
    text.encode()
    return text


def _path_pattern(text: str) -> str:
    check_pattern(text)
    return text


def _variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("expected the name of a variable, such as API_TOKEN")
    return name


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _mount(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


def _either(*schemas: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(schemas)})


_STRING, _NUMBER = {"type": "string"}, {"type": "number"}
_STRINGS = {"type": "array", "items": _STRING}

Text = Annotated[str, StringConstraints(min_length=1, max_length=4096), AfterValidator(_printable)]
PathText = Annotated[Text, AfterValidator(_path_pattern)]
Variable = Annotated[str, AfterValidator(_variable)]
Port = Annotated[int, Field(ge=1, le=65535)]
Duration = Annotated[float, BeforeValidator(parse_duration), _either(_STRING, _NUMBER)]
Size = Annotated[int, BeforeValidator(byte_count), _either(_STRING, _NUMBER)]
Answer = Literal["allow", "ask", "deny"]
Default = Literal["allow", "preview", "ask", "deny"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def data(self) -> dict[str, Any]:
        """What a file would say."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Extras(Section):
    """What the rule's command gets, and no other."""

    env: tuple[Variable, ...] = Field(default=(), description="Variables of the host.")
    files: tuple[Text, ...] = Field(default=(), description="Hidden files to reveal, read-only.")
    ports: tuple[Port, ...] = Field(default=(), description="TCP ports on the host's loopback.")
    ssh_agent: bool = Field(default=False, description="The host's SSH agent.")
    signing: bool = Field(default=False, description="Signing commits and tags with the user's key.")


class Examples(Section):
    """Commands, paths, hosts or tools that the rule is checked against whenever it is loaded."""

    match: tuple[Text, ...] = ()
    no_match: tuple[Text, ...] = ()


class Rule(Section):
    """One of `bash`, `read`, `edit`, `host` and `tool`, and what goes with it."""

    bash: Text | None = Field(default=None, description="The leading words of a command. `*` globs within a word.")
    read: Text | None = Field(default=None, description="A gitignore pattern for paths that are read.")
    edit: Text | None = Field(default=None, description="A gitignore pattern for paths that are changed.")
    host: Text | None = Field(default=None, description="A host, with or without a port. `*` globs.")
    tool: Text | None = Field(default=None, description="The name of a tool. `*` globs.")
    exact: bool = Field(default=False, description="For a `bash` rule under `allow`: no more words may follow.")
    only: tuple[Literal["network", "jobs", "write", "git"], ...] = Field(
        default=(), description="For a `bash` rule under `allow`: it answers only a call that needs no more than this."
    )
    reason: Text | None = Field(default=None, description="Shown in prompts, and to the model when it is refused.")
    except_: tuple[Text, ...] = Field(
        default=(), alias="except", description="Patterns of the same kind that it spares."
    )
    with_: Extras | None = Field(default=None, alias="with", description="What this command gets, and no other.")
    examples: Examples | None = Field(default=None, description="Checked whenever the policy is loaded.")

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    @property
    def pattern(self) -> str:
        return str(getattr(self, self.kind))

    @property
    def text(self) -> str:
        limits = ["exactly"] if self.exact else []
        if self.only:
            given = [*self.with_.files, *(f"port {port}" for port in self.with_.ports)] if self.with_ else []
            limits += [f"only {', '.join(self.only)}", *([f"with {', '.join(given)}"] if given else [])]
        return f"{self.kind}: {self.pattern}" + (f" ({'; '.join(limits)})" if limits else "")

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = [kind for kind in KINDS if getattr(self, kind) is not None]
        if not kinds:
            raise ValueError(f"a rule needs one of {', '.join(KINDS)}, with a value")
        if len(kinds) > 1:
            raise ValueError(f"this rule has both `{kinds[0]}` and `{kinds[1]}`. Start each rule with its own `- `")
        for key, value in (("exact", self.exact), ("only", self.only), ("with", self.with_)):
            if value and self.bash is None:
                raise ValueError(f"only a `bash` rule can have `{key}`")
        for pattern in (self.pattern, *self.except_):
            if not pattern.strip():
                raise ValueError("a pattern cannot be blank")
            if self.bash:
                split_rule(pattern)
            elif self.host:
                HostPattern.parse(pattern)
            elif not self.tool:
                check_pattern(pattern)
        return self


class Defaults(Section):
    """What happens where no rule decides."""

    read_only: Default | None = Field(default=None, description="For a call whose text shows that it changes nothing.")
    mutating: Default | None = Field(default=None, description="For a call whose text shows that it changes something.")
    unknown: Default | None = Field(default=None, description="For a call that runs code which cannot be seen into.")
    unclear: Default | None = Field(
        default=None, description="The least for a command that the rules cannot be checked against, such as `eval $x`."
    )
    irreversible: Answer | None = Field(
        default=None, description="The least for a call that uses the network, or a tool that acts on the host."
    )
    host: Answer | None = Field(default=None, description="For a connection to a host.")
    outside: Answer | None = Field(default=None, description="For reading a path outside the workspace.")


class LimitSettings(Section):
    timeout: Duration | None = Field(default=None, description="For a command that names none.")
    max_timeout: Duration | None = Field(default=None, description="The longest that a call may ask for.")
    memory: Size | None = Field(default=None, description="For each lane.")
    cpus: Annotated[float, Field(ge=0.01, allow_inf_nan=False)] | None = Field(
        default=None, description="For each lane."
    )
    processes: Annotated[int, Field(ge=1, le=1 << 22)] | None = Field(default=None, description="For each lane.")
    scratch: Size | None = Field(default=None, description="For the sandbox's /tmp and the lanes' home folders.")
    view: Size | None = Field(default=None, description="What one preview may write.")
    cache: Size | None = Field(default=None, description="What one workspace keeps of downloads and build caches.")


class ApprovalSettings(Section):
    timeout: Duration | None = Field(default=None, description="How long an approver has to answer.")
    expiry: Duration | None = Field(default=None, description="How long a pending request, or its answer, stays valid.")


class UndoSettings(Section):
    size: Size | None = Field(default=None, description="The most that saved copies may take up.")
    age: Duration | None = Field(default=None, description="How long saved copies are kept.")


class AuditSettings(Section):
    """An OpenTelemetry collector that gets every record. Those of several layers add up."""

    endpoint: Annotated[Text, AfterValidator(checked_address)] = Field(
        description="Its OTLP/HTTP address, such as https://collector.example.com:4318."
    )
    headers_file: Text | None = Field(default=None, description="A file of `Name: value` lines to send, such as a key.")
    ca_file: Text | None = Field(default=None, description="The certificates to trust, in place of the system's.")


class MountSetting(Section):
    path: Text
    writable: bool = Field(default=False, description="Whether the write lane may change it.")


def _variables(value: object) -> object:
    """A list names variables to pass on. A mapping gives values."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return dict.fromkeys(value)
    return value


class Document(Section):
    """A policy for sandbox."""

    model_config = ConfigDict(title="sandbox policy")

    version: int = Field(default=VERSION, ge=1, description="The version of this format.")
    extends: Annotated[tuple[Text, ...], BeforeValidator(_one_or_many), _either(_STRING, _STRINGS)] = Field(
        default=(),
        description="One or a list of: default, auto, read-only, accept-edits, ci, evaluation, task, a file's path.",
    )
    allow: tuple[Rule, ...] = Field(default=(), description="What runs at once.")
    ask: tuple[Rule, ...] = Field(default=(), description="What a person sees first. Beats `allow`.")
    deny: tuple[Rule, ...] = Field(default=(), description="What is refused. Beats `ask` and `allow`.")
    defaults: Defaults | None = None
    read_only: tuple[Text, ...] = Field(
        default=(), description="Your own commands that change nothing, as leading words."
    )
    exempt: tuple[PathText, ...] = Field(
        default=(), description="Paths that the shipped read and edit rules leave alone."
    )
    caches: tuple[PathText, ...] = Field(default=(), description="Paths whose changes a preview throws away.")
    prompts: bool | None = Field(default=None, description="If false, whatever would be asked is denied.")
    sealed: bool = Field(default=False, description="If true, the allow rules of earlier layers do not apply.")
    limits: LimitSettings | None = None
    approvals: ApprovalSettings | None = None
    undo: UndoSettings | None = None
    audit: AuditSettings | None = None
    image: Text | None = Field(default=None, description="A Docker image to use in place of the host's toolchain.")
    runtime: Text | None = Field(default=None, description="A runtime of the Docker engine, such as gVisor's runsc.")
    root: Literal["read-only", "writable"] | None = Field(
        default=None, description="`writable` gives a sandbox on an image a private root file system to change."
    )
    env: Annotated[
        dict[Variable, Annotated[str, AfterValidator(_printable)] | None],
        BeforeValidator(_variables),
        _either(_STRINGS, {"type": "object"}),
    ] = Field(
        default={}, description="Variables for every command: names to pass on from the host, or names with values."
    )
    mounts: tuple[Annotated[MountSetting, BeforeValidator(_mount, json_schema_input_type=str | MountSetting)], ...] = (
        Field(default=(), description="Paths of the host that every lane sees.")
    )
    publish: tuple[Port, ...] = Field(
        default=(), description="Ports of background jobs to publish on the host's loopback."
    )

    def rules(self, action: Action) -> tuple[Rule, ...]:
        rules: tuple[Rule, ...] = getattr(self, action)
        return rules
