"""The few methods of a user's module or data module that a run stands in for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from relode.training.setups import Setups
from relode.training.streams import seed_stream


@contextmanager
def overriding(owner: Any, **methods: Any) -> Iterator[None]:
    """For a while, this one object has other methods."""
    before = {name: vars(owner)[name] for name in methods if name in vars(owner)}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextmanager
def seeded_setup(each: list[Setups]) -> Iterator[None]:
    """What follows a `setup` has the stage's own numbers, so a loader that generates gives the test other data."""
    with ExitStack() as stack:
        for setups in each:
            stack.enter_context(overriding(setups.owner, setup=partial(_set_up, setups)))
        yield


def _set_up(setups: Setups, stage: str) -> None:
    setups.set_up(stage)
    seed_stream(setups.seed, stage)
