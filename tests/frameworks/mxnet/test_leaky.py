"""`gs.mxnet.LeakyReLU` against MXNet's own, and against the mathematics where that one is broken."""

import mxnet as mx
import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backends.mxnet import only
from tests.frameworks.mxnet.running import assert_all_close, block_of, each_mode, each_path, outcome

X, DY = np.random.default_rng(0).standard_normal((2, 2, 3, 4, 3)).astype(np.float32)
X.flat[0] = 0


def ours(mode, **arguments):
    return block_of(lambda *inputs: gs.mxnet.LeakyReLU(*inputs, **arguments), mode)


def theirs(**arguments):
    return lambda *inputs: mx.nd.LeakyReLU(*inputs, **arguments)


@each_path
@each_mode
@pytest.mark.parametrize(
    "arguments",
    [{}, {"slope": 0.1}, {"act_type": "elu"}, {"act_type": "elu", "slope": 2}, {"act_type": "gelu"}],
    ids=str,
)
def test_it_matches_the_built_in(arguments, mode, path):
    with only(path):
        assert_all_close(outcome(ours(mode, **arguments), X, dy=DY), outcome(theirs(**arguments), X, dy=DY))


@each_path
@each_mode
@pytest.mark.parametrize(
    ("shape", "gamma"),
    [((2, 3, 4, 3), (3,)), ((2, 3), (3,)), ((3,), (3,)), ((2, 3, 4), (1,)), ((3, 3, 3), (3, 3))],
)
def test_prelu_matches_the_built_in(shape, gamma, mode, path):
    x, dy, slopes = np.resize(X, shape), np.resize(DY, shape), np.resize([0.1, 0.2, 0.3, 0.4, 0.5], gamma)
    with only(path):
        actual = outcome(ours(mode, act_type="prelu"), x, slopes, dy=dy)
    assert_all_close(actual, outcome(theirs(act_type="prelu"), x, slopes, dy=dy))


@each_mode
def test_selu_has_the_built_in_s_value_and_the_true_gradient(mode):
    y, dx = outcome(ours(mode, act_type="selu"), X, dy=DY)
    slope = 1.0507009873554805 * np.where(X > 0, 1, 1.6732632423543772 * np.exp(X))
    assert_all_close([y, dx], [mx.nd.LeakyReLU(mx.nd.array(X), act_type="selu").asnumpy(), DY * slope])


@each_path
@each_mode
def test_rrelu_draws_in_training_and_takes_the_mean_otherwise(mode, path):
    block, x = ours(mode, act_type="rrelu"), -np.ones(1000)
    with only(path):
        for _ in range(2):
            y, dx = outcome(block, x)
            np.testing.assert_array_equal(dx, -y)
            assert 0.125 <= dx.min() < 0.13
            assert 0.33 < dx.max() <= np.float32(0.334)
            assert_all_close(outcome(block, x, training=False), [0.2295 * x, -0.2295 * x])


@each_mode
def test_rbf_and_any_op(mode):
    assert_all_close(
        outcome(ours(mode, act_type="rbf"), [-1, 0, 0.5]), [[0.367879, 1, 0.778801], [0.735759, 0, -0.778801]]
    )
    assert_all_close(outcome(ours(mode, act_type=gs.ops.sign_ste), [-2, 0.5]), [[-1, 1], [0, 1]])
    y, _, dgamma = outcome(ours(mode, act_type=gs.op(lambda x, gain: x * gain)), np.ones((1, 2, 2)), [2, 3])
    assert (y.tolist(), dgamma.tolist()) == ([[[2, 2], [3, 3]]], [2, 2])


@each_path
def test_a_symbol_makes_its_own_gamma(path):
    with only(path):
        module = mx.mod.Module(gs.mxnet.LeakyReLU(mx.sym.var("data"), act_type="prelu"), label_names=None)
    module.bind([("data", (2, 3, 4))])
    module.init_params()
    ((name, gamma),) = module.get_params()[0].items()
    assert name.endswith("_gamma")
    assert gamma.asnumpy().tolist() == [0.25] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"act_type": "relu"},
            r"unknown `act_type` 'relu'.\nUse one of leaky, prelu, rrelu, elu, selu, gelu, rbf",
        ),
        ({"act_type": "prelu"}, "needs `gamma`"),
        ({"act_type": "prelu", "gamma": mx.nd.ones(4)}, "has 4 elements for axis 1"),
        ({"data": X}, "got a `ndarray` as `data`"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.mxnet.LeakyReLU(**{"data": mx.nd.array(X), **arguments})
