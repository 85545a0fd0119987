"""The rules for functions that move or make entries without computing: PyTorch does the same to the ids."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from relode.compiler.graph import functions
from relode.compiler.tracing.flow import Unrecordable
from relode.compiler.tracing.operands import Context, Operand
from relode.compiler.tracing.rules.table import RULES, members, rule

MOVES = """view reshape flatten unflatten ravel squeeze unsqueeze expand broadcast_to repeat tile repeat_interleave
transpose swapaxes permute movedim moveaxis t T mT narrow select split chunk tensor_split unbind flip roll diag
diag_embed diagonal tril triu index_select gather take contiguous clone cpu atleast_1d atleast_2d positive __pos__"""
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
    if any(isinstance(argument, torch.dtype) for argument in (*arguments, *keywords.values())):
        return None  # view(dtype) reads the bits as other numbers
    return function(ids, *c.plain(arguments), **{name: c.plain(value) for name, value in keywords.items()})


def _detached(c: Context, x: Operand) -> np.ndarray:
    return c.each(lambda value: value.apply("detach"), x)


MOVING = {
    member
    for member in members(f"{MOVES} {JOINS}", (torch, Tensor))
    if not member.__name__.endswith("_") or member.__name__.endswith("__")
}
RULES.update({member: partial(_moved, member) for member in MOVING})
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
    return None if training and p else c.ids(x)


@rule("pad", spaces=(functional,))
def _pad(c: Context, x: Any, pad: Any, mode: str = "constant", value: float | None = None) -> Any:
    if mode == "constant":
        return functional.pad(c.ids(x), pad, value=int(c.ids(value or 0)))
    return functional.pad(c.ids(x).double(), pad, mode).long()


@rule("__getitem__", True)
def _getitem(c: Context, x: Operand, index: Any) -> Any:
    parts = list(index) if isinstance(index, tuple) else [index]
    live = [place for place, part in enumerate(parts) if isinstance(part, Operand) and part.is_live]
    if not live:
        return c.ids(x)[c.plain(index)]
    place, chosen = live[0], parts[live[0]]
    if len(live) > 1 or chosen.real.dtype != torch.int64 or any(isinstance(part, list) for part in parts):
        raise Unrecordable("selects by a mask or by several indices that depend on the time or the state")
    others = c.plain([0 if i == place else part for i, part in enumerate(parts)])
    if any(isinstance(part, Tensor | bool) for part in others):
        return None
    ids = c.ids(x)
    table = ids[(*others[:place], slice(None), *others[place + 1 :])]
    # The indexed axis is the one that an empty slice shortens.
    shorter = ids[(*others[:place], slice(0), *others[place + 1 :])]
    (axis,) = (i for i in range(table.ndim) if table.shape[i] != shorter.shape[i])
    indices, rest = c.array(chosen), table.ndim - axis - 1
    rows = table.movedim(axis, -1).reshape(
        *table.shape[:axis], *[1] * indices.ndim, *table.shape[axis + 1 :], -1
    )
    count = table.shape[axis]
    c.require(lambda index: (index >= -count) * (index < count), indices)
    return c.samples.rows(
        lambda table, index: functions.look_up(table, index[:, 0]),
        rows.numpy(),
        indices.reshape(indices.shape + (1,) * (rest + 1)),
    )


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
    number = FILLS[function]
    number = keywords.get("fill_value", arguments[-1] if arguments else None) if number is None else number
    if keywords.get("requires_grad") or (isinstance(number, Operand) and not number.is_live):
        return None
    if isinstance(number, Operand):
        return c.ids(_detached(c, number)).expand(real.shape) if number.real.dtype == real.dtype else None
    return c.ids(torch.tensor(number, dtype=real.dtype).item()).expand(real.shape)


def _literal(function: Callable[..., Tensor], c: Context, *arguments: Any, **keywords: Any) -> Any:
    """Usually a small table that is written out in the field, and then written to."""
    if (
        isinstance(arguments[-1], Operand) and arguments[-1].is_live
    ):  # torch.tensor(t), a copy without a gradient
        return None if keywords else _detached(c, arguments[-1])
    like = [arguments[0].real] if isinstance(arguments[0], Operand) else []
    table = function(*like, *c.plain(arguments[len(like) :]), **keywords)
    c.samples.graph.reserve(table.numel())
    return np.array([c.samples.number(number) for number in table.reshape(-1).tolist()]).reshape(table.shape)


RULES.update(
    {function: partial(_literal, function) for function in (torch.tensor, torch.eye, Tensor.new_tensor)}
)
