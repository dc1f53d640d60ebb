"""The conformance suite, previews and the README's tour again, on each platform that `scripts/platform` sets up."""

import shlex
import subprocess
import sys

import pytest

from tests.machine import ROOT

PLATFORMS = {
    "old-bubblewrap": ("bubblewrap", "bubblewrap 0.8.0"),
    "rootless-docker": ("docker", "(rootless)"),
    "podman": ("docker", "(Podman, rootless)"),
    "gvisor": ("docker", "under runsc"),
}
"""Each one's backend, and what `sandbox doctor` says there and nowhere else."""
SUITES = (
    "tests/lanes/conformance",
    "tests/workspace/changes/test_preview.py",
    "tests/workspace/test_write_views.py",
    "tests/lanes/virtual_machine/test_job_views.py",
    "tests/test_docs.py",
)
ON_A_WRITE_VIEW = "direct_command_is_asked_about_once"


def run_suites(platform, chosen, first=""):
    """What `first`, `sandbox doctor` and the chosen tests print, all of which must succeed."""
    chosen = f"({chosen}) or (snippet_runs and README)"
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--timeout", "600", "-k", chosen]
    script = f"""
        work=$(mktemp -d)
        trap 'rm -rf $work' EXIT
        export XDG_STATE_HOME=$work/state ROUNDS=1
        cp -r examples $work/
        {first}
        .venv/bin/sandbox doctor --workspace $work/examples
        {shlex.join([sys.executable, "-m", "pytest", *options, *SUITES])} --basetemp $work/tests
    """
    done = subprocess.run(
        [ROOT / "scripts/platform", platform, "bash", "-ec", script], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_platform_conforms(platform):
    backend, proof = PLATFORMS[platform]
    chosen = f"{backend} and not real_project"  # A platform has no network.
    said = run_suites(platform, f"({chosen}) or {ON_A_WRITE_VIEW}" if platform == "gvisor" else chosen)
    assert proof in said and f"Calls will use {backend}." in said


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_an_engine_in_a_virtual_machine_builds_its_image_and_conforms():
    first = """
        export PYTHONPATH=$PWD/tests/macos  # Such an engine is mostly on a Mac, so the host imitates one.
        .venv/bin/sandbox run --workspace $work/examples true 2>&1
        .venv/bin/sandbox stop --all
    """
    said = run_suites("vm", f"(docker and conformance) or {ON_A_WRITE_VIEW} or test_job_views", first)
    assert said.startswith("Building the image sandbox-tools") and "Step 5/" in said
    assert "(in a virtual machine)" in said and "run on a copy-on-write view" in said
    assert said.count("enforced by a cgroup") == 3
