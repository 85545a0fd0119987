"""How far off a simulation may be: by its horizon, its start, its members, and its distance from the data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from torch import Tensor

from relode.errors import SolveError
from relode.identification.blackbox.member import Member
from relode.ode.integrator import Integrator
from relode.optim.least_squares.shooting import Track, Tracks
from relode.optim.least_squares.shooting.windows import as_array

# Errors are known at horizons of 2ᵏ time units. No simulation is longer than the last.
HORIZONS = 2.0 ** np.arange(24)
UNRELATED = 2**0.5  # deviations: the error of a simulation that has lost the data's phase
NUDGE = 1e-6  # of a state, for a finite difference
MOST_NUDGED = 2**22  # rows times states; past them the start's share stays as it is
FORGETTING = 8.0  # time units in which an error made outside the training data is taken to fade


class Paths(NamedTuple):
    """A simulation in scaled units. For each row and component its `outputs`, the members' `spread`, and the error
    that the `start` causes; for each row its `excess` over the training ranges, whether it lies in one of the
    `holes` between the training states, and its `horizon`."""

    outputs: np.ndarray
    spread: np.ndarray
    start: np.ndarray
    excess: np.ndarray
    holes: np.ndarray
    horizons: np.ndarray


def error_growth(
    parts: Sequence[tuple[np.ndarray, np.ndarray]], noise: np.ndarray, decay: float
) -> np.ndarray:
    """Each component's error at the `HORIZONS`, which never falls. `parts` are simulations' (errors, horizons).

    Past the longest of them, the error above the `noise` goes on growing until the slowest mode, which falls at the
    rate `decay`, has settled.
    """
    growth = np.zeros((len(HORIZONS), len(noise)))
    for errors, horizons in parts:
        bins = np.searchsorted(HORIZONS[:-1], horizons)
        for column, own in enumerate(errors.T):
            if (known := ~np.isnan(own)).any():
                counts, sums = (np.bincount(bins[known], x, len(HORIZONS)) for x in (None, own[known] ** 2))
                filled = np.flatnonzero(counts)
                squares = isotonic_regression(sums[filled] / counts[filled], weights=counts[filled]).x
                above = np.maximum(squares - noise[column] ** 2, 0) ** 0.5
                above = np.interp(
                    HORIZONS, HORIZONS[filled], above, left=0 if growth[:, column].any() else None
                )
                growth[:, column] = np.maximum(growth[:, column], above + 1e-300)
    longest = max(horizons.max(initial=1) for _, horizons in parts)
    settled = np.maximum(np.expm1(-decay * HORIZONS) / np.expm1(-decay * longest), 1)
    # An output that was never validated gets the error of its mean.
    return np.hypot(noise, np.where(growth.any(0), growth * settled[:, None], 1))


def at_horizons(growth: np.ndarray, horizons: np.ndarray) -> np.ndarray:
    """An error at a power of two is that of the horizons from half of it on, and so belongs to their middle."""
    return np.column_stack([np.interp(horizons, 0.75 * HORIZONS, own) for own in growth.T])


def faded(excess: np.ndarray, horizons: np.ndarray) -> np.ndarray:
    """The largest excess so far in one track, less what has faded."""
    with np.errstate(divide="ignore"):
        return np.exp(np.maximum.accumulate(np.log(excess) + horizons / FORGETTING) - horizons / FORGETTING)


def lasting(flags: np.ndarray, horizons: np.ndarray) -> np.ndarray:
    """Those of one track's flags around which most rows have one too. A passing visit does little harm."""
    counts = np.append(0, np.cumsum(flags))
    first = np.searchsorted(horizons, horizons - FORGETTING, "left")
    last = np.searchsorted(horizons, horizons + FORGETTING, "right")
    return flags & (2 * (counts[last] - counts[first]) > last - first)


def start_errors(
    member: Member, tracks: Sequence[Track], warmups: Sequence[int], starts: Tensor, integrator: Integrator
) -> list[np.ndarray]:
    """For each track, the outputs' deviation that comes of estimating its first state from readings of unit noise."""
    count, width = member.width + 1, member.width
    longest = max(MOST_NUDGED // (count * width * len(tracks)), max(warmups))
    copies = Tracks([track[:longest] for track in tracks for _ in range(count)], starts)
    nudged = starts[:, None] + NUDGE * starts.new_tensor(np.eye(count, width, -1))
    try:
        outputs = member.along(member.simulate(copies, nudged.flatten(0, 1), integrator), copies)
    except SolveError:
        return [np.zeros(track.outputs.shape) for track in tracks]
    root, found = as_array(member.root)[:, :width], []
    for track, warmup, own in zip(
        tracks, warmups, np.split(outputs, copies.firsts[count::count]), strict=True
    ):
        own = own.reshape(count, -1, own.shape[1])
        slopes = np.moveaxis(own[1:] - own[0], 0, -1).clip(-1e6, 1e6) / NUDGE
        known = np.vstack([slopes[:warmup][~np.isnan(track.outputs[:warmup])], root])
        deviations = np.linalg.norm(slopes @ np.linalg.pinv(np.linalg.qr(known, "r")), axis=-1)
        found.append(np.pad(deviations, ((0, len(track) - len(deviations)), (0, 0)), "edge"))
    return found
