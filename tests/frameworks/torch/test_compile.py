"""`torch.compile`. Inductor takes seconds for each graph, so most tests stop at AOTAutograd."""

import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from tests.conformance.test_formats import every_step, probe_steps
from tests.frameworks.torch.cases import CHANNEL, MASK, NONLINEAR, Together, data, upstream, wave
from tests.frameworks.torch.nodes import both_ways


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # Probing the CPU and precompiling headers would take most of this file's time.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield


def compiled(function, backend="aot_eager", **settings):
    return torch.compile(function, fullgraph=True, backend=backend, **settings)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_one_graph_serves_every_size(backend):
    model, counter = Together(), CompileCounterWithBackend(backend)
    run = compiled(model, counter, dynamic=True)
    for shape in ((2, 4), (6, 7), (4, 4)):
        model.check_step(run, *shape)
    assert counter.frame_count == 1


def test_inductor_with_dynamic_shapes_and_an_annealed_option():
    model, counter = Together(), CompileCounterWithBackend("inductor")
    run, x = compiled(model, counter, dynamic=True), model.data().requires_grad_()
    for shape in ((2, 4), (6, 7)):
        model.check_step(run, *shape)
    graphs = counter.frame_count
    for clip in (0.25, 0.6, 1.5, 1.75):
        model.layers["mask"].clip = clip
        (dx,) = torch.autograd.grad(run(x), x, torch.ones_like(x))
        assert_close(dx[0], (x[0].abs() <= clip).float())
    assert counter.frame_count == graphs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("given_as", ["attribute", "argument", "input", "int", "tensor"])
def test_annealing_does_not_recompile(given_as, dtype):
    layer, counter = gs.torch.Layer(gs.ops.leaky_relu), CompileCounterWithBackend("aot_eager")
    functions = {"attribute": lambda x, _: layer(x), "input": lambda x, slope: gs.ops.prelu(x, slope)}
    run = compiled(functions.get(given_as, lambda x, slope: gs.ops.leaky_relu(x, slope=slope)), counter)
    x = data().to(dtype).requires_grad_()
    for step in range(2, 8):
        slope = layer.slope = step if given_as == "int" else 1 / (step + 1)
        y = run(x, torch.tensor(slope, dtype=dtype) if given_as == "tensor" else slope)
        expected = torch.nn.functional.leaky_relu(x, slope)
        assert_close(y, expected, rtol=0, atol=0)
        assert_close(*(torch.autograd.grad(one.sum(), x) for one in (y, expected)), rtol=0, atol=0)
    assert counter.frame_count <= 2


def test_a_fixed_option_gets_a_graph_for_each_value():
    op = gs.op(lambda x, *, power=1, negate=False: -(x**power) if negate else x**power)
    run, x = compiled(lambda x, power, negate: op(x, power=power, negate=negate)), data()
    for power, negate in ((2, False), (3, False), (4, True)):
        assert_close(run(x, power, negate), x**power * (-1 if negate else 1))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"], ids=["in memory", "on disk"])
def test_a_redefined_op_is_never_served_from_a_cache(backend):
    def gradient(op, x):
        return op.vjp(x, x)[0]

    def slope(gain):
        op = gs.op(lambda x: x).with_grad(lambda dy, x: dy * gain)
        return compiled(gradient, backend)(op, torch.ones(1))

    assert slope(2) == 2
    if backend == "inductor":
        torch.compiler.reset()
    assert slope(3) == 3


def test_zeros_of_both_signs_stay_apart():
    op = gs.op(lambda x: gs.where(x > 0, 0.0, -0.0))
    assert compiled(lambda x: op(x))(torch.tensor([1.0, -1])).signbit().tolist() == [False, True]


def test_an_op_can_be_compiled_by_itself():
    MASK.check_step(compiled(gs.ops.sign_ste))


def test_vjp():
    x = data()
    assert_close(compiled(lambda dy, x: wave.vjp(dy, x))(upstream(x), x), (upstream(x) * x.sin(),))


def test_a_size_that_depends_on_the_data():
    x, weight = data().requires_grad_(), torch.tensor([0.5], requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        y = compiled(lambda x: gs.ops.prelu(wave(x[x < 1]), weight))(x)
    kept = x[x < 1]
    assert_close(y, torch.prelu(kept.floor(), weight))
    dx, dweight = torch.autograd.grad(y.sum(), (x, weight))
    assert_close((dx, dweight[0]), ((x < 1) * x.sin() / 2, kept.floor().sum()))


def test_autocast():
    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x @ torch.eye(4))

    layer, x = CHANNEL.layer(), data()
    CHANNEL.check(x.bfloat16(), compiled(run)(x))


def test_checkpointing():
    model = Together()
    model.check_step(compiled(lambda x: checkpoint(model, x, use_reentrant=False)))


def test_an_op_defined_inside_a_compiled_function():
    def function(x):
        @gs.op
        def floor(x):
            return gs.floor(x)

        floor.grad(lambda dy, x: dy * gs.ops.rbf(x))
        return floor(x)

    x = data().requires_grad_()
    for _ in range(2):
        y = torch.compile(function, backend="aot_eager")(x)
        assert_close((y, *torch.autograd.grad(y.sum(), x)), (x.floor(), torch.exp(-x * x)))


def test_explain_inside_a_compiled_function():
    text = torch.compile(lambda x: gs.ops.sign_ste.explain(x + 1), backend="aot_eager")(data())
    assert "abs(x) <= clip" in text


FORWARDS = {
    "kernels": lambda layer: layer,
    "general": lambda layer: torch.func.vmap(layer.forward, randomness="different"),
    "compiled": compiled,
}


@pytest.mark.parametrize("forward", FORWARDS)
def test_backward_called_from_a_compiled_function(forward):
    x = data().requires_grad_()
    y = FORWARDS[forward](NONLINEAR.layer())(x)
    torch.compile(lambda y, dy: y.backward(dy + 0), backend="aot_eager")(y, upstream(x))
    NONLINEAR.check(x, y, upstream(x), x.grad)


@pytest.mark.parametrize("forward", FORWARDS)
@both_ways
def test_compiled_autograd(forward):
    layer = MASK.layer()
    run = FORWARDS[forward](layer)
    # Only the backward of a compiled forward stays inside the graph.
    compiler = torch.compile(backend="eager", fullgraph=forward == "compiled")
    for layer.clip in (1.0, 0.5):
        x = data().requires_grad_()
        y, dy = run(x), upstream(x)
        with torch._dynamo.compiled_autograd._enable(compiler):
            y.backward(dy)
        assert_close(x.grad, dy * (x.abs() <= layer.clip))


def test_our_errors_reach_the_user():
    op = gs.op(lambda x: x if x > 0 else 0)
    with pytest.raises(Exception, match="uses Python's `if`"):
        compiled(lambda x: op(x))(data())


def test_a_number_as_dy_may_change_and_none_is_refused():
    gradient = torch.compile(lambda dy, x: gs.ops.sign_ste.vjp(dy, x)[0], backend="aot_eager")
    x = torch.tensor([0.5, 2])
    for dy in (2.0, 3.0, 4, 5):
        assert gradient(dy, x).tolist() == [dy, 0]
    with pytest.raises(gs.GradsmithError, match="takes `dy` first"):
        gradient(None, x)


def test_number_formats_keep_their_bits_under_inductor():
    probe_steps(lambda x: compiled(every_step, "inductor")(torch.from_numpy(x)))
