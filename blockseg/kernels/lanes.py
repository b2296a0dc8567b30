"""Vector instructions for kernels, where the compiler does not find them by itself.

`Lanes` are WIDTH numbers in registers. They add and multiply with each other and with single numbers, and a comparison
gives an integer with one bit for each lane. LLVM turns this into what the processor has, with the same results on all.
numba does not notice a change in this file: after one, remove the kernels' `__pycache__` folders.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

WIDTH = 32
intrinsic: Any = extending.intrinsic  # it drops the first parameter, which a type checker cannot know
_INT, _BITS, _FLAGS = ir.IntType(32), ir.IntType(WIDTH), ir.VectorType(ir.IntType(1), WIDTH)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), WIDTH))


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, WIDTH)(None))


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any, dtype: Any) -> Any:
    return value if isinstance(kind, Lanes) else _repeated(builder, context.cast(builder, value, kind, dtype))


def _access(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> tuple[Any, Any, Any]:
    """Return the address of the lanes from `at` on, whether all lie in the array, and what finds those that do."""
    array = context.make_array(kind)(context, builder, array)
    address = builder.bitcast(builder.gep(array.data, [at]), context.get_value_type(Lanes(kind.dtype)).as_pointer())
    low, high = builder.neg(at), builder.sub(array.nitems, at)
    whole = builder.and_(builder.icmp_signed("<=", low, at.type(0)), builder.icmp_signed(">=", high, at.type(WIDTH)))

    def inside() -> Any:
        counting = ir.VectorType(_INT, WIDTH)(list(range(WIDTH)))
        ends = (_repeated(builder, builder.trunc(end, _INT)) for end in (low, high))
        return builder.and_(*map(builder.icmp_signed, ("<=", ">"), ends, (counting, counting)))

    return address, whole, inside


def _masked(builder: Any, action: str, dtype: Any, result: Any, *arguments: Any) -> Any:
    name = f"llvm.masked.{action}.v{WIDTH}{'f' if dtype in types.real_domain else 'i'}{dtype.bitwidth}.p0"
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _is_flat(array: Any) -> bool:
    return isinstance(array, types.Array) and array.layout == "C"


@intrinsic
def load(_: Any, array: Any, at: Any, outside: Any) -> Any:
    """The values of a contiguous array from the flat index `at` on, with `outside` for those beyond either end."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address, whole, inside = _access(context, builder, array, *values[:2])
        result = cgutils.alloca_once(builder, context.get_value_type(Lanes(array.dtype)))
        with builder.if_else(whole, likely=True) as (plain, masked):
            with plain:
                builder.store(builder.load(address, align=1), result)
            with masked:
                rest, flags = _repeated(builder, values[2]), inside()
                builder.store(_masked(builder, "load", array.dtype, rest.type, address, _INT(1), flags, rest), result)
        return builder.load(result)

    return (Lanes(array.dtype)(array, types.intp, array.dtype), emit) if _is_flat(array) else None


@intrinsic
def store(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    """Write lanes, or one number in each, as far as the array reaches."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, whole, inside = _access(context, builder, array, *values[:2])
        new = _as_lanes(context, builder, values[2], lanes, array.dtype)
        with builder.if_else(whole, likely=True) as (plain, masked):
            with plain:
                builder.store(new, address, align=1)
            with masked:
                _masked(builder, "store", array.dtype, ir.VoidType(), new, address, _INT(1), inside())

    return (types.void(array, types.intp, lanes), emit) if _is_flat(array) else None


@intrinsic
def where(_: Any, bits: Any, chosen: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        flags = builder.bitcast(builder.trunc(values[0], _BITS), _FLAGS)
        return builder.select(flags, _as_lanes(context, builder, values[1], chosen, other.dtype), values[2])

    return other(types.int64, chosen, other), emit


@intrinsic
def lowest(_: Any, bits: Any) -> Any:
    """The first lane whose bit is set. `bits &= bits - 1` then clears it."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)


def _compare(symbol: str, builder: Any, dtype: Any, first: Any, second: Any) -> Any:
    whole = builder.icmp_signed if getattr(dtype, "signed", False) else builder.icmp_unsigned
    return (builder.fcmp_ordered if dtype in types.real_domain else whole)(symbol, first, second)


def _define(function: Any, how: str) -> None:
    """`how` is an instruction or a comparison. With `min` and `max`, the comparison picks a lane."""
    gives_bits = not how.isalpha() and function not in (min, max)

    @intrinsic
    def apply(_: Any, first: Any, second: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            pair = values[0], _as_lanes(context, builder, values[1], second, first.dtype)
            if how.isalpha():
                return getattr(builder, "f" * (first.dtype in types.real_domain) + how)(*pair)
            flags = _compare(how, builder, first.dtype, *pair)
            if gives_bits:
                return builder.zext(builder.bitcast(flags, _BITS), ir.IntType(64))
            return builder.select(flags, *pair)

        return (types.int64 if gives_bits else first)(first, second), emit

    @overload(function, strict=False)
    def for_lanes(first: Any, second: Any) -> Any:
        return (lambda first, second: apply(first, second)) if isinstance(first, Lanes) else None


for _function, _how in {operator.add: "add", operator.mul: "mul", min: "<", max: ">"}.items():
    _define(_function, _how)
for _function, _how in {operator.lt: "<", operator.gt: ">", operator.ne: "!="}.items():
    _define(_function, _how)
