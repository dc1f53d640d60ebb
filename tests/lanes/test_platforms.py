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
SUITES = ("tests/lanes/conformance", "tests/workspace/changes/test_preview.py", "tests/test_docs.py")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_platform_conforms(platform):
    backend, proof = PLATFORMS[platform]
    chosen = f"({backend} and not real_project) or (snippet_runs and README)"  # A platform has no network.
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", chosen, *SUITES]
    script = f"""
        export XDG_STATE_HOME=$(mktemp -d)
        trap 'rm -rf $XDG_STATE_HOME' EXIT
        .venv/bin/sandbox doctor --workspace examples
        {shlex.join(tests)} --basetemp $XDG_STATE_HOME/tests
    """
    done = subprocess.run(
        [ROOT / "scripts/platform", platform, "bash", "-ec", script], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert proof in done.stdout and f"Calls will use {backend}." in done.stdout
