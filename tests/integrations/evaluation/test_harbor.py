"""Harbor's own command line and oracle agent, on small tasks."""

import json
import shutil
import subprocess

import pytest

from sandbox.audit.query.logs import Logs, every_log
from tests.images import busybox, debian
from tests.machine import ROOT
from tests.support import write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # The first run installs Harbor.

HARBOR = ROOT / "scripts/harbor"
FETCH = "wget -qO- http://127.0.0.1"


def task(folder, image, solution, test, settings="", compose=None):
    write(folder / "task.toml", f'schema_version = "1.0"\n[environment]\ndocker_image = "{image}"\n{settings}')
    write(folder / "instruction.md", "The oracle reads none.")
    write(folder / "solution/solve.sh", f"#!/bin/sh\n{solution}\n")
    write(folder / "tests/test.sh", f"#!/bin/sh\nif {test}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n")
    (folder / "environment").mkdir()
    if compose:
        write(folder / "environment/docker-compose.yaml", json.dumps({"services": compose}))


def write_tasks(folder, greeting_task, repository):
    shutil.copytree(greeting_task, folder / "edit")
    shutil.copytree(greeting_task, folder / "wrong")
    write(folder / "wrong/solution/solve.sh", "#!/bin/sh\nsed -i s/Helo/Hullo/ /app/greet\n")

    only_ours = f"rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] {repository.url} ./' >/etc/apt/sources.list"
    install = f"{only_ours}; apt-get update && apt-get install -y greeter"
    task(folder / "install", debian(), install, '[ "$(greeter)" = greetings ]')

    fetch = f"curl -fsS --path-as-is -o /app/index {repository.url}./Packages"
    for name, host in (("listed", "127.0.0.2"), ("unlisted", "other.example.com")):
        settings = f'network_mode = "allowlist"\nallowed_hosts = ["{host}"]'
        task(folder / name, debian(), fetch, "grep -q greeter /app/index", settings)
    task(folder / "offline", debian(), fetch, "grep -q greeter /app/index", 'network_mode = "no-network"')

    # The task starts one server, the solution another, and the tests find both.
    main = {"command": "httpd -f -p 8000 -h /app", "healthcheck": {"test": f"{FETCH}:8000/hello.txt"}}
    both = f'[ "$({FETCH}:8000/hello.txt)$({FETCH}:8001/word)" = hellothere ]'
    serve = 'mkdir /site && echo "$WORD" >/site/word && httpd -p 8001 -h /site'
    task(folder / "server", busybox(), serve, both, 'env = {WORD = "there"}', {"main": main})

    settings = 'workdir = "/home/agent/given"\n[agent]\nuser = "agent"'
    task(folder / "user", busybox(), "cat a.txt >~/seen; id -un >>~/seen", "grep -q '^given agent$' ../seen", settings)
    write(folder / "user/environment/a.txt", "given ")


def harbor(environ, tasks, *options):
    command = [HARBOR, "run", "--path", tasks, "--agent", "oracle", "--jobs-dir", tasks.parent / "jobs", "--yes"]
    command += ["--env", "sandbox.integrations.harbor:HarborEnvironment", "--quiet", *options]
    return subprocess.run(command, env=environ, cwd=tasks.parent, capture_output=True, text=True)


@pytest.fixture(scope="module", autouse=True)
def installed():
    subprocess.run([HARBOR, "--version"], check=True)


def test_the_oracle_scores_what_each_solution_deserves(server, guarded_environ, workspace, greeting_task, repository):
    write_tasks(workspace / "tasks", greeting_task, repository)
    done = harbor(guarded_environ, workspace / "tasks", "--ek", f"policy={'packages' if server else repository.policy}")
    assert done.returncode == 0, done.stdout + done.stderr
    trials = [json.loads(path.read_text()) for path in workspace.glob("jobs/*/*/result.json")]
    outcomes = {trial["task_name"]: trial["exception_info"] or trial["verifier_result"]["rewards"] for trial in trials}
    rewards = dict.fromkeys(["edit", "install", "listed", "server", "user"], 1)
    rewards |= dict.fromkeys(["wrong", "unlisted", "offline"], 0)
    said = {path.parts[-3]: path.read_text() for path in workspace.glob("jobs/*/*/agent/oracle.txt")}
    assert outcomes == {name: {"reward": reward} for name, reward in rewards.items()}, said
    assert all("403" in text for name, text in said.items() if name.startswith(("unlisted", "offline")))
    if server:
        assert server.client().sandboxes() == []
    else:
        with Logs(every_log()) as logs:
            assert {(entry.agent, entry.via) for entry in logs.entries()} == {(name, "harbor") for name in rewards}
