"""The compiled functions that are known to have no side effect. Any other is taken to have one."""

from typing import Any

import numpy as np
from torch import Tensor

HARMLESS_BUILTINS = frozenset(
    {abs, divmod, max, min, pow, round, sum}
    | {all, any, iter, len, sorted}
    | {callable, getattr, hasattr, hash, id, isinstance, issubclass}
)
HARMLESS_PACKAGES = ("torch", "math", "cmath", "_operator", "_functools", "numpy")
# Their methods change at most the object itself, which the scope would notice if it outlives the call.
HARMLESS_OWNERS = (
    Tensor,
    list,
    tuple,
    dict,
    set,
    frozenset,
    str,
    int,
    float,
    np.ndarray,
    np.generic,
    np.ufunc,
)
# Of those, these read or write a file.
USING_FILES = frozenset(("tofile", "dump", "fromfile", "from_file"))


def is_harmless(called: Any, by_owner: bool = True) -> bool:
    """Without `by_owner`, a method that may change its own object does not count as harmless."""
    owner = called.__self__
    if called.__name__ in USING_FILES:
        return False
    if isinstance(owner, HARMLESS_OWNERS):
        return by_owner
    home = (owner if isinstance(owner, type) else type(owner)).__module__
    if home.startswith("torch") or (isinstance(owner, type) and home in ("builtins", "numpy")):
        return True
    module = called.__module__ or ""
    if module == "builtins":
        return called in HARMLESS_BUILTINS
    return module.startswith(HARMLESS_PACKAGES) and "random" not in module
