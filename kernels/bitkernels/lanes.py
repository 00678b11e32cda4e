"""A numba type for 16 numbers that are computed together, one in each SIMD lane.

A kernel is written as if for one row of a matrix, and runs for 16. LLVM splits the vectors to suit
the processor, so no instruction set is named. Arithmetic, comparisons and bit operations take
lanes or scalars on either side, and `where` stands in for `if`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from bitkernels.vectors import Emitter

LANES = 16


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


FLOATS, INTS, MASK = Lanes(types.float32), Lanes(types.int32), Lanes(types.boolean)


def _spread(context: Any, builder: Any, value: Any, given: Any, wanted: Lanes) -> Any:
    """Lanes as they are, or a scalar in every lane."""
    if isinstance(given, Lanes):
        return value
    scalar = context.cast(builder, value, given, wanted.dtype)
    return Emitter(builder, "portable").splat(scalar, LANES)


def _common(*kinds: Any) -> Lanes | None:
    """The one type of lanes among the operands."""
    lanes = {kind for kind in kinds if isinstance(kind, Lanes)}
    return lanes.pop() if len(lanes) == 1 else None


def _define(function: Any, emit: Callable[..., Any], result: Lanes | None = None) -> None:
    """Teach numba a function of two operands. `emit` gets a builder, their type, and both."""

    @type_callable(function)
    def typing(context: Any) -> Any:
        return lambda left, right: _common(left, right) and (result or _common(left, right))

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind: Any = _common(*signature.args)
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, kind, *(_spread(context, builder, *pair, kind) for pair in pairs))

    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *operands)(lower)


def _instruction(on_floats: str, on_ints: str) -> Callable[..., Any]:
    def emit(builder: Any, kind: Lanes, left: Any, right: Any) -> Any:
        if kind == FLOATS:
            return getattr(builder, on_floats)(left, right, flags=["contract"])
        return getattr(builder, on_ints)(left, right)

    return emit


def _less(builder: Any, kind: Lanes, left: Any, right: Any) -> Any:
    compare = builder.fcmp_ordered if kind == FLOATS else builder.icmp_signed
    return compare("<", left, right)


for _functions, _names in {
    (operator.add, operator.iadd): ("fadd", "add"),
    (operator.sub, operator.isub): ("fsub", "sub"),
    (operator.mul,): ("fmul", "mul"),
    (operator.truediv,): ("fdiv", ""),
    (operator.and_,): ("", "and_"),
    (operator.or_, operator.ior): ("", "or_"),
    (operator.xor, operator.ixor): ("", "xor"),
    (operator.lshift,): ("", "shl"),
    (operator.rshift,): ("", "lshr"),
}.items():
    for _function in _functions:
        _define(_function, _instruction(*_names))
_define(operator.lt, _less, MASK)


def minimum(left: Any, right: Any) -> Any:
    """`right` where either is NaN. It exists only within kernels."""


def maximum(left: Any, right: Any) -> Any:
    """As `minimum`."""


_define(minimum, lambda b, kind, left, right: b.select(_less(b, kind, left, right), left, right))
_define(maximum, lambda b, kind, left, right: b.select(_less(b, kind, right, left), left, right))


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    kind: Any = _common(chosen, other) or INTS

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments[1:], signature.args[1:], strict=True)
        return builder.select(arguments[0], *(_spread(context, builder, *p, kind) for p in pairs))

    return kind(mask, chosen, other), lower


@intrinsic
def full(typing: Any, value: Any) -> Any:
    """A float or an integer in every lane."""
    kind = FLOATS if isinstance(value, types.Float) else INTS
    return kind(value), lambda context, b, _, args: _spread(context, b, args[0], value, kind)


def _conversion(instruction: str, given: Lanes, result: Lanes) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(arguments[0], context.get_value_type(result))

    return intrinsic(lambda typing, lanes: (result(given), lower))


to_floats = _conversion("sitofp", INTS, FLOATS)
truncated = _conversion("fptosi", FLOATS, INTS)
as_bits = _conversion("bitcast", FLOATS, INTS)
from_bits = _conversion("bitcast", INTS, FLOATS)


@intrinsic
def sqrt(typing: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.sqrt.v{LANES}f32"
        return Emitter(builder, "portable").call(name, arguments[0].type, arguments[0])

    return FLOATS(FLOATS), lower


def _stack(kind: Lanes) -> Any:
    def typed(typing: Any, count: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return cgutils.alloca_once(builder, context.get_value_type(kind), count.literal_value)

        return types.CPointer(kind)(count), lower

    return intrinsic(prefer_literal=True)(typed)


# Room for a constant number of lanes, aligned and not cleared, until the calling function returns.
stack_floats, stack_ints = _stack(FLOATS), _stack(INTS)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    indices = [context.cast(builder, arguments[i], signature.args[i], types.intp) for i in (1, 2)]
    pointer = cgutils.get_item_pointer(context, builder, signature.args[0], array, indices)
    vector = context.get_value_type(Lanes(signature.args[0].dtype))
    return builder.bitcast(pointer, vector.as_pointer())


@intrinsic
def load(typing: Any, matrix: Any, line: Any, start: Any) -> Any:
    """`matrix[line, start : start + LANES]`, which must all be there and contiguous."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return Lanes(matrix.dtype)(matrix, line, start), lower


@intrinsic
def store(typing: Any, matrix: Any, line: Any, start: Any, lanes: Any) -> Any:
    """The inverse of `load`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _address(context, builder, signature, arguments), align=4)

    return types.void(matrix, line, start, Lanes(matrix.dtype)), lower
