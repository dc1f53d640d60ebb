import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.shell import Word
from sandbox.shell.parse.syntax import MAX_COMMANDS, MAX_DEPTH, MAX_TEXT
from sandbox.shell.walk import FAULT
from tests.shell import generators
from tests.shell.helpers import calls, last, lines, read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a 1 | b && c; d & e\nf", [["a", "1"], ["b"], ["c"], ["d"], ["e"], ["f"]]),
        (r"""a "x\|y" 'p q' r\ s $'t\tu' "" """, [["a", r"x\|y", "p q", "r s", "t\tu", ""]]),
        ("grep -e='${b' f", [["grep", "-e=${b", "f"]]),
        ("grep '`rm x`' f", [["grep", "`rm x`", "f"]]),
        ("a # b; c\nd#e", [["a"], ["d#e"]]),
        ("a \\\n  b c\\\nd &&\\\n e", [["a", "b", "cd"], ["e"]]),
        ("a b\r\n", [["a", "b\r"]]),
        (
            "a {1..3} x{b,c{d,e}} '{f,g}' {} @{1}..@{2}",
            [["a", *"123", "xb", "xcd", "xce", "{f,g}", "{}", "@{1}..@{2}"]],
        ),
        ("{rm,-rf,x}", [["rm", "-rf", "x"]]),
        ('a ~ ~/b "$HOME"/c "~" k=~/d', [["a", "/home/me", "/home/me/b", "/home/me/c", "~", "k=/home/me/d"]]),
        ("time -p<f a", [["a"]]),
        ("time -p a | time b", [["a"], ["time", "b"], ["b"]]),
        ("if a; then b; elif c\nthen d; else e; fi", [["a"], ["b"], ["c"], ["d"], ["e"]]),
        ("if a; then :; elif b; then c; elif d; then e; elif f; then g; fi", [[name] for name in "a:bcdefg"]),
        ("while a; do b; done; until c; do d; done < f", [["a"], ["b"], ["c"], ["d"]]),
        ("case $x in a|b) c;; (d) ;; *) e; esac; f", [["c"], ["e"], ["f"]]),
        ("[[ -f a && $b =~ ^(c|d#)$ ]] && e", [["e"]]),
        ("((1 > 2)) || ( (a) ); ((b); c)", [["a"], ["b"], ["c"]]),
        ("a if then done", [["a", "if", "then", "done"]]),
        ("a <<E; b\nc\nE\nd", [["a"], ["b"], ["d"]]),
        ("a <<'E'\n$(b)\n E\nE\nc", [["a"], ["c"]]),
        ("a <<-E <<F\n\tb\n\tE\nc\nF\nd", [["a"], ["d"]]),
        ("a <<E\nb\\\nE\nc\nE\nd", [["a"], ["d"]]),
        ("a <<'E'\nb\\\nE\nc", [["a"], ["c"]]),
        ("a <<EOF\nEO\\\nF\nb", [["a"], ["b"]]),
        ("a <<E\nnever closed", [["a"]]),
        ("a \"$(cat <<'E'\nit's `b` :)\nE\n)\"", [["cat"], ["a", "it's `b` :)"]]),
        (">&-a b", [["a", "b"]]),
        ('a "b`|c`"', [["a", "b`|c`"]]),
        ("", []),
        ("# only a comment", []),
    ],
)
def test_commands_and_words_are_read_as_bash_reads_them(text, expected):
    assert calls(text) == expected


@pytest.mark.parametrize(
    "text",
    lines(r"""
        a $(hit)
        a `hit`
        a "`b \`hit\``"
        a ${x:-$(hit)}
        a "${x:-'$(hit)'}"
        a ${x:-<(hit)}
        a ${x/$(hit)/y}
        a ${x[$(hit)]}
        a 'b'"$(hit)"'c'
        a $(b⏎hit)
        a $(b && hit)
        a $(b # )⏎hit)
        a $(case x in x) hit;; esac)
        a $((1 + $(hit)))
        a $(( '$(hit)' ))
        a $((b) | hit)
        a $[ $(hit) ]
        a <(hit) >(b)
        a > $(hit)
        a <<< $(hit)
        a <<E⏎'$(hit)'⏎E
        a <<E⏎`hit`⏎E
        a $(cat <<E⏎b⏎E); hit
        x=$(hit)
        x=(a $(hit))
        x[$(hit)]=1
        declare -a x=(a $(hit))
        [[ $(hit) == a ]]
        [[ a =~ ($(hit)) ]]
        for x in $(hit); do a; done
        for ((i = $(hit); ; )); do a; done
        select x in a; do hit; done
        case $(hit) in a) b;; esac
        case a in $(hit)) b;; esac
        { a; } > $(hit)
        f() { hit; }
        function f { hit; }; f
        f() { hit; }; f() { a; }; f
        eval 'f() { hit; }'; eval 'g() { a; }'
        trap 'hit' EXIT
        bash <<E⏎hit⏎E
    """),
)
def test_a_command_is_found_wherever_it_is_nested(text):
    assert ["hit"] in calls(text)


@pytest.mark.parametrize(
    "text",
    lines(r"""
        a 'b
        a "b
        a `b
        a $(b
        a ${b
        a ${ b; }
        a )
        a; ; b
        a &&
        if a; then b
        a; fi
        (a) b
        a >
        a !(b)
        [[ a
        case a in
        coproc a
        a "${x:-"{$,}(b)"}"
        a "`b "{$,}(c)"`"
        a $(time case b in c) d;; esac)
        a &\⏎& b
        a "$\⏎(b)"
        a {$,}{x@P}
        a {Z..a}
        x[ ; a ]=1
        a {x[b]}>f
        a <<$(b)
        a <<E $(b⏎c)⏎E
        a $(b <<E⏎E x)⏎E⏎)
        f() { f; }; f
    """),
)
def test_what_we_cannot_be_sure_of_is_unknown(text):
    script = read(text)

    assert (script.complete, script.effect, script.certain) == (False, "unknown", False)
    assert script.problem
    assert not script.too_big
    assert not script.problem.startswith(FAULT)


@pytest.mark.parametrize("text", ["sudo x; a 'b", "sudo x 'b", "a ${ b; }\nsudo x", "if a; then sudo x", "a $(sudo x"])
def test_what_was_understood_of_a_broken_script_is_kept(text):
    assert (Word("sudo"), Word("x")) in [command.words for command in read(text).commands]


def test_a_span_gives_the_command_in_the_script():
    text = "X=1 a 2>&1 | b $(c 'd') && bash -c 'e'"

    spans = [text[slice(*command.span)] for command in read(text).commands]

    assert spans == ["X=1 a 2>&1", "c 'd'", "b $(c 'd')", "bash -c 'e'", "bash -c 'e'"]


@pytest.mark.parametrize("delimiter", ["'EOF'", "EOF"])
def test_a_heredoc_of_a_mebibyte_is_ordinary(delimiter):
    body = "if x: print('EOF is \\n not (here', $HOME)\n" * 26_000

    command = last(f"cat > big.py <<{delimiter}\n{body}EOF")

    assert command.writes == ("/ws/big.py",)
    assert command.redirects[1].target.text.count("\n") == 26_000


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: "a" * (MAX_TEXT + 1), "longer than 16 MiB"),
        (lambda: "a;" * (MAX_COMMANDS + 1), "more than 5,000 commands"),
        (lambda: "a " * 300_000, "more than 200,000 words"),
        (lambda: "$(" * 100_000, "nested more than"),
        (lambda: "${a:-" * 100_000, "nested more than"),
        (lambda: "( " * 50_000 + "a" + " )" * 50_000, "nested more than"),
        (lambda: "{ " * 1000 + "a" + "; }" * 1000, "nested more than"),
        (lambda: "env " * 1000 + "a", "nested more than"),
        (lambda: "eval " * 1000 + "a", "nested more than"),
        (lambda: "a " + "$((" * 30 + "b" + ") )" * 30, "more than"),
        (lambda: "while a; do (cd /b; " * 19 + "d" + "); cd /c; done" * 19, "more than"),
        (lambda: "a ${ b; }\n" * 100, "more than 20 places"),
        (lambda: "".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }};" for n in range(30)) + "f0", "more than"),
    ],
)
def test_a_script_past_a_limit_is_refused(make, problem):
    script = read(make())

    assert (script.complete, script.too_big) == (False, True)
    assert problem in script.problem


@pytest.mark.parametrize(
    "make",
    [
        lambda: "a b" + "\\\nc" * 90_000,
        lambda: "sed '" + "s/[/]/a/;" * 28_000 + "'",
        lambda: "sed 's/[" + "[:" * 100_000 + "'",
        lambda: "find . " + "-name * -exec a {} + " * 9_000,
        lambda: "pee " + "a " * 100_000,
        lambda: "npx -a " * 30 + "b",
        lambda: "echo a" + " | sh" * 4_000,
        lambda: "printf '" + "a" * 100_000 + "%s' " + "b " * 50_000 + "| sh",
        lambda: "parallel '" + "a" * 500_000 + "' ::: " + "b " * 50_000,
        lambda: "printf %" + "t" * 1_000_000,
        lambda: "sh -c '" + "{" * 1_000_000 + "'",
        lambda: "cd " + "a" * 1_000_000 + "; cat " + "b " * 100_000,
        lambda: "a=" + "b" * 4000 + "; c " + "$a" * 90_000,
    ],
)
@pytest.mark.timeout(60)
def test_repetition_does_not_blow_up(make):
    script = read(make())

    assert not script.problem.startswith(FAULT)
    assert sum(len(name) for command in script.commands for name in command.names) < 1 << 24


def test_a_nul_character_is_refused():
    assert read("a\0b").problem == "it holds a NUL character"


def test_nesting_just_below_the_limit_is_understood():
    depth = MAX_DEPTH - 2

    assert len(calls("a $(" * depth + "b" + ")" * depth)) == depth + 1


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(generators.FRAGMENTS) | st.text(max_size=2), max_size=25).map("".join))
def test_no_text_makes_the_analysis_fail(text):
    assert not read(text).problem.startswith(FAULT)
