"""A call sees what the host saved before it began, and masks hold. Only a virtual machine's share makes that hard."""

import os

from sandbox.model import Lane
from tests.support import Person, bash, write


def save(path, text):
    """As an editor does."""
    os.replace(write(path.with_name("draft"), text), path)


def test_a_warm_lane_sees_each_kind_of_edit_at_once(driver):
    folder = driver.workspace / "edited"
    look = (
        'cd edited; read -r text < d/f; [ -e gone ] && there=yes; [ -s grown ] && full=yes; echo "$text,$there,$full"'
    )
    for number in range(8):
        save(folder / "d/f", f"first {number}\n")
        write(folder / "gone", "")
        write(folder / "grown", "")
        lane = (Lane.READ, Lane.WRITE)[number % 2]
        assert driver.say(look, lane) == f"first {number},yes,"
        if number % 4 < 2:
            (folder / "d").rename(folder / f"old-{number}")
        save(folder / "d/f", f"later {number}\n")
        (folder / "gone").unlink()
        write(folder / "grown", "more")
        assert driver.say(look, lane) == f"later {number},,yes"


def test_previews_and_reads_see_each_others_results_and_a_mask_holds_on_a_replaced_file(open_box, workspace, backend):
    write(workspace / ".env", "short")
    write(workspace / "f", "old\n")
    box = open_box(Person(True), backend=backend)
    assert bash(box, "cat f").stdout == "old\n"
    save(workspace / "f", "saved\n")
    previewed = bash(box, "bash -c 'read -r text < f; rm f; echo $text twice | tee f > /tmp/kept'")
    assert (previewed.lane, previewed.applied) == ("preview", True)
    assert bash(box, "cat f /tmp/kept").stdout == "saved twice\n" * 2
    assert box.undo().status == "ok"
    assert bash(box, "cat f").stdout == "saved\n"

    with box._services.workspace.lease(Lane.READ) as lease:
        lease.request("probe", {"sniff": False}, os.fsencode(f"{workspace}/.env\0"))
    save(workspace / ".env", "marker")
    late = bash(box, "sleep 1.2; cat .e[n]$(echo v) f")  # By then a share has forgotten the old file.
    assert (late.stdout, "Permission denied" in late.stderr) == ("saved\n", True), late
