"""data=series with field=equations: the fitter of `relode.fit(equations=…)`, run by the Trainer."""

from functools import cached_property
from typing import Any

from relode.figures.style import Figures
from relode.identification.mechanistic.drawing import figures
from relode.identification.mechanistic.fitter import EquationFitter
from relode.identification.mechanistic.report import Report
from relode.keys import Flat
from relode.models.base import Model
from relode.models.refinement import Metrics
from relode.optim.objective import Objective
from relode.optim.stages.stage import Stages
from relode.training.task import Task


class EquationTask(Task):
    def __init__(self, fitter: EquationFitter) -> None:
        super().__init__(fitter.training)
        self.fitter, self.notes, self.model = fitter, fitter.notes, fitter.model
        self.data_hash, self.stage_count = fitter.data_hash, fitter.stage_count

    @cached_property
    def report(self) -> Report:
        return self.fitter.report()

    def stages(self) -> Stages:
        return self.fitter.stages()

    def optimizer(self) -> str:
        return "gauss_newton"

    def settings(self) -> Flat:
        return self.fitter.settings()

    def what_changed(self, spec: dict[str, Any]) -> str:
        return "The data" if spec.get("text") == self.fitter.model.text else "The equations"

    def objective(self) -> Objective:
        return self.fitter.objective()

    def restore(self, model: Model) -> None:
        self.model.load_state_dict(model.state_dict())

    def score(self) -> Metrics:
        return self.report.metrics()

    def figures(self) -> Figures:
        return figures(self.report)

    def tables(self) -> dict[str, dict[str, Any]]:
        return self.report.tables()
