"""Recorded fields on the kernels against the same fields in eager PyTorch."""

import math
import random

import pytest
import torch
from recorded_fields import INNER_GRADIENTS, LAYERS, WIDTH, Weights, assert_backends_agree, hamiltonian
from torch.nn import functional as F

import relode
from relode import Adaptive, FixedStep, solve


@pytest.mark.parametrize("batch", [(), (5,)], ids=["lone", "batch"])
@pytest.mark.parametrize("name", LAYERS | INNER_GRADIENTS)
def test_each_kind_of_operation_gives_pytorchs_states_and_gradients(name, batch):
    assert_backends_agree(
        Weights((LAYERS | INNER_GRADIENTS)[name], batch).double(), torch.randn(*batch, WIDTH).double()
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_fields_give_pytorchs_states_and_gradients(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    layers, batch = (
        draw.choices(list(LAYERS.values()), k=3),
        draw.choice([(), (1,), (2,), (4,), (11,), (37,), (3, 4)]),
    )
    join, wiring = draw.choice([torch.add, torch.mul, torch.sub]), draw.randrange(2)

    def function(m, t, y):
        first = layers[0](m, t, y).tanh()
        return join(layers[1](m, t, first), layers[2](m, t, (y, first)[wiring])).tanh()

    field, y0 = Weights(function, batch).double(), torch.randn(*batch, WIDTH).double()
    solver = draw.choice([FixedStep("euler", 2), FixedStep("rk4"), FixedStep("heun2")])
    assert_backends_agree(field, y0, solver=solver, gradient=draw.choice(["direct", "checkpoint", "adjoint"]))
    if seed % 4 == 0:
        assert_backends_agree(field.float(), y0.float(), 2e-4, solver=solver)

    field.double().context.requires_grad_(False)
    fused, plain = (
        relode.Sensitivity(field, y0, [0, 0.3], solver=solver, backend=each) for each in ("fused", "torch")
    )
    v, w = torch.randn(plain.shape[1]).double(), torch.randn(plain.shape[0]).double()
    dense = fused.dense()
    found, pulled = (fused.matvec(v), fused.rmatvec(w), w @ dense), plain.rmatvec(w)
    torch.testing.assert_close(found, (dense @ v, pulled, pulled), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("gradient", ["direct", "checkpoint", "adjoint"])
@pytest.mark.parametrize("method", ["dopri5", "dopri8", "bosh3", "adaptive_heun"])
def test_both_backends_take_the_same_adaptive_steps(method, gradient):
    field = Weights(lambda m, t, y: LAYERS["linear"](m, t, y) * t.cos() + m.context, (9,)).double()
    options = {"solver": Adaptive(method, 1e-4, 1e-4), "gradient": gradient, "times": [0, 0.1, 0.15, 0.7, 2]}
    # The adjoint's norm has a part for each tensor that PyTorch is told of, and for each that the kernels use.
    assert_backends_agree(
        field, torch.randn(9, WIDTH).double(), 1e-3 if gradient == "adjoint" else 1e-9, **options
    )


LAYOUTS = {
    "samples interact": ((5, WIDTH), lambda m, t, y: (y.mean(0) - y) @ m.A),
    "a graph's nodes": ((6, WIDTH), lambda m, t, y: torch.tanh(m.table @ m.table.T @ y @ m.A / 9)),
    "samples are columns": ((WIDTH, 7), lambda m, t, y: torch.stack([y[1], -m.k * y[0], y[3] * y[0], y[2]])),
    "one sample is special": ((3, WIDTH), lambda m, t, y: y * y[0] * m.v),
    "as many samples as features": ((WIDTH, WIDTH), lambda m, t, y: y @ (m.A * t) + m.v),
    "a long flat state": ((50,), lambda m, t, y: m.k * y.sin()),
    "a ring": ((50,), lambda m, t, y: m.k * (y.roll(1) - 2 * y + y.roll(-1))),
    "a scalar": ((), lambda m, t, y: m.k * y.cos()),
    "a constant slope": ((3, WIDTH), lambda m, t, y: m.v.expand_as(y)),
    "the state itself": ((3, WIDTH), lambda m, t, y: y),
    "a shuffle": ((3, 40), lambda m, t, y: m.k * y[:, [7 * i * i % 40 for i in range(40)]]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_arrangement_of_samples_is_followed(name):
    shape, function = LAYOUTS[name]
    field, y0 = Weights(function, ()).double(), torch.randn(shape).double()
    assert_backends_agree(field, y0)
    assert_backends_agree(field, y0, 1e-6, solver=Adaptive(), gradient="adjoint", times=[0, 0.2])
    fused, plain = (relode.Sensitivity(field, y0, [0, 0.3], backend=each) for each in ("auto", "torch"))
    torch.testing.assert_close(fused.dense(), plain.dense())


def test_second_derivatives_of_a_recorded_field_are_right():
    field, y0 = Weights(LAYERS["context"], (2,)).double(), torch.randn(2, WIDTH).double().requires_grad_()

    def states(y0, _):  # the checks move the context in place
        return solve(field, y0, [0, 0.5, 1], solver=FixedStep("heun2"), backend="fused")

    assert torch.autograd.gradgradcheck(states, (y0, field.context), fast_mode=True)


def test_an_energy_summed_over_a_large_batch_is_differentiated_sample_by_sample():
    stats = relode.Stats()
    solve(
        Weights(hamiltonian, ()), torch.randn(3000, WIDTH), [0, 1], solver=FixedStep("euler", 5), stats=stats
    )
    assert stats.reason is None


@pytest.mark.parametrize("gradient", ["checkpoint", "adjoint"])
def test_an_unused_parameter_gets_a_zero_where_the_field_is_run_again(gradient):
    field = Weights(LAYERS["linear"], ())
    states = solve(field, torch.ones(WIDTH), [0, 1], solver=FixedStep(), gradient=gradient, backend="fused")
    assert torch.autograd.grad(states.sum(), field.k) == (0,)


def test_softplus_is_linear_above_its_threshold():
    y0 = torch.tensor([19.0, 21.0]).double()
    end = solve(lambda t, y: F.softplus(y) - y, y0, [0, 1], solver=FixedStep("euler"), backend="fused")[-1]
    assert (end - y0).tolist() == [pytest.approx(math.exp(-19), rel=1e-5), 0]
