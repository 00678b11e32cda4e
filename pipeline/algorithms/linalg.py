"""Matrix products on the faster of the two BLAS libraries at hand, and their threads."""

import contextlib
import functools
import platform
from collections.abc import Iterator

import numba
import threadpoolctl
import torch
from scipy.linalg.lapack import spotrf
from torch import Tensor


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """In torch, numba and BLAS. The caller's own settings return afterwards."""
    torch_count = torch.get_num_threads()
    numba_count = numba.get_num_threads()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)  # after numba, whose start-up resets it
    try:
        with _libraries().limit(limits=count, user_api="blas"):
            yield
    finally:
        numba.set_num_threads(numba_count)
        torch.set_num_threads(torch_count)


@contextlib.contextmanager
def one_thread_each() -> Iterator[None]:
    """While a pool of our own fills the cores, the libraries start no threads."""
    count = torch.get_num_threads()
    with _libraries().limit(limits=1, user_api="blas"):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(count)


_libraries = functools.cache(threadpoolctl.ThreadpoolController)  # finding them takes a while


@functools.cache
def prefers_numpy() -> bool:
    """Whether numpy's OpenBLAS beats torch's MKL, which takes a slow path on AMD processors.

    Decided by the processor's name and not by timing, so that results repeat.
    """
    name = str(torch.cpu.get_capabilities().get("cpu_name", "")) + platform.processor()
    return torch.backends.mkl.is_available() and "AMD" in name


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for float32 matrices, without gradients."""
    if left.is_cpu and prefers_numpy():
        return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())
    with torch._C._DisableAutocast():  # on every device
        return left.detach() @ right.detach()


def gram(rows: Tensor) -> Tensor:
    """`rows.T @ rows` in float32. numpy sees the symmetry and does half the work."""
    rows = rows.detach().float().contiguous()
    if not rows.is_cpu:
        return matmul(rows.T, rows)
    array = rows.numpy()
    return torch.from_numpy(array.T @ array)


def factorize(matrix: Tensor) -> Tensor | None:
    """The lower Cholesky factor of a symmetric float32 matrix, which it may overwrite."""
    if not matrix.is_cpu:
        lower, failed = torch.linalg.cholesky_ex(matrix)
        return None if failed else lower
    upper, failed = spotrf(matrix.numpy().T, overwrite_a=True)
    return None if failed else torch.from_numpy(upper.T)


def row_squares(matrix: Tensor) -> Tensor:
    """Each row's sum of squares, without a copy of the matrix."""
    return torch.linalg.vector_norm(matrix, dim=1).square()
