import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import relode
from relode.ode.eager.implicit import implicit_step
from relode.ode.methods.radau import TABLEAU

BACKENDS = pytest.mark.parametrize("backend", ["fused", "torch"])


def robertson(t, y, k=(0.04, 3e7, 1e4)):
    first, second = k[0] * y[0] - k[2] * y[1] * y[2], k[1] * y[1] ** 2
    return [-first, first - second, second]


def van_der_pol(t, y):
    return [y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]]


def hires(t, y):
    bound = 280 * y[5] * y[7]
    return [
        -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
        1.71 * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
        -bound + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
        bound - 1.81 * y[6],
        -bound + 1.81 * y[6],
    ]


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def test_the_method_has_the_fifth_order():
    counts, errors, nodes = np.array([8, 16, 32]), [], TABLEAU.fractions
    for count in counts:
        state, size = doubles([1.0]), 2 / count
        for t in size * np.arange(count):
            state = implicit_step(
                lambda i, y, t=t, size=size: -2 * (t + nodes[i] * size) * y**2, state, np.array([size])
            )[0]
        errors.append(abs(state.item() - 1 / 5))
    assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize(
    ("slope", "start", "times"),
    [
        (robertson, [1, 0, 0], [0, 1, 1e3, 1e5]),
        (van_der_pol, [2, 0], [0, 500, 1000]),
        (hires, [1, 0, 0, 0, 0, 0, 0, 0.0057], [0, 5, 321.8122]),
    ],
)
@BACKENDS
def test_stiff_problems_agree_with_scipys_radau(slope, start, times, backend):
    expected = solve_ivp(slope, (0, times[-1]), start, "Radau", times, rtol=1e-8, atol=1e-14).y.T
    solver = relode.Adaptive("radau5", 1e-4, 1e-10)
    found = relode.solve(
        lambda t, y: torch.stack(slope(t, y)), doubles(start), times, solver=solver, backend=backend
    )
    np.testing.assert_allclose(found, expected, rtol=2e-4)


@pytest.mark.parametrize("gradient", ["direct", "checkpoint"])
@BACKENDS
def test_a_stiff_gradient_agrees_with_differences_of_scipys_solutions(gradient, backend):
    def end(k):
        return solve_ivp(robertson, (0, 40), [1, 0, 0], "LSODA", args=(k,), rtol=1e-11, atol=1e-16).y[0, -1]

    rates = np.array([0.04, 3e7, 1e4])
    expected = [(end(rates * (1 + step)) - end(rates * (1 - step))) / 2e-4 for step in 1e-4 * np.eye(3)]
    k, solver = doubles(rates).requires_grad_(), relode.Adaptive("radau5", 1e-4, 1e-10)
    states = relode.solve(
        lambda t, y: torch.stack(robertson(t, y, k)),
        doubles([1, 0, 0]),
        [0, 40],
        solver=solver,
        gradient=gradient,
        backend=backend,
    )
    states[-1, 0].backward()
    np.testing.assert_allclose(k.grad * k.detach(), expected, rtol=1e-4)


def test_samples_may_have_their_own_times_or_act_on_each_other():
    solver, stats = relode.Adaptive("radau5", 1e-6), relode.Stats()
    times = doubles([[0, 0], [1, 3]])
    with torch.inference_mode():
        found = relode.solve(lambda t, y: -1e6 * (y - t), torch.zeros(2, 1).double(), times, solver=solver)
    np.testing.assert_allclose(found[-1, :, 0], [1, 3], rtol=1e-5)
    found = relode.solve(
        lambda t, y: 1e6 * (y.flip(0) - y), doubles([[1], [3]]), [0, 1], solver=solver, stats=stats
    )
    np.testing.assert_allclose(found[-1], 2, rtol=1e-5)
    assert stats.forward_evaluations < 3000


@pytest.mark.parametrize("gradient", ["direct", "checkpoint"])
@pytest.mark.parametrize(
    ("batch", "dtype", "tolerance"),
    [(1, torch.float64, 1e-6), (9, torch.float64, 1e-6), (3, torch.float32, 1e-3)],
)
@pytest.mark.slow
def test_the_kernels_give_pytorchs_steps_and_gradients(gradient, batch, dtype, tolerance):
    field, y0 = relode.MLPField(3, [8]).to(dtype), torch.randn(batch, 3, dtype=dtype).requires_grad_()
    rates = (10 ** (4 * torch.rand(batch, 3, dtype=dtype))).requires_grad_()

    def results(backend):
        options = {"solver": relode.Adaptive("radau5", 1e-4, 1e-5), "gradient": gradient, "backend": backend}
        states = relode.solve(
            lambda t, y: rates * (t.cos() - y) + 5 * field(t, y), y0, [0, 0.1, 1], **options
        )
        return states, *torch.autograd.grad(states.square().sum(), [y0, rates, *field.parameters()])

    torch.testing.assert_close(results("fused"), results("torch"), rtol=tolerance, atol=tolerance)


def test_a_large_system_keeps_its_factors_and_its_exact_gradient():
    count, diffusion = 60, doubles(2000.0).requires_grad_()
    differences = torch.eye(count).double().diff(dim=0)
    laplacian, y0 = -differences.T @ differences, torch.rand(count).double()
    solver = relode.Adaptive("radau5", 1e-6, 1e-8)
    end = relode.solve(
        lambda t, y: diffusion * (laplacian @ y), y0, [0, 0.1], solver=solver, backend="fused"
    )[-1]
    exact = torch.matrix_exp(0.1 * diffusion * laplacian) @ y0
    found, expected = ((each, *torch.autograd.grad(each[0], diffusion)) for each in (end, exact))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@BACKENDS
def test_a_blow_up_is_found(backend):
    with pytest.raises(relode.SolveError) as failure:
        relode.solve(
            lambda t, y: y**2, doubles([1.0]), [0, 2], solver=relode.Adaptive("radau5", 1e-3), backend=backend
        )
    assert failure.value.reason == "blow-up" and failure.value.time == pytest.approx(1, abs=1e-2)
