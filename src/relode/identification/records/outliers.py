"""Wild readings: a few rows that leap away from their neighbours and back, with no input to explain it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from relode.identification.records.record import Record

REACH = 5  # readings on each side; a run of up to so many does not move their median
# A wild reading lies this many usual steps from the median. Normal noise never does, nor a spike with a flank.
WILD = 8
USUAL = 0.75  # the quantile of a record's local steps that counts as usual in a quiet stretch too
# Of the other readings' range. A smaller leap does no harm, and may be a sensor's last digit.
LEAST_SHARE = 0.05
EDGE_RANGES = 10  # at a record's end a leap may be a fast transient, unless it is this many times that range
LIKE_FACTORS = 3  # the most by which noise changes the factor from one step of a decay to the next
MOST_SHARE = 0.05  # more leaps than this are the signal's own


def wild(values: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Which of the `values` are wild. `inputs` are those of the same rows."""
    if len(values) <= 2 * REACH:
        return np.zeros(len(values), bool)
    steps, median = np.abs(np.diff(values)), ndimage.median_filter(values, 2 * REACH + 1, mode="mirror")
    # A wild run makes two large steps, in and out. A real spike makes more.
    third = ndimage.rank_filter(np.append(steps, 0), -3, 2 * REACH + 2, mode="constant")
    leap, span = np.abs(values - median), np.ptp(median)
    found = leap > np.maximum(WILD * np.maximum(third, np.quantile(third, USUAL)), LEAST_SHARE * span)
    moved = np.abs(np.diff(inputs, axis=0)) > np.ptp(inputs, axis=0) / 4
    for (run,) in ndimage.find_objects(ndimage.label(found)[0]):
        if run.start < REACH or run.stop > len(values) - REACH:
            is_end = run.start == 0 or run.stop == len(values)
            is_gross = (leap[run] > EDGE_RANGES * span) & (
                not _decays(values[:: 1 if run.start == 0 else -1])
            )
            found[run] &= (not is_end) | is_gross
        before = (moved[max(edge - 3, 0) : edge] for edge in (run.start, run.stop))
        is_pulse = moved[max(run.start - 3, 0) : run.stop].sum(0) > 1
        if (is_pulse & np.logical_and(*(part.any(0) for part in before))).any():
            found[run] = False
    return found & (span > 0) & (found.mean() <= MOST_SHARE or found.sum() <= REACH)


def _decays(values: np.ndarray) -> bool:
    """Whether the first steps shrink by like factors, as those of an exponential do however fast it is."""
    first, second, third = np.diff(values[:4])
    return bool(first * second > 0 and second * third > 0 and first / second < LIKE_FACTORS * second / third)


def without_outliers(
    records: Sequence[Record], names: Sequence[str], notes: list[str], remedy: str = ""
) -> list[Record]:
    """The records with their wild readings missing, and a note on each output that has some."""
    cleaned, found = [], {name: list[str]() for name in names}
    for record in records:
        outputs = record.outputs.copy()
        for name, values in zip(names, outputs.T, strict=True):
            rows = np.flatnonzero(~np.isnan(values))
            rows = rows[wild(values[rows], record.inputs[rows])]
            found[name] += [f"{values[row]:g} in {record.where(row)}" for row in rows]
            values[rows] = np.nan
        cleaned.append(replace(record, outputs=outputs))
    for name, cells in found.items():
        if cells:
            notes.append(f"Left out {wild_readings(name, cells)}.{remedy}")
    return cleaned


def wild_readings(output: str, cells: Sequence[str]) -> str:
    return f"{len(cells)} wild reading(s) of '{output}': " + "; ".join(cells[:5]) + "; …" * (len(cells) > 5)
