"""An ensemble as one step."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import InputError
from relode.identification.blackbox.ensemble import Ensemble
from relode.identification.facts import Facts
from relode.identification.rest import check_autonomous
from relode.identification.step import LONGEST, Step, about_holds, runge_kutta_step
from relode.ode.methods.grid import ROUNDING
from relode.ode.solvers import FixedStep


class EnsembleStep(Step):
    """The state holds that of each member that answers: its outputs in the data's units, and then its hidden states."""

    def __init__(self, ensemble: Ensemble, facts: Facts) -> None:
        super().__init__()
        self.ensemble, self.facts, units = ensemble, facts, ensemble.units
        self.answering = members = ensemble.members[: 1 if ensemble.is_bootstrap else None]
        self.width, self.units, solver = members[0].width, units, ensemble.fixed.solver
        assert isinstance(solver, FixedStep) and facts.gap is not None
        check_autonomous(members[0].field, members[0].points, self.width)
        self.members, self.solver = nn.ModuleList(member.confined() for member in members), solver
        self.longest = LONGEST * facts.gap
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
        has_logs, ends, outputs = units.logarithmic and not units.basis, [], []
        is_output = torch.arange(self.width) < measured
        members: Any = self.members
        for member, x in zip(members, state.split(self.width, 1), strict=True):
            x = ((torch.where(is_output, x.log(), x) if has_logs else x) - centres) / scales
            for index in range(self.count):
                moved = runge_kutta_step(solver.tableau, member.field, x, driven, time / counts)
                x = torch.where(counts > new(index), moved, x)
            ends.append(torch.where((dt >= new(0.0)) & (dt <= new(self.longest)), x, new(math.nan)))
            outputs.append(member.outputs(ends[-1], driven[0] if driven else x[:, :0], measured))
        ordered = torch.stack(outputs, -1).sort(-1).values if len(ends) > 1 else outputs[0][..., None]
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
        units, points = self.units, [member.points for member in self.answering]
        states = np.hstack([units.shown_state(own[:, : self.width].numpy()) for own in points])
        inputs = np.tile(units.input_centres, (len(states), 1))
        inputs[:, units.acting] += points[0][:, self.width :].numpy() * np.take(
            units.input_scales, units.acting
        )
        steps = self.probe_steps(len(states))
        return points[0].new_tensor(states), points[0].new_tensor(inputs), points[0].new_tensor(steps)

    def description(self) -> dict[str, Any]:
        facts, units = self.facts, self.units
        leading = [f"component{i + 1}" for i in range(units.measured)] if units.basis else facts.outputs
        about = {
            "inputs": facts.inputs,
            "outputs": facts.outputs,
            "state": [*leading, *(f"hidden{i + 1}" for i in range(self.width - units.measured))],
            "members": len(self.members),
            "longest_dt": self.longest,
        }
        with contextlib.suppress(InputError, KeyError):
            rests = self.ensemble.rests(np.zeros(len(units.acting)), lambda doubt: None)
            rest = np.hstack([units.shown_state(rests[member].state) for member in self.answering])
            about |= {"rest": rest.tolist(), "rest_inputs": units.input_centres}
        return about

    def remarks(self) -> list[str]:
        notes = about_holds(self.facts.holds)
        if self.answering[0].output_map and self.units.acting:
            notes.append(
                "An output may follow the inputs at once. For that under a new input, take a step with a dt of 0."
            )
        if self.solver != self.ensemble.integrator.solver:
            notes.append("A fixed graph cannot choose its steps, so it takes those of rk4.")
        return notes
