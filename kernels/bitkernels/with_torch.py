"""The kernels of `with_numba` in plain torch, for a GPU that Triton does not serve."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bitkernels.codebooks_torch import round_vectors as round_vectors
from bitkernels.rounding import (
    COARSE_STEPS,
    FINE_STEPS,
    NEGATIVE_OFFSET,
    OFFSET,
    SIGNED,
    TINY,
    ZERO_POINT,
    search_extent,
)


def _nearest(units: Tensor, levels: np.ndarray) -> tuple[Tensor, Tensor]:
    """The place of each one's nearest level, and that level."""
    first, last = float(levels[0]), float(levels[-1])
    if last - first == len(levels) - 1:  # consecutive integers
        nearest = units.round().clamp_(first, last)
        return nearest - first, nearest
    table = torch.from_numpy(levels).to(units.device, non_blocking=True)
    places = torch.bucketize(units.contiguous(), (table[1:] + table[:-1]) / 2)
    return places, table[places]


def _inverse(scale: Tensor) -> Tensor:
    return scale.reciprocal().where(scale.abs() > float(TINY), 0)


def search_ranges(
    weight: Tensor, importance: Tensor, group: int, levels: np.ndarray, mode: int
) -> tuple[Tensor, Tensor]:
    values, weights = (x.unflatten(2, (-1, group)) for x in (weight, importance[:, None]))
    low, high = values.aminmax(dim=-1)
    if mode != OFFSET:
        low, high = low.clamp(max=0), high.clamp(min=0)
    ones = torch.ones_like(low)
    best = torch.stack([ones * torch.inf, ones * 0, ones * 0, ones])  # error, scale, offset, shrink
    deepest, reach = search_extent(group, len(levels))

    def tried(best: Tensor, shrink: Tensor) -> Tensor:
        for variant in range(min(mode + 1, 3)):
            grid = _propose(low, high, shrink, variant, levels, mode)
            found = torch.stack([*_refitted(values, weights, *grid, levels, mode), shrink])
            best = found.where(found[0] < best[0], best)
        return best

    for step in range(COARSE_STEPS):
        best = tried(best, ones * deepest ** (step / (COARSE_STEPS - 1)))
    centre = best[3]
    for step in range(FINE_STEPS):
        best = tried(best, centre * (1 + reach * (2 * step / (FINE_STEPS - 1) - 1)))
    return best[1], best[2]


def _propose(
    low: Tensor, high: Tensor, shrink: Tensor, variant: int, levels: np.ndarray, mode: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A scale, a shift and a zero point. At most one of the last two is not 0."""
    first, last, none = float(levels[0]), float(levels[-1]), torch.zeros_like(low)
    if mode <= SIGNED and variant == 0:
        return torch.maximum(low / first, high / last) / shrink, none, none
    if mode <= SIGNED:
        return torch.minimum(high / first, low / last) / shrink, none, none
    span = (high - low) / shrink
    start, scale = (low / shrink, low, high - span)[variant], span / last
    if mode == ZERO_POINT:
        return scale, none, (-start / scale.clamp(min=float(TINY))).round().clamp(0, last)
    return scale, start if mode == OFFSET else start.clamp(max=0), none


def _refitted(
    values: Tensor,
    weights: Tensor,
    scale: Tensor,
    shift: Tensor,
    zero: Tensor,
    levels: np.ndarray,
    mode: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The error, scale and offset after least squares on the nearest levels."""
    shifted, zeros = values - shift[..., None], zero[..., None]
    level = _nearest(shifted * _inverse(scale)[..., None] + zeros, levels)[1] - zeros
    error, total = shifted - scale[..., None] * level, weights.sum(-1)
    terms = (error * error, error * level, level * level, error, level)
    ee, el, ll, e, mean = ((term * weights).sum(-1) for term in terms)
    stretch, move = (el / ll).where(ll > 0, 0), torch.zeros_like(el)
    if mode >= OFFSET:
        determinant = ll * total - mean * mean
        free_move, is_free = (e * ll - el * mean) / determinant, determinant > 1e-4 * ll * total
        if mode == NEGATIVE_OFFSET:
            is_free &= shift + free_move <= 0
        stretch = ((el * total - e * mean) / determinant).where(is_free, stretch)
        move = free_move.where(is_free, 0)
    scale = scale + stretch
    return ee - stretch * el - move * e, scale, shift + move - scale * zero


def grid_errors(
    weight: Tensor, importance: Tensor, levels: np.ndarray, scales: Tensor, offsets: Tensor
) -> Tensor:
    values, weights = (x.unflatten(2, (scales.shape[3], -1)) for x in (weight, importance[:, None]))
    errors = []
    for scale, offset in zip(scales[..., None], offsets[..., None], strict=True):
        shifted = values - offset
        error = shifted - scale * _nearest(shifted * _inverse(scale), levels)[1]
        errors.append((error.square_() * weights).sum(-1))
    return torch.stack(errors)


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
    """All the columns are rounded at once, over and over, until no code changes.

    A column depends only on those before it, so that fixed point is what rounding them in turn
    gives. Each round settles one more column at the least.
    """
    groups, earlier = group_of[..., None].expand_as(weight), coupling.triu(1).mT
    scale, offset = scale.gather(1, groups), offset.gather(1, groups)
    targets, inverse = weight + carried - offset, _inverse(scale)
    errors.zero_()
    for _ in range(weight.shape[1]):
        places, nearest = _nearest(targets.baddbmm(earlier, errors) * inverse, levels)
        found = weight - (scale * nearest + offset)
        if found.equal(errors):
            break
        errors.copy_(found)
    codes.copy_(places)


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """32 codes fill `bits` words."""
    rows, cols = codes.shape
    runs = pad(codes, (0, -cols % 32)).view(rows, -1, 32)
    words = runs.new_zeros((*runs.shape[:2], bits), dtype=torch.int32)
    for place in range(32):
        (word, shift), code = divmod(place * bits, 32), runs[..., place].int()
        words[..., word] |= code << shift
        if shift + bits > 32:
            words[..., word + 1] |= code >> (32 - shift)
    return words.view(rows, -1)[:, : math.ceil(cols * bits / 32)].contiguous()


def pack_plane(codes: Tensor, shift: int, bits: int, span: int) -> Tensor:
    fields = (codes >> shift & (2**bits - 1)).unflatten(1, (-1, 8 // bits, span))
    positions = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)[:, None]
    return (fields << positions).sum(2, dtype=torch.uint8).flatten(1)
