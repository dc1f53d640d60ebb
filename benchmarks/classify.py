"""How well and how fast commands are classified, on a corpus of commands that agents ran. No command is run.

If Dippy (github.com/ldayton/Dippy) can be imported, it judges each command too.
"""

import hashlib
import json
from collections import Counter
from pathlib import Path

from benchmarks.harness import at_most, each, figure, heading
from sandbox import Sandbox
from sandbox.shell import analyse

TURN = 100
"""Commands that one judge takes before the other gets them."""
LABELS = Path(__file__).with_name("classify-labels.txt")


def dippy_judge(workspace):
    try:
        from dippy.core.analyzer import analyze
        from dippy.core.config import Config
    except ImportError:
        return None
    config, folder = Config(), Path(workspace)
    return lambda command: analyze(command, config, folder).action == "allow"


def labels_of(commands):
    known = dict(line.split() for line in LABELS.read_text().splitlines() if not line.startswith("#"))
    return [known.get(hashlib.sha256(command.encode()).hexdigest()[:16]) for command in commands]


def share(count, total):
    return f"{count:,} of {total:,} ({count / total:.2%})" if total else "none in the corpus"


def report(name, allowed, labels):
    totals = Counter(labels)
    hits = Counter(label for label, answer in zip(labels, allowed, strict=True) if answer)
    heading(f"Allowed at once by {name}")
    figure("of all", share(sum(allowed), len(allowed)))
    for label in ("read_only", "own_reader", "runs_code", "writes", "network"):
        figure(f"of those labelled {label}", share(hits[label], totals[label]))


async def run(bench):
    if not bench.options.corpus:
        print("Skipped: it needs --corpus.")
        return
    commands = [json.loads(line)["command"] for line in bench.options.corpus.read_text().split("\n") if line]
    workspace, labels = str(bench.workspace()), labels_of(commands)
    box = bench.stack.enter_context(Sandbox(workspace))
    ours = {"sandbox": lambda command: box.check("bash", {"command": command}).action == "allow"}
    peer = {"Dippy": dippy} if (dippy := dippy_judge(workspace)) else {}
    allowed = {judge: [] for judge in (ours | peer).values()}

    def judge_next(judge, _):
        allowed[judge].append(judge(commands[len(allowed[judge])]))

    title, targets = "A verdict, each command seen once", [at_most(0.5, name) for name in peer]
    pace = {"rounds": len(commands) // TURN, "burst": TURN, "warm": 0}
    await bench.compare(title, each(peer, judge_next), each(ours, judge_next), *targets, **pace)
    for name, judge in (ours | peer).items():
        report(name, [*allowed[judge], *map(judge, commands[len(allowed[judge]) :])], labels)

    readers = [command for command, label in zip(commands, labels, strict=True) if label == "read_only"]
    verdicts = [box.check("bash", {"command": command}) for command in readers]
    complete = sum(analyse(command, workspace, str(bench.root)).complete for command in commands)
    heading("What the text shows")
    figure("fully parsed", share(complete, len(commands)))
    figure("read_only, and classified so", share(sum(v.effect == "read_only" for v in verdicts), len(readers)))
    figure("but denied, for a hidden file", sum(v.effect == "read_only" and v.action == "deny" for v in verdicts))
