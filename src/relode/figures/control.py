"""A controlled plant's states and controls over time, and its paths in the plane."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from relode.figures.style import colour, legend, panels, plain

MOST_STATES, MOST_CONTROLS, MOST_PLANES = 12, 6, 6
# A view holds the central path, and the others up to this many times its range away. A runaway would flatten it.
WIDEST_VIEW = 20.0


class Signals(NamedTuple):
    """The values have the shape (times, starts, columns). The first start is the central one."""

    times: np.ndarray
    states: Sequence[str]
    state_values: np.ndarray
    controls: Sequence[str]
    control_values: np.ndarray


def over_time(signals: Signals, low: Sequence[float], high: Sequence[float]) -> Figure:
    """`low` and `high` are the controls' bounds."""
    states, controls = signals.states[:MOST_STATES], signals.controls[:MOST_CONTROLS]
    count = len(states) + len(controls)
    columns = min(count, 4 if count % 4 == 0 or count > 9 else 3)
    figure, grid = panels(math.ceil(count / columns), columns, size=(3.7, 2.9))
    values = np.concatenate(
        [signals.state_values[..., : len(states)], signals.control_values[..., : len(controls)]], -1
    )
    for index, (axes, name) in enumerate(zip(grid, (*states, *controls), strict=False)):
        is_control = index >= len(states)
        _lines(axes, signals.times[:, None], values[..., index])
        axes.set(xlabel="t", ylabel=f"{plain(name)}{', a control' if is_control else ''}")
        _limit(axes.set_ylim, values[..., index])
        if is_control:
            view = axes.get_ylim()
            for bound in filter(math.isfinite, (low[index - len(states)], high[index - len(states)])):
                axes.axhline(bound, color="k", linestyle=":", linewidth=1, label="bound")
            axes.set_ylim(view)
    for axes in grid[count:]:
        axes.set_visible(False)
    if count < len(signals.states) + len(signals.controls):
        figure.suptitle(f"The first {len(states)} states and {len(controls)} controls")
    legend(figure)
    return figure


def in_the_plane(signals: Signals) -> Figure:
    """The states in pairs, in the order of the text. The last of an odd number goes with the one before it."""
    count = len(signals.states)
    firsts = [min(first, count - 2) for first in range(0, count, 2)][:MOST_PLANES]
    figure, grid = panels(math.ceil(len(firsts) / 3), min(len(firsts), 3), size=(5.2, 4.6))
    for axes, first in zip(grid, firsts, strict=False):
        across, up = signals.state_values[..., first], signals.state_values[..., first + 1]
        _lines(axes, across, up)
        axes.plot(across[0], up[0], "o", color="k", fillstyle="none", markersize=4, label="start")
        axes.plot(across[-1], up[-1], "s", color="k", markersize=4, label="end")
        axes.set(xlabel=plain(signals.states[first]), ylabel=plain(signals.states[first + 1]))
        _limit(axes.set_xlim, across)
        _limit(axes.set_ylim, up)
    for axes in grid[len(firsts) :]:
        axes.set_visible(False)
    legend(figure)
    return figure


def _lines(axes: Any, across: np.ndarray, up: np.ndarray) -> None:
    across = np.broadcast_to(across, up.shape)
    if up.shape[1] > 1:
        axes.plot(across[:, 1:], up[:, 1:], color=colour(5), linewidth=0.7, alpha=0.7, label="new starts")
    axes.plot(across[:, 0], up[:, 0], color=colour(1), linewidth=2, label="central start")


def _limit(set_limits: Any, values: np.ndarray) -> None:
    low, high = (extreme(np.r_[values[:, 0], values[0]]) for extreme in (np.min, np.max))
    reach = WIDEST_VIEW * (high - low)
    if reach and (values.min() < low - reach or values.max() > high + reach):
        set_limits(low - (high - low), high + (high - low))
