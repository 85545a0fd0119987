"""Multiple shooting against dense linear algebra and closed forms."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relode import FixedStep, MLPField
from relode.ode.integrator import Integrator
from relode.optim.least_squares.shooting import (
    Decay,
    OutputMap,
    Shooting,
    StatePrior,
    Track,
    Tracks,
    objective,
    windows,
    windows_of,
)
from relode.optim.objective import assign, flatten, trainable

LIKE = torch.empty(0, dtype=torch.float64)
FREE = np.array([[-np.inf], [np.inf]])


def random_tracks(sizes, limits=FREE):
    rng, tracks = np.random.default_rng(sum(sizes)), []
    for size in sizes:
        outputs = np.where(rng.random((size, 1)) < 0.2, np.nan, rng.normal(size=(size, 1)).clip(*limits))
        times = rng.uniform(0.05, 0.3, size).cumsum()
        tracks.append(Track.through(times, outputs, rng.normal(size=(size, 1)), ["cubic"], limits))
    return Tracks(tracks, LIKE)


def problem(backend, limits=FREE, output_units=None):
    field = MLPField(2, [3], "softplus", inputs=1, linear=True).double()
    output_map = None if output_units is None else OutputMap(2, 1, 1, output_units).double()
    for weight in output_map.parameters() if output_map else ():
        torch.nn.init.normal_(weight, std=0.5)
    cut = windows_of(random_tracks([14, 5, 9], limits), 4)
    weights = flatten([*field.parameters(), *(output_map.parameters() if output_map else ())])
    decay = Decay(torch.full_like(weights, 0.01), weights / 2, torch.zeros_like(weights, dtype=torch.bool))
    prior = StatePrior(torch.randn(2, 2).double(), torch.randn(3, 2).double())
    integrator = Integrator(FixedStep("rk4"), backend=backend)
    return Shooting(field, cut, torch.randn(len(cut), 2).double(), integrator, 2.0, decay, prior, output_map)


@torch.no_grad()
def dense(shooting):
    """J by central differences, and r."""
    point = shooting.point()

    def residuals(at):
        parts = shooting.residuals_at(at)
        return np.concatenate([*parts.misfits, *parts[1:]], None)

    columns = [
        (residuals(point + step) - residuals(point - step)) / 2e-6 for step in 1e-6 * np.eye(len(point))
    ]
    return np.stack(columns, 1), residuals(point)


@pytest.mark.parametrize("output_units", [None, 0, 3])
@pytest.mark.parametrize(
    ("backend", "limits"), [("fused", FREE), ("torch", FREE), ("fused", np.array([[-0.3], [0.3]]))]
)
def test_eliminating_the_states_gives_the_dense_step(backend, limits, output_units, monkeypatch):
    monkeypatch.setattr(objective, "KEPT_ENTRIES", 0)
    monkeypatch.setattr(windows, "BATCH_ROWS", 8)
    shooting = problem(backend, limits, output_units)
    assert len(shooting.windows.batches) > 1
    (jacobian, residuals), local = dense(shooting), shooting.linearise()
    matrix = jacobian.T @ jacobian + np.diag(0.01 * local.units)
    assert local.step(0.01)[0].numpy() == pytest.approx(
        -np.linalg.solve(matrix, jacobian.T @ residuals), abs=1e-6
    )
    assert local.loss == pytest.approx(shooting.loss().item())


def test_the_information_is_that_of_the_dense_covariance():
    shooting = problem("fused")
    jacobian, states = dense(shooting)[0], shooting.starts.numel()
    covariance = np.linalg.inv(jacobian.T @ jacobian)[states:, states:]
    assert np.linalg.inv(shooting.linearise().reduced()[0]) == pytest.approx(covariance, abs=1e-6)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 50))
def test_every_measured_cell_counts_once_whatever_the_windows(sizes, length):
    tracks = random_tracks(sizes)
    cut = windows_of(tracks, length)
    counted = np.concatenate(
        [batch.targets.swapaxes(0, 1)[batch.mask.swapaxes(0, 1) > 0] for batch in cut.batches]
    )
    assert counted.tolist() == tracks.outputs[~np.isnan(tracks.outputs)].tolist()
    assert (cut.lasts - cut.firsts).max() <= length
    assert ((cut.lasts[:-1] == cut.firsts[1:]) == cut.joined).all()


@pytest.mark.parametrize("length", [5, 200])
def test_a_stepped_input_is_exact_across_its_jumps(lag, length):
    field = MLPField(1, [], inputs=1).double()
    assign(trainable(field), torch.tensor([-1.0, 1.0, 0.0]))
    outputs = lag[["y"]].to_numpy()
    tracks = Tracks([Track.through(lag.t.to_numpy(), outputs, lag[["u"]].to_numpy(), ["zoh"], FREE)], LIKE)
    cut = windows_of(tracks, length)
    states = cut.states(field, torch.tensor(outputs[cut.firsts]), Integrator(FixedStep("rk4", 16)))
    assert states.numpy() == pytest.approx(outputs, abs=1e-9)


@pytest.mark.parametrize("hold", ["linear", "cubic"])
def test_a_repeated_time_is_a_jump_of_an_interpolated_input(hold):
    field = MLPField(1, [], inputs=1).double()
    assign(trainable(field), torch.tensor([0.0, 1.0, 0.0]))
    times, inputs = np.array([0.0, 1, 2, 2, 3, 4]), np.array([[0.0], [1], [2], [-5], [-5], [-5]])
    cut = windows_of(Tracks([Track.through(times, np.zeros((6, 1)), inputs, [hold], FREE)], LIKE))
    states = cut.states(field, LIKE.new_zeros(1, 1), Integrator(FixedStep("rk4")))
    assert states[:, 0].tolist() == pytest.approx([0, 0.5, 2, 2, -3, -8])
