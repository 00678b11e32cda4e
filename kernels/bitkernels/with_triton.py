"""The kernels of `with_numba` in Triton. Each is one launch for all layers, on torch's stream.

Arguments in capitals are constants of the compiled kernel. See `bitkernels.rounding` for
the method of the range search, which is followed step by step.
"""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from bitkernels import rounding
from bitkernels.codebooks_triton import round_vectors as round_vectors
from bitkernels.launching import launch, layered, on_device

_SIGNED, _ZERO_POINT = tl.constexpr(rounding.SIGNED), tl.constexpr(rounding.ZERO_POINT)
_OFFSET, _TINY = tl.constexpr(rounding.OFFSET), tl.constexpr(float(rounding.TINY))
_COARSE, _FINE = tl.constexpr(rounding.COARSE_STEPS), tl.constexpr(rounding.FINE_STEPS)
_TILE_VALUES, _WIDEST_CHUNK, _ROWS, _OUTPUTS = 2048, 256, 32, 256


def _levels(levels: np.ndarray, like: Tensor) -> dict[str, Any]:
    """The arguments that describe them. A table is searched in HALVINGS steps."""
    first, last, count = float(levels[0]), float(levels[-1]), len(levels)
    halvings = 0 if last - first == count - 1 else (count - 1).bit_length()
    table = on_device(levels, like) if halvings else like
    return {"levels": table, "first": first, "last": last, "count": count, "HALVINGS": halvings}


def _groups(weight: Tensor, importance: Tensor, group: int) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and the arguments for kernels that take TILE groups, CHUNK columns at a time."""
    (_, rows, cols), total = weight.shape, weight.numel() // group
    chunk = min(triton.next_power_of_2(group), _WIDEST_CHUNK)
    tensors = {"weight": weight.contiguous(), "importance": importance.contiguous()}
    sizes = {"total": total, "rows": rows, "groups": cols // group, "group": group}
    tile = _TILE_VALUES // chunk
    return (triton.cdiv(total, tile),), tensors | sizes | {"TILE": tile, "CHUNK": chunk}


@triton.jit
def _rint(x):
    """Ties go to even. Adding 1.5 * 2**23 leaves no bits for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _inverse(scale):
    usable = tl.abs(scale) > _TINY
    return tl.where(usable, 1 / tl.where(usable, scale, 1.0), 0.0)


@triton.jit
def _nearest(units, levels, first, last, count, HALVINGS: tl.constexpr):
    """The place of each one's nearest level, and that level."""
    if HALVINGS == 0:
        level = _rint(tl.minimum(tl.maximum(units, first), last))
        place = (level - first).to(tl.int32)
    else:
        place = tl.zeros(units.shape, tl.int32)
        for step in tl.static_range(HALVINGS):
            higher = tl.minimum(place + (1 << (HALVINGS - 1 - step)), count - 1)
            between = tl.load(levels + higher - 1) + tl.load(levels + higher)
            place = tl.where(units + units > between, higher, place)
        level = tl.load(levels + place)
    return place, level


@triton.jit
def _tile(weight, importance, total, rows, groups, group, TILE: tl.constexpr):
    """This program's groups, and where their values and importances start. Spare ones repeat."""
    number = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), total - 1)
    in_row = number // groups // rows * groups + number % groups
    return number, (weight + number * group)[:, None], (importance + in_row * group)[:, None]


@triton.jit
def _sums(
    values, weights, group, scale, shift, zero, levels, first, last, count,
    HALVINGS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Round each group on its grid. The weighted sums of products of e (error) and l (level)."""
    ee = tl.zeros(scale.shape, tl.float32)
    el, ll, e, mean, inverse = ee, ee, ee, ee, _inverse(scale)[:, None]
    for start in range(0, group, CHUNK):
        column = start + tl.arange(0, CHUNK)[None, :]
        shifted = tl.load(values + column, column < group, 0.0) - shift[:, None]
        w = tl.load(weights + column, column < group, 0.0)
        units = shifted * inverse + zero[:, None]
        _, level = _nearest(units, levels, first, last, count, HALVINGS)
        level -= zero[:, None]
        error = shifted - scale[:, None] * level
        ee += tl.sum(w * error * error, 1)
        el += tl.sum(w * error * level, 1)
        ll += tl.sum(w * level * level, 1)
        e += tl.sum(w * error, 1)
        mean += tl.sum(w * level, 1)
    return ee, el, ll, e, mean


@triton.jit
def _propose(low, high, shrink, variant, first, last, MODE: tl.constexpr):
    """A scale, a shift and a zero point. At most one of the last two is not 0."""
    shift = tl.zeros(low.shape, tl.float32)
    zero = shift
    if MODE <= _SIGNED:
        upright = tl.maximum(low / first, high / last)
        scale = tl.where(variant == 0, upright, tl.minimum(high / first, low / last)) / shrink
    else:
        span = (high - low) / shrink
        start = tl.where(variant == 0, low / shrink, tl.where(variant == 1, low, high - span))
        scale = span / last
        if MODE == _ZERO_POINT:
            zero = _rint(tl.minimum(tl.maximum(-start / tl.maximum(scale, _TINY), 0.0), last))
        elif MODE == _OFFSET:
            shift = start
        else:
            shift = tl.minimum(start, 0.0)
    return scale, shift, zero


@triton.jit
def _search_ranges(
    weight, importance, scales, offsets, total, rows, groups, group, levels, first, last, count,
    growth, reach, MODE: tl.constexpr, VARIANTS: tl.constexpr, HALVINGS: tl.constexpr,
    TILE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    number, values, weights = _tile(weight, importance, total, rows, groups, group, TILE)
    none = tl.zeros([TILE], tl.float32)
    low, high, weight_sum = none, none, none
    if MODE == _OFFSET:
        low, high = none + 3e38, none - 3e38
    for start in range(0, group, CHUNK):
        column = start + tl.arange(0, CHUNK)[None, :]
        x = tl.load(values + tl.minimum(column, group - 1))
        low, high = tl.minimum(low, tl.min(x, 1)), tl.maximum(high, tl.max(x, 1))
        weight_sum += tl.sum(tl.load(weights + column, column < group, 0.0), 1)
    least, best_scale, best_offset = none + 3e38, none, none
    best_shrink, centre, coarse = none + 1, none + 1, none + 1
    for step in range(_COARSE + _FINE):
        centre = tl.where(step == _COARSE, best_shrink, centre)
        fine = centre * (1 + reach * (2.0 * (step - _COARSE) / (_FINE - 1) - 1))
        shrink = tl.where(step < _COARSE, coarse, fine)
        coarse *= growth
        for variant in range(VARIANTS):
            scale, shift, zero = _propose(low, high, shrink, variant, first, last, MODE)
            ee, el, ll, e, mean = _sums(
                values, weights, group, scale, shift, zero, levels, first, last, count,
                HALVINGS, CHUNK,
            )  # fmt: skip
            stretch, move = el / tl.where(ll > 0, ll, 1.0), none  # by least squares
            if MODE >= _OFFSET:
                determinant = ll * weight_sum - mean * mean
                is_free = determinant > 1e-4 * ll * weight_sum
                determinant = tl.where(is_free, determinant, 1.0)
                free_move = (e * ll - el * mean) / determinant
                if MODE != _OFFSET:
                    is_free &= shift + free_move <= 0
                stretch = tl.where(is_free, (el * weight_sum - e * mean) / determinant, stretch)
                move = tl.where(is_free, free_move, 0.0)
            error, scale = ee - stretch * el - move * e, scale + stretch
            better = error < least
            least, best_scale = tl.where(better, error, least), tl.where(better, scale, best_scale)
            best_offset = tl.where(better, shift + move - scale * zero, best_offset)
            best_shrink = tl.where(better, shrink, best_shrink)
    tl.store(scales + number, best_scale)
    tl.store(offsets + number, best_offset)


def search_ranges(
    weight: Tensor, importance: Tensor, group: int, levels: np.ndarray, mode: int
) -> tuple[Tensor, Tensor]:
    scales, offsets = weight.new_empty(2, *weight.shape[:2], weight.shape[2] // group)
    deepest, reach = rounding.search_extent(group, len(levels))
    grid, groups = _groups(weight, importance, group)
    steps = {"growth": deepest ** (1 / (rounding.COARSE_STEPS - 1)), "reach": reach}
    others = {"scales": scales, "offsets": offsets, "MODE": mode, "VARIANTS": min(mode + 1, 3)}
    launch(_search_ranges, grid, groups | _levels(levels, weight) | steps | others)
    return scales, offsets


@triton.jit
def _grid_errors(
    weight, importance, scales, offsets, errors, total, rows, groups, group, levels, first, last,
    count, HALVINGS: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    number, values, weights = _tile(weight, importance, total, rows, groups, group, TILE)
    at, zero = tl.program_id(1).to(tl.int64) * total + number, tl.zeros([TILE], tl.float32)
    scale, shift = tl.load(scales + at), tl.load(offsets + at)
    sums = _sums(
        values, weights, group, scale, shift, zero, levels, first, last, count, HALVINGS, CHUNK
    )
    tl.store(errors + at, sums[0])


def grid_errors(
    weight: Tensor, importance: Tensor, levels: np.ndarray, scales: Tensor, offsets: Tensor
) -> Tensor:
    errors = scales.new_empty(scales.shape)
    grid, groups = _groups(weight, importance, weight.shape[2] // scales.shape[3])
    grids = {"scales": scales.contiguous(), "offsets": offsets.contiguous(), "errors": errors}
    launch(_grid_errors, (*grid, len(scales)), groups | _levels(levels, weight) | grids)
    return errors


@triton.jit
def _round_block(
    weight, weight_stride, carried, carried_stride, group_of, group_of_stride, scale, scale_stride,
    offset, offset_stride, codes, codes_stride, errors, errors_stride,
    coupling, coupling_stride, coupling_line, block, rows, levels, first, last, count,
    HALVINGS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A program keeps what is carried to each column of its rows in registers."""
    layer, row = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column, live = tl.arange(0, BLOCK), row < rows
    places, inside = column[:, None] * rows + row, (column < block)[:, None] & live
    moves = tl.load(carried + layer * carried_stride + places, inside, 0.0)
    for j in range(block):
        at, in_grid = j * rows + row, tl.load(group_of + layer * group_of_stride + j) * rows + row
        value = tl.load(weight + layer * weight_stride + at, live, 0.0)
        step = tl.load(scale + layer * scale_stride + in_grid, live, 0.0)
        shift = tl.load(offset + layer * offset_stride + in_grid, live, 0.0)
        line = coupling + layer * coupling_stride + j * coupling_line
        factors = tl.load(line + column, (column > j) & (column < block), 0.0)
        total = value + tl.sum(tl.where(column[:, None] == j, moves, 0.0), 0) - shift
        place, level = _nearest(total * _inverse(step), levels, first, last, count, HALVINGS)
        error = value - (step * level + shift)
        tl.store(codes + layer * codes_stride + at, place.to(codes.dtype.element_ty), live)
        tl.store(errors + layer * errors_stride + at, error, live)
        moves += factors[:, None] * error[None, :]


def round_block(
    weight: Tensor,
    carried: Tensor,
    coupling: Tensor,
    group_of: Tensor,
    scale: Tensor,
    offset: Tensor,
    levels: np.ndarray,
    codes: Tensor,
    errors: Tensor,
) -> None:
    layers, block, rows = weight.shape
    tensors = layered(weight=weight, carried=carried, group_of=group_of, scale=scale, offset=offset)
    tensors |= layered(codes=codes, errors=errors)
    assert tensors["codes"] is codes and tensors["errors"] is errors and coupling.stride(2) == 1
    tensors |= {"coupling": coupling, "coupling_stride": coupling.stride(0)}
    sizes = {"coupling_line": coupling.stride(1), "block": block, "rows": rows, "ROWS": _ROWS}
    sizes["BLOCK"] = max(32, triton.next_power_of_2(block))
    grid = (triton.cdiv(rows, _ROWS), layers)
    launch(_round_block, grid, tensors | sizes | _levels(levels, weight))


@triton.jit
def _pack_words(codes, words, total, cols, width, BITS: tl.constexpr, OUTPUTS: tl.constexpr):
    number = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    row, first_bit = number // width, number % width * 32
    word = tl.zeros([OUTPUTS], tl.int64)
    for k in range(32 // BITS + 2):  # the codes that may reach into a word
        column = first_bit // BITS + k
        at = column * BITS - first_bit
        code = tl.load(
            codes + row * cols + column, (number < total) & (column < cols) & (at < 32), 0
        )
        word |= code.to(tl.int64) << tl.maximum(at, 0) >> tl.maximum(-at, 0)
    tl.store(words + number, word.to(tl.int32), number < total)


def pack_words(codes: Tensor, bits: int) -> Tensor:
    rows, cols = codes.shape
    words = codes.new_empty((rows, math.ceil(cols * bits / 32)), dtype=torch.int32)
    sizes = {"total": words.numel(), "cols": cols, "width": words.shape[1], "BITS": bits}
    arguments = {"codes": codes.contiguous(), "words": words, "OUTPUTS": _OUTPUTS}
    launch(_pack_words, (triton.cdiv(words.numel(), _OUTPUTS),), arguments | sizes)
    return words


@triton.jit
def _pack_plane(codes, packed, total, shift, span, BITS: tl.constexpr, OUTPUTS: tl.constexpr):
    number = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    first, byte = number // span * span * (8 // BITS) + number % span, tl.zeros([OUTPUTS], tl.int32)
    for field in tl.static_range(8 // BITS):
        code = tl.load(codes + first + field * span, number < total, 0).to(tl.int32)
        byte |= (code >> shift & ((1 << BITS) - 1)) << (field * BITS)
    tl.store(packed + number, byte.to(tl.uint8), number < total)


def pack_plane(codes: Tensor, shift: int, bits: int, span: int) -> Tensor:
    packed = codes.new_empty(len(codes), codes.shape[1] * bits // 8)
    sizes = {"total": packed.numel(), "shift": shift, "span": span, "BITS": bits}
    arguments = {"codes": codes.contiguous(), "packed": packed, "OUTPUTS": _OUTPUTS}
    launch(_pack_plane, (triton.cdiv(packed.numel(), _OUTPUTS),), arguments | sizes)
    return packed
