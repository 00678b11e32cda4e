"""What an error in one layer costs. x is its input at a token, and g the gradient at its output."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.algorithms.rounding import typical
from pipeline.algorithms.solver import Solver, SolverOptions
from pipeline.formats.kernels import beside
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.support import memory


@dataclass(frozen=True)
class Curvature:
    """Both sides of it, for a refiner."""

    hessian: Tensor  # [cols, cols]: what rounding minimizes, a weighted mean of x xᵀ
    token_weights: Tensor  # [tokens]: those of the backward pass's tokens in it, with mean 1
    rows: Tensor  # [rows]: the diagonal of g gᵀ, which sums to 1
    outputs: Tensor | None = None  # [rows, rows]: all of g gᵀ, for feedback between rows

    def solve(self, weight: Tensor, scheme: Scheme, options: SolverOptions) -> Encoded:
        return Solver(self.hessian, options).solve(weight, scheme, self.outputs)


def input_rounding_kl(
    weight: Tensor, rows: Tensor, squares: Tensor, span: int, is_head: bool
) -> float:
    """What it should add to round the inputs to int8, with a scale for each `span` of them.

    `squares` is the sum of |g|² x². A span's peak is taken from its largest column, plus what
    chance adds to its usual ones.
    """
    squares = squares.view(-1, span)
    peaks = squares.amax(1) + 2 * math.log(span) * squares.median(1).values
    costs = sum(rows[c] @ weight[c].square() for c in memory.chunks(weight.shape))
    if is_head:  # what all of a head's rows share cancels in the softmax
        costs -= (rows @ weight).square()
    variances = peaks / 127**2 / 12
    return max(0.0, 0.5 * float(variances.repeat_interleave(span) @ costs))


def lower_triangle(covariance: Tensor) -> dict[str, Tensor]:
    """A quarter of its bytes: the diagonal, and the correlations below it in fp16."""
    variances = covariance.diagonal().clone()
    deviations = variances.sqrt().clamp(min=1e-18)
    correlations = (covariance / deviations / deviations[:, None]).half()
    return {"variances": variances, "correlations": correlations[_below(variances)]}


def output_covariance(factors: Mapping[str, Tensor], device: torch.device) -> Tensor | None:
    """g gᵀ again, from a layer's `factors` if they hold its `lower_triangle`."""
    if "correlations" not in factors:
        return None
    deviations = factors["variances"].to(device, non_blocking=True).sqrt()
    correlations = beside(deviations, factors["correlations"]).float()
    below = deviations.new_zeros(len(deviations), len(deviations))
    below.masked_scatter_(_below(deviations), correlations)
    covariance = below + below.T
    covariance.diagonal().fill_(1)
    return covariance.mul_(deviations).mul_(deviations[:, None])


def _below(diagonal: Tensor) -> Tensor:
    return diagonal.new_ones((len(diagonal), len(diagonal)), dtype=torch.bool).tril_(-1)


def shrunk(hessian: Tensor, samples: float, strength: float = 1.0) -> Tensor:
    """Move it towards its diagonal, in place: the further, the fewer samples for its width.

    Otherwise rounding hides errors in directions that the samples happen to miss, and a wide
    layer looks several times less sensitive than it is.
    """
    diagonal, share = hessian.diagonal(), strength * len(hessian) / (len(hessian) + samples)
    floored = diagonal.maximum(typical(diagonal) / 2 * diagonal.any())
    hessian.mul_(1 - share).diagonal().add_(floored, alpha=share)
    return hessian


def pool_experts(hessians: Tensor, samples: Sequence[int]) -> None:
    """Move each Hessian of [experts, cols, cols] towards what they have in common, in place.

    The fewer samples an expert saw for its width, the further it moves, and one that saw none
    becomes a typical one. Shape and size are pooled apart, or the largest would decide the shape.
    """
    diagonals, cols = hessians.diagonal(dim1=1, dim2=2), hessians.shape[1]
    sizes = typical(diagonals) * diagonals.any(1)
    counts = beside(hessians, torch.tensor(samples).float()) * (sizes > 0)
    weights = (counts / counts.sum().clamp(min=1) / sizes).where(counts > 0, 0)
    shape = shrunk((weights @ hessians.flatten(1)).view(cols, cols), sum(samples))
    shares = cols / (cols + counts)
    pooled = shares * ((1 - shares) * sizes + shares * typical(sizes))
    hessians.mul_(1 - shares[:, None, None]).addcmul_(pooled[:, None, None], shape)
