"""action=report: a run, a sweep or any folder of runs, in the terminal, as tables, as figures and as a page."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from matplotlib.figure import Figure

from relode.cli.config.settings import Settings
from relode.cli.reporting.charts import curves_figure, scores_figure
from relode.cli.reporting.latex import booktabs
from relode.cli.reporting.page import page
from relode.cli.reporting.runs import find_runs
from relode.cli.reporting.summary import Summary
from relode.cli.reporting.text import row_columns, run_columns, show_summary
from relode.data.files import write_table
from relode.errors import InputError
from relode.figures.style import as_pdf, rendered
from relode.folder import METRICS, check_not_a_runs_file
from relode.storage import write_bytes

# The one file that an output with that suffix stands for.
ALONE = {
    ".csv": "summary.csv",
    ".tex": "summary.tex",
    ".html": "report.html",
    ".pdf": "curves.pdf",
    ".png": "curves.png",
}
NO_CURVES = (
    "There are no learning curves: these runs were not trained, had no logger, or are of an earlier release."
)


def report(settings: Settings) -> None:
    folder = Path(str(settings.run)).expanduser().resolve()
    if not (runs := find_runs(folder)):
        raise InputError(
            f"There is no {METRICS} in or below {settings.run}. Name a run's or a sweep's folder."
        )
    summary = Summary(folder, runs, settings)
    curves, scores = cache(lambda: curves_figure(summary.parts)), lambda: scores_figure(summary.parts)
    writers: dict[str, Callable[[Path], None]] = {
        "summary.csv": lambda path: write_table(path, row_columns(summary)),
        "runs.csv": lambda path: write_table(path, run_columns(summary)),
        "summary.tex": lambda path: write_bytes(path, booktabs(summary).encode(errors="replace")),
        "curves.pdf": lambda path: _write_figure(path, curves(), as_pdf),
        "curves.png": lambda path: _write_figure(path, curves(), rendered),
        "scores.pdf": lambda path: _write_figure(path, scores(), as_pdf),
        "report.html": lambda path: write_bytes(path, page(summary).encode(errors="replace")),
    }
    output = Path(settings.output).expanduser() if settings.output else folder / "report"
    alone = ALONE.get(output.suffix.lower())
    paths = {alone: output} if alone else {name: output / name for name in writers}
    if alone and alone.startswith("curves") and curves() is None:
        raise InputError(NO_CURVES)
    if not settings.output and output.is_symlink():
        raise InputError(f"{output} is a link, and a report writes over no file elsewhere. Name an output.")
    for path in paths.values():
        if settings.output and path.exists():
            raise InputError(
                f"{path} exists, and a report writes over no file of yours. Choose another output."
            )
        check_not_a_runs_file(path)
    for name, path in paths.items():
        writers[name](path)
    show_summary(summary)
    if not alone and curves() is None:
        print(NO_CURVES)
    print(f"The report is in {output}")


def _write_figure(path: Path, figure: Figure | None, encode: Callable[[Figure], bytes]) -> None:
    """An earlier report's figure must not stay beside tables of other runs."""
    if figure is None:
        path.unlink(missing_ok=True)
    else:
        write_bytes(path, encode(figure))
