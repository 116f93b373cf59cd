"""Emitted ops with several results, and with `widen=True`, for every target."""

import numpy as np
import pytest

import gradsmith as gs
from tests.conformance import test_results as results
from tests.conformance.backend import assert_close, assert_equal, assert_no_gradient, f32
from tests.conformance.test_results import DY, W, X, clipped_pair, first_of, ruled, square_and_root


def mixed(op):
    def function(x, w, **options):
        both = op(x, w, **options)
        return both[0] + both[1] * 2

    return function


@gs.op
def decayed(x):
    return x


@decayed.grad
def _(dy, x):
    return dy + x


@gs.op
def with_decayed(x, w):
    """Zeros as the second `dy` would give `w` a gradient."""
    return x * x, decayed(w)


@gs.op
def alone(x, w):
    return (x * w,)


@gs.op
def with_nested_pairs(x, w):
    first, second = clipped_pair(x, w)
    return ruled(x, w)[0] + alone(x, w)[0], first + 2 * second


def run(emitting, form, op, *inputs, dy=None):
    function = form(emitting.function(op))
    if emitting.target == "gradsmith":
        return emitting.backend.run(gs.op(lambda x, w: function(x, w)), *inputs, dy=dy)
    return emitting.backend.run(function, *inputs, dy=dy)


class WithSeveralResults:
    """Needs the fixture `emitting`."""

    def test_each_result_has_the_whole_shape_and_its_own_dy(self, emitting):
        value, (dx, dw) = run(emitting, mixed, square_and_root, X, W, dy=DY)
        assert_close(value, X * X + 2 * np.sqrt(W))
        assert_close(dx, DY * 2 * X)
        assert_close(dw, (DY / np.sqrt(W)).sum(0))

    @pytest.mark.parametrize(("op", "slope"), [(square_and_root, 2), (ruled, 3)])
    def test_an_unused_result_adds_nothing_even_where_its_slope_is_infinite(self, emitting, op, slope):
        value, (dx, dw) = run(emitting, first_of, op, X, f32([0, 0, 1]), dy=DY)
        assert_equal(value, X * X)
        assert_equal(dx, DY * slope * X)
        assert_no_gradient(dw)

    def test_nested_rules_see_all_their_dys_at_once(self, emitting):
        value, (dx, dw) = run(emitting, mixed, with_nested_pairs, X, W, dy=DY / 4)
        assert_close(value, X * X + X * W + 2 * (X + 2 * W))
        assert_close(dx, DY / 4 * (3 * X + W) + np.clip(1.5 * DY, -1, 1))
        assert_close(dw, (DY / 4 * X).sum(0))

    def test_a_tuple_of_one_stays_a_tuple(self, emitting):
        assert_equal(run(emitting, first_of, alone, X, W).value, X * W)

    @pytest.mark.parametrize("dtype", ["float16", "float64"])
    def test_widen(self, emitting, dtype):
        results.test_widen_keeps_the_compute_dtype(emitting, dtype)
