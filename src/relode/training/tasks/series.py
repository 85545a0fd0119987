"""data=series: the fitter of `relode.fit`, run by the Trainer."""

from typing import Any

from relode.figures.style import Figures
from relode.folder import EQUATIONS
from relode.identification.request import Fitter
from relode.keys import Flat
from relode.models.base import Model
from relode.models.refinement import Metrics
from relode.optim.objective import Objective
from relode.optim.stages.stage import Stages
from relode.training.task import Task


class SeriesTask(Task):
    def __init__(self, fitter: Fitter) -> None:
        super().__init__(fitter.training)
        self.fitter, self.notes = fitter, fitter.notes
        self.data_hash, self.stage_count = fitter.data_hash, fitter.stage_count

    @property
    def model(self) -> Model:  # type: ignore[override]
        return self.fitter.model

    def stages(self) -> Stages:
        return self.fitter.stages()

    def optimizer(self) -> str:
        return self.fitter.optimizer

    def settings(self) -> Flat:
        return self.fitter.settings()

    def objective(self) -> Objective:
        return self.fitter.objective()

    def restore(self, model: Model) -> None:
        self.fitter.restore(model)

    def score(self) -> Metrics:
        return self.fitter.score()

    def figures(self) -> Figures:
        return self.fitter.findings.figures()

    def tables(self) -> dict[str, dict[str, Any]]:
        return self.fitter.findings.tables()

    def texts(self) -> dict[str, str]:
        text = self.model.spec().get("text")
        return {EQUATIONS: text} if text else {}

    def what_changed(self, spec: dict[str, Any]) -> str:
        return "The data" if spec.get("text") == self.model.spec().get("text") else "The equations"
