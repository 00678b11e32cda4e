"""Compressors that send a few values."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from bitkernels.gradients_torch import mix
from pipeline.gradients.base import (
    Compressor,
    Exchange,
    Packet,
    cast,
    check_count,
    check_share,
    flat_values,
    kept,
    kernel,
)
from pipeline.support.errors import UserError


def _scatter(count: int, indices: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(count, dtype=torch.float32).index_copy_(0, indices, values.float())


@dataclass
class _Indexed(Compressor):
    """Parts: the indices, in the narrowest of 16, 32 and 64 bits, and their values."""

    half: bool = field(default=False, kw_only=True)  # values in bf16

    @abstractmethod
    def select(self, values: Tensor) -> Tensor: ...

    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        indices, count = self.select(values), len(values)
        width = torch.uint16 if count <= 2**16 else torch.int32 if count <= 2**31 else torch.int64
        chosen = values.index_select(0, indices)
        return indices.to(width), cast(chosen, torch.bfloat16) if self.half else chosen

    def decode(self, packet: Packet) -> Tensor:
        return _scatter(packet.count, packet.parts[0].long(), packet.parts[1])


@dataclass
class TopK(_Indexed):
    ratio: float = 0.01

    def __post_init__(self) -> None:
        check_share(self.ratio)

    def select(self, values: Tensor) -> Tensor:
        return kernel("select_largest", values, kept(self.ratio, len(values)))

    def ladder(self, tensor: Tensor, ratios: Sequence[float]) -> list[tuple[int, float]]:
        """Bytes and squared error at each of these ratios, up to its own, from one selection."""
        packet, values = self.compress(tensor), flat_values(tensor).double()
        exact, sent = values[packet.parts[0].long()], packet.parts[1].double()
        gains = (exact.square() - (exact - sent).square()).sort(descending=True).values
        errors, each = (values @ values - gains.cumsum(0)).clamp(min=0), packet.nbytes // len(sent)
        counts = [kept(ratio, len(values)) for ratio in ratios]
        return [(each * count, float(errors[count - 1])) for count in counts]


@dataclass
class Threshold(_Indexed):
    """The values whose magnitude is above the threshold."""

    varies = True
    threshold: float = 1e-3

    def __post_init__(self) -> None:
        if not self.threshold >= 0:
            raise UserError(f"threshold={self.threshold} is a magnitude: give 0 or more.")

    def select(self, values: Tensor) -> Tensor:
        return kernel("select_above", values, self.threshold)


@dataclass
class RandomK(Compressor):
    """One value from each of k equal stretches, drawn from a seed that the ranks share."""

    sums = True
    ratio: float = 0.01
    unbiased: bool = False  # multiply each value by the length of its stretch

    def __post_init__(self) -> None:
        check_share(self.ratio)

    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        return (values[self._draw(blank, values.device)[0]],)

    def decode(self, packet: Packet) -> Tensor:
        (values,) = packet.parts
        indices, lengths = self._draw(packet, values.device)
        return _scatter(packet.count, indices, values * lengths if self.unbiased else values)

    def contractive(self) -> Compressor:
        return replace(self, unbiased=False)

    def _draw(self, packet: Packet, device: torch.device) -> tuple[Tensor, Tensor]:
        stretches = torch.arange(kept(self.ratio, packet.count) + 1, device=device)
        edges = stretches * packet.count // (len(stretches) - 1)
        return edges[:-1] + mix(stretches[:-1], packet.seed) % edges.diff(), edges.diff()


@dataclass
class Sketch(Compressor):
    """A count sketch finds the heavy values, and a second round fetches them exactly.

    The method is that of Ivkin et al. 2019 (arXiv:1903.04488). Estimates alone can err by more
    than the gradient's own size.
    """

    sums = True
    ratio: float = 0.1  # cells of the sketch, as a share of the values
    rows: int = 5
    heavy: int | None = None  # values to recover; by default half of a row's cells

    def __post_init__(self) -> None:
        check_share(self.ratio)
        check_count("rows", self.rows)
        check_count("heavy", 1 if self.heavy is None else self.heavy)

    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        table = self._table(values, blank)
        return table, values[self._heavy(table, blank)]

    def decode(self, packet: Packet) -> Tensor:
        return _scatter(packet.count, self._heavy(packet.parts[0], packet), packet.parts[1])

    def exchange(self, values: Tensor, shape: torch.Size) -> Exchange:
        blank = self._blank(shape, torch.float32)
        indices = self._heavy((yield self._table(values, blank)), blank)
        mean = yield values[indices]
        return _scatter(len(values), indices, mean), _scatter(len(values), indices, values[indices])

    def _table(self, values: Tensor, blank: Packet) -> Tensor:
        width = kept(self.ratio / self.rows, len(values))
        return kernel("sketch", values, self.rows, width, blank.seed)

    def _heavy(self, table: Tensor, packet: Packet) -> Tensor:
        count = min(self.heavy or max(1, table.shape[1] // 2), packet.count)
        return kernel("select_largest", kernel("unsketch", table, packet.count, packet.seed), count)
