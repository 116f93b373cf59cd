"""One meaning everywhere: edges, dtypes, shapes and noise."""

import math

import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_close, assert_equal, assert_no_gradient, assert_same, f32

NAN, INF = math.nan, math.inf
add, multiply = gs.op(lambda a, b: a + b), gs.op(lambda a, b: a * b)

EDGES = {
    "round": (
        gs.round,
        [-2.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 8388609],
        [-2, -0.0, 0, 2, 2, 0, 8388609],
        None,
    ),
    "floor": (gs.floor, [-0.5, -0.0, 1.5, INF, NAN], [-1, -0.0, 1, INF, NAN], None),
    "ceil": (gs.ceil, [-0.5, 0.0, 1.5, -INF, 3e9], [-0.0, 0, 2, -INF, 3e9], None),
    "trunc": (gs.trunc, [-1.5, -0.5, 1.5, 3e9, NAN], [-1, -0.0, 1, 3e9, NAN], None),
    "sign": (gs.sign, [-INF, -0.0, 0, 2, NAN], [-1, 0, 0, 1, NAN], None),
    "abs": (abs, [-2, -0.0, 0, 3], [2, 0, 0, 3], [-1, 0, 0, 1]),
    "negative": (lambda x: -x, [0, -0.0, 1], [-0.0, 0, -1], [-1, -1, -1]),
    "isnan": (gs.isnan, [NAN, INF, 1], [1, 0, 0], None),
    "isfinite": (gs.isfinite, [NAN, -INF, 3e38], [0, 0, 1], None),
    "comparisons": (lambda x: (x < 1) + 2 * (x >= 1) + 4 * (x != 1), [NAN, 1, 0], [4, 2, 5], None),
    "clip": (lambda x: gs.clip(x, -1, 2), [-3, -1, 0, 2, INF], [-1, -1, 0, 2, 2], [0, 1, 1, 1, 0]),
    "mod": (lambda x: x % 3, [-1, 7, -3, 1e10], [2, 1, 0, 1], [1, 1, 1, 1]),
    "negative mod": (lambda x: x % -3, [-1, 7, 3], [-1, -2, -0.0], [1, 1, 1]),
    "floordiv": (lambda x: x // 2, [-1, 7, -4], [-1, 3, -2], None),
    "stop_gradient": (lambda x: gs.stop_gradient(x) * x, [3, -2], [9, 4], [3, -2]),
    "surrogate": (lambda x: gs.surrogate(gs.sign(x), x), [1e8, -INF, 0], [1, -1, 0], [1, 1, 1]),
    "constant": (lambda x: 7, [1, NAN], [7, 7], None),
    "identity": (lambda x: x, [-0.0, NAN, INF], [-0.0, NAN, INF], [1, 1, 1]),
    "no leak": (lambda x: gs.where(x > 0, gs.sqrt(x), 0), [-1, 0, 4], [0, 0, 2], [0, 0, 0.25]),
    "no leak of a product": (lambda x: gs.where(x > 9, 1, x * x), [INF, 3], [1, 9], [0, 6]),
}


@pytest.mark.needs("primitives")
@pytest.mark.parametrize("name", EDGES)
def test_edge(backend, name):
    function, x, value, gradient = EDGES[name]
    y, (dx,) = backend.run(gs.op(lambda x: function(x)), f32(x))
    assert_same(y, f32(value))
    if gradient is None:
        assert_no_gradient(dx)
    else:
        assert_equal(dx, gradient)


@pytest.mark.parametrize(("function", "side"), [(gs.maximum, 1), (gs.minimum, -1)])
def test_maximum_and_minimum_propagate_nan_and_split_a_tie(backend, function, side):
    a, b = side * f32([1, 2, 3, NAN, 1]), side * f32([2, 2, 2, 1, NAN])
    y, (da, db) = backend.run(gs.op(lambda a, b: function(a, b)), a, b)
    assert_equal(y, side * f32([2, 2, 3, NAN, NAN]))
    assert_equal(da[:3], [0, 0.5, 1])
    assert_equal(db[:3], [1, 0.5, 0])


def test_the_bounds_of_clip_get_the_gradient_only_outside(backend):
    x = f32([-2, -1, 0, 1, 2, 3])
    _, (dx, dlow, dhigh) = backend.run(gs.op(lambda x, a, b: gs.clip(x, a, b)), x, f32(-1), f32([1]))
    assert_equal(dx, [0, 1, 1, 1, 0, 0])
    assert_equal(dlow, 1)
    assert_equal(dhigh, [2])


def test_powers(backend):
    y, (da, db) = backend.run(gs.op(lambda a, b: a**b), f32([2, 0, 0, 9]), f32([3, 2, 0, 0.5]))
    assert_close(y, [8, 0, 1, 3])
    assert_close(da, [12, 0, 0, 1 / 6])
    assert_close(db, [8 * math.log(2), 0, 0, 3 * math.log(9)])
    y, (da, _) = backend.run(gs.op(lambda a, b: a**b), f32([-2, -2]), f32([3, 0.5]))
    assert_close(y, [-8, NAN])
    assert_close(da[:1], [12])


def _sigmoid(x):
    return 1 / (1 + math.exp(-x))


def _bell(x):
    return 2 / math.sqrt(math.pi) * math.exp(-x * x)


# The points, the function and its derivative.
SMOOTH = {
    "sqrt": ([1e-20, 0.3, 1e20], math.sqrt, lambda x: 0.5 / math.sqrt(x)),
    "rsqrt": ([1e-20, 0.3, 1e20], lambda x: x**-0.5, lambda x: -0.5 * x**-1.5),
    "exp": ([-80, -1e-9, 0.5, 80], math.exp, math.exp),
    "expm1": ([-30, -1e-9, 1e-5, 0.5, 80], math.expm1, math.exp),
    "log": ([1e-30, 0.5, 1.0001, 1e30], math.log, lambda x: 1 / x),
    "log1p": ([-0.9, -1e-9, 1e-5, 1e30], math.log1p, lambda x: 1 / (1 + x)),
    "tanh": ([-1, -1e-9, 1e-3, 0.7], math.tanh, lambda x: math.cosh(x) ** -2),
    "sigmoid": ([-80, -3, 0, 20], _sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "softplus": ([-80, -3, 0, 20, 200], lambda x: math.log1p(math.exp(x)), _sigmoid),
    "erf": ([-2, -1e-9, 0.5, 3], math.erf, _bell),
    "erfc": ([-2, 0, 0.5, 3, 5, 9], math.erfc, lambda x: -_bell(x)),
    "sin": ([-2, 1e-9, 0.5, 100, 1e6], math.sin, math.cos),
    "cos": ([-2, 1e-9, 0.5, 100, 1e6], math.cos, lambda x: -math.sin(x)),
    "atan": ([-1e9, -1e-9, 0.5, 3], math.atan, lambda x: 1 / (1 + x * x)),
}


@pytest.mark.needs("primitives")
@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_function_is_accurate_in_its_tails(backend, name):
    points, value, slope = SMOOTH[name]
    op = gs.op(lambda x: getattr(gs, name)(x))
    for dtype, rtol in (("float32", 3e-6), ("float64", 1e-13)):
        if dtype in backend.dtypes:
            x = np.array(points, dtype)
            y, (dx,) = backend.run(op, x)
            assert_close(y, [value(float(point)) for point in x], rtol)
            assert_close(dx, [slope(float(point)) for point in x], rtol)


def test_the_first_float_tensor_sets_the_dtype_and_each_gradient_keeps_its_own(backend, dtype):
    x, weight = np.array([-2, 4], dtype), f32([0.25])
    y, (dx, dweight) = backend.run(gs.ops.prelu, x, weight)
    assert_same(y, np.array([-0.5, 4], dtype))
    assert_same(dx, np.array([0.25, 1], dtype))
    assert_same(dweight, f32([-2]))


def test_arithmetic_is_at_least_float32(backend, dtype):
    y, _ = backend.run(gs.op(lambda x: (x * 4096 * 4096 + 4096) / 4096 - 4096 * x), np.array([1, 3], dtype))
    assert_same(y, np.array([1, 1], dtype))


def test_sums_are_at_least_float32(backend, dtype):
    _, (_, dweight) = backend.run(multiply, np.ones((4096, 2), dtype), np.ones(2, dtype))
    assert_same(dweight, np.array([4096, 4096], dtype))


@pytest.mark.needs("float64")
def test_the_widest_input_sets_the_arithmetic(backend):
    y, _ = backend.run(gs.op(lambda a, b: (a + b) - a), f32([1]), np.array([2.0**-40]))
    assert_same(y, f32([2.0**-40]))


@pytest.mark.needs("float64")
def test_numbers_keep_float64_precision(backend):
    op = gs.op(lambda x, a, *, b=1.0: x * 0.1 + a + b)
    y, (dx, _) = backend.run(op, np.array([1.0]), 1e-3, b=0.7)
    assert_close(y, [0.1 + 1e-3 + 0.7], rtol=1e-15)
    assert_equal(dx, [0.1])


def test_numbers_round_to_the_arithmetic(backend):
    op = gs.op(lambda x, a, *, b=1.0: (x == 0.1) & (x == a) & (x == b))
    assert_equal(backend.run(op, f32([0.1, 0.2]), 0.1, b=0.1).value, [1, 0])
    assert_equal(backend.run(gs.op(lambda x, a: x * 1e39 + a), f32([1, -1]), -1e300).value, [NAN, -INF])


@pytest.mark.needs("float64", "float16")
def test_the_result_is_rounded_once(backend):
    # Through float32, this would land on a tie between two halves, and go down.
    y, _ = backend.run(add, np.array([1], np.float16), np.array([2.0**-11 + 2.0**-40]))
    assert_same(y, np.array([1 + 2.0**-10], np.float16))


def test_integers_become_floats(backend):
    y, _ = backend.run(gs.op(lambda a, b: a / b), np.array([1, 7], np.int32), np.array([2, 2], np.int32))
    assert_same(y, f32([0.5, 3.5]))
    y, (_, dx) = backend.run(multiply, np.array([2, 3], np.int32), f32([0.5, 0.25]))
    assert_same(y, f32([1, 0.75]))
    assert_same(dx, f32([2, 3]))


def test_a_bool_tensor_is_a_mask(backend):
    y, (_, dx) = backend.run(gs.op(lambda m, x: gs.where(m, x, -x)), np.array([True, False]), f32([2, 3]))
    assert_same(y, f32([2, -3]))
    assert_equal(dx, [1, -1])


def test_a_number_may_come_first(backend):
    y, (_, dx) = backend.run(gs.op(lambda a, x: a - x), 2, f32([1, 5]))
    assert_same(y, f32([1, -3]))
    assert_equal(dx, [-1, -1])


def test_an_unused_input_still_broadcasts(backend):
    y, (da, db) = backend.run(gs.op(lambda a, b: 2 * a), f32([1, 2]), np.zeros((3, 1), np.float32))
    assert_equal(y, [[2, 4]] * 3)
    assert_equal(da, [6, 6])
    assert_no_gradient(db)


def test_zero_dimensional_tensors(backend):
    y, (dx, dweight) = backend.run(gs.ops.prelu, f32(-2), f32(0.25))
    assert_same(y, f32(-0.5))
    assert_same(dx, f32(0.25))
    assert_same(dweight, f32(-2))


def test_empty_tensors(backend):
    y, (dx, dweight) = backend.run(gs.ops.prelu, np.zeros((0, 3), np.float32), f32([1, 2, 3]))
    assert (y.shape, dx.shape) == ((0, 3), (0, 3))
    assert_equal(dweight, [0, 0, 0])


def test_noise_is_uniform_seeded_and_the_same_in_backward(backend):
    op, x = gs.op(lambda x: x * gs.uniform()), np.ones((64, 64), np.float32)
    backend.seed(1)
    y, (dx,) = backend.run(op, x)
    assert_same(dx, y)
    assert y.min() >= 0
    assert y.max() < 1
    assert np.abs(np.sort(y, None) - np.linspace(0, 1, y.size)).max() < 0.035
    assert (backend.run(op, x).value != y).mean() > 0.99
    if backend.reseeds:
        backend.seed(1)
        assert_same(backend.run(op, x).value, y)


def test_two_draws_are_independent(backend):
    backend.seed(2)
    y, _ = backend.run(gs.op(lambda x: gs.uniform() - gs.uniform()), np.zeros(4096, np.float32))
    assert abs(y.var() - 1 / 6) < 0.02


def test_a_rule_that_calls_its_op_gets_the_draw_of_forward(backend):
    @gs.op
    def drop(x):
        return gs.where(gs.uniform() < 0.5, 0, x)

    @drop.grad
    def _(dy, x):
        return dy * drop(x)

    y, (dx,) = backend.run(drop, np.ones(256, np.float32))
    assert 0 < y.sum() < 256
    assert_same(dx, y)


def test_a_rule_that_uses_a_nested_random_op_twice_gets_the_draw_of_forward(backend):
    drop = gs.op(lambda x: gs.where(gs.uniform() < 0.5, 0, x))
    op = gs.op(lambda x: gs.tanh(drop(x))).with_grad(
        lambda dy, x: drop.vjp(dy * (1 - gs.tanh(drop(x)) ** 2), x)
    )
    y, (dx,) = backend.run(op, np.ones(256, np.float32))
    assert 0 < (y == 0).sum() < 256
    np.testing.assert_allclose(dx, np.where(y == 0, 0, 1 - y * y), rtol=1e-5)


def test_a_quotient_of_zero_has_no_gradient_in_a_tiny_divisor(backend):
    tiny = 1e-37 if backend.flushes_denormals else 1e-39
    _, (_, gradient) = backend.run(
        gs.op(lambda x, y: x / y), f32([0, 0]), f32([tiny, -tiny]), dy=f32([100, 1])
    )
    assert_equal(gradient, [0, 0])


def test_rrelu_reuses_its_slopes(backend):
    y, (dx,) = backend.run(gs.ops.rrelu, -np.ones(512, np.float32), training=True)
    assert_same(dx, -y)
    assert 1 / 8 <= dx.min() < 0.14
    assert 0.32 < dx.max() <= np.float32(1 / 3)


def test_parameter_names_cannot_clash_with_generated_code(backend):
    op = gs.op(lambda torch, self, t, dy, *, number=2.0, float=0.5: torch * self + t * number + dy * float)
    y, gradients = backend.run(op, f32([1]), f32([2]), f32([3]), f32([4]))
    assert_equal(y, [10])
    assert_equal(np.concatenate(gradients), [2, 1, 2, 0.5])
