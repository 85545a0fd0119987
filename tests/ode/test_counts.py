"""Evaluation counts mean the same on every path."""

import pytest
import torch

import relode
from relode import Adaptive, FixedStep, Integrator

TIMES = torch.tensor([0.0, 0.4, 1.0], dtype=torch.float64)


class Watched(torch.nn.Module):
    """Counts its values, and those of them that a gradient passes."""

    def __init__(self):
        super().__init__()
        self.layer, self.values, self.products = torch.nn.Linear(2, 2).double(), 0, 0

    def forward(self, t, y):
        self.values += 1
        value = self.layer(y).tanh()
        if value.requires_grad:
            value.register_hook(self.count)
        return value

    def count(self, gradient):
        self.products += 1


def counts(field, **choices):
    integrator = Integrator(**choices)
    integrator(field, torch.ones(3, 2, dtype=torch.float64), TIMES).square().sum().backward()
    return integrator.stats.forward_evaluations, integrator.stats.backward_evaluations


@pytest.mark.parametrize("gradient", ["direct", "checkpoint", "adjoint"])
@pytest.mark.parametrize(
    "solver", [FixedStep("rk4", 3), Adaptive("dopri5", 1e-6, 1e-8), Adaptive("bosh3", 1e-4, 1e-6)], ids=str
)
def test_both_engines_count_alike(solver, gradient):
    field = relode.MLPField(state=2, hidden=[5]).double()
    fused, eager = (counts(field, solver=solver, gradient=gradient, backend=x) for x in ("fused", "torch"))
    assert fused == eager


@pytest.mark.parametrize("gradient", ["direct", "checkpoint", "adjoint"])
def test_a_backward_evaluation_is_one_product_with_the_jacobian(gradient):
    field = Watched()
    assert counts(field, solver=FixedStep("rk4", 3), gradient=gradient) == (24, 24)
    assert field.products == 24


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_torchdiffeqs_own_backward_pass_is_counted(method):
    field, stats = Watched(), relode.Stats()
    y0 = torch.ones(3, 2, dtype=torch.float64)
    relode.odeint(field, y0, TIMES, method=method, backend="torch", stats=stats).sum().backward()
    assert (stats.forward_evaluations, stats.backward_evaluations) == (field.values, field.products)
    assert field.products > 0


def test_an_integrator_refuses_a_wrong_choice_at_once():
    with pytest.raises(relode.InputError, match="Did you mean 'adjoint'"):
        Integrator(gradient="adjiont")
