"""What every field must do under every method, control and precision. New entries are picked up here."""

import copy
from itertools import product

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import relode
from relode.ode.controls import KINDS
from relode.ode.fields import FIELDS
from relode.ode.fields.dense import DenseField
from relode.ode.methods.tableaus import TABLEAUS
from relode.ode.solvers import ADAPTIVE_METHODS

TIMES = [0, 0.35, 1]
OPTIONS = {"mlp": {"hidden": [3], "linear": True}}


def problem(kind, control, dtype=torch.float64):
    nodes = 1 if control == "constant" else 3
    field = FIELDS[kind](2, nodes=nodes, control=control, **OPTIONS.get(kind, {})).to(dtype)
    for weight in field.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return field, torch.randn((2, 2) if isinstance(field, DenseField) else (1, 2, 1, 2), dtype=dtype)


def serves(method, kind):
    return not TABLEAUS[method].second_half or getattr(FIELDS[kind], "separable", False)


def gradient_of(field, y0, **options):
    y0 = y0.clone().requires_grad_()
    states = relode.solve(field, y0, TIMES, **options)
    found = torch.autograd.grad(states.sin().sum(), [*field.parameters(), y0])
    return states.detach(), torch.cat([part.flatten() for part in found])


PAIRS = [(kind, method) for kind, method in product(FIELDS, TABLEAUS) if serves(method, kind)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
@pytest.mark.parametrize("control", KINDS)
@pytest.mark.parametrize(("kind", "method"), PAIRS)
def test_the_sensitivities_are_the_derivative_of_the_solve(kind, method, control, dtype):
    field, y0 = problem(kind, control, dtype)
    solver, round_off = relode.FixedStep(method, max_step=0.4), 200 * torch.finfo(dtype).eps
    start = y0.clone().requires_grad_()
    states = relode.solve(field, start, TIMES, solver=solver, backend="torch").flatten()
    units = torch.eye(len(states), dtype=dtype)
    blocks = torch.autograd.grad(states, [*field.parameters(), start], units, is_grads_batched=True)
    expected = torch.cat([block.flatten(1) for block in blocks], 1)
    v, w = torch.randn_like(expected[0]), torch.randn_like(states)

    for backend in ("torch", "fused") if isinstance(field, DenseField) else ("auto",):
        jacobian = relode.Sensitivity(field, y0, TIMES, solver=solver, backend=backend)
        pushed, pulled = jacobian.matvec(v), jacobian.rmatvec(w)
        found = jacobian.states.flatten(), jacobian.dense(), pushed, pulled
        wanted = states, expected, expected @ v, w @ expected
        torch.testing.assert_close(found, wanted, rtol=round_off, atol=round_off)
        assert abs(pushed @ w - v @ pulled) <= round_off * pushed.norm() * w.norm()

    def remainder(h):
        moved = copy.deepcopy(field)
        vector_to_parameters(parameters_to_vector(field.parameters()) + h * v[:-4], moved.parameters())
        with torch.no_grad():
            reached = relode.solve(moved, y0 + h * v[-4:].view_as(y0), TIMES, solver=solver)
            return (reached.flatten() - states - h * pushed).norm()

    h = 1e-4 if dtype == torch.float64 else 1e-2
    assert torch.log2(remainder(h) / remainder(h / 2)) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("control", KINDS)
@pytest.mark.parametrize(("kind", "method"), PAIRS)
def test_checkpoints_change_neither_states_nor_gradient(kind, method, control):
    field, y0 = problem(kind, control)
    solver = relode.FixedStep(method, max_step=0.25)
    expected = gradient_of(field, y0, solver=solver, backend="torch")
    for backend in ("torch", "auto"):
        found = gradient_of(field, y0, solver=solver, gradient="checkpoint", backend=backend)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("control", KINDS)
@pytest.mark.parametrize("kind", FIELDS)
def test_a_tight_adjoint_gives_the_direct_gradient(kind, control):
    field, y0 = problem(kind, control)
    solver = relode.Adaptive("dopri5", rtol=1e-7, atol=1e-9)
    states, direct = gradient_of(field, y0, solver=solver)
    same, adjoint = gradient_of(field, y0, solver=solver, gradient="adjoint")
    assert torch.equal(states, same)
    assert (adjoint - direct).norm() < 1e-5 * direct.norm()


@pytest.mark.parametrize("method", ADAPTIVE_METHODS)
@pytest.mark.parametrize("kind", FIELDS)
def test_adaptive_checkpoints_change_neither_states_nor_gradient(kind, method):
    field, y0 = problem(kind, "piecewise_linear")
    solver = relode.Adaptive(method, rtol=1e-3, atol=1e-3)
    expected = gradient_of(field, y0, solver=solver, backend="torch")
    for backend, gradient in (("torch", "checkpoint"), ("auto", "checkpoint"), ("auto", "direct")):
        found = gradient_of(field, y0, solver=solver, gradient=gradient, backend=backend)
        # Each engine has a Newton's iteration of its own.
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-10 if method == "radau5" else 1e-12)
