"""Lifting code with broadcast inputs, several results, reductions, narrow floats and Python numbers."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.nn import functional

import gradsmith as gs
from tests.tools.check import sound
from tests.tools.check.corpus import function, randn

X = randn(3, 4)
LONGER = randn(2, 5, 8, seed=3)


def outcome(call, *args):
    args = [one.detach().clone().requires_grad_() if torch.is_tensor(one) else one for one in args]
    results = call(*args)
    results = results if isinstance(results, tuple) else (results,)
    dys = [randn(*y.shape, seed=7 + i).to(y.dtype) for i, y in enumerate(results)]
    tensors = [one for one in args if torch.is_tensor(one)]
    return *results, *torch.autograd.grad(results, tensors, dys, materialize_grads=True)


def assert_same(op, original, *args):
    torch.testing.assert_close(outcome(op, *args), outcome(original, *args), rtol=1e-4, atol=1e-5)


def gate(reduce):
    class Gate(Function):
        @staticmethod
        def forward(ctx, x, g):
            ctx.save_for_backward(x, g)
            return x * g

        @staticmethod
        def backward(ctx, dy):
            x, g = ctx.saved_tensors
            return dy * g, reduce(dy * x, g)

    return Gate.apply


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1)])
def test_the_data_need_not_come_first(shape):
    op = gs.lift(lambda s, x: s * x, torch.full(shape, 0.5), X)
    assert_same(op, torch.mul, randn(5, 1), LONGER)


@pytest.mark.parametrize(
    "reduce",
    [lambda d, g: d.sum(-1, keepdim=True), lambda d, g: d.sum_to_size(g.shape), lambda d, g: d],
    ids=["sum", "sum_to_size", "left to torch"],
)
def test_a_summed_gradient_fits_any_shape(reduce):
    op = gs.lift(gate(reduce), randn(5, 6), randn(5, 1))
    assert_same(op, torch.mul, LONGER, randn(8))


def test_a_sum_that_is_then_clipped():
    original = gate(lambda d, g: d.sum(-1, keepdim=True).clamp(-1, 1))
    assert_same(gs.lift(original, randn(5, 6), randn(5, 1)), original, randn(7, 3), randn(7, 1))


@pytest.mark.parametrize(("shape", "reduces"), [((3, 4), False), ((4,), False), ((), False), ((3, 4), True)])
def test_a_nonlinear_rule_sees_its_gradient_summed(shape, reduces):
    def scaled(x, s):
        x = x - x.amax(-1, keepdim=True) / 4 if reduces else x
        return x * sound.LowerBound.apply(s * 2, torch.tensor(0.11)) + s

    op = gs.lift(scaled, X, torch.full(shape, 0.3))
    for other in ((8,), (5, 1), (2, 5, 8)):
        assert_same(op, scaled, LONGER, randn(*other) * 0.2)


def test_a_nonlinear_rule_on_a_statistic():
    def scaled(x):
        return x / sound.LowerBound.apply(x.abs().mean(-1, keepdim=True), torch.tensor(0.8))

    assert_same(gs.lift(scaled, X), scaled, LONGER)


def test_cancellation_is_no_mismatch():
    def box(x):
        return torch.sigmoid(x + 0.5) - torch.sigmoid(x - 0.5)

    assert_same(gs.lift(box), box, X)


def test_a_buffer_that_is_empty_and_unused_is_no_input():
    module = nn.Tanh()
    module.register_buffer("table", torch.zeros(0))
    module.register_buffer("offsets", torch.arange(7))
    assert_same(gs.lift(module, X), module, X)


def test_an_int_that_python_needs_is_fixed():
    def series(x, n: int, gain=2.0):
        return sum(x.sin() * i for i in range(n)) * gain

    op = gs.lift(series, X, 3)
    assert_same(op, series, X, 3, 0.5)
    assert op(1.0) == op(1.0, 3) == op(1.0, n=3) == pytest.approx(6 * np.sin(1))
    for call in (lambda: op(X, 4), lambda: op(X, n=4), lambda: op.vjp(1.0, X, 4)):
        with pytest.raises(gs.GradsmithError, match="was lifted for `n=3`, and got 4"):
            call()


def test_an_int_that_is_looked_up_is_fixed():
    op = gs.lift(lambda x, bits: x * {8: 2.0}.get(bits, 7.0), X, 3)
    assert op(1.0, 3) == 7
    with pytest.raises(gs.GradsmithError, match="was lifted for `bits=3`, and got 8"):
        op(1.0, 8)


@pytest.mark.parametrize(
    ("original", "words"),
    [
        (lambda x, s: x if torch.equal(s, torch.tensor(7.7)) else x * s, "uses `equal`"),
        (lambda x, s: x * (2 if s.tolist() == 7.7 else s), r"outside torch \(`tolist`\)"),
        (lambda x, s: x * (2 if len((x == 7.7).nonzero()) else s), "uses `nonzero`"),
        (lambda x, s: x.sin() if x.dim() == 4 else x * s, "something else when its input has more axes"),
    ],
)
def test_a_branch_that_no_probe_takes_is_pointed_out(original, words):
    with pytest.warns(UserWarning, match=words):
        gs.lift(original, X, torch.tensor(2.0))
    assert "shape" not in vars(torch.Tensor)


def test_a_flag_whose_other_branch_does_not_lift_is_fixed_and_others_are_not():
    def ranked(x, negate=False, sort=False):
        y = -x if negate else x.tanh()
        return y.sort().values if sort else y

    op = gs.lift(ranked)
    assert_same(op, ranked, X, True, False)
    with pytest.raises(gs.GradsmithError, match="was lifted for `sort=False`, and got True"):
        op(X, False, True)


def test_a_condition_that_is_tested_again_has_one_answer():
    def twice(x, p):
        if p > 0:
            keep = x.abs() > p
        y = x * keep if p > 0 else x
        return y if p <= 0 else y + keep

    op = gs.lift(twice, X, 0.5)
    for p in (0.0, 0.8):
        assert_same(op, twice, X, p)


@pytest.mark.parametrize("wrap", [lambda width: width, lambda width: [width]], ids=["bare", "listed"])
def test_a_number_may_be_saved_as_a_tensor(wrap):
    class Window(Function):
        @staticmethod
        def forward(ctx, x, width):
            ctx.save_for_backward(x, torch.tensor(wrap(width)))
            return (x > 0).float()

        @staticmethod
        def backward(ctx, dy):
            x, saved = ctx.saved_tensors
            width = saved.item()
            return dy * (x.abs() < width / 2) / width, None

    assert_same(gs.lift(Window, X, 1.0), Window.apply, X, 2.5)
    assert "item" not in vars(torch.Tensor)


def test_several_results():
    def step(x, v):
        spike = sound.Sign.apply(x + v - 1)
        return spike, (x + v) * (1 - spike)

    op = gs.lift(step, X, X.flip(0))
    assert_same(op, step, LONGER, randn(8))
    assert_same(lambda x, v: op(x, v)[1], lambda x, v: step(x, v)[1], X, X.flip(1))


def test_a_result_is_widened_if_the_originals_is():
    assert gs.lift(lambda x: x.float().exp())(X.bfloat16()).dtype == torch.float32
    assert gs.lift(lambda x: x.float().exp().to(x.dtype))(X.bfloat16()).dtype == torch.bfloat16


def int4(w):
    groups = w.reshape(-1, 4)
    step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-5) / 7
    scaled = groups / step
    return ((scaled + (scaled.round() - scaled).detach()) * step).reshape(w.shape)


def centred_groups(x):
    groups = x.view(*x.shape[:-1], -1, 2)
    return (groups - groups.mean(-1).unsqueeze(-1)).flatten(-2)


@pytest.mark.parametrize(
    "original",
    [
        lambda x: x / x.abs().max(),
        lambda x: x - x.mean(),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: x * x.sum(-1, keepdim=True) / x.shape[-1],
        lambda x: x * x.mean(-1, keepdim=True).mul_(2) / 4,
        lambda x: x - x.amin(1, keepdim=True),
        lambda x: x / (x.var(-1, keepdim=True) + 1),
        lambda x: functional.normalize(x, dim=-1),
        lambda x: x.softmax(-1),
        lambda x: functional.rms_norm(x, x.shape[-1:], eps=1e-3),
        lambda x: functional.layer_norm(x, x.shape[-1:]),
        lambda x: x * x[x > 0].square().sum() / ((x > 0).sum() + 1),
        function(torch.clone, lambda dy, x: dy - dy.sum()).apply,
        int4,
        centred_groups,
    ],
)
def test_reductions_hold_at_other_sizes(original):
    assert_same(gs.lift(original, X), original, LONGER)


def test_an_axis_of_size_one_hides_no_reduction():
    def centred(x):
        return x * x.mean((0, 1), keepdim=True)

    assert_same(gs.lift(centred, randn(1, 4)), centred, randn(6, 5))


def test_a_norm_with_a_weight():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(5))

        def forward(self, x):
            return (x - x.mean(1, keepdim=True)) * self.weight.exp()[:, None]

    module = Norm()
    with pytest.warns(UserWarning, match=r"reshapes `weight` to \(5, 1\)"):
        op = gs.lift(module, randn(3, 5, 2))

    def original(x, weight):
        return torch.func.functional_call(module, {"weight": weight[:, 0]}, x)

    assert_same(op, original, LONGER, randn(5, 1))


def test_a_statistic_of_a_statistic_and_a_weight_that_is_reshaped_twice():
    class Response(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(3))

        def forward(self, x):
            norm = x.norm(dim=(2, 3), keepdim=True)
            return self.weight[:, None, None] * x * norm / (norm.mean(1, keepdim=True) + 1)

    module = Response()
    with pytest.warns(UserWarning, match=r"reshapes `weight` to \(3, 1, 1\)"):
        op = gs.lift(module, randn(2, 3, 4, 5))
    assert_same(lambda x: op(x, module.weight.view(3, 1, 1)), module, randn(4, 3, 2, 2))


def test_what_the_op_does_otherwise_is_pointed_out():
    def by_rows(x):
        return x / (x.abs().max(-1, keepdim=True).values + 1)

    with pytest.warns(UserWarning, match="to one of several equal elements.*shares it evenly"):
        assert_same(gs.lift(by_rows, X), by_rows, LONGER)
    with pytest.warns(UserWarning, match="other axes when its input has more axes"):
        gs.lift(lambda x: (x.flatten(1) - x.flatten(1).mean(1, keepdim=True)).view_as(x), LONGER)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cast_to_a_narrow_float_has_torchs_bits(dtype):
    def cast(x):
        return x + (x.to(dtype).float() - x).detach()

    x = torch.cat([LONGER.ravel() * 30, torch.tensor([1e-6, 448, 464, 465, -61440, 65519, 65520, 1e9])])
    torch.testing.assert_close(gs.lift(cast)(x), cast(x), rtol=0, atol=0, equal_nan=True)


def test_a_power_of_two_scale():
    def shifted(x):
        return x / torch.exp2(torch.floor(torch.log2(x.abs().amax(-1, keepdim=True) + 1e-6)))

    assert_same(gs.lift(shifted, X), shifted, LONGER)
