"""action=report: a run, a sweep or any folder of runs, in the terminal, as CSV and as a page."""

from pathlib import Path

from relode.actions.reporting.page import page
from relode.actions.reporting.runs import find_runs
from relode.actions.reporting.summary import Summary
from relode.actions.reporting.text import group_columns, run_columns, show_summary
from relode.config.settings import Settings
from relode.data.files import write_table
from relode.errors import InputError
from relode.storage import write_bytes
from relode.training.folder import METRICS


def report(settings: Settings) -> None:
    folder = Path(str(settings.run)).expanduser().resolve()
    if not (runs := find_runs(folder)):
        raise InputError(
            f"There is no {METRICS} in or below {settings.run}. Name a run's or a sweep's folder."
        )
    summary = Summary(folder, runs, settings.metric)
    output = Path(settings.output).expanduser() if settings.output else folder / "report"
    suffix = output.suffix.lower()
    if suffix not in (".html", ".csv"):
        write_table(output / "summary.csv", group_columns(summary))
        write_table(output / "runs.csv", run_columns(summary))
        write_bytes(output / "report.html", page(summary).encode(errors="replace"))
    elif output.exists():
        raise InputError(
            f"output={output} exists, and a report writes over no file of yours. Choose another."
        )
    elif suffix == ".csv":
        write_table(output, group_columns(summary))
    else:
        write_bytes(output, page(summary).encode(errors="replace"))
    show_summary(summary)
    print(f"The report is in {output}")
