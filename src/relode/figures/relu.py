"""ReLU nets of one variable: their curves, errors and activations."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from relode.figures.style import COLOURS, MARKERS, colour, legend, panels, plain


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


def takagi_family(points: np.ndarray, curves: dict[float, np.ndarray], terms: int) -> Figure:
    figure, (axes,) = panels(size=(7.2, 5.4))
    # Black is kept for the two guides.
    colours = [shade for shade in COLOURS if shade != "#000000"] + ["0.6"]
    for shade, (denominator, values) in zip(colours, curves.items(), strict=False):
        axes.plot(points, values, color=shade, linewidth=1.3, label=f"d = {denominator:g}")
    axes.plot([0, 0.5, 1], [0, 0.25, 0], "--", color="black", linewidth=1, label="first tent")
    axes.plot(points, points * (1 - points), ":", color="black", label="x(1 − x)")
    axes.set(
        xlabel="x",
        ylabel=r"$\frac{1}{4}\sum_k d^{-k}\,t_{k+1}(x)$",
        title=f"Nets of width 3 and depth {terms}",
    )
    legend(figure, 5)
    return figure


def parabolas(points: np.ndarray, curves: dict[str, tuple[np.ndarray, np.ndarray]], depth: int) -> Figure:
    """`curves` holds each function's values and its net's."""
    figure, grid = panels(2, len(curves), size=(5.0, 3.0), sharex=True, height_ratios=(2, 1))
    for upper, lower, (name, (exact, net)) in zip(grid, grid[len(curves) :], curves.items(), strict=False):
        upper.plot(points, exact, color="0.8", linewidth=5, label="function")
        upper.plot(points, net, color=colour(0), label=f"net of depth {depth}")
        upper.set(ylabel="value", title=name)
        lower.plot(points, net - exact, color=colour(0), linewidth=1)
        lower.set(xlabel="x", ylabel="error of the net")
        lower.ticklabel_format(axis="y", scilimits=(-2, 3))
    legend(figure)
    return figure


def error_by_depth(depths: np.ndarray, largest: np.ndarray, rms: np.ndarray, bounds: np.ndarray) -> Figure:
    figure, (axes,) = panels(size=(6.4, 4.4))
    factor = "" if 16 * bounds[0] == 1 else rf"{16 * bounds[0]:.3g} $\cdot$ "
    axes.semilogy(depths, bounds, color="black", linewidth=1, label=factor + "$4^{-(n+1)}$")
    axes.semilogy(depths, largest, "o", color=colour(0), fillstyle="none", label="largest error")
    axes.semilogy(depths, rms, "s", color=colour(1), markersize=3, label="RMS error")
    axes.set(xlabel="depth n", ylabel="error")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure)
    return figure


def trained_by_start(rows: list[dict[str, Any]], name: str) -> Figure:
    """A row has a net's start, depth, rmse and max_error. Each seed is a mark, and a line joins the medians."""
    figure, grid = panels(columns=2, size=(5.0, 4.2), sharey=True)
    depths, starts = (list(dict.fromkeys(row[key] for row in rows)) for key in ("depth", "start"))
    for axes, key, label in zip(grid, ("rmse", "max_error"), ("RMS error", "largest error"), strict=True):
        for index, start in enumerate(starts):
            found = [[row[key] for row in rows if (row["start"], row["depth"]) == (start, n)] for n in depths]
            if start == "hand-set":
                axes.plot(depths, found, "_--", color="black", label=start)
                continue
            places, shade = np.add(depths, 0.08 * (index - len(starts) / 2)), colour(index - 1)
            marks = axes.plot(places, found, MARKERS[index - 1], color=shade, fillstyle="none")
            marks[0].set_label(f"{start} start")
            axes.plot(places, np.median(found, axis=1), color=shade, linewidth=1)
        axes.set(xlabel="depth", ylabel=label, xticks=depths, title=plain(name))
    if any(row["rmse"] for row in rows):
        grid[0].set_yscale("log")
    legend(figure)
    return figure
