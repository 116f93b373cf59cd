import operator

import numpy as np
import pytest
from llvmlite import ir

from gradsmith.kernels.cpu.target import host
from gradsmith.kernels.cpu.vector import splat
from tests.kernels.cpu.harness import apply, assert_identical, build


@pytest.mark.filterwarnings("ignore:overflow encountered in cast:RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constants_round_as_in_numpy(dtype):
    last = 2.0**128 - 2.0**103
    for number in (0.1, -0.0, 1e-45, -1e-50, -1e39, last, np.nextafter(last, 0), np.inf, np.nan, 2**24 + 1):
        actual = apply(lambda x, number=number: x.constant(number), np.zeros(1, dtype), lanes=1)
        assert_identical(actual, np.array([number]).astype(dtype))


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons_have_ieee_meaning(name):
    compare = getattr(operator, name)
    a, b = (grid.ravel() for grid in np.meshgrid(*[[-np.inf, -0.0, 0.0, 1.0, np.nan]] * 2))
    actual = apply(lambda a, b: (~compare(a, b)).select(0, a.constant(1)), a, b, lanes=5)
    np.testing.assert_array_equal(actual, compare(a, b))


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("float32", lambda x: (2 - x) / (x * 3 + 0.1) - 1 / abs(-x)),
        ("int32", lambda x: ((5 - x) * 3 >> 1 ^ ~x << 2 | 1 << (x & 7)) + abs(-x)),
    ],
)
def test_operators_agree_with_numpy(dtype, formula):
    x = np.arange(-49, 50, 2).astype(dtype)
    assert_identical(apply(formula, x), formula(x))


def test_splat_fills_every_lane():
    def first_lane(x):
        return splat(x.builder, x.builder.extract_element(x.value, ir.IntType(32)(0)), x.lanes, x.target)

    np.testing.assert_array_equal(apply(first_lane, np.arange(8.0), lanes=4), [0] * 4 + [4] * 4)


def test_python_cannot_branch_on_a_vector():
    with pytest.raises(TypeError, match="select"):
        build(lambda x: x if x > 0 else -x, ["float32"], host(), 4)
