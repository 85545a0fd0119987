"""A set of labelled samples, split into its parts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relode.data.samples import Samples, digest
from relode.keys import Flat


@dataclass
class DataSet:
    """Samples in their own units. `spec` names the columns and the classes, as a predictor takes them."""

    spec: dict[str, Any]
    train: Samples
    test: Samples | None = None
    validation: Samples | None = None
    is_split: bool = False  # whether the seed chose the test rows among given ones
    notes: list[str] = field(default_factory=list)
    settings: Flat = field(default_factory=dict)  # that were chosen for the user
    parts: np.ndarray | None = None  # of a table: "train", "val", "test" or "unused" for each of its rows

    def digest(self) -> str:
        """Empty for a user's batches, whose task knows them better."""
        return "" if self.test is None else digest(x for x in (*self.train, *self.test) if x.size)

    def tables(self) -> dict[str, dict[str, Any]]:
        """Files for the run's folder."""
        return (
            {}
            if self.parts is None
            else {"split.csv": {"row": np.arange(len(self.parts)), "part": self.parts}}
        )
