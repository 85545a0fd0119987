"""Writing a function in LLVM's language, with vectors that compute like numbers, and compiling it.

The only liberty taken with floating point is fusing a multiplication with an addition, so NaN and infinity travel
as they do in PyTorch. Pointers are typed and constant vectors written out, which LLVM reads from version 14 on.
"""

import itertools
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import llvmlite.binding as llvm
import numpy as np

from relode.compiler.llvm.internals import target_processor

Index: TypeAlias = int | str  # a number, or the name of one
Number: TypeAlias = "Vector | float"
_lock = threading.Lock()  # LLVM's context serves one thread at a time


def _repeated(literal: str, width: int) -> str:
    return f"<{', '.join([literal] * width)}>"


class Vector:
    """`width` numbers. Comparisons give the name of a mask, for `Function.select`."""

    def __init__(self, function: "Function", name: str, width: int) -> None:
        self.function, self.name, self.width = function, name, width
        self.type = f"<{width} x {function.scalar}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, number: Number) -> "Vector":
        return number if isinstance(number, Vector) else self.function.constant(number, self.width)

    def made(self, instruction: str) -> "Vector":
        return Vector(self.function, self.function.value(instruction), self.width)

    def binary(self, instruction: str, other: Number) -> "Vector":
        return self.made(f"{instruction} {self}, {self.like(other).name}")

    def compare(self, condition: str, other: Number) -> "Mask":
        return Mask(self, self.binary(f"fcmp {condition}", other).name)

    def intrinsic(self, name: str) -> "Vector":
        called = f"{self.type} @llvm.{name}.v{self.width}f{self.function.bits}"
        self.function.declare(f"declare {called}({self.type})")
        return self.made(f"call {called}({self})")

    def shuffled(self, lanes: Sequence[int], other: Number = 0) -> "Vector":
        """These of its lanes. Those past its width are `other`'s."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        name = self.function.value(f"shufflevector {self}, {self.like(other)}, {mask}")
        return Vector(self.function, name, len(lanes))

    def total(self) -> "Vector":
        """The sum of the lanes, whose number is a power of two."""
        half = self.width // 2
        return (self.shuffled(range(half)) + self.shuffled(range(half, 2 * half))).total() if half else self

    def on_bits(self, instruction: str, number: int) -> "Vector":
        """An integer instruction between the bits of each lane and a number."""
        function = self.function
        integers = f"<{self.width} x i{function.bits}>"
        bits = function.value(f"bitcast {self} to {integers}")
        operand = _repeated(f"i{function.bits} {number}", self.width)
        result = function.value(f"{instruction} {integers} {bits}, {operand}")
        return self.made(f"bitcast {integers} {result} to {self.type}")

    def __add__(self, other: Number) -> "Vector":
        return self.binary("fadd contract", other)

    def __sub__(self, other: Number) -> "Vector":
        return self.binary("fsub contract", other)

    def __rsub__(self, other: float) -> "Vector":
        return self.like(other) - self

    def __mul__(self, other: Number) -> "Vector":
        return self.binary("fmul contract", other)

    def __truediv__(self, other: Number) -> "Vector":
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self.like(other) / self

    def __neg__(self) -> "Vector":
        return self.made(f"fneg {self}")

    def __lt__(self, other: Number) -> "Mask":
        return self.compare("olt", other)

    def __gt__(self, other: Number) -> "Mask":
        return self.compare("ogt", other)

    __radd__, __rmul__ = __add__, __mul__


def transposed(rows: Sequence[Vector]) -> Sequence[Vector]:
    """Of a square whose side is a power of two. Each round swaps the off-diagonal blocks of one size."""
    side, turned, size = len(rows), list(rows), 1
    while size < side:
        low = [lane + (side - size if lane & size else 0) for lane in range(side)]
        for row in range(side):
            if not row & size:
                upper, lower = turned[row], turned[row + size]
                turned[row] = upper.shuffled(low, lower)
                turned[row + size] = upper.shuffled([lane + size for lane in low], lower)
        size *= 2
    return turned


class Mask:
    """The lanes in which a comparison holds."""

    def __init__(self, compared: Vector, name: str) -> None:
        self.compared, self.text = compared, f"<{compared.width} x i1> {name}"

    def where(self, chosen: Number, otherwise: Number) -> Vector:
        like = self.compared.like
        return self.compared.made(f"select {self.text}, {like(chosen)}, {like(otherwise)}")

    @contextmanager
    def if_any(self) -> Iterator[None]:
        function, bits = self.compared.function, f"i{self.compared.width}"
        found = function.value(f"icmp ne {bits} {function.value(f'bitcast {self.text} to {bits}')}, 0")
        then, after = function.label(), function.label()
        function.lines += [f"br i1 {found}, label %{then}, label %{after}", f"{then}:"]
        yield
        function.lines += [f"br label %{after}", f"{after}:"]


class Function:
    """A function of pointers, named `arguments`, to numbers of one `dtype`."""

    def __init__(self, arguments: Sequence[str], dtype: np.dtype) -> None:
        self.arguments, self.dtype, self.bits = arguments, dtype, 8 * dtype.itemsize
        self.scalar = "double" if self.bits == 64 else "float"
        self.pointer = self.scalar + "*"
        self.lines: list[str] = []
        self._variables: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers, self._casts = itertools.count(), 0

    @property
    def operations(self) -> int:
        """The instructions so far, but for casts of pointers, which cost nothing."""
        return len(self.lines) - self._casts

    def label(self) -> str:
        return f"v{next(self._numbers)}"

    def value(self, instruction: str) -> str:
        name = "%" + self.label()
        self.lines.append(f"{name} = {instruction}")
        return name

    def declare(self, line: str) -> None:
        self._declarations[line] = None

    def constant(self, number: float, width: int) -> Vector:
        return Vector(self, _repeated(self._literal(number), width), width)

    def table(self, numbers: np.ndarray) -> str:
        """The address of constant numbers, or of constant integers."""
        name, whole = "@" + self.label(), numbers.dtype.kind == "i"
        entries = ", ".join(
            f"i64 {number}" if whole else self._literal(number) for number in numbers.tolist()
        )
        array = f"[{len(numbers)} x {'i64' if whole else self.scalar}]"
        self.declare(f"{name} = private constant {array} [{entries}]")
        return f"getelementptr ({array}, {array}* {name}, i64 0, i64 0)"

    def entry(self, table: str, index: Index) -> str:
        return self.value(f"load i64, i64* {self.value(f'getelementptr i64, i64* {table}, i64 {index}')}")

    def variable(self, width: int) -> str:
        """The address of room for a vector, which ends up in registers if it is only ever used whole."""
        name, vector = "%" + self.label(), f"<{width} x {self.scalar}>"
        self._variables += [
            f"{name}.room = alloca {vector}",
            f"{name} = bitcast {vector}* {name}.room to {self.pointer}",
        ]
        return name

    def moved(self, address: str, index: Index, stride: int = 1) -> str:
        if index == 0 or stride == 0:
            return address
        offset = index * stride if isinstance(index, int) else self.value(f"mul nsw i64 {index}, {stride}")
        return self.value(f"getelementptr inbounds {self.scalar}, {self.pointer} {address}, i64 {offset}")

    def load(self, address: str, width: int, stride: int = 1) -> Vector:
        if stride == 1 or width == 1:
            vector = f"<{width} x {self.scalar}>"
            return Vector(self, self.value(f"load {vector}, {self._cast(address, vector)}, align 4"), width)
        if stride == 0:
            return self.load(address, 1).shuffled([0] * width)
        gathered = Vector(self, "poison", width)
        for lane in range(width):
            number = self.value(f"load {self.scalar}, {self.pointer} {self.moved(address, lane, stride)}")
            gathered = gathered.made(f"insertelement {gathered}, {self.scalar} {number}, i32 {lane}")
        return gathered

    def store(self, vector: Vector, address: str, stride: int = 1) -> None:
        if stride == 1 or vector.width == 1:
            self.lines.append(f"store {vector}, {self._cast(address, vector.type)}, align 4")
        else:
            for lane in range(vector.width):
                self.store(vector.shuffled([lane]), self.moved(address, lane, stride))

    def prefetch(self, address: str, offset: int) -> None:
        """Start reading the line `offset` numbers from `address` into the second-level cache. Any address is safe."""
        self.declare("declare void @llvm.prefetch.p0i8(i8*, i32, i32, i32)")
        place = self.value(f"getelementptr {self.scalar}, {self.pointer} {address}, i64 {offset}")
        self.lines.append(f"call void @llvm.prefetch.p0i8({self._cast(place, 'i8')}, i32 0, i32 2, i32 1)")

    @contextmanager
    def loop(self, count: int) -> Iterator[Index]:
        """At least one round."""
        if count == 1:
            yield 0
            return
        before, body, end, after = (self.label() for _ in range(4))
        following = "%" + self.label()
        self.lines += [f"br label %{before}", f"{before}:", f"br label %{body}", f"{body}:"]
        index = self.value(f"phi i64 [0, %{before}], [{following}, %{end}]")
        yield index
        self.lines += [f"br label %{end}", f"{end}:", f"{following} = add nsw i64 {index}, 1"]
        again = self.value(f"icmp slt i64 {following}, {count}")
        self.lines += [f"br i1 {again}, label %{body}, label %{after}", f"{after}:"]

    def library(self, name: str, *vectors: Vector) -> Vector:
        """A function of the C library, lane by lane."""
        called, width = f"{self.scalar} @{name}{'f' * (self.bits == 32)}", vectors[0].width
        self.declare(f"declare {called}({', '.join([self.scalar] * len(vectors))})")
        rooms = [self.variable(width) for _ in vectors]
        for vector, room in zip(vectors, rooms, strict=True):
            self.store(vector, room)
        with self.loop(width) as lane:
            places = [self.moved(room, lane) for room in rooms]
            loaded = [self.value(f"load {self.scalar}, {self.pointer} {place}") for place in places]
            numbers = [f"{self.scalar} {number}" for number in loaded]
            result = self.value(f"call {called}({', '.join(numbers)})")
            self.lines.append(f"store {self.scalar} {result}, {self.pointer} {places[0]}")
        return self.load(rooms[0], width)

    def _cast(self, address: str, kind: str) -> str:
        self._casts += 1
        return f"{kind}* {self.value(f'bitcast {self.pointer} {address} to {kind}*')}"

    def _literal(self, number: float) -> str:
        with np.errstate(over="ignore"):
            return f"{self.scalar} 0x{struct.pack('>d', float(self.dtype.type(number))).hex()}"

    def __str__(self) -> str:
        arguments = ", ".join(f"{self.pointer} noalias %{name}" for name in self.arguments)
        head = f"define void @run({arguments}) nounwind {{"
        return "\n".join([*self._declarations, head, *self._variables, *self.lines, "ret void", "}"])


def _move_into_registers(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The loops are written as they are to run, so only the variables need a pass."""
    if hasattr(llvm, "create_module_pass_manager"):  # before llvmlite 0.45
        passes, more = llvm.create_module_pass_manager(), []
    else:
        passes = llvm.create_new_module_pass_manager()
        more = [llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())]
    passes.add_sroa_pass()
    passes.run(module, *more)


class MachineCode:
    """A compiled `Function`, whose `address` is valid as long as this object lives."""

    def __init__(self, function: Function) -> None:
        with _lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                *target_processor(), opt=2, jit=True
            )
            context = llvm.create_context()  # Numba may be using the global one
            module = llvm.parse_assembly(str(function), context)
            module.data_layout = str(machine.target_data)
            _move_into_registers(module, machine)
            self._engine = llvm.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("run")
            self._context = context

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """When Python exits, llvmlite's globals and this module's may be gone already."""
        if hasattr(self, "_context") and not is_finalizing():
            self._engine.close()  # before its context goes
