import math

import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.tools.check import faulty
from tests.tools.watch.models import Net, apply, data, mlp, notes, only, problems, watched


def around(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.Tanh(), middle), nn.Linear(6, 2))


def deep(activation, depth, gain=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(*(one for _ in range(depth) for one in (nn.Linear(6, 6), activation())))
    for layer in model[::2]:
        layer.weight.data *= gain
    return model


@pytest.mark.parametrize(
    "function",
    [torch.sqrt, lambda x: (x * 1e4).exp(), lambda x: x.relu().log()],
    ids=["nan", "overflow", "log of 0"],
)
def test_a_bad_value_is_blamed_on_its_origin_alone(function):
    run = watched(around(apply(function)), data())
    assert problems(run) == [("nonfinite-value", "1.1")]
    assert not run.ok


def test_a_parent_is_blamed_for_its_own_code_between_children():
    model = around(Net(lambda self, x: self.b(self.a(x).sqrt()), a=nn.Tanh(), b=nn.Tanh()))
    assert problems(watched(model, data())) == [("nonfinite-value", "1.1")]


def test_a_bad_weight_and_bad_data_are_named():
    model = mlp()
    (finding,) = watched(model, data() * math.nan).findings
    assert (finding.where, "before the model" in finding.message) == ("(model)", True)
    model[2].weight.data[0, 0] = math.nan
    (finding,) = watched(model, data()).findings
    assert (finding.where, "`2.weight`" in finding.message) == ("2", True)


def test_later_steps_do_not_bury_the_origin():
    model = around(apply(torch.sqrt))
    with gs.watch(model) as run:
        for _ in range(3):
            model(data()).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert problems(run) == [("nonfinite-value", "1.1")]


def root_at_zero(x):
    return (x * 0).sqrt()


@pytest.mark.parametrize(
    "middle",
    [
        apply(root_at_zero),
        Net(lambda self, x: root_at_zero(self.a(x)), a=nn.Sequential(nn.Tanh())),
        Net(lambda self, x: self.b(root_at_zero(self.a(x))) + x, a=nn.Tanh(), b=nn.Tanh()),
        Net(lambda self, x: x + self.w.sqrt(), w=nn.Parameter(torch.zeros(1))),
    ],
    ids=["leaf", "after a child", "between children", "parameter"],
)
def test_a_bad_gradient_is_blamed_on_its_origin_alone(middle):
    found = problems(watched(around(middle), data()))
    assert found == [("nonfinite-grad", "1.1")]


def test_a_bad_gradient_from_the_loss_is_not_the_models():
    model = mlp()
    with gs.watch(model) as run:
        root_at_zero(model(data())).sum().backward()
    assert problems(run) == [("nonfinite-grad", "(loss)")]


@pytest.mark.parametrize("function", [lambda x: x.sub_(9).sqrt(), root_at_zero], ids=["forward", "backward"])
def test_stop_raises_with_the_calls_inputs(function):
    model = around(apply(function))
    with pytest.raises(gs.GradsmithError, match=r"Stopped at `1\.1`") as caught:
        watched(model, data(), stop=True)
    assert torch.equal(caught.value.inputs["0"], model[0](data()).tanh())
    assert model[0].weight.grad is None


def test_an_attention_mask_is_a_note_and_does_not_hide_a_fault():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(6, 2, 16, batch_first=True)
    # With equal weights, the sum of a LayerNorm's result is constant.
    nn.init.normal_(layer.norm2.weight)
    x, mask = data(2, 5, 6), nn.Transformer.generate_square_subsequent_mask(5)
    run = watched(layer, x, mask, stop=True)
    assert (problems(run), notes(run)) == ([], [("nonfinite-value", "(model)")])
    layer.linear1.bias.data[0] = math.nan
    assert problems(watched(layer, x, mask)) == [("nonfinite-value", "linear1")]


def test_a_scaler_is_accounted_for():
    def train(scale):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=scale)
        with gs.watch(model, scaler=scaler, stop=True) as run:
            with torch.autocast("cpu", torch.float16):
                loss = model(data()).float().sum()
            scaler.scale(loss).backward()
        return run

    run = train(1024.0)
    assert (run.parameters["2.bias"].grad.mean, only(run, "2").output_grads["0"].mean) == (5, 1)
    run = train(2.0**17)
    assert (problems(run), notes(run)) == ([], [("nonfinite-grad", "(loss)")])


@pytest.mark.parametrize(
    "middle",
    [
        apply(torch.round),
        apply(lambda x: (x - 9).relu()),
        Net(lambda self, x: x.detach() * self.w, w=nn.Parameter(torch.ones(1))),
    ],
    ids=["round", "dead", "detach"],
)
def test_only_the_innermost_blocker_is_named(middle):
    found = problems(watched(around(middle), data()))
    assert [one for one in found if one[0] != "no-grad"] == [("blocked-grad", "1.1")]


def test_a_shift_and_a_zero_initial_weight_are_not_faults():
    shift = apply(lambda x: x.roll(1))
    with gs.watch(shift) as run:
        shift(data(4, grad=True))[0].backward()
    assert run.findings == []
    model = around(nn.Linear(6, 6, bias=False))
    nn.init.zeros_(model[1][1].weight)
    assert problems(watched(model, data())) == []


def test_vanishing_and_exploding():
    ((code, where),) = problems(watched(deep(nn.Sigmoid, 12), data()))
    assert (code, 0 < int(where) < 20) == ("vanishing-grad", True)
    assert [code for code, _ in problems(watched(deep(nn.Identity, 8, gain=20), data()))] == [
        "exploding-grad"
    ]
    for factor, code in ((1e-9, "vanishing-grad"), (1e9, "exploding-grad")):
        assert problems(watched(around(apply(lambda x, by=factor: x * by)), data())) == [(code, "1.1")]


def test_a_huge_loss_explodes_at_a_parameter():
    model = nn.Linear(6, 1, bias=False)
    with gs.watch(model) as run:
        (model(data()).sum() * 1e9).backward()
    assert problems(run) == [("exploding-grad", "weight")]


def test_a_parameter_without_a_gradient():
    model = Net(
        lambda self, x: self.used(self.cut(self.before(x))),
        before=nn.Linear(6, 6, bias=False),
        cut=apply(torch.Tensor.detach),
        used=nn.Linear(6, 1),
        idle=nn.Linear(1, 1, bias=False),
        frozen=nn.Linear(1, 1).requires_grad_(False),
    )
    run = watched(model, data())
    assert problems(run) == [("no-grad", "before.weight"), ("no-grad", "idle.weight")]
    assert "`cut` is cut off" in run.findings[0].message
    assert "never called" in run.findings[1].message


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.tails, self.cut, self.idle = (nn.Parameter(torch.ones(6)) for _ in range(4))

    def forward(self, x):
        return x * self.gain * self.cut.detach()

    def loss(self):
        return (self.tails - 2).abs().sum() + self.cut.abs().sum()


def test_a_parameter_of_a_second_loss_is_no_fault():
    model = nn.Sequential(Bottleneck())
    run = watched(model, data())
    assert (problems(run), notes(run)) == (
        [("no-grad", "0.cut"), ("no-grad", "0.idle")],
        [("no-grad", "0.tails")],
    )
    assert "`Bottleneck.loss`" in str(run)
    with run:
        model(data()).sum().backward()
        model[0].loss().backward()
    assert notes(run) == []


def test_a_query_for_some_gradients_is_not_a_fault():
    model, x = around(nn.ReLU()), data(grad=True)
    with gs.watch(model) as run:
        torch.autograd.grad(model(x).sum(), x)
    assert run.findings == []
    model = nn.Linear(6, 6)
    with gs.watch(model) as run:
        torch.autograd.grad(model(x).sum(), model.weight)
    assert run.findings == []


def recurrent(self, x):
    state = torch.zeros(5, 6)
    for _ in range(60):
        state = self.cell(x, state)
    return state


def scaled_branch(self, x):
    x = self.stem(x)
    return x + 1e-7 * self.branch(x)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(
            nn.Linear(6, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.9), nn.Linear(64, 1)
        ),
        lambda: Net(recurrent, cell=nn.RNNCell(6, 6)),
        lambda: Net(scaled_branch, stem=nn.Linear(6, 6), branch=deep(nn.GELU, 2)),
        lambda: Net(lambda self, x: self.rnn(x)[0][-1], rnn=nn.LSTM(6, 4, 2)),
        lambda: nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2), nn.ReLU(True), nn.Flatten()),
    ],
    ids=["dropout", "recurrent", "layer scale", "lstm", "convolution"],
)
def test_a_healthy_model_has_no_error_or_warning(build):
    torch.manual_seed(0)
    assert problems(watched(build(), data())) == []


def test_an_argument_that_the_result_does_not_use_is_not_blocked():
    run = watched(apply(lambda x, y: y * 1), data(grad=True), data(grad=True))
    assert (run.findings, run.calls[0].blocked) == ([], 0)
    run = watched(apply(lambda x, y: y.round()), data(grad=True), data(grad=True))
    assert problems(run) == [("blocked-grad", "(model)")]


def spikes(threshold):
    return apply(lambda x: gs.ops.spike_atan(x - threshold))


def test_a_threshold_whose_gradient_is_always_zero():
    gate = Net(
        lambda self, x: x * (x - self.threshold).sign().relu() + self.bias,
        threshold=nn.Parameter(torch.zeros(6)),
        bias=nn.Parameter(torch.zeros(6)),
    )
    run = watched(around(gate), data())
    assert problems(run) == [("zero-grad", "1.1.threshold")]
    assert "lost inside it" in run.findings[0].message
    assert watched(around(gate), data(), ignore=["zero-grad"]).findings == []
    with pytest.raises(gs.GradsmithError, match="Did you mean `zero-grad`"):
        gs.watch(gate, ignore=["zero_grad"])


def test_a_layer_that_never_fires():
    run = watched(around(spikes(5)), data())
    assert problems(run) == [("zero-grad", "2.weight")]
    assert "`1.1` never fires" in run.findings[0].message
    assert problems(watched(around(spikes(5))[:2], data())) == [("zero-grad", "1.1")]


def test_firing_in_one_step_is_enough():
    model = nn.Sequential(spikes(5), nn.Linear(6, 1))
    with gs.watch(model, every=1) as run:
        for scale in (100, *[1] * 20):
            model.zero_grad()
            model(data(grad=True) * scale).sum().backward()
    assert run.findings == []


def test_a_gradient_that_a_parent_loses_is_one_entry():
    model = Net(lambda self, x: self.b(self.a(x).round()), a=deep(nn.Tanh, 2), b=nn.Linear(6, 1))
    run = watched(model, 9 * data())
    assert problems(run) == [
        ("zero-grad", f"a.{index}.{name}") for index in (0, 2) for name in ("weight", "bias")
    ]
    assert str(run).count("warning zero-grad") == 1
    assert "a.0.bias, a.2.weight, a.2.bias" in " ".join(str(run).split())


def closed():
    layer = nn.Linear(6, 6)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def lora(self, x):
    return x + x @ self.a @ self.b


@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(lora, a=nn.Parameter(data(6, 2)), b=nn.Parameter(torch.zeros(2, 6))),
        lambda: Net(
            lambda self, x: x + self.alpha * self.a(x), a=nn.Linear(6, 6), alpha=nn.Parameter(torch.zeros(1))
        ),
        lambda: Net(lambda self, x: self.cell(x, x * 0), cell=nn.RNNCell(6, 6)),
        lambda: Net(lambda self, x: ((y := self.a(x[:2])) - y.flip(0)).exp(), a=nn.Linear(6, 6)),
        pytest.param(
            lambda: Net(lambda self, x: x + 0.0 * self.later.abs(), later=nn.Parameter(torch.ones(1))),
            marks=pytest.mark.xfail(
                torch.__version__ < "2.10", reason="It cannot safely read a saved factor."
            ),
        ),
        lambda: Net(lambda self, x: self.a({"value": x})["value"], a=nn.Identity()),
        lambda: Net(
            lambda self, x: self.head(x + self.token), token=nn.Parameter(torch.ones(6)), head=closed()
        ),
    ],
    ids=[
        "lora",
        "rezero",
        "first state",
        "bias that cancels",
        "kept in the graph",
        "handed on",
        "closed head",
    ],
)
def test_a_zero_gradient_that_is_no_fault(build):
    torch.manual_seed(0)
    assert problems(watched(around(build()), data())) == []


def test_a_parameter_that_forward_makes():
    for layer in (faulty.MakesAParameter, faulty.ReplacesAParameter):
        run = watched(nn.Sequential(layer(), mlp()), 9 * data())
        assert problems(run) == [("late-parameter", "0.scale")]
    assert problems(watched(around(nn.LazyLinear(6)), data())) == []
