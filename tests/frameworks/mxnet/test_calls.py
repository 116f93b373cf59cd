"""What is particular to MXNet in calling an op: its engine, its executors and its kinds of array."""

import gc
import threading

import mxnet as mx
import numpy as np
import pytest

import gradsmith as gs
from gradsmith.frameworks.mxnet.extension import library
from tests.conformance.backends.mxnet import only
from tests.frameworks.mxnet.running import (
    MODES,
    assert_all_close,
    block_of,
    each_mode,
    each_path,
    leaves,
    outcome,
)


def between_convolutions(rank, activation):
    mx.random.seed(0)
    convolution = getattr(mx.gluon.nn, f"Conv{rank}D")
    net = mx.gluon.nn.HybridSequential()
    # With 16 channels, MKLDNN hands on a blocked layout. Input channels are inferred through the op.
    net.add(convolution(16, 3, padding=1), activation, convolution(16, 3, padding=1))
    net.initialize(mx.init.Xavier())
    return net


@each_path
@each_mode
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_an_op_between_convolutions_is_right_in_50_runs_of_50(rank, mode, path):
    slopes = np.linspace(0.1, 0.9, 16)
    ours = between_convolutions(rank, gs.mxnet.Layer(gs.ops.prelu, weight=gs.Param(slopes, axis=1)))
    theirs = between_convolutions(rank, mx.gluon.nn.PReLU(mx.init.Constant(slopes), in_channels=16))
    ours.hybridize(**MODES[mode])
    random = np.random.default_rng(0)
    batches = random.standard_normal((2, 2, 1, 16, *(4, 3, 2)[:rank]))

    def run(net, x, dy):
        return [*outcome(net, x, dy=dy), *(one.grad().asnumpy() for one in net.collect_params().values())]

    mx.random.seed(0)
    expected = [run(theirs, *batch) for batch in batches]
    mx.random.seed(0)
    with only(path):
        for index in range(50):
            assert_all_close(run(ours, *batches[index % 2]), expected[index % 2], 1e-4, 1e-4)


@each_path
@each_mode
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("requests", [("write", "add"), ("add", "null"), ("null", "write")])
def test_each_grad_req_holds(requests, dtype, mode, path):
    x, weight = mx.nd.array([[-1, 2], [-3, -4]], dtype=dtype), mx.nd.array([0.5, 0.25], dtype=dtype)
    for array, request in zip((x, weight), requests, strict=True):
        if request != "null":
            array.attach_grad(request)
    block = block_of(gs.ops.prelu, mode)
    with only(path):
        for _ in range(3):
            with mx.autograd.record():
                y = block(x, weight)
            y.backward()
    for array, request, once in zip((x, weight), requests, ([[0.5, 1], [0.5, 0.25]], [-4, -4]), strict=True):
        if request != "null":
            np.testing.assert_array_equal(
                array.grad.asnumpy(), np.multiply(once, 3 if request == "add" else 1)
            )


@each_path
def test_a_symbol_runs_in_an_executor(path):
    with only(path):
        symbol = gs.ops.prelu(mx.sym.var("x"), mx.sym.var("weight"))
        executor = symbol.simple_bind(mx.cpu(), {"x": "add", "weight": "null"}, x=(2, 2), weight=(2,))
        for _ in range(2):
            (y,) = executor.forward(True, x=mx.nd.array([[-1, 2], [-3, -4]]), weight=mx.nd.array([0.5, 0.25]))
            executor.backward(mx.nd.ones((2, 2)))
    assert y.asnumpy().tolist() == [[-0.5, 2], [-1.5, -1]]
    assert executor.grad_dict["x"].asnumpy().tolist() == [[1, 2], [1, 0.5]]


def test_shapes_are_inferred_in_both_directions_and_may_stay_unknown():
    symbol = gs.ops.rbf(mx.sym.var("x")) + mx.sym.var("other")
    assert symbol.infer_shape(other=(2, 3))[0] == [(2, 3), (2, 3)]
    assert symbol.infer_shape_partial()[1] == [()]


def test_a_symbol_takes_the_scope_s_attributes_and_prefix():
    with mx.AttrScope(__group__="first"), mx.name.Prefix("net_"):
        symbol = gs.ops.rbf(mx.sym.var("x"))
    assert (symbol.attr("__group__"), symbol.name) == ("first", "net_rbf0")


@each_mode
def test_each_call_keeps_its_own_bits_until_its_backward(mode):
    block = block_of(gs.ops.sign_ste, mode)
    first, second = leaves([0.5, 2], [2, 0.5])
    with mx.autograd.record():
        results = block(first), block(second)
    for y in results:
        y.backward(retain_graph=True)
    assert [first.grad.asnumpy().tolist(), second.grad.asnumpy().tolist()] == [[1, 0], [0, 1]]


def test_backward_needs_neither_the_result_nor_an_input_that_bits_stand_for():
    (x,) = leaves([-1, 2])
    with mx.autograd.record():
        y = gs.ops.leaky_relu(x, slope=0.5)
    x[:], y[:] = 5, 5
    y.backward()
    assert x.grad.asnumpy().tolist() == [0.5, 1]


def test_an_op_runs_in_a_hybridized_loop():
    def scan(steps, start):
        return mx.sym.contrib.foreach(lambda x, h: (gs.ops.leaky_relu(x + h, slope=0.5),) * 2, steps, start)[
            1
        ]

    y, dsteps, _ = outcome(block_of(scan, "hybridized"), [[-2], [3], [-4]], [0])
    assert (y.tolist(), dsteps.tolist()) == ([-1], [[0.25], [0.5], [0.5]])


@each_path
@pytest.mark.parametrize("mode", ["eager", "hybridized"])
def test_numpy_style_arrays_stay_so(mode, path):
    mx.npx.set_np()
    try:
        layer = gs.mxnet.Layer(gs.ops.prelu, weight=gs.Param(0.5))
        layer.initialize()
        layer.hybridize(**MODES[mode])
        x = mx.np.array([-2, 3])
        x.attach_grad()
        with only(path), mx.autograd.record():
            y = layer(x)
        y.backward()
        assert isinstance(y, mx.np.ndarray)
        assert (y.tolist(), x.grad.tolist(), layer.weight.grad().tolist()) == ([-1, 3], [0.5, 1], [-2])
    finally:
        mx.npx.reset_np()


@pytest.mark.parametrize("size", [5, 1000, 70_000])
def test_a_seed_gives_both_paths_the_noise_of_mxnet_s_generator(size):
    noise = gs.op(lambda x: gs.uniform())
    mx.random.seed(3)
    expected = mx.nd.random.uniform(shape=size).asnumpy()
    for path in ("kernels", "portable"):
        mx.random.seed(3)
        with only(path):
            np.testing.assert_array_equal(noise(mx.nd.zeros(size)).asnumpy(), expected)


def test_python_threads_may_call_at_once():
    scaled, results = gs.op(lambda x, *, k=1.0: x * k), {}

    def work(k):
        results[k] = [scaled(mx.nd.ones(size), k=k).sum().asscalar() for size in range(1, 20)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {k: [k * size for size in range(1, 20)] for k in range(4)}


def test_kernels_outlive_a_plan_that_another_thread_replaces():
    op = gs.op(lambda x: 3 * gs.ops.sign_ste(x))
    for _ in range(2):
        with only("kernels"):
            assert [one.tolist() for one in outcome(op, [-2, 0.5], dy=[1, 2])] == [[-3, 3], [0, 6]]
        op._definition.bind((1.0,), {})[0].graph.memos.clear()
        gc.collect()


def test_an_op_too_long_for_a_kernel_still_keeps_its_rule():
    @gs.op
    def long(x):
        for _ in range(150):
            x = gs.sin(x)
        return gs.ops.lower_bound(x, 2)

    assert "NumPy in gradsmith's extension" in explained(long)
    assert [one.tolist() for one in outcome(long, [0, 0], dy=[1, -1])] == [[2, 2], [0, -1]]


def explained(op):
    with mx.autograd.record():
        return op.explain(mx.nd.ones(3))


@pytest.mark.parametrize(
    ("path", "refusal"),
    [("kernels", "For a second derivative, call `op.vjp`"), ("portable", "non-differentiable")],
)
def test_a_second_derivative_through_autograd_is_refused(path, refusal):
    (x,) = leaves([0.5, 2])
    with only(path), mx.autograd.record():
        (first,) = mx.autograd.grad(gs.ops.rbf(x), [x], create_graph=True)
    assert_all_close([first.asnumpy()], [[-np.exp(-0.25), -4 * np.exp(-4)]])
    with pytest.raises(mx.MXNetError, match=refusal):
        first.backward()


def test_vjp_can_be_differentiated_and_follows_the_rule():
    step = gs.op(lambda x: gs.floor(x)).with_grad(lambda dy, x: dy * gs.sin(x))
    x = np.float32([0.3, 2])
    for mode in MODES:
        assert_all_close(outcome(block_of(lambda x: step.vjp(1.0, x)[0], mode), x), [np.sin(x), np.cos(x)])


class TestWithoutTheExtension:
    @pytest.fixture(autouse=True)
    def _no_extension(self, monkeypatch):
        monkeypatch.setattr(library, "unavailable", lambda: "no C++ compiler was found")

    @each_mode
    def test_a_linear_rule_runs_on_built_in_operators(self, mode):
        y, dx = outcome(block_of(gs.ops.sign_ste, mode), [-2, 0.5, 1e8], dy=[np.inf, 3, 1])
        assert (y.tolist(), dx.tolist()) == ([-1, 1, 1], [0, 3, 0])
        assert "portable, because no C++ compiler" in explained(gs.ops.sign_ste)

    @each_mode
    def test_another_rule_is_refused(self, mode):
        with pytest.raises(
            gs.GradsmithError, match=r"`lower_bound` is not linear in `dy`.*no C\+\+ compiler"
        ):
            outcome(block_of(gs.ops.lower_bound, mode), [1], [2])

    def test_prediction_needs_no_rule(self):
        assert gs.ops.lower_bound(mx.nd.array([1, 3]), 2).asnumpy().tolist() == [2, 3]

    def test_a_graph_refuses_another_dtype_than_it_was_built_for(self):
        block = block_of(gs.ops.rbf, "hybridized")
        block(mx.nd.ones(2))
        with pytest.raises(mx.MXNetError, match="gradsmith_expected_float32_so_cast_the_input"):
            block(mx.nd.ones(2, dtype="float16"))


def test_a_graph_for_a_gpu_holds_built_in_operators_only():
    with mx.gpu():
        assert '"op": "gradsmith"' not in gs.ops.rbf(mx.sym.var("x")).tojson()
        with pytest.raises(gs.GradsmithError, match=r"not linear in `dy`.*no kernels for gpu\(0\)"):
            gs.ops.lower_bound(mx.sym.var("x"), 1)
    assert mx.current_context() == mx.cpu()
    assert '"op": "gradsmith"' in gs.ops.rbf(mx.sym.var("x")).tojson()


def test_a_graph_names_shapes_that_do_not_broadcast():
    with pytest.raises(mx.MXNetError, match=r"`prelu` have shapes that do not broadcast"):
        block_of(gs.ops.prelu, "hybridized")(mx.nd.ones((2, 3)), mx.nd.ones(2))


ONES = mx.nd.ones((2, 2))
BAD_CALLS = {
    "sparse array": lambda: gs.ops.rbf(ONES.tostype("csr")),
    "NDArrays and Symbols": lambda: gs.ops.prelu(ONES, mx.sym.var("w")),
    "comes from numpy": lambda: gs.ops.prelu(ONES, np.ones(2)),
    "several devices": lambda: gs.ops.prelu(ONES, ONES.as_in_context(mx.cpu(1))),
    "bfloat16": lambda: gs.ops.rbf(mx.nd.amp_cast(ONES, dtype=np.dtype([("bfloat16", np.uint16)]))),
    "requires grad": lambda: gs.ops.leaky_relu(ONES, slope=leaves([1])[0]),
    "Symbols have none": lambda: gs.ops.rbf.explain(mx.sym.var("x")),
    "needs its inputs' shapes": lambda: gs.ops.prelu.vjp(1, mx.sym.var("x"), mx.sym.var("w")),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises(gs.GradsmithError, match=rf"{message}.*\n."):
        BAD_CALLS[message]()
    assert gs.ops.sign_ste(ONES).sum().asscalar() == 4


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("source", ["parameter", "input"])
def test_an_option_that_would_lose_a_gradient_warns(hybrid, source):
    class Net(mx.gluon.HybridBlock):
        def __init__(self, learned, stop):
            super().__init__()
            self.w, self.stop = self.params.get("w", shape=1, init="ones", differentiable=learned), stop

        def hybrid_forward(self, F, x, given, w):
            slope = 0.5 * (w if source == "parameter" else given)
            return gs.ops.leaky_relu(x * w * given, slope=F.stop_gradient(slope) if self.stop else slope)

    def run(learned, stop=False):
        net, x, given = Net(learned, stop), mx.nd.ones(1) * -2, mx.nd.ones(1)
        net.initialize()
        net.hybridize(hybrid)
        if learned:
            given.attach_grad()
        with mx.autograd.record():
            assert net(x, given * 1).asscalar() == -1

    run(learned=False)
    run(learned=True, stop=True)
    with pytest.warns(UserWarning, match="Option `slope` of `leaky_relu` is computed from something"):
        run(learned=True)
