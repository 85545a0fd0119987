import numpy as np
import pytest
import torch

import relode
from relode.figures.diagnostics import stability_figure
from relode.ode.arguments import make_scheme, read_times
from relode.ode.derivatives.stability import amplification, stability
from relode.ode.methods.tableaus import TABLEAUS

Z = np.array([-2.5, -1 + 1j, 0.3, 2.2j])


def diagnose(field, y0, end, solver):
    return stability(make_scheme(field, y0, read_times([0, end], y0), solver, None), y0)


@pytest.mark.parametrize("method", ["euler", "midpoint", "heun2", "rk4"])
def test_the_stability_function_is_the_truncated_exponential(method):
    series = np.array([1, 1, 1 / 2, 1 / 6, 1 / 24])[: TABLEAUS[method].order + 1]
    np.testing.assert_allclose(amplification(TABLEAUS[method], Z), np.abs(np.polyval(series[::-1], Z)))


def test_leapfrog_is_stable_from_minus_2i_to_2i_only():
    np.testing.assert_allclose(amplification(TABLEAUS["leapfrog"], 1j * np.linspace(-1.99, 1.99, 9)), 1)
    largest_roots = [np.abs(np.roots([1, -2 - z**2, 1])).max() for z in Z]
    np.testing.assert_allclose(amplification(TABLEAUS["leapfrog"], Z), largest_roots)


def test_a_decay_has_its_rate_as_the_eigenvalue_and_a_vanishing_adjoint():
    with torch.inference_mode():
        found = diagnose(lambda t, y: -3 * y, torch.ones(2, 1).double(), 2, relode.FixedStep("euler", 100))
    np.testing.assert_allclose(found.eigenvalues, -0.06)
    np.testing.assert_allclose(found.adjoint, 0.94 ** (50 * (2 - found.times)))


@pytest.mark.parametrize(
    ("field", "method"),
    [(relode.AntisymmetricField(4, 3, damping=0), "euler"), (relode.HamiltonianField(4, 3), "leapfrog")],
)
def test_the_stable_fields_have_imaginary_eigenvalues_and_the_figure_shows_them(field, method):
    found = diagnose(field.double(), torch.randn(3, 4).double(), 1, relode.FixedStep(method, 3))
    assert np.abs(found.eigenvalues.real).max() < 1e-9 < np.abs(found.eigenvalues.imag).min()
    dots = stability_figure(*found, method).axes[0].collections[-1].get_offsets()
    np.testing.assert_array_equal(dots[:, 1], found.eigenvalues.imag.ravel())


def test_a_picture_gets_its_leading_eigenvalues():
    field, y0 = relode.ConvField(2).double(), torch.randn(1, 2, 7, 7).double()
    found = diagnose(field, y0, 0.5, relode.FixedStep("euler")).eigenvalues[0, 0]
    exact = np.linalg.eigvals(
        0.5 * torch.autograd.functional.jacobian(lambda y: field(0, y), y0).view(98, 98)
    )
    assert np.abs(found[0]) == pytest.approx(np.abs(exact).max(), rel=0.01)
    assert np.abs(exact - found[0]).min() < 0.01 * np.abs(found[0])
