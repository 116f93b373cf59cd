"""Ops in compiled graphs."""

from concurrent.futures import ThreadPoolExecutor

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import Tensor, nn, ops

import gradsmith as gs
from gradsmith.frameworks.mindspore.graph import custom
from tests.conformance.backend import assert_close, assert_equal, f32
from tests.conformance.backends.mindspore import graph_mode, only
from tests.conformance.test_cases import not_the_derivative
from tests.frameworks.mindspore.test_eager import leaky
from tests.kernels.cpu.harness import unloadable_kernels
from tests.processes import run_python


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    """MindSpore writes a dump into the working directory when a graph fails to compile."""
    monkeypatch.chdir(tmp_path)


FIRST_USE = """
import mindspore as ms, numpy as np, gradsmith as gs

class Net(ms.nn.Cell):
    def construct(self, x):
        return gs.ops.sign_ste(x, clip=0.5)

ms.set_context(mode=ms.GRAPH_MODE)
x = ms.Tensor(np.array([-2, 0.25], np.float32))
print(Net()(x), ms.grad(Net())(x), x * 2.0)
"""


def test_a_graph_may_be_the_first_use_and_needs_no_compiler(tmp_path):
    script = tmp_path / "first.py"
    script.write_text(FIRST_USE)
    code = "import os, runpy, sys; os.dup2(1, 2); runpy.run_path(sys.argv[1], run_name='__main__')"
    output = run_python(code, script, env={"CXX": str(tmp_path / "missing"), "GLOG_v": "3"})
    assert output.splitlines()[-1] == "[-1.  1.] [0. 1.] [-4.   0.5]"
    assert "[ERROR]" not in output


def test_a_graph_with_kernels_may_return_none():
    @ms.jit
    def gradients(x, bound):
        return gs.ops.lower_bound.vjp(-x, x, bound)

    with only("kernels"):
        dx, dbound = gradients(Tensor(f32([-1, 1, 3])), Tensor(f32(2)))
    assert_equal(dx.asnumpy(), [0, -1, -3])
    assert dbound is None


def test_grad_operation_on_integers_in_graph_mode():
    class Net(nn.Cell):
        def construct(self, x, y):
            return not_the_derivative(x, y)

    with graph_mode(), only("kernels"):
        dx, dy = ops.GradOperation(get_all=True)(Net())(
            Tensor([1, 2, 3], ms.int32), Tensor([2, 3, 5], ms.int32)
        )
    assert_equal(dx.asnumpy(), [1, 1, 1])
    assert_equal(dy.asnumpy(), [4, 6, 10])


def test_pynative_takes_one_derivative_of_a_compiled_op_and_refuses_a_second():
    @ms.jit
    def value(x):
        return gs.ops.sign_ste(x)

    x = Tensor(f32([0.5, 2]))
    assert_equal(ms.grad(value)(x).asnumpy(), [1, 0])
    with pytest.raises(gs.GradsmithError, match=r"both `ms\.grad` calls inside"):
        ms.grad(ms.grad(value))(x)


def test_a_dynamic_size_may_turn_out_to_broadcast():
    def value(x, weight):
        return gs.ops.prelu(x, weight)

    @ms.jit
    @ms.enable_dynamic(
        x=Tensor(shape=[None, 3], dtype=ms.float32), weight=Tensor(shape=[None], dtype=ms.float32)
    )
    def gradient(x, weight):
        return ms.grad(value, 1)(x, weight)

    x = -np.arange(6, dtype=np.float32).reshape(2, 3)
    assert_equal(gradient(Tensor(x), Tensor(f32([1, 2, 3]))).asnumpy(), [-3, -5, -7])
    assert_equal(gradient(Tensor(x[:1]), Tensor(f32([1]))).asnumpy(), [-3])


@pytest.mark.parametrize("seed", [None, 1])
def test_each_call_and_each_run_draws_its_own_noise(seed, monkeypatch):
    # `ms.set_seed` cannot be undone. After it, a Cell draws once a run, as `nn.Dropout` does.
    monkeypatch.setitem(ms.set_seed.__globals__, "_GLOBAL_SEED", seed)
    noise, layer = gs.op(lambda x: gs.uniform()), gs.mindspore.Layer(gs.ops.rrelu).set_train()
    other = layer if seed is None else gs.mindspore.Layer(gs.ops.rrelu).set_train()

    @ms.jit
    def draws(x):
        return ops.stack([noise(x), noise(x), layer(x), other(x)])

    x = Tensor(-np.ones(4, np.float32))
    assert len(np.unique(np.concatenate([draws(x).asnumpy() for _ in range(2)]), axis=0)) == 8


def test_a_mutable_number_is_a_run_time_option():
    @ms.jit
    def value(x, slope):
        return gs.ops.leaky_relu(x, slope=slope)

    for slope in (0.5, 0.25):
        assert_equal(value(Tensor(f32([-2, 2])), ms.mutable(slope)).asnumpy(), [-2 * slope, 2])


def test_the_switch_for_kernels_reaches_a_branch():
    @ms.jit
    def value(x):
        return gs.ops.rbf(x) if x.sum() > 0 else x

    with only("portable"):
        assert_close(value(Tensor(f32([1]))).asnumpy(), [np.exp(-1)])


def test_vmap_of_a_gradient_keeps_the_rule():
    def value(x):
        return gs.ops.sign_ste(x)

    with only("kernels"):
        assert_equal(ms.vmap(ms.grad(value))(Tensor(f32([[0.5, 2], [-3, 0]]))).asnumpy(), [[1, 0], [0, 1]])


def test_an_error_keeps_its_type_and_words():
    @ms.jit
    def value(x):
        return gs.ops.sign_ste(x, clipp=1.0)

    with pytest.raises(gs.GradsmithError, match="Did you mean `clip`"):
        value(Tensor(f32([1])))


def test_tracing_is_refused():
    @ms.jit(capture_mode="trace")
    def traced(x):
        with pytest.raises(gs.GradsmithError, match="would drop its rule"):
            gs.ops.sign_ste(x)
        return x + x

    # Tracing reads the source of every frame on the stack, and a test worker's own frames have none.
    with ThreadPoolExecutor(1) as thread:
        assert_equal(thread.submit(traced, Tensor(f32([1]))).result().asnumpy(), [2])


def test_an_op_that_a_graph_has_seen_still_runs_as_python():
    assert gs.ops.prelu.__ms_class__
    assert_equal(gs.ops.prelu.vjp(1.0, f32([-1, 1]), weight=0.5)[0], [0.5, 1])
    compiled = torch.compile(lambda x: gs.ops.prelu(x, 0.5), fullgraph=True, backend="eager")
    assert compiled(torch.tensor([-1.0, 1])).tolist() == [-0.5, 1]


def test_a_white_list_of_libraries_is_respected(monkeypatch, tmp_path):
    assert custom.unavailable() is None
    monkeypatch.setenv("MS_CUSTOM_AOT_WHITE_LIST", str(tmp_path))
    assert "MS_CUSTOM_AOT_WHITE_LIST" in custom.unavailable()


def test_a_tensor_option_raises_only_if_its_gradient_is_wanted():
    @ms.jit
    def gradient(x, slope, position):
        return ms.grad(leaky, position)(x, slope)

    x, slope = Tensor(f32([-2, 2])), Tensor(f32(0.25))
    assert_equal(gradient(x, slope, 0).asnumpy(), [0.5, 1])
    with pytest.raises(gs.GradsmithError, match="Option `slope` of `leaky_relu` requires grad"):
        gradient(x, slope, 1).asnumpy()


@pytest.mark.parametrize("transform", [lambda f, x: ms.jvp(f, x, x)[1], lambda f, x: ms.jacfwd(f)(x)])
def test_forward_mode_refuses_a_rule_that_is_not_linear(transform):
    def value(x):
        return gs.ops.clip_grad(x, limit=0.5)

    with pytest.raises(gs.GradsmithError, match="`clip_grad` has no forward-mode derivative"):
        transform(value, Tensor(f32([1, 2]))).asnumpy()


def test_forward_mode_allows_such_a_rule_where_no_tangent_reaches_it():
    weight = ms.Parameter(Tensor(f32(0.5)), "weight")

    def value(x):
        return gs.ops.prelu(x, gs.ops.lower_bound(weight, 2.0))

    assert_equal(ms.jvp(value, Tensor(f32([-1, 1])), Tensor(f32([3, 4])))[1].asnumpy(), [6, 4])


@pytest.mark.parametrize("compile", [lambda function: function, ms.jit], ids=["pynative", "jit"])
def test_a_backward_kernel_that_cannot_load_affects_only_its_own_op(compile):
    x, square = Tensor(f32([1, 2])), gs.op(lambda x: x * x)

    def loss(x):
        return square(x).sum()

    with unloadable_kernels(after=1), pytest.warns(UserWarning, match="takes the portable path"):
        assert_equal(ms.grad(compile(loss))(x).asnumpy(), [2, 4])
    assert "could not be loaded" in square.explain(x)
    with only("kernels"):
        assert_equal(ms.grad(lambda x: gs.op(lambda x: x * 3)(x).sum())(x).asnumpy(), [3, 3])


def test_forward_mode_inside_a_graph_warns_of_such_a_rule():
    def clipped(x):
        return gs.ops.clip_grad(x, limit=0.5)

    def tangent(x):
        return ms.jvp(clipped, x, x)[1]

    class Net(nn.Cell):
        def construct(self, x):
            return tangent(x)

    x = Tensor(f32([1, 2]))
    with pytest.warns(UserWarning, match="`clip_grad`, whose rule is not linear"):
        ms.jit(tangent)(x)
    with graph_mode(), pytest.warns(UserWarning, match="A tangent through that op is wrong"):
        Net()(x)
