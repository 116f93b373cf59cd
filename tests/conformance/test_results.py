"""Ops with several results, and `widen=True`."""

import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_close, assert_equal, assert_no_gradient, f32


@gs.op
def square_and_root(x, w):
    return x * x, gs.sqrt(w)


@gs.op
def ruled(x, w):
    return x * x, gs.sqrt(w)


@ruled.grad
def _(dy, x, w):
    return dy[0] * 3 * x + dy[1] / gs.sqrt(w), dy[1] / gs.sqrt(w)


@gs.op
def clipped_pair(x, w):
    return x, w


@clipped_pair.grad
def _(dy, x, w):
    return gs.clip(dy[0] + dy[1], -1, 1), None


@gs.op
def mix(a, b):
    return a + 2 * b


def first_of(op):
    def function(x, w, **options):
        return op(x, w, **options)[0]

    return function


def mixed(op):
    def function(x, w, **options):
        results = op(x, w, **options)
        return mix(results[0], results[1])

    return function


def nested(function):
    return gs.op(lambda x, w: function(x, w))


X, W, DY = f32([[1, -2, 3], [4, 5, -6]]), f32([4, 0.25, 1]), f32([[1, 0.5, -1], [2, 0, 0.25]])


@pytest.mark.needs("functions")
@pytest.mark.parametrize("form", [lambda function: function, nested], ids=["called", "nested"])
class TestGradients:
    def test_each_result_has_the_whole_shape_and_its_own_dy(self, backend, form):
        value, (dx, dw) = backend.run(form(mixed(square_and_root)), X, W, dy=DY)
        assert_close(value, X * X + 2 * np.sqrt(W))
        assert_close(dx, DY * 2 * X)
        assert_close(dw, (DY / np.sqrt(W)).sum(0))

    @pytest.mark.parametrize(("op", "slope"), [(square_and_root, 2), (ruled, 3)])
    def test_an_unused_result_adds_nothing_even_where_its_slope_is_infinite(self, backend, form, op, slope):
        value, (dx, dw) = backend.run(form(first_of(op)), X, f32([0, 0, 1]), dy=DY)
        assert_equal(value, X * X)
        assert_equal(dx, DY * slope * X)
        assert_no_gradient(dw)

    def test_a_rule_sees_all_its_dys_at_once(self, backend, form):
        _, (dx, dw) = backend.run(form(mixed(clipped_pair)), X, W, dy=DY / 2)
        assert_equal(dx, np.clip(1.5 * DY, -1, 1))
        assert_no_gradient(dw)


@pytest.mark.needs("eager")
def test_vjp_takes_none_for_an_unused_result(backend):
    x, w, dy = map(backend.tensor, (X, f32([0, 4, 1]), DY))
    dx, dw = ruled.vjp((dy, None), x, w)
    assert_equal(backend.array(dx), DY * 3 * X)
    assert_no_gradient(dw if dw is None else backend.array(dw))
    assert ruled.vjp((None, None), x, w) == (None, None)
    for wrong in (dy, (dy,), (dy, dy, dy)):
        with pytest.raises(gs.GradsmithError, match=r"`ruled.vjp` needs a `dy` for each of the 2"):
            ruled.vjp(wrong, x, w)
    assert "y1 = sqrt(w)" in ruled.explain(x, w)


@pytest.mark.needs("eager")
def test_a_tuple_of_one_stays_a_tuple_and_equal_results_are_both_given(backend):
    x = backend.tensor(X)
    (only,) = gs.op(lambda x: (x + 1,))(x)
    assert_equal(backend.array(only), X + 1)
    results = gs.op(lambda x: (x, x, 2.0))(x)
    assert type(results) is tuple
    for result, expected in zip(results, (X, X, X * 0 + 2), strict=True):
        assert_equal(backend.array(result), expected)


@gs.op(widen=True)
def wide_square(x):
    return x * x


def test_widen_keeps_the_compute_dtype(backend, dtype):
    value, (dx,) = backend.run(wide_square, np.array([300, 1 + 2**-7], dtype))
    assert (value.dtype, dx.dtype) == ("float64" if dtype == "float64" else "float32", dtype)
    assert_equal(value, [90000, (1 + 2**-7) ** 2])


@gs.op
def with_root(x, w):
    return x * x * gs.sqrt(w)


@pytest.mark.needs("second_order", "functions")
def test_a_second_derivative_ignores_the_gradient_that_it_does_not_use(backend):
    """The first backward also gives `w` a gradient, which is infinite, and which nothing then uses."""
    assert_equal(backend.second_derivative(with_root, f32([3]), f32([0])), [0])
    assert_equal(backend.second_derivative(with_root, f32([3]), f32([4])), [4])
