import pytest

from tests.shell.helpers import last


@pytest.mark.parametrize(
    ("word", "prefix", "suffix", "many"),
    [
        ('"a${x}b"', "a", "b", False),
        ("a${x}b", "", "", True),
        ('"a$@"', "", "", True),
        ("src/*.py", "src/", ".py", True),
        ("a[bc]d", "a", "d", True),
        ("a$?", "a", "", False),
        ("~other/x", "", "", False),
        ("{1..1000}", "", "", True),
    ],
)
def test_a_run_time_word_says_what_it_can_become(word, prefix, suffix, many):
    found = last(f"a {word}").words[1]

    assert (found.known, found.prefix, found.suffix, found.many) == (False, prefix, suffix, many)
