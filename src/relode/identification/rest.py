"""Where a field stands still under constant inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares, root
from torch import Tensor

from relode.errors import InputError
from relode.identification.linear_algebra import jacobians

STARTS = 12
TIMES = (0.0, *(1.37 * 10.0**power for power in range(-6, 12)))  # at which a field must be the same
# Sizes in units of the training data's ranges, and of the field's fastest rate.
# A learnt field's rest so far from the data is that of a mode which differs from an integrator by chance.
FARTHEST = 100.0
SINGULAR = 1e-10
NEIGHBOURS = 0.1  # the share of the training states by whose distance the nearest rest is chosen


class SteadyState(NamedTuple):
    """The outputs at a rest, and whether small disturbances of it die out."""

    outputs: np.ndarray
    stable: bool


class Rest(NamedTuple):
    state: np.ndarray
    is_stable: bool


def rests(field: Callable[..., Tensor], points: Tensor, inputs: np.ndarray, is_learnt: bool) -> list[Rest]:
    """The isolated rests that are found from the training `points` (x, u), the nearest to those first."""
    known, width = points.double().cpu().numpy(), points.shape[1] - len(inputs)
    sizes = np.where(np.ptp(known, axis=0) > 0, np.ptp(known, axis=0), np.abs(known[0]) + (known[0] == 0))
    scale, driven = sizes[:width], (points.new_tensor(inputs)[None],) if len(inputs) else ()

    nearness = torch.finfo(points.dtype).eps ** 0.5
    are_finite: list[np.bool_] = []  # the slopes of one search

    @torch.no_grad()
    def slope(scaled: np.ndarray) -> np.ndarray:
        state = points.new_tensor(scaled * scale)[None]
        values = field(state[:, :1] * 0, state, *driven)[0].double().cpu().numpy() / scale
        are_finite.append(np.isfinite(values).all())
        return values

    def linearised(scaled: np.ndarray) -> np.ndarray:
        point = points.new_tensor(np.append(scaled * scale, inputs))[None]
        return jacobians(field, point, width)[1][0, :, :width] * scale / scale[:, None]

    def by_trust_region(start: np.ndarray) -> np.ndarray:
        """SciPy's first step is as long as its start, and so might end on zero. Hence it moves a change."""
        change = least_squares(
            lambda x: slope(start + x), 0 * start, lambda x: linearised(start + x), ftol=None, gtol=1e-15
        )
        return root(slope, start + change.x, jac=linearised, tol=1e-13).x

    def rest_at(scaled: np.ndarray) -> Rest | None:
        if not np.isfinite(matrix := linearised(scaled)).all():
            return None
        rates = np.linalg.svd(matrix, compute_uv=False)
        if (
            rates[-1] > SINGULAR * rates[0]
            and np.abs(np.linalg.solve(matrix, slope(scaled))).max() < nearness
        ):
            return Rest(scaled * scale, bool(np.linalg.eigvals(matrix).real.max() < -SINGULAR * rates[0]))
        return None

    nearest = np.argsort((((known[:, width:] - inputs) / sizes[width:]) ** 2).sum(1), kind="stable")
    rows = np.r_[nearest[: STARTS // 2], np.linspace(0, len(known) - 1, STARTS // 2).astype(int)]
    found: dict[float, Rest] = {}
    for start in known[rows, :width] / scale:
        are_finite.clear()
        scaled = root(slope, start, jac=linearised, tol=1e-13).x
        # Newton's step may leave a square root's domain. A trust region then shrinks.
        if are_finite[0] and not all(are_finite) and np.isfinite(linearised(start)).all():
            scaled = by_trust_region(start)
        is_far = is_learnt and not np.abs(known[:, :width] / scale - scaled).max(1).min() < FARTHEST
        if is_far or any(np.allclose(x.state / scale, scaled) for x in found.values()):
            continue
        if rest := rest_at(scaled):
            distances = np.sort(np.linalg.norm((known - np.append(rest.state, inputs)) / sizes, axis=1))
            found[distances[: int(NEIGHBOURS * len(known)) + 1].mean()] = rest
    return [found[distance] for distance in sorted(found)]


@torch.no_grad()
def check_autonomous(field: Callable[..., Tensor], points: Tensor, width: int) -> None:
    driven = (points[:, width:],) if points.shape[1] > width else ()
    first, *others = (field(points[:, :1] * 0 + time, points[:, :width], *driven) for time in TIMES)
    if not all(torch.allclose(first, other, 0, 0, equal_nan=True) for other in others):
        raise reads_time()


def reads_time() -> InputError:
    return InputError(
        "The model reads the time, so it has no rest, no fixed linearisation and no step that stands alone. Put what "
        "changes in an input."
    )


def no_rest(inputs: np.ndarray) -> InputError:
    under = f" under the inputs [{', '.join(f'{x:.6g}' for x in inputs)}]" if len(inputs) else ""
    return InputError(
        f"There is no isolated rest to be found{under}. The model may drift, as an integrator does, or stand still "
        "anywhere. Give the first outputs to simulate it, or a state to linearize it."
    )
