"""The solver's kernels for GPUs: those in plain torch, and Triton's."""

import os
import subprocess
import sys

import pytest
import torch
from support.scripts import triton_checks

from bitkernels import with_torch

ALL = pytest.param(99, marks=pytest.mark.slow, id="all")
KERNELS = "_grid_errors _pack_plane _pack_words _round_block _round_vectors _search_ranges"


def in_triton(what, cases, tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, triton_checks.__file__, what, str(cases)]
    env = {"TRITON_INTERPRET": str(int(what == "cpu")), "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("check", "case"),
    [(check, case) for check, cases in triton_checks.CHECKS.items() for case in cases],
    ids=lambda x: getattr(x, "__name__", None) or getattr(x, "name", str(x)),
)
def test_plain_torch_matches_the_references(check, case):
    list(check(triton_checks.OnDevice(with_torch, "cpu"), case))


@pytest.mark.parametrize("cases", [2, ALL])
def test_triton_matches_the_references_in_its_interpreter(cases, tmp_path):
    in_triton("cpu", cases, tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_triton_matches_the_references_on_a_gpu(tmp_path):
    in_triton("cuda", 99, tmp_path)


@pytest.mark.parametrize("cases", [1, ALL])
@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability, cases, tmp_path):
    assert in_triton(capability, cases, tmp_path) == KERNELS
