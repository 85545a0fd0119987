"""Windows of tracks, laid side by side so that they are solved as one batch."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from relode.compiler.graph.module import GraphModule
from relode.ode.arguments import make_scheme
from relode.ode.backends import choose_for_jacobian
from relode.ode.derivatives.jacobians import trajectory_jacobian
from relode.ode.drive import Drive
from relode.ode.fields.chain import is_unchanged
from relode.ode.integrator import Integrator
from relode.ode.problem import Scheme
from relode.ode.solve import solve_scheme
from relode.ode.solvers import FixedStep, Solver
from relode.optim.least_squares.shooting.tracks import Tracks

# The rows of one batch. Its Jacobian is all that is ever held, so memory does not grow with the data.
BATCH_ROWS = 16_384


class Direct(NamedTuple):
    """A batch's `RepeatedSolve`, whose numbers are the trainable weights and then the `fixed` ones."""

    solve: Any
    fixed: np.ndarray
    evaluations: int


def as_array(values: Tensor | np.ndarray) -> np.ndarray:
    return (values.numpy(force=True) if isinstance(values, Tensor) else values).astype(np.float64, copy=False)


def alike(example: Tensor | np.ndarray, values: np.ndarray) -> Any:
    return example.new_tensor(values) if isinstance(example, Tensor) else values


class Batch:
    """The windows `span`. One that is shorter than the others stands still at its end.

    A window's last row is the next one's first, and belongs to that one: `owned` (T, windows) says which rows
    count, and `mask` (T, windows, k) which of their cells are measured.
    """

    def __init__(self, tracks: Tracks, span: slice, firsts: np.ndarray, lasts: np.ndarray) -> None:
        self.span, like = span, tracks.like
        wanted = firsts + np.arange(max((lasts - firsts).max(), 1) + 1)[:, None]
        rows = np.minimum(wanted, lasts)
        owned = wanted < lasts + np.isin(lasts, tracks.lasts)
        outputs, self.inputs = tracks.outputs[rows], tracks.inputs[rows]
        self.times, self.owned = tracks.times[rows], torch.from_numpy(owned).to(like.device)
        self.mask, self.targets = (owned[..., None] & ~np.isnan(outputs)) * 1.0, np.nan_to_num(outputs)
        sides = (outputs >= tracks.limits[1]) * 1.0 - (outputs <= tracks.limits[0])
        self.sides = sides if sides.any() else None
        coefficients = tracks.drive[rows[:-1]].swapaxes(1, 2)
        self.drive = Drive(like.new_tensor(coefficients)) if coefficients.size else None
        self._schemes: dict[Solver, Scheme] = {}
        self._repeated: dict[Any, Any] = {}  # by the graph and the solver

    def scheme(self, field: nn.Module, starts: Tensor, solver: Solver) -> Scheme:
        assert isinstance(solver, FixedStep)
        if solver not in self._schemes:
            self._schemes[solver] = make_scheme(field, starts, self.times, solver, self.drive)
        return self._schemes[solver].changed(field=field)

    def solve(self, field: nn.Module, starts: Tensor, integrator: Integrator) -> Tensor:
        """The states (T, windows, n), from the starts of all windows."""
        starts = starts[self.span]
        if isinstance(integrator.solver, FixedStep) and not (
            integrator.gradient == "adjoint" and torch.is_grad_enabled()
        ):
            scheme = self.scheme(field, starts, integrator.solver)
            return solve_scheme(scheme, starts, integrator.gradient, integrator.backend, integrator.stats)
        return integrator(field, starts, self.times, inputs=self.drive)

    def direct(self, field: nn.Module, starts: Tensor, integrator: Integrator) -> Direct | None:
        """Where the kernels know the field by its graph, and read its parameters as they are."""
        if not (
            isinstance(integrator.solver, FixedStep)
            and (is_unchanged(field) or isinstance(field, GraphModule))
        ):
            return None
        starts, parameters = starts[self.span].detach(), list(field.parameters())
        scheme = self.scheme(field, starts, integrator.solver)
        found = (
            choose_for_jacobian(integrator.backend, scheme, starts, each=True)
            .settle(integrator.backend, integrator.stats)
            .field
        )
        if found is None or found.nodes > 1 or [*map(id, found.weights)] != [*map(id, parameters)]:
            return None
        if len({weight.requires_grad for weight in parameters}) > 1:
            return None
        if (key := (found.graph, integrator.solver)) not in self._repeated:
            from relode.ode.cpu.repeated import RepeatedSolve  # it loads Numba

            self._repeated[key] = RepeatedSolve(found, scheme, starts)
        fixed = [*(weight for weight in parameters if not weight.requires_grad), *found.data]
        numbers: list[Any] = [as_array(each) if isinstance(each, Tensor) else each for each in fixed]
        return Direct(self._repeated[key], np.concatenate([[], *numbers], None), scheme.evaluations)

    def differentiate(
        self, field: nn.Module, starts: Tensor, integrator: Integrator, rows: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The states, and the derivatives of their first `rows` components and of the last state by (weights, start)."""
        starts = starts[self.span]
        scheme = self.scheme(field, starts, integrator.solver)
        return trajectory_jacobian(scheme, starts, rows, integrator.backend, integrator.stats)

    def active(self, outputs: Tensor | np.ndarray) -> np.ndarray:
        """`mask`, without the saturated cells whose output is beyond the limit, as it may be."""
        if self.sides is None:
            return self.mask
        return self.mask * (self.sides * (as_array(outputs) - self.targets) <= 0)

    def residuals(self, outputs: Any) -> Any:
        return (outputs - alike(outputs, self.targets)) * alike(outputs, self.active(outputs))


class Windows:
    """Window j runs from row `firsts[j]` to `lasts[j]`; `joined[j]` says whether window j + 1 goes on from it."""

    def __init__(self, tracks: Tracks, length: int) -> None:
        counts = np.maximum(-(-(tracks.sizes - 1) // length), 1)
        track = np.repeat(np.arange(len(counts)), counts)
        place = np.arange(len(track)) - (counts.cumsum() - counts)[track]
        self.firsts, self.lasts = (
            tracks.firsts[track] + (place + end) * (tracks.sizes - 1)[track] // counts[track]
            for end in (0, 1)
        )
        self.length, self.cells, self.joined = length, tracks.cells, np.diff(track) == 0
        self.leading = np.flatnonzero(place == 0)
        # The kernels solve 32 windows at a time, and at least 4.
        size = BATCH_ROWS // length // 32 * 32 or (32 if length <= BATCH_ROWS // 4 else 4)
        spans = [slice(first, first + size) for first in range(0, len(track), size)]
        self.batches = [Batch(tracks, span, self.firsts[span], self.lasts[span]) for span in spans]

    def __len__(self) -> int:
        return len(self.firsts)

    @torch.no_grad()
    def states(self, field: nn.Module, starts: Tensor, integrator: Integrator) -> Tensor:
        """The state at every row of the tracks."""
        parts = [
            batch.solve(field, starts, integrator).transpose(0, 1)[batch.owned.T] for batch in self.batches
        ]
        return torch.cat(parts)


_MADE: WeakKeyDictionary[Tracks, dict[int, Windows]] = WeakKeyDictionary()


def windows_of(tracks: Tracks, length: int | None = None) -> Windows:
    """Each track cut into equal windows of at most `length` intervals; by default not cut at all."""
    length, made = (
        max(min(length or len(tracks), int(tracks.sizes.max()) - 1), 1),
        _MADE.setdefault(tracks, {}),
    )
    if length not in made:
        made[length] = Windows(tracks, length)
    return made[length]
