"""The unknowns of a fit, and the coordinates in which they are searched."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from relode.equations.compiled import Compiled
from relode.identification.records.record import Record

# Above this share of its guess, an unknown moves by factors. Below it, it moves by differences, and so reaches zero.
LINEAR_SHARE = 0.03
SIZE_OF_ZERO = (
    3.0  # taken for a guess of 0 that has no bound, so that a search around it reaches values near 1
)
FARTHEST = 300.0  # a coordinate past which its value, or that squared, overflows


class Parameter(NamedTuple):
    """Its `scope` is all records together, or each on its own. A start is each record's, and a warm-up renews it.

    One without a name, such as a network's weight, is not reported, and is its own coordinate.
    """

    name: str | None
    scope: Literal["shared", "record", "start"]
    unit: float = 1.0
    low: float = -math.inf
    high: float = math.inf


class Parameters:
    """Those of one record, with the `shared` ones first.

    A value is unit·sinh z of its coordinate z. That is nearly a logarithm, so rates of any size are searched alike.
    Arrays of coordinates are called points, and have the parameters on their last axis.
    """

    def __init__(self, each: Sequence[Parameter]) -> None:
        self.each, self.names = list(each), [parameter.name for parameter in each]
        self.shared = sum(parameter.scope == "shared" for parameter in each)
        self.is_named = np.array([name is not None for name in self.names], bool)
        self.is_start = np.array([parameter.scope == "start" for parameter in each], bool)
        self.units = np.array([parameter.unit for parameter in each])
        self.low = np.array([parameter.low for parameter in each])
        self.high = np.array([parameter.high for parameter in each])
        self.bounds = [self.coordinates(bound).clip(-FARTHEST, FARTHEST) for bound in (self.low, self.high)]

    def __len__(self) -> int:
        return len(self.each)

    @property
    def has_weights(self) -> bool:
        return not self.is_named[: self.shared].all()

    def coordinates(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.is_named, np.arcsinh(values / self.units), values)

    def values(self, points: np.ndarray) -> np.ndarray:
        values = np.where(self.is_named, self.units * np.sinh(points), points)
        return np.minimum(np.maximum(values, self.low), self.high)

    def slopes(self, points: np.ndarray) -> np.ndarray:
        """Of each value by its coordinate."""
        return np.where(self.is_named, self.units * np.cosh(points), 1.0)

    def flattened(self, points: np.ndarray) -> np.ndarray:
        """From (records, parameters) to the shared coordinates, and then each record's others."""
        return np.concatenate([points[0, : self.shared], points[:, self.shared :].reshape(-1)])

    def unflattened(self, flat: np.ndarray, records: int) -> np.ndarray:
        others = flat[self.shared :].reshape(records, len(self) - self.shared)
        return np.concatenate([np.tile(flat[: self.shared], (records, 1)), others], 1)


def parameters_of(compiled: Compiled, units: Sequence[float]) -> Parameters:
    each = []
    for name, unit in zip(compiled.names, units, strict=True):
        if name is None:
            each.append(Parameter(name=None, scope="shared"))
        elif unknown := compiled.system.unknowns.get(name):
            scope: Literal["shared", "record"] = "record" if unknown.is_per_record else "shared"
            each.append(Parameter(name=name, scope=scope, unit=unit, low=unknown.low, high=unknown.high))
        else:
            each.append(Parameter(name=name, scope="start", unit=unit))
    return Parameters(each)


class Guess(NamedTuple):
    """`values` are (records, unknowns). Those that the data show, or the noise's, are not `varied` in a search."""

    values: np.ndarray
    units: np.ndarray
    varied: np.ndarray


def measured_starts(compiled: Compiled, outputs: Sequence[str], record: Record) -> np.ndarray:
    """For each estimated start, the first measurement of that state, or the first slope of x for x'; else NaN."""
    found = np.full(len(compiled.system.estimated_starts), np.nan)
    for index, state in enumerate(compiled.system.estimated_starts):
        name = state if state in outputs else state.removesuffix("'")
        if name not in outputs:
            continue
        values = record.outputs[:, outputs.index(name)]
        times, first = np.unique(record.times[~np.isnan(values)], return_index=True)
        values = values[~np.isnan(values)][first]
        if name == state and len(values):
            found[index] = values[0]
        elif len(values) > 1:
            found[index] = (values[1] - values[0]) / (times[1] - times[0])
    return found


def first_guess(compiled: Compiled, outputs: Sequence[str], records: Sequence[Record]) -> Guess:
    """A state that is not measured starts at the typical size of the outputs."""
    system, count, of_noise = compiled.system, len(compiled.names), compiled.system.of_noise_alone(outputs)
    values, units, varied = np.zeros((len(records), count)), np.ones(count), np.ones(count, bool)
    for index, name in enumerate(compiled.names):
        if unknown := system.unknowns.get(name or ""):
            bounds = [abs(bound) for bound in (unknown.low, unknown.high) if 0 < abs(bound) < np.inf]
            values[:, index] = unknown.guess
            units[index] = LINEAR_SHARE * (abs(unknown.guess) or min(bounds, default=SIZE_OF_ZERO))
            varied[index] = name not in of_noise
    if system.estimated_starts:
        shown = np.array([measured_starts(compiled, outputs, record) for record in records])
        sizes = np.nanmean(np.abs(np.concatenate([record.outputs for record in records])), 0)
        typical = float(np.median(sizes)) or 1.0
        for index, column in enumerate(shown.T, start=count - len(system.estimated_starts)):
            known = column[~np.isnan(column)]
            values[:, index] = np.where(np.isnan(column), np.median(known) if len(known) else typical, column)
            units[index] = LINEAR_SHARE * (np.abs(values[:, index]).max() or typical)
            varied[index] = not len(known)
    return Guess(values=values, units=units, varied=varied)
