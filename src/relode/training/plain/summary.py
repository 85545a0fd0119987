"""What a module may add to its run once it is tested: further results, figures and tables."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from relode.errors import InputError
from relode.figures.style import Figures
from relode.models.refinement import Metrics

SUMMARY = "run_summary"  # the module's method
FILE_NAME = re.compile(r"\w[\w -]*")


class Summary(NamedTuple):
    metrics: Metrics
    figures: Figures
    tables: dict[str, Mapping[str, Any]]  # the columns of each, by the name of its file


def sorted_summary(entries: object) -> Summary:
    if not isinstance(entries, Mapping):
        raise InputError(f"{SUMMARY} must return a dictionary, not {type(entries).__name__}.")
    summary = Summary({}, {}, {})
    for name, entry in entries.items():
        value = entry.item() if getattr(entry, "shape", None) == () else entry
        if isinstance(value, Real | str):
            summary.metrics[str(name)] = value
        elif not isinstance(value, Figure | Mapping):
            raise InputError(
                f"{SUMMARY} gives a {type(value).__name__} as '{name}'. Give a number, text, a matplotlib Figure, or a "
                "dictionary of columns."
            )
        elif not FILE_NAME.fullmatch(str(name)):
            raise InputError(f"{SUMMARY} cannot name a file '{name}'. Use letters, digits, spaces, - and _.")
        elif isinstance(value, Figure):
            summary.figures[name] = value
        else:
            summary.tables[f"tables/{name}.csv"] = {key: _listed(column) for key, column in value.items()}
    return summary


def _listed(column: Any) -> list[Any]:
    return column.tolist() if hasattr(column, "tolist") else list(column)
