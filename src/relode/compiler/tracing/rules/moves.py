"""The rules for functions that move or make entries without computing: PyTorch does the same to the ids."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from relode.compiler.tracing.operands import Context, Operand
from relode.compiler.tracing.rules.table import RULES, members, rule

MOVES = """view reshape flatten unflatten ravel squeeze unsqueeze expand broadcast_to repeat tile repeat_interleave
transpose swapaxes permute movedim moveaxis t T mT narrow select split chunk tensor_split unbind flip roll diag
diag_embed diagonal tril triu take contiguous clone cpu atleast_1d atleast_2d positive __pos__"""
JOINS = "cat concat concatenate stack hstack vstack column_stack"
# Functions that give one number everywhere, or None where that is their last argument.
FILLS = {
    member: number
    for names, number in {"zeros empty": 0, "ones": 1, "full": None}.items()
    for name in names.split()
    for member in members(f"{name} {name}_like new_{name}")
}


def _moved(function: Callable[..., Any], c: Context, x: Any, *arguments: Any, **keywords: Any) -> Any:
    ids = [c.ids(part) for part in x] if isinstance(x, list | tuple) else c.ids(x)
    return function(ids, *c.plain(arguments), **{name: c.plain(value) for name, value in keywords.items()})


def _names_dtype(arguments: tuple[Any, ...]) -> bool:
    """view(dtype) reads the bits as other numbers."""
    return any(isinstance(argument, torch.dtype) for argument in arguments)


def _repeated(c: Context, x: Operand, *_: Any) -> Tensor:
    shape = [1] * (len(c.result) - x.real.ndim) + list(x.real.shape)
    return c.ids(x).repeat([after // max(before, 1) for before, after in zip(shape, c.result, strict=True)])


def _detached(c: Context, x: Operand) -> np.ndarray:
    return c.each(lambda value: value.apply("detach"), x)


MOVING = {
    member
    for member in members(f"{MOVES} {JOINS}", (torch, Tensor))
    if not member.__name__.endswith("_") or member.__name__.endswith("__")
}
RULES.update({member: partial(_moved, member) for member in MOVING})
# These take their shape from the result, so that the graph assumes nothing of the batch's size.
rule("view")(lambda c, x, *shape: None if _names_dtype(shape) else c.ids(x).view(c.result))
rule("reshape")(lambda c, x, *_, shape=None: c.ids(x).reshape(c.result))
rule("expand broadcast_to")(lambda c, x, *_, size=None: c.ids(x).expand(c.result))
rule("repeat")(_repeated)
rule("expand_as", True)(lambda c, x, other: c.ids(x).expand(other.real.shape))
rule("view_as reshape_as", True)(lambda c, x, other: c.ids(x).reshape(other.real.shape))
rule("requires_grad_", True)(lambda c, x, requires_grad=True: c.ids(x) if requires_grad else None)
rule("detach data", True)(_detached)
rule("copy_", True)(lambda c, x, source: c.ids(source) if source.real.dtype == x.real.dtype else None)
rule("fill_", True)(lambda c, x, value: c.ids(value))
rule("zero_", True)(lambda c, x: c.ids(0))
RULES[torch.broadcast_tensors] = lambda c, *parts: torch.broadcast_tensors(*map(c.ids, parts))


@rule("dropout", spaces=(functional,))
def _dropout(c: Context, x: Operand, p: float, training: bool) -> Any:
    return None if training and c.ask(p, bool) else c.ids(x)


@rule("pad", spaces=(functional,))
def _pad(c: Context, x: Any, pad: Any, mode: str = "constant", value: float | None = None) -> Any:
    if mode == "constant":
        return functional.pad(c.ids(x), c.plain(pad), value=int(c.ids(0 if value is None else value)))
    return functional.pad(c.ids(x).double(), c.plain(pad), mode).long()


@rule("__setitem__", True)
def _setitem(c: Context, x: Operand, index: Any, value: Any) -> Any:
    if isinstance(value, Operand) and value.real.is_floating_point() and not x.real.is_floating_point():
        return None
    ids = c.ids(x).clone()
    ids[c.plain(index)] = c.ids(value)
    return ids


@rule("to type type_as float double long int bool as_tensor", True, (Tensor,))
def _converted(c: Context, x: Operand, *_: Any, **__: Any) -> Any:
    """Like any rule's result, this one is then brought to the dtype that PyTorch gave."""
    return c.ids(x).clone()


RULES[torch.as_tensor] = _converted
CASTS = {function for function, lowering in RULES.items() if lowering is _converted}


def filled(
    c: Context, function: Any, real: Tensor, arguments: list[Any], keywords: dict[str, Any]
) -> Tensor | None:
    number: Any = FILLS[function]
    number = keywords.get("fill_value", arguments[-1] if arguments else None) if number is None else number
    if keywords.get("requires_grad") or (isinstance(number, Operand) and not number.is_live):
        return None
    if isinstance(number, Operand):
        return c.ids(_detached(c, number)).expand(real.shape) if number.real.dtype == real.dtype else None
    if real.dtype != c.trace.tensors[1].dtype:
        number = torch.tensor(c.ask(number), dtype=real.dtype).item()
    return c.ids(number).expand(real.shape)


def _literal(function: Callable[..., Tensor], c: Context, *arguments: Any, **keywords: Any) -> Any:
    """Usually a small table that is written out in the field, and then written to."""
    if (
        isinstance(arguments[-1], Operand) and arguments[-1].is_live
    ):  # torch.tensor(t), a copy without a gradient
        return None if keywords else _detached(c, arguments[-1])
    like = [arguments[0].real] if isinstance(arguments[0], Operand) else []
    table = function(*like, *c.plain(arguments[len(like) :]), **{k: c.plain(x) for k, x in keywords.items()})
    c.samples.graph.reserve(table.numel())
    return np.array([c.samples.number(number) for number in table.reshape(-1).tolist()]).reshape(table.shape)


RULES.update(
    {function: partial(_literal, function) for function in (torch.tensor, torch.eye, Tensor.new_tensor)}
)
