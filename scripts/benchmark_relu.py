"""Measure the constructed and the trained ReLU nets against their targets, and print Markdown tables.

Takes about three minutes on one core. Name parts to run only those: squares, polynomials, analytic, training.
"""

import math
import time

import numpy as np
import torch
from harness import command, run_parts, show

import relode
from relode.relu.measure import measure
from relode.relu.polynomial import approximate

SEEDS = range(5)
ANALYTIC = [("exp", (-1, 2), 1e-10), ("sin", (-math.pi, math.pi), 1e-10), ("runge", (-1, 1), 1e-6)]


def squares() -> None:
    errors = {n: measure(relode.square_net(n), "square", (0, 1)).max_error for n in range(1, 21)}
    ratios = {n: error * 4.0 ** (n + 1) for n, error in errors.items()}
    rows = [[n, f"{errors[n]:.4e}", f"{ratios[n]:.4f}"] for n in (1, 4, 8, 12, 16, 20)]
    rows.append(["1 to 20", "", f"{min(ratios.values()):.4f} to {max(ratios.values()):.4f}"])
    show("The hand-set square (target: within 1 %)", ["depth n", "largest error", "over 4⁻⁽ⁿ⁺¹⁾"], rows)


def polynomials() -> None:
    rng, rows = np.random.default_rng(0), []
    for degrees in ((0, 1), (2, 6), (7, 12)):
        shares = []
        for _ in range(30):
            terms, lower = rng.normal(size=rng.integers(degrees[0], degrees[1] + 1) + 1), rng.uniform(-2, 1)
            interval = (lower, lower + rng.uniform(0.1, 3))
            tolerance = np.polyval(np.abs(terms[::-1]), np.abs(interval).max()) * 10 ** rng.uniform(-10, -1)
            net, report = approximate(terms, interval, tolerance)
            error = measure(net, terms, interval).max_error
            shares.append((error / report.bound, report.bound / tolerance, report.width))
        worst = np.max(shares, axis=0)
        rows.append(["{} to {}".format(*degrees), f"{worst[0]:.2f}", f"{worst[1]:.2g}", int(worst[2])])
    title = "The worst of 30 random polynomials, intervals and tolerances (target: both ratios at most 1)"
    show(title, ["degree", "error / bound", "bound / tolerance", "width"], rows)


def analytic() -> None:
    rows = []
    for name, interval, tolerance in ANALYTIC:
        began = time.perf_counter()
        net, report = approximate(name, interval, tolerance)
        seconds, error = time.perf_counter() - began, measure(net, name, interval).max_error
        errors = (f"{value:.1e}" for value in (tolerance, report.proven, report.estimated, error))
        sizes = (report.degree, report.width, report.depth, report.nonzero_weights)
        rows.append(["{} on [{:.3g}, {:.3g}]".format(name, *interval), *errors, *sizes, f"{seconds:.2f}"])
    headers = ["function", "tolerance", "proven", "estimated", "measured", "degree", "width", "depth"]
    title = "Analytic functions (target: width at most 12, built in about a second)"
    show(title, [*headers, "non-zero weights", "seconds"], rows)
    tolerances = [10.0**-digits for digits in range(2, 12, 2)]
    depths = [approximate([1] * 7, (-1, 1), tolerance)[1].depth for tolerance in tolerances]
    title = "Depth for 1 + x + … + x⁶ on [−1, 1] (target: linear in log 1/tolerance)"
    show(title, ["tolerance", *(f"{tolerance:.0e}" for tolerance in tolerances)], [["depth", *depths]])


def training() -> None:
    rows = []
    for depth in range(4, 9):
        row: list = [depth]
        for loss, key in (("mse", "rmse"), ("max", "max_error")):
            choices = ("model=width3", f"model.depth={depth}", f"model.loss={loss}")
            runs = [command(*choices, f"seed={seed}") for seed in SEEDS]
            row.append(f"{max(run[f'test/{key}'] / run[f'hand_set/{key}'] for run in runs):.3f}")
            row.append(f"{np.median([run['fit_seconds'] for run in runs]):.1f}")
        rows.append(row)
    headers = [
        "depth",
        "RMS error (target 0.45)",
        "seconds",
        "largest, model.loss=max (target 0.55)",
        "seconds",
    ]
    show("Trained on x², as a share of the hand-set net's error: the worst of seeds 0 to 4", headers, rows)
    runs = [command("model=width3", "model.depth=5", "data.function=cube", f"seed={seed}") for seed in SEEDS]
    errors, dead = [run["test/mse"] for run in runs], sum(run["net/dead_units"] for run in runs)
    title = "Trained on x³ at depth 5, seeds 0 to 4 (target: a median of at most 2e-7, and no dead net)"
    show(
        title,
        ["median MSE", "worst MSE", "dead units"],
        [[f"{np.median(errors):.1e}", f"{max(errors):.1e}", dead]],
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_parts(squares, polynomials, analytic, training)
