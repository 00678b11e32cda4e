"""Threaded products of float32 inputs with a matrix that is packed in tiles."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic

from bitkernels.packing import pack_plane
from bitkernels.tiles import BLOCK, BLOCKS, CODES, KERNEL, ROW_SCALES, ROWS, SPAN, TILES, planes
from bitkernels.vectors import F32, I8, I32, I64, Emitter, constant

_TOKEN_BYTES = 1 << 17  # of inputs that stay in the cache while the tiles pass by


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line."""
    room = np.empty(array.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def padded(array: np.ndarray, *multiples: int) -> np.ndarray:
    widths = [(0, -side % multiple) for side, multiple in zip(array.shape, multiples, strict=True)]
    return np.pad(array, widths) if any(after for _, after in widths) else array


def tile_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint8 [rows, cols] as [tiles, blocks, 64 * bits]."""
    codes = padded(codes, ROWS, BLOCK)
    tiles, blocks = codes.shape[0] // ROWS, codes.shape[1] // BLOCK
    fours = np.ascontiguousarray(codes).view(np.uint32).reshape(tiles, ROWS, -1)
    vectors = np.ascontiguousarray(fours.swapaxes(1, 2)).view(np.uint8).reshape(tiles * blocks, -1)
    parts = [vectors if w == 8 else pack_plane(vectors, shift, w, 64) for shift, w in planes(bits)]
    return aligned(np.hstack(parts).reshape(tiles, blocks, -1))


def tile_values(values: np.ndarray) -> np.ndarray:
    """[rows, n] as [tiles, n, 16]."""
    return aligned(padded(values, ROWS, 1).reshape(-1, ROWS, values.shape[1]).swapaxes(1, 2))


@intrinsic
def call_kernel(context: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function = builder.inttoptr(
            values[0], ir.FunctionType(ir.VoidType(), [I64] * 8).as_pointer()
        )
        builder.call(function, [builder.extract_value(values[1], index) for index in range(8)])

    return types.void(types.int64, types.UniTuple(types.int64, 8)), generate


@intrinsic
def _quantize_block(context: Any, x: Any, codes: Any, sums: Any) -> Any:
    """32 floats to int8, and (scale, sum, sum of the first 16, sum of the rest) of the result."""

    def generate(context: Any, builder: Any, signature: Any, addresses: Any) -> None:
        e, b, floats = Emitter(builder, "portable"), builder, ir.VectorType(F32, BLOCK)
        values, integers = e.load(floats, addresses[0]), ir.VectorType(I32, BLOCK)
        # As integers, magnitudes order as they do as floats, and a NaN comes out on top.
        sizes = b.and_(b.bitcast(values, integers), constant(integers, 0x7FFFFFFF))
        peak = b.bitcast(e.call("llvm.vector.reduce.smax.v32i32", I32, sizes), F32)
        scale, usable = (
            b.fdiv(peak, constant(F32, 127)),
            b.fcmp_ordered(">", peak, constant(F32, 1e-30)),
        )
        inverse = b.select(usable, b.fdiv(constant(F32, 127), peak), constant(F32, 0))
        # Adding 1.5 * 2**23 rounds, and leaves the integer in the lowest bits.
        shifted = b.fadd(b.fmul(values, e.splat(inverse, BLOCK)), constant(floats, 1.5 * 2**23))
        rounded = b.sub(b.bitcast(shifted, integers), constant(integers, 0x4B400000))
        e.store(b.trunc(rounded, ir.VectorType(I8, BLOCK)), addresses[1])
        halves = (e.pick(rounded, rounded, list(range(start, start + 16))) for start in (0, 16))
        low, high = (e.call("llvm.vector.reduce.add.v16i32", I32, half) for half in halves)
        totals = [b.fmul(scale, b.sitofp(total, F32)) for total in (b.add(low, high), low, high)]
        for index, value in enumerate([scale, *totals]):
            e.store(value, addresses[2], 4 * index)

    return types.void(types.int64, types.int64, types.int64), generate


@njit(cache=True, nogil=True)
def quantize_row(x: np.ndarray, codes: np.ndarray, sums: np.ndarray) -> None:
    """Each block of `x` gets two sets of 32 `codes` and of four `sums`.

    An outlier coarsens its whole block. So where a block's peak is over twice the row's mean peak,
    the second set holds what the first one lost. Elsewhere its scale is 0.
    """
    blocks, limit, rest = len(x) // BLOCK, np.float32(0), np.empty(BLOCK, np.float32)
    for block in range(blocks):
        first = (_address(codes) + 2 * BLOCK * block, _address(sums) + 32 * block)
        _quantize_block(_address(x) + 4 * BLOCK * block, first[0], first[1])
        limit += sums[8 * block]
    for block in range(blocks):
        scale = sums[8 * block]
        if scale * blocks > 2 * limit:
            for i in range(BLOCK):
                rest[i] = x[BLOCK * block + i] - scale * codes[2 * BLOCK * block + i]
            second = (_address(codes[2 * BLOCK * block + BLOCK :]), _address(sums[8 * block + 4 :]))
            _quantize_block(_address(rest), second[0], second[1])
        else:
            for i in range(4, 8):
                sums[8 * block + i] = 0
    _keep(rest)


@njit(cache=True)
def _keep(array: np.ndarray) -> None:
    """numba frees an array after its last use, and taking its address is a use."""
    array[0] = 0


@njit(cache=True, inline="always")
def _address(array: np.ndarray) -> np.int64:
    return np.int64(array.ctypes.data)


@njit(cache=True, nogil=True)
def run_tiles(
    matrix: np.ndarray,
    start: int,
    stop: int,
    x: np.ndarray,
    codes: np.ndarray,
    sums: np.ndarray,
    tokens: int,
    out: np.ndarray,
) -> None:
    """Some tiles of `out` [tokens, padded rows]. The kernel reads `x`, or `codes` and `sums`."""
    inputs = (_address(x), _address(codes), _address(sums))
    span = (_address(matrix), np.int64(start), np.int64(stop))
    call_kernel(matrix[KERNEL], (*span, *inputs, np.int64(tokens), _address(out)))


@njit(cache=True, nogil=True)
def _run_part(
    matrix: np.ndarray,
    part: int,
    parts: int,
    x: np.ndarray,
    codes: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    start, stop = (matrix[TILES] * part) // parts, (matrix[TILES] * (part + 1)) // parts
    step = max(4, _TOKEN_BYTES // x.shape[1] // 4 * 4)
    for first in range(0, len(x), step):
        count = min(step, len(x) - first)
        run_tiles(matrix, start, stop, x[first], codes[first], sums[first], count, out[first])


@njit(cache=True, nogil=True, parallel=True)
def _run_parts(
    matrix: np.ndarray,
    parts: int,
    x: np.ndarray,
    codes: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    for part in prange(parts):
        _run_part(matrix, np.int64(part), parts, x, codes, sums, out)


@njit(cache=True, nogil=True)
def multiply_codes(
    matrix: np.ndarray, x: np.ndarray, codes: np.ndarray, sums: np.ndarray, threads: int
) -> np.ndarray:
    """[tokens, padded rows]."""
    out = np.empty((len(x), matrix[TILES] * ROWS), np.float32)
    # Waking a thread takes as long as about this many blocks do.
    if threads == 1 or len(x) * matrix[TILES] * matrix[BLOCKS] < 2048:
        _run_part(matrix, 0, 1, x, codes, sums, out)
    else:
        _run_parts(matrix, threads, x, codes, sums, out)
    return out


@njit(cache=True, nogil=True)
def multiply(matrix: np.ndarray, x: np.ndarray, quantize: bool, threads: int) -> np.ndarray:
    """`x` is [tokens, padded cols]. With `quantize`, each of its blocks is rounded to int8."""
    codes = np.empty((len(x), 2 * x.shape[1] * quantize), np.int8)
    sums = np.empty((len(x), x.shape[1] // 4 * quantize), np.float32)
    for token in range(len(x) * quantize):
        quantize_row(x[token], codes[token], sums[token])
    return multiply_codes(matrix, x, codes, sums, threads)


@njit(cache=True, nogil=True, parallel=True)
def multiply_decoded(decoder: np.ndarray, dense: int, x: np.ndarray, threads: int) -> np.ndarray:
    """For many tokens: decode each tile once, for the float32 kernel at the address `dense`."""
    out = np.empty((len(x), decoder[TILES] * ROWS), np.float32)
    for part in prange(threads):
        _decoded_part(decoder, dense, x, np.int64(part), threads, out)
    return out


@njit(cache=True, nogil=True)
def _decoded_part(
    decoder: np.ndarray, dense: int, x: np.ndarray, part: int, parts: int, out: np.ndarray
) -> None:
    size = x.shape[1] * ROWS
    room = np.empty(size + 2 * ROWS, np.float32)
    room[:ROWS] = 1  # decoding has applied the rows' scales
    tile, matrix = (_address(room) + 8 * ROWS) & -64, decoder.copy()
    matrix[KERNEL], matrix[SPAN] = dense, matrix[BLOCKS]
    step = max(6, 2 * _TOKEN_BYTES // x.shape[1] // 12 * 6)
    for first in range(0, len(x), step):
        for at in range(matrix[TILES] * part // parts, matrix[TILES] * (part + 1) // parts):
            # A kernel looks for tile n at n tiles past the address that it is given.
            matrix[CODES], matrix[ROW_SCALES] = tile - 4 * size * at, _address(room) - 64 * at
            call_kernel(decoder[KERNEL], (_address(decoder), at, at + 1, 0, 0, 0, 0, matrix[CODES]))
            run_tiles(
                matrix, at, at + 1, x[first], room, room, min(step, len(x) - first), out[first]
            )


@njit(cache=True, nogil=True)
def gather_rows(decoder: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Decode those rows into `out` [len(rows), cols], with a descriptor of `Mode.DECODE`."""
    tile, last = np.empty((decoder[BLOCKS] * BLOCK, ROWS), np.float32), -1
    for i in range(len(rows)):
        if rows[i] // ROWS != last:
            last = rows[i] // ROWS
            # The kernel writes tile n at n tiles past the address that it is given.
            span = (_address(decoder), np.int64(last), np.int64(last + 1))
            call_kernel(decoder[KERNEL], (*span, 0, 0, 0, 0, _address(tile) - last * tile.nbytes))
        lane = rows[i] % ROWS
        for column in range(out.shape[1]):
            out[i, column] = tile[column, lane]
