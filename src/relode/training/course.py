"""A task's stages in order: where the run stands, and how it gets there again after an interruption."""

import copy
import math
from typing import Any

import numpy as np
import torch

from relode.training.descent import Descent
from relode.training.stage import Outcome, Stage
from relode.training.task import Task


def seed_stage(seed: int, index: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence([seed, index]).generate_state(1)[0]))


class Course:
    """`descent` is the stage under way, or None once all are over. `saved` is an earlier `state()`."""

    def __init__(self, task: Task, saved: dict[str, Any] | None = None) -> None:
        self.task, self.stages = task, task.stages()
        self.step, self.seconds = 0, 0.0
        self.optimizer: str | None = None  # of the latest stage
        self.finished: list[dict[str, Any]] = []
        self.descent: Descent | None = None
        self._last_state: dict[str, Any] | None = None
        stage = self._ask(None)
        for entry in saved["finished"] if saved else ():
            assert stage is not None
            stage.objective.load_state_dict(entry["objective"])
            self.finished.append(entry)
            stage = self._ask(Outcome(**entry["outcome"]))
        self._begin(stage)
        if saved and self.descent:
            self.descent.restore(saved["descent"])
            self.step, self.seconds = saved["step"], saved["seconds"]
            torch.set_rng_state(saved["random"])
            if task.model.numerics:
                vars(task.model.numerics.stats).update(saved["stats"])
        self.move_on()

    def move_on(self, give_up: bool = False) -> None:
        """Close the stages that are over, or with `give_up` all that remain."""
        while self.descent and (self.descent.is_over or give_up):
            self._last_state = self.state()
            outcome = self.descent.close(self.step)
            if outcome.validation == math.inf and outcome.loss > 10 * self.descent.first_loss:
                self.task.notes.append(
                    f"Training made the model worse: its loss rose from {self.descent.first_loss:.3g} to "
                    f"{outcome.loss:.3g}. Try a lower optimizer.lr."
                )
            weights = dict(self.descent.stage.objective.state_dict())
            self.finished.append(copy.deepcopy({"objective": weights, "outcome": vars(outcome)}))
            self._begin(self._ask(outcome))

    def state(self) -> dict[str, Any] | None:
        """Once all is over, the state at the end of the last stage, from which a longer run can go on."""
        if self.descent is None:
            return self._last_state
        numerics = self.task.model.numerics
        return {
            "finished": list(self.finished),
            "descent": self.descent.state(),
            "step": self.step,
            "seconds": self.seconds,
            "random": torch.get_rng_state(),
            "stats": dict(vars(numerics.stats)) if numerics else {},
        }

    def _ask(self, outcome: Outcome | None) -> Stage | None:
        seed_stage(self.task.settings.seed, len(self.finished))
        try:
            return next(self.stages) if outcome is None else self.stages.send(outcome)
        except StopIteration:
            return None

    def _begin(self, stage: Stage | None) -> None:
        self.descent = None
        if stage is None:
            return
        trainer, limits = self.task.settings.trainer, []
        if trainer.max_steps is not None:
            used = sum(entry["outcome"]["steps"] for entry in self.finished)
            limits.append((trainer.max_steps - used) // max(self.task.stage_count - len(self.finished), 1))
        if trainer.max_epochs is not None:
            limits.append(trainer.max_epochs * stage.objective.batches)
        self.optimizer = stage.optimizer
        self.descent = Descent(
            stage, self.task.settings, min(limits, default=stage.steps), trainer.max_steps is None
        )
