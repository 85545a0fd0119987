"""What a statistician would remark about a fit, in words."""

from collections.abc import Iterator, Sequence

import numpy as np

from relode.errors import enumerated
from relode.identification.mechanistic.search import Search
from relode.identification.mechanistic.simulator import Simulator
from relode.identification.mechanistic.uncertainty import Uncertainty
from relode.identification.records.outliers import wild

AT_BOUND = 1e-8  # in coordinates
ENTANGLED = 0.995  # a correlation at which each error is ten times what it would be if the other were known
# Another optimum is a different one if an unknown lies this many standard errors away, and this far in coordinates.
APART, LEAST_APART = 3.0, 0.02
# Standard errors of the rank correlation between the residuals' sizes and the fitted values.
CLEAR_TREND = 4.0
# Of the sum of squares: wild readings that hold less hardly change the estimates or their errors.
DOMINANT = 0.25
POOR_FIT = 0.5  # the share of the variance that is left


def about_unknowns(
    simulator: Simulator, points: np.ndarray, uncertainty: Uncertainty, rows: dict[str, tuple[int, int]]
) -> Iterator[str]:
    """`rows` has the record and the position of each estimate."""
    if free := [name for name, place in rows.items() if not uncertainty.is_determined[place]]:
        subject = "cannot tell apart" if len(free) > 1 else "do not determine"
        yield (
            f"The data {subject} {enumerated(free)}: other values fit as well, so there is no standard error. Fix "
            f"{'one of them' if len(free) > 1 else 'it'} with =, or measure more."
        )
    distance = np.minimum(*(np.abs(points - bound) for bound in simulator.coordinates.bounds))
    if bound := [name for name, place in rows.items() if distance[place] < AT_BOUND]:
        yield (
            f"At a bound: {enumerated(bound)}. The best fit lies there or beyond, so read the interval and not the "
            "standard error."
        )
    names, correlations = simulator.compiled.names, uncertainty.correlations()
    is_usable = uncertainty.is_determined.all(0) & simulator.coordinates.is_named
    pairs = np.argwhere(np.triu(np.abs(correlations) > ENTANGLED, 1) & is_usable & is_usable[:, None])
    if close := [f"{names[a]} from {names[b]} (correlation {correlations[a, b]:.4f})" for a, b in pairs]:
        yield f"The data can hardly tell {enumerated(close, 4)}. A combination of them is known far better than each."


def about_optima(
    search: Search, points: np.ndarray, uncertainty: Uncertainty, simulator: Simulator
) -> Iterator[str]:
    errors = np.where(uncertainty.is_determined, uncertainty.errors(uncertainty.covariance), np.inf)
    limit = uncertainty.variance * uncertainty.quantile**2 + search.resolution
    alike: dict[int, str] = {}
    for records, other, excess in sorted(search.others, key=lambda own: own.excess):
        gaps, shared = np.abs(other - points[records]), simulator.compiled.shared
        is_apart = gaps > np.maximum(APART * errors[records], LEAST_APART)
        if excess <= limit and is_apart.any() and records[0] not in alike:
            which = int(is_apart.any(1).argmax())
            values = simulator.coordinates.values(other[which])
            moved = np.flatnonzero((gaps[which] > LEAST_APART) & uncertainty.is_determined[records[which]])
            text = enumerated([f"{simulator.compiled.names[i]} = {values[i]:.4g}" for i in moved])
            is_own = len(points) > 1 and bool(moved.max() >= shared)
            alike[records[0]] = text + f" in {simulator.experiments[records[which]].name}" * is_own
    if alike:
        others = f" (and likewise in {len(alike) - 1} more records)" * (len(alike) > 1)
        yield (
            f"A different optimum fits alike: {alike[min(alike)]}{others}. The data cannot choose, and the intervals "
            "leave it out. Of equal fits, that nearest the guesses is given. Bounds can exclude either."
        )


def about_readings(simulator: Simulator, uncertainty: Uncertainty, outputs: Sequence[str]) -> Iterator[str]:
    cells, found, squares = uncertainty.cells, [], 0.0
    for record, first in zip(simulator.experiments, cells.edges, strict=False):
        for name, values in zip(outputs, record.outputs.T, strict=True):
            rows = np.flatnonzero(~np.isnan(values))
            residuals, first = cells.residuals[first : first + len(rows)], first + len(rows)
            is_wild = wild(residuals, np.empty((len(rows), 0)))
            found += [f"'{name}' is {values[row]:g} in {record.where(row)}" for row in rows[is_wild]]
            squares += float(residuals[is_wild] @ residuals[is_wild])
    if squares > DOMINANT * uncertainty.squares and not uncertainty.is_exact:
        yield (
            f"{len(found)} wild reading(s) make {100 * squares / uncertainty.squares:.0f} % of the sum of squares: "
            f"{enumerated(found, 5)}. They are fitted like the others. Empty the cells of any that are wrong."
        )


def about_residuals(uncertainty: Uncertainty, fitted: np.ndarray, may_log: bool) -> Iterator[str]:
    """`fitted` are the values of the uncertainty's cells. Logarithms are suggested only if one `may_log`."""
    noise, cells = uncertainty.noise, uncertainty.cells
    widening = uncertainty.widening[uncertainty.is_determined].max(initial=1)
    if noise.memory is not None:
        yield (
            f"The residuals are autocorrelated, over about {max(noise.memory, 1):.0f} measurement(s): the noise drifts, "
            "or the equations miss something. standard_error assumes that they are independent. robust_error does "
            f"not, and the intervals and the band are widened with it, by a factor of up to {widening:.1f}."
        )
    if noise.is_unequal:
        widened = ", and so do robust_error and the intervals" * uncertainty.is_widened
        yield (
            f"The residuals of one output are {(noise.variances.max() / noise.variances.min()) ** 0.5:.2g} times as "
            f"large as another's. The band allows for that{widened}. Another choice of data.residuals may use the data "
            "better."
        )
    own = cells.outputs == np.bincount(cells.outputs).argmax()
    sizes, values = (np.abs(x[own]).argsort().argsort() for x in (cells.residuals, fitted))
    is_open = may_log and not uncertainty.is_exact and own.sum() > CLEAR_TREND**2
    if is_open and np.corrcoef(sizes, values)[0, 1] * (own.sum() - 1) ** 0.5 > CLEAR_TREND:
        yield "The residuals grow with the values. If the errors are relative, data.residuals=log suits them."


def verdict(left: float, cells: int, search: Search | None) -> str:
    """`left` is the share of the data's variance that the fit does not explain."""
    digits = int(np.clip(1 - np.floor(np.log10(max(100 * left, 1e-9))), 1, 4))
    text = f"The equations explain {100 * (1 - left):.{digits}f} % of the variance of {cells:,} measurements."
    if left >= 1:
        text = f"The equations fit the {cells:,} measurements no better than a constant."
    if left > POOR_FIT:
        return f"{text} Unless the data are that noisy, check the equations, the guesses, the units and the bounds."
    if search is None:
        return f"{text} The steps were counted, so the fit started from the guesses alone."
    if search.agreeing < 2 and search.coordinates.is_named.all():
        return f"{text} Only one of {search.starts} starts found this fit, so a better one may exist: try another seed."
    return text + f" {search.agreeing} of {search.starts} starts found this fit." * (search.agreeing > 1)
