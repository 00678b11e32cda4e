"""numba chooses between a GPU and its simulator when it is imported, so each gets a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def checks(what, simulated):
    command = [sys.executable, Path(__file__).parent / "support/scripts/cuda_checks.py", what]
    env = os.environ | {"NUMBA_ENABLE_CUDASIM": str(int(simulated))}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("simulated", [True, pytest.param(False, marks=needs_gpu)])
def test_the_kernels_equal_their_twins(simulated):
    checks("run", simulated)


def test_the_kernels_compile_to_ptx():
    checks("compile", simulated=False)
