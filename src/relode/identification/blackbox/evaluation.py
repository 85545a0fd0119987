"""Free simulation of training and held-out data, beside the baselines, and its figures."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from relode.errors import SolveError
from relode.figures.series import Trace, fit_figure, phase_figure, residual_figure
from relode.figures.style import Figures
from relode.identification.blackbox.band import HORIZONS
from relode.identification.blackbox.folds import warmed
from relode.identification.blackbox.forecasting import run, shown
from relode.identification.blackbox.member import Forecasts, Member
from relode.identification.blackbox.model import SeriesModel
from relode.identification.blackbox.spec import ModelSpec
from relode.identification.blackbox.verdict import Trial, verdict
from relode.identification.doubts import USELESS
from relode.identification.linear_algebra import rms
from relode.identification.mechanistic.inference import Estimates
from relode.identification.model import BAND, Simulation
from relode.identification.records.record import Record
from relode.identification.records.splits import Split
from relode.models.refinement import Metrics, refined
from relode.optim.least_squares.shooting import Tracks

NEGLIGIBLE = 1e-3  # deviations: a finer solver that changes the error by less has changed nothing
FAR = 1e50  # deviations: an error past this is divergence, whose square might not be a number


class Evaluation:
    """`tracks` are the training rows, which are the `records`, and `starts` each member's state at their first.

    A user's module has `estimates`.
    """

    def __init__(
        self,
        model: SeriesModel,
        split: Split,
        records: list[Record],
        tracks: Tracks,
        starts: dict[Member, Tensor],
        spec: ModelSpec,
        estimates: Estimates | None,
        notes: list[str],
    ) -> None:
        self.model, self.split, self.starts, self.estimates = model, split, starts, estimates
        self.spec, self.notes, self.units = spec, notes, model.units
        ones = np.ones(self.units.measured)
        self.scales = self.units.deviations(ones, self.units.outputs(0 * ones))
        pieces = [
            warmed(
                self.units.track(own.times, own.outputs, own.inputs, model.facts.holds),
                rows,
                spec.scale.memory,
            )
            for own, rows in zip(split.test, split.warmups, strict=True)
        ]
        self.tracks, self.records = {"train": tracks}, {"train": records}
        self.targets = {"train": np.concatenate([record.outputs for record in records])}
        self.forecasts = None
        if pieces:
            self.forecasts = Forecasts(
                [track for track, _ in pieces], [rows for _, rows in pieces], spec.like
            )
            self.records["test"] = [
                own[rows - 1 :] for own, rows in zip(split.test, split.warmups, strict=True)
            ]
            self.tracks["test"] = self.forecasts.free
            self.targets["test"] = np.concatenate([record.outputs for record in self.records["test"]])
            self.targets["test"][self.forecasts.free.firsts] = np.nan
        # Of the first scoring, which is with the model's own solver.
        self.simulations: dict[str, Simulation | None] = {}
        self.errors: dict[str, dict[str, float]] = {part: {} for part in self.tracks}  # in deviations

    def metrics(self, linear: Member, starts: Tensor | None) -> Metrics:
        """The `linear` ODE has these `starts` in the training rows, if any can be found."""
        key, metrics = "test/rmse" if self.forecasts else "train/rmse", self._scores()
        if key in metrics:
            floor = NEGLIGIBLE * rms(self.scales)
            metrics = refined(
                self.model.integrator, metrics, score=lambda: self._finer(key), keys=[key], floor=floor
            )
        plain, mean = self.spec.plain(self.spec.scale), np.nanmean(self.targets["train"] / self.scales, 0)
        for part, tracks in self.tracks.items():
            candidates = {"constant": mean * self.scales}
            with contextlib.suppress(SolveError):
                if self.forecasts and part == "test":
                    states = linear.forecast(self.forecasts, self.model.lengths, plain, plain)[1]
                    candidates["linear"] = self.units.outputs(linear.shown(states, tracks))
                elif starts is not None:
                    candidates["linear"] = self.units.outputs(
                        linear.shown(linear.simulate(tracks, starts, plain), tracks)
                    )
            if simulation := self.simulations[part]:
                candidates["model"] = simulation.outputs
            for name, outputs in candidates.items():
                if np.abs(outputs / self.scales).max() < FAR:
                    self.errors[part][name] = rms((outputs - self.targets[part]) / self.scales)
                    if part == "test" and name != "model":
                        metrics[f"test/{name}_rmse"] = rms(outputs - self.targets[part])
        if simulation := self.simulations.get("test"):
            errors = simulation.outputs - self.targets["test"]
            metrics["test/coverage"] = float(
                (np.abs(errors) <= BAND * simulation.std)[~np.isnan(errors)].mean()
            )
            for name, own in zip(self.model.outputs, errors.T, strict=True):
                if len(self.scales) > 1 and not np.isnan(own).all():
                    metrics[f"test/rmse/{name}"] = rms(own)
        return metrics

    def verdict(self, validation: Trial, leaves_noise: bool, is_searched: bool) -> str:
        """The `validation` has to do if nothing is held out."""
        unseen = self._trial("test", "held-out") if self.forecasts else validation
        errors = np.array(self.model.growth).min(1)
        reach = HORIZONS[errors < USELESS / 2].max(initial=0) * (errors[-1] > USELESS) * self.units.time
        span, is_linear = unseen.rows / max(self.spec.scale.rows, 1), self.model.form == "linear"
        return verdict(
            unseen, self._trial("train", "training"), span, is_linear, leaves_noise, reach, is_searched
        )

    def figures(self) -> Figures:
        model, units, traces = self.model, self.units, []
        for part, tracks in self.tracks.items():
            data = self.targets[part]
            outputs, std = self.simulations[part] or np.full((2, *data.shape), np.nan)
            for record, first in zip(self.records[part], tracks.firsts, strict=True):
                rows = slice(first, first + len(record))
                traces.append(
                    Trace(
                        record.name, part == "test", record.times, data[rows], outputs[rows], BAND * std[rows]
                    )
                )
        warmups = zip(self.split.test, self.split.warmups, strict=True) if self.split.whole else ()
        for record, count in reversed(list(warmups)):
            early, unknown = record[:count], np.full((count, len(model.outputs)), np.nan)
            traces.insert(0, Trace(record.name, True, early.times, early.outputs, unknown, unknown))
        columns = self.spec.facts
        clock = (columns.time or "time", columns.dated)
        return {
            "fit": fit_figure(traces, model.outputs, *clock),
            "residuals": residual_figure(traces, model.outputs, *clock),
            "phase_portrait": phase_figure(traces, model.outputs, units.time, columns.dated),
            **(self.estimates.figures() if self.estimates else {}),
        }

    def tables(self) -> dict[str, dict[str, Any]]:
        return self.estimates.tables() if self.estimates else {}

    def _trial(self, part: str, kind: str) -> Trial:
        longest, rows = max(self.records[part], key=len), int((~np.isnan(self.targets[part])).any(1).sum())
        time, unit = float(np.ptp(longest.times)), self.spec.facts.time_unit
        return Trial(kind, self.errors[part], rows, len(longest) - (part == "test"), time, unit)

    def _finer(self, key: str) -> Metrics:
        if key not in (metrics := self._scores(only=key.partition("/")[0])):
            raise SolveError("Its simulation diverges.")
        return metrics

    def _scores(self, only: str | None = None) -> Metrics:
        metrics: Metrics = {}
        for part in [only] if only else self.tracks:
            simulation = self._simulate(part, self.notes.append if only is None else lambda note: None)
            self.simulations.setdefault(part, simulation)
            if simulation is not None:
                metrics[f"{part}/rmse"] = rmse = rms(simulation.outputs - self.targets[part])
                metrics |= {f"{part}/mse": rmse**2} if rmse < 1e150 else {}
        return metrics

    def _simulate(self, part: str, warn: Callable[[str], None]) -> Simulation | None:
        ensemble, forecasts, units = self.model.ensemble(), self.forecasts, self.units

        def noted(note: str) -> None:
            warn(f"On the {part} rows, {note}")

        try:
            if forecasts is None or part == "train":
                simulation = shown(
                    ensemble, ensemble.simulate(self.tracks[part], self.starts, noted), self.tracks[part]
                )
            else:
                dead_time = self.split.whole * max(units.delays or [0]) / units.time
                paths = run(ensemble, forecasts.tracks, forecasts.warmups, noted, dead_time)
                tracks = Tracks(forecasts.tracks, self.spec.like)
                is_free = np.arange(len(tracks)) >= (tracks.firsts + forecasts.warm.sizes - 1).repeat(
                    tracks.sizes
                )
                simulation = Simulation(*(values[is_free] for values in shown(ensemble, paths, tracks)))
        except SolveError:
            return None
        return simulation if np.abs(simulation.outputs / self.scales).max() < FAR else None
