"""What a fit of equations reports: its estimates, its scores, its doubts and its figures."""

from typing import Any

import numpy as np

from relode.errors import SolveError
from relode.figures.style import Figures
from relode.identification.linear_algebra import rms
from relode.identification.mechanistic.drawing import curve_figures, simulated
from relode.identification.mechanistic.inference import Estimates, Inference
from relode.identification.mechanistic.model import EquationModel
from relode.identification.model import BAND
from relode.identification.records.splits import Split
from relode.models.refinement import Metrics


class Report:
    """The `Findings` of typed equations."""

    def __init__(self, model: EquationModel, split: Split, estimates: Estimates) -> None:
        self.model, self.split, self.estimates = model, split, estimates

    def figures(self) -> Figures:
        return curve_figures(self.model, self.split) | self.estimates.figures()

    def tables(self) -> dict[str, dict[str, Any]]:
        return self.estimates.tables()


def derived_positions(model: EquationModel) -> dict[str, int]:
    """Where the simulator observes the quantities of shared unknowns alone."""
    system = model.system
    of_records = {name for name, unknown in system.unknowns.items() if unknown.is_per_record}
    return {
        name: position
        for name, position in model.compiled.observed.items()
        if system.is_constant(name) and of_records.isdisjoint(system.sources([name]))
    }


def training_scores(inference: Inference) -> Metrics:
    cells, uncertainty = inference.problem.cells, inference.uncertainty
    errors = (uncertainty.linearised.fitted - cells.values)[cells.sides == 0]
    scores: Metrics = {"train/rmse": rms(errors)} if len(errors) else {}
    scores["train/loss"] = uncertainty.loss / cells.size
    if uncertainty.is_least_squares:
        scores["train/sum_of_squares"] = uncertainty.squares
    else:
        scores["train/nll"] = uncertainty.loss / 2
    return scores | {"aic": uncertainty.aic()}


def held_out_scores(model: EquationModel, split: Split) -> Metrics:
    """On the cells that are not censored."""
    pairs = list(zip(split.test, split.warmups, strict=True))
    problem = model.problem([record.with_warmup(rows) for record, rows in pairs])
    try:
        found = simulated(model, problem, are_new=split.whole)
    except SolveError as failure:
        return {"test/warning": f"The held-out rows cannot be simulated. {failure}"}
    is_scored = np.concatenate([(np.arange(len(x))[:, None] >= rows) & (x.sides == 0) for x, rows in pairs])
    targets = np.where(is_scored, np.concatenate([record.outputs for record in split.test]), np.nan)
    if np.isnan(targets).all():
        return {"test/warning": "The held-out rows hold only limits, so they have no score."}
    values, deviations = (part[problem.simulator.positions, : len(model.outputs)] for part in found[:2])
    errors = values - targets
    scores = {
        "test/rmse": rms(errors),
        "test/coverage": float((np.abs(errors) <= BAND * deviations)[~np.isnan(targets)].mean()),
    }
    each = zip(model.outputs, errors.T, strict=True) if len(model.outputs) > 1 else ()
    return scores | {f"test/rmse/{name}": rms(column) for name, column in each if not np.isnan(column).all()}
