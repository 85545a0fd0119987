"""How inputs run between rows: which hold a column suggests, and its missing cells filled in by that."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from relode.errors import InputError
from relode.identification.records.record import Record
from relode.naming import setting

# A change is a step if those before and after it are under this share of it. Samples of a curve change alike.
QUIET = 0.1
# Neighbours predict a smooth signal to within this share of its deviation. They miss white noise by 1.2.
SMOOTH = 0.5
# Four neighbours must miss by under this share of what two do. At a kink they miss by 0.8 of it, and a spline rings.
CURVED = 0.5


def given_holds(hold: str | Sequence[str] | None, inputs: Sequence[str]) -> list[str] | None:
    if isinstance(hold, list) and len(hold) != len(inputs):
        raise InputError(
            f"{setting('data.hold')} needs one value for all inputs, or one for each of {list(inputs)}."
        )
    if hold is None:
        return None
    return [hold] * len(inputs) if isinstance(hold, str) else list(hold)


def hold_setting(holds: list[str]) -> str | list[str]:
    return holds[0] if len(set(holds)) == 1 else holds


def likely_holds(records: Sequence[Record], column: int) -> list[str]:
    """The hold that an input's samples suggest, and then another if they leave room for doubt.

    Steps are held. A column that changes in every row is a sampled curve, or a controller's or a generator's output.
    """
    times, values, owners = _samples(records, column)
    changes = np.diff(values) * (np.diff(owners) == 0)
    if not changes.any() or len(np.unique(values)) <= 2:
        return ["zoh"]
    beside = np.maximum(np.abs(np.r_[0, changes[:-1]]), np.abs(np.r_[changes[1:], 0]))
    steps = changes[beside < QUIET * np.abs(changes)]
    if steps @ steps > changes @ changes / 2:
        return ["zoh"]
    by_two, by_four = (_interpolation_error(times, values, owners, reach) for reach in (1, 2))
    smooth = "cubic" if by_four < CURVED * by_two else "linear"
    means = np.bincount(owners, values) / np.maximum(np.bincount(owners), 1)
    return [smooth, "zoh"] if by_two < SMOOTH * np.std(values - means[owners]) else ["zoh", smooth]


def holds_for(
    records: Sequence[Record], names: Sequence[str], found: Sequence[str], notes: list[str]
) -> list[str]:
    """The holds that training `found`, but for an input that now changes in steps, around which a spline would ring."""
    holds = list(found)
    for column, name in enumerate(names):
        changes = np.diff(_samples(records, column)[1])
        if (
            holds[column] != "zoh"
            and changes.any()
            and not changes.all()
            and likely_holds(records, column) == ["zoh"]
        ):
            holds[column] = "zoh"
            notes.append(f"'{name}' changes in steps here, so it is held between rows, unlike in training.")
    return holds


def _samples(records: Sequence[Record], column: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The times, values and records of the cells that are filled, with one for each time."""
    times = np.concatenate([record.times for record in records])
    values = np.concatenate([record.inputs[:, column] for record in records])
    owners = np.repeat(np.arange(len(records)), [len(record) for record in records])
    known = np.flatnonzero(~np.isnan(values))
    known = known[np.r_[(np.diff(times[known]) != 0) | (np.diff(owners[known]) != 0), True]]
    return times[known], values[known], owners[known]


def _interpolation_error(times: np.ndarray, values: np.ndarray, owners: np.ndarray, reach: int) -> float:
    """The root mean square by which the polynomial through so many neighbours on each side misses a sample."""
    middle = reach + np.flatnonzero(owners[2 * reach :] == owners[: -2 * reach])
    if not len(middle):
        return np.inf
    offsets, misses = [offset for offset in range(-reach, reach + 1) if offset], values[middle]
    for offset in offsets:
        others = np.array([times[middle + other] for other in offsets if other != offset])
        weights = ((times[middle] - others) / (times[middle + offset] - others)).prod(0)
        misses = misses - weights * values[middle + offset]
    return float(np.sqrt(np.mean(misses**2)))


def bridged(record: Record, holds: Sequence[str]) -> Record:
    """An input is a signal held between its own samples, so a row without one lies between two of them."""
    if not np.isnan(record.inputs).any():
        return record
    inputs = record.inputs.copy()
    for values, hold in zip(inputs.T, holds, strict=True):
        known = ~np.isnan(values)
        if hold == "zoh":
            values[:] = values[known][np.maximum(known.cumsum() - 1, 0)]
        else:
            values[~known] = np.interp(record.times[~known], record.times[known], values[known])
    return replace(record, inputs=inputs)


def about_interpolated(names: Sequence[str], holds: Sequence[str]) -> list[str]:
    return [
        f"'{name}' is taken for samples of a smooth signal, and interpolated between rows ({hold}). If it was held "
        f"instead, set {setting('data.hold', 'zoh')}."
        for name, hold in zip(names, holds, strict=True)
        if hold != "zoh"
    ]


def about_missing_inputs(
    records: Sequence[Record], names: Sequence[str], holds: Sequence[str], but: Collection[str] = ()
) -> list[str]:
    """A note for each input that has missing cells, `but` those named."""
    is_missing, notes = np.isnan(np.concatenate([record.inputs for record in records])), []
    for column in (x for x in np.flatnonzero(is_missing.any(0)).tolist() if names[x] not in but):
        record = next(record for record in records if np.isnan(record.inputs[:, column]).any())
        first = record.where(int(np.isnan(record.inputs[:, column]).argmax()))
        how = "keeps its last value" if holds[column] == "zoh" else "runs straight between its neighbours"
        notes.append(
            f"The input '{names[column]}' is missing in {is_missing[:, column].sum()} rows, first in {first}. There it "
            f"{how}; before its first value it is taken to be that."
        )
    return notes


def given_delays(
    delay: float | list[float] | None, inputs: Sequence[str], records: Sequence[Record]
) -> list[float]:
    delays = delay if isinstance(delay, list) else [delay or 0.0] * len(inputs)
    if len(delays) != len(inputs) or (delay and not inputs):
        raise InputError(
            f"{setting('data.delay')} needs one dead time for all inputs, or one for each of {list(inputs)}."
        )
    span = max(np.ptp(record.times) for record in records)
    if any(delays) and max(delays) >= span:
        raise InputError(
            f"{setting('data.delay')} must be shorter than the longest training record, which lasts {span:g}."
        )
    return delays
