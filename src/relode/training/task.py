"""A task holds the data and the model of a run, yields its stages, and scores and draws the result."""

from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from relode.errors import InputError
from relode.figures.style import Figures
from relode.keys import Flat
from relode.models.base import Model
from relode.models.refinement import Metrics
from relode.optim.objective import Batch, Objective
from relode.optim.options import TrainingOptions
from relode.optim.stages.stage import Stages
from relode.training.scores import scores

Predictions = tuple[Tensor, Tensor]  # a model's outputs and their targets, in the data's own units


class Task:
    """A `Problem`. The constructor reads the data, builds the first model, and refuses what cannot work.

    PyTorch's generator is seeded and the default dtype is set before it is called.
    """

    model: Model  # always the best so far: it is saved even if training fails
    data_hash: str
    stage_count = 1
    validates = False  # whether any stage has validation batches
    datamodule: LightningDataModule | None = None  # a user's, whose loaders replace the stages' own batches
    tested: Predictions | None = None  # what Lightning's test loop found

    def __init__(self, training: TrainingOptions) -> None:
        self.training, self.notes = training, list[str]()
        self.dtype, self.device = torch.get_default_dtype(), torch.device(training.device)

    def stages(self) -> Stages:
        yield from ()

    def optimizer(self) -> str | None:
        """The one that trains the final model, known before any training."""
        return None

    def settings(self) -> Flat:
        """The values that it uses for the settings that follow the task."""
        return {}

    def check_shareable(self) -> None:
        """Refuse a model whose batches cannot be shared among ranks."""

    def what_changed(self, spec: dict[str, Any]) -> str:
        """The subject of a sentence on why the `data_hash` is not that of the stored model with this `spec`."""
        return "The data"

    def objective(self) -> Objective:
        """The training loss at `model`'s weights, for the gradient test."""
        raise InputError("A hand-set net is not trained, so it has no gradient to test. model=width3 is.")

    def restore(self, model: Model) -> None:
        """Take over the model of a saved run with these options."""
        self.model = model

    def current_model(self) -> Model:
        """The model that the present stage trains."""
        return self.model

    def batches(self, part: str) -> Iterable[Batch]:
        """The present stage's "val" batches, or the "test" batches, in the data's own units."""
        return []

    def scaled(self, batch: Batch) -> Batch:
        """A batch of `datamodule` as the objective takes it."""
        return batch

    def predict(self, batch: Batch) -> Predictions:
        inputs, targets = batch
        return self.current_model()(inputs), targets

    def evaluate(self, part: str, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """The scores of some predictions, with their loss in the units of train/loss but without a penalty."""
        found = scores(part, outputs, targets)
        return found | {f"{part}/loss": found[f"{part}/mse"]}

    def score(self) -> Metrics:
        raise NotImplementedError

    def figures(self) -> Figures:
        """Called after `score`."""
        raise NotImplementedError

    def tables(self) -> dict[str, dict[str, Any]]:
        """Further files for the run's folder: the columns of each, by its name."""
        return {}

    def texts(self) -> dict[str, str]:
        """The same for files of text."""
        return {}

    def close(self) -> None:
        """Release what the data hold, once nothing more is read."""

    def tensor(self, values: Any) -> Tensor:
        values = torch.as_tensor(values, device=self.device)
        return values.to(self.dtype) if values.is_floating_point() else values


def joined(predictions: Iterable[Predictions]) -> Predictions:
    outputs, targets = zip(*predictions, strict=True)
    return torch.cat(outputs), torch.cat(targets)
