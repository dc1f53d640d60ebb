"""Moves the runner from the host's file system into a private root, where commands are root and can change any file.

The runner starts as the host's Python, with every capability in the user namespace that owns the root. `enter` then:

1. Loads all the code that the runner will ever need, and turns imports off. Nothing in the root is run or loaded by us.
2. Mounts /proc, /dev, /sys and /sandbox, makes the root `/`, and detaches the host's file system.
3. Mounts the masks, the protected paths, and the pins that keep the folders above them from being renamed. The host's
   files are gone by then, so no link in the root can lead a mount astray.
4. Moves to a user namespace below, which has the image's ids and not the host's root. The mounts belong to the
   namespace above, so no capability here can undo one. Limits on processes count in this namespace alone.

`drop_capabilities` comes last. It leaves commands those of an ordinary container.
"""

from __future__ import annotations

import _socket
import ctypes
import fcntl
import os
import stat
import struct
import sys
from contextlib import suppress

from sandbox.runner.hardening import LIBC, die_with_parent, open_folder, prctl, system_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.runner.protocol import Fields

IMAGE_IDS = 65536
"""Ids from this one on are the host's."""
APT_SETTINGS = "/sandbox/apt.conf"

_NEW_CGROUP, _NEW_UTS, _NEW_IPC, _NEW_USERS, _NEW_NET = 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT, _BIND, _RECURSIVE = 1, 2, 4, 8, 0x20, 0x1000, 0x4000
_INERT = _NO_SUID | _NO_DEVICES | _NO_EXEC
_DETACH = 2
_SET_DUMPABLE, _DROP_FROM_BOUNDING_SET = 4, 24
_SET_INTERFACE_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41
_CAPABILITIES_VERSION = 0x20080522
# chown, dac_override, fowner, fsetid, kill, setgid, setuid, setpcap, net_bind_service, net_raw, sys_chroot,
# audit_write and setfcap.
_FOR_COMMANDS = (0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29, 31)
_FOR_THE_RUNNER = (19, 24)
"""sys_ptrace and sys_resource, to measure and tag the processes of every user."""

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
_DEVICE_LINKS.update((name, f"/proc/self/fd/{fd}") for fd, name in enumerate(("stdin", "stdout", "stderr")))
_KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi")
_CODECS = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "unicode_escape", "latin-1", "ascii")
_PROCESSORS = "sys/devices/system/cpu"


def enter(root: Fields, memory: int) -> None:
    _load_all_code()
    maps = {kind: _image_ids(kind) for kind in ("uid", "gid")}
    # Our own user is the one that can reach the root's folder, and the image's root the one that can own files there.
    sources = {target[1:]: os.open(source, os.O_PATH) for source, target in root["additions"]}
    if sys.argv[1]:
        sources["sys/fs/cgroup"] = os.open(sys.argv[1], os.O_PATH)
    _mount(root["path"], root["path"], flags=_BIND)
    os.chdir(root["path"])
    with suppress(PermissionError):  # as it is with one id
        os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    os.umask(0o022)
    _mount_own_folders(sources, memory // 2)
    system_call("pivot_root", b".", b".")
    _checked("umount", LIBC.umount2(b".", _DETACH))
    os.chdir("/")
    if not root["writable"]:
        _make_read_only("/")
    _guard(root["hidden"], root["protected"])
    _enter_own_user_namespace(maps)
    _socket.sethostname(root["hostname"])
    loopback = _socket.socket()
    fcntl.ioctl(loopback, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    loopback.close()
    die_with_parent()


def drop_capabilities() -> None:
    with open("/proc/sys/kernel/cap_last_cap", "rb") as file:
        for number in set(range(int(file.read()) + 1)).difference(_FOR_COMMANDS):
            prctl(_DROP_FROM_BOUNDING_SET, number)
    kept = sum(1 << number for number in (*_FOR_COMMANDS, *_FOR_THE_RUNNER))
    header, sets = struct.pack("Ii", _CAPABILITIES_VERSION, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0)
    _checked("capset", LIBC.capset(header, sets))


def _load_all_code() -> None:
    """OpenSSL reads its settings when it is first used, and the C library loads libgcc_s when a thread first ends."""
    from sandbox.runner import file_operations, root_files  # noqa: F401

    file_operations.sha256(())
    for codec in _CODECS:
        b"0000".decode(codec, "replace")
    with suppress(OSError):
        ctypes.CDLL("libgcc_s.so.1")
    sys.path.clear()
    sys.meta_path.clear()


def _image_ids(kind: str) -> bytes:
    """The map of a namespace below ours, in which the image's ids stay as they are."""
    with open(f"/proc/self/{kind}_map", "rb") as file:
        ranges = [(int(line.split()[0]), int(line.split()[2])) for line in file]
    kept = ((first, min(count, IMAGE_IDS - first)) for first, count in ranges if first < IMAGE_IDS)
    return b"".join(b"%d %d %d\n" % (first, first, count) for first, count in kept)


def _mount_own_folders(sources: dict[str, int], shared_memory: int) -> None:
    """The working directory is the root. Each folder gets a new file system, so no path in it is a command's."""
    _mount_new("proc", "proc", _INERT)
    # Where the image's root is the host's, it owns every setting of the kernel, and their modes too.
    for name in os.listdir("proc") if os.stat("proc/sys").st_uid == 0 else _KERNEL_SETTINGS:
        if not name.isdigit() and os.path.exists(f"proc/{name}") and not os.path.islink(f"proc/{name}"):
            _bind_read_only(f"proc/{name}", f"proc/{name}")
    for folder in ("dev", "sys", "sandbox"):
        _mount_new("tmpfs", folder, _NO_SUID | _NO_DEVICES, "mode=755")
    for name in _DEVICES:
        _make_file(f"dev/{name}")
        _bind_read_only(f"/dev/{name}", f"dev/{name}")
    for name, text in _DEVICE_LINKS.items():
        os.symlink(text, f"dev/{name}")
    _mount_new("devpts", "dev/pts", _NO_SUID | _NO_EXEC, "newinstance,ptmxmode=0666,mode=620")
    _mount_new("tmpfs", "dev/shm", _NO_SUID | _NO_DEVICES, f"mode=1777,size={shared_memory}")
    with suppress(OSError):
        os.makedirs(_PROCESSORS)
        _bind_read_only(f"/{_PROCESSORS}", _PROCESSORS)
    for target, source in sources.items():
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if stat.S_ISDIR(os.fstat(source).st_mode):
            os.mkdir(target)
        else:
            _make_file(target)
        _bind_read_only(f"/proc/self/fd/{source}", target)
        os.close(source)
    # With one id, apt cannot become its own user for downloads.
    _make_file(APT_SETTINGS[1:], b'APT::Sandbox::User "root";\n')
    for folder in ("dev", "sys", "sandbox"):
        _make_read_only(folder)


def _guard(hidden: list[str], protected: list[str]) -> None:
    """Root can read a file of any mode, but no device on a mount that allows none. So that is a file's mask."""
    hidden, protected = ([path for path in paths if os.path.exists(path)] for paths in (hidden, protected))
    above = {path[:end] for path in (*hidden, *protected) for end in range(1, len(path)) if path[end] == "/"}
    for folder in sorted(above):
        _mount(folder, folder, flags=_BIND | _RECURSIVE)
    for path in protected:
        if path != "/":
            _mount(path, path, flags=_BIND | _RECURSIVE)
        _make_read_only(path)
    for folder in above:  # A pin inside a protected folder is a mount of its own.
        if any(f"{folder}/".startswith(path.rstrip("/") + "/") for path in protected):
            _make_read_only(folder)
    for path in hidden:
        if os.path.isdir(path):
            _mount("tmpfs", path, "tmpfs", _INERT | _READ_ONLY, "mode=0")
        else:
            _bind_read_only("/dev/null", path, _NO_DEVICES)


def _enter_own_user_namespace(maps: dict[str, bytes]) -> None:
    """Only a process that stays above can write the maps."""
    entered, tell = os.pipe()
    if (helper := os.fork()) == 0:
        try:
            os.close(tell)
            os.read(entered, 1)
            for kind, text in maps.items():
                os.write(os.open(f"/proc/1/{kind}_map", os.O_WRONLY), text)
            os._exit(0)
        finally:
            os._exit(1)
    _checked("unshare", LIBC.unshare(_NEW_USERS | _NEW_NET | _NEW_IPC | _NEW_UTS | _NEW_CGROUP))
    prctl(_SET_DUMPABLE, 1)  # or the maps would belong to the host's root. No command has started yet.
    os.close(tell)
    os.close(entered)
    if os.waitpid(helper, 0)[1]:
        raise OSError("the ids of its user namespace cannot be mapped")


def _mount_new(kind: str, folder: str, flags: int, options: str = "") -> None:
    """Mount on the folder itself, whatever a command in another lane may put in its place meanwhile."""
    with suppress(FileExistsError):
        os.mkdir(folder)
    try:
        place = open_folder(folder, os.O_PATH)
    except NotADirectoryError:
        raise OSError(f"/{folder} is not a folder in the root") from None
    _mount(kind, f"/proc/self/fd/{place}", kind, flags, options)
    os.close(place)


def _make_file(path: str, content: bytes = b"") -> None:
    with open(path, "xb") as file:
        file.write(content)


def _bind_read_only(source: str, target: str, flags: int = 0) -> None:
    _mount(source, target, flags=_BIND)
    _make_read_only(target, flags)


def _make_read_only(path: str, flags: int = 0) -> None:
    _mount("", path, flags=os.statvfs(path).f_flag & _INERT | flags | _REMOUNT | _BIND | _READ_ONLY)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    _checked(f"mounting {kind or target}", LIBC.mount(*texts, ctypes.c_ulong(flags), options.encode()))


def _checked(what: str, result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{what} failed ({os.strerror(ctypes.get_errno())})")
