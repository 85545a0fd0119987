"""Classification and regression on a user's table, with the weight decay chosen by cross-validation."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.data.files import ReadOptions, read_table
from relode.data.options import SampleOptions
from relode.data.samples import Samples, held_out, shuffled_ranks
from relode.data.sets import DataSet
from relode.data.table import choose_columns, read_inputs, read_targets
from relode.errors import InputError, enumerated
from relode.models.predictors import Predictor, TablePredictor
from relode.models.refinement import Metrics
from relode.optim.stages.stage import Stages
from relode.training.scores import scores
from relode.training.tasks.networks import Networks, Preset
from relode.training.tasks.supervised import SupervisedTask

LEAST_ROWS = 10
# Tried from the strongest, each divided by the number of rows.
DECAYS = (10.0, 3.0, 1.0, 0.3, 0.1, 0.01, 0.001)
FOLDS = 4
# Validation stops taking further folds at this many rows.
ENOUGH_TO_VALIDATE = 400
MOST_IN_ONE_BATCH, LONG_TABLES_BATCH = 50_000, 512


def table_set(data: SampleOptions, reading: ReadOptions, rng: np.random.Generator) -> DataSet:
    assert data.path and data.target
    table, notes = read_table(data.path[0], reading), list[str]()
    targets = read_targets(table, data.target, data.task, notes)
    rows = np.flatnonzero(~np.isnan(targets.values).any(1))
    if skipped := len(table) - len(rows):
        first = table.where(int(np.isnan(targets.values).any(1).argmax()))
        notes.append(f"Left out {skipped} row(s) without a target, first {first}.")
    values = targets.values[rows, 0].astype(np.int64) if targets.classes else targets.values[rows]
    is_test = held_out(values, data.test_fraction or 0, rng) if len(rows) else np.zeros(0, bool)
    if (count := int((~is_test).sum())) < LEAST_ROWS:
        raise InputError(
            f"{table.path.name} leaves {count} row(s) to train on; at least {LEAST_ROWS} are needed."
        )
    if (values[~is_test] == values[~is_test][0]).all():
        raise InputError(f"The target '{targets.names[0]}' is constant, so there is nothing to learn.")
    columns = choose_columns(table, data.inputs, targets.names, rows[~is_test], notes)
    categories = dict(zip(columns.inputs, columns.categories, strict=True))
    samples = Samples(read_inputs(table, columns.inputs, categories, columns.dates, notes)[rows], values)
    if torch.get_default_dtype() == torch.float32:
        _check_resolved([*columns.inputs, *targets.names], np.column_stack(samples))
    parts = np.full(len(table), "unused", dtype=object)
    parts[rows] = np.where(is_test, "test", "train")
    return DataSet(
        spec=vars(columns) | {"targets": targets.names, "classes": targets.classes},
        train=samples.take(~is_test),
        test=samples.take(is_test),
        is_split=True,
        notes=[*table.notes, *notes],
        settings={
            "data.inputs": columns.inputs,
            "data.task": "classification" if targets.classes else "regression",
        },
        parts=parts,
    )


def fold_numbers(targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each training row's fold. One row of each class is in none."""
    return (shuffled_ranks(targets, rng) * FOLDS).astype(int)


def plain_table_set(
    data: SampleOptions, reading: ReadOptions, rng: np.random.Generator, validates: bool
) -> tuple[DataSet, int]:
    """For a module that trains itself, with the size of a batch. If it `validates`, it gets one fold for that."""
    table = table_set(data, reading, rng)
    assert table.parts is not None
    if validates:
        aside = fold_numbers(table.train.targets, rng) == 0
        table.parts[np.flatnonzero(table.parts == "train")[aside]] = "val"
        table.train, table.validation = table.train.take(~aside), table.train.take(aside)
    for name, levels in zip(table.spec["inputs"], table.spec["categories"], strict=True):
        if levels is not None:
            table.notes.append(f"The model gets '{name}' as an index into: {enumerated(levels)}.")
    if table.spec["gaps"]:
        table.notes.append(f"The model gets NaN for the missing cells of {enumerated(table.spec['gaps'])}.")
    rows = len(table.train.inputs)
    return table, LONG_TABLES_BATCH if rows > MOST_IN_ONE_BATCH else rows


class TableTask(SupervisedTask):
    def __init__(self, networks: Networks, data: SampleOptions, reading: ReadOptions) -> None:
        super().__init__(networks, data.batch_size)
        rng = np.random.default_rng(self.training.seed)
        table = table_set(data, reading, rng)
        spec, count, self._tables = table.spec, len(table.train.inputs), table.tables()
        features = sum(len(levels or "x") for levels in spec["categories"]) + len(spec["gaps"])
        self.prepare(
            TablePredictor, table, table_preset(count, features, len(spec["classes"] or spec["targets"]))
        )
        folds = fold_numbers(table.train.targets, rng)
        taken = range(min(FOLDS, math.ceil(ENOUGH_TO_VALIDATE * FOLDS / count)))
        self.folds = [self.tensor(folds == fold) for fold in taken if (folds == fold).any()]
        is_open = networks.options.decay is None and not networks.is_own
        self.decays = [decay / count for decay in DECAYS] if is_open else [self.decay]
        if networks.options.start or not self.folds:
            self.decays = []
        self.stage_count += len(self.decays) * len(self.folds)
        self.validates = bool(self.decays)
        self.folded: Metrics = {}
        self.fold_model: Predictor | None = None  # while a fold is trained

    def stages(self) -> Stages:
        """Weaker decay is tried while it helps. The strongest within a standard error of the best then trains on all."""
        tried: list[tuple[float, Tensor, Tensor]] = []
        targets = torch.cat([self.train[1][fold] for fold in self.folds]) if self.folds else torch.empty(0)
        for decay in self.decays:
            outputs = []
            for index, fold in enumerate(self.folds):
                self.fold_model = model = self.networks.build(level=0)
                self.held_out["val"] = [values[fold] for values in self.train]
                model.load_state_dict(self.model.state_dict())
                stage = self.stage(f"decay {decay:.1e}, fold {index + 1}", self.fit(model, decay, ~fold))
                stage.tolerance *= 3
                yield stage
                outputs.append(model.eval().in_chunks(self.train[0][fold]))
            tried.append((decay, _losses(self.model, torch.cat(outputs), targets), torch.cat(outputs)))
            best = int(np.argmin([losses.mean().item() for _, losses, _ in tried]))
            if best < len(tried) - 2:
                break
        for decay, losses, predicted in tried:
            excess = losses - tried[best][1]
            if excess.mean() <= excess.std(correction=0) / len(excess) ** 0.5:
                self.decay, self.folded = decay, scores("val", predicted, targets)
                break
        # Counted anew, so that the last stages get all the steps that are left.
        self.stage_count = len(tried) * len(self.folds) + self.networks.levels
        self.fold_model = None
        self.held_out.pop("val", None)
        yield from super().stages()

    def current_model(self) -> Predictor:
        return self.fold_model or self.model

    def score(self) -> Metrics:
        return super().score() | self.folded | {"decay": self.decay}

    def tables(self) -> dict[str, dict[str, Any]]:
        return self._tables


def _check_resolved(names: list[str], matrix: np.ndarray) -> None:
    """Values are rounded before they are scaled, so a large offset can swallow what varies."""
    for name, values in zip(names, matrix.T, strict=True):
        if 0 < np.nanstd(values) < 100 * np.finfo(np.float32).eps * np.nanmax(np.abs(values)):
            raise InputError(
                f"'{name}' varies too little beside its size for trainer.precision=32. Subtract its offset, or "
                "use trainer.precision=64."
            )


def table_preset(rows: int, features: int, outputs: int) -> Preset:
    width = min(max(features + 2, 8), 16)
    width = max(width, min(outputs, 64))
    return Preset(
        (width,),
        steps=4,
        horizon=2.0,
        decay=1 / rows,
        most_work=5e8,  # low, since cross-validation trains many nets
        lr=0.01,
        batch_size=LONG_TABLES_BATCH if rows > MOST_IN_ONE_BATCH else None,
        is_minibatch=rows > MOST_IN_ONE_BATCH,
        epochs=50 if rows <= MOST_IN_ONE_BATCH else math.ceil(2e6 / rows),
    )


def _losses(model: Predictor, outputs: Tensor, targets: Tensor) -> Tensor:
    """Each row's squared error: of the scaled values, or of the probabilities (Brier's score)."""
    if model.classes:
        return (outputs.softmax(1) - torch.nn.functional.one_hot(targets, len(model.classes))).square().sum(1)
    return ((outputs - targets) / model.target_deviation).square().sum(1)
