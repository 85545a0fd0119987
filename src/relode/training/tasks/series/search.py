"""Size, regularisation and stopping point, chosen by free simulation of validation data."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from torch import nn

from relode.errors import SolveError
from relode.models.numerics import Numerics
from relode.models.series_fields import Physical
from relode.models.series_state import Member, frozen
from relode.optim.shooting import Tracks
from relode.training.stage import Outcome, Stage
from relode.training.tasks.series.blueprint import HIDDEN, Blueprint
from relode.training.tasks.series.learner import TUNE, Learner, Regime, Rung, network_of, start_network
from relode.training.tasks.series.linear import Linear, delayed
from relode.training.tasks.series.physical import start_equations
from relode.training.tasks.series.splits import Sample, make_folds

# A larger model must lower the validation error to this share, and an error under GOOD_ENOUGH ends the search.
MARGIN, GOOD_ENOUGH = 0.9, 1e-4
WORST = 10.0  # deviations: any larger error counts as this one, so that divergence can be compared


@dataclass(frozen=True)
class Choice:
    """A way to fit, the fits that it gave on the folds, and their mean squared error for each output."""

    latent: int
    hidden: list[int]
    rungs: list[Rung]
    learners: list[Learner]
    squares: np.ndarray

    @property
    def score(self) -> float:
        return float(self.squares.mean()) ** 0.5


Choosing = Generator[Stage, Outcome, Choice]


class Search:
    """`fixed` are the numerics with which states are estimated."""

    def __init__(self, blueprint: Blueprint, sample: Sample, optimizer: str, folds: int) -> None:
        self.blueprint, self.sample = blueprint, sample
        self.pace = pace = blueprint.pace.thinned(sample.stride)
        self.regime = Regime(
            optimizer, blueprint.thinned(sample.stride), pace.rows, blueprint.settings.model.decay
        )
        self.plain, self.memories = blueprint.plain(pace), blueprint.memories(pace)
        self.fixed = self.plain if blueprint.settings.solver.adaptive else self.regime.numerics
        self.tracks = Tracks(sample.tracks, blueprint.like)
        self.folds = make_folds(sample, pace, folds, blueprint.like)
        # PyTorch takes a window's steps one by one, so a user's equations get shorter ones.
        self.lengths = pace.lengths(
            min(int(self.tracks.sizes.max()) - 1, 256 if blueprint.is_physical else 4096)
        )
        self.linear = cache(self._linear)

    def constant(self) -> np.ndarray:
        """The validation error of the training mean."""
        return self._squares(
            [np.nan_to_num(_mean(fold.train.outputs)) - fold.trials.targets for fold in self.folds]
        )

    def best_linear(self) -> tuple[int, np.ndarray]:
        """The number of hidden states of the best linear ODE, and its validation error."""
        best, setbacks = (0, np.full(1, math.inf)), 0
        for latent in range(7):
            members = [self.linear(fold.train, latent).member for fold in self.folds]
            squares = self._validate(members, self.plain, self.plain)
            is_better = squares.mean() < MARGIN**2 * best[1].mean()
            best, setbacks = ((latent, squares), 0) if is_better else (best, setbacks + 1)
            if setbacks == 2 or squares.mean() < GOOD_ENOUGH**2:
                break
        return best

    def begin(self, name: str, latent: int, hidden: list[int], tracks: Tracks) -> Learner:
        member = self.blueprint.model(latent, hidden).members[0]
        assert isinstance(member, Member)
        field, network = member.field, network_of(member.field)
        if isinstance(field, Physical):
            if network is not None:
                start_network(network, None)
            with frozen(network or nn.Identity()):
                states = start_equations(field, tracks, self.lengths[0], self.fixed)
            return Learner(name, member, tracks, states, 0.1)
        if network is not None and (network.chain.linear or len(network.chain.sizes) == 2):
            linear = self.linear(tracks, latent)
            start_network(network, linear)
            return Learner(name, member, tracks, linear.states, min(linear.variance, 0.1))
        return Learner(name, member, tracks, tracks.like.new_tensor(delayed(tracks, latent)), 0.1)

    def grow(self, latent: int, hidden: list[int], may_stop: bool) -> Choosing:
        """Fit every fold on growing windows, and stop at the length that validates best."""
        name = f"validating {latent} hidden states"
        learners = [self.begin(name, latent, hidden, fold.train) for fold in self.folds]
        best = latest = Choice(latent, hidden, [], learners, np.full(1, math.inf))
        for length in self.lengths:
            latest = yield from self._extend(latest, Rung(length, TUNE["strength"]))
            # Longer windows fit what will be asked of the model, so they get the benefit of the doubt.
            if MARGIN * latest.score <= best.score or not may_stop:
                best = latest
        return best

    def regularise(self, best: Choice) -> Choosing:
        """Weaken the decay while that helps, or else strengthen it."""
        for factor in (0.1, 10):
            first = best
            for _ in range(4):
                last = best.rungs[-1]
                other = yield from self._extend(best, last._replace(strength=factor * last.strength))
                if not other.score < 0.99 * best.score:
                    break
                best = other
            if best is not first:
                break
        return best

    def choose(self, latents: list[int], linear: int, report: Callable[[Choice], None]) -> Choosing:
        """Add hidden states while that helps, try the linear ODE's number too, then the decay and a wider net."""
        settings, best = self.blueprint.settings, None
        first_guess = len(self.blueprint.columns.outputs)
        for latent in latents:
            other = yield from self.grow(latent, HIDDEN, True)
            report(other)
            if best is None or other.score < MARGIN * best.score:
                best = other
            elif latent >= min(first_guess, 2):
                break
            if best.score < GOOD_ENOUGH:
                return best
        assert best is not None
        if linear > latent and linear in latents:
            other = yield from self.grow(linear, HIDDEN, True)
            report(other)
            best = other if other.score < MARGIN * best.score else best
        if settings.model.decay is None:
            best = yield from self.regularise(best)
            report(best)
        return best

    def _extend(self, choice: Choice, rung: Rung) -> Choosing:
        learners = [learner.copy() for learner in choice.learners]
        for learner in learners:
            yield from learner.climb(rung, self.regime)
            learner.member.learn_prior(learner.states, learner.tracks, learner.variance, self.sample.whole)
        squares = self._validate([learner.member for learner in learners], self.fixed, self.regime.numerics)
        if TUNE.get("verbose"):
            print(
                "   ",
                choice.latent,
                rung,
                "train %.4g val %.4g"
                % (np.mean([l.variance for l in learners]) ** 0.5, squares.mean() ** 0.5),
            )
        return replace(choice, rungs=[*choice.rungs, rung], learners=learners, squares=squares)

    def _linear(self, tracks: Tracks, latent: int) -> Linear:
        linear = Linear(tracks, latent, self.lengths, self.plain, self.pace.step)
        linear.member.learn_prior(linear.states, tracks, linear.variance, self.sample.whole)
        return linear

    def _validate(self, members: list[Member], fixed: Numerics, numerics: Numerics) -> np.ndarray:
        errors = []
        for member, (_, trials) in zip(members, self.folds, strict=True):
            try:
                starts = member.estimate(trials.warm, self.memories, fixed)[trials.warm.lasts]
                outputs = (
                    member.simulate(trials.free, starts, numerics)[:, : trials.targets.shape[1]].cpu().numpy()
                )
            except SolveError:
                outputs = np.full(1, math.inf)
            errors.append(outputs - trials.targets)
        return self._squares(errors)

    @staticmethod
    def _squares(errors: list[np.ndarray]) -> np.ndarray:
        """An output that is never validated gets the error of its mean."""
        return np.nan_to_num(_mean(np.minimum(np.abs(np.concatenate(errors)), WORST) ** 2), nan=1.0)


@np.errstate(invalid="ignore")
def _mean(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, 0) / (~np.isnan(values)).sum(0)
