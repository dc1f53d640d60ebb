"""The promises of docs/security.md, and the tests that hold each.

`PROMISES` maps the first words of each row to its tests, less their `test_`. To audit a promise, take out a line that
enforces it, and run those tests with `pytest -k`: one must fail. Where two lines enforce a claim, take out both. Never
run a runner without its own process namespace, since it signals every process that it sees.

The tests below the table are those that belong to no one module.
"""

import os
import re
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sandbox import places, tool
from sandbox.audit import AuditLog
from sandbox.errors import AuditError
from sandbox.external import ExternalCall, ExternalEdit, FileEdit
from sandbox.lanes.backends import bubblewrap
from sandbox.lanes.plan import Mode, Mount
from sandbox.model import Access, Lane, Process
from sandbox.service.launch import _import_path
from sandbox.tools.registry import BUILT_IN_TOOLS
from sandbox.workspace import tmp
from sandbox.workspace.repository import Repository
from tests.support import bash, door_for, on_host

PROMISES = {
    "Nothing in the workspace changes": """
        only_the_write_lane_changes_the_workspace_and_what_it_makes_is_the_callers
        a_view_takes_the_changes_and_leaves_the_workspace_alone
        with_no_approver_a_write_is_denied_and_keeps_its_output
        a_prepared_call_changes_nothing_until_it_is_finished_with_a_yes
        a_denied_path_drops_all_of_a_previews_changes
        no_rule_applies_a_preview_that_timed_out
        a_deferred_call_is_resumed_once_by_any_sandbox
        work_done_on_the_host_meanwhile_is_not_overwritten
        a_preview_that_is_run_again_is_asked_about_again_with_its_new_diff
        a_deny_added_while_the_prompt_is_open_beats_the_approval
        a_deny_added_during_the_prompt_covers_a_change_that_the_command_does_not_name
        edits_follow_the_path_rules
    """,
    "Hidden files stay hidden": """
        secrets_are_hidden_at_any_depth_and_samples_fixtures_and_tracked_files_are_not
        a_hidden_file_is_hidden_however_it_is_named
        a_file_with_an_odd_name_is_hidden_or_the_call_is_refused
        a_folder_outside_is_shown_to_one_call_without_its_secrets
        a_file_created_or_replaced_on_the_host_is_hidden_in_the_next_call
        a_file_that_is_saved_while_a_lane_starts_is_hidden_in_it
        a_secret_that_appears_after_the_spare_started_is_hidden
        no_rename_link_or_move_of_a_parent_reveals_a_file
        a_job_is_stopped_and_shows_nothing_of_a_hidden_file_that_is_saved
        so_is_a_call_in_flight
        a_job_is_stopped_when_the_user_makes_a_hidden_file_but_not_when_it_does
    """,
    "A value that is in a hidden file": """
        a_hidden_files_value_is_masked_in_a_copy_as_soon_as_it_is_saved
        a_hidden_name_that_only_git_holds_is_masked
        each_call_takes_its_values_from_its_own_caller
        a_given_value_is_masked_wherever_it_comes_back_also_in_a_later_sandbox
        a_secret_is_masked_across_chunks_and_cuts
        no_part_of_a_secret_shows_in_a_long_line_or_its_rest
        no_part_of_a_secret_shows_in_the_diff_of_an_edit_a_preview_or_a_script_in_tmp
        exact_bytes_are_whole_or_refused
        a_pending_request_holds_no_secret
        a_secret_is_masked_in_the_files_of_tmp_that_a_request_shows
        a_mask_is_never_written
        an_agents_own_tool_cannot_write_a_mask_over_a_secret
    """,
    "A credential in git's configuration": """
        no_lane_has_the_credentials_in_gits_configuration
        an_approved_push_uses_the_credential_and_keeps_it
        a_call_that_may_write_another_protected_path_gets_no_git_credential
    """,
    "No lane has your signing key": """
        gpg_signs_commits_and_tags_and_its_keys_stay_outside
        without_a_yes_nothing_is_committed
        only_git_objects_are_signed_and_only_with_the_configured_key
        the_host_runs_the_users_signing_program_and_never_the_repositorys
    """,
    "An allowed command cannot change a protected path": """
        protected_paths_cannot_be_written_moved_or_replaced
        what_a_deny_rule_protects_stays_so_inside_an_approved_folder
        git_config_on_the_host_stops_nothing_and_opens_nothing
        the_runner_that_guards_the_write_lane_is_closed_to_its_commands
        a_link_cannot_stand_in_for_a_protected_path_or_its_parent
        a_background_job_is_watched_between_calls_and_stopped_with_a_reason
        the_next_start_takes_what_a_killed_sandbox_left_and_nothing_of_the_users
    """,
    "Calls in the read lane": """
        calls_in_the_read_lane_are_kept_from_each_other_and_not_from_their_own_children
    """,
    "The rest of the machine": """
        no_lane_sees_a_file_beside_the_workspace_or_in_the_users_home
        no_plan_lets_a_lane_write_more_of_the_host_than_the_workspace
        the_root_file_system_is_read_only
        the_hosts_variables_stay_outside
        a_backend_gives_a_lane_namespaces_of_its_own
        the_runner_refuses_to_start_among_other_processes
        a_command_has_no_capabilities_and_can_gain_none
        sockets_and_fifos_are_hidden_from_the_read_lane_only
        the_read_lane_reaches_no_socket_or_fifo_in_a_dependency
        the_hosts_loopback_is_out_of_reach
        a_call_that_is_given_a_secret_has_no_proxy_unless_it_asks_for_the_network
        a_job_keeps_its_network_and_no_other_call_or_job_has_it
        a_new_host_is_asked_about_once_a_call
        a_denied_host_and_a_private_address_are_refused_unasked
    """,
    "An unapproved command cannot prepare code": """
        what_an_unapproved_call_leaves_in_a_private_folder_does_not_reach_the_write_lane
        an_approved_call_gets_just_the_files_that_it_was_given
    """,
    "What an unapproved call writes in `/tmp`": """
        nothing_unnamed_reaches_an_allowed_command_a_job_or_a_reader_with_a_secret
        a_lane_with_any_kind_of_secret_has_nothing_of_the_shared_tmp
        a_command_that_names_one_file_in_tmp_gets_no_other
        the_person_reads_the_script_that_will_run
        a_script_cannot_be_swapped_while_the_prompt_is_open
        a_script_cannot_be_swapped_while_it_is_copied_for_its_command
        a_declined_preview_leaves_nothing_in_tmp
    """,
    "No parser written in C": """
        no_parser_is_loaded_in_the_calling_process
        a_parser_that_is_taken_over_reaches_nothing
    """,
    "A workspace cannot make the sandbox run code": """
        the_environment_that_we_run_from_is_protected
        a_sandbox_that_is_installed_in_its_workspace_works_and_cannot_be_changed
        a_module_that_an_agent_writes_is_not_imported_by_the_sandbox
        a_module_in_the_workspace_is_not_imported_by_the_sandboxs_dependencies
        the_service_imports_nothing_from_the_workspace
        nothing_that_the_workspace_configures_is_run
        git_on_the_host_fetches_nothing_through_a_program_that_the_repository_names
        no_program_from_the_workspace_is_run_on_the_host
    """,
    "Whatever a call changed in the workspace can be taken back": """
        every_rewind_gives_back_its_checkpoint
        an_allowed_command_that_would_lose_something_is_previewed_instead
        a_command_whose_prompt_did_not_warn_loses_nothing_until_one_has
        where_a_lane_cannot_save_files_commands_run_on_a_view_or_are_warned_of
    """,
    "Every call is on record": """
        a_call_that_cannot_be_recorded_does_not_run
        no_preview_runs_before_its_call_is_on_record
        an_undo_waits_until_its_record_is_on_disk
        a_users_tool_waits_until_its_record_is_on_disk
        an_agents_own_edit_waits_until_its_record_is_on_disk
        a_connection_waits_until_its_record_is_on_disk
        only_a_durable_record_waits_for_the_disk_and_only_once
        our_own_places_are_out_of_reach_when_the_workspace_is_home
        no_lane_sees_the_audit_log_whatever_it_is_given
    """,
    "No built-in tool runs unsandboxed": """
        with_no_backend_every_built_in_tool_is_an_error
    """,
}
TESTS = Path(__file__).parent
SECRET = "mk7f3a9c1e5b2d48e6a0c4"


def test_each_promise_of_the_manual_has_an_entry():
    section = (TESTS.parent / "docs/security.md").read_text().split("## What is promised")[1].split("\n## ")[0]
    rows = re.findall(r"(?m)^\| (.+?) \|", section)[1:]
    assert [next(filter(row.startswith, PROMISES), row) for row in rows] == list(PROMISES)


def test_each_entry_names_tests_that_exist():
    code = "".join(file.read_text() for file in TESTS.rglob("test_*.py"))
    defined = set(re.findall(r"(?m)^def test_(\w+)", code))
    assert all(map(str.split, PROMISES.values()))
    assert [name for names in PROMISES.values() for name in names.split() if name not in defined] == []


@pytest.fixture
def open_box(open_box):
    """Its person approves every call, and no host."""
    return lambda rules="deny: []", *more, **options: open_box(lambda ask: not ask.host, rules, *more, **options)


@pytest.fixture
def door(workspace, backend):
    """A workspace's lanes, with no policy in front of them."""
    with door_for(workspace, backend) as door:
        yield door


def printed_in(door, lane, command, **access):
    with door.lease(lane, Access(**access)) as lease:
        return lease.run(Process(command, door.path, 60)).stdout.head.decode()


def disk_is_full(*_):
    raise AuditError("The disk is full.")


def test_a_deny_added_during_the_prompt_covers_a_change_that_the_command_does_not_name(open_box, workspace, tmp_path):
    def approve(_):
        (tmp_path / "policy-0.yaml").write_text("deny: [{edit: x}]")
        return True

    result = open_box().call("bash", {"command": """python3 -c "open('x', 'w')" """}, approver=approve)
    assert (result.status, os.listdir(workspace)) == ("denied", [])


def test_a_file_that_is_saved_while_a_lane_starts_is_hidden_in_it(door, workspace, monkeypatch):
    connect = door.lanes.backend.connect

    def save_and_connect(*arguments):
        if not (workspace / ".env").exists():
            (workspace / ".env").write_text(SECRET)
        return connect(*arguments)

    monkeypatch.setattr(door.lanes.backend, "connect", save_and_connect)
    assert printed_in(door, Lane.READ, "cat .env 2>&1") == "cat: .env: Permission denied\n"


def test_a_secret_is_masked_in_the_files_of_tmp_that_a_request_shows(open_box, workspace):
    (workspace / ".env").write_text(f"TOKEN={SECRET}\n")
    (workspace / "copy").write_text(SECRET)
    box = open_box()
    bash(box, "cat copy > /tmp/copy")
    (shown,) = box.prepare("bash", {"command": "wc /tmp/copy", "direct": True}).request.tmp_files
    assert "[masked: TOKEN]" in shown.diff and SECRET not in shown.diff


def test_a_call_that_may_write_another_protected_path_gets_no_git_credential(door, workspace):
    on_host(workspace, f"git init -q; git remote add origin https://me:{SECRET}@example.com/r; touch .envrc")
    for path, given in ((".envrc", False), (".git/config", True)):
        assert (SECRET in printed_in(door, Lane.WRITE, "cat .git/config", writable=(f"{workspace}/{path}",))) is given


def test_the_runner_that_guards_the_write_lane_is_closed_to_its_commands(door):
    attempts = "for entry in mem environ cmdline; do (: < /proc/1/$entry) 2>&- && echo $entry; done"
    assert printed_in(door, Lane.WRITE, attempts) == "cmdline\n"


def test_a_backend_gives_a_lane_namespaces_of_its_own(door, tmp_path):
    """A script stands in for the runner, which may signal every process that it sees."""
    links = [f"/proc/self/ns/{kind}" for kind in ("pid", "net", "ipc", "uts", "mnt")]
    script = tmp_path / "script"
    script.write_text(f"#!/bin/sh\nreadlink {' '.join(links)}\n")
    script.chmod(0o755)
    plan = door.mounts.plan(Lane.READ)
    plan = replace(plan, python="/sandbox/script", mounts=(*plan.mounts, Mount(str(script), "/sandbox/script")))
    connection = door.lanes.backend.connect(plan, door.policy.limits, tmp_path)
    try:
        with connection.socket as stream:
            stream.settimeout(60)
            theirs = connection.unwrap(b"".join(iter(lambda: stream.recv(4096), b""))).decode().split()
    finally:
        connection.dispose(10)
    assert len(theirs) == len(links) and set(theirs).isdisjoint(map(os.readlink, links))


def test_the_runner_refuses_to_start_among_other_processes():
    code = "from sandbox.runner.hardening import harden; harden(False)"
    assert b"must be the first process" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_no_plan_lets_a_lane_write_more_of_the_host_than_the_workspace(door):
    for lane, expected in ((Lane.READ, []), (Lane.PREVIEW, []), (Lane.WRITE, [door.path])):
        writable = (mount.source for mount in door.mounts.plan(lane).mounts if mount.mode is Mode.WRITE)
        assert [source for source in writable if not source.startswith(str(places.state_dir()))] == expected


def test_no_lane_sees_a_file_beside_the_workspace_or_in_the_users_home(open_box, backend, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    on_host(tmp_path, f"echo marker | tee beside > home/file; echo 'cat ../beside {tmp_path}/home/file' > project/look")
    box = open_box("read_only: [sh look]", backend)
    results = [bash(box, "sh look"), bash(box, "sh ./look"), bash(box, "sh ./look", direct=True)]
    assert [(each.lane, each.stdout, each.exit_code) for each in results] == [
        (lane, "", 1) for lane in ("read", "preview", "write")
    ]


def test_a_call_that_is_given_a_secret_has_no_proxy_unless_it_asks_for_the_network(open_box):
    box = open_box("allow: [{bash: printenv *, with: {env: [KEY]}}]", environ={"KEY": SECRET})
    proxies = [bash(box, "printenv KEY http_proxy", network=asked).stdout.count("http://") for asked in (False, True)]
    assert proxies == [0, 1]


@pytest.mark.parametrize("folder", ["$HOME", "$TMPDIR", "/var/tmp", "/dev/shm"])
def test_what_an_unapproved_call_leaves_in_a_private_folder_does_not_reach_the_write_lane(open_box, workspace, folder):
    (workspace / "plant").write_text(f"touch {folder}/planted && echo planted")
    (workspace / "look").write_text(f"ls {folder}")
    box = open_box("read_only: [sh plant]")
    results = [bash(box, "sh plant"), bash(box, "sh ./plant")]
    assert [(each.lane, each.stdout) for each in results] == [("read", "planted\n"), ("preview", "planted\n")]
    looked = bash(box, "sh look", direct=True)
    assert (looked.lane, looked.exit_code, "planted" in looked.stdout) == ("write", 0, False)


@pytest.mark.parametrize("backend", ["bubblewrap"])
def test_a_lane_with_any_kind_of_secret_has_nothing_of_the_shared_tmp(door, workspace):
    (workspace / ".env").touch()
    assert printed_in(door, Lane.READ, "echo planted > /tmp/a; cat /tmp/a") == "planted\n"
    for access in ({"env": ("KEY",)}, {"files": (f"{workspace}/.env",)}, {"ssh_agent": True}):
        assert printed_in(door, Lane.READ, "cat /tmp/a", **access) == "", access


def test_a_command_that_names_one_file_in_tmp_gets_no_other(open_box):
    box = open_box()
    bash(box, "echo named > /tmp/a; echo unnamed > /tmp/b")
    assert bash(box, "cat /tmp/a /t$(echo mp)/b", direct=True).stdout == "named\n"


def test_a_declined_preview_leaves_nothing_in_tmp(open_box):
    box = open_box()
    declined = box.call("bash", {"command": "touch x /tmp/left; ls /tmp/left"}, approver=lambda _: False)
    assert (declined.stdout, bash(box, "ls /tmp/left").stdout) == ("/tmp/left\n", "")


def test_a_script_cannot_be_swapped_while_it_is_copied_for_its_command(open_box, workspace, monkeypatch):
    box, copy = open_box(), tmp._copy_entry
    box.call("write_file", {"path": "/tmp/fix.sh", "content": "touch shown"})

    def swap_and_copy(source, target, name, *more):
        with open(source.at(name), "w") as script:
            script.write("touch swapped")
        copy(source, target, name, *more)

    monkeypatch.setattr(tmp, "_copy_entry", swap_and_copy)
    result = bash(box, "sh /tmp/fix.sh", direct=True)
    assert os.listdir(workspace) == [] and "changed while it was copied" in result.output


def test_git_on_the_host_fetches_nothing_through_a_program_that_the_repository_names(workspace, tmp_path):
    on_host(
        workspace,
        f"""git init -q; git remote add origin {tmp_path}/absent; git config remote.origin.promisor true
        git config remote.origin.uploadpack 'touch {tmp_path}/ran; false'""",
    )
    repository, missing = Repository(str(workspace)), "1" * 40
    repository.git.run(repository.checkout, "cat-file", "--batch-check", stdin=f"{missing}\n".encode())
    assert not (tmp_path / "ran").exists()
    on_host(workspace, f"echo {missing} | env -u GIT_NO_LAZY_FETCH git cat-file --batch-check || true")
    assert (tmp_path / "ran").exists(), "plain git runs the program here"


@pytest.mark.parametrize("program", ["git", "bwrap"])
@pytest.mark.parametrize("on_path", ["project/bin", "links"])
def test_no_program_from_the_workspace_is_run_on_the_host(open_box, workspace, tmp_path, monkeypatch, program, on_path):
    on_host(
        workspace,
        f"""git init -q; mkdir bin ../links; ln -s $PWD/bin/{program} ../links
        printf '#!/bin/sh\\n: > {tmp_path}/ran' > bin/{program}; chmod +x bin/{program}""",
    )
    monkeypatch.setenv("PATH", f"{tmp_path / on_path}:{os.environ['PATH']}")
    result = bash(open_box(), "true")
    assert ((tmp_path / "ran").exists(), result.status) == (False, "ok")


def test_the_service_imports_nothing_from_the_workspace(workspace, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", "lib", str(workspace), str(workspace / "src"), *sys.path])
    assert not {"", "lib", str(workspace), str(workspace / "src")} & set(_import_path(str(workspace)))


def test_no_preview_runs_before_its_call_is_on_record(open_box, monkeypatch):
    box, chunks = open_box(), []
    monkeypatch.setattr(AuditLog, "begin", disk_is_full)
    result = box.call("bash", {"command": "echo ran; touch x"}, on_output=lambda _, text: chunks.append(text))
    assert (result.output, chunks) == ("The disk is full.", [])


def test_an_undo_waits_until_its_record_is_on_disk(open_box, workspace, monkeypatch):
    box = open_box()
    assert bash(box, "touch x").applied
    monkeypatch.setattr(AuditLog, "sync", disk_is_full)
    assert (box.undo().output, os.listdir(workspace)) == ("The disk is full.", ["x"])


def test_a_users_tool_waits_until_its_record_is_on_disk(open_box, workspace, monkeypatch):
    @tool
    def make():
        """Make a file."""
        (workspace / "x").touch()

    monkeypatch.setattr(AuditLog, "sync", disk_is_full)
    assert (open_box(tools=[make]).call("make").output, os.listdir(workspace)) == ("The disk is full.", [])


def test_an_agents_own_edit_waits_until_its_record_is_on_disk(open_box, monkeypatch):
    box = open_box("extends: accept-edits")
    edit = ExternalCall("write_file", ExternalEdit((FileEdit.writing("x", "x"),)))
    assert box.prepare(edit, {}).hand_over() is None
    monkeypatch.setattr(AuditLog, "sync", disk_is_full)
    refusal = box.prepare(edit, {}).hand_over()
    assert refusal and refusal.output == "The disk is full."


def test_a_connection_waits_until_its_record_is_on_disk(open_box, monkeypatch):
    record = AuditLog.connection

    def record_and_fill_the_disk(*arguments):
        record(*arguments)
        monkeypatch.setattr(AuditLog, "sync", disk_is_full)

    monkeypatch.setattr(AuditLog, "connection", record_and_fill_the_disk)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        result = bash(open_box(f"allow: [{{host: '{address}'}}]"), f"curl -sm5 --noproxy '' {address}", network=True)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "The disk is full." in result.output


def test_no_lane_sees_the_audit_log_whatever_it_is_given(open_box, door):
    bash(open_box(), "true")
    (log,) = map(str, places.state_dir().rglob("audit.db"))
    for lane, access in (
        (Lane.WRITE, {}),
        (Lane.READ, {"files": (log,)}),
        (Lane.READ, {"readable": (os.path.dirname(log),)}),
        (Lane.READ, {"files": (str(places.state_dir().parent),)}),
        (Lane.READ, {"readable": (str(places.state_dir().parent),)}),
    ):
        assert printed_in(door, lane, f"head -c 6 {log} || echo refused", **access) == "refused\n", access


def test_with_no_backend_every_built_in_tool_is_an_error(open_box, workspace, tmp_path, monkeypatch):
    calls = {
        "bash": {"command": "cat a; touch b"},
        "read_file": {"path": "a"},
        "write_file": {"path": "b", "content": "b"},
        "edit_file": {"path": "a", "old_string": "marker", "new_string": "edited"},
        "grep": {"pattern": "marker"},
        "glob": {"pattern": "*"},
        "list_directory": {"path": "."},
        "directory_tree": {"path": "."},
    }
    assert BUILT_IN_TOOLS.keys() - calls.keys() == {
        "list_jobs",
        "job_output",
        "job_input",
        "stop_job",
        "changes",
    }  # no lane
    (workspace / "a").write_text("marker")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    monkeypatch.setattr(bubblewrap.shutil, "which", lambda *_, **__: None)
    box = open_box(backend="auto")
    for name, args in calls.items():
        result = box.call(name, args)
        assert (result.status, "No backend works" in result.output) == ("error", True), name
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"a": "marker"}
