"""A sweep's settings side by side: their scores, and their learning curves over seeds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter

from relode.figures.style import COLOURS, colour, legend, plain

WIDTH = 10.5  # inches
LINES = ("-", "--", ":")
GRID_POINTS = 300
LEGEND_POINTS = 10  # the size of its letters
ENTRY_MARGIN = 5 * LEGEND_POINTS  # the points that an entry's line and gaps take beside its text
LOG_RANGE = 30  # Positive values that span more than this factor get a logarithmic axis.
AXES = {"steps": "steps", "seconds": "seconds of training", "evaluations": "evaluations of the field"}

# One seed's curve: its "values", and where they lie on each of the `AXES`.
Curve = dict[str, np.ndarray]


class Scores(NamedTuple):
    """Of one task: for each metric, the values of each setting's seeds."""

    title: str
    settings: list[str]
    metrics: dict[str, list[list[float]]]


class Curves(NamedTuple):
    """Of one task: for each metric, the curves of each setting's seeds."""

    title: str
    settings: list[str]
    metrics: dict[str, list[list[Curve]]]


def scores(tasks: Sequence[Scores]) -> Figure:
    """A line for each setting, and a panel for each metric."""
    figure, parts = _stacked([1.4 + 0.3 * len(task.settings) for task in tasks])
    for part, task in zip(parts, tasks, strict=True):
        axes = part.subplots(1, len(task.metrics), sharey=True, squeeze=False)[0]
        for panel, (metric, settings) in zip(axes, task.metrics.items(), strict=True):
            values = [value for seeds in settings for value in seeds]
            lines = [line for line, seeds in enumerate(settings) for _ in seeds]
            means = [np.mean(seeds) if seeds else np.nan for seeds in settings]
            panel.plot(values, lines, "o", color=colour(0), alpha=0.6, label="one run")
            panel.plot(means, range(len(means)), "|", color=colour(1), ms=14, mew=2, label="mean over seeds")
            if _spans_decades(np.array(values)):
                panel.set_xscale("log")
            else:
                panel.locator_params(axis="x", nbins=3)
                if max(values, default=0) >= 1000:
                    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
            panel.set_xlabel(plain(metric))
            panel.grid(alpha=0.3)
        axes[0].set_yticks(range(len(task.settings)), [plain(setting) for setting in task.settings])
        axes[0].set_ylim(len(task.settings) - 0.5, -0.5)
        part.suptitle(plain(task.title), size=10)
    legend(figure)
    return figure


def learning_curves(tasks: Sequence[Curves]) -> Figure:
    """A row of panels for each metric: the mean over seeds as a line, and their range as a band."""
    lines = [math.ceil(len(task.settings) / _legend_columns(task.settings)) for task in tasks]
    heights = [0.6 + 2.6 * len(task.metrics) + 0.22 * count for task, count in zip(tasks, lines, strict=True)]
    figure, parts = _stacked(heights)
    for part, task in zip(parts, tasks, strict=True):
        every = [curve for settings in task.metrics.values() for seeds in settings for curve in seeds]
        names = [name for name in AXES if name != "evaluations" or any(curve[name].any() for curve in every)]
        grid = part.subplots(len(task.metrics), len(names), sharex="col", sharey="row", squeeze=False)
        handles = {}
        for panels, (metric, settings) in zip(grid, task.metrics.items(), strict=True):
            for panel, name in zip(panels, names, strict=True):
                for index, seeds in enumerate(settings):
                    if seeds:
                        handles[index] = _draw_band(panel, seeds, name, index)
                panel.grid(alpha=0.3)
                panel.locator_params(axis="x", nbins=5)
            panels[0].set_ylabel(plain(metric))
            if _spans_decades(np.concatenate([curve["values"] for seeds in settings for curve in seeds])):
                panels[0].set_yscale("log")
        for panel, name in zip(grid[-1], names, strict=True):
            panel.set_xlabel(AXES[name])
            panel.ticklabel_format(axis="x", scilimits=(-3, 4), useMathText=True)
        labels = [plain(task.settings[index]) for index in handles]
        part.legend(
            handles.values(),
            labels,
            loc="outside lower center",
            ncols=_legend_columns(task.settings),
            fontsize=LEGEND_POINTS,
            frameon=False,
        )
        part.suptitle(plain(task.title), size=10)
    return figure


def over_seeds(curves: Sequence[Curve], axis: str) -> tuple[np.ndarray, np.ndarray]:
    """Places on the axis, and each curve's values there. One that has ended keeps its last value."""
    first = max(curve[axis][0] for curve in curves)
    places = np.unique(np.concatenate([curve[axis] for curve in curves]))
    places = places[places >= first]
    if len(places) > GRID_POINTS:
        places = places[np.linspace(0, len(places) - 1, GRID_POINTS).round().astype(int)]
    return places, np.array([np.interp(places, curve[axis], curve["values"]) for curve in curves])


def _legend_columns(labels: Sequence[str]) -> int:
    """As many as the figure's width holds."""
    font = FontProperties(size=LEGEND_POINTS)
    widest = max(text_to_path.get_text_width_height_descent(label, font, ismath=False)[0] for label in labels)
    return max(int(72 * WIDTH // (widest + ENTRY_MARGIN)), 1)


def _draw_band(panel: Any, curves: Sequence[Curve], axis: str, index: int) -> Any:
    places, values = over_seeds(curves, axis)
    style = {"color": colour(index), "ls": LINES[index // len(COLOURS) % len(LINES)]}
    (line,) = panel.plot(places, values.mean(0), lw=1.4, marker="o" if len(places) == 1 else "", **style)
    if len(curves) > 1:
        panel.fill_between(places, values.min(0), values.max(0), color=colour(index), alpha=0.2, lw=0)
    return line


def _spans_decades(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)]
    return len(values) > 0 and 0 < LOG_RANGE * values.min() < values.max()


def _stacked(heights: list[float]) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(WIDTH, sum(heights)), dpi=120, layout="constrained")
    return figure, list(figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False).flat)
