"""The rules for products, reductions and other functions of whole axes."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from relode.compiler.graph import functions
from relode.compiler.graph.graph import Value
from relode.compiler.tracing.operands import Axes, Context, Operand
from relode.compiler.tracing.rules import table
from relode.compiler.tracing.rules.table import Rule, with_plain_numbers
from relode.compiler.tracing.samples import check_entries


def rule(names: str, **options: Any) -> Callable[[Rule], Rule]:
    """No number that these functions take is an operand."""
    return lambda function: table.rule(names, **options)(with_plain_numbers(function))


@rule("linear")
def _linear(c: Context, x: Any, weight: Any, bias: Any = None) -> Any:
    rows, weights = c.array(x), c.array(weight)
    return c.dot(weights, rows[..., None, :] if weights.ndim == 2 else rows, 0 if bias is None else bias)


@rule("matmul __matmul__ mm bmm mv dot")
def _matmul(c: Context, a: Any, b: Any) -> Any:
    left, right = c.array(a), c.array(b)
    if right.ndim == 1:
        return c.dot(left, right)
    return (
        c.dot(right.swapaxes(-1, -2), left)
        if left.ndim == 1
        else c.dot(right.swapaxes(-1, -2)[..., None, :, :], left[..., None, :])
    )


rule("__rmatmul__")(lambda c, a, b: _matmul(c, b, a))
rule("addmm")(lambda c, start, a, b: c.each(operator.add, start, _matmul(c, a, b)))
rule("outer")(lambda c, a, b: c.each(operator.mul, c.array(a)[:, None], b))


@rule("einsum")
def _einsum(c: Context, equation: str, *operands: Any) -> Any:
    """Without repeated letters in one operand, and with the result's letters given."""
    arrays = [c.array(x) for x in (operands[0] if isinstance(operands[0], list | tuple) else operands)]
    given, wanted = equation.replace(" ", "").split("->")
    terms = given.split(",")
    dots = [a.ndim - len(term) + 3 if "..." in term else 0 for a, term in zip(arrays, terms, strict=True)]
    terms = [term.replace("...", "9876543210"[10 - count :]) for term, count in zip(terms, dots, strict=True)]
    wanted = wanted.replace("...", "9876543210"[10 - max(dots) :])
    letters = [*wanted, *sorted(set("".join(terms)) - set(wanted))]
    spread = [
        a.reshape(a.shape + (1,) * (len(letters) - a.ndim)).transpose(
            [
                [*term, *(letter for letter in letters if letter not in term)].index(letter)
                for letter in letters
            ]
        )
        for a, term in zip(arrays, terms, strict=True)
    ]
    summed = np.broadcast_shapes(*(a.shape[len(wanted) :] for a in spread))
    check_entries(max(math.prod(a.shape[: len(wanted)] + summed) for a in spread))
    rows = [
        np.broadcast_to(a, a.shape[: len(wanted)] + summed).reshape(*a.shape[: len(wanted)], -1)
        for a in spread
    ]
    return c.samples.rows(
        lambda first, *others: first.dot(reduce(operator.mul, others) if others else 1), *rows
    )


def _reduction(
    compute: Callable[[Value], Value],
    c: Context,
    x: Any,
    dim: Axes = None,
    keepdim: bool = False,
    **names: Any,
) -> Any:
    dim, keepdim = names.pop("axis", dim), names.pop("keepdims", keepdim)
    return None if names else c.reduced(compute, x, dim, keepdim)


def _smallest(x: Value) -> Value:
    return -functions.largest(-x)


for _names, _compute in {
    "sum": Value.sum,
    "mean": lambda x: x.sum() / x.shape[-1],
    "prod": lambda x: reduce(operator.mul, (x[..., i] for i in range(x.shape[-1]))),
    "amax": functions.largest,
    "amin": _smallest,
}.items():
    rule(_names)(partial(_reduction, _compute))


def _extreme(
    pair: Callable[..., Value], whole: Callable[[Value], Value], c: Context, x: Any, other: Any = None
) -> Any:
    """Along an axis, PyTorch gives a tie's gradient to one entry, and indices too: those go to PyTorch."""
    if other is None:
        return c.reduced(whole, x, None, False)
    return c.each(pair, x, other) if isinstance(other, Operand) else None


rule("max")(partial(_extreme, functions.maximum, functions.largest))
rule("min")(partial(_extreme, functions.minimum, _smallest))


@rule("norm")
def _norm(c: Context, x: Any, p: Any = 2, dim: Axes = None, keepdim: bool = False, dtype: None = None) -> Any:
    ways = {2: functions.norm, "fro": functions.norm, 1: lambda x: x.apply("abs").sum()}
    return c.reduced(ways[p], x, dim, keepdim) if p in ways and dtype is None else None


@rule("vector_norm", spaces=(torch.linalg,))
def _vector_norm(c: Context, x: Any, ord: Any = 2, dim: Axes = None, keepdim: bool = False) -> Any:
    return _norm(c, x, ord, dim, keepdim)


@rule("norm", spaces=(torch.linalg,))
def _linalg_norm(c: Context, x: Any, ord: Any = None, dim: Axes = None, keepdim: bool = False) -> Any:
    is_of_vectors = ord is None or (ord and isinstance(dim, int))
    return _norm(c, x, ord or 2, dim, keepdim) if is_of_vectors else None


@rule("softmax")
def _softmax(c: Context, x: Any, dim: int, dtype: None = None, _stacklevel: int = 0) -> Any:
    return c.along(functions.softmax, x, dim) if dtype is None else None


@rule("normalize")
def _normalize(c: Context, x: Any, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Any:
    return c.each(lambda x, size: x / functions.clamp(size, eps), x, _norm(c, x, p, dim, True))


@rule("diff")
def _diff(c: Context, x: Any, *, dim: int = -1) -> Any:
    return c.along(lambda x: x[:, 1:] - x[:, :-1], x, dim)


@rule("cross", spaces=(torch, Tensor, torch.linalg))
def _cross(c: Context, a: Any, b: Any, dim: int | None = None) -> Any:
    left, right = (np.moveaxis(c.array(x), -1 if dim is None else dim, -1) for x in (a, b))
    if dim is None and 3 in left.shape[:-1]:
        return None  # torch.cross then takes the first axis of that length
    one, two = [1, 2, 0], [2, 0, 1]
    ids = c.samples.rows(lambda a, b: a[:, one] * b[:, two] - a[:, two] * b[:, one], left, right)
    return np.moveaxis(ids, -1, -1 if dim is None else dim)


rule("cumsum")(lambda c, x, dim: c.along(functions.cumulative_sum, x, dim))


def _affine(c: Context, x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else c.each(operator.mul, x, weight)
    return x if bias is None else c.each(operator.add, x, bias)


@rule("layer_norm", spaces=(functional,))
def _layer_norm(
    c: Context, x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    ids = c.array(x)
    rows = ids.reshape(*ids.shape[: ids.ndim - len(normalized_shape)], -1)
    return _affine(
        c, c.samples.rows(lambda x: functions.standardised(x, eps), rows).reshape(ids.shape), weight, bias
    )


@rule("batch_norm", spaces=(functional,))
def _batch_norm(
    c: Context, x: Operand, mean: Any, variance: Any, *, weight: Any, bias: Any, eps: float, **_: Any
) -> Any:
    """In evaluation mode: the flow has refused the other."""
    mean, variance, weight, bias = (
        None if each is None else c.array(each).reshape(-1, *[1] * (x.real.ndim - 2))
        for each in (mean, variance, weight, bias)
    )
    return _affine(
        c, c.each(lambda x, m, v: (x - m) / (v + eps).apply("sqrt"), x, mean, variance), weight, bias
    )


@rule("group_norm", spaces=(functional,))
def _group_norm(
    c: Context, x: Operand, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    ids = c.array(x)
    groups = c.samples.rows(lambda x: functions.standardised(x, eps), ids.reshape(len(ids), num_groups, -1))
    weight, bias = (
        None if each is None else c.array(each).reshape(-1, *[1] * (ids.ndim - 2)) for each in (weight, bias)
    )
    return _affine(c, groups.reshape(ids.shape), weight, bias)


@rule("gru_cell")
def _gru_cell(c: Context, x: Any, hidden: Any, *weights: Any) -> Any:
    """`weights` are the matrices for `x` and for `hidden`, and then their biases."""

    def cell(of_input: Value, of_hidden: Value, hidden: Value) -> Value:
        gates = 2 * hidden.shape[-1]
        reset, update = (of_input[:, :gates] + of_hidden[:, :gates]).apply("sigmoid").split(2)
        new = (of_input[:, gates:] + reset * of_hidden[:, gates:]).apply("tanh")
        return new + update * (hidden - new)

    return c.samples.rows(
        cell, _linear(c, x, *weights[::2]), _linear(c, hidden, *weights[1::2]), c.array(hidden)
    )


@rule("searchsorted")
def _searchsorted(c: Context, edges: Any, x: Any, *, right: bool = False, side: str | None = None) -> Any:
    passed = operator.le if right or side == "right" else operator.lt
    ids = c.array(edges)
    return (
        c.samples.rows(lambda edges, x: passed(edges, x).sum(), ids, c.array(x)[..., None])
        if ids.ndim == 1
        else None
    )


rule("bucketize")(lambda c, x, edges, right=False: _searchsorted(c, edges, x, right=right))
