"""What a user's training takes, and whether it is still sound."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback
from torch import Tensor
from torch.nn.parameter import is_lazy

from relode.errors import InputError, RelodeError, SolveError
from relode.ode.integrator import Integrator
from relode.timing import working_seconds
from relode.training.internals import counters
from relode.training.lightning import usual_log_gap
from relode.training.logbook import Spent
from relode.training.options import TrainerOptions
from relode.training.ranks import batch_statistics


class Meter(Callback):
    """Counts the seconds of training, and the evaluations within its batches, which leaves out validation's."""

    def __init__(self, integrator: Integrator | None, log_gap: int | None) -> None:
        self.integrator, self.log_gap = integrator, log_gap
        self.seconds, self.forward, self.backward = 0.0, 0, 0
        self.validated: list[float] | None = None  # the `validated_state` of the latest validation
        self._began: float | None = None
        self._trainer: Any = None

    def spent(self) -> Spent:
        running = 0.0 if self._began is None else working_seconds() - self._began
        return Spent(
            seconds=self.seconds + running,
            evaluations=self.forward + self.backward,
            steps=self._trainer and self._trainer.global_step,
        )

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("forward", "backward", "validated")}
        return state | {
            "seconds": self.spent().seconds,
            "paths": dict(self.integrator.paths) if self.integrator else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds, self.forward, self.backward = state["seconds"], state["forward"], state["backward"]
        self.validated = state["validated"]
        if self.integrator:
            self.integrator.paths |= state["paths"]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._trainer = trainer
        self._began, steps = working_seconds(), trainer.estimated_stepping_batches
        trainer.log_every_n_steps = self.log_gap or (
            usual_log_gap(steps) if steps > 0 else trainer.log_every_n_steps
        )

    def on_train_end(self, *_: Any) -> None:
        self.seconds, self._began = self.spent().seconds, None

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self.validated = validated_state(trainer)

    def on_train_batch_start(self, *_: Any) -> None:
        self._before = self._counts()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        forward, backward = (now - before for now, before in zip(self._counts(), self._before, strict=True))
        self.forward, self.backward = self.forward + forward, self.backward + backward
        step = counters(trainer).stepped_batches
        if self.integrator and (step + 1) % trainer.log_every_n_steps == 0:
            for logger in trainer.loggers:
                logger.log_metrics(
                    {"step/forward_evaluations": forward, "step/backward_evaluations": backward}, step
                )

    def _counts(self) -> tuple[int, int]:
        if self.integrator is None:
            return 0, 0
        return self.integrator.stats.forward_evaluations, self.integrator.stats.backward_evaluations


def validated_state(trainer: Any) -> list[float]:
    """The step, and a checksum of the weights, since a module may end its training on earlier ones."""
    tensors = [
        x for x in trainer.lightning_module.state_dict().values() if isinstance(x, Tensor) and not is_lazy(x)
    ]
    return [trainer.global_step, *(x.sum().abs().item() for x in tensors)]


class FiniteLoss(Callback):
    """Lightning would train on with a NaN, and call the run finished."""

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        if not loss.isfinite().all():
            raise SolveError("The loss is not finite.")


class SharedStatistics(Callback):
    """Several ranks must share the statistics of their batches, unless the user accepts that they do not."""

    def __init__(self, options: TrainerOptions, device: str) -> None:
        self.is_needed = options.ranks > 1 and options.sync_batchnorm is not False
        self.is_possible = device == "cuda"

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """By now `setup` and `configure_model` have built their layers."""
        self.check(module)

    def check(self, module: Any) -> None:
        if self.is_needed and not self.is_possible and (layer := batch_statistics(module)):
            raise InputError(
                f"The model's {layer} would see only one rank's share of each batch, and PyTorch synchronises it only "
                "on GPUs. Use one device or GroupNorm, or accept that with trainer.sync_batchnorm=false."
            )


@contextmanager
def explaining_dtypes() -> Iterator[None]:
    """Most modules are written for PyTorch's float32, and a run's default is float64."""
    try:
        yield
    except RuntimeError as error:
        text = " ".join(str(error).split())
        is_mixture = re.search(r"\bfloat(tensor)?\b", text, re.I) and "double" in text.lower()
        if isinstance(error, RelodeError) or not is_mixture or torch.get_default_dtype() != torch.float64:
            raise
        raise InputError(
            f"The module mixes float32 with the run's float64: {text[:200].rstrip('.')}. Set trainer.precision=32, "
            "or drop its casts such as .float()."
        ) from None


def has_finite_weights(module: Any) -> bool:
    return all(weight.isfinite().all() for weight in module.parameters())
