"""Small fits of typed equations, and the closed forms that they are compared with."""

import numpy as np
import pandas as pd

import relode

DECAY = "x' = -k * x; k ~ 1 in [0, inf]"
ORAL = "gut' = -ka * gut; A' = ka * gut - k * A; gut(0) = 100; A(0) = 0; c = A / V\n"


def fit(text, columns, **keywords):
    return relode.fit(pd.DataFrame(columns), **{"time": "t"} | keywords, equations=text, progress=False)


def noise(deviation, size, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, size)


def oral(t, ka, k, volume, lag=0):
    since = np.maximum(t - lag, 0)
    return 100 / volume * ka / (ka - k) * (np.exp(-k * since) - np.exp(-ka * since))
