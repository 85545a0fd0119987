"""The ResNet: a lift, ODE blocks with general layers between them, and a linear read-out."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import InputError
from relode.models.fields import build_field
from relode.ode.arguments import make_scheme
from relode.ode.derivatives.jacobians import pull_back_each
from relode.ode.derivatives.propagation import Transition
from relode.ode.fields.base import ControlledField
from relode.ode.integrator import Integrator
from relode.ode.problem import Scheme
from relode.ode.solvers import FixedStep
from relode.optim.least_squares.rows import Pull, linearised

# The read-out of a picture's class sees the last block's means over at most this many cells a side.
CELLS = 4
PATH_TIMES = 33


class OdeBlock(nn.Module):
    """Y(0) ↦ Y(horizon) under Y′ = field(t, Y)."""

    def __init__(self, field: nn.Module, horizon: float, integrator: Integrator) -> None:
        super().__init__()
        self.field, self.integrator, self.times = field, integrator, np.array([0.0, horizon])

    def forward(self, state: Tensor) -> Tensor:
        return self.integrator(self.field, state, self.times)[-1]

    def scheme(self, state: Tensor) -> Scheme:
        assert isinstance(self.integrator.solver, FixedStep)
        return make_scheme(self.field, state, self.times[:, None], self.integrator.solver, None)

    def path(self, state: Tensor) -> Tensor:
        """The states after each of the solver's steps, or for an adaptive solver at `PATH_TIMES` times. Not counted."""
        with self.integrator.using():
            return self._path(state)[1]

    def with_energy(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Y(horizon), and each sample's ½∫‖Y′‖² dt along the straight lines between the states of its `path`.

        For Euler's steps that is ½ Σ h·‖f‖².
        """
        times, states = self._path(state)
        squares = states.diff(dim=0).square().flatten(2).sum(2)
        return states[-1], squares.new_tensor(0.5 / np.diff(times)) @ squares

    def _path(self, state: Tensor) -> tuple[np.ndarray, Tensor]:
        """The steps of the solver and of the adjoint's are shared out among the intervals."""
        integrator = self.integrator
        solver, backward, times = (
            integrator.solver,
            integrator.adjoint_solver,
            np.linspace(0, self.times[1], PATH_TIMES),
        )
        if isinstance(solver, FixedStep):
            solver, times = FixedStep(solver.method), self.scheme(state).grid.points[:, 0]
        if isinstance(backward, FixedStep):
            backward = replace(backward, steps=-(-backward.steps // (len(times) - 1)))
        with integrator.using(
            solver=solver, adjoint_solver=backward, stats=integrator.stats, paths=integrator.paths
        ):
            return times, integrator(self.field, state, times)

    def linearised(self, state: Tensor) -> tuple[Tensor, Pull]:
        final, pull_each = pull_back_each(
            self.scheme(state), state, self.integrator.backend, self.integrator.stats
        )

        def pull(cotangent: Tensor) -> tuple[Tensor, list[Tensor]]:
            before, own = pull_each(cotangent)
            return before, [own]

        return final, pull


class ResNet(nn.Module):
    """Maps (n, inputs) to (n, outputs), or with a picture's `size` (n, inputs, *size) to (n, outputs[, *size]).

    Block i has the width `widths[i]` and the field `fields[i]`. Between blocks of points P pads or projects.
    Between blocks of pictures it pools, except that `per_pixel` a narrower block upsamples again and an equal
    one keeps the resolution. With `classical` layers, a block is that many with P = 0, in place of an ODE.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        widths: list[int],
        fields: list[dict[str, Any]],
        horizon: float,
        integrator: Integrator,
        size: list[int] | None = None,
        per_pixel: bool = False,
        classical: int | None = None,
    ) -> None:
        super().__init__()
        self.per_pixel, pictures = per_pixel, size is not None
        activation = fields[0].get("activation", "tanh") if "kind" in fields[0] else "tanh"
        layers: list[nn.Module] = [
            nn.Conv2d(inputs, widths[0], 3, padding=1) if pictures else _lift(inputs, widths[0])
        ]
        pooled = 0
        for index, (before, width) in enumerate(pairwise([widths[0], *widths])):
            if index:
                carry = "pad" if before <= width else "project"
                if pictures and (before < width or not per_pixel):
                    carry, pooled = "pool", pooled + 1
                elif pictures and before > width and pooled:
                    carry, pooled = "upsample", pooled - 1
                layers.append(Transition(before, width, carry, 1.0, activation, pictures))
            if classical:
                layers += [
                    Transition(width, width, "zero", 1.0, activation, pictures) for _ in range(classical)
                ]
            else:
                layers.append(OdeBlock(build_field(fields[index]), horizon, integrator))
        last = widths[-1]
        if size is None:
            layers.append(nn.Linear(last, outputs))
        elif per_pixel:
            layers += [Transition(last, last, "upsample", 1.0, activation, True) for _ in range(pooled)]
            layers.append(nn.Conv2d(last, outputs, 1))
        else:
            rows, columns = (min(-(-side // 2**pooled), CELLS) for side in size)
            layers += [
                nn.AdaptiveAvgPool2d((rows, columns)),
                nn.Flatten(),
                nn.Linear(last * rows * columns, outputs),
            ]
        self.layers = nn.Sequential(*layers)

    def forward(self, values: Tensor, energies: list[Tensor] | None = None) -> Tensor:
        """If there is a list of `energies`, each ODE block adds its samples' ½∫‖Y′‖² dt to it."""
        sizes = []
        for layer in self.layers:
            carry = layer.carry if isinstance(layer, Transition) else None
            if carry == "pool":
                sizes.append(values.shape[2:])
            if energies is not None and isinstance(layer, OdeBlock):
                values, energy = layer.with_energy(values)
                energies.append(energy)
            else:
                values = layer(values, sizes.pop()) if carry == "upsample" else layer(values)
        return values

    def linearised(self, inputs: Tensor) -> tuple[Tensor, Pull]:
        return linearised(self.layers, inputs)

    def flows(self) -> Iterator[OdeBlock]:
        return (layer for layer in self.layers if isinstance(layer, OdeBlock))


def _lift(inputs: int, width: int) -> nn.Linear:
    """Starts as padding with zeros where there is room, so that Y(0) is the data as they are."""
    lift = nn.Linear(inputs, width)
    nn.init.zeros_(lift.bias)
    if inputs <= width:
        nn.init.eye_(lift.weight)
    else:
        nn.init.orthogonal_(lift.weight)
    return lift


@torch.no_grad()
def prolong(coarse: nn.Module, fine: nn.Module) -> None:
    """Give `fine` the tensors of `coarse`, with each control carried to its finer grid so that θ(t) is unchanged."""
    state, sources = dict(coarse.state_dict()), dict(coarse.named_modules())
    for prefix, field in fine.named_modules():
        source = sources.get(prefix)
        if isinstance(field, ControlledField) and isinstance(source, ControlledField):
            if (type(field), field.activation) != (type(source), source.activation):
                raise InputError("The saved run has another field or activation. Choose the same ones.")
            carry = source.control.prolongation(field.control)
            for name, weight in source.named_parameters(prefix):
                state[name] = torch.tensordot(weight.new_tensor(carry), weight, 1)
    if {name: x.shape for name, x in state.items()} != {
        name: x.shape for name, x in fine.state_dict().items()
    }:
        raise InputError("The saved run has another field, width or number of blocks. Only depth may change.")
    fine.load_state_dict(state)
