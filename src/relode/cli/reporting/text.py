"""A summary in the terminal, and as the columns of two tables."""

from typing import Any

from tabulate import tabulate

from relode.cli.reporting.rows import UNSET, Row
from relode.cli.reporting.summary import Summary
from relode.cli.terminal import printable, show_notes


def show_summary(summary: Summary) -> None:
    for part in summary.parts:
        headings, rows = part.table()
        cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
        print(f"\nTask: {printable(part.task)}" if part.task else "")
        print(tabulate(cells[1:], cells[0], disable_numparse=True), end="\n\n")
        for run in part.unfinished:
            title = " ".join(filter(None, ["Run", run.name, part.describe(run)]))
            print(printable(f"{title}: {run.status}. {run.cause}"))
        count = "" if part.task else summary.count()
        show_notes([note for note in (count, *part.notes, part.verdict()) if note])
        if repetition := part.repetition():
            print(f"Repeat it with: {printable(repetition)}")
    if len(summary.parts) > 1:
        show_notes(["", f"{summary.count()} Their {len(summary.parts)} tasks are ranked apart."])


def row_columns(summary: Summary) -> dict[str, list[Any]]:
    order = {run.name: number for number, run in enumerate(summary.runs)}
    pairs = [(part.task, Row(row.runs, summary.typed)) for part in summary.parts for row in part.rows]
    tasks, rows = zip(*sorted(pairs, key=lambda pair: order[pair[1].runs[0].name]), strict=True)
    columns: dict[str, list[Any]] = {
        key: [" / ".join(row.setting(key)) for row in rows] for key in summary.varied
    }
    columns["runs"] = [len(row.runs) for row in rows]
    columns["finished"] = [len(row.finished) for row in rows]
    for key in dict.fromkeys([*summary.shown, *summary.numbers]):
        columns[f"{key} mean"] = [row.mean(key) for row in rows]
        columns[f"{key} std"] = [row.spread(key) for row in rows]
    columns["causes"] = [" ".join(dict.fromkeys(run.cause for run in row.runs if run.cause)) for row in rows]
    return columns | ({"task": list(tasks)} if any(tasks) else {})


def run_columns(summary: Summary) -> dict[str, list[Any]]:
    runs = summary.runs
    columns: dict[str, list[Any]] = {"folder": [run.name for run in runs]}
    results = dict.fromkeys([*summary.shown, *(key for run in runs for key in run.metrics)])
    # The optimiser, the solver and the backend are both settings and results. A typed setting keeps the plain name.
    for key in summary.varied:
        name = f"{key} set" if key in results and key not in summary.typed else key
        columns[name] = [Row([run], summary.typed).setting(key)[0] for run in runs]
    columns["seed"] = [run.settings.get("seed", UNSET) for run in runs]
    columns |= {"status": [run.status for run in runs], "error": [run.cause for run in runs]}
    for key in results:
        name = f"{key} used" if key in summary.typed else key
        columns.setdefault(name, [run.metrics.get(key) for run in runs])
    tasks = {run.name: part.task for part in summary.parts for run in part.runs}
    return columns | ({"task": [tasks[run.name] for run in runs]} if len(summary.parts) > 1 else {})
