"""Calls a user's `setup` for each stage with random numbers under which held-out data stay held out.

A random split must draw the same numbers at every stage, and data that a stage generates for itself must not. So a
later stage draws those of the fit until it first looks at `stage`, and its own from then on. The samples show where
that rule is wrong.
"""

from collections.abc import Callable
from typing import Any, Literal

from pytorch_lightning import LightningDataModule, LightningModule
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor

from relode.errors import InputError
from relode.training.fingerprints import fingerprints, indexed_sets
from relode.training.snapshot import random_state, set_random_state
from relode.training.streams import STREAMS, seed_stream

# Of each data set. Two independent splits of a million samples then still have some in common.
COMPARED_SAMPLES = 4096
PARTS = {"fit": "train", "validate": "val", "test": "test"}

# From when on a call of `setup` draws its stage's own numbers.
OwnNumbers = Literal["never", "once it looks", "from the start"]


class Setups:
    """Stands in for the `owner`'s `setup`. The stage "fit" comes first."""

    def __init__(self, owner: LightningModule | LightningDataModule, seed: int) -> None:
        self.owner, self.setup, self.seed = owner, owner.setup, seed
        self.chosen: dict[str, OwnNumbers] = {"fit": "never"}
        self.made_for_fit: set[str] = set()  # the attributes that the fit set once it had looked at its stage
        self.training_sets: list[Any] = []

    def set_up(self, stage: str) -> None:
        if stage not in self.chosen:
            self.chosen[stage] = self._choose(stage)
            return
        made = self._call(stage, self.chosen[stage])
        if stage == "fit" and made is not None:
            self.made_for_fit, self.training_sets = made, self._data_sets(stage)

    def _choose(self, stage: str) -> OwnNumbers:
        """It leaves the owner set up in that way."""
        attributes = dict(vars(self.owner))

        def attempt(own_numbers: OwnNumbers) -> set[str] | None:
            """From the attributes of before, since a `setup` may skip what it has made already."""
            vars(self.owner).clear()
            vars(self.owner).update(attributes)
            return self._call(stage, own_numbers)

        if (made := attempt("once it looks")) is None:
            return "once it looks"
        ways: list[OwnNumbers] = ["once it looks", "never", "from the start"]
        if made & self.made_for_fit:  # It builds the fit's data again, as a split does.
            ways = ["never", "once it looks", "from the start"]
        trained = _fingerprints(self.training_sets)
        known, repeats = set(trained), dict[OwnNumbers, int]()
        for way in ways:
            if repeats or way != "once it looks":
                attempt(way)
            held_out = _fingerprints(self._data_sets(stage)) if known else []
            repeats[way] = sum(sample in known for sample in held_out)
            if not repeats[way]:
                return way
        # Chance explains repeats among samples that take few values, and seeds do not if they make no difference.
        if len(known) == len(trained) and len(set(repeats.values())) > 1:
            raise InputError(
                f"{type(self.owner).__name__}.setup puts training samples into its {PARTS[stage]} set, however it "
                "is seeded. Make all parts of the data in one place, whatever the stage."
            )
        best = min(repeats, key=repeats.__getitem__)
        attempt(best)
        return best

    def _call(self, stage: str, own_numbers: OwnNumbers) -> set[str] | None:
        """The attributes that it set after looking at its stage. None if it did not both look and draw numbers."""
        at_look: dict[str, Any] | None = None
        has_drawn, seeded = False, self._seed(stage, is_own=own_numbers == "from the start")

        def look() -> None:
            nonlocal at_look, has_drawn, seeded
            at_look = dict(vars(self.owner))
            if own_numbers == "once it looks":
                has_drawn, seeded = _generators() != seeded, self._seed(stage, is_own=True)

        watched = _WatchedStage(stage)
        watched.on_first_look = look
        try:
            self.setup(stage=watched)
        finally:
            watched.on_first_look = None
        if at_look is None or not (has_drawn or _generators() != seeded):
            return None
        return {name for name, value in vars(self.owner).items() if value is not at_look.get(name)}

    def _seed(self, stage: str, is_own: bool) -> tuple[Any, ...]:
        seed_stream(self.seed, "setup", STREAMS.index(stage) if is_own else 0)
        return _generators()

    def _data_sets(self, stage: str) -> list[Any]:
        """A loader may draw its data too, so it gets the numbers that it will get in earnest."""
        if not is_overridden(hook := f"{PARTS[stage]}_dataloader", self.owner):
            return []
        before = random_state()
        seed_stream(self.seed, stage)
        try:
            return indexed_sets(getattr(self.owner, hook)())
        except Exception:  # It needs what a later hook makes. A real fault shows when Lightning calls it.
            return []
        finally:
            set_random_state(before)


def _fingerprints(sets: list[Any]) -> list[str]:
    return [sample for samples in sets for sample in fingerprints(samples, most=COMPARED_SAMPLES)]


def _generators() -> tuple[Any, ...]:
    """Their states, in a form that compares."""
    return tuple(x.tolist() if isinstance(x, Tensor) else x for x in random_state().values())


class _WatchedStage(str):
    """A stage's name that tells when it is first compared or looked up."""

    on_first_look: Callable[[], None] | None = None

    def __new__(cls, stage: str) -> "_WatchedStage":
        return super().__new__(cls, getattr(stage, "value", stage))

    @property
    def value(self) -> str:
        """As Lightning's own stage has it."""
        self._look()
        return str(self)

    def __eq__(self, other: object) -> bool:
        return self.value == other

    def __ne__(self, other: object) -> bool:
        return self.value != other

    def __hash__(self) -> int:
        return hash(self.value)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    def _look(self) -> None:
        tell, self.on_first_look = self.on_first_look, None
        if tell:
            tell()
