"""What `relode.fit` takes as data: DataFrames or paths, one or several."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import pandas as pd

from relode.data.files import ReadOptions, Table, frame_table
from relode.data.paths import matching
from relode.errors import InputError
from relode.identification.records.reading import read_files

Source: TypeAlias = pd.DataFrame | str | os.PathLike[str]


def sources_of(data: Any) -> list[Any]:
    sources = list(data) if isinstance(data, list | tuple) else [data]
    if sources and all(isinstance(source, pd.DataFrame) for source in sources):
        return sources
    if sources and all(isinstance(source, str | os.PathLike) for source in sources):
        return [path for source in sources for path in matching(source)]
    raise InputError(f"The data must be a DataFrame, a path, or a list of either, not {type(data).__name__}.")


def index_time(source: Source) -> str | None:
    """The name under which a DataFrame's index is the time, if it holds dates, periods or durations."""
    index = source.index if isinstance(source, pd.DataFrame) else None
    if not isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return None
    return "index" if index.name is None else str(index.name)


def column_names(source: Source, given: Any) -> Any:
    """Labels of a DataFrame as its table names them. Any other number stays a position."""
    if pd.api.types.is_list_like(given):
        return [column_names(source, one) for one in given]
    labels = [*source.columns, *source.index.names] if isinstance(source, pd.DataFrame) else []
    return str(given) if given is not None and given in labels else given


def read_tables(
    sources: Sequence[Source], wanted: Iterable[Any], has_dt: bool
) -> Iterator[tuple[str, Table]]:
    """A level of a DataFrame's index counts as a column only if it is among the `wanted` names."""
    wanted, frames = set(wanted), [source for source in sources if isinstance(source, pd.DataFrame)]
    if not frames:
        yield from read_files(sources, ReadOptions(keep_empty=has_dt))
    for number, frame in enumerate(frames):
        for level, label in enumerate(frame.index.names):
            name = "index" if label is None else str(label)
            if name in wanted and name not in frame.columns:
                frame = frame.assign(**{name: frame.index.get_level_values(level)})
        own = f"DataFrame {number}" if len(frames) > 1 else ""
        yield own, frame_table(frame, own or "the DataFrame")
