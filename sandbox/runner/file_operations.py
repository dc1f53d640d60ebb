"""The file operations that the runner does for the host's tools: reading, listing and replacing.

Each takes a request's fields and payload, and gives those of its answer. `lanes.lane_files` is the host's side.

Every path is absolute and was judged as it is spelled, so no operation opens through a symlink: that is ELOOP.
Lists of names travel in the payload, each ended by a NUL.

`write` replaces a file in one step, and loses nothing that others write meanwhile. It puts the new content in a file
with no name, takes leases on both files so that other writers wait, checks the old content, exchanges the two names,
and checks the old file once more. If anyone got to that first, the exchange is taken back.
"""

from __future__ import annotations

import codecs
import ctypes
import errno
import fcntl
import io
import os
import stat
import time
from contextlib import ExitStack, suppress

from sandbox.runner.hardening import open_folder

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from sandbox.runner.protocol import Fields

    Listing = tuple[list[str], list[str], bool, int]
    """A folder's folders and links, whether it has a `.gitignore`, and the number of its entries."""


MAX_READ_WHOLE = 8 << 20
"""A larger file is never read whole just to count its lines or to name its version."""
_CHUNK = 1 << 18
_SNIFF = 1 << 16
_SPECIAL = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket", stat.S_IFCHR: "a device", stat.S_IFBLK: "a device"}
_SEEK_TIMEOUT = 30.0
_RENAME_EXCHANGE, _SIGURG = 2, 23
_CLOSE_TIMEOUT = 0.25
"""Seconds in which a program that is just saving the file will have closed it."""
_OPEN_TIME = 0.0005
"""Seconds for an `open` that found the old file by its name to reach our lease."""
_COARSEST_CLOCK = 2_000_000_000
"""Nanoseconds. A folder changed more recently than this can change again and keep its times."""
MAX_LISTINGS = 100_000

_listings: dict[tuple[int, int], tuple[tuple[int, int], Listing]] = {}
"""By device and inode, with the folder's times."""


# Opening files and folders


class _Descriptor:
    """Closes a file descriptor at the end of a `with` block."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __enter__(self) -> int:
        return self._number

    def __exit__(self, *_: object) -> None:
        os.close(self._number)


def _descend(folder: str, made: list[str] | None = None) -> int:
    """An O_PATH descriptor of a folder. Given a list, it makes the folders that are missing and notes them there."""
    at, path = open_folder("/", os.O_PATH), ""
    for name in filter(None, folder.split("/")):
        path += "/" + name
        with _Descriptor(at) as parent:
            try:
                at = open_folder(name, os.O_PATH, parent)
            except NotADirectoryError:
                _refuse_link(os.stat(name, dir_fd=parent, follow_symlinks=False))
                raise
            except FileNotFoundError:
                if made is None:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=parent)
                    made.append(path)
                at = open_folder(name, os.O_PATH, parent)
    return at


def _open_folder(path: str, made: list[str] | None = None) -> _Descriptor:
    with _Descriptor(_descend(path, made)) as handle:
        return _Descriptor(open_folder(".", os.O_RDONLY, handle))


def open_parent(folder: str, make: bool = False) -> _Descriptor:
    """A folder in which to open or make a name, which takes no right to list it."""
    return _Descriptor(_descend(folder, [] if make else None))


def _open_file(path: str) -> io.BufferedReader:
    folder, name = os.path.split(path)
    with open_parent(folder) as parent:
        return _open_in(parent, name or ".")


def _open_in(parent: int, name: str) -> io.BufferedReader:
    """A regular file. Nothing else is opened, since merely opening a FIFO wakes whoever waits at its other end."""
    refuse_irregular(os.stat(name, dir_fd=parent, follow_symlinks=False))
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=parent)
    try:
        refuse_irregular(os.fstat(descriptor))
    except OSError:
        os.close(descriptor)
        raise
    return io.BufferedReader(io.FileIO(descriptor))


def _refuse_link(status: os.stat_result) -> None:
    if stat.S_ISLNK(status.st_mode):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def refuse_irregular(status: os.stat_result) -> None:
    _refuse_link(status)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, f"it is {_SPECIAL[stat.S_IFMT(status.st_mode)]}, not a regular file")


def _chunks(file: io.BufferedIOBase, codec: str | None = None) -> Iterator[bytes]:
    """The file in pieces, none of them empty. With a `codec`, turned into UTF-8."""
    chunks = iter(lambda: file.read(_CHUNK), b"")
    return (text.encode() for text in codecs.iterdecode(chunks, codec, "replace")) if codec else chunks


def version(status: os.stat_result, whole: bytes | None) -> str:
    """A name for the file's content: its SHA-256, or its stamp if it is too large to read whole."""
    return stamp(status) if whole is None or status.st_size > MAX_READ_WHOLE else sha256((whole,))


def stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def sha256(chunks: Iterable[bytes]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


# Reading


def read(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """Up to `length` bytes, from `skip` bytes into line `line`. With a `codec`, of the file turned into UTF-8."""
    with _open_file(fields["path"]) as file:
        status = os.fstat(file.fileno())
        whole = file.read(MAX_READ_WHOLE + 1) if status.st_size <= MAX_READ_WHOLE else None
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
    reply = {"size": status.st_size, "version": version(status, whole), "lines": lines, "skipped": skipped}
    reply.update(head=head[:32].hex(), binary=b"\0" in head, last=len(window) <= fields["length"])
    return reply, window[: fields["length"]]


def pieces(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """As `read`, in one pass, for `places` on rising lines. Each piece stops with its line, and is ended by a `\\n`."""
    with _open_file(fields["path"]) as file:
        head = file.read(32)
        file.seek(0)
        found = _windows(_chunks(file, fields.get("codec")), fields.get("places", ()), fields["length"])
        return {"head": head.hex()}, b"".join(window.partition(b"\n")[0] + b"\n" for window, _ in found)


def _windows(chunks: Iterator[bytes], places: Iterable[tuple[int, int]], length: int) -> Iterator[tuple[bytes, int]]:
    """For each line and number of bytes to skip in it: what follows, and how many the line had to skip."""
    deadline = time.monotonic() + _SEEK_TIMEOUT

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


def load(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """A whole file of at most `limit` bytes. With `to_replace`, only if `write` would replace it."""
    with _open_file(fields["path"]) as file:
        status = os.fstat(file.fileno())
        if fields.get("to_replace"):
            _check_replaceable(status)
        if status.st_size > fields["limit"]:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        data = file.read(status.st_size + 1)
        if len(data) > status.st_size:
            raise OSError(errno.ESTALE, "it is being written to")
    return {"version": version(status, data)}, data


# Listing


def entries(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """A folder's names, each after a letter for its kind."""
    with _open_folder(fields["path"]) as folder, os.scandir(folder) as found:
        names = [
            ("l" if e.is_symlink() else "d" if e.is_dir() else "f" if e.is_file() else "s") + e.name + "\0"
            for e in found
        ]
    return {}, os.fsencode("".join(names))


def links(fields: Fields, folders: bytes) -> tuple[Fields, bytes]:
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
        status = os.stat(folder, dir_fd=root, follow_symlinks=False)
        key, times = (status.st_dev, status.st_ino), (status.st_mtime_ns, status.st_ctime_ns)
        if (known := _listings.get(key)) and known[0] == times:
            return known[1]
        old_enough = time.time_ns() - max(times) > _COARSEST_CLOCK
        inner, names, has_gitignore, count = [], [], False, 0
        with _Descriptor(open_folder(folder, os.O_RDONLY, root)) as opened, os.scandir(opened) as found:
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
    if len(_listings) >= MAX_LISTINGS:
        _listings.clear()
    if old_enough:
        _listings[key] = times, listing
    return listing


def _leads_to_folder(root: int, link: str) -> bool:
    try:
        return stat.S_ISDIR(os.stat(link, dir_fd=root).st_mode)
    except OSError:
        return False


def probe(fields: Fields, paths: bytes) -> tuple[Fields, bytes]:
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
    status = os.stat(name, dir_fd=parent, follow_symlinks=False)
    if stat.S_ISLNK(status.st_mode):
        return "l", 0, os.readlink(name, dir_fd=parent)
    if not stat.S_ISREG(status.st_mode):
        return "d" if stat.S_ISDIR(status.st_mode) else "s", 0, ""
    if sniff:
        with _open_in(parent, name) as file:
            head = file.read(_SNIFF)
        if b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "b", status.st_size, ""
    return "f", status.st_size, ""


def resolve(fields: Fields, _: bytes) -> tuple[Fields, bytes]:
    """Where a path leads in this lane, for the host to judge."""
    return {}, os.fsencode(os.path.realpath(fields["path"]))


# Writing


def write(fields: Fields, data: bytes) -> tuple[Fields, bytes]:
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
    draft = ".sandbox-write-" + os.urandom(6).hex()
    with ExitStack() as stack:
        stack.callback(_remove, parent, draft)
        new = stack.enter_context(_stage(parent, draft, data, 0o666 if expect is None else 0o600))
        _lock(parent)
        was = None
        if expect is None:
            _create(parent, draft, name, new)
        else:
            old = stack.enter_context(_open_old(parent, name)).fileno()
            leased = _lease(new) and _lease_when_closed(old)
            status = _compare(old, expect, new)
            was = expect if status.st_size <= MAX_READ_WHOLE else stamp(status)
            if not os.fstat(new).st_nlink:
                os.link(f"/proc/self/fd/{new}", draft, dst_dir_fd=parent)
            _swap(parent, draft, name, _Version(old, status, leased), _Version(new, os.fstat(new), leased))
        return {"was": was, "version": version(os.fstat(new), data)}


def _stage(parent: int, draft: str, data: bytes, mode: int) -> _Descriptor:
    """Write the new file to disk, and open it for reading. It is called `draft` only if it cannot go without a name."""
    flags = os.O_RDWR | os.O_CLOEXEC
    try:
        # A file with no name leaves nothing behind if we are killed.
        descriptor = os.open(".", flags | os.O_TMPFILE, mode, dir_fd=parent)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
        descriptor = os.open(draft, flags | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent)
    with open(descriptor, "r+b") as new:
        new.write(data)
        new.flush()
        os.fsync(descriptor)
        new.seek(0)
        if any(new.read(_CHUNK) != data[at : at + _CHUNK] for at in range(0, len(data) + 1, _CHUNK)):
            raise OSError(errno.EIO, "what was read back differs from what was written")
        return _Descriptor(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_CLOEXEC))


def _create(parent: int, draft: str, name: str, new: int) -> None:
    """Unlike a rename, a link never replaces a file that has just appeared."""
    try:
        os.link(f"/proc/self/fd/{new}", name, dst_dir_fd=parent)
    except FileExistsError:
        raise stale() from None
    except PermissionError:  # This file system has no hard links, so the new file is called `draft`.
        if os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
            raise stale() from None
        os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)


def _open_old(parent: int, name: str) -> io.BufferedReader:
    try:
        return _open_in(parent, name)
    except FileNotFoundError:
        raise stale() from None


def _lock(folder: int) -> None:
    """Keep other sandboxes from between our comparison and our rename. Where locks fail, go on without."""
    for _ in range(2000):
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.001)
        except OSError:
            break
    return None


def _lease(descriptor: int) -> bool:
    """Take a read lease. The kernel grants it only while nobody has the file open for writing, and holds up whoever
    then opens it so, until we close it. Some file systems grant none."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGURG)  # which is ignored, where the default SIGIO would kill
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _lease_when_closed(descriptor: int) -> bool:
    deadline = time.monotonic() + _CLOSE_TIMEOUT
    while not _lease(descriptor):
        if time.monotonic() > deadline:
            raise OSError(errno.ETXTBSY, os.strerror(errno.ETXTBSY))
        time.sleep(0.002)
    return True


def _compare(old: int, expect: str, new: int) -> os.stat_result:
    """Check that the old file is as expected, and give the new one its group, mode and attributes."""
    status = os.fstat(old)
    _check_replaceable(status)
    with suppress(OSError):
        os.fchown(new, -1, status.st_gid)
    with suppress(OSError):
        for attribute in os.listxattr(old):
            with suppress(OSError):
                os.setxattr(new, attribute, os.getxattr(old, attribute))
    os.fchmod(new, stat.S_IMODE(status.st_mode))
    if sha256(iter(lambda: os.read(old, _CHUNK), b"")) != expect:
        raise stale()
    return status


class _Version:
    """An open file as it was at one moment."""

    def __init__(self, descriptor: int, status: os.stat_result, leased: bool) -> None:
        self._descriptor, self._stamp, self._leased = descriptor, stamp(status), leased

    def is_at(self, parent: int, name: str) -> bool:
        """Whether it has this name, is unchanged, and has no writer waiting to open it."""
        if self._leased and fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
            return False
        try:
            return stamp(os.stat(name, dir_fd=parent, follow_symlinks=False)) == self._stamp
        except FileNotFoundError:
            return False


def _swap(parent: int, draft: str, name: str, old: _Version, new: _Version) -> None:
    """Exchange the two files, and check the old one afterwards. If anyone got to it first, it goes back."""
    if not old.is_at(parent, name):
        raise stale()
    if not _exchange(parent, draft, name):
        os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        return
    if old.is_at(parent, draft):
        time.sleep(_OPEN_TIME)
        if old.is_at(parent, draft):
            return
    _exchange(parent, draft, name)
    if not new.is_at(parent, draft):
        kept = draft + ".kept"
        os.rename(draft, kept, src_dir_fd=parent, dst_dir_fd=parent)
        raise OSError(errno.EBUSY, f"other programs wrote to it meanwhile, and one's version is beside it as {kept}")
    raise stale()


def _exchange(parent: int, one: str, other: str) -> bool:
    """Swap two names in one step. False where the C library or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(parent, os.fsencode(one), parent, os.fsencode(other), _RENAME_EXCHANGE) == 0:
        return True
    cause = ctypes.get_errno()
    if cause in (errno.EINVAL, errno.ENOSYS):
        return False
    raise stale() if cause == errno.ENOENT else OSError(cause, os.strerror(cause))


def _remove(parent: int, name: str) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=parent)


def stale() -> OSError:
    return OSError(errno.ESTALE, "it changed in the meantime")


def _check_replaceable(status: os.stat_result) -> None:
    if status.st_nlink > 1:
        raise OSError(errno.EMLINK, "it is hard-linked")
    if status.st_uid != os.geteuid():
        raise OSError(errno.EPERM, "it belongs to another user, and replacing it would change its owner")
    if not status.st_mode & stat.S_IWUSR:
        raise OSError(errno.EACCES, "permission denied, since the file is read-only")


OPERATIONS: dict[str, Callable[[Fields, bytes], tuple[Fields, bytes]]] = {
    "read": read,
    "pieces": pieces,
    "load": load,
    "write": write,
    "entries": entries,
    "links": links,
    "probe": probe,
    "resolve": resolve,
}
