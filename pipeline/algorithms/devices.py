"""Where the passes and the rounding run. Whatever lasts longer than a block is on the CPU."""

import importlib.util
import sys
import warnings
from functools import cache
from typing import Any

import torch

from bitkernels.tiles import BLOCK
from pipeline.support.errors import UserError, gist
from pipeline.support.placement import CPU


def choose(name: str) -> torch.device:
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`. A ROCm build of torch calls its GPUs cuda too."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= (count := torch.get_device_module(device).device_count()):
        raise UserError(
            f"device={name}, but torch finds {count} such GPUs. Install a build of torch for your "
            "GPU, or use device=auto."
        )
    return device


def others(name: str) -> tuple[torch.device, ...]:
    """The GPUs besides `choose(name)` that share the rounding: none if `name` numbers one."""
    if name not in ("auto", "cuda") or not torch.cuda.is_available():
        return ()
    numbers = set(range(torch.cuda.device_count())) - {torch.cuda.current_device()}
    return tuple(torch.device("cuda", number) for number in sorted(numbers))


@cache
def kernel_problem(device: torch.device) -> str:
    """Why packed layers cannot run on this GPU, and the remedy. Empty if they can."""
    if device.type == "mps" or torch.version.hip:
        return "That kernel is for NVIDIA's GPUs."
    remedy = "Run: pip install 'bitbudget[cuda]'"
    if not importlib.util.find_spec("numba_cuda"):
        return f"numba-cuda is not installed. {remedy}"
    try:
        from bitkernels import cuda

        x = torch.zeros((1, BLOCK), device=device)
        launch(cuda.quantize_blocks, 1, x, x)
    except Exception as error:  # a driver, toolkit or NumPy that does not match fails in many ways
        return f"numba-cuda does not work here ({gist(error)}). {remedy}"
    return ""


def free_bytes(device: torch.device) -> int:
    """Of a GPU that has memory of its own."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else sys.maxsize


def launch(kernel: Any, threads: int, *arguments: Any) -> None:
    """One of `bitkernels.cuda`, on torch's tensors."""
    from numba.cuda import gpus

    from bitkernels import cuda

    device = arguments[0].device
    torch.cuda.synchronize(device)  # numba launches on a stream of its own
    with gpus[device.index], warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Grid size")  # a small layer cannot fill a GPU
        cuda.launch(kernel, threads, *arguments)
    torch.cuda.synchronize(device)
