"""Any encoded matrix as exactly `size_bytes` bytes: its codes, its fields, a static input scale."""

import math

import numpy as np
import torch
from torch import Tensor

from bitkernels.packing import pack_trits, pack_words, unpack_trits, unpack_words
from pipeline.errors import UserError
from pipeline.formats.ggml import BlockScheme
from pipeline.formats.ggml_blocks import pack_blocks, unpack_blocks
from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.integer import GroupedScheme, IntScheme
from pipeline.formats.lowbit import BinaryScheme, TernaryScheme
from pipeline.formats.schemes import Encoded, FloatScheme, Scheme


def to_blob(encoded: Encoded) -> Tensor:
    """Flat uint8."""
    scheme = encoded.scheme
    if isinstance(scheme, BlockScheme):
        parts = [torch.from_numpy(pack_blocks(encoded))]
    elif isinstance(scheme, GroupedScheme):
        parts = _grouped_parts(encoded, scheme)
    else:
        parts = [encoded.codes]
    if encoded.inputs and encoded.inputs.format.static:
        parts.append(torch.tensor([encoded.inputs.scale], dtype=torch.bfloat16))
    return torch.cat([part.flatten().contiguous().view(torch.uint8) for part in parts])


def from_blob(blob: Tensor, whole: Scheme, rows: int, cols: int) -> Encoded:
    if (
        blob.dtype != torch.uint8
        or not whole.fits(cols)
        or blob.shape != (whole.size_bytes(rows, cols),)
    ):
        raise UserError(f"The stored bytes are not a {rows} x {cols} matrix in {whole.name}.")
    scheme, reader = whole.weights, _Reader(blob)
    if isinstance(scheme, BlockScheme):
        raw = reader.take(torch.uint8, rows, scheme.size_bytes(1, cols))
        found = unpack_blocks(raw.numpy(), scheme)
    elif isinstance(scheme, GroupedScheme):
        found = _read_grouped(reader, scheme, rows, cols)
    else:
        assert isinstance(scheme, FloatScheme)
        found = Encoded(scheme, reader.take(scheme.dtype, rows, cols), {})
    inputs = None
    if form := whole.activations:
        inputs = InputQuantizer(
            form, float(reader.take(torch.bfloat16, 1)) if form.static else None
        )
    return Encoded(scheme, found.codes, found.fields, inputs)


class _Reader:
    def __init__(self, blob: Tensor) -> None:
        self._rest = blob

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        part, self._rest = self._rest[:size], self._rest[size:]
        return part.clone().view(dtype).view(shape)  # a copy is aligned

    def codes(self, bits: int, rows: int, cols: int) -> Tensor:
        words = self.take(torch.int32, rows, math.ceil(cols * bits / 32))
        return torch.from_numpy(unpack_words(words.numpy(), bits, cols))


def packed_words(codes: Tensor, bits: int) -> Tensor:
    return torch.from_numpy(pack_words(codes.contiguous().numpy(), bits))


def _in_trits(scheme: Scheme) -> bool:
    return isinstance(scheme, TernaryScheme) and scheme.dense


def _float_fields(scheme: Scheme) -> list[str]:
    return ["scale", *["centre"] * (isinstance(scheme, BinaryScheme) and not scheme.symmetric)]


def _grouped_parts(encoded: Encoded, scheme: GroupedScheme) -> list[Tensor]:
    if _in_trits(scheme):
        flat = np.pad(encoded.codes.flatten().numpy(), (0, -encoded.codes.numel() % 5))
        parts = [torch.from_numpy(pack_trits(flat[None], 5, 1))]
    else:
        parts = [packed_words(encoded.codes, scheme.bits)]
    kept = slice(1 if scheme.shares_range else None)
    parts += [encoded.fields[name][kept] for name in _float_fields(scheme)]
    if (zero := encoded.fields.get("zero")) is not None:
        lone = zero[0].to(torch.uint8 if scheme.bits <= 8 else torch.uint16)
        parts.append(lone if scheme.shares_range else packed_words(zero.T, scheme.bits))
    return parts


def _read_grouped(reader: _Reader, scheme: GroupedScheme, rows: int, cols: int) -> Encoded:
    if _in_trits(scheme):
        trits = unpack_trits(reader.take(torch.uint8, 1, math.ceil(rows * cols / 5)).numpy(), 5, 1)
        codes = torch.from_numpy(trits)[0, : rows * cols].view(rows, cols)
    else:
        codes = reader.codes(scheme.bits, rows, cols).clamp_(max=len(scheme.levels) - 1)
    shape = (1, 1) if scheme.shares_range else (rows, cols // scheme.span(cols))
    fields = {name: reader.take(torch.bfloat16, *shape) for name in _float_fields(scheme)}
    if isinstance(scheme, IntScheme) and not scheme.symmetric:
        if scheme.shares_range:
            lone = reader.take(torch.uint8 if scheme.bits <= 8 else torch.uint16, 1, 1)
            fields["zero"] = lone.to(scheme.code_type)
        else:
            fields["zero"] = reader.codes(scheme.bits, shape[1], rows).T
    return Encoded(scheme, codes, {k: v.expand(rows, -1).contiguous() for k, v in fields.items()})
