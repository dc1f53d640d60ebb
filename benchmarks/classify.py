"""How well and how fast commands are classified, on a corpus of commands that agents ran. No command is run.

    python benchmarks/classify.py commands.jsonl [--list]

The corpus has one JSON object a line, with the key `command`. If Dippy (github.com/ldayton/Dippy) can be imported, it
judges each command too, turn by turn with us, so that both see the same load on the machine.
"""

import argparse
import hashlib
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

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


def measure(judges, commands):
    """For each judge, whether it allows each command at once, and how long it took to say so."""
    allowed, seconds = {name: [] for name in judges}, {name: [] for name in judges}
    for first in range(0, len(commands), TURN):
        for name, judge in judges.items():
            for command in commands[first : first + TURN]:
                start = time.perf_counter()
                answer = judge(command)
                seconds[name].append(time.perf_counter() - start)
                allowed[name].append(answer)
    return allowed, seconds


def labels_of(commands):
    known = dict(line.split() for line in LABELS.read_text().splitlines() if not line.startswith("#"))
    return [known.get(hashlib.sha256(command.encode()).hexdigest()[:16]) for command in commands]


def share(count, total):
    return f"{count:,} of {total:,} ({count / total:.2%})" if total else "none in the corpus"


def report(name, allowed, seconds, labels):
    totals = Counter(labels)
    hits = Counter(label for label, answer in zip(labels, allowed, strict=True) if answer)
    print(f"\n{name}")
    print(f"  allowed at once               {share(sum(allowed), len(allowed))}")
    for label in ("read_only", "own_reader", "runs_code", "writes", "network"):
        print(f"    of those labelled {label:<11} {share(hits[label], totals[label])}")
    slow = statistics.quantiles(seconds, n=100)[-1]
    print(f"  time to a verdict             median {statistics.median(seconds) * 1e3:.3f} ms, p99 {slow * 1e3:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--list", action="store_true", help="show where we differ from the labels or from Dippy")
    args = parser.parse_args()
    commands = [json.loads(line)["command"] for line in args.corpus.read_text().split("\n") if line]

    with tempfile.TemporaryDirectory() as folder:
        workspace = os.path.join(folder, "project")
        os.mkdir(workspace)
        os.environ.update(XDG_STATE_HOME=f"{folder}/state", XDG_CONFIG_HOME=f"{folder}/config")
        with Sandbox(workspace) as box:
            judges = {"sandbox": lambda command: box.check("bash", {"command": command}).action == "allow"}
            if dippy := dippy_judge(workspace):
                judges["Dippy"] = dippy
            allowed, seconds = measure(judges, commands)
            labels = labels_of(commands)
            readers = [command for command, label in zip(commands, labels, strict=True) if label == "read_only"]
            verdicts = [box.check("bash", {"command": command}) for command in readers]
        complete = sum(analyse(command, workspace, folder).complete for command in commands)

    print(f"fully parsed                    {share(complete, len(commands))}")
    print(f"read_only, and classified so    {share(sum(v.effect == 'read_only' for v in verdicts), len(readers))}")
    print(f"  but denied, for a hidden file {sum(v.effect == 'read_only' and v.action == 'deny' for v in verdicts)}")
    for name in judges:
        report(name, allowed[name], seconds[name], labels)
    if dippy:
        ratio = statistics.median(seconds["sandbox"]) / statistics.median(seconds["Dippy"])
        print(f"\nour median over Dippy's         {ratio:.2f}")
    else:
        print("\nDippy is not installed, so there is no comparison.")
    for index, command in enumerate(commands if args.list else ()):
        ours, label = allowed["sandbox"][index], labels[index]
        if (label and ours != (label == "read_only")) or (dippy and ours != allowed["Dippy"][index]):
            print(index + 1, "allowed" if ours else "held", label or "unlabelled", ascii(command[:160]))


if __name__ == "__main__":
    main()
