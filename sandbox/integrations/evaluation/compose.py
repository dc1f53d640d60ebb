"""What a task asks of its container, read from a Dockerfile or from a compose file with one service.

The models below are the whole of what is honoured. Any other key is refused by name.
"""

from __future__ import annotations

import os
import platform
import re
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from sandbox.errors import SetupError
from sandbox.integrations.evaluation.dockerfile import Build
from sandbox.integrations.extras import extra
from sandbox.policy.schema import Size, parse_duration

COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
KEEP_RUNNING = ("tail", "-f", "/dev/null")
"""The command that a container gets when it only has to stay up."""

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_IDLE = re.compile(r"((/usr)?(/bin/)?(ba)?sh -c )?(tail -f /dev/null|sleep infinity)|(/usr)?(/bin/)?(bash|sh|python3)")
_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{(\w+)(?:(:?)([-?+])((?:[^{}]|\{[^{}]*\})*))?\}|(\{))")


@dataclass(frozen=True, slots=True)
class Healthcheck:
    command: tuple[str, ...]
    interval: float
    timeout: float
    start_period: float
    retries: int


@dataclass(frozen=True, slots=True)
class TaskContainer:
    """With neither `image` nor `build`, it has the host's toolchain."""

    source: str = ""
    """The file or folder that it was read from."""
    service: str = ""
    image: str | None = None
    build: Build | None = None
    prebuilt: bool = False
    """Whether `image` stands for the build, where it exists. To compose, it only names what the build makes."""
    workdir: str | None = None
    user: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    """None, here and for `entrypoint`, leaves it to the image."""
    healthcheck: Healthcheck | None = None
    limits: Mapping[str, float] = field(default_factory=dict)
    """By their names in a policy."""
    hosts: tuple[str, ...] | None = None
    """The only hosts that it may reach, of those that the policy allows. None leaves it to the policy."""
    architecture: str | None = None

    def main_process(self, entrypoint: tuple[str, ...], command: tuple[str, ...]) -> tuple[str, ...]:
        """What Docker would start, given the image's own two. Nothing, if that only keeps a container up."""
        if self.entrypoint is not None:
            entrypoint, command = self.entrypoint, ()
        words = (*entrypoint, *(command if self.command is None else self.command))
        return () if _IDLE.fullmatch(" ".join(words)) else words


def this_architecture() -> str:
    return _ARCHITECTURES.get(platform.machine(), platform.machine())


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _variables(value: object) -> object:
    """`NAME=value` lines or a mapping. A name alone takes its value from the environment."""
    if isinstance(value, list):
        return {name: text if equals else None for name, equals, text in (str(each).partition("=") for each in value)}
    if isinstance(value, dict):
        return {name: str(each).lower() if isinstance(each, bool) else each for name, each in value.items()}
    return value


def _seconds(value: object) -> float:
    return 0.0 if str(value) in ("0", "0s") else parse_duration(value)


def _size(value: object) -> object:
    """To compose, `gb` is a power of 1024."""
    return re.sub(r"(?<=[kmgt])b$", "", value.lower()) if isinstance(value, str) else value


_Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
_Variables = Annotated[dict[str, str | None], BeforeValidator(_variables)]
_Seconds = Annotated[float, BeforeValidator(_seconds)]
# A limit of 0, or of a variable that is not set, is no limit.
_Size = Annotated[Size | None, BeforeValidator(lambda value: _size(value) or None)]
_Cpus = Annotated[float | None, BeforeValidator(lambda value: value or None)]


class _ComposeSection(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_extensions(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None and not str(key).startswith("x-")}


class _BuildSection(_ComposeSection):
    context: str = "."
    dockerfile: str = "Dockerfile"
    args: _Variables = {}
    target: str | None = None
    network: str | None = None


class _HealthcheckSection(_ComposeSection):
    test: tuple[str, ...] | str = ()
    interval: _Seconds = 30
    timeout: _Seconds = 30
    start_period: _Seconds = 0
    start_interval: _Seconds = 0
    retries: int = 3
    disable: bool = False

    def parsed(self) -> Healthcheck | None:
        kind, *words = ("CMD-SHELL", self.test) if isinstance(self.test, str) else self.test or ("",)
        if self.disable or kind == "NONE":
            return None
        if kind not in ("CMD", "CMD-SHELL") or not words:
            raise ValueError("healthcheck.test must be a string, or a list that starts with CMD or CMD-SHELL")
        command = tuple(words) if kind == "CMD" else ("/bin/sh", "-c", " ".join(words))
        return Healthcheck(command, self.interval or 30, self.timeout or 30, self.start_period, self.retries)


class _LimitsSection(_ComposeSection):
    memory: _Size = None
    cpus: _Cpus = None
    pids: int | None = None


class _ResourcesSection(_ComposeSection):
    limits: _LimitsSection | None = None


class _DeploySection(_ComposeSection):
    resources: _ResourcesSection | None = None


class _NetworkSection(_ComposeSection):
    internal: bool = False
    driver: Literal["bridge"] = "bridge"


class _Service(_ComposeSection):
    image: str | None = None
    build: _BuildSection | None = None
    platform: str | None = None
    working_dir: str | None = None
    user: str | None = None
    environment: _Variables = {}
    env_file: tuple[str, ...] | str = ()
    entrypoint: _Words | None = None
    command: _Words | None = None
    healthcheck: _HealthcheckSection | None = None
    mem_limit: _Size = None
    cpus: _Cpus = None
    pids_limit: int | None = None
    deploy: _DeploySection | None = None
    network_mode: Literal["none", "bridge"] | None = None
    networks: tuple[str, ...] = ("default",)

    # These ask for what every sandbox does anyway, or make no difference to a command in it.
    init: bool = True
    tty: bool = False
    stdin_open: bool = False
    expose: tuple[str, ...] = ()
    labels: Any = None
    container_name: str = ""
    stop_grace_period: str = ""
    stop_signal: str = ""
    pull_policy: Literal["never", "missing", "if_not_present", "build"] = "never"
    restart: Literal["no", False] = "no"
    privileged: Literal[False] = False
    read_only: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _expand_build(cls, data: object) -> object:
        if isinstance(data, dict) and isinstance(data.get("build"), str):
            return {**data, "build": {"context": data["build"]}}
        return data


class _File(_ComposeSection):
    services: dict[str, _Service]
    networks: dict[str, _NetworkSection | None] = {}
    version: str = ""
    name: str = ""


def from_path(path: Path) -> TaskContainer:
    """A Dockerfile, a compose file, or the folder of an Inspect or Harbor task that has one."""
    if not path.is_dir():
        return from_compose_file(path) if path.suffix in (".yaml", ".yml") else from_dockerfile(path)
    if (path / "task.toml").is_file():
        try:
            image = tomllib.loads((path / "task.toml").read_text()).get("environment", {}).get("docker_image")
        except ValueError as error:
            raise SetupError(f"Cannot read {path / 'task.toml'}: {error}") from None
        return from_harbor_folder(path / "environment", os.environ, image)
    for name in (*COMPOSE_FILES, "Dockerfile"):
        if (path / name).is_file():
            return from_path(path / name)
    raise SetupError(f"{path} has no Dockerfile, compose file or task.toml.")


def from_harbor_folder(folder: Path, variables: Mapping[str, str], image: str | None = None) -> TaskContainer:
    """A task's `environment`, whose compose file only adds to a service `main` that Harbor makes itself."""
    main: dict[str, object] = {"command": KEEP_RUNNING, "image": image}
    main |= {"build": "."} if (folder / "Dockerfile").is_file() else {}
    file, data = folder / "docker-compose.yaml", {}
    if file.is_file():
        data = _yaml(file)
    services = data.get("services") or {}
    data["services"] = {**services, "main": main | (services.get("main") or {})}
    known = {**_dotenv(folder), **variables, "CONTEXT_DIR": str(folder.absolute()), "PREBUILT_IMAGE_NAME": image or ""}
    container = from_compose(data, folder.absolute(), known, str(file if file.is_file() else folder))
    return replace(container, source=str(folder.parent), prebuilt=image is not None)


def from_dockerfile(path: Path) -> TaskContainer:
    """Its folder is the build's context."""
    return TaskContainer(source=str(path), build=Build(path.absolute(), path.absolute().parent), command=KEEP_RUNNING)


def from_compose_file(path: Path, variables: Mapping[str, str] | None = None) -> TaskContainer:
    """`${NAME}` comes from `variables`, the environment or a `.env` beside the file, in that order."""
    folder = path.absolute().parent
    return from_compose(_yaml(path), folder, {**_dotenv(folder), **os.environ, **(variables or {})}, str(path))


def _yaml(path: Path) -> dict[str, Any]:
    try:
        data = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("services", {}), dict):
        raise SetupError(f"{path} is not a compose file, which has a mapping of `services`.")
    return data


def _dotenv(folder: Path) -> dict[str, str]:
    return _env_file(folder / ".env") if (folder / ".env").is_file() else {}


def from_compose(data: Mapping[str, Any], folder: Path, variables: Mapping[str, str], source: str) -> TaskContainer:
    """A compose file's content, whose paths are from `folder`. Errors call it `source`."""
    try:
        if len(services := data.get("services") or {}) != 1:
            raise ValueError(f"a sandbox runs one service, and it has {', '.join(map(str, services)) or 'none'}")
        return _container(_File.model_validate(_interpolated(data, variables)), folder, variables, source)
    except ValidationError as error:
        raise SetupError(f"{source} cannot run in a sandbox: {'; '.join(map(_refusal, error.errors()))}.") from None
    except (ValueError, OSError) as error:
        raise SetupError(f"{source} cannot run in a sandbox: {error}.") from None


def _refusal(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"{key} is not supported"
    if error["type"] == "literal_error":
        return f"{key}: {error['input']} is not supported"
    return f"{key}: {error['msg'].removeprefix('Value error, ')}"


def _container(file: _File, folder: Path, variables: Mapping[str, str], source: str) -> TaskContainer:
    def filled(given: Mapping[str, str | None]) -> dict[str, str]:
        values = {name: variables.get(name) if value is None else value for name, value in given.items()}
        return {name: value for name, value in values.items() if value is not None}

    [(service_name, service)] = file.services.items()
    if not (service.image or service.build):
        raise ValueError("its service has neither `image` nor `build`")
    build = None
    if section := service.build:
        context, arguments = folder / section.context, tuple(filled(section.args).items())
        build = Build(context / section.dockerfile, context, arguments, section.target, section.network)
    environment: dict[str, str] = {}
    for name in [service.env_file] if isinstance(service.env_file, str) else service.env_file:
        environment |= _env_file(folder / name)
    deployed = (service.deploy and service.deploy.resources and service.deploy.resources.limits) or _LimitsSection()
    limits = {
        "memory": deployed.memory or service.mem_limit,
        "cpus": deployed.cpus or service.cpus,
        "processes": deployed.pids or service.pids_limit,
    }
    internal = all((file.networks.get(name) or _NetworkSection()).internal for name in service.networks)
    system, architecture, *_ = f"{service.platform or 'linux'}/".split("/")
    if system != "linux":
        raise ValueError(f"platform: {service.platform} is not supported")
    return TaskContainer(
        source=source,
        service=service_name,
        image=service.image,
        build=build,
        workdir=service.working_dir,
        user=service.user,
        environment=environment | filled(service.environment),
        entrypoint=service.entrypoint,
        command=service.command,
        healthcheck=service.healthcheck.parsed() if service.healthcheck else None,
        limits={name: value for name, value in limits.items() if value and value > 0},
        hosts=() if service.network_mode == "none" or internal else None,
        architecture=_ARCHITECTURES.get(architecture, architecture) or None,
    )


def _env_file(path: Path) -> dict[str, str]:
    with extra("inspect"):  # Harbor brings it too.
        from dotenv import dotenv_values

    with path.open() as file:
        return {name: value for name, value in dotenv_values(stream=file).items() if value is not None}


def _interpolated(value: object, variables: Mapping[str, str]) -> object:
    def substitute(found: re.Match[str]) -> str:
        dollar, bare, braced, colon, operator, word, malformed = found.groups()
        if malformed:
            raise ValueError(f"cannot read the variable in {found.string!r}")
        if dollar:
            return "$"
        text = variables.get(bare or braced)
        is_set = bool(text) if colon else text is not None
        if operator == "?" and not is_set:
            raise ValueError(f"{braced} is not set: {word}")
        if operator == ("+" if is_set else "-"):
            return _VARIABLE.sub(substitute, word)
        return text or ""

    if isinstance(value, dict):
        return {key: _interpolated(each, variables) for key, each in value.items()}
    if isinstance(value, list):
        return [_interpolated(each, variables) for each in value]
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value
