"""The rows whose outputs are measurements, by a condition in the language of equations."""

from functools import lru_cache

import numpy as np

from relode.data.files import Table
from relode.equations.expressions import PI, Expression, evaluate
from relode.equations.spelling import Statement, column_of, parse_expression, statements
from relode.errors import InputError, suggest
from relode.identification.records.columns import signal

SOURCE = "the condition"


@lru_cache(maxsize=64)
def condition_of(where: str) -> Expression:
    read = statements(where)
    if len(read) != 1:
        raise InputError(
            f"The condition {where[:60]!r} must be one expression. Join several with and, or or."
        )
    statement = Statement(line=1, text=read[0].text, source=SOURCE)
    condition = Expression(parse_expression(statement.text, statement), statement).check()
    if any(condition.calls("net")):
        raise statement.error("a network has no place in it.")
    return condition


def names_in(where: str | None) -> list[str]:
    return [] if where is None else [name for name in condition_of(where).names if name not in PI]


def selected(table: Table, where: str | None) -> np.ndarray:
    """For each row, whether the condition holds. Where its value is missing, it does not."""
    if where is None:
        return np.ones(len(table), bool)
    condition, names = condition_of(where), names_in(where)
    for column in map(column_of, names):
        if not table.has(column):
            raise condition.statement.error(
                f"{table.path.name} has no column '{column}'. A label needs quotes, as in: kind == \"{column}\". "
                + suggest(column, table.columns)
            )
    values = evaluate(condition, {name: signal(table, name) for name in names})
    return np.broadcast_to((values != 0) & ~np.isnan(values), len(table))
