"""The table of rules. A function that has no rule here is never guessed at.

A rule takes a `Context` and then the call's own arguments, and gives the ids of its results. An argument that it
does not name is a TypeError, which sends the field to PyTorch. Its numbers come as `NumberRef`s, unless it is
registered `with_plain_numbers`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from relode.compiler.internals import NATIVE_FUNCTIONS
from relode.compiler.tracing.operands import Context
from relode.compiler.tracing.trace import functions_named

Rule = Callable[..., Any]
RULES: dict[Any, Rule] = {}
SPACES = (torch, Tensor, functional, torch.special, NATIVE_FUNCTIONS)
# The functions whose result may be boolean. Any other would add truth values as numbers.
LOGICAL: set[Any] = set()


def members(names: str, spaces: tuple[Any, ...] = SPACES) -> list[Any]:
    """The functions and properties of these names, and their forms that work in place."""
    forms = [form for name in names.split() for form in (name, name + "_", name.replace("__", "__i", 1))]
    return functions_named(forms, spaces)


def rule(names: str, is_logical: bool = False, spaces: tuple[Any, ...] = SPACES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(members(names, spaces), function))
        LOGICAL.update(members(names, spaces) if is_logical else ())
        return function

    return register


def with_plain_numbers(function: Rule) -> Rule:
    """For a rule whose numbers are axes and the like, so that other ones need another graph."""

    def plain(c: Context, *arguments: Any, **keywords: Any) -> Any:
        named = {name: c.with_plain_numbers(value) for name, value in keywords.items()}
        return function(c, *c.with_plain_numbers(arguments), **named)

    return plain
