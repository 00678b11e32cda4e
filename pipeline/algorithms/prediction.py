"""What rounding will lose in a layer, without the layer's whole Hessian or a run of the solver.

GPTQ leaves each column a residual η from its nearest level, and the errors are then e = η U⁻¹. The
residuals are close to independent, so the loss e H eᵀ is Σ_j η_j² (U⁻¹ H U⁻ᵀ)_jj. Most of what
feedback gains comes from a few strong directions, which any few hundred columns share. So the
diagonal blocks of H are enough, and three numbers for each column are all that is kept of them.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.algorithms.linalg import add_gram, matmul, reordered
from pipeline.algorithms.rounding import gptq_feedback, typical
from pipeline.algorithms.solver import SolverOptions
from pipeline.formats.schemes import Scheme

_WIDEST_BLOCK = 640
_TOKENS_FOR_EACH = 4  # that rounding's Hessian sees, for each token of the backward pass
_PRIOR_TOKENS = 64  # an expert that saw so many is trusted halfway


@dataclass(frozen=True)
class Columns:
    """Each field is [cols], or [layers, cols] for a batch."""

    squares: Tensor  # the diagonal of H: what a squared error costs without feedback
    gains: Tensor  # the share of that cost which feedback leaves
    spreads: Tensor  # the variance that feedback adds to a weight, in that of a residual


def block_shape(cols: int) -> tuple[int, int, int]:
    count = math.ceil(cols / _WIDEST_BLOCK)
    return count, math.ceil(cols / count), math.ceil(cols / count)


def add_block_grams(blocks: Tensor, x: Tensor) -> None:
    """`add_gram` for the diagonal blocks of xᵀ x, with x [places, cols]. Zeros fill up the last."""
    count, width, _ = blocks.shape
    runs = pad(x, (0, count * width - x.shape[1])).view(len(x), count, width)
    own = blocks if blocks.device == x.device else torch.zeros_like(blocks, device=x.device)
    add_gram(own, runs.transpose(0, 1).contiguous())
    if own is not blocks:
        blocks += own.to(blocks.device)


def diagonal_blocks(matrix: Tensor) -> Tensor:
    count, width, _ = block_shape(len(matrix))
    padded = pad(matrix, (0, count * width - len(matrix)) * 2)
    return padded.view(count, width, count, width).diagonal(dim1=0, dim2=2).movedim(2, 0)


def columns_of(blocks: Tensor, cols: int, samples: float) -> Columns:
    """From a Hessian's diagonal blocks, which were summed over so many samples."""
    diagonals = blocks.diagonal(dim1=1, dim2=2)
    unit = typical(diagonals.flatten()[:cols])
    # Moved towards the diagonal, or feedback would hide errors where the samples happen to miss.
    share = blocks.shape[1] / (blocks.shape[1] + _TOKENS_FOR_EACH * samples)
    hessians = blocks * ((1 - share) / unit)
    hessians.diagonal(dim1=1, dim2=2).add_((diagonals / unit).clamp(min=0.5), alpha=share)
    feedback = gptq_feedback(hessians, SolverOptions.damping)
    assert feedback.coupling is not None
    identity = torch.eye(blocks.shape[1], device=blocks.device).expand_as(hessians)
    inverse = torch.linalg.solve_triangular(
        feedback.coupling, identity, upper=True, unitriangular=True
    )
    ordered = reordered(hessians, feedback.order)
    costs = (matmul(inverse, ordered) * inverse).sum(2).clamp(min=0)

    def restored(values: Tensor) -> Tensor:
        return values.gather(1, feedback.order.argsort(1)).flatten()[:cols]

    squares = ordered.diagonal(dim1=1, dim2=2)
    return Columns(
        restored(squares) * unit * diagonals.any(),
        restored(costs / squares),
        restored(inverse.square().sum(1) - 1),
    )


def expert_columns(pooled: Columns, squares: Tensor, samples: int, experts: int) -> Columns:
    """One expert's, from its own `squares` and the columns of all the experts' sum."""
    share = _PRIOR_TOKENS / (_PRIOR_TOKENS + samples)
    return replace(pooled, squares=squares.lerp(pooled.squares / experts, share))


def row_losses(
    weights: Tensor, scheme: Scheme, columns: Columns, options: SolverOptions, noise: Tensor
) -> Tensor:
    """[layers, rows]: what `weights` [layers, rows, cols] should lose in the scheme.

    A searched range suits the very values that it was fitted to, and feedback moves them. So they
    are moved as far at random, by `noise` of unit variance, before their residuals are taken.
    """
    feeds_back = options.rounding != "nearest" and not scheme.is_float
    costs = columns.squares * columns.gains if feeds_back else columns.squares
    floor = max(0.01, options.damping * feeds_back)
    importance = costs / typical(columns.squares)[:, None] + floor
    importance /= importance.mean(1, keepdim=True)
    qparams = scheme.fit(weights.flatten(0, 1), importance if options.range == "search" else None)

    def residuals(values: Tensor) -> Tensor:
        codes = scheme.nearest(values.flatten(0, 1), qparams)
        return scheme.decode(codes, qparams).view_as(values).sub_(values).square_()

    squares = residuals(weights)
    if feeds_back:
        variances = squares.mean(2, keepdim=True) * columns.spreads[:, None]
        squares = residuals(torch.addcmul(weights, noise, variances.sqrt_()))
    return squares.mul_(costs[:, None]).sum(2)
