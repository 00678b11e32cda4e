"""CUDA twins of the products of packed layers, on the same layouts.

Each thread owns one output, and neighbouring threads read neighbouring rows. Nothing here needs
a warp's help, so numba's simulator runs it all.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from bitkernels.tiles import BLOCK, ROWS, TABLE, Kind

THREADS = 128
_OFFSET, _ZERO_POINT, _TABLE = int(Kind.OFFSET), int(Kind.ZERO_POINT), int(Kind.TABLE)


def launch(kernel: Any, count: int, *arguments: Any) -> None:
    """Run at least `count` threads."""
    if count:
        kernel[math.ceil(count / THREADS), min(count, THREADS)](*arguments)


@cuda.jit
def quantize_blocks(x: Any, out: Any) -> None:
    """As `reference.quantize_blocks`, a thread for each token."""
    token, limit = cuda.grid(1), np.float32(0)
    if token >= len(x):
        return
    for sweep in range(2):  # the first finds the mean peak
        for start in range(0, x.shape[1], BLOCK):
            peak = np.float32(1e-30)
            for i in range(start, start + BLOCK):
                peak = max(peak, abs(x[token, i]))
            if not sweep:
                limit += 2 * peak * BLOCK / x.shape[1]
                continue
            for i in range(start, start + BLOCK):
                code = np.float32(round(x[token, i] * (np.float32(127) / peak)))
                out[token, i] = x[token, i] if peak > limit else code * (peak / np.float32(127))


@cuda.jit
def multiply(
    codes: Any, scales: Any, row_scales: Any, bias: Any, kind: int, zero: float, x: Any, out: Any
) -> None:
    """`codes` is [tiles, blocks, 64 * bits]; `scales` float [tiles, groups, 1 or 2, 16]."""
    index = cuda.grid(1)
    if index >= out.size:
        return
    token, row = index // out.shape[1], index % out.shape[1]
    tile, lane, bits = row // ROWS, row % ROWS, codes.shape[2] // 64
    group_width, total = x.shape[1] // scales.shape[1], np.float32(0)
    for group in range(scales.shape[1]):
        scale = np.float32(scales[tile, group, 0, lane])
        second = np.float32(scales[tile, group, scales.shape[2] - 1, lane])
        offset = (
            second
            if kind == _OFFSET
            else -scale * (second if kind == _ZERO_POINT else np.float32(zero))
        )
        for column in range(group * group_width, (group + 1) * group_width):
            block, vector, byte = column // BLOCK, column % BLOCK // 4, 4 * lane + column % 4
            code = shift = 0
            for width in (8, 4, 2, 1):
                if bits & width:
                    stored = np.int64(codes[tile, block, 64 * (shift + vector * width // 8) + byte])
                    code |= (stored >> (vector * width % 8) & ((1 << width) - 1)) << shift  # type: ignore[assignment]
                    shift += width
            level = np.float32(TABLE[code] + 128 if kind == _TABLE else code)
            total += (scale * level + offset) * x[token, column]
    out[token, row] = total * row_scales[row] + bias[row]


@cuda.jit
def differences(x: Any, weights: Any, out: Any) -> None:
    """As `BitMatrix.differences`, with `weights` as uint32 [words, rows]."""
    index = cuda.grid(1)
    if index < out.size:
        token, row, count = index // out.shape[1], index % out.shape[1], 0
        for word in range(len(weights)):
            count += cuda.popc(x[token, word] ^ weights[word, row])
        out[token, row] = count


@cuda.jit
def gather_windows(x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, out: Any) -> None:
    """As `windows.gather_windows`. With either product it makes a convolution."""
    index = cuda.grid(1)
    if index >= out.size:
        return
    at, place = index % out.shape[3], index // out.shape[3]
    column, line = place % out.shape[2], place // out.shape[2]
    image, row, tap = line // out.shape[1], line % out.shape[1], at // x.shape[3]
    y = row * stride[0] - padding[0] + tap // kernel[1] * dilation[0]
    z = column * stride[1] - padding[1] + tap % kernel[1] * dilation[1]
    out[image, row, column, at] = 0
    if 0 <= y < x.shape[1] and 0 <= z < x.shape[2]:
        out[image, row, column, at] = x[image, y, z, at % x.shape[3]]


@cuda.jit
def logic(operation: int, a: Any, b: Any, out: Any) -> None:
    """As `windows.logic`."""
    i = cuda.grid(1)
    if i < len(out):
        out[i] = a[i] & b[i] if operation == 0 else a[i] | b[i] if operation == 1 else a[i] ^ b[i]
