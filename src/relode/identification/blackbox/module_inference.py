"""A user's module as a mechanistic fit sees it, which gives its parameters their errors, intervals and checks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from relode.errors import SolveError
from relode.identification.blackbox.member_fit import MemberFit
from relode.identification.blackbox.units import Physical
from relode.identification.mechanistic.cells import cells_of
from relode.identification.mechanistic.checks import about_convergence, about_solver
from relode.identification.mechanistic.inference import Estimates, Inference, warning_metrics
from relode.identification.mechanistic.likelihood import LeastSquares
from relode.identification.mechanistic.parameters import LINEAR_SHARE, Parameter, Parameters
from relode.identification.mechanistic.problem import Prior, Problem
from relode.identification.mechanistic.simulator import Counts
from relode.identification.mechanistic.uncertainty import Uncertainty
from relode.identification.records.record import Record
from relode.models.refinement import Metrics
from relode.ode.cpu.records import Jobs, Readout
from relode.ode.integrator import Integrator
from relode.ode.methods.step_control import STALLED
from relode.optim.least_squares.shooting import Decay, Tracks, windows_of
from relode.optim.least_squares.shooting.windows import as_array
from relode.optim.objective import assign, flatten, trainable

MOST_REPORTED = 100  # parameters. More are the weights of a network, and mean nothing one by one.
# Whole records are too long to follow, as in chaos, if they leave this many times the squared error of the windows.
LOST = 4.0
MOST_REFINEMENTS = 3  # each of which takes four times the steps, and leaves a 256th of their error
MOST_IMPROVEMENTS, TOLERANCE = 4, 1e-11
# In multiplications: a call of the solver, and an evaluation of the field on the kernels and in PyTorch.
CALL, ON_KERNELS, IN_PYTORCH = 3e6, 100, 5e5


class ModuleSimulator:
    """A `Simulator`, whose parameters are the field's weights and then each track's first state, scaled.

    It solves all tracks together, so a problem must have them all. It leaves the field at the last job's weights.
    """

    def __init__(self, field: Physical, tracks: Tracks, integrator: Integrator) -> None:
        self.field, self.weights, self.integrator, self.counts = field, trainable(field), integrator, Counts()
        self.firsts, self.lasts, self.positions = tracks.firsts, tracks.lasts + 1, np.arange(len(tracks))
        self.tracks, self.observed = tracks, tracks.outputs.shape[1]

    def loosened(self, rtol: float) -> Self:
        return self

    @np.errstate(all="ignore")
    def run(self, readout: Readout, jobs: Jobs, results: np.ndarray) -> None:
        count, sizes = len(self.firsts), self.tracks.sizes
        for first in range(0, len(jobs.records), count):
            chosen = slice(first, first + count)
            try:
                observed = self._observe(jobs.values[chosen])
            except SolveError as error:
                jobs.endings[chosen, :2] = (
                    STALLED,
                    error.time * self.field.units.time + self.field.units.origin,
                )
                continue
            observed[..., 1:] *= jobs.scales[chosen].repeat(sizes, 0)[:, None]
            is_wanted = readout.places >= 0
            results[(readout.places + jobs.offsets[chosen].repeat(sizes)[:, None])[is_wanted]] = observed[
                is_wanted
            ]

    @torch.no_grad()
    def _observe(self, values: np.ndarray) -> np.ndarray:
        """(rows, outputs, the value and its derivatives), in the data's units."""
        units, like, stats = self.field.units, self.tracks.like, self.integrator.stats
        shared, before, parts = sum(map(torch.numel, self.weights)), stats.forward_evaluations, []
        assign(self.weights, like.new_tensor(values[0, :shared]))
        for batch in windows_of(self.tracks).batches:
            states, derivatives, _ = batch.differentiate(
                self.field, like.new_tensor(values[:, shared:]), self.integrator, self.observed
            )
            outputs = states.transpose(0, 1)[..., : self.observed, None]
            parts.append(as_array(torch.cat([outputs, derivatives], -1)[batch.owned.T]))
        each = IN_PYTORCH if stats.backend == "torch" else ON_KERNELS * values.size
        self.counts.work += CALL + each * (stats.forward_evaluations - before)
        observed = np.concatenate(parts) * np.array(units.output_scales[: self.observed])[:, None]
        observed[..., 0] += units.output_centres[: self.observed]
        if units.logarithmic:
            observed[..., 0] = np.exp(observed[..., 0])
            observed[..., 1:] *= observed[..., :1]
        return observed


def infer(
    fit: MemberFit,
    records: Sequence[Record],
    outputs: Sequence[str],
    integrator: Integrator,
    window: int,
    decay: Decay,
    may_trace: bool,
    may_improve: bool,
    may_refine: bool,
) -> tuple[Estimates | None, Metrics]:
    """The estimates of a module that has been fitted to the `records` on windows of this length, and more metrics.

    If it `may_improve` them, the fit is taken to the optimum of whole simulations. If it also `may_refine` the
    `integrator`, that is left with steps so short that they move no estimate.
    """
    field = fit.member.field
    assert isinstance(field, Physical)
    names = [
        name if weight.numel() == 1 else f"{name}[{','.join(map(str, index))}]"
        for name, weight in field.equations.named_parameters()
        if weight.requires_grad
        for index in np.ndindex(*weight.shape)
    ]
    if len(names) > MOST_REPORTED:
        return None, {
            "parameters/warning": f"The field has more than {MOST_REPORTED} parameters, so none is listed."
        }
    if not names:
        return None, {}
    weights, before, solver = trainable(field), flatten(trainable(field)), integrator.solver
    try:
        with integrator.using():
            pieces = _Pieces(fit, records, outputs, integrator, names, decay)
            problem, points = pieces.whole(may_improve)
            if not problem.loss(points) <= LOST * fit.variance * problem.cells.size + LOST * pieces.penalty:
                (problem, points), may_improve, may_trace = pieces.cut(window), False, False
            for _ in range(MOST_REFINEMENTS if may_improve and may_refine else 0):
                if not _about_steps(problem, points, integrator):
                    break
                integrator.solver = solver = integrator.refined()
                points = problem.refit(points, tolerance=TOLERANCE)[0]
            inference = _inference(problem, points, may_trace, may_improve)
            estimates, warnings = inference.estimates({}), inference.warnings()
            warnings["estimates"] += filter(None, [_about_steps(problem, inference.points, integrator)])
            if may_improve:
                warnings["estimates"] += about_convergence(problem, inference.points, inference.uncertainty)
    except SolveError as error:
        metrics: Metrics = {f"parameters/{name}": x for name, x in zip(names, before.tolist(), strict=False)}
        return None, metrics | {"estimates/warning": f"The parameters have no errors. {error}"}
    finally:
        assign(weights, before)
    if may_improve:
        integrator.solver = solver
        values = fit.states.new_tensor(problem.parameters.values(inference.points))
        assign(weights, values[0, : len(before)])
        fit.states = fit.member.simulate(fit.tracks, values[:, len(before) :], integrator)
        fit.variance = fit.loss = inference.uncertainty.squares / problem.cells.size + 1e-14
    return estimates, estimates.metrics() | {"aic": inference.uncertainty.aic()} | warning_metrics(warnings)


def _about_steps(problem: Problem, points: np.ndarray, integrator: Integrator) -> str:
    uncertainty = Uncertainty(problem, points)
    with integrator.using(solver=integrator.refined()):
        return about_solver(problem, uncertainty, finer=problem.linearised(points).fitted)


def _inference(problem: Problem, points: np.ndarray, may_trace: bool, may_improve: bool) -> Inference:
    guess = points
    for number in range(MOST_IMPROVEMENTS + 1):
        inference, is_open = Inference(problem, points, guess), may_improve and number < MOST_IMPROVEMENTS
        if may_trace:
            inference.profiles.trace(stops_at_better=is_open)
        if not is_open or inference.profiles.better is None:
            break
        points = problem.refit(inference.profiles.better, tolerance=TOLERANCE)[0]
    return inference


class _Pieces:
    """The problem of a fit, with its records whole or cut into windows that each have a start of their own."""

    def __init__(
        self,
        fit: MemberFit,
        records: Sequence[Record],
        outputs: Sequence[str],
        integrator: Integrator,
        names: Sequence[str],
        decay: Decay,
    ) -> None:
        field: Any = fit.member.field
        self.fit, self.field, self.outputs, self.integrator = fit, field, outputs, integrator
        self.values, units = as_array(flatten(trainable(field))), field.units
        low, high = np.array(units.limits).T
        self.records = [
            replace(x, sides=(x.outputs >= high).astype(int) - (x.outputs <= low)) for x in records
        ]
        self.parameters = Parameters(
            [
                *(
                    Parameter(name=name, scope="shared", unit=LINEAR_SHARE * (abs(value) or 1.0))
                    for name, value in zip(names, self.values, strict=False)
                ),
                *[Parameter(name=None, scope="shared")] * (len(self.values) - len(names)),
                *[Parameter(name=None, scope="start")] * fit.member.width,
            ]
        )
        scale = "log" if units.logarithmic else "plain"
        self.likelihood = LeastSquares(
            1 / np.array(units.output_scales[: len(outputs)]), [scale] * len(outputs)
        )
        self.prior = Prior(
            precisions=fit.tracks.cells * as_array(decay.rates), centres=as_array(decay.anchor)
        )
        self.penalty = float(self.prior.precisions @ (self.values - self.prior.centres) ** 2)

    def whole(self, may_improve: bool) -> tuple[Problem, np.ndarray]:
        problem, points = self._problem(self.fit.tracks, self.records, self.fit.tracks.firsts)
        return problem, problem.refit(points, tolerance=TOLERANCE)[0] if may_improve else points

    def cut(self, window: int) -> tuple[Problem, np.ndarray]:
        tracks, records, firsts = [], [], []
        for track, record, first in zip(
            self.fit.tracks.each, self.records, self.fit.tracks.firsts, strict=True
        ):
            for rows in np.array_split(np.arange(len(track)), math.ceil(len(track) / window)):
                tracks.append(track[rows[0] : rows[-1] + 1])
                records.append(record[rows])
                firsts.append(first + rows[0])
        return self._problem(Tracks(tracks, self.fit.tracks.like), records, np.array(firsts))

    def _problem(
        self, tracks: Tracks, records: Sequence[Record], firsts: np.ndarray
    ) -> tuple[Problem, np.ndarray]:
        problem = Problem(
            simulator=ModuleSimulator(self.field, tracks, self.integrator),
            parameters=self.parameters,
            likelihood=self.likelihood,
            records=records,
            outputs=self.outputs,
            cells=cells_of(records),
            prior=self.prior if self.prior.precisions.any() else None,
        )
        values = np.column_stack([np.tile(self.values, (len(firsts), 1)), as_array(self.fit.states)[firsts]])
        return problem, self.parameters.coordinates(values)
