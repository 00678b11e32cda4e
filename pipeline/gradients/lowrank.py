"""PowerSGD (Vogels et al. 2019, arXiv:1905.13727): one step of subspace iteration a call."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.gradients.base import Compressor, Exchange, Packet, check_count


@dataclass
class PowerSGD(Compressor):
    """Sends M ≈ P Q, with P [rows, rank] orthonormal. A tensor that would not shrink goes whole."""

    sums = True
    rank: int = 2
    warm_start: bool = True

    def __post_init__(self) -> None:
        check_count("rank", self.rank)

    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        if not self._shrinks(blank.shape):
            return (values.clone(),)
        matrix = values.view(blank.shape[0], -1)
        left = _orthonormal(matrix @ self._start(matrix, blank).T)
        self.state["right"] = left.T @ matrix
        return left, self.state["right"]

    def decode(self, packet: Packet) -> Tensor:
        if len(packet.parts) == 1:
            return packet.parts[0].clone()
        return _product(*packet.parts)

    def exchange(self, values: Tensor, shape: torch.Size) -> Exchange:
        if not self._shrinks(shape):
            return (yield values), values
        matrix = values.view(shape[0], -1)
        start = self._start(matrix, self._blank(shape, torch.float32))
        left = _orthonormal((yield matrix @ start.T))
        own = left.T @ matrix
        self.state["right"] = (yield own).clone()
        return _product(left, self.state["right"]), _product(left, own)

    def state_bytes(self, shape: torch.Size) -> int:
        return 4 * self.rank * math.prod(shape[1:]) * self._shrinks(shape)

    def _shrinks(self, shape: torch.Size) -> bool:
        return len(shape) > 1 and self.rank * (shape[0] + math.prod(shape[1:])) < math.prod(shape)

    def _start(self, matrix: Tensor, blank: Packet) -> Tensor:
        """[rank, cols], with rows that peak at 1 so that tiny gradients do not underflow."""
        shape, last = (self.rank, matrix.shape[1]), self.state.get("right")
        if self.warm_start and last is not None and last.shape == shape:
            peak = last.abs().amax(1, keepdim=True)
            if peak.all():  # a zero gradient leaves no direction to start from
                return (last / peak).to(matrix.device)
        generator = torch.Generator().manual_seed(blank.seed)
        return torch.randn(shape, generator=generator).to(matrix.device)


def _orthonormal(columns: Tensor) -> Tensor:
    """Householder's QR, which unlike Gram-Schmidt survives columns that are zero or alike."""
    return torch.linalg.qr(columns).Q


def _product(left: Tensor, right: Tensor) -> Tensor:
    return (left * right if len(right) == 1 else left @ right).view(-1)
