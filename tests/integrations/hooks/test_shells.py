"""What an agent's shell remembers under a hook."""


def test_exports_carry_over_within_a_session(agent):
    agent.run("export STAGE=test")
    assert agent.run("echo $STAGE").stdout == "test\n"


def test_another_session_has_its_own_shell(claude):
    claude.run("export STAGE=test")
    other = claude.before("Bash", {"command": "echo ${STAGE-none}"}, session_id="session-2")
    assert claude.carry_out(other).stdout == "none\n"
