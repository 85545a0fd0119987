"""What a function's instructions say of the Python state that it can touch."""

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

# These two stand among the names of code that may make a new attribute, or reach one by a name that it computes.
NEW_NAMES, ANY_NAME = "<new>", "<any>"
STORES = frozenset(("STORE_ATTR", "STORE_GLOBAL", "STORE_NAME"))
REFLECTION = frozenset(
    ("getattr", "attrgetter", "methodcaller", "__dict__", "__getattr__", "__getattribute__")
)
# `x.n += 1` is a load, a constant and an addition, and then a store after at most this many other instructions.
MOST_BEFORE_STORE = 2


class Code(NamedTuple):
    """The `names` in a function; those that it `counts` up, as in `self.nfe += 1`; those that it `uses` otherwise;
    and the modules that it `imports`."""

    names: frozenset[str]
    counts: frozenset[str]
    uses: frozenset[str]
    imports: tuple[str, ...]
    rebinds_closure: bool


@lru_cache(maxsize=4096)
def read_code(code: CodeType) -> Code:
    listing = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    named = {place for place, each in enumerate(listing) if _is_named(each, code)}
    counting = {place: store for place in named if (store := _store_of_a_count(listing, place)) is not None}
    used = named - counting.keys() - set(counting.values())

    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= read_code(constant).names
    if not REFLECTION.isdisjoint(names):
        names.add(ANY_NAME)
    if any(each.opname in STORES for each in listing):
        names.add(NEW_NAMES)
    return Code(
        names=frozenset(names),
        counts=frozenset(listing[place].argval for place in counting),
        uses=frozenset(listing[place].argval for place in used),
        imports=tuple(each.argval for each in listing if each.opname == "IMPORT_NAME"),
        rebinds_closure=any(
            each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in code.co_freevars
            for each in listing
        ),
    )


def _is_named(instruction: dis.Instruction, code: CodeType) -> bool:
    """Whether it names something that can outlive the call."""
    if instruction.opname.endswith("_DEREF"):
        return instruction.argval in code.co_freevars
    return instruction.opname.endswith(("_ATTR", "_METHOD", "_GLOBAL", "_NAME"))


def _store_of_a_count(listing: list[dis.Instruction], place: int) -> int | None:
    """If the name at `place` is loaded only to add a number to it, where the sum is stored."""
    if place + 3 >= len(listing):
        return None
    load, amount, addition = listing[place : place + 3]
    is_sum = type(amount.argval) in (int, float) and addition.argrepr in ("+", "+=")
    if not (is_sum and load.opname.startswith("LOAD")):
        return None
    for later, each in enumerate(listing[place + 3 : place + 4 + MOST_BEFORE_STORE], start=place + 3):
        if each.opname == load.opname.replace("LOAD", "STORE") and each.argval == load.argval:
            return later
        if not each.opname.startswith(("SWAP", "LOAD")):
            break
    return None
