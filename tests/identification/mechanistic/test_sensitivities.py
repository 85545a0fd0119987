"""The kernel's states and derivatives, against closed forms, SciPy and dense algebra."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

from relode.data.files import frame_table
from relode.identification.mechanistic.fitter import EquationFitter
from relode.identification.mechanistic.windows import Windows
from relode.identification.options import EnsembleOptions, RecordOptions
from relode.identification.request import Request
from relode.models.options import FieldOptions, GradientOptions, OdeOptions, SolverOptions
from relode.optim.least_squares.blocks import Inverse, Normal, bounded_step, matvec
from relode.optim.least_squares.side_by_side import minimise
from relode.optim.options import TrainingOptions

TIMES = np.linspace(0, 4, 9)
pytestmark = pytest.mark.usefixtures("float64")


def fitter(text, solver=None, hold=None, **columns):
    frame = pd.DataFrame({"t": TIMES, "x": 1 + np.sin(TIMES)} | columns)
    kinds = (
        FieldOptions(kind="equations"),
        SolverOptions(**solver or {"kind": "auto"}),
        GradientOptions(kind="direct"),
    )
    tables, data = [("", frame_table(frame, "data"))], RecordOptions(time="t", hold=hold)
    request = Request(
        tables=tables,
        text=text,
        data=data,
        ensemble=EnsembleOptions(),
        ode=OdeOptions(*kinds),
        training=TrainingOptions(),
    )
    return EquationFitter(text, request)


def observed(own):
    """The first output, and its derivatives by the unknowns."""
    found = own.problem.observe(own.guess)[:, 0]
    return found[:, 0], found[:, 1:] / own.problem.parameters.slopes(own.guess)


def check(own, exact, values, tolerance=1e-6):
    states, derivatives = observed(own)
    steps = 1e-6 * np.eye(len(values))
    expected = np.array([(exact(*(values + step)) - exact(*(values - step))) / 2e-6 for step in steps]).T
    np.testing.assert_allclose(states, exact(*values), atol=tolerance / 10)
    np.testing.assert_allclose(derivatives, expected, atol=tolerance)


SOLVERS = [{"kind": "auto"}, {"kind": "rk4", "steps": 40}]
SOLVERS += [{"kind": kind, "rtol": 1e-9, "atol": 1e-12} for kind in ("radau5", "dopri8", "bosh3")]


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver["kind"])
def test_logistic_growth_from_before_the_first_row(solver):
    own = fitter("x' = r * x * (1 - x / K)\nx(-1) = a\nr ~ 1.5\nK ~ 3\na ~ 0.2", solver)
    check(
        own, lambda r, top, a: top / (1 + (top / a - 1) * np.exp(-r * (np.r_[-1, TIMES] + 1))), [1.5, 3, 0.2]
    )


@pytest.mark.parametrize("solver", [SOLVERS[0], SOLVERS[2]], ids=["auto", "radau5"])
def test_a_switch_moves_with_the_unknowns(solver):
    own = fitter("x' = -k * x if t > lag else 0\nx(0) = 1\nk ~ 0.7\nlag ~ 1.2", solver)
    check(own, lambda k, lag: np.exp(-k * np.maximum(TIMES - lag, 0)), [0.7, 1.2])
    own = fitter("x' = a if x < top else 0.1\nx(0) = 0\na ~ 0.7\ntop ~ 1.2", solver)
    check(own, lambda a, top: np.minimum(a * TIMES, top + 0.1 * (TIMES - top / a)), [0.7, 1.2])


def test_pulses_between_the_rows_are_found():
    own = fitter("x' = a * (sin(40 * pi * t) > 0) + 100 * (1.2 < t < 1.201)\nx(0) = 0\na ~ 2")
    check(own, lambda a: a * TIMES / 2 + 0.1 * (TIMES > 1.2), [2.0])


def test_a_dose_follows_its_rows_measurement():
    doses = np.where(np.isin(TIMES, [0, 2]), 5, np.nan)
    own = fitter("x' = -k * x\nx(0) = 1\nx += F * dose\nk ~ 0.7\nF ~ 0.5", dose=doses)

    def exact(k, share):
        return np.exp(-k * TIMES) + sum(5 * share * np.exp(-k * (TIMES - at)) * (at < TIMES) for at in (0, 2))

    check(own, exact, [0.7, 0.5])


@pytest.mark.parametrize(("hold", "power"), [("linear", 1), ("cubic", 3), ("zoh", 0)])
def test_inputs_run_between_rows_as_they_are_held(hold, power):
    own = fitter("x' = a * u\nx(0) = 0\na ~ 2", hold=hold, u=TIMES**power)
    check(own, lambda a: a * TIMES ** (power + 1) / (power + 1), [2.0])


def test_a_root_may_start_at_zero():
    check(
        fitter("y' = 1\nx' = a * sqrt(y)\nx(0) = 0\ny(0) = 0\na ~ 2"), lambda a: a * TIMES**1.5 / 1.5, [2.0]
    )


def test_the_default_solver_turns_implicit_on_a_stiff_system():
    own = fitter("x' = -k * (x - cos(t))\nx(0) = 1\nk ~ 1e7")
    np.testing.assert_allclose(observed(own)[0], np.cos(TIMES) + np.sin(TIMES) / 1e7, atol=1e-8)
    assert 0 < own.problem.simulator.counts.implicit_steps < own.problem.simulator.counts.steps < 1000


def test_multiple_shooting_has_the_gradient_of_its_loss():
    own, records = fitter("x'' = -k * sin(x) + net(x)\nk ~ 2"), np.zeros((1, 1), int)
    level, points = Windows(own.problem).level(2, records, own.guess[None])
    points = points + 0.1 * np.random.default_rng(0).normal(size=points.shape)
    steps = 1e-6 * np.eye(points.size)[:, None]
    above, below = (
        level.normal(records.repeat(len(steps), 0), points + x).losses[:, 0] for x in (steps, -steps)
    )
    normal = level.normal(records, points)
    assert points.size == own.guess.size + 3 * 2
    np.testing.assert_allclose(2 * normal.gradients[0, 0], (above - below) / 2e-6, atol=1e-4, rtol=1e-5)
    np.testing.assert_allclose(normal.matrices, normal.matrices.swapaxes(-1, -2), atol=1e-9)
    assert np.linalg.eigvalsh(normal.matrices).min() > -1e-9


def blocks(seed, records, shared, own):
    """Each record's Jacobian and residuals, the whole Jacobian, and each record's columns in it."""
    rng, count = np.random.default_rng(seed), shared + own
    parts, residuals = rng.normal(size=(records, 9, count)), rng.normal(size=(records, 9))
    columns = [np.r_[:shared, shared + own * r : shared + own * (r + 1)] for r in range(records)]
    whole = np.zeros((records, 9, shared + records * own))
    for r in range(records):
        whole[r][:, columns[r]] = parts[r]
    return parts, residuals, whole.reshape(9 * records, -1), columns


SHAPES = st.tuples(st.integers(0, 99), st.integers(1, 4), st.integers(0, 3), st.integers(0, 3)).filter(
    lambda x: x[2] + x[3]
)


@given(SHAPES)
def test_block_algebra_is_that_of_the_whole_matrix(shape):
    (parts, residuals, whole, columns), shared = blocks(*shape), shape[2]
    matrices, gradients, dense = (
        parts.swapaxes(-1, -2) @ parts,
        np.einsum("...i,...ij->...j", residuals, parts),
        np.linalg.inv(whole.T @ whole),
    )
    inverse, weighted = Inverse(matrices, shared, 0.0), whole * residuals.reshape(-1, 1)
    sandwich = inverse.sandwich(parts.swapaxes(-1, -2) @ (residuals[..., None] ** 2 * parts))
    room = np.full(gradients[None].shape, np.inf)
    change, predicted = bounded_step(
        Normal(None, None, gradients[None], matrices[None]), shared, np.zeros(1), -room, room
    )
    slope = whole.T @ residuals.reshape(-1)
    for r, own in enumerate(columns):
        np.testing.assert_allclose(inverse.blocks()[r], dense[np.ix_(own, own)], atol=1e-9)
        np.testing.assert_allclose(
            sandwich[r], (dense @ weighted.T @ weighted @ dense)[np.ix_(own, own)], atol=1e-9
        )
        np.testing.assert_allclose(change[0, r], -(dense @ slope)[own], atol=1e-9)
    assert inverse.quadratic(gradients) == pytest.approx(slope @ dense @ slope) == predicted[0]
    assert inverse.log_determinant == pytest.approx(-np.linalg.slogdet(dense)[1])


@given(SHAPES)
def test_bounded_iterations_reach_scipys_bounded_solution(shape):

    parts, residuals, whole, _ = blocks(*shape)

    def linearise(_, points):
        left = residuals + matvec(parts, points)
        return Normal(
            (left**2).sum(-1),
            (left**2).sum(-1),
            np.einsum("...i,...ij->...j", left, parts),
            (parts.swapaxes(-1, -2) @ parts)[None],
        )

    found = minimise(
        linearise,
        np.zeros((1, *parts.shape[::2])),
        bounds=(-0.1, 0.2),
        shared=shape[2],
        trials=100,
        tolerance=1e-13,
    )
    expected = lsq_linear(whole, -residuals.reshape(-1), (-0.1, 0.2), "bvls")
    assert found.losses[0] == pytest.approx(2 * expected.cost, rel=1e-8)
