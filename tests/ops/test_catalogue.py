"""The conformance suite checks every op's mathematics. These are the cases that it has no record for."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import gradsmith as gs
from gradsmith import ops

BUILT_INS = {
    "leaky_relu": (ops.leaky_relu, functional.leaky_relu),
    "elu": (ops.elu, functional.elu),
    "rrelu": (ops.rrelu, functional.rrelu),
    "gelu": (ops.gelu, functional.gelu),
    "gelu tanh": (
        lambda x: ops.gelu(x, approximate="tanh"),
        lambda x: functional.gelu(x, approximate="tanh"),
    ),
    "silu": (ops.silu, functional.silu),
    "mish": (ops.mish, functional.mish),
    "selu": (ops.selu, functional.selu),
    "hard_swish": (ops.hard_swish, functional.hardswish),
    "squared_relu": (ops.squared_relu, lambda x: x.relu() ** 2),
}


@pytest.mark.parametrize("name", BUILT_INS)
def test_activation_matches_torch(name):
    x = (torch.arange(-240, 241, dtype=torch.float64) / 8).requires_grad_()
    ours, theirs = (function(x) for function in BUILT_INS[name])
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-14)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)), rtol=1e-12, atol=1e-14
    )


@pytest.mark.parametrize("name", ["gelu", "silu", "mish", "snake", "swiglu", "geglu", "dynamic_tanh"])
def test_true_gradients_have_true_second_derivatives(name):
    op, random = getattr(ops, name), torch.Generator().manual_seed(0)
    inputs = torch.randn(len(op._definition.signature.inputs), 5, dtype=torch.float64, generator=random)
    assert torch.autograd.gradgradcheck(op, [x.clone().requires_grad_() for x in inputs])


@pytest.mark.parametrize("zero_point", [0.0, 1.4, 9.0])
def test_fake_quantize_matches_torch(zero_point):
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    inputs = [tensor.requires_grad_() for tensor in (x, torch.tensor([0.3]), torch.tensor([zero_point]))]
    ours = ops.fake_quantize(*inputs, qmin=-4, qmax=3)
    theirs = torch._fake_quantize_learnable_per_tensor_affine(*inputs, -4, 3, 1.0)
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), inputs) for y in (ours, theirs)), rtol=1e-5, atol=1e-4
    )


@pytest.mark.parametrize(("x", "dx", "dscale"), [(3.2, 1, -0.2), (3.7, 0, 3)])
def test_fake_quantize_masks_after_rounding(x, dx, dscale):
    assert ops.fake_quantize.vjp(1.0, x, 1.0, qmin=-4, qmax=3)[:2] == pytest.approx((dx, dscale))


@pytest.mark.parametrize("name", [name for name in ops.__all__ if name.startswith("spike_")])
def test_every_spike_can_fire_at_zero(name):
    x = np.array([-1e-30, 0, 1e-30, np.nan])
    assert getattr(ops, name)(x).tolist() == [0, 0, 1, 0]
    assert getattr(ops, name)(x, fire_at_zero=True).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        (ops.pact, {}),
        (ops.lsq, {"qmin": -4, "qmax": 3}),
        (ops.fake_quantize, {"qmin": -4, "qmax": 3}),
        (ops.snake, {}),
        (gs.op(lambda x, scale: ops.gaussian_likelihood(x, -x, scale)), {}),
    ],
)
def test_extreme_parameters_stay_finite(op, options, dtype):
    info = np.finfo(dtype)
    sizes = np.array([info.smallest_subnormal, info.tiny, 1, info.max**0.4, info.max / 8], dtype)
    x, parameter = np.meshgrid(np.concatenate([sizes * 0, sizes, -sizes]), sizes)
    # snake's gradient for a small alpha is x ** 2.
    fits = (abs(x) < info.max**0.5) | (parameter >= 1) | (op is not ops.snake)
    for result in (op(x, parameter, **options), *op.vjp(1.0, x, parameter, **options)[:2]):
        assert np.isfinite(result[fits]).all()


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (ops.gelu, {"approximate": "fast"}, "`gelu` got `approximate='fast'`.\nPass 'none' or 'tanh'"),
        (ops.dorefa, {"bits": 0}, "`dorefa` got `bits=0`"),
        (ops.qrelu, {"bits": None, "beta": 2}, "`qrelu` got `bits=None`"),
        (ops.clip_grad, {}, "`clip_grad` is missing `limit`"),
        (ops.spike_atan, {"alpha": None}, "`spike_atan`"),
        (ops.leaky_relu, {"slope": "steep"}, "`leaky_relu`"),
    ],
)
def test_a_bad_option_is_named(op, options, message):
    with pytest.raises(gs.GradsmithError, match=message):
        op(1.0, **options)


def test_the_likelihood_has_its_true_curvature_at_the_mean():
    curvature = torch.func.grad(torch.func.grad(lambda x: ops.gaussian_likelihood(x, 0.0, 1.0)))
    assert curvature(torch.tensor(0.0)).item() == pytest.approx(-np.exp(-1 / 8) / np.sqrt(2 * np.pi))
