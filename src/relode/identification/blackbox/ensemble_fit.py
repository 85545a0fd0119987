"""Trains the members of what the search has chosen, and puts them together as a model with its band."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from relode.errors import SolveError
from relode.identification.blackbox import budget
from relode.identification.blackbox.band import error_growth
from relode.identification.blackbox.candidates import Choice
from relode.identification.blackbox.folds import draw_sample
from relode.identification.blackbox.member import Member
from relode.identification.blackbox.member_fit import EFFORTS, MemberFit
from relode.identification.blackbox.model import SeriesModel
from relode.identification.blackbox.preparation import Preparation
from relode.identification.blackbox.validation import WORST
from relode.identification.linear_algebra import jacobians
from relode.optim.least_squares.shooting import Tracks
from relode.optim.stages.stage import Outcome, Stage, Stages

# Networks: an odd number, so that the median is one of them. A bootstrap needs only a rough spread.
FEW_MEMBERS, MANY_MEMBERS, BOOTSTRAP_MEMBERS = 3, 11, 7
# A member's last stage takes at least so many steps, and as many rows as its work then allows.
LAST_STEPS, LAST_WORK = 8, 1.6
# A member is dropped if its squared error is this many times that of a typical one: three times the error.
AFRESH_WORK = 1.3  # the most for one fold's network, of which a member with more units takes about twice
MISSED = 3  # a new network has missed the optimum at so many times the squared error of the folds' fits
FAR_WORSE, TYPICAL_QUANTILE = 9, 0.4


class EnsembleFit:
    """`fits` are the finished members. If the fit `is_quick`, it has as many as its budget allows, or else `count`."""

    def __init__(self, choice: Choice, data: Preparation, count: int, is_quick: bool, seed: int) -> None:
        self.source = source = choice.source
        self.data, self.spec, self.choice = data, source.spec, choice
        self.count, self.is_quick, self.seed, self.fits = count, is_quick, seed, list[MemberFit]()
        work = choice.work / len(source.folds)
        self.starts_afresh = choice.size.is_network and not (
            is_quick and work > AFRESH_WORK * source.budget.effort
        )
        self.size = self.spec.final(choice.size) if is_quick and self.starts_afresh else choice.size
        self.is_bootstrap, self.is_sampled = not choice.size.is_network, len(source.tracks) < len(data.tracks)
        level, self.last_work = choice.levels[-1], LAST_WORK * source.budget.effort
        self.last_level = level._replace(
            length=min(level.length * source.sample.stride, self.spec.longest_window)
        )
        self.first = self._begin("fitting" if count == 1 else "member 1")

    def stages(self) -> Stages:
        """Networks start from weights of their own, or from a fold's. Any further member is fitted to other noise."""
        source, tracks = self.source, self._affordable() if self.is_quick else self.data.tracks
        self._plan(self.choice.work / len(source.folds) + self.is_sampled * self.last_work)
        while (number := len(self.fits)) < self.count:
            before = source.budget.spent
            name = f"member {number + 1} of {self.count}" if self.count > 1 else "fitting"
            if number and not self.starts_afresh and (self.is_bootstrap or number >= len(source.folds)):
                fit = self.fits[0].redrawn(name, np.random.default_rng([self.seed, number]))
                yield from self._finish(fit)
            else:
                fit = yield from self._fit_to_sample(name, number)
                fit.member.learn_prior(fit.states, fit.tracks, fit.variance, source.sample.whole)
                if self.is_sampled:
                    fit.states = fit.member.estimate(
                        tracks, self.spec.scale.memories, self.spec.estimating(), steps=2
                    )
                    fit.tracks = tracks
                    yield from self._finish(fit)
            self.fits.append(fit)
            if not number:
                self._plan(source.budget.spent - before)

    def take_folds(self) -> None:
        """With no time for a member, the fits of the validation serve."""
        self.fits, self.size, self.is_bootstrap = self.choice.fits, self.choice.size, False
        self.data.notes.append(
            "The model is the best so far. There was no time to fit it to the validation rows too."
        )

    def kept(self) -> list[MemberFit]:
        """Best first, without those that diverged, or networks that do far worse than others on the training rows."""
        kept = [own for own in self.fits if own.error is None]
        kept = kept if self.is_bootstrap else sorted(kept, key=lambda own: own.variance)
        if len(kept) > 2 and not self.is_bootstrap:
            errors = np.array([self._training_errors(fit) for fit in kept])
            limits = FAR_WORSE * np.quantile(errors, TYPICAL_QUANTILE, axis=0, method="lower")
            kept = [fit for fit, own in zip(kept, errors, strict=True) if (own <= limits).all()] or kept
        if 0 < len(kept) < len(self.fits):
            self.data.notes.append(
                f"Dropped {len(self.fits) - len(kept)} of {len(self.fits)} members, which diverged or fitted far worse."
            )
        return kept

    def assembled(self, fits: list[MemberFit]) -> SeriesModel:
        errors, model = self.choice.errors, self.spec.model(self.size)
        model.members, model.is_bootstrap = nn.ModuleList(fit.member for fit in fits), self.is_bootstrap
        model.error = self.spec.like.new_tensor(errors.each * errors.discount)
        return model

    def starts(self, fit: MemberFit) -> Tensor | None:
        """The state at the first of each training track: as it was fitted, or else from its first rows."""
        tracks, scale = self.data.tracks, self.spec.scale
        if np.array_equal(fit.tracks.times, tracks.times):
            return fit.states[tracks.firsts]
        early = Tracks(
            [own[: own.measured[: scale.memory + 1][-1] + 1] for own in tracks.each], self.spec.like
        )
        try:
            return fit.member.estimate(early, scale.memories, self.spec.estimating())[early.firsts]
        except SolveError:
            return None

    def growth(self, model: SeriesModel, best: MemberFit, starts: dict[Member, Tensor]) -> np.ndarray:
        """By the validation, and past its horizon by one simulation of all training rows."""
        errors, tracks, member = self.choice.errors, self.data.tracks, best.member
        horizons = tracks.times - tracks.times[tracks.firsts].repeat(tracks.sizes)
        try:
            outputs = (
                model.ensemble().simulate(tracks, starts, lambda note: None).outputs.clip(*tracks.limits)
            )
        except SolveError:
            outputs = np.full(1, np.inf)
        late = horizons > errors.horizons.max()
        parts = [
            (errors.cells * errors.discount, errors.horizons),
            ((outputs - tracks.outputs)[late].clip(-WORST, WORST), horizons[late]),
        ]
        matrix = jacobians(member.field, member.points, member.width)[1].mean(0)[:, : member.width]
        decay = np.abs(np.linalg.eigvals(np.nan_to_num(matrix)).real).min() + 1e-12
        return error_growth(parts, best.residuals().variances ** 0.5, decay)

    def _begin(self, name: str) -> MemberFit:
        whole, source = self.choice.whole, self.source
        return whole.moved(name, source.tracks) if whole else source.begin(name, self.size, source.tracks)

    def _fit_to_sample(self, name: str, number: int) -> Generator[Stage, Outcome, MemberFit]:
        """A network goes on from a fold's if a new one would take too long, or misses what the validation found."""
        source, choice = self.source, self.choice
        if self.starts_afresh or self.is_bootstrap:
            fit = self._begin(name) if number else self.first
            fit.name = name
            for level in choice.levels:
                yield from fit.train(level, source.options)
            if self.is_bootstrap or not self.is_quick or fit.variance < MISSED * choice.variance:
                return fit
        fit = source.widened(
            choice.fits[np.argsort(choice.errors.folds)[number % len(choice.fits)]], self.size
        )
        fit = source.taken_over(fit) or fit
        fit.name = name
        yield from fit.train(choice.levels[-1], source.options)
        return fit

    def _plan(self, each: float) -> None:
        """The number of members, given the work of `each`."""
        work, most = self.source.budget, BOOTSTRAP_MEMBERS if self.is_bootstrap else MANY_MEMBERS
        if self.is_quick and self.spec.ensemble.ensemble is None:
            self.count = min(
                max(int(work.effort * budget.MEMBERS / max(each, budget.STEP) - 1) | 1, FEW_MEMBERS), most
            )
        work.expected = work.spent + (self.count - len(self.fits)) * each + budget.STEP

    def _affordable(self) -> Tracks:
        """The rows of the members' last stage."""
        tracks, fit = self.data.tracks, self.first
        if self.is_sampled and (cost := LAST_STEPS * fit.step_cost(tracks)) > self.last_work:
            rows = max(int(len(tracks) * self.last_work / cost), len(fit.tracks))
            sample = draw_sample(tracks.each, replace(self.spec.scale, rows=1), rows, self.data.has_many)
            if (used := sum(map(len, sample.tracks))) < len(tracks):
                self.data.notes.append(
                    f"To be quick, the model was trained on {used:,} rows from all over the {len(tracks):,}."
                )
                tracks = Tracks(sample.tracks, self.spec.like)
        return tracks

    def _finish(self, fit: MemberFit) -> Stages:
        """A last stage, which begins near its answer."""
        options, level = self.source.options, self.last_level
        if self.is_sampled:
            options = options._replace(integrator=self.spec.integrator, rows=self.spec.scale.rows)
        most = (
            max(self.last_work / fit.step_cost(), LAST_STEPS) / EFFORTS["gauss_newton"][0]
            if self.is_quick
            else 1
        )
        yield from fit.train(level, options._replace(effort=min(options.effort / 2, most)))
        is_whole = self.data.has_many and len(fit.tracks) == len(self.data.tracks)
        fit.member.learn_prior(fit.states, fit.tracks, fit.variance, is_whole)

    def _training_errors(self, fit: MemberFit) -> tuple[float, float, float]:
        """The mean squared errors of the fit, of one free simulation, and of forecasts from estimated states.

        The last reveals a field that follows the data only from the state that it was fitted with.
        """
        member, tracks = fit.member, fit.tracks
        try:
            free = min(
                member.misfit(
                    member.simulate(tracks, fit.states[tracks.firsts], self.spec.integrator), tracks
                ),
                1e100,
            )
        except SolveError:
            free = 1e100
        return fit.variance, free, self.source.validate_alone(member)
