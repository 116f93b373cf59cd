"""The catalogue's scans and its ops with reductions, against plain NumPy. tests/peers has the libraries."""

import numpy as np
import pytest

from gradsmith import ops
from gradsmith.ops.scaled import NF4_LEVELS
from tests.conformance.backend import assert_close, assert_equal, f32

pytestmark = pytest.mark.needs("catalogue")

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(8 + fraction) * 2.0 ** (power - 3) for power in range(-6, 9) for fraction in range(8)][:-1])
X = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)


def snapped(x, levels):
    return levels[np.abs(x[..., None] - levels).argmin(-1)]


def largest(x, group):
    return np.abs(x).reshape(len(x), -1, group).max(-1).repeat(group, -1)


def e2m1(x):
    return np.sign(x) * snapped(np.abs(x), E2M1)


def minmax(x):
    low, step = x.min(-1, keepdims=True), np.ptp(x, -1, keepdims=True) / 15
    return np.rint((x - low) / step) * step + low


def nvfp4(x):
    whole = np.abs(x).max() / 448 / 6
    scale = snapped(largest(x, 16) / 6 / whole, E4M3) * whole
    return e2m1(x / scale) * scale


def scaled(round_to, scale):
    return lambda x: round_to(x / scale(x)) * scale(x)


STRAIGHT = {
    "absmax_quantize": ({"bits": 4, "group": 32}, scaled(np.rint, lambda x: largest(x, 32) / 7)),
    "minmax_quantize": ({}, minmax),
    "bitnet_weight": ({}, scaled(lambda x: np.rint(x).clip(-1, 1), lambda x: np.abs(x).mean())),
    "mx_quantize": ({}, scaled(e2m1, lambda x: 2 ** np.floor(np.log2(largest(x, 32))) / 4)),
    "mx_quantize ceil": (
        {"scale": "ceil"},
        scaled(e2m1, lambda x: 2 ** np.ceil(np.log2(largest(x, 32) / 6))),
    ),
    "nvfp4_quantize": ({}, nvfp4),
    "nf4_quantize": ({}, scaled(lambda x: snapped(x, np.array(NF4_LEVELS)), lambda x: largest(x, 64))),
}
NAMES = {*(name.split()[0] for name in STRAIGHT), "xnor_weight", "rms_norm"}
NAMES |= {"lif", "synaptic_lif", "adaptive_lif", "linear_recurrence"}


@pytest.mark.needs("reductions")
@pytest.mark.parametrize("name", STRAIGHT)
def test_a_straight_quantiser(backend, name):
    op, (options, expected) = getattr(ops, name.split()[0]), STRAIGHT[name]
    value, (dx,) = backend.run(op, X, dy=X[::-1].copy(), **options)
    assert_close(value, expected(X.astype(np.float64)), 1e-5, 1e-6)
    assert_equal(dx, X[::-1])
    assert_equal(backend.run(op, X * 0, **options).value, X * 0)
    extremes = np.sign(X) * f32([[1e-42], [1e-30], [np.finfo(np.float32).max]])
    assert not np.isnan(backend.run(op, extremes, **options).value).any()


@pytest.mark.needs("reductions")
@pytest.mark.parametrize("shape", [(3, 64), (3, 4, 4, 4)])
def test_xnor_weight(backend, shape):
    value, (dw,) = backend.run(ops.xnor_weight, X.reshape(shape))
    scale = np.abs(X).mean(1, keepdims=True)
    assert_close(value, (np.sign(X) * scale).reshape(shape))
    assert_close(dw, ((np.abs(X) <= 1) * scale).reshape(shape))


@pytest.mark.needs("reductions")
def test_rms_norm(backend):
    x, weight, dy = X.astype(np.float64), X[0], X[::-1].copy()
    value, (dx, dweight) = backend.run(ops.rms_norm, X, weight, dy=dy)
    size = np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)
    assert_close(value, x / size * weight)
    assert_close(dweight, (dy * x / size).sum(0), atol=1e-6)
    assert_close(dx, dy * weight / size - x * (dy * weight * x).mean(1, keepdims=True) / size**3, atol=2e-6)
    huge = backend.run(ops.rms_norm, X * f32(1e30), weight, dy=dy)
    assert np.isfinite([huge.value, huge.gradients[0]]).all()


@pytest.mark.needs("scans")
@pytest.mark.parametrize(
    ("name", "options", "spikes"),
    [
        # The voltages before each reset are in the comments.
        ("lif", {}, [0, 1, 0, 1, 0]),  # 0.75, 1.625, 0.75, 1, 0.5
        ("lif", {"fire_at_threshold": False}, [0, 1, 0, 0, 0]),  # 0.75, 1.625, 0.75, 1, 1
        ("lif", {"reset": "subtract"}, [0, 1, 1, 0, 0]),  # 0.75, 1.625, 1.0625, 0.65625, 0.828125
        ("lif", {"reset": "none"}, [0, 1, 1, 1, 1]),
        (
            "lif",
            {"reset": "subtract", "late_reset": True},
            [0, 1, 0, 0, 0],
        ),  # 0.75, 1.625, 0.5625, 0.90625, 0.953
        ("synaptic_lif", {}, [0, 1, 1, 1, 1]),  # 0.75, 2, 1.5625, 1.40625, 1.203125
        ("adaptive_lif", {}, [0, 1, 0, 0, 0]),  # 0.75, 1.625, 0.75, 1, 1, against 1, 1, 1.5, 1.45, 1.405
    ],
)
def test_when_a_neuron_spikes(backend, name, options, spikes):
    assert_equal(
        backend.run(getattr(ops, name), f32([0.75, 1.25, 0.75, 0.625, 0.5]), **options).value, spikes
    )


@pytest.mark.needs("scans")
@pytest.mark.parametrize(("detach_reset", "carried"), [(True, 0.5), (False, 0.5 * (1 - 0.5))])
def test_a_neurons_gradient_goes_through_its_reset_unless_detached(backend, detach_reset, carried):
    _, (dx,) = backend.run(ops.lif, f32([0.5, 0]), dy=f32([0, 1]), surrogate="ste", detach_reset=detach_reset)
    assert_equal(dx, [carried, 1])


@pytest.mark.needs("scans")
def test_linear_recurrence(backend):
    value, (da, db) = backend.run(ops.linear_recurrence, f32([9, 2, -1]), f32([1, 3, 4]))
    assert_equal(value, [1, 5, -1])
    assert_equal(da, [0, 0, 5])
    assert_equal(db, [1, 0, 1])
