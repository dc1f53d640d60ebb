"""Gives each lane of a private root its plan, and says where that plan may have shaped what a command printed.

The host reads nothing of the root. If rules hide or protect paths, a lane with no masks looks for them, and is closed
before any call can use it. What it found stays guarded for as long as the rules stay the same. A path that a command
makes later has no mount, so only the verdict on a call that names it binds there.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass

from sandbox.errors import SetupError
from sandbox.fs.paths import covered, outermost, within
from sandbox.lanes.backends.backend import HOSTNAME
from sandbox.lanes.images.tools import PYTHON, TOOLS
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.lane_files import FileKind, Files
from sandbox.lanes.plan import Mount, Plan, Root, RootPlan
from sandbox.model import NO_ACCESS, Access, Action, Lane, Note, Remedy, Verdict
from sandbox.policy import Policy
from sandbox.policy.context import OUTSIDE_THE_ROOT
from sandbox.policy.merging import WRITABLE
from sandbox.policy.path_rules import PathRules
from sandbox.text import first_few
from sandbox.workspace.mounts.planner import MAX_MOUNTS

MAX_FOLDERS = 200_000
"""That are searched for the paths which rules guard."""

_NO_ROUTE = re.compile(
    r"Temporary failure (in name resolution|resolving)|Could not resolve|Network is unreachable|EAI_AGAIN|ENETUNREACH"
)
_NO_SUCH_ID = re.compile(
    r"(?i)(set(res|re|e)?[ug]id|cannot set (user|group)|unable to change to|failed to set (user|group)|switch(ing)? to)"
    r".*(Invalid argument|not permitted)"
)
_CHANGES_OWNERS = re.compile(r"\b(chown|chgrp|adduser|useradd)\b")
_ONE_ID = "On this machine the root has one id only: chown does nothing, and no command can become another user."


def check_root(policy: Policy, root: Root | None) -> None:
    """Raise `SetupError` unless the policy's `root` is what this sandbox has, and all that it asks for can be given."""
    if by := policy.managed.forbids_root:
        raise SetupError(
            f"The managed policy forbids a writable root ({by.file}:{by.line}). Use a policy without `root: writable`, "
            "such as `evaluation`."
        )
    if root is None:
        if policy.root == WRITABLE:
            raise SetupError(
                "The policy says `root: writable`, which is only for a throwaway sandbox on an image. Make one with "
                "`Sandbox.from_image`, or use another policy for this folder, such as `evaluation`."
            )
    elif policy.root != WRITABLE:
        raise SetupError("This sandbox has a writable root, which its policy no longer allows. Make a new sandbox.")
    elif policy.runtime:
        raise SetupError(
            f"A writable root runs on this machine's own kernel, and so not under the runtime {policy.runtime}. Remove "
            "`runtime` or `root: writable` from the policy. On Kubernetes, give the pods a runtimeClassName."
        )
    elif policy.mounts:
        raise SetupError(
            "A writable root shows nothing of the host. Remove `mounts` from the policy, and copy files in."
        )
    elif (by := policy.managed.origin_of("image")) and policy.image != root.image.name:
        raise SetupError(f"The managed policy allows only the image {policy.image} ({by.file}:{by.line}).")


@dataclass(frozen=True, slots=True)
class _Guarded:
    hidden: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()


class _NoSharedTmp:
    """A private root's /tmp is a folder like any other."""

    def used_by(self, lane: Lane, access: Access, at_once: bool, /) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(slots=True)
class _NotObserved:
    touched: tuple[str, ...] | None = None


class RootMounts:
    """The pool's `MountSource` for a private root. Thread-safe."""

    tmp = _NoSharedTmp()

    def __init__(self, root: Root, policy: Callable[[], Policy], launch: Callable[[Plan], LiveLane]) -> None:
        self._root, self._policy, self._launch = root, policy, launch
        self._lock = threading.Lock()
        self._inputs: object = None
        self._plans: dict[tuple[Lane, Access], Plan] = {}
        self._rules: object = None
        self._guarded = _Guarded()
        self._searched: object = None
        self._told_of_user = False

    def plan(self, lane: Lane, access: Access = NO_ACCESS) -> Plan:
        policy, given = self._policy(), Access(files=access.files, writable=access.writable)
        with self._lock:
            if (inputs := (policy, self._root.mounted())) != self._inputs:
                self._search_again(policy)
                self._inputs, self._plans = inputs, {}
            if (lane, given) not in self._plans:
                guarded = self._guarded if given == NO_ACCESS else self._search(policy, given)
                self._plans[lane, given] = self._plan(policy, lane, self._root.image.user, guarded)
            return self._plans[lane, given]

    def why(self, lane: Lane) -> str:
        return "the policy changed"

    def new_record(self) -> None:
        return None

    def observe(self, access: Access) -> AbstractContextManager[_NotObserved]:
        return nullcontext(_NotObserved())

    def take_notes(self) -> tuple[Note, ...]:
        return ()

    def explain(self, verdict: Verdict, command: str, output: str, one_id: bool) -> tuple[Note, ...]:
        """How the sandbox may have shaped what a command printed."""
        notes, guarded, text = [], self._guarded, f"{command}\n{output}"
        if hidden := _mentioned((p for p in guarded.hidden if not covered(p, verdict.access.files)), text):
            notes.append(Note(f"A rule hides {hidden}. A hidden file cannot be opened, and a folder looks empty."))
        if "Read-only file system" in output and verdict.lane is Lane.READ:
            notes.append(Note("The command seemed only to read, so the root was read-only for it.", Remedy.DIRECT))
        elif "Read-only file system" in output and guarded.protected:
            paths = _mentioned(guarded.protected, text) or first_few(guarded.protected)
            notes.append(Note(f"A rule protects {paths}, which cannot be changed."))
        if "Device or resource busy" in output and (held := (*guarded.hidden, *guarded.protected)):
            notes.append(
                Note(f"Rules guard {first_few(held)}, which cannot be moved or removed, nor can a folder above.")
            )
        if "Invalid cross-device link" in output:
            why = "A folder that came with the image, or is older than a checkpoint, cannot be renamed in one step."
            notes.append(Note(f"{why} Nor can a file out of a folder in which a rule guards a path. `mv` copes."))
        if _NO_ROUTE.search(output):
            if verdict.access.network or self._policy().book.one_lane:
                why = "The only way out of the sandbox is the proxy in $http_proxy and $https_proxy. There is no DNS."
                notes.append(Note(f"{why} `su -` and `env -i` drop those variables."))
            else:
                notes.append(Note("The command had no network.", Remedy.NETWORK))
        if one_id and (_NO_SUCH_ID.search(output) or _CHANGES_OWNERS.search(command)):
            notes.append(Note(_ONE_ID))
        elif one_id and not self._told_of_user and self._root.image.user.partition(":")[0] not in ("", "0", "root"):
            self._told_of_user = True
            notes.append(Note(f"{_ONE_ID} So commands run as root, and not as the image's user."))
        return tuple(notes)

    def _plan(self, policy: Policy, lane: Lane, user: str, guarded: _Guarded) -> Plan:
        image = self._root.image
        env = {"HOSTNAME": HOSTNAME, **image.env, **policy.env}
        if lane is Lane.READ:  # bash keeps a long here-document in a file.
            env["TMPDIR"] = "/dev/shm"
        root = RootPlan(self._root.mounted(), user, lane is Lane.WRITE, guarded.hidden, guarded.protected)
        tools = (Mount(str(image.tools), TOOLS),) if image.tools else ()
        return Plan(tools, tuple(env.items()), PYTHON, root=root)

    def _search_again(self, policy: Policy) -> None:
        """Earlier finds are kept, or a command could turn a link on a rule's path aside and wait for a checkpoint."""
        book = policy.book
        rules = [[(m.patterns, m.spared) for m in each.matchers] for each in (book.guarded_reads, book.guarded_edits)]
        if (searched := (rules, self._root.mounted())) != self._searched:
            found, known = self._search(policy, NO_ACCESS), self._guarded if rules == self._rules else _Guarded()
            hidden, protected = outermost(found.hidden + known.hidden), outermost(found.protected + known.protected)
            self._guarded, self._rules, self._searched = _Guarded(tuple(hidden), tuple(protected)), rules, searched

    def _search(self, policy: Policy, given: Access) -> _Guarded:
        book = policy.book
        if not (book.guarded_reads.matchers or book.guarded_edits.matchers):
            return _Guarded()
        with closing(self._launch(self._plan(policy, Lane.READ, "0", _Guarded()))) as lane:
            hidden = outermost(_matching(Files(lane), book.guarded_reads, given.files))
            protected = outermost(_matching(Files(lane), book.guarded_edits, given.writable))
        if len(hidden) + len(protected) > MAX_MOUNTS:
            raise SetupError(
                f"The policy's rules guard more than {MAX_MOUNTS:,} paths in this image, such as "
                f"{first_few(hidden + protected)}. Let a rule name a whole folder instead of its files."
            )
        return _Guarded(tuple(hidden), tuple(protected))


def _matching(files: Files, rules: PathRules, given: tuple[str, ...]) -> Iterator[str]:
    """Where the paths that these rules guard really are. Those that a call was `given` are left out."""
    patterns = [pattern for matcher in rules.matchers for pattern in matcher.patterns]
    starts = {"/" if pattern.anywhere else pattern.base for pattern in patterns}
    # Each entry has a path as a rule spells it, and as it is. Links are followed only where a rule names them.
    pending = [(start, start, FileKind.LINK) for start in starts]
    seen: set[str] = set()
    while pending:
        spelled, real, kind = pending.pop()
        if kind is FileKind.LINK:
            real = files.resolve(real)
            kind = files.probe([real])[0].kind
        if kind in (FileKind.MISSING, FileKind.LINK) or covered(real, OUTSIDE_THE_ROOT) or real in given:
            continue
        is_folder = kind is FileKind.FOLDER
        active = rules.find(spelled, is_folder, whole=True)
        if active and active.action is Action.ASK and covered(real, given):
            active = None
        if active and not any(within(path, real) for path in given):
            yield real
        elif is_folder and spelled not in seen:
            if not (rules.find(spelled, True) or any(pattern.may_match_below(spelled) for pattern in patterns)):
                continue
            seen.add(spelled)
            if len(seen) > MAX_FOLDERS:
                raise SetupError(
                    f"The policy's path rules would have more than {MAX_FOLDERS:,} folders of this image searched. "
                    "Start each pattern with the folder that it is for, as in `//app/**/*.key`."
                )
            with suppress(OSError):
                for name, inner in files.entries(real):
                    path = os.path.join(spelled, name)
                    if inner is FileKind.FOLDER or (rules.may_match(path) and rules.find(path)):
                        pending.append((path, os.path.join(real, name), inner))


def _mentioned(paths: Iterable[str], text: str) -> str:
    found = ((path, name) for path in paths if (name := os.path.basename(path)) in text)
    return first_few(path for path, name in found if re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", text))
