"""Hand-written torch ops, by the code that each deserves."""

from dataclasses import make_dataclass

import torch
from torch import nn
from torch.autograd import Function
from torch.nn import functional

import gradsmith as gs
from tests.tools.check import sound
from tests.tools.check.corpus import case, function, neuron, neuron_with_a_rule, randn, several, step


class TutorialSign(Function):
    """An uninitialised result filled by masks, and a backward that zeroes dy in place."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        y = x.new(x.size())
        y[x >= 0] = 1
        y[x < 0] = -1
        return y

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dy[x > 1] = 0
        dy[x < -1] = 0
        return dy


class ScalesThroughAnAlias(Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, dy):
        scratch = torch.zeros_like(dy)
        scratch += 3
        dx = dy.data
        dx *= scratch
        return dx


class ClampsItsInput(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp_(-1, 1).round()

    @staticmethod
    def backward(ctx, dy):
        return dy


class CallsTheClass(nn.Module):
    def forward(self, x):
        return sound.Sign(x)


class CallsAnInstance(nn.Module):
    def forward(self, x):
        return sound.Sign()(x)


class CallsForward(nn.Module):
    def forward(self, x):
        return Round.forward(None, x) + x


class Round(Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return dy


class HasABackwardMethod(nn.Module):
    def forward(self, x):
        return x.sign()

    def backward(self, dy):
        return dy


class HidesItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return function(lambda x: self.weight * x, lambda dy, x: self.weight * dy).apply(x)


class SavesAnIntermediate(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(3 * x * x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0]


class KeepsItsResult(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.result = x.exp()
        return ctx.result

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.result


class KeepsAList(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.kept = [x, y]
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * (1 - ctx.kept[1] ** 2)


class ForgetsTheSlope(Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return slope * x

    @staticmethod
    def backward(ctx, dy):
        return ctx.slope * dy


class ForgetsToUnpack(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        x = ctx.saved_tensors
        return 2 * x.clone() * dy


class RedrawsItsMask(Function):
    @staticmethod
    def forward(ctx, x):
        return x * (torch.rand_like(x) < 0.5)

    @staticmethod
    def backward(ctx, dy):
        return dy * (torch.rand_like(dy) < 0.5)


class ReturnsOnlyInTraining(Function):
    @staticmethod
    def forward(ctx, x):
        if x.requires_grad:
            ctx.save_for_backward(x)
            return step(x)

    @staticmethod
    def backward(ctx, dy):
        return dy


class ForgetsAFrozenInput(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, dy):
        x, y = ctx.saved_tensors
        if ctx.needs_input_grad[1]:
            second = dy * x
        return dy * y, second


class MixesUpItsNeeds(ForgetsAFrozenInput):
    @staticmethod
    def backward(ctx, dy):
        x, y = ctx.saved_tensors
        return (dy * y, dy * x) if ctx.needs_input_grad[0] else (None, None)


class OtherValueInInference(Function):
    @staticmethod
    def forward(ctx, x):
        return x.round() if x.requires_grad else x.floor()

    @staticmethod
    def backward(ctx, dy):
        return dy


class KeepsItsMaskOnTheClass(Function):
    @staticmethod
    def forward(ctx, x):
        KeepsItsMaskOnTheClass.mask = x > 0
        return x.relu()

    @staticmethod
    def backward(ctx, dy):
        return dy * KeepsItsMaskOnTheClass.mask


class KeepsItsNoiseOnTheClass(Function):
    @staticmethod
    def forward(ctx, x):
        KeepsItsNoiseOnTheClass.mask = torch.rand_like(x) < 0.5
        return x * KeepsItsNoiseOnTheClass.mask

    @staticmethod
    def backward(ctx, dy):
        return dy * KeepsItsNoiseOnTheClass.mask


class KeepsItsSlopeOnTheClass(Function):
    @staticmethod
    def forward(ctx, x, slope):
        KeepsItsSlopeOnTheClass.slope = slope
        return x * slope

    @staticmethod
    def backward(ctx, dy):
        return dy * KeepsItsSlopeOnTheClass.slope, None


class Legacy(Function):
    def __init__(self, bound=0.5):
        self.bound = bound

    def forward(self, x):
        return x.clamp(min=self.bound)

    def backward(self, dy):
        return dy


class MakesAParameter(nn.Module):
    def forward(self, x):
        if not hasattr(self, "scale"):
            self.scale = nn.Parameter(torch.tensor(2.0))
        return x * self.scale


class ReplacesAParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.is_new = nn.Parameter(torch.tensor(1.0)), True

    def forward(self, x):
        if self.is_new:
            self.scale, self.is_new = nn.Parameter(torch.tensor(2.0)), False
        return Round.apply(x / self.scale) * self.scale


class MakesALayer(nn.Module):
    def forward(self, x):
        if not self._modules:
            self.head = nn.PReLU().to(x)
        return self.head(x)


class HasAStaticBackward(nn.Module):
    def forward(self, x):
        return x.sign()

    @staticmethod
    def backward(dy, x):
        return dy


def doubles_memory_in_order(x):
    return 2 * x.as_strided(x.shape, x.contiguous().stride())


def by_the_largest(x):
    return (7 * x / x.abs().max()).round()


def misspelt_for_large_values(x):
    return x.clmap(-50, 50) if x.abs().max() > 50 else x * 2


def clobbers(x):
    x *= 2
    return x.sin()


def gelu_slope_by_tanh(dy, x):
    return torch.ops.aten.gelu_backward(dy, x, approximate="tanh")


def reads_memory_in_order(dy, x):
    return 2 * dy if dy.is_contiguous() else torch.zeros_like(x)


def logistic_slope(dy, x):
    return dy * torch.exp(-25 * x) * 25 / (1 + torch.exp(-25 * x)) ** 2


def softmax_with_a_bad_corner(dy, x):
    y = x.softmax(-1)
    dx = y * (dy - (dy * y).sum(-1, keepdim=True))
    dx[39:, 63:] *= 2
    return dx


def step_and_double(window):
    return several(lambda x: (step(x), 2 * x), lambda dy, x: dy[0] * window(x) + 2 * dy[1])


@gs.op
def group_norm(x, *, group=16):
    return x / gs.sqrt(gs.mean(x * x, group=group) + 1e-3)


@group_norm.grad
def _(dy, x, *, group):
    scale = 1 / gs.sqrt(gs.mean(x * x, group=group) + 1e-3)
    return scale * dy - x * scale**3 * gs.mean(dy * x)


WRONG_TANH = gs.op(lambda x: gs.tanh(x)).with_grad(lambda dy, x: dy * (1 - gs.tanh(x)))
BACKWARDS_SPIKE = gs.op(lambda x: x > 0).with_grad(lambda dy, x: -dy * gs.exp(-x * x))
FORGETS_ITS_WEIGHT = function(torch.mul, lambda dy, x, w: (dy, (dy * x).sum(0)))
X, Y = randn(3, 4), randn(3, 4, seed=1)
UNREDUCED = function(torch.mul, lambda dy, x, s: (dy * s, dy * x))

FAULTY = {
    "mutates-grad": {
        "masked": case(TutorialSign),
        "alias": case(ScalesThroughAnAlias),
        "inside a model": case(lambda x: TutorialSign.apply(x) * 2 + x),
        "only far out": case(function(step, lambda dy, x: dy.masked_fill_(x.abs() > 40, 0)), X),
    },
    "mutates-input": {
        "forward": case(ClampsItsInput),
        "backward": case(function(torch.exp, lambda dy, x: dy * x.exp_()), X),
        "callable": case(clobbers),
        "constant": case(
            function(lambda x, n: x * n.add_(1), lambda dy, x, n: (dy * n, None)), X, torch.tensor(1)
        ),
    },
    "ignores-grad": {
        "smooth": case(function(torch.sin, lambda dy, x: x.cos()), X),
        "surrogate": case(function(step, lambda dy, x: (x.abs() <= 1).to(x)), X),
        "one of two": case(function(lambda x, y: x + y * y, lambda dy, x, y: (dy, 2 * y)), X, Y),
    },
    "wrong-grad": {
        "factor": case(function(torch.square, lambda dy, x: dy * x), X),
        "sign": case(function(lambda x: 2 * x, lambda dy, x: -2 * dy), X),
        "frozen": case(MixesUpItsNeeds, X, Y),
        "order of dy": case(function(lambda x: 2 * x, lambda dy, x: 2 * dy if dy.stride(-1) < 2 else dy), X),
        "pole": case(function(torch.reciprocal, lambda dy, x: dy / (x * x)), X),
        "negative side": case(
            function(functional.elu, lambda dy, x: torch.where(x > 0, dy, dy * x.expm1())), X.abs()
        ),
        "beyond 20": case(function(functional.softplus, lambda dy, x: dy * x.sigmoid() * (x < 20)), X),
        "other gelu": case(function(functional.gelu, gelu_slope_by_tanh), X),
        "negative dy": case(function(torch.sin, lambda dy, x: dy.abs() * x.cos()), X),
        "only at 0": case(function(torch.clone, lambda dy, x: dy * (x != 0)), X),
        "stride 0": case(function(lambda x: 2 * x, reads_memory_in_order), X),
        "float32 inside": case(function(lambda x: x.float().sin(), lambda dy, x: 1.02 * dy * x.cos()), X),
        "softmax": case(
            function(lambda x: x.softmax(1), lambda dy, x: dy * x.softmax(1) * (1 - x.softmax(1))), X
        ),
        "transpose": case(
            function(torch.mm, lambda dy, a, b: (dy @ b.T, a @ dy)), randn(4, 4), randn(4, 4, seed=1)
        ),
        "cumsum": case(function(lambda x: x.cumsum(0), lambda dy, x: dy.sum(0).expand_as(x)), X),
        "mean for sum": case(function(torch.mul, lambda dy, x, s: (dy * s, (dy * x).mean(0))), X, randn(4)),
        "redrawn mask": case(RedrawsItsMask),
        "beside a step": case(several(lambda x: (step(x), x * x), lambda dy, x: dy[0] + dy[1] * x), X),
        "beside a step, in an op": case(
            gs.op(lambda x: (x > 0, x * x)).with_grad(lambda dy, x: dy[0] + dy[1] * x)
        ),
        "beside a step, in a function": case(
            lambda x: several(lambda x: (step(x), x * x), lambda dy, x: dy[0] + dy[1] * x).apply(x), X
        ),
        "beside a copy": case(several(lambda x: (2 * x, x.clone()), lambda dy, x: dy[0] + dy[1]), X),
        "one result beyond 20": case(
            several(lambda x: (2 * x, x.sin()), lambda dy, x: 2 * dy[0] * (x < 20) + dy[1] * x.cos()), X
        ),
        "state of a scan": case(neuron_with_a_rule(0.5)),
        "nested under a step": case(gs.op(lambda x: gs.ops.round_ste(4 * WRONG_TANH(x)))),
        "nested beside stop_gradient": case(gs.op(lambda x: WRONG_TANH(x) * gs.stop_gradient(x))),
        "under a step": case(lambda x: Round.apply(4 * function(torch.tanh, lambda dy, x: dy).apply(x)), X),
        "weights of 1": case(FORGETS_ITS_WEIGHT, X, torch.ones(4)),
        "bias of 0": case(function(torch.add, lambda dy, x, b: (2 * dy, dy.sum(0))), X, torch.zeros(4)),
        "one element": case(function(lambda x: x.softmax(-1), softmax_with_a_bad_corner), randn(40, 64)),
        "row for group": case(group_norm),
        "detach beside statistics": case(sound.Renormalised(uses_its_buffer=False), X),
        "in a dataclass": case(lambda one: one.x * one.x.detach(), make_dataclass("Batch", ["x"])(X)),
        "in a model": case(lambda x: function(torch.tanh, lambda dy, x: dy).apply(x @ Y.T.to(x)).sum(1), X),
    },
    "nonfinite-grad": {
        "overflow": case(function(step, logistic_slope), X),
        "other branch": case(lambda x: torch.where(x > 1, x.log(), x - 1), X),
        "at a kink": case(
            function(lambda x: (x - 1.7).abs(), lambda dy, x: dy * (x - 1.7) / (x - 1.7).abs()), X
        ),
        "norm": case(function(torch.norm, lambda dy, x: dy * x / x.norm()), X),
        "half only": case(function(torch.abs, lambda dy, x: dy * x**3 / (x.abs() ** 3 + 1e-30)), X),
    },
    "grad-count": {
        "too few": case(ForgetsTheSlope),
        "too many": case(function(torch.clone, lambda dy, x: (dy, dy)), X),
    },
    "missing-apply": {
        "class": case(CallsTheClass()),
        "instance": case(CallsAnInstance),
        "legacy": case(lambda x: Legacy()(x), X),
    },
    "shared-state": {
        "mask": case(KeepsItsMaskOnTheClass),
        "noise": case(KeepsItsNoiseOnTheClass),
        "number": case(KeepsItsSlopeOnTheClass),
        "in a model": case(lambda x: KeepsItsMaskOnTheClass.apply(x @ Y.T.to(x)).sum(1), X),
    },
    "crash": {
        "backward": case(ForgetsToUnpack),
        "shape": case(function(torch.sum, lambda dy, x: dy.expand(7)), X),
        "branch": case(misspelt_for_large_values, X),
        "no result": case(lambda x: None, X),
        "no result in inference": case(ReturnsOnlyInTraining),
        "frozen": case(ForgetsAFrozenInput, X, Y),
        "unused result": case(
            several(lambda x: (2 * x, -x), lambda dy, x: 2 * dy[0] - dy[1], fills=False), X
        ),
        "view of dy": case(function(torch.neg, lambda dy, x: -dy.view(-1).view_as(x)), X),
        "transposed example": case(function(lambda x: x.view(-1), lambda dy, x: dy.reshape(x.shape)), X.T),
        "sliced example": case(lambda x: x.view(-1), X[:, :2]),
        "legacy": case(Legacy),
        "legacy instance": case(Legacy(0.1), X),
    },
    "bypassed-rule": {
        "forward": case(CallsForward()),
        "method": case(HasABackwardMethod()),
        "static method": case(HasAStaticBackward()),
        "parameter": case(HidesItsWeight()),
    },
    "value-mismatch": {
        "zero": case(function(torch.sign, lambda dy, x: dy * (x.abs() <= 1)), X, against=gs.ops.sign_ste),
        "ties": case(function(lambda x: (x + 0.5).floor(), lambda dy, x: dy), X, against=Round),
        "large": case(lambda x: x + (step(x) - x).detach(), X, against=function(step, lambda dy, x: dy)),
        "axis": case(lambda x: x.softmax(0), X, against=nn.Softmax(1)),
        "shape": case(lambda x: x.sum(0), X, against=lambda x: x.sum(1)),
        "inference": case(OtherValueInInference),
        "layout": case(function(doubles_memory_in_order, lambda dy, x: 2 * dy), X),
        "no noise": case(lambda x: x + 0, X, against=lambda x: x + torch.rand_like(x) - 0.5),
        "one draw for all": case(lambda x: x + torch.rand(()).to(x) - 0.5, X, against=lambda x: x + 0),
        "rate with the same mean": case(nn.Dropout(0.5), X, against=nn.Dropout(0.4)),
        "rate": case(nn.Dropout(0.5), X, against=lambda x: 0.2 * functional.dropout(x, 0.1)),
    },
    "grad-mismatch": {
        "window": case(function(step, lambda dy, x: dy * (x.abs() < 1)), X, against=gs.ops.sign_ste),
        "odd edge": case(
            function(step, lambda dy, x: dy * (x < 0.737)),
            X,
            against=function(step, lambda dy, x: dy * (x <= 0.737)),
        ),
        "edge of one result": case(
            step_and_double(lambda x: x < 0.737), X, against=step_and_double(lambda x: x <= 0.737)
        ),
        "sign of dy": case(
            function(torch.maximum, lambda dy, x, b: (dy * (x >= b), None)), X, Y, against=gs.ops.lower_bound
        ),
    },
    "wrong-second-order": {
        "intermediate": case(SavesAnIntermediate),
        "detached": case(function(torch.sin, lambda dy, x: dy * x.detach().cos()), X),
    },
    "unreduced-grad": {"given": case(UNREDUCED, X, randn(4)), "found": case(UNREDUCED, X, Y)},
    "dtype-changed": {
        "float": case(function(lambda x: (x > 0).float(), lambda dy, x: dy), X),
        "constant": case(lambda x: x * torch.ones(1, dtype=torch.float64), X),
    },
    "leaks-memory": {"attribute": case(KeepsItsResult), "list": case(KeepsAList)},
    "zero-grad": {"round": case(torch.round), "cast": case(lambda x: (x > 0).to(x), X)},
    "nonfinite-value": {
        "zero scale": case(function(by_the_largest, lambda dy, x: dy), X),
        "zero row": case(lambda x: x / x.norm(dim=1, keepdim=True), X),
        "removable": case(lambda x: x.sin() / x, X),
        "overflow": case(function(lambda x: (1 + x.exp()).log(), lambda dy, x: dy * x.sigmoid()), X),
    },
    "opposes-value": {
        "mask": case(function(lambda x: torch.where(x > 0.5, x, 0), lambda dy, x: dy * (x <= 0.5)), X),
        "round": case(function(torch.round, lambda dy, x: -dy), X),
        "lobes": case(function(step, lambda dy, x: -sound.swish_sign(dy, x)), X),
        "one result": case(step_and_double(lambda x: -1), X),
        "in a scan": case(neuron(BACKWARDS_SPIKE)),
        "rows": case(function(sound.by_rows, lambda dy, x: -dy), X),
    },
    "late-parameter": {
        "new": case(MakesAParameter()),
        "replaced": case(ReplacesAParameter()),
        "layer": case(MakesALayer()),
    },
    "incomplete": {
        "wide": case(nn.Sequential(nn.Linear(4, 5000), nn.Tanh()), X),
        "table": case(nn.Sequential(nn.Embedding(3000, 8)), torch.tensor([1, 2])),
    },
    "surrogate": {
        "reversal": case(function(torch.clone, lambda dy, x: -dy), X),
        "flat": case(sound.Sign),
        "jumps": case(sound.Lsq),
        "bound": case(sound.LowerBound),
    },
    "unsupported": {
        "vmap": case(sound.Sign),
        "compile": case(lambda x: x * 2 if x.sum() > 1e9 else x * 3, X),
    },
}
