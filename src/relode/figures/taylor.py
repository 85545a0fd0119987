"""The Taylor test on log-log axes."""

import math

import numpy as np
from matplotlib.figure import Figure

from relode.figures.style import colour, legend, panels
from relode.optim.taylor import Taylor


def taylor_panels(tests: dict[str, Taylor]) -> Figure:
    """One panel for each test, under its title."""
    figure, grid = panels(1, len(tests), size=(4.2 if len(tests) > 1 else 6.4, 4.6), sharey=True)
    for axes, (title, test) in zip(grid, tests.items(), strict=True):
        steps, fitted = test.steps, test.fitted
        change, remainder = (np.where(x > 0, x, np.nan) for x in (test.change, test.remainder))
        axes.set(xscale="log", yscale="log", xlim=(steps[-1] / 2, 1), xlabel="step h")
        axes.plot(steps, change, "o-", color=colour(0), markersize=4, label="E₀ = |L(θ + hv) − L(θ)|")
        label = "E₁ = |L(θ + hv) − L(θ) − h·∇Lᵀv|"
        axes.plot(steps, remainder, "s-", color=colour(1), markersize=4, label=label)
        if len(fitted):
            ring = {"fillstyle": "none", "markersize": 10, "color": "black", "markeredgewidth": 0.7}
            axes.plot(steps[fitted], remainder[fitted], "o", label="order fitted here", **ring)
            near, last = steps[max(fitted[-1] - 9, 0) : fitted[-1] + 1], fitted[-1]
            for order, style in ((1, ":"), (2, "--")):
                guide = remainder[last] * (near / steps[last]) ** order / 5
                axes.plot(near, guide, style, color="grey", linewidth=1, label=f"slope {order}")
        if (remainder <= test.floor).any():
            axes.axhline(test.floor, color=colour(2), linewidth=1, label="round-off floor")
        axes.set_title(title if math.isnan(test.order) else f"{title}\norder {test.order:.2f}", fontsize=11)
    grid[0].set_ylabel("remainder")
    legend(figure, 3 if len(tests) == 1 else 6)
    return figure
