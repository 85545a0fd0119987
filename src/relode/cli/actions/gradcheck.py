"""action=gradcheck: test the training gradient, and compare the gradient modes."""

import math
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from relode import limits
from relode.cli.config.settings import Settings
from relode.cli.tasks import make_task
from relode.cli.training import make_loggers
from relode.data.files import write_table
from relode.errors import InputError, RelodeError
from relode.figures.style import save_figure
from relode.figures.taylor import taylor_panels
from relode.models.checkpoints import read_model, versions
from relode.optim.taylor import Taylor
from relode.training.gradients.check import Check, GradientTest
from relode.training.gradients.costs import Cost, cost_of
from relode.training.gradients.flat_loss import FlatLoss
from relode.training.gradients.verdict import verdict
from relode.training.loggers import log_image
from relode.training.signals import Signals
from relode.training.task import Task


def gradcheck(settings: Settings, folder: Path, signals: Signals, metrics: dict[str, Any]) -> list[str]:
    metrics |= {f"versions/{name}": version for name, version in versions().items()}
    task, mode = _task(settings), settings.gradient.kind
    metrics["data/hash"] = task.data_hash
    flat = FlatLoss(task.objective(), task.model.integrator)
    precise = flat if flat.dtype == torch.float64 else _in_float64(flat, settings)
    flat.freeze(flat.start)
    costs = _costs(flat, mode, task.notes)
    test = GradientTest(flat, precise, mode, settings.seed, "direct" if "direct" in costs else "checkpoint")
    first, check = test.checks()
    taylor = test.taylor(check)
    modes = _modes(flat, check, costs)
    metrics |= {
        "backend": costs[mode].backend if mode in costs else "torch",
        "gradcheck/offset": check.offset,
        "gradcheck/loss": precise.loss(check.point),
        "gradcheck/gradient_norm": check.exact.norm().item(),
        "gradcheck/order": taylor.order,
        "gradcheck/relative_error": check.error(check.tested),
        "gradcheck/passed": check.passed,
        "gradcheck/verdict": verdict(first, check, taylor, flat, mode),
    }
    metrics |= {f"modes/{name}/{key}": x for name, row in modes.items() for key, x in row.items()}
    write_table(folder / "taylor.csv", {"h": taylor.steps, "E0": taylor.change, "E1": taylor.remainder})
    title = f"gradient={mode}: {'passed' if check.passed else 'failed'}"
    image = save_figure(folder, "taylor", taylor_panels({title: taylor}))
    for logger in make_loggers(settings, folder):
        logger.log_metrics({key: x for key, x in metrics.items() if isinstance(x, int | float)}, 0)
        log_image(logger, "taylor", image, 0)
        logger.finalize("success")
    _show(taylor, modes)
    if precise is not flat:
        task.notes.append("The float32 gradient was held against the same loss in float64.")
    if (levels := settings.model.levels or 1) > 1 and not settings.run and not settings.study:
        task.notes.append(f"The loss is that of the coarsest of {levels} levels, on which training starts.")
    if (count := flat.objective.batches) > 1:
        task.notes.append(f"The loss is that of the first of {count} minibatches.")
    return task.notes


def _task(settings: Settings) -> Task:
    if not settings.run:
        return make_task(settings)
    model = read_model(settings.run, settings.trust)[0]
    task = make_task(settings, model.spec())
    task.restore(model)
    return task


def _in_float64(flat: FlatLoss, settings: Settings) -> FlatLoss:
    """Finite differences need more digits than float32 has."""
    torch.set_default_dtype(torch.float64)
    try:
        task = _task(settings)
        precise = FlatLoss(task.objective(), task.model.integrator)
        precise.objective.load_state_dict(flat.objective.state_dict())
        precise.freeze(flat.start)
    except RuntimeError as error:
        if isinstance(error, RelodeError):
            raise
        raise InputError(
            f"The gradient test needs the loss in float64 too, where it fails: {' '.join(str(error).split())[:200]}. "
            "Let the field follow its input's dtype."
        ) from None
    finally:
        torch.set_default_dtype(flat.dtype)
    return precise


def _costs(flat: FlatLoss, chosen: str, notes: list[str]) -> dict[str, Cost]:
    """Of each mode that works and fits in memory. The leanest go first."""
    costs: dict[str, Cost] = {}
    for mode in ("checkpoint", "adjoint", "direct") if flat.solves else ("direct",):
        lean = costs.get("checkpoint") if mode == "direct" != chosen else None
        # Checkpoints keep about 2√n states where backpropagation keeps n.
        if lean and lean.peak_bytes * math.sqrt(lean.forward_evaluations) / 2 > 8 * limits.ACTIVATIONS:
            notes.append("gradient=direct was left out: it would need more than 8 GiB of memory.")
            continue
        try:
            costs[mode] = cost_of(flat, mode)
        except RelodeError as error:
            if mode == "direct":
                raise
            notes.append(f"gradient={mode} gives no gradient here. {error}")
    return dict(reversed(costs.items()))


def _modes(flat: FlatLoss, check: Check, costs: dict[str, Cost]) -> dict[str, dict[str, Any]]:
    rows = {}
    for mode, cost in costs.items():
        try:
            error = check.error(flat.gradient(check.point, gradient=mode))
        except RelodeError:
            error = math.nan
        rows[mode] = {"relative_error": error, **cost._asdict()}
    return rows


def _show(taylor: Taylor, modes: dict[str, dict[str, Any]]) -> None:
    marks = ["order fitted here" * (index in taylor.fitted) for index in range(len(taylor.steps))]
    rows = zip(taylor.steps, taylor.change, taylor.remainder, marks, strict=True)
    print("", tabulate(rows, ["h", "E0", "E1", ""], floatfmt=".3e"), sep="\n")
    lines = [
        [mode, error, 1e3 * seconds, forward, backward, peak / 1e6, backend]
        for mode, row in modes.items()
        for error, seconds, forward, backward, peak, backend in [row.values()]
    ]
    headers = [
        "gradient",
        "relative error",
        "time (ms)",
        "evaluations",
        "backward",
        "peak memory (MB)",
        "backend",
    ]
    print("", tabulate(lines, headers, floatfmt=["", ".1e", ".2f", "", "", ".3f", ""]), sep="\n")
