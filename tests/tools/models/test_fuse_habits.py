"""`gs.fuse` on modules with unusual habits. Each is followed or left alone, and none goes stale."""

import copy
import pickle
import random
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.tools.fuse.forward import FIRST_GAP, LAST_GAP
from tests.tools.check.corpus import function
from tests.tools.models.test_fuse import X, _any_gain, kernel_calls  # noqa: F401

GLOBALS = {"gain": 1.0, "losses": []}
Amplified = function(torch.clone, lambda dy, x: dy * GLOBALS["gain"])


def module(forward, **attributes):
    """An instance of a new class. Tensors become its buffers."""
    made = type("Made", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        (made.register_buffer if type(value) is torch.Tensor else made.__setattr__)(name, value)
    return made


@dataclass(slots=True)
class Config:
    gain: float = 1.5


class Schedule:
    def __init__(self):
        self.gain = 1.5

    def __call__(self):
        return self.gain


@pytest.mark.parametrize(
    ("held", "read", "change"),
    [
        ({1}, len, lambda one: one.held.add(2)),
        (deque([2.0]), sum, lambda one: one.held.append(1.0)),
        (Config(), lambda held: held.gain, lambda one: setattr(one.held, "gain", 2.0)),
        (Schedule(), lambda held: held(), lambda one: setattr(one.held, "gain", 2.0)),
        (Schedule().__call__, lambda held: held(), lambda one: setattr(one.held.__self__, "gain", 2.0)),
        (2.0, float, lambda one: setattr(one, "__class__", nn.Tanh)),
    ],
    ids=["set", "deque", "slots", "callable", "method", "class"],
)
@pytest.mark.parametrize("in_class", [False, True])
def test_a_change_inside_an_attribute_is_seen_at_once(held, read, change, in_class):
    model = module(lambda self, x: x.tanh() * read(self.held))
    twin = copy.deepcopy(model)
    for one in (model, twin):
        (type(one) if in_class else one).held = copy.deepcopy(held)
    gs.fuse(model, X)
    assert kernel_calls(model, twin) == 1
    change(model)
    change(twin)
    assert kernel_calls(model, twin) == 0


def logged(self, x):
    self.held.append(1)
    return x.tanh() * 2


def with_extra_loss(self, x):
    GLOBALS["losses"].append(y := x.tanh() * 2)
    return y


def hooked(hook, on_input=False):
    def forward(self, x):
        y = x.tanh() * 2
        if y.requires_grad:
            (x if on_input else y).register_hook(lambda dy: hook(self, dy))
        return y

    return forward


def scaled_by(read):
    return lambda self, x: x.tanh() * read(self.held, x)


@pytest.mark.parametrize(
    ("forward", "held", "words"),
    [
        (logged, deque(), "updates its own state"),
        (logged, [0] * 300, "updates its own state"),
        (with_extra_loss, None, "keeps a tensor after it returns"),
        (hooked(lambda self, dy: setattr(self, "held", dy.dim())), None, "own state in backward"),
        (hooked(lambda self, dy: dy * self.held.data.add_(1)), torch.ones(()), "updates its own state"),
        (hooked(lambda self, dy: -dy, on_input=True), None, "puts a hook on its input"),
        (scaled_by(lambda held, x: held.tolist()), torch.ones(()), "outside torch (`tolist`)"),
        (scaled_by(lambda held, x: float(np.asarray(held))), torch.ones(()), "outside torch (`__array__`)"),
        (scaled_by(lambda held, x: {8: 2}.get(held.item(), 3)), torch.tensor(4), "looks a scalar up"),
        (scaled_by(lambda held, x: 2 + x[x > 100].shape[0]), None, "counts the elements"),
        (scaled_by(lambda held, x: random.random() > 0.001), None, "draws from `random`"),
        (scaled_by(lambda held, x: held.random() > 0.001), random.Random(0), "holds a `Random` in `held`"),
        (scaled_by(lambda held, x: float(held[0])), np.ones(1), "holds a `ndarray`"),
        (scaled_by(lambda held, x: held[0]), (torch.ones(()),), "holds a `Tensor` in `held.0`"),
        (scaled_by(lambda held, x: held[0].p), [nn.Dropout()], "a module that is not its child"),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_what_a_kernel_would_not_do_is_left_alone(forward, held, words):
    model, before = module(forward, held=held), repr(held)
    report = gs.fuse(model, X.clone().requires_grad_())
    assert report.names == []
    assert words in report._left[0].reason
    assert repr(model.held) == before or isinstance(held, random.Random)


def test_a_module_whose_input_is_later_overwritten_is_left_alone():
    def residual(self, x):
        x = x * 1
        x += self.inner(x)
        return x.cumsum(0)

    model = module(residual, inner=module(lambda self, x: (x * 2).tanh()))
    twin = copy.deepcopy(model)
    assert "later overwritten" in gs.fuse(model, X.clone().requires_grad_())._left[1].reason
    assert kernel_calls(model, twin) == 0


def test_backward_uses_the_scale_that_forward_did():
    def observed(self, x):
        y = self.inner(x)
        self.inner.scale.data.mul_(2)
        return y

    model = module(
        observed, inner=module(lambda self, x: (x * self.scale.exp()).tanh(), scale=torch.ones(()))
    )
    twin = copy.deepcopy(model)
    assert gs.fuse(model, X).names == ["inner"]
    assert kernel_calls(model, twin) == 1


def test_zeros_do_not_hide_a_second_derivative_that_differs():
    model = module(
        lambda self, x: x.tanh() + self.gain * x * x * x.detach(), gain=nn.Parameter(torch.zeros(()))
    )
    assert gs.fuse(model, X * 0).names == [""]
    x = X.clone().requires_grad_()
    with pytest.raises(gs.GradsmithError, match="second derivative of the fused"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("first", [True, False])
def test_a_global_is_noticed_where_kinds_of_call_take_turns(first, monkeypatch):
    model = module(lambda self, x: Amplified.apply(x).tanh() * 2)
    twin, x = copy.deepcopy(model), X.clone().requires_grad_()
    gs.fuse(model, X)
    # Other libraries wrap a forward so.
    fused = model.forward
    model.forward = lambda x: fused(x)

    def run():
        for records in (first, not first) * LAST_GAP:
            with torch.set_grad_enabled(records):
                model(x)

    run()
    monkeypatch.setitem(GLOBALS, "gain", 2.0)
    with pytest.warns(UserWarning, match="no longer computes what was fused"):
        run()
    assert kernel_calls(model, twin) == 0
    with pytest.raises(gs.GradsmithError, match="cannot be pickled"):
        pickle.dumps(fused)


def test_a_profiler_or_anomaly_detection_unfuses_nothing():
    model = module(lambda self, x: Amplified.apply(x).tanh() * 2)
    twin = copy.deepcopy(model)
    gs.fuse(model, X)
    with torch.autograd.profiler.profile(record_shapes=True), torch.autograd.set_detect_anomaly(True):
        assert [kernel_calls(model, twin) for _ in range(2 * FIRST_GAP)] == [1] * 2 * FIRST_GAP


def test_a_parametrised_module_survives_a_deep_copy():
    model = module(lambda self, x: x.tanh() * self.gain, gain=nn.Parameter(torch.ones(8)))
    nn.utils.parametrize.register_parametrization(model, "gain", nn.Softplus())
    twin = copy.deepcopy(model)
    assert gs.fuse(model, X).names == [""]
    copied = copy.deepcopy(model)
    model.parametrizations.gain.original.data.mul_(3)
    assert kernel_calls(copied, twin) == 1


class Squashed(nn.Module):
    def forward(self, x):
        return x.tanh() * 2


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_exporting_sees_the_own_code_and_scripting_says_to_undo():
    model = Squashed()
    assert gs.fuse(model, X).names == [""]
    assert kernel_calls(torch.export.export(model, (X,)).module(), Squashed()) == 0
    if hasattr(torch.jit, "script"):  # torch 2.16 removed it.
        with pytest.raises(gs.GradsmithError, match=r"`undo\(\)`"):
            torch.jit.script(model)
