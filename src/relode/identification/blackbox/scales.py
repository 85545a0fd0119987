"""The scales of state and time. All sizes follow from them, so that units do not matter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from relode.identification.blackbox.reduction import MOST_INPUTS, components, leading_inputs, may_reduce
from relode.identification.blackbox.units import Units
from relode.identification.linear_algebra import MAD_TO_DEVIATION, column_means
from relode.identification.records.record import Record
from relode.optim.least_squares.shooting import Track

# In time units, which are about a radian of an oscillation or half a time constant.
LONGEST_STEP, MEMORY, HORIZON = 0.35, 8, 64
# Powers of the lag by which the squared change grows: 2 for a smooth signal, 1 for a random walk, and 0 for noise.
RISING, LEVELLED = 0.8, 0.4
GROWTH = 4  # from one window length to the next: few stages, each of which starts near its answer


def _rounded(value: float) -> float:
    """Round-off in the data must not move a size from one whole number to the next."""
    return float(f"{value:.6g}")


def _standard(columns: np.ndarray) -> tuple[list[float], list[float]]:
    """Means and deviations; a constant column is scaled by its size."""
    size = np.nanmax(np.abs(columns), 0)
    size[size == 0] = 1
    mean, deviation = np.nanmean(columns / size, 0), np.nanstd(columns / size, 0)
    return (mean * size).tolist(), (np.where(deviation > 1e-13, deviation, 1) * size).tolist()


def _gaps(records: Sequence[Record]) -> np.ndarray:
    gaps = np.concatenate([np.diff(record.times) for record in records])
    return gaps[gaps > 0]


def usual_gap(records: Sequence[Record]) -> float:
    return float(np.median(_gaps(records)))


def _time_unit(records: Sequence[Record], scales: list[float]) -> float:
    """The lag at which an output's mean squared change equals its variance within a record.

    If the change levels off before that, the rest is a slow drift or a shift of level, and the lag ends there.
    """
    series = []
    for record in records[:: -(-len(records) // 256)]:
        for values in (record.outputs / scales).T:
            if (known := ~np.isnan(values)).sum() > 1:
                series.append((record.times[known], values[known] - values[known].mean()))
    variance = sum(values @ values for _, values in series) / max(sum(len(values) for _, values in series), 1)
    rows, before, reached, has_risen = 1, 0.0, 0.0, False
    while longer := [(times, values) for times, values in series if len(times) > rows]:
        lag = float(np.median(np.concatenate([times[rows:] - times[:-rows] for times, _ in longer])))
        change = np.concatenate([values[rows:] - values[:-rows] for _, values in longer])
        change = change @ change / len(change)
        if change > variance:
            return before + (lag - before) * (variance - reached) / (change - reached)
        if reached > 0 and lag > before > 0 and change > 0:
            power = math.log(change / reached) / math.log(lag / before)
            if has_risen and power < LEVELLED:
                return lag
            has_risen |= power > RISING
        rows, before, reached = math.ceil(1.3 * rows), lag, change
    return before


def roughness(tracks: Sequence[Track]) -> float:
    """A bound on the noise's deviation that needs no model: sixth differences all but cancel a smooth signal."""
    columns = [values[~np.isnan(values)] for track in tracks for values in track.outputs.T]
    differences = np.abs(np.concatenate([np.diff(values, 6) for values in columns]))
    return (
        MAD_TO_DEVIATION * float(np.median(differences)) / math.comb(12, 6) ** 0.5
        if len(differences)
        else math.inf
    )


def _ceiling(records: list[np.ndarray]) -> float:
    """The highest value, if the output runs into it at speed and stays, more than once; otherwise infinity.

    An output that starts there, or creeps up to it as to a steady state, is not saturated.
    """
    records = [values[~np.isnan(values)] for values in records]
    levels, counts = np.unique(np.concatenate(records), return_counts=True)
    if len(levels) < 16 or counts[-1] < max(6, counts.sum() / 200, 4 * counts[-6:-1].mean()):
        return math.inf
    top, steps = levels[-1], np.abs(np.concatenate([np.diff(values) for values in records]))
    entries = np.concatenate(
        [top - own[:-2][(own[:-2] < top) & (own[1:-1] == top) & (own[2:] == top)] for own in records]
    )
    slowest = max(1.5 * np.diff(levels).min(), 0.1 * np.median(np.append(steps[steps > 0], 0)))
    return float(top) if len(entries) > 1 and np.median(entries) > slowest else math.inf


def reduced(units: Units, records: Sequence[Record], is_open: bool) -> Units:
    """With fewer outputs and inputs, if the table is wide or its outputs are redundant."""
    outputs = np.concatenate([record.outputs for record in records])
    if may_reduce(outputs, is_open and not np.isfinite(units.limits).any()):
        units = _on_components(units, records, outputs)
    if len(units.input_scales) > MOST_INPUTS:
        scaled = [replace(own, outputs=units.states(own.outputs)) for own in records]
        units = replace(units, used=leading_inputs(scaled, units.time))
    return units


def _on_components(units: Units, records: Sequence[Record], outputs: np.ndarray) -> Units:
    centre, basis = components(units.states(outputs))
    if len(basis) == len(centre):
        return units
    centres = (units.output_centres + centre * units.output_scales).tolist()
    limits = [[-math.inf, math.inf]] * len(centre)
    units = replace(units, basis=basis.tolist(), output_centres=centres, limits=limits)
    units.rest = np.sqrt(np.nan_to_num(column_means(units.left_out(outputs) ** 2))).tolist()
    records = [replace(own, outputs=units.states(own.outputs)) for own in records]
    units.time = max(float(_time_unit(records, [1.0] * len(basis))), 0.75 * usual_gap(records))
    return units


def find_units(records: Sequence[Record], residuals: str, may_saturate: bool) -> Units:
    """Unless `residuals` are "scaled", all outputs share one scale, and so one weight in the loss."""
    limits = [[-math.inf, math.inf] for _ in records[0].outputs.T]
    for column in range(len(limits)) if may_saturate else ():
        limits[column] = [
            sign * _ceiling([sign * own.outputs[:, column] for own in records]) for sign in (-1, 1)
        ]
    if residuals == "log":
        records = [replace(own, outputs=np.log(own.outputs)) for own in records]
    (centres, scales), inputs = (
        _standard(np.concatenate([getattr(record, name) for record in records]))
        for name in ("outputs", "inputs")
    )
    unit = max(_time_unit(records, scales), 0.75 * usual_gap(records))
    if residuals != "scaled":
        scales = [max(scales)] * len(scales)
    origin = min(float(record.times[0]) for record in records)
    return Units(origin, float(unit), centres, scales, *inputs, limits, residuals == "log")


@dataclass(frozen=True)
class TimeScale:
    """How densely the data are sampled: the `rows` in a time unit, and the solver's `step` in time units."""

    rows: float
    step: float

    @classmethod
    def of(cls, records: Sequence[Record], units: Units) -> "TimeScale":
        usual, long = np.quantile(_gaps(records) / units.time, [0.5, 0.9])
        # No longer than the steps that were trained, but with room for times that are rounded.
        even = long if long < 1.5 * usual else usual
        return cls(_rounded(1 / usual), 1.05 * float(even) / math.ceil(_rounded(even / LONGEST_STEP)))

    def thinned(self, stride: int) -> "TimeScale":
        return TimeScale(self.rows / stride, self.step * stride)

    def lengths(self, most: int) -> list[int]:
        """Windows, in rows, that grow from about a time unit to the horizon or to `most`."""
        last = max(min(most, max(round(HORIZON * self.rows), HORIZON)), 1)
        first = min(max(round(self.rows), 2 if most < 50 else 4), 16, last)
        count = math.ceil(_rounded(math.log(last / first, GROWTH))) + 1
        return sorted({round(length) for length in np.geomspace(first, last, count)})

    @property
    def memory(self) -> int:
        """The rows from which a state is estimated."""
        return min(max(round(MEMORY * self.rows), 12), 4096)

    @property
    def memories(self) -> list[int]:
        """The windows that estimate a state."""
        return self.lengths(self.memory)[-3:]
