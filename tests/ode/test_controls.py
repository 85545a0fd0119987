import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relode
from relode.ode.controls import KINDS, Control

VARYING = [kind for kind in KINDS if kind != "constant"]


@given(st.sampled_from(VARYING), st.integers(1, 24), st.integers(1, 5), st.floats(0.1, 30))
def test_prolongation_changes_neither_the_control_nor_its_integrals(kind, nodes, factor, horizon):
    fine = Control(kind, nodes, horizon)
    coarse, generator = fine.coarsened(factor), np.random.default_rng(nodes)
    theta, times = generator.normal(size=coarse.nodes), generator.uniform(0, horizon, 50)
    carried = coarse.prolongation(fine) @ theta
    np.testing.assert_allclose(fine.basis(times) @ carried, coarse.basis(times) @ theta, atol=1e-12)
    # A jump has no finite ∫θ′², so on boxes only the decay is the same on every grid.
    weights = 0.3, 0 if kind == "piecewise_constant" else 0.7
    assert carried @ fine.gram(*weights) @ carried == pytest.approx(theta @ coarse.gram(*weights) @ theta)


@pytest.mark.parametrize("kind", VARYING)
@pytest.mark.parametrize("nodes", [32, 64])
def test_the_regularisers_are_the_integrals_of_a_smooth_control(kind, nodes):
    control, s = Control(kind, nodes, 5.0), (1 - np.cos(np.linspace(0, np.pi, 4000))) / 2
    theta = np.linalg.lstsq(control.basis(5 * s), np.cos(np.pi * s))[0]
    assert theta @ control.gram(1, 0) @ theta == pytest.approx(1 / 2, rel=0.01)
    assert theta @ control.gram(0, 1) @ theta == pytest.approx(np.pi**2 / 2, rel=0.01)


def test_a_grid_that_cannot_hold_the_control_is_refused():
    with pytest.raises(relode.InputError, match="cannot hold"):
        Control("piecewise_constant", 4).prolongation(Control("piecewise_constant", 6))


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_a_step_over_several_pieces_takes_their_mean(backend):
    field, y0 = relode.LayerField(2, 4).double(), torch.randn(3, 2).double()
    end = relode.solve(field, y0, [0, 1], solver=relode.FixedStep("euler"), backend=backend)[-1]
    torch.testing.assert_close(end, y0 + torch.tanh(y0 @ field.weight.mean(0).T))


def test_euler_steps_of_the_layer_field_are_a_resnet():
    field, y = relode.LayerField(3, 5, horizon=2.0).double(), torch.randn(4, 3).double()
    torch.nn.init.normal_(field.bias)
    end = relode.solve(field, y, [0, 2], solver=relode.FixedStep("euler", 5))[-1]
    for weight, bias in zip(field.weight, field.bias, strict=True):
        y = y + 0.4 * torch.tanh(y @ weight.T + bias)
    torch.testing.assert_close(end, y, rtol=0, atol=1e-14)
