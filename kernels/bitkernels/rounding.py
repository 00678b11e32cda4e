"""Range search and error-feedback rounding.

A grid decodes as `scale * levels[code] + offset`, with one scale and offset for each group of a
row. `levels` is ascending float32: consecutive integers, or any table.

Rows are independent, so every kernel gives a thread a tile of `LANES` rows and puts one row in
each SIMD lane: the inner loops have a constant length and no reduction. The kernels share one
file because numba's cache does not notice a change to a helper in another.
"""

import numpy as np
from numba import njit, prange

LANES = 64

# What the range search may choose, besides a positive scale:
POSITIVE = 0  # nothing more: the offset is 0
SIGNED = 1  # the scale's sign; the offset is 0
ZERO_POINT = 2  # an offset that puts one level at exactly 0
OFFSET = 3  # any offset
NEGATIVE_OFFSET = 4  # an offset of at most 0

# Each thread's state is one flat array of lane vectors at these constant positions, which lets
# LLVM see that they do not overlap.
_SCALE, _SHIFT, _INVERSE, _LOW, _HIGH, _UNITS, _LEVEL = (i * LANES for i in range(7))
_EE, _EL, _LL, _E, _L = (i * LANES for i in range(7, 12))  # weighted sums: e = error, l = level
_STATE = 12 * LANES

_COARSE_STEPS = 6
_FINE_STEPS = 9
_TINY = np.float32(1e-36)  # below this a scale has no float32 reciprocal
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_FAST = {"contract", "nnan", "ninf", "nsz"}


@njit(cache=True)
def _is_table(levels: np.ndarray) -> bool:
    return levels[-1] - levels[0] != len(levels) - 1


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _invert_scales(state: np.ndarray) -> None:
    for r in range(LANES):
        scale = state[_SCALE + r]
        state[_INVERSE + r] = _ONE / scale if abs(scale) > _TINY else _ZERO


@njit(inline="always", fastmath=_FAST)
def _nearest(state: np.ndarray, levels: np.ndarray, table: bool) -> None:
    """Set each lane's level to the one nearest its value, given in units of the scale."""
    if table:
        first = levels[0]
        for r in range(LANES):
            state[_LEVEL + r] = first
        for k in range(1, len(levels)):
            level = levels[k]
            middle = _HALF * (levels[k - 1] + level)
            for r in range(LANES):
                step = level if state[_UNITS + r] > middle else first
                state[_LEVEL + r] = max(state[_LEVEL + r], step)
    else:
        for r in range(LANES):
            level = np.rint(state[_UNITS + r])
            state[_LEVEL + r] = min(max(level, state[_LOW + r]), state[_HIGH + r])


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _accumulate(
    values: np.ndarray, importance: np.ndarray, levels: np.ndarray, state: np.ndarray
) -> None:
    """Round `values` [group, LANES] on each lane's grid and leave the weighted sums in `state`."""
    table = _is_table(levels)
    _invert_scales(state)
    for i in range(_EE, _STATE):
        state[i] = _ZERO
    for c in range(len(importance)):
        column = values[c]
        for r in range(LANES):
            state[_UNITS + r] = (column[r] - state[_SHIFT + r]) * state[_INVERSE + r]
        _nearest(state, levels, table)
        weight = importance[c]
        for r in range(LANES):
            level = state[_LEVEL + r]
            error = column[r] - state[_SHIFT + r] - state[_SCALE + r] * level
            state[_EE + r] += weight * error * error
            state[_EL + r] += weight * error * level
            state[_LL + r] += weight * level * level
            state[_E + r] += weight * error
            state[_L + r] += weight * level


@njit(cache=True)
def _new_state(levels: np.ndarray) -> np.ndarray:
    state = np.zeros(_STATE, np.float32)
    for r in range(LANES):
        state[_LOW + r], state[_HIGH + r] = levels[0], levels[-1]
    return state


@njit(cache=True)
def _gather(weight: np.ndarray, row: int, column: int, values: np.ndarray) -> int:
    """Transpose one tile of one group into `values`; return how many lanes hold a row."""
    lanes = min(LANES, len(weight) - row)
    for r in range(lanes):
        for c in range(len(values)):
            values[c, r] = weight[row + r, column + c]
    return lanes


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
            zero = min(max(np.rint(-start / max(scale, _TINY)), _ZERO), last)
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
    # Few levels and long groups gain from more clipping.
    deepest = 1.0 + min(2.0, 0.8 * np.sqrt(len(values)) / len(levels))
    reach = min(0.12, 1.6 / len(levels))
    for step in range(_COARSE_STEPS + _FINE_STEPS):
        for r in range(LANES):
            if step == _COARSE_STEPS:
                centre[r] = best[3, r]
        coarse = deepest ** (step / (_COARSE_STEPS - 1))
        fine = 1 + reach * (2 * (step - _COARSE_STEPS) / (_FINE_STEPS - 1) - 1)
        for r in range(LANES):
            shrink[r] = coarse if step < _COARSE_STEPS else centre[r] * fine
        for variant in range(min(mode + 1, 3)):
            _propose(ends, shrink, variant, levels, mode, state)
            _accumulate(values, importance, levels, state)
            _keep_better(state, shrink, total, mode, best)
    return best


@njit(cache=True, parallel=True)
def search_ranges(
    weight: np.ndarray, importance: np.ndarray, group: int, levels: np.ndarray, mode: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's (scale, offset) of least weighted squared error, both [rows, groups].

    `weight` is float32 [rows, cols] and `importance` float32 [cols], of order 1. Modes with an
    offset need levels that start at 0.
    """
    rows, groups = len(weight), weight.shape[1] // group
    scale, offset = np.empty((rows, groups), np.float32), np.empty((rows, groups), np.float32)
    for tile in prange((rows + LANES - 1) // LANES):
        row = np.int64(tile) * LANES
        values = np.zeros((group, LANES), np.float32)
        for g in range(groups):
            lanes = _gather(weight, row, g * group, values)
            best = _search_group(values, importance[g * group : (g + 1) * group], levels, mode)
            for r in range(lanes):
                scale[row + r, g], offset[row + r, g] = best[1, r], best[2, r]
    return scale, offset


@njit(cache=True, parallel=True)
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
    grids, rows, groups = scale.shape
    group = weight.shape[1] // groups
    errors = np.empty(scale.shape, np.float32)
    for tile in prange((rows + LANES - 1) // LANES):
        row = np.int64(tile) * LANES
        values = np.zeros((group, LANES), np.float32)
        state = _new_state(levels)
        for g in range(groups):
            lanes = _gather(weight, row, g * group, values)
            for k in range(grids):
                for r in range(lanes):
                    state[_SCALE + r] = scale[k, row + r, g]
                    state[_SHIFT + r] = offset[k, row + r, g]
                _accumulate(values, importance[g * group : (g + 1) * group], levels, state)
                for r in range(lanes):
                    errors[k, row + r, g] = state[_EE + r]
    return errors


@njit(cache=True, parallel=True, fastmath=_FAST, error_model="numpy")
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
    Matrices are transposed here: `weight`, `carried` and the outputs `codes` (uint8) and `errors`
    (weight minus decoded value) are [block, rows]; `scale` and `offset` are [groups, rows], and
    `group_of` [block] gives each column's group.
    """
    block, rows = weight.shape
    table = _is_table(levels)
    for tile in prange((rows + LANES - 1) // LANES):
        row = np.int64(tile) * LANES
        lanes = min(LANES, rows - row)
        state = _new_state(levels)
        made = np.zeros((block, LANES), np.float32)
        for j in range(block):
            g = group_of[j]
            for r in range(lanes):
                state[_SCALE + r], state[_SHIFT + r] = scale[g, row + r], offset[g, row + r]
                state[_UNITS + r] = weight[j, row + r] + carried[j, row + r] - offset[g, row + r]
            for i in range(j):
                factor, earlier = coupling[i, j], made[i]
                if factor != 0:
                    for r in range(LANES):
                        state[_UNITS + r] += factor * earlier[r]
            _invert_scales(state)
            for r in range(LANES):
                state[_UNITS + r] *= state[_INVERSE + r]
            _nearest(state, levels, table)
            for r in range(lanes):
                level = state[_LEVEL + r]
                made[j, r] = weight[j, row + r] - (state[_SCALE + r] * level + state[_SHIFT + r])
                errors[j, row + r] = made[j, r]
                if table:
                    code = 0
                    for k in range(len(levels)):
                        code += levels[k] < level
                    codes[j, row + r] = code
                else:
                    codes[j, row + r] = np.int32(level - levels[0])
