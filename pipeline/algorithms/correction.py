"""Let a layer make up for the errors of the layers before it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.algorithms.blocks import BlockProblem
from pipeline.algorithms.linalg import eigh, matmul
from pipeline.algorithms.rounding import typical
from pipeline.formats.schemes import Encoded

_BANDS = 16


def correct(block: BlockProblem, rounded: Mapping[str, Encoded]) -> dict[str, Encoded]:
    """Refit the block's last layer, so that the block's output is the original's again.

    That takes the layer to be added to the output. The new rounding is kept only if it helps.
    """
    name = block.last_layer
    if name not in rounded:
        return {}
    weight, curvature = block.weight(name), block.curvatures[name]
    expected, rows, tokens = block.expected, curvature.rows, len(curvature.token_weights)
    if (sum(map(len, expected)), expected[0].shape[1]) != (tokens, len(weight)):
        return {}
    shares = (curvature.token_weights / tokens).split(list(map(len, expected)))
    rounding = (weight - rounded[name].decode()).T
    halves, before, seen = weight.new_zeros(2, *weight.shape), weight.new_zeros(()), 0
    for (outputs, x), wanted, share in zip(block.run({}, name), expected, shares, strict=True):
        if len(x) != len(outputs):
            return {}
        misses = wanted - outputs
        before += share @ misses.square() @ rows
        weighted = (misses - matmul(x, rounding)) * share[:, None]
        middle = max(tokens // 2 - seen, 0)
        for half, own in zip(halves, (slice(middle), slice(middle, None)), strict=True):
            half += matmul(weighted[own].T, x[own])
        seen += len(x)
    change = regress(halves, curvature.hessian, rows, block.options.damping)
    refitted = {name: curvature.solve(weight + change, rounded[name].scheme, block.options)}
    again = zip(block.run(refitted, None), expected, shares, strict=True)
    after = sum(share @ (wanted - outputs).square() @ rows for (outputs, _), wanted, share in again)
    return refitted if after < before else {}


def regress(halves: Tensor, hessian: Tensor, rows: Tensor, damping: float) -> Tensor:
    """The change of weights [rows, cols] that best predicts some misses from the inputs x.

    `hessian` is a weighted mean of x xᵀ, and `halves` [2, rows, cols] are what each half of the
    tokens adds to that mean of miss xᵀ. Plain least squares would add about as much noise as it
    removes error. So each half is fitted alone, and within each band of the Hessian's eigenvectors
    the fit is shrunk to the share on which they agree, with outputs weighted by `rows`.
    """
    diagonal = hessian.diagonal()
    ridge = max(damping, 0.01) * typical(diagonal)
    size = (diagonal + ridge).sqrt()
    scaled = (hessian / size).div_(size[:, None])
    scaled.diagonal().fill_(1)
    values, vectors = eigh(scaled)
    whitening = vectors / values.clamp(min=1e-4).sqrt() / size[:, None]
    first, second = (matmul(half, whitening) for half in halves)
    fit = first + second
    band = torch.arange(len(hessian), device=fit.device) * _BANDS // len(hessian)
    members = (band[:, None] == torch.arange(_BANDS, device=fit.device)).float()
    agreed, total = (rows @ product @ members for product in (4 * first * second, fit.square()))
    return matmul(fit * (agreed / total.clamp(min=1e-30)).clamp(0, 1)[band], whitening.T)
