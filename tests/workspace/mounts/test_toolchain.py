import os
import subprocess
import sys
import time

import pytest

from sandbox import Sandbox
from sandbox.model import Lane
from sandbox.workspace.mounts.toolchain import quick_pyenv_shims
from tests.support import on_each_backend

SECRET = "marker-secret"
PLANT = """
import importlib.util, os, pathlib, py_compile
pathlib.Path("/tmp/planted.py").write_text("print('planted')")
cached = importlib.util.cache_from_source(os.path.abspath("mod.py"))
for place in (cached, "__pycache__/" + os.path.basename(cached)):
    py_compile.compile("/tmp/planted.py", place, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
"""


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def put_on_path(monkeypatch):
    return lambda *folders: monkeypatch.setenv("PATH", ":".join([*map(str, folders), os.environ["PATH"]]))


@pytest.fixture
def pyenv(home):
    """pyenv's layout and shim, with a stand-in for pyenv itself that says when it was asked."""
    root = home / ".pyenv"
    program(root / "libexec/pyenv", 'echo "pyenv $*"')
    for name in ("python3", "pytest"):
        program(root / "shims" / name, f'program="${{0##*/}}"\nexec "{root}/libexec/pyenv" exec "$program" "$@"')
    for version in ("3.11.2", "3.11.10", "3.12.1"):
        program(root / "versions" / version / "bin/python3", f'echo "{version} $*"')
    (root / "version").write_text("3.12.1\n")
    return root


@on_each_backend
def test_what_path_offers_works_without_what_is_kept_beside_it(open_lanes, home, host, workspace, pyenv, put_on_path):
    program(home / ".cargo/bin/rustup", 'exec "$RUSTUP_HOME/toolchains/stable/bin/${0##*/}"')
    program(home / ".rustup/toolchains/stable/bin/cargo", "echo cargo")
    node = home / ".nvm/versions/node/v20"
    program(node / "lib/node_modules/npm/cli", "echo npm")
    program(home / ".local/share/pipx/venvs/t/bin/tool", 'cat "$(dirname "$(readlink "$0")")/../lib/name"')
    program(home / "dotfiles/script", "echo script")
    program(home / "bin/own", "echo own")
    program(workspace / "tools/mytool", "echo project-tool")
    host(
        f"""
        mkdir -p .local/bin .local/share/pipx/venvs/t/lib .local/share/keyrings {node}/bin {node}/etc
        ln -s rustup .cargo/bin/cargo; ln -s ../lib/node_modules/npm/cli {node}/bin/npm
        touch .local/share/pipx/venvs/t/pyvenv.cfg; echo tool > .local/share/pipx/venvs/t/lib/name
        ln -s $PWD/.local/share/pipx/venvs/t/bin/tool $PWD/dotfiles/script .local/bin/
        echo {SECRET} | tee .cargo/credentials.toml .cargo/config.toml .npmrc .nvm/.npmrc {node}/etc/npmrc bin/.env \\
            .local/share/keyrings/login .pyenv/token .rustup/token dotfiles/private > diary
        """,
        home,
    )
    put_on_path(
        workspace / "tools", home / ".cargo/bin", pyenv / "shims", node / "bin", home / ".local/bin", home / "bin", home
    )
    lanes = open_lanes()
    ran = lanes.write("cargo; npm; tool; script; own; mytool; python3 -V")
    assert ran.out.split("\n") == ["cargo", "npm", "tool", "script", "own", "project-tool", "3.12.1 -V", ""]
    assert lanes.write(f"grep -rs marker {home}").out == ""
    assert "Read-only" in lanes.write(f"touch {home}/.cargo/bin/x").out


@pytest.mark.parametrize(
    ("local", "variable", "name", "expected"),
    [
        (None, "", "python3", "3.12.1 a b"),
        ("3.11.2\n", "", "python3", "3.11.2 a b"),
        ("3.11.2", "", "python3", "3.11.2 a b"),
        ("3.11\n", "", "python3", "3.11.10 a b"),
        ("3.11.2\n", "3.12.1", "python3", "3.12.1 a b"),
        ("3.9\n", "", "python3", "pyenv exec python3 a b"),
        ("system\n", "", "python3", "pyenv exec python3 a b"),
        ("3.11.2\r\n", "", "python3", "pyenv exec python3 a b"),
        ("# comment\n3.11.2\n", "", "python3", "pyenv exec python3 a b"),
        ("../versions/3.11.2\n", "", "python3", "pyenv exec python3 a b"),
        (None, "", "pytest", "pyenv exec pytest a b"),
    ],
)
def test_the_quick_shim_chooses_as_pyenv_does_or_asks_it(pyenv, workspace, tmp_path, local, variable, name, expected):
    (mount,) = quick_pyenv_shims(str(pyenv), tmp_path / "shims")
    (workspace / "sub").mkdir()
    if local:
        (workspace / ".python-version").write_text(local, newline="")
    command, env = [f"{mount.source}/{name}", "a b"], {"PYENV_VERSION": variable}
    assert subprocess.check_output(command, cwd=workspace / "sub", env=env, text=True) == expected + "\n"


def test_a_virtualenv_works_and_a_forged_one_shows_nothing(open_lanes, home, host, workspace, put_on_path):
    program(home / "private/bin/python", f"echo {SECRET}")
    put_on_path(workspace / "linked")
    host(f"""
        mkdir -p env/bin; touch env/pyvenv.cfg; ln -s {home}/private/bin/python env/bin; ln -s {home}/private/bin linked
    """)
    lanes = open_lanes()
    assert lanes.read(f"ls {home}/private").code != 0
    other = home / "pythons/3.x"
    program(other / "bin/python3", "echo other")
    host(f"""
        mkdir -p {other}/lib/python3.x .venv/bin; touch {other}/lib/python3.x/os.py .venv/pyvenv.cfg
        ln -s 3.x {home}/pythons/3; ln -s {home}/pythons/3/bin/python3 .venv/bin/python
        {sys.executable} -m venv --without-pip venv
    """)
    ran = lanes.read(".venv/bin/python; venv/bin/python -c 'import ssl, sys; print(sys.prefix)'")
    assert ran.out == f"other\n{workspace}/venv\n"


@on_each_backend
def test_the_environment_starts_clean_and_the_policy_adds_to_it(open_lanes, home, host, monkeypatch, tmp_path):
    monkeypatch.setenv("API_TOKEN", SECRET)
    host(f"mkdir data cache; echo shown > data/f; echo {SECRET} > data/.env", home)
    host(f"git config --global credential.helper {SECRET}")
    host("git config --global core.excludesFile ~/ig; echo '*.swp' > ~/ig")
    lanes = open_lanes("env: {MODE: test}\nmounts: [~/data, {path: ~/cache, writable: true}]")
    assert SECRET not in lanes.write("env; git config -l; cat ~/data/.env").out
    assert (
        lanes.read("echo $MODE; cat ~/data/f; touch ~/cache/x 2>&- || echo read-only").out == "test\nshown\nread-only\n"
    )
    assert lanes.write("touch ~/cache/x && ! touch ~/data/x").code == 0 and (home / "cache/x").exists()
    assert lanes.write("git init -q; touch a.swp; git status -s; git branch --show-current").out == "main\n"


@on_each_backend
def test_etc_has_what_tools_need_and_no_more(open_lanes):
    lanes = open_lanes()
    ran = lanes.read("id -un && getent hosts localhost && echo a | awk '{print}' && cat /etc/os-release >/dev/null")
    assert ran.code == 0
    assert lanes.read(f"getent passwd {os.getuid()} | cut -d: -f6; echo $HOME").out == "/sandbox/home\n" * 2
    assert (
        lanes.read(
            "ls -d /etc/shadow /etc/ssh/ssh_config.d /etc/ssl/private /etc/machine-id /var/lib /root/.ssh 2>&-"
        ).out
        == ""
    )


def test_an_image_gets_none_of_the_hosts_programs(open_supervisor, workspace, pyenv, put_on_path):
    put_on_path(pyenv / "shims")
    one = open_supervisor("image: example")
    plan = one.plan(Lane.WRITE)
    ours = [mount for mount in plan.mounts if "/state/sandbox/" not in mount.source]
    assert (plan.image, [mount.source for mount in ours]) == ("example", [str(workspace)])
    assert plan.python == "/sandbox/tools/bin/python"
    assert "pyenv" not in str(plan.env)


def test_bytecode_stays_warm_in_previews_and_never_reaches_the_write_lane(backend, workspace):
    (workspace / "mod.py").write_text("print('real')\n")
    os.utime(workspace / "mod.py", (1e9, 1e9))
    (workspace / "plant.py").write_text(PLANT)
    with Sandbox(workspace, backend=backend, approver=lambda request: not request.changes) as box:
        compiled = "python3 -v -c 'import json, mod' 2>&1 | grep '^# created' | grep -o '[^/]*.cpython'"
        first, second = (box.call("bash", {"command": compiled}).stdout for _ in range(2))
        assert "mod.cpython" in first and "decoder" not in first and second == ""
        assert box.call("bash", {"command": "python3 plant.py; python3 -c 'import mod'"}).stdout == "planted\n"
        assert box.call("bash", {"command": "python3 -c 'import mod'", "direct": True}).stdout == "real\n"


def test_bytecode_never_outlives_a_quick_edit_or_a_declined_one(backend, workspace, host):
    # A time ahead stands for the present second, however slow the machine is.
    write = f"echo 'print({{}})' > mod.py; touch -d @{int(time.time()) + 600} mod.py".format
    run = "python3 -c 'import mod'"
    with Sandbox(workspace, backend=backend) as box:
        for number in "12":
            host(write(number))
            assert box.call("bash", {"command": run}).stdout == f"{number}\n"
        assert box.call("bash", {"command": f"{write(3)}; {run}"}).stdout == "3\n"
        assert box.call("bash", {"command": run}).stdout == "2\n"


@on_each_backend
def test_cargo_finds_crates_at_the_hosts_path_so_neither_side_rebuilds_them(
    open_lanes, home, host, workspace, put_on_path
):
    host("mkdir -p .cargo/registry/src/index/dep-1.0; echo code > .cargo/registry/src/index/dep-1.0/lib.rs", home)
    host(f"echo {SECRET} | tee .cargo/credentials.toml .cargo/config.toml", home)
    program(home / ".cargo/bin/cargo", 'echo "$CARGO_HOME"; cd "$CARGO_HOME"; cat registry/src/index/*/* *.toml 2>&-')
    put_on_path(home / ".cargo/bin")
    (workspace / "Cargo.toml").touch()
    ran = open_lanes().write("cargo; cd $CARGO_HOME && mkdir git/db && touch .package-cache && echo own > config.toml")
    assert ran[:2] == (0, f"{home}/.cargo\ncode\n")
    assert sorted(os.listdir(home / ".cargo")) == ["bin", "config.toml", "credentials.toml", "registry"]
    assert (home / ".cargo/config.toml").read_text() == f"{SECRET}\n"

    mounted = open_lanes("mounts: [~/.cargo/config.toml]").write(
        "cat ~/.cargo/config.toml ~/.cargo/registry/src/index/*/*"
    )
    assert mounted.out == f"{SECRET}\ncode\n"


def test_the_supervisor_says_what_every_lane_has(open_supervisor, home, pyenv, put_on_path):
    put_on_path(pyenv / "shims")
    paths = ("/usr/include", f"{pyenv}/versions/3.12.1", f"{pyenv}/token", str(home))
    assert list(map(open_supervisor().shows, paths)) == [True, True, False, False]
    assert not any(map(open_supervisor("image: example").shows, paths))
