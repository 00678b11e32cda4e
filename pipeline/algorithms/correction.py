"""Let a layer make up for the errors of the layers before it."""

import torch
from torch import Tensor

from pipeline.algorithms.linalg import matmul
from pipeline.algorithms.rounding import typical

_BANDS = 16


def regress(
    inputs: Tensor, misses: Tensor, stakes: Tensor, hessian: Tensor, rows: Tensor, damping: float
) -> Tensor:
    """The change of weights [rows, cols] that best predicts `misses` from `inputs`.

    `inputs` is [tokens, cols], `misses` [tokens, rows], and `hessian` their mean x xᵀ under the
    tokens' `stakes`. Plain least squares would add about as much noise as it removes error. So
    each half of the tokens is fitted alone, and within each band of the Hessian's eigenvectors
    the fit is shrunk to the share on which the halves agree, with outputs weighted by `rows`.
    """
    diagonal = hessian.diagonal()
    ridge = max(damping, 0.01) * typical(diagonal)
    size = (diagonal + ridge).sqrt()
    scaled = (hessian + ridge * torch.eye(len(hessian))) / size / size[:, None]
    values, vectors = torch.linalg.eigh(scaled)
    whitening = vectors / values.clamp(min=1e-4).sqrt() / size[:, None]
    weighted, middle = misses * (stakes / len(inputs))[:, None], len(inputs) // 2
    first, second = (
        matmul(matmul(weighted[half].T, inputs[half]), whitening)
        for half in (slice(middle), slice(middle, None))
    )
    fit, band = first + second, torch.arange(len(hessian)) * _BANDS // len(hessian)
    agreed, total = (
        torch.zeros(_BANDS).index_add_(0, band, rows @ product)
        for product in (4 * first * second, fit.square())
    )
    return matmul(fit * (agreed / total.clamp(min=1e-30)).clamp(0, 1)[band], whitening.T)
