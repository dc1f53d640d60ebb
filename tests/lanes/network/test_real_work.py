"""Pushing to a repository that wants a login, and testing against a database."""

import base64
import getpass
import glob
import os
import shutil
import subprocess
import tempfile

import pytest

from tests.lanes.network.servers import OUTSIDE, GitOverHttp, answers, free_port, marker
from tests.support import git, on_each_backend, until


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()


@pytest.fixture
def remote(workspace, tmp_path):
    """A bare repository, and a commit in the workspace to push to it."""
    git(tmp_path, "init", "-q", "--bare", "remote.git")
    git(workspace, "init", "-q", "-b", "main")
    (workspace / "data").write_bytes(os.urandom(2_000_000))  # more than git sends with a length
    git(workspace, "add", ".")
    git(workspace, "commit", "-qm", "first")
    return tmp_path / "remote.git"


def assert_pushed(result, workspace, remote):
    assert result.status == "ok", result.output
    assert git(remote, "rev-parse", "main") == git(workspace, "rev-parse", "main")


def assert_next_calls_see_none_of(box, *secrets):
    seen = box.look_around()
    assert not [secret for secret in (*secrets, "[masked") if secret in seen]


def test_one_prompt_covers_git_and_the_host_of_its_remote(proxied_box, web, workspace):
    git(workspace, "init", "-q")
    git(workspace, "remote", "add", "origin", f"http://one.test:{web.port}/")
    git(workspace, "remote", "add", "fork", "me@two.test:fork.git")
    git(workspace, "remote", "set-url", "--push", "fork", "three.test:fork.git")
    git(workspace, "remote", "add", "near", "../near.git")
    box = proxied_box()
    commands = ("git pull --rebase", "git fetch -p fork", "git push fork main", "git push near", "npm install")
    hosts = [box.check("bash", {"command": command}).hosts for command in commands]
    assert hosts == [("one.test",), ("two.test",), ("three.test",), (), ()]
    box.bash("git ls-remote")
    assert (len(box.asked), len(web.seen)) == (1, 1)


def test_the_prompt_for_gh_shows_its_usual_hosts(proxied_box):
    box = proxied_box()
    commands = (
        "gh pr view 3",
        "gh pr checkout 3",
        "gh api --hostname=example.com user",
        "GH_HOST=example.com gh pr list",
    )
    hosts = [box.check("bash", {"command": command}).hosts for command in commands]
    assert hosts == [("api.github.com",), ("api.github.com", "github.com"), (), ()]


def test_git_pushes_over_http_with_a_token(proxied_box, serve, workspace, remote):
    token, server = marker(), serve(GitOverHttp)
    server.root, server.login = remote.parent, base64.b64encode(f"me:{token}".encode()).decode()
    git(workspace, "remote", "add", "origin", f"http://me@git.test:{server.port}/remote.git")
    git(workspace, "config", "credential.helper", '!f() { echo "password=$GIT_TOKEN"; }; f')
    traced = "env: {GIT_TRACE_CURL: 1, GIT_TRACE_CURL_NO_DATA: 1, GIT_TRACE_REDACT: 0}"
    rules = f"allow: [{{host: git.test}}]\nask: [{{bash: git push, with: {{env: [GIT_TOKEN]}}}}]\n{traced}"
    box = proxied_box(rules, GIT_TOKEN=token)
    assert box.bash("git ls-remote origin").status == "error"
    result = box.bash("git push -u origin main")
    assert_pushed(result, workspace, remote)
    assert box.asked[-1].verdict.access.env == ("GIT_TOKEN",)
    assert "Authorization: Basic bWU6[masked: GIT_TOKEN]" in result.stderr
    assert_next_calls_see_none_of(box, token)


@pytest.fixture
def ssh(tmp_path, daemon, monkeypatch):
    """An sshd, and a user with its key among their known hosts and their own in an agent. Gives the agent."""
    home, port = tmp_path / "home", free_port(OUTSIDE)
    (home / ".ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    for key in ("host", "user"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key)
    (home / ".ssh/known_hosts").write_text(f"[git.test]:{port} {(tmp_path / 'host.pub').read_text()}")
    (home / ".ssh/config").write_text(f"Host work\n HostName git.test\n Port {port}\n User {getpass.getuser()}\n")
    settings = [
        f"ListenAddress {OUTSIDE}:{port}",
        f"HostKey {tmp_path}/host",
        f"AuthorizedKeysFile {tmp_path}/user.pub",
    ]
    settings += ["StrictModes no", "PidFile none", "PasswordAuthentication no", "KbdInteractiveAuthentication no"]
    (tmp_path / "sshd_config").write_text("\n".join(settings))
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    daemon("/usr/sbin/sshd", "-D", "-f", tmp_path / "sshd_config")
    with tempfile.TemporaryDirectory() as short:  # a socket's path has little room
        agent = {"SSH_AUTH_SOCK": f"{short}/agent"}
        daemon("ssh-agent", "-D", "-a", f"{short}/agent")
        until(lambda: os.path.exists(f"{short}/agent") and answers(OUTSIDE, port))
        run("ssh-add", tmp_path / "user", env=os.environ | agent)
        yield agent


@on_each_backend
def test_git_pushes_over_ssh_with_the_users_agent(proxied_box, ssh, workspace, remote, tmp_path):
    git(workspace, "remote", "add", "origin", f"work:{remote}")
    gives = ", ".join(f"{{bash: {command}, with: {{ssh_agent: true}}}}" for command in ("git push", "ssh-add"))
    box = proxied_box(f"allow: [{gives}]", lambda request: True, **ssh)
    assert_pushed(box.bash("git push origin main"), workspace, remote)
    assert box.hosts_asked == ["git.test"]

    key, host_key = ((tmp_path / name).read_text().split()[1] for name in ("user.pub", "host.pub"))
    assert box.bash("ssh-add -D").status == "error"
    assert key in box.bash("ssh-add -L").stdout
    assert_next_calls_see_none_of(box, key, host_key)
    port = (tmp_path / "home/.ssh/config").read_text().split()[5]
    assert "with: {ssh_agent: true}" in box.bash(f"git ls-remote ssh://git.test:{port}{remote}").output

    (tmp_path / "home/.ssh/known_hosts").write_text("")
    assert "Host key verification failed" in box.bash("git push origin main").stderr
    box.approver = lambda request: False
    assert "sandbox: The sandbox's proxy refused" in box.bash("git push origin main").stderr


def test_ssh_logs_in_with_a_key_file_that_a_rule_reveals(proxied_box, ssh, tmp_path):
    key = shutil.copy(tmp_path / "user", tmp_path / "home/.ssh/id_ed25519")
    box = proxied_box("allow: [{host: git.test}]\nask: [{bash: ssh, with: {files: [~/.ssh/id_ed25519]}}]")
    result = box.bash(f"ssh work 'echo in; cat {tmp_path}/user'")
    assert result.stdout.startswith("in\n"), result.output
    with open(key) as file:
        assert [line for line in file if line in result.stdout and not line.startswith("-----")] == []


@pytest.fixture(scope="module")
def postgres():
    """The URL of a database that wants a password."""
    programs, port, password = max(glob.glob("/usr/lib/postgresql/*/bin")), free_port(), marker()
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, **({"user": "postgres"} if os.getuid() == 0 else {})}
        if "user" in options:
            shutil.chown(folder, "postgres")
        with open(f"{folder}/password", "w") as file:
            file.write(password)
        run(f"{programs}/initdb", "-N", "-U", "app", "-A", "scram-sha-256", "--pwfile=password", "data", **options)
        control = (f"{programs}/pg_ctl", "-D", f"{folder}/data", "-l", f"{folder}/log", "-w")
        run(*control, "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "start", **options)
        yield port, password
        run(*control, "-m", "immediate", "stop", **options)


SUITE = """
import subprocess, unittest

class Database(unittest.TestCase):
    def test_it_counts(self):
        url = dict(line.strip().split("=", 1) for line in open(".env"))["DATABASE_URL"]
        print("using", url, "with", url.split(":")[2].split("@")[0])
        self.assertEqual(subprocess.check_output(["psql", url, "-Atc", "select 6 * 7"]), b"42\\n")
"""


def test_a_suite_reads_dotenv_and_talks_to_postgresql_on_the_host(proxied_box, postgres, workspace):
    port, password = postgres
    (workspace / ".env").write_text(f"DATABASE_URL=postgresql://app:{password}@localhost:{port}/postgres\n")
    (workspace / "test_database.py").write_text(SUITE)
    box = proxied_box(f"allow: [{{bash: python3 -m unittest, with: {{files: [.env], ports: [{port}]}}}}]")
    result = box.bash("python3 -m unittest")
    assert (result.status, box.asked) == ("ok", []), result.output
    mask = "[masked: DATABASE_URL]"
    assert result.stdout == f"using postgresql://app:{mask}@localhost:{port}/postgres with {mask}\n"
    assert_next_calls_see_none_of(box, password)
    assert "no response" in box.bash(f"pg_isready -h localhost -p {port}", direct=True).stdout
