"""The user's git settings as lanes get them, and the paths outside the workspace that git needs in order to obey them.

A repository's own configuration is in the workspace, where git finds it. The user's and the system's are not shown,
because any key may hold a credential. Instead lanes get a copy of the keys that decide what git does. Each `includeIf`
is kept as a condition, so that it holds in a nested repository, and after a change of branch, as it does outside.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator

from sandbox.fs.paths import covered, names_in, read_regular, route, within
from sandbox.workspace.git import HOOKS, Setting, programs_in
from sandbox.workspace.mounts.rootfs import TMPDIR
from sandbox.workspace.repository import Repository, settings_in_variables

Pairs = list[tuple[str, str]]
Store = Callable[[bytes], str]
"""Puts content where lanes can read it, and returns its path there."""

MAX_INCLUDE_DEPTH = 10
"""git's own limit."""

_PASSED = re.compile(
    r"(user|author|committer|alias|am|apply|branch|checkout|clean|commit|fetch|filter|hook|index|init|mailmap|merge"
    r"|notes|pull|push|rebase|rerere|revert|stash|submodule|tag|trailer|transfer|versionsort|worktree|blame"
    r"|add|clone|fsck|gc|i18n)\..+|maintenance\.auto|lfs\.(push)?url"
    r"|core\.(filemode|ignorecase|symlinks|sharedrepository|logallrefupdates)"
    r"|core\.(autocrlf|eol|safecrlf|whitespace|hookspath|attributesfile|commentchar|commentstring|abbrev|quotepath)"
    r"|diff\.(algorithm|renames|renamelimit|submodule|ignoresubmodules|.+\.(textconv|xfuncname|binary|wordregex))"
    r"|lfs\.(fetch\w+|skipdownloaderrors|(.+\.)?locksverify|allowincompletepush|concurrenttransfers)"
    r"|gpg\.(format|mintrustlevel|ssh\.(allowedsignersfile|revocationfile))|protocol\.(.+\.)?allow"
    r"|url\..+\.(push)?insteadof|remote\.pushdefault|format\.signoff|status\.showuntrackedfiles"
)
"""Left out are credentials and their helpers, proxies, signing programs, and what is made for a person's screen."""
_SECRET = re.compile(
    r"(?i)(?:https?|ftps?)://[^\s/]*@|(?:token|passw(?:or)?d|secret|api.?key|authorization)\w*\s*[=: ]\s*[^\s$]|bearer "
    r"|\b(?:gh[pousr]_|github_pat_|glpat-|xox[abp]-)|\bcurl\b.*\s(?:-u|--user)\b"
)
_CONDITION = re.compile(r"includeif\.(.+)\.path", re.DOTALL)
_SIGNS = re.compile(r"(commit|tag|push)\.gpgsign|tag\.forcesignannotated")
_COPIED = ("core.attributesfile", "commit.template", "mailmap.file", "blame.ignorerevsfile",
           "gpg.ssh.allowedsignersfile", "gpg.ssh.revocationfile")  # fmt: skip
"""Keys that name a file of plain data."""
_SHOWN = ("core.hookspath", "init.templatedir")
"""Keys that name a folder with programs."""
_RUNS = re.compile(r"(filter|hook|merge|diff|trailer)\..+\.(clean|smudge|process|command|driver|textconv|cmd)")
_UNSIGNED = [(key, "false") for key in ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated", "push.gpgsign")]


def lane_settings(repository: Repository, store: Store) -> Pairs:
    """The settings of lanes, weakest first."""
    workspace, checkout = repository.workspace, repository.checkout

    def translated(settings: Iterable[Setting], wanted: re.Pattern[str], depth: int = 0) -> Pairs:
        pairs = []
        for setting in settings:
            if not (condition := _CONDITION.fullmatch(setting.key)):
                pairs += _for_lanes(setting, workspace, store) if wanted.fullmatch(setting.key) else []
            elif depth < MAX_INCLUDE_DEPTH and not _SECRET.search(setting.key):
                inner = translated(repository.settings_in(setting.included), wanted, depth + 1)
                pairs += _included(_absolute_condition(condition[1], setting.file), inner, store)
        return pairs

    users = repository.users_settings()
    attributes = Setting("", "core.attributesfile", _in_users_git_folder("attributes"))
    pairs = translated((attributes, *users), _PASSED)
    if signs := translated(users, _SIGNS):
        # Test suites commit in temporary repositories, and would fail without a key.
        pairs += (*_included("gitdir:/tmp/", _UNSIGNED, store), *_included(f"gitdir:{TMPDIR}/", _UNSIGNED, store))
        for folder in (workspace, *repository.git_dirs) if within(workspace, "/tmp") else ():
            pairs += _included_under(folder, signs, store)
    if checkout:  # git passes over a file that the repository includes and the lane lacks.
        not_own = set(repository.settings(None))
        own = (setting for setting in repository.settings(checkout) if setting not in not_own)
        unseen = (s for s in own if not covered(os.path.realpath(s.file), (workspace, *checkout[1:])))
        plain = (s for s in unseen if s.key not in _COPIED and not _CONDITION.fullmatch(s.key))  # It chooses no file.
        pairs += _included("gitdir:" + _literal(checkout.git_dir), translated(plain, _PASSED), store)
    return pairs


def overriding_settings(workspace: str, store: Store) -> Pairs:
    """Those of the user's environment, which must beat a repository's own. Whether to sign is in `lane_settings`."""
    passed = (s for s in settings_in_variables(os.environ) if _PASSED.fullmatch(s.key) and not _SIGNS.fullmatch(s.key))
    return [pair for setting in passed for pair in _for_lanes(setting, workspace, store)]


def paths_for_git(repository: Repository, only_users: bool) -> set[str]:
    """The hooks, templates and filter programs that git uses, as they are spelled. It skips a missing hook in silence.

    A repository may have come from anywhere, so its settings can name only programs, and folders that hold a hook.
    With `only_users` it can name nothing.
    """
    checkout = repository.checkout
    root = checkout.root if checkout else repository.workspace
    users = list(_with_every_include(repository, repository.users_settings()))
    found: set[str] = set()
    hooks = {checkout.common_dir + "/hooks"} if checkout and not only_users else set()

    def is_users_choice(setting: Setting, path: str) -> bool:
        return setting in users and not _entry_into(repository.workspace, path)

    for setting in users if only_users else (*users, *repository.settings(checkout)):
        if setting.key in _SHOWN:
            path = os.path.normpath(os.path.join(root, os.path.expanduser(setting.value)))
            if setting.key == "core.hookspath" and (is_users_choice(setting, path) or not only_users):
                hooks.add(path)
            elif is_users_choice(setting, path):
                found.add(path)
        elif _RUNS.fullmatch(setting.key):
            programs = programs_in(setting, root)
            found.update(p for p in programs if is_users_choice(setting, p) or (_is_program(p) and not only_users))
    for folder in hooks:
        entries = [f"{folder}/{name}" for name in names_in(folder)]
        if any(os.path.basename(entry) in HOOKS and _is_program(entry) for entry in entries):
            found.add(folder.removesuffix("/_"))  # husky's stubs in `_` run the scripts one level up
            found.update(entry for entry in entries if os.path.islink(entry) and _is_program(entry))
    return found


def users_ignores(repository: Repository) -> bytes:
    """The user's global ignore file. Lanes can read it, so a repository's settings may not choose which file it is."""
    named = [value for _, key, value in repository.settings(None) if key == "core.excludesfile"]
    file = os.path.expanduser(named[-1]) if named else _in_users_git_folder("ignore")
    planted = _entry_into(repository.workspace, file) not in (None, os.path.realpath(file))
    return b"" if planted else read_regular(file) or b""


def config_text(pairs: Iterable[tuple[str, str]]) -> bytes:
    lines = []
    for key, value in pairs:
        section, _, rest = key.partition(".")
        subsection, _, name = rest.rpartition(".")
        header = f"{section} {_quoted(subsection)}" if subsection else section
        lines.append(f"[{header}]\n\t{name} = {_quoted(value)}\n")
    return os.fsencode("".join(lines))


def _for_lanes(setting: Setting, workspace: str, store: Store) -> Pairs:
    """One setting, with its path as a lane finds it. Nothing if it may hold a credential."""
    _, key, value = setting
    if _SECRET.search(f"{key} {value}"):
        return []
    if key.endswith(".insteadof") and value.startswith("http") and not re.match(r"url\.(http|file|/)", key):
        return []  # Over SSH, even a public repository would need the user's keys.
    path = os.path.expanduser(value)
    if key in _COPIED and path.startswith("/"):
        if inside := _entry_into(workspace, path):
            return [(key, inside)]
        return [] if (content := read_regular(path)) is None else [(key, store(content))]
    return [(key, path if key in _SHOWN else value)]


def _entry_into(workspace: str, path: str) -> str | None:
    """The first step on the way to a path that lies in the workspace, where a lane could have put a link."""
    links, end = route(path)
    return next((step for step in (*links, end) if within(step, workspace)), None)


def _with_every_include(repository: Repository, settings: Iterable[Setting], depth: int = 0) -> Iterator[Setting]:
    for setting in settings:
        yield setting
        if _CONDITION.fullmatch(setting.key) and depth < MAX_INCLUDE_DEPTH:
            yield from _with_every_include(repository, repository.settings_in(setting.included), depth + 1)


def _included(condition: str, pairs: Pairs, store: Store) -> Pairs:
    return [(f"includeif.{condition}.path", store(config_text(pairs)))] if pairs else []


def _included_under(folder: str, pairs: Pairs, store: Store) -> Pairs:
    return [pair for end in ("", "/") for pair in _included(f"gitdir:{_literal(folder)}{end}", pairs, store)]


def _absolute_condition(condition: str, file: str) -> str:
    """A lane has another HOME, has the file elsewhere, and works in the resolved path."""
    kind, _, pattern = condition.partition(":")
    if not kind.startswith("gitdir") or not pattern.startswith(("~", "./", "/")):
        return condition
    fixed = re.split(r"[*?\[\\]", pattern)[0].rpartition("/")[0]
    folder = os.path.join(os.path.dirname(os.path.realpath(file)), os.path.expanduser(fixed or "/"))
    return f"{kind}:{_literal(os.path.realpath(folder).rstrip('/'))}{pattern[len(fixed) :]}"


def _literal(path: str) -> str:
    return re.sub(r"[\\*?\[]", r"\\\g<0>", path).replace("\n", "?")


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _in_users_git_folder(name: str) -> str:
    return os.path.expanduser(f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/{name}")


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)
