"""Small modules and batches for the Python API."""

import torch
from torch import nn


class Mixed(nn.Module):
    """A table, a grouped convolution, batch norm, attention and a layer that never runs."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 64), nn.BatchNorm2d(32)
        self.convolution = nn.Conv2d(64, 32, 3, padding=1, groups=2)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.head, self.idle = nn.Linear(32, 5), nn.Linear(32, 32)

    def forward(self, ids):
        x = self.norm(self.convolution(self.table(ids).movedim(-1, 1))).flatten(2).mT
        return self.head(self.attention(x, x, x)[0].mean(1))


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))


def noise(count=10):
    return [torch.randn(32, 64) for _ in range(count)]
