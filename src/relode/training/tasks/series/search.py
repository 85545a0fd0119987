"""Size, regularisation and stopping point, chosen by free simulation of validation data."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import nn

from relode.errors import SolveError
from relode.models.numerics import Numerics
from relode.models.series_fields import Physical
from relode.models.series_state import Member, frozen
from relode.ode.fields import MLPField
from relode.optim.shooting import Tracks
from relode.training.stage import Outcome, Stage
from relode.training.tasks.series.blueprint import MOST_LATENT, Blueprint, Size
from relode.training.tasks.series.learner import STRENGTH, Learner, Regime, Rung, start_network
from relode.training.tasks.series.linear import Linear, delayed
from relode.training.tasks.series.physical import start_equations
from relode.training.tasks.series.scales import MEMORY, roughness
from relode.training.tasks.series.splits import Sample, make_folds

# Errors are in standard deviations of the outputs. One under GOOD_ENOUGH ends the search, and any over WORST
# counts as WORST, so that divergence can be compared.
GOOD_ENOUGH, WORST = 1e-4, 10.0
NOISE_SHARE = 0.1  # of the validation error: the least that is taken for noise, unless the data are smoother


class Errors:
    """Of free simulation, (rows, outputs) for each fold, NaN where nothing is measured."""

    def __init__(self, folds: Sequence[np.ndarray]) -> None:
        squares = [np.minimum(np.abs(errors), WORST) ** 2 + 1e-30 for errors in folds]
        self.cells = np.concatenate(folds).clip(-WORST, WORST)
        # An output that is never validated gets the error of its mean.
        self.each = np.nan_to_num(_mean(np.concatenate(squares)), nan=1.0) ** 0.5
        self.pooled = float(np.mean(self.each**2)) ** 0.5
        # A geometric mean, so that one fold with events that the others lack does not decide alone.
        self.folds = np.array([np.nanmean(fold) for fold in squares]) ** 0.5
        self.score = math.exp(np.log(self.folds).mean())

    def beats(self, other: "Errors", margin: float) -> bool:
        """By the share `margin`; or by less where the errors are large, since much of them is noise."""
        return self.score < other.score - margin * min(other.score, 0.3)


@dataclass(frozen=True)
class Choice:
    """A way to fit, and the fits that it gave on the folds."""

    size: Size
    rungs: list[Rung]
    learners: list[Learner]
    errors: Errors


Choosing = Generator[Stage, Outcome, Choice]


class Search:
    """`plain` are the numerics of the linear ODE, and `fixed` those with which states are estimated."""

    def __init__(
        self, blueprint: Blueprint, sample: Sample, optimizer: str, folds: int, effort: float
    ) -> None:
        self.blueprint, self.sample, settings = blueprint, sample, blueprint.settings
        self.pace = pace = blueprint.pace.thinned(sample.stride)
        self.regime = Regime(
            optimizer, blueprint.thinned(sample.stride), pace.rows, settings.model.decay, effort
        )
        self.plain, self.memories = blueprint.plain(pace), pace.memories
        self.fixed = (
            self.plain if settings.solver.adaptive else replace(self.regime.numerics, gradient="direct")
        )
        self.tracks = Tracks(sample.tracks, blueprint.like)
        self.folds = make_folds(sample, pace, folds, blueprint.like)
        self.lengths = pace.lengths(min(int(self.tracks.sizes.max()) - 1, blueprint.longest_window))
        self.roughness = roughness(sample.tracks)
        self.linear = cache(self._linear)

    def constant(self) -> Errors:
        return Errors([np.nan_to_num(_mean(train.outputs)) - trials.targets for train, trials in self.folds])

    def best_linear(self) -> tuple[int, Errors]:
        """The number of hidden states of the best linear ODE. An oscillation needs two states more at once."""
        best = None
        for latent in range(MOST_LATENT + 1):
            members = [self.linear(fold.train, latent).member for fold in self.folds]
            errors = self.validate(members, self.plain, self.plain)
            if best is None or errors.beats(best[1], 0.2):
                best = latent, errors
            if best[1].score < GOOD_ENOUGH or latent >= best[0] + (2 if best[1].score < 0.7 else 4):
                break
        assert best is not None
        return best

    def begin(self, name: str, size: Size, tracks: Tracks) -> Learner:
        """A new field: a user's at their own parameters, and a network as the linear ODE where it can hold one."""
        member = self.blueprint.model(size).members[0]
        assert isinstance(member, Member)
        field = member.field
        if isinstance(field, Physical):
            if isinstance(field.neural, MLPField):
                start_network(field.neural, None)
            with frozen(field.neural or nn.Identity()):
                start = start_equations(field, tracks, self.lengths[0], self.fixed)
            return Learner(name, member, tracks, *start)
        if isinstance(field, MLPField) and (field.chain.linear or len(field.chain.sizes) == 2):
            linear = self.linear(tracks, size.latent)
            start_network(field, linear)
            return Learner(name, member, tracks, linear.states, linear.first_variance)
        return Learner(name, member, tracks, tracks.like.new_tensor(delayed(tracks, size.latent)), 0.1)

    def grow(self, size: Size, may_stop: bool = True, strength: float = STRENGTH) -> Choosing:
        """Fit every fold on growing windows. The longest are what will be asked of the model, so the fit stops
        earlier only where that validates far better, as it does in chaos, and never within the first cycle."""
        learners = [
            self.begin(f"validating {size.latent} hidden states", size, fold.train) for fold in self.folds
        ]
        best = latest = Choice(size, [], learners, self.constant())
        for length in self.lengths:
            noise = min(NOISE_SHARE * min(latest.errors.score, 1), self.roughness) ** 2
            latest = yield from self._extend(latest, Rung(length, strength, noise))
            is_long = may_stop and best.rungs and best.rungs[-1].length >= MEMORY * self.pace.rows
            if not (is_long and best.errors.beats(latest.errors, 0.3)):
                best = latest
        return best

    def choose(self, latents: list[int], linear: tuple[int, Errors]) -> Choosing:
        """Add hidden states while that helps, and try the linear ODE's number; then the width and the decay.

        A network that is still no better than the linear ODE is tried again, held close to it from the start.
        """
        blueprint = self.blueprint
        best = yield from self.grow(blueprint.size(latents[0]))
        setbacks = 0
        for latent in latents[1:]:
            # A model that explains little may lack several states at once.
            is_due = setbacks < (1 if best.errors.score < 0.5 else 2) or latent == linear[0]
            if is_due and best.errors.score > GOOD_ENOUGH:
                other = yield from self.grow(blueprint.size(latent))
                best, setbacks = (other, 0) if other.errors.beats(best.errors, 0.2) else (best, setbacks + 1)
        if best.errors.score < GOOD_ENOUGH:
            return best
        if (wider := blueprint.wider(best.size)) and self._has_room(best):
            other = yield from self.grow(wider)
            best = other if other.errors.beats(best.errors, 0.2) else best
        if self.regime.decay is not None:
            return best
        best = yield from self._regularise(best)
        for strength in (30, 30_000) if linear[0] in latents else ():
            if not best.errors.beats(linear[1], 0.05):
                other = yield from self.grow(blueprint.size(linear[0]), strength=strength)
                best = other if other.errors.beats(best.errors, 0) else best
        return best

    def _has_room(self, choice: Choice) -> bool:
        """Whether more weights might help: the data are many, the fit generalises, and its errors are no noise."""
        learner = choice.learners[0]
        errors = learner.tracks.shown(learner.states) - learner.tracks.outputs
        is_noise = np.nanmean(np.append(np.diff(errors, axis=0) ** 2, 0)) > learner.variance
        return not is_noise and learner.tracks.cells > 20 * len(learner.anchor)

    def _regularise(self, first: Choice) -> Choosing:
        """Weaken the decay while that clearly helps, or else strengthen it."""
        best, other, last = first, first, first.rungs[-1]
        for power in (-1, -2, -3):
            before = other
            other = yield from self._extend(other, last._replace(strength=last.strength * 10**power))
            if not other.errors.beats(before.errors, 0.03):
                break
            best = other if other.errors.beats(best.errors, 0.15) else best
        other = first
        for power in (1, 2, 3, 4) if best is first else ():
            other = yield from self._extend(other, last._replace(strength=last.strength * 10**power))
            if best.errors.beats(other.errors, 0.15):
                break
            # One fit to part of the rows wants more decay than an ensemble on all, so the case must be clear.
            is_unanimous = (other.errors.folds < best.errors.folds).all()
            best = other if other.errors.beats(best.errors, 0.1 if is_unanimous else 0.35) else best
        return best

    def _extend(self, choice: Choice, rung: Rung) -> Choosing:
        learners = [learner.copy() for learner in choice.learners]
        for learner in learners:
            yield from learner.climb(rung, self.regime)
            learner.member.learn_prior(learner.states, learner.tracks, learner.variance, self.sample.whole)
        errors = self.validate([learner.member for learner in learners], self.fixed, self.regime.numerics)
        return replace(choice, rungs=[*choice.rungs, rung], learners=learners, errors=errors)

    def _linear(self, tracks: Tracks, latent: int) -> Linear:
        linear = Linear(tracks, latent, self.lengths, self.plain, self.pace.step)
        linear.member.learn_prior(linear.states, tracks, linear.variance, self.sample.whole)
        return linear

    @torch.no_grad()
    def validate(self, members: list[Member], fixed: Numerics, numerics: Numerics) -> Errors:
        errors = []
        for member, (_, trials) in zip(members, self.folds, strict=True):
            try:
                outputs = member.forecast(trials, self.memories, fixed, numerics)
            except SolveError:
                outputs = np.full(1, math.inf)
            errors.append(outputs - trials.targets)
        return Errors(errors)


@np.errstate(invalid="ignore")
def _mean(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, 0) / (~np.isnan(values)).sum(0)
