"""Plain, slow statements of what the kernels compute. The tests hold the kernels to them."""

import numpy as np

from bitkernels.codebooks import EVEN_SIGNS, FREE_SIGNS, GROUP_SHIFT, SHIFT, Codebook
from bitkernels.rounding import NEGATIVE_OFFSET, OFFSET, SIGNED, ZERO_POINT


def nearest_codes(
    values: np.ndarray, scale: np.ndarray, offset: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    grid = scale[..., None] * levels + offset[..., None]
    return np.abs(values[..., None] - grid).argmin(-1)


def grid_errors(
    weight: np.ndarray,
    importance: np.ndarray,
    levels: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
) -> np.ndarray:
    group = weight.shape[1] // scale.shape[-1]
    wide_scale, wide_offset = scale.repeat(group, -1), offset.repeat(group, -1)
    codes = nearest_codes(weight, wide_scale, wide_offset, levels)
    error = importance * (weight - wide_scale * levels[codes] - wide_offset) ** 2
    return error.reshape(*scale.shape, group).sum(-1)


def search_ranges(
    weight: np.ndarray, importance: np.ndarray, group: int, levels: np.ndarray, mode: int
) -> tuple[np.ndarray, np.ndarray]:
    """Try a dense set of ranges. The kernel must come close to its error with far fewer."""
    grouped = weight.reshape(len(weight), -1, group)
    low, high = grouped.min(-1), grouped.max(-1)
    grids = []
    if mode <= SIGNED:
        for keep in np.linspace(0.3, 1.2, 120):
            grids.append((keep * np.maximum(low / levels[0], high / levels[-1]), 0 * low))
            if mode == SIGNED:
                grids.append((keep * np.minimum(high / levels[0], low / levels[-1]), 0 * low))
    else:
        if mode != OFFSET:
            low, high = np.minimum(low, 0), np.maximum(high, 0)
        for keep_low in np.linspace(0.4, 1.1, 15):
            for keep_high in np.linspace(0.4, 1.1, 15):
                offset = keep_low * low
                scale = (keep_high * high - offset) / levels[-1]
                if mode == ZERO_POINT:
                    offset = scale * np.rint(offset / scale)
                grids.append((scale, np.minimum(offset, 0) if mode == NEGATIVE_OFFSET else offset))
    scales, offsets = (np.stack(side) for side in zip(*grids, strict=True))
    best = grid_errors(weight, importance, levels, scales, offsets).argmin(0)[None]
    return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(offsets, best, 0)[0]


def gptq(
    weight: np.ndarray,
    hessian: np.ndarray,
    order: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    """Codes by the update rule of Frantar et al. 2022 (arXiv:2210.17323), without factorizing."""
    weight, inverse = weight.astype(np.float64), np.linalg.inv(hessian.astype(np.float64))
    group = weight.shape[1] // scale.shape[1]
    codes = np.empty(weight.shape, np.uint8)
    for j in order:
        column_scale, column_offset = scale[:, j // group], offset[:, j // group]
        codes[:, j] = nearest_codes(weight[:, j], column_scale, column_offset, levels)
        error = weight[:, j] - column_scale * levels[codes[:, j]] - column_offset
        weight -= np.outer(error / inverse[j, j], inverse[j])
        inverse -= np.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return codes


def block_ldlq(
    weight: np.ndarray, hessian: np.ndarray, book: Codebook, scales: np.ndarray
) -> np.ndarray:
    """One row, rounded from left to right without factorizing, as it decodes.

    `scales` is [groups, trials]. Each group keeps the trial that adds least to the loss.
    """
    weight, inverse = weight.astype(np.float64), np.linalg.inv(hessian.astype(np.float64))
    shifts = [[SHIFT], [-SHIFT]] if book.signs == GROUP_SHIFT else [[SHIFT, -SHIFT]]
    for group, own_scales in enumerate(scales):
        trials = [
            _round_group(weight, inverse, book, group * book.group, scale, own_shifts)
            for scale in own_scales
            for own_shifts in shifts
        ]
        _, weight, inverse = min(trials, key=lambda trial: trial[0])
    return weight


def _round_group(
    weight: np.ndarray,
    inverse: np.ndarray,
    book: Codebook,
    start: int,
    scale: float,
    shifts: list[float],
) -> tuple[float, np.ndarray, np.ndarray]:
    """The added loss, the row with this group rounded, and the inverse Hessian of the rest."""
    loss = 0.0
    for at in range(start, start + book.group, book.length):
        own = slice(at, at + book.length)
        metric = np.linalg.inv(inverse[own, own])
        if book.signs in (FREE_SIGNS, EVEN_SIGNS):
            points = scale * book.points * _signs(weight, inverse, book, at)
        else:
            points = scale * np.vstack([book.points + shift for shift in shifts])
        misses = weight[own] - points
        losses = (misses @ metric * misses).sum(1)
        loss += losses.min()
        weight = weight - misses[losses.argmin()] @ metric @ inverse[own]
        inverse = inverse - inverse[:, own] @ metric @ inverse[own]
    return loss, weight, inverse


def _signs(weight: np.ndarray, inverse: np.ndarray, book: Codebook, at: int) -> np.ndarray:
    """The values' own. If their run of 8 may not have those, its cheapest sign left gives way."""
    start = at // 8 * 8
    signs = np.where(weight[start : start + 8] < 0, -1, 1)
    if book.signs == EVEN_SIGNS and signs.prod() < 0:
        costs = np.abs(weight[at : start + 8])
        for first in range(0, len(costs), book.length):  # each vector's metric, when its turn comes
            so_far = slice(at, at + first + book.length)
            costs[first:][: book.length] *= np.linalg.inv(inverse[so_far, so_far]).diagonal()[
                first:
            ]
        signs[at - start + costs.argmin()] *= -1
    return signs[at - start :][: book.length]


def pack_words(codes: np.ndarray, bits: int) -> np.ndarray:
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return np.packbits(stream, axis=-1, bitorder="little").view("<i4")


def pack_plane(codes: np.ndarray, shift: int, bits: int, span: int) -> np.ndarray:
    fields = ((codes >> shift) & ((1 << bits) - 1)).reshape(len(codes), -1, 8 // bits, span)
    positions = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (fields << positions).sum(2, dtype=np.uint8).reshape(len(codes), -1)


def quantize_blocks(x: np.ndarray) -> np.ndarray:
    """[tokens, cols] as the int8 products see it: each block of 32 rounded on its own scale."""
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    peak = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-30)
    rounded = np.rint(blocks * (np.float32(127) / peak)) * (peak / np.float32(127))
    rounded = np.where(peak > 2 * peak.mean(1, keepdims=True), blocks, rounded)  # to 15 bits
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]
