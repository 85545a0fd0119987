"""Fitting the cubic spiral of Onken and Ruthotto (2020) from its known initial state."""

import math
from typing import Any

import numpy as np

from relode import limits
from relode.data.generated import cubic_spiral
from relode.data.samples import digest
from relode.errors import InputError, SolveError
from relode.figures import trajectories
from relode.figures.style import Figures
from relode.keys import Flat
from relode.models.base import Model
from relode.models.fields import default_nodes, field_settings, field_spec
from relode.models.integrators import chosen_integrator, integrator_settings
from relode.models.options import NetworkOptions, OdeOptions
from relode.models.refinement import Metrics, refined
from relode.models.trajectory import Observed, Trajectory
from relode.ode.integrator import Integrator
from relode.optim.fit import Fit
from relode.optim.objective import Batch
from relode.optim.options import TrainingOptions
from relode.optim.penalty import Penalty
from relode.optim.stages.stage import Stage, Stages
from relode.training.scores import scores
from relode.training.task import Predictions, Task

# About one turn. A fit of many more at once collapses to the mean, so a longer span is reached in stages.
FIRST_SPAN, GROWTH = 1.5, 1.5
MOST_POINTS, LATEST_END = 2000, 100
# Validation starts on each half-axis at this share of u(0)'s size, between the turns of the training spiral.
VALIDATION_SIZE = 0.9
PIECES = 4  # of a control that is asked for without its nodes
STEPS = {"gauss_newton": 600, "lbfgs": 1000}
FIRST_ORDER_STEPS = 2000
ADAM_RATE, SGD_RATE = 0.05, 0.001
# The mean squared error that is enough: for a span that only starts the next, and for the whole.
EARLY_GOAL, GOAL = 1e-5, 1e-7


class CubicTask(Task):
    model: Trajectory
    validates = True

    def __init__(
        self,
        training: TrainingOptions,
        ode: OdeOptions,
        network: NetworkOptions,
        points: int | None,
        end: float,
    ) -> None:
        super().__init__(training)
        self.ode, self.network, count = ode, network, limits.check_count("data.points", points, MOST_POINTS)
        if not 0 < end <= LATEST_END:
            raise InputError(f"data.end must be above 0 and at most {LATEST_END}, not {end:g}.")
        self.times = np.linspace(0, end, count + 1)
        self.data_hash = digest([states := cubic_spiral(self.times)])
        self.states = self.tensor(states)
        # If u(t) solves the ODE, so do c·u(c²t) and its quarter turns.
        path = VALIDATION_SIZE * cubic_spiral(VALIDATION_SIZE**2 * self.times) @ [1, 1j]
        turned = path[:, None] * 1j ** np.arange(4)
        others = self.tensor(np.stack([turned.real, turned.imag], -1))
        self.validation = (others[0], others[1:].flatten(0, 1))
        self.stage_count = 1 + max(math.ceil(math.log(end / FIRST_SPAN, GROWTH) - 1e-9), 0)
        self.model = self.build(chosen_integrator(ode, steps=1))

    def build(self, integrator: Integrator) -> Trajectory:
        defaults: dict[str, Any] = {"hidden": [50], "power": 3} if self.ode.field.kind == "mlp" else {}
        if control := self.ode.field.control:
            defaults["nodes"] = default_nodes(control, PIECES)
        self.field = field_spec(self.ode.field, 2, horizon=self.times[-1].item(), **defaults)
        model = Trajectory(self.field, integrator.spec, self.times.tolist(), ["u1", "u2"]).to(self.device)
        model.integrator = integrator
        return model

    def optimizer(self) -> str:
        return self.training.choose_optimizer("gauss_newton")

    def stages(self) -> Stages:
        optimizer = self.optimizer()
        steps = STEPS.get(optimizer, FIRST_ORDER_STEPS)
        for left in reversed(range(self.stage_count)):
            count = max(round((len(self.times) - 1) / GROWTH**left), 1)
            yield Stage(
                name=f"to t = {self.times[count]:.3g}",
                objective=self.fit(count),
                optimizer=optimizer,
                steps=steps // 3 if left else steps,
                lr=SGD_RATE if optimizer == "sgd" else ADAM_RATE,
                goal=EARLY_GOAL if left else GOAL,
            )

    def settings(self) -> Flat:
        assert self.model.integrator is not None
        penalties = {"model.decay": 0.0, "model.smoothness": 0.0}
        return integrator_settings(self.model.integrator) | field_settings(self.field) | penalties

    def objective(self) -> Fit:
        return self.fit(len(self.times) - 1)

    def fit(self, count: int, model: Trajectory | None = None) -> Fit:
        """The mean squared error at the first `count` observations."""
        network, chosen = Observed(model or self.model, count), self.network
        penalty = Penalty(network, chosen.decay or 0.0, chosen.smoothness or 0.0)
        return Fit(network, self.states[:1], self.states[1 : count + 1].reshape(1, -1), penalty=penalty)

    def restore(self, model: Model) -> None:
        self.model.load_state_dict(model.state_dict())

    def batches(self, part: str) -> list[Batch]:
        return [self.validation] if part == "val" else []

    def predict(self, batch: Batch) -> Predictions:
        return self.model(batch[0])[1:].flatten(0, 1), batch[1]

    def score(self) -> Metrics:
        def errors() -> Metrics:
            return scores("train", *self.predict((self.states[:1], self.states[1:])))

        assert self.model.integrator is not None
        metrics, floor = (
            {"train/loss": self.objective().loss().item()} | errors(),
            self.states.std().item() / 100,
        )
        metrics = refined(self.model.integrator, metrics, score=errors, keys=["train/rmse"], floor=floor)
        return metrics | (self._validate() if self.training.batches_used("val", 1) else {})

    def _validate(self) -> Metrics:
        """The errors from four other initial states."""
        assert self.model.integrator is not None
        try:
            with self.model.integrator.using():
                return scores("val", *self.predict(self.validation))
        except SolveError as error:
            self.notes.append(
                f"There is no val/mse, because the model fails from other initial states. {error}"
            )
            return {}

    def figures(self) -> Figures:
        curves = (self.times, self.states.cpu().numpy(), self.model(self.states[:1])[:, 0].cpu().numpy())
        return {
            "trajectory": trajectories.over_time(*curves, self.model.names),
            "phase_portrait": trajectories.phase_portrait(*curves[1:], self.model.names),
        }
