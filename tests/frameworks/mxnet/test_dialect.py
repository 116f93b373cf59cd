"""The built-in operators, where MXNet's own have to be mended."""

import math

import mxnet as mx
import numpy as np
import pytest

import gradsmith as gs
from gradsmith.compiler.primitives import BASIC
from gradsmith.frameworks.mxnet import operators
from gradsmith.frameworks.mxnet.dialect import DIALECT
from tests.conformance.backend import assert_same
from tests.conformance.backends.mxnet import only


def test_the_dialect_has_every_basic_primitive():
    assert set(DIALECT.templates) >= BASIC


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constants_are_exact(dtype):
    random = np.random.default_rng(0)
    edges = [0.0, -0.0, math.inf, -math.inf, math.nan, 5e-324, 1e-45, 1e39, np.finfo(float).max, 0.1]
    values = [
        *edges,
        *random.uniform(0, 0.1, 30),
        *(random.standard_normal(30) * 10.0 ** random.integers(-40, 40, 30)),
    ]
    ones = mx.nd.ones(1, dtype=dtype)
    made = np.concatenate([operators.constant(ones, dtype, float(value)).asnumpy() for value in values])
    with np.errstate(all="ignore"):
        assert_same(made, np.array(values).astype(dtype))


@pytest.mark.parametrize(("dtype", "end", "rtol"), [("float32", 9, 2e-7), ("float64", 26, 1e-13)])
def test_erfc_is_accurate_on_both_sides_of_its_seam(dtype, end, rtol):
    x = np.array([*np.linspace(-6, end, 2001), math.inf, -math.inf, math.nan], dtype)
    with only("portable"):
        y = gs.op(lambda x: gs.erfc(x))(mx.nd.array(x, dtype=dtype))
    np.testing.assert_allclose(y.asnumpy(), [math.erfc(point) for point in x.tolist()], rtol)
