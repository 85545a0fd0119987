"""Fits typed equations. The command and `relode.fit` both run these stages."""

import dataclasses
import math
import time
from collections.abc import Generator
from dataclasses import replace

import numpy as np
import torch

from relode.equations.spelling import column_of
from relode.errors import InputError
from relode.identification.mechanistic import findings, networks
from relode.identification.mechanistic.checks import SolverCheck, about_convergence, remaining_step
from relode.identification.mechanistic.failure import failure
from relode.identification.mechanistic.inference import Inference, warning_metrics
from relode.identification.mechanistic.likelihood import LeastSquares
from relode.identification.mechanistic.model import EquationModel
from relode.identification.mechanistic.objective import MeanLoss
from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.report import (
    Report,
    derived_positions,
    held_out_scores,
    training_scores,
)
from relode.identification.mechanistic.search import FINE_RTOL, Search
from relode.identification.mechanistic.setup import Setup
from relode.identification.mechanistic.simulator import KernelSimulator
from relode.identification.mechanistic.uncertainty import Uncertainty
from relode.identification.mechanistic.wild import describe, wild_cells
from relode.identification.records.holds import (
    about_interpolated,
    about_missing_inputs,
    bridged,
    hold_setting,
)
from relode.identification.request import Request
from relode.keys import Flat
from relode.models.refinement import Metrics
from relode.naming import setting
from relode.optim.stages.stage import Outcome, Stage, Stages

STEPS, TOLERANCE = 300, 1e-11
# A network's fit creeps on for ever, by amounts that change nothing. Its penalty follows the noise, in some stages.
NET_STAGES, NET_TOLERANCE, NET_WINDOW = 3, 1e-4, 5
NEAR_DAMPING, FAR_DAMPING = 1e-6, 0.1  # after a search, and at the guess
GRADIENT_RTOL = 1e-13  # differences of the loss need more digits than a fit does
MOST_CORRECTIONS = 12  # each of which is followed by a new fit. Few fits need more than two.
# In −2·log of the likelihood: by so much must another hold fit better than that which the column suggests.
CLEARLY_BETTER = 8.0
IMPROVING_WORK = (
    4e10  # multiplications in all, some tens of seconds', after which no better fit is followed up
)
START_FACTORS, FAR_LARGER = 0.1 ** np.arange(13), 10.0
VISITED = 128  # states that a model keeps, from which to look for a rest


class EquationFitter:
    """A `Fitter`. What a check of the fit finds is put right, and the fit is made again.

    With counted steps there is no search and no correction, so that all steps go to one fit from the guess.
    """

    optimizer = "gauss_newton"

    def __init__(self, text: str, request: Request) -> None:
        self.request, self.training, self.notes = request, request.training, list[str]()
        self.setup = setup = Setup(text, request, self.notes)
        self.model, self.data_hash = setup.model, setup.hash
        self.problem = self.model.problem(setup.split.train)
        self.guess = self.problem.parameters.coordinates(setup.guess.values)
        if not request.is_limited:
            self._scale_open_starts()
        self.has_net = self.problem.parameters.has_weights
        if self.has_net:
            self.model.scales.copy_(
                torch.from_numpy(networks.prepare(self.problem, self.guess, self.training.seed))
            )
            problem = self.model.problem(setup.split.train)
            self.problem = replace(problem, prior=networks.prior_of(problem, None, request.ensemble.decay))
        is_penalty_open = self.has_net and request.ensemble.decay is None and self._is_least_squares
        self._stages_of_a_fit = NET_STAGES if is_penalty_open else 1
        self.stage_count = self._stages_of_a_fit if self.guess.size else 0
        self.search: Search | None = None
        self.points = self.guess

    @property
    def points(self) -> np.ndarray:
        """The model's, as (records, unknowns)."""
        return self.problem.parameters.unflattened(self.model.coordinates.numpy(force=True), len(self.guess))

    @points.setter
    def points(self, points: np.ndarray) -> None:
        self.model.coordinates.data.copy_(torch.from_numpy(self.problem.parameters.flattened(points)))

    def stages(self) -> Stages:
        self._end = time.perf_counter() + self.request.max_time
        if not self.request.is_limited:
            self._search_again()
        for number in range(MOST_CORRECTIONS + 1):
            is_late = yield from self._converge()
            self.inference = Inference(self.problem, self.points, self.guess)
            self.solver_check = SolverCheck(self.problem, self.points, self.inference.uncertainty)
            may_correct = not (self.request.is_limited or is_late or number == MOST_CORRECTIONS)
            if may_correct and (self._shorten_steps() or self._change_holds() or self._leave_out_wild()):
                self._search_again(self.points)
            elif not self._improve_by_profiles(may_correct and not self.has_net):
                break
            self.stage_count += self._stages_of_a_fit if self.guess.size else 0
        self._has_corrected = may_correct
        self._finish()

    def score(self) -> Metrics:
        inference, problem, points, model = self.inference, self.problem, self.points, self.model
        split = self.setup.split._replace(train=list(problem.records))
        self.findings = Report(model, split, inference.estimates(derived_positions(model)))
        scores = self.findings.estimates.metrics() | training_scores(inference)
        scores |= held_out_scores(model, split) if split.test else {}
        is_stiff = problem.run(problem.readout, problem.every[0], points).jobs.endings[:, 3].any()
        scores |= {
            "solver": "radau5" if is_stiff else model.solver["kind"].replace("auto", "dopri5"),
            "backend": "fused",
        }
        warnings, stuck = inference.warnings() | {"refined": [self.solver_check.warning]}, ""
        if self.search:
            warnings["estimates"] += findings.about_optima(
                problem, points, inference.uncertainty, self.search
            )
            stuck = " ".join(about_convergence(problem, points, inference.uncertainty))
        if model.facts.outliers and not self._has_corrected:
            is_wild = wild_cells(problem, points, lambda rest, _: rest.refit(points, self.guess)[0])[0]
            warnings["residuals"] += [
                f"The fit keeps {x}, for want of steps or time." for x in describe(problem, is_wild)
            ]
        verdict = stuck or findings.verdict(problem, inference.uncertainty.unexplained, self.search)
        return scores | warning_metrics(warnings) | {"verdict": verdict}

    def objective(self) -> MeanLoss:
        if not self.guess.size:
            raise InputError("The equations have no unknown, and so no gradient to test.")
        simulator = self.problem.simulator
        exact = simulator.with_method(simulator.method._replace(rtol=GRADIENT_RTOL, record_budget=math.inf))
        return MeanLoss(replace(self.problem, simulator=exact), self.model.coordinates)

    def settings(self) -> Flat:
        model, facts = self.model, self.model.facts
        used: Flat = {"data.outputs": model.outputs, "data.outliers": facts.outliers}
        used |= {"data.residuals": "scaled"} if self._is_least_squares else {}
        if facts.inputs:
            used |= {
                "data.inputs": [column_of(name) for name in facts.inputs],
                "data.hold": hold_setting(facts.holds),
            }
        # Which method `solver=auto` takes is known only at the estimates, and so is among the scores.
        return used | (
            {"solver.budget": int(self.problem.simulator.method.budget)} if "rtol" in model.solver else {}
        )

    def restore(self, model: EquationModel) -> None:
        self.model = model
        self.problem = replace(model.problem(self.problem.records), prior=self.problem.prior)

    @property
    def _is_least_squares(self) -> bool:
        return isinstance(self.problem.likelihood, LeastSquares)

    def _searched(self, problem: Problem[KernelSimulator]) -> tuple[Search, np.ndarray]:
        search = Search(problem, self.guess, self.setup.guess.varied, self.training.seed, self._end)
        return search, search.best()

    def _scale_open_starts(self) -> None:
        """A start that is not measured is guessed at the outputs' size. That is too large if it makes them far larger."""
        parameters, guess = self.problem.parameters, self.setup.guess
        is_open = parameters.is_start & guess.varied
        if not is_open.any():
            return
        factors = np.where(is_open, START_FACTORS[:, None], 1)
        observed = self.problem.at_the_start(parameters.coordinates(factors * guess.values[0]))
        sizes = np.abs(observed[:, : len(self.model.outputs), 0]).max(1)
        factor = factors[(sizes <= FAR_LARGER * np.abs(self.problem.cells.values).max()).argmax()]
        self.model.units = (factor * guess.units).tolist()
        self.problem = replace(self.problem, parameters=self.model.unknowns)
        self.guess = self.problem.parameters.coordinates(factor * guess.values)

    def _search_again(self, *known: np.ndarray) -> None:
        """It keeps the `known` points if they lead to a better fit."""
        if not self.guess.size:
            return
        self.search, best = self._searched(self.problem)
        candidates = [self.problem.loosened(FINE_RTOL).refit(best, *known)[0], *known] if known else [best]
        # Beside a blow-up, what the search's solver gets through may fail under the final one.
        others = sorted(self.search.others, key=lambda other: other.excess)
        candidates += [other.points for other in others if other.points.shape == best.shape]
        self.points = next((points for points in candidates if self.problem.loss(points) < math.inf), best)

    def _converge(self) -> Generator[Stage, Outcome, bool]:
        """Returns whether the time is up."""
        objective, outcome = MeanLoss(self.problem, self.model.coordinates), Outcome()
        if not math.isfinite(objective.linearise().loss):
            raise failure(self.model, self.problem, self.points)
        for number in range(self._stages_of_a_fit if self.guess.size else 0):
            if number:
                variance = float(Uncertainty(self.problem, self.points).variance.mean())
                self.problem = replace(self.problem, prior=networks.prior_of(self.problem, variance, None))
                objective = MeanLoss(self.problem, self.model.coordinates)
            outcome = yield Stage(
                name="fitting",
                objective=objective,
                optimizer=self.optimizer,
                steps=STEPS,
                damping=NEAR_DAMPING if self.search else FAR_DAMPING,
                goal=0.0 if self._is_least_squares else -math.inf,
                tolerance=NET_TOLERANCE if self.has_net else TOLERANCE,
                window=NET_WINDOW if self.has_net else 1,
            )
        self._is_converged = self.has_net or outcome.steps != STEPS
        return outcome.is_last or time.perf_counter() > self._end

    def _rebuild(self) -> None:
        self.problem = replace(self.model.problem(self.problem.records), prior=self.problem.prior)

    def _shorten_steps(self) -> bool:
        """Unless the user has chosen them."""
        solver = self.request.ode.solver
        if solver.max_step is not None or not (solver.kind == "auto" or solver.adaptive):
            return False
        if (step := self.solver_check.sufficient_step()) is None:
            return False
        self.model.solver = self.model.solver | {"max_step": step}
        self.notes.append(
            f"The solver stepped over something short in t, so the fit was made with steps up to {step:.3g}."
        )
        self._rebuild()
        return True

    def _change_holds(self) -> bool:
        """To one that a column leaves open, if the measurements clearly ask for it."""
        facts, loss = self.model.facts, self.inference.uncertainty.loss
        if self.inference.uncertainty.is_exact:
            return False
        for index, hold in list(self.setup.other_holds.items()):
            del self.setup.other_holds[index]
            other = dataclasses.replace(facts, holds=[*facts.holds[:index], hold, *facts.holds[index + 1 :]])
            problem = replace(self.model.problem(self.problem.records, facts=other), prior=self.problem.prior)
            points, lower = problem.loosened(FINE_RTOL).refit(self.points, tolerance=NET_TOLERANCE)
            gain = loss - lower
            if self._is_least_squares:
                gain = problem.cells.size * math.log(loss / max(lower, 1e-300)) if lower < math.inf else 0
            if gain > CLEARLY_BETTER:
                self.model.facts, self.problem, self.points = other, problem, points
                return True
        return False

    def _leave_out_wild(self) -> bool:
        if not self.model.facts.outliers or self.inference.uncertainty.is_exact:
            return False

        def refit(rest: Problem[KernelSimulator], may_be_far_off: bool) -> np.ndarray:
            starts = (
                [self.points, self._searched(rest)[1]]
                if may_be_far_off and self.guess.size
                else [self.points]
            )
            return rest.loosened(FINE_RTOL).refit(*starts, tolerance=NET_TOLERANCE)[0]

        is_wild, points = wild_cells(self.problem, self.points, refit)
        if not is_wild.any():
            return False
        remedy = f"{setting('data.outliers', False)} keeps them."
        self.notes += [f"Left out {readings}. {remedy}" for readings in describe(self.problem, is_wild)]
        self.problem, self.points = self.problem.without(is_wild), points
        if self.request.data.residuals in (None, "scaled") and self._is_least_squares:
            plain = ["plain"] * len(self.model.outputs)
            self.model.weights = LeastSquares.by_deviations(self.problem.cells, plain).weights.tolist()
            self._rebuild()
        return True

    def _improve_by_profiles(self, may_improve: bool) -> bool:
        """Traces them to their ends, unless they meet a better fit, which is then taken."""
        profiles, loss = self.inference.profiles, self.inference.uncertainty.loss
        may_improve &= self.problem.simulator.counts.work < IMPROVING_WORK
        profiles.trace(stops_at_better=may_improve)
        if not may_improve or profiles.better is None:
            return False
        points, lower = self.problem.refit(profiles.better)
        if not lower < loss:
            profiles.trace(stops_at_better=False)
            profiles.better = None
            return False
        self.points = points
        if self.search:
            self.search.outdone(by=loss - lower)
        return True

    def _finish(self) -> None:
        model, problem, uncertainty, facts = (
            self.model,
            self.problem,
            self.inference.uncertainty,
            self.model.facts,
        )
        if not self.setup.are_holds_given:
            self.notes += about_interpolated(facts.inputs, facts.holds)
        self.notes += about_missing_inputs(problem.records, facts.inputs, facts.holds, but=facts.defaults)
        if self.search and not self.search.is_complete:
            self.notes.append(
                "The search was cut short, so a better optimum may exist. Good guesses matter more."
            )
        if not self._is_converged and remaining_step(problem, self.points, uncertainty) is not None:
            self.notes.append(
                f"The fit was still improving after {STEPS} steps, so the estimates are not final."
            )
        model.covariance.copy_(torch.from_numpy(uncertainty.covariance))
        model.noise.copy_(torch.from_numpy(uncertainty.noise))
        observed = problem.run_whole(self.points).results[:, 0].reshape(-1, problem.simulator.observed)
        states = observed[problem.simulator.positions][
            :, [model.compiled.observed[x] for x in model.system.states]
        ]
        inputs = np.concatenate([bridged(record, facts.holds).inputs for record in problem.records])
        visited = np.column_stack([states, inputs])[np.isfinite(states).all(1)]
        model.visited = visited[:: -(-len(visited) // VISITED)].tolist()
