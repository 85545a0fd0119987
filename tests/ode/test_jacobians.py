import pytest
import torch
from torch import nn

import relode
from relode.ode.arguments import make_scheme, read_inputs, read_times
from relode.ode.derivatives.jacobians import pull_back_each, trajectory_jacobian
from relode.ode.fields import FIELDS


class Predators(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(torch.tensor([1.0, 0.5, 0.7, 0.3]))
        self.unused = nn.Parameter(torch.ones(2))
        self.gain = nn.Parameter(torch.tensor(0.2))

    def forward(self, t, y, u):
        a, b, c, d = self.rates
        prey, hunters = y.unbind(-1)
        return (
            torch.stack([a * prey - b * prey * hunters, d * prey * hunters - c * hunters], -1)
            + self.gain * u * t
        )


class Branching(Predators):
    def forward(self, t, y, u):
        return super().forward(t, y, u) * (2 if t.max() < 50 and y.max() < 50 else 1)


def frozen():
    field = relode.MLPField(2, [3], inputs=1, linear=True)
    field.weight0.requires_grad_(False)
    return field


CASES = {
    "mlp": (lambda: relode.MLPField(2, [3], inputs=1, linear=True, power=2), "rk4", True),
    "frozen": (frozen, "heun2", True),
    "layer": (lambda: relode.LayerField(2, 3, control="piecewise_linear"), "midpoint", False),
    "antisymmetric": (lambda: FIELDS["antisymmetric"](2, 2), "euler", False),
    "hamiltonian": (lambda: FIELDS["hamiltonian"](2, 2), "leapfrog", False),
    "predators": (Predators, "rk4", True),
    "branching": (Branching, "midpoint", True),
}


def by_autograd(field, states, y0):
    """(batch, T, width, P + width), one entry at a time."""
    weights = [weight for weight in field.parameters() if weight.requires_grad]
    rows = []
    for sample in range(len(y0)):
        for entry in states[:, sample].flatten():
            *found, start = torch.autograd.grad(
                entry, [*weights, y0], retain_graph=True, materialize_grads=True
            )
            rows.append(torch.cat([part.flatten() for part in (*found, start[sample])]))
    return torch.stack(rows).view(len(y0), len(states), y0[0].numel(), -1)


@pytest.mark.parametrize("own_times", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_trajectorys_derivatives_are_autograds(case, own_times, monkeypatch):
    monkeypatch.setattr("relode.ode.derivatives.jacobians.CHUNK", 600)
    make, method, driven = CASES[case]
    field, solver = make().double(), relode.FixedStep(method, max_step=0.3)
    y0 = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    times = torch.tensor([0, 0.4, 1.0], dtype=torch.float64)
    times = times[:, None] * torch.tensor([1, 0.5, 0.8]) if own_times else times
    inputs, hold = (torch.randn(3, 3, 1, dtype=torch.float64), "linear") if driven else (None, None)
    states = relode.solve(field, y0, times, solver=solver, inputs=inputs, hold=hold, backend="torch")
    expected = by_autograd(field, states, y0)
    points = read_times(times, y0)
    scheme = make_scheme(field, y0, points, solver, read_inputs(inputs, hold, points, y0))
    for backend in ("torch", "auto"):
        stats = relode.Stats()
        found = trajectory_jacobian(scheme, y0, 1, backend, stats)
        torch.testing.assert_close(found, (states, expected[:, :, :1], expected[:, -1]), rtol=0, atol=1e-12)
        assert stats.backend == ("torch" if backend == "torch" or isinstance(field, Branching) else "fused")
        final, pull = pull_back_each(scheme, y0, backend)
        torch.testing.assert_close(final, states[-1], rtol=0, atol=1e-12)
        for cotangent in torch.randn(2, 3, 2, dtype=torch.float64):
            start, weights = pull(cotangent)
            product = torch.einsum("bi,bip->bp", cotangent, expected[:, -1])
            torch.testing.assert_close(torch.cat([weights, start], 1), product, rtol=0, atol=1e-12)


def test_pictures_get_their_own_gradients():
    field = FIELDS["conv"](2, 2).double()
    y0 = torch.randn(3, 2, 2, 3, dtype=torch.float64, requires_grad=True)
    solver, cotangent = relode.FixedStep("euler", 2), torch.randn_like(y0)
    expected = by_autograd(field, relode.solve(field, y0, [0, 1], solver=solver), y0)[:, -1]
    _, pull = pull_back_each(make_scheme(field, y0, read_times([0, 1], y0), solver, None), y0)
    start, weights = pull(cotangent)
    product = torch.einsum("bi,bip->bp", cotangent.flatten(1), expected)
    torch.testing.assert_close(torch.cat([weights, start.flatten(1)], 1), product)


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_a_non_finite_state_is_an_error_and_not_a_jacobian(backend):
    field = relode.MLPField(1, [], power=2).double()
    nn.init.ones_(field.weight0)
    y0 = torch.ones(2, 1, dtype=torch.float64)
    scheme = make_scheme(field, y0, read_times([0, 1, 3], y0), relode.FixedStep("rk4", 20), None)
    with pytest.raises(relode.SolveError, match="non-finite"):
        trajectory_jacobian(scheme, y0, 1, backend)
    with pytest.raises(relode.SolveError, match="non-finite"):
        pull_back_each(scheme, y0, backend)


def test_samples_that_interact_have_no_jacobians_of_their_own():
    y0 = torch.randn(3, 2)
    scheme = make_scheme(lambda t, y: y.mean(0) - y, y0, read_times([0, 1], y0), relode.FixedStep(), None)
    with pytest.raises(relode.InputError, match="on its own"):
        trajectory_jacobian(scheme, y0, 2)
