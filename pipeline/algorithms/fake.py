"""Simulated quantization that can be trained: true rounding, with straight-through gradients."""

import torch
from torch import Tensor

from pipeline.algorithms.scales import Scales
from pipeline.formats.codebooks import CodebookScheme
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, GridScheme, Scheme
from pipeline.support.errors import UserError


def fake_quantize(tensor: Tensor, scheme: Scheme | str) -> Tensor:
    """The tensor as the scheme would store it. The first of several axes is the rows."""
    scheme = (parse_scheme(scheme) if isinstance(scheme, str) else scheme).weights
    matrix = tensor.flatten(1) if tensor.dim() > 1 else tensor.reshape(1, -1)
    return Simulated(fitted(matrix, scheme)).to(tensor.device)(matrix).view_as(tensor)


def fitted(matrix: Tensor, scheme: Scheme) -> Encoded:
    """Ranges of least squared error, and no codes."""
    if not scheme.fits(matrix.shape[1]):
        raise UserError(f"{scheme.name} does not divide rows of {matrix.shape[1]}. Choose another.")
    values = matrix.detach().float().cpu().contiguous()
    if not values.isfinite().all():
        raise UserError("A tensor that holds NaN or inf cannot be quantized.")
    return Encoded(scheme, torch.zeros(0), scheme.fit(values, torch.ones(values.shape[1])))


class Simulated(Scales):
    """Rounds a matrix on a grid whose scales learn, as in LSQ (arXiv:1902.08153)."""

    levels: Tensor

    def __init__(self, start: Encoded) -> None:
        super().__init__(start)
        self.inputs = start.inputs
        if isinstance(self.scheme, GridScheme):
            self.register_buffer("levels", torch.tensor(self.scheme.levels), persistent=False)

    def forward(self, matrix: Tensor) -> Tensor:
        if isinstance(self.scheme, GridScheme):
            units, scale, offset = self.scheme.normalized(matrix.detach().float(), self.qparams())
            inside = units.clamp(self.levels[0], self.levels[-1])
            levels = self.levels[self.scheme.nearest_level(units.detach())]
            rounded = ((levels + (inside - inside.detach())) * scale + offset).view_as(matrix)
        elif isinstance(self.scheme, CodebookScheme):
            qparams = self.qparams()
            points = self.scheme.points(self.scheme.nearest(matrix.detach().float(), qparams))
            scales = self.scheme.group_scales(qparams)[..., None]
            rounded = (points.view(*scales.shape[:2], -1) * scales).view_as(matrix)
        else:
            rounded = self.scheme.nearest(matrix.detach(), {}).float()
        return rounded.to(matrix.dtype) + (matrix - matrix.detach())

    @torch.no_grad()
    def encoded(self, matrix: Tensor) -> Encoded:
        """Exactly what `forward` computes with."""
        codes = self.scheme.nearest(matrix.float(), self.qparams())
        return Encoded(self.scheme, codes, self.stored(), self.inputs).map(Tensor.cpu)

    @torch.no_grad()
    def step(self) -> float:
        """The typical distance between two levels."""
        if not isinstance(self.scheme, GridScheme):
            return 0.0
        scale = self.scheme.grid(self.qparams())[0]
        return float(scale.abs().mean() * self.levels.diff().median())
