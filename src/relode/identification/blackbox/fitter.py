"""Chooses and trains an ensemble for a series, and scores it. The command and `relode.fit` both run these stages."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from relode.errors import InputError
from relode.identification.blackbox.budget import Budget, OutOfTimeError
from relode.identification.blackbox.candidates import LINEAR_MARGIN, Candidates
from relode.identification.blackbox.ensemble_fit import FEW_MEMBERS, EnsembleFit
from relode.identification.blackbox.evaluation import Evaluation
from relode.identification.blackbox.folds import draw_sample
from relode.identification.blackbox.member import Member, continuity
from relode.identification.blackbox.member_fit import MemberFit
from relode.identification.blackbox.model import SeriesModel
from relode.identification.blackbox.module_inference import infer
from relode.identification.blackbox.physical import hidden_scales
from relode.identification.blackbox.preparation import Preparation, Timing
from relode.identification.blackbox.search import Search
from relode.identification.blackbox.spec import ModelSpec, Size, check_options
from relode.identification.blackbox.terms import TermField
from relode.identification.blackbox.timing import Timings
from relode.identification.blackbox.units import Physical
from relode.identification.blackbox.verdict import Trial
from relode.identification.linear_algebra import rms
from relode.identification.mechanistic.inference import Estimates
from relode.identification.records.holds import hold_setting
from relode.identification.request import Request
from relode.keys import Flat
from relode.models.fields import field_settings
from relode.models.integrators import integrator_settings
from relode.models.refinement import Metrics
from relode.naming import setting
from relode.optim.least_squares.shooting import Shooting, Tracks, windows_of
from relode.optim.objective import Objective, trainable
from relode.optim.stages.stage import Stages
from relode.optim.stages.stage_run import DivergenceError

MOST_WEIGHTS = 4096  # for Gauss-Newton, which factorises a matrix of that side
# The search sees about so many cells, and at least so many rows.
SAMPLE_CELLS, LEAST_SAMPLE_ROWS, SLOW_SAMPLE_ROWS = 18_000, 1000, 2000
# A fit's work is its rows times the square of half its columns. Past these, it gets fewer folds.
MUCH_WORK, MOST_WORK = 2000, 4000
MOST_FOLDS = 4


class SeriesFitter:
    """A `Fitter`, of a model that chooses its own form, or of a user's module."""

    model: SeriesModel

    def __init__(self, request: Request) -> None:
        data, ensemble, ode, is_limited = request.data, request.ensemble, request.ode, request.is_limited
        check_options(data, ensemble, ode.field, is_limited)
        self.training, self.notes = request.training, list[str]()
        like, is_physical = torch.empty(0, device=self.training.device), ode.field.kind == "custom"
        self.data = own = Preparation(
            tables=request.tables,
            data=data,
            is_physical=is_physical,
            is_open=ode.field.kind == "mlp" and ensemble.latent is None and not is_limited,
            like=like,
            notes=self.notes,
            begun=request.begun,
        )
        self.data_hash, own.facts = own.hash, replace(own.facts, limited=is_limited)
        self.spec = spec = ModelSpec(ensemble, ode, own.facts, own.units, own.scale, like)
        self.budget = Budget(effort=ensemble.effort or 1.0, cells=len(own.tracks))
        self.model = self._first_model()
        self.optimizer = self._optimizer()
        # A budget of steps goes to the fit itself.
        self.searches = spec.is_neural and not is_limited
        self.is_quick = self.searches and self.optimizer == "gauss_newton" and not is_physical
        self.timings = Timings(own, self._candidates)
        first = self.timings.candidates(own.timing)
        self.members = ensemble.ensemble or (FEW_MEMBERS if self.searches and not is_physical else 1)
        is_sampled = len(first.tracks) < len(own.tracks)
        self.stage_count = (1 + self.members) * len(first.lengths) + self.members * is_sampled

    def stages(self) -> Stages:
        spec, members, self.is_searched = self.spec, None, False
        self.choice = self.linear = self.timings.best_linear(self.data.timing)
        search = Search(self.linear, self.timings)
        try:
            if self.searches:
                yield from search.stages()
                self.choice, self.is_searched = search.best, spec.is_open
            else:
                nearest = min(spec.latents(), key=lambda latent: abs(latent - self.linear.size.latent - 0.1))
                size = spec.with_network(self.linear.size._replace(latent=nearest))
                self.choice = yield from self.linear.source.grow(size, may_stop=False)
            members = self._ensemble_fit()
            self.model = members.assembled([members.first])
            yield from members.stages()
        except OutOfTimeError:
            if not members:
                leading = search.best.source.leading
                is_better = leading and leading.errors.beats(search.best.errors, LINEAR_MARGIN)
                self.choice = leading if leading and is_better else search.best
            members = members or self._ensemble_fit()
            if not members.fits:
                members.take_folds()
        self.data.note_timing()
        if search.was_cut_short:
            self.notes.append(
                "The search ended because its budget was spent, and not because the data were explained. "
                f"{setting('model.effort', math.ceil(3 * self.budget.effort))} may find a better model."
            )
        self.ensemble, self.fits = members, members.kept()
        self.model = members.assembled(self.fits or members.fits)
        if not self.fits:
            raise DivergenceError(members.fits[0].error)
        self.estimates, self.inferred = self._infer() if spec.is_physical else (None, {})
        self.starts = {fit.member: own for fit in self.fits if (own := members.starts(fit)) is not None}
        self.model.growth = members.growth(self.model, self.fits[0], self.starts).tolist()

    def objective(self) -> Objective:
        """The first member's loss on the first rows, in a few windows."""
        member, model = self.model.members[0], self.model
        assert isinstance(member, Member)
        tracks = Tracks([track[:65] for track in self.data.tracks.each[:4]], self.spec.like)
        windows = windows_of(tracks, 8)
        states = member.estimate(tracks, [windows.length], model.estimating())
        return Shooting(
            field=member.field,
            windows=windows,
            starts=states[windows.firsts],
            integrator=model.integrator,
            continuity=continuity(windows.length),
            output_map=member.output_map,
        )

    def settings(self) -> Flat:
        """Those of the best model so far."""
        model, spec = self.model, self.spec
        used = integrator_settings(spec.integrator) | field_settings(model.field or {"kind": None})
        if used["solver.max_step"]:
            used["solver.max_step"] *= model.units.time
        used |= {"model.latent": model.latent, "model.ensemble": len(model.members)}
        used |= {
            "data.outputs": model.outputs,
            "data.inputs": model.inputs or None,
            "data.residuals": "scaled",
        }
        used |= {"data.outliers": model.facts.outliers, "data.saturation": True}
        if model.inputs:
            used |= {
                "data.hold": hold_setting(model.facts.holds),
                "data.delay": [model.delays.get(name, 0.0) for name in model.inputs],
            }
        return used

    def restore(self, model: nn.Module) -> None:
        assert isinstance(model, SeriesModel)
        model.integrator = self.spec.integrator
        self.model = model.to(self.spec.like)
        self.data.lay_out(Timing(tuple(model.facts.holds), tuple(model.units.delays or ())))

    def score(self) -> Metrics:
        model, best, source, data = self.model, self.fits[0], self.choice.source, self.data
        linear = source.linear(
            source.tracks, self.linear.size.latent, self.linear.size.starts_with_feedthrough
        )
        self.findings = evaluation = Evaluation(
            model, data.split, data.records, data.tracks, self.starts, self.spec, self.estimates, self.notes
        )
        metrics: Metrics = {
            "model/form": model.form,
            "model/output_map": {None: "none", 0: "linear"}.get(model.output_units, "network"),
            "model/latent": model.latent,
            "model/members": len(model.members),
        }
        metrics |= {f"delay/{name}": delay for name, delay in model.delays.items()}
        metrics |= {"model/window": self.ensemble.last_level.length, "train/loss": best.loss}
        starts = self.ensemble.starts(
            MemberFit("", linear.member, source.tracks, linear.states, linear.variance)
        )
        metrics |= evaluation.metrics(linear.member, starts)
        errors = {
            "model": self.choice.errors,
            "constant": source.constant(),
            "linear": source.linear_choice(self.linear.size).errors,
        }
        targets, units = np.concatenate([fold.forecasts.targets for fold in source.folds]), model.units
        # What the components of a wide table leave out is missed as well.
        left_out = rms(np.multiply(units.rest, evaluation.scales)) if units.rest else 0.0
        for name, own in errors.items():
            key = "val/rmse" if name == "model" else f"val/{name}_rmse"
            metrics[key] = math.hypot(
                rms(units.outputs(targets + own.cells) - units.outputs(targets)), left_out
            )
        metrics |= self.inferred
        if isinstance(best.member.field, TermField) and not (units.basis or units.logarithmic):
            metrics["model/equations"] = units.equations(
                best.member.field, best.member.output_map, model.outputs, model.inputs
            )
        stride, time = source.sample.stride, float(errors["model"].horizons.max()) * units.time
        rows = stride * sum(fold.rows for fold in source.folds)
        longest = stride * max(int(fold.forecasts.free.sizes.max()) - 1 for fold in source.folds)
        pooled = {name: own.pooled for name, own in errors.items()}
        validation = Trial("validation", pooled, rows, longest, time, model.facts.time_unit)
        return metrics | {"verdict": evaluation.verdict(validation, self.choice.is_settled, self.is_searched)}

    def _infer(self) -> tuple[Estimates | None, Metrics]:
        """Only a fit by Gauss-Newton of the module alone, with no limit on its steps, is carried on to the optimum."""
        spec, best, level = self.spec, self.fits[0], self.ensemble.last_level
        options = self.choice.source.options._replace(integrator=spec.estimating(), rows=spec.scale.rows)
        may_trace = not (spec.is_neural or spec.facts.limited or best.was_cut_short)
        may_refine = spec.integrator.solver == options.integrator.solver and not spec.ode.solver.given(
            "steps", "max_step"
        )
        found = infer(
            fit=best,
            records=self.data.records,
            outputs=spec.facts.outputs,
            integrator=options.integrator,
            window=level.length,
            decay=best.objective(level, options).decay,
            may_trace=may_trace,
            may_improve=may_trace and self.optimizer == "gauss_newton",
            may_refine=may_refine,
        )
        if may_refine:
            spec.integrator.solver = options.integrator.solver
        return found

    def _first_model(self) -> SeriesModel:
        spec, latent = self.spec, self.spec.latents()[0]
        if spec.is_physical:
            units, outputs = spec.units, len(spec.facts.outputs)
            units.output_centres += [0.0] * latent
            units.output_scales += [1.0] * latent
            field = spec.model(spec.with_network(Size(latent))).new_member().to(spec.like).field
            assert isinstance(field, Physical)
            field.neural = None
            units.output_scales[outputs:] = hidden_scales(field, self.data.tracks)
        return spec.model(spec.with_network(Size(latent)))

    def _optimizer(self) -> str:
        count = sum(map(torch.numel, trainable(self.model)))
        if not count:
            raise InputError("The field has no parameters to fit. Declare them as nn.Parameter.")
        best = "gauss_newton" if count <= MOST_WEIGHTS // 2 else "lbfgs"
        optimizer = self.training.choose_optimizer(best, "lbfgs")
        if optimizer == "gauss_newton" and count > MOST_WEIGHTS:
            raise InputError(
                f"optimizer=gauss_newton fits a series with at most {MOST_WEIGHTS:,} weights, not {count:,}. Use a "
                "smaller field, or optimizer=lbfgs or adam."
            )
        return optimizer

    def _candidates(self, timing: Timing) -> Candidates:
        """On as many rows and folds as a fit's cost allows."""
        spec, data = self.spec, self.data
        data.lay_out(timing)
        columns = data.units.measured + len(data.units.acting)
        most = max(SAMPLE_CELLS // max(columns, 3), LEAST_SAMPLE_ROWS) if self.is_quick else SLOW_SAMPLE_ROWS
        sample = draw_sample(data.tracks.each, spec.scale, most, data.has_many)
        work = sum(map(len, sample.tracks)) * max(columns / 2, 1) ** 2
        folds = 1 if not self.is_quick or work > MOST_WORK else 2 if work > MUCH_WORK else MOST_FOLDS
        candidates = Candidates(
            spec,
            timing,
            sample,
            self.optimizer,
            folds,
            self.budget if self.searches and not spec.is_physical else None,
        )
        if not candidates.folds:
            raise InputError(
                "Too few rows: none can be set aside for validation. Give longer records, or more."
            )
        return candidates

    def _ensemble_fit(self) -> EnsembleFit:
        self.data.lay_out(self.choice.source.timing)
        self.spec.facts, self.spec.units = self.data.facts, self.data.units
        return EnsembleFit(self.choice, self.data, self.members, self.is_quick, self.training.seed)
