"""Recording must not change what a program computes: each trap either works on the kernels, or names its reason."""

import cProfile
import functools
import gc
import random
import sys
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torchdiffeq
from scipy.interpolate import interp1d
from torch import nn

import relode

TIMES = torch.tensor([0, 0.4, 1.0], dtype=torch.float64)
calls = 0


class Field(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.rate = function, nn.Parameter(torch.tensor([0.5, 1.5], dtype=torch.float64))
        self.norm, self.generator = nn.BatchNorm1d(2).double(), np.random.default_rng(0)
        self.nfe, self.history, self.last, self.noise, self.tally = 0, [], None, None, {"calls": 0}
        self.layers = nn.ModuleList([nn.Tanh()])
        self.array, self.curve = np.zeros(1), interp1d([-1, 9], [1, 2])
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("memory", torch.zeros(3, 2, dtype=torch.float64))

    def forward(self, t, y):
        return self.function(self, t, y)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return -cotangent


def stores(m, t, y):
    m.last = y
    return -m.rate * y


def stores_in_a_layer(m, t, y):
    m.layers[0].last = y
    return -m.rate * y


def appends(m, t, y):
    m.history.append(t)
    return -m.rate * y


def tallies(m, t, y):
    m.tally["calls"] += 1
    m.array[0] += 1
    return -m.rate * y


def uses_its_count(m, t, y):
    m.nfe += 1
    return -m.rate * y / m.nfe


def remembers(m, t, y):
    slope = -m.rate * y + m.memory
    m.memory.copy_(y.detach())
    return slope


def prints(m, t, y):
    print("called")
    return -m.rate * y


def checks(m, t, y):
    assert not y.isnan().any()
    return -m.rate * y


def writes_to_the_state(m, t, y):
    y.data[0, 0] = 1
    return -9 * m.rate * y


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(torch.sin, torch.ones(1)), torch.jit.script(nn.Tanh())


SINE, TANH = scripted() if hasattr(torch.jit, "script") else (None, None)
SLOW = {
    "float(t)": (lambda m, t, y: -m.rate * y * float(t), r"calls float\(\) on the time"),
    "item": (
        lambda m, t, y: -m.rate * y * y[0, 0].item(),
        r"test_side_effects.py:\d+ calls .item\(\) on the state",
    ),
    "numpy": (lambda m, t, y: m.rate * torch.from_numpy(np.sin(y.detach().numpy())), r"calls .numpy\(\)"),
    "torch.tensor": (lambda m, t, y: m.rate * torch.tensor([t, 2 * t]) - y, "calls torch.tensor on the time"),
    "an interpolator": (lambda m, t, y: -m.rate * y * float(m.curve(t)), r"\w"),
    "torch.Tensor": (lambda m, t, y: m.rate * torch.DoubleTensor([t, 2 * t]) - y, "on the time"),
    "a Variable": (lambda m, t, y: m.rate * torch.autograd.Variable(y * 2), "cannot be seen"),
    "a store in a layer": (stores_in_a_layer, "stores a value in last"),
    "a branch": (lambda m, t, y: -m.rate * y if t < 0.5 else y, "branches on the time"),
    "a NaN check": (checks, "branches on the state"),
    "a print": (prints, "calls print"),
    "a last state": (stores, "stores a value in last"),
    "a history": (appends, "changes a list"),
    "a tally": (tallies, "stores a value in calls"),
    "a counter that is read": (uses_its_count, "counts nfe up, and also uses it"),
    "a tensor as memory": (remembers, "outlives the call"),
    "a write to the state": (writes_to_the_state, "writes to its argument"),
    "BatchNorm": (lambda m, t, y: m.rate * m.norm(y), "BatchNorm|outlives the call"),
    "dropout": (lambda m, t, y: nn.functional.dropout(m.rate * y), "random numbers"),
    "Python's random": (lambda m, t, y: m.rate * y * random.random(), "calls random"),
    "NumPy's random": (lambda m, t, y: m.rate * y * np.random.rand(), "Random|calls rand"),
    "a generator": (lambda m, t, y: m.rate * y * m.generator.normal(), "Generator|calls normal"),
    "a custom Function": (lambda m, t, y: Reversed.apply(m.rate * y), "autograd.Function"),
    "a partial of one": (lambda m, t, y: partial(Reversed.apply)(m.rate * y), "autograd.Function"),
    "torch.func": (lambda m, t, y: m.rate * torch.vmap(torch.sin)(y), "torch.func"),
    "mixed dtypes": (lambda m, t, y: m.rate * y.float().sin(), "computes in torch.float32"),
    "an unknown operation": (lambda m, t, y: m.rate * y.sort().values, "calls sort"),
    "an unknown argument": (lambda m, t, y: m.rate * torch.round(y, decimals=1), "calls round in a way"),
    "a mask": (lambda m, t, y: m.rate * y[y > -9].view(3, 2), "selects by a mask"),
}
if SINE is not None:
    SLOW["a traced function"] = lambda m, t, y: m.rate * SINE(y), "ScriptFunction"
    SLOW["a scripted module"] = lambda m, t, y: m.rate * TANH(y), "TorchScript"


def outcome(odeint, function, capsys, **options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    field, y0 = Field(function), torch.rand(3, 2, dtype=torch.float64)
    states = odeint(field, y0, TIMES, method="rk4", **options)[1:]
    (gradient,) = torch.autograd.grad(states.square().sum(), field.rate)
    effects = field.nfe, len(field.history), field.tally, field.array.tolist(), capsys.readouterr().out
    return (states, gradient, field.last, list(field.buffers()), torch.rand(1)), (
        *effects,
        random.random(),
        np.random.rand(),
    )


@pytest.mark.parametrize("name", SLOW)
def test_a_trap_takes_the_slow_path_with_torchdiffeqs_results_and_effects(name, capsys):
    (function, reason), stats = SLOW[name], relode.Stats()
    found, effects = outcome(relode.odeint, function, capsys, stats=stats)
    expected, expected_effects = outcome(torchdiffeq.odeint, function, capsys)
    torch.testing.assert_close(found, expected, rtol=1e-13, atol=1e-14)
    assert effects == expected_effects
    assert (stats.backend, stats.forward_evaluations) == ("torch", 8)
    with pytest.raises(relode.InputError, match=reason):
        outcome(relode.odeint, function, capsys, backend="fused")


@pytest.mark.parametrize("gradient", ["direct", "checkpoint", "adjoint"])
@pytest.mark.parametrize("solver", [relode.FixedStep("rk4"), relode.Adaptive()], ids=["fixed", "adaptive"])
def test_solve_calls_a_field_with_side_effects_once_for_each_evaluation(solver, gradient):
    field, stats = Field(appends), relode.Stats()
    relode.solve(field, torch.rand(3, 2).double(), TIMES, solver=solver, gradient=gradient, stats=stats)
    assert stats.backend == "torch"
    assert len(field.history) == stats.forward_evaluations


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_counters_of_every_kind_end_at_the_number_of_evaluations(method):
    local, stats = 0, relode.Stats()

    def counts(m, t, y):
        nonlocal local
        m.nfe += 1
        m.count += 1
        parts = []
        local = local + 2
        parts.append(-m.rate * y)
        return parts[0]

    def counts_globally(m, t, y):
        global calls
        calls += 1
        return -m.rate * y

    field, before = Field(counts), calls
    states = relode.odeint_adjoint(
        field, torch.rand(3, 2).double(), TIMES, method=method, backend="fused", stats=stats
    )
    assert field.nfe == field.count == local / 2 == stats.forward_evaluations > 0
    field.nfe = 0
    states.sum().backward()
    assert field.nfe == stats.backward_evaluations > 0
    relode.odeint(Field(counts_globally), torch.rand(3, 2).double(), TIMES, method="rk4", backend="fused")
    assert calls == before + 8


def test_a_function_a_partial_and_a_method_are_recorded_under_a_profiler():
    y0, field = torch.rand(3, 2).double(), Field(lambda m, t, y: -m.rate * y)
    with cProfile.Profile():
        for function in (field.forward, functools.partial(field.function, field), lambda t, y: field(t, y)):
            found = relode.odeint(function, y0, TIMES, backend="fused")
            torch.testing.assert_close(
                found, y0 * torch.exp(-field.rate * TIMES[:, None, None]), rtol=1e-6, atol=0
            )


def test_a_field_may_use_its_initial_state_and_comprehensions():
    y0, layers = torch.rand(3, 2).double(), nn.ModuleDict({"a": nn.Tanh(), "b": nn.Sigmoid()})
    arguments = (lambda t, y: sum(layer(y - y0) for layer in layers.values()), y0, TIMES)
    torch.testing.assert_close(
        relode.odeint(*arguments, method="rk4", backend="fused"), torchdiffeq.odeint(*arguments, method="rk4")
    )


def test_layers_in_evaluation_mode_run_on_the_kernels():
    net = nn.Sequential(
        nn.Linear(2, 5), nn.BatchNorm1d(5), nn.PReLU(5), nn.Dropout(), nn.Linear(5, 2)
    ).double()
    net(torch.randn(9, 2).double())
    arguments = (lambda t, y: net(y), torch.rand(3, 2).double(), TIMES)
    net.eval()
    torch.testing.assert_close(
        relode.odeint(*arguments, method="rk4", backend="fused"), torchdiffeq.odeint(*arguments, method="rk4")
    )


def test_a_garbage_collection_is_not_taken_for_a_side_effect():
    def callback(phase, info):
        print(end="")

    threshold, field = gc.get_threshold(), Field(lambda m, t, y: -m.rate * y)
    relode.odeint(field, torch.rand(3, 2).double(), TIMES)
    gc.callbacks.append(callback), gc.set_threshold(1, 10**6)
    try:
        relode.odeint(field, torch.rand(3, 2).double(), TIMES, backend="fused")
    finally:
        gc.callbacks.remove(callback), gc.set_threshold(*threshold)
    assert gc.isenabled()


def test_autocast_takes_the_slow_path():
    net, stats = nn.Linear(2, 2), relode.Stats()
    with torch.autocast("cpu"):
        relode.odeint(lambda t, y: net(y), torch.ones(2), TIMES.float(), method="euler", stats=stats)
    assert stats.reason == "autocast is on"


def test_an_error_in_the_field_comes_through_and_leaves_no_hook():
    with pytest.raises(ZeroDivisionError):
        relode.odeint(lambda t, y: y * (1 / 0), torch.ones(2), TIMES)
    assert sys.getprofile() is None
