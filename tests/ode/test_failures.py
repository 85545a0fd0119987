import math

import pytest
import torch

import relode
from relode import Adaptive, FixedStep, InputError, SolveError, solve
from relode.ode.methods.pairs import PAIRS
from relode.ode.solvers import ADAPTIVE_METHODS

ONE = torch.ones(1, 1, dtype=torch.float64)


def failure(*arguments, **options):
    with pytest.raises(SolveError) as caught:
        solve(*arguments, **options)
    assert f"t = {caught.value.time:.6g}" in str(caught.value)
    return caught.value


@pytest.mark.parametrize("method", ADAPTIVE_METHODS)
def test_blow_up_is_named_with_its_time(method):
    error = failure(lambda t, y: y**2, ONE, [0, 2], solver=Adaptive(method, budget=1000))
    assert (error.reason, error.time) == ("blow-up", pytest.approx(1, abs=0.01))


@pytest.mark.parametrize(
    ("method", "budget"),
    [*((method, 300) for method in PAIRS), pytest.param("dopri5", None, marks=pytest.mark.slow)],
)
def test_a_stiff_problem_spends_the_budget(method, budget):
    def van_der_pol(t, y):
        return torch.stack([y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]])

    solver = Adaptive(method, budget=budget)
    error = failure(van_der_pol, ONE.new_tensor([2, 0]), [0, 3000], solver=solver)
    assert error.reason == "step budget"
    assert "stiff" in str(error)


@pytest.mark.parametrize("gradient", ["direct", "adjoint", "checkpoint"])
@pytest.mark.parametrize("solver", [FixedStep("euler", 100), FixedStep("rk4", 100), Adaptive()])
def test_a_nan_is_named_with_its_time(solver, gradient):
    error = failure(lambda t, y: y + 0 * (0.6 - t).sqrt(), ONE, [0, 0.5, 1], solver=solver, gradient=gradient)
    assert (error.reason, error.time) == ("non-finite", pytest.approx(0.6, abs=0.011))


@pytest.mark.parametrize("fault", ["overflow", "start", "weight"])
@pytest.mark.parametrize("activation", ["tanh", "relu", "softplus", "sin"])
def test_both_backends_fail_alike(fault, activation):
    field = relode.MLPField(2, [3], activation, linear=True, nodes=4).double()
    y0 = torch.randn(40, 2).double()
    if fault == "overflow":
        field.linear.data[:] = 1e60
    elif fault == "start":
        y0[37, 1] = math.inf
    else:
        field.weight0.data[2, 1, 0] = math.nan
    options = {"solver": FixedStep("euler", 4)}
    errors = [failure(field, y0, [0, 0.5, 1], backend=backend, **options) for backend in ("torch", "fused")]
    assert str(errors[0]) == str(errors[1])
    assert errors[0].time == {"overflow": 0.75, "start": 0, "weight": 0.625}[fault]


def test_a_failure_in_the_adjoint_says_so():
    y0 = ONE.clone().requires_grad_()
    solvers = {"solver": FixedStep("euler", 2), "adjoint_solver": Adaptive(budget=3)}
    states = solve(lambda t, y: torch.cos(40 * t) * y, y0, [0, 1], gradient="adjoint", **solvers)
    with pytest.raises(SolveError, match=r"adjoint's backward solve.*budget"):
        states.sum().backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"times": [0, 1, 0.5]}, "one direction"),
        ({"times": [0, math.nan]}, "finite"),
        ({"times": []}, "shape"),
        ({"times": "soon"}, "numbers"),
        ({"times": torch.zeros(2, 5)}, "batch"),
        ({"times": torch.tensor([0.0, 1], requires_grad=True)}, "no gradient for times"),
        ({"times": [0, 2]}, "horizon"),
        ({"y0": torch.ones(3, 2, dtype=torch.int64)}, "floating-point"),
        ({"y0": torch.ones(3, 2, dtype=torch.float64)}, r"field\.to"),
        ({"y0": torch.ones(3, 5)}, "2 states"),
        ({"field": lambda t, y: y.sum()}, "state's shape"),
        ({"field": relode.ConvField(2)}, "pictures"),
        ({"gradient": "adjont"}, "Did you mean 'adjoint'"),
        ({"backend": "numba"}, "not a backend"),
        ({"solver": "rk4"}, "FixedStep"),
        ({"solver": FixedStep("leapfrog")}, "Hamiltonian"),
        ({"solver": FixedStep(max_step=1e-12)}, "longer steps"),
        ({"solver": Adaptive(rtol=1e-12, atol=1e-12)}, "float32"),
        (
            {"field": lambda t, y: y * t.item(), "backend": "fused"},
            r"test_failures.py:\d+ calls .item\(\) on the time",
        ),
        ({"adjoint_solver": Adaptive()}, "no use"),
        ({"hold": "linear"}, "no inputs"),
        ({"inputs": torch.ones(3, 1)}, "T = 2"),
        ({"inputs": torch.ones(2, 1)}, "0 inputs"),
        ({"inputs": torch.full((2, 1), math.nan)}, "NaN"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    arguments = {
        "field": relode.LayerField(2, 2),
        "y0": torch.ones(3, 2),
        "times": [0, 1],
        "solver": FixedStep(),
    }
    with pytest.raises(InputError, match=message):
        solve(**arguments | changes)


@pytest.mark.parametrize(
    "make",
    [
        lambda: FixedStep("dopri5"),
        lambda: FixedStep(steps=0),
        lambda: FixedStep(steps=1.5),
        lambda: FixedStep(max_step=-1),
        lambda: Adaptive("rk4"),
        lambda: Adaptive(rtol=math.nan),
        lambda: Adaptive(rtol=None),
        lambda: relode.LayerField(0),
        lambda: relode.LayerField(2, activation="gelu"),
        lambda: relode.LayerField(2, 3, control="constant"),
        lambda: relode.LayerField(4096, 4096),
        lambda: relode.HamiltonianField(3),
        lambda: relode.MLPField(2, [0]),
        lambda: relode.MLPField(2, 50),
    ],
)
def test_an_impossible_solver_or_field_is_refused(make):
    with pytest.raises(InputError):
        make()
