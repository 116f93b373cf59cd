"""Small cases whose right values are known, most of them from faults that hand-written ops have had."""

import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_close, assert_equal, assert_no_gradient, assert_same, f32


@gs.op
def round_through(x):
    return gs.surrogate(gs.round(x), x)


@gs.op
def not_the_derivative(x, y):
    return 2 * x**2 + y**2


@not_the_derivative.grad
def _(dy, x, y):
    return dy, 2 * y


def test_sign_with_a_clipped_straight_through_gradient(backend):
    y, (dx,) = backend.run(gs.ops.sign_ste, f32([-2, -1, 0, 0.5, 1, 2]))
    assert_equal(y, [-1, -1, 1, 1, 1, 1])
    assert_equal(dx, [0, 1, 1, 1, 1, 0])


@pytest.mark.parametrize(("clip", "expected"), [(None, [1, 2, 3]), (0.5, [0, 2, 0]), (2, [1, 2, 0])])
def test_sign_options(backend, clip, expected):
    _, (dx,) = backend.run(gs.ops.sign_ste, f32([-2, 0.5, 1e8]), dy=f32([1, 2, 3]), clip=clip)
    assert_equal(dx, expected)


@pytest.mark.parametrize(
    ("dy", "expected"), [([0, 2, 15], [0, 2, 0]), ([1, 1, 1], [1, 1, 0]), ([-1, -1, -1], [-1, -1, -1])]
)
def test_lower_bound_reads_the_sign_of_dy(backend, dy, expected):
    y, (dx, dbound) = backend.run(gs.ops.lower_bound, f32([1, 2, 3]), f32([0, 1, 5]), dy=f32(dy))
    assert_equal(y, [1, 2, 5])
    assert_equal(dx, expected)
    assert_no_gradient(dbound)


def test_a_rule_need_not_be_the_derivative(backend):
    y, (dx, dy) = backend.run(not_the_derivative, f32([1, 2, 3]), f32([2, 3, 5]))
    assert_equal(y, [6, 17, 43])
    assert_equal(dx, [1, 1, 1])
    assert_equal(dy, [4, 6, 10])


def test_rbf(backend):
    y, (dx,) = backend.run(gs.ops.rbf, f32([-1, 0, 0.5]))
    assert_close(y, [0.367879, 1, 0.778801])
    assert_close(dx, [0.735759, 0, -0.778801])


def test_leaky_family_takes_the_negative_side_at_zero(backend):
    x = f32([-2, 0, 3])
    y, (dx,) = backend.run(gs.ops.leaky_relu, x, slope=0.25)
    assert_equal(y, [-0.5, 0, 3])
    assert_equal(dx, [0.25, 0.25, 1])
    y, (dx,) = backend.run(gs.ops.elu, x, alpha=0.5)
    assert_close(y, [0.5 * np.expm1(-2), 0, 3])
    assert_close(dx, [0.5 * np.exp(-2), 0.5, 1])
    y, (dx,) = backend.run(gs.ops.rrelu, x, lower=0.25, upper=0.75)
    assert_equal(y, [-1, 0, 3])
    assert_equal(dx, [0.5, 0.5, 1])


def test_broadcast_gradient_is_summed(backend):
    x = f32([[0, 1, 2], [3, 4, 5]])
    _, (dx, ds) = backend.run(gs.op(lambda x, s: x * s), x, f32([1, 2, 3]))
    assert_equal(ds, [3, 5, 7])
    assert_equal(dx, [[1, 2, 3], [1, 2, 3]])


def test_both_inputs_may_broadcast(backend):
    y, (da, db) = backend.run(gs.op(lambda a, b: a * b), f32([[1], [2]]), f32([[3, 4, 5]]))
    assert_equal(y, [[3, 4, 5], [6, 8, 10]])
    assert_equal(da, [[12], [12]])
    assert_equal(db, [[3, 3, 3]])


def test_a_step_keeps_its_dtype(backend, dtype):
    y, (dx,) = backend.run(gs.op(lambda x: x > 0), np.array([-1, 1], dtype))
    assert_same(y, np.array([0, 1], dtype))
    assert_no_gradient(dx)


def test_clip_passes_the_gradient_on_its_edge(backend):
    y, (dx,) = backend.run(gs.op(lambda x: gs.clip(round_through(x), -4, 3)), f32([2.8, 3.2, 3.7]))
    assert_equal(y, [3, 3, 3])
    assert_equal(dx, [1, 1, 0])


def test_a_steep_surrogate_does_not_overflow(backend):
    spike = gs.op(lambda x: gs.surrogate(x > 0, gs.sigmoid(25 * x)))
    y, (dx,) = backend.run(spike, f32([0, -5, 5]))
    assert_equal(y, [0, 0, 1])
    assert_close(dx, [6.25, 0, 0], atol=1e-37)


def test_the_other_branch_leaks_no_nan(backend):
    y, (dx,) = backend.run(gs.op(lambda x: gs.where(x > 1, gs.log(x), x - 1)), f32([0, 2, -3]))
    assert_close(y, [-1, np.log(2), -4])
    assert_equal(dx, [1, 0.5, 1])


@pytest.mark.needs("second_order")
def test_second_derivative_of_a_rule(backend):
    cube = gs.op(lambda x: x**3).with_grad(lambda dy, x: 3 * x**2 * dy)
    total = gs.op(lambda x: cube(x) + x**2)
    assert_equal(backend.run(total, f32([2])).gradients[0], [16])
    assert_equal(backend.second_derivative(total, f32([2])), [14])


@pytest.mark.needs("second_order")
def test_second_derivative_follows_the_rule_not_the_value(backend):
    step = gs.op(lambda x: gs.floor(x)).with_grad(lambda dy, x: dy * gs.sin(x))
    x = f32([0.3, 2])
    assert_close(backend.second_derivative(step, x), np.cos(x))
    assert_close(backend.second_derivative(gs.ops.rbf, x), (4 * x * x - 2) * np.exp(-x * x))
    assert_equal(backend.second_derivative(gs.ops.sign_ste, x), [0, 0])


@pytest.mark.needs("second_order")
def test_a_rule_that_calls_its_op_has_a_second_derivative(backend):
    @gs.op
    def grow(x):
        return gs.stop_gradient(gs.exp(x))

    @grow.grad
    def _(dy, x):
        return dy * grow(x)

    assert_close(backend.second_derivative(grow, f32([0, 1])), [1, np.e])


def test_a_nested_rule_sees_the_summed_gradient(backend):
    scaled = gs.op(lambda w, v: gs.ops.lower_bound(w, 0.11) * v)
    _, (dw, dv) = backend.run(scaled, f32([0.05]), f32([1, -3]))
    assert_equal(dw, [-2])
    assert_close(dv, [0.11, 0.11])


def test_a_rule_on_a_broadcast_input_is_applied_per_element(backend):
    _, (dx, _) = backend.run(gs.ops.lower_bound, f32([0.05]), f32([0.11, 0.2]), dy=f32([1, -3]))
    assert_equal(dx, [-3])


def test_two_calls_of_a_rule_are_not_merged(backend):
    twice = gs.op(lambda x: gs.ops.lower_bound(x, 1) - 3 * gs.ops.lower_bound(x, 1))
    assert_equal(backend.run(twice, f32([0, 2])).gradients[0], [-3, -2])


def test_one_call_of_a_rule_sees_all_its_uses(backend):
    @gs.op
    def shared(x):
        bounded = gs.ops.lower_bound(x, 1)
        return bounded - 3 * bounded

    assert_equal(backend.run(shared, f32([0, 2])).gradients[0], [-2, -2])
