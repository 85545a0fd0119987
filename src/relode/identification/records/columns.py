"""Which column plays which part, and the columns that follow from others: a long table's, and tests of labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from relode.data.files import Table, label_key
from relode.data.files.cells import PLAIN, spells
from relode.data.table import is_row_names
from relode.equations.spelling import label_test
from relode.errors import InputError, enumerated, suggest
from relode.identification.options import RecordOptions
from relode.identification.records import clock
from relode.identification.records.record import Columns
from relode.naming import setting

MOST_LABELS = 1000  # of a long table. With more, the column holds values or names of records.


def widened(table: Table, long: Sequence[str | int] | None) -> tuple[Table, list[str]]:
    """The table with a column for each label of a `long` one, and the names of the columns that can be outputs."""
    if long is None:
        return table, table.names
    label_column, value_column = map(table.find, long)
    if label_column == value_column:
        raise InputError(f"{setting('data.long')} takes two different columns: the labels, and the values.")
    labels, values = np.array(table.labels(label_column), object), table.column(value_column)
    has_value = ~values.missing()
    if len(unlabelled := np.flatnonzero(has_value & np.equal(labels, None))):  # type: ignore[call-overload]
        raise InputError(
            f"'{label_column}' is empty in {table.where(unlabelled[0])}. Name what was measured."
        )
    found = list(dict.fromkeys(labels[has_value]))
    if len(found) > MOST_LABELS:
        raise InputError(
            f"'{label_column}' has {len(found):,} labels, and the limit is {MOST_LABELS:,}. In "
            f"{setting('data.long')}, name the column of labels first, and that of the values second."
        )
    names = [f"{value_column}_{label_key(label)}" if spells(PLAIN, label) else label for label in found]
    if taken := [name for name in names if name in table.columns]:
        raise InputError(
            f"'{taken[0]}' is both a label in '{label_column}' and a column. Rename one of the two."
        )
    columns = [values.only(labels == label, name) for label, name in zip(found, names, strict=True)]
    return table.with_columns(columns), names


def signal(table: Table, name: str) -> np.ndarray:
    """A column's numbers. The name may also be a comparison with a label, which gives 1 and 0."""
    if (test := label_test(name)) is None:
        return table.signal(name)
    return equal_labels(table.labels(test[0]), test[1])


def equal_labels(labels: Sequence[str | None], wanted: str) -> np.ndarray:
    answers = {label: label_key(label) == label_key(wanted) for label in set(labels) if label is not None}
    return np.array([np.nan if label is None else answers[label] for label in labels], float)


def compared_labels(tables: Sequence[Table], names: Iterable[str]) -> dict[str, list[str]]:
    """Those of each column that the `names` compare with a label. One that no row has is a slip of the pen."""
    found = {}
    for column, label in filter(None, map(label_test, names)):
        found[column] = list(dict.fromkeys(x for table in tables for x in table.labels(column) if x))
        if label_key(label) not in map(label_key, found[column]):
            raise InputError(f"No row has the label '{label}' in '{column}'. {suggest(label, found[column])}")
    return found


def about_new_labels(table: Table, known: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for column, labels in known.items():
        keys, present = set(map(label_key, labels)), table.labels(column) if table.has(column) else []
        if new := [label for label in dict.fromkeys(present) if label and label_key(label) not in keys]:
            yield (
                f"Training had no '{new[0]}' in '{column}', so it equals none of the labels in the equations. "
                + suggest(new[0], labels)
            )


def choose_columns(table: Table, candidates: Sequence[str], data: RecordOptions, notes: list[str]) -> Columns:
    """The columns that the options name. By default the outputs are all other `candidates` that hold numbers."""
    if not data.time_columns and data.dt is None:
        raise InputError(
            f"A series needs times. Name their column with {setting('data.time', 'COLUMN')}, or give the time between "
            f"rows as {setting('data.dt', 'NUMBER')}. The columns are {', '.join([*table.columns][:24])}."
        )
    if data.time is not None and data.dt is not None:
        raise InputError(f"Give either {setting('data.time')} or {setting('data.dt')}, not both.")
    if len(data.time_columns) > 2:
        raise InputError(f"{setting('data.time')} takes one column, or two: the date and the time of day.")
    if data.long and data.dt is not None:
        raise InputError(
            f"The rows of a long table need their times. Name their column in {setting('data.time')}."
        )
    time, time_of_day = [*map(table.find, data.time_columns), None, None][:2]
    group, inputs, outputs = (
        [table.find(column) for column in given or ()]
        for given in (data.group_columns, data.inputs, data.outputs)
    )
    if data.outputs is None:
        others = [name for name in candidates if name not in (time, time_of_day, *group, *inputs)]
        outputs = _usual_outputs(table, others, notes)
    if not outputs:
        raise InputError(
            f"There is no column to fit. Name one or more with {setting('data.outputs', ['A', 'B'])}."
        )
    used = [name for name in (time, time_of_day, *group, *inputs, *outputs) if name is not None]
    if twice := [name for name in used if used.count(name) > 1]:
        raise InputError(
            f"The column '{twice[0]}' is named twice in {setting('data.time')}, group, inputs and outputs. Give it "
            "one role."
        )
    return Columns(
        outputs=outputs,
        inputs=inputs,
        time=time,
        dt=data.dt,
        group=group,
        dated=time is not None and clock.read_times(table, time, time_of_day)[1],
        time_of_day=time_of_day,
        where=data.where,
        codes=data.outliers is not False,
        long=[table.find(column) for column in data.long] if data.long else None,
    )


def _usual_outputs(table: Table, others: Sequence[str], notes: list[str]) -> list[str]:
    numeric = [name for name in others if table.kind(name) == "number"]
    outputs = [name for name in numeric if not is_row_names(table, name)]
    notes += [f"Left out the column '{x}', which only numbers the rows." for x in numeric if x not in outputs]
    notes.append(f"Took {enumerated(outputs, 12)} as the outputs; {setting('data.outputs')} chooses others.")
    return outputs
