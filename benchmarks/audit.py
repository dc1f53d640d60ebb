"""What the audit log costs: a call's two records, redaction, and queries and `verify` on a large log."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness import at_most, each, figure, heading, milliseconds, process, within
from sandbox.audit import AuditLog, database
from sandbox.model import Action, Call, Effect, Lane, Part, Result, Status, Verdict
from sandbox.policy import PolicySource
from sandbox.workspace.repository import Repository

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
)


class Writer:
    def __init__(self, workspace, policy="default"):
        self.workspace, self.count = workspace, 0
        self.log, self.policy = AuditLog(Repository(workspace)), PolicySource(workspace, policy).current()

    def call(self, args, output, durable=False, status=Status.OK, touched=()):
        self.count += 1
        part = Part(args.get("command", ""), Effect.READ_ONLY, Action.ALLOW, "It only reads.")
        verdict = Verdict(part.effect, part.action, part.reason, parts=(part,), lane=Lane.READ)
        call = Call(f"{self.count:012}", "bash", args, self.workspace)
        result = Result(status, output, 0, id=call.id, verdict=verdict, lane=Lane.READ)
        self.log.begin(call, verdict, self.policy)
        if durable:
            self.log.sync()
        self.log.finish(result, touched)

    def fill(self, records):
        while 2 * self.count < records:
            number = self.count
            command = f"grep -rn 'def handle_{number}' src/module_{number % 5000}.py | head -20"
            status = Status.DENIED if number % 1000 == 0 else Status.OK
            touched = (f"src/module_{number % 5000}.py",) if number % 10 == 7 else ()
            self.call({"command": command}, f"{number}: def handle(request):\n" * 5, status=status, touched=touched)


async def verify(writer):
    """As a whole process, which reports its own peak memory."""
    peak = "print(next(l for l in open('/proc/self/status') if 'VmHWM' in l).split()[1])"
    script = f"import sys; from sandbox.cli.commands import run; code = run(); {peak}; sys.exit(code)"
    printed = []
    taken = await milliseconds(
        lambda _: printed.append(process(sys.executable, "-c", script, "audit", "verify", cwd=writer.workspace))
    )
    label = f"{2 * writer.count:,} records, {database.log_path(writer.workspace).stat().st_size >> 20} MiB"
    figure(label, f"{taken:10.0f} ms   {int(printed[0].split()[-1]) / 1024:.0f} MiB of memory")


def pushing_writer(bench):
    """Its collector is another process on loopback, which accepts whatever it is sent."""
    code = "import sys, tests.receivers as r; print(r.Receiver().url, flush=True); sys.stdin.read()"
    collector = subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent.parent, stdin=-1, stdout=-1)
    policy = bench.workspace() / "policy.yaml"
    url = bench.stack.enter_context(collector).stdout.readline().decode().strip()
    policy.write_text(f"audit: {{endpoint: '{url}'}}")
    writer = Writer(str(bench.workspace()), policy)
    bench.stack.callback(writer.log.close)
    return writer


async def run(bench):
    small, large = Writer(str(bench.workspace())), Writer(str(bench.workspace()))
    small.fill(1000)
    large.fill(bench.options.records)
    heading("audit verify")
    for writer in (small, large):
        bench.stack.callback(writer.log.close)
        await verify(writer)

    few, many = (
        {name: lambda _, writer=writer: writer.call(*LOADS["echo hi"])}
        for name, writer in (("a small log", small), ("a large log", large))
    )
    await bench.compare("A call's two records", few, many, at_most(1.25, "a small log"), rounds=20, burst=25)
    pushed = pushing_writer(bench)
    with_push = {"pushed to a collector": lambda _: pushed.call(*LOADS["echo hi"])}
    await bench.compare("The same, pushed", few, with_push, at_most(1.25, "a small log"), rounds=400, burst=25)
    loads = each(LOADS, lambda load, _: small.call(*load))
    loads["echo hi, with fsync"] = lambda _: small.call(*LOADS["echo hi"], durable=True)
    await bench.compare("A call's two records, by what they hold", {}, loads, rounds=1, burst=5)

    sandbox = bench.command_line(large.workspace)
    queries = each({query: query for query in QUERIES}, lambda query, _: sandbox("audit", *query.split()))
    await bench.compare("sandbox audit, on the large log", {}, queries, within(500), rounds=3, warm=0)
    await bench.compare("Reading all of it", {}, {"stats": lambda _: sandbox("audit", "stats")}, rounds=1, warm=0)
