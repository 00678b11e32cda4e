"""`gradients` in plain torch: the path for tensors on a GPU, and the kernels' reference."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitkernels import gradients

mix: Any = gradients.mix.py_func
_top_level: Any = gradients.top_level.py_func


def quantize_blocks(
    values: Tensor, bits: int, block: int, seed: int, refit: bool
) -> tuple[Tensor, Tensor]:
    count, top = len(values), _top_level(bits)
    blocks = pad(values, (0, -count % block)).view(-1, block)
    index = torch.arange(blocks.numel(), device=values.device).view(-1, block)
    real = index < count
    step = blocks.abs().amax(1) / top
    if bits == 2 and seed < 0:
        step = (blocks.double().square().sum(1) / real.sum(1)).sqrt().float()
    shift = (mix(index, seed) >> 8).float() * 2.0**-24 if seed >= 0 else 0.5
    codes = (blocks / step.where(step > 0, 1)[:, None] + top + shift).floor().clamp(0, 2 * top)
    if refit:
        levels = (codes - top).double() * real
        norm = levels.square().sum(1)
        step = ((blocks * levels).sum(1) / norm).float().where(norm > 0, step)
    fields = pad(codes.flatten()[:count].to(torch.uint8), (0, -count % (8 // bits)))
    return (fields.view(-1, 8 // bits) << _shifts(bits, values)).sum(1, dtype=torch.uint8), step


def dequantize_blocks(packed: Tensor, scales: Tensor, bits: int, block: int, count: int) -> Tensor:
    codes = ((packed[:, None] >> _shifts(bits, packed)) & (2**bits - 1)).flatten()[:count]
    return scales.repeat_interleave(block)[:count] * (codes.float() - _top_level(bits))


def settle(residual: Tensor, owed: Tensor, sent: Tensor) -> Tensor:
    left = owed - sent
    change = torch.linalg.vector_norm(residual.sub_(left), dtype=torch.float64).square()
    residual.copy_(left)
    return change


def select_above(values: Tensor, threshold: float) -> Tensor:
    return (values.abs() > threshold).nonzero()[:, 0]


def select_largest(values: Tensor, count: int) -> Tensor:
    # Not `topk`: ranks must break ties alike when they read the same sketch.
    return values.abs().argsort(descending=True, stable=True)[:count].sort().values


def sketch(values: Tensor, rows: int, width: int, seed: int) -> Tensor:
    table = values.new_zeros(rows, width)
    for row in range(rows):
        column, sign = _cells(len(values), width, mix(row, seed), values.device)
        table[row].index_add_(0, column, values * sign)
    return table


def unsketch(table: Tensor, count: int, seed: int) -> Tensor:
    seen = table.new_empty(len(table), count)
    for row, cells in enumerate(table):
        column, sign = _cells(count, len(cells), mix(row, seed), table.device)
        seen[row] = cells[column] * sign
    return seen.median(0).values


def _cells(count: int, width: int, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    bits = mix(torch.arange(count, device=device), seed)
    return (bits >> 1) * width >> 31, 1 - 2 * (bits & 1)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)
