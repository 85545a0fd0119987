"""Several classifiers of the same points, side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from relode.figures import flows
from relode.figures.style import MARKERS, colour, legend, panels


class Curve(NamedTuple):
    """The time and the loss before each step, and the steps at which a later level begins."""

    seconds: np.ndarray
    losses: np.ndarray
    levels: np.ndarray


def losses(curves: dict[str, Curve]) -> Figure:
    figure, (by_step, by_time) = panels(1, 2, size=(5.2, 4.2), sharey=True)
    for index, (name, (seconds, values, levels)) in enumerate(curves.items()):
        levels = levels[levels < len(values)]
        for axes, along in ((by_step, np.arange(len(values))), (by_time, seconds)):
            axes.semilogy(along, values, color=colour(index), label=name.replace("_", " "))
            if len(levels):
                axes.plot(along[levels], values[levels], "ko", fillstyle="none", label="a finer level begins")
    by_step.set(xlabel="iteration", ylabel="training loss")
    by_time.set(xlabel="training time (s)")
    legend(figure)
    return figure


def decision_regions(
    views: dict[str, dict[str, flows.Regions]], points: np.ndarray, labels: np.ndarray, classes: list[str]
) -> Figure:
    """A column for each classifier, and a row for each of its views."""
    rows = max(map(len, views.values()))
    figure, grid = panels(rows, len(views), size=(3.9, 3.3), sharex=True, sharey=True)
    for column, (name, own) in enumerate(views.items()):
        for axes, (view, regions) in zip(grid[column :: len(views)], own.items(), strict=False):
            flows.draw_regions(axes, regions, points, labels, classes, size=3)
            axes.set_title(f"{name.replace('_', ' ')}, {view}", fontsize=10)
    for axes in grid:
        axes.set_visible(bool(axes.images))
    return flows.finished(figure, classes)


def accuracy_by_steps(steps: Sequence[int], accuracies: dict[str, list[float]]) -> Figure:
    figure, (axes,) = panels(size=(6.0, 4.2))
    for index, (name, values) in enumerate(accuracies.items()):
        axes.semilogx(steps, values, marker=MARKERS[index], color=colour(index), label=name)
    axes.set(xlabel="Euler steps after training", ylabel="validation accuracy")
    axes.set_xticks(steps, map(str, steps))
    axes.set_xticks([], minor=True)
    legend(figure)
    return figure
