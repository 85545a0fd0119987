"""What the built-in fields share: weights that are functions of time, and the activations."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from relode import limits
from relode.errors import InputError, suggest
from relode.ode.controls import Control
from relode.ode.step_time import step_time_of

# Each is also an operation of the graph, under the same name.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    # PyTorch's own threshold, 20, leaves a jump of 2e-9.
    "softplus": partial(nn.functional.softplus, threshold=40),
    "sin": torch.sin,
}
# A deep net starts as a discretisation of a rough function of time, not as noise that averages out.
INITIAL_PIECES = 8


class ControlledField(nn.Module):
    """A field whose parameters each hold one copy of a weight for every node of `control`."""

    def __init__(self, control: Control, activation: str) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise InputError(f"'{activation}' is not an activation. {suggest(activation, ACTIVATIONS)}")
        self.control = control
        self.activation = activation
        self.names: list[str] = []

    def add_weight(self, name: str, *shape: int, gain: float = 1.0) -> None:
        """A Glorot-uniform weight of `shape` at each node; gain 0 makes it zero."""
        limits.check_count("The number of weights", self.control.nodes * math.prod(shape), limits.WEIGHTS)
        coarse = self.control.coarsened(math.ceil(self.control.pieces / INITIAL_PIECES))
        if coarse.kind == "polynomial":
            coarse = self.control.coarsened(self.control.nodes)
        values = torch.zeros(coarse.nodes, *shape)
        if gain:
            for node in values:
                nn.init.xavier_uniform_(node, gain)
        carry = torch.tensor(coarse.prolongation(self.control), dtype=values.dtype)
        self.register_parameter(name, nn.Parameter(torch.tensordot(carry, values, 1)))
        self.names.append(name)

    def stored(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.names]

    def expand(self, *stored: Tensor) -> Sequence[Tensor]:
        """The weights that `velocity` takes, at all nodes, as an affine function of the stored ones."""
        return stored

    def velocity(self, weights: Sequence[Tensor], y: Tensor, u: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward(self, t: Tensor, y: Tensor, u: Tensor | None = None) -> Tensor:
        return self.evaluate(lambda: self.expand(*self.stored()), t, y, u)

    def evaluate(
        self, table: Callable[[], Sequence[Tensor]], t: Tensor, y: Tensor, u: Tensor | None = None
    ) -> Tensor:
        """The field at `t` with the weights `table()`."""
        step = step_time_of(t, self.control)
        if self.control in step.memo:  # a caller that maps over times gives every node's share
            return self.velocity([torch.tensordot(step.memo[self.control], w, 1) for w in table()], y, u)
        # A solver also evaluates without a gradient, and weights that were made then would pass none on.
        known = step.memo.setdefault(self, {})
        if torch.is_grad_enabled() not in known:
            # Indexing node by node would cost a full-size zero gradient for each step.
            known[torch.is_grad_enabled()] = list(zip(*(weight.unbind() for weight in table()), strict=True))
        nodes = known[torch.is_grad_enabled()]
        if len(nodes) == 1:
            return self.velocity(nodes[0], y, u)
        first, shares = step.mix(self.control)
        if len(shares) == 1:
            return self.velocity(nodes[first], y, u)
        stacks = [torch.stack(weight) for weight in zip(*nodes[first : first + len(shares)], strict=True)]
        if shares.shape[1] == 1:
            share = y.new_tensor(shares[:, 0])
            return self.velocity([torch.tensordot(share, stack, 1) for stack in stacks], y, u)
        own = [torch.tensordot(y.new_tensor(shares.T), stack, 1) for stack in stacks]
        return torch.vmap(self.velocity, in_dims=(0, 0, None if u is None else 0))(own, y, u)

    def extra_repr(self) -> str:
        return f"{self.control}, activation={self.activation}"
