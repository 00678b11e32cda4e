"""Vector instructions as LLVM IR, for each of the processor paths.

Kernels are written once, on 64-byte vectors that LLVM splits to suit the processor. Only what it
cannot derive, such as the byte products, differs by path.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

PATHS = ("portable", "avx2", "vnni")
_NEEDS = {
    "portable": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "vnni": {"avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"},
}
PATH_VARIABLE = "BITBUDGET_VECTORS"
_chosen: ContextVar[str | None] = ContextVar("path", default=None)

I8, I16, I32, I64, F32 = (*(ir.IntType(bits) for bits in (8, 16, 32, 64)), ir.FloatType())
BYTES, SHORTS, INTS = ir.VectorType(I8, 64), ir.VectorType(I16, 32), ir.VectorType(I32, 16)
FLOATS, HALVES = ir.VectorType(F32, 16), ir.VectorType(I16, 16)


@functools.cache
def features() -> frozenset[str]:
    """Those that numba compiles for, which NUMBA_CPU_FEATURES can narrow."""
    listed = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return frozenset(name[1:] for name in listed if name.startswith("+"))


def available_paths() -> list[str]:
    return [path for path in PATHS if _NEEDS[path] <= features()]


def current_path() -> str:
    """The best that the processor has, unless `using_path` or BITBUDGET_VECTORS says otherwise."""
    path = _chosen.get() or os.environ.get(PATH_VARIABLE) or available_paths()[-1]
    if path not in available_paths():  # its instructions would abort the process
        raise ValueError(
            f"This processor has no path {path!r}. Use {', '.join(available_paths())}."
        )
    return path


@contextlib.contextmanager
def using_path(path: str | None) -> Iterator[None]:
    token = _chosen.set(path or _chosen.get())
    try:
        current_path()
        yield
    finally:
        _chosen.reset(token)


def constant(kind: Any, value: float) -> Any:
    if isinstance(kind, ir.VectorType):
        return ir.Constant(kind, [value] * kind.count)
    return ir.Constant(kind, value)


class Emitter:
    """Addresses are plain 64-bit integers, and their offsets are in bytes."""

    def __init__(self, builder: Any, path: str) -> None:
        self.b, self.path = builder, path

    def number(self, value: Any) -> Any:
        return constant(I64, value) if isinstance(value, int) else value

    def at(self, base: Any, index: Any, stride: Any = 1) -> Any:
        return self.b.add(self.number(base), self.b.mul(self.number(index), self.number(stride)))

    def pointer(self, kind: Any, address: Any, offset: int = 0) -> Any:
        moved = self.b.gep(self.b.inttoptr(address, I8.as_pointer()), [constant(I64, offset)])
        return self.b.bitcast(moved, kind.as_pointer())

    def load(self, kind: Any, address: Any, offset: int = 0) -> Any:
        return self.b.load(self.pointer(kind, address, offset), align=1)

    def store(self, value: Any, address: Any, offset: int = 0) -> None:
        self.b.store(value, self.pointer(value.type, address, offset), align=1)

    def variable(self, value: Any) -> Any:
        slot = cgutils.alloca_once(self.b, value.type)
        self.b.store(value, slot)
        return slot

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        bounds = (self.number(bound) for bound in (start, stop, step))
        with cgutils.for_range_slice(self.b, *bounds) as (index, _):
            yield index

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), arguments)

    def prefetch(self, address: Any, offset: int) -> None:
        hints = (constant(I32, hint) for hint in (0, 3, 1))  # to read, keep close, as data
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(I8, address, offset), *hints)

    def pick(self, first: Any, second: Any, indices: list[int]) -> Any:
        mask = ir.Constant(ir.VectorType(I32, len(indices)), indices)
        return self.b.shuffle_vector(first, second, mask)

    def splat(self, value: Any, count: int = 16) -> Any:
        empty = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
        lone = self.b.insert_element(empty, value, constant(I32, 0))
        return self.pick(lone, empty, [0] * count)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.call("llvm.fmuladd.v16f32", FLOATS, a, b, c)

    def by_halves(self, name: str, result: Any, *vectors: Any) -> Any:
        """An AVX2 instruction on both 32-byte halves."""
        count, half = vectors[0].type.count // 2, ir.VectorType(result.element, result.count // 2)
        ranges = (list(range(count)), list(range(count, 2 * count)))
        low, high = (self.call(name, half, *(self.pick(v, v, r) for v in vectors)) for r in ranges)
        return self.pick(low, high, list(range(result.count)))

    def from_fp16(self, halves: Any) -> Any:
        b = self.b
        if self.path != "portable":
            return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), 16)), FLOATS)
        # Without the instruction LLVM would call a library that the JIT lacks.
        moved = b.shl(b.sext(halves, INTS), constant(INTS, 13))
        kept = b.and_(moved, constant(INTS, 0x8FFFE000 - 2**32))
        return b.fmul(b.bitcast(kept, FLOATS), constant(FLOATS, 2.0**112))

    def field(self, vector: Any, position: int, width: int, to: int = 0) -> Any:
        """Each byte's bits from `position`, moved to bit `to`. x86 shifts only 16-bit lanes."""
        b, shorts = self.b, self.b.bitcast(vector, SHORTS)
        shift = b.lshr if position > to else b.shl
        moved = b.bitcast(shift(shorts, constant(SHORTS, abs(position - to))), BYTES)
        return b.and_(moved, constant(BYTES, (2**width - 1) << to))

    def look_up(self, table: Any, indices: Any) -> Any:
        """Bytes below 16 index `table`: 16 bytes, repeated four times."""
        if self.path == "vnni":
            return self.call("llvm.x86.avx512.pshuf.b.512", BYTES, table, indices)
        if self.path == "avx2":
            return self.by_halves("llvm.x86.avx2.pshuf.b", BYTES, table, indices)
        found = constant(BYTES, 0)
        for index in range(16):
            entry = self.pick(table, table, [index] * 64)
            found = self.b.select(
                self.b.icmp_unsigned("==", indices, constant(BYTES, index)), entry, found
            )
        return found

    def byte(self, vector: Any, index: int) -> Any:
        """One of the four unsigned bytes of each 32-bit lane."""
        moved = self.b.lshr(self.b.bitcast(vector, INTS), constant(INTS, 8 * index))
        return self.b.and_(moved, constant(INTS, 255))

    def centred(self, bits: int) -> bool:
        """Whether `dot` takes codes minus 128: AVX2's sums of two full products would saturate."""
        return self.path == "avx2" and bits == 8

    def dot(self, codes: list[Any], address: Any, bits: int) -> Any:
        """For each lane, its four codes in each vector times the next four int8 at `address`."""
        b, total, pending = self.b, constant(INTS, 0), []
        for index, vector in enumerate(codes):
            if self.path == "portable":
                for k in range(4):
                    value = self.splat(b.sext(self.load(I8, address, 4 * index + k), I32))
                    total = b.add(total, b.mul(self.byte(vector, k), value))
                continue
            values = b.bitcast(self.splat(self.load(I32, address, 4 * index)), BYTES)
            if self.path == "vnni":
                total = self.call("llvm.x86.avx512.vpdpbusd.512", INTS, total, vector, values)
                continue
            if self.centred(bits):
                values = self.by_halves("llvm.x86.avx2.psign.b", BYTES, values, vector)
                vector = self.call("llvm.abs.v64i8", BYTES, vector, constant(ir.IntType(1), 0))
            pending.append(self.by_halves("llvm.x86.avx2.pmadd.ub.sw", SHORTS, vector, values))
            # As many pairs of products as 16 bits hold are summed before they are widened.
            if len(pending) >= 2 ** (7 - bits) or index == len(codes) - 1:
                shorts, ones = functools.reduce(b.add, pending), constant(SHORTS, 1)
                total = b.add(total, self.by_halves("llvm.x86.avx2.pmadd.wd", INTS, shorts, ones))
                pending = []
        return total
