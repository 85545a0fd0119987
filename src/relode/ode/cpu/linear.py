"""The Jacobian J = ∂states/∂(θ, y₀) of given steps, on the kernels.

θ is the field's trainable parameters. The kernels know the weights that are made from them, such as K − Kᵀ or
exp(log k), so their products are chained with those of that map, which autograd has recorded.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.field import GraphField
from relode.ode.cpu.launch import Bound, Launch
from relode.ode.eager.products import AutogradJacobian, flat
from relode.ode.methods import failures
from relode.ode.methods.grid import Grid
from relode.ode.problem import Scheme, trainable


class FusedJacobian:
    """The products need `solve` to have been called."""

    def __init__(self, field: GraphField, scheme: Scheme, y0: Tensor) -> None:
        self.field, self.scheme, self.y0 = field, scheme, y0
        self.launch, self.parameters = Launch(field, y0, scheme.drive), list(trainable(scheme.field).values())
        self.rows = self.launch.rows(y0).copy()
        field.count(scheme.evaluations)

    def solve(self) -> Tensor:
        rows, self.tape = self.launch.forward(self._bind(), self.rows, "records")
        return self._checked(rows)

    def push(self, change: Tensor) -> Tensor:
        launch, count = self.launch, len(change) - self.y0.numel()
        weights = np.zeros(launch.parameters, launch.dtype)
        if count and launch.parameters:
            weights[launch.order()] = self._expansion.push(change[:count]).numpy(force=True)
        start = launch.rows(change[count:].reshape(self.y0.shape), with_own=False)
        return launch.states(launch.tangent(self._bind("push"), self.tape, start, weights)).reshape(-1)

    def pull(self, cotangent: Tensor) -> Tensor:
        launch = self.launch
        rows = launch.rows(cotangent.reshape(-1, *self.y0.shape), with_own=False)
        start, weights = launch.backward(self._bind("pull"), self.rows, self.tape, rows)
        return flat([self._untied(torch.from_numpy(weights[launch.order()])[None]), launch.states(start)])

    def pull_each(self, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        """From the last state's cotangent to the gradients of each row of y0, for itself and for θ."""
        launch = self.launch
        rows = launch.rows(torch.stack([torch.zeros_like(cotangent), cotangent]), with_own=False)
        start, each = launch.backward(self._bind("pull", each=True), self.rows, self.tape, rows, each=True)
        gradient = torch.from_numpy(each)
        if len(each) > len(self.y0):
            gradient = gradient.unflatten(0, (len(self.y0), -1)).sum(1)
        return launch.states(start), self._untied(gradient)

    def of_each(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """As `trajectory_jacobian`, for the kernels' samples."""
        states, *matrices = self.launch.jacobian(self._bind("pull", each=True), self.rows, rows)
        checked = self._checked(states)
        at_outputs, final = (self._untied(torch.from_numpy(matrix)) for matrix in matrices)
        return checked, at_outputs, final

    def dense(self) -> Tensor:
        samples, width = self.field.samples, self.launch.moving
        shared, by_start = self.of_each(width)[1].transpose(0, 1).tensor_split([-width], dim=-1)
        spread = torch.diag_embed(by_start.movedim(1, -1), dim1=1, dim2=3).flatten(-2).flatten(1, 2)
        shared = shared.flatten(1, 2)
        if self.field.layout is not None:
            order = torch.from_numpy(self.field.layout.reshape(samples * width).argsort())
            shared, spread = shared[:, order], spread[:, order][:, :, order]
        return torch.cat([shared, spread], dim=-1).flatten(0, 1)

    @cached_property
    def _expansion(self) -> AutogradJacobian:
        with torch.enable_grad():
            return AutogradJacobian(
                flat([weight.to(self.y0.dtype) for weight in self.field.weights]), self.parameters
            )

    def _bind(self, product: str | None = None, each: bool = False) -> Bound:
        return self.launch.bind(self.scheme.grid, self.scheme.tableau, product, each)

    def _checked(self, rows: np.ndarray) -> Tensor:
        def march(grid: Grid, state: Tensor) -> Tensor:
            return launch.states(
                launch.forward(launch.bind(grid, self.scheme.tableau), launch.rows(state))[0]
            )

        launch = self.launch
        states = launch.states(rows)
        failures.check_states(self.scheme.grid, states, march)
        return states

    def _untied(self, derivative: Tensor) -> Tensor:
        """Turn the leading columns, which are for the kernels' weights, into those for the parameters."""
        parameters, weights = self.parameters, self.field.weights
        if len(parameters) == len(weights) and all(a is b for a, b in zip(parameters, weights, strict=True)):
            return derivative
        sizes = [weight.numel() for weight in weights]
        rows, rest = derivative.flatten(0, -2).tensor_split([sum(sizes)], dim=1)
        moving = [
            (w, part) for w, part in zip(weights, rows.split(sizes, dim=1), strict=True) if w.requires_grad
        ]

        def untied(*parts: Tensor) -> tuple[Tensor, ...]:
            cotangents = [
                part.view(weight.shape).to(weight.dtype)
                for (weight, _), part in zip(moving, parts, strict=True)
            ]
            sources = [weight for weight, _ in moving]
            return torch.autograd.grad(
                sources, parameters, cotangents, retain_graph=True, materialize_grads=True
            )

        if moving and parameters and len(rows):
            found = torch.vmap(untied)(*(part for _, part in moving))
            columns = [part.detach().reshape(len(rows), -1).to(rows) for part in found]
        else:
            columns = [rows.new_zeros(len(rows), parameter.numel()) for parameter in parameters]
        return torch.cat([*columns, rest], dim=1).unflatten(0, derivative.shape[:-1])
