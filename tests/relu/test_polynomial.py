import math
import re
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from relode.errors import InputError
from relode.relu.chebyshev import from_function, from_monomials
from relode.relu.polynomial import approximate, polynomial_net
from relode.relu.targets import TARGETS, evaluate

FRACTIONS = np.append(np.random.default_rng(0).random(200), [0, 1])
polynomials = st.integers(0, 12).flatmap(
    lambda degree: st.lists(
        st.integers(-3000, 3000).map(lambda n: n / 999), min_size=degree + 1, max_size=degree + 1
    )
)
intervals = st.tuples(st.integers(-16, 12), st.integers(1, 24)).map(lambda pair: (pair[0] / 8, sum(pair) / 8))


def largest_error(net, exact, interval):
    """Against a function computed in 40 digits, at inputs that the net's dtype holds exactly."""
    inputs = torch.tensor(interval[0] + (interval[1] - interval[0]) * FRACTIONS, dtype=net[0].weight.dtype)
    with mpmath.workdps(40), torch.no_grad():
        pairs = zip(inputs.tolist(), net(inputs[:, None])[:, 0].tolist(), strict=True)
        return float(max(abs(exact(mpmath.mpf(x)) - y) for x, y in pairs))


def horner(coefficients):
    return lambda x: mpmath.polyval(coefficients[::-1], x)


@settings(max_examples=40)
@given(polynomials, intervals, st.floats(-9, 1))
def test_random_polynomials_err_within_the_bound_and_the_bound_within_the_tolerance(terms, interval, digits):
    size = np.polyval(np.abs(terms[::-1]), np.abs(interval).max()) or 1
    net, report = approximate(terms, interval, size * 10**digits)
    assert largest_error(net, horner(terms), interval) <= report.bound <= size * 10**digits
    assert report.estimated == 0
    assert report.width <= 9


@given(polynomials, intervals, st.sampled_from([torch.float32, torch.float64]))
def test_the_least_tolerance_that_a_refusal_names_is_met_round_off_included(terms, interval, dtype):
    assume(any(terms))
    with pytest.raises(InputError, match="below what") as refusal:
        approximate(terms, interval, 1e-300, dtype)
    tolerance = float(re.search(r"about (\S+)\. ", str(refusal.value))[1])
    net, report = approximate(terms, interval, tolerance, dtype)
    assert largest_error(net, horner(terms), interval) <= report.bound <= tolerance


@pytest.mark.parametrize("target", ["exp", "runge", [0.3, -1, 2, 0.7]])
def test_the_round_off_bound_covers_the_gap_between_float32_and_float64(target):
    net, report = approximate(target, (-0.9, 1.3), 1e-2, torch.float32)
    x = torch.linspace(-0.89, 1.29, 500)[:, None]
    single = net(x)
    assert report.round_off / 1e4 < (single - net.double()(x.double())).abs().max() <= report.round_off


def test_the_bound_covers_the_rounding_of_an_interval_far_from_zero():
    terms, interval = [1e6, -2e3, 1], (999.25, 1000.125)
    net, report = approximate(terms, interval, 1e-2, torch.float32)
    assert largest_error(net, horner(terms), interval) <= report.bound
    assert report.round_off > 1e-4


def test_a_polynomial_is_evaluated_to_its_last_digits_where_its_terms_cancel():
    x = 100 + FRACTIONS
    np.testing.assert_allclose(evaluate([1e8, -4e6, 6e4, -400, 1], x), (x - 100) ** 4, rtol=1e-15, atol=1e-22)


@pytest.mark.parametrize("terms", [[0], [2.5], [1, -2], [0.5, 4, 0, 0]])
def test_degrees_0_and_1_are_exact(terms):
    net, report = approximate(terms, (-1, 3), 1e-12)
    x = torch.linspace(-1, 3, 65, dtype=torch.float64)[:, None]
    assert torch.equal(net(x), terms[0] + sum(terms[1:]) * x)
    assert report.depth == 0


@pytest.mark.parametrize(
    ("target", "exact", "interval", "tolerance"),
    [
        ("exp", mpmath.exp, (-1, 2), 1e-10),
        ("sin", mpmath.sin, (-math.pi, math.pi), 1e-10),
        ("runge", lambda x: 1 / (1 + 25 * x**2), (-1, 1), 1e-6),
        (math.log1p, mpmath.log1p, (-0.5, 3), 1e-8),
        (torch.tanh, mpmath.tanh, (-2, 2), 1e-5),
        (lambda x: x.cos(), mpmath.cos, (0, 1), 1e-12),
        (lambda x: 2.0, lambda x: 2, (0, 1), 1e-12),
        (lambda x: 3 * x - 1, lambda x: 3 * x - 1, (2, 5), 1e-12),
    ],
)
def test_smooth_functions_of_every_kind_meet_their_tolerance(target, exact, interval, tolerance):
    net, report = approximate(target, interval, tolerance)
    assert largest_error(net, exact, interval) <= report.bound <= tolerance
    assert report.width <= 12


def test_the_report_describes_a_plain_net():
    net, report = approximate("exp", (-1, 2), 1e-6)
    linears = list(net)[::2]
    assert [type(module) for module in net] == [nn.Linear, nn.ReLU] * report.depth + [nn.Linear]
    assert report.width == max(linear.out_features for linear in linears)
    assert report.nonzero_weights == sum(np.count_nonzero(value) for value in net.state_dict().values())
    assert 0 < report.round_off < report.proven < report.bound


def test_each_factor_of_16_in_tolerance_costs_two_layers_a_product():
    depths = [approximate([1, -2, 3, 1, 2, 1], (-1, 1), 1e-4 / 16**k)[1].depth for k in range(5)]
    assert set(np.diff(depths)) == {2 * 4}


def test_exp_has_bessel_values_as_chebyshev_coefficients():
    expected = [float(mpmath.besseli(k, 1)) * (2 if k else 1) for k in range(20)]
    np.testing.assert_allclose(from_function("exp", (-1, 1))[0][:20], expected, rtol=0, atol=1e-15)


def test_the_change_of_basis_survives_cancellation():
    terms = np.array([math.comb(12, k) * (-16) ** (12 - k) for k in range(13)], float)
    twelfth_power = [
        Fraction(math.comb(12, 6 - k // 2), 2**11 if k else 2**12) * (k % 2 == 0) for k in range(13)
    ]
    assert from_monomials(terms, (15, 17)).tolist() == twelfth_power


def test_named_targets_are_the_functions_they_name():
    expected = {"square": 0.09, "bump": 0.21, "cube": 0.027, "runge": 4 / 13}
    for name in TARGETS:
        assert evaluate(name, np.array(0.3)) == pytest.approx(expected.get(name) or getattr(math, name)(0.3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("exp", (0, 1), 1e-16), "below what torch.float64 allows"),
        (("runge", (-1, 1), 1e-20), "below what torch.float64 allows"),
        (("square", (0, 1), 1e-8, torch.float32), "use float64"),
        (("square", (0, 1), 1e-2, torch.float16), "No error bound"),
        (("square", (0, 1), 0), "positive"),
        (("square", (0, 1), math.nan), "positive"),
        (("square", (2, 1)), "lower first"),
        ((abs, (-1, 2), 0.1), "not smooth"),
        ((np.sign, (-1, 2)), "not smooth"),
        ((np.sqrt, (0, 1)), "not smooth"),
        ((math.tan, (0, 2)), "not smooth"),
        ((math.log, (-1, 1)), "not finite"),
        (("log1p", (-1, 1)), "not finite"),
        ((lambda x: 1j * x,), "real"),
        ((lambda x, y: x,), "maps a number to a number"),
        (("sin", (0, 1000)), "degree limit"),
        (("sin", (0, 390), 1e-6 / 4), "layers, past the limit"),
        (([1] * 300,), "past the limit"),
        (([0] * 20 + [1], (0, 1e50)), "overflows"),
        (([0, 0, 1e35], (0, 1), 1e33, torch.float32), "Rescale"),
        (([0, 0, 1], (0, 1e-40), 1, torch.float32), "Rescale the input"),
        (([],), "coefficients"),
        (([1, math.inf],), "coefficients"),
        (([[1, 2]],), "coefficients"),
        ((3,), "coefficients"),
        (("sine",), "Did you mean 'sin'"),
    ],
)
def test_impossible_requests_are_refused_with_the_reason(arguments, message):
    with pytest.raises(InputError, match=message):
        polynomial_net(*arguments)
