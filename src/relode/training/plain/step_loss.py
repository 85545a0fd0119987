"""A LightningModule's `training_step` on one batch, as losses of its weights that change nothing else."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from relode.optim.objective import Objective, trainable
from relode.training.plain.hooks import overriding
from relode.training.snapshot import Snapshot

# A loss, and the weights that an optimiser would move by its gradient.
Descent = tuple[Tensor, list[nn.Parameter]]


class StepLoss(Objective):
    """The loss of the step's `number`-th descent, over that descent's `weights`.

    Every call finds the module as it was at the `start`, and so draws the same random numbers.
    """

    suspect = "the training_step or what it calls"

    def __init__(
        self, module: LightningModule, batch: Any, index: int, number: int, weights: list[nn.Parameter]
    ) -> None:
        super().__init__()
        self.module, self.arguments, self.number = module, (batch, index), number
        self.start, moved = Snapshot(module), set(weights)
        self.weights = {name: weight for name, weight in module.named_parameters() if weight in moved}

    def named_parameters(self, *_: Any, **__: Any) -> Any:
        return iter(self.weights.items())

    def loss(self) -> Tensor:
        self.start.restore()
        return descents(self.module, *self.arguments)[self.number][0]


def step_losses(module: LightningModule, batch: Any, index: int) -> list[Objective]:
    """One for each time that the step has an optimiser step."""
    start = Snapshot(module)
    found = descents(module, batch, index)
    start.restore()
    return [StepLoss(module, batch, index, number, weights) for number, (_, weights) in enumerate(found)]


def descents(module: LightningModule, batch: Any, index: int) -> list[Descent]:
    """Runs the step without logging, backpropagating or changing a weight. It may itself call autograd."""
    rehearsal = Rehearsal(module)
    with rehearsal.standing_in(), torch.enable_grad():
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        output = module.training_step(batch, index) if takes_index else module.training_step(batch)
    if not module.automatic_optimization:
        return rehearsal.finished()
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return [] if loss is None else [(loss.reshape(()), trainable(module))]


class Rehearsal:
    """Notes which losses manual optimisation backpropagates before each step of an optimiser."""

    def __init__(self, module: LightningModule) -> None:
        self.module, self.descents = module, list[Descent]()
        self.losses: list[Tensor] = []  # since the last step
        self.last_losses: list[Tensor] = []

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """A step may also go past Lightning, to `loss.backward()` and to the bare optimisers."""
        optimizers = [_IdleOptimizer(optimizer, self.step) for optimizer in self.module.trainer.optimizers]
        with ExitStack() as stack:
            stack.enter_context(overriding(self.module, **self._methods(optimizers)))
            if not self.module.automatic_optimization:
                stack.enter_context(overriding(torch.autograd, backward=self.backward))
                for idle in optimizers:
                    stack.enter_context(overriding(idle.real, step=idle.step, zero_grad=_nothing))
            yield

    def backward(self, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
        """As `torch.autograd.backward`, which `Tensor.backward` calls."""
        outputs = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        factors = [grad_tensors] if isinstance(grad_tensors, Tensor) else grad_tensors
        for output, factor in zip(outputs, factors or [None] * len(outputs), strict=True):
            self.losses.append(output.reshape(()) if factor is None else (output * factor.detach()).sum())

    def _methods(self, optimizers: list[Any]) -> dict[str, Any]:
        schedulers = [_Idle(config.scheduler) for config in self.module.trainer.lr_scheduler_configs]
        silent = ("log", "log_dict", "clip_gradients", "toggle_optimizer", "untoggle_optimizer")
        return dict.fromkeys(silent, _nothing) | {
            "manual_backward": lambda loss, gradient=None, *_, **__: self.backward(loss, gradient),
            "optimizers": lambda *_, **__: optimizers[0] if len(optimizers) == 1 else optimizers,
            "lr_schedulers": lambda: schedulers[0] if len(schedulers) == 1 else schedulers or None,
        }

    def step(self, weights: list[nn.Parameter]) -> None:
        """Several optimisers may step on one backward pass."""
        self.last_losses, self.losses = self.losses or self.last_losses, []
        if self.last_losses:
            self.descents.append((torch.stack(self.last_losses).sum(), weights))

    def finished(self) -> list[Descent]:
        """A gradient that is being accumulated has had no step yet."""
        if self.losses:
            self.step(trainable(self.module))
        return self.descents


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Idle:
    """An optimiser or a scheduler that can be read, but does not step."""

    step = zero_grad = _nothing

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class _IdleOptimizer(_Idle):
    def __init__(self, real: Any, note_step: Callable[[list[nn.Parameter]], None]) -> None:
        super().__init__(real)
        self.note_step = note_step

    def toggle_model(self, *_: Any, **__: Any) -> Any:
        return nullcontext()

    def step(self, closure: Callable[[], Any] | None = None, **_: Any) -> None:
        if closure:
            closure()
        weights = [weight for group in self.real.param_groups for weight in group["params"]]
        self.note_step([weight for weight in weights if weight.requires_grad])
