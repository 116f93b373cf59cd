"""Seeded random ops, shapes, layouts and dtypes, against the reference."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import gradsmith as gs
from tests.conformance import reference
from tests.conformance.backend import assert_same, is_float
from tests.conformance.backends.numpy import NumPy
from tests.conformance.reference import CONSTANTS, EXACT, INPUTS, LINEAR_RULES, NONLINEAR_RULES, SMOOTH


@pytest.fixture(autouse=True)
def _quiet_arithmetic():
    with np.errstate(all="ignore"):
        yield


def edges(dtype, backend):
    info = ml_dtypes.finfo(dtype)
    values = [0, 0.5, 1, 1.5, 2.5, 3, 0.1, 1 - float(info.epsneg), 1000, math.inf]
    if not backend.flushes_denormals:
        values += [float(info.smallest_subnormal), float(info.tiny), float(info.max)]
    return np.array([math.nan, *values, *(-float(value) for value in values)]).astype(dtype)


def random_array(random, shape, dtype, special):
    """In a random layout: dense in any order of axes, strided, or with a stride of 0."""
    layout = random.choice(["plain", "permuted", "strided", "expanded"], p=[0.5, 0.3, 0.1, 0.1])
    order = random.permutation(len(shape)) if layout == "permuted" else np.arange(len(shape))
    memory = [shape[axis] for axis in order]
    if shape and layout in ("strided", "expanded"):
        memory[-1] = 2 * memory[-1] if layout == "strided" else 1
    array = np.array(1.5 * random.standard_normal(memory)).astype(dtype)
    if special is not None and shape:
        array = np.where(random.random(memory) < 0.1, random.choice(special, memory).astype(dtype), array)
    if shape and layout == "strided":
        return array[..., ::2]
    return np.broadcast_to(array.transpose(np.argsort(order)), shape)


def random_call(random, backend, index):
    """The inputs, the option, `dy` or None, and the dtypes of the arithmetic and the result."""
    size = backend.sizes[index % len(backend.sizes)]
    channels = int(random.choice([2, 3, 5, 32]))
    shape = [
        (size,),
        (2, channels, -(-size // (2 * channels))),
        (-(-size // (6 * channels)), channels, 2, 3),
    ][random.integers(3)]
    dtype = backend.dtypes[random.integers(len(backend.dtypes))]
    special = edges(dtype, backend) if random.random() < 0.5 else None
    inputs = [random_array(random, shape, dtype, special)]
    for _ in range(INPUTS - 1):
        kind = random.choice(["full", "broadcast", "scalar", "number"], p=[0.4, 0.35, 0.1, 0.15])
        own = [length if kind == "full" or random.random() < 0.4 else 1 for length in shape]
        own = () if kind == "scalar" else tuple(own[kind == "broadcast" and random.random() < 0.5 :])
        array = random_array(random, own, dtype if random.random() < 0.7 else "float32", None)
        if kind == "full" and array.dtype == dtype:
            array = random_array(random, own, dtype, special)
        inputs.append(float(random.standard_normal()) if kind == "number" else array)
    dy = random_array(random, shape, dtype, None) if random.random() < 0.8 else None
    return inputs, float(random.uniform(-2, 2)), dy, "float64" if dtype == "float64" else "float32", dtype


@pytest.mark.needs("primitives")
@pytest.mark.parametrize("name", EXACT)
def test_exact_primitive_on_every_pair_of_edges(backend, name):
    arity = reference.arity(name)
    op = reference.as_op([(name, tuple(range(arity)))])
    for dtype in ("float32", "float64")[: 1 + backend.float64]:
        grid = edges(dtype, backend)
        columns = np.array(list(itertools.product(*[grid, grid, grid[[0, 1, 3, -1]]][:arity]))).T.copy()
        y, _ = backend.run(op, *columns, *[0.0] * (INPUTS - arity))
        assert_same(y, EXACT[name].value(*columns))


@pytest.mark.needs("rounds_each_step")
def test_random_exact_ops_agree_exactly(backend):
    for index in range(backend.random_ops):
        random = np.random.default_rng([1, index])
        steps = reference.random_steps(random, [*EXACT, *LINEAR_RULES])
        inputs, k, dy, compute, dtype = random_call(random, backend, index)
        op, message = reference.as_op(steps), f"op {index}: {steps}"
        y, gradients = backend.run(op, *inputs, dy=dy, k=k)
        value = reference.forward(steps, [*inputs, k, *CONSTANTS], compute)[-1]
        assert_same(y, np.broadcast_to(value, inputs[0].shape).astype(dtype), message)
        # The order of a gradient's operations is the compiler's choice, but every path makes the same.
        _, expected = NumPy().run(op, *inputs, dy=dy, k=k)
        for x, gradient, wanted in zip(inputs, gradients, expected, strict=True):
            if wanted is not None and x.shape == y.shape:
                assert gradient.dtype == x.dtype
                np.testing.assert_array_equal(gradient.astype(float), wanted.astype(float), message)


class Nudged:
    """The float64 reference, and how far each element moves when intermediates are off by a few ULP."""

    def __init__(self, steps, operands, dy, compute):
        self.steps, self.dy, self.info = steps, dy, np.finfo(compute)
        self.operands = [np.asarray(operand).astype(compute) for operand in operands]
        self.expected, self.in_range = self.run(reference.unchanged)
        self.spreads = [np.zeros(value.shape) for value in self.expected]
        for seed, sign in itertools.product(range(5), (1, -1)):
            moved, _ = self.run(self.nudger(np.random.default_rng(seed), sign))
            for spread, value, base in zip(self.spreads, moved, self.expected, strict=True):
                same = (value == base) | (np.isnan(value) & np.isnan(base))
                np.maximum(spread, np.where(same, 0, abs(value - base)), out=spread)

    def nudger(self, random, sign):
        def nudge(value, scale=None):
            # Of unequal sizes, so that two nudges do not cancel.
            ulps = random.choice([-1, 1], value.shape) * random.uniform(2, 6, value.shape)
            step = sign * ulps * float(self.info.eps)
            return np.where(
                np.isfinite(value), value * (1 + step) if scale is None else value + step * scale, value
            )

        return nudge

    def run(self, nudge):
        values = reference.forward(self.steps, self.operands, np.float64, nudge)
        gradients, terms = reference.backward(self.steps, values, self.dy, nudge)
        # Far enough inside the dtype's range that no order of multiplying can leave it.
        limit = float(self.info.max) ** (1 / 3)
        in_range = np.ones(self.dy.shape, bool)
        in_range &= reference.clear_of_jumps(self.steps, values, float(self.info.eps))
        for value in (*values, *terms):
            in_range &= ~np.isfinite(value) | (value == 0) | ((1 / limit < abs(value)) & (abs(value) < limit))
        return [np.broadcast_to(values[-1], self.dy.shape), *gradients[:INPUTS]], in_range

    def compare(self, position, actual, message):
        """Position 0 is the value, and the rest are gradients. Returns the share that it compared."""
        expected, spread = self.expected[position], self.spreads[position]
        assert actual.shape == expected.shape, message
        stable = (spread == 0) | (spread <= math.sqrt(self.info.eps) * abs(expected))
        stable &= reference.sum_to(~self.in_range, expected.shape) == 0
        info = ml_dtypes.finfo(actual.dtype)
        stable &= (abs(expected) < float(info.max) / 2) | (~np.isfinite(expected) & (position == 0))
        actual = actual.astype(np.float64)
        allowed = 4 * spread + float(info.eps) * abs(expected) + float(info.tiny)
        right = (abs(actual - expected) <= allowed) & np.isfinite(expected)
        right |= (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        wrong = stable & ~right
        assert not wrong.any(), (
            f"{message}, result {position}: {actual[wrong][:5]}, not {expected[wrong][:5]}"
        )
        return stable.mean()


def test_random_composite_ops_agree_with_float64(backend):
    names = [*EXACT, *SMOOTH, *SMOOTH, *LINEAR_RULES, *[*NONLINEAR_RULES] * 4, *["add", "mul"] * 6]
    value_shares, gradient_shares = [], []
    for index in range(backend.random_ops):
        random = np.random.default_rng([2, index])
        steps = reference.random_steps(random, names)
        inputs, k, dy, compute, dtype = random_call(random, backend, index)
        y, gradients = backend.run(reference.as_op(steps), *inputs, dy=dy, k=k)
        upstream = np.ones(y.shape) if dy is None else dy.astype(np.float64)
        nudged, message = Nudged(steps, [*inputs, k, *CONSTANTS], upstream, compute), f"op {index}: {steps}"
        assert y.dtype == dtype
        value_shares.append(nudged.compare(0, y, message))
        for position, (x, gradient) in enumerate(zip(inputs, gradients, strict=True), 1):
            if is_float(x):
                gradient = np.zeros_like(x) if gradient is None else gradient
                assert gradient.dtype == x.dtype
                share = nudged.compare(position, gradient, message)
                if nudged.expected[position].any():
                    gradient_shares.append(share)
    assert np.mean(value_shares) > 0.9
    assert np.mean(gradient_shares) > 0.6


def test_random_true_gradients_agree_with_finite_differences(backend):
    dtype, rtol = ("float64", 1e-5) if backend.float64 else ("float32", 1e-2)
    shares = []
    for index in range(backend.random_ops // 2):
        random = np.random.default_rng([3, index])
        steps = reference.random_steps(random, [*EXACT, *SMOOTH, *SMOOTH, *["add", "mul"] * 4])
        inputs = random.uniform(-1, 2, (INPUTS, 64)).astype(dtype)
        _, gradients = backend.run(reference.as_op(steps), *inputs, k=0.75)
        values = reference.forward(steps, [*inputs, 0.75, *CONSTANTS], np.float64)
        _, terms = reference.backward(steps, values, np.ones(64))
        # The chain rule needs every step to be differentiable, which sqrt(x - x) is not.
        is_regular = np.isfinite([*values[-len(steps) :], *terms]).all(0)
        # Nor may a step be so large that its rounding moves the next one's slope.
        is_regular &= (np.abs(values[-len(steps) :]) < 1e6).all(0)
        is_regular &= reference.clear_of_jumps(steps, values, float(np.finfo(dtype).eps), allow_zero=False)

        def moved(position, by, steps=steps, inputs=inputs):
            shifted = inputs + by * np.eye(INPUTS)[position][:, None]
            return reference.forward(steps, [*shifted, 0.75, *CONSTANTS], np.float64)[-1]

        for position, gradient in enumerate(gradients):
            near, far = ((moved(position, h) - moved(position, -h)) / (2 * h) for h in (1e-6, 1e-5))
            # The two agree unless a jump, a kink or a pole is close.
            usable = (abs(near - far) <= 1e-6 * abs(near) + 1e-9) & (abs(moved(position, 0)) < 1e3)
            usable &= is_regular
            actual = np.zeros(64) if gradient is None else gradient
            np.testing.assert_allclose(
                actual[usable], near[usable], rtol, rtol / 10, err_msg=f"op {index}: {steps}"
            )
            shares.append(usable.mean())
    assert np.mean(shares) > 0.6


@pytest.mark.needs("second_order", "functions")
def test_random_second_derivatives_ignore_an_unused_infinite_gradient(backend):
    for index in range(max(1, backend.random_ops // 8)):
        random = np.random.default_rng([5, index])
        steps = reference.random_steps(random, ["add", "mul", "sin", "cos", "tanh", "atan", "sigmoid"])
        inner, x = reference.as_op(steps), random.uniform(-1, 1, 16).astype(np.float32)
        op = scaled_by_root(inner)
        w = np.resize(np.float32([0, 4]), 16)

        def value(by, steps=steps, x=x):
            moved = x.astype(np.float64) + by
            return reference.forward(steps, [moved, moved / 2, 0.75, 1.0, *CONSTANTS], np.float64)[-1] * moved

        expected = (value(1e-4) - 2 * value(0) + value(-1e-4)) / 1e-8 * np.sqrt(w)
        np.testing.assert_allclose(
            backend.second_derivative(op, x, w), expected, 1e-3, 1e-3, err_msg=f"{steps}"
        )


def scaled_by_root(inner):
    return gs.op(lambda x, w: inner(x, x / 2, 0.75) * x * gs.sqrt(w))


def nested_random_ops(random):
    """An op that chains random ops, whose rule walks back through them by hand, and its power of x."""
    scale = gs.op(lambda x: x * (1 + gs.floor(4 * gs.uniform())))
    flip = gs.op(lambda x: gs.where(gs.uniform() < 0.5, x, -x))
    flip.grad(lambda dy, x: flip(dy))
    both = gs.op(lambda x: flip(scale(x) + x) * gs.ceil(2 * gs.uniform() + 0.5))
    square = gs.op(lambda x: x * abs(x))
    chain = [(scale, flip, both, square)[index] for index in random.integers(4, size=random.integers(2, 5))]

    def steps(x):
        return list(itertools.accumulate(chain, lambda value, op: op(value), initial=x))

    def rule(dy, x):
        for op, value in zip(reversed(chain), reversed(steps(x)[:-1]), strict=True):
            (dy,) = op.vjp(dy, value)
        return dy

    return gs.op(lambda x: steps(x)[-1]).with_grad(rule), 2 ** chain.count(square)


def test_rules_over_nested_random_ops_see_the_noise_of_forward(backend):
    for index in range(backend.random_ops // 4):
        random = np.random.default_rng([4, index])
        op, degree = nested_random_ops(random)
        x = random.uniform(0.5, 1, 64).astype(np.float32)
        y, (dx,) = backend.run(op, x)
        # Whatever was drawn, y is a multiple of a power of x.
        np.testing.assert_allclose(dx * x, degree * y, rtol=1e-4, err_msg=f"op {index}")


def test_every_function_of_the_language_is_in_the_reference():
    functions = {
        name for name in gs.__all__ if getattr(getattr(gs, name), "__module__", "").endswith("maths")
    }
    assert functions - {*reference.RULES} == {"where", "isnan", "isfinite", "uniform", "normal"}
