import math

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.compiler.graph import apply, const, leaf, walk
from gradsmith.compiler.simplify import simplify
from tests.conformance.backend import assert_same

X = leaf("x")


@pytest.mark.parametrize("node", [X * 1, X / 1, X - 0, apply("neg", -X), X * (const(3.0) - 2)])
def test_an_identity_that_holds_for_every_float_is_applied(node):
    assert simplify([node]) == (X,)


def test_equal_expressions_are_merged():
    (result,) = simplify([apply("exp", X * 2) + apply("exp", X * 2)])
    assert [node.op for node in walk([result])] == ["leaf", "const", "mul", "exp", "add"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 0,
        lambda x: x * 0,
        lambda x: x - x,
        lambda x: x / x,
        lambda x: 0 - x,
        lambda x: x - -0.0,
        lambda x: x + 1e8 - 1e8,
        lambda x: x / 3,
        lambda x: x * 0.0 + x * -0.0,
        lambda x: x * (x == x),
    ],
)
def test_an_identity_that_fails_at_an_edge_is_not(function):
    x = np.array([-0.0, 0, math.inf, math.nan, -1, 5], np.float32)
    with np.errstate(all="ignore"):
        assert_same(gs.op(function)(x), function(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constants_are_folded_only_if_every_dtype_agrees(dtype):
    op = gs.op(lambda x: x * (gs.stop_gradient(16777216.0) + 1 - 16777216))
    assert op(np.ones(1, dtype)) == dtype(16777216) + dtype(1) - dtype(16777216)
