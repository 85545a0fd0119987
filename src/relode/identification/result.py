"""What `relode.fit` returns."""

import html
import os
import pickle
import textwrap
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from matplotlib.figure import Figure
from tabulate import tabulate

from relode import limits
from relode.data.files import Table, write_table
from relode.errors import AccuracyWarning, InputError
from relode.figures.style import Figures, save_figure
from relode.folder import CONFIG, EQUATIONS, MODEL, RESOLVED, locked, write_metrics, write_yaml
from relode.identification.blackbox.evaluation import Evaluation
from relode.identification.blackbox.model import SeriesModel
from relode.identification.blackbox.predicting import predict_series
from relode.identification.keywords import keyword_errors
from relode.identification.mechanistic import drawing
from relode.identification.mechanistic.model import EquationModel
from relode.identification.mechanistic.predicting import predict_equations
from relode.identification.mechanistic.report import Report
from relode.identification.mechanistic.tables import estimate_rows
from relode.identification.records.frames import Source, read_tables, sources_of
from relode.models.checkpoints import describe, write_checkpoint
from relode.storage import write_bytes

# The metrics that a printed result shows, by the start of their keys.
SCORES = ("derived", "model/", "train/rmse", "val/rmse", "test/rmse", "test/co", "test/linear", "aic")
Shown = tuple[list[str], list[list[str]]]  # headings and rows


class Configs(NamedTuple):
    """Of the command that does the same: as it would be typed, and with the values that were used."""

    typed: dict[str, Any]
    resolved: dict[str, Any]


class FitResult:
    """A fitted `model`, with the `verdict`, `metrics` and `notes` that the command would give."""

    model: SeriesModel | EquationModel

    def __init__(self, metrics: dict[str, Any], notes: list[str], configs: Configs) -> None:
        self.verdict: str = metrics["verdict"]
        self._metrics, self._notes = metrics, notes
        self._config, self._resolved = configs

    @property
    def metrics(self) -> dict[str, Any]:
        return self._metrics

    @property
    def notes(self) -> list[str]:
        """With the warnings among the metrics."""
        doubts = [
            text for key, text in self._metrics.items() if key.endswith("/warning") and isinstance(text, str)
        ]
        return list(dict.fromkeys([*self._notes, *doubts]))

    def predict(self, data: Source, warmup: int | None = None) -> pd.DataFrame:
        """Estimate each record's state from its first `warmup` rows, and simulate the other rows freely.

        By default the warm-up is the leading rows that have outputs. The result has a row for each row of `data`,
        under the same index, and `attrs["notes"]` says how they were read.
        """
        facts, notes, doubts, sources = self.model.facts, list[str](), list[str](), sources_of(data)
        if len(sources) > 1:
            raise InputError("predict takes one DataFrame or path. Call it once for each.")
        warmup = None if warmup is None else limits.check_count("warmup", warmup, limits.GRID)
        with keyword_errors(), torch.no_grad():
            wanted = [*facts.keys, *self.model.inputs, *facts.outputs]
            ((_, table),) = read_tables(sources, wanted, facts.dt is not None)
            result = pd.DataFrame(self._predicted(table, warmup, notes, doubts.append))
        for doubt in doubts:
            warnings.warn(doubt, AccuracyWarning, stacklevel=2)
        for name in [name for name in facts.keys if name in result]:
            if isinstance(sources[0], pd.DataFrame):
                position = table.names.index(table.find(name))
                is_column = position < sources[0].shape[1]
                result[name] = sources[0].iloc[:, position].array if is_column else None
                result = result if is_column else result.drop(columns=name)
            elif name == facts.time:
                times, is_dated = table.times(name)
                result[name] = pd.to_datetime(times, unit="s") if is_dated else times
        if isinstance(sources[0], pd.DataFrame):
            result.index = sources[0].index
        result.attrs["notes"] = notes + doubts
        return result

    def plot(self, name: str = "fit") -> Figure:
        """One of the command's figures. By default the data, the simulation with its band, and the split."""
        if name not in (figures := self._figures()):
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
            for name, figure in self._figures().items():
                save_figure(folder, name, figure)
            self._save_more(folder)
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

    def _numbers(self, starts: tuple[str, ...]) -> Shown:
        own = self.metrics.items()
        return [], [[key, f"{x:.6g}"] for key, x in own if key.startswith(starts) and not isinstance(x, str)]

    def _save_more(self, folder: Path) -> None:
        pass

    def _tables(self) -> list[Shown]:
        raise NotImplementedError

    def _figures(self) -> Figures:
        raise NotImplementedError

    def _content(self, folder: Path) -> dict[str, Any]:
        raise NotImplementedError

    def _predicted(
        self, table: Table, warmup: int | None, notes: list[str], warn: Callable[[str], None]
    ) -> dict:
        raise NotImplementedError


class SeriesResult(FitResult):
    model: SeriesModel

    def __init__(
        self, evaluation: Evaluation, metrics: dict[str, Any], notes: list[str], configs: Configs
    ) -> None:
        super().__init__(metrics, notes, configs)
        self.model, self._evaluation = evaluation.model, evaluation

    def _tables(self) -> list[Shown]:
        _, numbers = self._numbers(("parameters/", "standard_error/", "delay/", *SCORES))
        tables: list[Shown] = [([], [["model/form", self.model.form], *numbers])]
        if equations := self.metrics.get("model/equations"):
            tables.append(([], [[line] for line in equations.split("; ")]))
        return tables

    def _figures(self) -> Figures:
        return self._evaluation.figures()

    def _content(self, folder: Path) -> dict[str, Any]:
        content = describe(self.model, self._config)
        if own := self.model.equations:
            content["spec"]["equations"] = {
                "_target_": own["_target_"],
                "_pickle_": _pickled(own["_module_"]),
            }
        return content

    def _predicted(
        self, table: Table, warmup: int | None, notes: list[str], warn: Callable[[str], None]
    ) -> dict:
        has_std = self._config["model"].get("ensemble", 1) > 1
        return predict_series(self.model, table, warmup, has_std, notes, warn)


class EquationResult(FitResult):
    """The profiles are computed when `parameters` or `metrics` are first read."""

    model: EquationModel

    def __init__(self, report: Report, metrics: dict[str, Any], notes: list[str], configs: Configs) -> None:
        super().__init__(metrics, notes, configs)
        self.model, self._report = report.model, report

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return self._metrics | self._report.metrics()

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """Each unknown's `estimate`, `standard_error`, and the `low` and `high` ends of its 95 % interval."""
        return pd.DataFrame(self._report.parameters()).set_index("parameter")

    @cached_property
    def correlations(self) -> pd.DataFrame:
        names, matrix = self._report.correlations()
        return pd.DataFrame(matrix, names, names)

    def _tables(self) -> list[Shown]:
        return [estimate_rows(self.metrics), self._numbers(SCORES)]

    def _figures(self) -> Figures:
        return drawing.figures(self._report)

    def _content(self, folder: Path) -> dict[str, Any]:
        field = {"kind": "equations", "path": str((folder / EQUATIONS).absolute())}
        return describe(self.model, self._config | {"field": field})

    def _save_more(self, folder: Path) -> None:
        write_bytes(folder / EQUATIONS, self.model.text.encode(errors="replace"))
        for name, columns in self._report.tables().items():
            write_table(folder / name, columns)

    def _predicted(
        self, table: Table, warmup: int | None, notes: list[str], warn: Callable[[str], None]
    ) -> dict:
        return predict_equations(self.model, table, warmup, notes, warn)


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
