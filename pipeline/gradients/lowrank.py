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
        left = _directions(matrix, self._start(matrix, blank))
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
        left = _orthonormal((yield start @ matrix.T).T)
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
        return _noise(shape, blank.seed, matrix.device)


@dataclass
class LowRank(Compressor):
    """Each rank's own two factors in 4 bits: about eight times PowerSGD's rank in the same bytes.

    Parts: the codes of the factor along the matrix's shorter side, those of the other, and a scale
    for each component. A vector goes whole.
    """

    rank: int = 16

    def __post_init__(self) -> None:
        check_count("rank", self.rank)

    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        if not (rank := self._rank(blank.shape)):
            return (values.clone(),)
        codes, root, projected = _basis(_wide(values, blank.shape), rank, blank.seed)
        # The second factor is fitted to the first as it will be decoded, and takes up its error.
        fitted = torch.linalg.solve_triangular(root.T, projected, upper=True)
        others, scales = kernel("quantize_factor", fitted.contiguous())
        return codes.view(-1), others.view(-1), scales

    def decode(self, packet: Packet) -> Tensor:
        if len(packet.parts) == 1:
            return packet.parts[0].clone()
        (codes, others, scales), (rows, cols) = packet.parts, _sides(packet.shape)
        short = kernel("factor_levels", codes.view(len(scales), -1), min(rows, cols))
        long = kernel("factor_levels", others.view(len(scales), -1), max(rows, cols))
        short *= scales[:, None]
        return _product(short.T, long) if rows <= cols else _product(long.T, short)

    def ladder(self, tensor: Tensor) -> list[tuple[int, float]]:
        """Bytes and estimated squared error at each rank up to this one, from one factorization.

        The first k components of a subspace iteration are those that rank k would find.
        """
        if not (rank := self._rank(tensor.shape)):
            return [(4 * tensor.numel(), 0.0)] * self.rank
        matrix = _wide(flat_values(tensor), tensor.shape)
        _, _, projected = _basis(matrix, rank, self._blank(tensor.shape, tensor.dtype).seed)
        codes, scales = kernel("quantize_factor", projected.contiguous())
        # With least-squares scales, what is sent is orthogonal to what is left.
        sent = kernel("factor_levels", codes, matrix.shape[1]).double() * scales[:, None]
        energy = torch.linalg.vector_norm(matrix, dtype=torch.float64) ** 2
        errors = (energy - sent.square().sum(1).cumsum(0)).clamp(min=0).tolist()
        each = sum((side + 1) // 2 for side in matrix.shape) + 4
        rungs = [(each * (index + 1), error) for index, error in enumerate(errors)]
        return rungs + rungs[-1:] * (self.rank - rank)

    def _rank(self, shape: torch.Size) -> int:
        """At most half of the shorter side, where rounded directions stay independent."""
        return min(self.rank, min(_sides(shape)) // 2) if len(shape) > 1 else 0


def _sides(shape: torch.Size) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def _wide(values: Tensor, shape: torch.Size) -> Tensor:
    rows, cols = _sides(shape)
    return values.view(rows, cols) if rows <= cols else values.view(rows, cols).T


def _basis(matrix: Tensor, rank: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes of the leading directions B [rank, rows]; L, with L Lᵀ = B Bᵀ; and L⁻¹ B M.

    Two iterations from noise train as well as two from the last step's factor, whose directions
    error feedback has just removed, and they keep no state.
    """
    right = _noise((rank, matrix.shape[1]), seed, matrix.device)
    right = _directions(matrix, right).T @ matrix
    right /= right[0].abs().amax().clamp_(min=1e-37)  # the square of a gradient can underflow
    codes, _ = kernel("quantize_factor", _directions(matrix, right).T.contiguous())
    basis = kernel("factor_levels", codes, len(matrix))
    gram = basis @ basis.T
    gram.diagonal().mul_(1 + 1e-5)
    root = torch.linalg.cholesky_ex(gram).L
    return codes, root, torch.linalg.solve_triangular(root, basis, upper=False) @ matrix


def _directions(matrix: Tensor, right: Tensor) -> Tensor:
    return _orthonormal((right @ matrix.T).T)  # twice as quick on a CPU as `matrix @ right.T`


def _noise(shape: tuple[int, int], seed: int, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def _orthonormal(columns: Tensor) -> Tensor:
    """Householder's QR, which unlike Gram-Schmidt survives columns that are zero or alike."""
    return torch.linalg.qr(columns).Q


def _product(left: Tensor, right: Tensor) -> Tensor:
    if len(right) > 4:
        return (left @ right).view(-1)
    return kernel("thin_product", left.contiguous(), right.contiguous()).view(-1)
