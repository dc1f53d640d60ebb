import random
from concurrent.futures import ThreadPoolExecutor

import bashlex
import pytest

from sandbox.shell.parse import grammar

COMMANDS = ["x", "x | x", "! x", "( x ; x )", "{ x && x ; } > x", "if x ; then x ; x ; fi", "for x ; do x & done"]
COMMANDS += ["x ( ) { x ; x ; }", "while x ; do x || x ; done"]
OPERATORS = [";", "&", "&&", "||", "|"]


@pytest.fixture
def asked(monkeypatch):
    """The texts that bashlex is given, starting with an empty cache."""
    texts, parse = [], bashlex.parsesingle
    monkeypatch.setattr(bashlex, "parsesingle", lambda text: texts.append(text) or parse(text))
    grammar._cached_tree.cache_clear()
    return texts


@pytest.mark.parametrize(
    ("skeleton", "tree"),
    [
        ("x", 0),
        ("x &", ["background", 0]),
        ("x | x && x ; x", ["list", ["chain", ["pipe", 0, 1], "&&", 2], 3]),
        ("x || x & x", ["list", ["background", ["chain", 0, "||", 1]], 2]),
        ("x && && x", None),
    ],
)
def test_bashlex_parses_every_skeleton_and_each_only_once(asked, skeleton, tree):
    assert [grammar.parse(skeleton), grammar.parse(skeleton)] == [tree, tree]
    assert asked == [skeleton]


def test_a_long_row_goes_to_bashlex_in_short_pieces(asked):
    assert grammar.parse(" ; ".join("x" * 5000)) == ["list", *range(5000)]
    assert 0 < sum(map(len, asked)) < 500


def test_pieces_give_the_tree_that_the_whole_gives_and_fail_where_it_fails(monkeypatch):
    choose = random.Random(1)
    skeletons = []
    for number in range(600):
        tokens = " ".join(f"{choose.choice(COMMANDS)} {choose.choice(OPERATORS)}" for _ in range(5)).split()[:-1]
        if number % 2:
            tokens.insert(choose.randint(1, len(tokens)), choose.choice([*OPERATORS, "; fi", "(", ")", "{", "; then"]))
        skeletons.append(" ".join(tokens))
    trees = []
    for length in (1, 10_000):
        monkeypatch.setattr(grammar, "MAX_PIECE_TOKENS", length)
        trees.append(list(map(grammar._tree, skeletons)))

    assert trees[0] == trees[1]
    assert 200 < trees[0].count(None) < 400


def test_threads_get_the_same_trees_as_one_thread():
    skeletons = ["if x ; then " * n + "x" + " ; fi" * n + " )" * (n % 3 == 0) for n in range(1, 20)] * 5

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(grammar._tree, skeletons)) == list(map(grammar._tree, skeletons))
