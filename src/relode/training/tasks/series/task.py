"""data=series: read the records, choose and train an ensemble, and judge it."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from relode.config.settings import Settings
from relode.data.files import ReadOptions, read_table
from relode.data.series import Columns, Record, check_fittable, check_positive, choose_columns, read_records
from relode.errors import InputError, SolveError
from relode.models.series import SeriesModel
from relode.models.series_fields import Physical
from relode.models.series_state import Member, continuity
from relode.optim.objective import Objective, trainable
from relode.optim.shooting import Shooting, Tracks
from relode.training.checkpoints import read_checkpoint
from relode.training.descent import DivergenceError
from relode.training.folder import LAST
from relode.training.stage import Stages
from relode.training.task import Figures, Metrics, Task
from relode.training.tasks.series.blueprint import Blueprint, check_settings
from relode.training.tasks.series.learner import Learner, Rung
from relode.training.tasks.series.linear import misfit
from relode.training.tasks.series.physical import hidden_scales, parameter_metrics
from relode.training.tasks.series.scales import Pace, find_units
from relode.training.tasks.series.scoring import Examination, rms
from relode.training.tasks.series.search import Search
from relode.training.tasks.series.splits import draw_sample, hold_out, tested_in_stretches, without_long_gaps

LEAST_ROWS = 5
SAMPLE_ROWS = 5000
MOST_FOLDS = 4
MOST_WEIGHTS = 4096  # for Gauss-Newton, which factorises a matrix of that side


class SeriesTask(Task):
    model: SeriesModel

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        check_settings(settings)
        data, (columns, records) = settings.data, self._read()
        self.split = hold_out(records, data.test_fraction or 0.0)
        check_fittable(self.split.train, columns, LEAST_ROWS, "the training rows")
        units = find_units(self.split.train, data.residuals or "scaled", data.saturation is not False)
        pace, like = Pace.of(self.split.train, units), torch.empty(0, dtype=self.dtype, device=self.device)
        rows = [*map(len, self.split.test)]
        self.split = tested_in_stretches(self.split, pace, units.time)
        self.blueprint = blueprint = Blueprint(settings, columns, units, pace, like)
        tracks = [units.track(own.times, own.outputs, own.inputs, blueprint.hold) for own in self.split.train]
        self.tracks = Tracks(without_long_gaps(tracks, pace), like)
        self._describe_data(columns)
        if len(self.tracks.each) > len(self.split.train) or rows != [*map(len, self.split.test)]:
            self.notes.append(
                "The data have gaps too long to simulate across; the state is fitted afresh after each."
            )
        self.model = self._first_model()
        self._plan(self._optimizer())

    def stages(self) -> Stages:
        search, latents = self.search, self.blueprint.latents()
        self.linear = search.best_linear()
        if self.searches:
            self.choice = yield from search.choose(latents, self.linear)
        else:
            nearest = min(latents, key=lambda latent: abs(latent - self.linear[0] - 0.1))
            self.choice = yield from search.grow(self.blueprint.size(nearest), may_stop=False)
        self.size = self.blueprint.final(self.choice.size) if self.is_quick else self.choice.size
        learners: list[Learner] = []
        for number in range(self.members):
            name = f"member {number + 1} of {self.members}" if self.members > 1 else "fitting"
            learners.append(search.begin(name, self.size, search.tracks))
            self._assemble(learners[:-1] or learners)
            yield from self._train(learners[-1])
        self.learners = self._survivors(learners)
        self._assemble(self.learners or learners)
        if not self.learners:
            raise DivergenceError(learners[0].error)

    def objective(self) -> Objective:
        """The first member's loss on the first rows, in a few windows."""
        member, model = self.model.members[0], self.model
        assert isinstance(member, Member)
        tracks = Tracks([track[:65] for track in self.tracks.each[:4]], self.blueprint.like)
        windows = tracks.windows(8)
        states = member.estimate(tracks, [windows.length], model.estimating())
        return Shooting(
            member.field, windows, states[windows.firsts], model.numerics, continuity(windows.length)
        )

    def restore(self, model: nn.Module) -> None:
        assert isinstance(model, SeriesModel)
        model.numerics = self.blueprint.numerics
        self.model = model.to(self.blueprint.like)

    def score(self) -> Metrics:
        model, best = self.model, self.learners[0]
        linear = self.search.linear(self.search.tracks, self.linear[0]).member
        starts = {learner.member: learner.states[self.tracks.firsts] for learner in self.learners}
        self.examination = exam = Examination(
            model, self.split, self.tracks, starts, self.blueprint, self.notes
        )
        metrics: Metrics = {"model/latent": model.latent, "model/members": len(model.members)}
        metrics |= {"model/window": self._last_rung().length, "train/loss": best.loss}
        metrics |= exam.metrics(linear, self.refined)
        errors = {"model": self.choice.errors, "constant": self.search.constant(), "linear": self.linear[1]}
        targets, units = np.concatenate([fold.trials.targets for fold in self.search.folds]), model.units
        for name, own in errors.items():
            key = "val/rmse" if name == "model" else f"val/{name}_rmse"
            metrics[key] = rms(units.outputs(targets + own.cells) - units.outputs(targets))
        if self.blueprint.is_physical:
            regime = self.search.regime._replace(numerics=model.estimating(), rows=self.blueprint.pace.rows)
            metrics |= parameter_metrics(best.objective(self._last_rung(), regime), best.variance)
        rows = int((~np.isnan(targets)).any(1).sum())
        return metrics | {
            "verdict": exam.verdict(
                {name: own.pooled for name, own in errors.items()}, rows, rows / max(self.search.pace.rows, 1)
            )
        }

    def figures(self) -> Figures:
        return self.examination.figures()

    def _read(self) -> tuple[Columns, list[Record]]:
        data, columns, records = self.settings.data, None, []
        paths = [Path(path).expanduser().resolve() for path in data.path or ()]
        if twice := [path for path in paths if paths.count(path) > 1]:
            raise InputError(f"data.path names {twice[0]} twice. Name each file once.")
        for given, path in zip(data.path or (), paths, strict=True):
            table = read_table(given, ReadOptions(**data.reading(), keep_empty=data.dt is not None))
            file = os.path.relpath(path, os.path.commonpath(paths))
            columns = columns or choose_columns(table, data, self.notes)
            if data.residuals == "log":
                check_positive(table, columns)
            for record in read_records(table, columns, data.hold or "zoh", self.notes):
                name = record.name if len(paths) == 1 else f"{file}, {record.name}" if columns.group else file
                self.identify(record.times, record.outputs, record.inputs)
                records.append(replace(record, name=name))
        assert columns is not None
        check_fittable(records, columns, LEAST_ROWS, "the data")
        if empty := [record.name for record in records if not len(record.measured)]:
            self.notes.append(
                f"Left out {len(empty)} records without any output, the first being {empty[0]}."
            )
        return columns, [record for record in records if len(record.measured)]

    def _describe_data(self, columns: Columns) -> None:
        """Note what may surprise, and keep the inputs' range for `predict`."""
        inputs, outputs = (
            np.concatenate([getattr(own, name) for own in self.split.train]) for name in ("inputs", "outputs")
        )
        self.blueprint.facts["ranges"] = np.column_stack([inputs.min(0), inputs.max(0)]).tolist()
        for name, values in zip((*columns.outputs, *columns.inputs), (*outputs.T, *inputs.T), strict=True):
            if np.nanmin(values) == np.nanmax(values):
                self.notes.append(
                    f"'{name}' is constant in the training rows, so nothing is learnt about its changes."
                )
        for name, limits in zip(columns.outputs, self.blueprint.units.limits, strict=True):
            self.notes += [
                f"'{name}' runs into {limit + 0:g} and stays there, so it is taken to saturate: simulations do not "
                "pass that value. data.saturation=false fits it as it is."
                for limit in limits
                if np.isfinite(limit)
            ]
        changes = np.abs(np.diff(self.tracks.inputs, axis=0))
        if self.settings.data.hold is None and changes.size and np.median(changes, axis=0).max() > 0.1:
            self.notes.append(
                "The inputs change fast and were held between rows (data.hold=zoh). If they are samples of a smooth "
                "signal, data.hold=cubic fits better."
            )

    def _first_model(self) -> SeriesModel:
        blueprint, latent = self.blueprint, self.blueprint.latents()[0]
        if blueprint.is_physical:
            units, outputs = blueprint.units, len(blueprint.columns.outputs)
            units.output_centres += [0.0] * latent
            units.output_scales += [1.0] * latent
            field = blueprint.model(blueprint.size(latent)).new_member().to(blueprint.like).field
            assert isinstance(field, Physical)
            field.neural = None
            units.output_scales[outputs:] = hidden_scales(field, self.tracks)
        return blueprint.model(blueprint.size(latent))

    def _optimizer(self) -> str:
        count = sum(map(torch.numel, trainable(self.model)))
        if not count:
            raise InputError("The field has no parameters to fit. Declare them as nn.Parameter.")
        optimizer = self.optimizer("gauss_newton" if count <= MOST_WEIGHTS // 2 else "lbfgs", "lbfgs")
        if optimizer == "gauss_newton" and count > MOST_WEIGHTS:
            raise InputError(
                f"optimizer=gauss_newton fits a series with at most {MOST_WEIGHTS:,} weights, not {count:,}. Use a "
                "smaller field, or optimizer=lbfgs or adam."
            )
        return optimizer

    def _plan(self, optimizer: str) -> None:
        """How much to search and how many members to train, by what a fit costs."""
        settings, blueprint = self.settings, self.blueprint
        # A budget of steps goes to the fit itself, and so does the time of solvers that the kernels cannot run.
        self.searches = blueprint.is_neural and not (blueprint.is_slow or self._is_limited())
        self.is_quick = is_quick = self.searches and optimizer == "gauss_newton" and not blueprint.is_physical
        columns = len(blueprint.columns.outputs) + len(blueprint.columns.inputs)
        most = max(SAMPLE_ROWS * 3 // max(columns, 3), 2000) if is_quick else 2000
        sample = draw_sample(self.tracks.each, blueprint.pace, most, len(self.split.train) > 2)
        rows = sum(map(len, sample.tracks))
        work = rows * max(columns / 2, 1) ** 2
        folds = 1 if not is_quick or work > 4000 else 2 if work > 2000 else MOST_FOLDS
        self.search = Search(blueprint, sample, optimizer, folds, 0.3 if blueprint.is_slow else 1.0)
        if not self.search.folds:
            raise InputError(
                "Too few rows: none can be set aside for validation. Give longer records, or more."
            )
        self.is_sampled = rows < len(self.tracks)
        usual = 3 if self.searches and not blueprint.is_physical else 1
        if is_quick:
            usual = 3 if len(self.tracks) > 250_000 else 5 if self.is_sampled or work > 2000 else 11
        self.members = settings.model.ensemble or usual
        self.stage_count = (1 + self.members) * len(self.search.lengths) + self.members * self.is_sampled

    def _is_limited(self) -> bool:
        """Whether the run began with a limit on its steps. A resumed run may have another, but keeps its plan."""
        settings = self.settings
        is_limited = bool(settings.trainer.given("max_steps", "max_epochs"))
        if settings.resume and (path := Path(settings.resume).expanduser() / LAST).exists():
            is_limited = read_checkpoint(path, settings.trust)["spec"]["facts"]["limited"]
        self.blueprint.facts["limited"] = is_limited
        return is_limited

    def _last_rung(self) -> Rung:
        rung = self.choice.rungs[-1]
        return rung._replace(
            length=min(rung.length * self.search.sample.stride, self.blueprint.longest_window)
        )

    def _train(self, learner: Learner) -> Stages:
        """The chosen rungs on the sample, and the last of them again on all rows."""
        search, blueprint, whole = self.search, self.blueprint, len(self.split.train) > 2
        for rung in self.choice.rungs:
            yield from learner.climb(rung, search.regime)
        learner.member.learn_prior(learner.states, learner.tracks, learner.variance, search.sample.whole)
        if self.is_sampled:
            rung, lengths = self._last_rung(), self.model.lengths
            learner.states = learner.member.estimate(self.tracks, lengths, self.model.estimating(), steps=2)
            learner.tracks = self.tracks
            regime = search.regime._replace(numerics=blueprint.numerics, rows=blueprint.pace.rows)
            yield from learner.climb(rung, regime._replace(effort=regime.effort / 2))
            learner.member.learn_prior(learner.states, self.tracks, learner.variance, whole)

    def _survivors(self, learners: list[Learner]) -> list[Learner]:
        """Best first, without those that diverged, or that do far worse than others on the training rows."""
        kept = sorted((own for own in learners if own.error is None), key=lambda own: own.variance)
        if len(kept) > 1:
            errors = np.array([self._training_errors(own) for own in kept])
            limits = 9 * np.quantile(errors, 0.4, axis=0, method="lower") + 1e-6
            kept = [own for own, error in zip(kept, errors, strict=True) if (error <= limits).all()] or kept
        if kept and len(kept) < len(learners):
            self.notes.append(
                f"Dropped {len(learners) - len(kept)} of {len(learners)} members, which diverged or fit far worse "
                "than the others."
            )
        return kept

    def _training_errors(self, learner: Learner) -> tuple[float, float, float]:
        """Mean squared: of the fit, of one free simulation, and of forecasts from estimated states. The last
        shows up a field that follows the data only from the very state that it was fitted with."""
        member, search = learner.member, self.search
        try:
            states = member.simulate(self.tracks, learner.states[self.tracks.firsts], self.model.numerics)
            free = min(misfit(states, self.tracks), 1e100)
        except SolveError:
            free = 1e100
        forecasts = search.validate([member] * len(search.folds), search.fixed, search.regime.numerics)
        return learner.variance, free, forecasts.pooled**2

    def _assemble(self, learners: list[Learner]) -> None:
        errors = self.choice.errors
        self.model = self.blueprint.model(self.size)
        self.model.members = nn.ModuleList(learner.member for learner in learners)
        # One fold that went astray must not set the band alone.
        self.model.error = self.tensor(errors.each * min(2 * errors.score / errors.pooled, 1))
