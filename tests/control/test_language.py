"""Control problems as they are typed, and their plants."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relode import InputError
from relode.cli.config.groups import FOLDER
from relode.equations.control import ControlProblem
from relode.equations.plant import Plant
from relode.equations.relaxed import RelaxedPlant
from relode.training.control.bounds import Bounded

TEXT = """x' = v
v' = u - sin(x)
control u in [-2, 2]
x(0) = 3 +- 0.3; v(0) = 0
horizon = 5
running_cost = x^2 + 0.1 * u^2
"""


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("sin(x)", "k * sin(x)\nk ~ 1", r"Line 3 .*'k' is an unknown"),
        ("sin(x)", "k * sin(x)", r"Line 2 .*'k' is not defined"),
        ("; v(0) = 0", "", r"Line 2 .*v has no start"),
        ("horizon = 5", "", "no horizon"),
        ("horizon = 5", "Horizon = 5", r"Line 5 .*write horizon"),
        ("horizon = 5", "horizon = x", r"Line 5 .*must be a number"),
        ("horizon = 5", "horizon = -1", r"Line 5 .*above 0"),
        ("horizon = 5", "horizon = 5\ncontrol w", r"Line 6 .*no slope uses the control 'w'"),
        ("horizon = 5", "horizon = 5\nterminal_cost = x^2", r"Line 6 .*nothing uses 'terminal_cost'"),
        ("horizon = 5", "horizon = 5\nfinal_cost = u^2", r"Line 6 .*cannot depend on the control"),
        ("horizon = 5", "horizon = 5\nu = 1", r"Line 3 .*defined in line 6"),
        ("control u in [-2, 2]", "", "no control"),
        ("[-2, 2]", "[2, -2]", r"Line 3 .*lower bound"),
        ("[-2, 2]", "[2]", r"Line 3 .*write a control as"),
        ("+- 0.3", "+- -0.3", r"Line 4 .*cannot be negative"),
        ("x(0) = 3 +- 0.3; v(0)", "x(1) = 3; v(1)", r"Line 4 .*at the time 0"),
        ("sin(x)", "net(x)", r"Line 2 .*no weights"),
        ("sin(x)", "sin(x) ± 1", r"Line 2 .*no meaning"),
        ("running_cost = x^2 + 0.1 * u^2", "", "no cost"),
    ],
)
def test_a_mistake_is_refused_with_its_line(old, new, cause):
    with pytest.raises(InputError, match=cause):
        ControlProblem(TEXT.replace(old, new))


def test_starts_bounds_and_names_are_read_as_typed():
    problem = ControlProblem(
        "Control b, a in [-limit, max(1, limit)]; control `c d` in [1, ∞]\nlimit = 2 * pi; control = 3\n"
        "S' = a +- b; I'' = `c d` * control\nS(0) = 100 - I(0); I(start) = 5 ± limit / pi; I'(0) = 1 + -0.5\n"
        "horizon = limit; final_cost = S"
    )
    assert (problem.states, problem.controls) == (["S", "I", "I'"], ["b", "a", "c d"])
    assert problem.low == [-2 * math.pi] * 2 + [1] and problem.high == [2 * math.pi] * 2 + [math.inf]
    assert problem.idle == [0, 0, 1] and problem.horizon == 2 * math.pi
    assert problem.starts(torch.ones(1, 3)).tolist() == [[93, 7, 0.5]]
    assert Plant(problem)(0.0, torch.zeros(4).double(), torch.tensor([1.0, 5, 2]).double()).tolist() == [
        4,
        0,
        6,
        0,
    ]


def test_the_corridor_is_the_published_one():
    plant = Plant(ControlProblem((FOLDER / "data" / "corridor.ode").read_text(encoding="utf-8")))
    y, u = torch.randn(50, 5).double(), torch.randn(50, 4).double()
    agents, centres = y[:, :4].view(-1, 2, 1, 2), y.new_tensor([[x, 0] for x in (-2.5, -1.5, 1.5, 2.5)])
    hills = (
        torch.distributions.MultivariateNormal(centres, 0.2 * torch.eye(2).double()).log_prob(agents).exp()
    )
    distance = agents.diff(dim=1).norm(dim=-1).flatten()
    cost = u.square().sum(1) / 2 + 1e4 * hills.sum((1, 2)) + 300 * (-2 * distance**2).exp() * (distance < 1)
    torch.testing.assert_close(plant(0.0, y, u), torch.cat([u, cost[:, None]], 1), rtol=1e-6, atol=1e-9)


def test_without_relaxation_the_relaxed_plant_is_the_typed_one():
    problem = ControlProblem(
        "x' = sign(x) * u + (sqrt(x) if x > 0 and not t > 1 else 2 if far or u < 0 else abs(x)^1.5)\nfar = x < -1\n"
        "control u; x(0) = 0; horizon = 2; running_cost = x * u + log(1 + x^2) + 5 * (x >= 1); final_cost = exp(x)"
    )
    exact, relaxed = Plant(problem), RelaxedPlant(problem)
    relaxed.limit_speed(1e12)
    (t, u), y = torch.randn(2, 200, 1).double(), torch.randn(200, 2).double()
    inputs = torch.cat([u, u.new_tensor([1, 0, 1e-9]).expand(200, -1)], 1)
    torch.testing.assert_close(relaxed(t, y, inputs), exact(t, y, u))
    torch.testing.assert_close(relaxed.cost(y, inputs), exact.cost(y, u))


@given(
    st.floats(-1e12, 1e12),
    st.sampled_from(["[0.1, 0.3]", "[-1e-9, inf]", "[-inf, -7]"]),
    st.floats(1e-6, 1e6),
)
def test_bounds_hold_whatever_the_network_gives(value, bounds, scale):
    bounded = Bounded(ControlProblem(TEXT.replace("[-2, 2]", bounds)))
    bounded.scale.fill_(scale)
    assert bounded.low <= bounded(torch.tensor([value], dtype=torch.float64)) <= bounded.high
