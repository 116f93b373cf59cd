"""`gs.torch.Layer` keeps the contract of `nn.Module`. It has to match `nn.PReLU` with two buffers."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import gradsmith as gs
from tests.frameworks.torch.cases import CHANNEL, SMOOTH, WEIGHT, Together, data, each, upstream
from tests.frameworks.torch.nodes import both_ways

pytestmark = both_ways


@gs.op
def padded_prelu(x, weight, kept, dropped):
    return gs.ops.prelu(x, weight) + kept * dropped


def ours():
    return gs.torch.Layer(
        padded_prelu,
        weight=gs.Param(WEIGHT, axis=1),
        kept=gs.Buffer(0),
        dropped=gs.Buffer([1], persistent=False),
    )


def built_in():
    layer = nn.PReLU(3)
    layer.weight.data = torch.tensor(WEIGHT)
    layer.register_buffer("kept", torch.tensor(0.0))
    layer.register_buffer("dropped", torch.ones(1), persistent=False)
    return layer


def observed(parent):
    """All that the contract lets a user see, with one step of training."""
    tensors = {**dict(parent.named_parameters()), **dict(parent.named_buffers())}
    seen = {
        "tensors": [
            (name, type(t), t.dtype, t.device, t.requires_grad, t.is_shared(), t.grad is None)
            for name, t in tensors.items()
        ],
        "state": list(parent.state_dict()),
        "modules": [(name, module.training) for name, module in parent.named_modules()],
        "children": [name for name, _ in parent[0].named_children()],
        "counts": [len(list(f())) for f in (parent.parameters, parent.buffers, parent.children)],
    }
    weight = parent[0].weight
    x = data().to(weight.device, weight.dtype).requires_grad_()
    y = parent(x)
    y.backward(upstream(x).to(x.device))
    return seen, [y, x.grad, *tensors.values(), *(t.grad for t in parent.parameters())]


def _zero_grad(parent, **arguments):
    parent(data()).sum().backward()
    parent.zero_grad(**arguments)


def _load(parent, **arguments):
    state = {name: value * 2 for name, value in parent.state_dict().items()}
    parent.load_state_dict(state, **arguments)


ACTIONS = {
    "nothing": lambda parent: None,
    "register_buffer": lambda parent: parent[0].register_buffer("more", torch.ones(2)),
    "non-persistent": lambda parent: parent[0].register_buffer("more", torch.ones(2), persistent=False),
    "register_parameter": lambda parent: parent[0].register_parameter("more", nn.Parameter(torch.ones(2))),
    "assign": lambda parent: setattr(parent[0], "weight", nn.Parameter(torch.ones(3))),
    "add_module": lambda parent: parent[0].add_module("child", nn.Identity()),
    "apply": lambda parent: parent.apply(lambda m: hasattr(m, "weight") and nn.init.constant_(m.weight, 2)),
    **{name: getattr(nn.Module, name) for name in ("cpu", "double", "half", "bfloat16", "share_memory")},
    "float": lambda parent: parent.double().float(),
    "to": lambda parent: parent.to(torch.float64),
    "to another device": lambda parent: parent.to("meta"),
    "type": lambda parent: parent.type(torch.DoubleTensor),
    "load_state_dict": _load,
    "load_state_dict by assignment": lambda parent: _load(parent, assign=True),
    "eval": nn.Module.eval,
    "train": lambda parent: parent.eval().train(),
    "requires_grad_": lambda parent: parent.requires_grad_(False),
    "zero_grad": _zero_grad,
    "zero_grad in place": lambda parent: _zero_grad(parent, set_to_none=False),
    "prune": lambda parent: prune.l1_unstructured(parent[0], "weight", 1),
    "parametrize": lambda parent: parametrize.register_parametrization(parent[0], "weight", nn.ReLU()),
}


@pytest.mark.parametrize("action", ACTIONS)
def test_a_layer_behaves_as_a_built_in(action):
    # One layer twice: what is shared has to be listed once.
    parents = [nn.Sequential(*[make()] * 2) for make in (ours, built_in)]
    for parent in parents:
        ACTIONS[action](parent)
    (seen, values), (expected, expected_values) = map(observed, parents)
    assert seen == expected
    assert_close(values, expected_values)


@pytest.mark.parametrize("device", ["cuda", "xpu"])
def test_moving_to_an_accelerator_reaches_all_state(device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, device, lambda tensor, _: tensor.to("meta"))
    layer = getattr(ours(), device)()
    assert layer(data().to("meta")).is_meta
    assert [t.is_meta for t in (layer.weight, layer.kept, layer.dropped)] == [True] * 3


@pytest.mark.parametrize("channels", [1, 3])
def test_state_dicts_load_to_and_from_prelu(channels):
    layer = gs.torch.Layer(gs.ops.prelu, weight=gs.Param(0.25, shape=channels, axis=1))
    prelu = nn.PReLU(channels)
    for source, target in ((layer, prelu), (prelu, layer)):
        nn.init.normal_(source.weight)
        target.load_state_dict(source.state_dict())
        assert_close(layer(data()), prelu(data()))


def test_a_layer_made_on_the_meta_device_gets_its_values_back():
    with torch.device("meta"):
        layer = ours()
    assert layer.weight.is_meta
    layer.to_empty(device="cpu").reset_parameters()
    assert (layer.weight.tolist(), layer.kept.tolist(), layer.dropped.tolist()) == (WEIGHT, 0, [1])
    CHANNEL.check_step(layer, layer)


def test_repr_shows_the_op_and_its_options():
    layer = gs.torch.Layer(gs.ops.sign_ste)
    layer.clip = 0.5
    assert repr(layer) == "Layer(sign_ste, clip=0.5)"
    assert repr(ours()) == (
        "Layer(padded_prelu, weight=Param(shape=(3,), axis=1), kept=Buffer(shape=()), "
        "dropped=Buffer(shape=(1,)))"
    )


def test_a_subclass_may_assign_its_parameter_later():
    class Leaky(gs.torch.Layer):
        def __init__(self):
            super().__init__(gs.ops.prelu)
            self.weight = nn.Parameter(torch.tensor(WEIGHT)[:, None])

    layer = Leaky()
    CHANNEL.check_step(layer)
    prune.identity(layer, "weight")
    CHANNEL.check_step(layer)


def test_a_tensor_assigned_to_an_input_takes_the_place_of_its_default():
    layer, x = gs.torch.Layer(gs.ops.ternary_ste), torch.tensor([0.25, 0.75])
    layer.threshold = torch.tensor(0.5)
    assert layer(x).tolist() == copy.deepcopy(layer)(x).tolist() == [0, 1]
    assert layer(x, 0.8).tolist() == [0, 0]
    layer.threshold = None
    assert layer(x).tolist() == [1, 1]


def test_a_deep_copy_has_its_own_state_and_options():
    model = Together()
    twin = copy.deepcopy(model)
    model.layers["channel"].weight.data.zero_()
    model.layers["mask"].clip = 0.0
    twin.check_step(twin)


def test_a_whole_layer_loads_without_running_a_pickle_freely():
    file = io.BytesIO()
    torch.save(CHANNEL.layer(), file)
    with torch.serialization.safe_globals([gs.torch.Layer, gs.ops.prelu]):
        layer = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    CHANNEL.check_step(layer, layer)


@each()
def test_hooks_replace_inputs_outputs_and_gradients(case):
    layer, x = case.layer(), data().requires_grad_()
    layer.register_forward_pre_hook(lambda _, args: (-args[0],))
    layer.register_forward_hook(lambda _, args, y: y * 2)
    layer.register_full_backward_pre_hook(lambda _, dys: (dys[0] * -4,))
    layer.register_full_backward_hook(lambda _, dxs, dys: (dxs[0] * 8,))
    y = layer(x)
    y.backward(upstream(x))
    case.check(-x, y / 2, upstream(x) * -8, x.grad / -8)


def test_hooks_with_keywords_and_on_state_dicts():
    layer, events = CHANNEL.layer(), []
    layer.register_forward_pre_hook(lambda _, args, kwargs: ((), {"x": -kwargs["x"]}), with_kwargs=True)
    for when in ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"):
        getattr(layer, f"register_{when}_hook")(lambda *args, when=when: events.append(when))
    layer.load_state_dict(layer.state_dict())
    CHANNEL.check(-data(), layer(x=data()))
    assert events == ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"]


@each()
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings(r"ignore:Using backward\(\) with create_graph=True")
def test_grad_mode_inside_every_hook(case, create_graph):
    layer, x, modes = case.layer(), data().requires_grad_(), {}

    def noting(name, result=lambda *args: None):
        def hook(*args):
            modes.setdefault(name, set()).add(torch.is_grad_enabled())
            return result(*args)

        return hook

    for name in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        getattr(layer, f"register_{name}_hook")(noting(name))
    x.register_post_accumulate_grad_hook(noting("accumulate"))
    with torch.autograd.graph.saved_tensors_hooks(noting("pack", lambda t: t), noting("unpack", lambda t: t)):
        y = layer(x)
    y.backward(upstream(x), create_graph=create_graph)
    backward = {
        name: {create_graph} for name in ("unpack", "full_backward_pre", "full_backward", "accumulate")
    }
    assert modes == {"forward_pre": {True}, "forward": {True}, "pack": {False}, **backward}
    modes.clear()
    with torch.no_grad():
        layer(x)
    assert modes == {"forward_pre": {False}, "forward": {False}}


def test_the_result_may_be_modified_in_place():
    layer = SMOOTH.layer()
    SMOOTH.check_step(lambda x: -layer(x).neg_())


def test_arguments_that_do_not_broadcast_are_named():
    layer = gs.torch.Layer(gs.ops.dynamic_tanh, weight=gs.Param(1.0), bias=0.0)
    with pytest.raises(gs.GradsmithError, match=r"do not broadcast: `x` \(2,\), `alpha` \(3,\)"):
        layer(torch.ones(2), torch.ones(3))
