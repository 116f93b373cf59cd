"""What the faulty and the sound ops have in common."""

from typing import Any, NamedTuple

import torch

import gradsmith as gs


class Case(NamedTuple):
    subject: Any
    examples: tuple = ()
    options: dict = {}  # noqa: RUF012


def case(subject, *examples, **options):
    return Case(subject, examples, options)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def function(value, rule):
    """A Function that saves its tensors. `rule` takes dy, then the arguments of `value`."""

    class Made(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.save_for_backward(*(arg if torch.is_tensor(arg) else None for arg in args))
            ctx.numbers = [None if torch.is_tensor(arg) else arg for arg in args]
            return value(*args)

        @staticmethod
        def backward(ctx, dy):
            saved = zip(ctx.saved_tensors, ctx.numbers, strict=True)
            return rule(dy, *(number if tensor is None else tensor for tensor, number in saved))

    return Made


def step(x):
    return torch.where(x >= 0, 1, -1).to(x.dtype)


def several(values, rule, fills=True):
    """A Function with several results. `rule` takes their dys as a tuple, then the arguments."""

    class Several(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.set_materialize_grads(fills)
            ctx.save_for_backward(*args)
            return values(*args)

        @staticmethod
        def backward(ctx, *dys):
            return rule(dys, *ctx.saved_tensors)

    return Several


def neuron(spike):
    @gs.scan
    def leaky(x, v=gs.State(0.0)):
        h = 0.9 * v + x
        fired = spike(h - 1)
        return fired, h * (1 - fired)

    return leaky


def neuron_with_a_rule(decay_in_rule):
    scan = gs.scan(lambda x, v=gs.State(0.0): (0.9 * v + x > 1, 0.9 * v + x))

    @scan.grad
    def _(dy, x, v):
        dh = dy[0] * gs.exp(-((0.9 * v + x - 1) ** 2)) + dy[1]
        return dh, dh * decay_in_rule

    return scan
