"""One experiment's measurements over time, and the part that each column of its table plays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Columns:
    """What each column is for. Without `time`, rows are `dt` apart. With `time_of_day`, it holds the day.

    `inputs` run on between the rows, and `events`, such as doses, count in their own row alone. `where` is the
    condition for a row's outputs to be measurements. `long` are a long table's columns of labels and of values.
    `labels` are those that training saw in each column that equations compare with one. With `codes`, a number such as
    -999 means missing.
    """

    outputs: list[str]
    inputs: list[str]
    time: str | None
    dt: float | None = None
    group: list[str] = field(default_factory=list)
    dated: bool = False
    time_of_day: str | None = None
    events: list[str] = field(default_factory=list)
    where: str | None = None
    long: list[str] | None = None
    codes: bool = False
    labels: dict[str, list[str]] = field(default_factory=dict)

    @property
    def keys(self) -> list[str]:
        """The columns that say where a row belongs: its record and its time."""
        return [name for name in (*self.group, self.time, self.time_of_day) if name is not None]


@dataclass(frozen=True, kw_only=True)
class Record:
    """One experiment in order of time. Missing cells are NaN, and `rows` are those of its table.

    An output whose side is -1 or 1 is censored: it is known only to lie below or above its value. `name` is for
    messages, and `label` for the keys of the record's own estimates. `origin` is a time before the first row at which
    its simulation begins.
    """

    name: str
    times: np.ndarray
    outputs: np.ndarray
    inputs: np.ndarray
    rows: np.ndarray
    sides: np.ndarray
    events: dict[str, np.ndarray] = field(default_factory=dict)
    label: str = ""
    origin: float | None = None
    places: Callable[[int], str] = "row {}".format

    @classmethod
    def of_arrays(cls, times: np.ndarray, outputs: np.ndarray, inputs: np.ndarray) -> Self:
        rows, sides = np.arange(len(times)), np.zeros(outputs.shape, int)
        return cls(name="the record", times=times, outputs=outputs, inputs=inputs, rows=rows, sides=sides)

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return replace(
            self,
            times=self.times[rows],
            outputs=self.outputs[rows],
            inputs=self.inputs[rows],
            rows=self.rows[rows],
            sides=self.sides[rows],
            events={name: cells[rows] for name, cells in self.events.items()},
        )

    def where(self, index: int) -> str:
        """As in "line 17 of pelts.csv"."""
        return self.places(int(self.rows[index]))

    @property
    def measured(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.outputs).all(1))

    def with_warmup(self, rows: int) -> Self:
        """Without the measurements after its first rows."""
        is_early = np.arange(len(self))[:, None] < rows
        return replace(self, outputs=np.where(is_early, self.outputs, np.nan))


def where_among(records: Sequence[Record]) -> Callable[[int], str]:
    """`Record.where`, for the rows of these records end to end."""
    firsts = np.cumsum([0, *map(len, records)])

    def where(row: int) -> str:
        index = int(np.searchsorted(firsts, row, "right")) - 1
        return records[index].where(row - firsts[index])

    return where
