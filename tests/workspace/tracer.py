"""Logs which module of ours looks at which path in a workspace. It cannot be removed, so it runs in its own process."""

import os
import sys
import threading
from functools import wraps

import sandbox

PACKAGE = os.path.dirname(sandbox.__file__) + "/"
EVENTS = ("open", "os.listdir", "os.scandir", "os.listxattr", "os.getxattr")
FUNCTIONS = ("stat", "lstat", "readlink", "access", "open")
"""These raise no audit event. `os.open` does, but without its `dir_fd`."""


def trace(workspace, log):
    """Append `module:function<TAB>operation<TAB>relative path` for each look, blaming our nearest frame outside fs/."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    readlink, busy = os.readlink, threading.local()

    def absolute(path, dir_fd):
        if isinstance(path, int):
            path = f"/proc/self/fd/{path}"
        path = os.fsdecode(path or ".")
        if dir_fd is not None and not path.startswith("/"):
            path = f"/proc/self/fd/{dir_fd}/{path}"
        if path.startswith("/proc/self/fd/"):
            number, _, rest = path.removeprefix("/proc/self/fd/").partition("/")
            path = os.path.join(readlink(f"/proc/self/fd/{number}"), rest)
        return os.path.abspath(path)

    def note(operation, path, dir_fd=None):
        if getattr(busy, "now", False):
            return
        busy.now = True
        try:
            path, frame = absolute(path, dir_fd), sys._getframe()
            while frame and f"{path}/".startswith(f"{workspace}/"):
                file = frame.f_code.co_filename
                if file.startswith(PACKAGE) and not file.startswith(PACKAGE + "fs/"):
                    culprit = f"{file.removeprefix(PACKAGE)}:{frame.f_code.co_name}"
                    os.write(descriptor, os.fsencode(f"{culprit}\t{operation}\t{os.path.relpath(path, workspace)}\n"))
                    break
                frame = frame.f_back
        except (OSError, ValueError):
            pass
        finally:
            busy.now = False

    def wrapped(function):
        @wraps(function)
        def call(path, *arguments, **options):
            note(function.__name__, path, options.get("dir_fd"))
            return function(path, *arguments, **options)

        return call

    sys.addaudithook(lambda event, arguments: event in EVENTS and note(event, arguments[0]))
    for name in FUNCTIONS:
        setattr(os, name, wrapped(getattr(os, name)))
