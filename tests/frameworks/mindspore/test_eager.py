"""Ops in PyNative mode, on either path."""

import gc
import weakref

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

import gradsmith as gs
from gradsmith.compiler.primitives import BASIC
from gradsmith.frameworks.mindspore import cells, operators
from gradsmith.kernels import cpu
from gradsmith.kernels.cpu import target
from tests.conformance.backend import assert_close, assert_equal, f32
from tests.conformance.backends.mindspore import only
from tests.conformance.test_cases import not_the_derivative


@pytest.fixture(params=["kernels", "portable"])
def _each_path(request):
    with only(request.param):
        yield


each_path = pytest.mark.usefixtures("_each_path")


def test_the_dialect_has_every_basic_primitive():
    assert set(cells.DIALECT.templates) >= BASIC


@each_path
def test_integer_inputs_get_the_gradients_of_the_rule():
    x, y = Tensor([1, 2, 3], ms.int32), Tensor([2, 3, 5], ms.int32)
    value, (dx, dy) = ms.value_and_grad(lambda x, y: not_the_derivative(x, y), (0, 1))(x, y)
    assert_equal(value.asnumpy(), [6, 17, 43])
    assert_equal(dx.asnumpy(), [1, 1, 1])
    assert_equal(dy.asnumpy(), [4, 6, 10])


@each_path
def test_grad_operation_takes_a_strided_sens():
    gradient = ops.GradOperation(sens_param=True)(lambda x: gs.ops.lower_bound(x, 1.0))
    dx = gradient(Tensor(f32([[0, 0], [2, 0]])), Tensor(f32([[-1, 3], [2, -4]])).T)
    assert_equal(dx.asnumpy(), [[-1, 0], [3, -4]])


@each_path
def test_the_result_may_be_modified_in_place():
    x = Tensor(f32([1, 2]))
    y = gs.op(lambda x: x)(x)
    y[0] = 5
    assert_equal(y.asnumpy(), [5, 2])
    assert_equal(x.asnumpy(), [1, 2])
    constant = gs.op(lambda x: 7)
    constant(Tensor(f32(1))).copy_(Tensor(f32(0)))
    assert_equal(constant(Tensor(f32(1))).asnumpy(), 7)


@each_path
def test_to_float_leaves_the_arithmetic_in_float32():
    layer = gs.mindspore.Layer(gs.op(lambda x: (x * 4096 * 4096 + 4096) / 4096 - 4096 * x))
    assert_equal(nn.SequentialCell([layer]).to_float(ms.float16)(Tensor(f32([1, 3]))).asnumpy(), [1, 1])


@each_path
def test_an_input_is_not_kept_alive():
    x = Tensor(f32([1, 2]))
    reference = weakref.ref(x)
    gs.op(lambda x: x * x)(x).asnumpy()
    del x
    gc.collect(0)
    assert reference() is None


def test_a_long_sum_keeps_its_digits():
    total = operators.sum_to(Tensor(np.full((100_000, 2), 0.1, np.float32)), (2,))
    assert_close(total.asnumpy(), [10_000, 10_000])


def test_kernels_save_bits_through_the_saved_tensor_hooks():
    saved = []

    def value(x):
        with ms.saved_tensors_hooks(
            lambda tensor: saved.append(tensor.nbytes) or tensor, lambda tensor: tensor
        ):
            return gs.ops.sign_ste(x)

    x = np.linspace(-2, 2, 80, dtype=np.float32)
    with only("kernels"):
        assert_equal(ms.grad(value)(Tensor(x)).asnumpy(), abs(x) <= 1)
    assert saved == [10]


def test_a_kernel_refuses_a_tensor_with_no_memory():
    freed = gs.ops.rbf(Tensor(f32([1, 2])))
    freed.untyped_storage().resize_(0)
    for x in (freed, ms.common.initializer.initializer("ones", (2,))):
        with only("kernels"), pytest.raises(gs.GradsmithError, match="`x` of `rbf` has no memory"):
            gs.ops.rbf(x)


def test_a_kernel_that_cannot_load_gives_way_to_the_portable_path(monkeypatch):
    monkeypatch.setattr(cpu, "_warned", set())
    monkeypatch.setattr(target, "undefined_symbols", lambda code: {"roundevenf"})
    with pytest.warns(UserWarning, match="takes the portable path"):
        assert_equal(gs.op(lambda x: x * 3)(Tensor(f32([1, 2]))).asnumpy(), [3, 6])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: {"x": Tensor(np.ones(2, np.complex64))}, "has the dtype complex64"),
        (lambda x: {"x": x.reshape(1, 2).to_coo()}, "is sparse"),
        (lambda x: {"x": x, "slope": ms.Parameter(Tensor(0.5))}, "options get no gradient"),
    ],
)
def test_bad_operands_are_named(arguments, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.ops.leaky_relu(**arguments(Tensor(f32([1, 2]))))


def leaky(x, slope):
    return gs.ops.leaky_relu(x, slope=slope * 2)


def test_a_tensor_option_raises_only_if_its_gradient_is_wanted():
    x, slope = Tensor(f32([-2, 2])), Tensor(f32(0.25))
    assert_equal(ms.grad(leaky, 0)(x, slope).asnumpy(), [0.5, 1])
    with pytest.raises(gs.GradsmithError, match="Option `slope` of `leaky_relu` requires grad"):
        ms.grad(leaky, 1)(x, slope).asnumpy()


def test_a_bfloat16_option_passes_through_a_gradient():
    slope = ops.cast(Tensor(f32(0.5)), ms.bfloat16)
    dx = ms.grad(lambda x, slope: gs.ops.leaky_relu(x, slope=slope))(Tensor(f32([-2, 2])), slope)
    assert_equal(dx.asnumpy(), [0.5, 1])


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_refuses_an_op_only_while_it_draws_noise(reentrant):
    layer = gs.mindspore.Layer(gs.ops.rrelu, lower=0.25, upper=0.75)
    gradient = ms.grad(lambda x: ms.recompute(layer, x, use_reentrant=reentrant))
    assert_equal(gradient(Tensor(f32([-1, 1]))).asnumpy(), [0.5, 1])
    layer.set_train()
    with pytest.raises(gs.GradsmithError, match="`rrelu` draws noise inside `recompute`"):
        gradient(Tensor(f32([-1, 1]))).asnumpy()


def test_the_portable_remainder_is_exact_past_the_size_that_mindspore_documents():
    a, b = np.random.default_rng(0).standard_normal((2, 3 << 20), np.float32) * f32([[1000], [0.1]])
    with gs.config(kernels=False):
        assert np.array_equal(gs.op(lambda a, b: a % b)(Tensor(a), Tensor(b)).asnumpy(), a % b)
