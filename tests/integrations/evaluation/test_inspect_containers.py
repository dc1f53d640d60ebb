"""The Inspect provider with a Dockerfile or a compose file, on this machine and on a real server."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from inspect_ai.util import ComposeConfig, ComposeService

from sandbox import SetupError
from sandbox.integrations.evaluation import dockerfile, task_sandbox
from sandbox.integrations.evaluation.sandbox_placement import SERVER, TOKEN, RemoteServer
from sandbox.integrations.evaluation.task_sandbox import SandboxLostError
from sandbox.integrations.inspect_ai import Config, Environment
from tests.images import busybox, debian
from tests.integrations.evaluation.examples import example_on, serving_image
from tests.support import until, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

INSPECT = Path(sys.executable).with_name("inspect")
FETCH = "wget -qO- http://127.0.0.1:8000/hello.txt"
on_a_server = pytest.mark.parametrize("server", ["on a server"], indirect=True)


@pytest.fixture(autouse=True)
async def task():
    yield
    await Environment.task_cleanup("task", None, True)


@asynccontextmanager
async def sample(config, **metadata):
    await Environment.task_init("task", config)
    environments = await Environment.sample_init("task", config, metadata)
    try:
        yield environments["default"]
    finally:
        await Environment.sample_cleanup("task", config, environments, False)


@pytest.fixture
def service(workspace):
    def compose_file(**keys):
        write(workspace / "compose.yaml", json.dumps({"services": {"default": {"image": busybox(), **keys}}}))
        return str(workspace / "compose.yaml")

    return compose_file


async def sh(env, script, /, **options):
    result = await env.exec(["sh", "-c", script], **options)
    assert result.success, result
    return result.stdout


async def test_a_service_has_its_folder_variables_user_and_limits(server, service):
    keys = {"working_dir": "/home/agent", "user": "agent", "mem_limit": "200m", "cpus": 0.5, "pids_limit": 50}
    async with sample(service(environment={"A": "${SAMPLE_METADATA_WORD}", "B": "b"}, **keys), word="a") as env:
        assert await sh(env, "pwd; id -un; echo $A $B $FROM_IMAGE", env={"B": "c"}) == "/home/agent\nagent\na c yes\n"
        await env.write_file("mine", "")
        assert await sh(env, "stat -c %U mine; id -un", user="root") == "agent\nroot\n"
        assert (await env.exec(["od", "-An", "-tx1"], input=b"\0")).stdout.split() == ["00"]
        limits = env.box.policy.limits
        assert (limits.memory, limits.cpus, limits.processes) == (200 << 20, 0.5, 50)
        hungry = await env.exec(["dd", "if=/dev/zero", "of=/dev/null", "bs=600M", "count=50"])
        assert not hungry.success


async def test_a_task_cannot_raise_a_limit_or_open_the_network_and_is_told_so(service, caplog):
    async with sample(service(mem_limit="1t")) as env:
        assert env.box.policy.limits.memory < 1 << 40
    assert "A task sets limits.memory to 1" in caplog.text and "`task` allows no host" in caplog.text


async def test_network_mode_none_closes_even_the_hosts_that_the_policy_allows(server, service, repository):
    async def fetch(**keys):
        config = Config(container=service(image=debian(), **keys), policy="packages" if server else repository.policy)
        async with sample(config) as env:
            return await env.exec(["python3", "-c", f"import urllib.request as r; r.urlopen('{repository.url}')"])

    assert (await fetch()).success
    assert "The task has no network" in (await fetch(network_mode="none")).stderr


async def test_a_sample_starts_when_its_server_is_healthy(server, service):
    config = service(command="sh -c 'sleep 1.5; httpd -f -p 8000'", healthcheck={"test": FETCH}, network_mode="none")
    async with sample(config) as env:
        assert await sh(env, FETCH) == "hello\n"


async def test_a_server_that_fails_or_stays_unhealthy_fails_the_sample(server, service):
    for keys, said in (
        ({"command": "sh -c 'echo no port; exit 3'", "healthcheck": {"test": "false"}}, "(?s)exited with 3.*no port"),
        ({"healthcheck": {"test": "echo down; false", "interval": "100ms"}}, "health check still fails: down"),
    ):
        with pytest.raises(SetupError, match=said):
            await Environment.sample_init("task", service(**keys), {})
    assert not server or server.client().sandboxes() == []


async def test_a_dockerfile_is_built_once_and_each_sample_has_its_own_root(workspace, monkeypatch):
    builds, run = [], dockerfile.Build.run
    monkeypatch.setattr(dockerfile.Build, "run", lambda build, **how: (builds.append(build), run(build, **how)))
    write(workspace / "enter", '#!/bin/sh\necho entered >/entered\nexec "$@"\n')
    write(workspace / "Dockerfile", f'FROM {busybox()}\nCOPY enter /\nENTRYPOINT ["sh", "/enter"]\n')

    async def use():
        async with sample(str(workspace / "Dockerfile")) as env:
            wait = "until [ -s /entered ]; do sleep 0.1; done"
            assert await sh(env, f"mkdir /mine && {wait} && cat /entered", timeout=60) == "entered\n"

    async with anyio.create_task_group() as samples:
        for _ in range(3):
            samples.start_soon(use)
    assert len(builds) == 1


async def test_a_broken_build_or_a_missing_image_says_what_to_do(workspace, service):
    write(workspace / "Dockerfile", f"FROM {busybox()}\nCOPY missing /\n")
    with pytest.raises(SetupError, match=r"(?s)Dockerfile was not built.*missing"):
        await Environment.task_init("task", str(workspace / "Dockerfile"))
    with pytest.raises(SetupError, match="Run `docker pull absent:1`"):
        await Environment.task_init("task", service(image="absent:1"))


async def test_a_compose_config_in_python_works_under_its_services_name():
    config = ComposeConfig(services={"box": ComposeService(image=busybox(), working_dir="/etc")})
    environments = await Environment.sample_init("task", config, {})
    assert list(environments) == ["default", "box"] and await sh(environments["box"], "pwd") == "/etc\n"


@on_a_server
async def test_a_dockerfile_stands_for_the_offered_image_with_its_tag(server, greeting_task, workspace):
    async with sample(str(greeting_task / "environment/Dockerfile")) as env:
        assert env.box.info.image.startswith("registry.example.com/tasks:")
        assert await sh(env, "./greet") == "Helo, world\n"
    write(workspace / "Dockerfile", "FROM other\n")
    with pytest.raises(SetupError, match=r"offers no image with the tag \w{20}.*`sandbox image task /.*Dockerfile`"):
        await Environment.task_init("task", str(workspace / "Dockerfile"))


@on_a_server
async def test_a_task_with_no_image_runs_on_a_server_and_a_large_file_goes_in_pieces(server, monkeypatch):
    monkeypatch.setattr(task_sandbox, "REMOTE_PIECE", 1000)
    async with sample(None) as env:
        await env.write_file("a b", data := os.urandom(2500))
        assert await env.read_file("a b", text=False) == data
        assert await sh(env, "pwd; ls -A /tmp | grep -c part || :") == "/tmp/sample\n0\n"
        assert [info.id for info in server.client().sandboxes()] == [env.box.id]


async def test_an_images_own_command_starts_unless_the_service_has_another(server, service):
    async with sample(service(image=serving_image(), healthcheck={"test": FETCH, "interval": "20s"})) as env:
        assert await sh(env, FETCH) == "hello\n"
    async with sample(service(image=serving_image(), command="sleep infinity")) as env:
        assert env.box.jobs == ()


@on_a_server
async def test_a_sandbox_that_is_lost_before_its_sample_begins_is_replaced(server, service, monkeypatch):
    opened, open_sandbox = [], RemoteServer.open

    async def losing_the_first(*arguments):
        opened.append(await open_sandbox(*arguments))
        if len(opened) == 1:
            server.client().remove(opened[0].id)
        return opened[-1]

    monkeypatch.setattr(RemoteServer, "open", losing_the_first)
    async with sample(service()) as env:
        assert await sh(env, "cat hello.txt") == "hello\n" and env.box is opened[1]


@on_a_server
async def test_a_lost_sandbox_ends_its_sample(server, service):
    async with sample(service()) as env:
        server.client().remove(env.box.id)
        for attempt in (env.exec(["true"]), env.read_file("hello.txt")):
            with pytest.raises(SandboxLostError, match=f"{env.box.id} was lost"):
                await attempt


async def test_a_server_needs_a_token(monkeypatch):
    monkeypatch.setenv(SERVER, "http://127.0.0.1:1")
    with pytest.raises(SetupError, match=TOKEN):
        await Environment.task_init("task", None)


WAITING = """
import asyncio, sys
from sandbox.integrations.inspect_ai import Config, Environment

async def main():
    config = Config(container=sys.argv[1], expires_after_idle=8)
    env = (await Environment.sample_init("task", config, {}))["default"]
    await asyncio.sleep(10)
    print((await env.exec(["echo", "alive"])).stdout, flush=True)
    await asyncio.sleep(600)

asyncio.run(main())
"""


@on_a_server
async def test_a_sample_outlasts_the_expiry_until_its_process_dies(server, service):
    command = [sys.executable, "-c", WAITING, service(command="httpd -f -p 8000")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        said = process.stdout.readline()
        process.kill()
    assert said == "alive\n"
    until(lambda: server.client().sandboxes() == [])


async def test_the_example_scores(workspace, guarded_environ):
    script = example_on(debian(), "inspect_container", workspace / "example") / "shop.py"
    done = subprocess.run([sys.executable, script], env=guarded_environ, cwd=workspace, capture_output=True, text=True)
    assert done.stdout == "accuracy: 1.0\n", done.stderr


FOR_DOCKER = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.tool import bash_session, text_editor

@solver
def use_injected_tools():
    async def solve(state, generate):
        await text_editor()(command="create", path="/app/a.txt", file_text="made")
        await bash_session()(action="type_submit", input="cat a.txt $FROM_IMAGE >b.txt; ls b.txt")
        return state
    return solve

@task
def for_docker():
    return Task(dataset=[Sample("Go.", files={"yes": " here"})], solver=use_injected_tools(), sandbox="docker")
"""


async def test_a_task_for_docker_runs_unchanged_and_can_be_kept(workspace, service, guarded_environ, tmp_path):
    service(image=debian())
    write(workspace / "task.py", FOR_DOCKER)
    command = [INSPECT, "eval", "task.py", "--model", "mockllm/model", "--sandbox", "sandbox", "--no-sandbox-cleanup"]
    environ = guarded_environ | {"TMPDIR": str(tmp_path), "INSPECT_DISPLAY": "plain"}
    done = subprocess.run(command, cwd=workspace, env=environ, capture_output=True, text=True)
    kept = [subprocess.check_output(["tar", "-xOf", each, "./b.txt"]) for each in tmp_path.glob("sandbox-sample-*")]
    assert kept == [b"made here"], done.stdout + done.stderr
