"""Gradients for the times and the inputs, jumps, and tolerances for each component, on the kernels."""

import numpy as np
import pytest
import torch
import torchdiffeq
from hypothesis import given, settings
from hypothesis import strategies as st

import relode
from relode import Adaptive, FixedStep, solve

SOLVERS = [
    FixedStep("rk4", 2),
    FixedStep("euler", 3),
    Adaptive(rtol=1e-9, atol=1e-10),
    Adaptive("radau5", 1e-6, 1e-8),
]


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


@settings(max_examples=60)
@given(st.data())
def test_the_kernels_give_pytorchs_gradients_for_times_and_inputs(data):
    def draw(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(draw(*range(100)))
    batch, solver, hold = draw(1, 2, 5, 37), draw(*SOLVERS), draw(None, "zoh", "linear")
    gradient = draw("direct", "checkpoint", *["adjoint"] * (solver.method != "radau5"))
    gain, y0 = torch.randn(2, 2).double().requires_grad_(), torch.randn(batch, 2).double()
    times = (
        torch.rand(draw((3,), (3, batch)))
        .double()
        .add(0.1)
        .cumsum(0)
        .requires_grad_(not hold or draw(True, False))
    )
    inputs = hold and torch.randn(draw((3, 2), (3, batch, 2))).double().requires_grad_()

    def field(t, y, u=None):
        return (y @ gain).tanh() * t.cos() + (0 if u is None else u.exp() * y.sin())

    def results(backend):
        states = solve(
            field, y0, times, solver=solver, gradient=gradient, inputs=inputs, hold=hold, backend=backend
        )
        sources = [each for each in (gain, times, inputs) if each is not None and each.requires_grad]
        return states, *torch.autograd.grad(states.square().sum(), sources)

    tolerance = 1e-10 if isinstance(solver, FixedStep) else 1e-5
    torch.testing.assert_close(results("fused"), results("torch"), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("shape", [(), (3,), (40,), (2, 3, 2)])
def test_the_gradient_for_the_times_is_that_of_the_closed_form(function, shape):
    times, y0, rate = (
        doubles([0.5, 1, 2]).requires_grad_(),
        torch.rand(shape).double(),
        doubles(0.3).requires_grad_(),
    )
    options = {"adjoint_params": [rate]} if function == "odeint_adjoint" else {}
    states = getattr(relode, function)(
        lambda t, y: (-rate * t * y[0], y[0]), (y0, y0), times, backend="fused", **options
    )[0]
    exact = y0.sum() * (-rate * (times**2 - times[0] ** 2) / 2).exp()
    found, expected = (torch.autograd.grad(each.sum(), [times, rate]) for each in (states, exact))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)


def test_second_derivatives_reach_times_and_inputs():
    times, inputs = doubles([0, 0.4, 1]).requires_grad_(), torch.randn(3, 2, 1).double().requires_grad_()

    def states(times, inputs):
        options = {"solver": FixedStep("heun2"), "inputs": inputs, "hold": "linear", "backend": "fused"}
        return solve(lambda t, y, u: (u * y).sin() + t, torch.ones(2, 1).double(), times, **options)

    assert torch.autograd.gradcheck(states, (times, inputs))
    assert torch.autograd.gradgradcheck(lambda inputs: states(times.detach(), inputs), inputs)


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_jumps_cost_neither_accuracy_nor_steps(function, dtype, sign, backend):
    class Stairs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = torch.nn.Parameter(torch.tensor(0.5, dtype=dtype))

        def forward(self, t, y):
            if backend == "torch":
                t = torch.tensor(t.item(), dtype=dtype)
            return self.rate * y * (1 + (t > 0.3).to(dtype) + (t >= 0).to(dtype))

    field, times, stats = Stairs(), torch.tensor([-1, 0.1, 1], dtype=dtype)[[0, 1, 2][::sign]], relode.Stats()
    options = {
        "rtol": 1e-6,
        "atol": 1e-8,
        "options": {"jump_t": torch.tensor([0.3, 0, 7], dtype=dtype)},
        "stats": stats,
    }
    end = getattr(relode, function)(field, torch.ones(1, dtype=dtype), times, **options)[-1, 0]
    end.backward()
    integral = sign * (1 + 2 * 0.3 + 3 * 0.7)
    expected = np.exp(0.5 * integral) * np.array([1, integral])
    np.testing.assert_allclose([end.item(), field.rate.grad], expected, rtol=2e-5)
    assert stats.backend == backend and stats.forward_evaluations < 100 and stats.backward_evaluations < 150


def test_step_t_shows_the_solver_a_pulse():
    def pulse(t, y):
        return (-(((t - 7) / 0.01) ** 2)).exp() + 0 * y

    arguments, options = (pulse, doubles([0.0]), doubles([0, 10])), {"step_t": doubles([6.97, 7, 7.03])}
    end = relode.odeint(*arguments, options=options, backend="fused")[-1]
    assert end.item() == pytest.approx(0.01 * np.pi**0.5, rel=1e-4)


def small_and_fast(t, y):
    """The second pair turns ten times as fast as the first, and is a billion times smaller."""
    return torch.stack([y[..., 1], -y[..., 0], 10 * y[..., 3], -10 * y[..., 2]], -1)


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("method", ["dopri5", "radau5"])
def test_each_component_may_have_its_tolerance(backend, per_sample, method):
    def error(atol):
        solver = Adaptive(method, 1e-5, atol, per_sample=per_sample)
        end = solve(small_and_fast, doubles([[1, 0, 1e-9, 0]] * 3), [0, 2], solver=solver, backend=backend)[
            -1
        ]
        return (1e9 * end[:, 2] - np.cos(20)).abs().max()

    assert error([1e-5, 1e-5, 1e-14, 1e-14]) < 1e-3 < error(1e-5)


@pytest.mark.parametrize("is_tuple", [False, True])
def test_odeint_takes_tolerances_as_torchdiffeq_does(is_tuple):
    def on_parts(t, y):
        return small_and_fast(t, torch.cat(y, -1)).chunk(2, -1)

    y0, atol, stats = doubles([[1, 0, 1e-9, 0]] * 5), doubles([1e-6, 1e-6, 1e-15, 1e-15]), relode.Stats()
    field, y0, atol = (on_parts, y0.chunk(2, -1), (1e-6, 1e-15)) if is_tuple else (small_and_fast, y0, atol)
    found = relode.odeint(field, y0, doubles([0, 2]), rtol=1e-6, atol=atol, stats=stats)
    assert stats.backend == "fused"
    expected = torchdiffeq.odeint(field, y0, doubles([0, 2]), rtol=1e-6, atol=atol)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("atol", "message"), [([1e-6] * 3, "broadcast to"), ([1e-6, 0], "positive"), ([], "positive")]
)
def test_tolerances_that_do_not_fit_are_refused(atol, message):
    with pytest.raises(relode.InputError, match=message):
        solve(lambda t, y: -y, torch.ones(3, 2), [0, 1], solver=Adaptive(atol=atol))
