"""Tensors too large for a memory limit live in mapped files, which the system pages as it must.

The files have no name, so nothing is left of them however the process ends.
"""

import contextlib
import ctypes
import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

_CHUNK_VALUES = 1 << 22
_MAPPED_SHARE = 32  # a tensor past this part of the limit is mapped


@dataclass
class _Spilling:
    folder: Path | None = None
    threshold: int = 0


_spilling = _Spilling()


def spill_to(folder: Path | None, limit_bytes: int = 0) -> None:
    """For the whole process. With no folder, everything stays in memory."""
    _spilling.folder, _spilling.threshold = folder, limit_bytes // _MAPPED_SHARE


@contextlib.contextmanager
def spilling_ends() -> Iterator[None]:
    """For a library call, which must leave its caller's process as it was."""
    try:
        yield
    finally:
        spill_to(None)


def empty(*shape: int, dtype: torch.dtype = torch.float32, cold: bool = False) -> Tensor:
    """`cold` says that it is one of many, so that it is mapped whatever its size."""
    size, folder = math.prod(shape) * dtype.itemsize, _spilling.folder
    if folder is None or size <= (0 if cold else _spilling.threshold):
        return torch.empty(shape, dtype=dtype)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # a full disk is an error here, and a crash later
            os.posix_fallocate(file.fileno(), 0, size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)


def floats(tensor: Tensor) -> Tensor:
    """A contiguous float32 copy."""
    return empty(*tensor.shape).copy_(tensor.detach())


def zeros(shapes: Sequence[Sequence[int]], device: torch.device | None = None) -> list[Tensor]:
    """Float32 tensors that are many or large. They share one mapping, since each takes a file."""
    sizes = [math.prod(shape) for shape in shapes]
    if _spilling.folder and (device is None or device.type == "cpu"):
        flat = empty(sum(sizes), cold=True)  # a new file reads as zeros
    else:
        flat = torch.zeros(sum(sizes), device=device)
    return [part.view(*shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]


def spill(tensor: Tensor) -> None:
    """Move a tensor that is one of many into a mapped file, in place."""
    in_memory = tensor.is_cpu and tensor.untyped_storage().resizable()
    if _spilling.folder and in_memory and tensor.nbytes > _spilling.threshold // _MAPPED_SHARE:
        tensor.data = empty(*tensor.shape, dtype=tensor.dtype, cold=True).copy_(tensor)


def chunks(shape: Sequence[int], values: int = _CHUNK_VALUES) -> list[slice]:
    """Runs of rows to work on. They never depend on the limit, so results do not either."""
    step = math.ceil(shape[0] / (math.ceil(math.prod(shape) / values) or 1)) or 1
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def trim() -> None:
    """glibc keeps freed memory until it is told."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def tidy() -> None:
    if _spilling.folder:
        trim()
