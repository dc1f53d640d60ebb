import re
from pathlib import Path

import sandbox


def test_each_possessive_group_ends_in_a_branch_that_fails():
    """Before 3.11.5, Python keeps what a possessive group's last, failed try consumed, unless such a branch follows."""
    bare = re.compile(r"(?<!\|\(\?!\))\)(?:[*+?]|\{+[\d,]+\}+)\+")
    sources = Path(sandbox.__file__).parent.rglob("*.py")
    assert [line for file in sources for line in file.read_text().splitlines() if bare.search(line)] == []
