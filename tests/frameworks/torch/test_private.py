"""With a private API of torch missing or changed, ops still give right answers, on the portable path."""

import functools
import importlib
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import gradsmith as gs
from gradsmith.frameworks.torch import private
from gradsmith.kernels.cpu import target
from tests.frameworks.torch.cases import Together, data
from tests.frameworks.torch.nodes import both_ways

APIS = re.findall(r'_find\(\s*"([\w.]+)"', Path(private.__file__).read_text())
GONE = object()


def other_signature(*, required):
    pass


CHANGES = [
    *((api, GONE) for api in APIS),
    *((api, other_signature) for api in APIS if not re.search(r"DispatchKey\.|TransformType", api)),
    ("_C._dynamo.guards.TensorGuards", lambda *_, **__: types.SimpleNamespace(check=lambda *_: True)),
    ("_C._dynamo.guards._empty_strided_cpu", lambda shape, _, dtype: torch.empty(shape, dtype=dtype)),
    ("_C._dispatch_tls_local_include_set", lambda: types.SimpleNamespace(raw_repr=lambda: 0)),
    ("_C._functorch.is_legacy_batchedtensor", lambda tensor: False),
]


def change(patch, api, replacement):
    *path, name = api.split(".")
    owner = functools.reduce(getattr, path, torch)
    patch.delattr(owner, name) if replacement is GONE else patch.setattr(owner, name, replacement)


@pytest.fixture
def reload_with(monkeypatch):
    before = dict(vars(private))

    def reload(api, replacement):
        # torch itself needs them all, so one is changed only while we look for it.
        with monkeypatch.context() as patch:
            change(patch, api, replacement)
            importlib.reload(private)

    yield reload
    vars(private).update(before)


def test_this_torch_has_them_all():
    assert len(APIS) > 10
    assert private.MISSING == []


@pytest.mark.parametrize(("api", "replacement"), CHANGES)
@both_ways
def test_missing_or_changed(api, replacement, reload_with, monkeypatch):
    reload_with(api, replacement)
    monkeypatch.setattr(target, "load", None)
    model = Together()
    model.check_step(model)
    assert re.search(rf"portable, because .*`torch.{api}`", gs.ops.rbf.explain(data()))


@pytest.mark.parametrize("mode", [torch.vmap, functools.partial(make_fx, tracing_mode="fake")])
def test_the_trials_pass_inside_a_transform(mode, reload_with):
    mode(lambda x: reload_with("__version__", torch.__version__) or x + 1)(torch.ones(2))
    assert private.MISSING == []
    assert private.is_plain_mode()


def second_derivatives_of_a_batch():
    x, cube = torch.tensor([1.0, 2.0], requires_grad=True), gs.op(lambda x: x**3)
    (slopes,) = torch.autograd.grad(cube(x), x, torch.eye(2), is_grads_batched=True, create_graph=True)
    return torch.autograd.grad(slopes.sum() + x.sum(), x)[0].tolist()


def test_a_batched_gradient_is_recognised_without_its_test(reload_with):
    reload_with("_C._functorch.is_legacy_batchedtensor", GONE)
    assert second_derivatives_of_a_batch() == [7, 13]


@pytest.mark.parametrize("api", ["_add_batch_dim", "_remove_batch_dim"])
def test_a_batched_gradient_that_cannot_be_unwrapped_is_refused(api, reload_with):
    reload_with(api, GONE)
    with pytest.raises(gs.GradsmithError, match=f"needs `torch.{api}`, which is missing or has changed"):
        second_derivatives_of_a_batch()


@pytest.mark.parametrize(("version", "is_direct"), [("2.13.0+cpu", True), ("3.0.0a0+git1234", False)])
def test_a_later_release_keeps_the_wrappers_of_a_function(version, is_direct, monkeypatch):
    class Function(torch.autograd.Function):
        pass

    monkeypatch.setattr(torch, "__version__", version)
    private.direct_apply(Function)
    assert (Function._backward_cls.apply is Function.backward) == is_direct


TOOLS = {
    "models": lambda: gs.record(torch.nn.ReLU(), data()),
    "watching": lambda: gs.watch(torch.nn.ReLU()).__enter__(),
    "checking": lambda: gs.check(torch.nn.ReLU()),
    "lifting": lambda: gs.lift(torch.nn.ReLU()),
}


@pytest.mark.parametrize(
    ("adapter", "api", "replacement"),
    [
        ("models", "_C._current_graph_task_id", GONE),
        ("watching", "_C._autograd._top_saved_tensors_default_hooks", other_signature),
        ("watching", "_C._autograd._get_sequence_nr", lambda: 1000),
        ("checking", "_C._set_deterministic_algorithms", GONE),
        ("lifting", "_decomp.decomposition_table", GONE),
    ],
)
def test_a_tool_refuses_to_start(adapter, api, replacement, monkeypatch):
    package = importlib.import_module("gradsmith.frameworks.torch.tools")
    names = {adapter, "replaying", "recording"}
    for name in names:
        importlib.import_module(f"{package.__name__}.{name}")
    for name in names:
        monkeypatch.delitem(sys.modules, f"{package.__name__}.{name}")
        monkeypatch.delattr(package, name)
    # It is the tracer that imports the decompositions.
    monkeypatch.delitem(sys.modules, f"{package.__name__}.traces.tracer", raising=False)
    change(monkeypatch, api, replacement)
    with pytest.raises(gs.GradsmithError, match=rf"needs `torch.{api.split('.')[0]}.*\nUpdate gradsmith"):
        TOOLS[adapter]()
