"""Products and convolutions of ±1 values that are packed as bits, and logic on those bits.

Bit i of a row is bit i % 32 of its uint32 word i // 32: 1 for +1, and 0 for -1 and for padding.
A dot product of n values is n minus twice the bits that differ.

Where the processor counts bits in vectors, or has no vector path, weights are [tiles, words, 16]
and the kernel is an xor and a count. AVX2 cannot count, but it looks up 32 nibbles at once: there
weights are one nibble a byte, and a byte of the input picks two tables of distances to them.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, njit, prange, types
from numba.extending import intrinsic

from bitkernels.products import aligned, call_kernel, padded, tile_values
from bitkernels.vectors import (
    BYTES,
    I8,
    I16,
    I32,
    INTS,
    PATHS,
    SHORTS,
    Emitter,
    constant,
    current_path,
    features,
)

TILE = 64  # rows that a kernel call finishes together
_TOKENS = 4
_RUN = 60  # nibbles whose distances, of up to 4 each, a byte can hold the sum of

# For two tokens' nibbles a and b, at [a + 16 * b, w]: w's distance to a, and 16 times that to b.
_NIBBLES = np.arange(16, dtype=np.uint8)
_DISTANCES = np.bitwise_count(_NIBBLES[:, None] ^ _NIBBLES)
_TABLES = aligned((_DISTANCES[None] + 16 * _DISTANCES[:, None]).reshape(256, 16))


def pack_signs(positive: np.ndarray) -> np.ndarray:
    """Booleans [..., n] as uint32 [..., ceil(n / 32)]."""
    packed = np.packbits(positive, axis=-1, bitorder="little")
    return np.ascontiguousarray(padded(packed, *[1] * (packed.ndim - 1), 4)).view(np.uint32)


def unpack_signs(words: np.ndarray, count: int) -> np.ndarray:
    bits = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, count, "little")
    return bits.view(np.bool_)


def _count_bits(e: Emitter, weights: Any, inputs: list[Any], words: Any, outs: list[Any]) -> None:
    b = e.b
    totals = [[e.variable(constant(INTS, 0)) for _ in range(TILE // 16)] for _ in inputs]
    with e.loop(0, words) as word:
        rows = [
            e.load(INTS, e.at(weights, e.at(word, words, part), 64)) for part in range(TILE // 16)
        ]
        for address, slots in zip(inputs, totals, strict=True):
            value = e.splat(e.load(I32, e.at(address, word, 4)))
            for row, slot in zip(rows, slots, strict=True):
                count = e.call("llvm.ctpop.v16i32", INTS, b.xor(row, value))
                b.store(b.add(b.load(slot), count), slot)
    for out, slots in zip(outs, totals, strict=True):
        for part, slot in enumerate(slots):
            e.store(b.load(slot), out, 64 * part)


def _look_up_nibbles(
    e: Emitter, weights: Any, pairs: list[Any], words: Any, outs: list[Any], tables: Any
) -> None:
    """`pairs` hold the uint16 offset of two tokens' table for each nibble. They come in threes."""
    b, wide = e.b, ir.VectorType(I32, TILE)
    nibbles = b.mul(b.udiv(e.at(2, words, 8), e.number(3)), e.number(3))

    def by_shorts(vector: Any, mask: int) -> Any:
        moved = b.lshr(b.bitcast(vector, SHORTS), constant(SHORTS, 4))
        return b.bitcast(b.and_(moved, constant(SHORTS, mask & 0xFFF)), BYTES)

    for out in outs:
        e.store(constant(wide, 0), out)
    with e.loop(0, nibbles, _RUN) as first:
        stop = e.at(first, _RUN)
        stop = b.select(b.icmp_signed("<", stop, nibbles), stop, nibbles)
        slots = [[e.variable(constant(BYTES, 0)) for _ in range(2)] for _ in pairs]
        with e.loop(first, stop, 3) as nibble:
            rows = [e.load(BYTES, e.at(weights, nibble, 64), 64 * k) for k in range(3)]
            for pair, (both, high) in zip(pairs, slots, strict=True):
                found = []
                for k, row in enumerate(rows):
                    offset = b.zext(e.load(I16, e.at(pair, nibble, 2), 2 * k), tables.type)
                    table = e.load(ir.VectorType(I8, 16), b.add(tables, offset))
                    found.append(e.look_up(e.pick(table, table, list(range(16)) * 4), row))
                three = functools.reduce(b.add, found)  # at most 12 in each half of a byte
                b.store(b.add(b.load(both), three), both)
                b.store(b.add(b.load(high), by_shorts(three, 0xFFFF)), high)
        for index, (both, high) in enumerate(slots):
            # `both` has wrapped, but it differs from the low sum by just 16 times the high one.
            low = b.sub(b.load(both), e.field(b.load(high), 0, 4, 4))
            # Unmasked, each even byte of `high` also took in 16 times its neighbour's low sum.
            clean = b.sub(b.load(high), by_shorts(low, 0x00F0))
            for out, sums in zip(outs[2 * index : 2 * index + 2], (low, clean), strict=True):
                e.store(b.add(e.load(wide, out), b.zext(sums, wide)), out)


@intrinsic(prefer_literal=True)
def _generated(context: Any, variant: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(builder, PATHS[variant.literal_value % 4])
        weights, words, x, stride, tokens, out, tables, _ = (
            builder.extract_value(values[1], index) for index in range(8)
        )
        with e.loop(0, tokens, _TOKENS) as token:
            outs = [e.at(out, e.at(token, step), 4 * TILE) for step in range(_TOKENS)]
            inputs = [e.at(x, e.at(token, step), stride) for step in range(_TOKENS)]
            if variant.literal_value >= 4:
                _look_up_nibbles(e, weights, inputs[::2], words, outs, tables)
            else:
                _count_bits(e, weights, inputs, words, outs)

    return (types.void(variant, arguments), generate) if hasattr(variant, "literal_value") else None


@functools.cache
def kernel(path: str, by_nibbles: bool) -> Any:
    variant = PATHS.index(path) + 4 * by_nibbles

    def run(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> None:
        _generated(variant, (a, b, c, d, e, f, g, h))

    run.__name__ = run.__qualname__ = f"xnor_{variant}"
    return cfunc(types.void(*[types.int64] * 8), cache=True)(run)


@dataclass(frozen=True)
class BitMatrix:
    """Weights laid out for one path."""

    tiles: np.ndarray  # uint8 [tiles, bytes]
    rows: int
    words: int
    path: str
    by_nibbles: bool

    @classmethod
    def of(cls, words: np.ndarray) -> "BitMatrix":
        path, full = current_path(), padded(words, TILE, 1)
        by_nibbles = path == "avx2" or (path == "vnni" and "avx512vpopcntdq" not in features())
        if by_nibbles:
            octets = np.ascontiguousarray(full).view(np.uint8)
            nibbles = np.stack([octets & 15, octets >> 4], -1).reshape(len(full), -1)
            tiles = aligned(
                padded(nibbles, 1, 3).reshape(len(full) // TILE, TILE, -1).swapaxes(1, 2)
            )
        else:
            tiles = tile_values(full).view(np.uint8)
        return cls(
            tiles.reshape(len(full) // TILE, -1), len(words), words.shape[1], path, by_nibbles
        )

    def differences(
        self,
        x: np.ndarray,
        threads: int,
        out: np.ndarray | None = None,
        line: tuple[int, int] = (1, 0),
    ) -> np.ndarray:
        """int32 [tokens, rows]: the bits in which each row of `x` [tokens, words] differs.

        `line` is a factor and a term to apply to them.
        """
        if x.shape[1] != self.words:
            raise ValueError(f"the inputs have {x.shape[1]} words, and the weights {self.words}")
        out = np.empty((len(x), self.rows), np.int32) if out is None else out
        address = kernel(self.path, self.by_nibbles).address
        parts = min(threads, -(-len(x) // _TOKENS))
        _differences(
            address, self.tiles, np.ascontiguousarray(x), self.by_nibbles, _TABLES, parts, line, out
        )
        return out


@njit(cache=True, nogil=True)
def _pair_up(a: np.ndarray, b: np.ndarray, offsets: np.ndarray) -> None:
    """Two tokens' bytes as two uint16 each: the offsets of their low and high nibbles' tables."""
    for i in range(len(a)):
        low, high = (a[i] & 15) << 4 | (b[i] & 15) << 8, (a[i] & 240) | (b[i] & 240) << 4
        offsets[i] = low | high << 16


@njit(cache=True, nogil=True)
def _part(
    address: int,
    tiles: np.ndarray,
    x: np.ndarray,
    by_nibbles: bool,
    tables: np.ndarray,
    line: tuple,
    out: np.ndarray,
) -> None:
    words, factor, term = x.shape[1], np.int32(line[0]), np.int32(line[1])
    step = max(_TOKENS, min(128, 4096 // words) // _TOKENS * _TOKENS)
    staged = np.zeros((step, 2 * words + 1 if by_nibbles else words), np.uint32)
    found, flat = np.empty((step, TILE), np.int32), staged.ravel()
    for first in range(0, len(x), step):
        count = min(step, len(x) - first)
        for t in range(0, count, 1 + by_nibbles):
            if by_nibbles:  # a pair's offsets take the room of both tokens
                partner = x[first + min(t + 1, count - 1)].view(np.uint8)
                _pair_up(x[first + t].view(np.uint8), partner, flat[t * staged.shape[1] :])
            else:
                for w in range(words):
                    staged[t, w] = x[first + t, w]
        for tile in range(len(tiles)):
            inputs = (np.int64(staged.ctypes.data), staged.strides[0], np.int64(count))
            ends = (np.int64(found.ctypes.data), np.int64(tables.ctypes.data), 0)
            call_kernel(address, (np.int64(tiles[tile].ctypes.data), words, *inputs, *ends))
            for t in range(count):
                for r in range(min(TILE, out.shape[1] - tile * TILE)):
                    out[np.uint64(first + t), np.uint64(tile * TILE + r)] = (
                        factor * found[t, r] + term
                    )


@njit(cache=True, nogil=True, parallel=True)
def _differences(
    address: int,
    tiles: np.ndarray,
    x: np.ndarray,
    by_nibbles: bool,
    tables: np.ndarray,
    parts: int,
    line: tuple,
    out: np.ndarray,
) -> None:
    factor, term = line
    for part in prange(parts):
        start, stop = len(x) * np.int64(part) // parts, len(x) * np.int64(part + 1) // parts
        _part(address, tiles, x[start:stop], by_nibbles, tables, (factor, term), out[start:stop])


def xnor_product(x: np.ndarray, weights: BitMatrix, count: int, threads: int = 1) -> np.ndarray:
    """int32 dot products [tokens, rows] of rows of `count` values."""
    return weights.differences(x, threads, line=(-2, count))
