"""A quantized matrix that follows a gradient, and stays in its format.

Its scales and offsets take Adam's steps. A code cannot take a small step, so its gradients add up
as a *pressure*, in units of the distance between two levels. Once that passes a half, the code
moves one level and its pressure starts again from 0. With straight-through rounding it would stay
at the edge between the two levels, and flip back and forth.
"""

import torch
from torch import Tensor, nn

from pipeline.algorithms.scales import Scales
from pipeline.formats.schemes import Encoded, GridScheme, ScaledScheme

STATE_BYTES = 16  # for each weight: its pressure, code and gradient, and that gradient's copy
# Pressure leaks at the rate that keeps mere noise this many deviations from moving a code.
_DEVIATIONS = 3.5
_FLOOR = 0.1  # of the mean square gradient: a row that the text hardly uses learns slowly


class Learner(Scales):
    codes: Tensor

    def __init__(self, start: Encoded) -> None:
        super().__init__(start)
        self.inputs = start.inputs
        self.register_buffer("codes", start.codes.clone())
        is_scalar = isinstance(start.scheme, GridScheme)  # a codebook's points have no order
        self.pressure = nn.Parameter(torch.zeros(start.shape)) if is_scalar else None

    def encoded(self) -> Encoded:
        return Encoded(self.scheme, self.codes, self.stored(), self.inputs)

    def forward(self, gradient: Tensor) -> Tensor:
        """A number with the gradients that follow from this one of the decoded matrix."""
        assert isinstance(self.scheme, ScaledScheme)
        scale, offset = self.scheme.grid(self.qparams())
        by_group = gradient.view(*scale.shape, -1)
        slopes = self.scheme.points(self.codes).view_as(by_group).mul_(by_group).sum(2)
        total = (slopes * scale + by_group.sum(2) * offset).sum()
        if self.pressure is None:
            return total
        return total + self.pressure.flatten().dot(gradient.flatten())

    @torch.no_grad()
    def move_codes(self, rate: float) -> None:
        """One step, of about `rate` levels. It uses up the pressure's gradient."""
        if self.pressure is None or self.pressure.grad is None:
            return
        assert isinstance(self.scheme, GridScheme)
        push, self.pressure.grad = whitened(self.pressure.grad), None
        signs = self.scheme.grid(self.qparams())[0].sign()  # a scale may be negative
        push.view(*signs.shape, -1).mul_(signs[..., None])
        kept = max(0.0, 1 - 2 * (_DEVIATIONS * rate) ** 2)
        moves = self.pressure.mul_(kept).sub_(push, alpha=rate).round().clamp_(-1, 1)
        self.pressure.masked_fill_(moves != 0, 0)
        self.codes.copy_(moves.add_(self.codes).clamp_(0, len(self.scheme.levels) - 1))


def whitened(gradient: Tensor) -> Tensor:
    """Divided in place by its size in each row and column, as in Adafactor (arXiv:1804.04235)."""
    rows, cols = (torch.linalg.vector_norm(gradient, dim=axis).square() for axis in (1, 0))
    rows, cols = (side + _FLOOR * side.mean() for side in (rows, cols))
    scale = rows.sum().clamp(min=1e-30).sqrt()
    return gradient.div_(rows.sqrt().clamp(min=1e-30)[:, None]).mul_(
        scale / cols.sqrt().clamp(min=1e-30)
    )
