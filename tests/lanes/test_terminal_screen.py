import random

import pytest

from sandbox.lanes.terminal_screen import TerminalScreen


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ([b">>> ", b"1\r\n1\r\n>>> "], [">>> ", "1\n1\n>>> "]),
        ([b"$ ", b"\r\n$ "], ["$ ", "\n$ "]),
        ([b"\x1b[1;31mred\x1b[0m \x1b]0;title\x07\x1b[38:5:1mmore\x1b[?4m\r\n"], ["red more\n"]),
        ([b"10%\r50%", b"\r100%\r\n"], ["50%", "\n100%\n"]),
        ([b"a\r\nb\r\nc\r\n", b"\x1b[2AB\x1b[2B\r"], ["a\nb\nc\n", "B\nc\n"]),
        ([b"abc\b\b\x1b[Kx\r\n"], ["ax\n"]),
        ([b"x" * 400 + b"\r\n"], ["x" * 400 + "\n"]),
        ([b"\xe6\x97", b"\xa5\xe6\x9c\xac \xe2\x9c\x94\xef\xb8\x8f ok\r\n"], ["", "日本 ✔ ok\n"]),
        ([b"\x1b[3", b"1mred\r\n"], ["", "red\n"]),
        (
            [b"$ top\r\n\x1b[?1049h\x1b[Hhead\x1b[3;1Hone", b"\x1b[3;1Htwo", b"\x1b[?1049l$ "],
            ["$ top\nhead\n\none", "\nhead\n\ntwo", "\n$ "],
        ),
    ],
)
def test_a_reading_gives_what_is_new_as_a_person_would_see_it(written, read):
    screen = TerminalScreen()
    assert [screen.read(data) for data in written] == read


def test_plain_output_comes_back_whole_however_it_is_split():
    chance = random.Random(1)
    text = "".join("ab" * chance.randrange(200) + f"{number}\n" for number in range(150))
    data, screen = text.replace("\n", "\r\n").encode(), TerminalScreen()
    cuts = [0, *sorted(chance.sample(range(len(data)), 60)), len(data)]
    assert "".join(screen.read(data[cuts[at] : cuts[at + 1]]) for at in range(len(cuts) - 1)) == text


def test_no_escape_code_breaks_it_or_gets_through():
    chance, screen = random.Random(2), TerminalScreen()
    for _ in range(1500):
        numbers = ";".join(str(chance.choice((0, 1, 3, 6, 50, 1049, 99999))) for _ in range(chance.randrange(4)))
        code = "\x1b" + chance.choice(("[", "[?", "[>", "#", "(", "")) + numbers + chr(chance.randrange(0x30, 0x7F))
        assert "\x1b" not in screen.read(f"{code}text\x07\x9b".encode())
