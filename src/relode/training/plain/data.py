"""The batches of a built-in data set for a user's LightningModule, and how a resumed run knows a user's data."""

import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, Trainer
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from relode.data.samples import Samples, digest
from relode.data.sets import DataSet
from relode.training.lightning import seed_all
from relode.training.snapshot import random_state, set_random_state

HASHED_SAMPLES = 64  # of a user's data set, since each may have to be read from a disk


class Rows(TensorDataset):
    """Gives a batch at once. Sample by sample, a DataLoader would take longer than a small model's step."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        return [values[indices] for values in self.tensors]


class BuiltInData(LightningDataModule):
    """Batches of (samples, targets) in the data's own units. `batch_size` is that of all ranks together."""

    def __init__(self, data: DataSet, batch_size: int) -> None:
        super().__init__()
        self.data, self.batch_size = data, batch_size

    def train_dataloader(self) -> Any:
        return self._loader(self.data.train, shuffle=True)

    def val_dataloader(self) -> Any:
        return self._loader(self.data.validation)

    def test_dataloader(self) -> Any:
        return self._loader(self.data.test)

    def _loader(self, samples: Samples | None, shuffle: bool = False) -> DataLoader | list:
        if samples is None or not len(samples.inputs):
            return []
        tensors = [torch.as_tensor(values) for values in samples]
        rows = Rows(*(x.to(torch.get_default_dtype()) if x.is_floating_point() else x for x in tensors))
        size = math.ceil(self.batch_size / (self.trainer.world_size if self.trainer else 1))
        return DataLoader(rows, size, shuffle=shuffle, collate_fn=tuple)


def training_data_hash(trainer: Trainer) -> str:
    """Of the training sets' lengths, and of samples from all over those that give the same samples twice."""
    arrays, random = [], random_state()
    for loader in CombinedLoader(trainer.train_dataloader).flattened:
        samples = getattr(loader, "dataset", loader)
        if isinstance(samples, IterableDataset) or not (
            isinstance(samples, Sized) and hasattr(samples, "__getitem__")
        ):
            continue
        first, second = (digest(_spread_samples(samples)) for _ in range(2))
        arrays += [
            np.array([len(samples)]),
            np.frombuffer(first.encode() if first == second else b"-", np.uint8),
        ]
    set_random_state(random)
    return digest(arrays)


def _spread_samples(samples: Any) -> Iterator[np.ndarray]:
    seed_all(0)
    for index in np.unique(np.linspace(0, len(samples) - 1, min(HASHED_SAMPLES, len(samples)), dtype=int)):
        try:
            sample = samples[int(index)]
        except (LookupError, TypeError):  # Its sampler gives it keys of another kind.
            return
        yield from _numbers_in(sample)


def _numbers_in(sample: Any) -> Iterator[np.ndarray]:
    if isinstance(sample, Mapping | list | tuple):
        for part in sample.values() if isinstance(sample, Mapping) else sample:
            yield from _numbers_in(part)
    elif isinstance(sample, Tensor) and sample.layout is torch.strided:
        yield sample.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    elif (
        isinstance(sample, np.ndarray | np.number | int | float) and np.asarray(sample).dtype.kind in "biufc"
    ):
        yield np.asarray(sample)
