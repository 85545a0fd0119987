"""Figures of the numerical method itself: its stability along the paths, and the sensitivity system."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from relode.figures.style import colour, legend, panels, plain

REGION = "#D9D9D9"


def stability_figure(
    times: np.ndarray,
    eigenvalues: np.ndarray,
    adjoint: np.ndarray,
    plane: np.ndarray,
    gain: np.ndarray,
    method: str,
) -> Figure:
    """The arrays are those of `relode.ode.derivatives.stability.Stability`, in its order."""
    figure, (spectrum, sizes) = panels(1, 2, size=(5.4, 4.4))
    when = np.broadcast_to(times[:-1, :, None], eigenvalues.shape)
    near, far = np.abs(eigenvalues).max(), np.abs(plane[gain <= 1 + 1e-9]).max()
    views = [(spectrum, 1.15 * max(near, far))]
    if 0 < near < far / 5:
        views.append((spectrum.inset_axes((0.62, 0.6, 0.37, 0.37), xticks=[]), 1.15 * near))
        views[1][0].tick_params(labelsize=7)
        views[1][0].set_xlabel("enlarged", fontsize=8)
    for axes, reach in views:
        _region(axes, plane, gain, f"stability region of {plain(method)}")
        dots = axes.scatter(eigenvalues.real, eigenvalues.imag, c=when, s=6, linewidths=0, zorder=3)
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    figure.colorbar(dots, ax=spectrum, label="time t")
    spectrum.set(xlabel="Re hλ", ylabel="Im hλ", title="Eigenvalues of h·∂f/∂y along the paths")
    lines = sizes.semilogy(times, np.maximum(adjoint, 1e-300), color=colour(0), alpha=0.6, linewidth=1.2)
    lines[0].set_label("adjoint of one path")
    sizes.axhline(1, color="black", linewidth=0.6, linestyle=":")
    low, high = sizes.get_ylim()
    sizes.set(ylim=(max(min(low, 0.09), 1e-20), max(high, 11)), xlabel="time t", ylabel="‖z(t)‖ / ‖z(T)‖")
    sizes.set_title("Size of the gradient that reaches each time")
    legend(figure)
    return figure


def _region(axes: Any, plane: np.ndarray, gain: np.ndarray, label: str) -> None:
    if gain.min() < 0.9:
        axes.contourf(plane.real, plane.imag, gain, levels=[0, 1], colors=[REGION])
        axes.contour(plane.real, plane.imag, gain, levels=[1], colors="grey", linewidths=0.8)
        axes.fill([], [], color=REGION, label=label)
    else:  # a symplectic method is stable on a segment only
        segment = plane[gain <= 1 + 1e-9]
        axes.plot(segment.real, segment.imag, color=REGION, linewidth=9, solid_capstyle="butt", label=label)
    axes.axhline(0, color="black", linewidth=0.4)
    axes.axvline(0, color="black", linewidth=0.4)


def pattern_figure(matrix: np.ndarray, right_side: np.ndarray) -> Figure:
    """The non-zero entries of the sensitivity equations, `matrix` @ S = `right_side`."""
    figure, (left, right) = panels(1, 2, size=(4.8, 4.8))
    matrix, right_side = np.asarray(matrix), np.asarray(right_side)
    kinds = np.where(np.eye(len(matrix), dtype=bool), 1, 2 * (matrix != 0))
    _pattern(left, kinds, [("identity", colour(6)), ("−Tⱼ = −∂yⱼ₊₁/∂yⱼ", colour(0))])
    _pattern(right, right_side != 0, [("Rⱼ = ∂yⱼ₊₁/∂θ, and the identity for y₀", colour(1))])
    left.set(title="The block bidiagonal matrix", xlabel="entry of (y₀, y₁, …)", ylabel="equation")
    right.set(title="The right-hand side", xlabel="entry of (θ, y₀)", ylabel="equation")
    legend(figure)
    return figure


def _pattern(axes: Any, kinds: np.ndarray, entries: Sequence[tuple[str, str]]) -> None:
    shades = ListedColormap(["white", *(shade for _, shade in entries)])
    axes.imshow(kinds, cmap=shades, vmin=0, vmax=len(entries), aspect="auto", interpolation_stage="rgba")
    for label, shade in entries:
        axes.fill([], [], color=shade, label=label)
