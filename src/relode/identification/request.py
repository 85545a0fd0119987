"""What a fit is asked for, by the command or by `relode.fit`, and what a fitter answers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from relode.data.files import Table
from relode.figures.style import Figures
from relode.identification.facts import Facts
from relode.identification.model import FittedModel
from relode.identification.options import EnsembleOptions, RecordOptions
from relode.keys import Flat
from relode.models.options import OdeOptions
from relode.models.refinement import Metrics
from relode.optim.objective import Objective
from relode.optim.options import TrainingOptions
from relode.optim.stages.sequence import Problem


@dataclass(frozen=True, kw_only=True)
class Request:
    """`tables` come under their sources' names, and `text` is that of typed equations.

    If it `is_limited`, the steps are counted, and go to the fit instead of a search. `begun` are the facts of a stored
    run that is carried on.
    """

    tables: Iterable[tuple[str, Table]]
    text: str | None
    data: RecordOptions
    ensemble: EnsembleOptions
    ode: OdeOptions
    training: TrainingOptions
    is_limited: bool = False
    max_time: float = math.inf
    begun: Facts | None = None


class Findings(Protocol):
    """What is left of a fit beside its model and its scores."""

    def figures(self) -> Figures: ...

    def tables(self) -> dict[str, dict[str, Any]]:
        """The columns of each, by its file's name."""
        ...


class Fitter(Problem, Protocol):
    data_hash: str
    optimizer: str

    @property
    def model(self) -> FittedModel:
        """The best so far."""
        ...

    @property
    def findings(self) -> Findings:
        """Once the model is scored."""
        ...

    def score(self) -> Metrics: ...

    def settings(self) -> Flat:
        """The values that it uses for the settings that follow the data."""
        ...

    def objective(self) -> Objective:
        """For the gradient test."""
        ...

    def restore(self, model: Any) -> None:
        """Take over the model of a saved run with these options."""
        ...
