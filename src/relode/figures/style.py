"""What all figures share: a palette that colour-blind readers can tell apart, and the canvas."""

import io
import warnings
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from relode.storage import write_bytes

# By name: a figure, or the bytes of a GIF.
Figures = dict[str, Figure | bytes]

# Okabe and Ito's palette.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442"]
MARKERS = "os^DvP*X"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def plain(text: object) -> str:
    """A user's name as a label that matplotlib neither typesets as mathematics nor hides."""
    label = str(text).replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.6, 3.8), **options: Any
) -> tuple[Figure, list[Any]]:
    """A figure and its axes in reading order; `size` is that of one panel, in inches."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), dpi=100, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def legend(figure: Figure, columns: int = 4) -> None:
    """One legend for all panels, below them, where it covers nothing."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns, frameon=False)


def rendered(figure: Figure | bytes) -> bytes:
    """A figure as a PNG. The bytes of a GIF stay as they are."""
    if isinstance(figure, bytes):
        return figure
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def as_pdf(figure: Figure) -> bytes:
    """With TrueType fonts, since publishers refuse matplotlib's usual Type 3."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(), rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="pdf")
    return buffer.getvalue()


def save_figure(run: Path, name: str, figure: Figure | bytes) -> bytes:
    """Write it into a run's figures/, and return the file's content."""
    content = rendered(figure)
    write_bytes(run / "figures" / f"{name}.{'gif' if isinstance(figure, bytes) else 'png'}", content)
    return content
