"""`factors` in plain torch: the path for tensors on a GPU, and the kernels' reference."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitkernels.factors import EDGES, LEVELS
from bitkernels.gradients_torch import mix


def random_start(like: Tensor, rank: int, seed: int) -> Tensor:
    index = torch.arange(rank * like.shape[1], device=like.device).view(rank, -1)
    return (mix(index, seed) >> 8).float() * 2.0**-24 - 0.5


def directions(sketch: Tensor) -> Tensor:
    """Where the kernel leaves zeros for a dependent row, this gives some other direction."""
    peak = sketch.abs().amax().clamp(min=1e-36)
    columns, upper = torch.linalg.qr(sketch.T / peak)
    return columns.where(upper.diagonal() >= 0, -columns).T / peak


def rounded_basis(sketch: Tensor) -> tuple[Tensor, Tensor]:
    codes, _ = quantize_factor(directions(sketch))
    basis = factor_levels(codes, sketch.shape[1])
    return codes, torch.linalg.solve_ex(basis @ basis.T, basis).result


def quantize_factor(rows: Tensor) -> tuple[Tensor, Tensor]:
    peak = rows.abs().amax(1, keepdim=True)
    sizes = (rows.abs() / peak.where(peak > 0, 1)).contiguous()
    steps = torch.bucketize(sizes, rows.new_tensor(EDGES))
    levels = rows.new_tensor(LEVELS)[7 + steps]
    fit = (sizes * levels).sum(1) / levels.square().sum(1).clamp(min=1)  # a peak's level is 1
    codes = pad(7 + steps.where(rows >= 0, -steps), (0, rows.shape[1] % 2), value=7)
    low, high = codes.to(torch.uint8).chunk(2, 1)
    return low | high << 4, peak[:, 0] * fit


def factor_levels(packed: Tensor, count: int) -> Tensor:
    codes = torch.cat([packed & 15, packed >> 4], 1)[:, :count]
    return torch.tensor(LEVELS, device=packed.device)[codes.long()]


def unpack_factors(
    left: Tensor, right: Tensor, scales: Tensor, rows: int, cols: int
) -> tuple[Tensor, Tensor]:
    scaled = factor_levels(left.view(len(scales), -1), rows) * scales[:, None]
    return scaled, factor_levels(right.view(len(scales), -1), cols)


def thin_product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right
