"""From the options `solver`, `gradient` and `backend` to an `Integrator`, and back."""

from dataclasses import replace
from typing import Any

from relode.keys import Flat
from relode.models.options import OdeOptions
from relode.ode.integrator import Integrator
from relode.ode.solvers import ADAPTIVE_METHODS, Adaptive, FixedStep, Solver


def chosen_integrator(ode: OdeOptions, steps: int, max_step: float | None = None) -> Integrator:
    """`steps` and `max_step` are the task's defaults for fixed steps."""
    forward = ode.solver
    solver: Solver
    if forward.adaptive:
        solver = Adaptive(forward.kind, **forward.given("rtol", "atol", "max_step", "budget", "per_sample"))
    else:
        if forward.given("steps", "max_step"):
            steps, max_step = forward.steps or 1, forward.max_step
        solver = FixedStep(forward.kind, steps, max_step)
    return Integrator(
        solver=solver,
        gradient=ode.gradient.kind,
        adjoint_solver=_adjoint_solver(ode, solver, steps),
        backend=ode.backend,
    )


def integrator_settings(integrator: Integrator) -> Flat:
    """What it uses, under the keys of the command line."""
    settings: Flat = {"solver": integrator.solver.method, "gradient": integrator.gradient}
    settings |= {f"solver.{key}": value for key, value in _solver_settings(integrator.solver).items()}
    if integrator.gradient == "adjoint":
        backward = integrator.adjoint_solver or integrator.solver.backward
        settings["gradient.solver"] = backward.method
        chosen = _solver_settings(backward)
        settings |= {f"gradient.{key}": chosen[key] for key in ("steps", "rtol", "atol") if key in chosen}
    return settings


def _solver_settings(solver: Solver) -> dict[str, Any]:
    if isinstance(solver, FixedStep):
        return {"steps": solver.steps, "max_step": solver.max_step}
    return {
        "rtol": solver.rtol,
        "atol": solver.atol,
        "max_step": solver.max_step,
        "budget": solver.step_budget,
        "per_sample": solver.per_sample,
    }


def _adjoint_solver(ode: OdeOptions, forward: Solver, steps: int) -> Solver | None:
    backward = ode.gradient
    if not backward.given("solver", "steps", "rtol", "atol"):
        return None
    method = backward.solver or forward.method
    if method not in ADAPTIVE_METHODS:
        return FixedStep(method, backward.steps or steps, None if backward.steps else forward.max_step)
    like = forward if isinstance(forward, Adaptive) else Adaptive()
    return replace(like, method=method, **backward.given("rtol", "atol"))
