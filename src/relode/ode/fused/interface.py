"""What the time loops ask of a field. Each kind of field is a named tuple that implements these three.

A field describes itself by `state`, `inputs`, `slot` and `scratch`: the numbers of vectors in y, in u, in
the record of one evaluation, and in its working memory. A record starts with y and u, which the loop
fills in; the rest is the field's own. `weights` holds the flat parameters, and `mix` is (first node,
nodes in play, their shares).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from relode.ode.fused.compiling import Function, define
from relode.ode.fused.simd import Vectors

Mix = tuple[int, int, Vectors]


def value(
    field: Any, weights: np.ndarray, mix: Mix, record: Vectors, result: Vectors, scratch: Vectors
) -> None:
    """result = f, completing the record."""


def pull(
    field: Any,
    weights: np.ndarray,
    mix: Mix,
    record: Vectors,
    result: Vectors,
    scratch: Vectors,
    gradient: Vectors,
) -> None:
    """With the cotangent w in `result`: gradient += (∂f/∂θ)ᵀw, and result = (∂f/∂y)ᵀw."""


def push(
    field: Any,
    weights: np.ndarray,
    mix: Mix,
    record: Vectors,
    result: Vectors,
    scratch: Vectors,
    change: np.ndarray,
) -> None:
    """With the tangent v in `result`: result = (∂f/∂y)·v + (∂f/∂θ)·change."""


_IMPLEMENTATIONS: dict[tuple[Callable[..., None], type], Callable[..., None]] = {}


def implements(operation: Callable[..., None], kind: type) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _IMPLEMENTATIONS[operation, kind] = function
        return function

    return register


def _choose(operation: Callable[..., None], field: Any, *_: Any) -> Callable[..., None]:
    return _IMPLEMENTATIONS[operation, field.instance_class]


for _operation in (value, pull, push):
    define(_operation, partial(_choose, _operation), inline=True)
