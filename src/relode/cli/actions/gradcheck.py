"""action=gradcheck: test the training gradient, and compare the gradient modes."""

import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

from relode import limits
from relode.cli.config.settings import Settings
from relode.cli.modules import ModuleSetup
from relode.cli.own_model import trains_itself
from relode.cli.recording import RunRecord
from relode.cli.tasks import make_task
from relode.cli.training import make_logbook
from relode.data.files import write_table
from relode.errors import InputError, RelodeError
from relode.figures.style import save_figure
from relode.figures.taylor import taylor_panels
from relode.keys import Flat
from relode.models.base import Model
from relode.models.checkpoints import default_dtype, read_model, versions
from relode.models.integrators import integrator_settings
from relode.optim.objective import assign
from relode.optim.taylor import Taylor
from relode.training.gradients.check import Check, GradientTest
from relode.training.gradients.costs import Cost, cost_of
from relode.training.gradients.flat_loss import FlatLoss
from relode.training.gradients.verdict import verdict
from relode.training.loggers import log_image
from relode.training.options import TrainerOptions
from relode.training.plain.step_loss import step_losses
from relode.training.task import Task


class Finding(NamedTuple):
    """The test of one loss."""

    metrics: dict[str, Any]
    taylor: Taylor
    modes: dict[str, dict[str, Any]]

    @property
    def is_through_a_solve(self) -> bool:
        """Whether its gradient is, which alone lets the modes differ."""
        return any(row["backward_evaluations"] for row in self.modes.values())


def gradcheck(settings: Settings, record: RunRecord) -> list[str]:
    folder, metrics, mode = record.folder, record.metrics, settings.gradient.kind
    metrics |= {f"versions/{name}": version for name, version in versions().items()}
    stored = read_model(settings.run, settings.trust)[0] if settings.run else None
    is_module = stored.kind == "lightning" if stored else trains_itself(settings)
    finding, used, notes = (_test_module if is_module else _test_task)(settings, stored)
    metrics |= finding.metrics
    metrics |= {f"modes/{name}/{key}": x for name, row in finding.modes.items() for key, x in row.items()}
    taylor = finding.taylor
    write_table(folder / "taylor.csv", {"h": taylor.steps, "E0": taylor.change, "E1": taylor.remainder})
    title = f"gradient={mode}: {'passed' if metrics['gradcheck/passed'] else 'failed'}"
    image = save_figure(folder, "taylor", taylor_panels({title: taylor}))
    logbook = make_logbook(
        settings, folder, used=lambda: used | {"backend": metrics["backend"]}, title=record.title
    )
    logbook.close()
    for logger in logbook.loggers:
        logger.log_metrics({key: x for key, x in metrics.items() if isinstance(x, int | float)}, 0)
        log_image(logger, "taylor", image, 0)
        logger.finalize("success")
    _show(taylor, finding.modes)
    return notes


def _test_task(settings: Settings, stored: Model | None) -> tuple[Finding, Flat, list[str]]:
    task = _task(settings, stored)
    flat = FlatLoss(task.objective(), task.model.integrator)
    precise = flat if flat.dtype == torch.float64 else _in_float64(flat, settings)
    finding = _test(flat, precise, settings, task.notes)
    if precise is not flat:
        task.notes.append("The float32 gradient was held against the same loss in float64.")
    if (levels := settings.model.levels or 1) > 1 and not settings.run and not settings.study:
        task.notes.append(f"The loss is that of the coarsest of {levels} levels, on which training starts.")
    if (count := flat.objective.batches) > 1:
        task.notes.append(f"The loss is that of the first of {count} minibatches.")
    return (
        finding._replace(metrics={"data/hash": task.data_hash} | finding.metrics),
        task.settings(),
        task.notes,
    )


def _test_module(settings: Settings, stored: Model | None) -> tuple[Finding, Flat, list[str]]:
    """In float64 alone, since the random numbers of a step in float32 would be others."""
    notes = ["The loss is that of training_step on the first batch."]
    if settings.trainer.is_float32:
        notes.append("The test was made in float64: finite differences need more digits than float32 has.")
    trainer = TrainerOptions(accelerator=settings.trainer.accelerator, enable_progress_bar=False)
    settings = settings.model_copy(update={"trainer": trainer, "callbacks": {}})
    with default_dtype(torch.float64), tempfile.TemporaryDirectory(prefix="relode-") as scratch:
        setup = ModuleSetup(settings)
        fit = setup.fit(Path(scratch), saved={})
        batch = fit.first_batch()
        if stored:
            setup.model.load_state_dict(stored.state_dict())
        if not (losses := step_losses(fit.module, batch, 0)):
            raise InputError(
                "training_step gives no loss on the first batch: it returns None, or backpropagates nothing."
            )
        findings = []
        for loss in losses:
            flat = FlatLoss(loss, setup.model.integrator)
            findings.append(_test(flat, flat, settings, notes))
            assign(flat.weights, flat.start)
    # The errors of those that pass are round-off, so among them a loss that depends on a solve says most.
    worst = max(
        findings,
        key=lambda x: (
            not x.metrics["gradcheck/passed"],
            x.is_through_a_solve,
            x.metrics["gradcheck/relative_error"],
        ),
    )
    if len(findings) > 1:
        notes.append(
            f"Each of the step's {len(findings)} losses was tested over its own optimiser's weights. The figures are "
            f"those of number {findings.index(worst) + 1}."
        )
    solved = next((finding for finding in findings if finding.is_through_a_solve), None)
    if solved and not worst.is_through_a_solve:
        notes.append(
            f"The gradient modes are compared on number {findings.index(solved) + 1}, whose gradient passes "
            "through a solve."
        )
        worst = worst._replace(modes=solved.modes)
    used = integrator_settings(setup.model.integrator) if setup.model.integrator else {}
    return worst, used | setup.recipe.settings, notes


def _test(flat: FlatLoss, precise: FlatLoss, settings: Settings, notes: list[str]) -> Finding:
    mode = settings.gradient.kind
    flat.freeze(flat.start)
    costs = _costs(flat, mode, notes)
    test = GradientTest(flat, precise, mode, settings.seed, "direct" if "direct" in costs else "checkpoint")
    first, check = test.checks()
    taylor = test.taylor(check)
    modes = _modes(flat, check, costs)
    metrics = {
        "backend": costs[mode].backend if mode in costs else "torch",
        "gradcheck/offset": check.offset,
        "gradcheck/loss": precise.loss(check.point),
        "gradcheck/gradient_norm": check.exact.norm().item(),
        "gradcheck/order": taylor.order,
        "gradcheck/relative_error": check.error(check.tested),
        "gradcheck/passed": check.passed,
        "gradcheck/verdict": verdict(first, check, taylor, flat, mode),
    }
    return Finding(metrics, taylor, modes)


def _task(settings: Settings, stored: Model | None) -> Task:
    task = make_task(settings, stored.spec() if stored else None)
    if stored:
        task.restore(stored)
    return task


def _in_float64(flat: FlatLoss, settings: Settings) -> FlatLoss:
    """Finite differences need more digits than float32 has."""
    torch.set_default_dtype(torch.float64)
    try:
        task = _task(settings, read_model(settings.run, settings.trust)[0] if settings.run else None)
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
