"""Graphs that outlive the call: `torch.export`, `torch.jit`, ONNX, `make_fx` and `torch.fx`."""

import copy
import io
import math
import pickle
from contextlib import nullcontext

import onnx
import onnxruntime
import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import gradsmith as gs
from tests.conformance.test_formats import every_step, probe_steps
from tests.frameworks.torch.cases import (
    CASES,
    CHANNEL,
    LINEAR,
    MASK,
    NONLINEAR,
    RANDOM,
    Together,
    data,
    each,
    needs_torchscript,
    round_ste,
    upstream,
    wave,
)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(model, x, strict=False):
    sizes = dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO)
    program = torch.export.export(model, (x,), dynamic_shapes=[sizes], strict=strict)
    targets = {node.target for node in program.graph.nodes if node.op == "call_function"}
    assert {getattr(target, "namespace", "aten") for target in targets} == {"aten"}
    assert not any("gradsmith" in target.__module__ for target in targets)
    return program.module()


def traced(model, x):
    file = io.BytesIO()
    # Saving fails if the graph calls back into Python.
    torch.jit.save(torch.jit.trace(model, x, check_trace=False), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


RECORDERS = {
    "export": exported,
    "strict export": lambda model, x: exported(model, x, strict=True),
    "jit.trace": traced,
    # Without a table, torch 2.14 removes every `detach`.
    "make_fx": lambda model, x: make_fx(model, decomposition_table={})(x),
}
TRACED = pytest.param("jit.trace", marks=needs_torchscript)
recorders = pytest.mark.parametrize("recorder", ["export", "strict export", TRACED, "make_fx"])


@recorders
def test_a_recorded_graph_keeps_values_and_linear_rules(recorder):
    model = Together(LINEAR)
    graph = RECORDERS[recorder](model, model.data().flip(1))
    model.check_step(graph, owner=graph)
    if recorder != "make_fx":
        model.check_step(graph, 5, 7, owner=graph)


@recorders
def test_a_nonlinear_rule_gives_right_values_and_a_nan_gradient(recorder):
    warning = pytest.warns(UserWarning, match=r"(?s)`lower_bound` is not linear.*`x`.*NaN.*inference")
    # `make_fx` may yet record the backward, which would be right.
    with nullcontext() if recorder == "make_fx" else warning:
        graph = RECORDERS[recorder](nn.Sequential(NONLINEAR.layer()), data())
    x = data().requires_grad_()
    y = graph(x)
    NONLINEAR.check(x, y)
    assert torch.autograd.grad(y.sum(), x)[0].isnan().all()


@pytest.mark.parametrize("recorder", ["export", TRACED, "make_fx"])
def test_a_recorded_value_is_the_same_to_the_bit(recorder):
    model = Calling(lambda x: torch.stack([gs.ops.sign_ste(x), round_ste(x), wave(x)]))
    x = torch.tensor([0.3, -0.0, 1e8, -math.inf])
    expected = torch.stack([(x >= 0) * 2.0 - 1, x.round(), x.floor()])
    assert torch.equal(RECORDERS[recorder](model, -x)(x).view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("recorder", ["export", TRACED, "make_fx"])
@pytest.mark.parametrize(
    ("op", "first", "second"),
    [
        (gs.ops.sign_ste, [1, 0], [0, 0]),
        (round_ste, [1, math.nan], [0, 0]),
        (wave, [math.sin(0.5), math.nan], None),
        (gs.ops.leaky_relu, [1, 1], [0, 0]),
        (gs.op(lambda x: gs.atan(x)), [0.8, 0], [-0.64, math.nan]),
        (gs.op(lambda x: gs.where(x > 1, 1 / gs.sqrt(x - 1), gs.sigmoid(x - 0.5))), [0.25, 0], None),
    ],
    ids=["mask", "straight through", "curved rule", "polynomial", "smooth", "branches"],
)
def test_recorded_derivatives_are_right_or_not_finite(recorder, op, first, second):
    x = torch.tensor([0.5, math.inf], requires_grad=True)
    y = RECORDERS[recorder](Calling(op), x.detach())(x)
    assert_close(y, op(x))
    (dx,) = torch.autograd.grad(y, x, torch.ones(2, requires_grad=True), create_graph=True)
    (ddx,) = torch.autograd.grad(dx.sum(), x, materialize_grads=True)
    assert_close(dx, torch.tensor(first).float(), equal_nan=True)
    if second is None:
        assert not ddx[0].isfinite()
    else:
        assert_close(ddx, torch.tensor(second).float(), equal_nan=True)


def test_an_exported_result_has_the_full_shape_and_memory_of_its_own():
    first = gs.op(lambda x, other: x)
    graph = exported(Calling(lambda x: (first(x, 1), first(x[0], x))), data())
    x = data()
    same, spread = graph(x)
    assert_close((same, spread), (x, x[[0, 0]]))
    assert x.data_ptr() not in (same.data_ptr(), spread.data_ptr())


def test_an_exported_program_can_be_saved_and_trained_again():
    file = io.BytesIO()
    torch.export.save(torch.export.export(nn.Sequential(MASK.layer()), (data(),)), file)
    MASK.check_step(torch.export.load(io.BytesIO(file.getvalue())).module())


@pytest.mark.parametrize("recorder", ["export", "make_fx"])
def test_decomposing_never_leaves_a_wrong_gradient(recorder):
    x, model = data().requires_grad_(), Calling(round_ste)
    if recorder == "export":
        y = torch.export.export(model, (data(),)).run_decompositions().module()(x)
    else:
        y = make_fx(model)(data())(x)
    assert_close(y, x.round())
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert (dx.isnan() | (dx == 1)).all()


def test_an_exported_vjp_keeps_the_rules_that_it_calls():
    op = round_ste.with_grad(lambda dy, x: dy * wave(x))
    x = data().requires_grad_()
    y = exported(Calling(lambda x: op.vjp(1, x)[0]), data())(x)
    assert_close((y, *torch.autograd.grad(y.sum(), x)), (x.floor(), x.sin()))


@needs_torchscript
def test_a_traced_graph_keeps_its_rule_once_optimised():
    graph = traced(MASK.layer(), data())
    for _ in range(4):
        MASK.check_step(graph)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_records_the_backward_of_every_rule(mode):
    model = Together()

    def step(x, dy, state):
        y = torch.func.functional_call(model, state, x)
        return y, *torch.autograd.grad(y, x, dy)

    x = model.data().requires_grad_()
    graph = make_fx(step, tracing_mode=mode)(-x, -upstream(x), model.state_dict())
    y, dx = graph(x, upstream(x), model.state_dict())
    model.check(x, y, upstream(x), dx.detach())


def test_symbolic_trace_keeps_layers_whole():
    model = Together()
    graph = fx.symbolic_trace(model)
    assert sum(node.op == "call_module" for node in graph.graph.nodes) == len(CASES)
    model.check_step(graph)
    graph.layers.mask.clip = 0.25
    x = model.data().requires_grad_()
    y = graph.eval()(x)
    assert_close(y[-1], torch.prelu(x[-1], torch.tensor(0.5)))
    assert_close(torch.autograd.grad(y[0].sum(), x)[0][0], (x[0].abs() <= 0.25).float())


def test_symbolic_trace_runs_a_hook_once():
    model = nn.Sequential(CHANNEL.layer())
    model[0].register_forward_hook(lambda layer, args, y: y * 2)
    CHANNEL.check(data(), fx.symbolic_trace(model)(data()) / 2)


class Shifted(gs.torch.Layer):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize("axis", [1, -2])
def test_symbolic_trace_goes_through_a_subclass(axis):
    layer = Shifted(gs.ops.prelu, weight=gs.Param(CHANNEL.layer().weight, axis=axis))
    graph = fx.symbolic_trace(nn.Sequential(layer))
    CHANNEL.check_step(lambda x: graph(x) - 1, layer)


@each()
def test_symbolic_trace_of_a_layer_alone(case):
    graph = fx.symbolic_trace(case.layer())
    case.check_step(graph, graph)


def test_a_symbolically_traced_op_can_be_copied_and_pickled():
    graph = fx.symbolic_trace(Calling(lambda x: gs.ops.sign_ste(x, clip=1)))
    for one in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        MASK.check_step(one)


def test_symbolic_trace_tells_apart_ops_of_one_name():
    doubled, unnamed = round_ste.with_grad(lambda dy, x: 2 * dy), gs.op(lambda x: 4 * x)
    other = gs.ops.sign_ste.with_grad(lambda dy, x, *, clip: 8 * dy)
    graph = fx.symbolic_trace(Calling(lambda x: round_ste(x) + doubled(x) + unnamed(x) + other(x)))
    x = torch.tensor(0.3, requires_grad=True)
    assert torch.autograd.grad(graph(x), x) == (15,)


def test_symbolic_trace_of_vjp():
    x = data()
    assert_close(fx.symbolic_trace(Calling(lambda x: wave.vjp(2, x)[0]))(x), 2 * x.sin())


@pytest.mark.parametrize("subject", [nn.Sequential(MASK.layer()), gs.ops.sign_ste])
@needs_torchscript
def test_jit_script_is_refused(subject):
    with pytest.raises(gs.GradsmithError, match=r"(?s)`torch.jit.script`.*`sign_ste`.*torch.jit.trace"):
        torch.jit.script(subject)


@gs.op
def plain_arithmetic(x):
    """A body that TorchScript could compile, without its rule."""
    return x * 2


@plain_arithmetic.grad
def _(dy, x):
    return dy * 3


def calls_an_op(x):
    return plain_arithmetic(x)


@needs_torchscript
def test_a_scripted_function_calls_the_op_and_not_its_body():
    scripted, x = torch.jit.script(calls_an_op), torch.tensor(1.0, requires_grad=True)
    for _ in range(3):
        assert torch.autograd.grad(scripted(x), x) == (3,)
    with pytest.raises(RuntimeError, match="Could not export Python function call"):
        torch.jit.save(scripted, io.BytesIO())


def in_onnxruntime(model, example, x, dynamo, folder):
    path = str(folder / "model.onnx")
    axis = example.dim() - 1
    sizes = {"dynamic_shapes": [{axis: "width"}]} if dynamo else {"dynamic_axes": {"x": {axis: "width"}}}
    torch.onnx.export(model.eval(), (example,), path, input_names=["x"], dynamo=dynamo, **sizes)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(y) for y in session.run(None, {"x": x.numpy()})]


exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["torch.export", "TorchScript"])
UNARY = (
    "sign floor ceil round trunc sqrt rsqrt exp expm1 log log1p tanh sigmoid softplus erf erfc sin cos atan"
)
EVERY_PRIMITIVE = {
    **{name: gs.op(lambda x, *, name=name: getattr(gs, name)(x)) for name in UNARY.split()},
    "arithmetic": gs.op(lambda x: -(abs(x) ** x) / (x - 7) * 3 + 1),
    "remainders": gs.op(lambda x: x % 0.75 + x // 0.75),
    "conditions": gs.op(lambda x: ((x < 1) & (x != -2) | ~(x <= 2)) + (x == 1) + (x > 0) + (x >= 1)),
    "choices": gs.op(lambda x: gs.clip(x, -1, 2) + gs.isnan(x) + gs.isfinite(x)),
}


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.cases = Together([case for case in CASES if case is not RANDOM])
        self.random = RANDOM.layer()
        self.noisy = gs.op(lambda x: gs.ops.rrelu(x, lower=0.25, upper=0.75, training=True))

    def forward(self, x):
        first = x[0]
        primitives = [op(first) for op in EVERY_PRIMITIVE.values()]
        return (
            self.cases(x),
            self.random(first),
            self.noisy(first),
            gs.ops.lower_bound(first, 0.11),
            *primitives,
        )


@exporters
def test_onnx(dynamo, tmp_path):
    model = Everything()
    x = model.cases.data(2, 8)
    x[0, 1, 0] = torch.tensor([0.05, 0.5, 1e-6, -1e-6, 2.5, -2.5, 1e8, 0.3])
    cases, mean, noisy, bounded, *primitives = in_onnxruntime(model, model.cases.data(), x, dynamo, tmp_path)
    model.cases.check(x, cases)
    assert_close(mean, torch.prelu(x[0], torch.tensor(0.5)))
    RANDOM.check(x[0], noisy)
    assert_close(bounded[1, 0, :2], torch.tensor([0.11, 0.5]))
    expected = {name: torch.from_numpy(op(x[0].numpy())) for name, op in EVERY_PRIMITIVE.items()}
    found = dict(zip(expected, primitives, strict=True))
    assert_close(found, expected, equal_nan=True)
    for name in ("expm1", "log1p"):
        assert_close(found[name], expected[name], rtol=1e-5, atol=0, equal_nan=True)


@exporters
def test_number_formats_keep_their_bits_in_onnx(dynamo, tmp_path):
    model = Calling(every_step)
    probe_steps(lambda x: in_onnxruntime(model, torch.ones(3), torch.from_numpy(x), dynamo, tmp_path)[0])


@recorders
def test_number_formats_keep_their_bits_in_a_recorded_graph(recorder):
    probe_steps(lambda x: RECORDERS[recorder](Calling(every_step), torch.ones(len(x)))(torch.from_numpy(x)))
