"""A seeded slice of tools/op_sweep.py."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_slice_of_torchs_own_samples():
    pytest.importorskip("expecttest")  # torch's sample database imports it
    # In its own process: importing that database changes torch's global settings.
    sweep = [sys.executable, Path(__file__).parents[2] / "tools" / "op_sweep.py"]
    done = subprocess.run(
        [*sweep, "--entries", "200", "--samples", "3"], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0 and "of 200 entries pass" in done.stdout, done.stdout + done.stderr
    assert all("NothingToCompare" in line for line in done.stdout.splitlines()[:-1]), done.stdout
