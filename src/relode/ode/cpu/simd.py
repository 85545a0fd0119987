"""A Numba type for eight numbers at once, held in a vector register.

The steppers read like scalar code. Asking LLVM for vectors outright does not depend on its auto-vectoriser, which
gives up on loops as short as a small state's.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, models, register_model

from relode.compiler.llvm.loops import VECTOR
from relode.ode.cpu.internals import cgutils, type_operator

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


def _arithmetic(function: Callable, instruction: str) -> None:
    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        left, right = (
            _widen(context, builder, *pair, sig.return_type) for pair in zip(arguments, sig.args, strict=True)
        )
        return getattr(builder, instruction)(left, right, flags=("contract",))

    type_operator(
        function, lambda *kinds: next((kind for kind in kinds if isinstance(kind, VectorType)), None)
    )
    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *kinds)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _arithmetic(getattr(operator, _name), _instruction)
    _arithmetic(getattr(operator, f"i{_name}"), _instruction)

type_operator(operator.add, lambda pointer, _: pointer if isinstance(pointer, VectorsType) else None)
type_operator(
    operator.getitem, lambda pointer, _: pointer.vector if isinstance(pointer, VectorsType) else None
)
type_operator(operator.setitem, lambda pointer, *_: types.none if isinstance(pointer, VectorsType) else None)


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
def vectors(_: Any, array: Any, start: Any) -> Any:
    """The memory of a contiguous `array`, from its element `start` on, as vectors."""
    kind = VectorsType(VectorType(array.dtype, VECTOR))

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.bitcast(builder.gep(data, [arguments[1]]), kind.vector.llvm.as_pointer())

    return kind(array, types.intp), lower


@intrinsic
def scalars(_: Any, pointer: Any) -> Any:
    """The same memory, lane by lane."""

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(sig.return_type))

    return types.CPointer(pointer.vector.scalar)(pointer), lower


@intrinsic
def moved(_: Any, pointer: Any, count: Any) -> Any:
    """`count` numbers further on, where `pointer + count` is that many vectors."""

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        first = builder.bitcast(arguments[0], pointer.vector.llvm.element.as_pointer())
        return builder.bitcast(builder.gep(first, [arguments[1]]), arguments[0].type)

    return pointer(pointer, types.intp), lower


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
def lane_of(_: Any, vector: Any, lane: Any) -> Any:
    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return vector.scalar(vector, types.intp), lower


@intrinsic
def larger_size(_: Any, left: Any, right: Any) -> Any:
    """max(|left|, |right|), lane by lane."""

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        name, kind = (
            f"llvm.fabs.v{left.lanes}f{left.scalar.bitwidth}",
            ir.FunctionType(left.llvm, [left.llvm]),
        )
        size = cgutils.get_or_insert_function(builder.module, kind, name)
        a, b = (builder.call(size, [value]) for value in arguments)
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)

    return left(left, right), lower


@intrinsic
def call(_: Any, address: Any, pointers: Any) -> Any:
    """Call the machine code at `address` with a tuple of pointers."""

    def lower(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), values)

    return types.none(types.intp, pointers), lower
