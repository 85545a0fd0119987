"""One fitted ODE, and how it finds its state from warm-up rows."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn

from relode.errors import SolveError
from relode.identification.blackbox.confined import REACH, Confined, box
from relode.ode.integrator import Integrator
from relode.optim.least_squares.gauss_newton import GaussNewton
from relode.optim.least_squares.shooting import OutputMap, Shooting, StatePrior, Track, Tracks, windows_of
from relode.optim.least_squares.shooting.windows import as_array
from relode.optim.objective import trainable

# From this many records on, their first states say more about a new record's than the other states do.
MANY_RECORDS = 4
POINTS = 128  # training states that a member keeps, beside the extremes
# A hole is so many times as wide as the gaps between those states, and at least this share of their ranges.
HOLE_SPACINGS, LEAST_HOLE = 3, 0.1
LEAST_RANGE = 0.5  # deviations. Where the inputs act at once, a state may hardly have moved in training.
# Training states that are tried as a first guess of a state, and the readings by which each is judged.
TRIED_STARTS, TRIED_ROWS = 16, 32


def continuity(length: int) -> float:
    """A jump between two windows costs as much as a window that is off by that much for half its rows."""
    return length / 2


def minimise(objective: Shooting, steps: int, tolerance: float = 1e-3) -> float:
    """Gauss-Newton until the loss all but stands still. Returns the loss, which is inf if there is none."""
    optimizer, before = GaussNewton(trainable(objective), damping=1e-4), math.inf
    try:
        for _ in range(steps):
            loss = optimizer.step(objective=objective)
            if not math.isfinite(loss):
                return math.inf
            if optimizer.stalled or loss > (1 - tolerance) * before or loss < 1e-20:
                return loss
            before = loss
    except SolveError:
        return math.inf
    return before


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    weights = trainable(module)
    try:
        module.requires_grad_(False)
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


def _shrinkage(inputs: np.ndarray, hidden: np.ndarray) -> float:
    """The ridge penalty for regressing the records' first hidden states on their inputs.

    It is 1, unless a smaller one halves the leave-one-out error, as it does where a dose sets the state.
    """
    count, inputs, hidden = len(inputs), inputs - inputs.mean(0), hidden - hidden.mean(0)

    def left_out(shrinkage: float) -> float:
        gram = inputs.T @ inputs + (4 * shrinkage + 1e-3) * np.eye(inputs.shape[1])
        hat = inputs @ np.linalg.solve(gram, inputs.T) + 1 / count
        return float(np.sum(((hidden - hat @ hidden) / (1 - hat.diagonal())[:, None]) ** 2))

    best = min((0.1, 0.01, 0.001), key=left_out)
    return best if 2 * left_out(best) < left_out(1) else 1.0


class Forecasts:
    """Tracks to simulate, each from the state that its first `warmups` rows show."""

    def __init__(self, tracks: Sequence[Track], warmups: Sequence[int], like: Tensor) -> None:
        self.tracks, self.warmups = list(tracks), list(warmups)
        pairs = list(zip(tracks, warmups, strict=True))
        self.warm = Tracks((track[:rows] for track, rows in pairs), like)
        self.free = Tracks((track[rows - 1 :] for track, rows in pairs), like)
        # What is scored: the cells after the warm-up.
        self.targets = self.free.outputs.copy()
        self.targets[self.free.firsts] = np.nan
        self.horizons = self.free.times - self.free.times[self.free.firsts].repeat(self.free.sizes)


class Member(nn.Module):
    """A field in scaled units, with a Gaussian prior on its state x given the inputs u.

    Under that prior, root·((x, u) − centre) is as large as the noise on an output. `points` are some (x, u) of its
    training, the extremes among them if it `knows_ranges`. A field that `is_learnt` is confined far from them.
    Without an `output_map`, the outputs are the state's leading components.
    """

    centre: Tensor
    root: Tensor
    points: Tensor

    def __init__(
        self,
        field: nn.Module,
        width: int,
        inputs: int,
        is_learnt: bool = False,
        knows_ranges: bool = True,
        output_map: OutputMap | None = None,
    ) -> None:
        super().__init__()
        self.field, self.width, self.is_learnt, self.knows_ranges = field, width, is_learnt, knows_ranges
        self.output_map = output_map
        self.register_buffer("points", torch.zeros(POINTS + 2 * (width + inputs), width + inputs))
        self.register_buffer("centre", torch.zeros(width + inputs))
        self.register_buffer("root", 1e-3 * torch.eye(width, width + inputs))

    @property
    def is_confined(self) -> bool:
        return self.is_learnt and self.knows_ranges and not getattr(self.field, "is_linear", False)

    def outputs(self, states: Tensor, inputs: Tensor, count: int) -> Tensor:
        return self.output_map(states, inputs) if self.output_map else states[..., :count]

    @torch.no_grad()
    def along(self, states: Tensor, tracks: Tracks) -> np.ndarray:
        """The outputs of these states at the rows of the tracks."""
        return as_array(self.outputs(states, states.new_tensor(tracks.inputs), tracks.outputs.shape[1]))

    def shown(self, states: Tensor, tracks: Tracks) -> np.ndarray:
        """The same as they would be measured."""
        return self.along(states, tracks).clip(*tracks.limits)

    @np.errstate(over="ignore")
    def misfit(self, states: Tensor, tracks: Tracks) -> float:
        """The mean squared error of the outputs, which is never quite zero."""
        return (
            float(np.nansum((self.shown(states, tracks) - tracks.outputs) ** 2)) / max(tracks.cells, 1)
            + 1e-14
        )

    def learn_prior(self, states: Tensor, tracks: Tracks, variance: float, whole_records: bool) -> None:
        """From the fitted state at every row of `tracks`, whose outputs it misses by `variance`."""
        points = np.concatenate([states.cpu().numpy(), tracks.inputs], axis=1).astype(np.float64)
        rows = np.r_[np.linspace(0, len(points) - 1, POINTS).astype(int), points.argmin(0), points.argmax(0)]
        self.points = states.new_tensor(points[rows])
        outputs, spread = tracks.outputs.shape[1], np.atleast_2d(np.cov(points.T, ddof=0))
        slack = np.full(len(spread), 1e-3)
        if whole_records and len(tracks.each) >= MANY_RECORDS:
            points = points[tracks.firsts]
            shrinkage = _shrinkage(points[:, self.width :], points[:, outputs : self.width])
            spread = np.atleast_2d(np.cov(points.T))
            spread += shrinkage * np.diag(spread.diagonal()) / len(points)
            # However alike the records begin, a new one's outputs are believed.
            spread[np.diag_indices(outputs)] += 1
        else:
            shrinkage = 1.0
        slack[self.width :] += 3 * shrinkage / len(points)
        precision = np.linalg.inv(spread + np.diag(slack * (1 + spread.diagonal())))
        root = np.linalg.cholesky(precision).T[: self.width] * max(variance, 1e-12) ** 0.5
        self.centre, self.root = states.new_tensor(points.mean(0)), states.new_tensor(root)

    def estimate(
        self, tracks: Tracks, lengths: Sequence[int], integrator: Integrator, steps: int = 15
    ) -> Tensor:
        """The state at every row: multiple shooting with the weights fixed, on windows of growing `lengths`."""
        try:
            return self._estimate(tracks, lengths, integrator, steps)
        except SolveError:
            if not self.is_confined:
                raise
        return self.confined().estimate(tracks, lengths, integrator, steps)

    def _estimate(self, tracks: Tracks, lengths: Sequence[int], integrator: Integrator, steps: int) -> Tensor:
        root, like = self.root[:, : self.width], self.centre
        offsets = self.root @ self.centre - like.new_tensor(tracks.inputs) @ self.root[:, self.width :].T
        states, prior = (
            self._first_guess(tracks, offsets, integrator),
            StatePrior(root, offsets[tracks.firsts]),
        )
        lengths = lengths[-1:] if self.output_map and self.output_map.units else lengths
        with frozen(self):
            for windows in dict.fromkeys(windows_of(tracks, length) for length in lengths):
                objective = Shooting(
                    field=self.field,
                    windows=windows,
                    starts=states[windows.firsts],
                    integrator=integrator,
                    continuity=continuity(windows.length),
                    prior=prior,
                    output_map=self.output_map,
                )
                minimise(objective, steps)
                states = windows.states(self.field, objective.starts, integrator)
        return states

    @torch.no_grad()
    def _first_guess(self, tracks: Tracks, offsets: Tensor, integrator: Integrator) -> Tensor:
        """The outputs, and the hidden states that the prior expects beside them.

        A bent output may stand for several states. Then it is the simulation from the training state that fits best.
        """
        outputs, root = offsets.new_tensor(tracks.bridged()), self.root[:, : self.width]
        if self.output_map and self.output_map.units:
            tried = self.points[: POINTS : POINTS // TRIED_STARTS, : self.width]
            early = Tracks(
                (x[: x.measured[:TRIED_ROWS][-1] + 1] for x in tracks.each for _ in tried), offsets
            )
            paths = self.simulate(early, tried.repeat(len(tracks.each), 1), integrator)
            errors = np.add.reduceat(
                np.nansum((self.shown(paths, early) - early.outputs) ** 2, 1), early.firsts
            )
            return self.simulate(tracks, tried[errors.reshape(-1, len(tried)).argmin(1)], integrator)
        if self.output_map:
            outputs = outputs - offsets.new_tensor(tracks.inputs) @ self.output_map.feedthrough.T
        measured = outputs.shape[1]
        hidden = (offsets - outputs @ root[:, :measured].T) @ torch.linalg.pinv(root[:, measured:]).T
        return torch.cat([outputs, hidden], 1)

    def forecast(
        self, forecasts: Forecasts, lengths: Sequence[int], fixed: Integrator, integrator: Integrator
    ) -> tuple[Tensor, Tensor]:
        """The states at the rows of `forecasts.warm`, which are estimated with the `fixed` steps, and of `free`."""
        warm = self.estimate(forecasts.warm, lengths, fixed)
        return warm, self.simulate(forecasts.free, warm[forecasts.warm.lasts], integrator)

    def simulate(self, tracks: Tracks, starts: Tensor, integrator: Integrator) -> Tensor:
        """The state at every row, freely from each track's first. Near the training data the plain field is quicker."""
        try:
            states = windows_of(tracks).states(self.field, starts, integrator)
            if not self.is_confined or self.excess(states, tracks).max() <= REACH:
                return states
        except SolveError:
            if not self.is_confined:
                raise
        return self.confined().simulate(tracks, starts, integrator)

    def confined(self) -> "Member":
        """With the field as it is everywhere."""
        if not self.is_confined:
            return self
        twin = copy.deepcopy(self)
        twin.field, twin.is_learnt = Confined(self.field, self.points, self.width), False
        return twin

    def is_in_a_hole(self, states: Tensor) -> np.ndarray:
        """Whether each state, once brought within the training's ranges, is far from all states of the training."""
        low, high = box(self.points[:, : self.width], 0)
        known, asked = (
            as_array((x.clamp(low, high) - low) / self._ranges(low, high))
            for x in (self.points[:, : self.width], states)
        )
        tree = KDTree(known)
        spacing = np.quantile(tree.query(known, k=2)[0][:, 1], 0.9)
        return tree.query(np.nan_to_num(asked))[0] > max(HOLE_SPACINGS * spacing, LEAST_HOLE)

    def excess(self, states: Tensor, tracks: Tracks | None = None) -> np.ndarray:
        """How far each state, with its row's inputs, lies outside the training's ranges, as a share of them."""
        if not self.knows_ranges:
            return np.zeros(len(states))
        points = states if tracks is None else torch.cat([states, states.new_tensor(tracks.inputs)], 1)
        low, high = box(self.points[:, : points.shape[1]], 0)
        return (
            (torch.maximum(low - points, points - high) / self._ranges(low, high))
            .amax(1)
            .clamp(min=0)
            .cpu()
            .numpy()
        )

    def _ranges(self, low: Tensor, high: Tensor) -> Tensor:
        return (high - low + 1e-6).clamp(min=LEAST_RANGE if self.output_map else 0)
