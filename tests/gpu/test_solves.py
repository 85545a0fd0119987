"""Solves on a GPU, beside the same on the CPU."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import relode
from relode.ode.controls import KINDS
from relode.ode.fields import FIELDS
from relode.ode.fields.dense import DenseField
from relode.ode.methods.tableaus import TABLEAUS
from relode.ode.solve import GRADIENTS
from relode.ode.solvers import ADAPTIVE_METHODS

TIMES = torch.tensor([0, 0.35, 1], dtype=torch.float64)
SOLVERS = {name: relode.FixedStep(name, max_step=0.25) for name in TABLEAUS}
SOLVERS |= {name: relode.Adaptive(name, rtol=1e-3, atol=1e-3) for name in ADAPTIVE_METHODS}
OWN = ["module", "equations"]
PAIRS = [
    (kind, method)
    for kind, method in product([*FIELDS, *OWN], SOLVERS)
    if not (method in TABLEAUS and TABLEAUS[method].second_half)
    or getattr(FIELDS.get(kind), "separable", False)
]


class Net(nn.Module):
    def __init__(self, inputs=0, dropout=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2 + inputs, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 2))

    def forward(self, t, y, *inputs):
        if isinstance(y, tuple):
            return self(t, y[0]), y[0].square().sum(-1)
        return self.net(torch.cat([y, *inputs], -1)) * torch.cos(t)


def problem(kind, control="piecewise_linear"):
    if kind == "module":
        field = Net()
    elif kind == "equations":
        field = relode.Equations("x'' = -k * sin(x) + cos(t) * net(x, x')\nk ~ 2")
    else:
        field = FIELDS[kind](2, nodes=1 if control == "constant" else 3, control=control)
        for weight in field.parameters():
            nn.init.normal_(weight, std=0.4)
    shape = (2, 2) if kind in OWN or isinstance(field, DenseField) else (1, 2, 1, 2)
    return field.double(), torch.randn(shape, dtype=torch.float64)


@pytest.fixture
def compare(device):
    """`solve(field, *tensors)` must give there the CPU's value, and its gradient for the weights and the tensors."""

    def results(solve, field, tensors, where):
        field = copy.deepcopy(field).to(where)
        tensors = [tensor.to(where, copy=True).requires_grad_(wanted) for tensor, wanted in tensors]
        value = solve(field, *tensors)
        sources = [tensor for tensor in (*field.parameters(), *tensors) if tensor.requires_grad]
        found = [value, *torch.autograd.grad(value.sin().sum(), sources)]
        assert {tensor.device.type for tensor in found} == {where}
        return [tensor.detach().cpu() for tensor in found]

    def check(solve, field, *tensors, constants=(), tolerance=1e-8):
        tensors = [*((tensor, True) for tensor in tensors), *((tensor, False) for tensor in constants)]
        found, expected = (results(solve, field, tensors, where) for where in (device, "cpu"))
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)

    return check


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize(("kind", "method"), PAIRS)
def test_every_field_solver_and_gradient(kind, method, gradient, compare):
    compare(
        partial(relode.solve, solver=SOLVERS[method], gradient=gradient), *problem(kind), constants=[TIMES]
    )


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
@pytest.mark.parametrize("control", KINDS)
def test_every_control_in_float32_with_times_on_the_cpu(control, method, compare):
    field, y0 = problem("mlp", control)
    tolerance = 1e-4 if method == "rk4" else 1e-2  # Rounding may change an adaptive solver's steps.
    compare(
        partial(relode.solve, times=TIMES, solver=SOLVERS[method]),
        field.float(),
        y0.float(),
        tolerance=tolerance,
    )


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_inputs_and_times_get_their_gradient(method, gradient, compare):
    def solve(field, y0, times, inputs):
        return relode.solve(field, y0, times, inputs=inputs, solver=SOLVERS[method], gradient=gradient)

    compare(solve, Net(inputs=1).double(), torch.randn(2, 2).double(), TIMES, torch.randn(3, 2, 1).double())


@pytest.mark.parametrize("kind", [*FIELDS, *OWN])
def test_sensitivities(kind, device):
    def products(field, y0):
        jacobian = relode.Sensitivity(field, y0, TIMES, solver=SOLVERS["rk4"])
        w, v = (torch.linspace(-1, 1, size).to(y0) for size in jacobian.shape)
        return [tensor.cpu() for tensor in (jacobian.dense(), jacobian.matvec(v), jacobian.rmatvec(w))]

    field, y0 = problem(kind)
    expected = products(field, y0)
    torch.testing.assert_close(products(field.to(device), y0.to(device)), expected)


def test_checkpoints_draw_the_devices_random_numbers_again(device):
    field, y0 = Net(dropout=0.5).to(device), torch.randn(8, 2).to(device)

    def gradient_by(mode):
        torch.manual_seed(1)
        states = relode.solve(field, y0, TIMES, solver=SOLVERS["rk4"], gradient=mode)
        return torch.autograd.grad(states.sum(), list(field.parameters()))

    torch.testing.assert_close(gradient_by("checkpoint"), gradient_by("direct"))


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_a_failure_is_a_solve_error(method, device):
    with pytest.raises(relode.SolveError, match="non-finite"):
        relode.solve(lambda t, y: (-y).sqrt(), torch.ones(2, 2).to(device), TIMES, solver=SOLVERS[method])


@pytest.mark.parametrize("is_tuple", [False, True], ids=["tensor", "tuple"])
@pytest.mark.parametrize("method", ["euler", "rk4", "dopri5"])
@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_odeint(name, method, is_tuple, compare):
    def solve(field, y0, times):
        start = (y0, y0.sum(-1)) if is_tuple else y0
        states = getattr(relode, name)(field, start, times, method=method, rtol=1e-9)
        return states[1] if is_tuple else states

    compare(solve, *problem("module"), constants=[TIMES], tolerance=1e-6)


def test_odeint_event(device):
    start, t0 = torch.tensor([8.0, 0.0]).double().to(device).requires_grad_(), TIMES[0].to(device)
    time, _ = relode.odeint_event(
        lambda t, y: torch.stack([y[1], y.new_tensor(-4)]), start, t0, event_fn=lambda t, y: y[0]
    )
    # It falls for sqrt(height / 2).
    assert [time.item(), *torch.autograd.grad(time, start)[0].tolist()] == pytest.approx([2, 1 / 8, 1 / 4])
