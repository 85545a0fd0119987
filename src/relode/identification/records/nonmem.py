"""The columns to which NONMEM's layout gives a meaning. Each is honoured or refused, unless the user reads it."""

from collections.abc import Collection

import numpy as np

from relode.data.files import Table
from relode.equations.spelling import column_of
from relode.errors import InputError
from relode.identification.records.record import Columns
from relode.identification.records.selection import names_in
from relode.naming import setting

# The keys of a record's events that say how a row's dose is given. No name in equations can hold a backtick.
RATE, DURATION, REPEATS, INTERVAL = "`rate", "`duration", "`repeats", "`interval"
DOSING = {"RATE": RATE, "DUR": DURATION, "TINF": DURATION, "ADDL": REPEATS, "II": INTERVAL}
DOSE_EVENT, OTHER_EVENT = 1, 2  # values of EVID. 0 is a measurement, and higher ones reset the system.


class Layout:
    """The marks in one table. A condition on the rows chooses measurements, and has no say in the doses."""

    def __init__(self, table: Table, columns: Columns) -> None:
        self.table, self.columns = table, columns
        named = [*map(column_of, [*columns.inputs, *columns.events]), *columns.keys, *(columns.long or ())]
        self._read = {table.find(name) for name in named if table.has(name)}
        self.kinds = self._numbers("EVID", even_if_read=True)
        if self.kinds is not None:
            self._refuse(
                ~np.isin(self.kinds, (0, DOSE_EVENT, OTHER_EVENT)),
                "EVID",
                "resets the system or is unknown",
                "Give each occasion a record of its own, with 1 for its doses.",
            )

    def measured(self, notes: list[str]) -> np.ndarray | None:
        """The rows that MDV and EVID leave as measurements, or None if the table has neither."""
        marks = {"MDV": self._numbers("MDV", even_if_read=True), "EVID": self.kinds}
        if not (found := {name: values for name, values in marks.items() if values is not None}):
            return None
        notes.append(f"Rows in which {' or '.join(found)} is not 0 are no measurements.")
        return ~np.any(list(found.values()), axis=0)

    def sides(self) -> np.ndarray | int:
        """CENS is 1 for a value below its limit, and -1 for one above."""
        marks = self._numbers("CENS")
        return 0 if marks is None else -np.sign(marks).astype(int)

    def events(
        self, cells: dict[str, np.ndarray], doses: Collection[str], notes: list[str]
    ) -> dict[str, np.ndarray]:
        """The `cells` of the events, of which `doses` are amounts, with what the layout adds to them."""
        if self.kinds is not None:
            cells = cells | {name: np.where(self.kinds == DOSE_EVENT, cells[name], np.nan) for name in doses}
        is_dose = dose_rows(cells, doses, len(self.table))
        if not doses:
            self._refuse_unused_dosing()
            return cells
        if (steady := self._about_doses("SS", is_dose)) is not None:
            self._refuse(
                steady != 0,
                "SS",
                "asks for a steady state, which is not supported",
                "Write the earlier doses as rows, or with ADDL and II.",
            )
        self._check_compartments(is_dose)
        for name, key in DOSING.items():
            if (values := self._about_doses(name, is_dose)) is not None:
                self._refuse(values < 0, name, "is negative", "Give the rate, duration or count itself.")
                how = "last for their column's amount over" if key == RATE else "follow"
                notes.append(f"The doses {how} the column '{self.table.find(name)}'.")
                cells = cells | {key: values}
        if REPEATS in cells:
            self._refuse(cells[REPEATS] % 1 != 0, "ADDL", "is no whole number", "Count the further doses.")
            is_unspaced = (cells[REPEATS] > 0) & (cells.get(INTERVAL, 0) == 0)
            self._refuse(
                is_unspaced, "ADDL", "repeats a dose", "Give the time between the doses in a column II."
            )
        return cells

    def check_one_kind(self, is_measured: np.ndarray) -> None:
        """Of an output's rows. DVID or CMT may say that they are measurements of different things."""
        chosen = {self.table.find(column_of(name)) for name in names_in(self.columns.where)}
        for name in ("DVID", "CMT"):
            if (
                self._varies(name, is_measured)
                and (column := self.table.find(name)) not in self._read | chosen
            ):
                raise InputError(
                    f"'{column}' differs between the measurements, so they are of different things. Choose one kind, "
                    f"as in {setting('data.where', f'{column} == 1')}, or name '{column}' and the column of values in "
                    f"{setting('data.long')}."
                )

    def _check_compartments(self, is_dose: np.ndarray) -> None:
        if len(self.columns.events) == 1 and self._varies("CMT", is_dose):
            column, dose = self.table.find("CMT"), self.columns.events[0]
            raise InputError(
                f"'{column}' differs between the doses. Say which go where, as in: gut += {dose} if {column} == 1 "
                "else 0"
            )

    def _refuse_unused_dosing(self) -> None:
        if self.table.has("AMT") and self.table.find("AMT") in self._read:
            is_dose = np.nan_to_num(self.table.signal("AMT")) != 0
            for name in ("SS", "RATE", "ADDL"):
                if (values := self._about_doses(name, is_dose)) is not None:
                    remedy = f"Type equations with a dose, as in x += {self.table.find('AMT')}, or remove the column."
                    self._refuse(
                        values != 0, name, "says how a dose is given, but the model takes none", remedy
                    )

    def _varies(self, name: str, rows: np.ndarray) -> bool:
        return self.table.has(name) and len(set(np.array(self.table.labels(name), object)[rows]) - {None}) > 1

    def _about_doses(self, name: str, is_dose: np.ndarray) -> np.ndarray | None:
        """A column that differs from 0 in other rows too, such as a heart's "rate", is NONMEM's only in capitals."""
        values = self._numbers(name)
        if values is None or (values[~is_dose].any() and name not in self.table.columns):
            return None
        return values * is_dose if values[is_dose].any() else None

    def _numbers(self, name: str, even_if_read: bool = False) -> np.ndarray | None:
        """With 0 in empty cells."""
        table = self.table
        if not table.has(name) or table.kind(name) != "number" or table.find(name) in self.columns.outputs:
            return None
        return (
            np.nan_to_num(table.numbers(name)) if even_if_read or table.find(name) not in self._read else None
        )

    def _refuse(self, is_bad: np.ndarray, name: str, problem: str, remedy: str) -> None:
        self.table.column(name).refuse(is_bad, problem, remedy)


def dose_rows(cells: dict[str, np.ndarray], doses: Collection[str], count: int) -> np.ndarray:
    return np.any([np.zeros(count, bool), *(np.nan_to_num(cells[name]) != 0 for name in doses)], axis=0)
