"""What a rule works with: the tensors of a call as arrays of ids, and ways to compute on them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.graph import Value
from relode.compiler.tracing.assumptions import Assumptions, Question, itself
from relode.compiler.tracing.flow import Unrecordable
from relode.compiler.tracing.samples import Samples
from relode.compiler.tracing.trace import NumberRef, Trace

Axes = int | Sequence[int] | None


class Operand:
    """A tensor of the trace. Its `ids` are made when first needed, unless it is live."""

    def __init__(self, index: int, real: Tensor, is_live: bool) -> None:
        self.index, self.real, self.is_live = index, real, is_live
        self.ids: Tensor | None = None


class Context:
    """A rule is given a `NumberRef` for each Python number. As an operand that is data. Whatever else the rule needs to
    know of it, it must `ask`, so that the answer joins the `assumptions`.

    `changing` are the tensors whose values, as indices, are better not assumed. `result` is the shape of the present
    call's first result.
    """

    def __init__(
        self, samples: Samples, trace: Trace, assumptions: Assumptions, changing: Collection[int]
    ) -> None:
        self.samples, self.trace, self.assumptions, self.changing = samples, trace, assumptions, changing
        self.result = torch.Size()

    def ask(self, number: Any, ask: Callable[[Any], Any] = itself) -> Any:
        """`ask(number)`, also of a rule's own number, such as a default."""
        if not isinstance(number, NumberRef):
            return ask(number)
        answer = ask(self.trace.numbers[number.index])
        self.assumptions.questions.append(Question(number.index, ask, answer))
        return answer

    def varies(self, x: Any) -> bool:
        """Whether this index is to be looked up as the solve runs."""
        return isinstance(x, Operand) and (
            x.is_live or (x.index in self.changing and x.real.dtype == torch.int64)
        )

    def ids(self, x: Any) -> Tensor:
        """Of an operand, a number, or ids."""
        if isinstance(x, bool | int | float) or (isinstance(x, NumberRef) and x.kind is not np.ndarray):
            return torch.from_numpy(self.samples.number(x))
        if isinstance(x, np.ndarray):
            return torch.from_numpy(x)
        if not isinstance(x, Operand):
            raise TypeError(f"an argument is a {type(x).__name__}")
        if x.ids is None:
            real = x.real
            if (
                type(real) not in (Tensor, torch.nn.Parameter)
                or not real.is_cpu
                or real.layout is not torch.strided
            ):
                raise Unrecordable("computes with a tensor that is sparse, of a subclass, or not on the CPU")
            if real.is_complex() or real.dtype in (torch.float16, torch.bfloat16):
                raise Unrecordable(f"computes with a tensor of {real.dtype}")
            x.ids = torch.from_numpy(self.samples.capture(x.index, real.numel(), real.requires_grad)).view(
                real.shape
            )
        return x.ids

    def array(self, x: Any) -> np.ndarray:
        return self.ids(x).numpy()

    def plain(self, value: Any) -> Any:
        """An argument that says how to move entries, and must be the same at every evaluation."""
        if isinstance(value, Operand):
            if value.is_live:
                raise Unrecordable("takes a shape or an index from the time or the state")
            return self.assumptions.indices.setdefault(value.index, value.real.detach().clone())
        return _within(value, self.plain) if isinstance(value, slice | tuple | list) else self.ask(value)

    def with_plain_numbers(self, value: Any) -> Any:
        """As `plain`, but tensors stay operands."""
        if isinstance(value, slice | tuple | list):
            return _within(value, self.with_plain_numbers)
        return self.ask(value) if isinstance(value, NumberRef) else value

    def each(self, compute: Callable[..., Value], *operands: Any) -> np.ndarray:
        """An elementwise function, with broadcasting."""
        columns = (self.array(x)[..., None] for x in operands)
        return self.samples.rows(lambda *values: compute(*(value[:, 0] for value in values)), *columns)

    def require(self, condition: Callable[[Value], Value], x: Any) -> None:
        """The slope is NaN unless `condition` holds for every entry, and the solve then begins again in PyTorch."""

        def note(value: Value) -> Value:
            held = condition(value)
            self.samples.conditions.append(held.slots)
            return held

        self.each(note, x)

    def reduced(self, compute: Callable[[Value], Value], x: Any, axes: Axes, keep: bool) -> np.ndarray:
        """`compute` takes away the last axis, which holds all of `axes`."""
        ids = self.array(x)
        listed = range(ids.ndim) if axes in (None, (), []) else np.atleast_1d(axes).tolist()
        chosen = sorted(axis % ids.ndim for axis in listed) if ids.ndim else []
        rest = [axis for axis in range(ids.ndim) if axis not in chosen]
        result = self.samples.rows(
            compute, ids.transpose(rest + chosen).reshape(*(ids.shape[a] for a in rest), -1)
        )
        return np.expand_dims(result, tuple(chosen)) if keep else result

    def along(self, compute: Callable[[Value], Value], x: Any, axis: int) -> np.ndarray:
        """`compute` maps the last axis, which holds `axis`, to another."""
        return np.moveaxis(self.samples.rows(compute, np.moveaxis(self.array(x), axis, -1)), -1, axis)

    def dot(self, left: np.ndarray, right: np.ndarray, start: Any = 0) -> np.ndarray:
        return self.samples.rows(lambda a, b, c: a.dot(b, c[:, 0]), left, right, self.array(start)[..., None])


def _within(value: slice | tuple | list, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, slice):
        return slice(*map(change, (value.start, value.stop, value.step)))
    return type(value)(map(change, value))
