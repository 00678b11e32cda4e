"""Error feedback: what a step leaves unsent is added to the next."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.gradients.base import Compressor, Exchange, Packet, kernel
from pipeline.support.errors import UserError


@dataclass
class ErrorFeedback(Compressor):
    inner: Compressor
    dtype: torch.dtype = torch.float32  # of the residual

    def __post_init__(self) -> None:
        self.inner = self.inner.contractive()

    @property
    def residual(self) -> Tensor | None:
        return self.state.get("residual")

    def corrected(self, values: Tensor, shape: torch.Size) -> Tensor:
        """Flat `values` plus the residual, in new memory."""
        return self._carried(values, shape) + values

    def _carried(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The flat residual in float32 beside `values`: its own memory, if it is that already."""
        if self.residual is None:
            return torch.zeros_like(values)
        if self.residual.shape != shape:
            raise UserError(
                f"The residual has shape {tuple(self.residual.shape)} and this gradient "
                f"{tuple(shape)}. Make one compressor for each tensor."
            )
        return self.residual.view(-1).to(values)

    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        total = self.corrected(values, blank.shape)
        parts = self.inner.encode(total, blank)
        self._keep(total - self.inner.decode(replace(blank, parts=parts)), blank.shape)
        return parts

    def decode(self, packet: Packet) -> Tensor:
        return self.inner.decode(packet)

    def exchange(self, values: Tensor, shape: torch.Size) -> Exchange:
        total = self.corrected(values, shape)
        mean, own = yield from self.inner.exchange(total, shape)
        self._keep(torch.zeros_like(total) if own is total else total.sub_(own), shape)
        return mean, own

    def average(self, values: Tensor, shape: torch.Size) -> Exchange:
        mean, own = yield from self.inner.exchange(values.add_(self._carried(values, shape)), shape)
        residual = self._carried(values, shape)  # again, so that no widened copy waits on the wire
        error = kernel("settle", residual, values, own)  # the step's error is the residual's change
        self._keep(residual, shape)
        return mean, error

    def state_bytes(self, shape: torch.Size) -> int:
        return self.dtype.itemsize * math.prod(shape) + self.inner.state_bytes(shape)

    def _blank(self, shape: torch.Size, dtype: torch.dtype) -> Packet:
        return self.inner._blank(shape, dtype)

    def _keep(self, residual: Tensor, shape: torch.Size) -> None:
        self.state["residual"] = residual.view(shape).to(self.dtype)
