"""Simulated quantization that can be trained: true rounding, with straight-through gradients."""

import torch
from torch import Tensor, nn

from pipeline.errors import UserError
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, Fields, FloatScheme, GridScheme, Scheme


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
    grid = isinstance(scheme, GridScheme)
    fields = scheme.fit(values, torch.ones(values.shape[1])) if grid else {}  # type: ignore[attr-defined]
    return Encoded(scheme, torch.zeros(0), fields)


class Simulated(nn.Module):
    """Rounds a matrix on a grid whose scales learn, as in LSQ (arXiv:1902.08153).

    Each floating-point field is its first value times a learned gain. Fields are rounded to
    their stored type on the way, so `encoded` gives exactly what `forward` computed with.
    """

    levels: Tensor

    def __init__(self, start: Encoded) -> None:
        super().__init__()
        self.scheme, self.inputs = start.scheme, start.inputs
        self._types = {name: field.dtype for name, field in start.fields.items()}
        self.log_gains = nn.ParameterDict()
        if not isinstance(self.scheme, GridScheme):
            return
        self.register_buffer("levels", torch.tensor(self.scheme.levels), persistent=False)
        for name, field in start.fields.items():
            self.register_buffer(name, field.float() if field.is_floating_point() else field)
            if field.is_floating_point():
                shape = (1, 1) if self.scheme.shares_range else field.shape
                self.log_gains[name] = nn.Parameter(torch.zeros(shape))

    def forward(self, matrix: Tensor) -> Tensor:
        if isinstance(self.scheme, FloatScheme):
            rounded = self.scheme.cast(matrix.detach()).float()
        else:
            units, scale, offset = self._units(matrix.detach().float())
            inside = units.clamp(self.levels[0], self.levels[-1])
            levels = self.levels[self._codes(units)] + (inside - inside.detach())
            rounded = (levels * scale + offset).view_as(matrix)
        return rounded.to(matrix.dtype) + (matrix - matrix.detach())

    @torch.no_grad()
    def encoded(self, matrix: Tensor) -> Encoded:
        scheme = self.scheme
        if isinstance(scheme, FloatScheme):
            return Encoded(scheme, scheme.cast(matrix).cpu().clone(), {})
        assert isinstance(scheme, GridScheme)
        codes = self._codes(self._units(matrix.float())[0]).view_as(matrix).to(scheme.code_type)
        fields = {k: field.to(self._types[k]).cpu() for k, field in self._fields().items()}
        return Encoded(scheme, codes.cpu(), fields, self.inputs)

    @torch.no_grad()
    def step(self) -> float:
        """The typical distance between two levels."""
        if not isinstance(self.scheme, GridScheme):
            return 0.0
        scale = self.scheme.grid(self._fields())[0]
        return float(scale.abs().mean() * self.levels.diff().median())

    def _fields(self) -> Fields:
        fields = {name: self.get_buffer(name) for name in self._types}
        for name, log_gain in self.log_gains.items():
            value, largest = fields[name] * log_gain.exp(), torch.finfo(self._types[name]).max
            stored = value.detach().clamp(-largest, largest).to(self._types[name]).float()
            fields[name] = stored + (value - value.detach())
        return fields

    def _units(self, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The values in units of the grid, [rows, groups, span], and its scale and offset."""
        assert isinstance(self.scheme, GridScheme)
        scale, offset = (side[..., None] for side in self.scheme.grid(self._fields()))
        divisor = scale.where(scale.abs() > 1e-18, torch.inf)  # its square must not underflow
        return (matrix.reshape(*scale.shape[:2], -1) - offset) / divisor, scale, offset

    def _codes(self, units: Tensor) -> Tensor:
        first, last = float(self.levels[0]), len(self.levels) - 1
        if self.levels[-1] - first == last:
            return (units.detach().round() - first).clamp(0, last).long()
        return torch.bucketize(
            units.detach().contiguous(), (self.levels[1:] + self.levels[:-1]) / 2
        )
