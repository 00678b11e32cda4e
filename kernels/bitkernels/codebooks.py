"""Vector rounding with error feedback, to the codebooks of ggml's IQ1, IQ2 and IQ3 types.

Each SIMD lane holds one row of the matrix. A codebook's points take their coordinates from a few
levels, so under a diagonal metric a point's distance is the sum of two table entries, one for each
half of the point. That scan gives a shortlist, which is ranked under the vector's full metric.

A *code* names a vector. Its low 16 bits are the point's *label*: the number of each coordinate's
level, with the first coordinate lowest. Bit `16 + j` is set if coordinate j has a minus sign.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from bitkernels.lanes import (
    LANES,
    as_bits,
    from_bits,
    full,
    load,
    maximum,
    minimum,
    sqrt,
    stack_floats,
    stack_ints,
    store,
    to_floats,
    truncated,
    where,
)
from bitkernels.threads import share_rows

# What a code's signs apply to, and which of them can be stored:
FREE_SIGNS = 0  # the coordinates
EVEN_SIGNS = 1  # the coordinates, with an even number of minus signs in each run of 8
VECTOR_SHIFT = 2  # SHIFT, which is added to each coordinate, with one sign for a vector
GROUP_SHIFT = 3  # the same, with one sign for a group

SHIFT = 0.125
SIGNS_AT = 16
LABEL_MASK = 2**SIGNS_AT - 1
MAX_BLOCK = 128  # columns in one call
MAX_GROUP = 32
SHORTLIST = 3
LARGEST = 1e6  # of a value in units of the smallest scale, so that no sum overflows
SMALLEST_UNIT = 1e-30  # a smaller scale counts as 0
_MAX_VECTORS = MAX_GROUP // 4
_HALF_PATTERNS = 3**4
_helper = njit(
    cache=True, error_model="numpy", _nrt=False, forceinline=True
)  # no counting of references


class Codebook(NamedTuple):
    """A format's points, arranged for the search. A group's scale is `unit * (2 * number + 1)`."""

    points: np.ndarray  # float32 [points, length], without their signs
    labels: np.ndarray  # int32 [points]
    axes: tuple[int, ...]  # one for each coordinate
    signs: int
    group: int  # columns that share a scale
    scale_count: int
    spread: float  # the size of a group's values (see `_first_scale`) that suits a scale of 1
    levels: tuple[np.float32, ...]  # ascending, and evenly spaced but for the last
    level_bits: int
    half_labels: np.ndarray  # int32: the label of each pattern of levels that half a point can have
    second_halves: np.ndarray  # uint32 [n, 3]: a pattern, and its start and stop in `first_halves`
    first_halves: np.ndarray  # uint8: the patterns that make a point with it, in fours

    @property
    def length(self) -> int:
        return len(self.axes)


def arrange(
    points: np.ndarray, signs: int, group: int, scale_count: int, spread: float
) -> Codebook:
    levels = np.unique(points)
    digits, length = np.searchsorted(levels, points), points.shape[1]
    level_bits, half = (len(levels) - 1).bit_length(), length // 2
    places, shifts = len(levels) ** np.arange(half), level_bits * np.arange(length)
    patterns = np.arange(len(levels) ** half)[:, None] // places % len(levels)
    first, second = digits[:, :half] @ places, digits[:, half:] @ places
    second_halves, first_halves = [], list[int]()
    # Loops of one length follow one another, which the processor predicts best.
    for pattern in sorted(set(second), key=lambda pattern: np.sum(second == pattern)):
        partners, start = first[second == pattern], len(first_halves)
        first_halves += [*partners, *[partners[0]] * (-len(partners) % 4)]
        second_halves.append((pattern, start, len(first_halves)))
    return Codebook(
        points,
        (digits << shifts).sum(1, dtype=np.int32),
        tuple(range(length)),
        signs,
        group,
        scale_count,
        spread,
        tuple(levels),
        level_bits,
        (patterns << shifts[:half]).sum(1, dtype=np.int32),
        np.array(second_halves, np.uint32),
        np.array(first_halves, np.uint8),
    )


@_helper
def _decode(book: Codebook, code: Any, point: Any) -> None:
    levels, last = book.levels, len(book.levels) - 1
    for j in range(len(book.axes)):
        digit = (code >> (j * book.level_bits)) & ((1 << book.level_bits) - 1)
        even = levels[0] + to_floats(digit) * (levels[1] - levels[0])
        level = where(digit < last, even, levels[last])
        sign = (code >> (SIGNS_AT + j)) << 31
        if book.signs <= EVEN_SIGNS:
            point[j] = from_bits(as_bits(level) ^ sign)
        else:
            point[j] = level + from_bits(as_bits(full(SHIFT)) ^ sign)


@_helper
def _half_distances(book: Codebook, targets: Any, weights: np.ndarray, at: int, table: Any) -> None:
    """The distance of half a vector, from coordinate `at`, to every pattern of levels.

    What no level avoids is left out, so that one large term does not hide the others' digits.
    """
    distances, count, size = stack_floats(8), len(book.levels), 1
    table[0] = full(0.0)
    for j in range(at, at + len(book.axes) // 2):
        least = full(np.inf)
        for level in range(count):
            miss = targets[j] - book.levels[level]
            distances[level] = miss * miss * weights[j]
            least = minimum(least, distances[level])
        for level in range(count - 1, -1, -1):
            excess = distances[level] - least
            for pattern in range(size):
                table[level * size + pattern] = table[pattern] + excess
        size *= count


@_helper
def _shortlist(book: Codebook, targets: Any, weights: np.ndarray, keys: Any) -> None:
    """The nearest points under the diagonal metric `weights`, no two with the same second half.

    A key is a distance's bits with a label in place of the lowest. Floats of one sign are ordered
    as their bits are, so the least key names the nearest point.
    """
    first, second = stack_floats(_HALF_PATTERNS), stack_floats(_HALF_PATTERNS)
    first_keys, partners = stack_ints(_HALF_PATTERNS), book.first_halves
    _half_distances(book, targets, weights, 0, first)
    _half_distances(book, targets, weights, len(book.axes) // 2, second)
    for pattern in range(len(book.levels) ** (len(book.axes) // 2)):
        first_keys[pattern] = as_bits(first[pattern]) & ~255 | book.half_labels[pattern]
    best = runner_up = third = far = full(2**31 - 1)
    for n in range(len(book.second_halves)):
        pattern, start, stop = book.second_halves[n]
        near = far
        for i in range(np.uint64(start), np.uint64(stop), np.uint64(4)):
            a, b = first_keys[partners[i]], first_keys[partners[i + np.uint64(1)]]
            c, d = first_keys[partners[i + np.uint64(2)]], first_keys[partners[i + np.uint64(3)]]
            near = minimum(near, minimum(minimum(a, b), minimum(c, d)))
        label = near & 255 | book.half_labels[pattern] << (len(book.axes) // 2 * book.level_bits)
        key = as_bits(from_bits(near) + second[pattern]) & ~LABEL_MASK | label
        third = minimum(third, maximum(runner_up, key))
        runner_up = minimum(runner_up, maximum(best, key))
        best = minimum(best, key)
    keys[0], keys[1], keys[2] = best, runner_up, third


@_helper
def _choose_signs(book: Codebook, values: Any, weights: np.ndarray, at: int, codes: Any) -> Any:
    """The minus signs of the vector at column `at`, as bits.

    Where their number must be even, the sign that costs least gives way. If that lies in the
    run's next vector, it is left until that one's turn.
    """
    signs, odd = full(0), full(0)
    for j in range(len(book.axes)):
        signs |= where(values[at + j] < 0, 1 << j, 0)
    if book.signs == FREE_SIGNS:
        return signs
    for j in range(at % 8):
        odd ^= codes[at // len(book.axes) - 1] >> (SIGNS_AT + j) & 1
    least, cheapest = full(np.inf), full(0)
    for j in range(8 - at % 8):
        value = values[at + j]
        odd ^= where(value < 0, 1, 0)
        cost = maximum(value, 0 - value) * weights[at + j]
        cheapest = where(cost < least, 1 << j, cheapest)
        least = minimum(cost, least)
    return (signs ^ cheapest * odd) & ((1 << len(book.axes)) - 1)


@_helper
def _loss(book: Codebook, code: Any, values: Any, at: int, metric: Any, terms: Any) -> Any:
    """What this code adds to the loss. `terms` gets each column's error after feedback."""
    inverse, pivots, _ = metric
    _decode(book, code, terms)
    loss = full(0.0)
    for j in range(len(book.axes)):
        term = values[at + j] - terms[j]
        for i in range(j):
            term -= terms[i] * inverse[at + j, at + i]
        terms[j] = term
        loss += term * term * pivots[at + j]
    return loss


@_helper
def _round_group(book: Codebook, values: Any, shifts: Any, metric: Any, codes: Any) -> Any:
    """Round a group's vectors in turn at a scale of 1, and return the loss. `values` is spoilt.

    `shifts` is the range of signs to try for a shift: 0 is plus, and 1 is minus.
    """
    inverse, _, weights = metric
    targets, terms, keys = stack_floats(8), stack_floats(8), stack_ints(SHORTLIST)
    total = full(0.0)
    for vector in range(book.group // len(book.axes)):
        at, least, best = vector * len(book.axes), full(np.inf), full(0)
        for minus in range(shifts[0], shifts[1]):
            if book.signs <= EVEN_SIGNS:
                signs = _choose_signs(book, values, weights, at, codes)
                for j in range(len(book.axes)):
                    targets[j] = from_bits(as_bits(values[at + j]) ^ (signs >> j) << 31)
            else:
                signs = full(255 * minus)
                for j in range(len(book.axes)):
                    targets[j] = values[at + j] + (SHIFT if minus else -SHIFT)
            _shortlist(book, targets, weights[at:], keys)
            for rank in range(SHORTLIST):
                code = keys[rank] & LABEL_MASK | signs << SIGNS_AT
                loss = _loss(book, code, values, at, metric, terms)
                best, least = where(loss < least, code, best), minimum(loss, least)
        codes[vector] = best
        total += _loss(book, best, values, at, metric, terms)
        for later in range(at + len(book.axes), book.group):
            value = values[later]
            for i in range(len(book.axes)):
                value -= terms[i] * inverse[later, at + i]
            values[later] = value
    return total


@_helper
def _first_scale(book: Codebook, values: Any, tries: int) -> Any:
    """The lowest of `tries` scales around the one that the values' fourth moment suggests."""
    fourths = full(0.0)
    for j in range(book.group):
        square = values[j] * values[j]
        fourths += square * square
    number = (sqrt(sqrt(fourths / book.group)) / book.spread - 1) / 2
    return truncated(minimum(maximum(number + (1 - tries / 2), 0), book.scale_count - tries))


@_helper
def _search_scales(
    book: Codebook, values: Any, first: Any, tries: int, metric: Any, codes: Any
) -> Any:
    """Round a group at `tries` scales from `first` on. Keep the best's codes, and return it."""
    scaled, trial = stack_floats(MAX_GROUP), stack_ints(_MAX_VECTORS)
    least, best = full(np.inf), first
    for step in range(tries):
        scale = to_floats(2 * (first + step) + 1)
        reciprocal = 1 / scale
        for minus in range(2 if book.signs == GROUP_SHIFT else 1):
            for j in range(book.group):
                scaled[j] = values[j] * reciprocal
            shifts = minus, 2 if book.signs == VECTOR_SHIFT else minus + 1
            loss = _round_group(book, scaled, shifts, metric, trial) * scale * scale
            for vector in range(book.group // len(book.axes)):
                codes[vector] = where(loss < least, trial[vector], codes[vector])
            best, least = where(loss < least, first + step, best), minimum(loss, least)
    return best


@_helper
def _fill_metric(
    book: Codebook, coupling: np.ndarray, pivots: np.ndarray, at: int, metric: Any
) -> None:
    """For the group at column `at`: (U⁻¹)ᵀ, D, and the diagonal of each vector's U D Uᵀ."""
    inverse, own_pivots, weights = metric
    for j in range(book.group):
        own_pivots[j] = weights[j] = pivots[at + j]
        for k in range(j + 1, (j // len(book.axes) + 1) * len(book.axes)):
            weights[j] += coupling[at + j, at + k] * coupling[at + j, at + k] * pivots[at + k]
        for i in range(j):
            inverse[j, i] = -coupling[at + i, at + j]
        for k in range(j):
            for i in range(k):
                inverse[j, i] -= inverse[k, i] * coupling[at + k, at + j]


def round_vectors(
    book: Codebook,
    weight: np.ndarray,
    carried: np.ndarray,
    coupling: np.ndarray,
    pivots: np.ndarray,
    units: np.ndarray,
    tries: int,
    scales: np.ndarray,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Round a block of columns a group at a time, each making up for the errors before it.

    The loss is the sum of `pivots[j] * (carried[j] + sum(coupling[i, j] * errors[i] for i <= j))²`,
    with 1 for `coupling[j, j]`. As in `rounding.round_block`, matrices are transposed: `weight`,
    `carried` and the output `errors` are [block, rows], the output `codes` is int32
    [vectors, rows], and `units` and int32 `scales` are [groups, rows]. Each group tries `tries`
    scales and writes the best one's number. With no tries it reads the number instead.
    All are contiguous, and the rows are a multiple of LANES.
    """
    block, rows = weight.shape
    assert block <= MAX_BLOCK and block % book.group == 0 and rows % LANES == 0
    arguments = book, weight, carried, coupling, pivots, units, tries, scales, codes, errors
    share_rows(_round_vectors, rows, block, LANES, *arguments)


@njit(cache=True, nogil=True, error_model="numpy")
def _round_vectors(
    start: int,
    stop: int,
    book: Codebook,
    weight: np.ndarray,
    carried: np.ndarray,
    coupling: np.ndarray,
    pivots: np.ndarray,
    units: np.ndarray,
    tries: int,
    scales: np.ndarray,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    block = len(weight)
    made, values = stack_floats(MAX_BLOCK), stack_floats(MAX_GROUP)
    moves, point, chosen = stack_floats(MAX_GROUP), stack_floats(8), stack_ints(_MAX_VECTORS)
    inverses = np.empty((block, MAX_GROUP), np.float32)
    own_pivots, weights = np.empty(block, np.float32), np.empty(block, np.float32)
    for at in range(0, block, book.group):
        _fill_metric(book, coupling, pivots, at, (inverses[at:], own_pivots[at:], weights[at:]))
    for row in range(start, stop, LANES):
        for group in range(block // book.group):
            at, unit = group * book.group, load(units, group, row)
            metric = inverses[at:], own_pivots[at:], weights[at:]
            reciprocal = where(unit < SMALLEST_UNIT, 0, 1 / unit)
            for j in range(book.group):
                moves[j] = load(carried, at + j, row)
            for i in range(at):
                for j in range(book.group):
                    moves[j] += made[i] * coupling[i, at + j]
            for j in range(book.group):  # the values at which the group would add no loss
                value = load(weight, at + j, row) + moves[j]
                for i in range(j):
                    value += moves[i] * inverses[at + j, i]
                values[j] = minimum(maximum(value * reciprocal, -LARGEST), LARGEST)
            first = _first_scale(book, values, tries) if tries else load(scales, group, row)
            number = _search_scales(book, values, first, max(tries, 1), metric, chosen)
            store(scales, group, row, number)
            scale = unit * to_floats(2 * number + 1)
            for vector in range(book.group // len(book.axes)):
                store(codes, at // len(book.axes) + vector, row, chosen[vector])
                _decode(book, chosen[vector], point)
                for j in range(len(book.axes)):
                    column = at + vector * len(book.axes) + j
                    made[column] = load(weight, column, row) - scale * point[j]
                    store(errors, column, row, made[column])
