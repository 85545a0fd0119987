"""Fits a `TermField`: all its terms on short windows, and then those that earn their place on longer ones."""

import math
from collections.abc import Generator, Sequence

import numpy as np
import torch

from relode.errors import SolveError
from relode.identification.blackbox.linear import Linear
from relode.identification.blackbox.member import Member
from relode.identification.blackbox.member_fit import FitOptions, MemberFit, WindowLevel
from relode.identification.blackbox.residuals import EXACT
from relode.identification.blackbox.terms import TermField
from relode.optim.least_squares.shooting import Tracks
from relode.optim.least_squares.shooting.windows import as_array
from relode.optim.least_squares.stepwise import stepwise
from relode.optim.objective import assign, flatten, trainable
from relode.optim.stages.stage import Outcome, Stage

NEAR_ZERO = 4  # deviations: a variable whose zero is farther from its mean has its terms about the mean
# Errors that are a model's own are so alike from row to row that no term would count. A tenth of them always does.
LEAST_INDEPENDENT = 100
ROUNDS = 4  # of choosing and fitting at each level; the choice seldom changes after two
OMITTED_SIZE = 0.05  # the expected size of a coefficient that was not chosen, in scaled units


def _derivative_coordinates(
    matrix: np.ndarray, states: np.ndarray, outputs: int
) -> tuple[np.ndarray, list[int]]:
    """The map of (x, 1) under which each hidden state is the slope of an earlier one, and which those are.

    The data leave the hidden coordinates free. In these, the hidden state of a position is its speed.
    """
    width, points = len(matrix), np.column_stack([states, np.ones(len(states))])
    rows, parents = list(np.eye(outputs, width + 1)), list[int]()
    while len(rows) < width:
        known = np.linalg.qr(np.array(rows)[:, :width].T)[0]
        slopes = np.array(rows)[:, :width] @ matrix
        news = np.linalg.norm(slopes[:, :width] - slopes[:, :width] @ known @ known.T, axis=1)
        parents.append(parent := int(np.where(np.isin(range(len(rows)), parents), -1, news).argmax()))
        rows.append(slopes[parent] / ((points @ slopes[parent]).std() + 1e-12))
    return np.vstack([rows, np.eye(width + 1)[-1]]), parents


class TermFit(MemberFit):
    """`is_open` says which coefficients may be chosen.

    At first a state whose slope is a hidden state gets no other term, which leaves the coordinates no freedom. Its
    terms are `is_late`.
    """

    is_open: np.ndarray
    is_late: np.ndarray

    @classmethod
    def from_linear(
        cls, name: str, member: Member, tracks: Tracks, linear: Linear, zeros: np.ndarray
    ) -> "TermFit":
        """`zeros` are where the outputs and the inputs are zero in the data's units."""
        field, width, outputs = member.field, member.width, tracks.outputs.shape[1]
        assert isinstance(field, TermField)
        zeros = np.where(np.abs(zeros) < NEAR_ZERO, zeros, 0)
        origins = np.insert(zeros, [outputs] * (width - outputs), 0)
        (weights, bias), states = (as_array(x)[0] for x in linear.coefficients), as_array(linear.states)
        affine = np.column_stack([weights[:, :width], bias + weights[:, width:] @ origins[width:]])
        change, parents = _derivative_coordinates(affine, states, outputs)
        states = states @ change[:-1, :-1].T + change[:-1, -1]
        affine, driven = (
            change[:-1, :-1] @ affine @ np.linalg.pinv(change),
            change[:-1, :-1] @ weights[:, width:],
        )
        for hidden, parent in enumerate(parents, outputs):
            states[:, hidden] += (tracks.inputs - origins[width:]) @ driven[parent] / affine[parent, hidden]
        points = np.column_stack([states, tracks.inputs]) - origins
        sizes = np.sqrt((points**2).mean(0)) + 1e-3
        matrix = np.zeros(field.coefficients.shape)
        matrix[:, 0] = affine @ np.append(origins[:width], 1)
        matrix[:, 1 : 1 + len(sizes)] = np.column_stack([affine[:, :-1], driven]) * sizes
        is_open, fixed = np.ones(matrix.shape, bool), np.zeros(matrix.shape)
        # Friction opposes a speed, which must have both signs for it to show.
        low, high = np.quantile(points / sizes, [0.05, 0.95], 0)[:, :width]
        turns = np.less(low * high, -0.01)
        is_open[:, -2 * width :] = np.tile(np.diag(turns), 2)
        for hidden, parent in enumerate(parents, outputs):
            is_open[parent, : 1 + width], fixed[parent, 1 + hidden] = False, matrix[parent, 1 + hidden]
        first = is_open & ~fixed.any(1, keepdims=True)
        with torch.no_grad():
            parts = (field.coefficients, *field.parts())
            for part, values in zip(parts, (matrix * first, first, fixed, origins, 1 / sizes), strict=True):
                part.copy_(torch.from_numpy(np.asarray(values, dtype=np.float64)))
        fit = cls(name, member, tracks, tracks.like.new_tensor(states), linear.first_variance)
        fit.anchor[: matrix.size], fit.is_open, fit.is_late = 0, is_open, is_open & ~first
        return fit

    @property
    def field(self) -> TermField:
        assert isinstance(self.member.field, TermField)
        return self.member.field

    @property
    def chosen(self) -> torch.Tensor:
        return self.field.parts()[0]

    def prices(self) -> np.ndarray:
        """Of each term, in the logarithm of the squared error: the extended BIC of Chen and Chen (2008), which asks
        more of a term the more others there are up to its degree."""
        cells, degrees = self.tracks.cells, self.field.degrees()
        independent = max(self.residuals().independent, min(LEAST_INDEPENDENT, cells))
        rivals = np.array(
            [self.is_open[:, degrees <= degree].sum() if degree > 1 else 1 for degree in degrees]
        )
        return np.tile(np.log(independent * np.maximum(rivals, 1) ** 2) / independent, len(self.is_open))

    def criterion(self, prices: np.ndarray) -> float:
        return math.log(self.loss + EXACT) + prices @ as_array(self.chosen).ravel()

    def redrawn(self, name: str, rng: np.random.Generator) -> "TermFit":
        """The terms that were left out may come back, small: the data only show that they are not needed there."""
        twin = super().redrawn(name, rng)
        is_free = self.is_open & (self.field.degrees() <= (1 if self.field.is_linear else 3))
        is_new = torch.from_numpy(is_free).to(self.chosen) > self.chosen
        twin.chosen[is_new], twin.precision = 1, self.precision.clone()
        twin.precision[is_new.ravel().nonzero()[:, 0]] = OMITTED_SIZE**-2
        return twin

    def select(
        self, levels: Sequence[WindowLevel], options: FitOptions, end: float
    ) -> Generator[Stage, Outcome, "TermFit"]:
        """At each level: fit, and choose the terms anew while that helps, and while the budget is short of its `end`."""
        fit = self
        for level in levels:
            yield from fit.train(level, options)
            for is_open in (self.is_open & ~self.is_late, self.is_open)[: 1 + self.is_late.any()]:
                for _ in range(ROUNDS):
                    if options.budget and options.budget.spent > end:
                        break
                    if not (other := fit._reselected(level, options, is_open, prices := fit.prices())):
                        break
                    yield from other.train(level, options)
                    if other.criterion(prices) >= fit.criterion(prices):
                        break
                    fit = other
        return fit

    def _reselected(
        self, level: WindowLevel, options: FitOptions, is_open: np.ndarray, prices: np.ndarray
    ) -> "TermFit | None":
        """A copy with the best terms under Gauss-Newton's model of the loss, if they are others."""
        other, width = self.copy(), self.member.width
        weights, present = trainable(other.member), as_array(self.chosen).ravel() > 0
        other.chosen.copy_(torch.from_numpy(is_open := is_open | present.reshape(width, -1)))
        try:
            gram, slope, squares = other.objective(level, options).linearise().reduced()
        except (SolveError, torch.linalg.LinAlgError):
            return None
        if not np.isfinite(gram.sum() + slope.sum() + squares):
            return None
        # The sharpness and the output map stay as they are.
        point, is_open, count = as_array(flatten(weights)), is_open.ravel(), is_open.size
        gram, slope, own = gram[:count, :count], slope[:count], point[:count]
        total = EXACT * self.tracks.cells + squares - 2 * slope @ own + own @ gram @ own
        # Where a window's derivatives explode, round-off is all that is left, and sums of squares turn negative.
        if not (total > 0 and (gram.diagonal() >= 0).all()):
            return None
        problem = gram, gram @ own - slope, total
        starts = (present, is_open, np.zeros_like(is_open))
        chosen, values, _ = min(
            (stepwise(*problem, first, is_open, prices) for first in starts), key=lambda x: x[2]
        )
        if (chosen == present).all():
            return None
        other.chosen.copy_(torch.from_numpy(chosen.reshape(width, -1)))
        assign(weights, self.anchor.new_tensor(np.append(values, point[count:])))
        other.loss = math.inf
        return other
