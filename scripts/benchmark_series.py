"""Measure data=series, and print Markdown tables.

The folder holds the published files dataBenchmark.csv, SNLS80mV.csv, WienerHammerBenchmark.csv, exchanger.csv,
dryer.dat, gas_furnace.csv, real_linear_h_1.txt, Theoph.csv and hudson-bay-lynx-hare.csv. Every fit is a command with
the defaults, plus column names. Where there is a test record, nothing is held out of the training record. The test
record is simulated freely from its inputs and its first 50 outputs, or 20 for the small sets, and the rest is scored.

All parts take about 45 minutes on two cores.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import SCRATCH, command, show
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import relode

WARMUP, SHORT_WARMUP, HIGHEST_ORDER = 50, 20, 10
SILVERBOX_TESTS = {
    "multisine": slice(105712, 127400),
    "arrow without extrapolation": slice(100, 32100),
    "arrow": slice(100, 40575),
}
# α, β, γ, δ and the standard error of α, by SciPy's least_squares and solve_ivp.
LOTKA_VOLTERRA = {
    "raw": (0.4812, 0.0248, 0.9260, 0.0275, 0.035),
    "scaled": (0.4823, 0.0248, 0.9177, 0.0273, 0.035),
    "log": (0.5402, 0.0272, 0.7964, 0.0237, 0.060),
}
DOCS = Path(__file__).resolve().parents[1] / "docs" / "series.md"


def by_seed(title: str, seeds: list[int], rows: list[tuple[str, list[float]]]) -> None:
    """Each row is a name, and its value for each seed."""
    table = [[name, *(f"{value:.3g}" for value in (*values, np.median(values)))] for name, values in rows]
    show(title, ["", *(f"seed {seed}" for seed in seeds), "median"], table)


def fit(path: Path | str, *arguments: str) -> dict:
    began = time.perf_counter()
    return command(*arguments, "data=series", f"data.path='{path}'") | {
        "seconds": time.perf_counter() - began
    }


def tested(
    run: dict, step: float, inputs: pd.Series, outputs: pd.Series, warmup: int = WARMUP
) -> tuple[float, float]:
    """The RMSE after the warm-up, and the share of those rows within the 95 % band."""
    times, measured = step * np.arange(len(inputs)), outputs.to_numpy()
    simulation = relode.load(run["folder"]).simulate(times, measured[:warmup], inputs.to_numpy())
    errors = (simulation.outputs[:, 0] - measured)[warmup:]
    return np.mean(errors**2) ** 0.5, np.mean(np.abs(errors) <= 1.96 * simulation.std[warmup:, 0])


def tanks(options: argparse.Namespace) -> None:
    path = options.folder / "dataBenchmark.csv"
    columns = ("data.dt=4", "data.inputs=[uEst]", "data.outputs=[yEst]")
    runs = [fit(path, *columns, "data.test_fraction=0", f"seed={seed}") for seed in options.seeds]
    record = pd.read_csv(path)
    errors, coverage = zip(*(tested(run, 4, record.uVal, record.yVal) for run in runs), strict=True)
    rows = [("test RMSE (V)", errors), ("coverage of the 95 % band", coverage)]
    by_seed("Cascaded Tanks", options.seeds, [*rows, ("seconds", [run["seconds"] for run in runs])])


def silverbox(options: argparse.Namespace) -> None:
    record, step, rows = pd.read_csv(options.folder / "SNLS80mV.csv")[["V1", "V2"]], 1 / 610.35, []
    record[40650:105712].to_csv("silverbox.csv", index=False)
    columns = (f"data.dt={step}", "data.inputs=[V1]", "data.outputs=[V2]")
    runs = [fit("silverbox.csv", *columns, "data.test_fraction=0", f"seed={seed}") for seed in options.seeds]
    for name, part in SILVERBOX_TESTS.items():
        errors, coverage = np.array([tested(run, step, record.V1[part], record.V2[part]) for run in runs]).T
        rows += [(f"{name}: RMSE (mV)", 1000 * errors), (f"{name}: coverage", coverage)]
    by_seed("Silverbox", options.seeds, [*rows, ("seconds", [run["seconds"] for run in runs])])


def wiener_hammerstein(options: argparse.Namespace) -> None:
    record, step = pd.read_csv(options.folder / "WienerHammerBenchmark.csv").iloc[:, :2], 1 / 51200
    record.set_axis(["u", "y"], axis=1)[5200:105200].to_csv("filters.csv", index=False)
    arguments = (
        f"data.dt={step}",
        "data.inputs=[u]",
        "data.test_fraction=0",
        f"model.effort={options.effort}",
    )
    runs = [fit("filters.csv", *arguments, f"seed={seed}") for seed in options.seeds]
    inputs, outputs = (record.iloc[105200:184000, column] for column in range(2))
    errors, coverage = np.array([tested(run, step, inputs, outputs) for run in runs]).T
    rows = [("test RMSE (mV)", 1000 * errors), ("coverage of the 95 % band", coverage)]
    rows += [("validation RMSE (mV)", [1000 * run["val/rmse"] for run in runs])]
    by_seed("Wiener-Hammerstein", options.seeds, [*rows, ("seconds", [run["seconds"] for run in runs])])


def arx_error(train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Of the least-squares ARX model, with the same row's input, whose order simulates the training rows best."""

    def error(weights: np.ndarray, order: int, record: pd.DataFrame) -> float:
        u, y = record.u.to_numpy(), record.y.to_numpy().copy()
        for row in range(SHORT_WARMUP, len(y)):
            y[row] = weights @ np.r_[y[row - order : row], u[row - order : row + 1], 1]
        return float(np.mean((y - record.y.to_numpy())[SHORT_WARMUP:] ** 2) ** 0.5)

    def fitted(order: int) -> tuple[np.ndarray, int]:
        u, y = train.u.to_numpy(), train.y.to_numpy()
        known = [np.r_[y[row - order : row], u[row - order : row + 1], 1] for row in range(order, len(y))]
        return np.linalg.lstsq(known, y[order:])[0], order

    return error(*min(map(fitted, range(1, HIGHEST_ORDER + 1)), key=lambda model: error(*model, train)), test)


def small_sets(options: argparse.Namespace) -> None:
    records = {
        "exchanger": (pd.read_csv(options.folder / "exchanger.csv")[["q", "th"]], 3000),
        "dryer": (pd.read_csv(options.folder / "dryer.dat", sep=r"\s+", header=None), 500),
        "furnace": (pd.read_csv(options.folder / "gas_furnace.csv"), 148),
    }
    rows = []
    for name, (record, count) in records.items():
        train, test = (
            record.set_axis(["u", "y"], axis=1)[part] for part in (slice(count), slice(count, None))
        )
        train.to_csv("small.csv", index=False)
        runs = [
            fit("small.csv", "data.dt=1", "data.inputs=[u]", "data.test_fraction=0", f"seed={x}")
            for x in options.seeds
        ]
        errors, coverage = np.array([tested(run, 1, test.u, test.y, SHORT_WARMUP) for run in runs]).T
        rows += [(f"{name}: RMSE", errors), (f"{name}: over ARX", errors / arx_error(train, test))]
        rows += [(f"{name}: coverage", coverage), (f"{name}: seconds", [run["seconds"] for run in runs])]
    by_seed("Small measured sets", options.seeds, rows)


def against_baselines(title: str, seeds: list[int], path: Path, *columns: str) -> None:
    runs = [fit(path, *columns, f"seed={seed}") for seed in seeds]
    ratios = {
        name: [run["test/rmse"] / run[f"test/{name}_rmse"] for run in runs] for name in ("constant", "linear")
    }
    rows = [
        ("test RMSE", [run["test/rmse"] for run in runs]),
        ("over a constant's", ratios["constant"]),
        ("over a linear ODE's", ratios["linear"]),
        ("coverage of the 95 % band", [run["test/coverage"] for run in runs]),
    ]
    by_seed(title, seeds, rows)


def oscillator(options: argparse.Namespace) -> None:
    title, path = (
        "The air-track oscillator from x alone: the last 20 %",
        options.folder / "real_linear_h_1.txt",
    )
    against_baselines(title, options.seeds, path, "data.time=1", "data.outputs=[x]")


def theophylline(options: argparse.Namespace) -> None:
    title = "Theophylline: the last two subjects, from their first row and dose"
    columns = ("data.time=Time", "data.group=Subject", "data.inputs=[Dose]", "data.outputs=[conc]")
    against_baselines(title, options.seeds, options.folder / "Theoph.csv", *columns)


def pelts(options: argparse.Namespace) -> None:
    """The equations and the config are those of the docs."""
    for block in DOCS.read_text().split("```")[1::2]:
        heading, _, text = block.partition("\n")
        if "title=" in heading:
            path = Path(heading.split('"')[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    columns = ("data.time=Year", "data.outputs=[Hare,Lynx]", "data.test_fraction=0")
    keys = [*(f"parameters/{name}" for name in ("alpha", "beta", "gamma", "delta")), "standard_error/alpha"]
    path, rows = options.folder / "hudson-bay-lynx-hare.csv", []
    for residuals, expected in LOTKA_VOLTERRA.items():
        run = fit(path, "--config-dir=own", *columns, "field=predation", f"data.residuals={residuals}")
        rows.append([residuals, *(f"{run[key]:.4f} ({x:g})" for key, x in zip(keys, expected, strict=True))])
    headers = ["data.residuals", "α", "β", "γ", "δ", "standard error of α"]
    show("Lotka–Volterra on the pelts (SciPy's values in brackets)", headers, rows)


def collapse(options: argparse.Namespace) -> None:
    times = np.linspace(0, 8 * np.pi, 101)
    pd.DataFrame({"t": times, "x": np.cos(times)}).to_csv("cosine.csv", index=False)
    times, matrix = np.linspace(0, 5, 100), np.array([[-0.1, 2], [-2, -0.1]])
    x, y = solve_ivp(lambda t, u: u**3 @ matrix, (0, 5), [2, 0], t_eval=times, rtol=1e-10, atol=1e-12).y
    pd.DataFrame({"t": times, "x": x, "y": y}).to_csv("spiral.csv", index=False)
    rows = []
    for name in ("cosine", "spiral"):
        runs = [fit(f"{name}.csv", "data.time=t", f"seed={seed}") for seed in range(options.tries)]
        ratios = [run.get("test/rmse", np.inf) / run["test/constant_rmse"] for run in runs]
        fitted = f"{sum(ratio < 0.1 for ratio in ratios)} of {len(runs)}"
        rows.append([name, f"{np.median(ratios):.2g}", f"{max(ratios):.2g}", fitted])
    title = f"Held-out error over a constant's, on {options.tries} seeds"
    show(title, ["", "median", "worst", "under 0.1"], rows)


def whole_run(frame: pd.DataFrame, *arguments: str) -> list[str]:
    """The seconds, peak memory and test error of a process of its own, from reading the file to the last figure."""
    frame.to_csv("large.csv", index=False)
    folder, began = tempfile.mkdtemp(dir="."), time.perf_counter()
    words = [sys.executable, "-m", "relode", "data=series", "data.path=large.csv", *arguments]
    process = subprocess.Popen([*words, f"hydra.run.dir={folder}"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"relode failed on a table of shape {frame.shape}")
    seconds, metrics = time.perf_counter() - began, json.loads(Path(folder, "metrics.json").read_text())
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return [f"{seconds:.0f}", f"{gigabytes:.2f}", f"{metrics['test/rmse']:.4f}"]


def duffing(inputs: np.ndarray) -> np.ndarray:
    """The position and the speed under this force, at steps of 0.3."""
    states, position, speed = [], 0.0, 0.0
    for force in inputs.tolist():
        states.append((position, speed))
        for _ in range(4):
            speed += 0.075 * (force - 0.4 * speed - position - position**3)
            position += 0.075 * speed
    return np.array(states)


def scaling(options: argparse.Namespace) -> None:
    rng, rows = np.random.default_rng(0), []

    def driven(count: int) -> tuple[np.ndarray, np.ndarray]:
        force = lfilter([0.3], [1, -0.8], rng.normal(size=count))
        return force, duffing(force)

    def add(name: str, inputs: dict[str, np.ndarray], exact: np.ndarray) -> None:
        frame = pd.DataFrame(exact + 0.005 * rng.normal(size=exact.shape)).add_prefix("y")
        columns = ("data.dt=0.3", f"data.inputs=[{','.join(inputs)}]")
        rows.append([name, *whole_run(pd.DataFrame(inputs).join(frame), *columns)])

    for count in (options.rows // 16, options.rows):
        force, states = driven(count)
        add(f"{count:,} rows of its position", {"u": force}, states[:, :1])
    (first, one), (second, other) = driven(100_000), driven(100_000)
    mixed = np.c_[one, other] @ rng.normal(size=(4, 6))
    add(
        "100,000 × 8: two inputs, and six mixtures of two oscillators' states",
        {"u": first, "v": second},
        mixed,
    )
    force, states = driven(1000)
    add(
        "1,000 × 500: one input, and 499 mixtures of the states",
        {"u": force},
        states @ rng.normal(size=(2, 499)),
    )
    idle = {f"u{index}": lfilter([0.3], [1, -0.8], rng.normal(size=1000)) for index in range(498)}
    add("1,000 × 500: 499 inputs of which one acts, and the position", idle | {"u": force}, states[:, :1])
    show(
        "A driven Duffing oscillator with noise of 0.005",
        ["", "seconds", "peak memory (GB)", "test RMSE"],
        rows,
    )


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (
            tanks,
            silverbox,
            wiener_hammerstein,
            small_sets,
            oscillator,
            theophylline,
            pelts,
            collapse,
            scaling,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve(), help="of the published files")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--effort", type=float, default=1, help="of the part 'wiener_hammerstein'")
    parser.add_argument("--tries", type=int, default=10, help="seeds of the part 'collapse'")
    parser.add_argument("--rows", type=int, default=1_000_000, help="the largest size of the part 'scaling'")
    chosen = parser.parse_args()
    with contextlib.chdir(SCRATCH):
        for name in chosen.parts:
            parts[name](chosen)
