"""What an error in one layer costs, and the solver that minimizes that cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pipeline.algorithms.clusters import OWN_SHARE, cluster_hessian
from pipeline.algorithms.rounding import typical
from pipeline.algorithms.solver import Solver, SolverOptions, row_ridge
from pipeline.support import memory


@dataclass(frozen=True)
class Curvature:
    """x is the layer's input at a token, and g the gradient at its output."""

    rows: Tensor  # [rows]: the diagonal of g gᵀ, which sums to 1
    sizes: Tensor  # [tokens]: |g|², divided by the number of predictions
    plain: Tensor | None = None  # [cols, cols]: the mean of x xᵀ. A mere table has none
    weighted: Tensor | None = None  # [cols, cols]: the sum of `sizes` x xᵀ
    lookups: Tensor | None = None  # [cols, cols]: for a table, the mean of g gᵀ
    correlations: Tensor | None = None  # see `lower_triangle`
    variances: Tensor | None = None
    cluster: Tensor | None = None  # [rows]: for a head, the cluster of each row
    contexts: Tensor | None = None  # [tokens, cols]: its x
    cluster_weights: Tensor | None = None  # [tokens, clusters]: each cluster's part of |g|²
    mix: float = SolverOptions.mix

    @property
    def inputs(self) -> Tensor:
        """What predicts KL. A tied table has two parts, as head and as embedding."""
        first, *others = (part for part in (self.weighted, self.lookups) if part is not None)
        return sum(others, first)

    @cached_property
    def hessian(self) -> Tensor:
        """What rounding minimizes."""
        if self.plain is None or self.weighted is None:
            return self.inputs
        change = (self.plain * self._ratio).sub_(self.weighted)
        return change.mul_(1 - self.mix).add_(self.inputs)

    @property
    def token_weights(self) -> Tensor:
        """Each token's weight in `hessian`, as a mean over tokens. Padding has none."""
        even = (1 - self.mix) * self._ratio * (self.sizes > 0)
        return self.mix * len(self.sizes) * self.sizes + even

    @property
    def _ratio(self) -> float:
        assert self.plain is not None and self.weighted is not None
        return typical(self.weighted.diagonal()) / typical(self.plain.diagonal())

    def input_rounding_kl(self, weight: Tensor, span: int) -> float:
        """What it should add to round the inputs to int8, with a scale for each `span` of them.

        A span's peak is taken from its largest column, plus what chance adds to its usual ones.
        """
        if self.weighted is None:
            return 0.0
        squares = self.weighted.diagonal().view(-1, span)
        peaks = squares.amax(1) + 2 * math.log(span) * squares.median(1).values
        costs = sum(self.rows[c] @ weight[c].square() for c in memory.chunks(weight.shape))
        if self.cluster is not None:  # what all of a head's rows share cancels in the softmax
            costs -= (self.rows @ weight).square()
        variances = peaks / 127**2 / 12
        return max(0.0, 0.5 * float(variances.repeat_interleave(span) @ costs))

    def solver(self, options: SolverOptions, device: torch.device) -> Solver:
        if self.cluster is not None:
            return Solver(self.hessian, options, clusters=self._clusters, device=device)
        return Solver(self.hessian, options, self._outputs(), device=device)

    def output_metric(self) -> Tensor:
        """[rows, rows]: what an error in the layer's output costs, damped as the solver does."""
        if (outputs := self._outputs()) is None:
            return self.rows.diag()
        outputs.diagonal().add_(row_ridge(outputs.diagonal()))
        return outputs / outputs.trace()

    def _outputs(self) -> Tensor | None:
        if self.correlations is None or self.variances is None:
            return None
        size, deviations = len(self.variances), self.variances.sqrt()
        below = torch.zeros(size, size).masked_scatter_(_below(size), self.correlations.float())
        return (below + below.T).fill_diagonal_(1).mul_(deviations).mul_(deviations[:, None])

    def _clusters(self) -> Iterator[tuple[Tensor, Tensor]]:
        cluster, contexts, weights = self.cluster, self.contexts, self.cluster_weights
        assert cluster is not None and contexts is not None and weights is not None
        shared = (1 - OWN_SHARE) * self.hessian
        if self.lookups is not None:
            shared += OWN_SHARE * self.lookups
        size = OWN_SHARE * float(self.sizes.sum())
        for number in cluster.unique():
            own = cluster_hessian(contexts, weights[:, number])
            yield (cluster == number).nonzero()[:, 0], shared + size * own


def lower_triangle(covariance: Tensor) -> dict[str, Tensor]:
    """A quarter of its bytes: the diagonal, and the correlations below it in fp16."""
    variances = covariance.diagonal().clone()
    deviations = variances.sqrt().clamp(min=1e-18)
    correlations = (covariance / deviations / deviations[:, None]).half()
    return {"variances": variances, "correlations": correlations[_below(len(variances))]}


def _below(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).tril_(-1)


def shrunk(hessian: Tensor, samples: float) -> Tensor:
    """Move it towards its diagonal, in place: the further, the fewer samples for its width.

    Otherwise rounding hides errors in directions that the samples happen to miss, and a wide
    layer looks several times less sensitive than it is.
    """
    if (diagonal := hessian.diagonal().clone()).any():
        share = len(hessian) / (len(hessian) + samples)
        hessian.mul_(1 - share).diagonal().add_(share * diagonal.clamp(min=typical(diagonal) / 2))
    return hessian


def pool_experts(hessians: Sequence[Tensor], samples: Sequence[int]) -> None:
    """Move each expert's Hessian towards what they have in common, in place.

    The fewer samples an expert saw for its width, the further it moves, and one that saw none
    becomes a typical one. Shape and size are pooled apart, or the largest would decide the shape.
    """
    sizes = [typical(h.diagonal()) if h.diagonal().any() else 0.0 for h in hessians]
    seen = [(h, size, n) for h, size, n in zip(hessians, sizes, samples, strict=True) if size and n]
    if not seen:
        return
    total, usual = sum(n for _, _, n in seen), typical(torch.tensor(sizes))
    shape = torch.zeros_like(hessians[0])
    for hessian, size, count in seen:
        shape.add_(hessian, alpha=count / total / size)
    shrunk(shape, total)
    for hessian, size, count in zip(hessians, sizes, samples, strict=True):
        share = len(hessian) / (len(hessian) + count) if size else 1.0
        hessian.mul_(1 - share).add_(shape, alpha=share * ((1 - share) * size + share * usual))
