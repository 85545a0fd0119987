"""Classification and regression on a user's LightningDataModule."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor

from relode import limits
from relode.data.samples import Samples, digest
from relode.data.sets import DataSet
from relode.errors import InputError
from relode.models.predictors import ImagePredictor, ModulePredictor, Predictor, TablePredictor, as_columns
from relode.models.refinement import Metrics
from relode.optim.fit import Fit
from relode.optim.objective import Batch
from relode.optim.options import LEAST_EPOCHS, LEAST_STEPS
from relode.targets import build
from relode.training.lightning import quietly, seed_all
from relode.training.setups import Setups
from relode.training.streams import seed_stream
from relode.training.task import Predictions
from relode.training.tasks.networks import Networks, Preset
from relode.training.tasks.pictures import picture_preset
from relode.training.tasks.supervised import SupervisedTask
from relode.training.tasks.table import table_preset


class OwnDataTask(SupervisedTask):
    """The module is set up here, for the fit and for the test, and not again by the Trainer."""

    datamodule: LightningDataModule

    def __init__(self, networks: Networks, spec: dict[str, Any]) -> None:
        super().__init__(networks)
        seed_all(self.training.seed)
        self.datamodule = module = build("data module", spec, LightningDataModule)
        self.name, self.loaders = spec["_target_"], dict[str, Any]()
        if not is_overridden("train_dataloader", module):
            raise InputError(f"The data module {self.name} needs a train_dataloader method.")
        with quietly():  # Its hooks may ask for a Trainer.
            module.trainer = Trainer(accelerator="cpu", logger=False, plugins=[LightningEnvironment()])
        module.prepare_data()
        setups = Setups(module, seed=self.training.seed)
        setups.set_up("fit")
        self._take_loaders("train", "val")
        if is_overridden("test_dataloader", module):
            setups.set_up("test")
            seed_stream(self.training.seed, "test")
            self._take_loaders("test")
        for hook in ("prepare_data", "setup", "teardown"):
            setattr(module, hook, lambda *_, **__: None)
        self.count, self.validates = self._count(self.loaders["train"]), "val" in self.loaders
        seed_all(self.training.seed)
        first = list(itertools.islice(self._own("train"), 1 if networks.is_own else self.count))
        if not first:
            raise InputError(f"The data module {self.name} has no training batch.")
        inputs, targets = (torch.cat(parts) for parts in zip(*first, strict=True))
        epochs = max(LEAST_EPOCHS, math.ceil(LEAST_STEPS / self.count))
        self._prepare(Samples(inputs, targets), epochs)  # type: ignore[arg-type]
        if not self.training.batches_used("train", self.count):
            raise InputError(f"trainer.limit_train_batches=0 leaves no batch of {self.name} to train on.")
        self.train = list(first[0])
        # Inputs may be augmented at random, so the targets stand for the data.
        self.data_hash = digest(
            [first[0][1].cpu().numpy(), torch.tensor([self.count, *inputs.shape[1:]]).numpy()]
        )

    def batches(self, part: str) -> Iterable[Batch]:
        return self.loaders.get(part, [])

    def scored(self, part: str) -> Iterable[Batch]:
        if part not in self.loaders:
            return []
        count = self.count if part == "train" else self._count(self.loaders[part])
        return itertools.islice(self._own(part), self.training.batches_used(part, count))

    def scaled(self, batch: Batch) -> Batch:
        return self.model.scaled_batch(*self._checked(batch))

    def predict(self, batch: Batch) -> Predictions:
        return super().predict(self._checked(batch))

    def objective(self) -> Fit:
        objective = super().objective()
        objective.batches = self.count
        return objective

    def score(self) -> Metrics:
        metrics = super().score()
        metrics |= (
            {"val/loss": self.evaluate("val", *self.found["val"])["val/loss"]} if "val" in self.found else {}
        )
        return metrics

    def close(self) -> None:
        for stage in ("fit", "test"):
            type(self.datamodule).teardown(self.datamodule, stage)

    def _take_loaders(self, *parts: str) -> None:
        for part in (part for part in parts if is_overridden(f"{part}_dataloader", self.datamodule)):
            loader = getattr(self.datamodule, f"{part}_dataloader")()
            if isinstance(loader, dict) or (isinstance(loader, list) and loader):
                raise InputError(f"{self.name}.{part}_dataloader must return one DataLoader, not several.")
            if loader is not None and not isinstance(loader, list):
                self.loaders[part] = loader

    def _count(self, loader: Any) -> int:
        """A loader without a length is counted, as far as the limits on the training let it be used."""
        if isinstance(getattr(loader, "dataset", loader), Sized):
            return len(loader)
        limit, steps = self.training.batch_limits.get("train"), self.training.max_steps
        most = limit if isinstance(limit, int) else (steps or 0) * self.training.accumulate
        count = sum(1 for _ in itertools.islice(loader, most or limits.BATCHES + 1))
        if count > limits.BATCHES:
            raise InputError(
                f"A loader of {self.name} does not end. Set trainer.limit_train_batches to a number."
            )
        return count

    def _own(self, part: str) -> Iterator[Batch]:
        """The part's batches outside Lightning's loops, through the same hooks."""
        module = self.datamodule
        for batch in self.loaders[part]:
            batch = module.transfer_batch_to_device(module.on_before_batch_transfer(batch, 0), self.device, 0)
            yield self._checked(module.on_after_batch_transfer(batch, 0))

    def _checked(self, batch: Any) -> tuple[Tensor, Tensor]:
        if not (isinstance(batch, list | tuple) and len(batch) == 2 and all(map(torch.is_tensor, batch))):
            found = f"a {type(batch).__name__}" + (
                f" of {len(batch)}" if isinstance(batch, list | tuple | dict) else ""
            )
            raise InputError(f"A batch of {self.name} must be two tensors, (samples, targets), not {found}.")
        inputs, targets = map(self.tensor, batch)
        inputs = inputs if self.networks.is_own else inputs.to(self.dtype)
        if targets.is_floating_point():
            return inputs, as_columns(targets)
        return inputs, (targets[:, 0] if targets.shape[1:] == (1,) else targets).long()

    def _prepare(self, train: Any, epochs: int) -> None:
        inputs, targets = train
        is_classes = not targets.is_floating_point()
        spec: dict[str, Any] = {
            "targets": ["class"] if is_classes else [f"y{i}" for i in range(targets.shape[1])]
        }
        spec["classes"] = (
            [str(label) for label in range(max(int(targets.max()) + 1, 2))] if is_classes else None
        )
        if self.networks.is_own:
            kind: type[Predictor] = ModulePredictor
            preset = Preset(())
        elif inputs.ndim == 2 and targets.ndim == 2 - is_classes:
            kind, preset = (
                TablePredictor,
                table_preset(len(inputs), inputs.shape[1], len(spec["classes"] or spec["targets"])),
            )
            names = [f"x{index}" for index in range(inputs.shape[1])]
            spec |= {"inputs": names, "categories": [None] * len(names), "gaps": [], "dates": []}
        elif inputs.ndim == 4 and is_classes:
            kind, preset, spec["channels"] = ImagePredictor, picture_preset(train), inputs.shape[1]
        else:
            raise InputError(
                f"model=resnet takes rows (n, features), or pictures (n, channels, rows, columns) with classes, not "
                f"the samples {tuple(inputs.shape[1:])} of {self.name}. Give it a model of your own."
            )
        if kind is not ModulePredictor:
            self.networks.check_field(is_pictures=kind is ImagePredictor)
        preset = replace(preset, batch_size=None, epochs=epochs, is_minibatch=True)
        self.prepare(kind, DataSet(spec=spec, train=train), preset)
