"""A call like an earlier one skips the checks, and still gives what the checks would."""

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.frameworks.torch import backend
from gradsmith.frameworks.torch.eager import calls, route
from gradsmith.language.signature import Signature
from tests.frameworks.torch.nodes import both_ways


@gs.op
def affine(x, weight=2.0, *, shift=0.5, mode=1, power=1):
    return (-1 if mode is True else 3 if mode == "thrice" else 1) * weight * x**power + shift


@gs.scan
def running_sum(x, total=gs.State(0.0)):
    return total + x, total + x


@gs.op
def centred(x):
    return x - gs.mean(x)


def forbid_the_long_way(patch):
    def forbidden(*args):
        pytest.fail("a call took the long way")

    patch.setattr(Signature, "bind", forbidden)
    patch.setattr(type(backend.ENTRY), "check", forbidden)
    for module in (calls, route):
        patch.setattr(module, "layout_key", forbidden)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: affine(x, shift=0.25),
        lambda x: affine(weight=3, x=x, mode="thrice", shift=2),
        gs.torch.Layer(affine, shift=1.5),
        gs.torch.Layer(affine, weight=gs.Param(1.5, shape=6, axis=0)),
        running_sum,
        lambda x: running_sum(x, axis=1),
        centred,
    ],
)
@both_ways
def test_a_repeated_call_takes_the_short_way_in_either_of_two_layouts(function, monkeypatch):
    def steps():
        ys = [function(x) for x in layouts]
        pairs = [(x, y, dy.detach()) for x, y in zip(layouts, ys, strict=True) for dy in layouts]
        return ys, [torch.autograd.grad(y, x, dy, retain_graph=True) for x, y, dy in pairs]

    layouts = [torch.randn(6, 6).requires_grad_(), torch.randn(6, 6).T.requires_grad_()]
    first = steps()
    forbid_the_long_way(monkeypatch)
    torch.testing.assert_close(steps(), first, rtol=0, atol=0)


@both_ways
def test_calls_that_are_written_alike_keep_their_own_values():
    x, shift = torch.tensor(2.0), np.array(1.0)
    for _ in range(2):
        assert [affine(x, mode=mode).item() for mode in (1, True, "thrice", "", 0)] == [
            4.5,
            -3.5,
            12.5,
            4.5,
            4.5,
        ]
        assert [affine(x, power=power).item() for power in (1, 2, 3.0)] == [4.5, 8.5, 16.5]
        assert [affine(x, shift=one).item() for one in (1, 2.0, torch.tensor(3.0))] == [5, 6, 7]
        assert affine(x, weight=3.0, shift=1.0) == affine(x, shift=1.0, weight=3.0) == 7
        assert affine(x, 3.0, shift=1.0) == 7
        shift += 1
        assert affine(x, shift=shift) == 4 + shift
        with pytest.raises(gs.GradsmithError, match="must be a scalar"):
            affine(x, shift=torch.ones(2))


@both_ways
def test_a_scan_and_its_step_do_not_share_routes():
    x = torch.ones(3, 2)
    for _ in range(2):
        assert running_sum(x)[:, 0].tolist() == [1, 2, 3]
        assert running_sum.step(x)[0][:, 0].tolist() == [1, 1, 1]
        assert running_sum(x.T, total=torch.tensor([1.0, 2]), axis=1).tolist() == [[2, 3, 4], [3, 4, 5]]
        assert running_sum(x, return_state=True)[1].tolist() == [3, 3]


def test_a_number_that_is_lost_warns_after_one_that_is_not(node):
    scaled, x = gs.op(lambda x, scale: x * scale), torch.ones(2, dtype=torch.float16)
    for scale in (0.5, 0.0):
        scaled(x, scale)
    with pytest.warns(UserWarning, match="rounds to 0 in float16"):
        scaled(x, 1e-9)
    # It is Python that warns.
    node.by_python -= 1
