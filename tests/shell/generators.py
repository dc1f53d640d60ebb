"""Seeded generators of bash scripts. They name only logging stubs and a few tools, and only paths in their folder."""

import random
import re

STUBS = ("yep", "nope", "other")
"""`nope` fails, the others succeed."""

LITERALS = [
    *("a", "b-c", "--k=v", "x/y.z", "é", "a#b", "a=b", "if", "done", "}", "]]", "!", "{}", "[", "HEAD~1", "@{1}", "$"),
    *("''", '""', "'a b'", '"a b"', r"a\ b", r'"a\|b"', r"'a\|b'", r'"a\"b"', r'"a\\b"', r'"\$x"', r"\$x", r"\'"),
    *("'$(other)'", "'`other`'", r'"\`other\`"', "'${b'", "')'", '")"', "'#'", "';'", '"it\'s"', "'a\nb'", '"a\\\nb"'),
    *(r"$'a\tb'", r"$'it\'s'", r"$'\x41\101\q'", '$"a"', "a\\\nb", "{a,b}", "x{1..3}", "{a,{b,c}d}", "{,a}", "{a}"),
    *("'{a,b}'", r"\{a,b}", "~", "~/a", "'~'", "k=~/a", '"$HOME"', "${HOME}/a", "'*'", "'<<E'", '"a$"'),
]
UNKNOWNS = ["$v", '"$v"', '"a${v}b"', "${v:-d}", "${#v}", "$((1 + (2)))", "*.txt", "f?.txt", '"$@"', "$?", '"${v%%)*}"']


class Scripts:
    """Well-formed scripts, which must be understood in full."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def script(self, depth=3):
        text = self.pipeline(depth)
        for _ in range(self.pick((0, 0, 1, 2))):
            text += self.pick(("; ", " && ", " || ", "\n", " &&\n", " # it's $(nope) `\n", "\n\n", " \\\n&& "))
            text += self.pipeline(depth)
        return text

    def pipeline(self, depth):
        text = self.pick(("", "", "", "", "! ", "yep; time ", "yep; time -p ")) + self.command(depth)
        return text + self.pick((" | ", " |& ", " |\n")) + self.command(depth) if self.random.random() < 0.2 else text

    def command(self, depth):
        if depth <= 0 or self.random.random() < 0.5:
            return self.simple(depth)
        form = self.pick(
            (
                "( S )",
                "{ S; }",
                "{\nS\n} 2>/dev/null",
                "if S; then S; fi",
                "if nope\nthen S\nelif nope; then S; elif S; then S; else S; fi",
                "for v in W W; do S; done",
                "for v in W\ndo\nS\ndone >/dev/null",
                "for ((i = 0; i < 1; i++)); do S; done",
                "while yep; do S; break; done",
                "until nope; do S; break; done",
                "case W in a|b) S;; (*) S;; esac",
                "case a in\n a) S ;&\n b) ;;\n *) S\nesac",
                "{ fDEPTH() { S; }; fDEPTH; }",
                "{ function gDEPTH { S; }; gDEPTH; }",
                "[[ -n aW && ( a == b || a < b ) ]]",
                "[[ aW =~ ^(a|#b)+$ ]]",
                "(( 1 + 2 > 1 ))",
                "v=W",
                "list=(aW aW)",
                "{ yep <<XDEPTH\nit's $( S ) \\$(nope) `other`\nXDEPTH\n}",
                "{ yep <<'E' | other\n$(nope) ' \" \\ )\nE\n}",
                "{ yep <<-E <<YDEPTH\n\ta\n\tE\n$( S )\nYDEPTH\n}",
                "bash -c Q",
                "eval Q",
            )
        )
        makers = {"S": self.script, "W": self.word, "Q": self.quoted_script}
        form = form.replace("DEPTH", str(depth))
        return "".join(makers[letter](depth - 1) if letter in makers else letter for letter in form)

    def quoted_script(self, depth):
        return "'" + self.script(depth).replace("'", "'\\''") + "'"

    def simple(self, depth):
        before = self.pick(
            [""] * 8
            + ["A=1 ", "env A=1 ", "timeout -s KILL 9 ", "nice -n 1 ", "command ", "nohup ", "2>&1 ", "xargs -0 "]
        )
        program = self.pick((*STUBS, *STUBS, "'yep'", 'y"e"p', r"\yep", "{yep,a}"))
        words = [self.word(depth) for _ in range(self.pick((0, 1, 1, 2, 3)))]
        after = self.pick([""] * 8 + [" >/dev/null", " 2>&1", " <<<a", " >out", " 2>>out", " </dev/null", " >&2"])
        return before + " ".join([program, *words]) + after

    def word(self, depth):
        chance = self.random.random()
        if chance < 0.6:
            return self.pick(LITERALS)
        if chance < 0.75 or depth <= 0:
            return self.pick(UNKNOWNS)
        form = self.pick(
            ("$( S )", '"$( S )"', "'a'\"$( S )\"'b'", "${u:-$( S )}", '"${u:-"$( S )"}"', "<( S )", "$(\nS\n)", "`B`")
        )
        return form.replace("B", self.pick(STUBS) + " a").replace("S", self.script(depth - 1))


FRAGMENTS = [
    *(
        "yep",
        "nope",
        "other",
        "yep ",
        "other ",
        " ",
        " ",
        " ",
        "\n",
        "\n",
        ";",
        "&&",
        "|",
        "&",
        "a",
        "E",
        "1",
        "=",
        "v",
    ),
    *(
        "'",
        "'",
        '"',
        '"',
        "`",
        "\\",
        "\\\n",
        "$",
        "$(",
        "$(",
        ")",
        ")",
        "(",
        "${v:-",
        "${v#",
        "${v",
        "}",
        "{",
        ",",
        "#",
    ),
    *(
        "$((",
        "))",
        "((",
        "$[",
        "[",
        "]",
        "[[ ",
        " ]]",
        " =~ ",
        " == ",
        "$'",
        "<(",
        "<<E",
        "<<'E'",
        "<<-E",
        "\nE\n",
        "\t",
    ),
    *("<<<", ">&", "-", "2>", "case a in ", "a)", ";;", " esac", "{ ", "; }", "v=", "v=(", "! ", "time ", "$v", ":"),
    *('"${v:-"', '"}"', "{a,b}", "{$,}", "(other)", "${v/", "${v[", "${#", "1..3", "\\'", '\\"', "$\\\n", "a[", "]="),
    *("$(other)", "`other`", "'$(other)'", "if yep; then ", "; fi", "for v in a; do ", "; done", "eval ", "*", "~"),
]


def soup(seed):
    """A script that is probably malformed: loose fragments, or a well-formed script with a few put in."""
    chance = random.Random(seed)
    if chance.random() < 0.6:
        return "yep " * chance.randrange(2) + "".join(chance.choices(FRAGMENTS, k=chance.randint(2, 9)))
    text = Scripts(seed).script(1).replace("while", "if").replace("until", "if").replace("/dev/null", "out")
    text = text.replace("((i = 0; i < 1; i++))", "i in a")
    for _ in range(chance.randint(1, 2)):
        at = chance.randrange(len(text) + 1)
        text = text[:at] + chance.choice(FRAGMENTS) + text[at + chance.randrange(2) :]
    return text


ARGUMENTS = {
    "sort": "-o -uo -ro -k -k1 -t -to -n -- --output --out --o=made --output=made --random-source --key --batch-size",
    "uniq": "-c -f -f1 1 -w --skip-f --group -- -",
    "shuf": "-n 1 -o -n1 -zo --out -e -- --output=made",
    "sed": "-n -i -ni -e -E -s --in-pl --expr --e -- p s/a/b/ 's/a/b/w made' 'w made' '/a/W made' 's/[/]/b/w made' "
    "'a w made' '1{p;w made\n}' 's|a|b|gw made' 'y/a/b/;w made' ':a;w made' '#w made' '\\,a,w made' '$!d' 'e >made'",
    "awk": "-F -F: -v v=1 -- '{print}' '$1>1' '{print>\"made\"}' '{print($1>1)}' '{print $1,\n$2>\"made\"}' "
    '\'{system(">made")}\' \'/"/{print>"made"}\' \'{print 4/2>"made"}\' \'{print|"cat>made"}\' \'{">made"|getline}\'',
    "find": ". -name -delete -fprint -print -o -type f -exec cat rm {} ';' + -printf -newer ! -maxdepth 1 -fls",
    "xargs": "-a -n1 -n -I{} -I -i -r -E {} cat rm sort sed",
    "env": "-u -i -C . A=1 -- - -S cat rm 'rm f1.txt'",
    "timeout": "-s KILL -k 9 9 --sig -- cat rm",
    "tar": "-t -tf tf cf -cf -x -f --list --cre --file=made --index-file=made -v",
    "gzip": "-c -l -t -k -S -d --stdout -- --suffix",
    "printf": "-v %s %n -- 'v[$(>made)]' v",
    "test": "-v -n -f ! = -a 'v[$(>made)]'",
    "read": "-r -p -a 'v[$(>made)]' v",
}
_ANY = ["f1.txt", "f2.txt", "made", "*", "f*", "$v", '"$v"', '"f$v"', "./*"]


def invocation(seed):
    """A real program with arguments that may or may not make it write."""
    chance = random.Random(seed)
    program = chance.choice(list(ARGUMENTS))
    own = re.findall(r"'[^']*'|\S+", ARGUMENTS[program])
    words = [chance.choice(own if chance.random() < 0.7 else _ANY) for _ in range(chance.randint(1, 4))]
    value = chance.choice([*own, "'-o made'", "'f1.txt made'"])
    return f"v={value}; {program} {' '.join(words)}" + chance.choice(("", " f1.txt"))
