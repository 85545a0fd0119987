"""Why a step is too long, or a gradient vanishes: the spectrum along a few paths, and the adjoint's size."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.ode.eager.products import pull_back
from relode.ode.eager.stepping import integrate, march
from relode.ode.methods import failures
from relode.ode.methods.tableaus import Tableau
from relode.ode.problem import Scheme

# The steps that are looked at, evenly spread.
PROBES = 32
# A larger state gets its LEADING eigenvalues, as estimated from a Krylov space of dimension KRYLOV.
LARGEST_DENSE, KRYLOV, LEADING = 64, 32, 12


class Stability(NamedTuple):
    """At `times` (probes + 1, paths): `adjoint` = ‖z(t)‖/‖z(T)‖, and but for the last, the `eigenvalues`
    (probes, paths, count) of h·∂f/∂y. `gain` is the method's growth in one step over the complex `plane`."""

    times: np.ndarray
    eigenvalues: np.ndarray
    adjoint: np.ndarray
    plane: np.ndarray
    gain: np.ndarray


def amplification(tableau: Tableau, z: np.ndarray) -> np.ndarray:
    """|R(z)|: the growth in one step of y′ = λy, with z = hλ.

    A partitioned method has no such equation. It gets the spectral radius for q′ = λp, p′ = λq, which for
    leapfrog is 1 from −2i to 2i, and more everywhere else.
    """
    z = np.asarray(z, dtype=np.complex128)
    coupling = np.array([[0, 1], [1, 0]]) if tableau.second_half else np.eye(2)
    slopes: list[np.ndarray] = []
    for row in tableau.halves.transpose(1, 2, 0):
        point = np.eye(2) + sum(a[:, None] * slope for a, slope in zip(row, slopes, strict=False))
        slopes.append(z[..., None, None] * (coupling @ point))
    (a, b), (c, d) = np.moveaxis(point, (-2, -1), (0, 1))
    root = np.sqrt((a - d) ** 2 + 4 * b * c)
    return np.maximum(np.abs(a + d + root), np.abs(a + d - root)) / 2


def stability(scheme: Scheme, y0: Tensor, cotangent: Tensor | None = None) -> Stability:
    """Diagnose the paths from the rows of `y0`: a few suffice. z(T) is `cotangent`, or a fixed random one."""
    grid = scheme.grid
    stops = np.unique(np.linspace(0, len(grid), PROBES + 1).round().astype(np.int64))
    with torch.inference_mode(False), torch.enable_grad():
        states = [y0.detach().clone().requires_grad_()]
        for first, last in pairwise(stops):
            section = scheme.section(first, last, np.array([first, last]))
            reached = integrate(section, states[-1])
            failures.check_states(section.grid, reached, partial(march, section))
            states.append(reached[-1])
        final = _random(y0.shape).to(y0) if cotangent is None else cotangent.detach().clone()
        adjoints = torch.stack(pull_back(states[-1], states, final)).flatten(2).double().norm(dim=2).cpu()
        eigenvalues = np.stack([_spectrum(scheme, j, y) for j, y in zip(stops[:-1], states, strict=False)])
    reach = max(3.2, 1.1 * np.abs(eigenvalues).max())
    axis = np.arange(-100, 101) / 100
    # Finest near the origin, where the regions lie, and with points exactly on both axes.
    axis = 3.2 * axis + (reach - 3.2) * axis**9
    plane = axis + 1j * axis[:, None]
    times = np.broadcast_to(grid.points[stops], adjoints.shape)
    sizes = (adjoints / adjoints[-1].clamp(min=1e-300)).numpy()
    return Stability(times, eigenvalues, sizes, plane, amplification(scheme.tableau, plane))


def _spectrum(scheme: Scheme, step: int, state: Tensor) -> np.ndarray:
    grid, state = scheme.grid, state.detach().requires_grad_()
    start, end = grid.points[step], grid.points[step + 1]
    value = scheme.evaluate(step, 0.0, state, {})

    def product(rows: Tensor) -> Tensor:
        return pull_back(value, [state], rows.to(state).reshape(state.shape))[0].flatten(1).double().cpu()

    paths, size = state.flatten(1).shape
    if size <= LARGEST_DENSE:
        matrix = torch.stack([product(unit.expand(paths, -1)) for unit in torch.eye(size)], dim=1)
    else:
        matrix = _arnoldi(product, _random((paths, size)).double())
    if not matrix.isfinite().all():
        raise failures.non_finite(float(start[0]), "The field's Jacobian does not exist there. ")
    values = np.linalg.eigvals(matrix.numpy()).astype(np.complex128)
    values = np.take_along_axis(values, np.argsort(-np.abs(values), axis=1), axis=1)
    return values[:, : size if size <= LARGEST_DENSE else LEADING] * (end - start)[:, None]


def _arnoldi(product: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Each path's matrix in an orthonormal basis of its Krylov space."""
    basis, images = start.new_zeros(len(start), KRYLOV, start.shape[1]), []
    vector = start
    for k in range(KRYLOV):
        known, length = basis[:, :k], vector.norm(dim=1, keepdim=True)
        for _ in range(2):  # once more, for what round-off left
            vector = vector - ((vector[:, None] @ known.mT) @ known)[:, 0]
        left = vector.norm(dim=1, keepdim=True)
        basis[:, k] = torch.where(left > 1e-10 * length, vector / left, 0)
        vector = product(basis[:, k])
        images.append(vector)
    return basis @ torch.stack(images, dim=2)


def _random(shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
