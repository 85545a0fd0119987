"""What a finished run prints."""

import io
import sys
import textwrap
from pathlib import Path
from typing import Any, TextIO

from relode.identification.mechanistic.tables import estimate_rows, is_tabulated

UNSHOWN = ("status", "versions/", "data/hash", "refined/agrees", "modes/")
MOST_OUTPUTS = 24  # the errors of more would push the other results off the screen


def escape_unencodable() -> None:
    """As on standard error, a letter that the output's encoding lacks is then written as its code, and is no error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def printable(value: object) -> str:
    """Users' text must not reach the terminal as control codes."""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def show_notes(notes: list[str], stream: TextIO | None = None) -> None:
    for note in dict.fromkeys(notes):
        print(
            textwrap.fill(
                printable(note), 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            ),
            file=stream,
        )


def show_warning(warning: str) -> None:
    show_notes([f"Warning: {warning}"], sys.stderr)


def show_results(metrics: dict[str, Any], notes: list[str], folder: Path) -> None:
    sentences = {
        key: text
        for key, text in metrics.items()
        if key.endswith(("verdict", "warning", "/equations")) and isinstance(text, str)
    }
    headings, cells = estimate_rows(metrics)
    if cells:
        from tabulate import tabulate

        table = tabulate(
            [list(map(printable, row)) for row in cells], headings, "plain", disable_numparse=True
        )
        print("", textwrap.indent(table, "  "), sep="\n")
    rows = {
        printable(key): value
        for key, value in metrics.items()
        if not (key.startswith(UNSHOWN) or key in sentences or (cells and is_tabulated(key, value)))
    }
    if len(each := [key for key in rows if key.startswith("test/rmse/")]) > MOST_OUTPUTS:
        rows = {key: x for key, x in rows.items() if key not in each}
        notes = [*notes, "Each output's own error is in metrics.json."]
    width = max(map(len, rows), default=0)
    print("", *(f"  {key:<{width}}  {printable(value)}" for key, value in rows.items()), "", sep="\n")
    show_notes(notes + [f"{key.rpartition('/')[2].capitalize()}: {text}" for key, text in sentences.items()])
    print(f"Results, figures and TensorBoard logs are in {folder}", flush=True)
