"""Where a network sits, and its states, timing, units and decay. Each must validate better than the best before it."""

from collections.abc import Sequence

import numpy as np

from relode.identification.blackbox.candidates import (
    CLEAR_MARGIN,
    LARGER_MARGIN,
    LINEAR_MARGIN,
    LOW_ORDER,
    POOR,
    Candidates,
    Choice,
    Choosing,
)
from relode.identification.blackbox.member_fit import STRENGTH, WindowLevel
from relode.identification.blackbox.spec import Size
from relode.identification.blackbox.timing import Timings
from relode.optim.stages.stage import Stages

# The shares by which a candidate must lower the validation error.
DECAY_MARGIN = 0.15  # for a weaker decay
TREND_MARGIN = 0.03  # where one fit is carried on, so that there is less luck in it
# For a stronger decay on which the folds disagree: one fit to part of the rows wants more than an ensemble on all.
DIVIDED_MARGIN = 0.35
# Powers of ten on the prior's strength: to weaken it, and to strengthen it.
WEAKER, STRONGER = (-1, -2, -3), (1, 2, 3, 4)
NEAR_LINEAR = (30, 30_000)  # strengths that hold a network close to the linear ODE, and all but on it
CELLS_PER_WEIGHT = 20  # with fewer, a wider network would only fit the noise
# With fewer cells for each weight, one of many networks validates well by luck, so it must halve a simpler form's error.
SCARCE, SCARCE_MARGIN = 3, 0.5
OUTPUT_UNITS = 6  # of an output map, which mostly bends one mixture of the states
FAR_BEHIND = 1.5  # times the validation error of a network in another place
IDLE_ROUNDS = 2  # of further tries without a gain, after which more effort is of no use


class NetworkSearch:
    """`winner` is the best network, once it beats the `rival`: the simpler form that may be chosen instead, if any."""

    best: Choice

    def __init__(self, linear: Choice, rival: Choice | None, source: Candidates, timings: Timings) -> None:
        self.linear, self.rival, self.source, self.timings = linear, rival, source, timings
        self.spec, self.budget, self.tried = source.spec, source.budget, list[Choice]()
        self.winner: Choice | None = None

    def stages(self) -> Stages:
        steps = [self._place_and_grow, self._retime, self._widen, self._regularise, self._hold_near_linear]
        for step in [*steps, self._persevere] if self.budget.effort > 1 else steps:
            yield from step()
            if self.best.is_settled:
                return

    def _place_and_grow(self) -> Stages:
        """In the output map and in the field. In both, if the map was a clear gain on the linear ODE."""
        linear, usual = self.linear, self.linear.size.latent
        least = max(
            usual - 2, min(self.rival.size.latent, usual + 1) if self.rival and self.rival.whole else 0
        )
        latents = [x for x in self.spec.latents() if x >= least] or self.spec.latents()[-1:]
        in_field, in_map = (
            self.spec.with_network(linear.size),
            linear.size._replace(output_units=OUTPUT_UNITS),
        )
        yield from self._climb([in_map, in_field] if self.rival else [in_field], latents)
        has_helped = any(
            x.size.output_units and x.errors.beats(linear.errors, LARGER_MARGIN) for x in self.tried
        )
        if has_helped and not self.best.is_settled:
            near = [x for x in latents if self.best.size.latent - 1 <= x <= self.best.size.latent]
            yield from self._climb([self.spec.with_network(in_map)], near)

    def _climb(self, places: Sequence[Size], latents: Sequence[int]) -> Stages:
        """Through ever more states while that helps, and up to the linear ODE's at least.

        From there on, a place is given up if another does far better. A second state that does not help is tried only if
        much is left, or the data are many.
        """
        usual = self.linear.size.latent
        for latent in latents:
            if self.tried and latent > usual:
                patience = 2 if self.best.errors.score > POOR or self.budget.is_large else 1
                if latent > max(self.best.size.latent, usual - 1) + patience:
                    return
            scores = []
            for place in places:
                is_larger = bool(self.tried) and latent > self.best.size.latent
                choice = yield from self._grow(place._replace(latent=latent))
                self._offer(choice, LARGER_MARGIN if is_larger else LINEAR_MARGIN)
                if self.best.is_settled:
                    return
                scores.append(choice.errors.score)
            if latent >= usual:
                places = [
                    x for x, score in zip(places, scores, strict=True) if score < FAR_BEHIND * min(scores)
                ]

    def _retime(self) -> Stages:
        for source in self.timings.others(self.best.source, self.best.variance):
            self._offer((yield from self._grow(self.best.size, source=source)), CLEAR_MARGIN)

    def _widen(self) -> Stages:
        """If the data are many, and the errors change too slowly to be noise."""
        fit, wider = self.best.fits[0], self.spec.wider(self.best.size)
        is_noise = np.nanmean(np.append(np.diff(fit.residuals().errors, axis=0) ** 2, 0)) > fit.variance
        if wider and not is_noise and fit.tracks.cells > CELLS_PER_WEIGHT * len(fit.anchor):
            self.budget.check(self.best.work / 2)
            self._offer((yield from self.best.source.widen(self.best, wider)), CLEAR_MARGIN)

    def _regularise(self) -> Stages:
        """Weaken the decay while that clearly helps, or else strengthen it."""
        if self.spec.ensemble.decay is not None:
            return
        first = other = self.best
        last = first.levels[-1]
        for power in WEAKER:
            before = other
            other = yield from self._extend(other, last._replace(strength=last.strength * 10**power))
            if not other.errors.beats(before.errors, TREND_MARGIN):
                break
            self._offer(other, DECAY_MARGIN)
        other = first
        for power in STRONGER if self.best is first else ():
            other = yield from self._extend(other, last._replace(strength=last.strength * 10**power))
            if self.best.errors.beats(other.errors, DECAY_MARGIN):
                break
            is_unanimous = (other.errors.folds < self.best.errors.folds).all()
            self._offer(other, CLEAR_MARGIN if is_unanimous else DIVIDED_MARGIN)

    def _hold_near_linear(self) -> Stages:
        """A network that was asked for should do no worse than the linear ODE."""
        size = self.linear.size
        is_possible = self.spec.ensemble.decay is None and size.latent in self.spec.latents()
        for strength in NEAR_LINEAR if is_possible and not self.rival else ():
            if not self.best.errors.beats(self.linear.errors, LINEAR_MARGIN):
                self._offer((yield from self._grow(self.spec.with_network(size), strength)), 0)

    def _persevere(self) -> Stages:
        """With effort to spare: train on, and start afresh with more or fewer states and with more units."""
        idle = 0
        while idle < IDLE_ROUNDS:
            first = self.best
            while self._offer((yield from self._extend(self.best, self.best.levels[-1])), TREND_MARGIN):
                pass
            near = [x for x in self.spec.latents() if abs(x - first.size.latent) <= 1 + idle]
            for size in (*(first.size._replace(latent=x) for x in near), self.spec.wider(first.size)):
                if size and not self.best.is_settled:
                    self._offer((yield from self._grow(size, first.levels[-1].strength)), LINEAR_MARGIN)
            idle = idle + 1 if self.best is first else 0

    def _offer(self, choice: Choice, margin: float) -> bool:
        """Whether it is the best network now. Past the usual work, the winner's pooled error never rises either."""
        self.tried.append(choice)
        if len(self.tried) > 1 and not choice.is_better(self.best, margin):
            return False
        self.best, rival = choice, self.rival
        holder = self.winner or rival
        if holder and self.budget.is_extra and choice.errors.pooled > holder.errors.pooled:
            return True
        is_scarce = choice.fits[0].tracks.cells < SCARCE * len(choice.fits[0].anchor)
        if not rival or choice.errors.beats(
            rival.errors, SCARCE_MARGIN if is_scarce else 0 if rival.whole else LINEAR_MARGIN
        ):
            self.winner = choice
        return True

    def _grow(self, size: Size, strength: float = STRENGTH, source: Candidates | None = None) -> Choosing:
        """A network that was asked for is fitted whatever the budget."""
        if self.tried or self.rival:
            self.budget.check(self.tried[-1].work / 2 if self.tried else 0)
        source = source or (self.best.source if self.tried else self.source)
        # A fitted linear ODE spends weak modes, and states that it does not need, on what is nonlinear, and they are lost
        # to a network. The subspace model keeps them, but only Gauss-Newton gets far from so rough a start.
        has_weak_modes = size.latent > min(self.linear.size.latent, LOW_ORDER)
        starts_fitted = not has_weak_modes or source.options.optimizer != "gauss_newton"
        return source.grow(size._replace(starts_fitted=starts_fitted), strength=strength)

    def _extend(self, choice: Choice, level: WindowLevel) -> Choosing:
        self.budget.check()
        return choice.source.extend(choice, level)
