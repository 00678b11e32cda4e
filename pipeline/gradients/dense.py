"""Compressors that send every value."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.gradients.base import Compressor, Exchange, Packet, check_count, kernel
from pipeline.support.errors import UserError


@dataclass
class Uncompressed(Compressor):
    sums = True

    def compress(self, tensor: Tensor) -> Packet:
        return replace(super().compress(tensor), parts=(tensor.detach().flatten().clone(),))

    def decompress(self, packet: Packet) -> Tensor:
        return packet.parts[0].view(packet.shape).clone()

    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        return (values,)

    def decode(self, packet: Packet) -> Tensor:
        return packet.parts[0].to(torch.float32, copy=True)

    def exchange(self, values: Tensor, shape: torch.Size) -> Exchange:
        return (yield values), values


@dataclass
class Quantized(Compressor):
    """Codes of 8, 4, 2 or 1 bits, and a float32 scale for each block."""

    bits: int = 8
    block: int = 256
    stochastic: bool = False  # unbiased, unless `refit`
    refit: bool | None = None  # least-squares scales; by default for nearest rounding to 1 or 2

    def __post_init__(self) -> None:
        if self.bits not in (1, 2, 4, 8):
            raise UserError(f"bits={self.bits} does not fill a byte. Choose 8, 4, 2 or 1.")
        check_count("block", self.block)

    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        refit = self.bits <= 2 and not self.stochastic if self.refit is None else self.refit
        seed = blank.seed if self.stochastic else -1
        return kernel("quantize_blocks", values, self.bits, self.block, seed, refit)

    def decode(self, packet: Packet) -> Tensor:
        codes, scales = packet.parts
        return kernel("dequantize_blocks", codes, scales, self.bits, self.block, packet.count)

    def contractive(self) -> Compressor:
        return replace(self, refit=True)
