import pytest

from gradsmith.kernels.cpu.maths import constants
from scripts.fit_maths import FITS, exact_constants, fit_polynomial, worst_error


@pytest.mark.parametrize("name", FITS)
def test_each_polynomial_keeps_its_stated_error_on_its_interval(name):
    for width, (low, high, _) in FITS[name].shapes.items():
        stated = getattr(constants, name)[width]
        assert stated.interval == (low, high)
        assert worst_error(FITS[name], width, stated.coefficients, count=346) <= stated.error


@pytest.mark.parametrize("name", [name for name, fit in FITS.items() if 32 in fit.shapes])
def test_the_tool_reproduces_the_float32_polynomials(name):
    assert fit_polynomial(FITS[name], 32) == getattr(constants, name)[32].coefficients


def test_the_tool_reproduces_the_exact_constants():
    for name, value in exact_constants().items():
        assert getattr(constants, name) == value
