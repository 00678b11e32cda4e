"""Range search and error-feedback rounding.

A grid decodes as `scale * levels[code] + offset`, with one scale and offset for each group of a
row. `levels` is ascending float32: consecutive integers, or a table of 16 integers. `round_block`
also takes a table of any other length, such as FP8's.

Rows are independent, so every kernel takes a tile of `LANES` rows at a time and puts one row in
each SIMD lane: the inner loops have a constant length and no reduction. The kernels release the
GIL, so that threads can share the rows of one layer or round layers side by side. They share one
file because numba's cache does not notice a change to a helper in another.
"""

import math

import numpy as np
from numba import njit
from numba.extending import register_jitable
from numba.np.unsafe.ndarray import to_fixed_tuple

from bitkernels.threads import share_rows

LANES = 64

# What the range search may choose, besides a positive scale:
POSITIVE = 0  # nothing more: the offset is 0
SIGNED = 1  # the scale's sign; the offset is 0
ZERO_POINT = 2  # an offset that puts one level at exactly 0
OFFSET = 3  # any offset
NEGATIVE_OFFSET = 4  # an offset of at most 0

# A tile's state is one flat array of lane vectors at these constant positions, which lets
# LLVM see that they do not overlap.
_SCALE, _SHIFT, _INVERSE, _LOW, _HIGH = (i * LANES for i in range(5))
_EE, _EL, _LL, _E, _L = (i * LANES for i in range(5, 10))  # weighted sums: e = error, l = level
_VALUE, _LEVEL, _STATE = (i * LANES for i in (10, 14, 18))  # four columns each

COARSE_STEPS = 6
FINE_STEPS = 9
TINY = np.float32(1e-36)  # below this a scale has no float32 reciprocal
_ZERO, _ONE = np.float32(0), np.float32(1)
_FAST = {"contract", "nnan", "ninf", "nsz"}


@njit(cache=True)
def _is_table(levels: np.ndarray) -> bool:
    return levels[-1] - levels[0] != len(levels) - 1


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _invert_scales(state: np.ndarray) -> None:
    for r in range(LANES):
        scale = state[_SCALE + r]
        state[_INVERSE + r] = _ONE / scale if abs(scale) > TINY else _ZERO


@njit(cache=True, fastmath=_FAST)
def _snap_to_table(units: np.ndarray, levels: np.ndarray) -> None:
    """Move each of `units` to its nearest level, by a binary search without branches."""
    l0, l1, l2, l3, l4, l5, l6, l7 = to_fixed_tuple(levels, 8)
    h0, h1, h2, h3, h4, h5, h6, h7 = to_fixed_tuple(levels[8:], 8)
    for i in range(len(units)):
        twice = units[i] + units[i]
        up = twice > l7 + h0
        a, b, c, d = (h0 if up else l0), (h1 if up else l1), (h2 if up else l2), (h3 if up else l3)
        e, f, g, h = (h4 if up else l4), (h5 if up else l5), (h6 if up else l6), (h7 if up else l7)
        up = twice > d + e
        a, b, c, d = (e if up else a), (f if up else b), (g if up else c), (h if up else d)
        up = twice > b + c
        a, b = (c if up else a), (d if up else b)
        units[i] = b if twice > a + b else a


@njit(cache=True, fastmath=_FAST)
def _snap_to_integers(units: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Round lane vectors of `units`, within each lane's bounds."""
    for k in range(len(units) // LANES):
        for r in range(LANES):
            units[k * LANES + r] = min(max(np.rint(units[k * LANES + r]), low[r]), high[r])


@njit(cache=True, fastmath=_FAST)
def _nearest_index(levels: np.ndarray, unit: float) -> int:
    low, high = 0, len(levels) - 1
    while low < high:
        middle = (low + high) // 2
        up = unit + unit > levels[middle] + levels[middle + 1]
        low, high = (middle + 1, high) if up else (low, middle)
    return low


@njit(inline="always", fastmath=_FAST)
def _add_terms(sums: tuple, value: float, scale: float, level: float, weight: float) -> tuple:
    error = value - scale * level
    e, w = weight * error, weight * level
    return sums[0] + e * error, sums[1] + e * level, sums[2] + w * level, sums[3] + e, sums[4] + w


@njit(inline="always", fastmath=_FAST)
def _four(array: np.ndarray, i: int) -> tuple:
    """One lane of four consecutive lane vectors."""
    return array[i], array[i + LANES], array[i + 2 * LANES], array[i + 3 * LANES]


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _accumulate(
    values: np.ndarray, importance: np.ndarray, levels: np.ndarray, state: np.ndarray
) -> None:
    """Round `values` [columns, LANES] on each lane's grid; leave the weighted sums in `state`."""
    table = _is_table(levels)
    _invert_scales(state)
    for i in range(_EE, _VALUE):
        state[i] = _ZERO
    for c in range(0, len(importance), 4):
        w = importance[c], importance[c + 1], importance[c + 2], importance[c + 3]
        # Several simple loops: LLVM leaves the one that would do it all unvectorized.
        for k in range(4):
            for r in range(LANES):
                value = values[c + k, r] - state[_SHIFT + r]
                state[_VALUE + k * LANES + r] = value
                state[_LEVEL + k * LANES + r] = value * state[_INVERSE + r]
        if table:
            _snap_to_table(state[_LEVEL:], levels)
        else:
            _snap_to_integers(state[_LEVEL:], state[_LOW:], state[_HIGH:])
        for r in range(LANES):
            x, q, scale = _four(state, _VALUE + r), _four(state, _LEVEL + r), state[_SCALE + r]
            sums = state[_EE + r], state[_EL + r], state[_LL + r], state[_E + r], state[_L + r]
            sums = _add_terms(_add_terms(sums, x[0], scale, q[0], w[0]), x[1], scale, q[1], w[1])
            sums = _add_terms(_add_terms(sums, x[2], scale, q[2], w[2]), x[3], scale, q[3], w[3])
            state[_EE + r], state[_EL + r], state[_LL + r], state[_E + r], state[_L + r] = sums


@njit(cache=True)
def _new_state(levels: np.ndarray) -> np.ndarray:
    state = np.zeros(_STATE, np.float32)
    for r in range(LANES):
        state[_LOW + r], state[_HIGH + r] = levels[0], levels[-1]
    return state


@njit(cache=True)
def _gather(
    weight: np.ndarray, importance: np.ndarray, row: int, start: int, group: int
) -> tuple[np.ndarray, np.ndarray]:
    """One tile of one group as [columns, LANES], and its importances.

    The columns are padded to a multiple of four with copies that have no importance.
    """
    columns = (group + 3) // 4 * 4
    values, weights = np.zeros((columns, LANES), np.float32), np.zeros(columns, np.float32)
    for c in range(group):
        weights[c] = importance[start + c]
    for r in range(min(LANES, len(weight) - row)):
        source = weight[row + r, start : start + group]
        for c in range(columns):
            values[c, r] = source[min(c, group - 1)]
    return values, weights


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _propose(
    ends: np.ndarray,
    shrink: np.ndarray,
    variant: int,
    levels: np.ndarray,
    mode: int,
    state: np.ndarray,
) -> None:
    """Give each lane a grid that spans its range `ends` [2, LANES] divided by `shrink`.

    Without an offset, variant 1 mirrors the grid. With one, variants 1 and 2 hold the low or the
    high end in place, and variant 0 moves both towards zero.
    """
    first, last = levels[0], levels[-1]
    for r in range(LANES):
        low, high = ends[0, r], ends[1, r]
        if mode <= SIGNED:
            scale = max(low / first, high / last) if variant == 0 else min(high / first, low / last)
            state[_SCALE + r] = scale / shrink[r]
            continue
        span = (high - low) / shrink[r]
        start = low / shrink[r] if variant == 0 else (low if variant == 1 else high - span)
        scale = span / last
        state[_SCALE + r] = scale
        if mode == ZERO_POINT:
            zero = min(max(np.rint(-start / max(scale, TINY)), _ZERO), last)
            state[_LOW + r], state[_HIGH + r] = -zero, last - zero
        else:
            state[_SHIFT + r] = start if mode == OFFSET else min(start, _ZERO)


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _keep_better(
    state: np.ndarray, shrink: np.ndarray, total: float, mode: int, best: np.ndarray
) -> None:
    """Refit each lane's grid to its levels by least squares, and keep it where it is the best.

    `best` is [4, LANES]: error, scale, offset, shrink. `total` is the sum of the importances.
    """
    for r in range(LANES):
        el, ll, e, mean = state[_EL + r], state[_LL + r], state[_E + r], state[_L + r]
        stretch, move = (el / ll if ll > _ZERO else _ZERO), _ZERO
        determinant = ll * total - mean * mean
        if mode >= OFFSET and determinant > np.float32(1e-4) * ll * total:
            free_move = (e * ll - el * mean) / determinant
            if mode == OFFSET or state[_SHIFT + r] + free_move <= _ZERO:
                stretch, move = (el * total - e * mean) / determinant, free_move
        error = state[_EE + r] - stretch * el - move * e
        if error < best[0, r]:
            scale = state[_SCALE + r] + stretch
            offset = scale * state[_LOW + r] if mode == ZERO_POINT else state[_SHIFT + r] + move
            best[0, r], best[1, r], best[2, r], best[3, r] = error, scale, offset, shrink[r]


@register_jitable
def search_extent(group: int, levels: int) -> tuple[float, float]:
    """The most that a range is divided by, and how far the fine steps reach from the best so far.

    Few levels and long groups gain from more clipping.
    """
    return 1.0 + min(2.0, 0.8 * math.sqrt((group + 3) // 4 * 4) / levels), min(0.12, 1.6 / levels)


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _search_group(
    values: np.ndarray, importance: np.ndarray, levels: np.ndarray, mode: int
) -> np.ndarray:
    """Coarse steps find how much to clip; fine steps then find a grid that the values sit on."""
    state = _new_state(levels)
    ends = np.empty((2, LANES), np.float32)
    best = np.empty((4, LANES), np.float32)
    for r in range(LANES):
        ends[0, r] = ends[1, r] = values[0, r] if mode == OFFSET else _ZERO
        best[0, r], best[1, r], best[2, r], best[3, r] = 3e38, 0, 0, 1
    for c in range(len(values)):
        for r in range(LANES):
            ends[0, r] = min(ends[0, r], values[c, r])
            ends[1, r] = max(ends[1, r], values[c, r])
    total = importance.sum()
    shrink, centre = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    deepest, reach = search_extent(len(values), len(levels))
    for step in range(COARSE_STEPS + FINE_STEPS):
        for r in range(LANES):
            if step == COARSE_STEPS:
                centre[r] = best[3, r]
        coarse = deepest ** (step / (COARSE_STEPS - 1))
        fine = 1 + reach * (2 * (step - COARSE_STEPS) / (FINE_STEPS - 1) - 1)
        for r in range(LANES):
            shrink[r] = coarse if step < COARSE_STEPS else centre[r] * fine
        for variant in range(min(mode + 1, 3)):
            _propose(ends, shrink, variant, levels, mode, state)
            _accumulate(values, importance, levels, state)
            _keep_better(state, shrink, total, mode, best)
    return best


def search_ranges(
    weight: np.ndarray, importance: np.ndarray, group: int, levels: np.ndarray, mode: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's (scale, offset) of least weighted squared error, both [rows, groups].

    `weight` is float32 [rows, cols] and `importance` float32 [cols], of order 1. Modes with an
    offset need levels that start at 0.
    """
    rows, cols = weight.shape
    scale, offset = (np.empty((rows, cols // group), np.float32) for _ in range(2))
    arguments = weight, importance, group, levels, mode, scale, offset
    share_rows(_search_ranges, rows, cols, LANES, *arguments)
    return scale, offset


@njit(cache=True, nogil=True)
def _search_ranges(
    start: int,
    stop: int,
    weight: np.ndarray,
    importance: np.ndarray,
    group: int,
    levels: np.ndarray,
    mode: int,
    scale: np.ndarray,
    offset: np.ndarray,
) -> None:
    for row in range(start, stop, LANES):
        lanes = min(LANES, stop - row)
        for g in range(scale.shape[1]):
            values, weights = _gather(weight, importance, row, g * group, group)
            best = _search_group(values, weights, levels, mode)
            for r in range(lanes):
                scale[row + r, g], offset[row + r, g] = best[1, r], best[2, r]


def grid_errors(
    weight: np.ndarray,
    importance: np.ndarray,
    levels: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
) -> np.ndarray:
    """Weighted squared error of nearest rounding on each of several grids.

    `scale`, `offset` and the result are [grids, rows, groups].
    """
    (rows, cols), errors = weight.shape, np.empty(scale.shape, np.float32)
    share_rows(_grid_errors, rows, cols, LANES, weight, importance, levels, scale, offset, errors)
    return errors


@njit(cache=True, nogil=True)
def _grid_errors(
    start: int,
    stop: int,
    weight: np.ndarray,
    importance: np.ndarray,
    levels: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    errors: np.ndarray,
) -> None:
    grids, _, groups = scale.shape
    group = weight.shape[1] // groups
    for row in range(start, stop, LANES):
        lanes = min(LANES, stop - row)
        state = _new_state(levels)
        for g in range(groups):
            values, weights = _gather(weight, importance, row, g * group, group)
            for k in range(grids):
                for r in range(lanes):
                    state[_SCALE + r] = scale[k, row + r, g]
                    state[_SHIFT + r] = offset[k, row + r, g]
                _accumulate(values, weights, levels, state)
                for r in range(lanes):
                    errors[k, row + r, g] = state[_EE + r]


def round_block(
    weight: np.ndarray,
    carried: np.ndarray,
    coupling: np.ndarray,
    group_of: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    levels: np.ndarray,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Round a block of columns in turn, each one making up for the errors of those before it.

    Column j rounds `weight[j] + carried[j] + sum(coupling[i, j] * errors[i] for i < j)`.
    Matrices are transposed here: `weight`, `carried` and the outputs `codes` and `errors`
    (weight minus decoded value) are [block, rows]; `scale` and `offset` are [groups, rows], and
    `group_of` [block] gives each column's group.
    """
    block, rows = weight.shape
    arguments = weight, carried, coupling, group_of, scale, offset, levels, codes, errors
    share_rows(_round_block, rows, block, LANES, *arguments)


@njit(cache=True, nogil=True, fastmath=_FAST, error_model="numpy")
def _round_block(
    start: int,
    stop: int,
    weight: np.ndarray,
    carried: np.ndarray,
    coupling: np.ndarray,
    group_of: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    levels: np.ndarray,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    block = len(weight)
    table, first = _is_table(levels), levels[0]
    searched = table and len(levels) != 16
    code_of = np.zeros(256, np.uint8)  # by a level's distance from the first
    for k in range(16 if table and not searched else 0):
        code_of[np.uint8(levels[k] - first)] = k
    for row in range(start, stop, LANES):
        lanes = min(LANES, stop - row)
        state = _new_state(levels)
        # Padded by three columns, so that earlier errors can be added four at a time.
        made = np.zeros((block + 3, LANES), np.float32)
        total = np.zeros(LANES, np.float32)
        factors = np.zeros(block + 3, np.float32)
        for j in range(block):
            column, extra = weight[j, row:], carried[j, row:]
            scales, offsets = scale[group_of[j], row:], offset[group_of[j], row:]
            for r in range(lanes):
                state[_SCALE + r] = scales[r]
                total[r] = column[r] + extra[r] - offsets[r]
            for i in range(j):
                factors[i] = coupling[i, j]
            for i in range(0, j, 4):
                f0, f1, f2, f3 = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
                for r in range(LANES):
                    near = f0 * made[i, r] + f1 * made[i + 1, r]
                    total[r] += near + (f2 * made[i + 2, r] + f3 * made[i + 3, r])
            _invert_scales(state)
            for r in range(LANES):
                state[_LEVEL + r] = total[r] * state[_INVERSE + r]
            new, error, code = made[j], errors[j, row:], codes[j, row:]
            if searched:
                for r in range(lanes):
                    code[r] = _nearest_index(levels, state[_LEVEL + r])
                    state[_LEVEL + r] = levels[code[r]]
            elif table:
                _snap_to_table(state[_LEVEL : _LEVEL + LANES], levels)
                for r in range(lanes):
                    code[r] = code_of[np.uint32(state[_LEVEL + r] - first)]
            else:
                _snap_to_integers(state[_LEVEL : _LEVEL + LANES], state[_LOW:], state[_HIGH:])
                for r in range(lanes):
                    code[r] = np.int32(state[_LEVEL + r] - first)
            for r in range(lanes):
                new[r] = error[r] = column[r] - (scales[r] * state[_LEVEL + r] + offsets[r])
