"""The part of a quantized matrix that is continuous, and so can follow a gradient."""

import math

import torch
from torch import nn

from pipeline.formats.schemes import Encoded, QParams


class Scales(nn.Module):
    """Each floating-point qparam is its first value times a learned gain.

    It is rounded to its stored type on the way, so what is computed with is what will be stored.
    """

    def __init__(self, start: Encoded) -> None:
        super().__init__()
        self.scheme = start.scheme
        self._types = {name: values.dtype for name, values in start.qparams.items()}
        self.log_gains = nn.ParameterDict()
        for name, values in start.qparams.items():
            self.register_buffer(name, values.float() if values.is_floating_point() else values)
            if values.is_floating_point() and self.scheme.learns_scales:
                shape = (1, 1) if self.scheme.shares_range else values.shape
                self.log_gains[name] = nn.Parameter(torch.zeros(shape))

    def qparams(self) -> QParams:
        """In float32, with straight-through gradients."""
        qparams = {name: self.get_buffer(name) for name in self._types}
        for name, log_gain in self.log_gains.items():
            gain = log_gain.exp()
            value, largest = qparams[name] * gain, torch.finfo(self._types[name]).max
            stored = value.detach().clamp(-largest, largest).to(self._types[name]).float()
            qparams[name] = stored + (value - value.detach())
        return qparams

    @torch.no_grad()
    def stored(self) -> QParams:
        return {name: v.to(self._types[name]) for name, v in self.qparams().items()}


def learning_rate(share: float) -> float:
    """From the share of the training that is done: a short rise, then half a cosine."""
    return min(0.2 + 20 * share, (1 + math.cos(math.pi * share)) / 2)
