"""One token through a whole Llama-like model, in one call.

The step is a list of phases, each cut into tasks. Threads claim tasks with an atomic counter and
spin until a phase is done, since waking a sleeping thread takes longer than a phase. Nothing waits
for a thread that holds no task, so it finishes however few of them really run.
"""

from typing import Any

import numpy as np
from numba import njit, prange, types
from numba.extending import intrinsic

from bitkernels.products import quantize_row, run_tiles
from bitkernels.tiles import BLOCK, BLOCKS, ROWS, TILES
from bitkernels.vectors import F32, I64, constant

Q, K, V, OUT, GATE, UP, DOWN = range(7)  # a block's matrices
_PHASES = 5  # of a block: q, k and v; attention; its output; gate and up; down
_FAST = {"contract", "reassoc", "nsz", "arcp"}
_ZERO, _ONE = np.float32(0), np.float32(1)


def _counter(builder: Any, context: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [values[1]])


@intrinsic
def _increment(context: Any, counters: Any, index: Any) -> Any:
    """Returns the value before."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _counter(builder, context, signature, values)
        return builder.atomic_rmw("add", pointer, constant(I64, 1), "acq_rel")

    return types.int64(counters, types.int64), generate


@intrinsic
def _read(context: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_counter(builder, context, signature, values), "acquire", 8)

    return types.int64(counters, types.int64), generate


@intrinsic
def _as_float(context: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _, builder, __, values: builder.bitcast(
        values[0], F32
    )


@njit(cache=True, inline="always", fastmath={"contract"})
def _exp(x: np.float32) -> np.float32:
    """Good to 2e-7, and unlike the library's it is vectorized."""
    x = min(max(x, np.float32(-87)), np.float32(87))
    n = np.floor(x * np.float32(1.44269504) + np.float32(0.5))
    r = x - n * np.float32(0.693359375) + n * np.float32(2.12194440e-4)
    series = np.float32(1 / 120) + r * np.float32(1 / 720)
    series = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * series)
    series = _ONE + r * (_ONE + r * (np.float32(0.5) + r * series))
    return series * _as_float(np.int32((np.int32(n) + 127) << 23))


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _normalize(x: np.ndarray, gains: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    squares = _ZERO
    for i in range(len(gains)):
        squares += x[i] * x[i]
    factor = np.float32(1 / np.sqrt(squares / len(gains) + epsilon))
    for i in range(len(gains)):
        out[i] = x[i] * factor * gains[i]


@njit(cache=True, fastmath=_FAST)
def _rotate(
    x: np.ndarray, gains: np.ndarray, epsilon: float, turns: np.ndarray, out: np.ndarray
) -> None:
    """One head: its norm, if it has one, and RoPE. `turns` is [2, width / 2]: cosines and sines."""
    half = turns.shape[1]
    if len(gains):
        _normalize(x, gains, epsilon, out)
        x = out
    for i in range(half):
        a, b = x[i], x[half + i]
        out[i], out[half + i] = a * turns[0, i] - b * turns[1, i], b * turns[0, i] + a * turns[1, i]


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _attend(
    query: np.ndarray, keys: np.ndarray, values: np.ndarray, scores: np.ndarray, out: np.ndarray
) -> None:
    """Over the first `len(scores)` places of `keys` and `values` [capacity, width]."""
    width, top, total = len(query), np.float32(-3e38), _ZERO
    factor = np.float32(1 / np.sqrt(width))
    for place in range(len(scores)):
        score = _ZERO
        for i in range(width):
            score += query[i] * keys[place, i]
        scores[place] = score * factor
        top = max(top, scores[place])
    for place in range(len(scores)):
        scores[place] = _exp(scores[place] - top)
    for place in range(len(scores)):
        total += scores[place]
    for i in range(width):
        out[i] = _ZERO
    whole = len(scores) // 4 * 4
    for p in range(0, whole, 4):
        a, b, c, d = scores[p], scores[p + 1], scores[p + 2], scores[p + 3]
        for i in range(width):
            out[i] += (
                a * values[p, i]
                + b * values[p + 1, i]
                + c * values[p + 2, i]
                + d * values[p + 3, i]
            )
    for p in range(whole, len(scores)):
        for i in range(width):
            out[i] += scores[p] * values[p, i]
    for i in range(width):
        out[i] /= total


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _gate(gates: np.ndarray, ups: np.ndarray) -> None:
    for i in range(len(gates)):
        gates[i] = ups[i] * gates[i] / (_ONE + _exp(-gates[i]))


@njit(cache=True)
def _add(total: np.ndarray, more: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += more[i]


@njit(cache=True, nogil=True)
def _work(model: tuple, state: tuple, counters: np.ndarray, threads: int) -> None:
    matrices, head, norms, head_norms, heads, epsilon = model
    rows, cache, place, turns, logits = state
    # Row 7 is the residual stream, and row 8 attention's output. The rest are by matrix.
    stream, attended, width = rows[7], rows[8], cache.shape[4]
    x, codes = np.zeros(rows.shape[1], np.float32), np.empty(2 * rows.shape[1], np.int8)
    sums, scores = np.empty(rows.shape[1] // 4, np.float32), np.empty(place + 1, np.float32)
    query, key = np.empty(width, np.float32), np.empty(width, np.float32)
    last = _PHASES * len(matrices)
    for phase in range(last + 1):
        block, step = min(phase, last - 1) // _PHASES, _PHASES if phase == last else phase % _PHASES
        own = matrices[block]
        first = head if phase == last else own[(Q, Q, OUT, GATE, DOWN, Q)[step]]
        tasks = heads if step == 1 else threads * (8 if phase == last else 2)
        source, ready = attended if step == 2 else rows[GATE] if step == 4 else x, step == 1
        for _ in range(tasks):
            task = _increment(counters, 16 * phase)
            if task >= tasks:
                break
            if not ready:  # only now: without a task, a late thread could read a later phase's data
                if step in (0, 3, _PHASES):
                    _normalize(stream, norms[2 * block + (step > 0) + (step > 3)], epsilon, x)
                quantize_row(source[: first[BLOCKS] * BLOCK], codes, sums)
                ready = True
            start, stop = first[TILES] * task // tasks, first[TILES] * (task + 1) // tasks
            if step == 0:
                for m in (Q, K, V):
                    start, stop = own[m, TILES] * task // tasks, own[m, TILES] * (task + 1) // tasks
                    run_tiles(own[m], start, stop, source, codes, sums, 1, rows[m])
            elif step == 1:
                shared = task * cache.shape[2] // heads
                keys, values = cache[block, 0, shared], cache[block, 1, shared]
                _rotate(rows[Q, task * width :], head_norms[block, 0], epsilon, turns, query)
                _rotate(rows[K, shared * width :], head_norms[block, 1], epsilon, turns, key)
                for i in range(width):  # the heads of a group all write the same values
                    keys[place, i], values[place, i] = key[i], rows[V, shared * width + i]
                _attend(query, keys, values, scores, attended[task * width :])
            elif step == 3:
                for m in (GATE, UP):
                    run_tiles(own[m], start, stop, source, codes, sums, 1, rows[m])
                _gate(rows[GATE, start * ROWS : stop * ROWS], rows[UP, start * ROWS :])
            else:
                out = logits if phase == last else rows[OUT]
                run_tiles(first, start, stop, source, codes, sums, 1, out)
                if phase < last:
                    _add(stream[start * ROWS : stop * ROWS], out[start * ROWS :])
            _increment(counters, 16 * phase + 8)
        while _read(counters, 16 * phase + 8) < tasks:
            pass


@njit(cache=True, nogil=True, parallel=True)
def decode_step(
    matrices: np.ndarray,
    head: np.ndarray,
    norms: np.ndarray,
    head_norms: np.ndarray,
    heads: int,
    epsilon: float,
    rows: np.ndarray,
    cache: np.ndarray,
    place: int,
    turns: np.ndarray,
    logits: np.ndarray,
    counters: np.ndarray,
    threads: int,
) -> None:
    """Fill `logits`, and `place` of the `cache` [depth, 2, shared heads, capacity, head width].

    `matrices` is [depth, 7, descriptor]; `norms` [2 * depth + 1, width]; `head_norms` [depth, 2,
    head width or 0]. `rows` is [9, the longest padded side] of zeros, with the token's embedding
    in row 7. `counters` comes from `new_counters`.
    """
    for _ in prange(threads):
        model = (matrices, head, norms, head_norms, heads, epsilon)
        _work(model, (rows, cache, place, turns, logits), counters, threads)


def new_counters(depth: int) -> np.ndarray:
    """Tasks claimed and tasks done for each phase, a cache line apart."""
    return np.zeros(16 * (_PHASES * depth + 1), np.int64)
