from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.func import functional_call

import relode
from relode import Adaptive, FixedStep, solve

MODES = ["direct", "adjoint", "checkpoint"]
SOLVERS = [FixedStep("rk4", 12), Adaptive("dopri5", 1e-8, 1e-10)]


class Network(nn.Module):
    """A lift; a field with a frozen and an unused parameter; and a rate and inputs that come from upstream."""

    def __init__(self, **options):
        super().__init__()
        self.lift, self.encoder, self.options = nn.Linear(1, 2), nn.Linear(1, 1), options
        self.field = Driven()

    def forward(self, x):
        self.field.rate = self.encoder(x)
        inputs = self.encoder.weight * x.new_tensor([[1], [-2], [3]])
        states = solve(self.field, self.lift(x), [0, 0.5, 1], inputs=inputs, hold="linear", **self.options)
        return states.square().sum() + self.field.rate.sum()


class Driven(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = relode.LayerField(2, nodes=4)
        self.frozen = nn.Parameter(torch.tensor(0.7), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, t, y, u):
        return self.frozen * self.inner(t, y) - self.rate * y + u


def finite_differences(loss, weight):
    slopes = []
    for entry in weight.detach().view(-1):
        middle, values = entry.item(), []
        for shift in (1e-6, -1e-6, 0):
            entry.fill_(middle + shift)
            values.append(loss() if shift else None)
        slopes.append((values[0] - values[1]) / 2e-6)
    return torch.stack(slopes).view_as(weight)


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    network, x = Network(solver=SOLVERS[0]).double(), torch.randn(2, 1).double()
    with torch.no_grad():
        named = [(name, weight) for name, weight in network.named_parameters() if weight.requires_grad]
        return network, x, {name: finite_differences(lambda: network(x), weight) for name, weight in named}


@pytest.mark.parametrize("gradient", MODES)
@pytest.mark.parametrize("solver", SOLVERS, ids=["fixed", "adaptive"])
@pytest.mark.parametrize("lent", [False, True], ids=["own", "functional_call"])
def test_every_trainable_tensor_gets_the_gradient_of_finite_differences(reference, solver, gradient, lent):
    network, x, expected = reference
    network.options = {"solver": solver, "gradient": gradient}
    weights = {name: network.get_parameter(name) for name in expected}
    if lent:
        weights = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}
    loss = functional_call(network, weights, x) if lent else network(x)
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    torch.testing.assert_close(dict(zip(weights, found, strict=True)), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("method", ["euler", "midpoint", "leapfrog"])
def test_a_fixed_step_adjoint_reaches_every_layer_and_converges(method):
    field, y0 = relode.HamiltonianField(2, nodes=4).double(), torch.randn(3, 2).double()

    def error(steps):
        solver = FixedStep(method, steps)
        direct, adjoint = (
            torch.autograd.grad(
                solve(field, y0, [0, 1], solver=solver, gradient=mode).sin().sum(), field.weight
            )[0]
            for mode in ("direct", "adjoint")
        )
        assert adjoint.flatten(1).any(dim=1).all()
        return (adjoint - direct).norm()

    assert error(4) / error(16) > 0.7 * 4 ** FixedStep(method).tableau.order


@pytest.mark.parametrize("backward", SOLVERS, ids=["fixed", "adaptive"])
@pytest.mark.parametrize("forward", SOLVERS, ids=["fixed", "adaptive"])
@pytest.mark.parametrize("own_times", [False, True])
def test_the_adjoint_may_have_a_solver_of_its_own(forward, backward, own_times):
    field, y0 = relode.MLPField(2, [4], inputs=1).double(), torch.randn(2, 2).double()
    times = [[0, 0.2], [0.5, 0.4], [1, 1.3]] if own_times else [0, 0.5, 1]
    options, stats = {"solver": forward, "inputs": torch.randn(3, 2, 1), "hold": "cubic"}, relode.Stats()
    direct = solve(field, y0, times, **options)
    adjoint = solve(field, y0, times, gradient="adjoint", adjoint_solver=backward, stats=stats, **options)
    found = [
        torch.autograd.grad(states.sin().sum(), list(field.parameters())) for states in (direct, adjoint)
    ]
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)
    assert (stats.backward_evaluations == 2 * 12 * 4) == isinstance(backward, FixedStep)


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_checkpoints_need_under_a_tenth_of_the_memory_at_1024_steps(backend):
    field, y0 = relode.LayerField(8).double(), torch.randn(64, 8).double()

    def run(gradient):
        with torch.profiler.profile(profile_memory=True) as profile:
            states = solve(
                field, y0, [0, 1], solver=FixedStep("euler", 1024), gradient=gradient, backend=backend
            )
            found = torch.autograd.grad(states.square().sum(), list(field.parameters()))
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return found, max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))

    (direct, full), (again, kept) = run("direct"), run("checkpoint")
    torch.testing.assert_close(again, direct, rtol=1e-12, atol=0)
    assert kept < full / 10


def test_checkpoints_draw_the_same_dropout_again():
    y0, found = torch.randn(4, 3).double().requires_grad_(), []
    for gradient in ("direct", "checkpoint"):
        torch.manual_seed(1)
        options = {"solver": FixedStep("euler", 9), "gradient": gradient}
        states = solve(lambda t, y: nn.functional.dropout(y), y0, [0, 1], **options)
        found.append((states, *torch.autograd.grad(states.square().sum(), y0), torch.rand(1)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_direct_second_derivatives_are_right(backend):
    field, y0 = relode.AntisymmetricField(2, 2).double(), torch.randn(2, 2).double().requires_grad_()

    def states(y0, weight):  # the checks move `weight` in place
        return solve(field, y0 * weight.sum(), [0, 0.5, 1], solver=FixedStep("heun2"), backend=backend)

    assert torch.autograd.gradgradcheck(states, (y0, field.weight), fast_mode=True)
    assert torch.autograd.gradcheck(states, (y0, field.weight), check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize("gradient", ["adjoint", "checkpoint"])
@pytest.mark.parametrize("solver", SOLVERS, ids=["fixed", "adaptive"])
def test_other_modes_refuse_second_derivatives_and_do_not_give_zeros(gradient, solver):
    def states(y0):
        return solve(lambda t, y: y.sin(), y0, [0, 1], solver=solver, gradient=gradient)

    with pytest.raises(relode.InputError, match="first derivatives only"):
        torch.autograd.functional.jvp(states, torch.ones(1).double(), torch.ones(1).double())


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_function_transforms_see_through_a_fixed_step_solve():
    field, y0 = relode.LayerField(2, 2).double(), torch.randn(3, 2).double()

    def states(y0):
        return solve(field, y0, [0, 1], solver=FixedStep("rk4", 2))

    expected = torch.autograd.functional.jacobian(states, y0)
    torch.testing.assert_close(torch.func.jacfwd(states)(y0), expected)
    torch.testing.assert_close(torch.func.jacrev(states)(y0), expected)
    torch.testing.assert_close(torch.vmap(states, out_dims=1)(y0), states(y0))


@pytest.mark.parametrize("gradient", MODES)
def test_weights_changed_before_the_backward_pass_are_noticed(gradient):
    field = relode.LayerField(2).double()
    states = solve(field, torch.randn(3, 2).double(), [0, 1], solver=FixedStep(), gradient=gradient)
    nn.init.ones_(field.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        states.sum().backward()


def test_a_built_in_field_within_one_that_reads_the_time_gets_its_gradient_in_pytorch():
    """Its first evaluation in the solve's own pass only sizes the first step, and has no gradient."""
    inner, y0 = relode.LayerField(2).double(), torch.randn(3, 2).double()

    def gradient(**options):
        end = relode.solve(lambda t, y: t.cos() * inner(t, y), y0, [0, 1], backend="torch", **options)[-1]
        return torch.autograd.grad(end.sum(), inner.weight)

    torch.testing.assert_close(gradient(), gradient(solver=relode.FixedStep(steps=50)), rtol=1e-5, atol=1e-7)
