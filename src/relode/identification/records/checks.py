"""Refusing records from which a fit can learn nothing, or whose outputs it cannot take."""

from collections.abc import Callable, Sequence

import numpy as np

from relode.errors import InputError
from relode.identification.records.record import Columns, Record
from relode.naming import setting


def with_outputs(records: Sequence[Record], notes: list[str]) -> list[Record]:
    if empty := [record.name for record in records if not len(record.measured)]:
        notes.append(f"Left out {len(empty)} records without any output, the first being {empty[0]}.")
    return [record for record in records if len(record.measured)]


def check_not_empty(records: Sequence[Record], names: Sequence[str], what: str) -> None:
    """`what` names the rows, as in "the training rows"."""
    outputs = np.concatenate([record.outputs for record in records])
    for name, values in zip(names, outputs.T, strict=True):
        if np.isnan(values).all():
            raise InputError(
                f"The output '{name}' is empty in {what}. Leave it out of {setting('data.outputs')}."
            )


def check_fittable(records: Sequence[Record], columns: Columns, least: int, what: str) -> None:
    check_not_empty(records, columns.outputs, what)
    outputs = np.concatenate([record.outputs for record in records])
    distinct = [len(np.unique(record.times[record.measured])) for record in records]
    if sum(distinct) < least or max(distinct) < 2:
        raise InputError(
            f"Too few rows: {what} have outputs at {sum(distinct)} times, and at most {max(distinct)} in one "
            f"record. A fit needs {least}, and 2 in a record. Check {setting('data.time')} and "
            f"{setting('data.group')}, or give more rows."
        )
    if (np.nanmax(outputs, 0) == np.nanmin(outputs, 0)).all():
        names = ", ".join(f"'{name}'" for name in columns.outputs)
        raise InputError(f"{names} is constant in {what}, so there is nothing to fit. Name another output.")


def refuse_cells(
    records: Sequence[Record],
    names: Sequence[str],
    is_bad: Callable[[Record], np.ndarray],
    need: str,
    remedy: str,
) -> None:
    """Name the first output's cell that `is_bad`."""
    for record in records:
        for row, column in np.argwhere(is_bad(record) & ~np.isnan(record.outputs))[:1]:
            cell = {-1: "<", 0: "", 1: ">"}[record.sides[row, column]] + f"{record.outputs[row, column]:g}"
            raise InputError(f"{need}, but '{names[column]}' is {cell} in {record.where(row)}. {remedy}")


def check_positive(records: Sequence[Record], names: Sequence[str]) -> None:
    refuse_cells(
        records,
        names,
        is_bad=lambda record: record.outputs <= 0,
        need=f"{setting('data.residuals', 'log')} needs positive outputs",
        remedy=f"Empty such cells, or use {setting('data.residuals', 'scaled')}.",
    )


def check_uncensored(records: Sequence[Record], names: Sequence[str]) -> None:
    refuse_cells(
        records,
        names,
        is_bad=lambda record: record.sides != 0,
        need="Only typed equations take a limit for a measurement",
        remedy="Write a plain number, or leave the cell empty.",
    )
