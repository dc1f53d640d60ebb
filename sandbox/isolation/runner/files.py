"""The runner's file operations. Standard library only, and Python 3.9, since this also runs in images.

Every path is absolute and was judged as it is spelled, so no operation opens through a symlink: that is ELOOP.
Lists of names travel in the payload, each ended by a NUL.
"""

from __future__ import annotations

import codecs
import errno
import fcntl
import io
import os
import stat
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    Fields = dict[str, Any]
    Reply = tuple[Fields, bytes]
    Listing = tuple[list[str], list[str], bool, int]
    """A folder's folders and links, whether it has a `.gitignore`, and the number of its entries."""

_HUGE = 8 << 20
"""A larger file is never read whole just to count its lines or to name its version."""
_CHUNK = 1 << 18
_SNIFF = 1 << 16
_PATIENCE = 30.0
_COARSEST_CLOCK = 2_000_000_000
"""Nanoseconds. A folder changed more recently than this can change again and keep its times."""
_MOST_LISTINGS = 100_000
_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
_SPECIAL = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket", stat.S_IFCHR: "a device", stat.S_IFBLK: "a device"}

_listings: dict[tuple[int, int], tuple[tuple[int, int], Listing]] = {}
"""By device and inode, with the folder's times."""


def read(fields: Fields, _: bytes) -> Reply:
    """Up to `length` bytes, from `skip` bytes into line `line`. With a `codec`, of the file turned into UTF-8."""
    with _open(fields["path"]) as file:
        facts = os.fstat(file.fileno())
        whole = file.read(_HUGE + 1) if facts.st_size <= _HUGE else None
        source = file if whole is None else io.BytesIO(whole)
        head = source.read(_SNIFF)
        source.seek(0)
        chunks = _chunks(source, fields.get("codec"))
        lines = None
        if whole is not None:
            text = b"".join(chunks) if fields.get("codec") else whole
            lines = text.count(b"\n") + (text[-1:] not in (b"", b"\n"))
            chunks = iter((text,))
        [(window, skipped)] = _windows(chunks, [(fields["line"], fields["skip"])], fields["length"] + 1)
    reply = {"size": facts.st_size, "version": _version(facts, whole), "lines": lines, "skipped": skipped}
    reply.update(head=head[:32].hex(), binary=b"\0" in head, last=len(window) <= fields["length"])
    return reply, window[: fields["length"]]


def pieces(fields: Fields, _: bytes) -> Reply:
    """As `read`, in one pass, for `places` on rising lines. Each piece stops with its line, and is ended by a `\\n`."""
    with _open(fields["path"]) as file:
        head = file.read(32)
        file.seek(0)
        found = _windows(_chunks(file, fields.get("codec")), fields.get("places", ()), fields["length"])
        return {"head": head.hex()}, b"".join(window.partition(b"\n")[0] + b"\n" for window, _ in found)


def _chunks(file: io.BufferedIOBase, codec: str | None = None) -> Iterator[bytes]:
    """None of them is empty."""
    chunks = iter(lambda: file.read(_CHUNK), b"")
    return (text.encode() for text in codecs.iterdecode(chunks, codec, "replace")) if codec else chunks


def _windows(chunks: Iterator[bytes], places: Iterable[tuple[int, int]], length: int) -> Iterator[tuple[bytes, int]]:
    """For each line and number of bytes to skip in it: what follows, and how many the line had to skip."""
    deadline = time.monotonic() + _PATIENCE

    def more() -> bytes:
        if time.monotonic() > deadline:
            raise OSError(errno.ETIMEDOUT, "reaching that line takes too long")
        return next(chunks, b"")

    held, reached = b"", 1
    for line, skip in places:
        while reached < line and (held := held or more()):
            ends = held.count(b"\n")
            held = held.split(b"\n", line - reached)[-1] if reached + ends >= line else b""
            reached = min(line, reached + ends)
        skipped = 0
        while skipped < skip and (held := held or more()) and not held.startswith(b"\n"):
            step = len(held[: skip - skipped].partition(b"\n")[0])
            held, skipped = held[step:], skipped + step
        while len(held) < length and (chunk := more()):
            held += chunk
        yield held[:length], skipped


def load(fields: Fields, _: bytes) -> Reply:
    """A whole file of at most `limit` bytes. With `to_replace`, only if `write` would replace it."""
    with _open(fields["path"]) as file:
        facts = os.fstat(file.fileno())
        if fields.get("to_replace"):
            _check_replaceable(facts)
        if facts.st_size > fields["limit"]:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        data = file.read(facts.st_size + 1)
        if len(data) > facts.st_size:
            raise OSError(errno.ESTALE, "it is being written to")
    return {"version": _version(facts, data)}, data


def write(fields: Fields, data: bytes) -> Reply:
    """Put `data` in place of the file whose SHA-256 is `expect`, or of no file if that is None. All or nothing."""
    folder, name = os.path.split(fields["path"])
    made: list[str] = []
    try:
        with _open_folder(folder, made if fields["expect"] is None else None) as parent:
            return _replace(parent, name, fields["expect"], data), b""
    except OSError:
        for path in reversed(made):
            with suppress(OSError), _Descriptor(_descend(os.path.dirname(path))) as above:
                os.rmdir(os.path.basename(path), dir_fd=above)
        raise


def _replace(parent: int, name: str, expect: str | None, data: bytes) -> Fields:
    spare = ".sandbox-write-" + os.urandom(6).hex()
    flags, mode = os.O_RDWR | os.O_CLOEXEC, 0o666 if expect is None else 0o600
    try:
        # A file with no name leaves nothing behind if we are killed.
        descriptor, named = os.open(".", flags | os.O_TMPFILE, mode, dir_fd=parent), False
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
        descriptor, named = os.open(spare, flags | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent), True
    try:
        with open(descriptor, "r+b") as new:
            new.write(data)
            new.flush()
            os.fsync(descriptor)
            new.seek(0)
            if any(new.read(_CHUNK) != data[at : at + _CHUNK] for at in range(0, len(data) + 1, _CHUNK)):
                raise OSError(errno.EIO, "what was read back differs from what was written")
            _lock(parent)
            was = _compare(parent, name, expect, descriptor)
            if not named:
                # Unlike a rename, a link never replaces a file that has just appeared.
                os.link(f"/proc/self/fd/{descriptor}", name if expect is None else spare, dst_dir_fd=parent)
                named = expect is not None
            if named:
                os.rename(spare, name, src_dir_fd=parent, dst_dir_fd=parent)
                named = False
            return {"was": was, "version": _version(os.fstat(descriptor), data)}
    finally:
        if named:
            os.unlink(spare, dir_fd=parent)


def _lock(folder: int) -> None:
    """Keep other sandboxes from between our comparison and our rename. A folder that cannot be locked is not."""
    for _ in range(2000):
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.001)
        except OSError:
            break
    return None


def _compare(parent: int, name: str, expect: str | None, new: int) -> str | None:
    """Check that the file is as expected, give `new` its group, mode and attributes, and return its version."""
    stale = OSError(errno.ESTALE, "it changed in the meantime")
    try:
        old = _open_in(parent, name)
    except FileNotFoundError:
        if expect is None:
            return None
        raise stale from None
    with old:
        facts = os.fstat(old.fileno())
        if expect is None:
            raise stale
        _check_replaceable(facts)
        with suppress(OSError):
            os.fchown(new, -1, facts.st_gid)
        with suppress(OSError):
            for attribute in os.listxattr(old.fileno()):
                with suppress(OSError):
                    os.setxattr(new, attribute, os.getxattr(old.fileno(), attribute))
        os.fchmod(new, stat.S_IMODE(facts.st_mode))
        digest = _sha256(_chunks(old))
        if digest != expect or _stamp(os.stat(name, dir_fd=parent, follow_symlinks=False)) != _stamp(facts):
            raise stale
    return digest if facts.st_size <= _HUGE else _stamp(facts)


def _check_replaceable(facts: os.stat_result) -> None:
    if facts.st_nlink > 1:
        raise OSError(errno.EMLINK, "it is hard-linked")
    if facts.st_uid != os.geteuid():
        raise OSError(errno.EPERM, "it belongs to another user, and replacing it would change its owner")
    if not facts.st_mode & stat.S_IWUSR:
        raise OSError(errno.EACCES, "permission denied, since the file is read-only")


def entries(fields: Fields, _: bytes) -> Reply:
    """A folder's names, each after a letter for its kind."""
    with _open_folder(fields["path"]) as folder, os.scandir(folder) as found:
        names = [
            ("l" if e.is_symlink() else "d" if e.is_dir() else "f" if e.is_file() else "s") + e.name + "\0"
            for e in found
        ]
    return {}, os.fsencode("".join(names))


def links(fields: Fields, folders: bytes) -> Reply:
    """The symlinks, but for those to folders, down to `depth` in some folders below `path`, which start with `.`.

    It goes depth first and enters no folder named in `skip`. After about `effort` folders it gives back the rest.
    """
    rest = os.fsdecode(folders).split("\0")[:-1]
    found: list[str] = []
    gitignored, size, effort, depth, skip = [], 0, fields.get("effort", 1), fields.get("depth"), fields.get("skip", ())
    with _open_folder(fields["path"]) as root:
        while rest and effort > 0:
            folder = rest.pop()
            inner, names, has_gitignore, count = _listing(root, folder)
            if inner and (not depth or folder.count("/") + 1 < depth):
                rest += [f"{folder}/{name}" for name in inner if name not in skip]
            if names:
                found += [path for name in names if not _leads_to_folder(root, path := f"{folder}/{name}")]
            if has_gitignore:
                gitignored.append(folder)
            size, effort = size + count, effort - 1 - count // 200
    return {"links": found, "gitignored": gitignored, "rest": rest, "size": size}, b""


def _listing(root: int, folder: str) -> Listing:
    """A folder is read again only if it has changed. One that cannot be read holds nothing."""
    try:
        facts = os.stat(folder, dir_fd=root, follow_symlinks=False)
        key, times = (facts.st_dev, facts.st_ino), (facts.st_mtime_ns, facts.st_ctime_ns)
        if (known := _listings.get(key)) and known[0] == times:
            return known[1]
        settled = time.time_ns() - max(times) > _COARSEST_CLOCK
        inner, names, has_gitignore, count = [], [], False, 0
        with _Descriptor(os.open(folder, os.O_RDONLY | _FOLDER, dir_fd=root)) as opened, os.scandir(opened) as found:
            for entry in found:
                count += 1
                if entry.is_file(follow_symlinks=False):
                    has_gitignore = has_gitignore or entry.name == ".gitignore"
                elif entry.is_symlink():
                    names.append(entry.name)
                elif entry.is_dir():
                    inner.append(entry.name)
    except OSError:
        return [], [], False, 0
    listing = inner, names, has_gitignore, count
    if len(_listings) >= _MOST_LISTINGS:
        _listings.clear()
    if settled:
        _listings[key] = times, listing
    return listing


def _leads_to_folder(root: int, link: str) -> bool:
    try:
        return stat.S_ISDIR(os.stat(link, dir_fd=root).st_mode)
    except OSError:
        return False


def probe(fields: Fields, paths: bytes) -> Reply:
    """For each path: its kind, its size, and a link's text. With `sniff`, files may be `b`inary or `u`nreadable."""
    found: list[tuple[str, int, str]] = []
    folder, parent = None, -1
    try:
        for path in os.fsdecode(paths).split("\0")[:-1]:
            above, name = os.path.split(path)
            try:
                if above != folder:
                    opened = _descend(above)
                    if folder is not None:
                        os.close(parent)
                    folder, parent = above, opened
                found.append(_probe(parent, name or ".", fields["sniff"]))
            except OSError as error:
                found.append(("u" if error.errno == errno.EACCES else "-", 0, ""))
    finally:
        if folder is not None:
            os.close(parent)
    return {"found": found}, b""


def _probe(parent: int, name: str, sniff: bool) -> tuple[str, int, str]:
    facts = os.stat(name, dir_fd=parent, follow_symlinks=False)
    if stat.S_ISLNK(facts.st_mode):
        return "l", 0, os.readlink(name, dir_fd=parent)
    if not stat.S_ISREG(facts.st_mode):
        return "d" if stat.S_ISDIR(facts.st_mode) else "s", 0, ""
    if sniff:
        with _open_in(parent, name) as file:
            head = file.read(_SNIFF)
        if b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "b", facts.st_size, ""
    return "f", facts.st_size, ""


def resolve(fields: Fields, _: bytes) -> Reply:
    """Where a path leads in this lane, for the host to judge."""
    return {}, os.fsencode(os.path.realpath(fields["path"]))


class _Descriptor:
    def __init__(self, number: int) -> None:
        self._number = number

    def __enter__(self) -> int:
        return self._number

    def __exit__(self, *_: object) -> None:
        os.close(self._number)


def _descend(folder: str, made: list[str] | None = None) -> int:
    """An O_PATH descriptor of a folder. Given a list, it makes the folders that are missing and notes them there."""
    at, path = os.open("/", os.O_PATH | _FOLDER), ""
    for name in filter(None, folder.split("/")):
        path += "/" + name
        with _Descriptor(at) as parent:
            try:
                at = os.open(name, os.O_PATH | _FOLDER, dir_fd=parent)
            except NotADirectoryError:
                _refuse_link(os.stat(name, dir_fd=parent, follow_symlinks=False))
                raise
            except FileNotFoundError:
                if made is None:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=parent)
                    made.append(path)
                at = os.open(name, os.O_PATH | _FOLDER, dir_fd=parent)
    return at


def _open_folder(path: str, made: list[str] | None = None) -> _Descriptor:
    with _Descriptor(_descend(path, made)) as handle:
        return _Descriptor(os.open(".", os.O_RDONLY | _FOLDER, dir_fd=handle))


def _open(path: str) -> io.BufferedReader:
    folder, name = os.path.split(path)
    with _Descriptor(_descend(folder)) as parent:
        return _open_in(parent, name or ".")


def _open_in(parent: int, name: str) -> io.BufferedReader:
    """A regular file. Nothing else is opened, since merely opening a FIFO wakes whoever waits at its other end."""
    _refuse_irregular(os.stat(name, dir_fd=parent, follow_symlinks=False))
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=parent)
    try:
        _refuse_irregular(os.fstat(descriptor))
    except OSError:
        os.close(descriptor)
        raise
    return io.BufferedReader(io.FileIO(descriptor))


def _refuse_link(facts: os.stat_result) -> None:
    if stat.S_ISLNK(facts.st_mode):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def _refuse_irregular(facts: os.stat_result) -> None:
    _refuse_link(facts)
    if stat.S_ISDIR(facts.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(facts.st_mode):
        raise OSError(errno.EINVAL, f"it is {_SPECIAL[stat.S_IFMT(facts.st_mode)]}, not a regular file")


def _version(facts: os.stat_result, whole: bytes | None) -> str:
    return _stamp(facts) if whole is None or facts.st_size > _HUGE else _sha256((whole,))


def _stamp(facts: os.stat_result) -> str:
    return f"{facts.st_ino}:{facts.st_size}:{facts.st_mtime_ns}"


def _sha256(chunks: Iterable[bytes]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


OPERATIONS: dict[str, Callable[[Fields, bytes], Reply]] = {
    "read": read,
    "pieces": pieces,
    "load": load,
    "write": write,
    "entries": entries,
    "links": links,
    "probe": probe,
    "resolve": resolve,
}
