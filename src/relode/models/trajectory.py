"""An ODE whose whole state is observed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.models.base import Model
from relode.models.fields import build_field
from relode.ode.arguments import Times, make_scheme
from relode.ode.derivatives.jacobians import trajectory_jacobian
from relode.ode.integrator import Integrator
from relode.ode.solvers import FixedStep
from relode.optim.least_squares.rows import Pull


class Trajectory(Model):
    """y′ = field(t, y). Called with y(times[0]), it gives y at `times`, by default those of its data."""

    kind = "trajectory"

    def __init__(
        self, field: dict[str, Any], solver: dict[str, Any], times: list[float], names: list[str]
    ) -> None:
        super().__init__()
        self.field, self.integrator = build_field(field), Integrator.from_spec(solver)
        self.field_spec, self.times, self.names = field, times, names

    def spec(self) -> dict[str, Any]:
        assert self.integrator is not None
        return {
            "field": self.field_spec,
            "solver": self.integrator.spec,
            "times": self.times,
            "names": self.names,
        }

    def forward(self, y0: Tensor, times: Times | None = None) -> Tensor:
        assert self.integrator is not None
        y0 = torch.as_tensor(y0, dtype=next(self.parameters()).dtype)
        return self.integrator(self.field, y0, self.times if times is None else times)

    @torch.no_grad()
    def simulate(self, times: Times, y0: Any) -> np.ndarray:
        """The same on arrays: (len(times), states). No step is longer than in training."""
        assert self.integrator is not None
        solver, start = self.integrator.solver, torch.as_tensor(y0, dtype=next(self.parameters()).dtype)
        if isinstance(solver, FixedStep):
            longest = min((self.times[1] - self.times[0]) / solver.steps, solver.max_step or np.inf)
            solver = FixedStep(solver.method, 1, longest)
        with self.integrator.using(solver=solver):
            return self(start.to(next(self.parameters()).device)[None], times)[:, 0].cpu().numpy()


class Observed(torch.nn.Module):
    """Initial states (n, d) ↦ the states at the next `count` times, (n, count·d): a network that `Fit` can train."""

    def __init__(self, model: Trajectory, count: int) -> None:
        super().__init__()
        self.model, self.times = model, np.array(model.times[: count + 1])

    def forward(self, y0: Tensor) -> Tensor:
        return self.model(y0, self.times)[1:].transpose(0, 1).flatten(1)

    def linearised(self, y0: Tensor) -> tuple[Tensor, Pull]:
        integrator, width = self.model.integrator, y0.shape[1]
        assert integrator is not None and isinstance(integrator.solver, FixedStep)
        scheme = make_scheme(self.model.field, y0, self.times[:, None], integrator.solver, None)
        states, jacobian, _ = trajectory_jacobian(scheme, y0, width, integrator.backend, integrator.stats)
        rows = jacobian[:, 1:].flatten(1, 2)

        def pull(cotangent: Tensor) -> tuple[Tensor, list[Tensor]]:
            product = (cotangent[:, None] @ rows)[:, 0]
            return product[:, -width:], [product[:, :-width]]

        return states[1:].transpose(0, 1).flatten(1), pull
