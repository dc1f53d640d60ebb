import random
import re
from dataclasses import replace

import pytest

from sandbox.approval import Request, headline, render
from sandbox.approval.rendering import cells, paint, recap
from sandbox.model import Access, Lane, Origin
from tests.approval.samples import asking, change

HOSTILE = "\x1b[2J\x1b]0;x\x07\r\x08\x9b2K\u202e\u2066\u200b\u2028\x85\udcff\x00\n"


def test_the_part_that_needs_approval_is_marked_without_colour():
    assert render(asking("git status && git push | tail", marked="git push")) == (
        "sandbox: Run this command?\n"
        "  │ git status && git push | tail\n"
        "                  ^^^^^^^^\n"
        "  Why      it needs the network\n"
    )


def test_a_mark_stays_under_its_part_after_escapes_tabs_and_wide_characters():
    _, line, carets, _ = render(asking("echo '\x1b\t日本' ; git push", marked="git push")).splitlines()
    assert carets == " " * cells(line[: line.index("git push")]) + "^" * 8


def test_a_preview_shows_its_exit_code_changes_and_diff():
    edit = change("a.py", diff="@@ -1 +1 @@\n-old\n+new\n", added=1, removed=1)
    request = asking("make", changes=(edit, change("run.sh", "mode", detail="0644 -> 0755")), exit_code=0)
    assert render(request) == (
        "sandbox: Apply this command's changes?\n"
        "  │ make\n"
        "  Preview  exit code 0; nothing is changed yet\n"
        "  Why      it needs the network\n"
        "\n"
        "  Changes  1 modified, 1 mode\n"
        "  modified a.py  +1  -1\n"
        "  mode     run.sh  0644 -> 0755\n"
        "\n"
        "  diff     a.py\n"
        "  │ @@ -1 +1 @@\n"
        "  │ -old\n"
        "  │ +new\n"
    )
    coloured = render(request, colour=True)
    assert "\x1b[31m-old\x1b[0m" in coloured and "\x1b[32m+new\x1b[0m" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == render(request)


def test_a_failed_or_cut_preview_says_so_with_the_end_of_its_output():
    output = "".join(f"line {n}\n" for n in range(50))
    failed = render(asking("make", changes=(change("a"),), exit_code=2, output=output))
    assert "exit code 2" in failed and "line 49" in failed and "45 earlier lines not shown" in failed
    assert "half done" in render(asking("make", changes=(change("a"),), timed_out=True))


def test_all_extra_access_and_the_deciding_rule_are_named():
    access = Access(True, ("GH_TOKEN",), ("/home/u/.netrc",), (5432,), True, ("/ws/.git/config",), ("/data",))
    rule = Origin("bash: gh", "/ws/.sandbox/policy.yaml", 7)
    shown = render(asking("gh pr list", verdict={"access": access, "hosts": ("example.com",), "rule": rule}))
    for fact in ("GH_TOKEN", "hidden /home/u/.netrc", "5432", "SSH agent", "protected .git/config", "/data"):
        assert fact in shown
    assert "the network: example.com" in shown and "bash: gh (.sandbox/policy.yaml:7)" in shown


def test_another_directory_and_a_background_job_are_named():
    shown = render(replace(asking(), args={"command": "git push", "cwd": "vendor/x", "background": True}))
    assert "In       vendor/x" in shown and "background" in shown


def test_a_long_argument_of_a_host_tool_cannot_hide_the_next():
    verdict = asking(verdict={"lane": Lane.HOST}).verdict
    shown = render(Request("c1", "/ws", "mail", {"body": "x" * 100_000, "to": "all@example.com"}, "/ws", verdict))
    assert 'to: "all@example.com"' in shown and "more lines not shown" in shown and "outside the sandbox" in shown


def test_a_host_that_only_looks_familiar_shows_as_escapes():
    assert "connect to ex\\u0430mple.com:443" in render(asking(host="exаmple.com", port=443))


@pytest.mark.parametrize("everything", [False, True])
def test_nothing_that_an_agent_writes_reaches_the_terminal_raw(everything):
    edit = change(HOSTILE, diff=f"+{HOSTILE}", detail=HOSTILE, protected=True)
    verdict = {"access": Access(writable=(HOSTILE,)), "hosts": (HOSTILE,), "rule": Origin(HOSTILE, HOSTILE, 1)}
    request = asking(HOSTILE, changes=(edit,), verdict=verdict, output=HOSTILE, exit_code=1)
    custom = replace(request, tool=HOSTILE, args={HOSTILE: HOSTILE}, changes=())
    for shown in (render(request, everything=everything), render(custom), headline(request), headline(custom)):
        assert shown.replace("\n", "").isprintable()
    assert "\\x1b[2J" in render(request) and "\\u202e" in render(request)


def test_agent_text_never_starts_a_row_or_overflows_one():
    chance = random.Random(7)
    for _ in range(200):
        text = "".join(chance.choices(["FORGED", "\n", " " * 37, "日本語", "\t", "\r", "é"], k=40))
        width = chance.randint(20, 120)
        request = asking(text, marked=text[5:20], changes=(change(text, diff=text),), output=text, exit_code=1)
        for row in render(request, width=width).splitlines():
            assert cells(row) <= width
            assert not re.match(r" {0,3}FORGED", row)


@pytest.mark.parametrize("padding", ["\n" * 3000, " " * 300_000, "true\n" * 3000])
def test_padding_cannot_push_the_marked_part_out(padding):
    request = asking(f"echo hi{padding}; git push --force; {padding}echo bye", marked="git push --force")
    for shown in (render(request), paint(recap(request, 100, 10), False)):
        assert "git push" in shown and "lines of the command not shown" in shown
        assert len(shown.splitlines()) < 130
    assert "not shown" not in render(request, everything=True)


def test_thousands_of_files_are_summed_by_folder_but_what_stands_out_is_not():
    built = [change(f"node_modules/p{n % 300}/f{n}.js", "created", diff="+x\n") for n in range(6000)]
    special = [
        change("node_modules/p7/old.js", "deleted"),
        change("node_modules/p8/.envrc", "created", protected=True),
        change("node_modules/p9/link", "link", detail="-> /etc", points_outside=True),
        change("src/app/main.py", diff="+import left_pad\n"),
    ]
    request = asking("npm ci", changes=(*built[:3000], *special, *built[3000:]))
    shown = render(request)
    assert len(shown.splitlines()) < 25
    assert "node_modules/  6,000 created" in shown and "the diffs of 6,000 files not shown" in shown
    assert "! deleted  node_modules/p7/old.js" in shown
    assert "! created  PROTECTED node_modules/p8/.envrc" in shown
    assert "! link     POINTS OUTSIDE node_modules/p9/link  -> /etc" in shown
    assert "+import left_pad" in shown
    whole = set(render(request, everything=True).split())
    assert all(item.path in whole for item in request.changes)


def test_every_change_is_counted_in_some_row():
    chance = random.Random(3)
    for _ in range(50):
        names = [f"n{n}" for n in range(chance.choice([2, 5, 60]))]
        paths = {"/".join(chance.choices(names, k=chance.randint(1, 4))) for _ in range(chance.randint(1, 400))}
        shown = render(asking("make", changes=tuple(change(path, "created") for path in paths)))
        summed = sum(int(count) for count in re.findall(r"^  many .* (\d+) created$", shown, re.M))
        assert summed + shown.count("\n  created ") == len(paths)
        assert len(shown.splitlines()) < 30


def test_scattered_deletions_are_each_named_however_many():
    changes = tuple(change(f"src/d{n}/x.c", "deleted") for n in range(500))
    assert render(asking("clean", changes=changes)).count("! deleted") == 500


def test_a_large_folder_that_goes_whole_is_one_deletion_but_for_protected_paths():
    inside = [change(f"build/sub/f{n}", "deleted") for n in range(900)]
    folders = [change("build", "deleted", folder=True), change("build/sub", "deleted", folder=True)]
    changes = (*folders, *inside, change("build/.envrc", "deleted", protected=True), change("build.log", "deleted"))
    assert [row for row in render(asking("clean", changes=changes)).splitlines() if row.startswith("!")] == [
        "! deleted  PROTECTED build/.envrc",
        "! deleted  build/  with all 901 entries in it",
        "! deleted  build.log",
    ]


def test_one_long_diff_leaves_room_for_the_others_and_protected_ones_come_first():
    long = change("a.lock", diff="+x\n" * 5000)
    shown = render(
        asking("make", changes=(long, change("b.py", diff="+b\n"), change("z", diff="+z\n", protected=True)))
    )
    assert shown.index("+z") < shown.index("+x") < shown.index("more lines not shown") < shown.index("+b")


def test_the_diffs_of_a_builds_output_do_not_bury_an_edit():
    built = [change(f"target/{n % 9}/{n}.d", "created", diff="+built\n") for n in range(20)]
    built += [change("target/info.json", "created", diff="+built\n"), change("target/old.json", diff="+edited\n")]
    request = asking("cargo build", changes=(change("src/new.rs", "created", diff="+written\n"), *built))
    shown = render(request)
    assert "target/info.json" in shown and "+built" not in shown
    assert "+written" in shown and "+edited" in shown and "the diffs of 21 files not shown" in shown
    assert render(request, everything=True).count("+built") == 21
