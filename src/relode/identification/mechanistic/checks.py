"""Whether a fit is an optimum, and one of the equations rather than of the solver."""

from collections.abc import Iterator

import numpy as np

from relode.equations.system import TIME
from relode.errors import SolveError
from relode.identification.mechanistic.simulator import RTOL, Simulator, method_of
from relode.identification.mechanistic.uncertainty import Uncertainty
from relode.optim.least_squares.side_by_side import step_within

# The solver's errors matter if they could move an estimate by this share of its standard error, and are more than
# the second share of the data.
SOLVER_ERROR, NEGLIGIBLE = 0.1, 1e-6
FINER, PULSE_STEPS = 30, 20_000  # in tolerance; and in a record, for slopes that read the time
# In variances of the noise: a step that promises this gain moves an estimate by half its error.
UNSETTLED = 0.25


@np.errstate(all="ignore")
def about_convergence(simulator: Simulator, points: np.ndarray, uncertainty: Uncertainty) -> Iterator[str]:
    """Rejected trials can stop a fit at the edge of what can be solved, where it would go on if it could."""
    if uncertainty.is_exact:
        return
    normal, bounds = (
        simulator.normal(np.arange(len(points))[None], points[None]),
        simulator.coordinates.bounds,
    )
    damping = np.array([uncertainty.variance])
    (change,), (gain,) = step_within(normal, simulator.compiled.shared, damping, points[None], *bounds)
    if gain > UNSETTLED * uncertainty.variance:
        try:
            for share in (0.1, 1):
                simulator.observe(points + share * change)
        except SolveError as error:
            yield f"The fit is not to be trusted: it stopped where the equations cease to be solvable. {error}"


@np.errstate(all="ignore")
def about_solver(simulator: Simulator, points: np.ndarray, uncertainty: Uncertainty) -> Iterator[str]:
    rows, method, system = simulator.rows, simulator.method, simulator.compiled.system
    finer = method_of({"kind": "auto", "rtol": min(method.rtol, RTOL) / FINER, "budget": 10**7})
    finer, remedy = finer._replace(depth=method.depth / FINER), "Leave the solver out, or tighten it."
    if system.sources(system.slopes) & {TIME, *system.inputs} - set(simulator.compiled.inputs):
        span = float((rows.times[rows.lasts - 1] - rows.times[rows.firsts]).max())
        finer = finer._replace(max_step=span / PULSE_STEPS * len(points) ** 0.5 or np.inf)
        remedy = "If a slope has a short pulse in t, set solver.max_step below its length. " + remedy
    try:
        own, other = (
            x.observe(points)[:, : len(rows.weights), 0] for x in (simulator, simulator.changed(method=finer))
        )
    except SolveError as error:
        yield f"A much finer solver fails, so the fit may rest on the solver's errors. {error}"
        return
    is_measured = ~np.isnan(rows.targets)
    changes, sizes = (np.log(other / own), np.ones_like(own)) if rows.is_log else (other - own, rows.targets)
    change, size = (np.linalg.norm((rows.weights * x)[is_measured]) for x in (changes, sizes))
    if not change <= max(SOLVER_ERROR * uncertainty.variance**0.5, NEGLIGIBLE * size):
        ratio = change / max(uncertainty.squares, 1e-300) ** 0.5
        yield (
            f"A much finer solver moves the curves by {ratio:.2g} times the residuals, so the estimates depend on the "
            f"solver's errors. {remedy}"
        )
