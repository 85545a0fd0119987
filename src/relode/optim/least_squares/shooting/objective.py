"""The loss of multiple shooting, and its Gauss-Newton model."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import SolveError
from relode.ode.integrator import Integrator
from relode.optim.least_squares.shooting.output_map import OutputMap
from relode.optim.least_squares.shooting.schur import Bordered, on_one_thread
from relode.optim.least_squares.shooting.windows import Batch, Direct, Windows, alike, as_array
from relode.optim.objective import Objective, assign, flatten, trainable

# Jacobians of up to so many entries are kept, to correct each step for curvature.
KEPT_ENTRIES = 2**25


class Decay(NamedTuple):
    """Σ rates·(θ − anchor)² over the field's weights. Those that are `physical` have units of their own."""

    rates: Tensor
    anchor: Tensor
    physical: Tensor


class StatePrior(NamedTuple):
    """‖root·s − offset‖² for the first state s of each track: `root` is (n, n), and `offsets` (tracks, n)."""

    root: Tensor
    offsets: Tensor


class Residuals(NamedTuple):
    """Tensors or arrays. The loss is their sum of squares, divided by the number of measured cells."""

    misfits: list[Any]  # of each batch: (T, windows, k)
    gaps: Any  # (windows − 1, n)
    prior: Any  # (tracks, n), or no rows without a prior
    offsets: Any  # (weights,)

    def squares(self) -> Any:
        return sum(flat @ flat for flat in (part.reshape(-1) for part in (*self.misfits, *self[1:])))


class Shooting(Objective):
    """(Σ ‖outputs − data‖² + continuity·Σ ‖end of a window − start of the next‖² + prior) / cells + decay.

    The outputs are the leading components of the state, or what the `output_map` makes of it. The unknowns are
    `starts`, then the field's weights, then the map's.
    """

    def __init__(
        self,
        field: nn.Module,
        windows: Windows,
        starts: Tensor,
        integrator: Integrator,
        continuity: float,
        decay: Decay | None = None,
        prior: StatePrior | None = None,
        output_map: OutputMap | None = None,
    ) -> None:
        super().__init__()
        self.starts, self.field = nn.Parameter(starts.detach().clone()), field
        self.windows, self.integrator, self.prior, self.output_map = windows, integrator, prior, output_map
        self.weights = [*trainable(field), *(trainable(output_map) if output_map else ())]
        self.field_weights = sum(map(torch.numel, trainable(field)))
        nothing = starts.new_zeros(sum(map(torch.numel, self.weights)))
        self.decay = decay or Decay(nothing, nothing, nothing.bool())
        self.decay_roots, self.anchor = (
            (windows.cells * as_array(self.decay.rates)) ** 0.5,
            as_array(self.decay.anchor),
        )
        self.links, self.unknowns = continuity**0.5 * windows.joined[:, None], [self.starts, *self.weights]

    def loss(self) -> Tensor:
        if not torch.is_grad_enabled() and self._direct:
            with np.errstate(all="ignore"):
                return torch.tensor(self.residuals_at(self.point()).squares() / self.windows.cells)
        solutions = [batch.solve(self.field, self.starts, self.integrator) for batch in self.windows.batches]
        point = torch.cat([part.reshape(-1) for part in self.unknowns])
        return self.residuals(point, solutions).squares() / self.windows.cells

    def linearise(self) -> "LocalModel":
        with torch.no_grad(), np.errstate(all="ignore"):
            return LocalModel(self)

    def point(self) -> np.ndarray:
        """All unknowns, flat."""
        return np.concatenate([as_array(part) for part in self.unknowns], None)

    def residuals(self, point: Any, solutions: list[Any]) -> Residuals:
        (starts, weights), prior = self._parted(point), self.prior
        ends = (torch.cat if isinstance(point, Tensor) else np.concatenate)(
            [states[-1] for states in solutions]
        )
        root, offsets = (alike(point, as_array(part)) for part in prior) if prior else (None, None)
        return Residuals(
            [
                batch.residuals(self._outputs(batch, states, weights))
                for batch, states in zip(self.windows.batches, solutions, strict=True)
            ],
            alike(point, self.links) * (ends[:-1] - starts[1:]),
            starts[:0] if root is None else starts[self.windows.leading] @ root.T - offsets,
            alike(point, self.decay_roots) * (weights - alike(point, self.anchor)),
        )

    def residuals_at(self, point: np.ndarray) -> Residuals:
        """At other values of the unknowns, which stay as they are."""
        batches, (starts, weights) = self.windows.batches, self._parted(point)
        if self._direct:
            solutions = []
            for batch, (solve, fixed, evaluations) in zip(batches, self._direct, strict=True):
                self.integrator.stats.forward_evaluations += evaluations
                solutions.append(
                    _finite(solve.states(np.append(weights[: self.field_weights], fixed), starts[batch.span]))
                )
            return self.residuals(point, solutions)
        before = self.point()
        try:
            assign(self.unknowns, self.starts.new_tensor(point))
            with torch.no_grad():
                return self.residuals(
                    point, [as_array(x.solve(self.field, self.starts, self.integrator)) for x in batches]
                )
        finally:
            assign(self.unknowns, self.starts.new_tensor(before))

    def differentiate(self, index: int, point: np.ndarray) -> list[np.ndarray]:
        """Of that batch at the present `point`: its states, its outputs, and the derivatives of those outputs and of its
        last state by (weights, start)."""
        batch, (starts, weights) = self.windows.batches[index], self._parted(point)
        rows = starts.shape[1] if self.output_map and self.output_map.units else batch.mask.shape[2]
        states, derivatives, final = self._sensitivities(index, starts, weights[: self.field_weights], rows)
        if self.output_map:
            x, u = states.swapaxes(0, 1), batch.inputs.swapaxes(0, 1)
            by_state, by_weights = self.output_map.derivatives(x, u, self._map_weights(weights))
            if by_state is not None:
                derivatives = by_state @ derivatives
            if count := len(weights) - self.field_weights:
                derivatives, final = (
                    np.concatenate(
                        [matrix[..., : self.field_weights], new, matrix[..., self.field_weights :]], -1
                    )
                    for matrix, new in (
                        (derivatives, by_weights),
                        (final, np.zeros((*final.shape[:2], count))),
                    )
                )
        return [states, self._outputs(batch, states, weights), derivatives, final]

    def _sensitivities(
        self, index: int, starts: np.ndarray, weights: np.ndarray, rows: int
    ) -> list[np.ndarray]:
        """`Batch.differentiate`, on the kernels without its preparations."""
        batch, width = self.windows.batches[index], starts.shape[1]
        if not self._direct:
            return list(map(as_array, batch.differentiate(self.field, self.starts, self.integrator, rows)))
        solve, fixed, evaluations = self._direct[index]
        self.integrator.stats.forward_evaluations += evaluations
        self.integrator.stats.backward_evaluations += evaluations * width
        states, *matrices = solve.jacobian(np.append(weights, fixed), starts[batch.span], rows)
        return [_finite(states), *(as_array(matrix[..., -len(weights) - width :]) for matrix in matrices)]

    def _outputs(self, batch: Batch, states: Any, weights: Any) -> Any:
        """Tensors or arrays."""
        if not self.output_map:
            return states[..., : batch.mask.shape[2]]
        if isinstance(states, Tensor):
            return self.output_map(states, states.new_tensor(batch.inputs))
        return self.output_map.values(states, batch.inputs, self._map_weights(weights))

    def _map_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights[self.field_weights :] if len(weights) > self.field_weights else self._fixed_map_weights

    @cached_property
    def _fixed_map_weights(self) -> np.ndarray:
        assert self.output_map
        return as_array(flatten(self.output_map.parameters()))

    @cached_property
    def _direct(self) -> list[Direct]:
        found = [batch.direct(self.field, self.starts, self.integrator) for batch in self.windows.batches]
        return [own for own in found if own] if all(found) else []

    def _parted(self, point: Any) -> tuple[Any, Any]:
        return point[: self.starts.numel()].reshape(self.starts.shape), point[self.starts.numel() :]


def _finite(states: np.ndarray) -> np.ndarray:
    if not np.isfinite(states[-1]).all():
        raise SolveError("The solution is not finite. The steps may be too long, or it may blow up.")
    return as_array(states)


class LocalModel:
    """The `Linearisation` of shooting. Its steps bend with the loss's valleys, which are long and curved.

    After the usual step δ, the residuals differ from their linear prediction by some e. A second solve with the
    same factors takes e away: geodesic acceleration (Transtrum and Sethna 2012), with the step as the difference.
    """

    curvature = 1.0  # the damping is in the `units` of `Bordered.finish`

    @on_one_thread
    def __init__(self, objective: Shooting) -> None:
        self.objective, windows, starts = objective, objective.windows, objective.starts
        self.count, self.point, self.links = len(objective.decay_roots), objective.point(), objective.links
        self.system = system = Bordered(len(windows), starts.shape[1], self.count)
        entries = sum(batch.mask.size for batch in windows.batches) * (self.count + starts.shape[1])
        self.jacobians: list[np.ndarray] = []
        solutions, finals, pulls = [], [], []
        for index, batch in enumerate(windows.batches):
            states, outputs, derivatives, final = objective.differentiate(index, self.point)
            derivatives *= batch.active(outputs).swapaxes(0, 1)[..., None]
            jacobian = derivatives.reshape(len(derivatives), -1, derivatives.shape[-1])
            system.add_rows(batch.span, jacobian)
            pulls.append(_pull(jacobian, batch.residuals(outputs)))
            solutions.append(states)
            finals.append(final)
            self.jacobians += [jacobian] if self.count and entries <= KEPT_ENTRIES else []
        self.ends = self.links[..., None] * np.concatenate(finals)[:-1]
        system.add_gaps(self.links, self.ends)
        if objective.prior:
            system.diagonal[windows.leading] += as_array(objective.prior.root.T @ objective.prior.root)
        system.corner += np.diag(objective.decay_roots**2)
        residuals = objective.residuals(self.point, solutions)
        self.gradient = self._gradient(pulls, residuals)
        self.units = system.finish(objective.decay.physical.cpu().numpy())
        is_finite = np.isfinite(self.units.sum() + self.gradient.sum())
        self.loss = float(residuals.squares()) / windows.cells if is_finite else np.nan

    @on_one_thread
    @np.errstate(all="ignore")
    def step(self, damping: float) -> tuple[Tensor, float]:
        shifts = damping * self.units
        factors = self.system.factorise(shifts)
        change = -factors.solve(self.gradient)
        predicted = float(change @ (shifts * change - self.gradient)) / self.objective.windows.cells
        if self.jacobians:
            reached = self.objective.residuals_at(self.point + change)
            pulls = list(map(_pull, self.jacobians, reached.misfits))
            bend = -factors.solve(self._gradient(pulls, reached) + shifts * change)
            if bend @ (self.units * bend) < change @ (self.units * change):
                change += bend
        return self.objective.starts.new_tensor(change), predicted

    @on_one_thread
    def reduced(self) -> tuple[np.ndarray, np.ndarray, float]:
        """JᵀJ, Jᵀr and rᵀr for the weights, with the states at their best for any weights."""
        factors = self.system.factorise(np.zeros_like(self.units))
        partial, slope = factors.eliminate(self.gradient)
        return (
            factors.complement,
            slope[:, 0],
            self.loss * self.objective.windows.cells - float((partial**2).sum()),
        )

    def _gradient(self, pulls: list[np.ndarray], residuals: Residuals) -> np.ndarray:
        """Jᵀr, given each window's share from its own misfit."""
        each, gaps, prior = np.concatenate(pulls), residuals.gaps, self.objective.prior
        each[:-1] += (gaps[:, None] @ self.ends)[:, 0]
        states = each[:, self.count :]
        states[1:] -= self.links * gaps
        if prior:
            states[self.objective.windows.leading] += residuals.prior @ as_array(prior.root)
        return np.append(
            states, each[:, : self.count].sum(0) + self.objective.decay_roots * residuals.offsets
        )


def _pull(jacobian: np.ndarray, misfits: np.ndarray) -> np.ndarray:
    return (misfits.swapaxes(0, 1).reshape(len(jacobian), 1, -1) @ jacobian)[:, 0]
