"""The range search on tensors: numba's kernels on the CPU, and plain torch on any other device."""

import numpy as np
import torch
from torch import Tensor

from bitkernels import rounding, rounding_torch


def search_ranges(
    weight: Tensor, importance: Tensor, group: int, levels: np.ndarray, mode: int
) -> tuple[Tensor, Tensor]:
    """Each group's (scale, offset) of least weighted squared error, both [rows, groups]."""
    if not weight.is_cpu:
        return rounding_torch.search_ranges(weight, importance, group, levels, mode)
    scale, offset = rounding.search_ranges(weight.numpy(), importance.numpy(), group, levels, mode)
    return torch.from_numpy(scale), torch.from_numpy(offset)


def grid_errors(
    weight: Tensor, importance: Tensor, levels: np.ndarray, scales: Tensor, offsets: Tensor
) -> Tensor:
    """Weighted squared error of nearest rounding on several grids, [grids, rows, groups]."""
    if not weight.is_cpu:
        return rounding_torch.grid_errors(weight, importance, levels, scales, offsets)
    grids = (levels, scales.numpy(), offsets.numpy())
    return torch.from_numpy(rounding.grid_errors(weight.numpy(), importance.numpy(), *grids))
