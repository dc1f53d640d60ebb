"""The index against the matchers alone. A path that the index misses would be left unguarded."""

import json
import os
import random
import unicodedata

import pytest

from sandbox.policy import PolicySource
from sandbox.policy.path_patterns import composed, parse_pattern
from sandbox.policy.rule_index import PathIndex
from sandbox.workspace.mounts.prefilter import RulePrefilter, guarding
from sandbox.workspace.repository import Repository

NAMES = ["a", "b", "ab", "ba", "a.x", "x.a", "a*", "[a]", "#a", "é", unicodedata.normalize("NFD", "é")]
GLOBS = ["*", "**", "a*", "*a", "*.x", "?", "?b", "a?", "[ab]", "[!a]a", "a[]b]", "*b*", "b*a", "a\\*", "\\[a]", "é*"]


def some_patterns(pick, count):
    return [
        pick.choice(["", "", "", "/", "./", "//", "../", "../../", "~/"])
        + "/".join(pick.choices(NAMES + GLOBS, k=pick.choice([1, 1, 2, 3])))
        + pick.choice(["", "", "/"])
        for _ in range(count)
    ]


def some_paths(pick, tops):
    for _ in range(150):
        names = pick.choices([*NAMES, "c", "c", "c"], k=pick.randint(1, 4))
        yield os.path.join(pick.choice(tops), *names), pick.random() < 0.3


def test_candidates_include_every_pattern_that_matches():
    pick, matched = random.Random(1), 0
    for _ in range(100):
        rules = [parse_pattern(t, "/a/ba", "/b", anywhere=pick.random() < 0.5) for t in some_patterns(pick, 20)]
        index = PathIndex((patterns, number) for number, patterns in enumerate(rules))
        for path, folder in some_paths(pick, ["/a/ba", "/a/ba", "/b", "/"]):
            path = composed(path)
            matching = {n for n, patterns in enumerate(rules) if any(p.matches(path, folder) for p in patterns)}
            assert matching <= set(index.candidates(path)), (path, [rules[n] for n in matching])
            matched += len(matching)
    assert matched > 10_000


@pytest.mark.parametrize("above", ["c", "ab", unicodedata.normalize("NFD", "é")], ids=ascii)
def test_a_scan_judges_every_path_that_a_rule_hides_or_forbids(above, tmp_path, monkeypatch):
    workspace, home = tmp_path / above / "work", tmp_path / "home"
    workspace.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    repository = Repository(str(workspace))
    pick, matched, passed_over = random.Random(2), 0, 0
    above_the_workspace = [["../../a*/*/?"], ["../../a*"], ["../../é*"]]
    for number, texts in enumerate([*above_the_workspace, *(some_patterns(pick, 2) for _ in range(60))]):
        rules = [{pick.choice(["read", "edit"]): text} for text in texts]
        file = tmp_path / f"{number}.yaml"
        file.write_text(json.dumps({"deny": rules}))
        policy = PolicySource(workspace, file).current()
        prefilter = RulePrefilter(policy, repository, ())
        matchers = [matcher for matcher in guarding(policy) if not matcher.active.shipped]
        for path, is_folder in some_paths(pick, [str(workspace), str(workspace), str(home), "/"]):
            folder, name = os.path.split(path)
            judged = prefilter.all_are_candidates(folder) or prefilter.candidate_names(folder, [name]) == [name]
            matches = any(matcher.matches(composed(path), is_folder) for matcher in matchers)
            assert judged or not matches, (rules, path)
            matched += matches
            passed_over += not judged
    assert matched > 300 and passed_over > 300
