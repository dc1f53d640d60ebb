"""A process with many sandboxes can run out of file descriptors at any step of a call."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, os, resource, sys
from sandbox import Sandbox, SandboxError

def new():
    return Sandbox(sys.argv[1], backend="bubblewrap", approver=lambda request: True)

resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
box, said = new(), []
write = lambda: box.call("bash", {"command": "echo x >> a"})
if sys.argv[2] == "warm":
    write()
for free in (0, 1, 2, 3, 5, 8):
    held = []
    try:
        while True:
            held.append(os.open("/", os.O_RDONLY))
    except OSError:
        for _ in range(min(free, len(held))):
            os.close(held.pop())
    for step in (lambda: box.call("bash", {"command": "ls"}), write, box.undo, lambda: new().close()):
        try:
            if (result := step()) and result.fault:
                said.append(result.output)
        except SandboxError as error:
            said.append(str(error))
    for descriptor in held:
        os.close(descriptor)
print(json.dumps([said, write().status]))
"""


@pytest.mark.parametrize("start", ["cold", "warm"])
def test_each_failure_names_the_cause_and_the_sandbox_recovers(workspace, start):
    said, afterwards = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, workspace, start]))
    assert len(said) >= 4 and afterwards == "ok"
    assert [text for text in said if text.count("run out of file descriptors") != 1 or "disk" in text] == []
