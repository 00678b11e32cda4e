"""Plain and error-compensating (GPTQ) rounding of one matrix.

GPTQ (Frantar et al. 2022, arXiv:2210.17323) is computed in its LDL form (Chee et al. 2023,
arXiv:2307.13304), which needs one Cholesky factorization and no inverse. With H = U D Uᵀ and U
unit upper triangular, a row's loss e H eᵀ is the sum over j of D_j (e_j + Σ_{i<j} e_i U_ij)², so
each column in turn is rounded to cancel what the earlier ones left in its term.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bitkernels.codebooks import MAX_BLOCK
from pipeline.algorithms import devices
from pipeline.algorithms.linalg import factorize, matmul
from pipeline.formats.codebooks import CodebookScheme
from pipeline.formats.schemes import Encoded, GridScheme, QParams, Scheme
from pipeline.support import memory
from pipeline.support.placement import CPU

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
        return CPU if self.coupling is None else self.coupling.device


def plain_feedback(hessian: Tensor, fallback: str | None = None) -> Feedback:
    diagonal = hessian.diagonal().double().nan_to_num(0, 0, 0).clamp(min=0)
    importance = diagonal + 0.01 * typical(diagonal)
    return Feedback(torch.arange(len(hessian)), None, _unit_mean(importance), fallback)


def gptq_feedback(
    hessian: Tensor,
    damping: float,
    span: int | None = None,
    device: torch.device = CPU,
    run_length: int = 1,
) -> Feedback:
    """Factorize, with the most active columns first. Groups of `span` columns stay together.

    Runs of `run_length` columns also keep their own order, so that no vector is split.
    Damping is relative to the median of the diagonal. The mean, which a few massive activations
    can raise a thousandfold, would drown every other column.
    """
    diagonal = hessian.diagonal().double()
    if not (diagonal > 0).any():
        return plain_feedback(hessian, "saw no input, so it is rounded plainly")
    activity = diagonal.view(-1, run_length).mean(1).repeat_interleave(run_length)
    order = activity.argsort(descending=True, stable=True)
    if span:
        places = diagonal.view(-1, span).mean(1).argsort(descending=True, stable=True).argsort()
        order = order[places[order // span].argsort(stable=True)]
    backwards = order.flip(0)  # a lower factor of the reversed matrix is an upper one of this
    matrix, unit = torch.empty(hessian.shape, device=device), typical(diagonal)
    for attempt in range(_DAMPING_TRIES):
        used = max(damping * 10**attempt, 1e-4 * attempt)
        # The second term covers what float32 loses in the largest columns, be it in their sums or
        # in the factorization.
        ridge = used * (unit + 1e-3 * diagonal[backwards])
        for rows in memory.chunks(hessian.shape, _CACHED_VALUES):
            reordered = hessian.numpy()[backwards[rows].numpy()].take(backwards.numpy(), 1)
            matrix[rows].copy_(torch.from_numpy(reordered).div_(unit))
        matrix.diagonal().copy_(((diagonal[backwards] + ridge) / unit).float())
        lower = factorize(matrix)
        if lower is not None and (pivots := lower.diagonal().clone()).isfinite().all():
            importance = pivots.cpu().double().square()[backwards.argsort()]
            coupling = lower.div_(pivots).flip(0, 1)
            note = f"has a singular Hessian, so damping rose to {used:g}" if attempt else None
            return Feedback(order, coupling, _unit_mean(importance), note)
    return plain_feedback(hessian, "has a Hessian that damping cannot mend: rounded plainly")


def encode(weight: Tensor, scheme: Scheme, feedback: Feedback, search: bool = True) -> Encoded:
    """Round float32 `weight` [rows, cols]. A grid is fixed before any column moves."""
    weight = weight.contiguous()
    if isinstance(scheme, CodebookScheme):
        return _encode_vectors(weight, scheme, feedback, search)
    if scheme.is_float:
        return Encoded(scheme, scheme.nearest(weight, {}), {})
    weight = weight.to(feedback.device)
    qparams = scheme.fit(weight, feedback.importance.to(feedback.device) if search else None)
    assert isinstance(scheme, GridScheme), "the kernels feed errors forward one weight at a time"
    scale, offset = (side.T.contiguous() for side in scheme.grid(qparams))
    group_of = feedback.order // (weight.shape[1] // len(scale))
    codes = _round_columns(
        weight, scheme, feedback, _BLOCK, lambda at, _: (group_of[at], scale, offset)
    )
    return Encoded(scheme, codes, {name: values.cpu() for name, values in qparams.items()})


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
        importance = _unit_mean(feedback.importance[columns]).to(values.device) if search else None
        qparams = scheme.fit(values.T.contiguous(), importance)
        fitted[int(columns[0])] = qparams
        scale, offset = (side.T.contiguous() for side in scheme.grid(qparams))
        return torch.zeros(span, dtype=torch.long), scale, offset

    codes = _round_columns(weight, scheme, feedback, span, fit)
    groups = [fitted[column] for column in sorted(fitted)]
    return Encoded(
        scheme, codes, {k: torch.cat([g[k] for g in groups], 1).cpu() for k in groups[0]}
    )


def _encode_vectors(
    weight: Tensor, scheme: CodebookScheme, feedback: Feedback, search: bool
) -> Encoded:
    """Block LDLQ (Tseng et al. 2024, arXiv:2402.04396): a vector at a time, under its own metric.

    A group's scale is searched when its turn comes, on the values that feedback has left it.
    `feedback` must keep the scheme's runs of columns whole.
    """
    assert feedback.order.view(-1, scheme.group).diff().eq(1).all(), "a group has been split"
    qparams = {"d": scheme.fit_blocks(weight)} if search else scheme.fit(weight, None)
    group_order = feedback.order[:: scheme.group] // scheme.group
    units = scheme.units(qparams["d"]).T[group_order].to(feedback.device)
    pivots = feedback.importance[feedback.order].to(feedback.device)
    codes, scales = [], []
    for block, columns, carried, coupling, errors in _blocks(weight, feedback, MAX_BLOCK):
        groups = slice(block.start // scheme.group, block.stop // scheme.group)
        given = None if search else qparams["scales"].T[group_order[groups]].to(feedback.device)
        block_codes, block_scales, errors[:] = scheme.round_block(
            columns, carried, coupling, pivots[block], units[groups], given
        )
        codes.append(block_codes)
        scales.append(block_scales)
    qparams["scales"] = _restored(torch.cat(scales), group_order)
    vector_order = feedback.order[:: scheme.vector_length]
    return Encoded(scheme, _restored(torch.cat(codes), vector_order), qparams)


def _round_columns(
    weight: Tensor,
    scheme: GridScheme,
    feedback: Feedback,
    step: int,
    grid_for: Callable[[slice, Tensor], Grid],
) -> Tensor:
    """`grid_for` gets each block of columns, and their values [block, rows] after feedback."""
    codes = torch.empty(weight.T.shape, dtype=scheme.code_type, device=feedback.device)
    for block, columns, carried, coupling, errors in _blocks(weight, feedback, step):
        grid = grid_for(block, columns + carried)
        devices.round_columns(
            columns, carried, coupling, *grid, scheme.levels, codes[block], errors
        )
    return _restored(codes, feedback.order)


def _blocks(
    weight: Tensor, feedback: Feedback, step: int
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """Each `step` columns in turn: their place, weights, carried errors, coupling and errors.

    All but the coupling are [step, rows]. The caller fills in the errors before it goes on.
    """
    rows, cols = weight.shape
    columns = (
        weight.to(feedback.device)
        .T.contiguous()
        .index_select(0, feedback.order.to(feedback.device))
    )
    errors = torch.empty_like(columns)
    for start in range(0, cols, step):
        block = slice(start, min(start + step, cols))
        size = block.stop - start
        if feedback.coupling is None:
            carried, coupling = columns.new_zeros(size, rows), columns.new_zeros(size, size)
        else:
            carried = matmul(feedback.coupling[:start, block].T, errors[:start])
            coupling = feedback.coupling[block, block].contiguous()
        yield block, columns[block], carried, coupling, errors[block]


def _restored(rounded: Tensor, order: Tensor) -> Tensor:
    """From [n, rows] in the order of rounding, to [rows, n] as stored."""
    return rounded.index_select(0, order.argsort().to(rounded.device)).T.contiguous().cpu()


def row_losses(error: Tensor, hessian: Tensor) -> Tensor:
    """e H eᵀ for each row e of `error`, computed where the Hessian is."""
    error = error.to(hessian.device)
    return (matmul(error, hessian) * error).sum(1).clamp(min=0).cpu()


def typical(diagonal: Tensor) -> float:
    """The median of the positive entries: a scale that outliers do not move."""
    positive = diagonal[diagonal > 0]
    return float(positive.median()) if len(positive) else 1.0


def _unit_mean(importance: Tensor) -> Tensor:
    return (importance / importance.mean()).float()
