"""The Jacobian of a discrete solve, or of a stack of layers, as a linear operator."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from relode import limits
from relode.errors import InputError, SolveError
from relode.ode.arguments import Times, check_precision, check_state, make_scheme, read_inputs, read_times
from relode.ode.backends import check_backend, choose_for_jacobian
from relode.ode.derivatives.linearised import lent, trainable
from relode.ode.eager.products import AutogradJacobian
from relode.ode.eager.stepping import integrate, march
from relode.ode.methods import failures
from relode.ode.moving_times import movable
from relode.ode.problem import Field, Scheme
from relode.ode.solvers import FixedStep

Layer = Callable[[Tensor], Tensor]
DEFAULT_SOLVER = FixedStep()


class Products(Protocol):
    """A Jacobian as the kernels or autograd give it."""

    def push(self, change: Tensor) -> Tensor: ...

    def pull(self, cotangent: Tensor) -> Tensor: ...

    def dense(self) -> Tensor: ...


class System(NamedTuple):
    """The sensitivity equations δyⱼ₊₁ = Tⱼ·δyⱼ + Rⱼ·δθ, with `transitions` Tⱼ and `sources` Rⱼ.

    Assembled, `matrix` @ S = `right_side`, where S stacks ∂yⱼ/∂(θ, y₀) for j = 0, 1, …: the matrix has
    identities on its diagonal and −Tⱼ below it.
    """

    transitions: list[Tensor]
    sources: list[Tensor]
    matrix: Tensor
    right_side: Tensor


class Sensitivity:
    """J = ∂states/∂(θ, y₀) of a fixed-step solve, which takes the same arguments as `solve`.

    The rows are the entries of `states`. The columns are those of the field's trainable parameters θ, in
    the order of `field.parameters()`, and then those of y0. J stays that of the weights it was made with.
    """

    states: Tensor
    backend: str
    _products: Products

    def __init__(
        self,
        field: Field,
        y0: Tensor,
        times: Times,
        *,
        solver: FixedStep = DEFAULT_SOLVER,
        inputs: Tensor | None = None,
        hold: str | None = None,
        backend: str = "auto",
    ) -> None:
        if not isinstance(solver, FixedStep):
            raise InputError("Sensitivities are those of a discrete solve, so they need a relode.FixedStep.")
        check_backend(backend)
        if movable(times) is not None:
            raise InputError(
                "A Sensitivity has no columns for the times, so no gradient for times. Detach them."
            )
        points = read_times(times, y0)
        check_precision(field, y0)
        with self._linearised_at(field, y0):
            scheme = make_scheme(field, y0, points, solver, read_inputs(inputs, hold, points, y0))
            self._layers: Sequence[Layer] = [partial(_step, scheme, j) for j in range(len(scheme.grid))]
            choice = choose_for_jacobian(backend, scheme, self._start, each=False).settle(backend)
            if (fused := choice.jacobian(scheme, self._start)) is not None:
                self._products, self.states, self.backend = fused, fused.solve(), "fused"
            else:
                self._record(integrate(scheme, self._start))
                failures.check_states(scheme.grid, self.states, partial(march, scheme))

    @classmethod
    def of_layers(cls, layers: Iterable[nn.Module], y0: Tensor) -> "Sensitivity":
        """J of the last output of `layers` applied in turn, which may change the state's shape."""
        check_state(y0)
        self, stack = cls.__new__(cls), nn.Sequential(*layers)
        self._layers = list(stack)
        with self._linearised_at(stack, y0):
            self._record(stack(self._start.clone()))
        if not self.states.isfinite().all():
            raise SolveError("The layers' output is non-finite. Check their weights and y0.")
        return self

    @property
    def shape(self) -> tuple[int, int]:
        return self.states.numel(), sum(source.numel() for source in (*self._weights.values(), self._start))

    def matvec(self, v: Tensor) -> Tensor:
        """J·v, flat, by forward substitution."""
        return self._products.push(self._vector("v", v, self.shape[1]))

    def rmatvec(self, w: Tensor) -> Tensor:
        """Jᵀ·w, flat, by backward substitution; w is flat or has the shape of `states`."""
        w = torch.as_tensor(w, dtype=self.states.dtype)
        w = w.reshape(-1) if w.shape == self.states.shape else w
        return self._products.pull(self._vector("w", w, self.shape[0]))

    def dense(self) -> Tensor:
        _check_size(*self.shape)
        return self._products.dense()

    def system(self) -> System:
        """The blocks of every step or layer, and the block bidiagonal system that they form."""
        weights, state = list(self._weights.values()), self._start
        count, sizes, blocks = self.shape[1] - state.numel(), [state.numel()], []
        with lent(self._owner, self._weights), torch.enable_grad():
            with torch.no_grad():
                for layer in self._layers:
                    state = layer(state.clone())
                    sizes.append(state.numel())
                    _check_size(sum(sizes), sum(sizes) + self.shape[1])
            state = self._start
            for layer in self._layers:
                before = state.detach().requires_grad_()
                state = layer(before.clone())
                blocks.append(AutogradJacobian(state.reshape(-1), [*weights, before]).dense())
        edges = [0, *accumulate(sizes)]
        matrix = torch.eye(edges[-1]).to(self.states)
        right_side = matrix.new_zeros(edges[-1], self.shape[1])
        right_side[: sizes[0], count:] = matrix[: sizes[0], : sizes[0]]
        for j, block in enumerate(blocks):
            matrix[edges[j + 1] : edges[j + 2], edges[j] : edges[j + 1]] = -block[:, count:]
            right_side[edges[j + 1] : edges[j + 2], :count] = block[:, :count]
        return System([b[:, count:] for b in blocks], [b[:, :count] for b in blocks], matrix, right_side)

    @contextmanager
    def _linearised_at(self, owner: Field, y0: Tensor) -> Iterator[None]:
        if torch.is_inference_mode_enabled():
            raise InputError(
                "Sensitivities need autograd, which inference mode forbids. Use torch.no_grad()."
            )
        self._owner, self._start = owner, y0.detach().clone().requires_grad_()
        self._weights = {name: w.detach().clone().requires_grad_() for name, w in trainable(owner).items()}
        with lent(owner, self._weights), torch.enable_grad():
            yield

    def _record(self, states: Tensor) -> None:
        self._products = AutogradJacobian(states.reshape(-1), [*self._weights.values(), self._start])
        self.states, self.backend = states.detach(), "torch"

    def _vector(self, name: str, vector: Tensor, length: int) -> Tensor:
        vector = torch.as_tensor(vector, dtype=self.states.dtype, device=self.states.device).detach()
        if vector.shape != (length,):
            raise InputError(
                f"J has shape {self.shape}, so {name} needs ({length},), not {tuple(vector.shape)}."
            )
        return vector


def _step(scheme: Scheme, index: int, state: Tensor) -> Tensor:
    return integrate(scheme.section(index, index + 1, np.array([index + 1])), state)[0]


def _check_size(rows: int, columns: int) -> None:
    if rows * columns > limits.JACOBIAN:
        raise InputError(
            f"A dense matrix of {rows:,} × {columns:,} is past the limit of {limits.JACOBIAN:,} entries. "
            "Use matvec and rmatvec, or fewer samples."
        )
