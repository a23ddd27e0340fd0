"""A seeded slice of the OpInfo check. `make opinfo` runs all of it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SEED = os.environ.get("FXFUSER_TEST_SEED", "0")


def sweep(device, *arguments):
    command = [sys.executable, "-m", "opinfo.sweep", "--jobs=1", f"--device={device}", f"--seed={SEED}", *arguments]
    paths = os.pathsep.join([str(TESTS.parent), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        command, cwd=TESTS / "helpers", env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["--entries=25"], id="sample"),
        pytest.param(["--entries=120"], id="static", marks=pytest.mark.slow),
        pytest.param(["--entries=50", "--dynamic", "--dtypes", "fp32"], id="dynamic", marks=pytest.mark.slow),
    ],
)
def test_no_sample_is_wrong(device, arguments, tmp_path):
    result = sweep(device, "--most=1", f"--table={tmp_path / 'coverage.md'}", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    complete, entries = map(int, re.search(r"(\d+) of (\d+) entries", result.stdout).groups())
    assert complete > 0.4 * entries and (tmp_path / "coverage.md").read_text().count("\n| `") == entries


@pytest.mark.slow
def test_a_planted_fault_is_found(device):
    result = sweep(device, "-k=^(tanh|sigmoid)$", "--plant-fault")
    assert result.returncode == 1 and "WRONG tanh fp32 #0: gradient 0" in result.stdout, result.stdout + result.stderr
    assert "WRONG sigmoid" not in result.stdout
