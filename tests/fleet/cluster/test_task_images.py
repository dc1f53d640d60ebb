"""A task image in a pod that is not root and has no capabilities."""

import pytest

from tests.images import busybox, derived_image
from tests.support import bash

ROOTS_ALONE = {
    "root/answer.txt": {"content": "root's\n", "mode": 0o600},
    "home/agent/closed/": {"uid": 1000, "gid": 1000, "mode": 0o700},
    "home/agent/closed/note.txt": {"content": "the agent's\n", "uid": 1000, "gid": 1000, "mode": 0o600},
    "etc/gshadow": {"content": "nobody's\n", "mode": 0},
}


@pytest.fixture(scope="module")
def image(cluster):
    return cluster.pack(derived_image(busybox(), ROOTS_ALONE))


def test_a_pod_has_all_of_its_image_and_a_root_of_its_own(served, create, image):
    box = create(image=image, policy="task")
    said = bash(box, "id -u; pwd; echo $FROM_IMAGE; cat /root/answer.txt /home/agent/closed/note.txt /etc/gshadow")
    assert said.stdout.splitlines() == ["0", "/app", "yes", "root's", "the agent's", "nobody's"]
    assert bash(box, "echo needle > /bin/made && rm /root/answer.txt").exit_code == 0
    assert "made" in box.call("grep", {"pattern": "needle", "path": "/bin"}).output

    spec = served.pod_of(box)["spec"]
    [worker] = spec["containers"]
    rights = spec["securityContext"] | worker["securityContext"]
    assert rights["runAsNonRoot"] and rights["capabilities"] == {"drop": ["ALL"]} and "initContainers" not in spec
    assert not [volume for volume in spec["volumes"] if "hostPath" in volume]


def test_a_gated_policy_previews_the_images_work_folder(create, image):
    box = create(image=image, workdir="/app", policy="accept-edits", approver=lambda request: not request.host)
    result = bash(box, "sh -c 'cat /root/answer.txt >> /app/hello.txt; touch /bin/made'")
    assert (result.lane, result.applied) == ("preview", True) and "Read-only file system" in result.stderr
    assert bash(box, "cat hello.txt").stdout == "hello\nroot's\n"
