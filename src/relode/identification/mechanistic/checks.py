"""Whether a fit is an optimum, and one of the equations rather than of the solver."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from relode.equations.expressions import TIME
from relode.errors import SolveError
from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.simulator import RTOL, KernelSimulator, method_of
from relode.identification.mechanistic.uncertainty import Uncertainty
from relode.ode.cpu.record_steps import Method
from relode.optim.least_squares.side_by_side import step_within

# The solver's errors matter if they could move an estimate by this share of its standard error, and are more than
# the second share of the data.
SOLVER_ERROR, NEGLIGIBLE = 0.1, 1e-6
FINER, PULSE_STEPS = 30, 20_000  # in tolerance; and in a record, for slopes that read the time
COARSER = (64, 16, 4, 1)  # times the finest step: the longest of these that sees the same is enough
SPARE_ROOM = (1.0, 1.37, 1.91)  # times that step must do too, or it may have met a pulse by luck
# In variances of the noise: a step that promises this gain moves an estimate by half its error.
UNSETTLED = 0.25


@np.errstate(all="ignore")
def remaining_step(problem: Problem, points: np.ndarray, uncertainty: Uncertainty) -> np.ndarray | None:
    """That which Gauss-Newton would still take, unless it is too small to matter."""
    variance, parameters = float(uncertainty.variance.mean()), problem.parameters
    if uncertainty.is_exact or not len(parameters) or not variance > 0:
        return None
    normal = problem.normal(problem.every, points[None])
    (change,), (gain,) = step_within(
        normal, parameters.shared, np.array([variance]), points[None], *parameters.bounds
    )
    return change if gain > UNSETTLED * variance else None


def about_convergence(problem: Problem, points: np.ndarray, uncertainty: Uncertainty) -> Iterator[str]:
    """Rejected trials can stop a fit at the edge of what can be solved, where it would go on if it could."""
    if (change := remaining_step(problem, points, uncertainty)) is not None:
        try:
            for share in (0.1, 1):
                problem.linearised(points + share * change)
        except SolveError as error:
            yield f"The fit is not to be trusted: it stopped where the equations cease to be solvable. {error}"


class SolverCheck:
    """Simulates the fit again with a much finer solver. Unless that agrees, there is a `warning`."""

    def __init__(
        self, problem: Problem[KernelSimulator], points: np.ndarray, uncertainty: Uncertainty
    ) -> None:
        self.problem, self.points, self.uncertainty = problem, points, uncertainty
        simulator, system = problem.simulator, problem.simulator.compiled.system
        finer = method_of({"kind": "auto", "rtol": min(simulator.method.rtol, RTOL) / FINER, "budget": 10**7})
        self.finer = finer._replace(depth=simulator.method.depth / FINER, max_step=simulator.method.max_step)
        if system.sources(system.slopes) & ({TIME, *system.inputs} - set(simulator.compiled.inputs)):
            times = simulator.rows.times
            span = float((times[simulator.lasts - 1] - times[simulator.firsts]).max())
            shortest = span / PULSE_STEPS * len(points) ** 0.5 or np.inf
            self.finer = self.finer._replace(max_step=min(shortest, simulator.method.max_step / 2))
        self.warning, self.reference = "", None
        try:
            self.reference = self._curves(self.finer)
        except SolveError as error:
            self.warning = f"A much finer solver fails, so the fit may rest on the solver's errors. {error}"
            return
        self.warning = about_solver(problem, uncertainty, self.reference)

    def sufficient_step(self) -> float | None:
        """A limit on the steps under which the solver sees what it has missed, such as a short pulse."""
        if not self.warning or self.reference is None or self.finer.max_step == np.inf:
            return None
        method = self.problem.simulator.method
        for step in (factor * self.finer.max_step for factor in COARSER):
            factors = SPARE_ROOM if step > self.finer.max_step else (1.0,)
            tried = (method._replace(max_step=factor * step) for factor in factors)
            try:
                if step < method.max_step and not any(
                    _change(self.problem, self.uncertainty, self._curves(x) - self.reference) for x in tried
                ):
                    return step
            except SolveError:
                break
        return None

    def _curves(self, method: Method) -> np.ndarray:
        simulator = self.problem.simulator.with_method(method)
        return replace(self.problem, simulator=simulator).linearised(self.points).fitted


def about_solver(problem: Problem, uncertainty: Uncertainty, finer: np.ndarray) -> str:
    """A warning, if the curves of a much `finer` solver differ by enough to move the estimates."""
    if not (change := _change(problem, uncertainty, uncertainty.linearised.fitted - finer)):
        return ""
    return (
        f"A much finer solver moves the curves by {change / max(uncertainty.squares, 1e-300) ** 0.5:.2g} times the "
        "residuals, so the estimates depend on the solver's errors. Leave the solver out, or tighten it."
    )


@np.errstate(all="ignore")
def _change(problem: Problem, uncertainty: Uncertainty, differences: np.ndarray) -> float:
    """Of the curves, in units of the residuals. It is 0 if it does not matter."""
    linearised = uncertainty.linearised
    weights = np.sqrt(linearised.terms.informations[:, 0, 0])
    change, size = (float(np.linalg.norm(weights * x)) for x in (differences, linearised.fitted))
    noise = np.sqrt(np.nan_to_num(uncertainty.variance[problem.cells.records].mean()))
    return 0.0 if change <= max(SOLVER_ERROR * noise, NEGLIGIBLE * size) else change
