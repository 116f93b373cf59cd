"""What the conformance suite asks of a framework. Each file in `backends/` lists its ways to run an op.

Everything goes in and comes out as NumPy arrays, with ml_dtypes for bfloat16.
"""

from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")


class Outcome(NamedTuple):
    value: np.ndarray
    # For each input. None for a number or an integer tensor. None or zeros where the op gives no gradient.
    gradients: tuple


class Step(NamedTuple):
    value: np.ndarray
    gradient: np.ndarray  # of the layer's one argument
    parameters: dict  # the gradient of each learnable parameter, by the name of the op's input


class Backend:
    """A framework in one mode, on one path. A back end that names a path must fail if another one ran."""

    name: str
    dtypes = FLOATS
    # Abilities, for `pytest.mark.needs`.
    layers = True
    second_order = True
    # `run` also takes a plain function that calls ops.
    functions = True
    scans = reductions = True
    forward_mode = False
    # A scan's loop is compiled, so that very many steps take no time.
    long_scans = False
    # Its graphs know each size, and so which axes are broadcast.
    fixed_sizes = True
    # Each path of each framework runs the whole catalogue in at least one mode.
    catalogue = True
    # False where another back end already runs each primitive on the same code.
    primitives = True
    # A call raises our errors as they are, and `vjp` and `explain` take the tensors of `tensor`.
    eager = True
    # No compiler fuses a multiplication into an addition, or reorders arithmetic.
    rounds_each_step = True
    flushes_denormals = False
    # The same seed gives the same draws again.
    reseeds = True
    # How many random ops of each kind to run. Graph compilers get fewer.
    random_ops = 48
    # Sizes that cross this back end's vector, block and thread boundaries.
    sizes = (1, 7, 33, 130)

    @property
    def float16(self):
        return "float16" in self.dtypes

    @property
    def float64(self):
        return "float64" in self.dtypes

    def tensor(self, array):
        """With the array's strides, if the framework has strides."""
        raise NotImplementedError

    def array(self, tensor):
        raise NotImplementedError

    def seed(self, seed):
        raise NotImplementedError

    def run(self, op, *inputs, dy=None, **options):
        """An Outcome, through the framework's own autograd. Without `dy`, that of the result's sum.

        An input is an array or a number. It must assert that no input, and not `dy`, was modified.
        """
        raise NotImplementedError

    def second_derivative(self, op, x, *others):
        """The gradient of the sum of the gradient of the sum of `op(x, *others)`, both by `x`.

        The first backward gives the others a gradient too.
        """
        raise NotImplementedError

    def tangent(self, op, inputs, directions):
        """The result's tangent, through the framework's forward mode."""
        raise NotImplementedError

    def layer(self, op, **arguments):
        """A Model: the framework's layer inside a parent."""
        raise NotImplementedError


class Model:
    layer: object

    def step(self, x, dy=None):
        """A Step. Where the mode has graphs, every step uses the same compiled or hybridized parent."""
        raise NotImplementedError

    def train(self, mode):
        raise NotImplementedError

    def checkpoint(self, folder):
        """The arrays that the framework's own checkpoint file holds, by the last part of their names."""
        raise NotImplementedError


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.name in FLOATS


def assert_same(actual, expected, message=""):
    """The same dtype, shape and values. NaN equals NaN, and the signs of zeros count."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), message
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected, message)
    zero = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]), message)


def assert_close(actual, expected, rtol=2e-6, atol=0.0):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=rtol, atol=atol)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0)


def assert_no_gradient(gradient):
    assert gradient is None or not gradient.astype(np.float64).any()


def f32(values):
    return np.array(values, np.float32)
