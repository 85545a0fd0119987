"""The gradient of typed equations across a switch, against closed forms."""

import math

import pytest
import torch

import relode

TIMES = torch.tensor([0.0, 1.0, 2.0], dtype=torch.float64)
SOLVES = {
    "solve": relode.solve,
    "fixed steps": lambda *problem: relode.solve(*problem, solver=relode.FixedStep("rk4", 200)),
    "in PyTorch": lambda *problem: relode.solve(*problem, backend="torch"),
    "adjoint": lambda *problem: relode.solve(*problem, gradient="adjoint"),
    "odeint": relode.odeint,
    "odeint_adjoint": relode.odeint_adjoint,
}


@pytest.mark.parametrize("name", SOLVES)
def test_a_switch_in_time_moves_with_its_unknown(name):
    field = relode.Equations("x' = r if t > lag else 0\nlag ~ 0.7\nr ~ 3").double()
    end = SOLVES[name](field, torch.zeros(1, dtype=torch.float64), TIMES)[-1].sum()
    found = torch.autograd.grad(end, [field.lag, field.r])
    assert [each.item() for each in found] == pytest.approx([-3, 1.3], rel=1e-4)


@pytest.mark.parametrize("name", SOLVES)
def test_a_switch_in_the_state_moves_with_each_samples_start(name):
    """x grows as x0·exp(t) until it reaches the level at t = log(level/x0), and by 5 a unit of time from then on."""
    field = relode.Equations("x' = x if x < level else 5\nlevel ~ 2").double()
    y0 = torch.tensor([[1.0], [0.5], [0.1]], dtype=torch.float64, requires_grad=True)
    by_start, by_level = torch.autograd.grad(SOLVES[name](field, y0, TIMES)[-1].sum(), [y0, field.level])
    assert by_start[:, 0].tolist() == pytest.approx([5, 10, math.exp(2)], rel=1e-4)
    assert by_level.item() == pytest.approx(2 * (1 - 5 / 2), rel=1e-4)


def test_where_no_switch_can_be_followed_only_the_backward_pass_is_refused():
    field, y0 = relode.Equations("x' = 1 if t > lag else 0\nlag ~ 0.7").double(), torch.zeros(1).double()
    y0.requires_grad_()
    for states in (
        relode.solve(lambda t, y: field(t, y) - 0 * y, y0, TIMES),
        relode.odeint(field, y0, TIMES, backend="torch"),
    ):
        assert states[-1].item() == pytest.approx(1.3, abs=1e-3)
        with pytest.raises(relode.InputError, match="no gradient across it"):
            states.sum().backward()


def test_a_state_that_is_caught_on_its_switch_is_refused():
    field = relode.Equations("x' = 1 if x < level else -1\nlevel ~ 0.5").double()
    states = relode.solve(field, torch.zeros(1).double(), TIMES, solver=relode.FixedStep("euler", 50))
    with pytest.raises(relode.InputError, match="caught"):
        states.sum().backward()
