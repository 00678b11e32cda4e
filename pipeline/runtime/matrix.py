"""An encoded matrix, repacked once for the kernels."""

from functools import cached_property
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from bitkernels import products, tiles
from bitkernels.tiles import BLOCK, ROWS, Format, Kind, Mode
from bitkernels.vectors import current_path
from pipeline.algorithms import devices
from pipeline.formats.schemes import Encoded, GridScheme
from pipeline.support.errors import UserError

_MANY_TOKENS, _NARROW_BITS = 48, 4
_DENSE = {torch.bfloat16: Kind.BF16, torch.float16: Kind.F16, torch.float32: Kind.F32}


def threads() -> int:
    """torch's setting, which is the one that users know. Starting numba's threads resets it."""
    count = torch.get_num_threads()
    if not _started:
        _started.append(numba.get_num_threads())
        torch.set_num_threads(count)
    return min(count, _started[0])


_started: list[int] = []


def stays_packed(encoded: Encoded) -> bool:
    """Whether the kernels take the format. Any other is expanded to float32."""
    if not isinstance(scheme := encoded.scheme, GridScheme):
        return scheme.is_float
    levels, groups = scheme.levels, scheme.grid(encoded.qparams)[0].shape[1]
    even = levels[-1] - levels[0] == len(levels) - 1 or tuple(levels) == tiles.TABLE
    return even and scheme.bits <= 8 and (groups == 1 or encoded.codes.shape[1] // groups % 16 == 0)


class PackedMatrix:
    def __init__(self, encoded: Encoded, bias: Tensor | None = None) -> None:
        self.rows, self.cols = encoded.shape
        self.blocks = self.span = -(-self.cols // BLOCK)
        self.scales, self.twice_zero = np.zeros(0, np.float16), 0
        self.row_scales = products.padded(np.ones(self.rows, np.float32), ROWS)
        biases = torch.zeros(self.rows) if bias is None else bias.detach().float().cpu()
        self.bias = products.padded(biases.numpy().copy(), ROWS)
        if not stays_packed(encoded):
            self._pack_floats(encoded.decode())
        elif isinstance(encoded.scheme, GridScheme):
            self._pack_grid(encoded, encoded.scheme)
        else:
            self._pack_floats(encoded.codes)
        self._descriptors: dict[tuple[str, Mode], np.ndarray] = {}

    def _pack_floats(self, values: Tensor) -> None:
        self.format = Format(_DENSE[values.dtype], 8 * values.itemsize)
        raw = values.contiguous().view(torch.int16 if values.itemsize == 2 else torch.int32)
        self.codes = products.tile_values(products.padded(raw.numpy(), 1, BLOCK))

    def _pack_grid(self, encoded: Encoded, scheme: GridScheme) -> None:
        scale, offset = scheme.grid(encoded.qparams)
        first, width = float(scheme.levels[0]), self.cols // scale.shape[1]
        # A power of two for each row brings its scales into fp16's range without rounding them.
        peak = torch.maximum(scale.abs(), offset.abs()).amax(1, keepdim=True)
        row_scale = 2.0 ** (peak.clamp(min=1e-30).log2().ceil() - 14)
        if scale.shape[1] == 1:  # then the row can carry all of a scale's digits
            row_scale *= (2 * scale.float().frexp().mantissa).abs().clamp(min=1)
        values = [scale / row_scale]
        if "zero" in encoded.qparams:
            kind, values = Kind.ZERO_POINT, [*values, encoded.qparams["zero"].float()]
        elif first == 0 and not torch.equal(2 * offset, -scale):
            kind, values = Kind.OFFSET, [*values, offset / row_scale]
        elif tuple(scheme.levels) == tiles.TABLE:
            kind, self.twice_zero = Kind.TABLE, 256
        else:
            kind, self.twice_zero = Kind.SYMMETRIC, int(-2 * first) or 1  # binary's zero is a half
        grid, split = torch.stack(values, -1).half(), scale.shape[1] > 1 and width % BLOCK != 0
        if split:
            grid = grid.repeat_interleave(width // 16, 1)
        self.span = 1 if split else -(-width // BLOCK)
        self.format = Format(kind, scheme.bits, split)
        whole = products.padded(grid.numpy(), 1, 1 + split, 1).reshape(self.rows, -1)
        self.scales = products.tile_values(whole)
        self.row_scales = products.padded(row_scale[:, 0].numpy(), ROWS)
        self.codes = products.tile_codes(encoded.codes.numpy(), scheme.bits)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.codes, self.scales, self.row_scales, self.bias))

    @property
    def dense(self) -> bool:
        return self.format.kind >= Kind.BF16

    @property
    def _prefers_integers(self) -> bool:
        """Without VNNI, byte products of wide codes are slower than float ones."""
        narrow = self.format.bits <= _NARROW_BITS and self.format.kind != Kind.TABLE
        return not self.dense and {"vnni": True, "avx2": narrow}.get(current_path(), False)

    def descriptor(self, mode: Mode) -> np.ndarray:
        key = (current_path(), Mode.FLOAT if self.dense and mode == Mode.INT8 else mode)
        if key not in self._descriptors:
            arrays = (self.codes, self.scales, self.row_scales, self.bias)
            shape = (len(self.codes), self.blocks, self.span, self.twice_zero)
            fields = (tiles.kernel(*key, self.format).address, *(x.ctypes.data for x in arrays))
            self._descriptors[key] = np.array([*fields, *shape], np.int64)
        return self._descriptors[key]

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not point into this one's memory."""
        return {k: v for k, v in vars(self).items() if k != "_on_gpu"} | {"_descriptors": {}}

    def multiply(self, x: Tensor, int8: bool = True) -> Tensor:
        """`x` [..., cols] times the transposed matrix, plus the bias, in the type of `x`."""
        if x.shape[-1] != self.cols:
            raise UserError(f"The input has width {x.shape[-1]}, and the layer takes {self.cols}.")
        if x.is_cuda:
            return self._multiply_on_gpu(x, int8)
        values = (x if x.dtype == torch.float32 else x.float()).detach().numpy()
        values = np.ascontiguousarray(values.reshape(-1, self.cols))
        if self.cols % BLOCK:
            values = products.padded(values, 1, BLOCK)
        if len(values) >= _MANY_TOKENS and not (int8 and self._prefers_integers):
            dense = tiles.kernel(current_path(), Mode.FLOAT, Format(Kind.F32, 32)).address
            out = products.multiply_decoded(self.descriptor(Mode.DECODE), dense, values, threads())
        else:
            descriptor = self.descriptor(Mode.INT8 if int8 else Mode.FLOAT)
            out = products.multiply(descriptor, values, int8 and not self.dense, threads())
        out = np.ascontiguousarray(out[:, : self.rows]).reshape(*x.shape[:-1], self.rows)
        return torch.from_numpy(out).to(x.dtype)

    def multiply_integers(self, codes: Tensor) -> Tensor:
        """int8 [tokens, cols] of at least -127, as they are. With scales of 1 it is exact."""
        values = np.ascontiguousarray(products.padded(codes.numpy(), 1, BLOCK))
        halves = values.reshape(len(values), -1, 2, 16).sum(-1, dtype=np.float32)
        whole = halves.sum(-1, keepdims=True)
        firsts = (
            values.reshape(len(values), -1, BLOCK),
            np.concatenate([np.ones_like(whole), whole, halves], -1),
        )
        both = [np.concatenate([a, 0 * a], -1).reshape(len(values), -1) for a in firsts]
        x = values.astype(np.float32)
        out = products.multiply_codes(self.descriptor(Mode.INT8), x, *both, threads())
        return torch.from_numpy(out[:, : self.rows])

    def take(self, rows: Tensor) -> Tensor:
        """Those rows, in float32."""
        flat = np.array(rows.cpu().numpy(), np.int64).reshape(-1)
        if len(flat) and not (flat.min() >= 0 and flat.max() < self.rows):
            raise IndexError(f"an index is outside the table's {self.rows} rows")
        out = np.empty((len(flat), self.cols), np.float32)
        products.gather_rows(self.descriptor(Mode.DECODE), flat, out)
        return torch.from_numpy(out).view(*rows.shape, self.cols).to(rows.device)

    def decode(self) -> Tensor:
        return self.take(torch.arange(self.rows))

    def cuda_arguments(self) -> tuple[Any, ...]:
        """Those of `bitkernels.cuda.multiply` that describe the matrix."""
        scales = self.scales.reshape(len(self.scales), -1, self.format.scale_bytes // 32, ROWS)
        arrays = (self.codes, scales.astype(np.float32), self.row_scales, self.bias)
        return *arrays, int(self.format.kind), self.twice_zero / 2

    @cached_property
    def _on_gpu(self) -> dict[torch.device, list[Any]]:
        return {}

    def _copied_to(self, device: torch.device) -> list[Any]:
        if device not in self._on_gpu:
            found = (
                (self.decode().numpy(), self.bias[: self.rows])
                if self.dense
                else self.cuda_arguments()
            )
            self._on_gpu[device] = [
                torch.from_numpy(x).to(device) if isinstance(x, np.ndarray) else x for x in found
            ]
        return self._on_gpu[device]

    def _multiply_on_gpu(self, x: Tensor, int8: bool) -> Tensor:
        if self.dense:
            return torch.nn.functional.linear(x.float(), *self._copied_to(x.device)).to(x.dtype)
        if problem := devices.kernel_problem(x.device):
            raise UserError(f"Packed layers cannot run on the GPU. {problem}")
        from bitkernels import cuda

        flat = x.detach().float().reshape(-1, self.cols)
        values = torch.nn.functional.pad(flat, (0, -self.cols % BLOCK)).contiguous()
        out = values.new_empty(len(values), self.rows)
        if int8:
            devices.launch(cuda.quantize_blocks, len(values), values, values)
        devices.launch(cuda.multiply, out.numel(), *self._copied_to(x.device), values, out)
        return out.view(*x.shape[:-1], self.rows).to(x.dtype)
