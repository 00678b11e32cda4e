"""Matrix products on the faster of the two BLAS libraries at hand, and their threads."""

import contextlib
import functools
import platform
from collections.abc import Iterator

import numba
import threadpoolctl
import torch
from scipy.linalg.blas import ssyrk
from scipy.linalg.lapack import spotrf
from torch import Tensor

from pipeline.support import memory

_CACHED_VALUES = 1 << 18
_ROWS_FOR_EACH_EXACT = 128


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
def avoids_mkl() -> bool:
    """Whether torch's MKL takes its slow path for AMD processors, which OpenBLAS and oneDNN beat.

    Decided by the processor's name and not by timing, so that results repeat.
    """
    name = str(torch.cpu.get_capabilities().get("cpu_name", "")) + platform.processor()
    return torch.backends.mkl.is_available() and "AMD" in name


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for float32 matrices, or batches of them, without gradients."""
    if left.is_cpu and avoids_mkl():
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


def add_gram(total: Tensor, rows: Tensor) -> None:
    """Add `rows.mT @ rows` to the lower triangle of float32 `total`. `mirror` completes it.

    Both may have a leading axis. Products of bfloat16 `rows`, which are overwritten, are rounded to
    8 bits. A few massive rows would then drown the rest, so the largest are multiplied in float32.
    """
    if total.dim() == 2:
        total, rows = total[None], rows[None]
    if rows.dtype == torch.bfloat16 and rows.shape[1] >= _ROWS_FOR_EACH_EXACT:
        sizes = torch.linalg.vector_norm(rows, dim=2)
        largest = sizes.topk(rows.shape[1] // _ROWS_FOR_EACH_EXACT).indices
        places = largest[..., None].expand(-1, -1, rows.shape[2])
        exact = rows.gather(1, places)
        rows, panels = rows.scatter_(1, places, 0), _panels(total)
        columns = (transposed(rows) if len(panels) > 1 else rows.mT).squeeze(0)
        for panel in panels:
            product = columns[..., panel.start :, :] @ columns[..., panel, :].mT
            total[:, panel.start :, panel].add_(product)
        rows = exact
    rows = rows.float().contiguous()
    if not total.is_cpu:
        total.baddbmm_(rows.mT, rows)
    elif rows.numel():
        for own_total, own_rows in zip(total.numpy(), rows.numpy(), strict=True):
            ssyrk(1, own_rows.T, 1, own_total.T, overwrite_c=True)


def transposed(matrices: Tensor) -> Tensor:
    """A contiguous `matrices.mT`. torch has a faster way for a lone matrix."""
    return matrices[0].T.contiguous()[None] if len(matrices) == 1 else matrices.mT.contiguous()


def mirror(matrices: Tensor) -> Tensor:
    """Copy the lower triangle of each matrix over its upper one, in place."""
    for panel in _panels(matrices):
        corner = matrices[..., panel, panel]
        corner.tril_().add_(corner.tril(-1).mT)
        matrices[..., panel, panel.stop :] = matrices[..., panel.stop :, panel].mT
    return matrices


def _panels(matrix: Tensor) -> list[slice]:
    """Runs of columns: narrow ones skip most of a triangle, and wide ones fill a GPU."""
    size = matrix.shape[-1]
    width = 192 if matrix.is_cpu and size > 1024 else 2048
    return [slice(start, start + width) for start in range(0, size, width)]


def reordered(matrices: Tensor, order: Tensor) -> Tensor:
    """A copy of [n, size, size], with the rows and the columns of each in its `order` [n, size]."""
    (count, size), out = order.shape, matrices.new_empty(matrices.shape)
    places = stacked_places(order)
    for run in memory.chunks((size, size), _CACHED_VALUES) if out.is_cpu else [slice(None)]:
        rows = matrices.reshape(-1, size).index_select(0, places[:, run].flatten())
        columns = order[:, None].expand_as(out[:, run])
        torch.gather(rows.view(count, -1, size), 2, columns, out=out[:, run])
    return out


def stacked_places(order: Tensor) -> Tensor:
    """From places [n, size] within each of n matrices, those among all their rows."""
    return order + order.shape[1] * torch.arange(len(order), device=order.device)[:, None]


def factorize(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The lower Cholesky factors of symmetric float32 [n, size, size], and which of them failed.

    A failed one is the identity. The matrices may be overwritten.
    """
    if matrices.is_cpu:
        infos = [spotrf(matrix.numpy().T, overwrite_a=True)[1] for matrix in matrices]
        lower, info = matrices, torch.tensor(infos)
    else:
        upper, info = torch.linalg.cholesky_ex(matrices, upper=True)
        lower = upper.mT  # which is contiguous
    diagonals = lower.diagonal(dim1=1, dim2=2)
    failed = (info != 0) | ~diagonals.isfinite().all(1)
    if not failed.is_cpu or failed.any():  # asking a GPU would wait for it
        lower.masked_fill_(failed[:, None, None], 0)
        diagonals.masked_fill_(failed[:, None], 1)
    return lower, failed


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix.cpu() if matrix.is_mps else matrix)  # MPS lacks it
    return values.to(matrix.device), vectors.to(matrix.device)


def row_squares(matrix: Tensor) -> Tensor:
    """Each row's sum of squares, without a copy of the matrix."""
    return torch.linalg.vector_norm(matrix, dim=1).square()
