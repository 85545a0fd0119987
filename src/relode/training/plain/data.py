"""The batches of a built-in data set for a user's LightningModule, and how a resumed run knows a user's data."""

import math
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from relode.data.samples import Samples, digest
from relode.data.sets import DataSet
from relode.training.fingerprints import fingerprints, indexed_sets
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
    for samples in indexed_sets(trainer.train_dataloader):
        first, second = ("".join(fingerprints(samples, most=HASHED_SAMPLES)) for _ in range(2))
        arrays += [
            np.array([len(samples)]),
            np.frombuffer(first.encode() if first == second else b"-", np.uint8),
        ]
    set_random_state(random)
    return digest(arrays)
