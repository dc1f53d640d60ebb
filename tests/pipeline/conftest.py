import pytest

from sandbox import Sandbox


class Person:
    """An approver that gives its answers in turn, repeating the last, and remembers what it was asked."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.asked = []

    def __call__(self, request):
        self.asked.append(request)
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        return answer(request) if callable(answer) else answer


@pytest.fixture
def person():
    return Person


@pytest.fixture
def open_box(workspace, tmp_path):
    boxes = []

    def make(approver=None, rules=None, backend="bubblewrap", **options):
        policy = "default"
        if rules:
            policy = tmp_path / f"policy-{len(boxes)}.yaml"
            policy.write_text(rules)
        boxes.append(Sandbox(workspace, policy, approver, backend, **options))
        return boxes[-1]

    yield make
    for box in boxes:
        box.close()
