"""Dead times outside a simulation: as Padé states of a linearisation, and as the delay lines of an exported step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.identification.step import LONGEST, Step

# The order n keeps the phase to a degree up to a lag of about n radians, which is one radian for each row here.
LEAST_ORDER, MOST_ORDER = 4, 16
INSTANT = 1e-4  # of a cell: a shorter step acts with the mean over this, which float32 can still tell


def behind_pade(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, column: int, delay: float, gap: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The system with that input delayed, by the approximation of the degrees n − 1 and n.

    The new states come last. They are the Legendre coefficients of the input's last `delay` (Voelker et al. 2019),
    which keeps a high order well conditioned.
    """
    order = int(np.clip(math.ceil(round(delay / (gap or delay), 6)), LEAST_ORDER, MOST_ORDER))
    rows, columns = np.indices((order, order))
    rates = (2 * rows + 1) * np.where(rows < columns, -1, (-1.0) ** (rows - columns + 1)) / delay
    is_late = np.arange(b.shape[1]) == column
    return (
        np.block([[a, b[:, [column] * order]], [np.zeros((order, len(a))), rates]]),
        np.vstack([b * ~is_late, np.outer(-rates[:, 0], is_late)]),
        np.hstack([c, d[:, [column] * order]]),
        d * ~is_late,
    )


def with_delay_lines(step: Step, inputs: Sequence[str], delays: Mapping[str, float]) -> Step:
    return DelayedStep(step, inputs, delays) if delays else step


class DelayedStep(Step):
    """Its state is that of the `step`, then a phase, and then a line of cells for each input that has a dead time.

    Time is cut into cells as long as the training's usual step. The phase is the share of the present one that has
    passed. A line holds the input's mean over that share, and then over each cell before it.
    """

    def __init__(self, step: Step, inputs: Sequence[str], delays: Mapping[str, float]) -> None:
        super().__init__()
        self.step, self.inputs, self.delays = step, list(inputs), dict(delays)
        self.longest, self.evaluations, self.cell = step.longest, step.evaluations, step.longest / LONGEST
        self.width = step.probes()[0].shape[1]
        self.lengths = {name: math.ceil(delay / self.cell) + 1 for name, delay in delays.items()}

    def forward(self, state: Tensor, input: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        own, phase, *lines = state.split([self.width, 1, *self.lengths.values()], 1)
        new, acting, moved = state.new_tensor, list(input.split(1, 1)), []
        length = dt / new(self.cell)
        passed = torch.floor(phase + length + new(INSTANT))
        for (name, delay), line in zip(self.delays.items(), lines, strict=True):
            column = self.inputs.index(name)
            values, begin = torch.cat([acting[column], line], 1), phase - new(delay / self.cell)
            acting[column] = _mean(values, phase, begin, begin + torch.maximum(length, new(INSTANT)))
            ends = (torch.minimum(phase + length, new(cell + 1.0)) for cell in range(LONGEST + 1))
            latest = [
                _mean(values, phase, new(float(cell)), torch.maximum(end, new(cell + INSTANT)))
                for cell, end in enumerate(ends)
            ]
            longer = torch.cat([*latest[::-1], line[:, 1:]], 1)
            shifted = longer[:, LONGEST:]
            for count in range(1, LONGEST + 1):
                shifted = torch.where(
                    passed >= new(float(count)), longer[:, LONGEST - count : -count], shifted
                )
            moved.append(shifted)
        own, output = self.step(own, torch.cat(acting, 1), dt)
        return torch.cat([own, torch.maximum(phase + length - passed, new(0.0)), *moved], 1), output

    def probes(self) -> tuple[Tensor, Tensor, Tensor]:
        states, inputs, steps = self.step.probes()
        lines = [
            inputs[:, [self.inputs.index(name)]].roll(row, 0)
            for name, count in self.lengths.items()
            for row in range(count)
        ]
        return torch.cat([states, steps.flip(0) / self.longest, *lines], 1), inputs, steps

    def description(self) -> dict[str, Any]:
        about: dict[str, Any] = self.step.description() | {"delays": self.delays}
        about["delay_state"] = [
            "phase",
            *(f"{name}[-{cell}]" for name, count in self.lengths.items() for cell in range(count)),
        ]
        if "rest" in about:
            levels = [about["rest_inputs"][self.inputs.index(name)] for name in self.lengths]
            about["rest"] = [*about["rest"], 0.0, *np.repeat(levels, list(self.lengths.values())).tolist()]
        return about

    def remarks(self) -> list[str]:
        return [
            *self.step.remarks(),
            f"The end of its state holds the inputs' past, for the dead times {self.delays}.",
        ]


def _mean(values: Tensor, phase: Tensor, begin: Tensor, end: Tensor) -> Tensor:
    """Of the signal whose `values` are the new input and then a line. Times are in cells, from the latest edge."""
    earlier = -torch.arange(values.shape[1] - 1).to(values) + 0 * phase
    edges = torch.cat([phase + values.new_tensor(LONGEST + 1.0), phase, earlier], 1)
    overlaps = torch.minimum(edges[:, :-1], end) - torch.maximum(edges[:, 1:], begin)
    overlaps = torch.maximum(overlaps, values.new_tensor(0.0))
    return (overlaps * values).sum(1, keepdim=True) / overlaps.sum(1, keepdim=True)
