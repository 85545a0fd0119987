"""A flow's answers against calculus: autograd's trace, quadrature, and known densities."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import relode
from relode.data import generated
from relode.training.flows.velocity import ACTIVATIONS, Velocity
from relode.training.flows.whitening import Whitening

SMALL = ["field.hidden=[16,16]", "data.batch_size=128"]


@given(
    st.integers(1, 5), st.lists(st.integers(1, 6), min_size=1, max_size=3), st.sampled_from(list(ACTIVATIONS))
)
def test_the_trace_is_that_of_the_jacobian(dimensions, hidden, activation):
    velocity = Velocity(dimensions, hidden, activation).double()
    torch.nn.init.normal_(velocity.output.weight)
    t, (z, probe) = torch.tensor(0.3).double(), torch.randn(2, 4, dimensions).double()
    jacobians = torch.vmap(torch.func.jacrev(lambda point: velocity(t, point)))(z)
    torch.testing.assert_close(velocity.with_trace(t, z)[1], torch.einsum("nii->n", jacobians))
    torch.testing.assert_close(
        velocity.with_trace(t, z, probe)[1], torch.einsum("ni,nij,nj->n", probe, jacobians, probe)
    )


def test_whitening_is_undone_and_has_its_jacobian(rng):
    rows = torch.from_numpy(np.c_[rng.lognormal(0, 1.5, 2000), 1e9 + rng.normal(size=2000)])
    (whitening := Whitening(2)).fit(rows)
    whitened, log_slope = whitening(rows)
    torch.testing.assert_close(whitened.T.cov(), torch.eye(2).double())
    assert abs(stats.skew(whitened[:, 0])) < 0.3
    torch.testing.assert_close(whitening.inverse(whitened), rows)
    jacobians = torch.vmap(torch.func.jacrev(lambda row: whitening(row)[0]))(rows[:9])
    torch.testing.assert_close(log_slope[:9], jacobians.slogdet().logabsdet)


@pytest.mark.parametrize(("draw", "entropy"), [(generated.gaussians, 2.83), (generated.roll, 2.68)])
def test_a_generated_density_has_its_published_entropy(draw, entropy, rng):
    assert histogram_entropy(draw(10**6, rng)) == pytest.approx(entropy, abs=0.02)


def test_the_checkerboard_fills_eight_squares_evenly(rng):
    points = generated.checkerboard(10**6, rng)
    assert (np.floor(points / 2).sum(1) % 2 == 0).all()
    assert histogram_entropy(points) == pytest.approx(math.log(32), abs=0.01)


def histogram_entropy(points):
    counts = np.histogram2d(*points.T, bins=200, range=[[-5, 5]] * 2)[0]
    return stats.entropy(counts.ravel()) + math.log(0.05**2)


def test_a_flow_that_cheats_its_steps_still_reports_a_density(run):
    result = run(
        "data=gaussians",
        *SMALL,
        "solver.steps=1",
        "optimizer.lr=0.05",
        "trainer.max_steps=150",
        "trainer.limit_val_batches=0",
    )
    metrics = result.metrics
    assert metrics["train/loss"] < 2.5 < metrics["test/nll"]
    assert metrics["solver/gap"] > 1 and "too coarse" in metrics["solver/warning"]
    assert metrics["solver/inverse_error"] > 0.1


def test_a_tables_density_is_in_its_own_units(run, saved, rng):
    angle = rng.uniform(0, np.pi, 1500)
    scales, offsets = np.array([1e3, 1e-2]), np.array([1e9, -5.0])
    rows = offsets + scales * (np.c_[np.cos(angle), np.sin(angle)] + rng.normal(0, 0.1, (1500, 2)))
    result = run(*saved(p=rows[:, 0], e=rows[:, 1]), "trainer.max_steps=150")
    flow, metrics, parts = (
        relode.load(result.folder),
        result.metrics,
        pd.read_csv(result.folder / "split.csv").part,
    )
    for part in ("train", "val", "test"):
        assert -flow.log_prob(rows[parts == part]).mean() == pytest.approx(metrics[f"{part}/nll"], abs=1e-6)
    train, test = ((rows[parts == part] - offsets) / scales for part in ("train", "test"))
    gaussian = (
        -stats.multivariate_normal(train.mean(0), np.cov(train.T)).logpdf(test).mean() + np.log(scales).sum()
    )
    assert metrics["gaussian/test/nll"] == pytest.approx(gaussian)
    assert (
        metrics["test/nll"] < gaussian - 0.7
        and metrics["test/inverse_error"] < 1e-3
        and metrics["backend"] == "fused"
    )

    axis = np.linspace(-2.5, 2.5, 81)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    masses = flow.log_prob(offsets + scales * grid).exp().numpy() * scales.prod() * (axis[1] - axis[0]) ** 2
    assert masses.sum() == pytest.approx(1, abs=0.005)
    samples = (flow.sample(4000).numpy() - offsets) / scales
    np.testing.assert_allclose(samples.T @ samples / 4000, grid.T * masses @ grid, atol=0.03)
    assert flow.log_prob(rows[:1]) == pytest.approx(
        flow.log_prob(np.r_[rows[:1], [[0.0, 1e6]]])[:1], abs=1e-5
    )
    assert flow.log_prob(torch.zeros(0, 2)).shape == (0,) and flow.sample(0).shape == (0, 2)
    for wrong, cause in ((rows[0], "shape"), ([[np.nan, 0]], "NaN")):
        with pytest.raises(relode.InputError, match=cause):
            flow.log_prob(wrong)


def test_a_small_table_stops_early_on_its_best_weights(run, saved, rng):
    result = run(*saved(a=rng.normal(size=80), b=rng.normal(size=80), c=rng.normal(size=80))[:-1])
    curve = pd.read_json(result.folder / "curves.json")["val/nll"]["values"]
    assert result.metrics["steps"] < 500
    assert result.metrics["val/nll"] == pytest.approx(min(curve)) and min(curve) < curve[-1]


@pytest.mark.parametrize(
    "choice", ["model.trace=hutchinson", "solver=dopri5 gradient=adjoint model.kinetic=0.1"]
)
@pytest.mark.slow
def test_the_gradient_passes_its_test(run, choice):
    trained = run(
        "data=roll",
        *SMALL,
        *choice.split(),
        "solver.max_step=0.25",
        "trainer.max_steps=3",
        "trainer.precision=64",
    )
    assert run("action=gradcheck", f"run={trained.folder}").metrics["gradcheck/passed"]


def test_many_columns_get_hutchinsons_estimate_without_a_closed_form(run, saved, rng):
    overrides = saved(**{f"c{index}": rng.normal(size=100) for index in range(6)})[:-1]
    for hidden, trace in (("[8,8]", "exact"), ("[8,8,8]", "hutchinson")):
        result = run(*overrides, f"field.hidden={hidden}", "trainer.max_steps=2")
        assert relode.load(result.folder).trace == trace


def test_a_run_goes_on_to_the_same_weights(run):
    arguments = ["data=roll", *SMALL, "data.points=300", "optimizer=adam", "optimizer.schedule=constant"]
    whole, part = run(*arguments, "trainer.max_steps=25"), run(*arguments, "trainer.max_steps=14")
    assert (
        run(f"resume={part.folder}", "trainer.max_steps=25").metrics["test/nll"] == whole.metrics["test/nll"]
    )


@pytest.mark.slow
def test_two_ranks_train_a_flow(run, saved, rng):
    x, y = generated.roll(3000, rng).T
    metrics = run(*saved(x=x, y=y), "trainer.devices=2", "trainer.max_steps=150").metrics
    assert metrics["test/nll"] < metrics["gaussian/test/nll"] - 0.1
