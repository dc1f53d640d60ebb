"""A list of changes as people want it told: files one by one, git's state in git's terms, and a line for each folder of
build output or installed packages.

`summarise` reads nothing but the changes. So a prompt, a result, the audit log, a net diff and the web page all say the
same of them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sandbox.fs.paths import parents
from sandbox.model import Change, ChangeKind, Role
from sandbox.text import first_few, plural, visible

MAX_PATHS = 8
MAX_PACKAGES = 20
MAX_GIT_LINES = 6
MOVED_FROM, MOVED_TO = "moved from ", "moved to "
"""How the `detail` starts at each end of a file's move."""
_VERBS = {ChangeKind.LINK: "linked", ChangeKind.MODE: "changed the mode of"}
LOCK_FILES = frozenset(
    {
        *("uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock", "pylock.toml", "pixi.lock", "conda-lock.yml"),
        *("package-lock.json", "npm-shrinkwrap.json", "yarn.lock", "pnpm-lock.yaml", "bun.lock", "bun.lockb"),
        *("deno.lock", "Cargo.lock", "go.sum", "go.work.sum", "Gemfile.lock", "composer.lock", "mix.lock"),
        *("Podfile.lock", "Package.resolved", "pubspec.lock", "packages.lock.json", "gradle.lockfile"),
    }
)


@dataclass(frozen=True, slots=True)
class FolderSummary:
    """The changes in one folder of build output or of installed packages."""

    path: str
    """Empty for the ignored files that a build left among the sources."""
    role: Role
    changes: tuple[Change, ...]

    @property
    def deleted(self) -> bool:
        """Whether the folder itself goes."""
        own = [change.kind for change in self.changes if change.path == self.path]
        return own == [ChangeKind.DELETED]

    @property
    def name(self) -> str:
        if self.path:
            return visible(self.path, one_line=True) + "/"
        return first_few((change.path for change in self.changes), 3)

    @property
    def description(self) -> str:
        """Such as `build output: 170 created, 3 modified`."""
        what = "dependencies" if self.role == Role.DEPENDENCY else "build output"
        if self.deleted:
            return f"{what}: deleted, with {plural(len(self.changes) - 1, 'entry', 'entries')} in it"
        counts = ", ".join(kind_counts(self.changes).values())
        return f"{what}: {package_text(self.changes) or counts}"


@dataclass(frozen=True, slots=True)
class Summary:
    files: tuple[Change, ...]
    """What is listed one by one, with its diff."""
    git: tuple[Change, ...]
    """What happens to git's state. Each `detail` is a whole statement, and a `diff` lists commits or lost work."""
    folders: tuple[FolderSummary, ...]

    @property
    def discarded(self) -> tuple[Change, ...]:
        """The changes that throw work away."""
        return tuple(change for change in (*self.files, *self.git) if change.discards)

    @property
    def choices(self) -> tuple[str, ...]:
        """The paths that can be approved one by one. A folder stands for all in it, and a git folder for its state."""
        repositories = dict.fromkeys(map(repository_folder, self.git))
        files = (c.path for c in self.files if not any(c.path.startswith(folder + "/") for folder in repositories))
        folders = (change.group or change.path for folder in self.folders for change in folder.changes)
        return tuple(dict.fromkeys((*files, *folders, *repositories)))

    def lines(self) -> list[str]:
        """All of it in a few lines, which are safe to print and end in no full stop."""
        locks = [change for change in self.files if change.path.rpartition("/")[2] in LOCK_FILES]
        installed = any(folder.role == Role.DEPENDENCY for folder in self.folders) or any(c.packages for c in locks)
        others = [change for change in self.files if change not in locks] if installed else self.files
        lines = [listing(others)] if others and not installed else []
        lines += (f"{folder.name} ({folder.description})" for folder in self.folders[:MAX_PATHS])
        if len(self.folders) > MAX_PATHS:
            lines.append(plural(len(self.folders) - MAX_PATHS, "more folder") + " of output or dependencies")
        if installed and locks:
            packages = "" if any(c.packages for f in self.folders for c in f.changes) else package_text(locks)
            lines.append(listing(locks) + (f" ({packages})" if packages else ""))
        if installed and others:
            lines.append(f"outside dependency folders and lock files: {listing(others)}")
        ranked = sorted(self.git, key=lambda change: not change.discards)
        lines += (f"git: {visible(git_text(change), one_line=True)}" for change in ranked[:MAX_GIT_LINES])
        if len(ranked) > MAX_GIT_LINES:
            lines.append(f"git: {plural(len(ranked) - MAX_GIT_LINES, 'more change')}")
        if lost := [change.path for change in self.files if change.discards]:
            lines.append(f"discarding uncommitted work in {first_few(lost)}")
        return lines


def summarise(changes: Iterable[Change]) -> Summary:
    """A protected path, or a link that leads outside, is listed by itself wherever it lies."""
    files, git = [], []
    folders: dict[tuple[str, Role], list[Change]] = defaultdict(list)
    for change in changes:
        if change.role == Role.GIT:
            git.append(change)
        elif change.role == Role.FILE or change.protected or change.points_outside:
            files.append(change)
        else:
            folders[change.group, Role(change.role)].append(change)
    summed = tuple(FolderSummary(path, role, tuple(inside)) for (path, role), inside in folders.items())
    return Summary(tuple(files), tuple(git), summed)


def repository_folder(change: Change) -> str:
    """The outermost git folder of a change to git's state. Its submodules' and worktrees' state goes with its own."""
    top, found, _ = change.group.partition(".git/")
    return top + found.removesuffix("/")


def git_text(change: Change) -> str:
    """What happens to git's state, and in which repository if that is not the workspace's own."""
    if change.group == ".git" or change.group.startswith("../"):
        return change.detail
    place = change.group.removeprefix(".git/modules/").removeprefix(".git/").removesuffix("/.git")
    return f"in {place}: {change.detail}"


def kind_counts(changes: Iterable[Change]) -> dict[ChangeKind, str]:
    """For each kind of change among them, how many there are: `3 created`, `2 links`."""
    kinds = Counter(change.kind for change in changes)
    return {kind: plural(count, kind, "links" if kind == ChangeKind.LINK else kind) for kind, count in kinds.items()}


def package_text(changes: Iterable[Change], most: int = MAX_PACKAGES) -> str:
    """Such as `added six 1.17.0; changed idna 3.7 -> 3.10`. Empty if the changes name no package."""
    lines = {line for change in changes for line in change.packages.splitlines()}
    came: dict[str, list[str]] = defaultdict(list)
    went: dict[str, list[str]] = defaultdict(list)
    for line in sorted(lines, key=str.lower):
        name, _, version = line[1:].partition(" ")
        if {"+": "-", "-": "+"}.get(line[0], "") + line[1:] not in lines:
            (came if line[0] == "+" else went)[name].append(version)
    said = {
        "added": [f"{name} {'/'.join(came[name])}" for name in came if name not in went],
        "changed": [f"{name} {'/'.join(went[name])} -> {'/'.join(came[name])}" for name in came if name in went],
        "removed": [f"{name} {'/'.join(went[name])}" for name in went if name not in came],
    }
    return "; ".join(f"{verb} {first_few(map(str.strip, names), most)}" for verb, names in said.items() if names)


def with_moves_joined(changes: Sequence[Change]) -> list[Change]:
    """A move is told where it arrives. So these lack its other end, and the folders that only moves empty or fill."""
    details = {change.path: change.detail for change in changes}
    origins = {
        change.path
        for change in changes
        if change.detail.startswith(MOVED_TO)
        and details.get(change.detail.removeprefix(MOVED_TO), "").startswith(MOVED_FROM + change.path)
    }
    ends = origins | {details[path].removeprefix(MOVED_TO) for path in origins}
    on_the_way = {folder for path in ends for folder in parents(path)}
    others = (change.path for change in changes if change.path not in ends and change.path not in on_the_way)
    implied = on_the_way.difference(folder for path in others for folder in parents(path))
    return [
        c
        for c in changes
        if c.path not in origins and (c.path not in implied or c.protected or c.detail or not c.folder)
    ]


def listing(changes: Sequence[Change]) -> str:
    """Too many to name are summed up by their top folder, so that a build's output hides no edit beside it."""
    changes = with_moves_joined(changes)
    groups: dict[object, list[Change]] = {}
    for number, change in enumerate(changes):
        groups.setdefault(change.path.partition("/")[0] if len(changes) > MAX_PATHS else number, []).append(change)
    shown = list(groups.values())[:MAX_PATHS]
    left = len(changes) - sum(map(len, shown))
    return ", ".join(map(_summed_up, shown)) + (f" and {left:,} more" if left else "")


def _summed_up(group: list[Change]) -> str:
    first = group[0]
    if len(group) == 1 and first.detail.startswith(MOVED_FROM):
        return visible(f"{first.path} ({first.detail})", one_line=True)
    if all(change.detail.startswith(MOVED_FROM) for change in group):
        return f"{len(group):,} files moved to {visible(first.path.partition('/')[0], one_line=True)}/"
    if len(group) == 1:
        return f"{_VERBS.get(first.kind, first.kind)} {visible(first.path, one_line=True)}{'/' if first.folder else ''}"
    return f"{len(group):,} changes in {visible(first.path.partition('/')[0], one_line=True)}/"
