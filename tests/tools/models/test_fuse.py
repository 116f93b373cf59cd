import copy
import functools
import io
import pickletools
import zipfile
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from gradsmith.frameworks.torch.fused import launch
from gradsmith.tools.fuse import kernels, search, trials
from gradsmith.tools.fuse.forward import LAST_GAP
from tests.tools.check import sound
from tests.tools.check.corpus import randn

X = randn(6, 8)
SHIFT = 0.5


@pytest.fixture(autouse=True)
def _any_gain(monkeypatch):
    """Speed belongs to the benchmarks."""
    monkeypatch.setattr(search, "_LEAST_GAIN", 0)
    monkeypatch.setattr(trials, "_MOST_ROUNDS", 1)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(randn(8, seed=1)), 1e-3

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.squash, self.settings = nn.Tanh(), {"gain": 2.0}

    def forward(self, x):
        return self.squash(x + SHIFT) * x * (self.settings["gain"] if self.training else 1)


class Quantiser(nn.Module):
    def forward(self, x, step):
        scaled = x / step
        return (scaled + (scaled.round() - scaled).detach()) * step


class Calibrating(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantiser = Quantiser()
        self.register_buffer("largest", torch.ones(()))

    def forward(self, x):
        self.largest.lerp_(x.detach().abs().max(), 0.1)
        return self.quantiser(x, self.largest / 7)


def outcome(model, x=X):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], randn(*y.shape, seed=5).to(y.dtype))


def kernel_calls(model, twin, x=X):
    """Asserts that the two agree, and counts the fused modules that ran."""
    with patch.object(kernels.Fitted, "__call__", autospec=True, side_effect=kernels.Fitted.__call__) as spy:
        torch.testing.assert_close(outcome(model, x), outcome(twin, x), rtol=1e-4, atol=1e-5)
    return spy.call_count


def fused_and_twin():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Norm(), nn.Linear(8, 8), Gated())
    twin = copy.deepcopy(model)
    return model, twin, gs.fuse(model, X)


fused_once = functools.cache(fused_and_twin)


@pytest.fixture
def pair():
    """A fused model and an unfused twin. Deep copies share their kernels, so these are compiled once."""
    return copy.deepcopy(fused_once()[:2])


def test_the_largest_modules_are_fused_and_the_model_stays_itself():
    model, twin, report = fused_and_twin()
    assert report.names == ["1", "3"]
    assert kernel_calls(model, twin) == 2
    assert repr(model) == repr(twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert "It multiplies matrices" in str(report)
    with pytest.raises(gs.GradsmithError, match="changed the model in place"):
        report(None)
    report.undo()
    assert kernel_calls(model, twin) == 0
    assert [vars(one).keys() for one in model] == [vars(one).keys() for one in twin]


def test_it_runs_on_kernels():
    with patch.object(launch, "step", wraps=launch.step) as spy:
        assert gs.fuse(Gated(), X).names == [""]
    assert spy.called


def test_a_module_that_gains_too_little_is_left_alone(monkeypatch):
    monkeypatch.setattr(search, "_LEAST_GAIN", 1e9)
    report = gs.fuse(Gated(), X)
    assert report.names == []
    assert "gains too little" in str(report)


@pytest.mark.parametrize(
    ("change", "still_fused"),
    [
        (lambda model: setattr(model[1], "eps", 0.5), 1),
        (lambda model: model[3].settings.update(gain=3.0), 1),
        (lambda model: model.eval(), 1),
        (lambda model: setattr(model[3], "squash", nn.Sigmoid()), 1),
        (lambda model: model[3].squash.register_forward_hook(lambda module, args, y: y * 2), 1),
        (lambda model: model[3].register_forward_hook(lambda module, args, y: y * 2), 2),
        (lambda model: setattr(model[1], "weight", nn.Parameter(randn(8, seed=2))), 2),
        (lambda model: setattr(model[1], "note", "unread"), 2),
    ],
)
def test_a_change_is_followed(pair, change, still_fused):
    model, twin = pair
    change(model)
    change(twin)
    assert kernel_calls(model, twin) == still_fused


def test_other_shapes_and_dtypes_and_modes(pair):
    model, twin = pair
    assert kernel_calls(model, twin, randn(2, 3, 8)) == 2
    with torch.inference_mode():
        torch.testing.assert_close(model(X), twin(X))
    wrapped = nn.Module()
    wrapped.inner, wrapped.forward = model, lambda x: checkpoint(model, x, use_reentrant=False)
    assert kernel_calls(wrapped, twin, randn(9, 8)) == 4
    torch.testing.assert_close(torch.vmap(model)(X), twin(X))
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(X), twin(X))
    assert kernel_calls(model.double(), twin.double(), X.double()) == 2
    assert kernel_calls(model.bfloat16(), twin.bfloat16(), X.bfloat16()) == 0


def test_a_formula_that_follows_the_size_is_not_used_for_another():
    class Scaled(nn.Module):
        def forward(self, x):
            return x.tanh() / x.numel() ** 0.5

    model = Scaled()
    gs.fuse(model, X)
    assert (kernel_calls(model, Scaled()), kernel_calls(model, Scaled(), randn(7, 8))) == (1, 0)


def test_watch_sees_inside(pair):
    model, twin = pair
    with gs.watch(model) as run:
        model(X).sum().backward()
    assert "3.squash" in [call.name for call in run.calls]
    assert kernel_calls(model, twin) == 2


def test_a_changed_global_unfuses_with_a_warning(monkeypatch):
    model, twin, _ = fused_and_twin()
    for _ in range(2 * LAST_GAP):
        model(X)
    monkeypatch.setitem(globals(), "SHIFT", 0.5001)
    with pytest.warns(UserWarning, match="`3` no longer computes what was fused"):
        [model(X) for _ in range(LAST_GAP)]
    assert kernel_calls(model, twin) == 1


def test_copies_read_their_own_state_and_a_pickle_needs_no_gradsmith(pair):
    model, twin = pair
    copied = copy.deepcopy(model)
    for one in (copied, twin):
        one[1].weight.data.mul_(3)
    assert kernel_calls(copied, twin) == 2
    for shallow in (copy.copy(model[1]), model[1]._replicate_for_data_parallel()):
        assert "forward" not in vars(shallow)
    torch.save(copied, file := io.BytesIO())
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    assert not [name for _, name, _ in pickletools.genops(pickled) if "gradsmith" in str(name)]
    file.seek(0)
    assert kernel_calls(torch.load(file, weights_only=False), twin) == 0


def test_distributed_training(pair, tmp_path):
    model, twin = pair
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(6):
            for one in (wrapped, twin):
                one(X).sum().backward()
        with pytest.raises(gs.GradsmithError, match="before you wrap it"):
            gs.fuse(wrapped, X)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (model, twin)))
    assert kernel_calls(model, twin) == 2


def test_a_module_that_calibrates_is_left_alone_and_its_child_is_fused():
    model, twin, generator = Calibrating(), Calibrating(), torch.get_rng_state()
    report = gs.fuse(model, X)
    assert report.names == ["quantiser"]
    assert "updates its own state" in str(report)
    assert torch.equal(generator, torch.get_rng_state())
    assert [kernel_calls(model, twin, X * scale) for scale in (1, 2, 3)] == [1, 1, 1]


def test_a_second_derivative_is_right_or_raises():
    class Squared(nn.Module):
        def forward(self, x):
            return (x + (x.round() - x).detach()) ** 2

    def penalty(model):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    smooth, stepped = Gated(), Squared()
    assert gs.fuse(smooth, X).names == gs.fuse(stepped, X).names == [""]
    torch.testing.assert_close(penalty(smooth), penalty(Gated()), rtol=1e-4, atol=1e-4)
    with pytest.raises(gs.GradsmithError, match="second derivative of the fused"):
        penalty(stepped)
    torch.testing.assert_close(penalty(stepped), penalty(Squared()))


def test_a_nonlinear_rule_on_a_parameter_and_several_results():
    class Bounded(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(randn(6) * 0.2)

        def forward(self, x):
            y = x * sound.LowerBound.apply(self.scale, torch.tensor(0.11)).view(-1, 1)
            return y, y.tanh()

    class Product(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Bounded()

        def forward(self, x):
            return torch.mul(*self.inner(x)).cumsum(0)

    model = Product()
    assert gs.fuse(model, X).names == ["inner"]
    assert kernel_calls(model, Product()) == 1


def test_a_kernel_that_differs_is_not_used():
    class Outside(nn.Module):
        def forward(self, x):
            return x * 2 + float(np.from_dlpack(x.detach()).max())

    model = nn.Sequential(Outside(), nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8), nn.ReLU(inplace=True))
    report = gs.fuse(model, X)
    assert report.names == []
    assert [one.reason.split(" (")[0] for one in report._left if one.name in ("0", "4")] == [
        "has a value that the kernel does not give from the same seed",
        "modifies its input",
    ]


def test_bad_input_changes_nothing(pair):
    model, twin = pair
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        gs.fuse(model, randn(2, 3))
    assert kernel_calls(model, twin) == 2
    with pytest.raises(gs.GradsmithError, match="needs a torch Module"):
        gs.fuse(torch.tanh, X)
    with pytest.raises(gs.GradsmithError, match="lazy modules"):
        gs.fuse(nn.LazyLinear(2), X)
