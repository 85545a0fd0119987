"""A record as the kernel steps through it: with rows of its own wherever a dose or a delayed input changes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relode import limits
from relode.equations.system import Dosing, System
from relode.errors import InputError
from relode.identification.facts import Facts
from relode.identification.records import nonmem
from relode.identification.records.holds import bridged
from relode.identification.records.record import Record
from relode.ode.drive import row_coefficients

SAME_TIME = (
    1e-10  # of a record's span: a computed time that is so near a row's is that row's, but for rounding
)
SAME_DURATION = 0.01  # the share by which a rate that is written with few digits may miss


class Timeline(NamedTuple):
    """`drives` (rows, degrees, inputs and then each dose's rate) are polynomials up to the next row.

    `jumps` (rows, doses) are NaN where there is none. `rows` says where the record's own are.
    """

    times: np.ndarray
    drives: np.ndarray
    jumps: np.ndarray
    rows: np.ndarray


class _Doses(NamedTuple):
    """Of one dose's line. A repeated dose has no row in the record, which -1 stands for."""

    rows: np.ndarray
    times: np.ndarray
    amounts: np.ndarray
    durations: np.ndarray


def timeline_of(
    record: Record,
    system: System,
    facts: Facts,
    delays: Sequence[float],
    more_times: np.ndarray | None = None,
) -> Timeline:
    """The `more_times` get rows too, for a smooth curve."""
    record = bridged(record, facts.holds)
    drives, count = row_coefficients(record.times, record.inputs, facts.holds), len(record)
    start = record.origin if system.start_time is None else system.start_time
    added = [np.array([start])] if start is not None and start < record.times[0] else []
    added += [] if more_times is None else [more_times]
    added += [record.times + delay for delay in set(delays) if delay]
    if not (added or system.dosings):
        return Timeline(record.times, drives, np.empty((count, 0)), np.arange(count))

    each = [_doses(record, system, facts, dosing) for dosing in system.dosings]
    ends = [_snapped(doses.times + doses.durations, record.times) for doses in each]
    repeats = [doses.times[doses.rows < 0] for doses in each]
    added += [end[doses.durations > 0] for doses, end in zip(each, ends, strict=True)]
    others = np.setdiff1d(_snapped(np.concatenate([[], *added]), record.times), record.times)
    times = np.concatenate([record.times, *repeats, others[others < record.times[-1]]])
    order = np.argsort(times, kind="stable")  # so that a repeated dose follows a measurement at its time
    times, places = times[order], np.argsort(order)

    jumps, rates = (
        np.full((len(times), len(each)), np.nan),
        np.zeros((len(times), drives.shape[1], len(each))),
    )
    first_repeat = count
    for column, (doses, end) in enumerate(zip(each, ends, strict=True)):
        rows, is_spread = doses.rows.copy(), end > doses.times
        rows[doses.rows < 0] = first_repeat + np.arange(len(repeats[column]))
        first_repeat += len(repeats[column])
        jumps[places[rows[~is_spread]], column] = doses.amounts[~is_spread]
        rates[:, 0, column] = _rates(times, doses.times[is_spread], end[is_spread], doses.amounts[is_spread])
    latest = np.maximum.accumulate(np.where(order < count, order, -1))
    drives = _resampled(record.times, drives, times, latest, delays)
    _check_amounts(record, system, facts, drives, rates[:, 0] != 0)
    return Timeline(times, np.concatenate([drives, rates], 2), jumps, places[:count])


def _doses(record: Record, system: System, facts: Facts, dosing: Dosing) -> _Doses:
    rows = np.flatnonzero(~np.isnan(record.events[dosing.column]))
    columns = dict(zip(facts.inputs, record.inputs.T, strict=True)) | record.events
    if dosing.condition and len(rows):
        for name in set(dosing.condition.names) & set(columns):
            is_lacking = np.isnan(columns[name][rows]) & (columns[dosing.column][rows] != 0)
            _refuse(record, rows[is_lacking], f"has no '{name}'", "Fill it in.")
        holds = system.at_rows(dosing.condition, {name: cells[rows] for name, cells in columns.items()})
        rows = rows[np.broadcast_to((holds != 0) & ~np.isnan(holds), len(rows))]
    cells = {name: values[rows] for name, values in columns.items()}
    times, amounts = record.times[rows], cells[dosing.column]
    durations = _durations(record, system, dosing, rows, cells)
    if nonmem.REPEATS not in cells or not cells[nonmem.REPEATS].any():
        return _Doses(rows=rows, times=times, amounts=amounts, durations=durations)
    intervals = cells[nonmem.INTERVAL]
    room = np.floor((record.times[-1] - times) / np.where(intervals > 0, intervals, np.inf))
    counts = 1 + np.minimum(cells[nonmem.REPEATS], room)
    limits.check_count(f"The number of doses in {record.name}", int(counts.sum()), limits.DOSES)
    which = np.repeat(np.arange(len(rows)), counts.astype(int))
    number = np.arange(len(which)) - np.searchsorted(which, which)
    return _Doses(
        rows=np.where(number == 0, rows[which], -1),
        times=_snapped(times[which] + number * intervals[which], record.times),
        amounts=amounts[which],
        durations=durations[which],
    )


@np.errstate(divide="ignore", invalid="ignore")
def _durations(
    record: Record, system: System, dosing: Dosing, rows: np.ndarray, cells: dict[str, np.ndarray]
) -> np.ndarray:
    """By the line, or by the table's layout. One that is missing, or an amount over a rate of zero, is a jump."""
    sources = [system.at_rows(dosing.duration, cells)] if dosing.duration and len(rows) else []
    sources += [cells[nonmem.DURATION]] if nonmem.DURATION in cells else []
    sources += [np.abs(cells[dosing.column]) / cells[nonmem.RATE]] if nonmem.RATE in cells else []
    durations = np.zeros(len(rows))
    for source in sources:
        given = np.where(np.isfinite(source) & (cells[dosing.column] != 0), source, 0)
        _refuse(record, rows[given < 0], "has a negative duration", "Correct it.")
        differs = (given > 0) & (durations > 0) & ~np.isclose(given, durations, rtol=SAME_DURATION, atol=0)
        _refuse(record, rows[differs], "has two durations, by its line or its columns", "Keep one.")
        durations = np.where(durations > 0, durations, given)
    if not dosing.may_be_spread:
        _refuse(
            record,
            rows[durations > 0],
            "has a duration",
            f"Its amount must be a multiple of {dosing.column}.",
        )
    return durations


def _refuse(record: Record, rows: np.ndarray, problem: str, remedy: str) -> None:
    if len(rows):
        raise InputError(f"The dose in {record.where(rows[0])} {problem}. {remedy}")


def _check_amounts(
    record: Record, system: System, facts: Facts, drives: np.ndarray, flows: np.ndarray
) -> None:
    """An amount is worked out while it flows in, so a column that it reads must stay as it is for that long."""
    for dosing, is_flowing in zip(system.dosings, flows.T, strict=True):
        for name in system.sources(dosing.amount.names) & set(facts.inputs) if is_flowing.any() else ():
            if np.diff(drives[:, 0, facts.inputs.index(name)])[is_flowing[1:] & is_flowing[:-1]].any():
                raise dosing.amount.statement.error(
                    f"'{name}' changes in {record.name} while a dose flows in. Choose the rows of a dose as in: "
                    f"{dosing.state} += {dosing.column} if {name} == 1 else 0"
                )


def _snapped(times: np.ndarray, known: np.ndarray) -> np.ndarray:
    slack = SAME_TIME * (known[-1] - known[0]) + 4 * np.spacing(np.abs(known).max())
    nearest = known[np.minimum(np.searchsorted(known, times - slack), len(known) - 1)]
    return np.where(np.abs(nearest - times) <= slack, nearest, times)


def _rates(times: np.ndarray, starts: np.ndarray, ends: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The sum of those that flow after each time. It is exactly zero where none does."""
    edges, size = np.searchsorted(times, np.r_[starts, ends]), len(times) + 1
    signs = np.repeat([1.0, -1.0], len(starts))
    flowing = np.bincount(edges, signs, size).cumsum()
    total = np.bincount(edges, signs * np.tile(amounts / (ends - starts), 2), size).cumsum()
    return np.where(flowing > 0, total, 0)[:-1]


def _resampled(
    known: np.ndarray, drives: np.ndarray, times: np.ndarray, latest: np.ndarray, delays: Sequence[float]
) -> np.ndarray:
    """The polynomials between the `known` times, as those between `times`, whose `latest` known row is given.

    Before the first row an input rests at its value there.
    """
    degrees = drives.shape[1]
    resampled, lengths = np.zeros((len(times), *drives.shape[1:])), np.diff(times, append=times[-1])
    gaps = np.diff(known, append=np.inf)
    for column, delay in enumerate(delays):
        rows = np.searchsorted(known, _snapped(times - delay, known), "right") - 1 if delay else latest
        pieces = drives[np.maximum(rows, 0), :, column]
        spans = np.where((rows >= 0) & (gaps[rows] > 0), gaps[rows], np.inf)
        offsets, shares = (times - delay - known[rows]) / spans, lengths / spans
        for degree in range(degrees):
            terms = (
                math.comb(k, degree) * pieces[:, k] * offsets ** (k - degree) for k in range(degree, degrees)
            )
            resampled[:, degree, column] = shares**degree * sum(terms)
    return resampled
