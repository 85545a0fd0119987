"""Fitted equations as one step."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from relode.errors import InputError
from relode.identification.mechanistic.operating import OperatingPoints
from relode.identification.step import LONGEST, Step, about_holds, runge_kutta_step
from relode.ode.methods.tableaus import TABLEAUS

ACCURACY = 1e-6  # of a state's size, by which twice as many steps may still change the longest
MOST_STEPS = 512


class EquationStep(Step):
    """The state is that of the equations. It takes as many steps of rk4 as the training's states need."""

    def __init__(self, operating: OperatingPoints, gap: float, remarks: list[str]) -> None:
        super().__init__()
        self.operating, self.field, self._remarks = operating, operating.field, remarks
        self.longest, self.width = LONGEST * gap, operating.width
        states, inputs, steps = self.probes()
        sizes, before = states.abs().amax(0).clamp(min=1e-300), None
        for doublings in range(int(math.log2(MOST_STEPS)) + 2):
            self.count = 2**doublings
            with torch.no_grad():
                ends = self(states, inputs, 0 * steps + self.longest)[0]
            if before is not None and ((ends - before).abs() <= ACCURACY * sizes).all():
                break
            before = ends
        else:
            raise InputError(
                f"{MOST_STEPS} steps of rk4 do not solve these equations over a time of {self.longest:.4g}, so they have "
                "no fixed graph. They may be stiff, or switch. Use action=predict, or relode.load in Python."
            )
        self.count //= 2
        self.evaluations = self.count * TABLEAUS["rk4"].stages

    def forward(self, state: Tensor, input: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        driven, new = [input] if self.operating.facts.inputs else [], state.new_tensor
        for _ in range(self.count):
            state = runge_kutta_step(
                TABLEAUS["rk4"], self.operating.slopes, state, driven, dt / new(self.count)
            )
        outputs = self.operating.values(dt * new(0.0), state, *driven)[:, self.width :]
        is_allowed = (dt >= new(0.0)) & (dt <= new(self.longest))
        return torch.where(is_allowed, state, new(math.nan)), torch.where(is_allowed, outputs, new(math.nan))

    def probes(self) -> tuple[Tensor, Tensor, Tensor]:
        points = self.operating.points
        points = points.repeat(-(-4 // len(points)), 1)  # The exporter takes a smaller batch for a constant.
        return (
            points[:, : self.width],
            points[:, self.width :],
            points.new_tensor(self.probe_steps(len(points))),
        )

    def description(self) -> dict[str, Any]:
        facts, inputs = self.operating.facts, self.operating.points[:, self.width :].mean(0).numpy()
        about = {
            "inputs": facts.inputs,
            "outputs": facts.outputs,
            "state": self.field.states,
            "longest_dt": self.longest,
        }
        with contextlib.suppress(InputError):
            about |= {"rest": self.operating.rest(inputs).state.tolist(), "rest_inputs": inputs.tolist()}
        return about

    def remarks(self) -> list[str]:
        return [*about_holds(self.operating.facts.holds), *self._remarks]
