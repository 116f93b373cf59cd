"""Ops whose results or elements are coupled: a scan, reductions and a pair. It imports no framework."""

import numpy as np
import pytest

import gradsmith as gs


@gs.scan(axis=1)
def leaky(x, w, v=gs.State(0.5)):
    h = w * v + x
    return gs.tanh(h), gs.sin(h)


@gs.op
def normed(x, w):
    return x * w / gs.sqrt(gs.mean(x * x) + 0.5) + gs.amax(x, 0) * gs.sum(x, group=2)


@gs.op
def polar(x, w):
    return x * gs.cos(w), gs.exp(x) * gs.sin(w)


def scanned(x, w):
    return leaky(x, w, return_state=True)


def reduced(x, w):
    return (normed(x, w),)


def paired(x, w):
    return polar(x, w)


each = pytest.mark.parametrize("function", [scanned, reduced, paired], ids=lambda one: one.__name__)


def arrays(*shape, seed=0):
    shape, random = shape or (4, 8, 4), np.random.default_rng(seed)
    return tuple(random.normal(size=own).astype(np.float32) for own in (shape, shape[-1:]))


def tangents(function, inputs, directions):
    """By central differences of NumPy's values, in float64."""
    pairs = [
        (np.asarray(x, np.float64), np.asarray(dx, np.float64))
        for x, dx in zip(inputs, directions, strict=True)
    ]
    ahead, behind = (function(*(x + h * dx for x, dx in pairs)) for h in (1e-7, -1e-7))
    return [(a - b) / 2e-7 for a, b in zip(ahead, behind, strict=True)]


def gradients(function, *inputs):
    """Of the sum of all the results, by central differences."""
    found = [np.zeros(x.shape) for x in inputs]
    for position, gradient in enumerate(found):
        for index in np.ndindex(gradient.shape):
            directions = [np.zeros(x.shape) for x in inputs]
            directions[position][index] = 1
            gradient[index] = sum(one.sum() for one in tangents(function, inputs, directions))
    return found


def assert_all_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert tuple(one.shape) == other.shape
        np.testing.assert_allclose(one.asnumpy() if hasattr(one, "asnumpy") else one, other, 1e-4, 1e-4)


# A layer of `leaky` with a weight for each channel, and a first state for each example.
W, V = np.float32([0.5, -1, 2, 0.25]), np.float32([0.5, -0.5, 0, 1])
BOUND = {"w": gs.Param(W, axis=-1), "v": gs.Param(V, axis=0), "return_state": True}


def bound(x, w, v):
    return leaky(x, w, v[:, None], return_state=True)
