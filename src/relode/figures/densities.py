"""A flow's density, samples and paths. More than two columns are drawn in pairs."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from relode.figures.style import MARKERS, colour, legend, panels, plain

DRAWN_POINTS, SAMPLED_POINTS, DRAWN_PATHS, PATH_TIMES = 3000, 20_000, 150, 21
GRID, BINS = 120, 50
MOST_COLUMNS = 4  # whose six pairs fill a page
# A view holds all but this share of the data at each end, and this share of its width as a margin.
TAIL, MARGIN = 0.002, 0.08
WIDEST_LINEAR = 20.0  # nats. A flow that cheats can be off by so many that a linear axis shows nothing else.


def density(
    columns: Sequence[str],
    data: np.ndarray,
    samples: np.ndarray,
    log_prob: Callable[[np.ndarray], np.ndarray],
) -> Figure:
    """Exact for one or two columns. A pair's density among more is an integral, for which the samples stand."""
    views = _views(data)
    if len(columns) == 1:
        figure, (axes,) = panels()
        grid = np.linspace(views[0, 0], views[0, 1], 4 * GRID)
        axes.hist(data[:, 0], BINS, range=views[0], density=True, color="0.8", label="data")
        axes.plot(grid, np.exp(log_prob(grid[:, None])), color=colour(0), label="flow")
        axes.set(xlabel=plain(columns[0]), ylabel="density")
        legend(figure)
        return figure
    figure, each = _pair_panels(columns)
    for axes, pair in each:
        across, up = views[list(pair)]
        if len(columns) == 2:
            grid = np.stack(np.meshgrid(*(np.linspace(low, high, GRID) for low, high in (across, up))), -1)
            values = np.exp(log_prob(grid.reshape(-1, 2))).reshape(GRID, GRID)
        else:
            values = np.histogramdd(samples[:, pair], BINS, range=[across, up], density=True)[0].T
        image = axes.imshow(values, extent=(*across, *up), origin="lower", aspect="auto", vmin=0)
        figure.colorbar(image, ax=axes, label="density")
    figure.suptitle(
        "The flow's density" if len(columns) == 2 else f"The density of pairs{_of(columns)}, from samples"
    )
    return figure


def samples_beside_data(columns: Sequence[str], data: np.ndarray, samples: np.ndarray) -> Figure:
    views, parts = _views(data), {"data": data, "samples of the flow": samples[: len(data)]}
    pairs = _pairs(columns)
    size = (4.4, 4.0) if len(pairs) < 2 else (3.0, 2.8)
    shape = (1, 2) if len(pairs) < 2 else (2, len(pairs))
    figure, grid = panels(*shape, size=size)
    for row, (name, points) in enumerate(parts.items()):
        if not pairs:
            grid[row].hist(points[:, 0], BINS, range=views[0], density=True, color=colour(row))
            grid[row].set(xlabel=plain(columns[0]), ylabel="density", title=name)
        for axes, pair in zip(grid[row * len(pairs) :], pairs, strict=False):
            axes.plot(*points[:, pair].T, ".", color=colour(row), markersize=2.5, markeredgewidth=0)
            axes.set(xlim=views[pair[0]], ylim=views[pair[1]], title=name, **_labels(columns, pair))
    return figure


def paths(columns: Sequence[str], states: np.ndarray) -> Figure:
    """`states` are whitened, with the shape (times, points, columns)."""
    names = [f"{name}, whitened" for name in columns]
    if len(columns) == 1:
        times = np.broadcast_to(np.linspace(0, 1, len(states))[:, None, None], states.shape)
        names, states = ["t", *names], np.concatenate([times, states], -1)
    figure, each = _pair_panels(names)
    for axes, pair in each:
        across, up = np.moveaxis(states[..., pair], -1, 0)
        axes.plot(across, up, color="0.6", linewidth=0.5)
        axes.plot(across[0], up[0], "o", color=colour(0), markersize=3, label="data, at t = 0")
        axes.plot(across[-1], up[-1], "s", color=colour(1), markersize=3, label="standard normal, at t = 1")
    figure.suptitle(f"The paths{_of(columns)}")
    legend(figure)
    return figure


def nll_by_seconds(curves: dict[str, list[list[float]]]) -> Figure:
    """The last curve has a panel of its own, since too few steps can make it many times worse."""
    figure, (sound, coarse) = panels(1, 2, size=(5.2, 4.2))
    for index, (title, points) in enumerate(curves.items()):
        axes = coarse if index == len(curves) - 1 else sound
        axes.plot(*np.reshape(points, (-1, 2)).T, marker=MARKERS[index], color=colour(index), label=title)
        axes.set(xlabel="training time (s)", ylabel="validation NLL by a fine solver (nats)")
    legend(figure, 3)
    return figure


def by_steps(steps: Sequence[int], trials: dict[str, list[tuple[float, float]]]) -> Figure:
    """Each flow's NLL and inverse error when it is solved with those numbers of steps."""
    figure, (by_nll, by_error) = panels(1, 2, size=(5.2, 4.2))
    for index, (title, found) in enumerate(trials.items()):
        for axes, values in zip((by_nll, by_error), zip(*found, strict=True), strict=True):
            style = {
                "marker": MARKERS[index],
                "markersize": 5 + 3 * (index % 2),
                "fillstyle": "none" if index % 2 else "full",
            }
            axes.plot(
                steps,
                values,
                "--" if index % 2 else "-",
                color=colour(index),
                label=f"trained by {title}",
                **style,
            )
    by_nll.set(
        ylabel="apparent NLL (nats)",
        yscale="symlog" if np.ptp(by_nll.get_ylim()) > WIDEST_LINEAR else "linear",
    )
    by_error.set(ylabel="error of solving forward and back", yscale="log")
    for axes in (by_nll, by_error):
        axes.set(xlabel="steps of RK4 after training", xscale="log")
        axes.set_xticks(steps, map(str, steps))
        axes.set_xticks([], minor=True)
    legend(figure, 3)
    return figure


def _views(data: np.ndarray) -> np.ndarray:
    """The limits of each column's axis: (columns, 2)."""
    low, high = np.quantile(data, [TAIL, 1 - TAIL], axis=0)
    return np.column_stack([low - MARGIN * (high - low), high + MARGIN * (high - low)])


def _pairs(columns: Sequence[str]) -> list[tuple[int, int]]:
    return list(combinations(range(min(len(columns), MOST_COLUMNS)), 2))


def _pair_panels(columns: Sequence[str]) -> tuple[Figure, list[tuple[Any, tuple[int, int]]]]:
    pairs = _pairs(columns)
    size = (5.6, 4.8) if len(pairs) == 1 else (4.2, 3.5)
    figure, grid = panels(-(-len(pairs) // 3), min(len(pairs), 3), size=size)
    for axes, pair in zip(grid, pairs, strict=True):
        axes.set(**_labels(columns, pair))
    return figure, list(zip(grid, pairs, strict=True))


def _labels(columns: Sequence[str], pair: tuple[int, int]) -> dict[str, str]:
    return {"xlabel": plain(columns[pair[0]]), "ylabel": plain(columns[pair[1]])}


def _of(columns: Sequence[str]) -> str:
    return f" of the first {MOST_COLUMNS} of {len(columns)} columns" if len(columns) > MOST_COLUMNS else ""
