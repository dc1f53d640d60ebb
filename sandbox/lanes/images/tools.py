"""The programs that lanes on an image are given, so that the image needs nothing but /bin/sh.

They are copies of this machine's: the runner's Python, bash, and the search tools' programs. Each has its own libraries
and dynamic loader, so the image's C library does not matter. `bin/NAME` is a script that starts it through that loader,
which takes no variable that a command would inherit. They are on no PATH.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from sandbox.errors import SetupError
from sandbox.fs import system
from sandbox.fs.files import FileLock, stamp
from sandbox.lanes.backends.backend import PYTHON, TOOLS, tool_command
from sandbox.lanes.backends.user_namespace import SYSTEM_PATH
from sandbox.lanes.images import store_entries

__all__ = ["PYTHON", "TOOLS", "tools_folder"]

_SYSTEM_PROGRAMS = ("bash", "rg", "grep", "find")
_LANES = Path(__file__).parents[1]
_RUN_IN_LANES = ("../runner/*.py", "network/ssh_connect.py", "network/sign_client.py")
_LIST_MODULES = """
import sys
for name in sys.argv[1:]:
    try:
        __import__(name)
    except ImportError:
        pass
for module in sys.modules.values():
    print(getattr(module, "__file__", ""), getattr(module, "__cached__", None) or "", sep="\\n")
"""
_CODECS = ("ascii", "idna", "latin_1", "unicode_escape", "utf_8", "utf_8_sig", "utf_16", "utf_16_le", "utf_16_be")
_HOSTS_LOCALES = ("/usr/lib/locale/C.utf8", "/usr/lib/locale/C.UTF-8")
_LOCALE = f"LOCPATH={TOOLS}/locale"
_PREAMBLES = {
    "grep": f"export {_LOCALE}\n",
    # bash would complain of an LC_ALL for which the image has no files that our C library can read. So it starts in
    # our locale, and puts the variables back before it runs anything.
    "bash": rf"""if [ "$1" = -c ]; then
    _restore="${{LC_ALL+LC_ALL=\$_LC_ALL;}} unset LOCPATH; ${{LOCPATH+export LOCPATH=\$_LOCPATH;}}"
    _script="{{ $_restore unset _LC_ALL _LOCPATH; }} 2>/dev/null; $2"
    shift 2
    set -- -c "$_script" "$@"
    export _LC_ALL="$LC_ALL" _LOCPATH="$LOCPATH" {_LOCALE} ${{LC_ALL+LC_ALL=C.UTF-8}}
fi
""",
}

_held: dict[Path, FileLock] = {}
"""Each folder is kept for as long as this process lives."""


class _CannotCopy(Exception):
    pass


def tools_folder() -> Path | None:
    """What to mount at `TOOLS`. None if this machine's programs cannot be run that way, as before glibc 2.33."""
    if sys.platform != "linux":
        return None
    entry = store_entries.entry_for(_identity())
    if entry not in _held or not store_entries.is_finished(entry):
        _held[entry] = store_entries.hold(entry, _copy_tools)
    return folder if (folder := entry / store_entries.FILES).exists() else None


@cache
def _identity() -> object:
    """Changes whenever the copy would. It serves one boot only, so that nothing waits for it to reach the disk."""
    programs = [(path, stamp(path)) for path in _programs().values()]
    return system.boot_id(), _modules(), programs, tool_command("python"), Path(__file__).read_bytes()


def _programs() -> dict[str, str]:
    python = f"{sys.base_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"
    found = {name: shutil.which(name, path=SYSTEM_PATH) for name in _SYSTEM_PROGRAMS}
    found["python"] = python if os.path.exists(python) else sys.executable
    return {name: os.path.realpath(path) for name, path in found.items() if path}


def _modules() -> list[str]:
    """Those of the standard library that code in a lane imports."""
    sources = "\n".join(path.read_text() for pattern in _RUN_IN_LANES for path in _LANES.glob(pattern))
    lines = re.findall(r"^ *(?:import ([\w., ]+)|from ([\w.]+) import)", sources, re.MULTILINE)
    names = {name for line in lines for name in re.findall(r"[\w.]+", " ".join(line))}
    standard = {name for name in names if name.partition(".")[0] in sys.stdlib_module_names}
    return sorted(standard | {f"encodings.{codec}" for codec in _CODECS})


def _copy_tools(folder: Path) -> dict[str, str]:
    store_entries.make_room(0)
    programs = _programs()
    try:
        extensions = _copy_modules(programs["python"], folder)
        for name, program in programs.items():
            _copy_program(name, program, extensions if name == "python" else [], folder)
    except _CannotCopy as error:
        shutil.rmtree(folder, ignore_errors=True)
        return {"failure": str(error)}
    except (OSError, subprocess.CalledProcessError) as error:
        raise SetupError(f"Cannot copy this machine's Python and bash for lanes on an image: {error}") from error
    for locale in filter(os.path.isdir, _HOSTS_LOCALES):
        shutil.copytree(locale, folder / "locale/C.utf8", dirs_exist_ok=True)
    for path in (folder, *folder.rglob("*")):  # Any user of an image may run them, whatever our umask.
        path.chmod(0o755)
    return programs


def _copy_modules(python: str, folder: Path) -> list[str]:
    """Python finds its library from where it is run, so the layout is kept. Returns the compiled modules."""
    listing = _run(python, "-I", "-S", "-X", "utf8", "-c", _LIST_MODULES, *_modules())
    listing.check_returncode()
    files = [path for path in listing.stdout.splitlines() if os.path.isfile(path)]
    library = Path(os.__file__).parent
    copy = folder / sys.platlibdir / library.name
    (copy / "lib-dynload").mkdir(parents=True)
    for path in map(Path, files):
        target = copy / "lib-dynload" / path.name
        with suppress(ValueError):
            target = copy / path.relative_to(library)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, target)  # With its time, by which Python knows that the bytecode is current.
    return [path for path in files if path.endswith(".so")]


def _copy_program(name: str, program: str, extensions: list[str], folder: Path) -> None:
    (folder / "bin").mkdir(exist_ok=True)
    listing = _run("ldd", program).stdout
    if not (loader := re.search(r"^\s*(/\S*/ld-\S+) ", listing, re.MULTILINE)):
        if name == "python":
            raise _CannotCopy(f"{program} has no dynamic loader")
        shutil.copy(program, folder / "bin" / name)  # It is linked statically.
        return
    if _run(loader[1], "--argv0", name, program, "--version").returncode:
        raise _CannotCopy(f"{loader[1]} cannot run {program} under another name")
    own = folder / "libexec" / name
    own.mkdir(parents=True)
    listing += _run("ldd", *extensions).stdout if extensions else ""
    for library, path in set(re.findall(r"^\s*([^\s/]+) => (/.*) \(0x", listing, re.MULTILINE)):
        shutil.copy(path, own / library)
    shutil.copy(program, own / "program")
    shutil.copy(loader[1], own / name)
    start = f'exec {" ".join(tool_command(name))} "$@"\n'
    (folder / "bin" / name).write_text("#!/bin/sh\n" + _PREAMBLES.get(name, "") + start)


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    env = {"PATH": SYSTEM_PATH, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env, cwd="/")
