"""`solve` with its solver, gradient mode and backend chosen once, for all of a model's ODEs."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from relode import limits
from relode.ode.arguments import Times
from relode.ode.drive import Drive
from relode.ode.solve import DEFAULT_SOLVER, check_choices, solve
from relode.ode.solvers import Adaptive, FixedStep, Solver, Stats
from relode.ode.tolerances import changed

# The finer solver has this many times the fixed steps, or tolerances this many times tighter, but above round-off.
FINER_STEPS, FINER_TOLERANCES, LEAST_TOLERANCE = 4, 1000, 1e-13


@dataclass(eq=False)
class Integrator:
    """Is called as `solve` is, without these four arguments, and counts the evaluations in `stats`.

    One object serves all ODEs of a model, so that `using` changes them all.
    """

    solver: Solver = DEFAULT_SOLVER
    gradient: str = "direct"
    adjoint_solver: Solver | None = None
    backend: str = "auto"
    stats: Stats = dataclasses.field(default_factory=Stats)
    # The backends that its solves have run on, each with its latest `Stats.reason`.
    paths: dict[str | None, str | None] = dataclasses.field(default_factory=dict, repr=False, init=False)

    def __post_init__(self) -> None:
        check_choices(self.solver, self.gradient, self.adjoint_solver, self.backend)

    def __call__(
        self,
        field: Callable[..., Any],
        y0: Tensor | tuple[Tensor, ...],
        times: Times,
        *,
        inputs: Tensor | Drive | None = None,
        hold: str | None = None,
    ) -> Any:
        states = solve(
            field,
            y0,
            times,
            solver=self.solver,
            gradient=self.gradient,
            adjoint_solver=self.adjoint_solver if self.gradient == "adjoint" else None,
            inputs=inputs,
            hold=hold,
            backend=self.backend,
            stats=self.stats,
        )
        self.paths[self.stats.backend] = self.stats.reason
        return states

    @property
    def backend_used(self) -> str | None:
        """That of all its solves, or "mixed" if some ran on the kernels and some did not."""
        return "mixed" if len(self.paths) > 1 else next(iter(self.paths), None)

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> "Integrator":
        return cls(Adaptive(**spec) if "rtol" in spec else FixedStep(**spec))

    @property
    def spec(self) -> dict[str, Any]:
        """What a checkpoint keeps: the solver, since nothing else changes the outputs."""
        return dataclasses.asdict(self.solver)

    @contextmanager
    def using(self, **changes: Any) -> Iterator[None]:
        """Other settings for a while. Unless `stats` is among them, evaluations meanwhile are not counted."""
        before = dict(vars(self))
        vars(self).update({"stats": Stats(), "paths": {}} | changes)
        try:
            yield
        finally:
            vars(self).update(before)

    def refined(self) -> Solver:
        """A solver whose error is negligible beside this one's."""
        solver = self.solver
        if isinstance(solver, Adaptive):
            return dataclasses.replace(
                solver,
                method=solver.method if solver.method in ("dopri8", "radau5") else "dopri5",
                rtol=changed(solver.rtol, _finer),
                atol=changed(solver.atol, _finer),
                budget=10 * solver.step_budget,
            )
        return FixedStep(
            method="rk4",
            steps=min(FINER_STEPS * solver.steps, limits.STEPS),
            max_step=solver.max_step and solver.max_step / FINER_STEPS,
        )


def _finer(tolerance: float) -> float:
    return max(tolerance / FINER_TOLERANCES, LEAST_TOLERANCE)


def uncounted(integrator: Integrator | None, **changes: Any) -> AbstractContextManager[None]:
    """`Integrator.using`, for a model that may have none."""
    return integrator.using(**changes) if integrator else nullcontext()
