"""A series model as one step with a fixed graph, for a runtime that knows nothing of relode."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import InputError
from relode.identification.blackbox.model import SeriesModel
from relode.identification.rest import check_autonomous
from relode.ode.methods.grid import ROUNDING
from relode.ode.solvers import FixedStep

LONGEST = 2  # times the training's usual step: each further one would add as much again to the graph


class SeriesStep(nn.Module):
    """(state, input, dt) → (state, output), each (batch, columns). The input is held for the time dt.

    The state holds that of each member that answers: its outputs in the data's units, and then its hidden states.
    A dt outside [0, `longest`] gives NaN.
    """

    def __init__(self, model: SeriesModel) -> None:
        super().__init__()
        self.model, ensemble, units = [model], model.ensemble(), model.units
        self.answering = members = ensemble.members[: 1 if model.is_bootstrap else None]
        self.width, self.units, solver = members[0].width, units, ensemble.fixed.solver
        assert isinstance(solver, FixedStep)
        check_autonomous(members[0].field, members[0].training_points(), self.width)
        self.fields, self.solver = nn.ModuleList(member.confined().field for member in members), solver
        self.longest = LONGEST * (model.facts.gap or model.step * units.time)
        self.count = max(solver.steps, math.ceil(self.longest / units.time / (solver.max_step or math.inf)))
        self.evaluations = self.count * solver.tableau.stages * len(members)

    def forward(self, state: Tensor, input: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        units, measured, solver, new = self.units, self.units.measured, self.solver, state.new_tensor
        centres, scales = (new(x) for x in units.state_scaling(self.width))
        driven = [((input - new(units.input_centres)) / new(units.input_scales))[:, units.acting]][
            : bool(units.acting)
        ]
        time, counts = dt / new(units.time), dt * new(0.0) + new(solver.steps)
        if solver.max_step:
            counts = torch.maximum(counts, torch.ceil(time / new(solver.max_step) * new(ROUNDING)))
        has_logs, ends = units.logarithmic and not units.basis, []
        is_output = torch.arange(self.width) < measured
        for field, x in zip(self.fields, state.split(self.width, 1), strict=True):
            x = ((torch.where(is_output, x.log(), x) if has_logs else x) - centres) / scales
            for index in range(self.count):
                x = torch.where(counts > new(index), self._step(field, x, driven, time / counts), x)
            ends.append(torch.where((dt >= new(0.0)) & (dt <= new(self.longest)), x, new(math.nan)))
        ordered = (
            torch.stack(ends, -1)[:, :measured].sort(-1).values
            if len(ends) > 1
            else ends[0][:, :measured, None]
        )
        output = (ordered[..., (len(ends) - 1) // 2] + ordered[..., len(ends) // 2]) / new(2.0)
        output = output @ new(units.basis) if units.basis else output
        output = output * new(units.output_scales[: len(units.limits)]) + new(
            units.output_centres[: len(units.limits)]
        )
        low, high = new(units.limits).T
        output = output.exp() if units.logarithmic else output
        output = torch.where(output < low, low, torch.where(output > high, high, output))
        shown = [x * scales + centres for x in ends]
        return torch.cat([torch.where(is_output, x.exp(), x) if has_logs else x for x in shown], 1), output

    def probes(self) -> tuple[Tensor, Tensor, Tensor]:
        """States and inputs of the training, and steps of any allowed length."""
        units, points = self.units, [member.training_points() for member in self.answering]
        states = np.hstack([units.shown_state(own[:, : self.width].numpy()) for own in points])
        inputs = np.tile(units.input_centres, (len(states), 1))
        inputs[:, units.acting] += points[0][:, self.width :].numpy() * np.take(
            units.input_scales, units.acting
        )
        steps = np.linspace(0.01, 0.99, len(states))[:, None] * self.longest
        return points[0].new_tensor(states), points[0].new_tensor(inputs), points[0].new_tensor(steps)

    def description(self) -> dict[str, Any]:
        """What a user of the file must know. `rest` is a state from which to start under the inputs `rest_inputs`."""
        (model,), units = self.model, self.units
        leading = [f"component{i + 1}" for i in range(units.measured)] if units.basis else model.outputs
        about = {
            "inputs": model.inputs,
            "outputs": model.outputs,
            "state": [*leading, *(f"hidden{i + 1}" for i in range(model.latent))],
            "members": len(self.fields),
            "longest_dt": self.longest,
            "delays": model.delays,
        }
        with contextlib.suppress(InputError, KeyError):
            rests = model.ensemble().rests(np.zeros(len(units.acting)), lambda doubt: None)
            rest = np.hstack([units.shown_state(rests[member].state) for member in self.answering])
            about |= {"rest": rest.tolist(), "rest_inputs": units.input_centres}
        return about

    def usage(self, dtype: str, shapes: list[str]) -> list[str]:
        """Notes for the user, given the shapes of the three arguments and the two results."""
        (model,), (state, input, dt, _, output) = self.model, shapes
        notes = [
            f"It takes one step in {dtype}: from state {state}, input {input} and dt {dt} to next_state and output "
            f"{output}. A dt outside 0 to {self.longest:.4g} gives NaN. The file's description names the state's "
            "columns, and gives a rest to start from if there is one."
        ]
        if model.delays:
            notes.append(f"Give each input as it was its dead time earlier: {model.delays}.")
        if model.hold != "zoh":
            notes.append(
                f"The step holds the input, which the fit did not (data.hold={model.hold}). Give its mean."
            )
        if self.solver != model.integrator.solver:
            notes.append("A fixed graph cannot choose its steps, so it takes those of rk4.")
        return notes

    def _step(self, field: nn.Module, x: Tensor, driven: list[Tensor], size: Tensor) -> Tensor:
        tableau, slopes = self.solver.tableau, list[Tensor]()
        weights = np.repeat(tableau.halves, [self.width // 2, self.width - self.width // 2], 0)

        def moved(row: int) -> Tensor:
            changes = [
                x.new_tensor(weights[:, row, i]) * k for i, k in enumerate(slopes) if weights[:, row, i].any()
            ]
            return x + size * sum(changes[1:], changes[0]) if changes else x

        for stage in range(tableau.stages):
            slopes.append(field(size * 0, moved(stage), *driven))
        return moved(tableau.stages)
