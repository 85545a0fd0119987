import math

import numpy as np
import pytest
import torch
import torchdiffeq
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

import relode
from relode import Adaptive, FixedStep, solve
from relode.ode.methods.pairs import PAIRS
from relode.ode.methods.tableaus import TABLEAUS
from relode.ode.solvers import ADAPTIVE_METHODS, Replay

ONE = torch.ones(1, 1, dtype=torch.float64)
PLAIN = [method for method, tableau in TABLEAUS.items() if not tableau.second_half]
SOLVERS = [*(FixedStep(m, 3) for m in PLAIN), *(Adaptive(m, 1e-3, 1e-3) for m in ADAPTIVE_METHODS)]
TIGHT = [FixedStep("rk4", 40), Adaptive("dopri5", 1e-9, 1e-11)]


def named(solver):
    return solver.method


def bell(t, y):
    """From y(0) = 1 the solution is 1/(1 + t²)."""
    return -2 * t * y**2


class Oscillator(torch.nn.Module):
    separable = True

    def forward(self, t, y):
        return torch.stack([y[..., 1], -y[..., 0] + t], -1)


@pytest.mark.parametrize("method", TABLEAUS)
def test_each_fixed_step_method_has_its_order(method):
    exact = torch.tensor([math.cos(2) - math.sin(2) + 2, -math.sin(2) - math.cos(2) + 1], dtype=torch.float64)
    problems = [(Oscillator(), exact.new_tensor([1, 0]), exact), *[(bell, ONE, 1 / 5)] * (method in PLAIN)]
    for field, y0, end in problems:
        counts = np.array([32, 64, 128])
        errors = [(solve(field, y0, [0, 2], solver=FixedStep(method, n))[-1] - end).norm() for n in counts]
        assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(
            TABLEAUS[method].order, abs=0.2
        )


@pytest.mark.parametrize("method", PLAIN)
def test_method_names_mean_what_they_mean_in_torchdiffeq(method):
    times = torch.tensor([0, 0.3, 0.5, 1.2], dtype=torch.float64)
    expected = torchdiffeq.odeint(bell, ONE, times, method=method)
    torch.testing.assert_close(
        solve(bell, ONE, times, solver=FixedStep(method)), expected, rtol=0, atol=1e-14
    )


@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("method", [name for name in PAIRS if name != "adaptive_heun"])
def test_adaptive_steps_are_torchdiffeqs_from_the_same_first_step(method, backend):
    """Its adaptive_heun starts each step with the slope at the last one's Euler estimate."""
    times, options = ONE.new_tensor([0, 2]), {"first_step": 0.1, "step_t": ONE.new_tensor([2])}
    expected = torchdiffeq.odeint(
        lambda t, y: y.cos(), ONE, times, rtol=1e-4, atol=1e-4, method=method, options=options
    )
    found = solve(lambda t, y: y.cos(), ONE, times, solver=Adaptive(method, 1e-4, 1e-4), backend=backend)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("method", ADAPTIVE_METHODS)
def test_adaptive_methods_meet_their_tolerance_between_steps_too(method):
    tolerance = {"dopri8": 1e-11, "dopri5": 1e-9}.get(method, 1e-5)
    times = torch.linspace(0, 2, 12, dtype=torch.float64)
    states = solve(bell, ONE, times, solver=Adaptive(method, tolerance, tolerance))
    assert (states.flatten() - 1 / (1 + times**2)).abs().max() < 30 * tolerance


@pytest.mark.parametrize("solver", TIGHT, ids=named)
@pytest.mark.parametrize("times", [[2, 1.5, 0], [0, 1, 1, 2], [1]], ids=["backward", "repeated", "single"])
def test_times_may_run_backward_repeat_or_be_one(solver, times):
    exact = 1 / (1 + torch.tensor(times, dtype=torch.float64) ** 2)
    for gradient in ("direct", "adjoint", "checkpoint"):
        y0 = exact[0].clone().requires_grad_()
        states = solve(bell, y0, times, solver=solver, gradient=gradient)
        torch.testing.assert_close(states, exact, rtol=0, atol=1e-6)
        (slope,) = torch.autograd.grad(states.sum(), y0)
        torch.testing.assert_close(slope, (exact / exact[0]).square().sum(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("solver", TIGHT, ids=named)
def test_each_trajectory_may_have_times_of_its_own(solver):
    times = torch.tensor([[0, 1, 2], [0.5, 1, 1.5], [1, 1.2, 0.1]], dtype=torch.float64)
    exact = 1 / (1 + times[..., None] ** 2)
    torch.testing.assert_close(solve(bell, exact[0], times, solver=solver), exact, rtol=0, atol=1e-6)


@pytest.mark.parametrize("gradient", ["direct", "adjoint", "checkpoint"])
@pytest.mark.parametrize("solver", SOLVERS, ids=named)
def test_the_field_is_never_evaluated_outside_the_span(solver, gradient):
    seen = []

    def field(t, y):
        seen.append(t.item())
        return -0.01 * y

    for times in ([0.1, 0.3, 0.7], [0.7, 0.1]):
        solve(field, ONE.clone().requires_grad_(), times, solver=solver, gradient=gradient).sum().backward()
    assert min(seen) == 0.1
    assert max(seen) <= 0.7


@pytest.mark.parametrize("solver", SOLVERS, ids=named)
def test_the_precision_of_y0_is_kept(solver):
    states = solve(bell, ONE.float(), np.array([0, 1.0]), solver=solver)
    assert states.dtype == torch.float32
    assert states[-1].item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("layers", [3, 7, 49])
@pytest.mark.parametrize("method", ["euler", "rk4"])
@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_each_step_reads_its_own_layer_in_every_stage(layers, method, backend):
    field = relode.LayerField(1, layers, horizon=0.7, activation="relu").double()
    with torch.no_grad():
        field.weight.zero_()
        field.bias.uniform_(1, 2)
    stats = relode.Stats()
    end = solve(
        field, ONE, [0, 0.7], solver=FixedStep(method, max_step=0.7 / layers), backend=backend, stats=stats
    )
    (shares,) = torch.autograd.grad(end[-1].sum(), field.bias)
    torch.testing.assert_close(shares, torch.full_like(shares, 0.7 / layers), rtol=1e-12, atol=0)
    assert stats.forward_evaluations == stats.backward_evaluations == layers * TABLEAUS[method].stages


def test_adaptive_steps_end_where_the_weights_jump():
    field, y0, stats = relode.LayerField(3, 4).double(), torch.randn(2, 3).double(), relode.Stats()
    states = solve(field, y0, [0, 1], solver=Adaptive(), stats=stats)
    torch.testing.assert_close(
        states, solve(field, y0, [0, 1], solver=FixedStep("rk4", 200)), rtol=0, atol=1e-6
    )
    assert stats.forward_evaluations < 150


@pytest.mark.parametrize("solver", TIGHT, ids=named)
def test_a_stepped_input_gives_the_closed_form(solver):
    times, inputs, exact = [0, 0.5, 1.2, 2], [[1.0], [-2.0], [3.0], [100.0]], [1.0]
    for gap, (u,) in zip(np.diff(times), inputs, strict=False):
        exact.append(u + (exact[-1] - u) * math.exp(-gap))
    lag = relode.MLPField(1, [], inputs=1).double()
    lag.weight0.data = ONE.new_tensor([[[-1, 1]]])
    for field in (lag, lambda t, y, u: u - y):
        states = solve(field, ONE, times, solver=solver, inputs=inputs)
        torch.testing.assert_close(states.flatten(), ONE.new_tensor(exact), rtol=0, atol=1e-8)


@pytest.mark.parametrize("solver", TIGHT, ids=named)
@pytest.mark.parametrize("hold", ["linear", "cubic"])
def test_interpolated_inputs_agree_with_scipy(solver, hold):
    times, values = np.array([0, 0.5, 1.2, 1.5, 2]), np.array([1, -2, 3, 0, 1.0])
    u = CubicSpline(times, values) if hold == "cubic" else lambda t: np.interp(t, times, values)
    expected = solve_ivp(lambda t, y: u(t) - y, (0, 2), [1], t_eval=times, rtol=1e-10, atol=1e-12).y[0]
    states = solve(lambda t, y, u: u - y, ONE, times, solver=solver, inputs=values[:, None], hold=hold)
    np.testing.assert_allclose(states.flatten(), expected, atol=1e-7)


@pytest.mark.parametrize("hold", ["zoh", "linear", "cubic"])
def test_shared_inputs_meet_each_trajectory_at_its_own_times(hold):
    times, inputs, y0 = torch.tensor([[0, 0], [0.3, 1], [1, 1.5]]), torch.randn(3, 1), torch.randn(2, 2, 1)
    options = {"solver": FixedStep(), "inputs": inputs, "hold": hold}
    alone = [solve(lambda t, y, u: u * t - y, y0[i], times[:, i], **options) for i in range(2)]
    torch.testing.assert_close(solve(lambda t, y, u: u * t - y, y0, times, **options), torch.stack(alone, 1))


def test_torchdiffeq_can_solve_a_built_in_field():
    field, y0 = relode.LayerField(2, 3, control="piecewise_linear").double(), torch.randn(3, 2).double()
    times = torch.tensor([0, 1]).double()
    torch.testing.assert_close(
        torchdiffeq.odeint(field, y0, times), solve(field, y0, times), rtol=0, atol=1e-5
    )


def test_a_replayed_solve_has_the_direct_gradient_as_its_derivative():
    solver, y0 = Replay("dopri5", 1e-2, 1e-2), ONE.clone().requires_grad_()

    def twice(y, solver):
        """Each solve has steps of its own, though the field and the number of times are the same."""
        return solve(bell, solve(bell, y, [0, 0.1, 0.2], solver=solver)[-1], [0, 1, 3], solver=solver)

    def replayed(y):
        solver.rewind()
        return twice(y, solver)

    assert torch.autograd.gradcheck(replayed, y0, rtol=1e-7, atol=1e-8)
    torch.testing.assert_close(replayed(y0), twice(y0, Adaptive("dopri5", 1e-2, 1e-2)), rtol=0, atol=1e-14)


def test_leapfrog_is_symplectic():
    field, y0 = relode.HamiltonianField(4, 4, horizon=8.0).double(), torch.randn(1, 4).double()
    flow = relode.Sensitivity(field, y0, [0, 8], solver=FixedStep("leapfrog", 8)).dense()[-4:, -4:]
    form = torch.kron(flow.new_tensor([[0, 1], [-1, 0]]), torch.eye(2))
    torch.testing.assert_close(flow.T @ form @ flow, form, rtol=0, atol=1e-12)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("gradient", ["direct", "adjoint", "checkpoint"])
@pytest.mark.parametrize("solver", TIGHT, ids=named)
def test_a_gpu_gives_the_states_and_gradients_of_the_cpu(solver, gradient):
    field = relode.MLPField(2, [5], inputs=1, nodes=3, control="piecewise_linear").double()
    y0, inputs, found = torch.randn(3, 2).double(), torch.randn(3, 3, 1).double(), []
    for device in ("cpu", "cuda"):
        options = {"solver": solver, "gradient": gradient, "inputs": inputs.to(device), "hold": "cubic"}
        states = solve(field.to(device), y0.to(device), torch.tensor([0, 0.5, 1], device=device), **options)
        assert states.device.type == device
        found.append([states, *torch.autograd.grad(states.square().sum(), list(field.parameters()))])
    torch.testing.assert_close(*found, check_device=False)
