"""The classic data sets of points, and the cubic spiral."""

import numpy as np

from relode.data.samples import Samples

PEAKS_BANDS = 5
CUBIC_MATRIX = np.array([[-0.1, 2.0], [-2.0, -0.1]])


def circle(count: int, rng: np.random.Generator) -> Samples:
    """(r cos φ, 0.4 r sin φ), with r in (0, 1) for class 0 and in (1, 2) for class 1."""
    labels = np.arange(count) % 2
    radius, angle = labels + rng.random(count), rng.uniform(0, 2 * np.pi, count)
    return Samples(np.column_stack([radius * np.cos(angle), 0.4 * radius * np.sin(angle)]), labels)


def peaks_height(points: np.ndarray) -> np.ndarray:
    """MATLAB's `peaks`."""
    x, y = points.T
    return (
        3 * (1 - x) ** 2 * np.exp(-(x**2) - (y + 1) ** 2)
        - 10 * (x / 5 - x**3 - y**5) * np.exp(-(x**2) - y**2)
        - np.exp(-((x + 1) ** 2) - y**2) / 3
    )


def peaks_values(count: int, rng: np.random.Generator) -> Samples:
    points = rng.uniform(-3, 3, (count, 2))
    return Samples(points, peaks_height(points)[:, None])


def peaks_bands(count: int, rng: np.random.Generator) -> Samples:
    """Points of [−3, 3]², equally many from each of five equal bands of height."""
    axis = np.linspace(-3, 3, 401)
    heights = peaks_height(np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2))
    edges = np.linspace(heights.min(), heights.max(), PEAKS_BANDS + 1)[1:-1]
    labels, points = np.arange(count) % PEAKS_BANDS, np.empty((count, 2))
    open_places = [np.flatnonzero(labels == band) for band in range(PEAKS_BANDS)]
    while any(map(len, open_places)):
        drawn = rng.uniform(-3, 3, (2**16, 2))
        bands = np.digitize(peaks_height(drawn), edges)
        for band, places in enumerate(open_places):
            found = drawn[bands == band][: len(places)]
            points[places[: len(found)]], open_places[band] = found, places[len(found) :]
    return Samples(points, labels)


def swiss_roll(along: np.ndarray) -> Samples:
    """Two arms over two turns, with radii 0 → 1 and 0.2 → 1.2, at the shares `along` of their length."""
    directions = np.column_stack([np.cos(4 * np.pi * along), np.sin(4 * np.pi * along)])
    points = np.vstack([(along + gap)[:, None] * directions for gap in (0, 0.2)])
    return Samples(points, np.repeat([0, 1], len(along)))


def cubic_spiral(times: np.ndarray) -> np.ndarray:
    """u′ = Aᵀu³ from u(0) = (2, 0), at `times` from 0: (len(times), 2)."""
    from scipy.integrate import solve_ivp

    exact = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-12}
    return solve_ivp(lambda t, u: u**3 @ CUBIC_MATRIX, (0, times[-1]), [2.0, 0.0], t_eval=times, **exact).y.T


def gaussians(count: int, rng: np.random.Generator) -> np.ndarray:
    """Eight normal densities on a ring."""
    angles = rng.integers(8, size=count) * np.pi / 4
    return (4 * np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.5, (count, 2))) / 1.414


def roll(count: int, rng: np.random.Generator) -> np.ndarray:
    """One and a half turns of a blurred spiral."""
    along = rng.uniform(1.5 * np.pi, 4.5 * np.pi, (count, 1))
    return (along * np.hstack([np.cos(along), np.sin(along)]) + rng.normal(size=(count, 2))) / 5


def checkerboard(count: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform on eight alternate squares of [−4, 4]²."""
    columns = rng.integers(4, size=count)
    rows = 2 * rng.integers(2, size=count) + columns % 2
    return 2 * (np.column_stack([columns, rows]) + rng.random((count, 2))) - 4
