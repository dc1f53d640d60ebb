import itertools

import pytest

from sandbox import Sandbox
from sandbox.lanes.images import store_entries


@pytest.fixture
def task(busybox_image, tmp_path):
    """Makes sandboxes whose policy is `task` and some more lines. Those of the first are in `tmp_path/task-0.yaml`."""
    boxes, numbers = [], itertools.count()

    def make(rules="", image=busybox_image, **options):
        policy = tmp_path / f"task-{next(numbers)}.yaml"
        policy.write_text(f"extends: task\n{rules}")
        boxes.append(Sandbox.from_image(image, policy=policy, **options))
        return boxes[-1]

    yield make
    for box in boxes:
        box.close()


@pytest.fixture
def many_ids():
    if store_entries.namespace(many_ids=True).size == 1:
        pytest.skip("this user has no subordinate ids")


@pytest.fixture
def one_id(monkeypatch):
    """As in a pod."""
    only_one = store_entries.namespace(many_ids=False)
    monkeypatch.setattr(store_entries, "namespace", lambda many_ids: only_one)


@pytest.fixture(params=["many_ids", "one_id"])
def either_ids(request):
    request.getfixturevalue(request.param)
