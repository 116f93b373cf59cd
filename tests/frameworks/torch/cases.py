"""One op of each kind, as a layer and in closed form. Every mode is tried on all five."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import gradsmith as gs

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 removed it")

WEIGHT = [0.125, 0.25, -0.5]
LOWER, UPPER = 0.25, 0.75


@dataclass(frozen=True)
class Case:
    name: str
    layer: Callable
    # (x, y) -> the right result. `y` is what came out, which is where a random op's draw shows.
    value: Callable
    # (x, y, dy) -> the gradient of x.
    gradient: Callable
    # x -> the second derivative.
    curvature: Callable = torch.zeros_like

    def check(self, x, y, dy=None, dx=None, **tolerances):
        x, y = x.detach(), y.detach()
        assert_close(y, self.value(x, y), **tolerances)
        if dy is not None:
            assert_close(dx, self.gradient(x, y, dy), **tolerances)

    def check_step(self, run, layer=None, x=None, **tolerances):
        """Runs forward and backward, and checks the result, the gradient, and that of `layer`'s weight."""
        x = (data() if x is None else x).requires_grad_()
        dy = upstream(x)
        if layer is not None:
            layer.zero_grad()
        y = run(x)
        y.backward(dy)
        self.check(x, y, dy, x.grad, **tolerances)
        if layer is not None and self is CHANNEL:
            assert_close(layer.weight.grad, weight_gradient(x, dy), **tolerances)


def data(batch=2, width=4):
    """In quarters, which every float dtype holds. The first values lie on the edges of the rules."""
    x = (torch.arange(batch * 3 * width) * 7 % 16 - 8) / 4
    x[x == 0] = 0.25
    x[:3] = torch.tensor([-1, 1, 0.5])
    return x.reshape(batch, 3, width)


def upstream(x):
    return ((torch.arange(x.numel()) * 3 % 7 - 3.5) / 2).reshape(x.shape).to(x.dtype)


def weight_gradient(x, dy):
    return (x.detach().clamp(max=0) * dy).sum((0, 2))


def _channel_slope(x):
    return torch.where(x > 0, 1, torch.tensor(WEIGHT, dtype=x.dtype)[:, None])


def _drawn_slope(x, y):
    drawn = (y / x)[x < 0]
    assert LOWER <= drawn.min() < drawn.max() <= UPPER
    return torch.where(x > 0, 1, y / x)


MASK = Case(
    "mask",
    lambda: gs.torch.Layer(gs.ops.sign_ste),
    lambda x, y: (x >= 0).to(x.dtype) * 2 - 1,
    lambda x, y, dy: dy * (x.abs() <= 1),
)
SMOOTH = Case(
    "smooth",
    lambda: gs.torch.Layer(gs.ops.rbf),
    lambda x, y: torch.exp(-x * x),
    lambda x, y, dy: -2 * x * torch.exp(-x * x) * dy,
    lambda x: (4 * x * x - 2) * torch.exp(-x * x),
)
NONLINEAR = Case(
    "nonlinear",
    lambda: gs.torch.Layer(gs.ops.lower_bound, bound=gs.Buffer([0.5])),
    lambda x, y: x.clamp(min=0.5),
    lambda x, y, dy: dy * ((x >= 0.5) | (dy < 0)),
)
CHANNEL = Case(
    "channel",
    lambda: gs.torch.Layer(gs.ops.prelu, weight=gs.Param(WEIGHT, axis=-2)),
    lambda x, y: x * _channel_slope(x),
    lambda x, y, dy: dy * _channel_slope(x),
)
RANDOM = Case(
    "random",
    lambda: gs.torch.Layer(gs.ops.rrelu, lower=LOWER, upper=UPPER),
    lambda x, y: x * _drawn_slope(x, y),
    lambda x, y, dy: dy * _drawn_slope(x, y),
)
CASES = (MASK, SMOOTH, NONLINEAR, CHANNEL, RANDOM)
LINEAR = (MASK, SMOOTH, CHANNEL, RANDOM)


def each(*cases):
    return pytest.mark.parametrize("case", cases or CASES, ids=lambda case: case.name)


class Together(torch.nn.Module):
    """The cases side by side, so that one graph serves them all. Row i of the input goes to case i."""

    def __init__(self, cases=CASES):
        super().__init__()
        self.cases = [case.name for case in cases]
        self.layers = torch.nn.ModuleDict({case.name: case.layer() for case in cases})

    def forward(self, x):
        return torch.stack([layer(x[i]) for i, layer in enumerate(self.layers.values())])

    def data(self, *shape):
        return torch.stack([data(*shape)] * len(self.cases))

    def check(self, x, y, dy=None, dx=None):
        for i, name in enumerate(self.cases):
            case = next(case for case in CASES if case.name == name)
            case.check(x[i], y[i], *(() if dy is None else (dy[i], dx[i])))

    def check_step(self, run, *shape, owner=None):
        """`owner` holds the weight that `run` uses, if that is not this module's own."""
        owner, x = owner or self, self.data(*shape).requires_grad_()
        dy, row = upstream(x), self.cases.index("channel")
        owner.zero_grad()
        y = run(x)
        y.backward(dy)
        self.check(x, y, dy, x.grad)
        (weight,) = owner.parameters()
        assert_close(weight.grad, weight_gradient(x[row], dy[row]))


@gs.op
def round_ste(x):
    return gs.round(x)


@round_ste.grad
def _(dy, x):
    return dy


@gs.op
def wave(x):
    """A value and a rule with nothing in common, so that no derivative of torch's own can pass for ours."""
    return gs.floor(x)


@wave.grad
def _(dy, x):
    return dy * gs.sin(x)
