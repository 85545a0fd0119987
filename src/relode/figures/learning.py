"""Figures for any classifier, regressor or segmenter."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from relode.figures.style import colour, legend, panels, plain

MOST_NAMED = 30
MOST_CURVES = 64


def _short(name: str) -> str:
    return plain(name if len(name) <= 24 else name[:23] + "…")


def confusion_matrix(counts: np.ndarray, classes: list[str], part: str) -> Figure:
    """`counts` has the true classes in its rows."""
    side = min(3.6 + 0.25 * len(classes), 9)
    figure, (axes,) = panels(size=(side + 1, side))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure.colorbar(axes.imshow(shares, "Blues", vmin=0, vmax=1), label="share of the true class")
    axes.set(xlabel="predicted class", ylabel="true class", title=f"Confusion on the {part} data")
    if len(classes) <= MOST_NAMED:
        names = [_short(name) for name in classes]
        slanted = {"rotation": 45, "ha": "right"} if max(map(len, names)) * len(names) > 30 else {}
        axes.set_xticks(range(len(names)), names, **slanted)
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(counts):
            shade = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], color=shade, ha="center", va="center", fontsize=9)
    return figure


def predicted_against_true(true: np.ndarray, predicted: np.ndarray, names: list[str], part: str) -> Figure:
    """One panel for each of the first six targets."""
    shown, every = names[:6], max(len(true) // 4000, 1)
    figure, grid = panels(-(-len(shown) // 3), min(len(shown), 3), size=(4.6, 4.6))
    for index, (name, axes) in enumerate(zip(shown, grid, strict=False)):
        axes.plot(
            true[::every, index],
            predicted[::every, index],
            ".",
            color=colour(0),
            alpha=0.6,
            label=f"{part} data",
        )
        axes.axline((true[0, index],) * 2, slope=1, color="black", linewidth=0.8, label="no error")
        axes.set(xlabel=f"true {_short(name)}", ylabel=f"predicted {_short(name)}")
    for axes in grid[len(shown) :]:
        axes.set_visible(False)
    legend(figure)
    return figure


def masks(pixels: np.ndarray, truth: np.ndarray, predicted: np.ndarray, classes: list[str]) -> Figure:
    """Each picture above its true and its predicted mask."""
    figure, grid = panels(3, len(pixels), size=(max(1.5, 5 / len(pixels)), 1.65))
    shades = ["#EEEEEE", *map(colour, range(len(classes) - 1))]
    style = {
        "cmap": ListedColormap(shades),
        "vmin": -0.5,
        "vmax": len(classes) - 0.5,
        "interpolation": "nearest",
    }
    for index, picture in enumerate(pixels):
        picture = (picture - picture.min()) / (np.ptp(picture) or 1)
        top, middle, bottom = grid[index :: len(pixels)]
        top.imshow(picture[:3].transpose(1, 2, 0) if len(picture) in (3, 4) else picture[0], "grey")
        middle.imshow(truth[index], **style)
        bottom.imshow(predicted[index], **style)
    for axes in grid:
        axes.set(xticks=[], yticks=[])
    for axes, name in zip(grid[:: len(pixels)], ("image", "truth", "prediction"), strict=True):
        axes.set_ylabel(name)
    keys = [
        Patch(facecolor=shade, edgecolor="grey", label=_short(name))
        for name, shade in zip(classes[:9], shades, strict=False)
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=5, frameon=False)
    return figure


def controls(times: np.ndarray, curves: dict[str, np.ndarray]) -> Figure:
    """Each of `curves` holds a weight's entries over time: (len(times), entries)."""
    shown = list(curves.items())[:4]
    figure, grid = panels(1, len(shown), size=(4.2, 3.4))
    for (name, values), axes in zip(shown, grid, strict=True):
        axes.set_prop_cycle(color=[colour(index) for index in range(7)])
        axes.plot(times, values[:, :: -(-values.shape[1] // MOST_CURVES)], linewidth=1)
        axes.set(xlabel="time t", ylabel=f"entries of {name}(t)")
    figure.suptitle("The controls θ(t)")
    return figure
