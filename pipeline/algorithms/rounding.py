"""Plain and error-compensating (GPTQ) rounding of matrices of one shape, all at once.

GPTQ (Frantar et al. 2022, arXiv:2210.17323) is computed in its LDL form (Chee et al. 2023,
arXiv:2307.13304), which needs one Cholesky factorization and no inverse. With H = U D Uᵀ and U
unit upper triangular, a row's loss e H eᵀ is the sum over j of D_j (e_j + Σ_{i<j} e_i U_ij)², so
each column in turn is rounded to cancel what the earlier ones left in its term.

The leading axis of every tensor runs over the layers. A lone matrix may be given without it. An
`Encoded` holds the layers one under the other.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitkernels.codebooks import MAX_BLOCK
from pipeline.algorithms.linalg import factorize, matmul, reordered, stacked_places, transposed
from pipeline.formats.codebooks import CodebookScheme
from pipeline.formats.kernels import beside, kernels_for
from pipeline.formats.schemes import Encoded, GridScheme, QParams, Scheme

_BLOCK = 96  # columns that the kernel rounds between two matrix products
_DAMPING_TRIES = 4

Grid = tuple[Tensor, Tensor, Tensor]  # each column's group; scales and offsets by group and row


@dataclass(frozen=True)
class Feedback:
    """What rounding needs from each layer's Hessian. It serves every scheme."""

    order: Tensor  # [layers, cols]: the columns, in the order they are rounded
    coupling: Tensor | None  # [layers, cols, cols]: U in that order; or none
    importance: Tensor  # [layers, cols]: the cost of a squared error in each column, with mean 1
    fallbacks: Sequence[str]  # for each layer, how its Hessian could not be used as asked; or ""

    def take(self, numbers: Sequence[int]) -> "Feedback":
        """For layers that each have the Hessian of this number."""

        def taken(values: Tensor) -> Tensor:
            if len(set(numbers)) == 1:
                return values[numbers[0]].expand(len(numbers), *values.shape[1:])
            if list(numbers) == list(range(len(values))):
                return values
            return values.index_select(0, beside(values, torch.tensor(numbers)))

        coupling = None if self.coupling is None else taken(self.coupling)
        fallbacks = [self.fallbacks[number] for number in numbers]
        return Feedback(taken(self.order), coupling, taken(self.importance), fallbacks)


def plain_feedback(hessians: Tensor) -> Feedback:
    diagonals = as_batch(hessians).diagonal(dim1=1, dim2=2).nan_to_num(0, 0, 0).clamp(min=0)
    importance = _unit_mean(diagonals / typical(diagonals)[:, None] + 0.01)
    order = torch.arange(diagonals.shape[1], device=hessians.device).expand_as(diagonals)
    return Feedback(order, None, importance, [""] * len(order))


def gptq_feedback(
    hessians: Tensor, damping: float, span: int | None = None, run_length: int = 1
) -> Feedback:
    """Factorize, with the most active columns first. Groups of `span` columns stay together.

    Runs of `run_length` columns also keep their own order, so that no vector is split.
    Damping is relative to the median of the diagonal. The mean, which a few massive activations
    can raise a thousandfold, would drown every other column.
    """
    hessians = as_batch(hessians)
    diagonals = hessians.diagonal(dim1=1, dim2=2)
    order = _by_activity(diagonals, span, run_length)
    backwards = order.flip(1)  # a lower factor of the reversed matrix is an upper one of this
    lower, failed = _damped_factors(hessians, backwards, damping)
    is_empty = ~(diagonals > 0).any(1)
    empty, failing = torch.stack([is_empty, failed & ~is_empty]).tolist()
    fallbacks = ["saw no input, so it is rounded plainly" * x for x in empty]
    left = [number for number, fails in enumerate(failing) if fails]
    for attempt in range(1, _DAMPING_TRIES):
        if not left:
            break
        used = max(damping * 10**attempt, 1e-4 * attempt)
        again = beside(order, torch.tensor(left))
        lower[again], failed[again] = _damped_factors(hessians[again], backwards[again], used)
        for number in left:
            fallbacks[number] = f"has a singular Hessian, so damping rose to {used:g}"
        left = [n for n, fails in zip(left, failed[again].tolist(), strict=True) if fails]
    for number in left:
        fallbacks[number] = "has a Hessian that damping cannot mend: rounded plainly"
    pivots = lower.diagonal(dim1=1, dim2=2).clone()
    importance = _unit_mean(pivots.square().gather(1, backwards.argsort(1)))
    importance = plain_feedback(hessians).importance.where(failed[:, None], importance)
    return Feedback(order, lower.div_(pivots[:, None]).flip(1, 2), importance, fallbacks)


def _by_activity(diagonals: Tensor, span: int | None, run_length: int) -> Tensor:
    activity = diagonals.unflatten(1, (-1, run_length)).mean(2).repeat_interleave(run_length, 1)
    order = activity.argsort(dim=1, descending=True, stable=True)
    if not span:
        return order
    by_group = diagonals.unflatten(1, (-1, span)).mean(2)
    places = by_group.argsort(dim=1, descending=True, stable=True).argsort(1)
    return order.gather(1, places.gather(1, order // span).argsort(dim=1, stable=True))


def _damped_factors(hessians: Tensor, order: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    units = typical(hessians.diagonal(dim1=1, dim2=2))
    matrices = reordered(hessians, order).div_(units[:, None, None])
    # The first term covers what float32 loses in the largest columns, be it in their sums or in
    # the factorization.
    matrices.diagonal(dim1=1, dim2=2).mul_(1 + 1e-3 * damping).add_(damping)
    return factorize(matrices)


def encode(weights: Tensor, scheme: Scheme, feedback: Feedback, search: bool = True) -> Encoded:
    """Round float32 `weights` [layers, rows, cols]. A grid is fixed before any column moves."""
    weights = as_batch(weights).contiguous()
    if isinstance(scheme, CodebookScheme):
        return _encode_vectors(weights, scheme, feedback, search)
    if scheme.is_float:
        return Encoded(scheme, scheme.nearest(weights.flatten(0, 1), {}), {})
    assert isinstance(scheme, GridScheme), "the kernels feed errors forward one weight at a time"
    qparams = _fitted(weights, scheme, feedback.importance if search else None)
    scale, offset = (_transposed(side, len(weights)) for side in scheme.grid(qparams))
    group_of = feedback.order // (weights.shape[2] // scale.shape[1])
    codes = _round_columns(
        weights, scheme, feedback, _BLOCK, lambda at, *_: (group_of[:, at], scale, offset)
    )
    return Encoded(scheme, codes, qparams)


def encode_plainly(weight: Tensor, scheme: Scheme) -> Encoded:
    """For a matrix of any float type whose inputs are not known."""
    qparams = scheme.fit(weight := weight.float(), torch.ones(weight.shape[1]))
    return Encoded(scheme, scheme.nearest(weight, qparams), qparams)


def _fitted(weights: Tensor, scheme: Scheme, importance: Tensor | None) -> QParams:
    if not scheme.shares_range:
        return scheme.fit(weights.flatten(0, 1), importance)
    each = [
        scheme.fit(w, None if importance is None else importance[n]) for n, w in enumerate(weights)
    ]
    return {name: torch.cat([qparams[name] for qparams in each]) for name in each[0]}


def encode_by_groups(
    weights: Tensor, scheme: GridScheme, feedback: Feedback, search: bool = True
) -> Encoded:
    """Fit each group when its turn comes, to the values that feedback has left it.

    A searched range suits the very values that it was fitted to, and a static one loses that
    when they move. `feedback` must keep the scheme's groups together.
    """
    weights = as_batch(weights)
    layers, span, fitted = len(weights), scheme.span(weights.shape[2]), list[QParams]()
    in_order = feedback.importance.gather(1, feedback.order)

    def fit(block: slice, columns: Tensor, carried: Tensor) -> Grid:
        importance = _unit_mean(in_order[:, block]) if search else None
        fitted.append(_fitted((columns + carried).mT.contiguous(), scheme, importance))
        scale, offset = (_transposed(side, layers) for side in scheme.grid(fitted[-1]))
        return feedback.order.new_zeros(layers, span), scale, offset

    codes = _round_columns(weights, scheme, feedback, span, fit)
    group_order = feedback.order[:, ::span] // span
    qparams = {
        name: _restored(torch.cat([_transposed(x[name], layers) for x in fitted], 1), group_order)
        for name in fitted[0]
    }
    return Encoded(scheme, codes, qparams)


def _encode_vectors(
    weights: Tensor, scheme: CodebookScheme, feedback: Feedback, search: bool
) -> Encoded:
    """Block LDLQ (Tseng et al. 2024, arXiv:2402.04396): a vector at a time, under its own metric.

    A group's scale is searched when its turn comes, on the values that feedback has left it.
    `feedback` must keep the scheme's runs of columns whole.
    """
    stacked, layers = weights.flatten(0, 1), len(weights)
    qparams = {"d": scheme.fit_blocks(stacked)} if search else scheme.fit(stacked, None)
    group_order = feedback.order[:, :: scheme.group] // scheme.group
    units = _in_order(_transposed(scheme.units(qparams["d"]), layers), group_order)
    numbers = None if search else _in_order(_transposed(qparams["scales"], layers), group_order)
    pivots, codes, scales = feedback.importance.gather(1, feedback.order), [], []
    for block, columns, carried, coupling, errors in _blocks(weights, feedback, MAX_BLOCK):
        groups = slice(block.start // scheme.group, block.stop // scheme.group)
        given = None if numbers is None else numbers[:, groups]
        block_codes, block_scales, errors[:] = scheme.round_block(
            columns, carried, coupling, pivots[:, block], units[:, groups], given
        )
        codes.append(block_codes)
        scales.append(block_scales)
    qparams["scales"] = _restored(torch.cat(scales, 1), group_order)
    vector_order = feedback.order[:, :: scheme.vector_length]
    return Encoded(scheme, _restored(torch.cat(codes, 1), vector_order), qparams)


def _round_columns(
    weights: Tensor,
    scheme: GridScheme,
    feedback: Feedback,
    step: int,
    grid_for: Callable[[slice, Tensor, Tensor], Grid],
) -> Tensor:
    """`grid_for` gets each block of columns, with their weights and what is carried to them."""
    codes, levels = weights.new_empty(weights.mT.shape, dtype=scheme.code_type), scheme.levels
    for block, columns, carried, coupling, errors in _blocks(weights, feedback, step):
        grid = grid_for(block, columns, carried)
        kernels_for(weights).round_block(
            columns, carried, coupling, *grid, levels, codes[:, block], errors
        )
    return _restored(codes, feedback.order)


def _blocks(
    weights: Tensor, feedback: Feedback, step: int
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """Each `step` columns in turn: their place, weights, carried errors, coupling and errors.

    All but the coupling are [layers, step, rows]. The caller fills in the errors before it goes on.
    """
    layers, rows, cols = weights.shape
    assert len(feedback.order) == layers, "each layer needs its feedback: see `Feedback.take`"
    columns = _in_order(transposed(weights), feedback.order)
    errors = torch.empty_like(columns)
    for start in range(0, cols, step):
        block = slice(start, min(start + step, cols))
        size = block.stop - start
        if feedback.coupling is None:
            carried, coupling = (columns.new_zeros(layers, size, n) for n in (rows, size))
        else:
            carried = matmul(feedback.coupling[:, :start, block].mT, errors[:, :start])
            coupling = feedback.coupling[:, block, block]
        yield block, columns[:, block], carried, coupling, errors[:, block]


def _transposed(stacked: Tensor, layers: int) -> Tensor:
    """From [layers x rows, n] to [layers, n, rows]."""
    return transposed(stacked.unflatten(0, (layers, -1)))


def _in_order(values: Tensor, order: Tensor) -> Tensor:
    """Each layer's lines of [layers, n, rows], in its `order` [layers, n]."""
    return values.flatten(0, 1).index_select(0, stacked_places(order).flatten()).view(values.shape)


def _restored(rounded: Tensor, order: Tensor) -> Tensor:
    """From [layers, n, rows] in the order of rounding, to [layers x rows, n] as stored."""
    return transposed(_in_order(rounded, order.argsort(1))).flatten(0, 1)


def row_losses(error: Tensor, hessian: Tensor) -> Tensor:
    """e H eᵀ for each row e of `error`."""
    return (matmul(error, hessian) * error).sum(-1).clamp(min=0)


def typical(diagonals: Tensor) -> Tensor:
    """The median of the positive entries along the last axis: a scale that outliers do not move."""
    positive = diagonals > 0
    ranked = diagonals.where(positive, 0).sort(-1, descending=True).values
    median = ranked.gather(-1, positive.sum(-1, keepdim=True) // 2)[..., 0]
    return median.where(median > 0, 1)


def as_batch(matrices: Tensor) -> Tensor:
    return matrices[None] if matrices.dim() == 2 else matrices


def _unit_mean(importance: Tensor) -> Tensor:
    """Equal values become exactly 1."""
    shares = importance / importance.amax(1, keepdim=True)
    return shares / shares.mean(1, keepdim=True)
