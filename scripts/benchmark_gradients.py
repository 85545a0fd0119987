"""Measure the gradient test and the adjoint study against their targets, and print Markdown tables.

Takes about ten minutes on one core. Name parts to run only those: orders, verdicts, study.
The memory and time of gradient=checkpoint are measured by `benchmark_kernels.py checkpoint`.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from tabulate import tabulate

from relode.cli import main

SEEDS = range(5)
FLAWS = ("zero", "doubled", "negated", "missing", "small tensor")
ARMS = {"direct": "RK4, direct", "tight": "adjoint, 1e-7 / 1e-9", "loose": "adjoint, 1e-2 / 1e-2"}
# For each arm: Onken and Ruthotto (2020), arXiv:2005.13420.
PUBLISHED = {
    "order": ("2", "2", "1"),
    "last_remainder": ("1.3e-7", "1.3e-7", "2.2e-5"),
    "best_loss": ("0.334", "1.405", None),
    "seconds_per_step": ("0.31", "1.82", None),
}


def show(title: str, headers: list[str], rows: list[list]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)


def command(*arguments: str) -> tuple[dict, Path]:
    folder = Path(tempfile.mkdtemp(dir="."))
    with contextlib.redirect_stdout(io.StringIO()):
        if main([*arguments, f"hydra.run.dir={folder}"]):
            sys.exit(f"relode {' '.join(arguments)} failed")
    return json.loads((folder / "metrics.json").read_text()), folder


def gradcheck(*arguments: str) -> dict:
    return command("action=gradcheck", *arguments)[0]


def passes(tests: list[dict]) -> str:
    return f"{sum(test['gradcheck/passed'] for test in tests)} of {len(tests)}"


def span(tests: list[dict], key: str, form: str) -> str:
    values = [test[f"gradcheck/{key}"] for test in tests]
    return f"{min(values):{form}} to {max(values):{form}}"


def orders() -> None:
    adjoint = ("solver=dopri5", "gradient=adjoint")
    cases = [
        (("solver=rk4", "gradient=direct"), "order 2 ± 0.1"),
        ((*adjoint, "solver.rtol=1e-7", "solver.atol=1e-9"), "order 2 ± 0.1"),
        ((*adjoint, "solver.rtol=1e-2", "solver.atol=1e-2"), "fails"),
    ]
    rows = []
    for title, (choices, target) in zip(ARMS.values(), cases, strict=True):
        tests = [gradcheck("data=cubic", *choices, f"seed={seed}") for seed in SEEDS]
        spans = span(tests, "order", ".2f"), span(tests, "relative_error", ".0e")
        rows.append([title, target, *spans, passes(tests)])
    headers = ["gradient", "target", "order", "relative error", "passed"]
    show("The gradient test on data=cubic, seeds 0 to 4", headers, rows)


def _at_start_and_trained(training: tuple[str, ...], flaws: tuple[str, ...] = ("",)) -> list[list[str]]:
    """For each flaw, how many tests pass before and after training."""
    folders = [command(*training, f"seed={seed}")[1] for seed in SEEDS]
    untrained = [word for word in training if not word.startswith(("trainer.max_steps", "optimizer"))]
    rows = []
    for flaw in flaws:
        with mock.patch.dict(os.environ, FLAW=flaw):
            before = [gradcheck(*untrained, f"seed={seed}") for seed in SEEDS]
            after = [gradcheck(f"run={folder}", "trust=true") for folder in folders]
        rows.append([passes(before), passes(after)])
    return rows


def verdicts() -> None:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "gradcheck"))
    own = ("data.points=60", "solver.steps=2", "+field._target_=flawed.Field", "model.decay=0")
    right, *wrong = _at_start_and_trained(own, ("", *FLAWS))
    rows = [[f"wrong: {flaw}", "none", *row] for flaw, row in zip(FLAWS, wrong, strict=True)]
    rows.append(["right: the same field", "all", *right])
    cases = {
        "ReLU": ("data.points=200", "field.activation=relu"),
        "dopri5 at 1e-2": ("data=cubic", "solver=dopri5", "solver.rtol=1e-2", "solver.atol=1e-2",
                           "trainer.max_steps=40"),
        "float32": ("data=cubic", "trainer.precision=32"),
        "width3": ("model=width3",),
    }  # fmt: skip
    rows += [[f"right: {name}", "all", *_at_start_and_trained(x)[0]] for name, x in cases.items()]
    show("Gradient tests that pass, seeds 0 to 4", ["gradient", "target", "at the start", "trained"], rows)


def study() -> None:
    metrics, _ = command("experiment=adjoint_study")
    measures = {
        "order": ("Order of E₁", ".2f"),
        "last_remainder": ("E₁ at h = 2⁻²⁰", ".1e"),
        "relative_error": ("Relative error of the gradient", ".0e"),
        "steps": ("Iterations", "d"),
        "best_loss": ("Best loss", ".3g"),
        "final_loss": ("Last loss", ".3g"),
        "evaluations_per_step": ("Evaluations an iteration", ",.0f"),
        "seconds_per_step": ("Seconds an iteration", ".2g"),
    }
    rows = []
    for key, (name, form) in measures.items():
        published = (f" ({text})" if text else "" for text in PUBLISHED.get(key, [None] * len(ARMS)))
        ours = (format(metrics[f"{arm}/{key}"], form) for arm in ARMS)
        rows.append([name, *map(str.__add__, ours, published)])
    plain, _ = command("experiment=adjoint_study", "backend=torch", "trainer.max_steps=30")
    rows.append(["The same with backend=torch", f"{plain['direct/seconds_per_step']:.2g}", "", ""])
    show("The adjoint study, seed 0 (published figures in brackets)", ["", *ARMS.values()], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (orders, verdicts, study)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in sys.argv[1:] or parts:
            parts[name]()
