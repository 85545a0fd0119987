"""Whether a model's score survives a much finer solver."""

import math
import re
from collections.abc import Callable
from typing import Any

from relode.errors import SolveError, enumerated
from relode.naming import for_caller, more_steps
from relode.ode.integrator import Integrator
from relode.ode.solvers import Adaptive

Metrics = dict[str, Any]
# Smaller changes than a point of accuracy, or a quarter of an error, are common between two seeds.
MOST_SHARE_LOST, MOST_ERROR_GAINED = 0.01, 0.25
# Of a score whose meaning is unknown. A likelihood has no natural zero, so this errs on the side of a warning.
MOST_CHANGE = 0.1
# A user's key with one of these words tells what a solve took, which a finer solver is bound to change.
COSTS = {"nfe", "nfes", "evaluations", "steps", "seconds", "time", "memory"}


def refined(
    integrator: Integrator,
    metrics: Metrics,
    score: Callable[[], Metrics],
    keys: list[str],
    floor: float | None,
) -> Metrics:
    """`metrics`, and `score()` under the finer solver, with a warning if they disagree on any of the `keys`.

    An error that grows by less than `floor` does not count. None is for a user's score, which may be better
    either way.
    """
    try:
        with integrator.using(solver=integrator.refined()):
            finer = score()
    except SolveError as error:
        warning = f"Under a much finer solver the model fails, so it depends on its coarse steps. {error}"
        return metrics | {"refined/agrees": False, "refined/warning": warning}
    changes = [
        f"{key} goes from {metrics[key]:.4g} to {finer[key]:.4g}"
        for key in keys
        if key in finer
        and (not math.isfinite(finer[key]) or _has_moved(key, metrics[key], finer[key], floor))
    ]
    metrics = metrics | {f"refined/{name}": value for name, value in finer.items()}
    metrics["refined/agrees"] = not changes
    if changes:
        is_adaptive = isinstance(integrator.solver, Adaptive)
        remedy = (
            "tighter tolerances"
            if is_adaptive
            else for_caller(command="more solver.steps, or solver=rk4", python=more_steps())
        )
        metrics["refined/warning"] = (
            f"Under a much finer solver {enumerated(changes)}: the model has overfitted "
            f"its discretisation. Its predictions use the solver it was trained with, so they stand, but its field "
            f"is no law. For a true ODE, train with {remedy}."
        )
    return metrics


def is_a_cost(key: str) -> bool:
    """By its last word, so that `time/loss` is still a score."""
    words = re.findall("[a-z]+", re.sub(r"/dataloader_idx_\d+$", "", key).lower())
    return not COSTS.isdisjoint(words[-1:])


def _has_moved(key: str, before: float, after: float, floor: float | None) -> bool:
    if key.endswith(("accuracy", "iou")):
        return before - after > MOST_SHARE_LOST
    if floor is None:
        return not math.isclose(before, after, rel_tol=MOST_CHANGE)
    return after - before > max(MOST_ERROR_GAINED * before, floor)
