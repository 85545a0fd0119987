"""Fits typed equations. The command and `relode.fit` both run these stages."""

import math
import time
from collections.abc import Iterable

import numpy as np
import torch

from relode.data.files import Table
from relode.data.samples import digest
from relode.equations.compiled import compiled
from relode.equations.system import parse
from relode.errors import InputError, SolveError
from relode.identification.blackbox.member import POINTS
from relode.identification.doubts import OTHER_UNIT
from relode.identification.mechanistic import networks
from relode.identification.mechanistic.coordinates import first_guess
from relode.identification.mechanistic.experiments import Experiment, read_experiments
from relode.identification.mechanistic.model import EquationModel
from relode.identification.mechanistic.objective import LeastSquares, flattened
from relode.identification.mechanistic.report import Report
from relode.identification.mechanistic.search import Search
from relode.identification.mechanistic.uncertainty import Uncertainty
from relode.identification.options import EnsembleOptions, RecordOptions
from relode.identification.records.splits import hold_out
from relode.keys import Flat
from relode.models.options import OdeOptions
from relode.optim.options import TrainingOptions
from relode.optim.stages.stage import Stage, Stages

STEPS, TOLERANCE = 300, 1e-11
# A network's fit creeps on for ever, by amounts that change nothing. Its penalty follows the noise, in some stages.
NET_STAGES, NET_TOLERANCE, NET_WINDOW = 3, 1e-4, 5
NEAR_DAMPING = 1e-6  # after the search, the optimum is near
LARGEST = 1e100  # of a measurement, whose square must be a number with room to spare
GRADIENT_RTOL = 1e-13  # differences of the loss need more digits than a fit does


def check_options(
    data: RecordOptions, model: EnsembleOptions, ode: OdeOptions, training: TrainingOptions
) -> None:
    reasons = {
        "data.saturation": (data.saturation, "Write a limit into the equations, with min or max."),
        "data.outliers": (data.outliers, "Empty the cells that are not to be fitted."),
        "data.delay": (data.delay, "Shift the input's column, or write the lag as states."),
        "model.latent": (model.latent is not None, "They name all their states."),
        "model.ensemble": ((model.ensemble or 1) > 1, "Their band comes from the standard errors."),
        "model.neural_term": (model.neural_term, "Write net(…) where a term is unknown."),
        f"solver={ode.solver.kind}": (ode.solver.kind == "leapfrog", "Leave the solver out."),
        "solver.per_sample=false": (ode.solver.per_sample is False, "Each record takes its own steps."),
        f"gradient={ode.gradient.kind}": (
            ode.gradient.kind != "direct",
            "They are fitted by exact sensitivities.",
        ),
        "backend=torch": (ode.backend == "torch", "They are fitted on the kernels."),
        "trainer.accelerator": (training.device != "cpu", "They are fitted on the CPU."),
        "trainer.precision=32": (torch.get_default_dtype() != torch.float64, "They are fitted in float64."),
        "A first-order optimizer, L-BFGS or ranks": (
            training.choose_optimizer("gauss_newton") != "gauss_newton",
            "They are fitted by Gauss-Newton, which keeps to their bounds.",
        ),
    }
    for setting, (is_given, reason) in reasons.items():
        if is_given:
            raise InputError(f"{setting} does not apply to equations. {reason}")


class EquationFitter:
    """A `Problem`. `is_limited` says that the steps are counted, and so start from the guess, without a search."""

    def __init__(
        self,
        text: str,
        tables: Iterable[tuple[str, Table]],
        data: RecordOptions,
        options: EnsembleOptions,
        ode: OdeOptions,
        training: TrainingOptions,
        is_limited: bool = False,
        max_time: float = math.inf,
    ) -> None:
        check_options(data, options, ode, training)
        self.training, self.notes, self.decay, self.max_time = training, list[str](), options.decay, max_time
        system = parse(text)
        if options.decay is not None and not system.nets:
            raise InputError("model.decay holds back the weights of net(…), but the equations have none.")
        columns, experiments = read_experiments(system, tables, data, self.notes)
        arrays = [x for own in experiments for x in (own.times, own.outputs, own.inputs, own.doses)]
        self.data_hash = digest([np.frombuffer(text.encode(errors="replace"), np.uint8), *arrays])
        if empty := [own.name for own in experiments if not len(own.measured)]:
            self.notes.append(
                f"Left out {len(empty)} records without any output, the first being {empty[0]}."
            )
        self.split = hold_out([own for own in experiments if len(own.measured)], data.test_fraction or 0.0)
        train: list[Experiment] = self.split.train  # type: ignore[assignment]
        code = compiled(system, tuple(system.quantities(columns.outputs)), columns.time)
        outputs = np.concatenate([own.outputs for own in train or experiments])
        _check_counts(outputs, columns.outputs, code.names, code.shared, len(train))
        inputs = np.concatenate([own.inputs for own in train])
        ranges = np.column_stack([inputs.min(0), inputs.max(0)]).tolist()
        gaps = np.concatenate([np.diff(np.unique(own.times)) for own in train])
        # Times that span decades, as a stiff system's do, have no usual step.
        is_even = len(gaps) and gaps.max() < OTHER_UNIT * gaps.min()
        facts = vars(columns) | {
            "ranges": ranges,
            "limited": is_limited,
            "gap": float(np.median(gaps)) if is_even else None,
        }
        self.guess = first_guess(code, columns.outputs, train)
        self.model = EquationModel(
            text=text,
            facts=facts,
            labels=[own.label for own in train],
            origins=[float(own.times[0]) for own in train],
            hold=data.hold or "zoh",
            weights=_weights(outputs, data.residuals),
            is_log=data.residuals == "log",
            units=self.guess.units.tolist(),
            solver=ode.solver.model_dump(exclude_none=True),
        )
        self.simulator = self.model.simulator(train)
        self.first = self.simulator.coordinates.of(self.guess.values)
        if system.nets:
            self.model.scales.copy_(torch.from_numpy(self._prepare_networks()))
        self.stage_count = NET_STAGES if system.nets and options.decay is None else 1
        self.search: Search | None = None
        self._assign(self.first)

    def stages(self) -> Stages:
        simulator, has_net, objective = self.simulator, bool(self.simulator.compiled.nets), self._objective()
        if not self.model.facts.limited:
            end = time.perf_counter() + self.max_time
            self.search = Search(
                simulator, self.model.outputs, self.first, self.guess.varied, self.training.seed, end
            )
            self._assign(self.search.best())
            if not self.search.may_go_on():
                self.notes.append(
                    "The search was cut short, so a better optimum may exist. Good guesses matter more."
                )
        if not math.isfinite(objective.linearise().loss):
            raise self._failure()
        damping, steps = NEAR_DAMPING if self.search else 0.1, 0
        tolerance, window = (NET_TOLERANCE, NET_WINDOW) if has_net else (TOLERANCE, 1)
        for number in range(self.stage_count):
            if number:
                self._set_decay(self._uncertainty().variance)
            stage = Stage("fitting", self._objective(), "gauss_newton", STEPS, damping=damping)
            stage.tolerance, stage.window = tolerance, window
            steps = (yield stage).steps
        if steps == STEPS and not has_net:
            self.notes.append(
                f"The fit was still improving after {STEPS} steps, so the estimates are not final."
            )
        self.uncertainty, self.model.visited = self._uncertainty(), self._visited()
        self.model.covariance.copy_(torch.from_numpy(self.uncertainty.covariance))
        self.model.noise.copy_(torch.from_numpy(self.uncertainty.noise.variances))

    def objective(self) -> LeastSquares:
        method = self.simulator.method._replace(rtol=GRADIENT_RTOL, record_budget=math.inf)
        return LeastSquares(self.simulator.changed(method=method), self.model.coordinates)

    def settings(self) -> Flat:
        model, method = self.model, self.simulator.method
        used: Flat = {"data.outputs": model.outputs, "data.residuals": "scaled"}
        if model.facts.inputs:
            used |= {"data.inputs": model.facts.inputs, "data.hold": model.hold}
        # Which method `solver=auto` takes is known only at the estimates, and so is among the scores.
        return used | ({"solver.budget": int(method.budget)} if "rtol" in model.solver else {})

    def report(self) -> Report:
        return Report(self.model, self.simulator, self.uncertainty, self.search, self.split, self.notes)

    def _objective(self) -> LeastSquares:
        return LeastSquares(self.simulator, self.model.coordinates)

    def _uncertainty(self) -> Uncertainty:
        return Uncertainty(self.simulator, self.simulator.observe(self.model.estimates().points))

    def _visited(self) -> list[list[float]]:
        simulator, model = self.simulator, self.model
        columns = [model.quantities.index(name) for name in simulator.compiled.system.states]
        states = simulator.observe(model.estimates().points)[:, columns, 0]
        points = np.column_stack([states, np.concatenate([own.inputs for own in simulator.experiments])])
        return points[:: -(-len(points) // POINTS)].tolist()

    def _assign(self, points: np.ndarray) -> None:
        self.model.coordinates.data.copy_(torch.from_numpy(flattened(points, self.simulator.compiled.shared)))

    def _prepare_networks(self) -> np.ndarray:
        scales = networks.prepare(self.simulator, self.model.facts, self.first, self.training.seed)
        self.simulator = self.simulator.changed(constants=scales)
        self._set_decay(None)
        return scales

    def _set_decay(self, variance: float | None) -> None:
        rows = self.simulator.rows
        size = float(np.nanvar(rows.targets * rows.weights, 0).mean()) or 1.0
        variance = (
            networks.FIRST_NOISE * size if variance is None else max(networks.LEAST_NOISE * size, variance)
        )
        decay = variance / networks.WEIGHT_SPREAD**2
        self.simulator.decay = decay if self.decay is None else self.decay * (~np.isnan(rows.targets)).sum()

    def _failure(self) -> SolveError:
        """No start could be simulated. This says why the guess cannot, and which line is the first to fail."""
        simulator, points = self.simulator, self.model.estimates().points
        system, blame = simulator.compiled.system, ""
        names = (*self.model.outputs, *system.states, *system.order)
        every = simulator.changed(compiled=compiled(system, names, self.model.facts.time))
        kept = every.run(np.arange(len(points)), points, keeps=True).kept[:, : len(names), 0]
        is_reached = np.isfinite(kept).any(1, keepdims=True)
        for _, index in np.argwhere(is_reached & ~np.isfinite(kept)):
            if index >= len(self.model.outputs):
                blame = f" It begins with {names[index]}, in line {system.lines[names[index]].line}."
                break
        try:
            simulator.observe(points)
        except SolveError as error:
            remedy = (
                "Check the equations and the units, and give guesses and bounds at which they can be solved."
            )
            if error.reason == "step budget" and self.model.solver["kind"] not in ("auto", "radau5"):
                remedy = "The system may be stiff: leave the solver out, or use solver=radau5."
            message = f"The equations cannot be solved from any start. {error}{blame} {remedy}"
            return SolveError(message, error.reason, error.time)
        return SolveError("The residuals overflow at every start. Check the units and the guesses.")


def _weights(outputs: np.ndarray, residuals: str | None) -> list[float]:
    if residuals in ("raw", "log"):
        return [1.0] * outputs.shape[1]
    deviations, sizes = np.nanstd(outputs, 0), np.nanmax(np.abs(outputs), 0)
    return (1 / np.where(deviations > 1e-12 * sizes, deviations, np.where(sizes > 0, sizes, 1))).tolist()


def _check_counts(
    outputs: np.ndarray, names: list[str], unknowns: list[str | None], shared: int, records: int
) -> None:
    for name, values in zip(names, outputs.T, strict=True):
        if np.isnan(values).all():
            raise InputError(
                f"The output '{name}' is empty in the training rows. Leave it out of data.outputs."
            )
        if np.nanmax(np.abs(values)) > LARGEST:
            raise InputError(f"The output '{name}' is larger than {LARGEST:g}. Give it in another unit.")
    if not unknowns:
        raise InputError("The equations have nothing to fit. Mark an unknown with its guess, as in: k ~ 0.5")
    count = sum(name is not None for name in unknowns[:shared]) + records * (len(unknowns) - shared)
    if (cells := int((~np.isnan(outputs)).sum())) <= count:
        raise InputError(
            f"Too few measurements: {cells} for {count} unknowns, estimated starts included. Fix some with =, give the "
            "starts, or measure more."
        )
