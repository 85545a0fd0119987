"""Models of any size, fitted to the folds of one sample and scored by free simulation of their validation rows."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from relode.errors import SolveError
from relode.identification.blackbox.budget import Budget, step_cost
from relode.identification.blackbox.folds import Sample, make_folds
from relode.identification.blackbox.linear import Linear
from relode.identification.blackbox.member import Forecasts, Member, frozen
from relode.identification.blackbox.member_fit import (
    STRENGTH,
    FitOptions,
    MemberFit,
    WindowLevel,
    start_network,
    start_output_map,
)
from relode.identification.blackbox.physical import start_equations
from relode.identification.blackbox.preparation import Timing
from relode.identification.blackbox.residuals import EXACT, Residuals
from relode.identification.blackbox.scales import MEMORY, roughness
from relode.identification.blackbox.spec import MOST_LATENT, ModelSpec, Size
from relode.identification.blackbox.subspace import Realisation, delay_realisation, delayed, realisation
from relode.identification.blackbox.term_fit import TermFit
from relode.identification.blackbox.terms import TermField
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
CLEAR_MARGIN = 0.1  # for another model of about the same size
LINEAR_MARGIN = 0.05  # for a nonlinear field to count as better than the linear ODE
# Deviations: a model with a larger error explains so little that it may lack several states at once.
POOR = 0.5
CLEARLY_CLOSER = 8.0  # in −2·log of the likelihood
CELLS_PER_UNKNOWN = 10  # with fewer, the states of a window or the coefficients of an ODE can fit the noise
FIRST_VARIANCE = 0.1  # taken for a field that has not been fitted yet
LINEAR_SHARE = 0.25  # of the search's usual work, after which the linear ODE gets no further state
LOW_ORDER = 2  # hidden states. More delayed outputs than this are too alike to start from.
LOST_MODE = 0.5  # e-foldings in a step: a mode that dies so fast adds nothing to the model
LINEAR_STEPS, ESTIMATING_STEPS = 8, 10  # about: of a linear ODE at each level, and to estimate states
FAR_CLOSER = 0.25  # of the squared error of a fit to the training rows: half the error


@dataclass(frozen=True)
class Choice:
    """A way to fit, and the fits that it gave on the folds of its `source`.

    Terms were selected by a fit on all rows, the `whole`.
    """

    source: "Candidates"
    size: Size
    levels: list[WindowLevel]
    fits: list[MemberFit]
    errors: Errors
    whole: MemberFit | None = None
    work: float = 0.0

    @property
    def variance(self) -> float:
        return float(np.mean([fit.variance for fit in self.fits]))

    @cached_property
    def leaves_noise(self) -> bool:
        return 2 * sum(fit.residuals().are_noise(self.source.scale.rows) for fit in self.fits) > len(
            self.fits
        )

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left to learn: the fits leave only noise, and simulate about as well as they fit."""
        score, fit = self.errors.score, self.fits[0]
        cannot_overfit = score < NEAR_FIT * self.variance**0.5 or (
            not self.size.is_network and fit.tracks.cells > CELLS_PER_UNKNOWN * len(fit.anchor)
        )
        return score < GOOD_ENOUGH or (cannot_overfit and self.leaves_noise)

    def is_closer(self, other: "Choice") -> bool:
        """Whether it fits the training rows more closely than chance explains."""
        ratio = (other.variance + EXACT) / (self.variance + EXACT)
        return other.fits[0].residuals().independent * math.log(ratio) > CLEARLY_CLOSER

    def is_better(self, other: "Choice", margin: float) -> bool:
        """The margin is against luck, so it is waived for a fit that is far closer, or that alone leaves only noise."""
        explains_more = self.variance < FAR_CLOSER * other.variance or (
            self.leaves_noise and not other.leaves_noise
        )
        return self.errors.beats(other.errors, min(margin, 0) if explains_more else margin)


Fit = TypeVar("Fit", bound=MemberFit)
Choosing = Generator[Stage, Outcome, Choice]


class Candidates:
    """For inputs of this `timing`. `plain` is the integrator of the linear ODE, and `fixed` that which estimates states.

    `leading` is the choice that has validated best so far, even if its training was not over.
    """

    def __init__(
        self,
        spec: ModelSpec,
        timing: Timing,
        sample: Sample,
        optimizer: str,
        folds: int,
        budget: Budget | None,
    ) -> None:
        self.spec, self.timing, self.sample, self.budget = spec, timing, sample, budget or Budget()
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
        self.linear, self.linear_choice = cache(self._linear), cache(self._linear_choice)
        self.may_feed_through = spec.ode.field.kind == "mlp" and self.tracks.inputs.size > 0
        self.leading: Choice | None = None

    def constant(self) -> Errors:
        means = [np.nan_to_num(column_means(fold.train.outputs)) for fold in self.folds]
        return Errors(
            [mean - fold.forecasts.targets for mean, fold in zip(means, self.folds, strict=True)], self.folds
        )

    def best_linear(self) -> Choice:
        """With the best number of hidden states, and with a feedthrough if that helps."""
        best = self._linear_of_best_order(Size.linear(0, has_feedthrough=False))
        if self.may_feed_through:
            direct = self.linear_choice(Size.linear(best.size.latent, has_feedthrough=True))
            # A single step lies in one fold's validation rows. That fold cannot learn it, and its error is luck.
            explains_all = direct.leaves_noise and not best.leaves_noise and direct.is_closer(best)
            if explains_all or direct.is_better(best, CLEAR_MARGIN):
                other = self._linear_of_best_order(Size.linear(0, has_feedthrough=True))
                best = other if other.is_settled or not direct.is_better(other, LARGER_MARGIN) else direct
        return best

    def nearest_linear(self, size: Size, may_grow: bool = True) -> Choice:
        """From this size: with fewer states while that costs little, or else with more while that clearly helps."""
        best = first = self.linear_choice(size)
        for latent in reversed(range(size.latent)):
            if best.is_better(other := self.linear_choice(size._replace(latent=latent)), LARGER_MARGIN):
                break
            best = other
        for latent in range(size.latent + 1, MOST_LATENT + 1) if may_grow and best is first else ():
            if best.is_settled or not (other := self.linear_choice(size._replace(latent=latent))).is_better(
                best, LARGER_MARGIN
            ):
                break
            best = other
        return best

    def _linear_choice(self, size: Size) -> Choice:
        fits = [self.linear(fold.train, size.latent, size.starts_with_feedthrough) for fold in self.folds]
        errors = self.validate([fit.member for fit in fits], self.plain, self.plain)
        own = [
            MemberFit("", x.member, fold.train, x.states, x.variance)
            for x, fold in zip(fits, self.folds, strict=True)
        ]
        return Choice(self, size, [WindowLevel(self.lengths[-1])], own, errors)

    def begin(self, name: str, size: Size, tracks: Tracks) -> MemberFit:
        """A new model: a user's at their own parameters, and any other as the linear ODE where it can hold one."""
        member = self.spec.model(size).members[0]
        assert isinstance(member, Member)
        field = member.field
        if isinstance(field, Physical):
            if isinstance(field.neural, MLPField):
                start_network(field.neural, None)
            with frozen(field.neural or nn.Identity()):
                start = start_equations(field, tracks, self.lengths[0], self.fixed)
            return MemberFit(name, member, tracks, *start)
        if not (
            isinstance(field, TermField)
            or (isinstance(field, MLPField) and (field.chain.linear or len(field.chain.sizes) == 2))
        ):
            states = tracks.like.new_tensor(delayed(tracks, size.latent))
            return MemberFit(name, member, tracks, states, FIRST_VARIANCE)
        linear = self.linear(tracks, size.latent, size.starts_with_feedthrough, size.starts_fitted)
        start_output_map(member, linear)
        if isinstance(field, TermField):
            return TermFit.from_linear(name, member, tracks, linear, self.spec.units.zeros)
        start_network(field, linear)
        return MemberFit(name, member, tracks, linear.states, linear.first_variance)

    def grow(self, size: Size, may_stop: bool = True, strength: float = STRENGTH) -> Choosing:
        """Fit every fold on growing windows."""
        fits = [
            self.begin(f"validating {size.latent} hidden states", size, fold.train) for fold in self.folds
        ]
        lengths = self.lengths if self.spec.is_physical else self.lengths_for(size.latent)
        return (
            yield from self.lengthen(
                Choice(self, size, [], fits, self.constant()), lengths, may_stop, strength
            )
        )

    def lengths_for(self, latent: int) -> list[int]:
        """With none so short that the windows' own starts could explain the data, whatever the field."""
        outputs = self.spec.units.measured
        least = math.ceil(CELLS_PER_UNKNOWN * (outputs + latent) / outputs) if latent else 0
        return [min(max(length, least), self.lengths[-1]) for length in self.lengths]

    def taken_over(self, fit: Fit) -> Fit | None:
        """A copy that goes on with all rows of this sample, unless it finds no states there."""
        moved = fit.moved(fit.name, self.tracks)
        try:
            moved.states = fit.member.estimate(self.tracks, self.memories, self.fixed, steps=2)
        except SolveError:
            return None
        return moved

    def widened(self, fit: MemberFit, size: Size) -> MemberFit:
        """A copy with more units, which add nothing at first."""
        wider = self.begin(fit.name, size, fit.tracks)
        wider.take_weights(fit)
        return wider

    def widen(self, choice: Choice, size: Size) -> Choosing:
        fits = [self.widened(fit, size) for fit in choice.fits]
        return self.extend(
            replace(choice, size=size, fits=fits, levels=choice.levels[:-1]), choice.levels[-1]
        )

    def lengthen(
        self, first: Choice, lengths: Sequence[int], may_stop: bool = True, strength: float = STRENGTH
    ) -> Choosing:
        """Shorter windows are chosen only if they validate far better, as in chaos, and if they span a cycle."""
        best = latest = first
        for number, length in enumerate(lengths, start=1):
            noise = min(NOISE_SHARE * min(latest.errors.score, 1), self.roughness) ** 2
            is_due = number == len(lengths) or (
                may_stop and lengths[number] > length >= MEMORY * self.scale.rows
            )
            latest = yield from self.extend(latest, WindowLevel(length, strength, noise), is_validated=is_due)
            if is_due and (best is first or not best.errors.beats(latest.errors, EARLY_MARGIN)):
                best = latest
        return best

    def extend(self, choice: Choice, level: WindowLevel, is_validated: bool = True) -> Choosing:
        """By one more stage. Unless it `is_validated`, it keeps the errors that it had."""
        fits, before, errors = [fit.copy() for fit in choice.fits], self.budget.spent, choice.errors
        for fit in fits:
            yield from fit.train(level, self.options)
            fit.member.learn_prior(fit.states, fit.tracks, fit.variance, self.sample.whole)
        if is_validated:
            errors = self.validate([fit.member for fit in fits], self.fixed, self.options.integrator)
        work = choice.work + self.budget.spent - before
        extended = replace(choice, levels=[*choice.levels, level], fits=fits, errors=errors, work=work)
        if is_validated and (self.leading is None or errors.beats(self.leading.errors, 0)):
            self.leading = extended
        return extended

    def validate(self, members: list[Member], fixed: Integrator, integrator: Integrator) -> Errors:
        pairs = zip(members, self.folds, strict=True)
        return Errors([self._misses(x, fold.forecasts, fixed, integrator) for x, fold in pairs], self.folds)

    def validate_alone(self, member: Member) -> float:
        """The mean squared error of one member's forecasts for all folds."""
        misses = self._misses(member, self._all_forecasts, self.fixed, self.options.integrator)
        return float(np.nanmean(misses.clip(-WORST, WORST) ** 2))

    def _linear_of_best_order(self, first: Size) -> Choice:
        """An oscillation needs two states more at once."""
        best, end = self.linear_choice(first), self.budget.spent + LINEAR_SHARE * self.budget.usual
        for latent in range(1, MOST_LATENT + 1):
            is_far = latent > best.size.latent + (2 if best.errors.score < POOR else 4)
            if is_far or best.is_settled or (latent > 1 and self.budget.spent >= end):
                break
            other = self.linear_choice(best.size._replace(latent=latent))
            best = other if other.is_better(best, LARGER_MARGIN) else best
        return best

    def _linear(self, tracks: Tracks, latent: int, has_feedthrough: bool, is_fitted: bool = True) -> Linear:
        """A nonlinearity can make the subspace method lose a mode. Then delayed outputs are tried as a start too."""
        lengths = sorted({*self.lengths_for(latent)}) if is_fitted else []

        def fitted(start: Realisation) -> Linear:
            linear = Linear(tracks, start, has_feedthrough, lengths, self.plain, self.scale.step)
            member = linear.member
            member.learn_prior(linear.states, tracks, linear.variance, self.sample.whole)
            cost = step_cost(tracks, member.root.numel(), member.width)
            self.budget.spent += LINEAR_STEPS * len(lengths) * cost
            return linear

        first = realisation(tracks, latent, has_feedthrough)
        linear = fitted(first)
        if is_fitted and 0 < latent <= LOW_ORDER and linear.fastest_decay * self.scale.step > LOST_MODE:
            second = delay_realisation(tracks, latent)
            residuals = Residuals(linear.member.shown(linear.states, tracks) - tracks.outputs, tracks)
            if not (residuals.are_noise(self.scale.rows) or np.array_equal(first.states, second.states)):
                linear = min(linear, fitted(second), key=lambda own: own.variance)
        return linear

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
                member.shown(member.forecast(forecasts, self.memories, fixed, integrator)[1], forecasts.free)
                - forecasts.targets
            )
        except SolveError:
            return math.inf - forecasts.targets
