"""The coordinates in which unknowns are searched, and their first values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relode.equations.compiled import Compiled
from relode.identification.mechanistic.experiments import Experiment

# Above this share of its guess, an unknown moves by factors. Below it, it moves by differences, and so reaches zero.
LINEAR_SHARE = 0.03
FARTHEST = 300.0  # a coordinate past which its value, or that squared, overflows


class Coordinates:
    """θ = unit·sinh z: nearly a logarithm, so rates of any size are searched alike. A weight is its coordinate."""

    def __init__(self, compiled: Compiled, units: np.ndarray) -> None:
        unknowns = [compiled.system.unknowns.get(name or "") for name in compiled.names]
        self.units, self.is_named = units, np.array([name is not None for name in compiled.names], bool)
        self.low = np.array([own.low if own else -np.inf for own in unknowns])
        self.high = np.array([own.high if own else np.inf for own in unknowns])
        low, high = (self.of(bound).clip(-FARTHEST, FARTHEST) for bound in (self.low, self.high))
        self.bounds = low, high

    def of(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.is_named, np.arcsinh(values / self.units), values)

    def values(self, points: np.ndarray) -> np.ndarray:
        return np.where(self.is_named, self.units * np.sinh(points), points).clip(self.low, self.high)

    def slopes(self, points: np.ndarray) -> np.ndarray:
        return np.where(self.is_named, self.units * np.cosh(points), 1.0)


class Guess(NamedTuple):
    """`values` are (records, unknowns). Those that the data show are not `varied` among the starts of a search."""

    values: np.ndarray
    units: np.ndarray
    varied: np.ndarray


def measured_starts(compiled: Compiled, outputs: Sequence[str], experiment: Experiment) -> np.ndarray:
    """For each estimated start, the first measurement of that state, or the first slope of x for x'; else NaN."""
    found = np.full(len(compiled.system.estimated_starts), np.nan)
    for index, state in enumerate(compiled.system.estimated_starts):
        if (name := state if state in outputs else state.removesuffix("'")) in outputs:
            values = experiment.outputs[:, outputs.index(name)]
            times, first = np.unique(experiment.times[~np.isnan(values)], return_index=True)
            values = values[~np.isnan(values)][first]
            if len(values) > (name != state):
                found[index] = values[0] if name == state else (values[1] - values[0]) / (times[1] - times[0])
    return found


def first_guess(compiled: Compiled, outputs: Sequence[str], experiments: Sequence[Experiment]) -> Guess:
    """A state that is not measured starts at the typical size of the outputs."""
    count, starts = len(compiled.names), len(compiled.system.estimated_starts)
    values, units, varied = np.zeros((len(experiments), count)), np.ones(count), np.ones(count, bool)
    for index, name in enumerate(compiled.names):
        if own := compiled.system.unknowns.get(name or ""):
            bounds = [abs(bound) for bound in (own.low, own.high) if 0 < abs(bound) < np.inf]
            values[:, index], units[index] = (
                own.guess,
                LINEAR_SHARE * (abs(own.guess) or min(bounds, default=3)),
            )
    if starts:
        shown = np.array([measured_starts(compiled, outputs, own) for own in experiments])
        sizes = np.nanmean(np.abs(np.concatenate([own.outputs for own in experiments])), 0)
        typical = float(np.median(sizes)) or 1.0
        for index, column in enumerate(shown.T, start=count - starts):
            known = column[~np.isnan(column)]
            values[:, index] = np.where(np.isnan(column), np.median(known) if len(known) else typical, column)
            units[index], varied[index] = (
                LINEAR_SHARE * (np.abs(values[:, index]).max() or typical),
                not len(known),
            )
    return Guess(values, units, varied)
