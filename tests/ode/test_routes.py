"""Where torchdiffeq is silently wrong, each of relode's routes gives the closed form, or raises."""

import itertools
import math
from functools import partial

import pytest
import torch
from routes import ROUTES
from torch import nn

import relode

ONE, SPAN = torch.ones(1, dtype=torch.float64), torch.tensor([0.0, 1.0], dtype=torch.float64)


class Field(nn.Module):
    def __init__(self, rule, k=1.0):
        super().__init__()
        self.rule, self.k = rule, nn.Parameter(torch.tensor(k, dtype=torch.float64))

    def forward(self, t, y):
        return self.rule(self, t, y)


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


@pytest.fixture
def odeint(route):
    return partial(route, relode.odeint)


@pytest.fixture
def adjoint(route):
    return partial(route, relode.odeint_adjoint)


def slope(value, by):
    return torch.autograd.grad(value.sum(), by)[0].sum().item()


@pytest.mark.parametrize("rate", [0.1, 2, 30])
@pytest.mark.parametrize("level", [0, 3])
def test_a_state_at_rest_has_its_gradient(odeint, rate, level):
    for span, tolerance, outputs in itertools.product([0.5, 5], [1e-3, 1e-5, 1e-7], [2, 7]):
        field = Field(lambda f, t, y: f.k - rate * (y - level), k=0.0)
        times = torch.linspace(0, span, outputs, dtype=torch.float64)
        states = odeint(field, level * ONE, times, rtol=tolerance, atol=tolerance)
        expected = (-torch.expm1(-rate * times) / rate).sum().item()
        assert slope(states, field.k) == pytest.approx(expected, rel=max(1e-3, 10 * tolerance))


def test_a_state_at_rest_forgets_its_start(odeint):
    y0 = (0 * ONE).requires_grad_()
    assert abs(slope(odeint(lambda t, y: -5 * y, y0, 10 * SPAN)[-1], y0)) < 1e-4


def test_a_short_pulse_is_not_stepped_over(odeint):
    times = torch.arange(101, dtype=torch.float64)
    assert odeint(lambda t, y: 0 * y + (t > 50) * (t < 52), ONE, times)[-1].item() == pytest.approx(
        3, abs=1e-3
    )


@pytest.mark.parametrize("rate", [20, 50])
def test_the_adjoint_of_a_decay_is_right(adjoint, rate):
    field = Field(lambda f, t, y: torch.stack([-rate * y[0], f.k * y[0]]))
    states = adjoint(field, ONE.new_tensor([1, 0]), SPAN)
    assert slope(states[-1, 1], field.k) == pytest.approx(1 / rate, rel=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"method": "rk4", "options": {"step_size": 0.005}}], ids=["dopri5", "rk4"]
)
def test_the_adjoint_of_a_relaxation_is_right(adjoint, options):
    """The second state gathers k·(1 − y), whose integral is 1/60."""
    field = Field(lambda f, t, y: torch.stack([60 * (1 - y[0]), f.k * (1 - y[0])]))
    states = adjoint(field, ONE.new_zeros(2), SPAN, **options)
    assert slope(states[-1, 1], field.k) == pytest.approx(1 / 60, rel=1e-3)


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize("times", [[0, 1], [0, 0.01, 0.9, 1], [[0, 0], [1, 0.8]]], ids=str)
def test_solves_adjoint_of_a_decay_is_right(backend, times):
    field = Field(lambda f, t, y: torch.stack([-40 * y[:, 0], f.k * y[:, 0]], dim=1))
    y0 = ONE.new_tensor([[1, 0], [1, 0]])
    states = relode.solve(field, y0, ONE.new_tensor(times), gradient="adjoint", backend=backend)
    assert slope(states[-1, :, 1], field.k) == pytest.approx(2 / 40, rel=1e-4)


def test_the_adjoint_sees_the_attributes_of_its_own_solve(adjoint):
    field, loss = Field(lambda f, t, y: -f.k * f.settings.gain * y), 0
    field.settings = type("Settings", (), {})()
    for field.settings.gain in (1.0, 3.0):
        loss = loss + adjoint(field, ONE, SPAN)[-1]
    assert slope(loss, field.k) == pytest.approx(-math.exp(-1) - 3 * math.exp(-3), rel=1e-5)


def test_a_second_derivative_through_the_adjoint_is_right_or_refused(adjoint, route):
    def hessian():
        field = Field(lambda f, t, y: -y)
        return torch.autograd.functional.hessian(lambda y0: adjoint(field, y0, SPAN)[-1].square().sum(), ONE)

    if route is ROUTES["torchdiffeq"]:
        with pytest.raises(relode.InputError, match="second derivatives"):
            hessian()
    else:
        assert hessian().item() == pytest.approx(2 * math.exp(-2), rel=1e-5)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_adjoint_leaves_running_statistics_alone(backend):
    field = Field(lambda f, t, y: f.norm(y))
    field.norm = nn.BatchNorm1d(1).double()
    states = relode.odeint_adjoint(field, ONE * torch.arange(4)[:, None], SPAN, backend=backend)
    before = int(field.norm.num_batches_tracked)
    states[-1].square().sum().backward()
    assert int(field.norm.num_batches_tracked) == before


def test_unstable_fixed_steps_are_flagged(odeint):
    with pytest.warns(relode.AccuracyWarning, match="too long"):
        odeint(lambda t, y: -50 * y, ONE, torch.linspace(0, 1, 6, dtype=torch.float64), method="rk4")


@pytest.mark.parametrize("name", ["kernels", "pytorch"])
def test_the_start_may_be_overwritten_before_the_backward_pass(name):
    field, y0 = Field(lambda f, t, y: f.k - y, k=0.0), ONE.clone()
    end = ROUTES[name](relode.odeint, field, y0, SPAN)[-1]
    y0.copy_(end.detach())
    assert slope(end, field.k) == pytest.approx(1 - 1 / math.e, rel=1e-5)


@pytest.mark.parametrize("function", [relode.odeint, relode.odeint_adjoint])
@pytest.mark.parametrize("method", ["dopri5", "bosh3", "rk4"])
def test_the_times_get_their_gradient(function, method):
    times = torch.linspace(0.2, 1, 30, dtype=torch.float64).requires_grad_()
    states = function(Field(lambda f, t, y: f.k * t * y), ONE, times, method=method)
    (found,) = torch.autograd.grad(states.sum(), times)
    (expected,) = torch.autograd.grad(((times**2 - times[0] ** 2) / 2).exp().sum(), times)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("solve", [relode.solve, relode.odeint])
def test_torch_func_with_adaptive_steps_gets_a_clear_refusal(solve):
    with pytest.raises(relode.InputError, match=r"torch\.func"):
        torch.vmap(lambda y0: solve(lambda t, y: -y, y0, SPAN))(torch.ones(3, 1, dtype=torch.float64))


def test_the_limits_hold_from_python():
    with pytest.raises(relode.InputError, match="limit"):
        relode.MLPField(state=2, hidden=[4096] * 10)
    with pytest.raises(relode.InputError, match="from 1 to 100,000"):
        relode.solve(lambda t, y: -y, ONE, SPAN, solver=relode.FixedStep("euler", 10**9))


@pytest.mark.parametrize(
    ("hidden", "batch", "backend"),
    [(50, 500, "fused"), (200, 3, "fused"), (128, 256, "fused"), (1000, 3, "torch")],
)
@pytest.mark.parametrize("is_built_in", [True, False])
def test_auto_keeps_dense_layers_on_the_kernels_while_they_compile_quickly(
    hidden, batch, backend, is_built_in, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    field, stats = relode.MLPField(2, [hidden, hidden]), relode.Stats()
    given = field if is_built_in else lambda t, y: field(t, y)
    relode.solve(given, torch.ones(batch, 2), [0, 1], solver=relode.FixedStep("euler", 5), stats=stats)
    assert stats.backend == backend


def test_auto_leaves_to_pytorch_what_the_kernels_would_repeat_for_every_sample():
    net, stats = torch.nn.Sequential(torch.nn.Linear(1, 400), torch.nn.Linear(400, 400)), relode.Stats()
    relode.solve(
        lambda t, y: net(t.view(1))[:2] * y,
        torch.ones(2000, 2),
        [0, 1],
        solver=relode.FixedStep(steps=2),
        stats=stats,
    )
    assert "so large" in stats.reason


@pytest.mark.parametrize(("steps", "backend"), [(1, "torch"), (2, "fused")])
def test_a_very_short_solve_is_not_recorded(steps, backend):
    stats = relode.Stats()
    relode.solve(lambda t, y: -y, torch.ones(2), [0, 1], solver=relode.FixedStep(steps=steps), stats=stats)
    assert stats.backend == backend
