from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from relode.errors import InputError
from relode.relu.algebra import affine, beside, carry, layers_of
from relode.relu.products import power, product, square, square_net
from relode.relu.tents import bump_net, iterated_tent, takagi, takagi_net, takagi_series, tent

X = np.append(np.random.default_rng(0).random(2000), [0, 1])
intervals = st.tuples(st.floats(-3, 3), st.floats(0.1, 4)).map(lambda pair: (pair[0], sum(pair)))


def forward(net, *columns):
    """A NumPy forward pass of a Sequential's weights."""
    state = np.column_stack(columns)
    for module in net:
        assert type(module) in (nn.Linear, nn.ReLU)
        if isinstance(module, nn.Linear):
            state = state @ module.weight.detach().numpy().T + module.bias.detach().numpy()
        else:
            state = np.maximum(state, 0)
    return state.squeeze()


def spread(interval):
    return interval[0] + (interval[1] - interval[0]) * X


def saw(x, depth):
    """tₙ(x) is twice the distance from 2ⁿ⁻¹·x to the nearest integer."""
    return 2 * np.abs(2.0 ** (depth - 1) * x - np.round(2.0 ** (depth - 1) * x))


@pytest.mark.parametrize("depth", [1, 2, 5, 12])
@pytest.mark.parametrize(("build", "exact"), [(square_net, np.square), (bump_net, lambda x: x * (1 - x))])
def test_hand_set_nets_interpolate_at_dyadic_points_and_err_most_halfway(build, exact, depth):
    net, knots = build(depth), np.linspace(0, 1, 2**depth + 1)
    assert [layer.out_features for layer in list(net)[::2]] == [3] * depth + [1]
    np.testing.assert_allclose(forward(net, X), np.interp(X, knots, exact(knots)), rtol=0, atol=1e-15)
    halfway = (knots[1:] + knots[:-1]) / 2
    assert set(np.abs(forward(net, halfway) - exact(halfway))) == {4.0 ** -(depth + 1)}


def test_series_numpy_and_torch_agree_with_the_square_at_depth_20():
    net = square_net(20)
    for values in (X - takagi_series(X, 20), forward(net, X), net(torch.tensor(X)[:, None]).detach()[:, 0]):
        np.testing.assert_allclose(values, X**2, rtol=0, atol=3e-13)


@given(intervals, st.integers(1, 10))
def test_the_square_on_any_interval_attains_its_tracked_error(interval, depth):
    net = square(depth, interval)
    x = np.append(spread(interval), interval[0] + (interval[1] - interval[0]) / 2 ** (depth + 1))
    errors = forward(net.sequential(), x) - x**2
    assert errors.min() > -1e-13
    assert errors.max() == pytest.approx(net.error[0], rel=0, abs=1e-13)


@given(intervals, st.integers(1, 8))
def test_iterated_tents_are_saws_on_any_interval(interval, depth):
    values = forward(iterated_tent(depth, interval).sequential(), spread(interval))
    np.testing.assert_allclose(values, interval[0] + np.ptp(interval) * saw(X, depth), atol=1e-11)


def test_a_skewed_tent_peaks_where_it_is_told_to():
    x = spread((-1, 3))
    np.testing.assert_allclose(
        forward(tent((-1, 3), 0.25).sequential(), x), np.interp(x, [-1, 0, 3], [-1, 3, -1])
    )


@pytest.mark.parametrize("denominator", [1.5, 1.7, 2, 4, 7, -2])
def test_takagi_nets_sum_their_series_and_bound_its_tail(denominator):
    terms = [saw(X, k + 1) / 4 / denominator**k for k in range(45)]
    values = forward(takagi_net(20, denominator), X)
    np.testing.assert_allclose(values, sum(terms[:20]), rtol=0, atol=1e-13)
    np.testing.assert_allclose(takagi_series(X, 20, denominator), sum(terms[:20]), rtol=0, atol=1e-13)
    assert np.abs(sum(terms[20:])).max() <= takagi(20, denominator).error[0]


def test_the_blancmange_curve_reaches_one_third_at_one_third():
    assert takagi_series(1 / 3, 45, 2) == pytest.approx(float(Fraction(1, 3)), abs=1e-12)


@given(intervals, intervals, st.integers(1, 12))
def test_products_stay_within_their_tracked_error_and_range(first, second, depth):
    net, x, y = product(depth, first, second), spread(first), spread(second)[::-1]
    values = forward(net.sequential(), x, y)
    assert (net.width, net.depth) == (6, depth)
    assert net.error[0] / 4 < np.abs(values - x * y).max() <= net.error[0] + 1e-13
    assert net.range[0, 0] - 1e-13 <= values.min() <= values.max() <= net.range[0, 1] + 1e-13


@given(intervals, st.integers(1, 6), st.integers(4, 14))
def test_powers_stay_within_their_tracked_error(interval, exponent, depth):
    net, x = power(exponent, depth, interval), spread(interval)
    assert net.width <= 7
    assert net.depth == (exponent - 1) * depth
    slack = 1e-12 * np.abs(net.range).max() ** 2 + 1e-13
    assert np.abs(forward(net.sequential(), x) - x**exponent).max() <= net.error[0] + slack


def test_a_deep_fifth_power_is_accurate():
    x = spread((-1, 2))
    np.testing.assert_allclose(forward(power(5, 20, (-1, 2)).sequential(), x), x**5, rtol=0, atol=1e-9)


def test_side_by_side_a_shallow_net_carries_negative_values_to_the_end():
    net = beside(affine((0, 1), -3, 1), square(20), carry((-5, -4)))
    expected = np.column_stack([1 - 3 * X, X**2, X - 5])
    np.testing.assert_allclose(forward(net.sequential(), X, X, X - 5), expected, atol=1e-12)


def test_composition_passes_the_inner_error_through_the_outer_slope():
    net = square(3).then(square(20))
    assert 0.8 * net.error[0] < np.abs(forward(net.sequential(), X) - X**4).max() <= net.error[0]


def test_building_leaves_the_random_state_alone_and_casts_at_the_end():
    state = torch.get_rng_state()
    single, double = square_net(6, (0.1, 0.7), torch.float32), square_net(6, (0.1, 0.7))
    assert torch.equal(torch.get_rng_state(), state)
    for low, high in zip(single.parameters(), double.parameters(), strict=True):
        assert (low.dtype, high.dtype) == (torch.float32, torch.float64)
        assert torch.equal(low, high.float())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: square_net(0), "from 1 to 256"),
        (lambda: square_net(2.5), "whole number"),
        (lambda: bump_net(10**9), "from 1 to 256"),
        (lambda: square_net(3, (1, 1)), "lower first"),
        (lambda: square_net(3, (0, np.inf)), "interval"),
        (lambda: square_net(3, dtype=torch.int64), "dtype"),
        (lambda: square_net(3, (0, 1e30), torch.float32), "overflow"),
        (lambda: takagi_net(3, 1), "does not converge"),
        (lambda: tent(peak=1), "peak"),
        (lambda: power(0, 3), "exponent"),
        (lambda: power(64, 1, (-1, 2)), "Raise the depth"),
        (lambda: affine((0, 1), 2).then(tent()), "cannot enter"),
        (lambda: layers_of(nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1))), "plain ReLU"),
    ],
)
def test_unusable_arguments_are_refused_with_the_reason(build, message):
    with pytest.raises(InputError, match=message):
        build()
