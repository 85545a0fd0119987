"""A system, how it is driven and measured, and its two records. Nothing here uses relode."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.integrate import odeint
from scipy.signal import chirp, lfilter


@dataclass(frozen=True)
class System:
    """x′ = slope(*x, *u), from the first of `starts` in the training record and the second in the other.

    Each input is `drive` within its pair of `spans`, with features that last about `pace` rows. With `gains`
    (P, I, D) it is instead the set point of a controller of the first output. The second record's inputs are
    `stretch` times as wide. The states `seen` are measured, or else sensor(*x, *u), with `noise` in units of their
    deviation in the first. A step test's first record has one step up and perhaps one down, and its second has many.
    """

    name: str
    slope: Callable
    starts: tuple[tuple, tuple]
    dt: float
    rows: int
    noise: float
    seen: tuple[int, ...] = (0,)
    drive: str = "steps"
    spans: tuple[tuple[float, float], ...] = ()
    pace: int = 20
    gains: tuple[float, float, float] | None = None
    stretch: float = 1.0
    delay: int = 0  # rows by which the inputs act late
    ceiling: float = np.inf  # the sensor's highest reading
    missing: float = 0.0  # the share of readings that are lost
    jitter: float = 0.0  # of the times, as a share of dt
    glitches: int = 0  # wild readings in the training record
    sensor: Callable | None = None
    warmup: int = 20  # rows of the second record
    is_linear: bool = False
    lyapunov_time: float | None = None

    @property
    def outputs(self) -> list[str]:
        return [f"y{index}" for index in range(len(self.seen))]

    @property
    def inputs(self) -> list[str]:
        return [f"u{index}" for index in range(len(self.spans))]


def signal(kind: str, rows: int, pace: int, rng: np.random.Generator) -> np.ndarray:
    """Within [−1, 1]."""
    index = np.arange(rows)
    if kind in ("steps", "binary"):
        levels = rng.uniform(-1, 1, rows) if kind == "steps" else (-1.0) ** index
        return levels.repeat(rng.integers(pace // 2 + 1, 3 * pace // 2 + 2, rows))[:rows]
    if kind in ("step", "step and back"):
        return np.where((index >= rows // 10) & ((index < 0.6 * rows) | (kind == "step")), 1.0, -1.0)
    if kind == "pulses":
        return np.where((index + rng.integers(pace)) % pace < 2, rng.uniform(0, 1, rows), -1)
    if kind == "chirp":
        return chirp(index, rng.uniform(0.03, 0.1) / pace, rows, 1 / pace, phi=rng.uniform(0, 360))
    if kind == "sine":
        return np.sin(2 * np.pi * (index / pace + rng.random()))
    if kind == "ramps":
        return np.interp(index, np.arange(0, rows + pace, pace), rng.uniform(-1, 1, -(-rows // pace) + 1))
    if kind == "multisine":
        values = sum(np.sin(2 * np.pi * (index * x / pace + rng.random())) for x in rng.uniform(0.05, 1, 12))
    else:
        values = lfilter([1], [1, -np.exp(-3 / pace)], rng.normal(size=rows))
    return values / np.abs(values).max()


def record(system: System, is_second: bool) -> pd.DataFrame:
    """The columns t, the inputs, the outputs, and each output without noise as `true_…`."""
    rng = np.random.default_rng([zlib.crc32(system.name.encode()), is_second])
    rows, stretch = system.rows, system.stretch if is_second else 1.0
    times = system.dt * (np.arange(rows) + system.jitter * rng.uniform(-1, 1, rows))
    inputs = np.zeros((rows, len(system.spans)))
    drive = "steps" if is_second and system.drive.startswith("step") else system.drive
    for column, (low, high) in enumerate(system.spans):
        inputs[:, column] = (high + low + stretch * (high - low) * signal(drive, rows, system.pace, rng)) / 2
    states, total, before = [np.array(system.starts[is_second], float)], 0.0, None
    for row in range(rows):
        if system.gains:
            reading = states[-1][system.seen[0]]
            error = inputs[row, 0] - reading
            total, speed = total + error * system.dt, 0 if before is None else (reading - before) / system.dt
            inputs[row, 0], before = np.dot(system.gains, [error, total, -speed]), reading
        if row < rows - 1:
            acting = inputs[row - system.delay] if row >= system.delay else np.mean(system.spans, 1)
            path = odeint(
                lambda x, _, u=acting: system.slope(*x, *u), states[-1], times[row : row + 2], mxstep=20_000
            )
            states.append(path[-1])
    truth = np.array(states)[:, system.seen]
    if system.sensor:
        truth = np.array([[system.sensor(*x, *u)] for x, u in zip(states, inputs, strict=True)])
    size = record(system, False).filter(like="true_").std(ddof=0).to_numpy() if is_second else truth.std(0)
    readings = np.minimum(truth + system.noise * size * rng.normal(size=truth.shape), system.ceiling)
    readings[1:][rng.random(readings[1:].shape) < system.missing] = np.nan
    if not is_second:
        readings[rng.choice(rows, system.glitches), 0] += 30 * truth[:, 0].std()
    names = ["t", *system.inputs, *system.outputs, *(f"true_{name}" for name in system.outputs)]
    return pd.DataFrame(
        np.column_stack([times, inputs, readings, np.minimum(truth, system.ceiling)]), columns=names
    )
