import random
import re
from functools import partial

import pytest

from sandbox.errors import ToolError
from sandbox.fs.encoding import encoding_of
from sandbox.tools.content import replacement
from sandbox.workspace.secrets.masking import Masking

replace = partial(replacement.replace, masking=Masking())

SPACE, QUOTES, NUMBERS = "whitespace and indentation", "straight against curly quotes", "line-number prefixes"

MATCHES = {
    "new lines take CRLF": ("a\r\nb\r\n", "a\nb", "a\nx\nb", "a\r\nx\r\nb\r\n", ""),
    "new lines take CRLF at the end": ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc", ""),
    "mixed endings stay": ("a\r\nb\nc\r\nd\n", "a\nb\nc\n", "x\na\nb\nC\n", "x\r\na\r\nb\nC\r\nd\n", ""),
    "a quoted newline takes its CR along": ("a\r\nb\r\n", "\nb", "", "a\r\n", ""),
    "a quoted CR is meant": ("a\r\nb\r\n", "a\r\n", "a\n", "a\nb\r\n", ""),
    "CRLF quoted against LF": ("a\nb\n", "a\r\nb", "a\r\nc", "a\nc\n", ""),
    "exact beats inexact": ("a  b\na b\n", "a b", "c", "a  b\nc\n", ""),
    "numbers that are data": ("1\ta\n2\tb\n", "2\tb", "2\tc", "1\ta\n2\tc\n", ""),
    "both prefixed": ("a\n\n\tb\n", "     1\ta\n     2\t\n     3\t\tb", "     1\ta\n     2\t\tc", "a\n\tc\n", NUMBERS),
    "prefixes on old alone": ("a\nb\n", "2\tb\n", "c\n900\td\n", "a\nc\n900\td\n", NUMBERS),
    "curly quotes stay": ("say “hi” it’s\n", 'say "hi" it\'s', 'shout "bye" it\'s', "shout “bye” it’s\n", QUOTES),
    "curly quotes stay beside new ones": ("“a” b\n", '"a" b', '"a" b "c"', '“a” b "c"\n', QUOTES),
    "code keeps straight quotes": ('f("a")\n', "f(“a”)", "f(“a”, “b”)", 'f("a", "b")\n', QUOTES),
    "tabs stay tabs, deeper too": (
        "f {\n\tif a {\n\t\tb\n\t}\n}\n", "  if a {\n    b\n  }", "  if a {\n    if c {\n      b\n    }\n  }",
        "f {\n\tif a {\n\t\tif c {\n\t\t\tb\n\t\t}\n\t}\n}\n", SPACE,
    ),
    "spaces stay spaces": ("if a:\n  b\n", "\tb", "\tif c:\n\t\tb", "if a:\n  if c:\n    b\n", SPACE),
    "a dedented quote": (
        "class A:\n    def f():\n        x\n", "def f():\n    x\n", "def f():\n    y\n\ndef g():\n    z\n",
        "class A:\n    def f():\n        y\n\n    def g():\n        z\n", SPACE,
    ),
    "top level, among tabs": ("f {\n\tx\n}\ng  {}\n", "g {}", "g {\n    y\n}", "f {\n\tx\n}\ng {\n\ty\n}\n", SPACE),
    "a quote from the first word": ("\ta \n\tb\n", "a\n\tb", "c\n\td", "\tc\n\td\n", SPACE),
    "no indents quoted": ("  if a:\n    b\n", "if a:\nb", "if c:\nd", "  if c:\n    d\n", SPACE),
    "a shallower new line": ("\t\ta\n", "        a", "        a\n    b", "\t\ta\n\tb\n", SPACE),
    "kept lines keep spacing": ("a  = 1 \nb  = 2\n", "a = 1\nb = 2", "a = 1\nb = 3", "a  = 1 \nb = 3\n", SPACE),
    "within a line": ("x = f(a,  b) # c\n", "f(a, b)", "g(a)", "x = g(a) # c\n", SPACE),
    "spaces at both ends within a line": ("x =\ta  b\t+ 1\n", " a b ", " c ", "x =\tc\t+ 1\n", SPACE),
    "a no-break space": ("a\u00a0b\n", "a b", "c", "c\n", SPACE),
    "no final newline": ("a\nb", "b\n", "c\n", "a\nc", SPACE),
    "deleting whole lines": ("a\n\tb\n\tc\n", "    b\n", "", "a\n\tc\n", SPACE),
    "tabs and CRLF": ("a\r\n\tb\r\n", "a\n    b", "a\n    b\n    c", "a\r\n\tb\r\n\tc\r\n", SPACE),
    "prefixes and tabs": ("a\n\tb\n", "     2\t    b", "     2\t    c", "a\n\tc\n", f"{NUMBERS} and {SPACE}"),
    "spelled bytes": ("caf\udce9 1\n", "caf\\xe9 1", "caf\\xe9 2", "caf\udce9 2\n", ""),
    "an escape that is source code": ("\udce9 x\n", "x", "'\\xe9'", "\udce9 '\\xe9'\n", ""),
}  # fmt: skip

REFUSALS = {
    "several": ("x\ny\nx\n", "x", "z", "2 places (lines 1, 3)"),
    "overlapping": ("a\na\na\n", "a\na", "b", "2 places (lines 1, 2)"),
    "alike but for their endings": ("a\r\nb\na\nb\n", "a\nb", "c", "2 places"),
    "several inexact": ("\ta b\n  a\tb\n", "a  b", "c", "2 places (lines 1, 2)"),
    "same ends, other middle": ("f {\n  pay()\n  log()\n}\n", "f {\n  refund()\n}", "", "nearest text is at line 1"),
    "one letter off": ("pad\n" * 50 + "total = price * 2\n", "total = prise * 2", "", "    51\ttotal = price * 2"),
    "other nesting": ("if a:\n    b\nc\n", "if a:\n    b\n    c", "d", "not found"),
    "a wrong dedent": ("if a:\n    b\n", "if a:\nb", "if a:\nb\nc", "not found"),
    "part of a word": ("max = 10\n", "x  = 1", "y", "not found"),
    "spaces are not optional": ("ab\n", "a b", "c", "not found"),
    "a number that is data": ("7\tfoo\n", "5\tfoo", "5\tbar", "not found"),
    "already made": ("port = 8080\n", "port = 3000", "port = 8080", "already at line 1"),
    "two encodings": ("caf\udce9 x\n", "x", "é", "not UTF-8"),
    "too many to look at": ("a\n" * 50_000, "a\n  a", "b", "too many places"),
    "an empty file": ("", "a", "b", "not found"),
}


@pytest.mark.parametrize(("text", "old", "new", "expected", "inexact"), MATCHES.values(), ids=MATCHES)
def test_a_match_keeps_the_files_own_spelling(text, old, new, expected, inexact):
    assert replace(text, old, new) == (expected, 1, inexact)


@pytest.mark.parametrize(("text", "old", "new", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_says_why(text, old, new, message):
    with pytest.raises(ToolError, match=re.escape(message)):
        replace(text, old, new)


def test_replace_all_takes_every_exact_match_but_never_several_inexact_ones():
    assert replace("a\r\nb a\n", "a", "x\ny", replace_all=True) == ("x\r\ny\r\nb x\ny\n", 2, "")
    with pytest.raises(ToolError, match="must be unique"):
        replace("a  b\na  b\n", "a b", "c", replace_all=True)


def test_decoding_then_encoding_gives_back_any_bytes():
    chance = random.Random(1)
    for _ in range(2000):
        data = chance.choice([b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"]) + chance.randbytes(
            2 * chance.randrange(20)
        )
        encoding = encoding_of(data)
        assert encoding.encode(encoding.decode(data)) == data


def test_an_inexact_edit_changes_only_the_word_that_the_model_changed():
    chance = random.Random(2)
    for _ in range(1500):
        unit, theirs = chance.choice(["\t", "  ", "    "]), chance.choice(["\t", "  ", "    "])
        rows = [(chance.randrange(4), f"w{n}{chance.choice(['', ' “q”', ' (x)'])}") for n in range(8)]
        lines = [unit * depth + words + chance.choice(["\n", "\r\n", " \n"]) for depth, words in rows]
        start = chance.randrange(8)
        stop = chance.randrange(start + 1, 9)
        changed = chance.randrange(start, stop)
        lines[changed] = lines[changed].replace(" \n", "\n")
        quoted = "\n".join(theirs * depth + re.sub("[“”]", '"', words) for depth, words in rows[start:stop])
        text = "".join(lines)
        edited = replace(text, quoted, quoted.replace(f"w{changed}", "new")).text
        assert edited == text.replace(f"w{changed}", "new"), (text, quoted)


def test_any_quote_either_matches_or_is_refused_and_never_touches_the_far_lines():
    chance = random.Random(3)
    for _ in range(6000):
        body, old, new = (
            "".join(chance.choices(["a", "b", " ", "\t", "\n", "\r\n", "1\t", '"', "”"], k=chance.randrange(size)))
            for size in (14, 6, 6)
        )
        try:
            edited = replace(f"<\r\n<{body}>\n>", old, new).text
        except ToolError:
            continue
        assert re.fullmatch(r"<.*<.*>.*>", edited, re.DOTALL), (body, old, new)
