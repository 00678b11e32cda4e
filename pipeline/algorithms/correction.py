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
    outputs, x = block.run({}, name)
    if (len(x), len(curvature.token_weights), len(weight)) != (len(outputs), *outputs.shape):
        return {}
    weights, rows = curvature.token_weights, curvature.rows
    misses = block.expected - outputs
    unrounded = misses - matmul(x, (weight - rounded[name].decode()).T)
    change = regress(x, unrounded, weights, curvature.hessian, rows, block.options.damping)
    refitted = {name: curvature.solve(weight + change, rounded[name].scheme, block.options)}
    left = block.expected - block.run(refitted, None)[0]
    return refitted if weights @ left.square() @ rows < weights @ misses.square() @ rows else {}


def regress(
    inputs: Tensor,
    misses: Tensor,
    token_weights: Tensor,
    hessian: Tensor,
    rows: Tensor,
    damping: float,
) -> Tensor:
    """The change of weights [rows, cols] that best predicts `misses` from `inputs`.

    `inputs` is [tokens, cols], `misses` [tokens, rows], and `hessian` their mean x xᵀ under the
    `token_weights`. Plain least squares would add about as much noise as it removes error. So
    each half of the tokens is fitted alone, and within each band of the Hessian's eigenvectors
    the fit is shrunk to the share on which the halves agree, with outputs weighted by `rows`.
    """
    diagonal = hessian.diagonal()
    ridge = max(damping, 0.01) * typical(diagonal)
    size = (diagonal + ridge).sqrt()
    scaled = (hessian / size).div_(size[:, None])
    scaled.diagonal().fill_(1)
    values, vectors = eigh(scaled)
    whitening = vectors / values.clamp(min=1e-4).sqrt() / size[:, None]
    weighted, middle = misses * (token_weights / len(inputs))[:, None], len(inputs) // 2
    first, second = (
        matmul(matmul(weighted[half].T, inputs[half]), whitening)
        for half in (slice(middle), slice(middle, None))
    )
    fit = first + second
    band = torch.arange(len(hessian), device=fit.device) * _BANDS // len(hessian)
    members = (band[:, None] == torch.arange(_BANDS, device=fit.device)).float()
    agreed, total = (rows @ product @ members for product in (4 * first * second, fit.square()))
    return matmul(fit * (agreed / total.clamp(min=1e-30)).clamp(0, 1)[band], whitening.T)
