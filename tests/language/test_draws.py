"""Which of forward's draws a rule gets."""

import numpy as np
import pytest
import torch

import gradsmith as gs

noisy = gs.op(lambda x: x * gs.uniform())
outer = gs.op(lambda x: 2 * noisy(x))
ONES = np.ones(16)


def gradients(function, rule):
    inputs = [torch.ones(16, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    y = gs.op(function).with_grad(rule)(*inputs)
    return y.detach().numpy(), *(one.numpy() for one in torch.autograd.grad(y.sum(), inputs))


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        # By the arguments, in any order.
        (lambda a, b: noisy(a) + noisy(b), lambda dy, a, b: (*noisy.vjp(dy, b), *noisy.vjp(dy, a))[::-1]),
        # In order.
        (lambda a, b: noisy(a) + noisy(b), lambda dy, a, b: (noisy(dy), noisy(dy))),
        (lambda a, b: noisy(a) + noisy(b), lambda dy, a, b: (gs.uniform(), gs.uniform())),
        # Through another op, on either side.
        (lambda a, b: b * gs.uniform() + outer(a), lambda dy, a, b: (2 * noisy(a), gs.uniform())),
        (lambda a, b: noisy(a) + b * gs.uniform(), lambda dy, a, b: (outer(a) - noisy(a), gs.uniform())),
    ],
)
def test_each_draw_finds_its_own(function, rule):
    y, da, db = gradients(function, rule)
    np.testing.assert_allclose(da + db, y)
    assert (da != db).all()


def test_the_arguments_decide_which_call_is_meant():
    y, da, _ = gradients(lambda a, b: 0 * noisy(b) + noisy(a + 0), lambda dy, a, b: (noisy(a + 0), dy))
    np.testing.assert_allclose(da, y)


@pytest.mark.parametrize(
    ("function", "rule", "message"),
    [
        (lambda x: noisy(x) + noisy(x), lambda dy, x: noisy.vjp(dy, x), "calls 2 times"),
        (lambda x: noisy(noisy(x)), lambda dy, x: noisy(dy), "calls 2 times"),
        (lambda x: noisy(x) + gs.uniform(), lambda dy, x: dy * gs.uniform(), "own or that of the nested"),
    ],
)
def test_an_ambiguous_draw_is_refused(function, rule, message):
    with pytest.raises(gs.GradsmithError, match=rf"(?s)The rule of .*{message}.*pass it on as an input"):
        gs.op(function).with_grad(rule)(ONES)
