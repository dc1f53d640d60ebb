import pytest

from sandbox.policy import Directive, read_directive


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("# sandbox: direct\nls", Directive(direct=True)),
        ("\n#SANDBOX:Network\r\nls", Directive(network=True)),
        ("# sandbox: timeout=300, network background\nls", Directive(network=True, background=True, timeout=300)),
        ("# sandbox: direct timeout 5\necho network", Directive(direct=True, timeout=5)),
        ("# sandbox: no network is needed\nls", Directive()),
        ("ls\n# sandbox: direct", Directive()),
    ],
)
def test_the_first_line_can_stand_in_for_arguments(command, expected):
    assert read_directive(command) == expected
