"""What the hosts of Triton's kernels share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

# More stages, which load ahead, would take more shared memory than small GPUs have.
OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}


def launch(kernel: Any, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
    """On torch's stream for the GPU of the tensors, which need not be the current one."""
    tensor = next(x for x in arguments.values() if isinstance(x, Tensor))
    with torch.cuda.device(tensor.device if tensor.is_cuda else -1):
        kernel[grid](**arguments, **OPTIONS)


def layered(**tensors: Tensor) -> dict[str, Any]:
    """Each tensor with its layers contiguous, and as `<name>_stride` the step between them."""
    dense = {name: x if x[0].is_contiguous() else x.contiguous() for name, x in tensors.items()}
    return dense | {f"{name}_stride": x.stride(0) for name, x in dense.items()}


def on_device(table: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(table).to(like.device, non_blocking=True)
