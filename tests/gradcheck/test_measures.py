"""The Taylor test, the finite differences and the memory gauge, against closed forms."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relode.optim.differences import compare
from relode.optim.taylor import Line
from relode.training.gradients.costs import peak_bytes

SEEDS = st.integers(0, 2**20)
SIZES = {"first": 5, "second": 1, "third": 4}


def draw(seed):
    generator = torch.Generator().manual_seed(seed)
    return *torch.randn(2, 10, generator=generator, dtype=torch.float64), generator


def exponentials(point):
    return point.exp().sum().item()


def test_the_remainders_of_a_quadratic_are_known():
    point, direction, _ = draw(0)
    taylor = Line(lambda x: (x @ x).item(), point, direction).taylor(2 * point)
    steps, curvature, slope = 0.5 ** np.arange(1, 21), (direction @ direction).item(), 2 * (point @ direction)
    np.testing.assert_allclose(taylor.change, abs(steps * slope.item() + steps**2 * curvature), atol=1e-14)
    np.testing.assert_allclose(taylor.remainder, steps**2 * curvature, atol=1e-14)


@given(SEEDS, st.sampled_from([1e-8, 1.0, 1e8]), st.sampled_from([0.0, 1e6]))
def test_the_order_is_two_for_a_right_gradient_and_one_for_a_wrong_one(seed, unit, constant):
    point, direction, _ = draw(seed)
    line = Line(lambda x: unit * (exponentials(x) + constant), point, direction)
    assert line.taylor(unit * point.exp()).order == pytest.approx(2, abs=0.02)
    assert line.taylor(unit * (point.exp() + 0.01 * direction)).order == pytest.approx(1, abs=0.02)


def test_a_linear_loss_has_no_order():
    point, direction, _ = draw(0)
    assert math.isnan(Line(lambda x: x.sum().item(), point, direction).taylor(torch.ones(10)).order)


@given(SEEDS, st.sampled_from([-2.0, -1.0, 1e-3, 1.0]))
def test_differences_name_the_wrong_tensor_and_the_size_of_its_error(seed, excess):
    point, _, generator = draw(seed)
    gradient = point.exp()
    gradient[6:] *= 1 + excess
    first, second, third = compare(exponentials, point, gradient, SIZES, generator)
    assert first.is_clear and second.is_clear and first.error == second.error == 0
    assert third.error / third.truth == pytest.approx(abs(excess), rel=0.01)


@given(SEEDS, st.floats(-9, -2))
def test_differences_do_not_blame_a_nearby_kink(seed, exponent):
    point, _, generator = draw(seed)
    kinks = point - 10**exponent

    def loss(x):
        return exponentials(x) + (x - kinks).relu().sum().item()

    assert not any(finding.error for finding in compare(loss, point, point.exp() + 1, SIZES, generator))


def test_peak_memory_is_the_most_held_at_once():
    def call():
        kept = torch.empty(1000, dtype=torch.uint8)
        for _ in range(3):
            torch.empty(50_000, dtype=torch.uint8)
        return kept

    assert peak_bytes(call, torch.device("cpu")) == 51_000
