"""The form, size, regularisation and stopping point, chosen by free simulation of validation data."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import nn

from relode.errors import SolveError
from relode.identification.blackbox.budget import Budget, step_cost
from relode.identification.blackbox.folds import Sample, make_folds
from relode.identification.blackbox.linear import Linear, delayed
from relode.identification.blackbox.member import Forecasts, Member, frozen
from relode.identification.blackbox.member_fit import (
    STRENGTH,
    FitOptions,
    MemberFit,
    WindowLevel,
    start_network,
)
from relode.identification.blackbox.physical import start_equations
from relode.identification.blackbox.scales import MEMORY, roughness
from relode.identification.blackbox.spec import MOST_LATENT, ModelSpec, Size
from relode.identification.blackbox.term_fit import TermFit
from relode.identification.blackbox.units import Physical
from relode.identification.blackbox.validation import WORST, Errors
from relode.identification.linear_algebra import column_means
from relode.ode.fields import MLPField
from relode.ode.integrator import Integrator
from relode.optim.least_squares.shooting import Tracks
from relode.optim.stages.stage import Outcome, Stage

GOOD_ENOUGH = 1e-4  # deviations: a validation error under this ends the search
NOISE_SHARE = 0.1  # of the validation error: the least that is taken for noise, unless the data are smoother
NEAR_FIT = 1.5  # a validation error within so many times the training error shows no overfitting

# The share by which a candidate must lower the validation error. Fits of one size differ by a tenth through luck.
LARGER_MARGIN = 0.2  # for more states or units
EARLY_MARGIN = 0.3  # for windows shorter than the longest, which are what will be asked of the model
DECAY_MARGIN = 0.15  # for another decay than the first
TREND_MARGIN = 0.03  # to go on weakening the decay; one fit is carried on, so there is less luck in it
# One fit to part of the rows wants more decay than an ensemble on all, so unless all folds agree the gain must be large.
UNANIMOUS_MARGIN, DIVIDED_MARGIN = 0.1, 0.35
LINEAR_MARGIN = 0.05  # for a nonlinear field to count as better than the linear ODE
# A linear ODE or a network with a larger error explains so little that it may lack several states at once.
POOR_LINEAR, POOR_NETWORK = 0.7, 0.5
CELLS_PER_WEIGHT = 20  # with fewer, a wider network would only fit the noise
# Powers of ten on the prior's strength: to weaken it, and to strengthen it.
WEAKER, STRONGER = (-1, -2, -3), (1, 2, 3, 4)
NEAR_LINEAR = (30, 30_000)  # strengths that hold a network close to the linear ODE, and all but on it
FIRST_VARIANCE = 0.1  # taken for a field that has not been fitted yet
LINEAR_SHARE, TERMS_SHARE = 0.25, 0.5  # of the search's work, after which no further state is tried
LINEAR_STEPS, ESTIMATING_STEPS = 8, 10  # about: of a linear ODE at each level, and to estimate states
FAR_CLOSER = 0.25  # of the squared error of a fit to the training rows: half the error
STATE_GAIN = 0.6  # of the squared error: what terms with one more hidden state must get under


@dataclass(frozen=True)
class Choice:
    """A way to fit, and the fits that it gave on the folds. Terms were selected by a fit on all rows, the `whole`."""

    size: Size
    levels: list[WindowLevel]
    fits: list[MemberFit]
    errors: Errors
    whole: MemberFit | None = None
    work: float = 0.0

    @property
    def variance(self) -> float:
        return float(np.mean([fit.variance for fit in self.fits]))


Choosing = Generator[Stage, Outcome, Choice]


class Search:
    """`plain` is the integrator of the linear ODE, and `fixed` that with which states are estimated.

    `best` is the best choice so far.
    """

    best: Choice

    def __init__(
        self,
        spec: ModelSpec,
        sample: Sample,
        optimizer: str,
        folds: int,
        budget: Budget | None,
    ) -> None:
        self.spec, self.sample, self.budget = spec, sample, budget or Budget()
        self.scale = scale = spec.scale.thinned(sample.stride)
        self.options = FitOptions(
            optimizer, spec.thinned(sample.stride), scale.rows, spec.ensemble.decay, budget=budget
        )
        self.plain, self.memories = spec.plain(scale), scale.memories
        self.fixed = (
            self.plain if spec.ode.solver.adaptive else replace(self.options.integrator, gradient="direct")
        )
        self.tracks = Tracks(sample.tracks, spec.like)
        self.folds = make_folds(sample, scale, folds, spec.like)
        self.lengths = scale.lengths(min(int(self.tracks.sizes.max()) - 1, spec.longest_window))
        self.roughness = roughness(sample.tracks)
        self.linear = cache(self._linear)

    def constant(self) -> Errors:
        means = [np.nan_to_num(column_means(fold.train.outputs)) for fold in self.folds]
        return Errors(
            [mean - fold.forecasts.targets for mean, fold in zip(means, self.folds, strict=True)], self.folds
        )

    def best_linear(self) -> Choice:
        """With the best number of hidden states. An oscillation needs two states more at once."""
        best = self.linear_choice(0)
        for latent in range(1, MOST_LATENT + 1):
            is_far = latent > best.size.latent + (2 if best.errors.score < POOR_LINEAR else 4)
            if is_far or self.is_settled(best) or (latent > 1 and not self.budget.allows(LINEAR_SHARE)):
                break
            other = self.linear_choice(latent)
            best = other if self._is_better(other, best, LARGER_MARGIN) else best
        return best

    def linear_choice(self, latent: int) -> Choice:
        fits = [self.linear(fold.train, latent) for fold in self.folds]
        errors = self.validate([fit.member for fit in fits], self.plain, self.plain)
        own = [
            MemberFit("", x.member, fold.train, x.states, x.variance)
            for x, fold in zip(fits, self.folds, strict=True)
        ]
        return Choice(Size(latent), [WindowLevel(self.lengths[-1])], own, errors)

    def is_settled(self, choice: Choice) -> bool:
        """Whether nothing is left to learn: the fits leave only noise, and simulate about as well as they fit."""
        return choice.errors.score < GOOD_ENOUGH or (
            choice.errors.score < NEAR_FIT * choice.variance**0.5 and self._leaves_noise(choice)
        )

    def begin(self, name: str, size: Size, tracks: Tracks) -> MemberFit:
        """A new field: a user's at their own parameters, and any other as the linear ODE where it can hold one."""
        member = self.spec.model(size).members[0]
        assert isinstance(member, Member)
        field = member.field
        if isinstance(field, Physical):
            if isinstance(field.neural, MLPField):
                start_network(field.neural, None)
            with frozen(field.neural or nn.Identity()):
                start = start_equations(field, tracks, self.lengths[0], self.fixed)
            return MemberFit(name, member, tracks, *start)
        if size.degree:
            return TermFit.from_linear(
                name, member, tracks, self.linear(tracks, size.latent), self.spec.units.zeros
            )
        if isinstance(field, MLPField) and (field.chain.linear or len(field.chain.sizes) == 2):
            linear = self.linear(tracks, size.latent)
            start_network(field, linear)
            return MemberFit(name, member, tracks, linear.states, linear.first_variance)
        return MemberFit(
            name, member, tracks, tracks.like.new_tensor(delayed(tracks, size.latent)), FIRST_VARIANCE
        )

    def grow(self, size: Size, may_stop: bool = True, strength: float = STRENGTH) -> Choosing:
        """Fit every fold on growing windows."""
        fits = [
            self.begin(f"validating {size.latent} hidden states", size, fold.train) for fold in self.folds
        ]
        return (
            yield from self._lengthen(
                Choice(size, [], fits, self.constant()), self.lengths, may_stop, strength
            )
        )

    def choose(self, latents: list[int], linear: Choice) -> Choosing:
        """The linear ODE, a few terms or a network: each is tried only if those before it leave more than noise."""
        self.best = linear
        if not (self.spec.is_open and self.options.optimizer == "gauss_newton"):
            return (yield from self._network(latents, linear))
        self.best = simple = linear if linear.size.latent in latents else self.linear_choice(latents[0])
        if terms := (yield from self._terms(latents, simple)):
            # Linear terms alone are the linear ODE, without the coefficients that the data cannot tell from zero.
            margin = -LINEAR_MARGIN if terms.fits[0].member.field.is_linear else LINEAR_MARGIN
            self.best = simple = terms if self._is_better(terms, simple, margin) else simple
        if self.is_settled(simple) or (simple is terms and self._leaves_noise(terms)):
            return simple
        if simple is terms:
            latents = [x for x in latents if x >= terms.size.latent]
        network = yield from self._network(latents, linear)
        return (
            network
            if network.errors.beats(simple.errors, 0 if simple is terms else LINEAR_MARGIN)
            else simple
        )

    def _terms(self, latents: list[int], linear: Choice) -> Generator[Stage, Outcome, Choice | None]:
        """Select terms on all rows, with more states while that helps. The folds then fit those terms."""
        short = [x for x in self.lengths if x <= 2 * MEMORY * self.scale.rows] or self.lengths[:1]
        levels, best, size = [WindowLevel(length) for length in short], None, None
        for latent in [linear.size.latent] if self.is_settled(linear) else latents:
            if not (library := self.spec.library(latent)) or not self.budget.allows(TERMS_SHARE):
                break
            fit = self.begin(f"choosing terms with {latent} hidden states", library, self.tracks)
            assert isinstance(fit, TermFit)
            fit = yield from fit.select(levels, self.options)
            if best is None or fit.variance < STATE_GAIN * best.variance:
                best, size = fit, library
            elif latent >= min(linear.size.latent, best.member.width - self.spec.units.measured + 2):
                break
            if best.residuals().are_noise(self.scale.rows):
                break
        if best is None or size is None:
            return None
        best.member.learn_prior(best.states, self.tracks, best.variance, self.sample.whole)
        fits: list[MemberFit] = [
            best.moved("validating the terms", fold.train, fold.places) for fold in self.folds
        ]
        first = Choice(size, [], fits, self.constant(), best)
        return (yield from self._lengthen(first, self.lengths[len(short) - 1 :]))

    def _network(self, latents: list[int], linear: Choice) -> Choosing:
        """Add hidden states while that helps, and try the linear ODE's number; then the width and the decay.

        A network that is still no better than the linear ODE is tried again, held close to it from the start.
        """
        spec, failures = self.spec, 0

        def is_over(choice: Choice) -> bool:
            return self.is_settled(choice) or not self.budget.allows(more=choice.work)

        if not self.budget.allows(LINEAR_SHARE):
            latents = [x for x in latents if x >= linear.size.latent] or latents
        best = yield from self.grow(spec.size(latents[0]))
        for latent in latents[1:]:
            is_due = failures < (1 if best.errors.score < POOR_NETWORK else 2) or latent == linear.size.latent
            if is_due and not is_over(best):
                other = yield from self.grow(spec.size(latent))
                best, failures = (
                    (other, 0) if self._is_better(other, best, LARGER_MARGIN) else (best, failures + 1)
                )
        if not is_over(best) and (wider := spec.wider(best.size)) and self._has_room(best):
            other = yield from self.grow(wider)
            best = other if other.errors.beats(best.errors, LARGER_MARGIN) else best
        if self.is_settled(best) or not self.budget.allows() or self.options.decay is not None:
            return best
        best = yield from self._regularise(best)
        for strength in NEAR_LINEAR[: 1 if spec.is_open else 2] if linear.size.latent in latents else ():
            if not best.errors.beats(linear.errors, LINEAR_MARGIN) and not is_over(best):
                other = yield from self.grow(spec.size(linear.size.latent), strength=strength)
                best = other if other.errors.beats(best.errors, 0) else best
        return best

    def _leaves_noise(self, choice: Choice) -> bool:
        return 2 * sum(fit.residuals().are_noise(self.scale.rows) for fit in choice.fits) > len(choice.fits)

    def _is_better(self, other: Choice, best: Choice, margin: float) -> bool:
        """The margin is against luck, so it is waived for a fit that is far closer, or that alone leaves only noise."""
        explains_more = other.variance < FAR_CLOSER * best.variance or (
            self._leaves_noise(other) and not self._leaves_noise(best)
        )
        return other.errors.beats(best.errors, min(margin, 0) if explains_more else margin)

    def _has_room(self, choice: Choice) -> bool:
        """Whether more weights might help: the data are many, the fit generalises, and its errors are no noise."""
        fit = choice.fits[0]
        is_noise = np.nanmean(np.append(np.diff(fit.residuals().errors, axis=0) ** 2, 0)) > fit.variance
        return not is_noise and fit.tracks.cells > CELLS_PER_WEIGHT * len(fit.anchor)

    def _lengthen(
        self, first: Choice, lengths: Sequence[int], may_stop: bool = True, strength: float = STRENGTH
    ) -> Choosing:
        """Shorter windows are chosen only if they validate far better, as in chaos, and if they span a cycle."""
        best = latest = first
        for length in lengths:
            noise = min(NOISE_SHARE * min(latest.errors.score, 1), self.roughness) ** 2
            latest = yield from self._extend(latest, WindowLevel(length, strength, noise))
            is_long = may_stop and best.levels and best.levels[-1].length >= MEMORY * self.scale.rows
            if not (is_long and best.errors.beats(latest.errors, EARLY_MARGIN)):
                best = latest
        return best

    def _regularise(self, first: Choice) -> Choosing:
        """Weaken the decay while that clearly helps, or else strengthen it."""
        best, other, last = first, first, first.levels[-1]
        for power in WEAKER:
            before = other
            other = yield from self._extend(other, last._replace(strength=last.strength * 10**power))
            if not other.errors.beats(before.errors, TREND_MARGIN):
                break
            best = other if other.errors.beats(best.errors, DECAY_MARGIN) else best
            if not self.budget.allows():
                break
        other = first
        for power in STRONGER if best is first else ():
            if not self.budget.allows():
                break
            other = yield from self._extend(other, last._replace(strength=last.strength * 10**power))
            if best.errors.beats(other.errors, DECAY_MARGIN):
                break
            is_unanimous = (other.errors.folds < best.errors.folds).all()
            margin = UNANIMOUS_MARGIN if is_unanimous else DIVIDED_MARGIN
            best = other if other.errors.beats(best.errors, margin) else best
        return best

    def _extend(self, choice: Choice, level: WindowLevel) -> Choosing:
        fits, before = [fit.copy() for fit in choice.fits], self.budget.spent
        for fit in fits:
            yield from fit.train(level, self.options)
            fit.member.learn_prior(fit.states, fit.tracks, fit.variance, self.sample.whole)
        errors = self.validate([fit.member for fit in fits], self.fixed, self.options.integrator)
        work = choice.work + self.budget.spent - before
        extended = replace(choice, levels=[*choice.levels, level], fits=fits, errors=errors, work=work)
        if self.options.budget and errors.beats(self.best.errors, LINEAR_MARGIN):
            self.best = extended
        return extended

    def _linear(self, tracks: Tracks, latent: int) -> Linear:
        linear = Linear(tracks, latent, self.lengths, self.plain, self.scale.step)
        member = linear.member
        member.learn_prior(linear.states, tracks, linear.variance, self.sample.whole)
        self.budget.spent += (
            LINEAR_STEPS * len(self.lengths) * step_cost(tracks, member.root.numel(), member.width)
        )
        return linear

    def validate(self, members: list[Member], fixed: Integrator, integrator: Integrator) -> Errors:
        pairs = zip(members, self.folds, strict=True)
        return Errors([self._misses(x, fold.forecasts, fixed, integrator) for x, fold in pairs], self.folds)

    def validate_alone(self, member: Member) -> float:
        """The mean squared error of one member's forecasts for all folds."""
        misses = self._misses(member, self._all_forecasts, self.fixed, self.options.integrator)
        return float(np.nanmean(misses.clip(-WORST, WORST) ** 2))

    @cached_property
    def _all_forecasts(self) -> Forecasts:
        own = [fold.forecasts for fold in self.folds]
        return Forecasts(
            [x for f in own for x in f.tracks], [x for f in own for x in f.warmups], self.spec.like
        )

    @torch.no_grad()
    def _misses(
        self, member: Member, forecasts: Forecasts, fixed: Integrator, integrator: Integrator
    ) -> np.ndarray:
        self.budget.spent += ESTIMATING_STEPS * step_cost(forecasts.warm, member.width, member.width)
        try:
            return (
                forecasts.free.shown(member.forecast(forecasts, self.memories, fixed, integrator)[1])
                - forecasts.targets
            )
        except SolveError:
            return math.inf - forecasts.targets
