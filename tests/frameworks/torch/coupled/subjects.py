"""Each op of `tests.frameworks.coupled` beside the same function in torch's own operators."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from tests.frameworks.coupled import paired, reduced, scanned


def leaky_in_torch(x, w, v=0.5):
    w, results = w.expand(torch.broadcast_shapes(x.shape, w.shape)), []
    for time in range(x.shape[1]):
        h = w[:, time] * v + x[:, time]
        results.append(h.tanh())
        v = h.sin()
    return torch.stack(results, 1), v


def normed_in_torch(x, w):
    pairs = torch.cat([pair.sum(-1, keepdim=True).expand_as(pair) for pair in x.split(2, -1)], -1)
    return x * w / ((x * x).mean(-1, keepdim=True) + 0.5).sqrt() + x.amax(0, keepdim=True) * pairs


class Subject(NamedTuple):
    """`ours` and `theirs` map `x` and `w` to a tuple."""

    name: str
    ours: Callable
    theirs: Callable


SCAN = Subject("scan", scanned, leaky_in_torch)
REDUCTION = Subject("reduction", reduced, lambda x, w: (normed_in_torch(x, w),))
PAIR = Subject("pair", paired, lambda x, w: (x * w.cos(), x.exp() * w.sin()))
SUBJECTS = (SCAN, REDUCTION, PAIR)


def each(*subjects):
    return pytest.mark.parametrize("subject", subjects or SUBJECTS, ids=lambda subject: subject.name)


def inputs(*shape, dtype=torch.float64):
    shape, generator = shape or (2, 4, 5), torch.Generator().manual_seed(0)
    tensors = (torch.randn(own, generator=generator, dtype=torch.float64) for own in (shape, shape[-1:]))
    return tuple(tensor.to(dtype).requires_grad_() for tensor in tensors)


def loss_of(function):
    def loss(*tensors):
        return sum((result * result).sum() for result in function(*tensors))

    return loss


def step(function, *tensors):
    """The results, and the gradients of the sum of their squares."""
    results = function(*tensors)
    return (*results, *torch.autograd.grad(loss_of(lambda: results)(), tensors))


def assert_same_under(transform, subject, *tensors):
    tensors = tensors or inputs()
    assert_close(transform(subject.ours)(*tensors), transform(subject.theirs)(*tensors))
