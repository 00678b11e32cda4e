"""A Hessian for each cluster of a head's rows.

A token's row matters only in the contexts where that token is likely, and those are a narrow part
of all contexts. Rows that answer to the same contexts therefore share a Hessian of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.algorithms.linalg import add_gram, factorize, gram, matmul, mirror
from pipeline.algorithms.solver import Part, Solver, SolverOptions, joined
from pipeline.formats.kernels import beside
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.support import memory

_ROUNDS = 8
CLUSTER_TOKENS = 4096  # that a cluster's Hessian is estimated from
OWN_SHARE = 0.8  # the rest is the Hessian of all rows, which covers contexts that were not seen


@dataclass(frozen=True)
class Clusters:
    of_rows: Tensor  # [rows]: the cluster of each
    contexts: Tensor  # [tokens, cols]: the head's inputs, in the type that products run in
    weights: Tensor  # [clusters, tokens]: of each context's x xᵀ in a cluster's Hessian
    common: Tensor  # [cols, cols]: what each cluster's Hessian has besides

    def hessians(self, numbers: slice) -> Tensor:
        tokens, weights = _sampled(self.weights[numbers])
        hessians = self.common.repeat(len(tokens), 1, 1)
        for hessian, own, roots in zip(hessians, tokens, weights.sqrt(), strict=True):
            add_gram(hessian, self.contexts.index_select(0, own).mul_(roots[:, None]))
        return mirror(hessians)

    def solve(
        self, weight: Tensor, schemes: Sequence[Scheme], options: SolverOptions, at_once: int = 1
    ) -> list[tuple[Encoded, str]]:
        """For each scheme, with any fallback. `at_once` Hessians are factorized together."""
        numbers = torch.arange(len(self.weights), device=weight.device)
        counts = (self.of_rows == numbers[:, None]).sum(1).tolist()
        members = self.of_rows.argsort(stable=True).split(counts)
        parts: dict[Scheme, list[Part]] = {scheme: [] for scheme in schemes}
        fallbacks = dict.fromkeys(schemes, "")
        for start in range(0, len(members), at_once):
            some = slice(start, start + at_once)
            solver = Solver(self.hessians(some), options)
            for number, rows in enumerate(members[some]):
                for scheme in schemes if len(rows) else ():
                    own = weight.index_select(0, rows).float()
                    parts[scheme].append((rows, solver.solve(own, scheme, numbers=[number])))
                    fallbacks[scheme] = (
                        fallbacks[scheme] or solver.feedback(scheme).fallbacks[number]
                    )
        return [(joined(parts.pop(scheme)), fallbacks[scheme]) for scheme in schemes]


def _sampled(weights: Tensor) -> tuple[Tensor, Tensor]:
    """For each cluster, the tokens at even steps along its weights' running total, reweighted."""
    clusters, count = weights.shape
    if count <= CLUSTER_TOKENS:
        return torch.arange(count, device=weights.device).expand_as(weights), weights
    totals = weights.cumsum(1)
    step = totals[:, -1:] / CLUSTER_TOKENS
    marks = (torch.arange(CLUSTER_TOKENS, device=weights.device) + 0.5) * step
    return torch.searchsorted(totals, marks).clamp(max=count - 1), step.expand(
        clusters, CLUSTER_TOKENS
    )


def cluster_rows(
    weight: Tensor, inputs: Tensor, importance: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Each row's cluster: k-means on how its output varies over `inputs` [tokens, cols].

    Rows with high `importance`, which is on the host, draw more clusters to them. `weight` is
    overwritten.
    """
    first = torch.multinomial(importance, min(count, len(weight)), generator=generator)
    importance, covariance = beside(weight, importance), gram(inputs)
    covariance.diagonal().mul_(1 + 1e-3).add_(1e-6 * covariance.diagonal().mean())
    root, mean = factorize(covariance[None])[0][0], importance @ weight / importance.sum()
    points = weight
    for rows in memory.chunks(weight.shape):
        points[rows] = normalize(matmul(weight[rows] - mean, root))
    centres, numbers = points[beside(weight, first)], torch.arange(len(first), device=weight.device)
    for _ in range(_ROUNDS - 1):
        cluster = matmul(points, centres.T).argmax(1)
        centres = normalize(matmul((cluster == numbers[:, None]) * importance, points))
    return matmul(points, centres.T).argmax(1)
