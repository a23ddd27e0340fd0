"""No GPU test can hang."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import ctypes, time, pytest, torch

torch.cuda.is_available = lambda: True

@pytest.mark.gpu
def test_quick():
    pass

def test_longer_than_the_limit_but_on_no_gpu():
    time.sleep(2.5)

@pytest.mark.gpu
def test_hung():
    ctypes.PyDLL(None).sleep(1000)  # In C, with the GIL held.
"""


@pytest.mark.slow
def test_a_hung_gpu_test_ends_its_process_and_is_named(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_planted.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-o", "gpu_time_limit=2", tmp_path]
    ended = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 1 and ended.stdout == "..", ended.stdout + ended.stderr
    assert "Timeout (0:00:02)!" in ended.stderr and "in test_hung" in ended.stderr
