import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relode.errors import InputError
from relode.optim.fit import Fit
from relode.optim.least_squares.gauss_newton import GaussNewton
from relode.relu.measure import dead_units, measure
from relode.relu.minimax import POWERS, Power, centred
from relode.relu.products import square_net
from relode.relu.width3 import Scaled, TentNet, constructed_start, random_start, tent_start

X = torch.linspace(0, 1, 1001, dtype=torch.float64)[:, None]


@given(st.integers(0, 1000), st.integers(1, 6))
def test_any_tent_net_is_a_plain_net_of_width_3_with_every_piece_and_no_dead_unit(seed, depth):
    numbers = torch.tensor(np.random.default_rng(seed).normal(size=2 * depth + 2))
    tents = TentNet(numbers[:depth], numbers[depth:])
    net = tents.sequential()
    assert [layer.out_features for layer in list(net)[::2]] == [3] * depth + [1]
    torch.testing.assert_close(net(X), tents(X), rtol=0, atol=1e-11)
    found = measure(net, [0], (0, 1))
    assert (found.pieces, dead_units(net, X.numpy())) == (2**depth, 0)


@pytest.mark.parametrize("depth", [4, 8])
def test_the_tent_start_finds_the_best_fit_to_a_parabola(depth):
    problem = Scaled("square", (-1, 2))
    net = problem.unscale(tent_start(depth, *problem.points(4096)).sequential())
    assert measure(net, "square", (-1, 2)).mse == pytest.approx(81 * 16.0**-depth / 180, rel=0.02, abs=0)


def test_the_tent_start_escapes_the_symmetry_of_an_odd_target():
    inputs, outputs = Scaled("sin", (-np.pi, np.pi)).points(512)
    line = np.polyval(np.polyfit(inputs[:, 0], outputs[:, 0], 1), inputs.numpy())
    start = tent_start(5, inputs, outputs)(inputs).detach().numpy()
    assert np.mean((start - outputs.numpy()) ** 2) < 0.5 * np.mean((line - outputs.numpy()) ** 2)


def test_the_constructed_start_is_the_hand_set_net():
    problem = Scaled("square", (-1, 2))
    net = problem.unscale(constructed_start(5, problem))
    torch.testing.assert_close(net(3 * X - 1), square_net(5, (-1, 2))(3 * X - 1), rtol=0, atol=1e-13)


def test_scaled_points_cover_the_unit_square_one_in_each_cell():
    inputs, outputs = Scaled("exp", (1, 3)).points(102)
    assert (100 * inputs[1:-1, 0]).floor().tolist() == list(range(100))
    torch.testing.assert_close(outputs, torch.expm1(2 * inputs) / np.expm1(2))


def test_a_constant_target_survives_scaling():
    problem = Scaled([7.0])
    net = problem.unscale(tent_start(2, *problem.points(64)).sequential(), torch.float32)
    torch.testing.assert_close(net(X.float()), torch.full((1001, 1), 7.0))


def test_the_random_start_follows_the_seed_and_has_kaimings_variance():
    nets = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        nets.append(torch.cat([layer.weight.detach().flatten() for layer in list(random_start(16))[2::2]]))
    assert torch.equal(nets[0], nets[1])
    assert not torch.equal(nets[0], nets[2])
    assert torch.cat(nets[1:]).var() == pytest.approx(2 / 3, rel=0.25)


def test_centring_halves_the_hand_set_error():
    error, net = centred(square_net(5), Scaled("square"))
    assert error == pytest.approx(4.0**-6 / 2)
    assert measure(net, "square", (0, 1)).max_error == pytest.approx(error)


@pytest.mark.parametrize("power", POWERS)
def test_a_powers_least_squares_problem_has_its_slope_and_curvature(power):
    outputs, criterion = torch.linspace(-3, 3, 40, dtype=torch.float64)[:, None], Power(power, 2.0)

    def summed(values):
        return len(values) * criterion(values, torch.zeros_like(values))

    roots, residuals = criterion.whitened(outputs, torch.zeros_like(outputs))
    torch.testing.assert_close(2 * roots[:, 0] * residuals, torch.func.grad(summed)(outputs))
    curvatures = torch.autograd.functional.hessian(summed, outputs).squeeze().diagonal()
    torch.testing.assert_close(2 * roots.flatten() ** 2, curvatures)


def test_rising_powers_lead_to_the_minimax_line():
    problem, line = Scaled("exp"), torch.nn.Sequential(torch.nn.Linear(1, 1, dtype=torch.float64))
    inputs, outputs = problem.points(256)
    for power in POWERS:
        largest = (line(inputs) - outputs).abs().max().item()
        fit, optimizer = Fit(line, inputs, outputs, Power(power, largest)), GaussNewton(line.parameters())
        for _ in range(25):
            optimizer.step(objective=fit)
    slope, best = np.e - 1, problem.unscale(centred(line, problem)[1])
    least = (1 - slope + slope * np.log(slope)) / 2
    assert measure(best, "exp", (0, 1)).max_error == pytest.approx(least, rel=0.01)


def test_a_depth_past_the_limit_is_refused():
    with pytest.raises(InputError, match="from 1 to 16"):
        random_start(17)
