"""Estimate a sum over many rows from a few."""

import torch
from torch import Tensor


def sample_rows(importance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """About `count` rows, and factors that make a sum over them estimate the sum over all.

    Rows are taken at even steps along the running total of `importance`, so a row's chance follows
    its importance and the weightiest are always taken.
    """
    if len(importance) <= count:
        return torch.arange(len(importance)), torch.ones(len(importance))
    shares = importance.double() / importance.double().sum().clamp(min=1e-300) + 0.05 / len(
        importance
    )
    chance = (count * shares / shares.sum()).clamp(max=1)
    steps = (chance.cumsum(0) + 0.5).floor()
    rows = steps.diff(prepend=steps.new_zeros(1)).nonzero()[:, 0]
    return rows, (1 / chance[rows]).float()
