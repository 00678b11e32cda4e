"""ggml's IQ1, IQ2 and IQ3 types, in which one code stands for a vector of 8 or 4 weights."""

import functools
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from torch import Tensor

from bitkernels import codebooks
from bitkernels.codebooks import (
    EVEN_SIGNS,
    FREE_SIGNS,
    GROUP_SHIFT,
    LABEL_MASK,
    MAX_BLOCK,
    MAX_GROUP,
    SHIFT,
    SIGNS_AT,
    VECTOR_SHIFT,
    Codebook,
)
from pipeline.formats.ggml_blocks import SUPER_BLOCK, block_bytes, pack_blocks, unpack_blocks
from pipeline.formats.kernels import beside, by_layer, kernels_for
from pipeline.formats.schemes import (
    Arrays,
    Encoded,
    Layout,
    QParams,
    ScaledScheme,
    bracket,
    decoded_chunks,
)
from pipeline.support.placement import IN_MEMORY, Placement

_BITS = (np.arange(256)[:, None] >> np.arange(8)) & 1  # of each byte, from the lowest
_EVEN_BYTES = (np.arange(128) | _BITS[:128].sum(1) % 2 << 7).astype(np.uint8)  # by 7 of their bits


@dataclass(frozen=True)
class CodebookScheme(ScaledScheme):
    """Blocks of 256 whose vectors decode as `d * fraction * (2 * scales + 1) * point`.

    `d` is fp16 [rows, blocks] and `scales` is int8 [rows, groups]. The codes are int32, and name a
    point and its signs as `bitkernels.codebooks` describes.
    """

    name: str
    bits: int
    vector_length: int = field()  # without the default of `Scheme`
    signs: int  # which signs a code may have
    group: int  # weights that share a scale
    scale_count: int
    fraction: float
    spread: float  # see `Codebook`
    tries: int  # how many scales each group is rounded at
    headroom: float = 1.0  # of a block's largest scale, over the one that its widest group suggests
    run_length = MAX_GROUP

    def span(self, cols: int) -> int:
        return SUPER_BLOCK

    def grid(self, qparams: QParams) -> tuple[Tensor, Tensor]:
        scale = self.units(qparams["d"]) * (2 * qparams["scales"] + 1)
        return scale, torch.zeros_like(scale)

    def units(self, d: Tensor) -> Tensor:
        """Each group's smallest scale, float32 [rows, groups]."""
        return (self.fraction * d.float()).repeat_interleave(SUPER_BLOCK // self.group, dim=1)

    def fit_blocks(self, weight: Tensor) -> Tensor:
        """`d`, which is chosen before any group is rounded."""
        groups = weight.view(len(weight), -1, self.group)
        sizes = groups.square().square_().mean(-1).sqrt_().sqrt_()
        return self._d_for(self.headroom / self.spread * sizes)

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        if importance is not None:
            d = self.fit_blocks(weight)
            return {"d": d, "scales": self._round_plainly(weight, importance, d, None)[1]}
        peaks = weight.view(len(weight), -1, self.group).abs().amax(-1)
        needed = peaks / float(codebook(self).levels[-1])
        d = self._d_for(needed)
        numbers = ((needed / self.units(d)).nan_to_num(0) - 1) / 2
        return {"d": d, "scales": numbers.ceil().clamp(0, self.scale_count - 1).to(torch.int8)}

    def _d_for(self, scales: Tensor) -> Tensor:
        """The least `d` that reaches these scales [rows, groups]."""
        largest = scales.view(len(scales), -1, SUPER_BLOCK // self.group).amax(-1)
        return bracket(largest / (self.fraction * (2 * self.scale_count - 1)), torch.float16)[1]

    def nearest(self, weight: Tensor, qparams: QParams) -> Tensor:
        importance = weight.new_ones(weight.shape[1])
        return self._round_plainly(weight, importance, qparams["d"], qparams["scales"])[0]

    def _round_plainly(
        self, weight: Tensor, importance: Tensor, d: Tensor, scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The codes and scales without feedback."""
        layers, importance = by_layer(weight.detach(), importance)
        columns, units = layers.mT, self.units(d.detach()).unflatten(0, layers.shape[:2]).mT
        numbers = None if scales is None else scales.unflatten(0, layers.shape[:2]).mT
        carried = weight.new_zeros(len(layers), MAX_BLOCK, layers.shape[1])
        coupling, parts = weight.new_zeros(len(layers), MAX_BLOCK, MAX_BLOCK), []
        for start in range(0, weight.shape[1], MAX_BLOCK):
            block = slice(start, start + MAX_BLOCK)
            groups = slice(block.start // self.group, block.stop // self.group)
            given = None if numbers is None else numbers[:, groups]
            arguments = columns[:, block], carried, coupling, importance[:, block], units[:, groups]
            parts.append(self.round_block(*arguments, given)[:2])
        codes, chosen = (
            torch.cat(x, 1).mT.flatten(0, 1).contiguous() for x in zip(*parts, strict=True)
        )
        return codes, chosen

    def round_block(
        self,
        weight: Tensor,
        carried: Tensor,
        coupling: Tensor,
        pivots: Tensor,
        units: Tensor,
        scales: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, scales and errors of `with_numba.round_vectors`. No `scales`: a search."""
        (layers, block, rows), tries = weight.shape, self.tries if scales is None else 0
        numbers = weight.new_empty(units.shape, dtype=torch.int32)
        if scales is not None:
            numbers.copy_(scales)
        codes = numbers.new_empty(layers, block // self.vector_length, rows)
        errors = weight.new_empty(weight.shape)
        kernels_for(weight).round_vectors(
            codebook(self), weight, carried, coupling, pivots, units, tries, numbers, codes, errors
        )
        return codes, numbers.to(torch.int8), errors

    def points(self, codes: Tensor) -> Tensor:
        points = beside(codes, codebook(self).points)
        signs = beside(codes, 1 - 2 * _BITS[:, : self.vector_length].astype(np.float32))
        chosen = points.index_select(0, self._places(codes).flatten())
        signs = signs.index_select(0, codes.flatten() >> SIGNS_AT)
        signed = chosen.mul_(signs) if self.signs <= EVEN_SIGNS else chosen.add_(signs, alpha=SHIFT)
        return signed.view(len(codes), -1)

    def _places(self, codes: Tensor) -> Tensor:
        """Of the codes' points in the codebook."""
        indices = beside(codes, _indices(self))
        return indices.index_select(0, codes.flatten() & LABEL_MASK).view(codes.shape)

    def decode(self, codes: Tensor, qparams: QParams, placement: Placement = IN_MEMORY) -> Tensor:
        out = placement.empty(len(codes), codes.shape[1] * self.vector_length, device=codes.device)
        scales = self.group_scales(qparams)
        for rows in decoded_chunks(out):
            points = self.points(codes[rows]).view(*scales[rows].shape, -1)
            torch.mul(points, scales[rows, :, None], out=out[rows].view_as(points))
        return out

    def layout(self, rows: int, cols: int) -> Layout:
        return {"blocks": (torch.uint8, (rows * cols // SUPER_BLOCK, block_bytes(self.name)))}

    def to_arrays(self, encoded: Encoded) -> Arrays:
        codes = encoded.codes.reshape(-1, SUPER_BLOCK // self.vector_length)
        indices, signs = self._places(codes), (codes >> SIGNS_AT).byte()
        if self.vector_length == 4:
            signs = signs[:, ::2] | signs[:, 1::2] << 4
        if self.signs == GROUP_SHIFT:
            signs = signs[:, ::4]
        parts = {"low": (indices & 255).byte(), "high": (indices >> 8).byte()}
        for name, values in encoded.qparams.items():
            parts[name] = values.contiguous().view(torch.uint8).view(len(codes), -1)
        return {"blocks": pack_blocks(self.name, parts | {"signs": signs})}

    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded:
        parts = unpack_blocks(self.name, arrays["blocks"].numpy())
        indices, signs = parts["low"].astype(np.int32), parts["signs"]
        if "high" in parts:
            indices |= parts["high"].astype(np.int32) << 8
        if self.signs == EVEN_SIGNS:
            signs = _EVEN_BYTES[signs]
        elif self.signs != FREE_SIGNS:
            signs = np.repeat(255 * signs, indices.shape[1] // signs.shape[1], axis=1)
        if self.vector_length == 4:
            signs = np.stack([signs & 15, signs >> 4], -1).reshape(indices.shape)
        codes = codebook(self).labels[indices] | signs.astype(np.int32) << SIGNS_AT
        qparams = {
            name: torch.from_numpy(parts[name]).reshape(rows, -1).view(dtype)
            for name, dtype in (("d", torch.float16), ("scales", torch.int8))
        }
        return Encoded(self, torch.from_numpy(codes).view(rows, -1), qparams)


@functools.cache
def codebook(scheme: CodebookScheme) -> Codebook:
    quantizer = getattr(gguf.quants, scheme.name)
    quantizer.init_grid()
    points = quantizer.grid.reshape(-1, scheme.vector_length)
    return codebooks.arrange(points, scheme.signs, scheme.group, scheme.scale_count, scheme.spread)


@functools.cache
def _indices(scheme: CodebookScheme) -> np.ndarray:
    """Each point's place in the codebook, by its label."""
    labels, indices = codebook(scheme).labels, np.zeros(LABEL_MASK + 1, np.int32)
    indices[labels] = np.arange(len(labels))
    return indices


CODEBOOK_SCHEMES = (
    CodebookScheme("IQ1_S", 1, 8, GROUP_SHIFT, 32, 8, 1, spread=1.05, tries=2),
    CodebookScheme("IQ1_M", 1, 8, VECTOR_SHIFT, 16, 8, 1, spread=1.05, tries=3),
    CodebookScheme("IQ2_XXS", 2, 8, EVEN_SIGNS, 32, 16, 1 / 8, spread=29.0, tries=4),
    CodebookScheme("IQ2_XS", 2, 8, EVEN_SIGNS, 16, 16, 1 / 8, spread=29.0, tries=5),
    CodebookScheme("IQ2_S", 2, 8, FREE_SIGNS, 16, 16, 1 / 8, spread=29.0, tries=5),
    CodebookScheme("IQ3_XXS", 3, 4, EVEN_SIGNS, 32, 16, 1 / 4, spread=33.0, tries=5),
    CodebookScheme("IQ3_S", 3, 4, FREE_SIGNS, 32, 16, 1, spread=8.2, tries=5),
)
