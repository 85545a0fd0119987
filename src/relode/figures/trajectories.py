"""A fitted ODE against its data. States have the shape (times, components)."""

import numpy as np
from matplotlib.figure import Figure

from relode.figures.style import colour, legend, panels


def over_time(times: np.ndarray, observed: np.ndarray, fitted: np.ndarray, names: list[str]) -> Figure:
    figure, (axes,) = panels(size=(6.4, 4.2))
    for index, name in enumerate(names):
        axes.plot(
            times, observed[:, index], "o", color=colour(index), fillstyle="none", label=f"{name}, data"
        )
        axes.plot(times, fitted[:, index], color=colour(index), label=f"{name}, model")
    axes.set(xlabel="time t", ylabel="state")
    legend(figure)
    return figure


def phase_portrait(observed: np.ndarray, fitted: np.ndarray, names: list[str]) -> Figure:
    figure, (axes,) = panels(size=(4.8, 4.8))
    axes.plot(*observed.T, "o", color="black", fillstyle="none", label="data")
    axes.plot(*fitted.T, color=colour(0), label="model")
    axes.plot(*observed[0], "*", color=colour(1), markersize=12, label="start")
    axes.set(xlabel=names[0], ylabel=names[1], aspect="equal")
    legend(figure)
    return figure
