"""What a task does in `docker run` works on a writable root."""

import gzip
import subprocess
import threading
from pathlib import Path

import pytest

from tests import images
from tests.lanes.network.servers import OUTSIDE, Handler, Web
from tests.support import bash, until, write


def out(box, command, **options):
    result = box.call("bash", {"command": command}, **options)
    assert result.status == "ok", result.output
    return result.stdout


@pytest.fixture
def web():
    server = Web(Handler, OUTSIDE, None)
    yield server
    server.shutdown()
    server.server_close()


def test_the_whole_root_can_be_changed_and_lasts(task, either_ids):
    box = task()
    assert out(box, "id -u; pwd; echo $HOME $FROM_IMAGE; hostname") == "0\n/app\n/root yes\nsandbox\n"
    places = "hello.txt /etc/motd /tmp/a /root/.profile /new/a .env .git/config /root/.ssh/id_rsa"
    result = bash(box, f"mkdir -p /new .git /root/.ssh; for f in {places}; do echo $f > $f; done; cd /new; export A=1")
    assert (result.status, result.notes) == ("ok", ())
    assert out(box, f"pwd; echo $A; cd /app; cat {places}").split() == ["/new", "1", *places.split()]


def test_the_proxys_variables_are_each_calls_own(task):
    box = task()
    first, second = (bash(box, "export A=1; echo $https_proxy") for _ in range(2))
    assert first.data["variables"] == {"A": "1"}
    assert second.stdout.startswith("http://127.0.0.1:")
    assert out(box, "netstat -ltn | grep -c LISTEN") == "1\n"


def test_every_file_tool_works_on_any_path(task):
    box = task()
    assert box.call("write_file", {"path": "/opt/deep/a.txt", "content": "one\n"}).status == "ok"
    out(box, "ln -s /opt/deep /link; ln /opt/deep/a.txt /tmp/same")
    edited = box.call("edit_file", {"path": "/link/a.txt", "old_string": "one", "new_string": "two"})
    assert [change.path for change in edited.changes] == ["/opt/deep/a.txt"]
    assert "two" in box.call("read_file", {"path": "/tmp/same"}).output
    assert "a.txt" in box.call("grep", {"pattern": "two", "path": "/opt"}).output
    assert box.call("glob", {"pattern": "/opt/**/*.txt"}).data["files"] == ["/opt/deep/a.txt"]
    assert "deep" in box.call("list_directory", {"path": "/opt"}).output
    assert "a.txt" in box.call("directory_tree", {"path": "/opt"}).output
    assert box.call("read_file", {"path": "/etc"}).data["errno"] == "EISDIR"
    assert box.call("read_file", {"path": "/proc/1/environ"}).status == "denied"


def test_the_top_of_the_root_can_be_the_work_folder(task):
    box = task(workdir="/")
    written = box.call("write_file", {"path": "srv/a.txt", "content": "needle\n"})
    assert [change.path for change in written.changes] == ["/srv/a.txt"]
    assert box.call("glob", {"pattern": "**/a.txt"}).data["files"] == ["srv/a.txt"]
    assert "srv/a.txt" in box.call("grep", {"pattern": "^needle$"}).output


@pytest.mark.parametrize("codec", ["utf-16", "utf-32", "utf-8-sig"])
def test_the_runner_has_every_codec_that_a_read_needs(task, codec):
    box = task()
    out(box, "printf '{}' > a".format("".join(f"\\x{byte:02x}" for byte in "café\n".encode(codec))))
    assert "café" in box.call("read_file", {"path": "a"}).output
    assert bash(box, "export A=$'a\\tb'").data["variables"] == {"A": "a\tb"}


def test_a_mode_binds_a_file_tool_unless_the_call_names_root(task):
    box = task()
    out(box, "chmod 000 hello.txt")
    for tool, more in (("read_file", {}), ("write_file", {"content": "new"})):
        assert box.call(tool, {"path": "hello.txt", **more}).data["errno"] == "EACCES"
        assert box.call(tool, {"path": "hello.txt", **more}, run_as="root").status == "ok"


def test_a_server_that_one_call_leaves_is_there_for_the_next(task):
    box = task()
    assert bash(box, "httpd -p 80 -h /app").job
    fetched = bash(box, "http_proxy= wget -qO- localhost/hello.txt")
    assert fetched.output == "hello\n"
    [lane] = box._services.workspace.lanes.jobs.lanes()
    assert lane.served_ports() == {80}  # The job's proxy is not its server.
    out(box, "killall httpd")
    until(lambda: not box.jobs[0].running)


def test_a_server_answers_under_the_sandboxs_host_name(task, debian_image):
    box = task(image=debian_image)
    bash(box, "python3 -m http.server -d /etc -b 127.0.0.1 80", background=True)
    until(lambda: bash(box, "curl -sf http://sandbox/hostname").stdout == "sandbox\n")


def test_a_result_says_why_a_folder_of_the_image_cannot_be_renamed(task, debian_image):
    box = task(image=debian_image)
    assert "`mv` copes" in bash(box, """python3 -c 'import os; os.rename("/etc/apt", "/etc/moved")'""").output
    assert out(box, "mv /etc/apt /etc/moved; ls -d /etc/moved") == "/etc/moved\n"


def test_a_job_can_have_a_terminal(task):
    box = task()
    job = bash(box, "sh -i", background=True, tty=True).job
    said = [box.call("job_input", {"job": job, "text": "echo $((6 * 7)) > /dev/tty\n"}).output]
    until(lambda: "42" in said[-1] or said.append(box.call("job_output", {"job": job}).output), lambda: said)


def test_calls_go_on_after_the_work_folder_is_removed(task):
    box = task()
    out(box, "rm -r /app")
    assert "It is now /." in bash(box, "pwd").output
    assert out(box, "pwd") == "/\n"


def test_commands_run_side_by_side(task):
    box = task()
    waiting = threading.Thread(target=bash, args=[box, "touch begun; until [ -e go ]; do sleep 0.05; done; rm go"])
    waiting.start()
    until(lambda: bash(box, "test -e begun").status == "ok")
    assert box.call("write_file", {"path": "go", "content": ""}).status == "ok"
    waiting.join()
    assert out(box, "ls") == "begun\nhello.txt\n"


# Users


def test_a_call_can_run_as_any_user_of_the_root(task, many_ids):
    box = task()
    out(box, "echo late:x:1001:1001::/home/late:/bin/sh >> /etc/passwd; echo agent:x:1000:late > /etc/group")
    identity = "echo $(id -u) $(id -G) $HOME > /dev/stdout; grep CapEff /proc/self/status"
    for user, expected in (("late", "1001 1001 1000 /home/late"), ("1000:0", "1000 0 /home/agent"), ("77", "77 0 /")):
        assert out(box, identity, run_as=user) == f"{expected}\nCapEff:\t{0:016}\n"
    assert out(box, "su late -c 'id -un'; id -un") == "late\nroot\n"
    long = box.call("bash", {"command": "seq 20000"}, run_as="late").data["stdout_file"]
    assert box.call("read_file", {"path": long}, run_as="late").status == "ok"


def test_file_tools_have_the_permissions_of_the_calls_user(task, many_ids):
    box = task()
    out(box, "ln -s /etc/shadow link")
    for tool, more in (("read_file", {}), ("write_file", {"content": "x"})):
        assert box.call(tool, {"path": "link", **more}, run_as="agent").data["errno"] == "EACCES"
    for user, shown in (("root", "/etc/shadow:1:"), ("agent", "unreadable path")):
        assert shown in box.call("grep", {"pattern": r"root:\*", "path": "/etc"}, run_as=user).output
    assert box.call("write_file", {"path": "/home/agent/a/b", "content": "1"}, run_as="agent").status == "ok"
    assert box.call("write_file", {"path": "/home/agent/a/b", "content": "2"}).status == "ok"
    assert out(box, "stat -c %U /home/agent/a /home/agent/a/b") == "agent\nagent\n"


def test_the_images_user_is_the_default(task, busybox_image, many_ids):
    box = task(image=images.derived_image(busybox_image, changes=["USER agent"]))
    assert out(box, "id -un; echo $HOME") == "agent\n/home/agent\n"
    assert box.call("write_file", {"path": "/etc/a", "content": ""}).data["errno"] == "EACCES"
    assert out(box, "id -un", run_as="root") == "root\n"


@pytest.mark.parametrize(
    ("user", "said"),
    [
        ("ghost", "no user 'ghost'"),
        ("root:ghosts", "no group 'ghosts'"),
        ("70000", "as 70000"),
        ("a b", "run_as takes"),
    ],
)
def test_an_unknown_user_is_a_clear_error(task, user, said):
    box = task()
    for call in (("bash", {"command": "id"}), ("read_file", {"path": "hello.txt"}), ("glob", {"pattern": "*"})):
        result = box.call(*call, run_as=user)
        assert (result.status, result.fault) == ("error", False)
        assert said in result.output


def test_with_one_id_no_command_passes_for_another_user(task, busybox_image, one_id):
    box = task(image=images.derived_image(busybox_image, changes=["USER agent"]))
    assert "not as the image's user" in bash(box, "id").output
    owned = bash(box, "chown agent hello.txt && stat -c %U hello.txt")
    assert owned.stdout == "root\n" and "chown does nothing" in owned.output
    switched = bash(box, "su agent -c id")
    assert (switched.status, switched.stdout) == ("error", "") and "one id only" in switched.output
    assert "only one id" in box.call("bash", {"command": "id"}, run_as="agent").output


# Packages


def test_apt_get_installs_through_the_proxy(task, debian_image, either_ids, web, tmp_path):
    control = "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: a <a@example.com>\nDescription: greets\n"
    write(tmp_path / "deb/DEBIAN/control", control)
    script = "#!/bin/sh -e\nuseradd --system greeter\ninstall -d -o greeter -g mail /var/lib/greeter\n"
    write(tmp_path / "deb/DEBIAN/postinst", script).chmod(0o755)
    write(tmp_path / "deb/usr/bin/greet", "#!/bin/sh\necho hello\n").chmod(0o755)
    subprocess.run(["dpkg-deb", "--root-owner-group", "-b", "deb", "greeter.deb"], cwd=tmp_path, check=True)
    package = (tmp_path / "greeter.deb").read_bytes()
    digest = subprocess.check_output(["sha256sum"], input=package).split()[0].decode()
    listing = f"{control}Filename: greeter.deb\nSize: {len(package)}\nSHA256: {digest}\n"
    web.pages = {"/greeter.deb": package, "/./Packages.gz": gzip.compress(listing.encode())}
    source = f"echo 'deb [trusted=yes] http://{OUTSIDE}:{web.port} ./' > /etc/apt/sources.list"
    box = task(image=debian_image)
    out(box, source)
    refused = bash(box, "apt-get update")
    assert "proxy refused" in refused.output and not web.seen
    write(tmp_path / "task-0.yaml", f"extends: task\nallow: [host: '{OUTSIDE}:{web.port}']")
    out(box, "echo 'apt-get update && apt-get install -y greeter' > setup.sh; sh setup.sh")
    assert out(box, "greet") == "hello\n"


def test_pip_installs_through_the_proxy(task, debian_image, web):
    import ensurepip

    folders = (Path(ensurepip.__file__).with_name("_bundled"), Path("/usr/share/python-wheels"))
    if not (wheel := next((wheel for folder in folders for wheel in folder.glob("pip-*.whl")), None)):
        pytest.skip("this Python has no wheel of pip")
    web.pages = {f"/{wheel.name}": wheel.read_bytes(), "/pip/": f'<a href="/{wheel.name}">pip</a>'.encode()}
    box, index = task(f"allow: [host: '{OUTSIDE}:{web.port}']", debian_image), f"http://{OUTSIDE}:{web.port}"
    install = f"install --break-system-packages --no-compile --ignore-installed --trusted-host {OUTSIDE} -i {index} pip"
    out(box, f"curl -so /tmp/pip.whl {index}/{wheel.name} && python3 /tmp/pip.whl/pip {install}")
    assert out(box, "ls /usr/local/bin/pip") == "/usr/local/bin/pip\n"


def test_a_search_finds_what_git_tracks_in_a_skipped_folder(task, debian_image):
    box = task(image=debian_image)
    out(box, "git init -q; mkdir node_modules; echo '*.log' > .gitignore; touch {.,node_modules}/a.log b.log")
    out(box, "git add -f {.,node_modules}/a.log")
    assert sorted(box.call("glob", {"pattern": "**/*.log"}).data["files"]) == ["a.log", "node_modules/a.log"]
