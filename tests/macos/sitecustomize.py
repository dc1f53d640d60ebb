"""With this folder on PYTHONPATH, the package takes this machine for a Mac. A service that it starts does too.

Linux's own calls are removed, /proc is refused, and Apple's calls are imitated as their manual pages describe them.
That shows that nothing relies on Linux, and not that macOS behaves so. `/.nofollow` and O_SEARCH are not imitated.
"""

import _socket
import ctypes
import errno
import fcntl
import importlib.machinery
import os
import re
import select
import selectors
import socket
import stat
import struct
import subprocess
import sys
from contextlib import suppress

LINUX_ONLY = re.compile(
    r"O_PATH|O_TMPFILE|O_NOATIME|(get|set|list|remove)xattr|memfd_create|pipe2|eventfd|pidfd_\w+|splice|unshare"
    r"|setns|sched_[gs]etaffinity|posix_f(advise|allocate)|fdatasync|copy_file_range|epoll|EPOLL\w+|SO_PEERCRED"
    r"|F_OFD_\w+|F_[GS]ET(LEASE|SIG|PIPE_SZ)|ST_NO(DEV|EXEC)|TCP_KEEPIDLE"
)
_SO_PEERCRED, _F_SETPIPE_SZ, _KEEPIDLE = socket.SO_PEERCRED, fcntl.F_SETPIPE_SZ, socket.TCP_KEEPIDLE
_LOAD = f"import sys; sys.path.insert(0, {os.path.dirname(__file__)!r}); sys.modules.pop('sitecustomize', 0)"
_LOAD += "; import sitecustomize"
_libc = ctypes.CDLL(None, use_errno=True)
_fcntl, _unlink, _open, _popen = fcntl.fcntl, os.unlink, os.open, subprocess.Popen.__init__


def _called_by_the_package(depth=2):
    return sys._getframe(depth).f_globals.get("__name__", "").partition(".")[0] == "sandbox"


class _Platform(str):
    """It is `darwin` to the package alone, since the standard library would look for Apple's frameworks."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other == ("darwin" if _called_by_the_package() else "linux")

    def __ne__(self, other):
        return other != ("darwin" if _called_by_the_package() else "linux")


def _refuse_linux(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc/", "/sys/")):
        if _called_by_the_package():
            raise FileNotFoundError(errno.ENOENT, "macOS has no such folder", arguments[0])
    elif event in ("socket.bind", "socket.connect") and isinstance(arguments[1], str):
        too_long = len(os.fsencode(arguments[1])) > 103 or arguments[1].startswith("/proc/")
        if too_long and _called_by_the_package():
            raise OSError("AF_UNIX path too long")


def _as_stored(path):
    """Linux remembers the spelling by which a file was opened, and macOS gives the disk's."""
    above, name = os.path.split(path)
    if not name or "/sandbox/scratch/" in path or "/sandbox/caches/" in path:  # Ours have one spelling, and are many.
        return path
    if os.stat(above).st_dev != os.stat("/").st_dev and name not in (names := os.listdir(above)):
        name = next((n for n in names if os.path.samestat(os.lstat(f"{above}/{n}"), os.lstat(path))), name)
    return os.path.join(_as_stored(above), name)


def _apples_fcntl(fd, command, *rest):
    if command == fcntl.F_GETPATH:
        return os.fsencode(_as_stored(os.readlink(f"/proc/self/fd/{fd}"))).ljust(1024, b"\0")
    return os.fsync(fd) if command == fcntl.F_FULLFSYNC else _fcntl(fd, command, *rest)


def _apples_unlink(*arguments, **options):
    try:
        _unlink(*arguments, **options)
    except IsADirectoryError as error:
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), error.filename) from None


def _apples_open(path, flags, *rest, **options):
    fd = _open(path, flags, *rest, **options)
    if flags & os.O_RDWR and stat.S_ISFIFO(os.fstat(fd).st_mode):
        _fcntl(fd, _F_SETPIPE_SZ, 8192)
    return fd


def _start_likewise(self, command, *rest, **options):
    if isinstance(command, list) and command[1:3] == ["-I", "-c"] and "sandbox.cli" in command[3]:
        command = [*command[:3], f"{_LOAD}\n{command[3]}", *command[4:]]
    _popen(self, command, *rest, **options)


class _ApplesLibc:
    def renamex_np(self, source, target, flag):
        return _libc.renameat2(-100, source, -100, target, {2: 2, 4: 1}[flag])

    def fsync_volume_np(self, fd, flags):
        return ctypes.get_errno() if _libc.syncfs(fd) else 0

    def fclonefileat(self, source, folder, name, flags):
        with suppress(OSError), open(name, "xb", opener=lambda *given: _open(*given, 0o600, dir_fd=folder)) as made:
            while data := os.pread(source, 1 << 20, made.tell()):
                made.write(data)
            os.fchmod(made.fileno(), os.fstat(source).st_mode & 0o1777)
            return 0
        return -1

    def copyfile(self, source, target, state, flags):
        return 0


class _ApplesSocket:
    def __init__(self, connection):
        self._pid, self._uid, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERCRED, 12))

    def getsockopt(self, level, option, size=None):
        return {(0, 1): struct.pack("II68x", 0, self._uid), (0, 2): self._pid}[level, option]


def _really_writing(found):
    """lsof takes a descriptor with O_PATH, which macOS lacks, for one that writes. virtiofsd holds many."""
    found = list(found)
    written = {pid: set(_inodes_written_by(pid)) for pid in {pid for _, pid in found}}
    return [(file, pid) for file, pid in found if file[1] in written[pid]]


def _inodes_written_by(pid):
    with suppress(OSError):
        for link in (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")):
            with suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    yield os.stat(link).st_ino


class _Imports:
    def find_spec(self, name, path, target=None):
        if name != "sandbox.fs.darwin":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_adapt(module):
            run(module)
            ask, writers = module.peer_credentials, module._list_writers
            module._list_writers = lambda: _really_writing(writers())
            module._libc, module._NO_LINKS, module._LSOF = _ApplesLibc(), "", "/usr/bin/lsof"
            module.peer_credentials = lambda connection: ask(_ApplesSocket(connection))

        spec.loader.exec_module = run_and_adapt
        return spec


for _module in (fcntl, os, select, socket, _socket):
    for _name in filter(LINUX_ONLY.fullmatch, dir(_module)):
        delattr(_module, _name)
selectors.DefaultSelector = selectors.PollSelector  # It stands in for kqueue.
del selectors.EpollSelector
del os.sendfile  # Apple's writes only to a socket.
os.__all__ = [name for name in os.__all__ if hasattr(os, name)]
fcntl.F_GETPATH, fcntl.F_FULLFSYNC, socket.TCP_KEEPALIVE = 50, 51, _KEEPIDLE
fcntl.fcntl, os.unlink, os.open, subprocess.Popen.__init__ = (
    _apples_fcntl,
    _apples_unlink,
    _apples_open,
    _start_likewise,
)
os.supports_dir_fd.update((os.unlink, os.open))
sys.platform = _Platform("linux")
sys.meta_path.insert(0, _Imports())
sys.addaudithook(_refuse_linux)
