"""Published problems of parameter estimation, for the benchmark of typed equations and for its tests.

The data are read from the folder in RELODE_DATA. docs/benchmarks.md credits those who measured them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares


class Problem(NamedTuple):
    """`residuals(frame, values)` is the same model written for SciPy. `truth` is only where guesses are drawn around."""

    file: str
    text: str
    guess: dict[str, float]
    truth: list[float]
    keywords: dict[str, Any]
    residuals: Callable[[pd.DataFrame, np.ndarray], np.ndarray]
    per_record: bool = False

    def frame(self, folder: Path) -> pd.DataFrame:
        return pd.read_csv(folder / self.file, comment="#", skipinitialspace=True).rename(columns=str.strip)

    def equations(self, guess: Any = None) -> str:
        values = self.guess.values() if guess is None else guess
        lines = [
            f"{name} ~ {x} in [0, inf]" + " per record" * self.per_record
            for name, x in zip(self.guess, values, strict=True)
        ]
        return "\n".join([self.text, *lines])

    def by_scipy(self, frame: pd.DataFrame) -> tuple[float, np.ndarray, np.ndarray]:
        """One run from the guess: the sum of squares, the estimates and their standard errors."""
        parts = [own for _, own in frame.groupby(self.keywords["group"])] if self.per_record else [frame]
        first = [*self.guess.values(), *([frame.Hare[0], frame.Lynx[0]] if "Hare" in frame else [])]
        fits = [
            least_squares(lambda x, own=own: self.residuals(own, x), first, bounds=(0, np.inf), x_scale=first)
            for own in parts
        ]
        squares = 2 * sum(fit.cost for fit in fits)
        variances = [2 * fit.cost / (len(fit.fun) - len(first)) for fit in fits]
        errors = [
            np.sqrt(variance * np.linalg.inv(fit.jac.T @ fit.jac).diagonal())
            for variance, fit in zip(variances, fits, strict=True)
        ]
        return squares, np.array([fit.x for fit in fits]).T.reshape(-1), np.array(errors).T.reshape(-1)


def solved(slope: Callable[..., Any], start: Any, times: Any, origin: float = 0.0) -> np.ndarray:
    times = np.asarray(times, float)
    return solve_ivp(slope, (origin, times[-1]), start, t_eval=times, rtol=1e-8, atol=1e-10).y.T


def pinene(frame: pd.DataFrame, k: np.ndarray) -> np.ndarray:
    def slope(t: float, y: np.ndarray) -> list[float]:
        back = k[3] * y[2] - k[4] * y[4]
        return [-(k[0] + k[1]) * y[0], k[0] * y[0], k[1] * y[0] - k[2] * y[2] - back, k[2] * y[2], back]

    return (solved(slope, [100, 0, 0, 0, 0], frame.minutes) - frame.to_numpy()[:, 1:]).reshape(-1)


def gas_oil(frame: pd.DataFrame, k: np.ndarray) -> np.ndarray:
    found = solved(lambda t, y: [-(k[0] + k[2]) * y[0] ** 2, k[0] * y[0] ** 2 - k[1] * y[1]], [1, 0], frame.t)
    return (found - frame.to_numpy()[:, 1:]).reshape(-1)


def theophylline(frame: pd.DataFrame, k: np.ndarray) -> np.ndarray:
    def slope(t: float, y: np.ndarray) -> list[float]:
        return [-k[0] * y[0], k[0] * y[0] - k[1] * y[1]]

    parts = [own for _, own in frame.groupby("Subject")]
    return np.concatenate(
        [solved(slope, [own.Dose.iloc[0], 0], own.Time)[:, 1] / k[2] - own.conc for own in parts]
    )


def pelts(frame: pd.DataFrame, k: np.ndarray) -> np.ndarray:
    def slope(t: float, y: np.ndarray) -> list[float]:
        return [(k[0] - k[1] * y[1]) * y[0], (k[3] * y[0] - k[2]) * y[1]]

    return (solved(slope, k[4:], frame.Year, frame.Year[0]) - frame[["Hare", "Lynx"]].to_numpy()).reshape(-1)


PINENE = """pinene' = -(k1 + k2) * pinene
dipentene' = k1 * pinene
alloocimene' = k2 * pinene - (k3 + k4) * alloocimene + k5 * dimer
pyronene' = k3 * alloocimene
dimer' = k4 * alloocimene - k5 * dimer
pinene(0) = 100; dipentene(0) = 0; alloocimene(0) = 0; pyronene(0) = 0; dimer(0) = 0"""
GAS_OIL = "oil' = -(k1 + k3) * oil^2\ngasoline' = k1 * oil^2 - k2 * gasoline\noil(0) = 1\ngasoline(0) = 0"
DRUG = "gut' = -ka * gut\nblood' = ka * gut - ke * blood\nconc = blood / V\ngut(0) = Dose\nblood(0) = 0"
PELTS = "Hare' = (a - b * Lynx) * Hare\nLynx' = (d * Hare - c) * Lynx"
_DRUG = (
    "Theoph.csv",
    DRUG,
    {"ka": 1, "ke": 0.1, "V": 0.5},
    [1.5, 0.08, 0.48],
    {"time": "Time", "group": "Subject"},
)
PROBLEMS = {
    "α-pinene": Problem(
        *("alpha-pinene.csv", PINENE, {f"k{i}": 1e-4 for i in range(1, 6)}),
        *([5.9e-5, 3e-5, 2e-5, 2.7e-4, 4e-5], {"time": "minutes"}, pinene),
    ),
    "gas oil": Problem(
        "gas-oil.csv", GAS_OIL, {"k1": 6, "k2": 4, "k3": 1}, [11.8, 8.3, 1], {"time": "t"}, gas_oil
    ),
    "theophylline, pooled": Problem(*_DRUG, theophylline),
    "theophylline, per record": Problem(*_DRUG, theophylline, per_record=True),
    "pelts": Problem(
        *("hudson-bay-lynx-hare.csv", PELTS, {"a": 0.5, "b": 0.02, "c": 1, "d": 0.02}),
        *([0.48, 0.025, 0.93, 0.028], {"time": "Year"}, pelts),
    ),
}


class Likelihood(NamedTuple):
    """A fit with noise lines, from the file as it is. `best` are the estimates, around which guesses are drawn."""

    file: str
    text: str
    best: dict[str, float]
    keywords: dict[str, Any]
    nll: float
    bounds: str = "[0, inf]"

    def equations(self, guess: Any) -> str:
        return "\n".join(
            [self.text, *(f"{name} ~ {x} in {self.bounds}" for name, x in zip(self.best, guess, strict=True))]
        )


FLU = "S' = -b * S * I / 763; I' = b * S * I / 763 - g * I; S(0) = 762; I(0) = 1; reports = I"
WARFARIN = """gut' = -ka * gut; blood' = ka * gut - ke * blood; gut += amt; gut(0) = 0; blood(0) = 0
dv = blood / V; dv ~ normal(a + b * dv)"""
T_CELLS = """N' = -mu_N * N - delta_NE * N * P
E' = delta_NE * N * P + rho_E * E * P - mu_EE * E^2 - delta_EL * E
L' = delta_EL * E - mu_LL * L^2 - mu_LE * E * L - delta_LM * L
M' = delta_LM * L
P' = rho_P * P^2 - mu_PE * E * P - mu_PL * L * P - mu_P * P
N(0) = 8090; E(0) = 0; L(0) = 0; M(0) = 0; P(0) = 1
""" + "\n".join(
    f"observable_{name} = {name[0]}; observable_{name} ~ normal(noiseParameters)"
    for name in ("Naive", "EarlyEffector", "LateEffector", "Memory")
)
T_CELL_RATES = {"delta_EL": 0.518, "delta_LM": 0.0226, "delta_NE": 0.0119, "mu_EE": 3.91e-5, "mu_LL": 8.12e-6}
T_CELL_RATES |= {
    "mu_N": 0.74,
    "mu_PL": 3.63e-5,
    "rho_E": 0.507,
    "rho_P": 0.126,
    "mu_LE": 1e-9,
    "mu_PE": 1e-9,
    "mu_P": 1e-5,
}
LIKELIHOODS = {
    "influenza, Poisson": Likelihood(
        file="bsflu.csv",
        text=f"{FLU}; reports ~ poisson()",
        best={"b": 1.6874, "g": 0.4769},
        keywords={"time": "day"},
        nll=76.567,
    ),
    "influenza, negative binomial": Likelihood(
        file="bsflu.csv",
        text=f"{FLU}; reports ~ negative_binomial(size)",
        best={"b": 1.7282, "g": 0.541, "size": 11.95},
        keywords={"time": "day"},
        nll=60.677,
    ),
    "warfarin": Likelihood(
        file="warfarin_conc_pca.csv",
        text=WARFARIN,
        best={"ka": 0.5786, "ke": 0.01742, "V": 7.541, "a": 0.621, "b": 0.208},
        keywords={"time": "time", "group": "ID", "where": "dvid == 1"},
        nll=505.614,
    ),
    "T cells": Likelihood(
        file="crauste.tsv",
        text=T_CELLS,
        best=T_CELL_RATES,
        keywords={"time": "time", "long": ["observableId", "measurement"]},
        nll=190.96,
        bounds="[1e-10, 1000]",
    ),
}
