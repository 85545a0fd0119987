"""ReLU nets of one variable: their curves, errors and activations."""

import numpy as np
from matplotlib.figure import Figure

from relode.figures.style import colour, legend, panels, plain


def curve(
    points: np.ndarray, values: np.ndarray, name: str, errors: dict[str, np.ndarray], bound: float | None
) -> Figure:
    """The target with the nets, and a panel for each net's error. Errors of like size share their scale."""
    figure, (left, *rest) = panels(columns=1 + len(errors), size=(4.6, 3.8))
    sizes = [np.abs(error).max() for error in errors.values()]
    left.plot(points, values, color="0.8", linewidth=5, label=plain(name))
    left.set(xlabel="x", ylabel="value")
    for index, (axes, (label, error)) in enumerate(zip(rest, errors.items(), strict=True)):
        left.plot(points, values + error, "--" if index else "-", color=colour(index), label=label)
        # Pieces finer than the points would be joined into a false pattern.
        is_resolved = np.abs(np.diff(error)).mean() < 0.1 * np.ptp(error)
        axes.plot(
            points, error, "-" if is_resolved else ".", color=colour(index), linewidth=1, markersize=1.5
        )
        axes.set(xlabel="x", ylabel=f"error of the {label}")
        axes.ticklabel_format(axis="y", scilimits=(-2, 3))
        if index and max(sizes) < 10 * min(sizes):
            axes.sharey(rest[0])
    for height in () if bound is None else (bound, -bound):
        rest[0].axhline(height, color="black", linestyle=":", label="error bound")
    legend(figure)
    return figure


def activations(points: np.ndarray, layers: np.ndarray) -> Figure:
    """`layers` has the shape (depth, points, units)."""
    rows = -(-len(layers) // 4)
    figure, grid = panels(rows, -(-len(layers) // rows), size=(3.4, 3.0))
    for depth, (axes, layer) in enumerate(zip(grid, layers, strict=False), 1):
        for unit, values in enumerate(layer.T):
            axes.plot(points, values, ("-", "--", "-.")[unit], color=colour(unit), label=f"unit {unit + 1}")
        axes.set(xlabel="x", ylabel="activation", title=f"layer {depth}")
    for axes in grid[len(layers) :]:
        axes.remove()
    legend(figure)
    return figure
