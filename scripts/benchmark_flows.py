"""Measure the flows against the true densities, with default settings, and print Markdown tables.

Takes about 25 minutes on two cores. Name parts to run only those: densities, tables.
"""

from statistics import median

import numpy as np
from harness import SCRATCH, command, run_parts, show
from scipy import stats
from scipy.special import logsumexp

import relode
from relode.data import generated

SEEDS, NEW_POINTS = range(3), 10_000
HEADERS = ["Data", "NLL above the truth's", "Worst seed", "A Gaussian's", "Seconds in training"]
ARC_SCALES = np.array([1e3, 1e-2])


def blurred(points, centres, deviation):
    """The log density of equal normal densities at the centres."""
    squares = np.square(points[:, None] - centres).sum(-1) / deviation**2
    return logsumexp(-squares / 2, 1) - np.log(len(centres) * 2 * np.pi * deviation**2)


def ring(angles):
    return np.column_stack([np.cos(angles), np.sin(angles)])


def gaussians(count, rng):
    points = generated.gaussians(count, rng)
    return points, blurred(points, 4 * ring(np.arange(8) * np.pi / 4) / 1.414, 0.5 / 1.414)


def roll(count, rng):
    points, along = generated.roll(count, rng), np.pi * (1.5 + 3 * (np.arange(1000) + 0.5) / 1000)
    return points, blurred(points, along[:, None] * ring(along) / 5, 0.2)


def checkerboard(count, rng):
    return generated.checkerboard(count, rng), np.full(count, -np.log(32))


def arc(count, rng):
    points = ring(rng.uniform(0, np.pi, count)) + rng.normal(0, 0.1, (count, 2))
    truth = blurred(points, ring(np.pi * (np.arange(500) + 0.5) / 500), 0.1)
    return ARC_SCALES * (points + 50), truth - np.log(ARC_SCALES).sum()


def tails(count, rng):
    """Lognormal, Student's t with two degrees of freedom, and exponential."""
    laws = [stats.lognorm(1.5), stats.t(2), stats.expon()]
    columns = [law.rvs(count, random_state=rng) for law in laws]
    return np.column_stack(columns), sum(law.logpdf(x) for law, x in zip(laws, columns, strict=True))


def chain(count, rng, columns=24):
    """Each column is a bent function of the one before, plus noise."""
    noise = rng.normal(0, 0.5, (count, columns))
    points = noise.copy()
    for column in range(1, columns):
        points[:, column] += np.cos(2 * points[:, column - 1])
    return points, stats.norm(0, 0.5).logpdf(noise).sum(1)


def measured(draw, rows, seed, *overrides):
    """The NLL above the truth's on new points, the same of a Gaussian, and the seconds. Without `rows`, built in."""
    rng, data = np.random.default_rng(100 + seed), [f"data={draw.__name__}"]
    training = draw(rows or NEW_POINTS, rng)[0]
    if rows:
        header = ",".join(f"c{index}" for index in range(training.shape[1]))
        np.savetxt(SCRATCH / "points.csv", training, delimiter=",", header=header, comments="")
        data = ["model=flow", "data=table", f"data.path={SCRATCH / 'points.csv'}"]
    run, (points, truth) = command(*data, f"seed={seed}", *overrides), draw(NEW_POINTS, rng)
    deviation = training.std(0)
    gaussian = stats.multivariate_normal(training.mean(0) / deviation, np.corrcoef(training.T))
    plain = gaussian.logpdf(points / deviation) - np.log(deviation).sum()
    found = relode.load(run["folder"]).log_prob(points).numpy()
    return (truth - found).mean(), (truth - plain).mean(), run["fit_seconds"]


def row(name, draw, rows=None, overrides=()):
    flow, gaussian, seconds = zip(*(measured(draw, rows, seed, *overrides) for seed in SEEDS), strict=True)
    return [
        name,
        f"{median(flow):.4f}",
        f"{max(flow):.4f}",
        f"{median(gaussian):.2f}",
        f"{median(seconds):.0f}",
    ]


def densities():
    show("Generated", HEADERS, [row(draw.__name__, draw) for draw in (gaussians, roll, checkerboard)])


def tables():
    rows = [
        row("4,000 rows on a noisy arc, in scales 1e5 apart", arc, 4000),
        row("300 such rows", arc, 300),
        row("4,000 rows of three skewed or heavy-tailed columns", tails, 4000),
        row("20,000 rows of 24 columns in a nonlinear chain", chain, 20_000),
    ]
    show("Tables", HEADERS, rows)


if __name__ == "__main__":
    run_parts(densities, tables)
