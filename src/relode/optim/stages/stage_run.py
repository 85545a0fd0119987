"""One stage under way: its optimiser, its stopping rules, and the state that resumes it."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relode.errors import InputError, RelodeError, SolveError
from relode.optim.lbfgs import LBFGS
from relode.optim.least_squares.gauss_newton import GaussNewton
from relode.optim.objective import assign, flatten, trainable
from relode.optim.optimizers import cosine_rate, first_order, follows_cosine, own_scheduler
from relode.optim.options import SECOND_ORDER, TrainingOptions
from relode.optim.stages.stage import Outcome, Stage
from relode.timing import working_seconds

# A loss this many times the stage's first, or this large if that was below 1, has diverged though it is finite.
EXPLOSION = 1e6


class DivergenceError(RelodeError):
    """Training reached weights at which the loss has exploded, or it or its gradient does not exist."""


class StageRun:
    """At most `limit` steps of a stage: exactly that many under `options.max_steps`, and at least `least`.

    A step calls a closure, which calls `evaluate` and then `backward`. Lightning's does so, and `advance` has
    one of its own. A solve that fails in either is kept until the step ends, and then counts as divergence.
    """

    SAVED = ("converged", "mark", "first_loss", "good", "best")

    def __init__(self, stage: Stage, options: TrainingOptions, limit: int, least: int = 0) -> None:
        self.stage, self.options, self.limit, self.least = stage, options, limit, least
        self.weights = trainable(stage.objective)
        if not self.weights:
            raise InputError("The model has no trainable parameters. Declare some as nn.Parameter.")
        self.is_first_order = stage.optimizer not in SECOND_ORDER
        self.steps_per_epoch = options.steps_per_epoch(stage.objective.batches)
        self.lr = options.optimizer.lr or (1.0 if stage.optimizer == "lbfgs" else stage.lr)
        self.optimizer = self._optimizer()
        self.scheduler = own_scheduler(options.optimizer, self.optimizer)
        self.outcome = Outcome()
        self.converged = self.stopped = False  # by the stage's own rules, and from outside
        self.mark = self.first_loss = math.inf  # the loss when progress was last checked, and at the start
        # The last weights with a sound loss, and those with the best validation score.
        self.good = self.best = flatten(self.weights)
        self._losses: dict[int, float] = {}  # of the batches in this step
        self._failure: SolveError | None = None

    @property
    def is_over(self) -> bool:
        steps, has_ended = self.outcome.steps, self.stopped or self.outcome.error is not None
        may_converge = self.options.max_steps is None and steps >= self.least
        return has_ended or steps >= self.limit or (self.converged and may_converge)

    def evaluate(self, batch: int = 0) -> Tensor:
        """The loss on the objective's present batch. It needs `backward` only for a first-order optimiser."""
        objective, optimizer = self.stage.objective, self.optimizer
        try:
            loss = (
                optimizer.evaluate(objective)
                if isinstance(optimizer, GaussNewton | LBFGS)
                else objective.loss()
            )
        except SolveError as error:
            loss, self._failure = self.good.new_tensor(math.nan), error
        # An optimiser with a line search comes back to a batch, and its first loss is the one before the step.
        self._losses.setdefault(batch, loss.item())
        return loss

    def backward(self, loss: Tensor) -> None:
        try:
            if loss.requires_grad:
                loss.backward()
        except SolveError as error:
            self._failure = error

    def advance(self, step: int) -> None:
        """Take the run's `step`-th step without Lightning."""

        def closure() -> Tensor:
            self.optimizer.zero_grad()
            self.backward(loss := self.evaluate())
            return loss

        self.stage.objective.select(step)
        self.step(self.optimizer, closure, step)

    def step(self, optimizer: Any, closure: Callable[[], Any], step: int) -> None:
        """Take the run's `step`-th step with `optimizer`, which may be a wrapper of the stage's own."""
        stage, outcome = self.stage, self.outcome
        if not outcome.steps:
            self._validate()
        if stage.record:
            outcome.records.append(stage.record())
        began, before = working_seconds(), flatten(self.weights)
        optimizer.step(closure, **{} if self.is_first_order else {"objective": stage.objective})
        loss, self._losses = sum(self._losses.values()) / len(self._losses), {}
        try:
            self._check(loss)
            self.good, self.first_loss = before, self.first_loss if outcome.steps else loss
            if not flatten(self.weights).isfinite().all():
                raise SolveError("The gradient or the new weights are not finite.")
        except SolveError as error:
            self._diverge(error, step)
            return
        if stage.record:
            outcome.losses.append(loss)
            outcome.times.append(outcome.seconds)
        outcome.steps, outcome.loss = outcome.steps + 1, loss
        outcome.seconds += working_seconds() - began
        self._check_convergence(loss)
        self._follow_schedule()
        if outcome.steps % stage.validate_every == 0 or self.is_over:
            self._validate()

    def close(self, step: int) -> Outcome:
        """Leave the chosen weights in the objective."""
        if not self.outcome.steps or self.stopped:
            self._validate()
        if self.outcome.validation < math.inf:
            assign(self.weights, self.best)
        elif self.outcome.steps and self.outcome.error is None and self.is_first_order:
            # Nothing has yet looked at the weights after the last step.
            try:
                with torch.no_grad():
                    self._check(self.stage.objective.loss().item())
            except SolveError as error:
                self._diverge(error, step)
        if self.stage.record:
            self.outcome.records.append(self.stage.record())
        return self.outcome

    def state(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self.SAVED} | {"lr": self.lr}
        if isinstance(self.optimizer, LBFGS) and self.optimizer.evaluated:
            own["evaluated"] = self.optimizer.evaluated
        parts = {
            "objective": dict(self.stage.objective.state_dict()),
            "optimizer": self.optimizer.state_dict(),
        }
        if self.scheduler:
            parts["scheduler"] = self.scheduler.state_dict()
        outcome = {name: copy.copy(value) for name, value in vars(self.outcome).items()}
        return {"own": own, "outcome": outcome, **copy.deepcopy(parts)}

    def restore(self, state: dict[str, Any]) -> None:
        self.stage.objective.load_state_dict(state["objective"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
        self.outcome = Outcome(**state["outcome"])
        vars(self).update({name: state["own"][name] for name in self.SAVED})
        self.lr = state["own"].get("lr", self.lr)  # A default may have changed since.
        self.good, self.best = self.good.to(self.weights[0]), self.best.to(self.weights[0])
        if isinstance(self.optimizer, LBFGS) and "evaluated" in state["own"]:
            self.optimizer.evaluated = [x.to(self.weights[0]) for x in state["own"]["evaluated"]]
        self._follow_schedule()

    def _optimizer(self) -> torch.optim.Optimizer:
        kind = self.stage.optimizer
        if kind == "gauss_newton":
            return GaussNewton(self.weights, self.stage.damping)
        if kind == "lbfgs":
            return LBFGS(self.weights, self.lr)
        return first_order(kind, self.options.optimizer, self.weights, self.lr)

    def _follow_schedule(self) -> None:
        if follows_cosine(self.stage.optimizer, self.options.optimizer):
            self.optimizer.param_groups[0]["lr"] = cosine_rate(self.lr, self.outcome.steps, self.limit)

    def _validate(self) -> None:
        if self.stage.validate is None:
            return
        try:
            with torch.no_grad():
                score = float(self.stage.validate())
        except SolveError:
            return
        if score < self.outcome.validation:
            self.outcome.validation, self.best = score, flatten(self.weights)

    def _check(self, loss: float) -> None:
        if self._failure:
            raise self._failure
        if not math.isfinite(loss):
            raise SolveError("The loss or its gradient is not finite.")
        if loss > EXPLOSION * max(self.first_loss, 1.0):
            raise SolveError(f"The loss has grown from {self.first_loss:.3g} to {loss:.3g}.")

    def _check_convergence(self, loss: float) -> None:
        stage = self.stage
        if stage.objective.batches == 1:
            self.converged |= loss <= stage.goal or getattr(self.optimizer, "stalled", False)
            if stage.tolerance and self.outcome.steps % stage.window == 0:
                self.converged |= self.mark - loss < stage.tolerance * abs(self.mark)
                self.mark = loss

    def _diverge(self, error: SolveError, step: int) -> None:
        assign(self.weights, self.good)
        remedy = " Try a lower optimizer.lr." if self.outcome.steps and self.is_first_order else ""
        message = f"Training diverged at step {step}.{remedy} {error}"
        if not self.stage.may_fail:
            raise DivergenceError(message) from None
        self.outcome.error = message
