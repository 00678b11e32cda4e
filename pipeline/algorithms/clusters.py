"""A Hessian for each cluster of a head's rows.

A token's row matters only in the contexts where that token is likely, and those are a narrow part
of all contexts. Rows that answer to the same contexts therefore share a Hessian of their own.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.algorithms.linalg import gram, matmul
from pipeline.algorithms.sampling import sample_rows
from pipeline.support import memory

_ROUNDS = 8
_TOKENS = 4096  # that a cluster's Hessian is estimated from
OWN_SHARE = 0.8  # the rest is the Hessian of all rows, which covers contexts that were not seen


def cluster_rows(
    weight: Tensor, inputs: Tensor, importance: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Each row's cluster: k-means on how its output varies over `inputs` [tokens, cols].

    Rows with high `importance` draw more clusters to them. `weight` is overwritten.
    """
    values, vectors = torch.linalg.eigh(gram(inputs).double() / len(inputs))
    mean, root = (
        importance @ weight / importance.sum(),
        (vectors * values.clamp(min=0).sqrt()).float(),
    )
    points, chunks = weight, memory.chunks(weight.shape)
    for rows in chunks:
        points[rows] = normalize(matmul(weight[rows] - mean, root))
    centres = points[torch.multinomial(importance, min(count, len(points)), generator=generator)]
    for _ in range(_ROUNDS):
        cluster = matmul(points, centres.T).argmax(1)
        totals = torch.zeros_like(centres)
        for rows in chunks:
            totals.index_add_(0, cluster[rows], points[rows] * importance[rows, None])
        centres = normalize(totals)
    return cluster


def cluster_hessian(inputs: Tensor, importance: Tensor) -> Tensor:
    """The mean of x xᵀ over `inputs`, weighted by the cluster's `importance` [tokens]."""
    tokens, factors = sample_rows(importance, _TOKENS)
    weights = importance[tokens] * factors / importance.sum().clamp(min=1e-30)
    return gram(inputs[tokens] * weights[:, None].sqrt())
