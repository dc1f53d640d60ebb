"""Reading Dockerfiles and compose files. Nothing here builds or runs."""

import shutil
from dataclasses import replace

import pytest

from sandbox import SetupError
from sandbox.integrations.evaluation import compose
from sandbox.integrations.evaluation.compose import Healthcheck, TaskContainer
from sandbox.integrations.evaluation.dockerfile import Build
from tests.support import write


def service(folder, text, variables=None, top=""):
    write(folder / "compose.yaml", f"{top}\nservices:\n  default: {{image: base, {text}}}\n")
    return compose.from_compose_file(folder / "compose.yaml", variables)


def build(folder, dockerfile, **options):
    write(folder / "Dockerfile", dockerfile)
    return Build(folder / "Dockerfile", folder, **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("init: true, restart: no, expose: [80], x-local: true, privileged: false, stop_grace_period: 1s", {}),
        ("working_dir: /w, user: 1000", {"workdir": "/w", "user": "1000"}),
        ("environment: {A: 1, B: true, C: , NOT_SET: }", {"environment": {"A": "1", "B": "true", "C": "c"}}),
        ("environment: [A=b=c, B=, C]", {"environment": {"A": "b=c", "B": "", "C": "c"}}),
        ("command: sh -c 'a b', entrypoint: []", {"command": ("sh", "-c", "a b"), "entrypoint": ()}),
        ("mem_limit: 0.5gb, cpus: '1.5', pids_limit: -1", {"limits": {"memory": 1 << 29, "cpus": 1.5}}),
        ("deploy: {resources: {limits: {memory: 64M, pids: 9}}}", {"limits": {"memory": 64 << 20, "processes": 9}}),
        ("mem_limit: 0, deploy: {resources: {limits: {cpus: $NOT_SET, memory: $NOT_SET}}}", {}),
        ("network_mode: none", {"hosts": ()}),
        ("network_mode: bridge", {}),
        ("platform: linux/arm64/v8", {"architecture": "arm64"}),
        ("healthcheck: {test: up, interval: 1s}", {"healthcheck": Healthcheck(("/bin/sh", "-c", "up"), 1, 30, 0, 3)}),
        ("healthcheck: {test: [NONE]}", {}),
    ],
)
def test_a_services_keys_are_read_as_compose_reads_them(tmp_path, text, expected):
    plain = TaskContainer(source=str(tmp_path / "compose.yaml"), service="default", image="base")
    assert service(tmp_path, text, {"C": "c"}) == replace(plain, **expected)


def test_a_service_on_internal_networks_alone_has_no_hosts(tmp_path):
    networks = "networks: {inner: {internal: true}, outer: }"
    assert service(tmp_path, "networks: [inner]", top=networks).hosts == ()
    assert service(tmp_path, "networks: [inner, outer]", top=networks).hosts is None


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("volumes: [./a:/a], cap_add: [SYS_ADMIN]", "default.volumes is not supported; services.default.cap_add is"),
        ("privileged: true", "privileged: True is not supported"),
        ("network_mode: host", "network_mode: host is not supported"),
        ("restart: always", "restart: always is not supported"),
        ("build: {context: ., secrets: [a]}", "build.secrets is not supported"),
        ("deploy: {resources: {reservations: {devices: []}}}", "resources.reservations is not supported"),
        ("platform: windows/amd64", "platform: windows/amd64 is not supported"),
        ("mem_limit: lots", "mem_limit: expected a size"),
        ("env_file: missing.env", "missing.env"),
        ("user: '${NOT_SET:?name one}'", "NOT_SET is not set: name one"),
        ("user: '${'", "cannot read the variable"),
        ("}\n  database: {image: other", "one service, and it has default, database"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, text, named):
    with pytest.raises(SetupError, match=r"compose\.yaml cannot run in a sandbox") as raised:
        service(tmp_path, text)
    assert named in str(raised.value)


def test_a_harbor_tasks_compose_file_adds_to_its_main_service_and_can_have_no_other(tmp_path):
    write(tmp_path / "docker-compose.yaml", "services: {main: {user: agent}}")
    found = compose.from_harbor_folder(tmp_path, {}, "base")
    assert (found.image, found.user, found.command) == ("base", "agent", compose.KEEP_RUNNING)
    write(tmp_path / "docker-compose.yaml", "services: {database: {image: other}}")
    with pytest.raises(SetupError, match="one service, and it has database, main"):
        compose.from_harbor_folder(tmp_path, {}, "base")


def test_variables_come_from_the_sample_the_environment_and_dotenv(tmp_path, monkeypatch):
    write(tmp_path / ".env", "ONE=file\nTWO=file\nTHREE=file\nEMPTY=\n")
    write(tmp_path / "more.env", "A=overridden\nB='from more'\n")
    monkeypatch.setenv("TWO", "environment")
    monkeypatch.setenv("THREE", "environment")
    text = "$ONE ${TWO} $THREE $$ONE ${EMPTY:-${ONE}}|${EMPTY-x}|${ONE:+y}|${NOT_SET+z}|$NOT_SET"
    found = service(tmp_path, f"env_file: more.env, environment: {{A: '{text}'}}", {"THREE": "sample"})
    assert found.environment == {"A": "file environment sample $ONE file||y||", "B": "from more"}


@pytest.mark.parametrize(
    ("entrypoint", "command", "expected"),
    [
        (None, None, ("enter", "serve")),
        (None, compose.KEEP_RUNNING, ("enter", *compose.KEEP_RUNNING)),
        (("other",), None, ("other",)),
        ((), compose.KEEP_RUNNING, ()),
        ((), ("sh", "-c", "sleep infinity"), ()),
        ((), ("sh", "-c", "serve & sleep infinity"), ("sh", "-c", "serve & sleep infinity")),
    ],
)
def test_the_main_process_is_dockers_unless_it_only_waits(entrypoint, command, expected):
    assert TaskContainer(entrypoint=entrypoint, command=command).main_process(("enter",), ("serve",)) == expected


@pytest.mark.parametrize(
    ("instruction", "counted"),
    [
        ("RUN true", ""),
        ("COPY a.txt /", "a.txt"),
        ('copy --chown=1 ["./a.txt", "src", "/x/"]', "a.txt src/b.py"),
        ("ADD \\\n  s*/*.py /", "src/b.py"),
        ("COPY --from=other a.txt /", ""),
        ("COPY link /", "src/b.py"),
        ("RUN echo '<<NO_END'\nCOPY a.txt /", "a.txt"),
        ("RUN <<END\nCOPY a.txt /\nEND\nCOPY src /", "src/b.py"),
        ("COPY . .", "a.txt src/b.py logs/1.eval"),
        ("COPY $WHAT /", "a.txt src/b.py logs/1.eval"),
        ("RUN --mount=target=/all true", "a.txt src/b.py logs/1.eval"),
        ("RUN --mount=type=cache,target=/c true", ""),
    ],
)
def test_an_images_name_changes_with_the_files_that_the_build_reads_and_no_others(tmp_path, instruction, counted):
    names = "a.txt", "src/b.py", "src/b.pyc", "logs/1.eval"
    for name in names:
        write(tmp_path / name, "before")
    write(tmp_path / ".dockerignore", "# bytecode\n**/*.pyc\n")
    (tmp_path / "link").symlink_to("src")
    changed = []
    for name in names:
        before = build(tmp_path, f"FROM base\n{instruction}\n").tag
        write(tmp_path / name, "after")
        changed += [name] * (build(tmp_path, f"FROM base\n{instruction}\n").tag != before)
    assert changed == counted.split()


def test_an_images_name_is_the_same_in_any_checkout_and_differs_by_argument_and_mode(tmp_path):
    text = "FROM base\nCOPY a /\n"
    write(tmp_path / "one/a", "a")
    first = build(tmp_path / "one", text).tag
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    (tmp_path / "two/a").chmod(0o600)
    assert build(tmp_path / "two", text).tag == first == "3949cfe45d60c3492977"  # Operators keep these names.
    assert build(tmp_path / "two", text, arguments=(("A", "1"),)).tag != first
    (tmp_path / "two/a").chmod(0o700)
    assert build(tmp_path / "two", text).tag != first


def test_the_command_line_names_the_image_of_each_kind_of_task(workspace, command_line):
    image = build(workspace / "inspect", "FROM base\n").image
    build(workspace / "harbor/environment", "FROM base\n")
    write(workspace / "harbor/task.toml", "")
    write(workspace / "prebuilt/task.toml", "[environment]\ndocker_image = 'example.com/a:1'")
    printed = command_line("image", "task", "--no-build", "inspect", "inspect/Dockerfile", "harbor", "prebuilt")
    assert printed.out.split() == [image, image, image, "example.com/a:1"]
    assert "has no Dockerfile, compose file or task.toml" in command_line("image", "task", ".").err
