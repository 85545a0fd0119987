"""`per_sample=True`: each row takes its own steps, on both engines and in every gradient mode."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import relode
from relode import Adaptive, FixedStep, solve

BACKENDS = pytest.mark.parametrize("backend", ["fused", "torch"])
GRADIENTS = pytest.mark.parametrize("gradient", ["direct", "checkpoint", "adjoint"])
OWN = Adaptive(rtol=1e-7, atol=1e-9, per_sample=True)


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def van_der_pol(mu):
    return lambda t, y: torch.stack([y[:, 1], mu * (1 - y[:, 0] ** 2) * y[:, 1] - y[:, 0] + t[:, 0].sin()], 1)


def by_scipy(mu, times):
    def slope(t, y):
        return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0] + np.sin(t)]

    return solve_ivp(slope, (times[0], times[-1]), [2, 0], "DOP853", times, rtol=1e-12, atol=1e-13).y.T


@BACKENDS
@GRADIENTS
@pytest.mark.parametrize("method", ["dopri5", "dopri8", "radau5"])
def test_states_and_gradients_are_scipys(backend, gradient, method):
    rates, times = [0.1, 1.0, 3.0], [0, 0.5, 2]
    mu, y0 = doubles(rates).requires_grad_(), doubles([[2, 0]] * 3)
    solver = Adaptive(method, 1e-6, 1e-8, per_sample=True)
    options = {"adjoint_solver": OWN} if gradient == "adjoint" else {}
    states = solve(van_der_pol(mu), y0, times, solver=solver, gradient=gradient, backend=backend, **options)
    states.sum().backward()
    np.testing.assert_allclose(states.detach(), np.stack([by_scipy(x, times) for x in rates], 1), atol=2e-5)
    differences = [(by_scipy(x + 1e-5, times) - by_scipy(x - 1e-5, times)).sum() / 2e-5 for x in rates]
    np.testing.assert_allclose(mu.grad, differences, rtol=2e-4)


@BACKENDS
@GRADIENTS
def test_a_row_does_not_depend_on_its_batch(backend, gradient):
    def solved(rates):
        mu, y0 = doubles(rates).requires_grad_(), doubles([[2, 0]] * len(rates)).requires_grad_()
        solver = Adaptive(rtol=1e-4, atol=1e-4, per_sample=True)
        states = solve(van_der_pol(mu), y0, [0, 1, 3], solver=solver, gradient=gradient, backend=backend)
        of_mu, of_start = torch.autograd.grad(states.square().sum(), [mu, y0])
        return states[:, -1], of_mu[-1], of_start[-1]

    for others in ([9.0], np.linspace(0.1, 8, 6), np.linspace(0.1, 8, 40)):
        torch.testing.assert_close(solved([*others, 1.5]), solved([1.5]), rtol=1e-9, atol=1e-11)


@GRADIENTS
@pytest.mark.parametrize("control", ["constant", "piecewise_constant", "piecewise_linear"])
@pytest.mark.parametrize("batch", [2, 11, 35])
def test_both_engines_agree_with_inputs_and_changing_weights(gradient, control, batch):
    nodes = 1 if control == "constant" else 3
    field = relode.MLPField(2, [7], inputs=1, control=control, nodes=nodes).double()
    for weight in field.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    y0, inputs = (
        torch.randn(batch, 2).double().requires_grad_(),
        torch.randn(3, batch, 1).double().requires_grad_(),
    )

    def results(solver, backend, gradient=gradient):
        stats, options = relode.Stats(), {"inputs": inputs, "hold": "linear", "gradient": gradient}
        states = solve(field, y0, [1, 0.4, 0], solver=solver, backend=backend, stats=stats, **options)
        gradients = torch.autograd.grad(states.square().sum(), [y0, inputs, *field.parameters()])
        return (states, *gradients), stats.forward_evaluations

    solver = Adaptive(rtol=1e-6, atol=1e-7, per_sample=True)
    (fused, count), (plain, plain_count) = results(solver, "fused"), results(solver, "torch")
    torch.testing.assert_close(fused, plain, rtol=1e-8, atol=1e-8)
    assert count == plain_count
    torch.testing.assert_close(
        fused, results(Adaptive(rtol=1e-11, atol=1e-11), "fused", "direct")[0], rtol=1e-3, atol=1e-3
    )


@BACKENDS
def test_a_tuple_and_times_of_their_own_are_followed(backend):
    rates, times = doubles([[1.0], [30.0], [0.1]]), doubles([[0, 0, 1], [1, 0.1, 1], [2, 0.2, 5]])
    y0 = torch.ones(3, 2).double(), torch.zeros(3).double()
    decayed, clock = solve(lambda t, y: (-rates * y[0], t[:, 0]), y0, times, solver=OWN, backend=backend)
    torch.testing.assert_close(decayed[..., 0], (-rates.T * (times - times[0])).exp(), rtol=1e-6, atol=1e-8)
    torch.testing.assert_close(clock, (times**2 - times[0] ** 2) / 2)


@BACKENDS
@GRADIENTS
def test_a_row_at_rest_gets_its_gradient(backend, gradient):
    y0, force = doubles([[0, 0], [1, 0], [0, 1]]).requires_grad_(), doubles([[0.0]] * 3).requires_grad_()

    def field(t, y):
        return torch.cat([y[:, 1:], force - 25 * y[:, :1]], 1)

    solve(field, y0, [0, 4], solver=OWN, gradient=gradient, backend=backend)[-1, :, 0].sum().backward()
    np.testing.assert_allclose(y0.grad, [[np.cos(20), np.sin(20) / 5]] * 3, rtol=1e-3)
    np.testing.assert_allclose(force.grad, (1 - np.cos(20)) / 25, rtol=1e-3)


@BACKENDS
@GRADIENTS
def test_a_try_that_meets_a_nan_spoils_no_gradient(backend, gradient):
    """The first try of the fast row overshoots zero."""
    rate, speeds = doubles(1.0).requires_grad_(), doubles([[1.0], [400.0], [2.0]])

    def field(t, y):
        return rate * speeds * (0.1 - y.sqrt() ** 2)

    solve(field, torch.ones(3, 1).double(), [0, 1], solver=OWN, gradient=gradient, backend=backend)[
        -1
    ].sum().backward()
    assert rate.grad.item() == pytest.approx(-(0.9 * speeds * (-speeds).exp()).sum().item(), rel=1e-4)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    "field",
    [lambda t, y: y.mean(0) - y, lambda t, y: y.roll(2, 0), lambda t, y: (t > 0.7) * y[0].detach() - y],
    ids=["mean", "ring", "later"],
)
@pytest.mark.parametrize("batch", [4, 12])
def test_rows_that_interact_are_refused(backend, field, batch):
    with pytest.raises(relode.InputError, match="act on each other"):
        solve(field, torch.zeros(batch, 2), [0, 1], solver=OWN, backend=backend)


@BACKENDS
def test_a_failure_names_its_row(backend):
    with pytest.raises(relode.SolveError, match="row 1") as failure:
        solve(lambda t, y: y**2, doubles([[0.1], [1], [0.2]]), [0, 2], solver=OWN, backend=backend)
    assert failure.value.reason == "blow-up" and failure.value.time == pytest.approx(1, abs=1e-4)


def test_a_sample_may_need_more_steps_than_there_was_room_for():
    speeds, y0 = torch.cat([torch.ones(40), torch.tensor([150.0])]).double()[:, None], doubles([[1, 0]] * 41)
    end = solve(lambda t, y: speeds * y.flip(1) * doubles([1, -1]), y0, [0, 3], solver=OWN, backend="fused")[
        -1
    ]
    torch.testing.assert_close(end[:, :1], (3 * speeds).cos(), rtol=0, atol=1e-4)


@BACKENDS
def test_only_the_adjoint_may_take_own_steps_and_second_derivatives_are_right(backend):
    rate, y0 = doubles(0.7).requires_grad_(), doubles([[1.0], [2.0], [3.0]])
    options = {
        "solver": FixedStep(steps=20),
        "gradient": "adjoint",
        "adjoint_solver": OWN,
        "backend": backend,
    }
    expected = -6 * np.exp(-0.7)
    (found,) = torch.autograd.grad(solve(lambda t, y: -rate * y, y0, [0, 1], **options)[-1].sum(), rate)
    assert found.item() == pytest.approx(expected, rel=1e-6)
    end = solve(lambda t, y: -rate * y, y0, [0, 1], solver=OWN, backend=backend)[-1].sum()
    (second,) = torch.autograd.grad(torch.autograd.grad(end, rate, create_graph=True), rate)
    assert second.item() == pytest.approx(-expected, rel=1e-5)


def test_the_command_takes_it(run):
    arguments = (
        "solver=dopri5",
        "solver.rtol=1e-3",
        "solver.atol=1e-3",
        "solver.per_sample=true",
        "data.points=40",
    )
    folder = run(*arguments, "trainer.max_steps=2").folder
    model, points = relode.load(folder), torch.randn(30, 2).double()
    torch.testing.assert_close(model(points)[:1], model(points[:1]), rtol=1e-10, atol=1e-12)
