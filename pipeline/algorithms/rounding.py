"""Plain and error-compensating (GPTQ) rounding of one matrix.

GPTQ (Frantar et al. 2022, arXiv:2210.17323) is computed in its LDL form (Chee et al. 2023,
arXiv:2307.13304), which needs one Cholesky factorization and no inverse. With H = U D Uᵀ and U
unit upper triangular, a row's loss e H eᵀ is the sum over j of D_j (e_j + Σ_{i<j} e_i U_ij)², so
each column in turn is rounded to cancel what the earlier ones left in its term.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline import memory
from pipeline.algorithms import devices
from pipeline.algorithms.linalg import factorize, matmul
from pipeline.formats.schemes import Encoded, GridScheme, QParams, Scheme

_BLOCK = 96  # columns that the kernel rounds between two matrix products
_DAMPING_TRIES = 4
_CACHED_VALUES = 1 << 18

Grid = tuple[Tensor, Tensor, Tensor]  # each column's group, scales and offsets


@dataclass(frozen=True)
class Feedback:
    """What rounding needs from a Hessian. It serves every scheme."""

    order: Tensor  # [cols]: the columns, in the order they are rounded
    coupling: Tensor | None  # [cols, cols]: U in that order, on the device that rounds; or none
    importance: Tensor  # [cols]: the cost of a squared error in each column, with mean 1
    fallback: str | None = None  # set where the Hessian could not be used as asked

    @property
    def device(self) -> torch.device:
        return devices.CPU if self.coupling is None else self.coupling.device


def plain_feedback(hessian: Tensor, fallback: str | None = None) -> Feedback:
    diagonal = hessian.diagonal().double().nan_to_num(0, 0, 0).clamp(min=0)
    importance = diagonal + 0.01 * typical(diagonal)
    return Feedback(torch.arange(len(hessian)), None, _unit_mean(importance), fallback)


def gptq_feedback(
    hessian: Tensor, damping: float, span: int | None = None, device: torch.device = devices.CPU
) -> Feedback:
    """Factorize, with the most active columns first. Groups of `span` columns stay together.

    Damping is relative to the median of the diagonal. The mean, which a few massive activations
    can raise a thousandfold, would drown every other column.
    """
    diagonal = hessian.diagonal().double()
    if not (diagonal > 0).any():
        return plain_feedback(hessian, "saw no input, so it is rounded plainly")
    order = diagonal.argsort(descending=True, stable=True)
    if span:
        places = diagonal.view(-1, span).mean(1).argsort(descending=True, stable=True).argsort()
        order = order[places[order // span].argsort(stable=True)]
    backwards = order.flip(0)  # a lower factor of the reversed matrix is an upper one of this
    matrix = torch.empty(hessian.shape, dtype=torch.float64, device=device)
    for attempt in range(_DAMPING_TRIES):
        used = max(damping * 10**attempt, 1e-4 * attempt)
        # The second term covers the float32 rounding of the sums in the largest columns.
        ridge = used * (typical(diagonal) + 1e-3 * diagonal[backwards])
        for rows in memory.chunks(hessian.shape, _CACHED_VALUES):
            reordered = hessian.numpy()[backwards[rows].numpy()].take(backwards.numpy(), 1)
            matrix[rows].copy_(torch.from_numpy(reordered))
        matrix.diagonal().copy_(diagonal[backwards] + ridge)
        lower = factorize(matrix)
        if lower is not None and (pivots := lower.diagonal().cpu()).isfinite().all():
            importance = torch.empty_like(diagonal).index_copy_(0, backwards, pivots.square())
            coupling = torch.empty_like(lower, dtype=torch.float32)
            divisors = lower.diagonal().float()
            for rows in memory.chunks(hessian.shape, _CACHED_VALUES):
                part = lower[rows].float().div_(divisors).flip(0, 1)
                coupling[len(lower) - rows.start - len(part) : len(lower) - rows.start] = part
            note = f"has a singular Hessian, so damping rose to {used:g}" if attempt else None
            return Feedback(order, coupling, _unit_mean(importance), note)
    return plain_feedback(hessian, "has a Hessian that damping cannot mend: rounded plainly")


def encode(weight: Tensor, scheme: Scheme, feedback: Feedback, search: bool = True) -> Encoded:
    """Round float32 `weight` [rows, cols]. Groups are static: fixed before any column moves."""
    weight = weight.contiguous()
    qparams = scheme.fit(weight, feedback.importance if search else None)
    if scheme.is_float:
        return Encoded(scheme, scheme.nearest(weight, qparams), qparams)
    assert isinstance(scheme, GridScheme), "the kernels feed errors forward one weight at a time"
    scale, offset = (side.T.contiguous().to(feedback.device) for side in scheme.grid(qparams))
    group_of = feedback.order // (weight.shape[1] // len(scale))
    codes = _sweep(weight, scheme, feedback, _BLOCK, lambda at, _: (group_of[at], scale, offset))
    return Encoded(scheme, codes, qparams)


def encode_by_groups(
    weight: Tensor, scheme: GridScheme, feedback: Feedback, search: bool = True
) -> Encoded:
    """Fit each group when its turn comes, to the values that feedback has left it.

    A searched range suits the very values that it was fitted to, and a static one loses that
    when they move. `feedback` must keep the scheme's groups together.
    """
    span = scheme.span(weight.shape[1])
    fitted: dict[int, QParams] = {}

    def fit(block: slice, values: Tensor) -> Grid:
        columns = feedback.order[block]
        importance = _unit_mean(feedback.importance[columns]) if search else None
        qparams = scheme.fit(values.T.contiguous().cpu(), importance)
        fitted[int(columns[0])] = qparams
        scale, offset = (side.T.contiguous() for side in scheme.grid(qparams))
        return torch.zeros(span, dtype=torch.long), scale, offset

    codes = _sweep(weight, scheme, feedback, span, fit)
    groups = [fitted[column] for column in sorted(fitted)]
    return Encoded(scheme, codes, {k: torch.cat([g[k] for g in groups], 1) for k in groups[0]})


def _sweep(
    weight: Tensor,
    scheme: GridScheme,
    feedback: Feedback,
    step: int,
    grid_for: Callable[[slice, Tensor], Grid],
) -> Tensor:
    """`grid_for` gets each block of columns, and their values [block, rows] after feedback."""
    rows, cols = weight.shape
    columns = weight.T.contiguous().index_select(0, feedback.order).to(feedback.device)
    codes, errors = torch.empty_like(columns, dtype=scheme.code_type), torch.empty_like(columns)
    levels = torch.from_numpy(scheme.levels)
    for start in range(0, cols, step):
        block = slice(start, min(start + step, cols))
        size = block.stop - start
        if feedback.coupling is None:
            carried, coupling = columns.new_zeros(size, rows), columns.new_zeros(size, size)
        else:
            carried = matmul(feedback.coupling[:start, block].T, errors[:start])
            coupling = feedback.coupling[block, block].contiguous()
        grid = grid_for(block, columns[block] + carried)
        devices.round_columns(
            columns[block], carried, coupling, *grid, levels, codes[block], errors[block]
        )
    return codes.cpu().index_select(0, feedback.order.argsort()).T.contiguous()


def row_losses(error: Tensor, hessian: Tensor) -> Tensor:
    """e H eᵀ for each row e of `error`."""
    return (matmul(error, hessian) * error).sum(1).clamp(min=0)


def typical(diagonal: Tensor) -> float:
    """The median of the positive entries: a scale that outliers do not move."""
    positive = diagonal[diagonal > 0]
    return float(positive.median()) if len(positive) else 1.0


def _unit_mean(importance: Tensor) -> Tensor:
    return (importance / importance.mean()).float()
