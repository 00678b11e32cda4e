"""The part of a quantized matrix that is continuous, and so can follow a gradient."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from pipeline.formats.schemes import Encoded, QParams, ScaledScheme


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

    def qparams(self, rows: slice | Tensor = slice(None)) -> QParams:
        """In float32, with straight-through gradients."""
        qparams = {name: self.get_buffer(name)[rows] for name in self._types}
        for name, log_gain in self.log_gains.items():
            gain = log_gain.expand_as(self.get_buffer(name))[rows].exp()
            value, largest = qparams[name] * gain, torch.finfo(self._types[name]).max
            stored = value.detach().clamp(-largest, largest).to(self._types[name]).float()
            qparams[name] = stored + (value - value.detach())
        return qparams

    @torch.no_grad()
    def stored(self) -> QParams:
        return {name: v.to(self._types[name]).cpu() for name, v in self.qparams().items()}

    def applied_to(self, encoded: Encoded) -> Encoded:
        return replace(encoded, qparams=self.stored())

    @torch.enable_grad()
    def add_gradient(self, codes: Tensor, rows: slice | Tensor, gradient: Tensor) -> None:
        """From the gradient of some rows of the decoded matrix, whose `codes` are fixed."""
        assert isinstance(self.scheme, ScaledScheme)
        scale, offset = self.scheme.grid(self.qparams(rows))
        by_group = gradient.reshape(*scale.shape, -1)
        points = self.scheme.points(codes[rows]).to(gradient.device).view_as(by_group)
        slopes = (points.mul_(by_group).sum(-1).cpu(), by_group.sum(-1).cpu())
        (slopes[0] * scale + slopes[1] * offset).sum().backward()


def learning_rate(step: int, steps: int) -> float:
    """As a share of the peak: a short rise, then half a cosine."""
    return min(20 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)
