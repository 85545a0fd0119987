"""relode's odeint, odeint_adjoint and odeint_event beside torchdiffeq's."""

import inspect
import math
from functools import partial

import pytest
import torch
import torchdiffeq
from routes import ROUTES
from torch import nn

import relode

FUNCTIONS = ["odeint", "odeint_adjoint"]
TIMES = torch.tensor([0, 0.07, 0.3, 0.35, 1.1], dtype=torch.float64)
pytestmark = pytest.mark.filterwarnings("error::relode.AccuracyWarning")


class Net(nn.Module):
    def __init__(self, timed=True):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 9), nn.Tanh(), nn.Linear(9, 2)).double()
        self.log_rate, self.unused = (
            nn.Parameter(torch.zeros(()).double()),
            nn.Parameter(torch.ones(2).double()),
        )
        self.timed = timed

    def forward(self, t, y):
        if isinstance(y, tuple):
            return self(t, y[0]), y[0].square().sum(-1) - y[1]
        return self.net(y**3) * (torch.cos(2 * t) if self.timed else 1) - self.log_rate.exp() * y


def results(library, name, field, y0, times=TIMES, **options):
    parts = [part.clone().requires_grad_() for part in (y0 if isinstance(y0, tuple) else [y0])]
    states = getattr(library, name)(
        field, tuple(parts) if isinstance(y0, tuple) else parts[0], times, **options
    )
    loss = sum(part.abs().sin().sum() for part in (states if isinstance(y0, tuple) else [states]))
    sources = [*parts, *field.parameters(), *[times] * times.requires_grad]
    return states, *torch.autograd.grad(loss, sources, allow_unused=True)


def distance(found, expected):
    pairs = zip(found, expected, strict=True)
    return max(
        distance(a, b) if isinstance(a, tuple) else (a - b).abs().max().item()
        for a, b in pairs
        if b is not None
    )


@pytest.mark.parametrize("name", [*FUNCTIONS, "odeint_event"])
def test_the_arguments_are_torchdiffeqs_and_two_more(name):
    own, theirs = (inspect.signature(getattr(library, name)).parameters for library in (relode, torchdiffeq))
    assert [each for each in own if each not in ("backend", "stats")] == list(theirs)
    assert all(own[key].default == each.default for key, each in theirs.items() if key != "odeint_interface")


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("options", [None, {"step_size": 0.13}, {"step_size": 1.1 / 49}], ids=str)
@pytest.mark.parametrize("method", ["euler", "midpoint", "heun2", "heun3", "rk4"])
def test_fixed_steps_agree_with_torchdiffeq(method, options, direction, name):
    arguments = name, Net(), torch.randn(3, 2).double() / 2, direction * TIMES
    found = results(relode, *arguments, method=method, options=options, backend="fused")
    torch.testing.assert_close(
        found, results(torchdiffeq, *arguments, method=method, options=options), rtol=0, atol=1e-10
    )


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("case", ["autonomous", "tuple", "backward", "float32"])
@pytest.mark.parametrize(
    ("method", "tolerance"), [("dopri5", 1e-6), ("dopri8", 1e-6), ("bosh3", 1e-4), ("adaptive_heun", 1e-3)]
)
def test_adaptive_steps_are_as_close_to_a_tight_reference_as_torchdiffeqs(method, tolerance, case, name):
    field, y0, times = Net(timed=case != "autonomous"), torch.randn(3, 2).double() / 2, TIMES
    y0, times = (
        (y0, torch.ones(3).double()) if case == "tuple" else y0,
        -times if case == "backward" else times,
    )
    exact = results(relode, "odeint", field, y0, times, method="rk4", options={"step_size": 1e-3 * 2.5})
    if case == "float32":
        field, y0 = field.float(), y0.float()
    options = {"method": method, "rtol": tolerance, "atol": tolerance}
    own = distance(results(relode, name, field, y0, times, backend="fused", **options), exact)
    assert own <= max(
        2 * distance(results(torchdiffeq, name, field, y0, times, **options), exact), 10 * tolerance
    )


@pytest.mark.parametrize(
    "options",
    [
        {"options": {"first_step": 0.01, "max_step": 0.05, "max_num_steps": 500, "dtype": torch.float64}},
        {"adjoint_options": {"norm": "seminorm"}, "adjoint_rtol": 1e-8, "adjoint_atol": torch.tensor(1e-10)},
        {"adjoint_method": "rk4", "adjoint_options": {"step_size": 0.02}},
        {"method": "rk4", "adjoint_method": "dopri8"},
    ],
    ids=str,
)
def test_the_adjoints_options_are_taken_on_the_kernels(options):
    arguments = "odeint_adjoint", Net(), torch.randn(3, 2).double() / 2
    found = results(relode, *arguments, backend="fused", **options)
    torch.testing.assert_close(found, results(torchdiffeq, *arguments, **options), rtol=0, atol=1e-5)


def test_the_adjoint_reaches_only_its_adjoint_params():
    field, y0 = Net(), torch.randn(3, 2).double()
    options = {"method": "rk4", "adjoint_params": [field.log_rate, field.unused]}
    found = results(relode, "odeint_adjoint", field, y0, backend="fused", **options)
    torch.testing.assert_close(found, results(torchdiffeq, "odeint_adjoint", field, y0, **options))
    assert found[-1] is None


@pytest.mark.parametrize("route", ROUTES)
def test_the_adjoint_reaches_every_tensor_that_the_field_uses_once(route):
    field, y0 = Net(), torch.ones(2).double()
    del field.log_rate
    code = torch.zeros((), dtype=torch.float64, requires_grad=True)
    for source in (field.unused, code):
        gradients = []
        for odeint in (partial(ROUTES[route], relode.odeint_adjoint), torchdiffeq.odeint):
            field.log_rate = source.sum() / 2
            gradients += torch.autograd.grad(odeint(field, y0, TIMES)[-1].sum(), source)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


class Called(Net):
    def callback_step(self, t0, y0, dt):
        self.steps = self.steps + 1


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            {"method": "fehlberg2", "rtol": 1e-3, "atol": 1e-3, "options": {"max_step": 0.05}},
            "method fehlberg2",
        ),
        ({"method": "explicit_adams"}, "method explicit_adams"),
        ({"method": "rk4", "options": {"step_size": 0.2, "interp": "cubic"}}, "option interp"),
        ({"method": "euler", "options": {"perturb": True}}, "option perturb"),
        ({"options": {"safety": 0.8}, "rtol": 1e-3}, "option safety"),
        ({"options": {"norm": lambda error: error.abs().max()}, "rtol": 1e-3}, "option norm"),
        (
            {"times": TIMES.clone().requires_grad_(), "method": "rk4", "options": {"step_size": 0.1}},
            "times that lie",
        ),
        ({"field": Called(), "method": "euler"}, "callbacks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_kernels_lack_is_done_by_torchdiffeq(change, reason, name):
    arguments, stats = {"field": Net(), "y0": torch.randn(3, 2).double() / 2} | change, relode.Stats()
    arguments["field"].steps = 0
    found = results(relode, name, stats=stats, **arguments)
    steps = arguments["field"].steps
    torch.testing.assert_close(found, results(torchdiffeq, name, **arguments), rtol=0, atol=0)
    assert arguments["field"].steps == 2 * steps
    assert stats.backend == "torch"
    assert reason in stats.reason


def test_a_complex_state_is_solved():
    states = relode.odeint(lambda t, y: 1j * y, torch.ones(1, dtype=torch.complex128), TIMES)
    torch.testing.assert_close(states[:, 0], torch.exp(1j * TIMES), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_event_has_its_time_and_gradient(name):
    height, stats = torch.tensor(5.0, dtype=torch.float64, requires_grad=True), relode.Stats()

    class Falling(nn.Module):
        def forward(self, t, state):
            return state[1], torch.full_like(state[1], -10)

    options = {
        "event_fn": lambda t, state: state[0],
        "odeint_interface": getattr(relode, name),
        "stats": stats,
    }
    time, _ = relode.odeint_event(Falling(), (height, 0 * height.detach()), TIMES[0], **options)
    assert (time.item(), torch.autograd.grad(time, height)[0].item()) == pytest.approx((1, 0.1))
    assert stats.reason == "the kernels have no events"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives_are_right_on_the_kernels(name):
    class Decay(nn.Module):
        def forward(self, t, y):
            return -self.rate.exp() * y

    field, y0 = Decay(), torch.ones(1).double()
    field.rate = nn.Parameter(torch.zeros(()).double())
    end = getattr(relode, name)(field, y0, TIMES, backend="fused")[-1].sum()
    (slope,) = torch.autograd.grad(end, field.rate, create_graph=True)
    assert torch.autograd.grad(slope, field.rate)[0].item() == pytest.approx(
        (1.1**2 - 1.1) * math.exp(-1.1), rel=1e-4
    )


def test_a_slope_may_broadcast_to_the_state():
    states = relode.odeint(lambda t, y: torch.cos(t), torch.zeros(3, 2).double(), TIMES, backend="fused")
    torch.testing.assert_close(states, TIMES.sin()[:, None, None].expand(-1, 3, 2), rtol=0, atol=1e-6)


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_a_reused_buffer_is_right_where_torchdiffeq_is_not(backend):
    buffer = torch.zeros(1).double()
    states = relode.odeint(
        lambda t, y: torch.neg(y, out=buffer), buffer + 1, TIMES, method="rk4", backend=backend
    )
    torch.testing.assert_close(states[:, 0], torch.exp(-TIMES), rtol=0, atol=2e-3)


def test_a_system_at_rest_has_its_gradient_where_torchdiffeq_has_not():
    inflow = torch.zeros((), dtype=torch.float64, requires_grad=True)
    relode.odeint(lambda t, y: inflow - 5 * y, torch.zeros(1).double(), 10 * TIMES)[-1].backward()
    assert inflow.grad.item() == pytest.approx(0.2, rel=1e-3)


def test_failures_come_as_programs_for_torchdiffeq_expect_them():
    y0, times = torch.ones(1).double(), torch.tensor([0.0, 2.0])
    with pytest.raises(AssertionError, match="Blow-up") as caught:
        relode.odeint(lambda t, y: y * y, y0, times, backend="fused")
    assert isinstance(caught.value, relode.SolveError)
    with pytest.raises(AssertionError, match="budget"):
        relode.odeint(lambda t, y: y, y0, times, options={"max_num_steps": 3}, backend="fused")
    with pytest.warns(relode.AccuracyWarning, match="non-finite"):
        assert relode.odeint(lambda t, y: (-y).sqrt(), y0, times, method="euler", backend="fused")[-1].isnan()
    with pytest.raises(ValueError, match="Invalid method"):
        relode.odeint(lambda t, y: y, y0, times, method="rk5")
    with pytest.raises(ValueError, match="adjoint_params"):
        relode.odeint_adjoint(lambda t, y: y, y0, times)
    with pytest.raises(AssertionError, match="strictly"):
        relode.odeint(lambda t, y: y, y0, times[[0, 1, 0]])


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("method", ["dopri5", "adaptive_heun"])
def test_a_long_solve_goes_on_after_the_kernel_pauses(method, name, monkeypatch):
    arguments, options = (name, Net(), torch.randn(3, 2).double()), {"method": method, "rtol": 1e-4}
    expected = results(relode, *arguments, **options)
    monkeypatch.setattr("relode.ode.cpu.systems.STEPS_AT_A_TIME", 3)
    monkeypatch.setattr("relode.ode.cpu.engine.MOST_RECOMPUTED", 0)
    torch.testing.assert_close(results(relode, *arguments, **options), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_kernels_run_without_autograd(mode):
    field, y0 = Net(), torch.randn(3, 2).double()
    with mode():
        found = relode.odeint_adjoint(field, y0, TIMES, method="rk4", backend="fused")
        torch.testing.assert_close(found, torchdiffeq.odeint(field, y0, TIMES, method="rk4"))
