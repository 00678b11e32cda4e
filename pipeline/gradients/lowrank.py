"""Compressors that send a matrix as the product of two thin ones."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.gradients.base import Compressor, Exchange, Packet, check_count, flat_values, kernel


@dataclass
class PowerSGD(Compressor):
    """Sends M ≈ P Q, with P [rows, rank] orthonormal. A tensor that would not shrink goes whole.

    As in Vogels et al. 2019 (arXiv:1905.13727), each call is one step of subspace iteration.
    """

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


@dataclass
class LowRank(Compressor):
    """Each rank's own two factors in 4 bits: about eight times PowerSGD's rank in the same bytes.

    Parts: the codes of the left factor, those of the right one, and a scale for each component.
    A vector goes whole.
    """

    rank: int = 16

    def __post_init__(self) -> None:
        check_count("rank", self.rank)

    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        if not (rank := self._rank(blank.shape)):
            return (values.clone(),)
        matrix = values.view(blank.shape[0], -1)
        left, dual = _rounded_basis(matrix, rank, blank.seed)
        # The right factor is fitted to the left as it will be decoded, and so takes up its error.
        right, scales = kernel("quantize_factor", dual @ matrix)
        return left.view(-1), right.view(-1), scales

    def decode(self, packet: Packet) -> Tensor:
        if len(packet.parts) == 1:
            return packet.parts[0].clone()
        rows = packet.shape[0]
        left, right = kernel("unpack_factors", *packet.parts, rows, packet.count // rows)
        return _product(left.T, right)

    def ladder(self, tensor: Tensor) -> list[tuple[int, float]]:
        """Bytes and estimated squared error at each rank up to this one, from one factorization.

        The first k components of a subspace iteration are those that rank k would find.
        """
        if not (rank := self._rank(tensor.shape)):
            return [(4 * tensor.numel(), 0.0)] * self.rank
        matrix = flat_values(tensor).view(len(tensor), -1)
        left, _ = _rounded_basis(matrix, rank, self._blank(tensor.shape, tensor.dtype).seed)
        basis = _orthonormal(kernel("factor_levels", left, len(matrix)).T)
        right, scales = kernel("quantize_factor", basis.T @ matrix)
        # With least-squares scales, what is sent is orthogonal to what is left.
        sent = kernel("factor_levels", right, matrix.shape[1]).double() * scales[:, None]
        energy = torch.linalg.vector_norm(matrix, dtype=torch.float64) ** 2
        errors = (energy - sent.square().sum(1).cumsum(0)).clamp(min=0).tolist()
        each = (left.nbytes + right.nbytes + scales.nbytes) // rank
        rungs = [(each * count, error) for count, error in enumerate(errors, 1)]
        return rungs + rungs[-1:] * (self.rank - rank)

    def _rank(self, shape: torch.Size) -> int:
        """At most half of the shorter side, where rounded directions stay independent."""
        return min(self.rank, shape[0] // 2, math.prod(shape[1:]) // 2) if len(shape) > 1 else 0


def _rounded_basis(matrix: Tensor, rank: int, seed: int) -> tuple[Tensor, Tensor]:
    """Two subspace iterations from noise.

    They keep no state, and train as well as two from the last step's factor, whose directions
    error feedback has just removed.
    """
    right = kernel("random_start", matrix, rank, seed)
    right = kernel("directions", right @ matrix.T) @ matrix
    return kernel("rounded_basis", right @ matrix.T)


def _orthonormal(columns: Tensor) -> Tensor:
    """Householder's QR, which unlike Gram-Schmidt survives columns that are zero or alike."""
    return torch.linalg.qr(columns).Q


def _product(left: Tensor, right: Tensor) -> Tensor:
    if len(right) > 4:
        return (left @ right).view(-1)
    return kernel("thin_product", left.contiguous(), right.contiguous()).view(-1)
