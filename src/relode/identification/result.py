"""What `relode.fit` returns."""

import html
import os
import pickle
import textwrap
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from matplotlib.figure import Figure
from tabulate import tabulate

from relode import limits
from relode.data.files import write_table
from relode.errors import InputError
from relode.figures.style import save_figure
from relode.folder import CONFIG, EQUATIONS, MODEL, RESOLVED, locked, write_metrics, write_yaml
from relode.identification.mechanistic.tables import CORRELATIONS, PARAMETERS, estimate_rows
from relode.identification.model import FittedModel, called_from_python
from relode.identification.predicting import predict
from relode.identification.records.frames import Source, read_tables, sources_of
from relode.identification.request import Findings
from relode.models.checkpoints import describe, write_checkpoint
from relode.storage import write_bytes

# The metrics that a printed result shows, by the start of their keys.
SCORES = (
    "model/",
    "delay/",
    "train/rmse",
    "train/nll",
    "val/rmse",
    "test/rmse",
    "test/co",
    "test/linear",
    "aic",
)
Shown = tuple[list[str], list[list[str]]]  # headings and rows


class Configs(NamedTuple):
    """Of the command that does the same: as it would be typed, and with the values that were used."""

    typed: dict[str, Any]
    resolved: dict[str, Any]


class FitResult:
    """A fitted `model`, with the `verdict`, `metrics` and `notes` that the command would give.

    The notes include the warnings among the metrics.
    """

    def __init__(
        self,
        model: FittedModel,
        findings: Findings,
        metrics: dict[str, Any],
        notes: list[str],
        configs: Configs,
    ) -> None:
        self.model, self.metrics, self._findings = model, metrics, findings
        self.verdict: str = metrics["verdict"]
        doubts = [text for key, text in metrics.items() if key.endswith("/warning") and isinstance(text, str)]
        self.notes = list(dict.fromkeys([*notes, *doubts]))
        self._config, self._resolved = configs

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """Each unknown's `estimate`, `standard_error`, and the `low` and `high` ends of its 95 % interval."""
        return pd.DataFrame(self._table(PARAMETERS)).set_index("parameter")

    @cached_property
    def correlations(self) -> pd.DataFrame:
        return pd.DataFrame(self._table(CORRELATIONS)).set_index("").rename_axis(None)

    def predict(self, data: Source, warmup: int | None = None) -> pd.DataFrame:
        """Estimate each record's state from its first `warmup` rows, and simulate the other rows freely.

        By default the warm-up is the leading rows that have outputs. The result has a row for each row of `data`,
        under the same index, and `attrs["notes"]` says how they were read.
        """
        facts, notes, sources = self.model.facts, list[str](), sources_of(data)
        if len(sources) > 1:
            raise InputError("predict takes one DataFrame or path. Call it once for each.")
        warmup = None if warmup is None else limits.check_count("warmup", warmup, limits.GRID)
        wanted, timezone = (
            [*facts.keys, *self.model.inputs, *facts.outputs],
            self._config["data"].get("timezone"),
        )
        wants_band = self._config["model"].get("ensemble", 1) > 1
        with called_from_python() as doubts, torch.no_grad():
            ((_, table),) = read_tables(sources, wanted, has_dt=facts.dt is not None, timezone=timezone)
            result = pd.DataFrame(predict(self.model, table, warmup, wants_band, notes, doubts.append))
        for name in [name for name in facts.keys if name in result]:
            if isinstance(sources[0], pd.DataFrame):
                position = table.names.index(table.find(name))
                is_column = position < sources[0].shape[1]
                result[name] = sources[0].iloc[:, position].array if is_column else None
                result = result if is_column else result.drop(columns=name)
            elif name == facts.time:
                times, is_dated = table.times(name, expects_dates=facts.dated)
                result[name] = pd.to_datetime(times, unit="s") if is_dated else times
        if isinstance(sources[0], pd.DataFrame):
            result.index = sources[0].index
        result.attrs["notes"] = notes + doubts
        return result

    def plot(self, name: str = "fit") -> Figure:
        """One of the command's figures. By default the data, the simulation with its band, and the split."""
        if name not in (figures := self._findings.figures()):
            raise InputError(f"There is no figure '{name}'. Choose from: {', '.join(figures)}.")
        figure = figures[name]
        assert isinstance(figure, Figure)
        return figure

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run's folder, for `relode.load`, `action=predict` and `action=report`. It must be new or empty."""
        folder = Path(folder).expanduser()
        content = self._content(folder)
        if folder.is_dir() and any(path.name[0] != "." for path in folder.iterdir()):
            raise InputError(f"{folder} is not empty, and saving overwrites nothing. Choose another folder.")
        with locked(folder):
            write_yaml(folder / CONFIG, content["config"])
            write_yaml(folder / RESOLVED, self._resolved)
            write_checkpoint(folder / MODEL, content)
            for name, figure in self._findings.figures().items():
                save_figure(folder, name, figure)
            for name, columns in self._findings.tables().items():
                write_table(folder / name, columns)
            if text := content["spec"].get("text"):
                write_bytes(folder / EQUATIONS, text.encode(errors="replace"))
            write_metrics(folder, self.metrics)
        return folder

    def __repr__(self) -> str:
        tables = [
            tabulate(rows, top, tablefmt="plain", disable_numparse=True) for top, rows in self._tables()
        ]
        lines = [
            textwrap.fill(sentence, 110, subsequent_indent="  ") for sentence in (*self.notes, self.verdict)
        ]
        return "\n\n".join([*tables, "\n".join(lines)])

    def _repr_html_(self) -> str:
        tables = [tabulate(rows, top, tablefmt="html", disable_numparse=True) for top, rows in self._tables()]
        return "".join(
            [*tables, *(f"<p>{html.escape(sentence)}</p>" for sentence in (*self.notes, self.verdict))]
        )

    def _table(self, name: str) -> dict[str, Any]:
        if name not in (tables := self._findings.tables()):
            raise AttributeError(
                "Only a fit of typed equations, or of a field of your own, has a table of estimates."
            )
        return tables[name]

    def _tables(self) -> list[Shown]:
        scores = [
            [key, value if isinstance(value, str) else f"{value:.6g}"]
            for key, value in self.metrics.items()
            if key.startswith(SCORES) and key != "model/equations"
        ]
        found = self.metrics.get("model/equations")
        tables = [
            estimate_rows(self.metrics),
            ([], scores),
            ([], [[x] for x in found.split("; ")] if found else []),
        ]
        return [table for table in tables if table[1]]

    def _content(self, folder: Path) -> dict[str, Any]:
        content = describe(self.model, self._config)
        if self.model.kind == "equations":
            field = {"kind": "equations", "path": str((folder / EQUATIONS).absolute())}
            content["config"] = self._config | {"field": field}
        elif module := content["spec"]["equations"]:
            content["spec"]["equations"] = {
                "_target_": module["_target_"],
                "_pickle_": _pickled(module["_module_"]),
            }
        return content


def _pickled(field: torch.nn.Module) -> bytes:
    """A pickle names each class, and another process must be able to import it by that name."""
    remedy = "Define it at the top level of a module, such as model.py, import it from there, and fit again."
    for kind in map(type, field.modules()):
        if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
            raise InputError(
                f"The field cannot be saved, since the class {kind.__name__} cannot be imported. {remedy}"
            )
    try:
        return pickle.dumps(field)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"The field cannot be saved, since a part of it cannot be imported: {error}. {remedy}"
        ) from None
