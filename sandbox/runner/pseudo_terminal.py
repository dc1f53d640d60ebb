"""A job's terminal: a pseudo-terminal that is its three streams and controls its session."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import struct
import sys

from sandbox.runner.protocol import TERMINAL_COLUMNS, TERMINAL_ROWS

ENV = {
    "TERM": "xterm",
    # Python's newer prompt indents pasted blocks again, and prompt_toolkit would wait to hear where the cursor is.
    "PYTHON_BASIC_REPL": "1",
    "PROMPT_TOOLKIT_NO_CPR": "1",
}

# `posix_spawn` cannot start a session in every build of Python, so a second interpreter does, and becomes the program.
_TAKE_CONTROL = """
import _signal, fcntl, os, sys, termios
os.setsid()
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
    _signal.signal(number, _signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""
_UNLOCK, _GET_NUMBER, _SET_SIZE, _CONTROL = 0x40045431, 0x80045430, 0x5414, 0x540E
MAX_DESCRIBED = 200


def open_terminal() -> tuple[int, int]:
    """Our end and the job's. `os.openpty` would keep the GIL from the write monitor, which its opens wait for."""
    ours = os.open("/dev/ptmx", os.O_RDWR | os.O_NOCTTY)
    try:
        fcntl.ioctl(ours, _UNLOCK, bytes(4))
        fcntl.ioctl(ours, _SET_SIZE, struct.pack("4H", TERMINAL_ROWS, TERMINAL_COLUMNS, 0, 0))
        (number,) = struct.unpack("I", fcntl.ioctl(ours, _GET_NUMBER, bytes(4)))
        return ours, os.open(f"/dev/pts/{number}", os.O_RDWR | os.O_NOCTTY)
    except OSError:
        os.close(ours)
        raise


def taking_control(argv: list[str]) -> list[str]:
    """A command line that runs this one in a session of its own, with its stdin as the controlling terminal."""
    return [sys.executable, "-I", "-S", "-c", _TAKE_CONTROL, *argv]


def fork_taking_control(path: str, argv: list[str], env: dict[str, str], descriptors: dict[int, int]) -> int:
    """Do the same by a fork, in a private root, which has no interpreter of ours. Gives the new process's id."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        for number, descriptor in descriptors.items():
            os.dup2(descriptor, number)
        fcntl.ioctl(0, _CONTROL, 0)
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(number, _signal.SIG_DFL)
        os.execve(path, argv, env)
    finally:
        os._exit(127)


def readers(pids: list[int]) -> list[tuple[str, list[str]]]:
    """The directory and the first words of each of these processes whose stdin is a terminal."""
    found = []
    for pid in pids:
        try:
            if os.readlink(f"/proc/{pid}/fd/0").startswith(("/dev/pts/", "/dev/tty")):
                with open(f"/proc/{pid}/cmdline", "rb") as file:
                    found.append((os.readlink(f"/proc/{pid}/cwd"), os.fsdecode(file.read(256)).split("\0")))
        except OSError:
            continue
    return found[:MAX_DESCRIBED]
