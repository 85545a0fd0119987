"""Fit each system of the corpus with the defaults, simulate its second record, and print Markdown tables.

The second record is simulated freely after its warm-up, and scored against the truth without noise; chaos in stretches of
one Lyapunov time. The band's coverage is that of the noisy readings. The held-out half is for a final score alone.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from corpus import DEVELOPMENT, HELD_OUT, System, record
from tabulate import tabulate

import relode

GOOD = 0.2  # of a constant's error


def stretches(system: System, second: pd.DataFrame) -> list[pd.DataFrame]:
    if system.lyapunov_time is None:
        return [second]
    rows = system.warmup + round(system.lyapunov_time / system.dt)
    return [second[first : first + rows] for first in range(0, len(second) - rows, rows)][:10]


def simulated(model, system: System, piece: pd.DataFrame) -> np.ndarray:
    """The outputs and their deviations after the warm-up. A simulation that is refused is infinitely wrong."""
    try:
        simulation = model.simulate(piece.t, piece[system.outputs][: system.warmup], piece[system.inputs])
    except relode.SolveError:
        warnings.warn("The simulation runs away.", stacklevel=1)
        return np.full((2, len(piece) - system.warmup, len(system.seen)), np.inf)
    return np.array([simulation.outputs, simulation.std])[:, system.warmup :]


def is_true(verdict: str, constant: float, linear: float) -> bool:
    """Whether the second record bears the verdict out. Each claim may be off by a factor of two."""
    if (
        "too little data" in verdict
        or "not to be trusted" in verdict
        or "no better than a constant" in verdict
    ):
        return constant > GOOD / 2
    if "better than a constant and a linear ODE" in verdict:
        return constant < 1 and linear < 1
    return constant < 1 and linear > 0.5


def score(system: System, **keywords) -> dict:
    first, pieces = record(system, False), stretches(system, record(system, True))
    columns = {"time": "t", "outputs": system.outputs, "inputs": system.inputs or None}
    fit, began = partial(relode.fit, first, progress=False, **columns), time.perf_counter()
    result = fit(**keywords)
    seconds, true = time.perf_counter() - began, [f"true_{name}" for name in system.outputs]
    later = pd.concat(piece[system.warmup :] for piece in pieces)

    def error(outputs: np.ndarray) -> float:
        return float(np.mean(((outputs - later[true].to_numpy()) / first[true].std().to_numpy()) ** 2)) ** 0.5

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs, std = np.concatenate([simulated(result.model, system, piece) for piece in pieces], axis=1)
        warns, linear = bool(caught), fit(hidden=[], ensemble=1).model
        baseline = np.concatenate([simulated(linear, system, piece)[0] for piece in pieces])
    misses, constant = (
        np.abs(outputs - later[system.outputs].to_numpy()),
        error(first[true].mean().to_numpy()),
    )
    # A linear model that does worse than a constant must not flatter the fit.
    ratios = {
        "constant": error(outputs) / constant,
        "linear": error(outputs) / min(error(baseline), constant),
    }
    return {
        "system": system.name,
        "rows": system.rows,
        **ratios,
        "coverage": np.mean((misses <= 1.96 * std)[~np.isnan(misses)]) * np.isfinite(std).all(),
        "warns": warns,
        "verdict is true": is_true(result.verdict, **ratios),
        "seconds": seconds,
        "is_linear": system.is_linear,
    }


def summary(table: pd.DataFrame) -> list[list[str]]:
    def count(flags: pd.Series) -> str:
        return f"{flags.sum()} of {len(flags)}"

    seconds = table.seconds[table.rows <= 1000]
    return [
        ["Median error over a constant's", f"{table.constant.median():.3f}"],
        ["Worse than a constant, with no warning", count((table.constant > 1) & ~table.warns)],
        ["Good simulations that warn", count(table.warns[table.constant < GOOD])],
        [
            "Nonlinear systems with under half the linear model's error",
            count(table.linear[~table.is_linear] < 0.5),
        ],
        ["Worse than 1.2 times the linear model's error", count(table.linear > 1.2)],
        ["Median coverage of the 95 % band", f"{table.coverage.median():.3f}"],
        ["Coverage under 0.7, with no warning", count((table.coverage < 0.7) & ~table.warns)],
        ["True verdicts", count(table["verdict is true"])],
        ["Seconds up to 1,000 rows: median, and most", f"{seconds.median():.1f}, {seconds.max():.1f}"],
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("half", choices=["development", "held-out"])
    parser.add_argument("names", nargs="*", help="only the systems whose names hold one of these")
    parser.add_argument("--saturation", action=argparse.BooleanOptionalAction)
    options = parser.parse_args()
    systems = DEVELOPMENT if options.half == "development" else HELD_OUT
    systems = [own for own in systems if any(name in own.name for name in options.names or [""])]
    # The first fit loads the kernels.
    relode.fit(record(DEVELOPMENT[0], False)[:60], time="t", outputs="y0", progress=False)
    table = pd.DataFrame([score(system, saturation=options.saturation) for system in systems])
    print(tabulate(table.drop(columns="is_linear"), "keys", "github", floatfmt=".3f", showindex=False))
    print(f"\n{tabulate(summary(table), ['', options.half], 'github')}")
