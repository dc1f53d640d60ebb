"""The host's side with Linux's calls removed. Each test runs in a process that has `sitecustomize.py`."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from sandbox.fs import polling
from sandbox.fs.polling import FolderPoller
from tests.machine import ORDINARY_USER, ROOT
from tests.support import git, until, write

AS_ON_MACOS = {"PYTHONPATH": str(Path(__file__).parent)}


def as_on_macos(*command, **options):
    done = subprocess.run(command, env=os.environ | AS_ON_MACOS, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def printed(code, folder, prefix=()):
    return as_on_macos(*prefix, sys.executable, "-c", textwrap.dedent(code), cwd=folder).split()


def test_the_package_imports_and_never_loads_the_side_for_linux(tmp_path):
    code = """
        import importlib, os, pkgutil, sys, sandbox
        for package in "fs policy workspace lanes pipeline service remote cli tools approval audit".split():
            for found in pkgutil.walk_packages([f"{sandbox.__path__[0]}/{package}"], f"sandbox.{package}."):
                if not found.name.endswith((".linux", ".mount_views", ".mount_root", "__main__")):
                    importlib.import_module(found.name)
        print(hasattr(os, "O_PATH"), "sandbox.fs.linux" in sys.modules, "sandbox.fs.darwin" in sys.modules)
    """
    assert printed(code, tmp_path) == ["False", "False", "True"]


def test_rules_and_guarded_paths_ignore_case_and_unicode_form(workspace):
    for name in (".ENV", "Sub/.Env.Local", ".ENV.BAK", "CAFE\u0301/notes", "README.md", ".VSCODE/Tasks.JSON"):
        write(workspace / name, "KEY=1")
    git(workspace, "init", "-q")
    write(workspace.parent / "policy.yaml", "deny: [{read: caf\u00e9/}]\nallow: [{edit: '**'}]")
    code = """
        import os, sandbox
        from sandbox.model import Change, ChangeKind
        from sandbox.policy import PolicySource
        from sandbox.workspace.door import Workspace
        policy = PolicySource(os.getcwd(), "../policy.yaml").current()
        door = Workspace(os.getcwd(), policy, "docker")
        open(".eNv.late", "w").close() if door.guarded_paths() else None
        guarded = door.guarded_paths()
        print(*sorted(ascii(os.path.relpath(path)) for path in guarded.hidden), "|")
        print(any(path.endswith("/.VSCODE/Tasks.JSON") or path.endswith("/.VSCODE") for path in guarded.protected))
        for path in (".GIT/config", ".git/HOOKS/pre-commit", "node_modules/a/.Git/CONFIG", "Notes.md"):
            change = Change(path, ChangeKind.CREATED)
            print(policy.judge_changes([change], door._context).action == "allow")
        door.close()
    """
    assert printed(code, workspace) == [
        *("'.ENV'", "'.ENV.BAK'", "'.eNv.late'", "'CAFE\\u0301'", "'Sub/.Env.Local'", "|", "True"),
        *("False", "False", "False", "True"),
    ]


def test_folders_that_shut_their_owner_out_are_read_and_removed(tmp_path):
    code = """
        import os
        from sandbox.fs import nofollow
        os.makedirs("top/a/b"), os.symlink("a", "top/link"), open("top/a/b/f", "w").close()
        for folder in ("top/a/b", "top/a"):
            os.chmod(folder, 0)
        with nofollow.NoFollowDir("top", print) as tree:
            print(*tree.names("a/b"), tree.stat("link/b"))
        os.chmod("top/a/b", 0), os.chmod("top/a", 0o111), os.chmod("top", 0)
        nofollow.remove("top")
        print(os.listdir())
    """
    assert printed(code, tmp_path, ORDINARY_USER) == ["a", "0", "a/b", "0", "f", "None", "[]"]


def test_a_file_that_a_program_writes_is_found(tmp_path):
    code = """
        import subprocess
        from sandbox.fs.open_files import holders
        open("read", "w").close()
        with subprocess.Popen("exec 3>>log 4<read; echo; exec cat", shell=True, stdin=-1, stdout=-1) as program:
            program.stdout.readline()
            print([(path, f"pid {program.pid}" in who) for path, who in holders(".", ["log", "read"]).items()])
        print(holders(".", ["log"], identify=False))
    """
    assert printed(code, tmp_path) == ["[('log',", "True)]", "{}"]


def test_the_service_starts_and_stops_at_a_path_too_long_for_a_socket(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ("long" * 30)))
    command = Path(sys.executable).with_name("sandbox")
    try:
        denied = subprocess.run(
            [command, "run", "sudo ls"], env=os.environ | AS_ON_MACOS, cwd=workspace, capture_output=True, text=True
        )
        assert denied.returncode == 126, denied.stderr
        assert list(tmp_path.glob("long*/sandbox/services/*"))
    finally:
        as_on_macos(command, "stop", "--all", cwd=ROOT)
    assert not [path for path in tmp_path.glob("long*/sandbox/services/*") if path.is_socket()]


def test_the_poller_names_all_that_changed_and_nothing_else(tmp_path):
    for name in ("same", "edited", "replaced", "removed", "folder/a"):
        write(tmp_path / name, "one")
    os.utime(tmp_path, (0, 0))
    poller = FolderPoller()
    poller.watch(str(tmp_path))
    assert not poller.pending()
    write(tmp_path / "edited", "three"), write(tmp_path / "new", ""), write(tmp_path / "folder/b", "")
    os.replace(tmp_path / "removed", tmp_path / "replaced")
    assert poller.pending()
    moved, made = poller.STRUCTURE, poller.STRUCTURE | poller.CREATE
    assert sorted((name, mask) for _, mask, name in poller.events()) == [
        *(("", 0), ("edited", 0), ("new", 0), ("new", made), ("removed", moved), ("replaced", 0), ("replaced", moved))
    ]
    assert not poller.pending()


def test_between_calls_the_library_says_when_to_look(tmp_path, monkeypatch):
    write(tmp_path / "src/a", "one"), write(tmp_path / "node_modules/b", "one")
    monkeypatch.setattr(polling, "_LOOKS_APART", 1e9)
    poller = FolderPoller()
    poller.watch(str(tmp_path)), poller.watch(str(tmp_path / "src"))
    assert not poller.is_quiet() and not poller.pending()
    until(poller.is_quiet)
    write(tmp_path / "node_modules/b", "two")
    assert all(poller.is_quiet() for _ in range(20))
    until(lambda: write(tmp_path / "src/a", "three") and not poller.is_quiet())

    monkeypatch.setattr(polling, "_LOOKS_APART", 0)  # Events can be lost, so a look comes due without any.
    assert poller.pending() and not any(poller.is_quiet() for _ in range(20))
    poller.close()
