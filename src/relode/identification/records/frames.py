"""The tables of a fit: from DataFrames or paths, one or several."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from relode.data.files import ReadOptions, Table, frame_table, read_table
from relode.data.paths import matching
from relode.errors import InputError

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


def read_files(paths: Sequence[str | os.PathLike[str]], options: ReadOptions) -> Iterator[tuple[str, Table]]:
    """Each file's table, under the end of its path that tells it from the others."""
    resolved = [Path(path).expanduser().resolve() for path in paths]
    if twice := [path for path in resolved if resolved.count(path) > 1]:
        raise InputError(f"The file {twice[0]} is named twice. Name each file once.")
    for given, path in zip(paths, resolved, strict=True):
        name = os.path.relpath(path, os.path.commonpath(resolved)) if len(paths) > 1 else ""
        yield name, read_table(Path(given), options)


def read_tables(
    sources: Sequence[Source], wanted: Iterable[Any], has_dt: bool, timezone: str | None
) -> Iterator[tuple[str, Table]]:
    """A level of a DataFrame's index counts as a column only if it is among the `wanted` names."""
    wanted, frames = set(wanted), [source for source in sources if isinstance(source, pd.DataFrame)]
    if not frames:
        yield from read_files(sources, ReadOptions(keep_empty=has_dt, timezone=timezone))
    for number, frame in enumerate(frames):
        for level, label in enumerate(frame.index.names):
            name = "index" if label is None else str(label)
            if name in wanted and name not in frame.columns:
                frame = frame.assign(**{name: frame.index.get_level_values(level)})
        source = f"DataFrame {number}" if len(frames) > 1 else ""
        yield source, frame_table(frame, source or "the DataFrame", timezone)
