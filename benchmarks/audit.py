"""What the audit log costs: a call's two records, redaction, and queries and `verify` on a large log.

    python benchmarks/audit.py [--records 1000000]

A call is two records. Queries and `verify` are timed as whole `sandbox audit` processes.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sandbox.audit import AuditLog, store
from sandbox.model import Action, Call, Effect, Lane, Part, Result, Status, Verdict
from sandbox.policy import PolicySource

SOURCE = Path(subprocess.__file__).read_text()
LOADS = {
    "echo hi": ({"command": "echo hi"}, "hi\n"),
    "20 kB of source as output": ({"command": "cat subprocess.py"}, SOURCE[:20_000]),
    "a token in the command": ({"command": "curl -H 'Authorization: Bearer 0123456789abcdefghij' example.com"}, "ok"),
    "a 1 MiB command": ({"command": (SOURCE * 20)[: 1 << 20]}, ""),
    "1 MiB of near-secrets": ({"command": 'curl token="a://b: -----BEGIN PRIVATE KEY-----eyJ' * 21_000}, ""),
    "a 100 MiB argument": ({"path": "big", "content": "0123456789abcde\n" * (100 << 16)}, ""),
}
QUERIES = (
    "log",
    "log --since 2h --tool bash --status ok",
    "log --status denied --json",
    "log --status interrupted",
    "log --tool glob",
    "log --text no-such-text",
    "log --path src/module_7.py",
    "log --path docs/*.md",
    "log --until yesterday",
    "show 000000000007",
    "stats",
)


class Writer:
    def __init__(self, workspace):
        self.workspace, self.count = workspace, 0
        self.log, self.policy = AuditLog(workspace), PolicySource(workspace).current()

    def call(self, args, output, durable=False, status=Status.OK, touched=()):
        self.count += 1
        part = Part(args.get("command", ""), Effect.READ_ONLY, Action.ALLOW, "It only reads.")
        verdict = Verdict(part.effect, part.action, part.reason, parts=(part,), lane=Lane.READ)
        call = Call(f"{self.count:012}", "bash", args, self.workspace)
        result = Result(status, output, 0, id=call.id, verdict=verdict, lane=Lane.READ)
        started = time.perf_counter()
        self.log.begin(call, verdict, self.policy, durable)
        self.log.finish(result, touched)
        return time.perf_counter() - started

    def report(self, label, times, *load, **options):
        taken = [self.call(*load, **options) for _ in range(times)]
        print(
            f"  {label:<44} {statistics.median(taken) * 1e3:9.3f} ms median {statistics.mean(taken) * 1e3:9.3f} ms mean"
        )

    def fill(self, records):
        while 2 * self.count < records:
            number = self.count
            command = f"grep -rn 'def handle_{number}' src/module_{number % 5000}.py | head -20"
            status = Status.DENIED if number % 1000 == 0 else Status.OK
            touched = (f"src/module_{number % 5000}.py",) if number % 10 == 7 else ()
            self.call({"command": command}, f"{number}: def handle(request):\n" * 5, status=status, touched=touched)


def process(workspace, words):
    """Seconds and peak MiB of one command."""
    peak = "print(next(l for l in open('/proc/self/status') if 'VmHWM' in l).split()[1], file=sys.stderr)"
    script = f"import sys; from sandbox.cli.commands import run; code = run(); {peak}; sys.exit(code)"
    started = time.perf_counter()
    command = [sys.executable, "-c", script, "audit", *words.split(), "--workspace", workspace]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    return time.perf_counter() - started, int(done.stderr.split()[-1]) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as root:
        os.environ["XDG_STATE_HOME"] = f"{root}/state"
        for name in ("small", "large"):
            subprocess.run(["git", "init", "-q", f"{root}/{name}"], check=True)
        small, large = Writer(f"{root}/small"), Writer(f"{root}/large")

        print("One call, begun and finished")
        for label, load in LOADS.items():
            small.call(*load)
            small.report(label, 3 if "MiB" in label else 150, *load)
        small.report("echo hi, with fsync", 50, *LOADS["echo hi"], durable=True)

        large.fill(records)
        for writer in (small, large):
            print(f"At {2 * writer.count:,} records ({store.log_path(writer.workspace).stat().st_size >> 20} MiB)")
            print("  {:<44} {:9.3f} s {:9.1f} MiB".format("audit verify", *process(writer.workspace, "verify")))
        for writer in (small, large):
            writer.report(f"echo hi, after {2 * writer.count:,} records", 1000, *LOADS["echo hi"])
            writer.log.close()
        for query in QUERIES:
            print(f"  audit {query:<38} {min(process(large.workspace, query)[0] for _ in range(3)):9.3f} s")


if __name__ == "__main__":
    main()
