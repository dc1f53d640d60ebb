"""Random commands go through every lane, with kills and the user's own edits between them. Each rewind must give back
the exact tree and repository of its checkpoint, with the user's files as they are now."""

import os
import random
import shlex
import subprocess
import sys
from itertools import count

import pytest

from sandbox.external import ExternalCall, ExternalEdit, ExternalReport, FileEdit
from sandbox.model import Status
from tests.support import Person, bash, git, on_host, sleep_marker, sleepers, until, write
from tests.workspace.changes.overlays import snapshot

PROJECT = """
git init -q -b main; git config user.name agent; git config user.email agent@example.com; git config gc.auto 0
mkdir -p d/e shared; echo 1 | tee a b d/a d/e/b shared/a ignored.o; ln -s a c
echo '*.o' > .gitignore; echo 'user-*' > .git/info/exclude; touch shared/user-0; git add .; git commit -qm first
"""
NAMES = ("a", "b", "c", "d", "e", "d/a", "d/e", "d/e/b", "e/a", "shared/a", "shared/b", "ignored.o", "'with space'")
COMMANDS = (
    *("echo {n} > {p}", "echo {n} >> {p}", "sed -i s/1/{n}/ {p}", "truncate -s 1 {p}", "touch {p}", "mkdir -p {p}"),
    *("rm -rf {p}", "mv -T {p} {q}", "cp -aT {p} {q}", "ln -sfT {p} {q}", "ln -T {p} {q}", "chmod 7{m}0 {p}"),
    *("head -c 70000 /dev/urandom > {p}", "git add -A", "git add -A; git commit -m {n}", "git reset --hard HEAD~"),
    *("git reset --hard; git clean -fd", "git stash -u", "git stash pop", "git checkout -b b{n}", "git checkout main"),
    *("git tag t{n}", "git gc --prune=now", "git mv {p} {q}", "git commit --amend -m {n}"),
)
KILLED = """if True:
    import itertools, os, sys
    from sandbox import Sandbox
    workspace, backend, step, what, argument = sys.argv[1:]
    box, steps = Sandbox(workspace, approver=lambda request: True, backend=backend), itertools.count()
    box.call("bash", {"command": "true", "direct": what == "direct"})

    def kill(*_):
        os.kill(os.getpid(), 9)

    def at_a_step(event, arguments):
        if event in ("os.rename", "os.link", "os.remove", "os.mkdir") and next(steps) == int(step):
            kill()

    sys.addaudithook(at_a_step)
    if what == "rewind":
        box.rewind(argument)
    else:
        box.call("bash", {"command": argument, "direct": what == "direct"}, on_output=kill)
    kill()
"""


def is_users(path):
    return os.path.basename(path).startswith("user-")


def state(workspace):
    """All but the user's files. Objects may stay, and the index is compared by what it stages."""
    tree = snapshot(workspace)
    skipped = (".git/objects/", ".git/index")
    git(workspace, "fsck", "--no-dangling", "--no-progress")
    ours = {path: facts for path, facts in tree.items() if not is_users(path) and not path.startswith(skipped)}
    return {*ours.items(), *git(workspace, "ls-files", "--stage").splitlines()}


class Session:
    def __init__(self, seed, box, workspace, backend):
        self.random, self.box, self.workspace, self.backend = random.Random(seed), box, workspace, backend
        self.numbers, self.marks, self.users = count(2), [], {"shared/user-0": ""}

    def script(self):
        def command():
            p, q = self.random.sample(NAMES, 2)
            return self.random.choice(COMMANDS).format(p=p, q=q, n=next(self.numbers), m=self.random.choice("057"))

        return "{ " + "; ".join(command() for _ in range(self.random.randint(1, 4))) + "; } &> /dev/null; true"

    def preview(self):
        bash(self.box, f"bash -c {shlex.quote(self.script())}")

    def direct(self):
        assert bash(self.box, self.script(), direct=True).lane == "write"

    def network(self):
        assert bash(self.box, self.script(), network=True).lane == "write"

    def timeout(self):
        script = f"for n in {{1..9999}}; do echo $n >> {self.random.choice(NAMES)}; {self.script()}; done; sleep 9"
        assert bash(self.box, script, direct=True, timeout=0.15).status == "timeout"

    def job(self):
        job = bash(self.box, f"{self.script()}; exec 3>> job.log; echo 1 >&3; echo ready; sleep 600", background=True)
        self.users_edit()
        until(lambda: "ready" in job.output or self.box.call("job_output", {"job": job.job, "wait": 5}).stdout)
        self.checkpoint()
        self.users_edit()
        self.box.call("stop_job", {"job": job.job})

    def file_tool(self):
        self.box.call("write_file", {"path": f"new/{next(self.numbers)}", "content": "1\n"})
        self.box.call("edit_file", {"path": self.random.choice(NAMES), "old_string": "1", "new_string": "11"})

    def own_tool(self):
        file = self.workspace / self.random.choice(("own", "made/by/own", "shared/own"))
        call = self.box.prepare(ExternalCall("Write", ExternalEdit((FileEdit.unknown(str(file)),))))
        assert call.hand_over() is None
        write(file, f"{next(self.numbers)}\n")
        assert self.box.finish(call, report=ExternalReport(Status.OK, "")).applied

    def killed(self):
        marker, what = sleep_marker(), self.random.choice(("direct", "direct", "preview", "rewind"))
        script = self.script()
        if what == "direct" and self.random.random() < 0.5:  # It dies in mid-command, with a file open.
            script = f"{script}; exec 3>> job.log; echo 1 >&3; sleep {marker} & echo die; wait"
        argument = self.random.choice(self.marks)[0] if what == "rewind" else script
        words = (self.workspace, self.backend, str(self.random.randrange(30)), what, argument)
        assert subprocess.run([sys.executable, "-c", KILLED, *words]).returncode == -9
        until(lambda: not sleepers(marker))

    def undo(self):
        assert not self.box.undo().fault

    def users_edit(self):
        name = f"{self.random.choice(('', 'shared/'))}user-{self.random.randrange(3)}"
        self.users[name] = f"{next(self.numbers)}\n"
        write(self.workspace / name, self.users[name])

    def checkpoint(self):
        self.marks.append((self.box.checkpoint().id, state(self.workspace)))

    def rewind(self):
        mark, expected = self.random.choice(self.marks)
        self.box.history()  # It ends whatever a killed process left half done.
        before = state(self.workspace)
        subprocess.run(["git", "status"], cwd=self.workspace, capture_output=True, check=True)
        rewound = self.box.rewind(mark)
        assert rewound.status == "ok", rewound.output
        assert state(self.workspace) ^ expected == set(), rewound.output
        assert {name: (self.workspace / name).read_text() for name in self.users} == self.users
        if self.random.random() < 0.3:
            assert self.box.undo().data == {"undone": rewound.id}
            assert state(self.workspace) == before


def play(seed, open_box, workspace, backend, kills):
    on_host(workspace, PROJECT)
    session = Session(
        seed, open_box(Person(True), "allow: [{edit: own}, {edit: made}, {edit: shared}]", backend), workspace, backend
    )
    lanes = [session.preview, session.direct, session.network, session.timeout, session.job, session.file_tool]
    steps = [*lanes, session.own_tool, session.undo, session.preview, session.direct, *[session.killed] * kills]
    steps += [session.users_edit, session.checkpoint, session.rewind] * 3
    session.random.shuffle(steps)
    for step in (session.checkpoint, *steps, session.rewind, session.rewind):
        step()


def test_every_rewind_gives_back_its_checkpoint(open_box, workspace, backend):
    play(backend, open_box, workspace, backend, kills=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SANDBOX_TEST_SEEDS", "5"))))
def test_every_rewind_gives_back_its_checkpoint_with_more_seeds(open_box, workspace, seed):
    play(seed, open_box, workspace, "bubblewrap", kills=3)
