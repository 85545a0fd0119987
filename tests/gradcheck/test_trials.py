"""Which gradients pass, at the start and at a minimum."""

import pytest
import torch

from relode.models.numerics import Numerics
from relode.models.resnet import ResNet
from relode.ode.solvers import Adaptive, FixedStep
from relode.optim.fit import Fit
from relode.optim.gauss_newton import GaussNewton
from relode.optim.objective import trainable
from relode.training.gradients.subject import Subject
from relode.training.gradients.trial import Examiner

OWN = {"_target_": "flawed.Field"}
RELU = {"kind": "layer", "width": 2, "nodes": 2, "horizon": 1.0, "activation": "relu"}
TANH = RELU | {"activation": "tanh", "nodes": 1}
WEIGHTS = pytest.mark.parametrize("steps", [0, 15], ids=["start", "trained"])


def problem(field, steps):
    """With few samples, so that training ends at a minimum."""
    network = ResNet(2, 1, [2], [field], 1.0, Numerics(FixedStep("euler", 2), backend="torch"))
    inputs = torch.randn(6, 2)
    fit = Fit(network, inputs, inputs.prod(1, keepdim=True))
    optimizer = GaussNewton(trainable(fit), damping=1e-2)
    for _ in range(steps):
        optimizer.step(objective=fit)
    return fit


def examine(fit, mode="direct", solver=None):
    numerics = fit.network.layers[1].numerics
    numerics.solver = solver or numerics.solver
    subject = Subject(fit, numerics)
    examiner = Examiner(subject, subject, mode, seed=0)
    return examiner, examiner.trials()[1]


@pytest.mark.parametrize("steps", [0, 40], ids=["start", "trained"])
def test_every_wrong_gradient_is_caught_and_the_right_one_is_not(monkeypatch, steps):
    fit = problem(OWN, steps)
    assert (fit.loss() < 1e-20) == bool(steps)
    weights = {name: weight.clone() for name, weight in fit.state_dict().items()}
    for flaw in ("", "zero", "doubled", "negated", "missing", "small tensor", "detached", "cut"):
        monkeypatch.setenv("FLAW", flaw)
        fit.load_state_dict(weights)
        _, trial = examine(fit)
        assert trial.passed == (not flaw) == (not trial.wrong), flaw
        if flaw in ("missing", "small tensor"):
            assert [finding.name.rpartition(".")[2] for finding in trial.wrong] == ["gain"]


def test_dropout_is_not_blamed(monkeypatch):
    monkeypatch.setenv("FLAW", "dropout")
    assert examine(problem(OWN, 0))[1].passed


@WEIGHTS
@pytest.mark.parametrize("mode", ["direct", "checkpoint"])
def test_relu_is_not_blamed(steps, mode):
    examiner, trial = examine(problem(RELU, steps), mode)
    assert trial.passed
    assert examiner.taylor(trial).order == pytest.approx(2, abs=0.1)


def test_weights_exactly_on_a_kink_are_tested_nearby():
    fit = problem(RELU, 0)
    for weight in fit.network.layers[1].parameters():
        weight.data.zero_()
    _, trial = examine(fit)
    assert trial.passed and trial.offset > 0


@WEIGHTS
@pytest.mark.parametrize("method", ["dopri5", "bosh3"])
def test_a_loose_adaptive_grid_is_not_blamed(steps, method):
    examiner, trial = examine(problem(TANH, steps), solver=Adaptive(method, 1e-2, 1e-2))
    assert trial.passed and trial.offset == 0
    assert examiner.taylor(trial).order == pytest.approx(2, abs=0.1)
