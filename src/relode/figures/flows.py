"""How a ResNet moves points of the plane until a linear map separates their classes."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from relode.figures.style import MARKERS, colour, legend, panels


class Regions(NamedTuple):
    """The predicted `classes` on a grid with y in its rows, which covers (left, right, bottom, top)."""

    classes: np.ndarray
    extent: tuple[float, ...]


def _scatter(axes: Any, points: np.ndarray, labels: np.ndarray, classes: list[str], size: float = 7) -> None:
    for index, name in enumerate(classes):
        style = {"color": colour(index), "markersize": size**0.5, "markeredgewidth": 0}
        axes.plot(*points[labels == index].T, MARKERS[index], label=name, **style)


def finished(figure: Figure, classes: list[str]) -> Figure:
    legend(figure, max(len(classes), 3))
    for handle in figure.legends[0].legend_handles:
        if hasattr(handle, "set_markersize"):
            handle.set_markersize(7)  # type: ignore[union-attr]
    return figure


def features(points: np.ndarray, labels: np.ndarray, classes: list[str]) -> Figure:
    figure, (axes,) = panels(size=(5.6, 4.4))
    _scatter(axes, points, labels, classes)
    axes.set(xlabel="x", ylabel="y", title="Input features")
    return finished(figure, classes)


def draw_regions(
    axes: Any, regions: Regions, points: np.ndarray, labels: np.ndarray, classes: list[str], size: float = 7
) -> None:
    palette = ListedColormap([colour(index) for index in range(len(classes))])
    shades = {"vmin": -0.5, "vmax": len(classes) - 0.5, "alpha": 0.25}
    axes.imshow(regions.classes, palette, extent=regions.extent, origin="lower", aspect="auto", **shades)
    _scatter(axes, points, labels, classes, size)
    axes.set(xlabel="x", ylabel="y")


def decision_regions(regions: Regions, points: np.ndarray, labels: np.ndarray, classes: list[str]) -> Figure:
    figure, (axes,) = panels(size=(5.6, 4.4))
    draw_regions(axes, regions, points, labels, classes)
    axes.set_title("Decision regions and training points")
    return finished(figure, classes)


def _view(states: np.ndarray, title: str) -> tuple[Figure, Any, Callable[[np.ndarray], np.ndarray]]:
    """Axes for states of width 2 or 3, and for any other a projection onto two principal components."""
    width = states.shape[-1]
    figure, (axes,) = panels(size=(5.6, 5.0), subplot_kw={"projection": "3d"} if width == 3 else {})
    axes.set_title(title)
    if width in (2, 3):
        axes.set(**{f"{axis}label": f"$Y_{index + 1}$" for index, axis in enumerate("xyz"[:width])})
        if width == 3:
            axes.set_box_aspect(None, zoom=0.88)
        return figure, axes, lambda values: values
    flat = states.reshape(-1, width)
    directions = np.pad(np.linalg.svd(flat - flat.mean(0), full_matrices=False)[2], ((0, 1), (0, 0)))[:2]
    axes.set(xlabel="first principal component", ylabel="second principal component")
    return figure, axes, lambda values: values @ directions.T


def transformed(
    states: np.ndarray, labels: np.ndarray, classes: list[str], weight: np.ndarray, bias: np.ndarray
) -> Figure:
    """Y(T), and for two classes where the read-out `weight`·Y + `bias` changes its mind."""
    title, width = "Transformed features Y(T)", states.shape[1]
    normal, offset = weight[1] - weight[0], bias[1] - bias[0]
    is_split = len(classes) == 2 and bool(normal.any())
    figure, axes, project = _view(states, title)
    points = project(states)
    if is_split and width not in (2, 3):
        # Seen along the plane, which then is a line.
        normal, offset = normal / np.linalg.norm(normal), offset / np.linalg.norm(normal)
        rest = states - np.outer(states @ normal, normal)
        along = rest @ np.linalg.svd(rest - rest.mean(0), full_matrices=False)[2][0]
        points, normal, offset = np.column_stack([states @ normal + offset, along]), np.array([1.0, 0.0]), 0.0
        axes.set(xlabel="distance from the separating plane", ylabel="widest direction within the plane")
    _scatter(axes, points, labels, classes)
    if is_split and len(corners := _section(points, normal, offset)) >= points.shape[1]:
        if points.shape[1] == 2:
            axes.plot(*corners.T, "k--", label="separating plane")
        else:
            from mpl_toolkits.mplot3d.art3d import Poly3DCollection

            axes.add_collection3d(
                Poly3DCollection([corners], color="grey", alpha=0.35, label="separating plane")
            )
            # Looking almost along the plane shows the classes on its two sides.
            tilted = normal * np.ptp(points, axis=0)
            axes.view_init(elev=12, azim=np.degrees(np.arctan2(tilted[1], tilted[0])) + 85)
    return finished(figure, classes)


def _section(points: np.ndarray, normal: np.ndarray, offset: float) -> np.ndarray:
    """The corners, in order, of the plane's section through the box around the points."""
    box, found = np.array([points.min(0), points.max(0)]).T, []
    for axis in np.flatnonzero(normal):
        for others in product(*np.delete(box, axis, 0)):
            value = -(offset + np.delete(normal, axis) @ others) / normal[axis]
            if box[axis, 0] <= value <= box[axis, 1]:
                found.append(np.insert(others, axis, value))
    if not found:
        return np.empty((0, len(box)))
    corners = np.array(found)
    seen = np.delete(corners - corners.mean(0), np.abs(normal).argmax(), 1)
    return corners[np.argsort(np.arctan2(seen[:, -1], seen[:, 0]))]


def paths(states: np.ndarray, labels: np.ndarray, classes: list[str]) -> Figure:
    """`states` has the shape (times, samples, width)."""
    figure, axes, project = _view(states, "Paths from Y(0) (hollow) to Y(T)")
    points = project(states[np.unique(np.linspace(0, len(states) - 1, 129).astype(int))])
    for index in range(len(classes)):
        own = points[:, labels == index]
        broken = (
            np.concatenate([own, np.full_like(own[:1], np.nan)]).swapaxes(0, 1).reshape(-1, own.shape[-1])
        )
        axes.plot(*broken.T, color=colour(index), linewidth=0.6, alpha=0.5)
        axes.plot(
            *own[0].T,
            MARKERS[index],
            color=colour(index),
            markersize=3,
            fillstyle="none",
            markeredgewidth=0.6,
        )
    _scatter(axes, points[-1], labels, classes, 20)
    return finished(figure, classes)
