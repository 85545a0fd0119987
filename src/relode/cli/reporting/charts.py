"""What a summary's figures show: which rows, which metrics, and the curves that the runs have kept."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib.figure import Figure

from relode.cli.reporting.rows import Row
from relode.cli.reporting.runs import Run
from relode.cli.reporting.summary import Summary
from relode.cli.terminal import printable
from relode.figures import sweeps

# More could not be read: rows in the chart of scores, rows as curves, metrics as curves, and tasks in one figure.
MOST_SCORED, MOST_CURVES, MOST_METRICS, MOST_TASKS = 40, 12, 3, 12
LONGEST_LABEL = 70  # beside the chart of scores
LONGEST_ENTRY = 110  # in a legend, which has the figure's whole width


def scores_figure(parts: Sequence[Summary]) -> Figure | None:
    tasks = []
    for part in [part for part in parts if len(part.finished) > 1 and part.metric][:MOST_TASKS]:
        rows = part.ranked[:MOST_SCORED]
        metrics = {printable(key): [list(map(float, row.values(key))) for row in rows] for key in part.shown}
        tasks.append(sweeps.Scores(_title(part, rows), _labels(part, rows, LONGEST_LABEL), metrics))
    return sweeps.scores(tasks) if tasks else None


def curves_figure(parts: Sequence[Summary]) -> Figure | None:
    """None if no finished run has kept a curve."""
    tasks: list[sweeps.Curves] = []
    for part in parts:
        best = (part.ranked or [row for row in part.rows if row.finished])[:MOST_CURVES]
        rows = [row for row in part.rows if any(row is other for other in best)]
        kept = [[_curves(run) for run in row.finished] for row in rows]
        logged = list(dict.fromkeys(key for seeds in kept for curves in seeds for key in curves))
        metrics = {
            printable(key): [[curves[key] for curves in seeds if key in curves] for seeds in kept]
            for key in _drawn(part, logged)
        }
        if metrics and len(tasks) < MOST_TASKS:
            tasks.append(sweeps.Curves(_title(part, rows), _labels(part, rows, LONGEST_ENTRY), metrics))
    return sweeps.learning_curves(tasks) if tasks else None


def _drawn(summary: Summary, logged: list[str]) -> list[str]:
    """The table's metrics that have curves, and then one of training."""
    training = "train/loss" if "train/loss" in logged else next((x for x in logged if "train" in x), None)
    wanted = [key for key in dict.fromkeys([*summary.shown, training]) if key in logged]
    return (wanted or [key for key in logged if not key.startswith("step/")])[:MOST_METRICS]


def _curves(run: Run) -> dict[str, sweeps.Curve]:
    """The file may be a stranger's. Its run's scores stand without it."""
    curves = {}
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        for key, columns in run.curves().items():
            table = np.array([columns[name] for name in (*sweeps.AXES, "values")], dtype=float)
            if table.ndim == 2 and table.size and np.isfinite(table[:-1]).all():
                table = table[:, np.argsort(table[0], kind="stable")]
                curves[key] = dict(zip((*sweeps.AXES, "values"), table, strict=True))
    return curves


def _title(summary: Summary, rows: list[Row]) -> str:
    count = sum(bool(row.finished) for row in summary.rows)
    cut = f"the best {len(rows)} of {count} rows" if len(rows) < count else ""
    return _short(", ".join(filter(None, [summary.task, cut])), 2 * LONGEST_LABEL)


def _labels(summary: Summary, rows: list[Row], longest: int) -> list[str]:
    return [_short(summary.label(row), longest) for row in rows]


def _short(text: str, longest: int) -> str:
    text = printable(text)
    return text if len(text) <= longest else f"…{text[1 - longest :]}"
