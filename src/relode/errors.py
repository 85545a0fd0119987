"""The errors that relode raises on purpose. The command prints them without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class RelodeError(Exception):
    """A failure whose message names its cause and a remedy."""


class InputError(RelodeError, ValueError):
    """An argument, setting or file that cannot be used as it is."""


class UnusedSettingError(InputError):
    """The setting `key` would have no effect. A sweep leaves it out of such jobs, if another job uses it."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class SolveError(RelodeError, RuntimeError):
    """A solve that could not reach its end.

    `reason` is "non-finite", "blow-up" or "step budget", and `time` is how far the solve came.
    """

    def __init__(self, message: str, reason: str = "non-finite", time: float = float("nan")) -> None:
        super().__init__(message)
        self.reason = reason
        self.time = time


class AccuracyWarning(UserWarning):
    """A result that is probably wrong, and that relode cannot mend."""


def enumerated(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def suggest(word: object, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest choice if there is one, and the list."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(word), names, n=1)
    return (f"Did you mean '{nearest[0]}'? " if nearest else "") + f"Choose from: {enumerated(names, 24)}."
