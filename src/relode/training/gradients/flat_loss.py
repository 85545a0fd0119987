"""A task's loss as a function of flat weights, the same function at every call."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from relode.errors import InputError, SolveError
from relode.ode.integrator import Integrator, uncounted
from relode.ode.solvers import Adaptive, Replay, Stats
from relode.optim.objective import Objective, assign, flatten, trainable

KINKED = (
    "Relu",
    "LeakyRelu",
    "Prelu",
    "Threshold",
    "Hardtanh",
    "Abs",
    "Clamp",
    "Maximum",
    "Minimum",
    "Where",
)


class FlatLoss:
    """Weights and gradients go in and out as float64 on the CPU, whatever the objective computes in."""

    def __init__(self, objective: Objective, integrator: Integrator | None) -> None:
        self.objective, self.integrator, self.weights = objective, integrator, trainable(objective)
        if not self.weights:
            raise InputError("The model has no trainable parameters. Declare some as nn.Parameter.")
        objective.train().select(0)
        self.dtype, self.device = self.weights[0].dtype, self.weights[0].device
        self.start = flatten(self.weights).cpu().double()
        self.sizes = {
            name.removeprefix("network.").removeprefix("model."): weight.numel()
            for name, weight in objective.named_parameters()
            if weight.requires_grad
        }
        self.solver = integrator.solver if integrator else None
        self.solves = False  # whether the loss solves an ODE; known after `freeze`
        # Both are known once `exact` has been called.
        self.has_kinks = self.rounds = False

    def freeze(self, point: Tensor) -> float:
        """From now on an adaptive solver repeats the steps that it takes at `point`. Returns the loss there."""
        if isinstance(solver := self.solver, Adaptive):
            self.solver = Replay(**{field.name: getattr(solver, field.name) for field in fields(Adaptive)})
        stats = Stats()
        with self._at(point, stats=stats, gradient="direct"), torch.no_grad():
            loss = self.objective.loss().item()
        self.solves = stats.forward_evaluations > 0
        return loss

    def loss(self, point: Tensor) -> float:
        try:
            with self._at(point, gradient="direct"), torch.no_grad():
                return self.objective.loss().item()
        except SolveError:
            return math.inf

    def gradient(self, point: Tensor, **changes: Any) -> Tensor:
        with self._at(point, **changes):
            return self.backward(self.objective.loss()).cpu().double()

    def exact(self, point: Tensor, mode: str) -> Tensor:
        """The gradient by PyTorch's own backpropagation, whose graph also shows how rough the loss is."""
        with self._at(point, gradient=mode, backend="torch"):
            with _Rounding() as rounding:
                loss = self.objective.loss()
            self.has_kinks, self.rounds = _has_kinks(loss), rounding.seen
            return self.backward(loss).cpu().double()

    def backward(self, loss: Tensor) -> Tensor:
        if not loss.requires_grad:
            return torch.zeros_like(flatten(self.weights))
        return flatten(torch.autograd.grad(loss, self.weights, materialize_grads=True))

    @contextmanager
    def _at(self, point: Tensor, **changes: Any) -> Iterator[None]:
        """Dropout and the like draw the same numbers each time."""
        assign(self.weights, point)
        if isinstance(self.solver, Replay):
            self.solver.rewind()
        before = torch.get_default_dtype()
        using = uncounted(self.integrator, solver=self.solver, **changes)
        with using, torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.default_generator.manual_seed(0)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(0)
            torch.set_default_dtype(self.dtype)
            try:
                yield
            finally:
                torch.set_default_dtype(before)


class _Rounding(TorchFunctionMode):
    """Notices a differentiable value with fewer digits than float64."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = func(*args, **kwargs or {})
        self.seen |= isinstance(value, Tensor) and value.requires_grad and value.element_size() < 8
        return value


def _has_kinks(loss: Tensor) -> bool:
    pending: list[Any] = [loss.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            if node.name().startswith(KINKED):
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False
