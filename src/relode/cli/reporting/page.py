"""A summary as one HTML page that needs no other file."""

import base64
from importlib.resources import files

from jinja2 import Environment
from matplotlib.figure import Figure

from relode.cli.commands import command
from relode.cli.reporting.charts import curves_figure, scores_figure
from relode.cli.reporting.runs import Run
from relode.cli.reporting.summary import Summary
from relode.cli.terminal import printable
from relode.figures.style import rendered
from relode.identification.mechanistic.tables import estimate_rows, is_tabulated

# The best runs' figures come first; those of other runs follow while the page stays under this size.
MOST_BYTES = 20 * 2**20
SIGNATURES = {b"\x89PNG": "png", b"GIF8": "gif"}


def page(summary: Summary) -> str:
    bests, room = {id(run) for part in summary.parts if part.best for run in part.best.runs}, MOST_BYTES
    sections = []
    for run in sorted(summary.runs, key=lambda run: id(run) not in bests):
        paths = sorted(path for path in (run.folder / "figures").glob("[!.]*") if path.is_file())
        size = sum(path.stat().st_size for path in paths) * 4 // 3
        fits = size <= room
        room -= size * fits
        figures = {path.stem: _embedded(path.read_bytes()) for path in paths} if fits else None
        sections.append((run, figures))
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"printable": printable, "command": command}
    return environment.from_string(template).render(
        summary=summary,
        sections=sections,
        chart=lambda part: _image(scores_figure([part])),
        curves=lambda part: _image(curves_figure([part])),
        facts=_facts,
        estimates=lambda run: estimate_rows(run.metrics),
    )


def _facts(run: Run) -> tuple[list[str], dict[str, object]]:
    """A run's sentences, and its other metrics."""
    endings = ("verdict", "warning", "error")
    keys = [key for key, value in run.metrics.items() if key.endswith(endings) and isinstance(value, str)]
    others = {key: x for key, x in run.metrics.items() if key not in keys and key != "status"}
    if estimate_rows(run.metrics)[1]:
        others = {key: value for key, value in others.items() if not is_tabulated(key, value)}
    others = dict(sorted(others.items(), key=lambda item: item[0].startswith(("versions/", "data/hash"))))
    return [str(run.metrics[key]) for key in keys], others


def _embedded(content: bytes) -> str | None:
    kind = SIGNATURES.get(content[:4])
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}" if kind else None


def _image(figure: Figure | None) -> str | None:
    return _embedded(rendered(figure)) if figure else None
