import pytest

from sandbox.text import visible


@pytest.mark.parametrize(
    "character", ["\x1b", "\u202e", "\u200b", "\u3164", "\u115f", "\u2800", "\ufe00", "\U000e0100"]
)
def test_a_character_that_shows_nothing_is_spelled_out(character):
    assert visible(f"a{character}b") == f"a{character.encode('unicode_escape').decode()}b"


def test_letters_and_emoji_stay():
    assert visible("é 한글 ❤\ufe0f") == "é 한글 ❤\ufe0f"
