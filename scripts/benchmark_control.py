"""Measure plans and policies against known optima, with default settings, and print a Markdown table.

Takes about 20 minutes. Name parts to run only those: corridor, pendulum, riccati.
"""

from statistics import median

import numpy as np
import torch
from harness import SCRATCH, command, run_parts, show
from scipy.integrate import solve_ivp

import relode
from relode.cli.config.groups import FOLDER

SEEDS, NEW_STARTS = range(3), 500
HEADERS = ["Problem", "Measure", "Median", "Worst seed", "Seconds in training"]
# The text, and A, B and the diagonals of Q, R and the final cost.
LINEAR = {
    "Double integrator": (
        "x'' = u; control u; x(0) = 1 +- 0.5; x'(0) = 0 +- 0.5; horizon = 5; running_cost = x^2 + x'^2 + 0.1 * u^2",
        ([[0, 1], [0, 0]], [[0], [1]], [1, 1], [0.1], [0, 0]),
    ),
    "Three states in mixed units, growing by e³⁰": (
        """a' = 5 * a + 200 * b; b' = -b + 0.001 * u + 0.02 * c; c' = 0.3 * c + w; control u, w; horizon = 6
        a(0) = 150 +- 100; b(0) = 0 +- 1; c(0) = 3 +- 2; running_cost = 1e-4 * a^2 + b^2 + c^2 + 1e-6 * u^2 + w^2""",
        (
            [[5, 200, 0], [0, -1, 0.02], [0, 0, 0.3]],
            [[0, 0], [1e-3, 0], [0, 1]],
            [1e-4, 1, 1],
            [1e-6, 1],
            [0] * 3,
        ),
    ),
}


def typed(text):
    (SCRATCH / "problem.ode").write_text(text, encoding="utf-8")
    return ["data=control", f"data.path={SCRATCH / 'problem.ode'}"]


def row(name, measure, overrides, score, worst=max, form=".2f"):
    runs = [command(*overrides, f"seed={seed}") for seed in SEEDS]
    scores, seconds = [score(run) for run in runs], median(run["fit_seconds"] for run in runs)
    return [name, measure, format(median(scores), form), format(worst(scores), form), f"{seconds:.0f}"]


def corridor():
    rows = [
        row(
            f"Corridor, {model}",
            "nominal/cost",
            ["data=corridor", f"model={model}"],
            lambda run: run["nominal/cost"],
        )
        for model in ("policy", "plan")
    ]
    show("Corridor", HEADERS, rows)


def upright(run):
    """Within 0.3 of the top, and slower than 0.3."""
    policy = relode.load(run["folder"]).requires_grad_(False)
    ends = policy.simulate(policy.new_starts(NEW_STARTS, seed=100))[0][-1]
    return ((ends[:, 0].cos() < -np.cos(0.3)) & (ends[:, 1].abs() < 0.3)).double().mean().item()


def pendulum():
    harder = (
        (FOLDER / "data" / "pendulum.ode").read_text(encoding="utf-8").replace("[-0.6, 0.6]", "[-0.5, 0.5]")
    )
    rows = [
        row(name, "upright at the end", overrides, upright, worst=min, form=".1%")
        for name, overrides in (("Pendulum", ["data=pendulum"]), ("… with a torque of 0.5", typed(harder)))
    ]
    show("Pendulum", HEADERS, rows)


def excess(run, matrices):
    """The most by which the cost exceeds Riccati's, from starts within one deviation."""
    policy, (a, b, *diagonals) = relode.load(run["folder"]), map(np.array, matrices)
    q, r, final = map(np.diag, diagonals)

    def slope(_, flat):
        p = flat.reshape(a.shape)
        return (a.T @ p + p @ a - p @ b @ np.linalg.solve(r, b.T @ p) + q).ravel()

    p = solve_ivp(slope, [0, policy.horizon], final.ravel(), rtol=1e-10, atol=1e-14).y[:, -1].reshape(a.shape)
    starts = policy.problem.starts(
        torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (NEW_STARTS, len(a))))
    )
    return (policy.costs(starts).numpy() / np.einsum("ni,ij,nj->n", starts, p, starts)).max() - 1


def riccati():
    rows = [
        row(name, "most above Riccati's", typed(text), lambda run, own=matrices: excess(run, own), form=".3%")
        for name, (text, matrices) in LINEAR.items()
    ]
    show("Linear-quadratic", HEADERS, rows)


if __name__ == "__main__":
    run_parts(corridor, pendulum, riccati)
