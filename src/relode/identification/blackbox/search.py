"""The order in which forms, sizes and decays are tried. The budget ends it, and the best so far is then the choice."""

from collections.abc import Callable, Generator, Sequence

import numpy as np

from relode.identification.blackbox.candidates import (
    LARGER_MARGIN,
    LINEAR_MARGIN,
    POOR,
    Candidates,
    Choice,
    Choosing,
)
from relode.identification.blackbox.member_fit import STRENGTH, MemberFit, WindowLevel
from relode.identification.blackbox.scales import MEMORY
from relode.identification.blackbox.spec import Size
from relode.identification.blackbox.term_fit import TermFit
from relode.optim.stages.stage import Outcome, Stage, Stages

# The shares by which a candidate must lower the validation error.
DECAY_MARGIN = 0.15  # for another decay than the first
TREND_MARGIN = 0.03  # where one fit is carried on, so that there is less luck in it
# One fit to part of the rows wants more decay than an ensemble on all, so unless all folds agree the gain must be large.
UNANIMOUS_MARGIN, DIVIDED_MARGIN = 0.1, 0.35
CELLS_PER_WEIGHT = 20  # with fewer, a wider network would only fit the noise
# Powers of ten on the prior's strength: to weaken it, and to strengthen it.
WEAKER, STRONGER = (-1, -2, -3), (1, 2, 3, 4)
NEAR_LINEAR = (30, 30_000)  # strengths that hold a network close to the linear ODE, and all but on it
TERMS_WORK = 5.0  # of the budget, after which terms get no further state
STATE_GAIN = 0.6  # of the squared error: what terms with one more hidden state must get under
OUTPUT_UNITS = 6  # of an output map, which mostly bends one mixture of the states
FAR_BEHIND = 1.5  # times the validation error of a network in another place
DECISIVE = 0.25  # of the squared error: a timing under which terms get below this serves the networks too
IDLE_ROUNDS = 2  # of further tries without a gain, after which more effort is of no use


class _BudgetSpentError(Exception):
    pass


class Search:
    """`best` is the choice so far. Once there is a network, each further one must validate better than the last.

    `other_timings` gives the candidates whose inputs are held or delayed in another way. `was_cut_short` says that the budget ended
    the search, and not the data.
    """

    def __init__(
        self, linear: Choice, other_timings: Callable[[Candidates, float], Sequence[Candidates]]
    ) -> None:
        self.best = self.linear = linear
        self.source, self.last_work = linear.source, 0.0
        self.spec, self.budget, self.other_timings = linear.source.spec, linear.source.budget, other_timings
        self.latents, self.was_cut_short = self.spec.latents(), False
        self.simple: Choice | None = None  # the best without a network, if that may be chosen
        self.network: Choice | None = None

    def stages(self) -> Stages:
        """The linear ODE, a few terms or a network: each is tried only if those before it leave more than noise."""
        try:
            if self.spec.is_open and self.linear.source.options.optimizer == "gauss_newton":
                yield from self._simple_forms()
                if self.best.is_settled or (self.best.whole and self.best.leaves_noise):
                    return
            yield from self._networks()
            if self.budget.effort > 1:
                yield from self._persevere()
        except _BudgetSpentError:
            self.was_cut_short = True

    def _simple_forms(self) -> Stages:
        source, size = self.linear.source, self.linear.size
        if size.latent not in self.latents:
            self.best = source.linear_choice(size._replace(latent=self.latents[0]))
        self.simple = self.best
        latents = [self.best.size.latent] if self.best.is_settled else self.latents
        if not (found := (yield from self._select_terms(source, latents))):
            return
        size, fit = found
        fit.member.learn_prior(fit.states, source.tracks, fit.variance, source.sample.whole)
        for other in () if fit.field.is_linear else self.other_timings(source, fit.variance):
            self._check_budget()
            again, prices = other.taken_over(fit), fit.prices()
            again = yield from again.select(
                _short_levels(other)[-1:], other.options, self.budget.spent + TERMS_WORK / 4
            )
            if (
                again.criterion(prices)
                < fit.criterion(prices) - (again.chosen.sum() >= fit.chosen.sum()) * 2 * LINEAR_MARGIN
            ):
                self.source = (
                    other
                    if again.variance < DECISIVE * fit.variance or self.source is not self.linear.source
                    else self.source
                )
                source, fit = other, again
                fit.member.learn_prior(fit.states, source.tracks, fit.variance, source.sample.whole)
        fits: list[MemberFit] = [
            fit.moved("validating the terms", fold.train, fold.places) for fold in source.folds
        ]
        first = Choice(source, size, [], fits, source.constant(), fit)
        terms = yield from source.lengthen(first, source.lengths[len(_short_levels(source)) - 1 :])
        # Linear terms alone are the linear ODE, without the coefficients that the data cannot tell from zero.
        if terms.is_better(self.best, -LINEAR_MARGIN if fit.field.is_linear else LINEAR_MARGIN):
            self.best = self.simple = terms

    def _select_terms(
        self, source: Candidates, latents: Sequence[int]
    ) -> Generator[Stage, Outcome, tuple[Size, TermFit] | None]:
        """On all rows, with more states while that helps."""
        best, end = None, self.budget.spent + TERMS_WORK
        for latent in latents:
            if (
                not (size := self.spec.library(self.best.size._replace(latent=latent)))
                or self.budget.spent >= end
            ):
                break
            self._check_budget()
            fit = source.begin(f"choosing terms with {latent} hidden states", size, source.tracks)
            assert isinstance(fit, TermFit)
            fit = yield from fit.select(_short_levels(source), source.options, end)
            if best is None or fit.variance < STATE_GAIN * best[1].variance:
                best = size, fit
            elif latent >= min(self.linear.size.latent, best[0].latent + 2):
                break
            if best[1].residuals().are_noise(source.scale.rows):
                break
        return best

    def _networks(self) -> Stages:
        """In the output map, in the field, and in both. Then the other timings, more units, and other decays."""
        usual, of_terms = self.linear.size.latent, self.best.size.latent if self.best.whole else 0
        latents = [x for x in self.latents if x >= min(max(of_terms, usual - 2), usual + 1)] or self.latents[
            -1:
        ]
        in_field = self.linear.size._replace(units=self.spec.size(usual).units)
        in_map = self.linear.size._replace(output_units=OUTPUT_UNITS)
        tried = yield from self._climb([in_map, in_field] if self.simple else [in_field], latents)
        assert self.network
        if not self.network.is_settled and any(
            x.size.output_units and x.errors.beats(self.linear.errors, LARGER_MARGIN) for x in tried
        ):
            latent = self.network.size.latent
            yield from self._climb(
                [in_field._replace(output_units=OUTPUT_UNITS)],
                [x for x in latents if latent - 1 <= x <= latent],
            )
        for other in self.other_timings(self.network.source, self.network.variance):
            self._check_budget()
            self._offer((yield from other.grow(self.network.size)), 2 * LINEAR_MARGIN)
        if (
            not self.network.is_settled
            and (wider := self.spec.wider(self.network.size))
            and _has_room(self.network)
        ):
            yield from self._widen(wider, 2 * LINEAR_MARGIN)
        if self.network.is_settled or self.spec.ensemble.decay is not None:
            return
        yield from self._regularise(self.network)
        for strength in NEAR_LINEAR if not self.simple and usual in self.latents else ():
            if not self.network.errors.beats(self.linear.errors, LINEAR_MARGIN):
                yield from self._try(self.spec.size(usual), 0, strength)

    def _climb(
        self, places: Sequence[Size], latents: Sequence[int]
    ) -> Generator[Stage, Outcome, list[Choice]]:
        """Through ever more states while that helps, and up to the linear ODE's at least.

        From there on, a place for the network is given up if another does far better.
        """
        tried, failures, usual = list[Choice](), 0, self.linear.size.latent
        for latent in latents:
            if (
                self.network
                and latent > usual
                and failures > (self.network.errors.score > POOR or self.budget.is_large)
            ):
                break
            before, scores = self.network, []
            for place in places:
                tried.append((yield from self._grow(place._replace(latent=latent))))
                is_larger = self.network is not None and latent > self.network.size.latent
                self._offer(tried[-1], LARGER_MARGIN if is_larger else LINEAR_MARGIN)
                if self.network and self.network.is_settled:
                    return tried
                scores.append(tried[-1].errors.score)
            failures = failures + 1 if self.network is before else 0
            if latent >= usual:
                places = [
                    place
                    for place, score in zip(places, scores, strict=True)
                    if score < FAR_BEHIND * min(scores)
                ]
        return tried

    def _regularise(self, first: Choice) -> Stages:
        """Weaken the decay while that clearly helps, or else strengthen it."""
        other, last = first, first.levels[-1]
        for power in WEAKER:
            before = other
            other = yield from self._extend(other, last._replace(strength=last.strength * 10**power))
            if not other.errors.beats(before.errors, TREND_MARGIN):
                break
            self._offer(other, DECAY_MARGIN)
        other = first
        for power in STRONGER if self.network is first else ():
            other = yield from self._extend(other, last._replace(strength=last.strength * 10**power))
            assert self.network
            if self.network.errors.beats(other.errors, DECAY_MARGIN):
                break
            is_unanimous = (other.errors.folds < self.network.errors.folds).all()
            self._offer(other, UNANIMOUS_MARGIN if is_unanimous else DIVIDED_MARGIN)

    def _persevere(self) -> Stages:
        """With effort to spare: train on, and start afresh with more or fewer states and with more units."""
        idle = 0
        while self.network and idle < IDLE_ROUNDS and not self.best.is_settled:
            first = before = self.network
            while self._offer((yield from self._extend(before, before.levels[-1])), TREND_MARGIN):
                before = self.network
            size = first.size
            sizes = [size._replace(latent=x) for x in self.latents if abs(x - size.latent) <= 1 + idle]
            for other in (*sizes, *filter(None, [self.spec.wider(size)])):
                if not self.best.is_settled:
                    yield from self._try(other, LINEAR_MARGIN, first.levels[-1].strength)
            idle = idle + 1 if self.network is first else 0

    def _try(self, size: Size, margin: float, strength: float = STRENGTH) -> Stages:
        self._offer((yield from self._grow(size, strength)), margin)

    def _widen(self, size: Size, margin: float) -> Stages:
        self._check_budget()
        assert self.network
        self._offer((yield from self.network.source.widen(self.network, size)), margin)

    def _offer(self, choice: Choice, margin: float) -> bool:
        """Whether it is the best network now. Past the usual work, its pooled error must be no higher either."""
        if self.network and not choice.is_better(self.network, margin):
            return False
        if not self.budget.allows() and self.network and choice.errors.pooled > self.best.errors.pooled:
            return False
        self.network = choice
        if not self.simple or choice.errors.beats(
            self.simple.errors, 0 if self.simple.whole else LINEAR_MARGIN
        ):
            self.best = choice
        return True

    def _grow(self, size: Size, strength: float = STRENGTH) -> Choosing:
        self._check_budget()
        choice = yield from (self.network.source if self.network else self.source).grow(
            size, strength=strength
        )
        self.last_work = choice.work
        return choice

    def _extend(self, choice: Choice, level: WindowLevel) -> Choosing:
        self._check_budget()
        return choice.source.extend(choice, level)

    def _check_budget(self) -> None:
        """A network that was asked for is fitted whatever the budget."""
        if self.budget.is_spent(after=self.last_work / 2) and (self.simple or self.network):
            raise _BudgetSpentError


def _short_levels(source: Candidates) -> list[WindowLevel]:
    """Those on which terms are selected."""
    lengths = [x for x in source.lengths if x <= 2 * MEMORY * source.scale.rows] or source.lengths[:1]
    return [WindowLevel(length) for length in lengths]


def _has_room(choice: Choice) -> bool:
    """Whether more weights might help: the data are many, and the errors are no noise."""
    fit = choice.fits[0]
    is_noise = np.nanmean(np.append(np.diff(fit.residuals().errors, axis=0) ** 2, 0)) > fit.variance
    return not is_noise and fit.tracks.cells > CELLS_PER_WEIGHT * len(fit.anchor)
