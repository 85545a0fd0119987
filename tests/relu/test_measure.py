import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relode.errors import InputError
from relode.relu.algebra import affine, sequential
from relode.relu.measure import dead_units, measure, sample
from relode.relu.pieces import linear_pieces
from relode.relu.polynomial import approximate
from relode.relu.products import product, square_net
from relode.relu.tents import bump_net, iterated_tent


@pytest.mark.parametrize("depth", [1, 4, 12])
def test_pieces_give_the_closed_form_errors_of_the_square(depth):
    found = measure(square_net(depth, (-1, 2)), "square", (-1, 2))
    assert found.pieces == 2**depth
    assert found.max_error == found.highest == pytest.approx(9 * 4.0 ** -(depth + 1), rel=1e-7, abs=0)
    assert found.mse == pytest.approx(81 * 16.0**-depth / 30, rel=1e-7, abs=0)
    assert abs(found.lowest) < 1e-14


def test_the_sample_does_not_alias_with_a_million_knots():
    found = measure(square_net(20), "square", (0, 1))
    assert found.pieces is None
    assert found.max_error == pytest.approx(4.0**-21, rel=0.01, abs=0)
    assert found.mse == pytest.approx(16.0**-20 / 30, rel=0.01, abs=0)


def test_the_largest_error_is_found_between_knots():
    found = measure(affine((0, 1), 1).sequential(), "cube", (0, 1))
    assert found.max_error == pytest.approx(2 / 27**0.5, rel=1e-14, abs=0)
    assert found.pieces == 1


def test_a_spike_narrower_than_any_sample_is_found():
    hinges = (np.ones((3, 1)), -np.array([0.3, 0.3 + 1e-8, 0.3 + 2e-8]))
    found = measure(sequential([hinges, (1e8 * np.array([[1, -2, 1]]), np.zeros(1))]), [0], (0, 1))
    assert found.max_error == pytest.approx(1, rel=1e-6)
    assert found.pieces == 4


@given(st.integers(0, 1000), st.integers(1, 5))
def test_a_random_net_is_the_polyline_through_its_knots(seed, depth):
    generator, sizes = np.random.default_rng(seed), [1, *[5] * depth, 1]
    net = sequential(
        (generator.normal(size=sizes[k : k + 2]).T, generator.normal(size=sizes[k + 1]))
        for k in range(depth + 1)
    )
    pieces, x = (
        linear_pieces(net, (-3, 3)),
        torch.linspace(-3, 3, 2000, dtype=torch.float64)[1:-1].requires_grad_(),
    )
    values = net(x[:, None])[:, 0]
    (slopes,), points = torch.autograd.grad(values.sum(), x), x.detach().numpy()
    np.testing.assert_allclose(np.interp(points, pieces.knots, pieces.values), values.detach(), atol=1e-11)
    np.testing.assert_allclose(pieces.slopes[np.searchsorted(pieces.knots, points) - 1], slopes, atol=1e-11)


def test_knots_without_a_kink_are_not_counted():
    assert linear_pieces(iterated_tent(5, (0.1, 0.8)).sequential(), (0.1, 0.8)).count == 32
    identity = affine((-1, 1), [[1], [-1]]).relu().map([1, -1]).sequential()
    assert linear_pieces(identity, (-1, 1)).count == 1


def test_units_that_never_fire_are_dead():
    assert dead_units(bump_net(3), sample((0, 1))) == 1  # the first layer's empty sum
    assert dead_units(square_net(3), sample((0, 0.2))) == 2  # x and t(x) stay below ½


def test_a_float32_net_is_measured_in_float32():
    assert 1e-9 < measure(square_net(20, dtype=torch.float32), "square", (0, 1)).max_error < 1e-6


def test_the_true_error_of_a_polynomial_net_is_near_its_bound():
    net, report = approximate([1, 0, -2, 1], (-1, 3), 1e-2)
    found = measure(net, [1, 0, -2, 1], (-1, 3))
    assert found.pieces is not None
    assert report.bound / 4 < found.max_error <= report.bound


def test_nets_of_two_inputs_are_refused():
    with pytest.raises(InputError, match="one dimension"):
        linear_pieces(product(2).sequential(), (0, 1))
