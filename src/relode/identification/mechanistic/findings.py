"""What a statistician would remark about a fit, in words."""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc

from relode.errors import enumerated
from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.search import Search
from relode.identification.mechanistic.uncertainty import Uncertainty, errors_of
from relode.naming import setting

AT_BOUND = 1e-8  # in coordinates
ENTANGLED = 0.995  # a correlation at which each error is ten times what it would be if the other were known
# Another optimum is a different one if an unknown lies this many standard errors away, and this far in coordinates.
APART, LEAST_APART = 3.0, 0.02
# Standard errors of the rank correlation between the residuals' sizes and the fitted values.
CLEAR_TREND = 4.0
# Residuals that pass their given noise by this factor in variance, with a p-value under the second number.
OVERDISPERSED, CLEAR_DISPERSION = 1.5, 1e-3
POOR_FIT = 0.5  # the share of the variance that is left


def about_unknowns(
    problem: Problem, points: np.ndarray, uncertainty: Uncertainty, rows: dict[str, tuple[int, int]]
) -> Iterator[str]:
    """`rows` has the record and the position of each estimate."""
    if free := [name for name, place in rows.items() if not uncertainty.is_determined[place]]:
        subject = "cannot tell apart" if len(free) > 1 else "do not determine"
        yield (
            f"The data {subject} {enumerated(free)}: other values fit as well, so there is no standard error. Fix "
            f"{'one of them' if len(free) > 1 else 'it'} at a known value, or measure more."
        )
    distance = np.minimum(*(np.abs(points - bound) for bound in problem.parameters.bounds))
    if bound := [name for name, place in rows.items() if distance[place] < AT_BOUND]:
        yield (
            f"At a bound: {enumerated(bound)}. The best fit lies there or beyond, so read the interval and not the "
            "standard error."
        )
    names, correlations = problem.parameters.names, uncertainty.correlations()
    is_usable = uncertainty.is_determined.all(0) & problem.parameters.is_named
    pairs = np.argwhere(np.triu(np.abs(correlations) > ENTANGLED, 1) & is_usable & is_usable[:, None])
    if close := [f"{names[a]} from {names[b]} (correlation {correlations[a, b]:.4f})" for a, b in pairs]:
        yield f"The data can hardly tell {enumerated(close, 4)}. A combination of them is known far better than each."


def about_optima(
    problem: Problem, points: np.ndarray, uncertainty: Uncertainty, search: Search
) -> Iterator[str]:
    parameters, errors = (
        problem.parameters,
        np.where(uncertainty.is_determined, errors_of(uncertainty.covariance), np.inf),
    )
    limits = uncertainty.variance * uncertainty.quantiles.min(1) ** 2 + search.resolution
    alike: dict[int, str] = {}
    for records, other, excess in sorted(search.others, key=lambda optimum: optimum.excess):
        gaps = np.abs(other - points[records])
        is_apart = gaps > np.maximum(APART * errors[records], LEAST_APART)
        if excess <= limits[records[0]] and is_apart.any() and records[0] not in alike:
            which = int(is_apart.any(1).argmax())
            values = parameters.values(other[which])
            moved = np.flatnonzero((gaps[which] > LEAST_APART) & uncertainty.is_determined[records[which]])
            alike[records[0]] = enumerated([f"{parameters.names[i]} = {values[i]:.4g}" for i in moved])
            if len(points) > 1 and moved.max() >= parameters.shared:
                alike[records[0]] += f" in {problem.records[records[which]].name}"
    if alike:
        others = f" (and likewise in {len(alike) - 1} more records)" if len(alike) > 1 else ""
        yield (
            f"A different optimum fits alike: {alike[min(alike)]}{others}. The data cannot choose, and the intervals "
            "leave it out. Of equal fits, that nearest the guesses is given. Bounds can exclude either."
        )


def about_residuals(problem: Problem, uncertainty: Uncertainty) -> Iterator[str]:
    if uncertainty.is_exact:
        return
    widening = uncertainty.widening[uncertainty.is_determined].max(initial=1)
    if uncertainty.has_pattern and not uncertainty.clusters:
        yield (
            "The residuals follow a pattern in time, so the equations may miss something. The intervals follow the noise "
            "lines, and do not allow for that."
        )
    elif uncertainty.has_pattern or (uncertainty.records_differ and uncertainty.is_widened):
        wider = f", which makes them up to {widening:.1f} times as wide" if widening > 1 else ""
        yield (
            "The records differ by more than their noise explains, or the equations miss something. standard_error "
            "assumes that they are alike. The shared unknowns' intervals allow for how the records scatter"
            f"{wider}. To estimate an unknown for each, write per record."
        )
    if drifts := uncertainty.drifts:
        which = f" in {len(drifts)} of {len(problem.records)} records" if problem.is_separable else ""
        yield (
            f"The residuals are autocorrelated{which}, over about {max(max(x.memory for x in drifts), 1):.0f} "
            "measurement(s): the noise drifts, or the equations miss something. standard_error assumes that they are "
            "independent. robust_error does not, and the intervals and the band are widened with it, by a factor of "
            f"up to {widening:.1f}."
        )
    if unequal := [model.sizes.variances for model in uncertainty.models if model.sizes.are_unequal]:
        ratio = max((variances.max() / variances.min()) ** 0.5 for variances in unequal)
        widened = ", and so do robust_error and the intervals" if uncertainty.is_widened else ""
        yield (
            f"The residuals of one output are {ratio:.2g} times as large as another's. The band allows for "
            f"that{widened}. Noise lines, or another choice of {setting('data.residuals')}, may use the data better."
        )
    yield from (
        _about_dispersion(uncertainty)
        if not uncertainty.has_free_noise
        else _about_trend(problem, uncertainty)
    )


def _about_dispersion(uncertainty: Uncertainty) -> Iterator[str]:
    squares, freedom = (
        float((uncertainty.residuals.values**2).sum()),
        float((1 - uncertainty.leverages).sum()),
    )
    if freedom > 0 and squares > OVERDISPERSED * freedom and chdtrc(freedom, squares) < CLEAR_DISPERSION:
        yield (
            f"The residuals are {(squares / freedom) ** 0.5:.2g} times as large as the noise lines allow, so the errors, "
            "the intervals and the band are too small by about that. Give the noise an unknown: for counts, "
            "negative_binomial(size)."
        )


def _about_trend(problem: Problem, uncertainty: Uncertainty) -> Iterator[str]:
    cells = problem.cells
    chosen = (cells.outputs == np.bincount(cells.outputs).argmax()) & (cells.sides == 0)
    if chosen.sum() <= CLEAR_TREND**2 or problem.is_separable:
        return
    linearised = uncertainty.linearised
    sizes, values = (
        np.abs(x[chosen]).argsort().argsort() for x in (linearised.terms.residuals, linearised.fitted)
    )
    if np.corrcoef(sizes, values)[0, 1] * (chosen.sum() - 1) ** 0.5 > CLEAR_TREND:
        name = problem.outputs[cells.outputs[chosen][0]]
        may_log = uncertainty.is_least_squares and (cells.values > 0).all()
        remedy = f", or {setting('data.residuals', 'log')}" if may_log else ""
        yield (
            f"The residuals of '{name}' grow with the values. If the errors are partly relative, a noise line such as "
            f"{name} ~ normal(a + b * {name}) suits them{remedy}."
        )


def verdict(problem: Problem, left: float, search: Search | None) -> str:
    """`left` is the share of the data's variance that the fit does not explain."""
    cells, digits = problem.cells.size, int(np.clip(1 - np.floor(np.log10(max(100 * left, 1e-9))), 1, 4))
    text = f"The equations explain {100 * (1 - left):.{digits}f} % of the variance of {cells:,} measurements."
    if left >= 1:
        text = f"The equations fit the {cells:,} measurements no better than a constant."
    if not len(problem.parameters):
        return f"{text} They have no unknown, so they were simulated as they are."
    if left > POOR_FIT:
        return f"{text} Unless the data are that noisy, check the equations, the guesses, the units and the bounds."
    if search is None:
        return f"{text} The steps were counted, so the fit started from the guesses alone."
    if search.agreeing > 1:
        return f"{text} {search.agreeing} of {search.starts} starts found this fit."
    if problem.parameters.has_weights:
        return text
    return f"{text} At most one of {search.starts} starts found this fit, so a better one may exist: try another seed."
