"""What the faulty and the sound ops have in common."""

from typing import Any, NamedTuple

import torch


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
