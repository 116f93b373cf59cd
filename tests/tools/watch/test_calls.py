"""What a run records about torch models. Expected gradients come from plain autograd, or by hand."""

import dataclasses
from itertools import groupby

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from tests.tools.watch.models import Net, apply, assert_describes, data, mlp, only, problems, watched


def assert_matches_plain(run, model, x, prefix=""):
    """For a Sequential whose sum is the loss."""
    values = [x.detach().requires_grad_()]
    for layer in model:
        values.append(layer(values[-1].clone()))
    gradients = torch.autograd.grad(values[-1].sum(), values)
    for index in range(len(model)):
        call = only(run, f"{prefix}{index}")
        assert_describes(call.inputs["0"], values[index])
        assert_describes(call.outputs["0"], values[index + 1])
        assert_describes(call.input_grads["0"], gradients[index])
        assert_describes(call.output_grads["0"], gradients[index + 1])


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("shape", [(5, 6), (2, 5, 6)], ids=["matrix", "view"])
def test_figures_match_plain_autograd(inplace, shape):
    model, x = mlp(lambda: nn.ReLU(inplace)), data(*shape, grad=True)
    run = watched(model, x)
    assert [call.name for call in run.calls] == ["", "0", "1", "2"]
    assert_matches_plain(run, model, x)
    assert only(run, "1").blocked == pytest.approx(float((model[0](x) <= 0).double().mean()))
    assert only(run, "0").blocked is None
    for name, parameter in model.named_parameters():
        assert_describes(run.parameters[name], parameter)
        assert_describes(run.parameters[name].grad, parameter.grad)
    assert run.findings == []


def test_an_in_place_relu_leaves_the_linear_its_own_figures():
    model = nn.Sequential(nn.Linear(1, 2, bias=False), nn.ReLU(inplace=True))
    model[0].weight.data = torch.tensor([[1.0], [-1.0]])
    call = only(watched(model, torch.tensor([2.0])), "0")
    assert_describes(call.outputs["0"], [2.0, -2.0])
    assert_describes(call.output_grads["0"], [1.0, 0.0])


def test_a_slice_that_the_loss_modifies_in_place():
    model = apply(lambda x: (x * 2)[1:])
    with gs.watch(model) as run:
        (model(torch.ones(3, requires_grad=True)).mul_(3) * torch.tensor([1.0, 2.0])).sum().backward()
    assert_describes(run.calls[0].output_grads["0"], [3.0, 6.0])


@pytest.mark.parametrize("view", [nn.Identity, nn.Flatten, lambda: nn.Sequential(nn.Dropout(0))])
@pytest.mark.parametrize("shape", [(5, 6), (2, 5, 6)], ids=["matrix", "view"])
def test_a_view_of_the_input_that_the_next_layer_modifies_in_place(view, shape):
    model, x = nn.Sequential(nn.Linear(6, 4), view(), nn.ReLU(inplace=True)), data(*shape, grad=True)
    run = watched(model, x)
    assert_matches_plain(run, model, x)
    assert run.findings == []


def test_keywords_and_a_dict_result():
    model = apply(lambda x: {"a": 2 * x})
    with gs.watch(model) as run:
        model(x=torch.tensor([1.0, 2.0], requires_grad=True))["a"].square().sum().backward()
    assert_describes(run.calls[0].output_grads["a"], [4.0, 8.0])
    assert_describes(run.calls[0].input_grads["x"], [8.0, 16.0])


def test_nested_arguments_and_a_dataclass_result():
    @dataclasses.dataclass(frozen=True)
    class Result:
        parts: list
        label: str

    model = apply(lambda batch, scale: Result([batch["x"][0] * scale, batch["n"]], "text"))
    with gs.watch(model) as run:
        result = model({"x": [torch.ones(2, requires_grad=True)], "n": torch.arange(3)}, scale=3)
        result.parts[0].sum().backward()
    (call,) = run.calls
    assert (list(call.inputs), list(call.outputs)) == (["0.x.0", "0.n"], ["parts.0", "parts.1"])
    assert_describes(call.input_grads["0.x.0"], [3.0, 3.0])


@pytest.mark.parametrize(("branch", "slope"), [(apply(lambda x: x * 3 + x * x), 5.0), (nn.Identity(), 1.0)])
@pytest.mark.parametrize("leaf", [True, False])
def test_each_call_gets_its_own_share_beside_a_residual_path(branch, slope, leaf):
    model, x = Net(lambda self, x: 10 * x + self.branch(x), branch=branch), torch.ones(2, requires_grad=True)
    run = watched(model, x if leaf else x * 1)
    assert_describes(only(run, "branch").output_grads["0"], [1.0, 1.0])
    assert_describes(only(run, "branch").input_grads["0"], [slope] * 2)
    assert_describes(only(run, "").input_grads["0"], [10 + slope] * 2)


def test_time_steps_stay_apart_even_with_one_input_and_hidden_state():
    def step(self, x):
        self.state = self.state * 2 + x
        return self.state * 1

    model = Net(lambda self, x: [self.cell(x) for _ in range(3)][-1], cell=Net(step, state=torch.zeros(1)))
    run = watched(model, torch.ones(1, requires_grad=True))
    assert [call.outputs["0"].mean for call in run.calls[1:]] == [1, 3, 7]
    assert [call.input_grads["0"].mean for call in run.calls[1:]] == [4, 2, 1]


def test_a_loss_that_a_module_leaves_on_itself_counts_in_its_share():
    def forward(self, x):
        self.extra = (x * 5).sum()
        return x * 2

    model = Net(forward)
    with gs.watch(model) as run:
        (model(torch.ones(1, requires_grad=True)).sum() + model.extra).backward()
    assert run.calls[0].input_grads["0"].mean == 7


def test_a_window_blocks_three_quarters():
    layer = gs.torch.Layer(gs.ops.sign_ste, clip=0.5)
    run = watched(layer, torch.tensor([-2.0, -1.0, 0.0, 3.0], requires_grad=True))
    assert run.calls[0].blocked == 0.75
    assert "75%" in str(run)


def test_only_gradient_that_arrives_can_be_blocked():
    model = nn.ReLU()
    with gs.watch(model) as run:
        model(torch.tensor([-1.0, -1.0, 1.0, 1.0], requires_grad=True)).backward(torch.tensor([0.0, 1, 1, 1]))
    assert run.calls[0].blocked == pytest.approx(1 / 3)


def test_tied_weights_are_one_parameter_with_the_whole_gradient():
    model = nn.Sequential(nn.Embedding(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 6, bias=False))
    model[2].weight = model[0].weight
    model[1].register_buffer("scratch", torch.zeros(1), persistent=False)
    model[1].eval()
    run = watched(model, torch.tensor([0, 2, 2]))
    assert list(run.parameters) == ["0.weight", "1.weight", "1.bias"]
    assert_describes(run.parameters["0.weight"].grad, model[0].weight.grad)
    lines = [" ".join(line.split()) for line in str(run).splitlines()]
    for start in (
        "0.weight parameter, shared with 2.weight",
        "1.scratch buffer, not persistent",
        "1 BatchNorm1d eval",
    ):
        assert any(line.startswith(start) for line in lines), start


def test_parameters_are_taken_before_the_optimiser_and_gradients_after_accumulation():
    model = nn.Linear(2, 1, bias=False)
    before = model.weight.detach().clone()
    with gs.watch(model) as run:
        for scale in (1, 2):
            model(torch.ones(2) * scale).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        model.zero_grad()
    assert len(run.calls) == 2
    assert_describes(run.parameters["weight"], before)
    assert_describes(run.parameters["weight"].grad, [[3.0, 3.0]])


def test_a_second_pass_over_one_graph_replaces_the_first():
    model = apply(lambda x: x * x + x)
    with gs.watch(model) as run:
        y = model(torch.ones(1, requires_grad=True))
        y.backward(retain_graph=True)
        assert run.calls[0].input_grads["0"].mean == 3
        (y * 10).backward()
    assert run.calls[0].input_grads["0"].mean == 30


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_adds_no_calls_and_loses_no_gradients(reentrant):
    inner, x = mlp(), data(grad=True)
    run = watched(Net(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=inner), x)
    assert len(run.calls) == 5
    assert_matches_plain(run, inner, x, "inner.")
    assert not only(run, "inner.1").saved_bytes
    assert run.findings == []


def test_autocast_shares_one_cast_between_two_branches():
    torch.manual_seed(0)
    model = Net(lambda self, x: self.a(x) + self.b(x), a=nn.Linear(6, 6), b=nn.Linear(6, 6))
    with gs.watch(model) as run:
        with torch.autocast("cpu", torch.bfloat16):
            y = model(data(grad=True))
        y.sum().backward()
    for name in "ab":
        call, expected = only(run, name), getattr(model, name).weight.sum(0).expand(5, 6)
        assert (call.outputs["0"].dtype, call.input_grads["0"].dtype) == ("bfloat16", "float32")
        assert call.input_grads["0"].norm == pytest.approx(expected.norm().item(), rel=0.02)
    assert run.findings == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_there_are_still_values(mode):
    model = mlp()
    with gs.watch(model) as run, mode():
        y = model(data())
    assert_describes(run.calls[0].outputs["0"], y)
    assert all(not call.output_grads and call.saved_bytes == 0 for call in run.calls)
    assert problems(run) == []


def test_a_lazy_module_and_a_sparse_gradient():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.LazyLinear(2))
    run = watched(model, torch.tensor([1, 1]))
    assert_describes(run.parameters["0.weight"].grad, model[0].weight.grad.to_dense())
    assert_describes(run.parameters["1.weight"].grad, model[1].weight.grad)


def test_each_storage_is_counted_once_and_parameters_never():
    run = watched(mlp(), data(grad=True))
    # The first Linear keeps its input and the ReLU its result, which the second Linear keeps too.
    assert [call.saved_bytes for call in run.calls] == [0, 5 * 6 * 4, 5 * 8 * 4, 0]
    assert {call.saved_bytes for call in watched(mlp(), data(), memory=False).calls} == {None}


def test_a_freed_storage_does_not_hide_the_next_at_its_address():
    model = nn.Tanh()
    with gs.watch(model) as run:
        for _ in range(20):
            model(data(grad=True))
    assert {call.saved_bytes for call in run.calls} == {5 * 6 * 4}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_events_show_the_order_of_hooks_and_their_grad_mode(create_graph):
    model = nn.Sequential(nn.Linear(6, 2, bias=False))
    with gs.watch(model) as run:
        model(data(grad=True)).sum().backward(create_graph=create_graph)
    assert [tuple(event) for event, _ in groupby(run.events)] == [
        ("forward_pre", "", True),
        ("forward_pre", "0", True),
        ("pack", "0", False),
        ("forward", "0", True),
        ("forward", "", True),
        ("backward_pre", "", create_graph),
        ("backward_pre", "0", create_graph),
        ("unpack", "0", create_graph),
        ("backward", "0", create_graph),
        ("backward", "", create_graph),
        ("post_accumulate_grad", "0.weight", create_graph),
    ]
