"""The systems, in pairs of a kind. A seeded coin sends one of each pair to development, and holds the other out."""

import numpy as np
from numpy import cos, exp, sin, tanh
from scipy.signal import cheby1

from corpus.records import System as S

UNIT = ((-1, 1),)


def root(level):
    return max(level, 0) ** 0.5


def double_pendulum(a, b, da, db):
    mass = np.array([[2, cos(a - b)], [cos(a - b), 1]])
    force = [-(db**2) * sin(a - b) - 2 * sin(a), da**2 * sin(a - b) - sin(b)]
    return [da, db, *np.linalg.solve(mass, force)]


def cooled_reactor(c, temperature, coolant):
    rate = 7.2e10 * exp(-8750 / temperature) * c
    return [1 - c - rate, 350 - temperature + 209 * rate + 2.09 * (coolant - temperature)]


def overflowing_tanks(upper, lower, pump):
    rise = pump - 0.5 * root(upper)
    spill = max(rise, 0) * (1 + tanh(20 * (upper - 4))) / 2
    return [rise - spill, 0.5 * root(upper) + 0.4 * spill - 0.45 * root(lower)]


def masses(count, damping, cubic=0.0):
    """A chain of them between two walls, pushed at the last. The states are the positions, and then the speeds."""

    def slope(*values):
        x, v = np.array(values[:count]), np.array(values[count:-1])
        stretch = np.diff(x, prepend=0, append=0)
        return [*v, *(np.diff(stretch + cubic * stretch**3) - damping * v + values[-1] * np.eye(count)[-1])]

    return slope


def low_pass(order, ripple, bend=lambda z: z, after=None):
    """A Chebyshev filter, whose output is its first state. With `after`, that is bent and goes through a second one."""

    def chain(denominator, x, u):
        return [*x[1:], denominator[-1] * u - np.dot(denominator[:0:-1], x)]

    first = cheby1(order, ripple, 1, analog=True)[1]
    if after is None:
        return lambda *x: chain(first, x[:-1], bend(x[-1]))
    second = cheby1(after, ripple, 1.3, analog=True)[1]
    return lambda *x: [*chain(second, x[:after], bend(x[after])), *chain(first, x[after:-1], x[-1])]


def starts(order, size=0.3):
    return (0,) * order, (size,) + (0,) * (order - 1)


# fmt: off
PAIRS = [
    # Linear systems
    (S("mass and spring", lambda x, v, u: [v, u - 0.3 * v - 2 * x], ((0, 0), (1, 0)), 0.2, 200, 0.05, spans=UNIT, pace=12, is_linear=True),
     S("RLC circuit", lambda q, i, u: [i, (u - 40 * i - q / 1e-5) / 0.1], ((0, 0), (2e-5, 0)), 2e-4, 400, 0.02, drive="noise", spans=((-5, 5),), is_linear=True)),
    (S("room and wall", lambda a, w, u: [(w - a) / 600 + u / 9e4, (a - w) / 3000 + (8 - w) / 6000], ((15, 12), (20, 16)), 300, 500, 0.03, drive="binary", spans=((0, 1500),), pace=30, is_linear=True),
     S("three lags", lambda a, b, c, u: [(b - a) / 3, (c - b) / 2, u - c], ((0, 0, 0), (0.5, 0, -0.5)), 0.5, 300, 0.1, spans=UNIT, is_linear=True)),
    (S("motor's angle", lambda x, v, u: [v, 8 * u - 4 * v], ((0, 0), (1, 0)), 0.02, 800, 0.002, spans=((-2, 2),), pace=70, gains=(3, 0, 0.1), is_linear=True),
     S("tank with pumps", lambda h, a, b: [0.1 * (a - b)], ((5,), (4,)), 1, 300, 0.01, spans=((0, 1), (0, 1)), pace=15, is_linear=True)),
    (S("heated pipe", lambda x, u: [(20 + 30 * u - x) / 25], ((30,), (40,)), 2, 500, 0.05, spans=((0, 1),), pace=30, delay=9, is_linear=True),
     S("conveyor and mixer", lambda x, w, u: [(w - x) / 6, (u - w) / 2], ((2, 2), (1, 1)), 0.5, 700, 0.03, drive="binary", spans=((1, 3),), pace=35, delay=20, is_linear=True)),
    (S("two masses", lambda x, v, y, w, u: [v, y - 2 * x - 0.1 * v, w, x - y - 0.15 * w + u], ((0, 0, 0, 0), (0.5, 0, 1, 0)), 0.4, 600, 0.02, drive="multisine", spans=UNIT, pace=8, is_linear=True),
     S("ringing beam", lambda x, v, y, w: [v + w, -x - 0.03 * v + y, w, -7.3 * y - 0.05 * w], ((1, 0, 0.4, 0), (-0.5, 0.4, 0.3, 0.2)), 0.2, 400, 0.02, is_linear=True)),
    # Oscillators
    (S("hardening spring", lambda x, v, u: [v, u - 0.3 * v - x - 2 * x**3], ((0, 0), (0.5, 0)), 0.2, 800, 0.02, drive="multisine", spans=((-2, 2),), pace=15, stretch=1.2),
     S("spring with a stop", lambda x, v, u: [v, u - 0.5 * v - x - 6 * max(x - 0.4, 0)], ((0, 0), (-1, 0)), 0.2, 900, 0.02, spans=((-1.5, 1.5),), pace=18)),
    (S("driven pendulum", lambda x, v, u: [v, u - 0.25 * v - sin(x)], ((0, 0), (1, 0)), 0.3, 700, 0.01, spans=((-0.55, 0.55),), pace=14),
     S("swinging pendulum", lambda x, v: [v, -0.08 * v - 9.81 * sin(x)], ((2.6, 0), (-2, 1)), 0.05, 600, 0.01)),
    (S("Van der Pol", lambda x, v: [v, 1.5 * (1 - x * x) * v - x], ((0.1, 0), (2.5, 0)), 0.1, 500, 0.03, seen=(0, 1)),
     S("Rayleigh", lambda x, v: [v, (1 - v * v) * v - x], ((0.05, 0), (0, 0.7)), 0.15, 400, 0.02)),
    (S("air drag", lambda x, v, u: [v, u - 0.7 * v * abs(v) - 0.05 * v - x], ((0, 0), (1, 0)), 0.25, 600, 0.03, drive="noise", spans=((-3, 3),), pace=10),
     S("rolling ship", lambda x, v, u: [v, u - 0.1 * v - 0.4 * v * abs(v) - x + 0.3 * x**3], ((0, 0), (0.4, 0)), 0.3, 900, 0.05, drive="chirp", spans=((-0.3, 0.3),), pace=12)),
    (S("FitzHugh-Nagumo", lambda v, w, u: [v - v**3 / 3 - w + u, 0.08 * (v + 0.7 - 0.8 * w)], ((-1, -0.5), (1, 0)), 0.5, 1000, 0.02, spans=((0, 1),), pace=90),
     S("Hopf bifurcation", lambda x, y, u: [(u - x * x - y * y) * x - 2 * y, (u - x * x - y * y) * y + 2 * x], ((1, 0), (0, 0.3)), 0.15, 600, 0.05, seen=(0, 1), drive="ramps", spans=((-0.2, 1.2),), pace=50)),
    (S("Bouc-Wen hysteresis", lambda x, v, z, u: [v, u - 0.2 * v - 0.5 * x - z, v - 0.8 * abs(v) * z - 0.4 * v * abs(z)], ((0, 0, 0), (0.3, 0, 0)), 0.25, 1000, 0.01, drive="multisine", spans=((-2, 2),), pace=14),
     S("saturating inductor", lambda q, f, u: [f + 3 * f**5, u - 0.4 * (f + 3 * f**5) - q], ((0, 0), (0.3, 0.2)), 0.15, 800, 0.02, spans=((-1.2, 1.2),), pace=22, jitter=0.3)),
    # Tanks
    (S("draining tank", lambda h, u: [u - 0.4 * root(h)], ((1,), (3,)), 1, 400, 0.02, spans=((0.05, 0.9),), pace=30, glitches=2),
     S("conical tank", lambda h, u: [(u - 0.5 * root(h)) / (0.2 + 0.5 * h * h)], ((1,), (0.4,)), 0.5, 600, 0.03, spans=((0.15, 0.8),), pace=40, missing=0.1)),
    (S("two tanks", lambda a, b, u: [u - 0.5 * root(a), 0.5 * root(a) - 0.4 * root(b)], ((1, 1), (2, 3)), 1, 700, 0.02, seen=(1,), spans=((0.1, 1),), pace=30),
     S("four tanks", lambda a, b, c, d, u, w: [0.4 * u + 0.3 * (root(c) - root(a)), 0.4 * w + 0.3 * (root(d) - root(b)), 0.6 * w - 0.3 * root(c), 0.6 * u - 0.3 * root(d)], ((2, 2, 1, 1), (4, 1, 2, 0.5)), 2, 800, 0.01, seen=(0, 1), spans=((0.1, 0.9), (0.1, 0.9)), pace=30)),
    (S("overflowing tanks", overflowing_tanks, ((1, 1), (3, 2)), 1, 900, 0.02, seen=(1,), drive="multisine", spans=((0, 1.8),), pace=35, ceiling=5.5),
     S("tank with a short gauge", lambda h, u: [u - 0.3 * root(h)], ((1,), (2,)), 1, 600, 0.02, spans=((0.1, 0.8),), pace=30, ceiling=3.5)),
    (S("level control", lambda h, u: [0.5 * max(u, 0) - 0.3 * root(h)], ((1,), (2,)), 0.5, 700, 0.01, spans=((0.3, 3),), pace=60, gains=(1, 0.2, 0)),
     S("tank with a valve", lambda h, u, w: [u - w * root(h)], ((1,), (2,)), 0.5, 600, 0.03, spans=((0.2, 0.8), (0.2, 0.8)), pace=25, stretch=1.2)),
    # Heaters
    (S("radiating body", lambda x, u: [u - 2e-11 * (x**4 - 293**4) - 0.002 * (x - 293)], ((300,), (700,)), 5, 500, 0.01, spans=((0, 15),), pace=30),
     S("heater and sensor", lambda s, x, u: [(x - s) / 15, 0.02 * u * u - 0.004 * abs(x - 21) ** 1.25], ((21, 21), (40, 40)), 4, 700, 0.02, spans=((0, 6),), pace=45, glitches=1)),
    (S("heat exchanger", lambda x, w, u: [u * (20 - x) + 0.5 * (w - x), 0.2 * (90 - w) + 0.3 * (x - w)], ((40, 60), (55, 70)), 0.4, 800, 0.03, spans=((0.1, 1),), pace=25),
     S("dryer with a duct", lambda x, u: [(20 + 4 * u * u - x) / 3], ((30,), (45,)), 0.3, 800, 0.03, spans=((0, 3),), pace=25, delay=6)),
    # Reactors
    (S("cooled reactor", cooled_reactor, ((0.88, 324), (0.93, 315)), 0.1, 900, 0.02, seen=(0, 1), spans=((285, 302),), pace=25),
     S("Van de Vusse", lambda b, a, u: [0.83 * a - 1.67 * b - u * b, u * (10 - a) - 0.83 * a - 0.17 * a * a], ((1, 3), (0.6, 5)), 0.1, 800, 0.02, spans=((0.1, 2.5),), pace=30)),
    (S("chemostat", lambda x, s, u: [(s / (0.5 + s) - u) * x, u * (4 - s) - 2 * s / (0.5 + s) * x], ((1, 1), (1.8, 0.3)), 0.5, 600, 0.03, seen=(0, 1), spans=((0.2, 0.85),), pace=30),
     S("enzyme with a feed", lambda s, u: [u - 2 * s / (0.5 + s) - 0.1 * s], ((1,), (4,)), 0.25, 400, 0.05, spans=((0, 2.3),), pace=25, jitter=0.4)),
    (S("Brusselator", lambda x, y: [1 - 4 * x + x * x * y, 3 * x - x * x * y], ((1, 2.5), (2, 1)), 0.1, 400, 0.02, seen=(0, 1)),
     S("Selkov glycolysis", lambda x, y: [-x + 0.08 * y + x * x * y, 0.6 - 0.08 * y - x * x * y], ((0.6, 1.2), (1, 1)), 0.25, 300, 0.03, seen=(0, 1), missing=0.15)),
    (S("neutralisation", lambda p, x, u: [2 * (7 + 3 * tanh(3 * x) - p), (u - x) / 4], ((7, 0), (9, 0.3)), 0.3, 900, 0.02, spans=UNIT, pace=25),
     S("saturable elimination", lambda c, g, u: [g - 0.6 * c / (1 + c), u - g], ((0, 0), (2, 0)), 0.5, 500, 0.03, drive="pulses", spans=((0, 6),), pace=28)),
    # Motors
    (S("motor with dry friction", lambda v, u: [3 * u - 0.8 * v - tanh(v / 0.02)], ((0,), (1,)), 0.05, 900, 0.01, spans=UNIT, pace=35),
     S("motor with a dead zone", lambda v, i, u: [4 * i - v, 5 * (u - np.clip(u, -0.3, 0.3) - i - 0.1 * v)], ((0, 0), (1, 0)), 0.05, 900, 0.02, spans=UNIT, pace=30)),
    (S("slide under control", lambda x, v, u: [v, (u - 8 * v - 3 * tanh(v / 0.005)) / 4], ((0, 0), (0.1, 0)), 0.004, 4000, 1e-4, drive="ramps", spans=((-0.3, 0.3),), pace=250, gains=(1500, 0, 120)),
     S("arm under control", lambda x, v, u: [v, u - 1.5 * v - 0.6 * tanh(v / 0.02) - 4 * sin(x)], ((0, 0), (0.5, 0)), 0.01, 3000, 1e-3, drive="ramps", spans=((-1.2, 1.2),), pace=150, gains=(80, 40, 12))),
    (S("fan", lambda w, u: [30 * u - 0.004 * w * abs(w) - 0.05 * w], ((10,), (70,)), 0.2, 300, 0.1, spans=((0, 1),), pace=25),
     S("series motor", lambda w, i, u: [2 * i * i - 0.3 * w, 4 * (u - i - 0.3 * i * w)], ((1, 0.3), (3, 0.5)), 0.1, 800, 0.02, seen=(0, 1), spans=((0.2, 3),), pace=35)),
    (S("Stribeck friction", lambda x, v, u: [v, u - x - 0.3 * v - (0.2 + 0.15 * exp(-((v / 0.2) ** 2))) * tanh(v / 0.02)], ((0, 0), (1, 0)), 0.15, 1000, 0.01, drive="multisine", spans=((-1.5, 1.5),), pace=25),
     S("car on a slope", lambda v, u, w: [3 * u / (1 + 0.05 * v) - 0.002 * v * v - 0.1 - 9.81 * w], ((15,), (25,)), 2, 700, 0.02, drive="ramps", spans=((0.15, 1), (-0.03, 0.03)), pace=25)),
    # Populations
    (S("Lotka-Volterra", lambda x, y: [x * (1 - 0.1 * y), y * (0.075 * x - 1.5)], ((10, 5), (14, 6)), 0.2, 150, 0.05, seen=(0, 1)),
     S("Rosenzweig-MacArthur", lambda x, y: [x * (1 - x / 3.5) - x * y / (1 + x), y * (x / (1 + x) - 0.5)], ((3, 0.5), (1, 1)), 0.5, 300, 0.03, seen=(0, 1))),
    (S("harvested fish", lambda x, u: [0.8 * x * (1 - x / 100) - u * x], ((20,), (90,)), 0.5, 200, 0.05, spans=((0, 0.7),), pace=16),
     S("budworm", lambda x, u: [u * x * (1 - x / 6) - x * x / (1 + x * x)], ((1,), (4,)), 1, 500, 0.03, spans=((0.25, 0.95),), pace=40)),
    (S("logistic growth", lambda x: [0.5 * x * (1 - x / 50)], ((1,), (5,)), 0.25, 80, 0.02),
     S("Gompertz growth", lambda x: [0.3 * x * np.log(10 / x)], ((0.05,), (0.3,)), 0.25, 100, 0.01)),
    # Epidemics
    (S("SIR", lambda s, i: [-0.5 * s * i, 0.5 * s * i - 0.15 * i], ((0.99, 0.01), (0.9, 0.02)), 0.5, 120, 0.02, seen=(0, 1)),
     S("SIS with contacts", lambda i, u: [u * i * (1 - i) - 0.2 * i], ((0.05,), (0.5,)), 1, 300, 0.05, spans=((0.1, 0.8),), pace=20)),
    (S("SIRS with seasons", lambda i, s, u: [u * s * i - 0.2 * i, 0.03 * (1 - s - i) - u * s * i], ((0.05, 0.5), (0.1, 0.4)), 2, 700, 0.03, drive="ramps", spans=((0.25, 0.7),), pace=15),
     S("SEIRS with vaccination", lambda i, s, e, u: [0.3 * e - 0.2 * i, 0.04 * (1 - s - e - i) - 0.8 * s * i - u * s, 0.8 * s * i - 0.3 * e], ((0.05, 0.4, 0.03), (0.1, 0.3, 0.05)), 2, 600, 0.02, seen=(0, 1), spans=((0, 0.09),), pace=25)),
    # Chaos
    (S("Lorenz", lambda x, y, z: [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], ((-8, 7, 27), (5, 5, 20)), 0.02, 1000, 0.01, seen=(0, 1, 2), lyapunov_time=1.1),
     S("Rössler", lambda x, y, z: [-y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)], ((1, -6, 0), (-5, 2, 0)), 0.12, 1000, 0.01, seen=(0, 1, 2), lyapunov_time=14)),
    (S("double pendulum", double_pendulum, ((1.3, 1.5, 0, 0), (1.4, 1.1, 0, 0)), 0.1, 1000, 0.005, seen=(0, 1, 2, 3), lyapunov_time=6),
     S("Duffing's double well", lambda x, v, u: [v, u - 0.3 * v + x - x**3], ((1, 0), (-0.5, 0.3)), 0.2, 1000, 0.01, drive="sine", spans=((-0.5, 0.5),), pace=26, lyapunov_time=8)),
    # Far from the training record
    (S("spring pushed harder", lambda x, v, u: [v, u - 0.4 * v - x - x**3], ((0, 0), (0, 0)), 0.25, 500, 0.03, spans=UNIT, pace=14, stretch=2.5),
     S("tank filled higher", lambda h, u: [max(u, 0) - 0.4 * root(h)], ((1,), (1,)), 1, 400, 0.03, spans=((0.3, 0.6),), pace=25, stretch=3)),
    # Outputs that follow an input at once
    (S("cell with a resistance", lambda a, b, u: [(u - a) / 8, (u - b) / 60], starts(2), 1, 600, 0.02, spans=UNIT, pace=12, sensor=lambda a, b, u: 3.7 + 0.02 * u + 0.015 * a + 0.03 * b, is_linear=True),
     S("accelerometer", lambda x, v, u: [v, u - 0.3 * v - x], starts(2), 0.3, 500, 0.03, spans=UNIT, pace=9, sensor=lambda x, v, u: u - 0.3 * v - x, is_linear=True)),
    (S("flow through a valve", lambda h, u, w: [u - w * root(h)], ((1,), (2,)), 0.5, 700, 0.02, spans=((0.2, 0.8), (0.2, 0.8)), pace=20, sensor=lambda h, u, w: w * root(h)),
     S("outlet of a hot pipe", lambda w, u: [0.1 * (100 - w) - 0.2 * u * (1 - exp(-1 / u)) * (w - 20)], ((60,), (70,)), 1, 800, 0.03, spans=((0.2, 2),), pace=10, sensor=lambda w, u: w - (w - 20) * exp(-1 / u))),
    # Wiener systems: a linear one and a bent sensor
    (S("rectified speed", lambda x, v, u: [v, 0.5 * (u - x) - 0.35 * v], starts(2), 0.6, 900, 0.03, spans=((-1, 1.6),), pace=8, sensor=lambda x, v, u: abs(x)),
     S("power in a filter", low_pass(3, 1), starts(3), 0.7, 900, 0.02, drive="noise", spans=((-1.5, 2.5),), pace=10, sensor=lambda x, *_: x * x)),
    (S("electrode", lambda a, b, u: [(b - a) / 2, (u - b) / 5], starts(2), 0.5, 800, 0.02, spans=UNIT, pace=20, sensor=lambda a, b, u: 7 + np.arcsinh(12 * a)),
     S("thermistor", lambda a, b, u: [(b - a) / 3, (u - b) / 10], starts(2), 1, 600, 0.02, spans=UNIT, pace=22, sensor=lambda a, b, u: exp(-2.5 * a))),
    # Hammerstein systems: a bent input and a linear system; and a bend between two
    (S("valve and resonance", low_pass(2, 3, lambda u: 30 ** (u - 1)), starts(2), 0.6, 800, 0.02, spans=((0, 1),), pace=9),
     S("amplifier that clips", low_pass(3, 1, lambda u: np.clip(u, -0.4, 0.6)), starts(3), 0.6, 900, 0.02, spans=UNIT, pace=6)),
    (S("diode between filters", low_pass(2, 2, lambda z: min(z, 0.1 + 0.3 * z), after=2), starts(4), 0.6, 3000, 0.005, drive="noise", spans=((-2, 2),), pace=4),
     S("limiter between filters", low_pass(3, 1, lambda z: tanh(2 * z), after=2), starts(5), 0.6, 3000, 0.005, drive="noise", spans=((-3, 3),), pace=4)),
    # Orders five to eight
    (S("filter of order five", low_pass(5, 2), starts(5), 0.7, 1000, 0.02, drive="noise", spans=UNIT, pace=3, is_linear=True),
     S("three masses", masses(3, 0.15), starts(6), 0.5, 1000, 0.02, drive="noise", spans=UNIT, pace=3, is_linear=True)),
    (S("four masses", masses(4, 0.12), starts(8), 0.5, 2000, 0.01, drive="noise", spans=UNIT, pace=3, is_linear=True),
     S("filter of order seven", low_pass(7, 2), starts(7), 0.8, 2000, 0.01, drive="noise", spans=UNIT, pace=3, is_linear=True)),
    (S("three stiffening masses", masses(3, 0.25, cubic=0.3), starts(6), 0.4, 3000, 0.01, drive="noise", spans=((-3, 3),), pace=4),
     S("clipped filter of order six", low_pass(6, 1, lambda u: tanh(2 * u)), starts(6), 0.8, 2500, 0.01, spans=UNIT, pace=4)),
    # Single step tests
    (S("step of an oven", lambda a, b, u: [(b - a) / 20, (20 + 2 * u - b) / 90], ((80, 80), (100, 100)), 2, 300, 0.02, drive="step", spans=((30, 60),), pace=50, delay=5, is_linear=True),
     S("step of a servo", lambda x, v, u: [v, 4 * (u - x) - 1.2 * v], ((1, 0), (1.5, 0)), 0.05, 200, 0.03, drive="step", spans=((1, 2),), pace=40, is_linear=True)),
    (S("bump of a column", lambda a, b, c, u: [(b - a) / 12, (c - b) / 5, (u - c) / 3], ((0, 0, 0), (0.5, 0.5, 0.5)), 0.6, 300, 0.03, drive="step and back", spans=((0, 1),), pace=45, is_linear=True),
     S("bump of a boiler", lambda a, b, u: [(u - a) / 15, (u - b) / 3], ((2, 2), (3, 3)), 0.7, 250, 0.02, drive="step and back", spans=((2, 4),), pace=40, sensor=lambda a, b, u: 2 * a - b, is_linear=True)),
    # Warm-ups that are short beside the system's motion
    (S("stage sampled fast", lambda x, v, u: [v, (u - 20 * v - 2 * tanh(v / 0.003) + 0.3) / 9], ((0, 0), (0.05, 0)), 0.001, 12000, 2e-4, drive="ramps", spans=((-0.15, 0.15),), pace=900, gains=(4000, 0, 300)),
     S("slow wall, sampled fast", lambda a, w, u: [(w - a) / 100 + u * abs(u) / 60, (a - w) / 500 - w / 900], ((0, 0), (2, 1.5)), 1, 6000, 0.01, spans=((0, 1.5),), pace=250)),
    (S("spring from three rows", lambda x, v, u: [v, u - 0.2 * v - x - 0.5 * x**3], starts(2, 1), 0.1, 1000, 0.03, spans=UNIT, pace=35, warmup=3),
     S("tanks from two rows", lambda a, b, u: [u - 0.3 * root(a), 0.3 * root(a) - 0.25 * root(b)], ((2, 3), (4, 2)), 1, 800, 0.02, seen=(1,), spans=((0.1, 0.8),), pace=45, warmup=2)),
]
# fmt: on

_COINS = np.random.default_rng(0).integers(2, size=len(PAIRS))
DEVELOPMENT = [pair[coin] for pair, coin in zip(PAIRS, _COINS, strict=True)]
HELD_OUT = [pair[1 - coin] for pair, coin in zip(PAIRS, _COINS, strict=True)]
