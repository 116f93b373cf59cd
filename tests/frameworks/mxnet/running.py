"""Ways to run a function of tensors that several test files share."""

import mxnet as mx
import numpy as np
import pytest

from tests.conformance.backends.mxnet import Calling

MODES = {
    "eager": {"active": False},
    "hybridized": {},
    "static": {"static_alloc": True, "static_shape": True},
}
each_mode = pytest.mark.parametrize("mode", MODES)
each_path = pytest.mark.parametrize("path", ["kernels", "portable"])


def block_of(function, mode):
    block = Calling(function)
    block.hybridize(**MODES[mode])
    return block


def leaves(*values, dtype="float32"):
    arrays = [mx.nd.array(value, dtype=dtype) for value in values]
    for array in arrays:
        array.attach_grad()
    return arrays


def outcome(function, *values, dy=None, training=True):
    """The value and each gradient."""
    arrays = leaves(*values)
    with mx.autograd.record(training):
        y = function(*arrays)
    y.backward(None if dy is None else mx.nd.array(dy), train_mode=training)
    return [y.asnumpy(), *(array.grad.asnumpy() for array in arrays)]


def assert_all_close(actual, expected, rtol=1e-5, atol=1e-6):
    for one, wanted in zip(actual, expected, strict=True):
        assert one.shape == np.shape(wanted)
        np.testing.assert_allclose(one, wanted, rtol, atol)
