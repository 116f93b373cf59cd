"""Hand-written torch ops with no fault, chosen to tempt a checker into a false alarm."""

import math

import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from tests.tools.check.corpus import case, function, neuron, neuron_with_a_rule, randn, several, step


class Sign(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return step(x)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx = dy.clone()
        dx[x.abs() > 1] = 0
        return dx


class LowerBound(Function):
    @staticmethod
    def forward(ctx, x, bound):
        ctx.save_for_backward(x, bound)
        return torch.max(x, bound)

    @staticmethod
    def backward(ctx, dy):
        x, bound = ctx.saved_tensors
        return ((x >= bound) | (dy < 0)) * dy, None


class Bounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bound", torch.tensor([0.11]))

    def forward(self, x):
        return LowerBound.apply(x, self.bound)


class Lsq(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return (x / scale).clamp(-4, 3).round() * scale

    @staticmethod
    def backward(ctx, dy):
        x, scale = ctx.saved_tensors
        v = x / scale
        inside = (v >= -4) & (v <= 3)
        dscale = 0.1 * dy * torch.where(inside, v.round() - v, v.clamp(-4, 3))
        return dy * inside, dscale.sum().view(1)


class Softmax(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.softmax(-1)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        return y * (dy - (dy * y).sum(-1, keepdim=True))


class Linear(Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return x.mm(weight.t()) + bias

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy.mm(weight), dy.t().mm(x), dy.sum(0)


class Dropout(Function):
    @staticmethod
    def forward(ctx, x, p):
        ctx.mask = (torch.rand_like(x) >= p).to(x) / (1 - p)
        return x * ctx.mask

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.mask, None


class Log(Function):
    @staticmethod
    def forward(ctx, x):
        if (x <= 0).any():
            raise ValueError("x must be positive")
        ctx.save_for_backward(x)
        return x.log()

    @staticmethod
    def backward(ctx, dy):
        return dy / ctx.saved_tensors[0]


class InPlaceRelu(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.clamp_(min=0))
        return x

    @staticmethod
    def backward(ctx, dy):
        return dy * (ctx.saved_tensors[0] > 0)


class Centred(Function):
    """A second result that has no gradient, and a third that is no float."""

    @staticmethod
    def forward(ctx, x):
        mean = x.mean(0)
        ctx.mark_non_differentiable(mean)
        return x - mean, mean, x.argmax(0)

    @staticmethod
    def backward(ctx, dy, *_):
        return dy - dy.mean(0)


class ThroughNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = torch.from_numpy(2 * x.detach().numpy())
        return x * x

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        return dy * ctx.slope


class Spike(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, alpha: float, mode="atan"):
        return (x >= 0).to(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.alpha, _ = inputs
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.alpha / 2 / (1 + (math.pi / 2 * ctx.alpha * ctx.saved_tensors[0]) ** 2), None, None


class Neuron(nn.Module):
    """It keeps a membrane potential, and counts its calls."""

    def __init__(self):
        super().__init__()
        self.potential, self.calls = 0.0, []

    def forward(self, x):
        self.calls.append(x.shape)
        self.potential = 0.5 * self.potential + x
        return Spike.apply(self.potential - 1, 2.0)


class SkipsWhatIsFrozen(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y if x.requires_grad else None, x if y.requires_grad else None)
        ctx.shapes = x.shape, y.shape
        return x * y

    @staticmethod
    def backward(ctx, dy):
        shapes = zip(ctx.saved_tensors, ctx.shapes, strict=True)
        return tuple(None if other is None else (dy * other).sum_to_size(shape) for other, shape in shapes)


STACK = []


class UsesAStack(Function):
    @staticmethod
    def forward(ctx, x):
        STACK.append(x > 0)
        return x.relu()

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        return dy * STACK.pop()


class HasAHelper(nn.Module):
    def __init__(self, spiking=True):
        super().__init__()
        self.spiking = spiking

    def forward(self, x):
        return Sign.apply(x) if self.spiking else x.tanh()

    @staticmethod
    def backward(dy, x):
        return dy * (x.abs() <= 1)


class HooksItsBackward(nn.Module):
    def forward(self, x):
        y = 2 * x
        if y.requires_grad:
            y.register_hook(self.backward)
        return y

    def backward(self, dy):
        self.largest = dy.max()


class SetsItsParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        self.scale = self.scale
        self.offset = nn.Parameter(torch.tensor(1.0), requires_grad=False)
        return x * self.scale + self.offset


class NotStatic(Function):
    def forward(self, x):
        return 2 * x

    def backward(self, dy):
        return 2 * dy


class SavesOddTensors(Function):
    @staticmethod
    def forward(ctx, x):
        packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        ctx.save_for_backward((x > 0).to(torch.float8_e4m3fn), packed, torch.empty(1, device="meta"))
        return x.relu()

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0].to(dy)


class Renormalised(nn.Module):
    """It keeps a moving average of its input. If it does not use that, its `detach` is a mistake."""

    def __init__(self, uses_its_buffer=True):
        super().__init__()
        self.uses_its_buffer = uses_its_buffer
        self.register_buffer("square", torch.ones(()))

    def forward(self, x):
        self.square = 0.9 * self.square + 0.1 * x.detach().square().mean()
        return x / self.square.sqrt() if self.uses_its_buffer else x * x.detach()


class Recompute(Function):
    """A checkpoint that returns the gradients of the parameters that it is given, and accumulates others."""

    @staticmethod
    def forward(ctx, block, x, *parameters):
        ctx.block, ctx.parameters = block, parameters
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.block(x)
        if not ctx.parameters:
            y.backward(dy)
            return None, x.grad
        sources = [x, *(one for one in ctx.parameters if one.requires_grad)]
        found = iter(torch.autograd.grad(y, sources, dy))
        return None, *(next(found) if one.requires_grad else None for one in (x, *ctx.parameters))


class Recomputed(nn.Module):
    def __init__(self, how, width=4):
        super().__init__()
        self.how, self.block = how, seeded(lambda: nn.Linear(width, width))

    def forward(self, x):
        if self.how == "torch":
            return checkpoint(self.block, x, use_reentrant=True)
        return Recompute.apply(self.block, x, *(self.block.parameters() if self.how == "passed" else ()))


def by_rows(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-3)
    return (7 * x / scale).round() * scale / 7


def swish_sign(dy, x):
    """Its slope has a negative lobe on each side."""
    bell = torch.sigmoid(5 * x) * torch.sigmoid(-5 * x)
    return dy * 10 * bell * (2 - 5 * x * torch.tanh(2.5 * x))


def clamp_rule(dy, x, low, high):
    parts = (dy * ((x >= low) & (x <= high)), dy * (x < low), dy * (x > high))
    return tuple(part.sum_to_size(one.shape) for part, one in zip(parts, (x, low, high), strict=True))


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


X, Y = randn(3, 4), randn(3, 4, seed=1)

SOUND = {
    "sign": case(Sign),
    "lower bound": case(LowerBound),
    "lower bound as a module": case(Bounded),
    "lsq": case(Lsq, X, torch.tensor([0.3])),
    "softmax": case(Softmax),
    "matmul": case(function(torch.mm, lambda dy, a, b: (dy @ b.T, a.T @ dy)), X, Y.T),
    "linear": case(Linear),
    "dropout": case(Dropout),
    "dropout against the built-in": case(Dropout, X, 0.3, against=functional.dropout),
    "log that refuses": case(Log),
    "log that gives NaN": case(function(torch.log, lambda dy, x: dy / x), X.abs()),
    "clamped log": case(function(lambda x: x.clamp(min=1e-6).log(), lambda dy, x: dy / x.clamp(min=1e-6)), X),
    "scaled by the largest": case(function(by_rows, lambda dy, x: dy), X),
    "x log x": case(lambda x: x * x.log(), X.abs()),
    "log of a size": case(lambda x: x.abs().log(), X),
    "swish sign": case(function(step, swish_sign), X),
    "falling steps": case(function(lambda x: -x.round(), lambda dy, x: -dy), X),
    "round in a window": case(function(torch.round, lambda dy, x: dy * (x.abs() <= 1)), X),
    "threshold": case(function(lambda x: torch.where(x > 0.5, x, 0), lambda dy, x: dy * (x > 0.5)), X),
    "spike that gates": case(lambda x: x * Spike.apply(x, 2.0), X),
    "sawtooth": case(function(lambda x: x - x.floor(), lambda dy, x: dy), X),
    "scaled gradient": case(lambda x: 0.1 * x + (0.9 * x).detach(), X),
    "reversal in a model": case(lambda x: function(torch.clone, lambda dy, x: -dy).apply(x.tanh()).sum(1), X),
    "noisy gradient": case(function(step, lambda dy, x: dy * torch.rand_like(dy)), X),
    "skips what is frozen": case(SkipsWhatIsFrozen, X, Y),
    "takes a gradient itself": case(lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0], X),
    "view in forward": case(lambda x: x.view(-1) * 2, X),
    "needs its transposed example": case(lambda x: x.T.view(-1) * 2, X.T),
    "expanded example": case(Softmax, X[0].expand(3, 4)),
    "in place on a slice": case(InPlaceRelu, X[:, ::2]),
    "stack": case(UsesAStack),
    "static helper": case(HasAHelper()),
    "unused static helper": case(HasAHelper(spiking=False)),
    "backward as a hook": case(HooksItsBackward()),
    "sets its parameter": case(SetsItsParameter()),
    "methods that are not static": case(NotStatic),
    "saves float8": case(SavesOddTensors),
    "float8 result": case(function(lambda x: x.to(torch.float8_e5m2), lambda dy, x: dy.to(x)), X),
    "complex result": case(torch.fft.rfft, X),
    "same noise": case(
        lambda x: x + 0.5 - torch.rand_like(x), X, against=lambda x: x + torch.rand_like(x) - 0.5
    ),
    "spikes only": case(
        function(lambda x: (x != 0).to(x).argmax(0) + x.sum(0), lambda dy, x: -dy * x), (X > 0).float()
    ),
    "sqrt": case(function(torch.sqrt, lambda dy, x: dy / (2 * x.sqrt())), X.abs()),
    "reciprocal": case(function(torch.reciprocal, lambda dy, x: -dy / (x * x)), X),
    "tan": case(torch.tan),
    "acos": case(torch.acos),
    "exp": case(function(torch.exp, lambda dy, x: dy * x.exp()), X),
    "declared in place": case(InPlaceRelu),
    "built-in in place": case(seeded(lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2))), X),
    "several results": case(Centred),
    "once differentiable": case(ThroughNumpy),
    "setup_context": case(Spike, kwargs={"mode": "other"}),
    "state": case(Neuron()),
    "learned bounds": case(function(torch.clamp, clamp_rule), X, Y - 1, Y + 1),
    "cancels": case(function(lambda x: 1 - x.cos(), lambda dy, x: dy * x.sin()), X),
    "float32 inside": case(lambda x: (1 - x.float().cos()).to(x) + x, X),
    "oscillates": case(lambda x: x + torch.sin(200 * x) / 200, X),
    "steep": case(lambda x: torch.sigmoid(1e4 * x), X),
    "tiny": case(lambda x: 1e-12 * x.sin(), X),
    "huge": case(lambda x: 1e7 + x.tanh(), X),
    "gelu": case(nn.GELU("tanh"), against=lambda x: gs.ops.gelu(x, approximate="tanh")),
    "detach trick": case(lambda x: x + (x.round() - x).detach(), X),
    "half trick": case(function(lambda x: x.half().to(x), lambda dy, x: dy), X),
    "max": case(lambda x: x.amax(1), X),
    "sort": case(lambda x: x.sort(1), X),
    "selection": case(lambda x: x[x > -0.2] * 2, X),
    "labels": case(functional.cross_entropy, X, torch.tensor([0, 3, 1])),
    "list and dict": case(lambda pair: {"sum": pair[0] + pair[1], "rest": [pair[0].exp()]}, [X, Y]),
    "only one wanted": case(
        function(torch.mul, lambda dy, x, y: (dy * y, dy)), X.clone().requires_grad_(), Y
    ),
    "checkpoint": case(lambda x: checkpoint(Softmax.apply, x, use_reentrant=False), X),
    **{
        f"reentrant checkpoint, {how}": case(Recomputed(how), X) for how in ("torch", "passed", "accumulated")
    },
    "spectral norm": case(seeded(lambda: nn.utils.spectral_norm(nn.Linear(4, 3))), X),
    "moving average": case(Renormalised(), X),
    "step beside a square": case(several(lambda x: (step(x), x * x), lambda dy, x: dy[0] + 2 * dy[1] * x), X),
    "scale with no gradient": case(several(lambda x: (by_rows(x), x.abs().amax(-1)), lambda dy, x: dy[0]), X),
    "step behind a closed gate": case(
        lambda x, gate: x + gate * (x + (x.round() - x).detach()), X, torch.zeros(4)
    ),
    "one result with a domain": case(
        several(lambda x: (2 * x, x.log()), lambda dy, x: 2 * dy[0] + dy[1] / x), X
    ),
    "loss that detaches": case(lambda x: (Sign.apply(x), (x - 0.5 * x.detach()).square()), X),
    "scan with a rule": case(neuron_with_a_rule(0.9)),
    "scan with its state": case(
        neuron(gs.ops.spike_atan), X.numpy(), kwargs={"v": Y[0].numpy(), "return_state": True}
    ),
    "gs.surrogate": case(gs.op(lambda x: gs.surrogate(gs.tanh(x), x))),
    "gs.stop_gradient": case(gs.op(lambda x: x / gs.stop_gradient(1 + gs.amax(abs(x))))),
    "nested scaled gradient": case(gs.op(lambda x: gs.tanh(gs.ops.scale_grad(x, factor=0.5)))),
    "layer that widens": case(gs.torch.Layer(gs.op(lambda x: gs.surrogate(gs.tanh(x), x), widen=True)), X),
    "prelu": case(nn.PReLU(4)),
    "embedding": case(seeded(lambda: nn.Embedding(5, 3, sparse=True)), torch.tensor([0, 2, 2])),
    "batch norm": case(seeded(lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()))),
    "layer norm": case(nn.LayerNorm(4)),
    "lstm": case(seeded(lambda: nn.LSTM(4, 3)), X),
    "bound after a layer": case(seeded(lambda: nn.Sequential(nn.Linear(4, 4), Bounded()))),
    "bound between layers": case(seeded(lambda: nn.Sequential(nn.Linear(4, 4), Bounded(), nn.Linear(4, 2)))),
    "our layer": case(gs.torch.Layer(gs.ops.prelu, weight=gs.Param(0.25, shape=4, axis=1))),
    "float64": case(Softmax, X.double(), against=nn.Softmax(-1)),
    "float16": case(Sign, X.half(), against=gs.ops.sign_ste),
    "bfloat16": case(nn.SiLU(), X.bfloat16(), against=gs.ops.silu),
    "one number": case(Sign, torch.tensor(0.3)),
    "empty": case(lambda x, y: x.sum() + y, torch.zeros(0), Y),
    "state as an input of the reference": case(Bounded(), against=gs.ops.lower_bound),
}
