"""`codebooks_torch` as one Triton kernel. A program rounds a block of columns for a few rows."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from bitkernels import codebooks
from bitkernels.codebooks import Codebook
from bitkernels.launching import launch, layered, on_device

_EVEN_SIGNS, _GROUP_SHIFT = tl.constexpr(codebooks.EVEN_SIGNS), tl.constexpr(codebooks.GROUP_SHIFT)
_VECTOR_SHIFT, _SHIFT = tl.constexpr(codebooks.VECTOR_SHIFT), tl.constexpr(codebooks.SHIFT)
_LARGEST, _SMALLEST_UNIT = tl.constexpr(codebooks.LARGEST), tl.constexpr(codebooks.SMALLEST_UNIT)
_SIGNS_AT = tl.constexpr(codebooks.SIGNS_AT)
_SIDE = tl.constexpr(16)  # the shortest that a product's sides may be, and so a program's rows
_POINTS_AT_ONCE = tl.constexpr(128)


@triton.jit
def _nearest(target, signs, metric, features, POINTS: tl.constexpr, LENGTH: tl.constexpr):
    """The point p for which `signs` * p is nearest to each row of `target`, under `metric`.

    But for a constant, that distance is a product of terms of the row with `features` of the point.
    """
    pairs = signs[:, :, None] * signs[:, None, :] * metric[None, :, :]
    pairs = tl.reshape(pairs, [_SIDE, LENGTH * LENGTH])
    linear = -2 * signs * tl.sum(target[:, None, :] * metric[None, :, :], 2)
    is_first = (tl.arange(0, _SIDE // LENGTH) == 0)[None, :, None]
    linear = tl.reshape(tl.where(is_first, linear[:, None, :], 0.0), [_SIDE, _SIDE])
    least, best = tl.full([_SIDE], 3e38, tl.float32), tl.zeros([_SIDE], tl.int32)
    for start in range(0, POINTS, _POINTS_AT_ONCE):
        some = features + start + tl.arange(0, _POINTS_AT_ONCE)[None, :]
        points = tl.load(some + tl.arange(0, _SIDE)[:, None] * POINTS)
        products = tl.load(some + (tl.arange(0, LENGTH * LENGTH) + _SIDE)[:, None] * POINTS)
        distances = tl.dot(linear, points, input_precision="ieee")
        distances = tl.dot(pairs, products, distances, input_precision="ieee")
        distance, place = tl.min(distances, 1, return_indices=True)
        best, least = tl.where(distance < least, start + place, best), tl.minimum(distance, least)
    return best


@triton.jit
def _vector(group, number):
    """[rows, length] of `group` [rows, vectors, length]."""
    is_own = (tl.arange(0, group.shape[1]) == number)[None, :, None]
    return tl.sum(tl.where(is_own, group, 0.0), 1)


@triton.jit
def _even_signs(values, chosen, weights, at, GROUP: tl.constexpr):
    """The group's signs. If the run of 8 at `at` is odd, its cheapest sign left gives way."""
    column = tl.arange(0, GROUP)[None, :]
    in_run, minus = column // 8 == at // 8, tl.where(column < at, chosen, values) < 0
    is_odd = tl.sum((minus & in_run).to(tl.int32), 1) % 2 == 1
    costs = tl.where(in_run & (column >= at), tl.abs(values) * weights[None, :], 3e38)
    flips = is_odd[:, None] & (column == tl.argmin(costs, 1)[:, None])
    return tl.where(minus != flips, -1.0, 1.0)


@triton.jit
def _round_group(
    values, shift_down, metrics, spreads, weights, features, labels,
    SIGNS: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr, LENGTH: tl.constexpr,
):  # fmt: skip
    """Round the vectors of `values` [rows, GROUP] in turn at a scale of 1: loss, codes, points."""
    VECTORS: tl.constexpr = GROUP // LENGTH
    axis, column, vector = tl.arange(0, LENGTH), tl.arange(0, GROUP), tl.arange(0, VECTORS)
    total, codes = tl.zeros([_SIDE], tl.float32), tl.zeros([_SIDE, VECTORS], tl.int32)
    chosen = tl.zeros([_SIDE, GROUP], tl.float32)
    for number in range(VECTORS):
        at = number * LENGTH
        own = _vector(tl.reshape(values, [_SIDE, VECTORS, LENGTH]), number)
        metric = tl.load(metrics + (at + axis)[:, None] * LENGTH + axis[None, :])
        if SIGNS == _EVEN_SIGNS:
            all_signs = _even_signs(values, chosen, weights, at, GROUP)
            signs = _vector(tl.reshape(all_signs, [_SIDE, VECTORS, LENGTH]), number)
        else:
            signs = tl.where((own < 0) & (SIGNS < _EVEN_SIGNS), -1.0, 1.0)
        least, code, point = tl.full([_SIDE], 3e38, tl.float32), tl.zeros([_SIDE], tl.int32), own
        for turn in range(2 if SIGNS == _VECTOR_SHIFT else 1):
            minus, shift = signs < 0, tl.zeros([_SIDE, LENGTH], tl.float32)
            if SIGNS > _EVEN_SIGNS:
                shift += tl.where(turn + shift_down > 0, -_SHIFT, _SHIFT)
                minus = shift < 0
            index = _nearest(own - shift, signs, metric, features, POINTS, LENGTH)
            found = signs * tl.load(features + axis[None, :] * POINTS + index[:, None]) + shift
            miss = own - found
            loss = tl.sum(tl.sum(miss[:, None, :] * metric[None, :, :], 2) * miss, 1)
            bits = tl.sum(minus.to(tl.int32) << (axis + _SIGNS_AT)[None, :], 1)
            better = (loss < least) | (turn == 0)
            code = tl.where(better, tl.load(labels + index) | bits, code)
            point, least = tl.where(better[:, None], found, point), tl.minimum(loss, least)
        total += least
        codes = tl.where(vector[None, :] == number, code[:, None], codes)
        spread_point = tl.where(vector[None, :, None] == number, point[:, None, :], 0.0)
        chosen += tl.reshape(spread_point, [_SIDE, GROUP])
        spread = tl.load(spreads + (at + axis)[:, None] * GROUP + column[None, :])
        values -= tl.sum((own - point)[:, :, None] * spread[None, :, :], 1)
    return total, codes, chosen


@triton.jit
def _round_vectors(
    weight, weight_stride, carried, carried_stride, units, units_stride, scales, scales_stride,
    codes, codes_stride, errors, errors_stride, coupling, coupling_stride, coupling_line,
    inverses, metrics, spreads, features, labels, block, rows, scale_count, usual_size,
    TRIES: tl.constexpr, TRIALS: tl.constexpr, SIGNS: tl.constexpr, POINTS: tl.constexpr,
    GROUP: tl.constexpr, LENGTH: tl.constexpr,
):  # fmt: skip
    VECTORS: tl.constexpr = GROUP // LENGTH
    layer, row = tl.program_id(1).to(tl.int64), tl.program_id(0) * _SIDE + tl.arange(0, _SIDE)
    column, vector, live = tl.arange(0, GROUP), tl.arange(0, VECTORS), row < rows
    tile, inside = column[None, :] * rows + row[:, None], live[:, None]
    made, factors = errors + layer * errors_stride, coupling + layer * coupling_stride
    for group in range(block // GROUP):
        at, by_group = group * GROUP, group * rows + row
        moves = tl.load(carried + layer * carried_stride + at * rows + tile, inside, 0.0)
        for before in range(0, at, GROUP):
            earlier = tl.load(made + before * rows + tile, inside, 0.0)
            between = factors + (before + column)[:, None] * coupling_line + at + column[None, :]
            moves = tl.dot(earlier, tl.load(between), moves, input_precision="ieee")
        line = layer * block + at  # of the group, in the tables that the host has made
        inverse = tl.load(inverses + (line + column)[:, None] * GROUP + column[None, :])
        weights = tl.load(metrics + (line + column) * LENGTH + column % LENGTH)
        original = tl.load(weight + layer * weight_stride + at * rows + tile, inside, 0.0)
        unit = tl.load(units + layer * units_stride + by_group, live, 0.0)
        reciprocal = tl.where(unit < _SMALLEST_UNIT, 0.0, 1 / tl.maximum(unit, _SMALLEST_UNIT))
        values = (original + tl.dot(moves, inverse, input_precision="ieee")) * reciprocal[:, None]
        values = tl.minimum(tl.maximum(values, -_LARGEST), _LARGEST)
        if TRIES == 0:
            first = tl.load(scales + layer * scales_stride + by_group, live, 0)
        else:  # around the scale that the fourth moment suggests
            size = tl.sqrt(tl.sqrt(tl.sum(values * values * values * values, 1) / GROUP))
            suggested = (size / usual_size - 1) / 2 + (1 - TRIES / 2)
            first = tl.minimum(tl.maximum(suggested, 0.0), scale_count - TRIES).to(tl.int32)
        least, best = tl.full([_SIDE], 3e38, tl.float32), first
        best_codes, decoded = tl.zeros([_SIDE, VECTORS], tl.int32), tl.zeros_like(values)
        TURNS: tl.constexpr = 2 if SIGNS == _GROUP_SHIFT else 1
        for trial in range(TRIALS):
            number = first + trial // TURNS
            multiple = (2 * number + 1).to(tl.float32)
            loss, own_codes, points = _round_group(
                values / multiple[:, None], trial % TURNS, metrics + line * LENGTH,
                spreads + line * GROUP, weights, features, labels, SIGNS, POINTS, GROUP, LENGTH,
            )  # fmt: skip
            loss *= multiple * multiple
            better = (loss < least) | (trial == 0)
            least, best = tl.minimum(loss, least), tl.where(better, number, best)
            best_codes = tl.where(better[:, None], own_codes, best_codes)
            decoded = tl.where(better[:, None], (unit * multiple)[:, None] * points, decoded)
        tl.store(scales + layer * scales_stride + by_group, best, live)
        by_vector = (group * VECTORS + vector)[None, :] * rows + row[:, None]
        tl.store(codes + layer * codes_stride + by_vector, best_codes, inside)
        tl.store(made + at * rows + tile, original - decoded, inside)
        tl.debug_barrier()  # other threads read these errors next


def round_vectors(
    book: Codebook,
    weight: Tensor,
    carried: Tensor,
    coupling: Tensor,
    pivots: Tensor,
    units: Tensor,
    tries: int,
    scales: Tensor,
    codes: Tensor,
    errors: Tensor,
) -> None:
    """As `with_numba.round_vectors`. A layer's `scales`, `codes` and `errors` are contiguous."""
    layers, block, rows = weight.shape
    tensors = layered(weight=weight, carried=carried, units=units)
    tensors |= layered(scales=scales, codes=codes, errors=errors)
    assert tensors["scales"] is scales and tensors["codes"] is codes and tensors["errors"] is errors
    tensors |= {"coupling": coupling, "coupling_stride": coupling.stride(0)}
    tensors |= {"features": on_device(_features_of(book), weight)}
    tensors |= {"labels": on_device(book.labels, weight)} | _metrics(book, coupling, pivots)
    sizes: dict[str, Any] = {"coupling_line": coupling.stride(1), "block": block, "rows": rows}
    sizes |= {"scale_count": book.scale_count, "usual_size": float(book.spread), "TRIES": tries}
    sizes |= {"TRIALS": max(tries, 1) * (2 if book.signs == codebooks.GROUP_SHIFT else 1)}
    sizes |= {"SIGNS": book.signs, "POINTS": len(book.points)}
    sizes |= {"GROUP": book.group, "LENGTH": book.length}
    launch(_round_vectors, (triton.cdiv(rows, _SIDE.value), layers), tensors | sizes)


def _metrics(book: Codebook, coupling: Tensor, pivots: Tensor) -> dict[str, Tensor]:
    """With a line for each column: its group's U⁻¹, its vector's U D Uᵀ, and what an error in it
    takes from the values of its group.
    """
    identity = torch.eye(book.group, device=coupling.device)
    uppers = _diagonal_blocks(coupling, book.group).triu(1) + identity
    inverses = torch.linalg.solve_triangular(uppers, identity, upper=True)
    own = _diagonal_blocks(uppers, book.length)  # [layers, groups, vectors, length, length]
    metrics = own * pivots.reshape(*own.shape[:3], 1, -1) @ own.mT
    spreads = own @ inverses.unflatten(2, (-1, book.length))
    tables = {"inverses": inverses, "metrics": metrics, "spreads": spreads}
    return {name: table.contiguous() for name, table in tables.items()}


def _diagonal_blocks(matrices: Tensor, size: int) -> Tensor:
    blocks = matrices.unflatten(-1, (-1, size)).unflatten(-3, (-1, size))
    return blocks.diagonal(dim1=-4, dim2=-2).movedim(-1, -3)


def _features_of(book: Codebook) -> np.ndarray:
    """[16 + length², points]: the coordinates, padded with zeros, and then their products."""
    points = book.points.T
    products = (points[:, None] * points).reshape(-1, points.shape[1])
    padded = np.pad(points, ((0, _SIDE.value - book.length), (0, 0)))
    return np.ascontiguousarray(np.vstack([padded, products]), np.float32)
