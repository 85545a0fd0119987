"""Stretches of scaled measurements, as shooting takes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from relode.ode.drive import row_coefficients


@dataclass(frozen=True)
class Track:
    """`times` (rows,) never fall, and `outputs` (rows, k) are NaN where missing.

    `drive` (rows, degree + 1, inputs) holds the `inputs` from each row to the next, as `Drive` does, so that a
    slice of a track has the very same inputs. `limits` (2, k) are the lowest and the highest value that each output
    can show: a measurement there only says that the state is at least that far out.
    """

    times: np.ndarray
    outputs: np.ndarray
    inputs: np.ndarray
    drive: np.ndarray
    limits: np.ndarray

    @classmethod
    def through(
        cls,
        times: np.ndarray,
        outputs: np.ndarray,
        inputs: np.ndarray,
        holds: Sequence[str],
        limits: np.ndarray,
    ) -> "Track":
        return cls(times, outputs, inputs, row_coefficients(times, inputs, holds), limits)

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice) -> "Track":
        return Track(self.times[rows], self.outputs[rows], self.inputs[rows], self.drive[rows], self.limits)

    @property
    def measured(self) -> np.ndarray:
        """The rows that have an output."""
        return np.flatnonzero(~np.isnan(self.outputs).all(1))

    def thinned(self, stride: int) -> "Track":
        """Every `stride`-th row, with each input held at its mean until the next."""
        if stride == 1:
            return self
        kept, gaps = np.arange(0, len(self), stride), np.diff(self.times, append=self.times[-1]) + 1e-300
        means, drive = _means(self.drive), np.zeros_like(self.drive[kept])
        drive[:, 0] = np.add.reduceat(means * gaps[:, None], kept) / np.add.reduceat(gaps, kept)[:, None]
        return Track(self.times[kept], self.outputs[kept], self.inputs[kept], drive, self.limits)


class Tracks:
    """Several tracks with their rows laid end to end. Tensors made from them follow `like`."""

    def __init__(self, tracks: Iterable[Track], like: Tensor) -> None:
        self.each, self.like = list(tracks), like
        self.times, self.outputs, self.inputs, self.drive = (
            np.concatenate([getattr(track, name) for track in self.each])
            for name in ("times", "outputs", "inputs", "drive")
        )
        self.sizes = np.array([len(track) for track in self.each])
        self.lasts = self.sizes.cumsum() - 1
        self.firsts = self.lasts - self.sizes + 1
        self.cells = int((~np.isnan(self.outputs)).sum())
        self.limits = self.each[0].limits

    def __len__(self) -> int:
        return len(self.times)

    @property
    def mean_inputs(self) -> np.ndarray:
        """From each row to the next."""
        return _means(self.drive)

    def bridged(self, delay: float = 0.0) -> np.ndarray:
        """The outputs `delay` later, interpolated. It serves first guesses of states, and is never fitted."""
        guess = np.zeros_like(self.outputs)
        for track, first in zip(self.each, self.firsts, strict=True):
            for column, values in enumerate(track.outputs.T):
                if (known := ~np.isnan(values)).any():
                    later = np.interp(track.times + delay, track.times[known], values[known])
                    guess[first : first + len(track), column] = later
        return guess


def _means(drive: np.ndarray) -> np.ndarray:
    return (drive / np.arange(1, drive.shape[1] + 1)[:, None]).sum(1)
