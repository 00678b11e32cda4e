"""The interface of a compressor, and what it sends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bitkernels import factors, factors_torch, gradients, gradients_torch
from pipeline.support.errors import UserError

# One tensor's part in a step. It yields a float32 tensor to get the ranks' mean of it, or a tuple
# of tensors to get every rank's tuple. It returns the mean gradient and this rank's own share of
# it, which is what error feedback subtracts. Both are flat float32.
Exchange = Generator[Tensor | tuple[Tensor, ...], Any, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Packet:
    """`parts` go on the wire. Every rank knows the rest without being told."""

    parts: tuple[Tensor, ...]
    shape: torch.Size
    dtype: torch.dtype
    seed: int = 0

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass
class Compressor(ABC):
    """Use one for each tensor: warm starts and residuals belong to the tensor that made them."""

    sums: ClassVar[bool] = False  # whether ranks can add their packets without decoding them
    varies: ClassVar[bool] = False  # whether a packet's size depends on the values

    seed: int = field(default=0, kw_only=True, repr=False)
    calls: int = field(default=0, init=False, repr=False, compare=False)
    state: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def compress(self, tensor: Tensor) -> Packet:
        values = flat_values(tensor)
        check_finite(values)
        packet = self._blank(tensor.shape, tensor.dtype)
        return replace(packet, parts=self.encode(values, packet)) if len(values) else packet

    def decompress(self, packet: Packet) -> Tensor:
        values = self.decode(packet) if packet.count else torch.zeros(0)
        return cast(values, packet.dtype).view(packet.shape)

    @abstractmethod
    def encode(self, values: Tensor, blank: Packet) -> tuple[Tensor, ...]:
        """The parts for flat, finite float32 `values`, which it leaves unchanged."""

    @abstractmethod
    def decode(self, packet: Packet) -> Tensor:
        """Flat float32 values, in memory of their own."""

    def exchange(self, values: Tensor, shape: torch.Size) -> Exchange:
        blank = self._blank(shape, torch.float32)
        parts = self.encode(values, blank)
        answer = yield parts[0] if self.sums else parts
        own = self.decode(replace(blank, parts=parts))  # only now: all tensors wait at the yield
        if self.sums:
            return self.decode(replace(blank, parts=(answer,))), own
        # In the ranks' order, so that all get the same bits.
        shares = (own if x is parts else self.decode(replace(blank, parts=x)) for x in answer)
        mean = next(shares)
        for count, share in enumerate(shares, 2):
            mean = mean.lerp(share, 1 / count)
        return mean if len(answer) > 1 else own.clone(), own

    def average(self, values: Tensor, shape: torch.Size) -> Exchange:
        """An exchange that uses `values` as scratch. It returns the mean and the squared error.

        No exchange changes its `state` before its first answer, so a step can still be dropped.
        """
        mean, own = yield from self.exchange(values, shape)
        return mean, (values.sub_(own) @ values).double()

    def contractive(self) -> "Compressor":
        """A variant whose error is smaller than its input. Error feedback diverges without it."""
        return self

    def state_bytes(self, shape: torch.Size) -> int:
        """What it keeps between steps for a tensor of this shape."""
        return 0

    def _blank(self, shape: torch.Size, dtype: torch.dtype) -> Packet:
        self.calls += 1
        return Packet((), shape, dtype, gradients_torch.mix(self.calls, self.seed & 0xFFFFFFFF))


def flat_values(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.is_sparse:
        kind = f"{tensor.layout} {tensor.dtype}" if isinstance(tensor, Tensor) else type(tensor)
        raise UserError(f"A gradient must be a dense floating-point tensor, not {kind}.")
    return tensor.detach().float().contiguous().view(-1)


def is_finite(tensor: Tensor) -> bool:
    # The sum is one quick pass. It can overflow where no value does, so failure is checked again.
    return bool(tensor.sum().isfinite()) or bool(tensor.isfinite().all())


def check_finite(values: Tensor) -> None:
    if not is_finite(values):
        raise UserError("The gradient holds NaN or inf. Skip this step, as a loss scaler does.")


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """An estimate or a residual can pass a narrow type's range where no input did."""
    if dtype.itemsize >= 4:
        return values.to(dtype)
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def kernel(name: str, first: Tensor, *rest: Any) -> Any:
    """Call numba's kernel for tensors on the CPU, and its torch twin for any other."""
    own, twin = (factors, factors_torch) if hasattr(factors, name) else (gradients, gradients_torch)
    if not first.is_cpu:
        return getattr(twin, name)(first, *rest)
    arrays = [x.numpy() if isinstance(x, Tensor) else x for x in (first, *rest)]
    result = getattr(own, name)(*arrays)
    if isinstance(result, np.ndarray):
        return torch.from_numpy(result)
    return tuple(map(torch.from_numpy, result))


def check_share(ratio: float) -> None:
    if not 0 < ratio <= 1:
        raise UserError(f"ratio={ratio} is the share that is kept: give one above 0 and up to 1.")


def check_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, int) or value < least:
        raise UserError(f"{name}={value!r} must be a whole number of at least {least}.")


def kept(ratio: float, count: int) -> int:
    return max(1, round(ratio * count))
