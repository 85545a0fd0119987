"""The measurements of some records, as one list of cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relode.identification.records.record import Record


class Cells(NamedTuple):
    """In order of record, then output, then time. `rows` count through the rows of all records.

    A side of -1 or 1 says that the measurement is below or above its value. `weights` multiply the residuals.
    """

    records: np.ndarray
    outputs: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    sides: np.ndarray
    weights: np.ndarray

    @property
    def size(self) -> int:
        return len(self.values)

    def take(self, chosen: np.ndarray | slice) -> "Cells":
        return Cells(*(part[chosen] for part in self))

    def edges(self, records: int) -> np.ndarray:
        """Record r has the cells from `edges[r]` up to `edges[r + 1]`."""
        return np.searchsorted(self.records, np.arange(records + 1))

    def continues(self) -> np.ndarray:
        """Whether each cell but the first follows one of the same record and output."""
        return (np.diff(self.outputs) == 0) & (np.diff(self.records) == 0)


def cells_of(records: Sequence[Record]) -> Cells:
    values = np.concatenate([record.outputs for record in records])
    sides = np.concatenate([record.sides for record in records])
    outputs, rows = np.nonzero(~np.isnan(values.T))
    owners = np.repeat(np.arange(len(records)), [len(record) for record in records])[rows]
    cells = Cells(
        records=owners,
        outputs=outputs,
        rows=rows,
        values=values[rows, outputs],
        sides=sides[rows, outputs],
        weights=np.ones(len(rows)),
    )
    return cells.take(np.argsort(owners, kind="stable"))


def spans(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of these lengths from these beginnings, end to end."""
    return np.arange(counts.sum()) + np.repeat(firsts - (counts.cumsum() - counts), counts)
