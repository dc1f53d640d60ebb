"""Generated scripts are run by real bash, inside the sandbox, and compared with what we say that they run.

SHELL_TEST_ROUND picks other seeds, for a longer search by hand.
"""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest

from sandbox import Sandbox
from sandbox.shell import analyse
from tests.shell import generators

FIRST = int(os.environ.get("SHELL_TEST_ROUND", "0")) * 1_000_000


@pytest.fixture
def bash(workspace):
    """From scripts to each one with its analysis and what bash did."""

    def run(scripts):
        shutil.copy(Path(__file__).with_name("driver.py"), workspace)
        (workspace / "scripts.json").write_text(json.dumps(scripts))
        with Sandbox(workspace, approver=lambda request: True) as box:
            result = box.call("bash", {"command": "python3 -I driver.py", "direct": True, "timeout": 170})
        assert result.status == "ok", result.output
        results = json.loads((workspace / "results.json").read_text())
        return [(text, read(text), seen) for text, seen in zip(scripts, results, strict=True)]

    return run


def read(text):
    return analyse(text, "/project", "/nowhere")


def fits(words, arguments):
    """Whether the words can become exactly these arguments."""

    @functools.cache
    def rest_fits(word, argument):
        if word == len(words):
            return argument == len(arguments)
        takes = argument < len(arguments) and words[word].could_be(arguments[argument])
        if words[word].many:
            return rest_fits(word + 1, argument) or (takes and rest_fits(word, argument + 1))
        return takes and rest_fits(word + 1, argument + 1)

    return rest_fits(0, 0)


def missed(script, calls):
    return [call for call in calls if not any(fits(command.words, call) for command in script.commands)]


def test_well_formed_scripts_are_understood_and_every_call_has_the_words_that_we_gave(bash):
    runs = bash([generators.Scripts(seed).script(2) for seed in range(FIRST, FIRST + 250)])

    assert [(text, script.problem) for text, script, _ in runs if not script.complete] == []
    assert [(text, lost) for text, script, seen in runs if (lost := missed(script, seen["calls"]))] == []
    assert sum(len(seen["calls"]) for _, _, seen in runs) > 600


def test_a_malformed_script_is_refused_or_hides_no_call(bash):
    scripts = [generators.soup(seed) for seed in range(FIRST, FIRST + 3000)]
    trusted = [text for text in scripts if read(text).certain]
    runs = bash(trusted)

    assert [(text, lost) for text, script, seen in runs if (lost := missed(script, seen["calls"]))] == []
    assert sum(bool(seen["calls"]) for _, _, seen in runs) > 150


def test_what_is_read_only_for_certain_changes_no_file(bash):
    scripts = [generators.invocation(seed) for seed in range(FIRST, FIRST + 1500)]
    trusted = [text for text in scripts if read(text).certain and read(text).effect == "read_only"]
    *runs, (_, _, control) = bash([*trusted, "sort -o made f1.txt"])

    assert [text for text, _, seen in runs if seen["changed"]] == []
    assert len(runs) > 300
    assert control["changed"]
