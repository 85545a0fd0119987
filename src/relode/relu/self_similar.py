"""Self-similar functions on [0, 1], and two nets for each: narrow and deep, or shallow and wide."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from relode.errors import InputError
from relode.relu.algebra import UNBOUNDED, Net, affine, beside, carry
from relode.relu.checks import checked_count
from relode.relu.tents import UNIT

MAX_LEVEL = 64
MAX_TERMS = 2**14
MAX_DEPTH = 4096
MAX_WIDTH = 2048

Knots = Sequence[Sequence[float]]


class Polyline:
    """The piecewise linear function through (x, y) knots, with x rising from 0 to 1."""

    def __init__(self, knots: Knots | np.ndarray) -> None:
        try:
            self.x, self.y = np.array(knots, float, ndmin=2).T
            valid = (self.x[0], self.x[-1]) == UNIT and (np.diff(self.x) > 0).all()
        except (TypeError, ValueError, IndexError):
            valid = False
        if not (valid and np.isfinite(self.y).all()):
            raise InputError(
                f"The knots {knots!r} cannot be used. "
                "Give finite (x, y) pairs with x rising from 0 to 1, such as [[0, 0], [0.5, 1], [1, 0]]."
            )

    def __call__(self, x: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(x, float), self.x, self.y)

    def hinges(self, at: np.ndarray) -> np.ndarray:
        """The aⱼ in f(x) = f(0) + Σⱼ aⱼ·relu(x − at[j]). `at` must hold every knot but the last."""
        slopes = np.diff(self.y) / np.diff(self.x)
        return np.diff(slopes[np.searchsorted(self.x, at, side="right") - 1], prepend=0)

    def preimages(self, values: np.ndarray) -> np.ndarray:
        """The points between knots at which the function crosses any of the values."""
        with np.errstate(divide="ignore", invalid="ignore"):
            fractions = (values[:, None] - self.y[:-1]) / np.diff(self.y)
            return (self.x[:-1] + fractions * np.diff(self.x))[(fractions > 0) & (fractions < 1)]


class SelfSimilar:
    """f₀ = 0 and fₙ₊₁(x) = s(x) + Σₖ cₖ·fₙ(qₖ(x)), for the source s, the weights cₖ and the maps qₖ.

    With ρ = Σ|cₖ| < 1 the recursion contracts, and fₙ is within max|s|·ρⁿ/(1 − ρ) of its limit. The nets
    compute fₙ, and their `error` is that distance. For x(1 − x), s = t/4, c = ¼ and q = t, the tent.
    """

    def __init__(self, source: Knots, weights: Sequence[float], maps: Sequence[Knots]) -> None:
        try:
            self.weights, knots = np.array([float(weight) for weight in weights]), list(maps)
        except (TypeError, ValueError):
            raise InputError("The weights and maps must be lists. Give one number for each map.") from None
        self.source, self.maps = Polyline(source), [Polyline(each) for each in knots]
        self.ratio = float(np.abs(self.weights).sum())
        if not 0 < len(self.weights) == len(self.maps):
            raise InputError(
                f"There are {len(self.weights)} weights for {len(self.maps)} maps. "
                "Give at least one map, and one weight for each."
            )
        if not self.ratio < 1:
            raise InputError(
                f"The sizes of the weights add up to {self.ratio:g}. Keep that below 1 to converge."
            )
        if any(inner.y.min() < 0 or inner.y.max() > 1 for inner in self.maps):
            raise InputError("A map leaves [0, 1]. Keep the y of each of its knots between 0 and 1.")

    def __call__(self, x: ArrayLike, level: int) -> np.ndarray:
        """fₙ(x) for n = `level`, by the recursion itself."""
        level = self._checked_level(level)
        total = self.source(x)
        if level > 1:
            for weight, inner in zip(self.weights, self.maps, strict=True):
                total = total + weight * self(inner(x), level - 1)
        return total

    def error(self, level: int) -> float:
        """A bound on the distance from fₙ to the limit."""
        return float(np.abs(self.source.y).max() * self.ratio**level / (1 - self.ratio))

    def polyline(self, level: int) -> Polyline:
        """fₙ by its knots: those of s and of each qₖ, and the points that a qₖ sends to a knot of fₙ₋₁."""
        line = self.source
        for _ in range(self._checked_level(level) - 1):
            knots = np.unique(np.concatenate([self._knots(), *(q.preimages(line.x) for q in self.maps)]))
            # One knot reached by two routes differs by round-off, which would give a sliver any slope.
            knots = np.append(knots[:-1][np.diff(knots) > 1e-13], 1.0)
            knots[0] = 0.0
            _check_size(len(knots) - 2, MAX_DEPTH, "layers", level)
            values = self.source(knots) + self.weights @ [line(inner(knots)) for inner in self.maps]
            line = Polyline(np.column_stack([knots, values]))
        return line

    def deep(self, level: int) -> Net:
        """fₙ at width 3, with one layer for each inner knot: the units hold x, one hinge and the sum."""
        line = self.polyline(level)
        slope, *kinks = line.hinges(line.x[:-1])
        net = affine(UNIT, [[1], [slope]], [0, line.y[0]])
        for index, (knot, kink) in enumerate(list(zip(line.x[1:-1], kinks, strict=True)) or [(0.0, 0.0)]):
            # The sum so far follows fₙ up to this knot and is straight from there to x = 1.
            sums = np.append(line.y[: index + 2], line.y[index] + slope * (1 - line.x[index]))
            state = [UNIT, (sums.min(), sums.max())]
            layer = beside(carry(state), affine(UNIT, 1, -knot).relu()).map(
                np.array([[1, 0, 0], [0, 1, kink]])
            )
            net = net.knowing(range=state).map([[1, 0], [0, 1], [1, 0]]).then(layer)
            slope += kink
        return self._as_limit(net.map([0, 1]), level)

    def wide(self, level: int) -> Net:
        """fₙ at depth n. Unrolled, fₙ(x) = Σ c_w·s(q_w(x)) over all words w of fewer than n maps.

        Layer j holds the sum so far and the hinges of q_w(x) for every word of j − 1 maps, from which s and
        the next maps are linear combinations. With one map the width is constant.
        """
        level, knots = self._checked_level(level), self._knots()[:-1]
        _check_size(len(self.maps) ** (level - 1) * len(knots) + 1, MAX_WIDTH, "units in a layer", level)
        hinges = affine(UNIT, np.ones((len(knots), 1)), -knots).relu()
        source, maps = self.source.hinges(knots), np.array([inner.hinges(knots) for inner in self.maps])
        net, words = affine(UNIT, [[0], [1]]), np.ones(1)
        for remaining in reversed(range(level)):
            net = net.knowing(range=[self._range(), *[UNIT] * len(words)])
            net = net.then(beside(carry(self._range()), *[hinges] * len(words)))
            weight, bias = np.append(1, np.kron(words, source))[None], [words.sum() * self.source.y[0]]
            if remaining:
                weight = np.vstack([weight, np.pad(np.kron(np.eye(len(words)), maps), [(0, 0), (1, 0)])])
                bias += [inner.y[0] for inner in self.maps] * len(words)
            net, words = net.map(weight, bias), np.kron(words, self.weights)
        return self._as_limit(net, level)

    def _knots(self) -> np.ndarray:
        return np.unique(np.concatenate([line.x for line in (self.source, *self.maps)]))

    def _range(self) -> tuple[float, float]:
        return -self.error(0), self.error(0)

    def _as_limit(self, net: Net, level: int) -> Net:
        return net.knowing(range=self._range(), error=self.error(level), slope=UNBOUNDED)

    def _checked_level(self, level: int) -> int:
        level = checked_count("level", level, MAX_LEVEL)
        _check_size(len(self.maps) ** (level - 1), MAX_TERMS, "terms", level)
        return level


def _check_size(size: int, limit: int, what: str, level: int) -> None:
    if size > limit:
        raise InputError(f"Level {level} needs more than the limit of {limit} {what}. Choose a lower level.")
