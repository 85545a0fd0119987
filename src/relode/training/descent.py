"""One stage under way: its optimiser, its stopping rules, and all that resuming it needs."""

import copy
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from relode.config.settings import Settings
from relode.errors import InputError, RelodeError, SolveError
from relode.optim.gauss_newton import GaussNewton
from relode.optim.objective import Objective, assign, flatten, trainable, unflatten
from relode.training.stage import Outcome, Stage

# A loss this many times the stage's first, or this large if that was below 1, has diverged though it is finite.
EXPLOSION = 1e6


class DivergenceError(RelodeError):
    """Training reached weights at which the loss has exploded, or it or its gradient does not exist."""


def backpropagate(objective: Objective, weights: list[nn.Parameter]) -> Tensor:
    loss = objective.loss()
    loss.backward()
    return loss.detach()


class Descent:
    """At most `limit` steps of a stage, and exactly that many unless it `may_stop` early."""

    KEPT = ("converged", "setbacks", "mark", "first_loss", "good", "best")

    def __init__(self, stage: Stage, settings: Settings, limit: int, may_stop: bool) -> None:
        self.stage, self.settings, self.limit, self.may_stop = stage, settings, limit, may_stop
        self.weights = trainable(stage.objective)
        if not self.weights:
            raise InputError("The model has no trainable parameters. Declare some as nn.Parameter.")
        self.optimizer = self._optimizer()
        self.outcome = Outcome()
        self.converged, self.setbacks, self.mark = False, 0, math.inf
        self.first_loss = math.inf
        # Several ranks put their own in its place.
        self.backpropagate: Callable[[Objective, list[nn.Parameter]], Tensor] = backpropagate
        # The last weights with a sound loss, and those with the best validation score.
        self.good = self.best = flatten(self.weights)
        self._evaluated: tuple[Tensor, Tensor] | None = None

    @property
    def is_over(self) -> bool:
        stopped = self.converged and self.may_stop
        return self.outcome.steps >= self.limit or stopped or self.outcome.error is not None

    def advance(self, optimizer: Any, step: int) -> dict[str, float]:
        """Take the run's `step`-th step with Lightning's wrapper of the optimiser, and return what to log."""
        stage, outcome = self.stage, self.outcome
        if not outcome.steps:
            self.validate()
        if stage.record:
            outcome.records.append(stage.record())
        stage.objective.select(step)
        began, before = time.perf_counter(), flatten(self.weights)
        try:
            loss = self._step(optimizer)
            self._check(loss)
            self.good, self.first_loss = before, self.first_loss if outcome.steps else loss
            if not flatten(self.weights).isfinite().all():
                raise SolveError("The gradient or the new weights are not finite.")
        except SolveError as error:
            self._diverge(error, step)
            return {}
        if stage.record:
            outcome.losses.append(loss)
            outcome.times.append(outcome.seconds)
        outcome.steps, outcome.loss = outcome.steps + 1, loss
        outcome.seconds += time.perf_counter() - began
        self._judge(loss)
        logged = {"train/loss": loss}
        if stage.validate and (outcome.steps % stage.validate_every == 0 or self.is_over):
            logged["val/loss"] = self.validate()
        return logged

    def validate(self) -> float:
        if self.stage.validate is None:
            return math.inf
        try:
            with torch.no_grad():
                score = float(self.stage.validate())
        except SolveError:
            score = math.inf
        self.setbacks += 1
        if score < self.outcome.validation:
            self.outcome.validation, self.best, self.setbacks = score, flatten(self.weights), 0
        self.converged |= self.stage.patience is not None and self.setbacks >= self.stage.patience
        return score

    def close(self, step: int) -> Outcome:
        """Leave the chosen weights in the objective."""
        if not self.outcome.steps:
            self.validate()
        if self.outcome.validation < math.inf:
            assign(self.weights, self.best)
        elif self.outcome.steps and self.outcome.error is None and self.stage.optimizer in ("adam", "sgd"):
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
        own = {name: getattr(self, name) for name in self.KEPT}
        if self._evaluated:
            gradients = (torch.zeros_like(x) if x.grad is None else x.grad for x in self.weights)
            own["evaluated"] = [*self._evaluated, flatten(gradients)]
        parts = {
            "objective": dict(self.stage.objective.state_dict()),
            "optimizer": self.optimizer.state_dict(),
        }
        outcome = {name: copy.copy(value) for name, value in vars(self.outcome).items()}
        return {"own": own, "outcome": outcome, **copy.deepcopy(parts)}

    def restore(self, state: dict[str, Any]) -> None:
        self.stage.objective.load_state_dict(state["objective"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.outcome = Outcome(**state["outcome"])
        vars(self).update({name: state["own"][name] for name in self.KEPT})
        self.good, self.best = self.good.to(self.weights[0]), self.best.to(self.weights[0])
        if "evaluated" in state["own"]:
            point, loss, gradients = (x.to(self.weights[0]) for x in state["own"]["evaluated"])
            self._evaluated = point, loss
            for weight, gradient in zip(self.weights, unflatten(gradients, self.weights), strict=True):
                weight.grad = gradient

    def _optimizer(self) -> torch.optim.Optimizer:
        kind, chosen = self.stage.optimizer, self.settings.optimizer
        self.lr = chosen.lr or (1.0 if kind == "lbfgs" else self.stage.lr or 0.01)
        if kind == "gauss_newton":
            return GaussNewton(self.weights, self.stage.damping)
        if kind == "lbfgs":
            exact = {"tolerance_grad": 0.0, "tolerance_change": 1e-30, "line_search_fn": "strong_wolfe"}
            return torch.optim.LBFGS(self.weights, self.lr, 1, max_eval=26, history_size=30, **exact)  # type: ignore[arg-type]
        if kind == "sgd":
            return torch.optim.SGD(self.weights, self.lr, chosen.momentum)
        return torch.optim.Adam(self.weights, self.lr, fused=True)

    def _step(self, optimizer: Any) -> float:
        if self.stage.optimizer == "gauss_newton":
            return optimizer.step(objective=self.stage.objective)
        if self.stage.optimizer == "lbfgs":
            return self._search(optimizer)
        loss = self._backpropagate()
        if self.settings.trainer.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.weights, self.settings.trainer.gradient_clip_val)
        if self.settings.optimizer.schedule == "cosine":
            self.optimizer.param_groups[0]["lr"] = (
                self.lr * math.cos(math.pi / 2 * self.outcome.steps / self.limit) ** 2
            )
        optimizer.step()
        return loss.item()

    def _backpropagate(self) -> Tensor:
        for weight in self.weights:
            weight.grad = None
        return self.backpropagate(self.stage.objective, self.weights)

    def _check(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise SolveError("The loss or its gradient is not finite.")
        if loss > EXPLOSION * max(self.first_loss, 1.0):
            raise SolveError(f"The loss has grown from {self.first_loss:.3g} to {loss:.3g}.")

    def _search(self, optimizer: Any) -> float:
        """One L-BFGS iteration. It starts where the last line search ended, so that evaluation is used again."""

        def evaluate() -> Tensor:
            point, is_full_batch = flatten(self.weights), self.stage.objective.batches == 1
            if not (is_full_batch and self._evaluated and torch.equal(point, self._evaluated[0])):
                self._evaluated = None
                self._evaluated = point, self._backpropagate()
            return self._evaluated[1]

        def closure() -> Tensor:
            if unused:
                return unused.pop()
            try:
                if (loss := evaluate()).isfinite():
                    return loss
            except SolveError:
                pass
            # A trial that blows up is a very bad one, from which the line search backs off.
            self._evaluated = None
            self.optimizer.zero_grad()
            return 1e6 * (first.abs() + 1)

        first = evaluate()
        unused = [first]
        if first.isfinite():
            optimizer.step(closure)
        return first.item()

    def _judge(self, loss: float) -> None:
        stage = self.stage
        if stage.objective.batches == 1:
            self.converged |= loss <= stage.goal or getattr(self.optimizer, "stalled", False)
            if stage.tolerance and self.outcome.steps % stage.window == 0:
                self.converged |= loss > (1 - stage.tolerance) * self.mark
                self.mark = loss

    def _diverge(self, error: SolveError, step: int) -> None:
        assign(self.weights, self.good)
        remedy = (
            " Try a lower optimizer.lr."
            if self.outcome.steps and self.stage.optimizer in ("adam", "sgd")
            else ""
        )
        message = f"Training diverged at step {step}.{remedy} {error}"
        if not self.stage.may_fail:
            raise DivergenceError(message) from None
        self.outcome.error = message
