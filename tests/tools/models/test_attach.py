import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from tests.conformance.backends.torch import only
from tests.tools.check.corpus import randn

X = randn(2, 3, 8)


@gs.op
def coarse(x, step=0.125):
    return gs.ops.round_ste(x / step) * step


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def by_hand(model, x):
    for layer in model:
        x = linear(coarse(x), coarse(layer.weight), layer.bias) if isinstance(layer, nn.Linear) else layer(x)
    return x


def outcome(call, model, x=X):
    y = call(x)
    return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ops_apply_and_the_model_stays_itself(dtype):
    model, twin, x = net().to(dtype), net().to(dtype), X.to(dtype)
    model[2].weight, twin[2].weight = model[0].weight, twin[0].weight
    handle = gs.torch.attach(model, nn.Linear, weight=coarse, input=coarse)
    with only("kernels"):
        torch.testing.assert_close(outcome(model, model, x), outcome(lambda x: by_hand(twin, x), twin, x))
    assert handle.names == ["0", "2"]
    assert model[0].weight is model[2].weight
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(copied(x), model(x))
    handle.remove()
    assert torch.equal(model(x), twin(x))


def test_each_module_gets_its_own_layer():
    model = net()
    before = list(model.state_dict())
    handle = gs.torch.attach(
        model, nn.Linear, weight=lambda _: gs.torch.Layer(coarse, step=gs.Param(0.125)), exclude=["2"]
    )
    assert model.state_dict().keys() - before == {"0.weight_op.step"}
    model(X).sum().backward()
    assert model[0].weight_op.step.grad != 0
    handle.remove()
    assert list(model.state_dict()) == before


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_it_compiles():
    model = net()
    gs.torch.attach(model, nn.Linear, weight=coarse, input=coarse)
    # torch 2.9 and 2.10 break the graph where a hook removes an attribute.
    compiled = torch.compile(model, backend="aot_eager", fullgraph=torch.__version__ >= "2.13")
    for _ in range(2):
        torch.testing.assert_close(outcome(compiled, model), outcome(lambda x: by_hand(model, x), model))
        model[0].weight.data.mul_(2)


@pytest.mark.parametrize("training", [True, False])
def test_attention_reads_the_changed_weights(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).train(training)
    twin = copy.deepcopy(model)
    twin.use_nested_tensor = False
    for parameter in twin.parameters():
        parameter.data = coarse(parameter.data) if parameter.dim() == 2 else parameter.data
    gs.torch.attach(model, (nn.Linear, nn.MultiheadAttention), weight=coarse)
    padding = torch.tensor([[False, False, True]] * 2)
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(*(one(X, src_key_padding_mask=padding) for one in (model, twin)))


def test_attention_gets_the_op_on_all_four_inputs():
    torch.manual_seed(0)
    model = nn.MultiheadAttention(8, 2, batch_first=True)
    model.out_proj.bias.data.normal_()
    twin = copy.deepcopy(model)
    twin.out_proj.weight.data, twin.out_proj.bias.data = torch.eye(8), torch.zeros(8)
    expected = model.out_proj(coarse(twin(coarse(X), coarse(X), coarse(-X))[0]))
    gs.torch.attach(model, nn.MultiheadAttention, input=coarse)
    torch.testing.assert_close(model(X, X, value=-X)[0], expected)


def test_a_failed_call_leaves_the_parameter_in_its_place():
    model = net()
    gs.torch.attach(model, nn.Linear, weight=coarse)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(randn(2, 3))
    assert isinstance(model[0].weight, nn.Parameter)


@pytest.mark.parametrize(
    ("kinds", "arguments", "words"),
    [
        (nn.Conv2d, {"weight": coarse}, r"no `Conv2d`(?s:.*)with weights are: Linear"),
        (nn.Linear, {"weight": coarse, "exclude": [""]}, "that is not excluded"),
        (nn.Linear, {"weight": coarse, "exclude": ["head"]}, "no module of that name"),
        ((nn.Linear, nn.Tanh), {"weight": coarse}, "`1` has no parameter `weight`"),
        (nn.Linear, {}, "no op to attach"),
        ("Linear", {"weight": coarse}, "no class of modules"),
        (nn.Linear, {"weight": gs.torch.Layer(coarse)}, "a layer of its own"),
        (nn.Linear, {"weight": coarse, "input": lambda x: 3}, "returned a `int`"),
        (
            nn.Linear,
            {"weight": lambda w: gs.ops.mx_quantize(w, format="e4m3")},
            "gets the module, not a tensor",
        ),
        (nn.Linear, {"weight": gs.ops.lsq}, r"missing `scale`(?s:.*)functools.partial"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(kinds, arguments, words):
    model = net()
    with pytest.raises(gs.GradsmithError, match=words):
        gs.torch.attach(model, kinds, **arguments)
    assert torch.equal(model(X), net()(X))


def test_what_goes_wrong_only_in_a_call_is_explained():
    several, pruned = net(), net()
    gs.torch.attach(several, nn.Linear, weight=gs.op(lambda w: (w, w)))
    gs.torch.attach(pruned, nn.Linear, weight=coarse)
    prune.identity(pruned[0], "weight")
    for model, words in ((several, "has several results"), (pruned, "pruned or parametrised after")):
        with pytest.raises(gs.GradsmithError, match=words):
            model(X)


def test_a_checkpoint_inside_the_module_is_pointed_out():
    class Saving(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    with pytest.warns(UserWarning, match="checkpointing inside its own forward"):
        gs.torch.attach(Saving(8, 8), nn.Linear, weight=coarse)


def test_a_second_op_on_one_weight_is_refused():
    model = net()
    gs.torch.attach(model, nn.Linear, weight=coarse)
    with pytest.raises(gs.GradsmithError, match="already has an op on its weight"):
        gs.torch.attach(model, nn.Linear, weight=coarse)
