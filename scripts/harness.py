"""What the benchmarks share: running the command in this process, and printing Markdown tables."""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from relode.cli import main

_SCRATCH = tempfile.TemporaryDirectory()
SCRATCH = Path(_SCRATCH.name)


def show(title: str, headers: list[str], rows: list[list]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)


def command(*arguments: str) -> dict:
    """A run's metrics, with its folder under "folder". The folder lasts until the script ends."""
    folder = Path(tempfile.mkdtemp(dir=SCRATCH))
    with contextlib.redirect_stdout(io.StringIO()):
        if main([*arguments, f"hydra.run.dir={folder}"]):
            sys.exit(f"relode {' '.join(arguments)} failed")
    return json.loads((folder / "metrics.json").read_text()) | {"folder": folder}


def run_parts(*parts) -> None:
    """Run the functions that the command line names, or all."""
    named = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - set(named):
        sys.exit(f"There is no part {unknown.pop()}. Choose from: {', '.join(named)}.")
    for name in sys.argv[1:] or named:
        named[name]()
