"""Wild readings: cells that are grossly off a fit of all the others, and not just its noisiest."""

from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit

from relode.errors import SolveError
from relode.identification.linear_algebra import MAD_TO_DEVIATION
from relode.identification.mechanistic.cells import Cells
from relode.identification.mechanistic.noise import Residuals
from relode.identification.mechanistic.problem import Problem, summed
from relode.identification.mechanistic.uncertainty import COARSE
from relode.identification.records.outliers import LEAST_SHARE, MOST_SHARE, REACH, WILD, wild, wild_readings
from relode.optim.least_squares.blocks import Inverse

SUSPECT = 4.5  # times the others' deviation, plain or robust, past which a residual is looked into
# A reading that is so many times the others' range from them can bend a fit to itself, and so hide its residual.
EXTREME = 3.0
CELLS_PER_SUSPECT, LEAST_FREEDOM = 5, 3  # fewer leave too little to judge by
FALSE_ALARMS = 1e-4  # the chance that normal noise has a wild reading, however few cells tell its size
FLANK = (
    4.0  # a neighbour whose residual is within this factor shows that the curve, and not a reading, is off
)


def wild_cells(
    problem: Problem, points: np.ndarray, refit: Callable[[Problem, bool], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Which cells are wild, and points that fit the others.

    `refit` fits a problem without the suspects. It is told whether the fit at `points` may be far off because of them.
    """
    cells, nothing = problem.cells, np.zeros(problem.cells.size, bool)
    groups = cells.outputs + (len(problem.outputs) * cells.records if problem.is_separable else 0)
    groups = np.unique(groups, return_inverse=True)[1]
    stand_in = problem.likelihood.least_squares(cells)
    readings, linearised = stand_in.scaled(cells.values, cells.outputs)[0], problem.linearised(points)
    low, middle, high = _quantiles(readings, groups, (0.1, 0.5, 0.9))

    def matters(fitted: np.ndarray) -> np.ndarray:
        return ~(np.abs(stand_in.scaled(fitted, cells.outputs)[0] - readings) <= LEAST_SHARE * (high - low))

    sizes = problem.likelihood.surprises(cells, linearised.simulated[..., 0])
    scores = sizes / np.maximum(SUSPECT * MAD_TO_DEVIATION * _quantiles(sizes, groups, (0.5,))[0], 1e-300)
    of_others = (np.bincount(groups, sizes**2)[groups] - sizes**2) / np.maximum(
        np.bincount(groups)[groups] - 1, 1
    )
    scores = np.maximum(scores, sizes / np.maximum(SUSPECT * np.sqrt(np.abs(of_others)), 1e-300))
    is_extreme = (np.abs(readings - middle) > EXTREME * (high - low)) & (high > low)
    scores = np.where(is_extreme, np.maximum(scores, 1) + 1, scores * matters(linearised.fitted))
    most = min(cells.size // CELLS_PER_SUSPECT, max(REACH, int(MOST_SHARE * cells.size)))
    is_suspect = nothing.copy()
    is_suspect[np.argsort(-scores * (cells.sides == 0), kind="stable")[:most]] = True
    is_suspect &= (scores > 1) & (cells.sides == 0)
    fitted_share = (problem.parameters.shared + points[:, problem.parameters.shared :].size) / cells.size
    spare = np.bincount(groups, np.where(is_suspect, 0, 1)) - np.bincount(groups) * min(fitted_share, 1)
    is_suspect &= (spare[groups] >= LEAST_FREEDOM) | problem.parameters.has_weights
    if not is_suspect.any():
        return nothing, points
    may_mislead = bool((is_suspect & (is_extreme | leaps(cells, readings))).any())
    others = refit(problem.without(is_suspect), may_mislead)
    try:
        is_wild = _are_wild(problem, others, is_suspect, groups) & matters(problem.linearised(others).fitted)
    except SolveError:
        return nothing, points
    return is_wild, others


def describe(problem: Problem, is_wild: np.ndarray) -> list[str]:
    """For each output that has some."""
    cells, found = problem.cells.take(is_wild), dict[str, list[str]]()
    for cell in range(cells.size):
        place = problem.records[cells.records[cell]].where(problem.row_in_record(cells, cell))
        found.setdefault(problem.outputs[cells.outputs[cell]], []).append(
            f"{cells.values[cell]:g} in {place}"
        )
    return [wild_readings(name, places) for name, places in found.items()]


def leaps(cells: Cells, values: np.ndarray) -> np.ndarray:
    """Which of the cells' values leap away from their neighbours in time, and back."""
    series = np.split(values, np.flatnonzero(~cells.continues()) + 1)
    return np.concatenate([wild(part, np.empty((len(part), 0))) for part in series])


@np.errstate(all="ignore")
def _are_wild(problem: Problem, points: np.ndarray, is_suspect: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """By the fit of the others at `points`: beyond what its noise, its own error, or relative noise could explain."""
    cells, rest, linearised = problem.cells, problem.without(is_suspect), problem.linearised(points)
    matrices = summed(rest.linearised(points), np.diff(rest.edges), np.ones(len(points), bool)).matrices
    if problem.prior:
        matrices[0][np.diag_indices(problem.parameters.shared)] += problem.prior.precisions
    sizes = np.nan_to_num(problem.likelihood.surprises(cells, linearised.simulated[..., 0]), nan=np.inf)
    leverages = Residuals(sizes, linearised.jacobian(), cells.outputs, problem.edges).leverages(
        Inverse(matrices, problem.parameters.shared, COARSE).blocks()
    )
    freedoms = np.bincount(groups, np.where(is_suspect, 0, 1 - leverages))[groups]
    deviations = np.sqrt(np.bincount(groups, np.where(is_suspect, 0, sizes**2))[groups] / freedoms)
    # Many zeros leave hardly any residual, which does not make the other counts surer than their noise line says.
    deviations = np.maximum(deviations, problem.likelihood.least_deviations[cells.outputs])
    levels = np.abs(linearised.fitted) * np.sqrt(linearised.terms.informations[:, 0, 0])
    is_high = (
        ~is_suspect
        & (levels >= _quantiles(np.where(is_suspect, 0, levels), groups, (0.5,))[0])
        & (levels > 0)
    )
    shares = _quantiles(np.where(is_high, sizes / levels, 0), 2 * groups + is_high, (0.5,))[0]
    relative = np.bincount(groups, shares * is_high) / np.maximum(np.bincount(groups, is_high), 1)
    usual = np.maximum(deviations * np.sqrt(1 + leverages), MAD_TO_DEVIATION * relative[groups] * levels)
    limits = np.maximum(WILD, stdtrit(freedoms, 1 - FALSE_ALARMS / 2 / cells.size))
    is_wild = is_suspect & (freedoms >= LEAST_FREEDOM) & (sizes > limits * usual)
    continues = cells.continues()
    while True:
        tame = np.where(is_wild, 0, sizes)
        beside = np.maximum(np.r_[0, tame[:-1] * continues], np.r_[tame[1:] * continues, 0])
        has_flank = is_wild & (sizes < FLANK * beside)
        if not has_flank.any():
            break
        is_wild &= ~has_flank
    runs = np.r_[0, ~(continues & is_wild[1:] & is_wild[:-1])].cumsum()
    return is_wild & (np.bincount(runs)[runs] <= REACH)


def _quantiles(values: np.ndarray, groups: np.ndarray, levels: tuple[float, ...]) -> list[np.ndarray]:
    """For each cell, those of its group. They lean towards the median, so that a single cell is none of them."""
    ordered, counts = values[np.lexsort((values, groups))], np.bincount(groups)
    ranks = ((np.ceil if level < 0.5 else np.floor)(level * (counts - 1)).astype(int) for level in levels)
    return [ordered[(counts.cumsum() - counts + rank)[groups]] for rank in ranks]
