"""The one place that chooses the solver's kernels, by the device of the tensors."""

import importlib.util
from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from bitkernels import with_numba, with_torch
from pipeline.support.errors import gist


def kernels_for(tensor: Tensor) -> ModuleType:
    if tensor.is_cpu:
        return with_numba
    if triton_problem(tensor.device):
        return with_torch
    from bitkernels import with_triton

    return with_triton


@cache
def triton_problem(device: torch.device) -> str:
    """Why Triton's kernels cannot run on this GPU, and the remedy. Empty if they can."""
    if device.type == "mps":
        return "Triton does not run on Apple's GPUs."
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed. torch's CUDA and ROCm builds for Linux bring it."
    try:
        from bitkernels import with_triton

        with_triton.pack_words(torch.zeros((1, 1), dtype=torch.uint8, device=device), 8)
    except Exception as error:  # a missing compiler or an old driver fails in many ways
        return f"Triton does not work here ({gist(error)}). It needs a C compiler and Python.h."
    return ""


def search_ranges(
    weight: Tensor, importance: Tensor, group: int, levels: np.ndarray, mode: int
) -> tuple[Tensor, Tensor]:
    """Each group's (scale, offset) of least weighted squared error, both [rows, groups]."""
    layers = by_layer(weight, importance)
    scale, offset = kernels_for(weight).search_ranges(*layers, group, levels, mode)
    return scale.flatten(0, 1), offset.flatten(0, 1)


def grid_errors(
    weight: Tensor, importance: Tensor, levels: np.ndarray, scales: Tensor, offsets: Tensor
) -> Tensor:
    """Weighted squared error of nearest rounding on several grids, [grids, rows, groups]."""
    weight, importance = by_layer(weight, importance)
    grids = (side.unflatten(1, weight.shape[:2]) for side in (scales, offsets))
    return kernels_for(weight).grid_errors(weight, importance, levels, *grids).flatten(1, 2)


def by_layer(weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The arguments of `Scheme.fit` as [layers, rows, cols] and [layers, cols]."""
    importance = torch.atleast_2d(importance)
    return weight.unflatten(0, (len(importance), -1)), importance


def beside(tensor: Tensor, table: Tensor | np.ndarray) -> Tensor:
    """A small table on the tensor's device. The copy does not wait for that device's work."""
    return torch.as_tensor(table).to(tensor.device, non_blocking=True)
