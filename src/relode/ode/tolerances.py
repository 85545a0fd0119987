"""Tolerances that differ between the components of a state."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from relode.errors import InputError
from relode.ode.methods.step_control import Tolerance

Tolerances: TypeAlias = "float | tuple[Tolerances, ...]"


def read_tolerances(name: str, given: Any) -> Tolerances:
    """From a number, a tensor, an array, or a sequence of those."""
    if isinstance(given, Tensor | np.ndarray) and not getattr(given, "requires_grad", False):
        given = given.tolist()
    if isinstance(given, tuple | list) and given:
        return tuple(read_tolerances(name, each) for each in given)
    if not (isinstance(given, Real) and 0 < float(given) < math.inf):
        raise InputError(f"{name} must be a positive number, or one for each component, not {given!r}.")
    return float(given)


def changed(tolerances: Tolerances, change: Callable[[float], float]) -> Tolerances:
    if isinstance(tolerances, tuple):
        return tuple(changed(each, change) for each in tolerances)
    return change(tolerances)


def strictest(tolerances: Tolerances) -> float:
    return min(map(strictest, tolerances)) if isinstance(tolerances, tuple) else tolerances


class StateShape(NamedTuple):
    """The `shape` of the state that is solved for. If it is a tuple, its `parts` are joined along the last axis."""

    shape: tuple[int, ...]
    parts: Sequence[tuple[int, ...]] = ()

    def spread(self, name: str, tolerances: Tolerances) -> Tolerance:
        """One number, or one for each entry of the state."""
        if not isinstance(tolerances, tuple):
            return tolerances
        try:
            if not self.parts:
                return np.broadcast_to(tolerances, self.shape)
            by_part = [
                np.broadcast_to(each, shape) for each, shape in zip(tolerances, self.parts, strict=True)
            ]
        except ValueError:
            wanted = (
                f"have an entry for each of the parts {self.parts}"
                if self.parts
                else f"broadcast to {self.shape}"
            )
            raise InputError(f"{name} must be one number, or {wanted}.") from None
        return np.concatenate([part.reshape(*self.shape[:-1], -1) for part in by_part], axis=-1)
