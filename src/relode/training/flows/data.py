"""The batches of a flow."""

from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from relode.data.sets import DataSet

# An epoch is the time between two validations. A small table is overfitted sooner, so its epochs are shorter.
ROWS_PER_BATCH_OF_AN_EPOCH, LEAST_BATCHES, MOST_BATCHES = 30, 10, 100


class DensityData(LightningDataModule):
    """`rows` has the points of "train", "val" and "test", in float64 and in their own units."""

    def __init__(self, data: DataSet, batch_size: int) -> None:
        super().__init__()
        parts = {"train": data.train, "val": data.validation, "test": data.test}
        self.rows = {name: torch.from_numpy(x.inputs) for name, x in parts.items() if x and len(x.inputs)}
        self.resolution = torch.tensor(data.spec["resolution"], dtype=torch.float64)
        self.batch_size = batch_size
        wanted = len(data.train.inputs) // ROWS_PER_BATCH_OF_AN_EPOCH
        self.batches = min(max(wanted, LEAST_BATCHES), MOST_BATCHES)

    def train_dataloader(self) -> DataLoader:
        """Several ranks share each batch."""
        ranks = self.trainer.world_size if self.trainer else 1
        size = -(-self.batch_size // ranks)
        return DataLoader(
            _Draws(self.rows["train"], self.resolution, size, ranks * self.batches), batch_size=None
        )

    def val_dataloader(self) -> Any:
        return self._whole("val")

    def test_dataloader(self) -> Any:
        return self._whole("test")

    def _whole(self, part: str) -> Any:
        return DataLoader([self.rows[part]], batch_size=None) if part in self.rows else []  # type: ignore[arg-type]


class _Draws(Dataset):
    """Batches of random rows, each spread over the step that it is rounded to. A flow would learn the steps."""

    def __init__(self, rows: Tensor, resolution: Tensor, size: int, count: int) -> None:
        self.rows, self.resolution, self.size, self.count = rows, resolution, size, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor:
        rows = self.rows[torch.randint(len(self.rows), (self.size,))]
        return rows + self.resolution * (torch.rand_like(rows) - 0.5)
