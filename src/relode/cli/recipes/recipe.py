"""A LightningModule, and what its run needs beside it."""

from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import LightningDataModule

from relode.keys import Flat
from relode.models.own import SelfTraining
from relode.training.plain.optimizers import Defaults


@dataclass(kw_only=True)
class Recipe:
    model: SelfTraining
    data: LightningDataModule | None = None  # None for a module with loaders of its own
    data_hash: str = ""  # empty for a user's data, which are known only once they are set up
    defaults: Defaults = field(default_factory=Defaults)
    settings: Flat = field(default_factory=dict)  # that were chosen for the user
    notes: list[str] = field(default_factory=list)
    tables: dict[str, Any] = field(default_factory=dict)  # files for the run's folder
