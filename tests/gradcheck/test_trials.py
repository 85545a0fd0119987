"""Which gradients pass, at the start and at a minimum."""

from dataclasses import replace

import pytest
import torch

from relode.models.resnet import ResNet
from relode.ode.integrator import Integrator
from relode.ode.solvers import Adaptive, FixedStep
from relode.optim.criteria import CrossEntropy
from relode.optim.fit import Fit
from relode.optim.least_squares.gauss_newton import GaussNewton
from relode.optim.objective import trainable
from relode.training.gradients.check import GradientTest
from relode.training.gradients.flat_loss import FlatLoss

OWN = {"_target_": "flawed.Field"}
RELU = {"kind": "layer", "width": 2, "nodes": 2, "horizon": 1.0, "activation": "relu"}
TANH = RELU | {"activation": "tanh", "nodes": 1}
WEIGHTS = pytest.mark.parametrize("steps", [0, 15], ids=["start", "trained"])


def problem(field, steps):
    """With few samples, so that training ends at a minimum."""
    network = ResNet(2, 1, [2], [field], 1.0, Integrator(FixedStep("euler", 2), backend="torch"))
    inputs = torch.randn(6, 2)
    fit = Fit(network, inputs, inputs.prod(1, keepdim=True))
    optimizer = GaussNewton(trainable(fit), damping=1e-2)
    for _ in range(steps):
        optimizer.step(objective=fit)
    return fit


def examine(fit, mode="direct", solver=None):
    integrator = fit.network.layers[1].integrator
    integrator.solver = solver or integrator.solver
    flat = FlatLoss(fit, integrator)
    test = GradientTest(flat, flat, mode, seed=0)
    return test, test.checks()[1]


@pytest.mark.parametrize("steps", [pytest.param(0, marks=pytest.mark.slow), 40], ids=["start", "trained"])
def test_every_wrong_gradient_is_caught_and_the_right_one_is_not(monkeypatch, steps):
    fit = problem(OWN, steps)
    assert (fit.loss() < 1e-20) == bool(steps)
    weights = {name: weight.clone() for name, weight in fit.state_dict().items()}
    for flaw in ("", "zero", "doubled", "negated", "missing", "small tensor", "detached", "cut"):
        monkeypatch.setenv("FLAW", flaw)
        fit.load_state_dict(weights)
        _, check = examine(fit)
        assert check.passed == (not flaw) == (not check.wrong), flaw
        if flaw in ("missing", "small tensor"):
            assert [finding.name.rpartition(".")[2] for finding in check.wrong] == ["gain"]


def test_a_saturated_classifier_is_not_blamed():
    inputs, network = torch.tensor([[1.0, 0.9], [-1.1, -0.8], [0.9, 1.0]]), torch.nn.Linear(2, 2)
    network.weight.data = torch.tensor([[9.0, 9.0], [-9.0, -9.0]])
    flat = FlatLoss(Fit(network, inputs, torch.tensor([0, 1, 0]), CrossEntropy()), None)
    first, check = GradientTest(flat, flat, "direct", seed=0).checks()
    assert 0 < flat.loss(flat.start) < 1e-14
    assert first.is_inconclusive and not check.wrong


@pytest.mark.parametrize(("growth", "passes"), [(1, False), (1000, True)])
def test_an_inexact_adjoint_is_excused_only_near_a_minimum(growth, passes):
    """Nearby it is exact, and the gradient is larger by `growth`."""
    test, here = examine(problem(TANH, 0))
    test.mode, larger = "adjoint", growth * here.exact
    nearby = replace(here, offset=1e-3, exact=larger, tested=larger)
    test._check = lambda offset: nearby if offset else replace(here, tested=1.001 * here.exact)
    assert test.checks()[1].passed == passes


def test_dropout_is_not_blamed(monkeypatch):
    monkeypatch.setenv("FLAW", "dropout")
    assert examine(problem(OWN, 0))[1].passed


@WEIGHTS
@pytest.mark.parametrize("mode", ["direct", "checkpoint"])
def test_relu_is_not_blamed(steps, mode):
    test, check = examine(problem(RELU, steps), mode)
    assert check.passed
    assert test.taylor(check).order == pytest.approx(2, abs=0.1)


def test_weights_exactly_on_a_kink_are_tested_nearby():
    fit = problem(RELU, 0)
    for weight in fit.network.layers[1].parameters():
        weight.data.zero_()
    _, check = examine(fit)
    assert check.passed and check.offset > 0


@WEIGHTS
@pytest.mark.parametrize("method", ["dopri5", "bosh3"])
def test_a_loose_adaptive_grid_is_not_blamed(steps, method):
    test, check = examine(problem(TANH, steps), solver=Adaptive(method, 1e-2, 1e-2))
    assert check.passed and check.offset == 0
    assert test.taylor(check).order == pytest.approx(2, abs=0.1)
