"""The functions for number formats, against ml_dtypes, `frexp` and exact fractions."""

import math
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_close, assert_equal, assert_no_gradient, assert_same, f32

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow|divide by zero) enc:RuntimeWarning")

FORMATS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan]


@pytest.fixture
def wide(backend):
    return ("float32", "float64")[: 1 + backend.float64]


def with_neighbours(x):
    return np.concatenate([np.nextafter(x, -np.inf), x, np.nextafter(x, np.inf)])


def seen_by(backend, x):
    return x[~((abs(x) < np.finfo(x.dtype).tiny) & (x != 0))] if backend.flushes_denormals else x


def powers_of_two(dtype):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    return n.astype(dtype), np.ldexp(1.0, n).astype(dtype)


def saturated(x, format):
    largest = float(ml_dtypes.finfo(FORMATS[format]).max)
    return np.where(np.isnan(x), x, np.clip(x, -largest, largest).astype(FORMATS[format]).astype(x.dtype))


@gs.op
def round_float(x, *, format="e4m3"):
    return gs.round_float(x, format)


@gs.op
def every_step(x):
    """A change in any term shows in the sum."""
    scale = gs.exp2(gs.exponent(x) - 2)
    rounded = gs.round_float(x / scale, "e2m1") + gs.nearest(x / scale, [-0.1, 0.3, 8.7]) * 64
    return rounded + gs.log2(scale) * 1024


def probe_steps(run):
    """`run` takes a float32 array through `every_step`, on a path that is no back end of this suite."""
    x = np.outer(np.ldexp(1.0, np.arange(-120, 128)), with_neighbours(f32([1, 1.125, 1.25, -1.75])))
    x = x.ravel().astype(np.float32)
    assert_same(np.asarray(run(x)), every_step(x))


@pytest.mark.needs("primitives")
@pytest.mark.parametrize("format", FORMATS)
def test_round_float_equals_ml_dtypes_on_every_bfloat16_and_its_neighbours(backend, format):
    every = np.arange(2**16, dtype=np.uint32)
    points = (every << 16).view(np.float32)
    # The ties of the two wide formats lie between bfloat16 values.
    if format == "bfloat16":
        points = np.append(points, (every << 16 | 1 << 15).view(np.float32))
    if format == "float16":
        halves = every[:0x7C00].astype(np.uint16).view(np.float16).astype(np.float32)
        points = np.append(points, (halves[1:] + halves[:-1]) / 2)
    x = seen_by(backend, with_neighbours(points))
    assert_same(backend.run(round_float, x, format=format).value, saturated(x, format))


@pytest.mark.needs("primitives")
def test_round_float_rounds_a_float64_once(backend, wide):
    for dtype in wide:
        x = with_neighbours(np.array([0.25, 0.75, 1.25, 2.5, 5, -5], dtype))
        y, (dx,) = backend.run(round_float, x, format="e2m1")
        assert_equal(y.reshape(3, -1), [[0, 0.5, 1, 2, 4, -6], [0, 1, 1, 2, 4, -4], [0.5, 1, 1.5, 3, 6, -4]])
        assert_no_gradient(dx)


def test_exponent_around_every_power_of_two(backend, wide):
    op = gs.op(lambda x: gs.exponent(x))
    for dtype in wide:
        powers = powers_of_two(dtype)[1]
        x = np.concatenate([with_neighbours(powers)[1:], -1.5 * powers, [np.finfo(dtype).max]]).astype(dtype)
        x = seen_by(backend, x)
        y, (dx,) = backend.run(op, np.append(x, np.array(EDGES, dtype)))
        expected = [*(np.frexp(x)[1] - 1), -math.inf, -math.inf, math.inf, math.inf, math.nan]
        assert_same(y, np.array(expected, dtype))
        assert_no_gradient(dx)


def test_exp2_and_log2_are_exact_at_every_power_of_two(backend, wide):
    exp2, log2 = gs.op(lambda x: gs.exp2(x)), gs.op(lambda x: gs.log2(x))
    for dtype in wide:
        n, powers = powers_of_two(dtype)
        kept = np.isin(powers, seen_by(backend, powers))
        n, powers = (np.array([*one[kept], *EDGES, -1, 1e9, -1e9], dtype) for one in (n, powers))
        assert_same(
            backend.run(exp2, n).value,
            np.array([*powers[:-8], 1, 1, np.inf, 0, np.nan, 0.5, np.inf, 0], dtype),
        )
        y = backend.run(log2, powers).value
        assert_same(y[:-2], np.array([*n[:-8], -np.inf, -np.inf, np.inf, np.nan, np.nan, np.nan], dtype))


@pytest.mark.needs("eager", "primitives")
def test_exp2_and_log2_are_accurate_elsewhere(backend, wide):
    random = np.random.default_rng(0)
    for dtype in wide:
        info = np.finfo(dtype)
        x = np.append(random.uniform(info.minexp + 1, info.maxexp, 200), random.normal(0, 0.3, 200)).astype(
            dtype
        )
        powers = np.array([float(mpmath.mpf(2) ** one) for one in x.tolist()])
        y, (dx,) = backend.run(gs.op(lambda x: gs.exp2(x)), x)
        assert_close(y, powers, rtol=3 * info.eps)
        assert_close(dx, powers * math.log(2), rtol=4 * info.eps)
        x = np.append(powers[abs(x) < info.maxexp - 3].astype(dtype), with_neighbours(np.ones(1, dtype)))
        y, (dx,) = backend.run(gs.op(lambda x: gs.log2(x)), x)
        assert_close(y, [math.log2(one) for one in x.tolist()], rtol=3 * info.eps)
        assert_close(dx, 1 / math.log(2) / x.astype(float), rtol=3 * info.eps)


@pytest.mark.needs("eager", "primitives")
@pytest.mark.parametrize("given", [[0.3], np.random.default_rng(0).standard_normal(256)], ids=["one", "most"])
def test_nearest_of_the_fewest_and_the_most_levels(backend, wide, given):
    check_nearest(backend, wide, given)


def test_nearest_is_exact_at_every_boundary(backend, wide):
    check_nearest(backend, wide, (0.7, -1, 0.1, 0, 0.1, 1e-3, 3e38, 1))


def check_nearest(backend, wide, given):
    op = gs.op(lambda x: gs.nearest(x, given))
    for dtype in wide:
        levels = np.unique(np.array(given, dtype))
        x = seen_by(backend, with_neighbours(np.append(levels, levels[1:] / 2 + levels[:-1] / 2)))
        expected = []
        for point, place in zip(x.tolist(), np.searchsorted(levels, x), strict=True):
            around = levels[max(place - 1, 0) : place + 1].tolist()
            expected.append(min(around, key=lambda level: abs(Fraction(level) - Fraction(point))))
        y, (dx,) = backend.run(op, np.append(x, np.array(EDGES[2:], dtype)))
        assert_same(y, np.array([*expected, levels[-1], levels[0], math.nan], dtype))
        assert_no_gradient(dx)


@gs.op
def noisy(x):
    return 0 * gs.uniform() + gs.op(lambda x: x + gs.normal())(x)


@noisy.grad
def _(dy, x):
    return dy * gs.normal()


@pytest.mark.needs("catalogue")
def test_normal_noise_is_standard_and_a_rule_sees_it(backend):
    backend.seed(0)
    y, (dx,) = backend.run(noisy, np.zeros(20_000, np.float32))
    assert_close(dx, y, atol=1e-6)
    share_below = np.array([(1 + math.erf(one / math.sqrt(2))) / 2 for one in np.sort(y).tolist()])
    # Kolmogorov and Smirnov's bound, which true noise passes all but once in a million times.
    assert abs(share_below - np.linspace(0, 1, len(y))).max() < 2.7 / math.sqrt(len(y))


def test_a_block_scale_comes_out_exactly(backend):
    """With an exponent taken from `log`, some of these powers of two get half their scale."""

    @gs.op
    def scaled(x):
        scale = gs.exp2(gs.exponent(x) - 2)
        return gs.surrogate(scale * gs.round_float(x / scale, "e2m1"), x)

    x = np.outer(np.ldexp(1.0, np.arange(-60, 61)), [1, 1.2, 1.3, -1.99]).astype(np.float32)
    y, (dx,) = backend.run(scaled, x)
    assert_same(y, x[:, :1] * f32([1, 1, 1.5, -1.5]))
    assert_equal(dx, np.ones_like(x))
