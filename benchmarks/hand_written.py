"""The benchmark's ops without gradsmith, each as `(forward, backward)`.

An ordinary pair is what people publish. It takes `m`, which is torch or jax.numpy, so that the compilers get
the same formulas. An expert pair is tuned for eager torch: floats only, in place, and in few passes.
"""

import math

import torch

BOUND, QMIN, QMAX = 0.11, -8.0, 7.0
CHANNEL_AXES = (0, 2, 3)


def by_channel(gradient):
    return gradient.sum(CHANNEL_AXES).reshape(-1, 1, 1)


def sigmoid(m, x):
    return torch.sigmoid(x) if m is torch else 1 / (1 + m.exp(-x))


def softplus(m, x):
    return torch.nn.functional.softplus(x) if m is torch else m.logaddexp(x, 0)


def _lsq_backward(m, dy, x, scale):
    v = x / scale
    inside = (v >= QMIN) & (v <= QMAX)
    return dy * inside, by_channel(dy * m.where(inside, m.round(v) - v, m.clip(v, QMIN, QMAX)))


def _mish_backward(m, dy, x):
    gate = m.tanh(softplus(m, x))
    return (dy * (gate + x * sigmoid(m, x) * (1 - gate * gate)),)


def _snake_backward(m, dy, x, alpha):
    double = m.sin(2 * alpha * x)
    return dy * (1 + double), by_channel(dy * (x * double / alpha - (m.sin(alpha * x) / alpha) ** 2))


def _swiglu_backward(m, dy, gate, up):
    share = sigmoid(m, gate)
    return dy * up * share * (1 + gate * (1 - share)), dy * gate * share


ORDINARY = {
    "sign_ste": (lambda m, x: m.where(x >= 0, 1.0, -1.0), lambda m, dy, x: (dy * (abs(x) <= 1),)),
    "lower_bound": (lambda m, x: m.clip(x, BOUND, None), lambda m, dy, x: (dy * ((x >= BOUND) | (dy < 0)),)),
    "rbf": (lambda m, x: m.exp(-x * x), lambda m, dy, x: (-2 * x * m.exp(-x * x) * dy,)),
    "prelu": (
        lambda m, x, weight: m.where(x > 0, x, weight * x),
        lambda m, dy, x, weight: (m.where(x > 0, dy, weight * dy), by_channel(m.where(x > 0, 0.0, x * dy))),
    ),
    "lsq": (lambda m, x, scale: m.round(m.clip(x / scale, QMIN, QMAX)) * scale, _lsq_backward),
    "mish": (lambda m, x: x * m.tanh(softplus(m, x)), _mish_backward),
    "snake": (lambda m, x, alpha: x + m.sin(alpha * x) ** 2 / alpha, _snake_backward),
    "swiglu": (lambda m, gate, up: gate * sigmoid(m, gate) * up, _swiglu_backward),
    "spike_atan": (
        lambda m, x: (x > 0).float() if m is torch else (x > 0).astype(x.dtype),
        lambda m, dy, x: (dy / (1 + (math.pi * x) ** 2),),
    ),
}


def _expert_lower_bound(m, dy, x):
    # Where x is below the bound, the ceiling on dy is 0. Elsewhere it is out of reach.
    return (torch.minimum(dy, (ceiling := x.clone().ge_(BOUND).mul_(3e38)), out=ceiling),)


def _expert_prelu(m, dy, x, weight):
    slope = torch.addcmul(weight, x.clone().gt_(0), 1 - weight)
    return slope.mul_(dy), by_channel(x.clamp(max=0).mul_(dy))


def _expert_lsq(m, dy, x, scale):
    v = x / scale
    clipped = v.clamp(QMIN, QMAX)
    inside = v.eq_(clipped)
    slope = clipped.round().addcmul_(clipped, inside, value=-1)
    return inside.mul_(dy), by_channel(slope.mul_(dy))


def _expert_mish(m, dy, x):
    gate = torch.nn.functional.softplus(x).tanh_()
    return (torch.ops.aten.tanh_backward(x.sigmoid().mul_(x), gate).add_(gate).mul_(dy),)


def _expert_snake(m, dy, x, alpha):
    angle = alpha * x
    squares = by_channel(angle.sin().square_().mul_(dy))
    double = angle.mul_(2).sin_().mul_(dy)
    dalpha = by_channel(double * x) / alpha - squares / alpha**2
    return double.add_(dy), dalpha


def _expert_swiglu(m, dy, gate, up):
    return torch.ops.aten.silu_backward(dy, gate).mul_(up), torch.nn.functional.silu(gate).mul_(dy)


EXPERT = {
    "sign_ste": (lambda m, x: x.clone().ge_(0).mul_(2).sub_(1), lambda m, dy, x: (x.abs().le_(1).mul_(dy),)),
    "lower_bound": (lambda m, x: x.clamp(min=BOUND), _expert_lower_bound),
    "rbf": (
        lambda m, x: x.square().neg_().exp_(),
        lambda m, dy, x: (x.square().neg_().exp_().mul_(x).mul_(dy).mul_(-2),),
    ),
    "prelu": (lambda m, x, weight: x.clamp(min=0).addcmul_(x.clamp(max=0), weight), _expert_prelu),
    "lsq": (lambda m, x, scale: (x / scale).clamp_(QMIN, QMAX).round_().mul_(scale), _expert_lsq),
    "mish": (lambda m, x: torch.nn.functional.softplus(x).tanh_().mul_(x), _expert_mish),
    "snake": (lambda m, x, alpha: (alpha * x).sin_().square_().div_(alpha).add_(x), _expert_snake),
    "swiglu": (lambda m, gate, up: torch.nn.functional.silu(gate).mul_(up), _expert_swiglu),
    "spike_atan": (
        lambda m, x: x.clone().gt_(0),
        lambda m, dy, x: (torch.div(dy, (below := x.square().mul_(math.pi**2).add_(1)), out=below),),
    ),
}


def as_function(pair):
    """The pair as a torch Function that saves its inputs."""
    value, gradients = pair

    class HandWritten(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return value(torch, *inputs)

        @staticmethod
        def backward(ctx, dy):
            return gradients(torch, dy, *ctx.saved_tensors)

    return lambda *inputs: HandWritten.apply(*inputs)
