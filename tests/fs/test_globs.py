import fnmatch
import random
import subprocess

from sandbox.fs.gitignore import Gitignore
from sandbox.fs.globs import Glob, expand
from tests.support import git


def naive(segments, names):
    if not segments:
        return not names
    if segments[0] == "**":
        return any(naive(segments[1:], names[skip:]) for skip in range(len(segments) == 1, len(names) + 1))
    return bool(names) and fnmatch.fnmatchcase(names[0], segments[0]) and naive(segments[1:], names[1:])


def some_segments(chance):
    pieces = ["a", "b", "*", "?", "[ab]", "[!a]"]
    return [
        "**" if chance.random() < 0.3 else "".join(chance.choices(pieces, k=chance.randint(1, 3))).replace("**", "*a")
        for _ in range(chance.randint(1, 4))
    ]


def test_a_glob_matches_what_a_naive_matcher_does():
    chance = random.Random(1)
    for _ in range(600):
        segments = some_segments(chance)
        glob = Glob("/".join(segments))
        for _ in range(30):
            names = ["".join(chance.choices("ab", k=chance.randint(1, 3))) for _ in range(chance.randint(1, 5))]
            assert bool(glob.regex.fullmatch("/".join(names))) == naive(segments, names), (segments, names)


def test_braces_nest_and_are_plain_text_without_a_comma():
    assert sorted(expand("{a,b{1,2}}.{x}")) == ["a.{x}", "b1.{x}", "b2.{x}"]
    assert expand("{{name}}/\\{a,b}") == ["{{name}}/\\{a,b}"]


def test_gitignore_rules_agree_with_git(tmp_path):
    paths = [f"{a}{b}{c}" for a in ("", "a/", "ab/") for b in ("", "b/", "a/") for c in ("ba", "aab", "bb")]
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    git(tmp_path, "init", "-q")
    chance = random.Random(2)
    for _ in range(150):
        for folder in (tmp_path, tmp_path / "a"):
            rules = (
                chance.choice(["", "", "!", "/"]) + "/".join(some_segments(chance)[:2]) + chance.choice(["", "", "/"])
                for _ in range(3)
            )
            (folder / ".gitignore").write_text("\n".join(rules))
        listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
        kept = set(subprocess.run(listing, cwd=tmp_path, capture_output=True, text=True).stdout.split())
        contents = {str(folder): (folder / ".gitignore").read_bytes() for folder in (tmp_path, tmp_path / "a")}
        ours = Gitignore(str(tmp_path), lambda folder, contents=contents: contents.get(folder, b""), lambda _: False)
        assert {path for path in paths if not ours.ignores(f"{tmp_path}/{path}", False)} == kept & set(paths), contents
