from tests.approval.tmux import terminal
from tests.lanes.network.servers import OUTSIDE


def test_a_person_answers_for_a_host_in_the_terminal_while_the_command_runs(web, workspace, tmp_path):
    (tmp_path / "policy.yaml").write_text(f"allow: [{{bash: sh fetch.sh}}]\nask: [{{host: {OUTSIDE}}}]")
    (workspace / "fetch.sh").write_text(f"echo before; curl -s http://{OUTSIDE}:{web.port}/; echo ' after'")
    with terminal(workspace) as screen:
        screen.enter("sandbox run --backend bubblewrap --policy ../policy.yaml --network 'sh fetch.sh'")
        screen.prompt(f"Let this running command connect to {OUTSIDE}:{web.port}?")
        assert web.seen == []
        screen.enter("y")
        screen.wait("hello after")
