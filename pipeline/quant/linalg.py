"""Matrix products on the faster of the two BLAS libraries at hand, and their threads."""

import functools
import platform

import numba
import threadpoolctl
import torch
from torch import Tensor


def use_threads(count: int) -> None:
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)  # after numba, whose start-up resets it
    threadpoolctl.threadpool_limits(count, user_api="blas")


@functools.cache
def prefers_numpy() -> bool:
    """Whether numpy's OpenBLAS beats torch's MKL, which takes a slow path on AMD processors.

    Decided by the processor's name and not by timing, so that results repeat.
    """
    name = str(torch.cpu.get_capabilities().get("cpu_name", "")) + platform.processor()
    return torch.backends.mkl.is_available() and "AMD" in name


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for float32 matrices, without gradients."""
    if prefers_numpy():
        return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())
    with torch.autocast("cpu", enabled=False):
        return left.detach() @ right.detach()


def gram(rows: Tensor) -> Tensor:
    """`rows.T @ rows` in float32. numpy sees the symmetry and does half the work."""
    array = rows.detach().float().contiguous().numpy()
    return torch.from_numpy(array.T @ array)
