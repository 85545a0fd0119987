"""A Numba type for one value of several trajectories at once, held in vector registers.

The kernels read like scalar code, in which every number is `lanes` numbers. Asking LLVM for vectors
outright does not depend on its auto-vectoriser, which gives up on loops as short as a small layer's.
The only liberty taken with floating point is fusing a multiplication with an addition, so NaN and
infinity travel as they do in PyTorch.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

INDEX = ir.IntType(32)
# An intrinsic is called without its first argument, and returns what it describes.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
# In a kernel's annotations these stand for values of the Numba types below, which mypy cannot follow.
Vector: TypeAlias = Any
Vectors: TypeAlias = Any


class VectorType(types.Type):
    def __init__(self, scalar: types.Float, lanes: int) -> None:
        self.scalar, self.lanes = scalar, lanes
        super().__init__(f"Vector({scalar}, {lanes})")

    @property
    def llvm(self) -> ir.VectorType:
        return ir.VectorType(ir.DoubleType() if self.scalar.bitwidth == 64 else ir.FloatType(), self.lanes)


class VectorsType(types.Type):
    """A pointer to vectors: `p[i]` reads and writes one, and `p + i` moves on."""

    def __init__(self, vector: VectorType) -> None:
        self.vector = vector
        super().__init__(f"Vectors({vector})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, kind.llvm)


@register_model(VectorsType)
class _VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorsType) -> None:
        super().__init__(manager, kind, kind.vector.llvm.as_pointer())


def _widen(context: Any, builder: Any, value: Any, kind: types.Type, vector: VectorType) -> Any:
    if isinstance(kind, VectorType):
        return value
    first = builder.insert_element(
        vector.llvm(None), context.cast(builder, value, kind, vector.scalar), INDEX(0)
    )
    return builder.shuffle_vector(first, first, ir.VectorType(INDEX, vector.lanes)(None))


def _slice(builder: Any, value: Any, start: int, lanes: int) -> Any:
    return builder.shuffle_vector(
        value, value, ir.VectorType(INDEX, lanes)(list(range(start, start + lanes)))
    )


def _typed(function: Callable, result: Callable[..., Any]) -> None:
    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, arguments: Any, _: Any) -> Any:
            kind = result(*arguments)
            return signature(kind, *arguments) if kind else None


def _arithmetic(function: Callable, instruction: str) -> None:
    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        left, right = (
            _widen(context, builder, *pair, sig.return_type) for pair in zip(arguments, sig.args, strict=True)
        )
        return getattr(builder, instruction)(left, right, flags=("contract",))

    _typed(function, lambda *kinds: next((kind for kind in kinds if isinstance(kind, VectorType)), None))
    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *kinds)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _arithmetic(getattr(operator, _name), _instruction)
    _arithmetic(getattr(operator, f"i{_name}"), _instruction)

_typed(operator.add, lambda pointer, _: pointer if isinstance(pointer, VectorsType) else None)
_typed(operator.getitem, lambda pointer, _: pointer.vector if isinstance(pointer, VectorsType) else None)
_typed(operator.setitem, lambda pointer, *_: types.none if isinstance(pointer, VectorsType) else None)


@lower_builtin(operator.add, VectorsType, types.Integer)
def _move(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [arguments[1]])


@lower_builtin(operator.getitem, VectorsType, types.Integer)
def _load(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
    return builder.load(builder.gep(arguments[0], [arguments[1]]), align=4)


@lower_builtin(operator.setitem, VectorsType, types.Integer, types.Any)
def _store(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
    value = _widen(context, builder, arguments[2], sig.args[2], sig.args[0].vector)
    builder.store(value, builder.gep(arguments[0], [arguments[1]]), align=4)
    return context.get_dummy_value()


@intrinsic
def vectors(_: Any, array: Any, start: Any, like: Any) -> Any:
    """The memory of a contiguous `array`, from its element `start` on, as vectors of len(like) lanes."""
    kind = VectorsType(VectorType(array.dtype, like.count))

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.bitcast(builder.gep(data, [arguments[1]]), kind.vector.llvm.as_pointer())

    return kind(array, types.intp, like), lower


@intrinsic
def scalars(_: Any, pointer: Any) -> Any:
    """The same memory, lane by lane."""

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(sig.return_type))

    return types.CPointer(pointer.vector.scalar)(pointer), lower


@intrinsic
def regrouped(_: Any, pointer: Any, like: Any) -> Any:
    """The same memory, as vectors of len(like) lanes."""
    kind = VectorsType(VectorType(pointer.vector.scalar, like.count))

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], kind.vector.llvm.as_pointer())

    return kind(pointer, like), lower


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        value, half = arguments[0], vector.lanes // 2
        while half:
            value = builder.fadd(_slice(builder, value, 0, half), _slice(builder, value, half, half))
            half //= 2
        return builder.extract_element(value, INDEX(0))

    return vector.scalar(vector), lower


@intrinsic
def lane_count(_: Any, pointer: Any) -> Any:
    return types.intp(pointer), lambda context, *_: context.get_constant(types.intp, pointer.vector.lanes)


@intrinsic
def splat(_: Any, value: Any, pointer: Any) -> Any:
    """`value` in every lane of a vector like those at `pointer`."""

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        return _widen(context, builder, arguments[0], value, pointer.vector)

    return pointer.vector(value, pointer), lower


@intrinsic
def add_product(_: Any, pointer: Any, index: Any, left: Any, right: Any) -> Any:
    """pointer[index] += left·right. Factors with more lanes than the sum are folded onto it."""
    lanes = pointer.vector.lanes

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        address = builder.gep(arguments[0], [arguments[1]])
        total = builder.load(address, align=4)
        for start in range(0, left.lanes, lanes):
            product = builder.fmul(
                *(_slice(builder, a, start, lanes) for a in arguments[2:]), flags=("contract",)
            )
            total = builder.fadd(total, product, flags=("contract",))
        builder.store(total, address, align=4)

    return types.none(pointer, types.intp, left, right), lower


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start bringing the vector at `pointer` into the cache. Any address is safe."""
    size = pointer.vector.lanes * pointer.vector.scalar.bitwidth // 8

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INDEX, INDEX, INDEX])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        start = builder.bitcast(arguments[0], cgutils.voidptr_t)
        for line in range(0, size, 64):  # to read, into the second level, as data
            builder.call(function, [builder.gep(start, [INDEX(line)]), INDEX(0), INDEX(2), INDEX(1)])

    return types.none(pointer), lower


@intrinsic
def where_less(_: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the lanes where left < right, and `otherwise` in the rest, which include NaN's."""
    vector = left if isinstance(left, VectorType) else right

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        a, b, c, d = (
            _widen(context, builder, *pair, vector) for pair in zip(arguments, sig.args, strict=True)
        )
        return builder.select(builder.fcmp_ordered("<", a, b), c, d)

    return vector(left, right, chosen, otherwise), lower


@intrinsic
def nearest_integer(_: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        name = f"llvm.rint.v{value.lanes}f{value.scalar.bitwidth}"
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(value.llvm, [value.llvm]), name
        )
        return builder.call(function, arguments)

    return value(value), lower


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """2ᵏ for a whole k in the range of normal numbers, by shifting k into the exponent's bits."""
    mantissa, bias = (52, 1023) if exponent.scalar.bitwidth == 64 else (23, 127)
    integers = ir.VectorType(ir.IntType(exponent.scalar.bitwidth), exponent.lanes)

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        low_bits = builder.fadd(arguments[0], exponent.llvm([float(2**mantissa + bias)] * exponent.lanes))
        shifted = builder.shl(builder.bitcast(low_bits, integers), integers([mantissa] * exponent.lanes))
        return builder.bitcast(shifted, exponent.llvm)

    return exponent(exponent), lower
