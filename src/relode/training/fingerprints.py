"""Recognises the samples of a user's data sets, whatever form they have."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from torch import Tensor
from torch.utils.data import IterableDataset

from relode.data.samples import digest
from relode.training.lightning import quietly, seed_all


def indexed_sets(loaders: Any) -> list[Any]:
    """The data sets of one loader or several, without the streams, which reading might use up."""
    with quietly():
        sets = [getattr(loader, "dataset", loader) for loader in CombinedLoader(loaders).flattened]
    return [
        samples
        for samples in sets
        if isinstance(samples, Sized)
        and hasattr(samples, "__getitem__")
        and not isinstance(samples, IterableDataset)
    ]


def fingerprints(samples: Any, most: int) -> list[str]:
    """Of the `most` samples from all over the set, each read with the same random numbers. It reseeds."""
    found = []
    for index in np.unique(np.linspace(0, len(samples) - 1, min(most, len(samples)), dtype=int)):
        seed_all(0)
        try:
            numbers = list(_numbers_in(samples[int(index)]))
        except (LookupError, TypeError):  # Its sampler gives it keys of another kind.
            break
        if numbers:
            found.append(digest(numbers))
    return found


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
