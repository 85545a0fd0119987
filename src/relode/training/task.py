"""What a run needs to know about the job that it does."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from relode.config.pairs import allows_gauss_newton
from relode.config.settings import Settings
from relode.errors import InputError, SolveError
from relode.models.base import Model
from relode.optim.objective import Objective
from relode.training.stage import Stages

Metrics = dict[str, Any]
# A figure, or the bytes of a GIF.
Figures = dict[str, Figure | bytes]


class Task:
    """The constructor reads the data and builds the first model. It refuses what cannot work.

    A resumed run calls `stages` again, and gives each finished stage its stored weights and outcome in place
    of training it. So the stages must follow from the settings, the data and earlier outcomes alone. PyTorch's
    generator is seeded before the constructor and before each stage is asked for, and the default dtype is set.
    """

    model: Model  # always the best so far: it is saved even if training fails
    stage_count = 1  # at most; trainer.max_steps is shared among them

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.dtype, self.device = torch.get_default_dtype(), device_of(settings)
        self.notes: list[str] = []  # sentences for the user, shown after the results
        self._hash = hashlib.sha256()

    def stages(self) -> Stages:
        yield from ()

    def objective(self) -> Objective:
        """The training loss at `model`'s weights, for the gradient test."""
        raise InputError(f"model={self.settings.model.kind} is not trained, so it has no gradient to test.")

    def restore(self, model: Model) -> None:
        """Take over the model of a saved run with these settings."""
        self.model = model

    def score(self) -> Metrics:
        raise NotImplementedError

    def figures(self) -> Figures:
        """Called after `score`."""
        raise NotImplementedError

    def tables(self) -> dict[str, dict[str, Any]]:
        """Further files for the run's folder: the columns of each, by its name."""
        return {}

    def tensor(self, values: Any) -> Tensor:
        values = torch.as_tensor(values, device=self.device)
        return values.to(self.dtype) if values.is_floating_point() else values

    def identify(self, *arrays: np.ndarray) -> None:
        """Add arrays to the data's hash."""
        for array in arrays:
            self._hash.update(np.ascontiguousarray(array).data)

    @property
    def data_hash(self) -> str:
        return self._hash.hexdigest()

    def optimizer(self, best: str, first_order: str = "adam") -> str:
        """The user's optimiser, or else the task's `best`, or `first_order` where Gauss-Newton cannot serve."""
        settings = self.settings
        if settings.optimizer.kind != "auto":
            return settings.optimizer.kind
        if settings.optimizer.lr or settings.trainer.gradient_clip_val:
            return "adam"
        alone = (settings.trainer.devices or 1) == 1
        return (
            first_order if best == "gauss_newton" and not (alone and allows_gauss_newton(settings)) else best
        )

    def refined(self, score: Callable[[], Metrics], key: str, floor: float = 0.0) -> Metrics:
        """`score()`, and beside it the same under a much finer solver, with a warning if they disagree on `key`.

        They disagree if a share falls by a point, or an error grows by a quarter and by more than `floor`.
        """
        numerics, metrics = self.model.numerics, score()
        assert numerics is not None
        try:
            with numerics.using(solver=numerics.refined()):
                finer = score()
        except SolveError as error:
            warning = f"Under a much finer solver the model fails, so it depends on its coarse steps. {error}"
            return metrics | {"refined/agrees": False, "refined/warning": warning}
        before, after = metrics[key], finer[key]
        is_share = key.endswith(("accuracy", "iou"))
        worse = before - after > 0.01 if is_share else after - before > max(before / 4, floor)
        metrics |= {f"refined/{name}": value for name, value in finer.items()}
        metrics["refined/agrees"] = math.isfinite(after) and not worse
        if not metrics["refined/agrees"]:
            remedy = (
                "tighter tolerances" if self.settings.solver.adaptive else "more solver.steps, or solver=rk4"
            )
            metrics["refined/warning"] = (
                f"Under a much finer solver {key} goes from {before:.4g} to {after:.4g}: the model has overfitted "
                f"its discretisation. Its predictions use the solver it was trained with, so they stand, but its field "
                f"is no law. For a true ODE, train with {remedy}."
            )
        return metrics


def device_of(settings: Settings) -> torch.device:
    accelerator = settings.trainer.accelerator
    if accelerator in ("gpu", "cuda") and not torch.cuda.is_available():
        raise InputError(f"trainer.accelerator={accelerator}, but PyTorch finds no CUDA device. Use cpu.")
    return torch.device("cuda" if accelerator not in (None, "cpu") and torch.cuda.is_available() else "cpu")
