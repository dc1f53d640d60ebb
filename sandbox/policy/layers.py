"""Which files make up a workspace's policy, in which order, and which of them may loosen it.

Anyone may have written the policy file in a workspace: it comes with a clone, or from the agent. So it can only tighten
until a person runs `sandbox trust`, which records a digest of it and of all that it extends, outside the workspace.
Any edit changes the digest and so withdraws the trust. Until then it cannot have a file outside the workspace opened.

The policy of a folder above the workspace applies too. `anchored` rewrites its relative paths to mean the same files.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from sandbox import places
from sandbox.errors import PolicyError
from sandbox.fs.files import Stamp, stamp, write_atomically
from sandbox.fs.paths import parents, within
from sandbox.places import host_home
from sandbox.policy.path_patterns import HOME, escape_pattern, parse_pattern
from sandbox.policy.policy_file import PolicyFile, error_at, nearest, parse, read_bytes, unquoted_error
from sandbox.policy.schema import SECTIONS, Rule

SHIPPED = ("default", "auto", "read-only", "accept-edits", "ci", "evaluation", "task")
MAX_FILES = 64
_TRUST_VERSION = 1
_ADMINISTRATORS = (0,)
_DOLLAR_OR_WORKSPACE = re.compile(r"\$\$|\$WORKSPACE\b|\$\{WORKSPACE\}")
_OUTSIDE = "leads outside the workspace, which only a trusted policy may do. Read it, then run `sandbox trust`"


@dataclass(frozen=True, slots=True)
class Layer:
    """One policy file, with what it is permitted to do."""

    file: PolicyFile
    digest: str
    shipped: bool = False
    trusted: bool = True
    """An untrusted layer can only tighten."""
    granted: bool = False
    """Whether it holds answers to prompts. Those silence a default's prompt, and never lift a default's denial."""
    quotable: bool = True
    """Whether an error may show text from it. A file that the workspace's policy chose could be a hidden one."""
    root: str = ""
    """The folder that its relative paths were written for, if that is not the workspace."""
    managed: bool = False
    """Whether it is the administrator's managed file, or one that this extends. See managed.py."""
    denied_kinds: frozenset[str] = frozenset()
    """The kinds of rule for which a managed default denies, so that no rule of this layer can lift a denial."""

    def written_for(self, root: str) -> Layer:
        return replace(self, file=anchored(self.file, root), root=root)


def workspace_file(workspace: str) -> Path:
    return Path(workspace, ".sandbox", "policy.yaml")


def enclosing_folders(workspace: str) -> list[str]:
    """The folders above a workspace that can be the top of its project, nearest first.

    The home folder's policy is for working in the home folder itself. In a folder such as /tmp, anyone can leave one.
    """
    home = os.path.realpath(host_home())
    return [folder for folder in parents(workspace) if not within(home, folder) and not _is_shared(folder)]


def _is_shared(folder: str) -> bool:
    shared = stat.S_ISVTX | stat.S_IWOTH
    return os.path.isdir(folder) and os.stat(folder).st_mode & shared == shared


def grants_file(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "grants.yaml"


def find_policy_file(name: str, folder: str) -> str:
    """The file that `extends` or `--policy` means."""
    if name in SHIPPED:
        return str(places.shipped_dir("policies") / f"{name}.yaml")
    return os.path.abspath(os.path.join(folder, os.path.expanduser(name)))


def trust_record(layers: list[Layer]) -> TrustRecord:
    """What `sandbox trust` records. It covers every file that the workspace's file extends, but for our own."""
    theirs = [layer for layer in layers if not layer.shipped]
    digest = hashlib.sha256(" ".join(layer.digest for layer in theirs).encode()).hexdigest()
    return TrustRecord(digest, [os.path.realpath(layer.file.path) for layer in theirs])


class Loader:
    """Reads the layers once. `stamps` then holds every file that it looked for, found or not, to notice changes."""

    def __init__(self, workspace: str, grants_of: str | None = None) -> None:
        self._grants_of = grants_of or workspace
        self.stamps: dict[str, Stamp | None] = {}
        self._workspace = workspace
        self._workspace_file = str(workspace_file(workspace))
        self._shipped = {find_policy_file(name, "") for name in SHIPPED}
        self._count = 0

    def layers(self, chosen: str, enclosing: bool = True) -> list[Layer]:
        """In order: the default, managed, system, user, folders above, workspace, chosen file, saved approvals."""
        base = self._with_extended(find_policy_file("default", ""), required=True)
        named = self._with_extended(chosen, required=True)
        folders = [*reversed(places.system_config_dirs()), places.config_dir()]
        stack = [layer for folder in folders for layer in self._with_extended(str(folder / "policy.yaml"))]
        if enclosing:
            stack += self._enclosing_layers()
        if not any(layer.file.path == self._workspace_file for layer in named):
            stack += self._workspace_layers()
        stack += named
        # A file that is named twice counts where it is named last. The default is under all, so naming it adds nothing.
        last = {(layer.file.path, layer.root): layer for layer in stack}
        trusted = {(layer.file.path, layer.root): layer for layer in stack if layer.trusted}
        kept = [
            layer
            for layer in stack
            if layer.file.path != base[0].file.path
            and (layer is last[layer.file.path, layer.root] or layer is trusted.get((layer.file.path, layer.root)))
        ]
        saved = [replace(layer, granted=True) for layer in self._with_extended(str(grants_file(self._grants_of)))]
        managed = [layer for layer in self._managed_layers() if layer.file.path != base[0].file.path]
        return [*base, *managed, *kept, *saved]

    def workspace_chain(self) -> list[Layer]:
        """The workspace's file and all that it extends, wherever they are, for a person who is about to trust them."""
        return self._with_extended(self._workspace_file, may_open=lambda path: True)

    def _managed_layers(self) -> list[Layer]:
        """A file that someone else could have written is an error: passing over it would drop its rules."""
        chain = self._with_extended(str(places.MANAGED_POLICY))
        for file in (layer.file.path for layer in chain if not layer.shipped):
            spellings = {file, os.path.realpath(file)}
            for path in sorted({path for one in spellings for path in (one, *parents(one))}):
                found = os.lstat(path)
                shared = found.st_mode & 0o022 and not stat.S_ISLNK(found.st_mode) and not _is_shared(path)
                # Kubernetes gives a ConfigMap's folder the mode 777, and mounts it read-only.
                if found.st_uid not in _ADMINISTRATORS or (shared and not os.statvfs(path).f_flag & os.ST_RDONLY):
                    remedy = f"Run `chown root {path}` and `chmod go-w {path}`"
                    raise error_at(file, None, f"only root may be able to change a managed policy. {remedy}")
        return [replace(layer, managed=True) for layer in chain]

    def _enclosing_layers(self) -> list[Layer]:
        """The policies of the folders above, outermost first. Only the nearest policy of all may loosen."""
        found: list[Layer] = []
        has_own = os.path.lexists(self._workspace_file)
        for folder in enclosing_folders(self._workspace):
            settings = str(workspace_file(folder).parent)
            self.stamps[settings] = stamp(settings)
            if not os.path.isdir(settings):
                continue
            loader = Loader(folder)
            loader.stamps = self.stamps
            chain = [layer if layer.shipped else layer.written_for(folder) for layer in loader._workspace_layers()]
            if has_own or found:
                chain = [replace(layer, trusted=False) for layer in chain]
            found = chain + found
        return found

    def _workspace_layers(self) -> list[Layer]:
        """The workspace's file and what it extends. They are trusted only if they are exactly what was accepted."""
        if not os.path.lexists(self._workspace_file):
            return self._with_extended(self._workspace_file, may_open=self._is_inside)
        record_file = str(trust_file(self._workspace))
        self.stamps[record_file] = stamp(record_file)
        if record := recorded_trust(self._workspace):
            count, accepted = self._count, record.files
            with suppress(PolicyError):
                chain = self._with_extended(
                    self._workspace_file,
                    may_open=lambda path: accepted is None or path in accepted or self._is_inside(path),
                )
                if trust_record(chain).sha256 == record.sha256:
                    return chain
            self._count = count
        return [
            replace(layer, trusted=False)
            for layer in self._with_extended(self._workspace_file, may_open=self._is_inside)
        ]

    def _is_inside(self, path: str) -> bool:
        return within(path, self._workspace)

    def _with_extended(
        self,
        path: str,
        required: bool = False,
        trail: tuple[str, ...] = (),
        may_open: Callable[[str], bool] | None = None,
    ) -> list[Layer]:
        """A file, after all that it extends. `may_open` is given for the workspace's files, and sees resolved paths."""
        shipped = path in self._shipped
        if shipped:
            may_open = None
        else:
            self.stamps[path] = stamp(path)
        resolved = os.path.realpath(path)
        if may_open and not may_open(resolved) and os.path.lexists(path):
            raise error_at(path, None, f"this link {_OUTSIDE}")
        content = read_bytes(path, resolved if may_open else None)
        if content is None:
            if required:
                raise error_at(path, None, _no_such_policy(path))
            self._refuse_misnamed(path)
            return []
        quotable = may_open is None or resolved == self._workspace_file
        try:
            file = parse(content, path)
        except PolicyError:
            if quotable:
                raise
            raise unquoted_error(path) from None
        trail = (*trail, resolved)
        layers = []
        for index, name in enumerate(file.document.extends):
            parent = find_policy_file(name, os.path.dirname(resolved))
            self._count += 1
            subject = f"`extends: {name}`" if quotable else "`extends`"
            if self._count > MAX_FILES:
                raise file.error(f"a policy can extend at most {MAX_FILES} files in all", "extends", index)
            if os.path.realpath(parent) in trail:
                raise file.error(f"{subject} goes round in a circle", "extends", index)
            if may_open and parent not in self._shipped and not may_open(os.path.realpath(parent)):
                raise file.error(f"{subject} {_OUTSIDE}", "extends", index)
            if not os.path.exists(parent):
                raise file.error(f"{subject}: {_no_such_policy(parent)}", "extends", index)
            layers += self._with_extended(parent, True, trail, may_open)
        return [*layers, Layer(file, hashlib.sha256(content).hexdigest(), shipped, quotable=quotable)]

    def _refuse_misnamed(self, path: str) -> None:
        """Passing over `policy.yml` in silence would leave its deny rules unenforced."""
        name = os.path.basename(path)
        if name not in ("policy.yaml", places.MANAGED_POLICY.name):
            return
        other = path.removesuffix(".yaml") + ".yml"
        self.stamps[other] = stamp(other)
        if self.stamps[other]:
            raise error_at(other, None, f"a policy here must be named {name}. Rename it")


def _no_such_policy(path: str) -> str:
    guess = nearest(os.path.basename(path), SHIPPED)
    return "there is no such policy. " + (f"Use `{guess}`" if guess else f"Give a path, or one of {', '.join(SHIPPED)}")


class TrustRecord(NamedTuple):
    sha256: str
    files: list[str] | None
    """The resolved paths of the accepted files. A record of format 1 may lack them."""


def trust_file(workspace: str) -> Path:
    return places.workspace_state_dir(workspace) / "trust.json"


def recorded_trust(workspace: str) -> TrustRecord | None:
    """What was last accepted. A damaged record trusts nothing."""
    path = trust_file(workspace)
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > _TRUST_VERSION:
            raise PolicyError(f"{path} was written by a newer release. Upgrade sandbox, or run `sandbox trust` again.")
        return TrustRecord(str(stored["sha256"]), list(stored["files"]) if "files" in stored else None)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def record_trust(workspace: str, accepted: TrustRecord) -> None:
    text = json.dumps({"version": _TRUST_VERSION, **accepted._asdict()}) + "\n"
    write_atomically(trust_file(workspace), text.encode(), durable=True)


def withdraw_trust(workspace: str) -> None:
    trust_file(workspace).unlink(missing_ok=True)


def anchored(file: PolicyFile, root: str) -> PolicyFile:
    """The file as it reads when `root` is the workspace. Its examples are left out, since they hold only there."""
    document = file.document
    lines = {place: line for place, line in file.lines.items() if not place or place[0] not in SECTIONS}
    changed: dict[str, Any] = {
        "exempt": _anchored_patterns(document.exempt, root),
        "caches": _anchored_patterns(document.caches, root),
        "mounts": tuple(
            mount.model_copy(update={"path": _anchored_path(mount.path, root)}) for mount in document.mounts
        ),
        "env": {name: value and _with_workspace(value, root) for name, value in document.env.items()},
    }
    for action in SECTIONS:
        rules: list[Rule] = []
        for index, rule in enumerate(document.rules(action)):
            for form in _anchored_rules(rule, root, tightens=action != "allow"):
                lines[action, len(rules)] = file.line(action, index)
                rules.append(form)
        changed[action] = tuple(rules)
    return PolicyFile(file.path, document.model_copy(update=changed), lines)


def absolute_pattern(folder: str, glob: str = "") -> str:
    """The pattern for a folder, or for a glob that starts with a slash below it."""
    return "/" + escape_pattern(_as_text(folder).rstrip("/")) + (glob or ("/" if folder == "/" else ""))


def _anchored_rules(rule: Rule, root: str, tightens: bool) -> Iterator[Rule]:
    changed: dict[str, Any] = {"examples": None}
    if rule.with_:
        changed["with_"] = rule.with_.model_copy(
            update={"files": tuple(_anchored_path(f, root) for f in rule.with_.files)}
        )
    if rule.read or rule.edit:
        changed["except_"] = _anchored_patterns(rule.except_, root, anywhere=True)
        for pattern in _anchored_patterns([rule.pattern], root, anywhere=tightens):
            yield rule.model_copy(update=changed | {rule.kind: pattern})
    else:
        yield rule.model_copy(update=changed)


def _anchored_patterns(texts: Iterable[str], root: str, anywhere: bool = False) -> tuple[str, ...]:
    """One text can become two, because a bare name and `/name` also match outside the folder."""
    found = []
    for text in texts:
        if HOME.match(text) or text.startswith("//"):
            found.append(text)
            continue
        for pattern in parse_pattern(text, root, host_home(), anywhere=anywhere):
            if pattern.anywhere:
                found.append(text)
            glob = _as_text(pattern.glob)
            found.append(absolute_pattern(pattern.base, glob if glob[:1] in "/" else f"/**/{glob.removeprefix('**/')}"))
    return tuple(found)


def _anchored_path(text: str, root: str) -> str:
    return text if text.split("/")[0] == "~" else os.path.join(_as_text(root), text)


def _with_workspace(value: str, root: str) -> str:
    return _DOLLAR_OR_WORKSPACE.sub(lambda found: "$$" if found[0] == "$$" else root.replace("$", "$$"), value)


def _as_text(path: str) -> str:
    """The reverse of `as_path`."""
    return os.fsencode(path).decode(errors="surrogateescape")
