"""Typed equations: accuracy, guesses that are far off, speed, likelihoods, a stiff system, coverage, and many records.

python scripts/benchmark_equations.py [references] [guesses] [likelihoods] [robertson] [coverage] [noises] [records]
    [algebra]

The first three parts read the published files from the folder that RELODE_DATA names.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from equation_problems import DRUG, LIKELIHOODS, PROBLEMS
from scipy.integrate import solve_ivp
from scipy.signal import lfilter
from tabulate import tabulate

import relode
from relode.optim.least_squares.blocks import Normal, bounded_step
from relode.optim.least_squares.shooting.schur import Bordered

DATA = Path(os.environ.get("RELODE_DATA", "."))
ROBERTSON = """A' = -k1 * A + k3 * B * C
B' = k1 * A - k2 * B^2 - k3 * B * C
C' = k2 * B^2
A(0) = 1; B(0) = 0; C(0) = 0
k1 ~ {} in [0, inf]; k2 ~ {} in [0, inf]; k3 ~ {} in [0, inf]"""


def timed(work: Callable[[], Any], repeats: int = 5) -> tuple[float, Any]:
    """The median time, after one call to warm up."""
    result, seconds = work(), []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return float(np.median(seconds)), result


def references() -> None:
    rows = []
    for name, problem in PROBLEMS.items():
        frame = problem.frame(DATA)
        fit = partial(relode.fit, frame, equations=problem.equations(), residuals="raw", **problem.keywords)
        ours, result = timed(fit)
        theirs, (squares, _, errors) = timed(partial(problem.by_scipy, frame))
        gap = np.abs(result.parameters.standard_error / errors - 1).max()
        rows.append([name, result.metrics["train/sum_of_squares"], squares, gap, ours, theirs])
    headings = [
        "",
        "sum of squares",
        "SciPy's",
        "largest gap in errors",
        "fit (s)",
        "SciPy (s)",
    ]
    print(tabulate(rows, headings, floatfmt=["", ".7g", ".7g", ".1e", ".3f", ".3f"]))


def guesses() -> None:
    for name, problem in PROBLEMS.items():
        frame, rng = problem.frame(DATA), np.random.default_rng(0)
        drawn = [problem.truth * 10 ** rng.uniform(-1, 1, len(problem.truth)) for _ in range(20)]
        fit = partial(relode.fit, frame, residuals="raw", progress=False, **problem.keywords)
        best, *found = (
            fit(equations=problem.equations(x)).metrics["train/sum_of_squares"] for x in (None, *drawn)
        )
        print(f"{name}: {sum(abs(own / best - 1) < 1e-4 for own in found)} of 20 guesses reach the optimum")


def likelihoods() -> None:
    for name, problem in LIKELIHOODS.items():
        gaps, seconds = [], []
        for seed in range(-1, 10):  # The first warms up.
            factors = 10.0 ** np.random.default_rng(abs(seed)).choice([-1, 1], len(problem.best))
            text, began = (
                problem.equations((factors * [*problem.best.values()]).clip(1e-10)),
                time.perf_counter(),
            )
            result = relode.fit(DATA / problem.file, equations=text, progress=False, **problem.keywords)
            gaps.append(abs(result.metrics["train/nll"] - problem.nll))
            seconds.append(time.perf_counter() - began)
        print(
            f"{name}: {sum(gap < 0.05 for gap in gaps[1:])} of 10 guesses ten times off end within 0.05 of "
            f"{problem.nll}, in a median of {np.median(seconds[1:]):.2f} s and at most {max(seconds[1:]):.2f} s"
        )


def robertson() -> None:
    truth, times = np.array([0.04, 3e7, 1e4]), np.geomspace(1e-5, 1e5, 40)

    def slope(t: float, y: np.ndarray) -> list[float]:
        first, second = truth[0] * y[0] - truth[2] * y[1] * y[2], truth[1] * y[1] ** 2
        return [-first, first - second, second]

    exact = solve_ivp(slope, (0, 1e5), [1, 0, 0], "Radau", times, rtol=1e-10, atol=1e-20).y.T
    errors, seconds = [], []
    for seed, signs in enumerate(np.ndindex(2, 2, 2)):
        noisy = exact * (1 + 0.01 * np.random.default_rng(seed).normal(size=exact.shape))
        frame = pd.DataFrame(noisy, columns=list("ABC")).assign(t=times)
        text = ROBERTSON.format(*truth * 10.0 ** (2 * np.array(signs) - 1))
        took, table = timed(
            lambda frame=frame, text=text: relode.fit(frame, time="t", equations=text).parameters, 1
        )
        errors.append(np.abs(table.estimate / truth - 1).max())
        seconds.append(took)
    print(
        f"Robertson, all 8 guesses ten times off: rates within {max(errors):.1%}, in at most {max(seconds):.2f} s"
    )


def coverage() -> None:
    text, truth = "x' = a - k * x\na ~ 1\nk ~ 1 in [0, inf]", {"a": 2.0, "k": 0.5, "x(start)": 1.0}
    for rows in (40, 200):
        times = np.linspace(0, 10, rows)
        for correlation in (0.0, 0.8):
            covered, flagged = [], 0
            for seed in range(200):
                white = np.random.default_rng(seed).normal(size=rows + 100)
                noise = lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], white)[100:]
                frame = pd.DataFrame({"t": times, "x": 4 - 3 * np.exp(-times / 2) + 0.1 * noise})
                table = relode.fit(frame, time="t", equations=text).parameters
                covered.append(
                    [table.low[name] <= value <= table.high[name] for name, value in truth.items()]
                )
                flagged += "robust_error" in table
            shares = ", ".join(f"{share:.1%}" for share in np.mean(covered, 0))
            print(
                f"{rows} rows, AR(1) of {correlation}: the intervals cover {shares}; {flagged} of 200 widened"
            )


def noises() -> None:
    """A decay of the rate 0.4 from 50. The subjects' rates scatter about that, and all else is shared."""
    times, decay = np.linspace(0, 10, 30), "x' = -k * x; x(0) = a; k ~ 1 in [0, inf]; a ~ 20 in [0, inf]; "
    curve = 50 * np.exp(-0.4 * times)

    def censored(rng: np.random.Generator) -> dict[str, Any]:
        values = curve + rng.normal(0, 2, len(times))
        return {"x": [f"{value}" if value > 1.9 else "<1.9" for value in values]}

    def subjects(rng: np.random.Generator) -> dict[str, Any]:
        values = 50 * np.exp(-np.outer(rng.normal(0.4, 0.04, 15), times[::4])) + rng.normal(0, 1, (15, 8))
        return {"id": np.arange(15).repeat(8), "t": np.tile(times[::4], 15), "x": values.ravel()}

    kinds: dict[str, tuple[str, Callable[[np.random.Generator], dict[str, Any]]]] = {
        "proportional noise": (
            "x ~ normal(b * x); b ~ 0.3",
            lambda rng: {"x": curve * rng.normal(1, 0.15, 30)},
        ),
        "Poisson counts": ("x ~ poisson()", lambda rng: {"x": rng.poisson(curve)}),
        "overdispersed counts": (
            "x ~ negative_binomial(size); size ~ 3 in [0, inf]",
            lambda rng: {"x": rng.negative_binomial(5, 5 / (5 + curve))},
        ),
        "censored cells": ("", censored),
        "subjects that differ": ("", subjects),
    }
    for name, (lines, draw) in kinds.items():
        covered, limits, dropped = [], [], 0
        for seed in range(200):
            frame = pd.DataFrame({"t": times} | draw(np.random.default_rng(seed)))
            result = relode.fit(
                frame, time="t", group="id" if "id" in frame else None, equations=decay + lines
            )
            table = result.parameters
            covered.append([table.low[x] <= truth <= table.high[x] for x, truth in (("k", 0.4), ("a", 50))])
            limits.append(frame.x.astype(str).str.startswith("<").mean())
            dropped += "wild" in " ".join(result.notes)
        shares = " and ".join(f"{share:.1%}" for share in np.mean(covered, 0))
        print(
            f"{name}: the intervals cover {shares}; {np.mean(limits):.0%} censored; {dropped} fits lose a row"
        )


def records() -> None:
    for shared in ("ka ~ 1 in [0, inf] per record", "ka ~ 1 in [0, inf]"):
        text = f"{DRUG}\n{shared}\nke ~ 0.1 in [0, inf] per record\nV ~ 0.5 in [0, inf] per record"
        for count in (100, 1000):
            rng = np.random.default_rng(0)
            times = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24]) * rng.uniform(0.9, 1.1, (count, 10))
            ke, volume = (x * rng.lognormal(0, 0.2, (count, 1)) for x in (0.08, 0.5))
            level = 4 / volume * 1.5 / (1.5 - ke) * (np.exp(-ke * times) - np.exp(-1.5 * times))
            columns = {"id": np.arange(count).repeat(10), "t": times.ravel(), "Dose": 4}
            frame = pd.DataFrame(columns | {"conc": (level + rng.normal(0, 0.3, level.shape)).ravel()})
            fit = partial(relode.fit, frame, time="t", group="id", equations=text, progress=False)
            seconds = []
            for threads in (1, 2):
                torch.set_num_threads(threads)
                seconds.append(timed(fit, 1)[0])
            print(
                f"{count} records, {shared}: {seconds[0]:.2f} s on one thread, and {seconds[1]:.2f} s on two"
            )


def algebra() -> None:
    """One damped step for each of 192 starts with 4 unknowns, as in a search of 12 subjects, by either solver."""
    jacobians = np.random.default_rng(0).normal(size=(192, 1, 11, 4))
    gradients, room = jacobians.sum(2), np.full((192, 1, 4), np.inf)

    def together() -> None:
        normal = Normal(np.ones(192), np.ones(192), gradients, jacobians.swapaxes(2, 3) @ jacobians)
        bounded_step(normal, 0, np.ones(192), -room, room)

    def in_turn() -> None:
        for jacobian, gradient in zip(jacobians, gradients, strict=True):
            system = Bordered(windows=1, width=1, weights=3)
            system.add_rows(slice(None), jacobian)
            system.factorise(system.finish(np.ones(3, bool))).solve(gradient[0])

    blocks, banded = (1e3 * timed(work, 20)[0] for work in (together, in_turn))
    print(
        f"192 small problems: {blocks:.2f} ms side by side, and {banded:.1f} ms by the black box's banded solver"
    )


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (references, guesses, likelihoods, robertson, coverage, noises, records, algebra)
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
