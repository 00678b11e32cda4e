"""Placement: where a job computes, and where it keeps what its memory cannot hold.

Tensors too large for the budget live in mapped files, which the system pages as it must. The files
have no name, so nothing is left of them however the process ends.
"""

import math
import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from pipeline.support import memory

Precision = Literal["fp32", "bf16"]

CPU = torch.device("cpu")
_MAPPED_SHARE = 32  # a tensor past this part of the budget is mapped


@dataclass(frozen=True)
class Placement:
    device: torch.device = CPU
    precision: Precision = "fp32"  # of the passes that gather statistics. KL is always in fp32
    memory_bytes: int = sys.maxsize
    device_bytes: int = sys.maxsize  # that may be used of each GPU's memory
    spill_folder: Path | None = None  # with one, the model is streamed
    threads: int = 1
    other_devices: tuple[torch.device, ...] = ()  # further GPUs, which each round whole blocks

    @property
    def streamed(self) -> bool:
        """Whether the model may not be held whole."""
        return self.spill_folder is not None

    @property
    def dtype(self) -> torch.dtype:
        """Of `precision`."""
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def empty(self, *shape: int, device: torch.device = CPU) -> Tensor:
        """Float32."""
        is_large = 4 * math.prod(shape) > self.memory_bytes // _MAPPED_SHARE
        if self.streamed and device == CPU and is_large:
            return self._mapped(shape, torch.float32)
        return torch.empty(shape, device=device)

    def zeros(self, shapes: Sequence[Sequence[int]], device: torch.device = CPU) -> list[Tensor]:
        """Float32 tensors that are many or large. They share a mapping, since each takes a file."""
        sizes = [math.prod(shape) for shape in shapes]
        if self.streamed and device == CPU and any(sizes):
            flat = self._mapped([sum(sizes)], torch.float32)  # a new file reads as zeros
        else:
            flat = torch.zeros(sum(sizes), device=device)
        return [part.view(*shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]

    def spill(self, tensor: Tensor) -> None:
        """Move a tensor that is one of many into a mapped file, in place."""
        in_memory = tensor.is_cpu and tensor.untyped_storage().resizable()
        if self.streamed and in_memory and tensor.nbytes > self.memory_bytes // _MAPPED_SHARE**2:
            tensor.data = self._mapped(tensor.shape, tensor.dtype).copy_(tensor)

    def tidy(self) -> None:
        """Call it between blocks."""
        if self.streamed:
            memory.trim()

    def _mapped(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        assert self.spill_folder
        size = math.prod(shape) * dtype.itemsize
        self.spill_folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.spill_folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # a full disk is an error here, and a crash later
                os.posix_fallocate(file.fileno(), 0, size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)


IN_MEMORY = Placement()
