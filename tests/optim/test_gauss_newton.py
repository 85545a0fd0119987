import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import trapezoid
from scipy.optimize import least_squares
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.autograd.functional import hessian, jacobian

from relode.errors import SolveError
from relode.models.resnet import ResNet
from relode.ode.integrator import Integrator
from relode.ode.solvers import FixedStep
from relode.optim import fit as fitting
from relode.optim.criteria import CrossEntropy, SquaredError
from relode.optim.fit import Fit
from relode.optim.least_squares import systems
from relode.optim.least_squares.gauss_newton import GaussNewton
from relode.optim.objective import assign, flatten, trainable, unflatten
from relode.optim.penalty import Penalty


@pytest.fixture(autouse=True)
def double(monkeypatch):
    monkeypatch.setattr(systems, "CG_TOLERANCE", 1e-12)
    monkeypatch.setattr(systems, "CG_ITERATIONS", 1000)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def resnet(control="piecewise_constant", backend="torch", kind="layer", **layout):
    field = {"kind": kind, "width": 2, "nodes": 3, "horizon": 1.0, "control": control}
    network = ResNet(2, 3, [2], [field], 1.0, Integrator(FixedStep("euler", 3), backend=backend), **layout)
    assign(trainable(network), 0.5 * torch.randn_like(flatten(trainable(network))))
    return network


def dense_step(fit, damping):
    """Newton's step on the loss of the linearised network, by autograd and a dense solve."""
    named = {name: weight for name, weight in fit.network.named_parameters() if weight.requires_grad}
    point = flatten(named.values())

    def outputs(flat):
        weights = dict(zip(named, unflatten(flat, named.values()), strict=True))
        return torch.func.functional_call(fit.network, weights, fit.inputs)

    values, slopes = outputs(point), jacobian(outputs, point)
    anchor = 0 if fit.penalty.anchor is None else fit.penalty.anchor

    def model(change):
        offset = point + change - anchor
        return fit.criterion(values + slopes @ change, fit.targets) + offset @ fit.penalty.matrix() @ offset

    gradient, matrix = jacobian(model, 0 * point), hessian(model, 0 * point, vectorize=True)
    change = -torch.linalg.solve(matrix + 2 * damping * torch.eye(len(point)), gradient)
    return change, -(gradient @ change + change @ matrix @ change / 2).item()


def assert_dense_step(fit, system):
    local = fit.linearise()
    change, predicted = local.step(0.05)
    expected, decrease = dense_step(fit, 0.05)
    assert type(local) is system
    assert local.loss == pytest.approx(fit.loss().item(), rel=1e-12)
    torch.testing.assert_close(change, expected, rtol=1e-8, atol=1e-10)
    assert predicted == pytest.approx(decrease, rel=1e-8)


def minimise(fit, steps):
    optimizer = GaussNewton(trainable(fit))
    return [optimizer.step(objective=fit) for _ in range(steps)], optimizer


SYSTEMS = pytest.mark.parametrize(
    ("system", "samples"), [(systems.Primal, 40), (systems.Dual, 5), (systems.Iterative, 5)]
)


@SYSTEMS
@pytest.mark.parametrize(
    ("classifies", "control", "smoothness", "anchored"),
    [
        (False, "piecewise_constant", 0.0, False),
        (True, "piecewise_constant", 0.02, True),
        (False, "piecewise_linear", 0.02, True),
        (True, "polynomial", 0.02, False),
    ],
)
def test_every_system_gives_the_step_of_a_dense_solve(
    monkeypatch, system, samples, classifies, control, smoothness, anchored
):
    monkeypatch.setattr(fitting, "BLOCK", 1)
    if system is systems.Iterative:
        monkeypatch.setattr(fitting, "LARGEST_SIDE", 1)
    network = resnet(control)
    penalty = Penalty(network, 0.01, smoothness, exempt="layers.0.bias".__eq__, anchored=anchored)
    assign(trainable(network), flatten(trainable(network)) + 0.1)
    targets = torch.randint(3, (samples,)) if classifies else torch.randn(samples, 3)
    criterion = CrossEntropy() if classifies else SquaredError()
    assert_dense_step(Fit(network, torch.randn(samples, 2), targets, criterion, penalty), system)


@SYSTEMS
@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_frozen_and_unused_parameters_stay_where_they_are(monkeypatch, system, samples, backend):
    if system is systems.Iterative:
        monkeypatch.setattr(fitting, "LARGEST_SIDE", 1)
    network = resnet(backend=backend)
    frozen = [network.layers[0].weight, list(network.layers[1].parameters())[1]]
    for weight in frozen:
        weight.requires_grad_(False)
    network.layers[2].unused = nn.Parameter(torch.ones(2))
    still = [*frozen, network.layers[2].unused]
    fit, before = Fit(network, torch.randn(samples, 2), torch.randn(samples, 3)), flatten(still)
    assert_dense_step(fit, system)
    losses, _ = minimise(fit, 2)
    assert losses[1] < losses[0]
    assert torch.equal(flatten(still), before)


def test_a_linear_layer_with_a_frozen_bias_and_a_spare_parameter_has_the_right_rows():
    network = nn.Linear(2, 3)
    network.bias.requires_grad_(False)
    network.spare = nn.Parameter(torch.ones(3))
    assert_dense_step(Fit(network, torch.randn(9, 2), torch.randn(9, 3)), systems.Primal)


@pytest.mark.parametrize(("per_pixel", "system"), [(True, systems.Iterative), (False, systems.Dual)])
def test_convolutional_nets_get_the_step_of_a_dense_solve(per_pixel, system):
    network = resnet(kind="conv", size=[3, 3], per_pixel=per_pixel)
    targets = torch.randint(3, (2, 3, 3) if per_pixel else (2,))
    fit = Fit(network, torch.randn(2, 2, 3, 3), targets, CrossEntropy(), Penalty(network, 0.1))
    assert_dense_step(fit, system)


def test_the_penalty_is_the_integral_of_the_weights_and_their_slopes():
    network = resnet("piecewise_linear")
    field = network.layers[1].field
    times = np.linspace(0, 1, 2001)
    nodes = torch.cat([weight.detach().flatten(1) for weight in field.parameters()], 1).numpy()
    curves = np.array([np.interp(times, [0, 0.5, 1], column) for column in nodes.T])
    size, roughness = trapezoid(curves**2, times).sum(), (np.diff(curves) ** 2 * 2000).sum()
    assert Penalty(field, 2.0, 3.0).value().item() == pytest.approx(2 * size + 3 * roughness, rel=1e-5)


@given(st.lists(st.floats(-15, 15), min_size=2, max_size=6), st.integers(0, 5))
def test_whitening_reproduces_the_gradient_and_hessian_of_cross_entropy(logits, label):
    outputs, target = torch.tensor(logits), torch.tensor([label % len(logits)])
    (basis,), (residuals,) = CrossEntropy().whitened(outputs[None], target)

    def loss(values):
        return nn.functional.cross_entropy(values[None], target)

    torch.testing.assert_close(2 * basis.T @ residuals, jacobian(loss, outputs), rtol=1e-9, atol=1e-13)
    torch.testing.assert_close(2 * basis.T @ basis, hessian(loss, outputs), rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("label", range(3))
def test_a_confidently_wrong_sample_keeps_its_gradient(dtype, label):
    outputs = torch.tensor([[0.0, 900, -900]], dtype=dtype)
    (basis,), (residuals,) = CrossEntropy().whitened(outputs, torch.tensor([label]))
    expected = outputs[0].softmax(0) - torch.eye(3, dtype=dtype)[label]
    torch.testing.assert_close(2 * basis.T @ residuals, expected)


def test_logistic_regression_agrees_with_scikit_learn():
    inputs = torch.randn(80, 3)
    labels, network = (inputs + torch.randn(80, 3)).argmax(1), nn.Linear(3, 3)
    minimise(Fit(network, inputs, labels, CrossEntropy(), Penalty(network, 0.01, exempt="bias".__eq__)), 25)
    theirs = LogisticRegression(C=1 / (2 * 0.01 * 80), tol=1e-12, max_iter=1000).fit(inputs, labels)
    np.testing.assert_allclose(network.weight.detach(), theirs.coef_, atol=1e-5)
    np.testing.assert_allclose(network(inputs).softmax(1).detach(), theirs.predict_proba(inputs), atol=1e-5)


class Growth(nn.Module):
    """a·exp(b·x), which past a `limit` of b does what `beyond` says."""

    def __init__(self, limit=np.inf, beyond=None):
        super().__init__()
        self.values, self.limit, self.beyond = nn.Parameter(torch.tensor([1.0, 0.0])), limit, beyond
        self.blow_ups = 0

    def forward(self, x):
        if self.values[1] > self.limit:
            self.blow_ups += 1
            return self.beyond(x)
        return self.values[0] * (self.values[1] * x).exp()


def test_nonlinear_least_squares_agrees_with_scipy_and_then_stalls():
    x = torch.linspace(0, 2, 30)[:, None]
    y, network = 2 * (-1.3 * x).exp() + 0.05 * torch.randn(30, 1), Growth()
    losses, optimizer = minimise(Fit(network, x, y), 30)
    theirs = least_squares(lambda p: (p[0] * np.exp(p[1] * x.numpy()) - y.numpy())[:, 0], [1, 0], ftol=1e-15)
    np.testing.assert_allclose(network.values.detach(), theirs.x, rtol=1e-6)
    assert losses == sorted(losses, reverse=True)
    assert optimizer.stalled


def fail(x):
    raise SolveError("The solution blows up.")


@pytest.mark.parametrize("beyond", [fail, lambda x: x * np.nan, lambda x: x + np.inf])
def test_a_trial_step_that_blows_up_is_rejected(beyond):
    x, network = torch.linspace(0, 2, 30)[:, None], Growth(2.2, beyond)
    minimise(Fit(network, x, (2 * x).exp()), 40)
    assert network.blow_ups > 0
    np.testing.assert_allclose(network.values.detach(), [1, 2], rtol=1e-8)


def test_the_weights_stay_if_every_trial_blows_up():
    x, network = torch.linspace(0, 2, 30)[:, None], Growth(0.0, fail)
    _, optimizer = minimise(Fit(network, x, (2 * x).exp()), 1)
    assert optimizer.stalled
    assert network.values.tolist() == [1, 0]


def test_minibatches_cover_each_epoch_once_and_follow_from_the_step():
    rows = torch.arange(10.0)[:, None]
    fit, seen = Fit(nn.Linear(1, 1), rows, -rows, batch_size=4), []
    for step in (0, 1, 2, 3, 4, 5, 1):
        fit.select(step)
        assert torch.equal(fit.targets, -fit.inputs)
        seen.append(fit.inputs.flatten().tolist())
    assert sorted(np.concatenate(seen[:3])) == sorted(np.concatenate(seen[3:6])) == list(range(10))
    assert seen[:3] != seen[3:6]
    assert seen[6] == seen[1]
