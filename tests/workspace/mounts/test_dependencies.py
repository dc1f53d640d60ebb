"""The user's packages and the workspace's downloads, in real lanes. Secrets are harmless markers."""

import os
import subprocess
import sys
import tomllib
import zipfile

import pytest

from sandbox.lanes.cache_store import CacheStore
from sandbox.model import Access, Lane, Process
from sandbox.service import ipc
from sandbox.workspace.mounts.dependencies import chosen_settings
from sandbox.workspace.mounts.tool_folders import TOOL_FOLDERS
from tests.support import Person, bash, on_each_backend, sleep_marker, sleepers, until, write

SECRET = "marker-secret"
NETWORK = Access(network=True)
PLACES = ("~/.m2/repository", "~/.npm/_cacache", "~/.cache/unknown-tool")
"""One that the user has, one that they lack, and one that has no row."""
LISTING = f"cat {' '.join(place + '/*' for place in PLACES)} 2>&-"


def adding(name):
    return "; ".join(f"mkdir -p {place}; echo {name} > {place}/{name}" for place in PLACES)


@pytest.fixture(autouse=True)
def _with_no_tool_moved(monkeypatch):
    for name in (*(row.variable for row in TOOL_FOLDERS), "NPM_CONFIG_CACHE", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        if name and name != "PYENV_ROOT":
            monkeypatch.delenv(name, raising=False)


@pytest.fixture
def jar(home):
    return write(home / ".m2/repository/a.jar", "users\n")


@pytest.fixture
def without_overlays(monkeypatch):
    monkeypatch.setattr("sandbox.lanes.cache_layers.why_no_overlay", lambda backend: "the kernel is too old.")


def test_every_row_is_shown_and_nothing_beside_it(open_lanes, home):
    rows = [row for row in TOOL_FOLDERS if not (row.only_if_there and row.variable)]
    folders = [os.path.normpath(f"{row.usual}/{part}") for row in rows for part in row.packages]
    for folder in folders:
        write(home / folder / "package", folder + "\n")
        write((home / folder).parent / "token", SECRET)
    for name in (".m2/settings.xml", ".gradle/gradle.properties", ".gem/credentials", ".cache/go-build/a"):
        write(home / name, SECRET)
    lanes = open_lanes()
    for run in (lanes.read, lanes.write):
        assert run(f"cd; cat {' '.join(folder + '/package' for folder in folders)}").out.split() == folders
        assert run(f"grep -Rs marker {home}/.[a-z]* {home}/go ~ /sandbox/cache").out == ""


@on_each_backend
def test_a_credential_inside_a_tools_folder_is_not_shown(open_box, backend, home, workspace, monkeypatch):
    write(home / ".nvm/versions/node/v22/bin/node", "")
    monkeypatch.setenv("PATH", f"{home}/.nvm/versions/node/v22/bin:{os.environ['PATH']}")
    beside_a_package = (
        ".nvm/versions/node/v20/etc/npmrc",
        ".conda/envs/a/.condarc",
        ".conda/envs/b/conda-meta/state",
        ".local/share/virtualenvs/a/pip.conf",
        ".cache/pypoetry/virtualenvs/a/pip.conf",
    )
    for name in beside_a_package:
        write(write(home / name, SECRET).parent / "package", "shown\n")
    write(home / ".config/mise/config.toml", f'[tools]\na = {{version = "1", install_env = {{KEY = "{SECRET}"}}}}')
    box = open_box(Person(True), backend=backend)
    folders = " ".join(f"~/{os.path.dirname(name)}/" for name in beside_a_package)
    write(workspace / "list", f"grep -Rh . {folders} ~/.config/mise/")
    for direct in (False, True):
        found = bash(box, "sh list", direct=direct).stdout
        assert '"version" = "1"' in found
        assert found.count("shown") == len(beside_a_package)
        assert SECRET not in found
    assert SECRET not in box.call("read_file", {"path": str(home / beside_a_package[1])}).output


def test_an_environment_that_is_made_meanwhile_shows_no_credential(open_lanes, home):
    write(home / ".conda/envs/a/pip.conf", SECRET)
    lanes = open_lanes()
    assert lanes.write("cat ~/.conda/envs/*/pip.conf").out == ""
    write(home / ".conda/envs/b/pip.conf", SECRET)
    assert lanes.write("cat ~/.conda/envs/*/pip.conf; ls ~/.conda/envs").out == "a\nb\n"


def test_playwrights_browsers_are_shown_without_its_profiles(open_lanes, home):
    folder, lanes = home / ".cache/ms-playwright", open_lanes()
    listing = f"cat ~/.cache/ms-playwright/*/file {folder}/mcp*/file"
    write(folder / "chromium-1/file", "users\n")
    assert lanes.write("cd ~/.cache/ms-playwright; mkdir webkit-1; echo own > webkit-1/file; " + listing).out
    write(folder / "mcp-chrome/file", SECRET)
    write(folder / "firefox-1/file", "later\n")
    for run in (lanes.write, lanes.read):
        assert run(listing + " 2>&-").out == "users\nlater\nown\n"


@on_each_backend
def test_downloads_reach_every_later_call_and_never_the_users_home(open_box, backend, jar, tmp_path):
    box = open_box(Person(True), "read_only: [sh list]", backend)
    write(tmp_path / "project/list", LISTING)

    def seen(box):
        results = [bash(box, "sh list"), bash(box, "sh ./list"), bash(box, "sh list", direct=True)]
        assert [result.lane for result in results] == ["read", "preview", "write"]
        return {result.stdout for result in results}

    assert seen(box) == {"users\n"}
    write(tmp_path / "project/fetch", f"{adding('b')}; echo changed > ~/.m2/repository/a.jar")
    assert bash(box, "sh fetch", network=True).exit_code == 0
    assert seen(box) == {"changed\nb\nb\nb\n"}
    box.close()
    assert seen(open_box(Person(True), "read_only: [sh list]", backend)) == {"changed\nb\nb\nb\n"}
    assert os.listdir(jar.parent) == ["a.jar"] and jar.read_text() == "users\n"


def test_another_workspace_has_none_of_them(open_lanes, tmp_path):
    open_lanes().write(adding("b"))
    (tmp_path / "other").mkdir()
    assert open_lanes(folder=tmp_path / "other").write(LISTING).out == ""


@on_each_backend
def test_what_an_unapproved_call_writes_reaches_only_its_own_kind(open_box, backend, jar, workspace):
    write(workspace / "list", LISTING)
    write(workspace / "plant", f"{adding('planted')}; rm ~/.m2/repository/a.jar; echo bad >> ~/.m2/repository/b")
    write(workspace / "fetch", adding("b"))
    box = open_box(Person(True), "read_only: [sh plant]", backend)
    bash(box, "sh fetch", direct=True)
    assert [bash(box, command).lane for command in ("sh plant", "sh ./plant")] == ["read", "preview"]
    assert bash(box, "sh list").stdout.count("planted") == len(PLACES)
    for more in ({"direct": True}, {"network": True}):
        assert bash(box, "sh list", **more).stdout == "users\nb\nb\nb\n"


def test_a_reader_with_the_network_or_a_secret_has_nothing_that_other_readers_wrote(open_lanes, jar):
    lanes = open_lanes()
    assert lanes.read(f"{adding('planted')}; echo planted | tee ~/.curlrc > /tmp/a").code == 0
    for access in (NETWORK, Access(ports=(1,)), Access(env=("KEY",))):
        assert lanes.read(f"{LISTING}; cat ~/.curlrc /tmp/a 2>&-", access).out == "users\n"


def test_a_call_with_a_secret_keeps_packages_but_no_other_file(open_lanes, jar):
    lanes = open_lanes()
    assert lanes.write(f"{adding('b')}; echo {SECRET} > $TMPDIR/token", Access(env=("KEY",))).code == 0
    assert lanes.read(f"{LISTING}; cat $TMPDIR/token 2>&-").out == "users\nb\nb\n"


def test_what_a_lane_removes_again_is_not_kept(open_lanes):
    lanes = open_lanes()
    lanes.write(adding("partial"))
    lanes.write(f"{adding('whole')}; rm {' '.join(place + '/partial' for place in PLACES)}")
    assert lanes.read(LISTING).out == "whole\n" * len(PLACES)


def test_a_link_that_a_lane_leaves_leads_the_host_nowhere(open_lanes, tmp_path):
    victim = write(tmp_path / "victim/file", "intact")
    lanes = open_lanes()
    lanes.write(f"ln -s {victim.parent} ~/.cache/d")
    lanes.write("rm ~/.cache/d; mkdir ~/.cache/d; echo new | tee ~/.cache/d/file ~/.cache/d/more")
    assert lanes.read("cat ~/.cache/d/file").out == "new\n"
    assert os.listdir(victim.parent) == ["file"] and victim.read_text() == "intact"


def test_a_job_goes_on_when_a_download_replaces_its_lane(open_box):
    box = open_box(Person(True))
    job = bash(box, "sleep 600", background=True).job
    bash(box, "sh -c 'echo b > ${HOME}/.npm/_cacache/b'", network=True)
    assert bash(box, "sh -c 'cat ${HOME}/.npm/_cacache/b'", direct=True).stdout == "b\n"
    assert [(each.id, each.running) for each in box.jobs] == [(job, True)]


def test_starting_a_job_is_no_failure_for_which_its_lane_is_replaced(open_lanes, home, jar):
    lanes, marker = open_lanes(), sleep_marker()
    with lanes.lanes.lease(Lane.WRITE) as lease:
        lease.start(Process(f"sleep {marker}", lanes.lanes.workspace, 60))
    until(lambda: sleepers(marker))
    write(home / ".m2/repository/new/b.jar", "there")
    assert lanes.write(f"pkill -xf 'sleep {marker}'").code == 0


def test_what_the_user_installs_meanwhile_is_found(open_lanes, home, jar):
    lanes = open_lanes()
    for path in (".m2/repository/new/b.jar", "go/pkg/mod/c"):
        assert lanes.write(f"cat ~/{path}").code == 1
        write(home / path, "there")
        assert lanes.write(f"cat ~/{path}").out == "there"


def test_the_users_newer_index_wins_over_a_kept_copy(open_lanes, jar):
    assert (
        open_lanes().write("echo kept >> ~/.m2/repository/a.jar; touch -d yesterday ~/.m2/repository/a.jar").code == 0
    )
    assert open_lanes().write(LISTING).out == "users\n"


def test_a_lane_starts_after_the_user_has_removed_a_cache(open_lanes, host, home, jar):
    lanes = open_lanes()
    lanes.read("true")
    host("rm -r .m2", home)
    assert lanes.read("true", Access(env=("KEY",))).code == lanes.write(adding("b")).code == 0


def test_a_rule_hides_a_cache_or_a_part_of_it(open_lanes, home, jar):
    write(home / ".m2/repository/private/b.jar", SECRET)
    assert open_lanes("deny: [{read: ~/.m2}]").write(f"cat {jar} ~/.m2/repository/a.jar 2>&-").out == ""
    lanes = open_lanes("deny: [{read: ~/.m2/repository/private}]")
    assert lanes.write("cat ~/.m2/repository/{a.jar,private/b.jar} 2>&-").out == "users\n"


@pytest.mark.parametrize("pattern", ["~/.m2/repository/com/corp-*", "~/.m2/**/b.jar"])
def test_a_wildcard_that_is_aimed_at_a_cache_holds_at_any_depth(open_lanes, home, pattern):
    write(home / ".m2/repository/com/corp-a/b.jar", SECRET)
    write(home / ".npm/_cacache/a", "users\n")
    lanes = open_lanes(f"deny: [{{read: '{pattern}'}}, {{read: '*.other'}}, {{read: '~/.npm/*.log'}}]")
    assert lanes.write("cat ~/.m2/repository/com/*/* ~/.npm/_cacache/a 2>&-").out == "users\n"


def test_a_rule_holds_in_a_cache_that_appears_later(open_lanes, home):
    lanes = open_lanes("deny: [{read: ~/go/pkg/mod/private}]")
    lanes.write("true")
    write(home / "go/pkg/mod/private/a", SECRET)
    write(home / "go/pkg/mod/public/a", "public\n")
    for run in (lanes.write, lanes.read):
        assert run("cat ~/go/pkg/mod/*/a 2>&-").out == "public\n"


@pytest.mark.parametrize("config", [".cache/pre-commit/repo1/.git/config", "go/pkg/mod/cache/vcs/1/config"])
def test_a_cache_is_withheld_once_a_clone_in_it_has_a_login(open_lanes, home, config):
    write(home / config, "url = ssh://git@example.com/a\n")
    lanes = open_lanes()
    assert lanes.write(f"cat ~/{config}").out == "url = ssh://git@example.com/a\n"
    later = write(home / config.replace("1", "2"), f"url = https://{SECRET}@example.com/b\n")
    for run in (lanes.write, lanes.read):
        assert run(f"cat {later} ~/{later.relative_to(home)} 2>&-").out == ""


def test_a_variable_moves_a_cache_but_not_onto_the_home_folder(open_lanes, home, monkeypatch):
    write(home / "work/pkg/mod/a", "moved\n")
    write(home / "diary", SECRET)
    write(home / "gems/diary", SECRET)
    monkeypatch.setenv("GOPATH", str(home / "work"))
    monkeypatch.setenv("PIP_CACHE_DIR", str(home))
    assert open_lanes().read(f"cat $GOMODCACHE/a {home}/diary {home}/gems/diary 2>&-").out == "moved\n"


def test_a_cache_on_another_disk_is_there_by_each_of_its_names(open_lanes, home, tmp_path):
    real = write(tmp_path / "disk/pypoetry/a", "there\n")
    (home / ".cache").symlink_to(tmp_path / "disk")
    assert open_lanes().write(f"cat {real} {home}/.cache/pypoetry/a ~/.cache/pypoetry/a").out == "there\n" * 3


def test_a_workspace_that_is_the_home_folder_keeps_its_downloads_apart(open_lanes, home, jar):
    lanes = open_lanes(folder=home)
    assert lanes.write(adding("b")).code == 0
    assert lanes.read(LISTING).out == "b\nb\nb\n" and os.listdir(jar.parent) == ["a.jar"]


def test_the_file_tools_read_a_dependency_unasked(open_box, jar):
    box = open_box(person := Person(True))
    bash(box, "sh -c 'echo fetched > ${HOME}/.npm/_cacache/b'", direct=True)
    assert "users" in box.call("grep", {"pattern": "users", "path": str(jar.parent), "output_mode": "content"}).output
    assert "fetched" in box.call("read_file", {"path": "/sandbox/home/.npm/_cacache/b"}).output
    assert len(person.asked) == 1


def test_pnpm_is_given_the_users_store_even_before_there_is_one(open_lanes, home, monkeypatch):
    write(home / "bin/pnpm", "").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    store = home / ".local/share/pnpm/store"
    assert open_lanes().write(f"cat ~/.config/pnpm/rc; echo b > {store}/b").out == f"store-dir={store}\n"
    assert open_lanes().read(f"cat {store}/b").out == "b\n" and not store.exists()


@pytest.mark.slow
def test_chromium_renders_a_page_and_dpkg_knows_it(open_box, workspace, backend):
    page = write(workspace / "a.html", "<p id=a></p><script>a.textContent = 6 * 7</script>")
    offline = "--disable-background-networking --host-resolver-rules='MAP * ~NOTFOUND'"
    command = f"chromium --headless --no-sandbox {offline} --dump-dom file://{page}; dpkg -s chromium"
    printed = bash(open_box(backend=backend), command, timeout=300).stdout
    assert ">42<" in printed and "Status: install ok installed" in printed


def test_the_service_is_started_with_every_variable_of_the_table():
    named = {row.variable: "/x" for row in TOOL_FOLDERS if row.variable}
    assert ipc.service_environ(named) == named


def test_installed_programs_last_beside_the_users(open_lanes, home, monkeypatch):
    write(home / ".local/bin/theirs", "#!/bin/sh\necho theirs").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/.local/bin:{os.environ['PATH']}")
    open_lanes().write("echo 'echo ours' > ~/.local/bin/ours; chmod +x ~/.local/bin/ours", NETWORK)
    assert open_lanes().read("theirs; ~/.local/bin/theirs; ours").out == "theirs\ntheirs\nours\n"
    assert os.listdir(home / ".local/bin") == ["theirs"]


def test_the_store_stays_under_its_limit_by_dropping_whole_caches(open_lanes, workspace, home, jar):
    lanes = open_lanes("limits: {cache: 3MB}")
    lanes.write("cd ~/.m2/repository; head -c 1M /dev/zero | tee old-1 > old-2")
    lanes.write("head -c 2M /dev/zero > ~/.npm/_cacache/new")
    assert lanes.read("ls ~/.m2/repository; ls ~/.npm/_cacache").out == "a.jar\nnew\n"
    assert CacheStore.of(str(workspace)).size() < 3 << 20


def test_the_store_of_a_workspace_that_is_gone_is_removed(open_lanes, tmp_path):
    (gone := tmp_path / "gone").mkdir()
    lanes = open_lanes(folder=gone)
    lanes.write(adding("b"))
    lanes.door.close()
    gone.rmdir()
    store = CacheStore.of(str(gone)).path
    assert store.exists()
    open_lanes().read("true")
    until(lambda: not store.exists())


def test_without_overlays_a_lane_has_the_users_cache_until_it_has_downloads(open_lanes, jar, without_overlays):
    lanes = open_lanes()
    assert lanes.write(LISTING).out == lanes.read(LISTING).out == "users\n"
    assert lanes.write(adding("b"), NETWORK).code == 0
    lanes.read(f"{adding('planted')}; echo planted >> ~/.m2/repository/b")
    assert open_lanes().write(LISTING).out == "b\nb\nb\n"
    assert lanes.run(Lane.READ, "cat ~/.m2/repository/b").out == "b\n" and os.listdir(jar.parent) == ["a.jar"]


def test_settings_have_only_the_keys_of_their_row_and_no_login(tmp_path):
    text = f"""\ufeff[tools]\r
node = ["20", {{version = "18"}}]\r
"npm:a.b" = {{version = "1"}}\r
private = "https://me:{SECRET}@example.com/tool"\r
[env]\r
TOKEN = "{SECRET}"\r
"""
    chosen = chosen_settings(str(write(tmp_path / "config.toml", text)), ("tools.*",))
    assert tomllib.loads(chosen.decode()) == {"tools": {"node": ["20", {"version": "18"}], "npm:a.b": {"version": "1"}}}
    lines = write(tmp_path / "env", f"GOFLAGS=-mod=mod\nGOAUTH={SECRET}\n")
    assert chosen_settings(str(lines), ("GOFLAGS",)) == b"GOFLAGS=-mod=mod\n"
    assert chosen_settings(str(write(tmp_path / "bad.toml", "[tools")), ("*",)) == b""


def test_settings_are_where_their_tool_looks_and_follow_the_users(open_lanes, home):
    lanes = open_lanes()
    for version in ("18", "20"):
        write(home / ".config/mise/config.toml", f'[tools]\nnode = "{version}"\n[env]\nA = "{SECRET}"')
        assert lanes.write("cat ~/.config/mise/config.toml").out == f'"tools"."node" = "{version}"\n'


@pytest.mark.slow
def test_go_builds_offline_from_the_users_modules_and_from_downloaded_ones(open_box, host, workspace, monkeypatch):
    for name in ("had", "new"):
        module, folder = f"module example.com/{name}\n", workspace / f"proxy/example.com/{name}/@v"
        write(folder / "v1.0.0.mod", module)
        write(folder / "v1.0.0.info", {"Version": "v1.0.0"})
        with zipfile.ZipFile(folder / "v1.0.0.zip", "w") as archive:
            archive.writestr(f"example.com/{name}@v1.0.0/go.mod", module)
            archive.writestr(f"example.com/{name}@v1.0.0/a.go", f'package {name}\nconst Name = "{name}"\n')
    write(workspace / "go.mod", "module app\ngo 1.18\n")
    source = 'package main\nimport ("example.com/had"; "example.com/new")\nfunc main() { print(had.Name, new.Name) }'
    get = f"GOFLAGS=-modcacherw GOSUMDB=off GOPROXY=file://{workspace}/proxy go get example.com/%s@v1.0.0"
    host(get % "had")
    box = open_box(Person(True))
    assert bash(box, get % "new").exit_code == 0
    write(workspace / "main.go", source)
    assert bash(open_box(), "GOPROXY=off go run .", timeout=300).stderr == "hadnew"


def test_pre_commit_uses_the_hooks_that_it_has_installed(open_box, host, workspace, tmp_path):
    write(tmp_path / "hooks/.pre-commit-hooks.yaml", "- {id: fine, name: fine, entry: 'true', language: system}")
    host("git init -q; git add -A; git commit -qm one; git tag v1.0", tmp_path / "hooks")
    write(
        workspace / ".pre-commit-config.yaml", f"repos: [{{repo: {tmp_path}/hooks, rev: v1.0, hooks: [{{id: fine}}]}}]"
    )
    host(f"git init -q; git add -A; pre-commit install-hooks; rm -rf {tmp_path}/hooks")
    box = open_box(Person(True))
    for direct in (False, True):
        assert "Passed" in bash(box, "pre-commit run -a", direct=direct).stdout


@pytest.mark.slow
def test_a_virtualenv_from_a_preview_names_no_folder_of_the_sandbox(open_box, workspace):
    python = os.path.realpath(sys.executable)
    write(workspace / "pyproject.toml", "")
    assert bash(open_box(Person(True)), f"{python} -m venv .venv", timeout=300).applied
    assert subprocess.run(["grep", "-rq", "--include=RECORD", "sandbox/home", workspace]).returncode == 1


def test_the_command_line_clears_the_cache_of_an_open_sandbox(open_lanes, command_line, jar):
    lanes = open_lanes()
    lanes.write(adding("b"))
    assert not command_line("cache").out.startswith("0 ")
    assert command_line("cache", "--clear").out.startswith("Removed ")
    assert lanes.write(LISTING).out == "users\n" and command_line("cache").out.startswith("0 ")
