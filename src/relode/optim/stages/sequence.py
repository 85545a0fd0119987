"""Runs a problem's stages in order, and restores its place from a checkpoint."""

import copy
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from relode.keys import Flat
from relode.ode.solvers import Stats
from relode.optim.optimizers import optimizer_settings
from relode.optim.options import TrainingOptions
from relode.optim.stages.stage import Outcome, Stage, Stages
from relode.optim.stages.stage_run import StageRun
from relode.timing import working_seconds

# A loss that ends at this many times its first value is past what the noise of minibatches explains.
WORSENED = 10


class Problem(Protocol):
    """A resumed run asks for the stages again, and gives each finished one its stored weights and outcome.

    So the stages must follow from the options, the data and earlier outcomes alone. PyTorch's generator is
    seeded before each is asked for.
    """

    training: TrainingOptions
    stage_count: int  # at most, and exact by the last stage, which gets what is left of `max_steps`
    notes: list[str]  # sentences for the user

    @property
    def model(self) -> Any: ...

    def stages(self) -> Stages: ...


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class StageSequence:
    """`run` is the stage under way, or None once all are over. `saved` is an earlier `state()`.

    `seed` seeds the generator from which the problem draws.
    """

    def __init__(
        self,
        problem: Problem,
        saved: dict[str, Any] | None = None,
        seed: Callable[[int], Any] = torch.manual_seed,
    ) -> None:
        self._seed = seed
        self.problem, self.options, self.stages = problem, problem.training, problem.stages()
        self.step = self.epochs = 0  # of all stages, and of the finished ones
        self.optimizer: Flat = {}  # the settings of the latest stage's
        self.most_steps = self.most_epochs = 0  # that any stage so far was allowed
        self.finished: list[dict[str, Any]] = []
        self.run: StageRun | None = None
        self._last_state: dict[str, Any] | None = None
        self._began, self._ended = working_seconds(), math.inf
        stage = self._ask(None)
        for entry in saved["finished"] if saved else ():
            assert stage is not None
            stage.objective.load_state_dict(entry["objective"])
            self._allow(stage)
            stage = self._record(stage, entry)
        self._begin(stage)
        if saved and self.run:
            self.run.restore(saved["descent"])
            self.step, self._began = saved["step"], working_seconds() - saved["seconds"]
            torch.set_rng_state(saved["random"])
            if self.stats:
                vars(self.stats).update(saved["stats"])
        self.move_on()

    @property
    def seconds(self) -> float:
        """The time in training, summed over resumptions."""
        return min(working_seconds(), self._ended) - self._began

    @property
    def stats(self) -> Stats | None:
        integrator = self.problem.model.integrator
        return integrator.stats if integrator else None

    def settings(self) -> Flat:
        """The optimiser, its length and the backend, as they were used. `trainer.max_epochs` is for each stage."""
        used = self.optimizer | {"backend": self.stats and self.stats.backend}
        if not self.optimizer or self.options.max_steps is not None or self.options.max_epochs is not None:
            return used
        if self.problem.stage_count == 1:
            return used | {"trainer.max_steps": self.most_steps}
        return used | {"trainer.max_epochs": self.most_epochs}

    def move_on(self, give_up: bool = False) -> None:
        """Close the stages that are over, or with `give_up` all that remain."""
        resumable = self.state() if give_up else None
        while (run := self.run) and (run.is_over or give_up):
            self._last_state, run.stopped = resumable or self.state(), run.stopped or not run.is_over
            outcome = run.close(self.step)
            outcome.is_last = give_up
            if outcome.validation == math.inf and outcome.loss > WORSENED * abs(run.first_loss):
                self.problem.notes.append(
                    f"Training made the model worse: its loss rose from {run.first_loss:.3g} to "
                    f"{outcome.loss:.3g}. Try a lower optimizer.lr."
                )
            entry = {"objective": dict(run.stage.objective.state_dict()), "outcome": vars(outcome)}
            self._begin(self._record(run.stage, copy.deepcopy(entry)))

    def state(self) -> dict[str, Any] | None:
        """Once all is over, the state at which training ended, from which a longer run can go on."""
        if self.run is None:
            return self._last_state
        return {
            "finished": list(self.finished),
            "descent": self.run.state(),
            "step": self.step,
            "seconds": self.seconds,
            "random": torch.get_rng_state(),
            "stats": dict(vars(self.stats)) if self.stats else {},
        }

    def results(self, score: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What the training took, and then `score()` of the trained model, as Python's own numbers."""
        metrics: dict[str, Any] = {"fit_seconds": self.seconds}
        if self.finished:
            metrics |= {"optimizer": self.optimizer.get("optimizer"), "steps": self.step}
        if stats := self.stats:
            metrics["evaluations/forward"] = stats.forward_evaluations
            metrics["evaluations/backward"] = stats.backward_evaluations
            metrics |= {"backend": stats.backend} if stats.backend else {}
        self.problem.model.eval()
        with torch.no_grad():
            metrics |= {key: x.item() if hasattr(x, "item") else x for key, x in score().items()}
        metrics.setdefault("backend", (stats and stats.backend) or "torch")
        return metrics

    def _record(self, stage: Stage, entry: dict[str, Any]) -> Stage | None:
        """Add a finished stage, and ask for the next."""
        self.finished.append(entry)
        outcome, per_epoch = (
            Outcome(**entry["outcome"]),
            self.options.steps_per_epoch(stage.objective.batches),
        )
        self.epochs += math.ceil(outcome.steps / max(per_epoch, 1))
        return self._ask(outcome)

    def _ask(self, outcome: Outcome | None) -> Stage | None:
        self._seed(derived_seed(self.options.seed, len(self.finished)))
        try:
            return next(self.stages) if outcome is None else self.stages.send(outcome)
        except StopIteration:
            return None

    def _begin(self, stage: Stage | None) -> None:
        if stage is None:
            self.run, self._ended = None, working_seconds()
            self._note_idle_stages()
            return
        self.run = StageRun(stage, self.options, *self._allow(stage))
        self.optimizer = optimizer_settings(stage.optimizer, self.options.optimizer, self.run.lr)

    def _note_idle_stages(self) -> None:
        most, count = self.options.max_steps, len(self.finished)
        idle = sum(not entry["outcome"]["steps"] for entry in self.finished)
        if most and idle and self.step >= most:
            self.problem.notes.append(
                f"trainer.max_steps={most} left {idle} of the {count} stages without a step. A choice or a "
                "validation score that rests on them means nothing."
            )

    def _allow(self, stage: Stage) -> tuple[int, int]:
        """The most and the least steps of the stage that comes next."""
        options, batches, limits = self.options, stage.objective.batches, []
        per_epoch = options.steps_per_epoch(batches)
        least = max(options.min_steps, options.min_epochs * per_epoch)
        if not per_epoch:
            return 0, least
        if options.max_steps is not None:
            used = sum(entry["outcome"]["steps"] for entry in self.finished)
            limits.append((options.max_steps - used) // max(self.problem.stage_count - len(self.finished), 1))
        if options.max_epochs is not None:
            limits.append(options.max_epochs * per_epoch)
        most = min(limits, default=max(math.ceil(stage.steps * per_epoch / batches), least))
        self.most_steps = max(self.most_steps, most)
        self.most_epochs = max(self.most_epochs, math.ceil(most / per_epoch))
        return most, least
