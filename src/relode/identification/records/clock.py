"""A table's times on a clock that runs evenly: from two columns, past midnight, and through summer time."""

import datetime
import re
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from relode.data.files import Table
from relode.errors import InputError
from relode.naming import reading_remedy, setting

HOUR, DAY = 3600, 86400
MOST_SUSPECTS = 100  # with more hours that seem to repeat or to be missing, that is the record's habit
STEADY = 0.01  # the share of its step by which a logger's times stray
MOST_ROUNDING = 0.1  # of the usual step: a float that is coarser makes the steps visibly uneven
_OFFSET = re.compile(r"(?i).*:\d\d([.,]\d+)? ?([ap]m)? ?(z|utc|gmt|[+-]\d\d:?(\d\d)?)")


def read_times(
    table: Table, time: str, time_of_day: str | None, expects_dates: bool = False
) -> tuple[np.ndarray, bool]:
    """As `Table.times`. With a `time_of_day`, the date format is cut in two where its hours begin."""
    if time_of_day is None:
        return table.times(time, expects_dates=expects_dates)
    day_format, *clock_format = re.split(r"[ T,]*(?=%[HIX])", table.options.date_format or "", maxsplit=1)
    days, has_dates = table.times(time, day_format)
    if not has_dates or (days % DAY > 0).any():
        raise InputError(
            f"'{time}' must hold dates without a time of day. Name the date first and the time second, as in "
            f"{setting('data.time', ['Date', 'Time'])}."
        )
    clock, is_dated = table.times(time_of_day, "".join(clock_format))
    if is_dated or (not clock_format and table.kind(time_of_day) != "date"):
        raise InputError(
            f"'{time_of_day}' must hold times of day, such as 20:30:00. "
            + reading_remedy(
                """For another form, give the format of both columns, as in 'data.date_format="%Y-%m-%d %H%M"'."""
            )
        )
    return days + clock, True


def is_local(table: Table, column: str) -> bool:
    """Whether the column's dates lack a UTC offset. The readers refuse a column in which only some do."""
    has_zone_names = "%Z" in (table.options.date_format or "")
    return not has_zone_names and not _OFFSET.fullmatch(max(table.text(column), key=len))


def pass_midnight(table: Table, rows: np.ndarray, times: np.ndarray, notes: list[str]) -> None:
    """A clock that only ever falls by more than half a day has passed midnight each time."""
    gaps = np.diff(times[rows])
    falls = gaps < -DAY / 2
    if falls.any() and (gaps[~falls] >= 0).all() and times[rows].max() <= DAY:
        times[rows[1:]] += DAY * falls.cumsum()
        if not any(note.startswith("Took the clock") for note in notes):
            notes.append(
                f"Took the clock to pass midnight, first in {table.where(rows[falls.argmax() + 1])}."
            )


def settle_summer_time(table: Table, rows: np.ndarray, times: np.ndarray) -> None:
    """Turn one record's local times into UTC. Without a time zone, refuse those in which the clocks seem to change."""
    gaps = np.diff(times[rows])
    if (gaps < 0).sum() > (gaps > 0).sum():  # The newest row comes first.
        rows = rows[::-1]
    if table.options.timezone is not None:
        times[rows] -= _offsets(table, rows, times[rows], table.options.timezone)
    elif gaps.any():
        _check_changes(table, rows, times[rows])


def _offsets(table: Table, rows: np.ndarray, local: np.ndarray, zone: str) -> np.ndarray:
    """In an hour that comes twice, the rows' order tells which is meant: the time falls, or else repeats, once."""
    naive = pd.DatetimeIndex(np.floor(local).astype(np.int64).astype("datetime64[s]"))
    readings = (naive.tz_localize(ZoneInfo(zone), np.full(len(rows), x), "NaT") for x in (True, False))
    both = np.array([(naive - aware.tz_convert(None)).total_seconds() for aware in readings])
    offsets, later = both.max(0), both.min(0)
    if len(absent := np.flatnonzero(np.isnan(offsets))):
        raise InputError(
            f"{naive[absent[0]]} in {table.where(rows[absent[0]])} does not exist in {zone}, whose clocks skip it. "
            f"For a clock that never changes, set {setting('data.timezone', 'UTC')}."
        )
    twice = np.flatnonzero(offsets != later)
    for night in (
        np.split(twice, np.flatnonzero(np.abs(np.diff(local[twice])) > DAY) + 1) if len(twice) else ()
    ):
        gaps = np.diff(local[night])
        if len(turns := np.flatnonzero(gaps < 0 if (gaps < 0).any() else gaps == 0)) != 1:
            raise InputError(
                f"{naive[night[0]]} in {table.where(rows[night[0]])} comes twice in {zone}, and the order of the "
                "rows does not show which is meant. Write the times with UTC offsets, or remove that hour's rows."
            )
        offsets[night[turns[0] + 1 :]] = later[night[turns[0] + 1 :]]
    return offsets


def _check_changes(table: Table, rows: np.ndarray, local: np.ndarray) -> None:
    """A step that is an hour off the usual one is a change of the clocks, if some zone has one just then."""
    gaps = np.diff(local)
    usual = np.median(gaps[gaps > 0])
    falls = (gaps < 0) & (gaps >= -HOUR) & (gaps <= usual - HOUR / 2)
    # Hourly rows do not fall but repeat, and so do rows that were sorted: then for most of one hour.
    repeats, hours = np.abs(gaps) <= STEADY * usual, local[1:] // HOUR
    suspects = set(hours[falls])
    if 4 * repeats.sum() < len(gaps) and usual <= (1 + STEADY) * HOUR:
        repeating, counts = np.unique(hours[repeats], return_counts=True)
        suspects |= set(repeating[counts * usual > HOUR / 2])
    for hour in sorted(suspects) if len(suspects) <= MOST_SUSPECTS else ():
        if _is_change(hour, is_back=True):
            row = rows[1:][(falls | repeats) & (hours == hour)][0]
            raise InputError(
                f"The hour from {_moment(hour):%Y-%m-%d %H:%M} comes twice, the second time in {table.where(row)}, "
                f"as when summer time ends. {_name_the_zone()}"
            )
    leaps = np.flatnonzero((np.abs(gaps - usual - HOUR) < usual / 2) & (usual <= (1 + STEADY) * HOUR))
    for leap in leaps if len(leaps) <= MOST_SUSPECTS else ():
        if _is_change(hour := (local[leap] + local[leap + 1]) / 2 // HOUR, is_back=False):
            raise InputError(
                f"The hour from {_moment(hour):%Y-%m-%d %H:%M} is missing before {table.where(rows[leap + 1])}, as when "
                f"summer time begins. {_name_the_zone()}"
            )


def _name_the_zone() -> str:
    return (
        f"Name the clock's time zone, as in {setting('data.timezone', 'Europe/Berlin')}, or set "
        f"{setting('data.timezone', 'UTC')} if the clock never changes."
    )


def _moment(hour: float) -> datetime.datetime:
    return datetime.datetime(1970, 1, 1) + datetime.timedelta(hours=hour)


@cache
def _zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in available_timezones()]


@cache
def _is_change(hour: float, is_back: bool) -> bool:
    """Whether some zone's clocks repeat, or else skip, this hour since 1970."""
    first = _moment(hour + 0.5)
    second, change = first.replace(fold=1), datetime.timedelta(hours=1 if is_back else -1)
    return any(zone.utcoffset(first) - zone.utcoffset(second) == change for zone in _zones())  # type: ignore[operator]


def check_resolution(times: np.ndarray, record: str) -> None:
    """Seconds since 1970, as float64, are a quarter of a microsecond apart."""
    gaps, spacing = np.diff(times), np.spacing(np.abs(times).max())
    if gaps.any() and spacing > MOST_ROUNDING * np.median(gaps[gaps > 0]):
        raise InputError(
            f"The times of {record} are too close for their size: a float holds them only to {spacing:.2g}. "
            f"Subtract the first time from all, or use {setting('data.dt')}."
        )
