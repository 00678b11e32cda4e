"""The inner kernel of the packed products, generated for each format and compiled on first use.

A tile is 16 rows. Its columns come in blocks of 32, and a block is eight vectors of 64 codes:
vector j holds columns 4j to 4j + 3 of row 0, then of row 1, and so on. So a row stays in one
32-bit lane, and no sum crosses lanes. Codes of b bits are split into planes of 8, 4, 2 and 1 bits,
and a plane of w bits keeps 8 / w vectors in each stored one, the first in the lowest bits.

Each group of columns has 16 fp16 scales, and perhaps 16 second values. A weight is
`row_scale * (scale * code + offset)`. Floating-point weights are simply [column, 16].
"""

import functools
from enum import IntEnum
from typing import Any, NamedTuple

from llvmlite import ir
from numba import cfunc, types
from numba.extending import intrinsic

from bitkernels.vectors import BYTES, F32, FLOATS, HALVES, I32, I64, INTS, PATHS, Emitter, constant

ROWS, BLOCK = 16, 32
TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # IQ4's levels
_TOKENS = 4  # that share each unpacked block
_DENSE_TOKENS = 6  # whose sums fill twelve of AVX2's registers
_AHEAD = 2048  # bytes of weights that are fetched early

# A matrix's descriptor: int64 values at these places.
KERNEL, CODES, SCALES, ROW_SCALES, BIAS, TILES, BLOCKS, SPAN, TWICE_ZERO, FIELDS = range(10)


class Kind(IntEnum):
    SYMMETRIC = 0  # offset = -scale * zero, with one zero for the matrix
    OFFSET = 1  # the second value is the offset
    ZERO_POINT = 2  # offset = -scale * the second value
    TABLE = 3  # symmetric, and a code stands for TABLE[code] + 128
    BF16 = 4
    F16 = 5
    F32 = 6


class Mode(IntEnum):
    INT8 = 0  # inputs are as `products.quantize_row` leaves them
    FLOAT = 1
    DECODE = 2  # write the weights out, as [tiles, columns, 16]


class Format(NamedTuple):
    kind: Kind
    bits: int
    split: bool = False  # groups of 16: two to a block

    @property
    def scale_bytes(self) -> int:
        """Of one group of one tile."""
        return 64 if self.kind in (Kind.OFFSET, Kind.ZERO_POINT) else 32


def planes(bits: int) -> list[tuple[int, int]]:
    """Each plane's lowest bit and width."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(sum(widths[:index]), width) for index, width in enumerate(widths)]


class _Generator(Emitter):
    def __init__(self, builder: Any, variant: int, arguments: Any) -> None:
        path, mode, kind, bits, split = (variant >> shift & 255 for shift in range(0, 40, 8))
        super().__init__(builder, PATHS[path])
        self.mode, self.format = Mode(mode), Format(Kind(kind), bits, bool(split))
        self.dense = kind >= Kind.BF16
        self.width = 8 if kind == Kind.TABLE else bits  # of a value, once it is unpacked
        descriptor, self.start, self.stop, self.x, self.quantized, self.sums = arguments[:6]
        self.tokens, self.out = arguments[6:]
        self.fields = [self.load(I64, descriptor, 8 * index) for index in range(FIELDS)]
        self.blocks = self.fields[BLOCKS]

    def emit(self) -> None:
        with self.loop(self.start, self.stop) as tile:
            if self.mode == Mode.DECODE:
                self._tile(tile, [])
                return
            count = _DENSE_TOKENS if self.dense else _TOKENS
            whole = self.b.sub(self.tokens, self.b.urem(self.tokens, constant(I64, count)))
            with self.loop(0, whole, count) as token:
                self._tile(tile, [self.at(token, step) for step in range(count)])
            with self.loop(whole, self.tokens) as token:
                self._tile(tile, [token])

    def _tile(self, tile: Any, tokens: list[Any]) -> None:
        b, fields, parts = self.b, self.fields, 1 + self.format.split
        # A lone float product would wait for its own last sum, so it keeps four.
        chains = 4 if len(tokens) == 1 and (self.dense or self.mode == Mode.FLOAT) else 1
        self.totals = [[self.variable(constant(FLOATS, 0)) for _ in range(chains)] for _ in tokens]
        self.row_scale = self.load(FLOATS, self.at(fields[ROW_SCALES], tile, 64))
        groups = b.udiv(self.blocks, fields[SPAN])
        with self.loop(0, groups) as group:
            size = self.format.scale_bytes
            scales = self.at(fields[SCALES], self.at(group, tile, groups), size * parts)
            grids = [] if self.dense else [self._grid(scales, size * part) for part in range(parts)]
            first = b.mul(group, fields[SPAN])
            with self.loop(first, b.add(first, fields[SPAN])) as block:
                place = self.at(block, tile, self.blocks)
                address = self.at(fields[CODES], place, 64 * self.format.bits)
                for line in range(0 if self.dense and len(tokens) > 1 else self.format.bits):
                    self.prefetch(address, _AHEAD + 64 * line)
                inputs = [self.at(block, token, self.blocks) for token in tokens]
                if self.mode == Mode.INT8 and not self.dense:
                    self._integer_block(address, grids, inputs)
                else:
                    self._float_block(address, grids, inputs, place)
        bias = self.load(FLOATS, self.at(fields[BIAS], tile, 64))
        for token, totals in zip(tokens, self.totals, strict=True):
            total = functools.reduce(b.fadd, map(b.load, totals))
            place = self.at(tile, token, fields[TILES])
            self.store(self.fma(total, self.row_scale, bias), self.at(self.out, place, 64))

    def _grid(self, address: Any, offset: int) -> tuple[Any, Any]:
        b, kind = self.b, self.format.kind
        self.prefetch(address, _AHEAD // 4)
        scale = self.from_fp16(self.load(HALVES, address, offset))
        moved = 128.0 if self.mode == Mode.INT8 and self.centred(self.width) else 0.0
        if kind in (Kind.OFFSET, Kind.ZERO_POINT):
            second = self.from_fp16(self.load(HALVES, address, offset + 32))
            if kind == Kind.OFFSET:
                return scale, self.fma(scale, constant(FLOATS, moved), second) if moved else second
        else:
            zero = b.fmul(b.sitofp(self.fields[TWICE_ZERO], F32), constant(F32, 0.5))
            second = self.splat(zero)
        return scale, b.fmul(scale, b.fsub(constant(FLOATS, moved), second))

    def _codes(self, address: Any, index: int, centred: bool = False) -> Any:
        """Vector `index` of a block, one code a byte."""
        parts = []
        for shift, width in planes(self.format.bits):
            stored = self.load(BYTES, address, 64 * (shift + index * width // 8))
            parts.append(
                stored if width == 8 else self.field(stored, index * width % 8, width, shift)
            )
        codes = functools.reduce(self.b.or_, parts)
        if self.format.kind == Kind.TABLE:
            levels = [level if centred else level % 256 - 128 for level in TABLE]  # as int8
            return self.look_up(ir.Constant(BYTES, levels * 4), codes)
        return self.b.xor(codes, constant(BYTES, -128)) if centred else codes

    def _integer_block(self, address: Any, grids: list[Any], inputs: list[Any]) -> None:
        b = self.b
        self._integer_pass(address, grids, inputs, 0)
        seconds = (self.load(I32, self.at(self.sums, place, 32), 16) for place in inputs)
        with b.if_then(
            b.icmp_signed("!=", functools.reduce(b.or_, seconds), constant(I32, 0)), False
        ):
            self._integer_pass(address, grids, inputs, 1)

    def _integer_pass(self, address: Any, grids: list[Any], inputs: list[Any], half: int) -> None:
        b, count = self.b, 8 // len(grids)
        codes = [self._codes(address, index, self.centred(self.width)) for index in range(8)]
        for own, (slot,) in zip(inputs, self.totals, strict=True):
            place = self.at(half, own, 2)
            sums, total = self.at(self.sums, place, 16), b.load(slot)
            for part, (scale, offset) in enumerate(grids):
                values = self.at(self.at(self.quantized, place, BLOCK), 16 * part)
                dot = self.dot(codes[count * part : count * (part + 1)], values, self.width)
                both = b.fmul(scale, self.splat(self.load(F32, sums)))
                total = self.fma(b.sitofp(dot, FLOATS), both, total)
                total = self.fma(
                    offset, self.splat(self.load(F32, sums, 4 * (len(grids) + part))), total
                )
            b.store(total, slot)

    def _float_block(self, address: Any, grids: list[Any], inputs: list[Any], place: Any) -> None:
        b = self.b
        for column in range(BLOCK):
            if self.dense:
                weights = self._dense(address, column)
            else:
                codes = self.byte(self._codes(address, column // 4), column % 4)
                weights = self.fma(b.sitofp(codes, FLOATS), *grids[column * len(grids) // BLOCK])
            if self.mode == Mode.DECODE:
                self.store(
                    b.fmul(weights, self.row_scale),
                    self.at(self.out, place, 64 * BLOCK),
                    64 * column,
                )
            for own, totals in zip(inputs, self.totals, strict=True):
                value = self.splat(self.load(F32, self.at(self.x, own, 4 * BLOCK), 4 * column))
                slot = totals[column % len(totals)]
                b.store(self.fma(weights, value, b.load(slot)), slot)

    def _dense(self, address: Any, column: int) -> Any:
        if self.format.kind == Kind.F32:
            return self.load(FLOATS, address, 64 * column)
        halves = self.load(HALVES, address, 32 * column)
        if self.format.kind == Kind.F16:
            return self.from_fp16(halves)
        return self.b.bitcast(self.b.shl(self.b.zext(halves, INTS), constant(INTS, 16)), FLOATS)


@intrinsic(prefer_literal=True)
def _generated(context: Any, variant: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        unpacked = [builder.extract_value(values[1], index) for index in range(8)]
        _Generator(builder, variant.literal_value, unpacked).emit()

    return (types.void(variant, arguments), generate) if hasattr(variant, "literal_value") else None


@functools.cache
def kernel(path: str, mode: Mode, form: Format) -> Any:
    """A C function of eight int64: see `products.run_tiles`."""
    parts = (PATHS.index(path), mode, *form)
    variant = sum(int(part) << 8 * index for index, part in enumerate(parts))

    def run(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> None:
        _generated(variant, (a, b, c, d, e, f, g, h))

    run.__name__ = run.__qualname__ = f"tiles_{variant:x}"  # its symbol, and its file in the cache
    return cfunc(types.void(*[types.int64] * 8), cache=True)(run)
