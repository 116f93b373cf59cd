import inspect
import math
import pickle
import random
from math import tanh

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.nn import functional

import gradsmith as gs
from tests.tools.check import faulty, sound
from tests.tools.check.corpus import function, randn, step

X = randn(3, 4)
POINTS = torch.tensor([-30, -2, -1, -0.5, -0.1, 0, 0.3, 0.5, 1, 1.5, 2, 7])


def value_and_gradients(call, *args):
    args = [one.detach().clone().requires_grad_() if torch.is_tensor(one) else one for one in args]
    y = call(*(one.clone() if torch.is_tensor(one) else one for one in args))
    tensors = [one for one in args if torch.is_tensor(one)]
    gradients = torch.autograd.grad(y, tensors, randn(*y.shape, seed=7), materialize_grads=True)
    return y.detach(), *gradients


def assert_same(op, original, *args):
    original = original.apply if isinstance(original, type) else original
    torch.testing.assert_close(value_and_gradients(op, *args), value_and_gradients(original, *args))


class Window(Function):
    @staticmethod
    def forward(ctx, x, alpha, width=1.0):
        if alpha <= 0:
            raise ValueError("alpha must be positive")
        ctx.save_for_backward(x)
        ctx.gain, ctx.width = alpha / (2 * tanh(alpha / 2)) / math.sqrt(width), width
        return (x > 0).float()

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx = torch.zeros_like(dy)
        dx[x.abs() < ctx.width] = (dy * ctx.gain)[x.abs() < ctx.width]
        dx[x > 0] *= 2
        return dx, None, None


class Pact(Function):
    @staticmethod
    def forward(ctx, x, alpha, bits: int):
        ctx.save_for_backward(x, alpha)
        scale = (2**bits - 1) / alpha
        return torch.round(torch.clamp(x, 0, alpha.item()) * scale) / scale

    @staticmethod
    def backward(ctx, dy):
        x, alpha = ctx.saved_tensors
        return dy * ((x >= 0) & (x < alpha)), dy[x >= alpha].sum().view(1), None


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = sound.Bounded()
        self.gain = nn.Parameter(torch.tensor([0.5, 1.0, 1.5, 2.0]))
        self.slope = 0.2

    def forward(self, x):
        return self.inner(x) * self.gain.exp() + self.slope * x


def branches(x, power=2.0, signed=False):
    y = x.abs() ** power if power > 1 else x.abs().add(1).log()
    return y * x.sign() if signed else y


def chosen(x, kind):
    for number, result in enumerate((x.sin, x.cos, x.tanh)):
        if kind == number:
            return result()
    raise ValueError("unknown kind")


def in_place(x):
    y = x * 2
    alias = y.view(-1)
    alias.clamp_(min=-1).mul_(3)
    return y.data.floor() + y


def test_the_tutorial_sign_lifts_to_what_it_meant_with_a_warning():
    with pytest.warns(UserWarning, match=r"overwrites dy \(.*faulty.py:\d+\)"):
        op = gs.lift(faulty.TutorialSign)
    x = torch.tensor([-2, -1, 0, 0.5, 1, 2], requires_grad=True)
    y = op(x)
    (y + x).sum().backward()
    assert y.tolist() == [-1, -1, 1, 1, 1, 1]
    assert x.grad.tolist() == [1, 2, 2, 2, 2, 1]
    assert "1 bit" in op.explain(x) and "fused CPU kernels" in op.explain(x)  # noqa: PT018


def test_an_overwritten_dy_does_not_spoil_a_residual_branch():
    with pytest.warns(UserWarning, match="overwrites dy"):
        op = gs.lift(lambda x: x + faulty.TutorialSign.apply(x))
    assert op.vjp(1.0, np.array([-2, 0.5, 2]))[0].tolist() == [1, 2, 1]


def test_a_lower_bound_keeps_its_rule_on_numpy_too():
    op = gs.lift(sound.LowerBound)
    x, bound = np.array([1.0, 2, 3]), np.array([0.0, 1, 5])
    assert (op.__name__, str(inspect.signature(op))) == ("LowerBound", "(x, bound)")
    assert op(x, bound).tolist() == [1, 2, 5]
    assert op.vjp(np.array([0.0, 2, 15]), x, bound)[0].tolist() == [0, 2, 0]
    assert op.vjp(-1.0, x, bound)[0].tolist() == [-1, -1, -1]
    assert op.vjp(1.0, x, bound)[1] is None


def test_scalars_stay_arguments_with_their_defaults():
    op = gs.lift(Window, X, 2.0)
    assert str(inspect.signature(op)) == "(x, alpha, width=1.0)"
    assert_same(op, Window, POINTS, 5.0)
    assert_same(op, Window, POINTS, 0.3, 0.5)


def test_every_branch_on_a_scalar_is_kept():
    op = gs.lift(branches)
    for args in ((), (3.0, True), (0.5,), (0.5, True)):
        assert_same(op, branches, POINTS, *args)
    assert_same(gs.lift(chosen, X, 0), chosen, POINTS, 2)


def test_a_number_gets_its_gradient_if_it_is_later_a_tensor():
    def scaled(x, gain):
        return (gain * x).tanh()

    assert_same(gs.lift(scaled, X, 2.0), scaled, POINTS, torch.tensor(0.7))


def test_a_summed_gradient_and_an_int_argument():
    op = gs.lift(Pact, X, torch.tensor([1.25]), 2)
    assert_same(op, Pact, POINTS, torch.tensor([1.7]), 4)


def test_state_becomes_named_inputs():
    module = Gate()
    op = gs.lift(module)
    assert str(inspect.signature(op)) == "(x, gain, inner_bound)"
    with torch.no_grad():
        module.gain.mul_(-0.7)
        module.inner.bound.fill_(0.4)
    results = module(X), op(X, gain=module.gain, inner_bound=module.inner.bound)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), module.gain) for y in results))


def test_state_that_lies_on_another_axis_is_pointed_out():
    module, x = nn.PReLU(3), randn(2, 3, 5)
    with pytest.warns(UserWarning, match=r"reshapes `weight` to \(1, 3, 1\)"):
        op = gs.lift(module, x)
    torch.testing.assert_close(gs.torch.Layer(op, weight=gs.Param(0.25, shape=3, axis=1))(x), module(x))


def test_keyword_only_numbers_are_options_and_a_str_is_fixed():
    def shifted(x, mode="up", *, by=0.5):
        return x + by if mode == "up" else x - by

    op = gs.lift(shifted)
    assert op(1.0, by=2) == 3
    with pytest.raises(gs.GradsmithError, match="was lifted for `mode='up'`, and got 'down'"):
        op(1.0, mode="down")


@pytest.mark.parametrize(
    "original",
    [
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.1), nn.ELU(0.7), nn.SELU(), nn.GELU(), nn.GELU("tanh")),
        *(nn.SiLU(), nn.Mish(), nn.Softplus(2), nn.Hardswish(), nn.Hardsigmoid(), nn.LogSigmoid()),
        *(nn.Softshrink(), nn.Softsign(), functional.leaky_relu, torch.tanh, in_place, sound.InPlaceRelu),
        lambda x: x + (x.round(decimals=1) - x).detach(),
        lambda x: x.int().float() + x % 0.75 + torch.div(x, 0.3, rounding_mode="floor"),
        lambda x: x + (x.int() >> 1) + torch.copysign(x.cos(), -x),
        lambda x: x + (x.abs().clamp(max=20).byte() * 40 - 3),
        lambda x: gs.ops.spike_atan(x) * torch.tensor(3.0),
    ],
    ids=lambda one: getattr(one, "__name__", None) or str(one),
)
def test_common_code_lifts(original):
    assert_same(gs.lift(original), original, POINTS)


def test_noise_is_the_same_in_value_and_gradient():
    op = gs.lift(sound.Dropout, X, 0.25)
    x = torch.ones(20000, requires_grad=True)
    y = op(x, 0.5)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert y.unique().tolist() == [0, 2]
    assert y.mean().item() == pytest.approx(1, abs=0.05)


def unassigned_at_zero(x):
    y = torch.empty_like(x)
    y[x > 0], y[x < 0] = 1, -1
    return y + x


CAPTURED = torch.arange(4.0)


@pytest.mark.parametrize(
    ("subject", "examples", "words"),
    [
        (lambda x: x / x.abs().median(), (), r"uses `median`.*test_lift.py:\d+"),
        (lambda x: x.mean(-1), (X,), r"statistic \(`mean`\) that is not broadcast back.*test_lift.py:\d+"),
        (lambda x: x - x.mean(-1), (randn(4, 4),), r"statistic \(`mean`\) that is not broadcast back"),
        (lambda x: x.view(4, 3), (X,), r"changes the shape of a tensor \(`view`\).*test_lift.py:\d+"),
        (lambda x: (x.view(4, 3) / x.view(4, 3).amax(1, True)).view(3, 4), (X,), "neither whole axes"),
        (lambda x: x * x.max(-1, True).indices, (X,), "the position that `max` gives"),
        (lambda x: x * x.sum(-1, True) * x.shape[-1] ** -0.5, (X,), r"size of a tensor \(.*test_lift.py"),
        (lambda x: x if x.min() > -1e30 else -x, (), "branches on data"),
        (lambda x, p: x.cumsum(0) if p > 5 else x, (X, 0.5), r"uses `cumsum`.*test_lift.py:\d+"),
        (lambda x: x if x > 0 else -x, (torch.tensor(1.0),), "branches on data"),
        (lambda x: x * torch.rand(1), (), "shares one draw of `rand` among elements"),
        (lambda x: x.flip(0), (), "uses `flip`"),
        (lambda x: x.t() + x, (), "uses `t`"),
        (lambda x: torch.lgamma(x), (), "uses `lgamma`"),
        (lambda x: x * (0 if random.random() < 0.01 else 2), (), "draws from `random`"),
        (lambda x: x * (2 if len(x[x > 20]) else 3), (), r"counts the elements.*test_lift.py:\d+"),
        (lambda x: x * float(x.detach().numpy().max()), (), r"outside torch \(`numpy`\).*test_lift.py:\d+"),
        (lambda x, a: x * {1.5: 2}.get(a, 7), (X, 3.0), "looks a scalar up in a dict"),
        (lambda x: x * CAPTURED, (X,), "no argument, parameter or buffer"),
        (
            function(lambda x: torch.from_numpy(x.detach().numpy() * 2), lambda dy, x: dy),
            (X,),
            "outside torch",
        ),
        (lambda x: x / x.numel(), (), r"size of a tensor \(.*test_lift.py:\d+"),
        (unassigned_at_zero, (), "At x = 0, it is nan"),
        (lambda x, a: x * (float(a) + 1), (X, 2.0), "computes with `a` as a Python number"),
        (lambda x, n: x.flip(0) * float(n + 1), (X, 2), "uses `flip`"),
        (lambda x: x.to(torch.float8_e4m3fnuz).float(), (), "rounds to `torch.float8_e4m3fnuz`"),
        (lambda x, s: (x * s, s * 2), (X, randn(4)), r"shapes \(3, 4\) and \(4,\)"),
        (sound.Neuron(), (), "state that it keeps"),
        (faulty.ForgetsTheSlope, (), "the fault `grad-count`"),
        (faulty.CallsTheClass, (), "the fault `missing-apply`"),
        (faulty.HasABackwardMethod(), (), "the fault `bypassed-rule`"),
        (3, (), "`gs.lift` got a `int`"),
    ],
)
def test_what_cannot_be_expressed_is_named(subject, examples, words):
    with pytest.raises(gs.GradsmithError, match=words) as caught:
        gs.lift(subject, *examples)
    assert len(str(caught.value).splitlines()) == 2
    assert math.tanh is tanh
    assert inspect.isbuiltin(tanh)


def test_half_precision_examples_lift():
    assert_same(gs.lift(sound.Sign, X.half()), function(step, lambda dy, x: dy * (x.abs() <= 1)), POINTS)


def test_a_lifted_op_pickles_by_the_name_that_it_is_given(monkeypatch):
    monkeypatch.setitem(globals(), "binarise", gs.lift(sound.Sign))
    assert pickle.loads(pickle.dumps(globals()["binarise"])) is globals()["binarise"]
