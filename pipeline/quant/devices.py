"""Where the passes and the rounding run. Whatever lasts longer than a block is on the CPU."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitkernels.rounding import round_block
from pipeline.errors import UserError

CPU = torch.device("cpu")


@dataclass
class Devices:
    passes: torch.device = CPU
    rounding: torch.device = CPU


current = Devices()  # for the whole process, as the number of threads is


def choose(name: str) -> Devices:
    """`auto`, `cpu`, `cuda` or `cuda:N`. Rounding on a GPU needs numba-cuda."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return Devices()
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UserError(
            f"device={name}, but torch finds {count} GPUs. Install a CUDA build of torch, or use "
            "device=auto."
        )
    return Devices(device, device if importlib.util.find_spec("numba_cuda") else CPU)


def use(devices: Devices) -> None:
    vars(current).update(vars(devices))


def holds(device: torch.device, size_bytes: int) -> bool:
    """Whether weights of this size leave half of a GPU free."""
    return device.type != "cuda" or 2 * size_bytes < torch.cuda.mem_get_info(device)[0]


def round_columns(*arguments: Tensor) -> None:
    """`bitkernels.rounding.round_block`, on the device of its first argument."""
    device = arguments[0].device
    if device == CPU:
        round_block(*(tensor.numpy() for tensor in arguments))
        return
    from bitkernels import cuda

    launch(cuda.round_block, arguments[0].shape[1], *(tensor.to(device) for tensor in arguments))


def launch(kernel: Any, threads: int, *arguments: Any) -> None:
    """One of `bitkernels.cuda`, on torch's tensors."""
    from numba.cuda import gpus

    from bitkernels import cuda

    device = arguments[0].device
    torch.cuda.synchronize(device)  # numba launches on a stream of its own
    with gpus[device.index]:
        cuda.launch(kernel, threads, *arguments)
    torch.cuda.synchronize(device)
