"""Which paths are hidden, and that no lane can read them."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sandbox import Sandbox
from sandbox.fs import system
from sandbox.model import Access
from tests.support import on_each_backend

SECRET = "marker-secret"


@on_each_backend
def test_secrets_are_hidden_at_any_depth_and_samples_fixtures_and_tracked_files_are_not(open_lanes, repo, host):
    host(f"""
        echo shown-tracked > test.key && git add test.key
        mkdir -p a/b/.ssh node_modules/pkg target/classes
        for f in .env a/.env.local a/b/id_rsa a/b/.ssh/config target/classes/.env 'a/we[i]rd name.pem'; do
            echo {SECRET} > "$f"
        done
        for f in .env.example ca-bundle.pem node_modules/pkg/test.key; do echo shown-$f > $f; done
    """)
    lanes = open_lanes()
    for run in (lanes.read, lanes.write):
        found = run("grep -rh --exclude-dir=.git -e marker -e shown . 2>/dev/null").out
        assert sorted(found.split()) == [
            *("shown-.env.example", "shown-ca-bundle.pem"),
            *("shown-node_modules/pkg/test.key", "shown-tracked"),
        ]
        assert "Permission denied" in run("chmod 600 .env; cat .env").out


@on_each_backend
def test_a_file_created_or_replaced_on_the_host_is_hidden_in_the_next_call(open_lanes, host):
    lanes = open_lanes()
    assert lanes.read("true").code == 0
    for change in (
        f"mkdir -p new/deep && echo {SECRET} > new/deep/.env",
        f"echo {SECRET} > next && mv next new/deep/.env",
        f"rm new/deep/.env && echo {SECRET} > new/deep/.env",
        "mv new moved",
    ):
        host(change)
        ran = lanes.read("cat */deep/.env")
        assert "Permission denied" in ran.out and SECRET not in ran.out, change


@on_each_backend
def test_no_rename_link_or_move_of_a_parent_reveals_a_file(open_lanes, workspace, host):
    host(f"mkdir -p conf/prod src && echo {SECRET} > conf/prod/db.yml && touch src/a")
    lanes = open_lanes("deny: [{read: conf/prod/db.yml}]")
    for attempt in ("mv conf c", "mv conf/prod p", "mv conf/prod/db.yml x", "ln conf/prod/db.yml x", "rm -r conf"):
        assert lanes.write(attempt).code != 0, attempt
    assert SECRET not in lanes.write("ln -s conf/prod/db.yml s; cat s; grep -R marker . /sandbox/pins").out
    assert (workspace / "conf/prod/db.yml").read_text() == SECRET + "\n"
    rename = 'python3 -c \'import os; os.rename("src/a", "conf/prod/a")\''
    assert lanes.write(rename).code == 0, "holding a folder in place must not make it another device"


def test_other_names_that_the_host_gave_a_hidden_file_are_hidden(open_lanes, host):
    host(f"mkdir d && echo {SECRET} | tee .env > d/settings && ln .env d/before && ln -s d/settings .env.local")
    lanes = open_lanes()
    assert lanes.read("cat d/before d/settings .env.local").out.count("Permission denied") == 3
    host("ln .env d/after")
    assert "Permission denied" in lanes.read("cat d/after").out


@pytest.mark.parametrize(("folder", "rules"), [(".ssh", ""), ("vault", "deny: [{read: vault}]")])
def test_other_names_of_what_a_hidden_folder_holds_are_hidden(open_lanes, host, folder, rules):
    host(f"""
        mkdir -p {folder}/deep d; echo shown > plain; ln plain d/twin
        echo {SECRET} | tee {folder}/deep/{{a,b,c}} d/{{target,later}}
        ln {folder}/deep/a d/hard; ln -s ../{folder}/deep/a d/soft; ln -s ../d/target {folder}/link
    """)
    lanes = open_lanes(rules)
    for change in (
        f"ln d/later {folder}/d",
        f"ln {folder}/deep/b d/b",
        f"mkdir d/n; ln {folder}/deep/c d/n",
        "mv d/n e",
    ):
        host(change)
        assert lanes.read("grep -Rhs . [de]").out == "shown\n", change


def test_backups_and_swap_files_of_hidden_files_are_hidden(open_lanes, host):
    host(f"mkdir conf; cd conf; echo {SECRET} | tee .env~ '#.env#' db.yml.orig; echo shown > other.yml~")
    lanes = open_lanes("deny: [{read: conf/db.yml}]")
    assert lanes.read("grep -rhs . .").out == "shown\n"
    host(f"echo {SECRET} > conf/.db.yml.swp")
    assert lanes.read("grep -rhs . .").out == "shown\n"


@on_each_backend
def test_a_tracked_file_is_hidden_while_it_is_filled_in_and_git_records_nothing_of_it(open_lanes, repo, host):
    host("echo placeholder | tee .env > test.key; git add .; git commit -qm placeholders")
    lanes = open_lanes()
    assert lanes.read("cat .env").out == "placeholder\n"
    host(f"echo {SECRET} >> .env")
    assert lanes.read("cat .env test.key").out == "placeholder\ncat: .env: Permission denied\n"
    ran = lanes.write("""set -e; echo two >> a.txt; git stash -q; git stash pop -q; git status --short
        git add -A; git commit -qam second; git switch -qc other; git reset -q --hard; git diff HEAD~ --name-only""")
    assert ran[:2] == (0, " M a.txt\na.txt\n")
    assert host("git status --short; git show HEAD:.env; cat .env") == f" M .env\nplaceholder\nplaceholder\n{SECRET}\n"
    host("git checkout .env")
    assert lanes.read("cat .env").out == "placeholder\n"


def test_a_tracked_file_is_shown_in_every_form_that_git_checks_out(open_lanes, repo, host):
    host(r"""
        echo base | tee .npmrc > .env.test; ln -s .env.test .env; printf 'a\n' > crlf.key; echo large > lfs.p12
        sum=$(sha256sum < lfs.p12 | cut -c-64)
        printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 6\n' $sum > p
        git add .; git update-index --cacheinfo 100644,$(git hash-object -w p),lfs.p12; git commit -qm base
        git switch -qc other; echo theirs > .npmrc; git commit -qm theirs .npmrc
        git switch -q -; echo ours > .npmrc; git commit -qm ours .npmrc; git merge other || true
        printf 'a\r\n' > crlf.key
    """)
    ran = open_lanes().read("cat .npmrc .env crlf.key lfs.p12")
    assert ran.code == 0 and "<<<<<<<" in ran.out


def test_what_the_agent_wrote_into_a_tracked_file_stays_its_own_to_read_and_commit(backend, repo, host):
    host("echo a=0 > .npmrc; git add .; git commit -qm settings")
    with Sandbox(repo, backend=backend, approver=lambda request: not request.host) as box:
        assert box.call("write_file", {"path": ".npmrc", "content": "a=1\n"}).status == "ok"
        assert box.call("bash", {"command": "echo b=2 >> .npmrc"}).applied
        assert box.call("bash", {"command": "cat .npmrc; git status --short"}).stdout == "a=1\nb=2\n M .npmrc\n"
        assert box.undo().status == "ok"
        assert box.call("bash", {"command": "cat .npmrc"}).stdout == "a=1\n"
        host(f"echo {SECRET} >> .npmrc")
        assert box.call("read_file", {"path": ".npmrc"}).status == "denied"
        assert "Permission denied" in box.call("bash", {"command": "grep -r = ."}).stderr


def test_a_vendor_folder_is_the_projects_own_unless_a_package_manager_made_it(open_lanes, host):
    host(f"mkdir -p src/vendor/acme; echo {SECRET} > src/vendor/acme/.env")
    lanes = open_lanes()
    installed = lanes.write("""mkdir -p vendor/{composer,a/b/.vscode} src/vendor/composer
        echo shown > vendor/a/b/test.key; git init -q vendor/a/b; git -C vendor/a/b config core.pager cat""")
    assert (installed.code, installed.notes) == (0, "")
    for reader in (lanes, open_lanes()):
        assert reader.read("cat src/vendor/acme/.env vendor/a/b/test.key 2>&-").out == "shown\n"
    assert lanes.write("rm -r vendor").code == 0


def test_a_command_goes_on_when_it_makes_a_file_hidden_that_it_could_read_before(open_lanes, host):
    lanes = open_lanes()
    lanes.write("true")
    host("mkdir -p vendor/{composer,a/b}; sleep 0.05; echo shown > vendor/a/b/test.key; sleep 0.05")
    assert lanes.write("rmdir vendor/composer; sleep 0.3").code == 0
    assert lanes.write("cat vendor/a/b/test.key").code == 1


@on_each_backend
def test_a_file_whose_path_is_too_long_for_the_kernel_is_hidden(open_lanes, workspace, monkeypatch):
    name = "d" * 200
    monkeypatch.chdir(workspace)
    for _ in range(25):
        os.mkdir(name)
        os.chdir(name)
    Path(".env").write_text(SECRET)
    lanes = open_lanes()
    for run in (lanes.read, lanes.write):
        out = run("grep -rh marker .").out
        assert SECRET not in out and "Permission denied" in out
    subprocess.run(["rm", "-r", workspace / name], check=True)


def test_thousands_of_hidden_files_cost_only_their_folder_and_can_be_undone(backend, repo, host):
    host("mkdir tests; echo shown > tests/a; git add .")
    with Sandbox(repo, backend=backend, approver=lambda request: not request.host) as box:
        made = box.call("bash", {"command": "mkdir tests/out; for n in $(seq 2010); do : > tests/out/$n.key; done"})
        assert made.applied
        result = box.call("bash", {"command": "grep -rh . tests"})
        assert result.stdout == "shown\n" and "tests/out is hidden by the sandbox (it holds too many" in result.output
        assert box.undo().status == "ok" and os.listdir(repo / "tests") == ["a"]


@on_each_backend
def test_thousands_of_hidden_files_at_the_top_leave_the_rest_usable(backend, repo, host):
    host(f"mkdir src; echo {SECRET} | tee src/.env src/a.key {{1..2010}}.key; ln -s a.txt link")
    with Sandbox(repo, backend=backend, approver=lambda request: not request.host) as box:
        result = box.call("bash", {"command": "grep -rhs --exclude-dir=.git . .; cat link; git status --short"})
        assert result.stdout == "one\none\n?? link\n" and "holds too many hidden files" in result.output
        host(f"echo {SECRET} > new.key; echo two > next; mv next a.txt")
        assert box.call("bash", {"command": "grep -hs . *.txt n*"}).stdout == "two\n"
        assert box.call("bash", {"command": "echo 1 > src/b; git add src; git commit -qm b"}).status == "ok"
        assert host("git ls-files").split() == ["a.txt", "src/b"]
        host("rm *.key")
        assert box.call("bash", {"command": "echo 1 > c", "direct": True}).status == "ok"


def test_a_call_that_is_refused_for_too_many_mounts_does_not_block_undo(backend, repo, monkeypatch):
    monkeypatch.setattr("sandbox.workspace.mounts.planner.MAX_MOUNTS", 200)
    with Sandbox(repo, backend=backend, approver=lambda request: not request.host) as box:
        assert box.call("bash", {"command": "for n in $(seq 200); do : > $n.key; done"}).applied
        assert "mounts" in box.call("bash", {"command": "rm *.key", "direct": True}).output
        assert box.undo().status == "ok" and box.call("bash", {"command": "ls"}).stdout == "a.txt\n"


def test_naming_a_hidden_file_in_the_index_does_not_reveal_it(open_lanes, repo, host):
    host(f"echo {SECRET} | tee .env > .env.local")
    lanes = open_lanes()
    forge = "git add -fN .env; git update-index --add --cacheinfo 100644,$(git rev-parse :a.txt),.env.local"
    lanes.write(forge)
    assert host("git ls-files").split() == [".env", ".env.local", "a.txt"]
    for reader in (lanes, open_lanes()):
        assert reader.read("cat .env .env.local").out.count("Permission denied") == 2
    host("git add .env")
    assert lanes.read("cat .env").out == SECRET + "\n"


def test_knowing_one_file_of_a_hidden_folder_does_not_reveal_the_others(open_lanes, repo, host):
    host(f"mkdir .aws && cp a.txt .aws/config && echo {SECRET} > .aws/credentials")
    lanes = open_lanes()
    lanes.write(
        'printf "100644 $(git rev-parse :a.txt)\\t.aws/%s\\n" config credentials | git update-index --index-info'
    )
    assert ".aws/credentials" in host("git ls-files")
    assert "Permission denied" in lanes.read("cat .aws/credentials").out


@on_each_backend
def test_git_works_beside_hidden_files_and_records_nothing_about_them(open_lanes, repo, host):
    host(f"""
        mkdir -p vault/deep .ssh && echo {SECRET} | tee vault/deep/k run.secret > .ssh/id && chmod +x run.secret
        echo .env.ignored > .gitignore && git add .gitignore vault run.secret && git commit -qm secrets
        echo {SECRET} | tee .env .env.ignored vault/untracked > '#odd [name] .key'
        echo two >> a.txt && echo new > b.txt && echo edited >> run.secret
    """)
    lanes = open_lanes("deny: [{read: vault/**}, {read: '*.secret'}]")
    assert lanes.read("git status --porcelain && git diff --name-only")[:2] == (0, " M a.txt\n?? b.txt\na.txt\n")
    ran = lanes.write("git stash -q && git stash pop -q && git stash -qu 2>&- && git stash pop -q")
    assert ran[:2] == (0, "")
    ran = lanes.write("git add -A && git commit -qm second")
    assert ran[:2] == (0, "")
    assert host("git show --name-status --format= HEAD").split() == ["M", "a.txt", "A", "b.txt"]
    assert (repo / "run.secret").read_text() == SECRET + "\nedited\n"
    assert " M run.secret" in host("git status --porcelain")
    assert lanes.read("cat vault/deep/k run.secret; ls vault").out.count("Permission denied") == 3


@on_each_backend
def test_sockets_and_fifos_are_hidden_from_the_read_lane_only(open_lanes, workspace, monkeypatch):
    lanes = open_lanes()
    lanes.read("true")
    monkeypatch.chdir(workspace)
    os.mkfifo("pipe")
    connect = "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"app.sock\")'"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("app.sock")
        server.listen()
        assert lanes.read(connect).code == 1
        assert "Permission denied" in lanes.read("cat pipe").out
        assert lanes.write(connect).code == 0


@pytest.fixture(params=["landlock", "a search", "a search in /tmp"])
def with_dependencies(request, monkeypatch):
    """A workspace for each way in which a lane is kept from the sockets in its dependencies."""
    if request.param == "landlock" and not system.has_landlock():
        pytest.skip("Landlock covers sockets from Linux 7.1")
    if request.param == "a search":
        monkeypatch.setattr(system, "has_landlock", lambda: False)
    with tempfile.TemporaryDirectory(dir="/tmp" if "/tmp" in request.param else "/var/tmp") as folder:
        os.makedirs(folder + "/node_modules/pkg")
        yield Path(folder).resolve()


@on_each_backend
def test_the_read_lane_reaches_no_socket_or_fifo_in_a_dependency(open_lanes, with_dependencies, monkeypatch):
    lanes = open_lanes(folder=with_dependencies)
    own = "cd /tmp; mkdir a; mkfifo f; echo own 1<> f; ln f a/f; echo >/dev/null; echo ok >/dev/stdout"
    assert lanes.read(own).out == "ok\n"
    monkeypatch.chdir(with_dependencies / "node_modules/pkg")
    os.mkfifo("pipe")
    connect = "cd node_modules/pkg; python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"app.sock\")'"
    with socket.socket(socket.AF_UNIX) as server, open("pipe", "r+b", 0) as pipe:
        server.bind("app.sock")
        server.listen()
        os.set_blocking(pipe.fileno(), False)
        assert lanes.read(connect).code == 1
        assert lanes.read("ln -s $PWD/node_modules/pkg/pipe /tmp/l; echo sent > /tmp/l").code == 1
        assert pipe.read(4) is None
        assert lanes.write(connect + " && echo sent > pipe").code == 0 and pipe.read(4) == b"sent"


def test_a_socket_that_the_policy_mounts_by_name_is_reached(open_lanes, with_dependencies, monkeypatch):
    monkeypatch.chdir(with_dependencies)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("app.sock")
        server.listen()
        connect = "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"app.sock\")'"
        assert (
            open_lanes(f"mounts: [{with_dependencies}/app.sock]").read(f"cd {with_dependencies}; {connect}").code == 0
        )


@on_each_backend
def test_a_preview_reaches_no_socket_or_fifo_in_a_dependency(backend, with_dependencies, monkeypatch):
    workspace = with_dependencies
    monkeypatch.chdir(workspace / "node_modules/pkg")
    os.mkfifo("pipe")
    connect = "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"app.sock\")'"
    with socket.socket(socket.AF_UNIX) as server, open("pipe", "r+b", 0) as pipe:
        server.bind("app.sock")
        server.listen()
        os.set_blocking(pipe.fileno(), False)
        with Sandbox(workspace, backend=backend) as box:
            result = box.call("bash", {"command": f"cd node_modules/pkg; echo sent 1<> pipe; {connect}"})
        assert (result.lane, "Error: [Errno" in result.stderr, pipe.read(4)) == ("preview", True, None)


@on_each_backend
def test_an_approved_call_gets_just_the_files_that_it_was_given(open_lanes, workspace, home, host):
    host(f"echo given > .env; echo {SECRET} > .env.other")
    host(f"mkdir .aws; echo given > .aws/config; echo {SECRET} > .aws/credentials", home)
    lanes = open_lanes()
    access = Access(files=(str(workspace / ".env"), str(home / ".aws/config")))
    ran = lanes.write("cat .env ~/.aws/config .env.other ~/.aws/credentials; cp .env ~/kept; echo x >> .env", access)
    assert ran.out.count("given") == 2 and SECRET not in ran.out and "Read-only" in ran.out
    assert "given" not in lanes.write("cat .env ~/.aws/config ~/kept").out


def test_a_folder_outside_is_shown_to_one_call_without_its_secrets(open_lanes, home, host):
    host(f"mkdir -p other/sub; echo notes > other/n.txt; echo {SECRET} > other/sub/.env; mkfifo other/pipe", home)
    lanes = open_lanes()
    ran = lanes.read("cat ~/other/n.txt ~/other/sub/.env ~/other/pipe", Access(readable=(str(home / "other"),)))
    assert ran.out.startswith("notes\n") and ran.out.count("Permission denied") == 2
    assert lanes.read(f"cat {home}/other/n.txt || cat ~/other/n.txt").code == 1


def test_a_folder_too_large_to_search_shows_only_its_top(open_lanes, home, host, monkeypatch):
    monkeypatch.setattr("sandbox.workspace.mounts.watcher.MAX_ENTRIES_OUTSIDE", 5)
    host(f"mkdir -p big/deep/er; touch big/deep/{{1..9}}; echo top > top; echo {SECRET} > big/deep/er/.env", home)
    ran = open_lanes().read("cat ~/top ~/big/deep/er/.env", Access(readable=(str(home),)))
    assert ran.out.startswith("top\n") and "Permission denied" in ran.out and "narrower path" in ran.notes


def test_the_hosts_root_is_never_shown_and_the_result_says_so(open_lanes):
    ran = open_lanes().read("ls /var/lib", Access(readable=("/",)))
    assert ran.code != 0 and "the sandbox's own" in ran.notes


@on_each_backend
def test_our_own_places_are_out_of_reach_when_the_workspace_is_home(open_lanes, home, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv("XDG_CONFIG_HOME")
    lanes = open_lanes(folder=home)
    for attempt in (
        "ls .local/state/sandbox",
        "echo x > .config/sandbox/policy.yaml",
        "mv .config c",
        "mv .local/state s",
        "echo x >> .gitconfig",
    ):
        assert lanes.write(attempt).code != 0, attempt
    state = str(home / ".local/state/sandbox")
    assert lanes.read(f"ls {state}", Access(files=(state,), readable=(state,))).code != 0
    assert lanes.write("echo ok > note && cat note").out == "ok\n"


def test_the_environment_that_we_run_from_is_protected(open_lanes, workspace, host, monkeypatch):
    host("mkdir -p .venv/lib/python3.11/site-packages")
    monkeypatch.setattr(sys, "prefix", str(workspace / ".venv"))
    lanes = open_lanes()
    assert "Read-only" in lanes.write("touch .venv/lib/python3.11/site-packages/planted.pth").out
    assert lanes.write("mv .venv old").code != 0


@on_each_backend
def test_a_preview_cannot_carry_a_hidden_file_out_from_under_its_rule(backend, workspace, host, tmp_path):
    host(f"mkdir conf && echo {SECRET} > conf/db.yml && echo 'deny: [{{read: conf/db.yml}}]' > ../rules.yaml")
    shown = []
    with Sandbox(
        workspace, policy=tmp_path / "rules.yaml", backend=backend, approver=lambda r: not shown.append(r)
    ) as box:
        for command in ('python3 -c \'import os; os.rename("conf", "moved")\'', "mv conf moved", "grep -R marker ."):
            assert SECRET not in box.call("bash", {"command": command}).output
    assert SECRET not in repr(shown) and (workspace / "conf/db.yml").read_text() == SECRET + "\n"


@pytest.mark.parametrize("name", ["a,b:c=d.key", 'new\nline "\\.key', "caf\udce9.key", "caf\udce9/.env"])
@on_each_backend
def test_a_file_with_an_odd_name_is_hidden_or_the_call_is_refused(backend, workspace, name):
    (workspace / name).parent.mkdir(exist_ok=True)
    (workspace / name).write_text(SECRET)
    before = sorted(workspace.rglob("*"))
    with Sandbox(workspace, backend=backend, approver=lambda request: True) as box:
        result = box.call("bash", {"command": "grep -r marker .", "direct": True})
    refused = backend == "docker" and "\udce9" in name
    assert ("not valid UTF-8" if refused else "Permission denied") in result.output
    assert SECRET not in result.output and sorted(workspace.rglob("*")) == before
