"""Emitted modules in the frameworks of the main environment."""

import importlib

import jax
import mindspore as ms
import numpy as np
import pytest
import tensorflow as tf
import torch

import gradsmith as gs
from tests.conformance.backend import (
    Backend,
    Outcome,
    assert_close,
    assert_equal,
    assert_no_gradient,
    f32,
    is_float,
)
from tests.conformance.backends.mindspore import MindSpore, graph_mode
from tests.tools.emit import results
from tests.tools.emit.emitted import FEW_RECORDS, Emitting, InEveryMode, InOneMode, emitted, jitter, shifted


def backends(framework):
    return importlib.import_module(f"tests.conformance.backends.{framework}").BACKENDS


class Torch(Backend):
    """The conformance suite's back ends insist that one of gradsmith's own paths runs."""

    name = "torch"
    dtypes = ("float16", "float32", "float64")

    def run(self, op, *inputs, dy=None, **options):
        given = [
            torch.tensor(x.copy(), requires_grad=is_float(x)) if np.ndim(x) or is_float(x) else x
            for x in inputs
        ]
        y = op(*given, **options)
        if y.requires_grad:
            y.backward(torch.ones_like(y) if dy is None else torch.tensor(dy.copy()))
        gradients = (getattr(x, "grad", None) for x in given)
        return Outcome(y.detach().numpy(), tuple(None if dx is None else dx.numpy() for dx in gradients))


MAIN = [
    Emitting(Torch(), "torch", 24),
    Emitting(MindSpore("pynative", "portable"), "mindspore", 6, FEW_RECORDS),
    Emitting(backends("jax")[0], "jax", 4, FEW_RECORDS),
    Emitting(backends("tensorflow")[0], "tensorflow"),
    Emitting(backends("numpy")[0], "gradsmith", 48),
]
COMPILED = [
    *(Emitting(MindSpore(mode, "portable"), "mindspore") for mode in ("graph", "jit")),
    *(Emitting(backend, "tensorflow") for backend in backends("tensorflow")[1:]),
]


@pytest.fixture(params=[*MAIN, *COMPILED], ids=lambda one: one.name)
def emitting(request):
    return request.param


@pytest.fixture(params=MAIN, ids=lambda one: one.target)
def main(request):
    return request.param


@pytest.fixture(autouse=True)
def _away_from_the_checkout(monkeypatch, tmp_path):
    """MindSpore leaves a dump wherever a graph fails to compile."""
    monkeypatch.chdir(tmp_path)


class TestMeaning(InEveryMode, InOneMode, results.WithSeveralResults):
    pass


@pytest.mark.parametrize("one", [MAIN[0], MAIN[2], MAIN[4]], ids=lambda one: one.target)
def test_a_rule_that_is_not_linear_does_not_run_for_an_unused_result(one):
    inputs = results.with_decayed, f32([1, 2]), f32([3, 4])
    _, (dx, dw) = results.run(one, results.first_of, *inputs)
    assert_equal(dx, [2, 4])
    assert_no_gradient(dw)
    assert_equal(results.run(one, results.mixed, *inputs).gradients[1], [5, 6])


@pytest.mark.parametrize("one", [*MAIN[1:4], *COMPILED], ids=lambda one: one.name)
def test_a_second_derivative_raises(one):
    with pytest.raises(Exception, match="first-order gradients only"):
        one.second_derivative(one.function(gs.ops.rbf), f32([0.5, 1]))


class TestTorch:
    def test_a_second_derivative_raises_though_dy_is_constant(self):
        x = torch.tensor([0.5, 1], requires_grad=True)
        (dx,) = torch.autograd.grad(emitted(gs.ops.rbf, "torch").rbf(x).sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="first-order gradients only"):
            torch.autograd.grad((dx + x).sum(), x)

    def test_transforms_keep_the_rule_even_when_compiled(self):
        sign, bound = (
            emitted(gs.ops.sign_ste, "torch").sign_ste,
            emitted(gs.ops.lower_bound, "torch").lower_bound,
        )
        x = torch.tensor([0.5, 2])
        assert torch.vmap(torch.func.grad(sign))(x).tolist() == [1, 0]
        assert torch.vmap(torch.func.grad(lambda x: -bound(x, 1)))(x).tolist() == [-1, -1]
        gradient = torch.func.grad(lambda x: sign(x).sum())
        assert torch.compile(gradient, backend="aot_eager", fullgraph=True)(x).tolist() == [1, 0]

    def test_nothing_is_aliased(self):
        x, by, dy = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), torch.ones(2)
        y = emitted(gs.ops.reverse_grad, "torch").reverse_grad(x)
        y += 1
        assert x.tolist() == [1, 1]
        emitted(gs.op(lambda a, b: a + b), "torch").lambda1(x, by).backward(dy)
        assert len({tensor.data_ptr() for tensor in (x.grad, by.grad, dy)}) == 3

    def test_the_layer_follows_its_mode_and_attributes(self):
        layer, x = emitted(gs.ops.rrelu, "torch").Rrelu(lower=0.25, upper=0.5), -torch.ones(50)
        assert layer(x).unique().numel() > 40
        layer.upper = 0.75
        assert layer.eval()(x).unique().tolist() == [-0.5]

    def test_bad_options_are_refused(self):
        function, x = emitted(shifted, "torch").shifted, torch.ones(2)
        assert function(x, 1, gain=torch.tensor(3.0)).tolist() == [6, 6]
        for gain in (torch.ones(2), torch.ones((), requires_grad=True)):
            with pytest.raises(ValueError, match="`gain` must be a scalar that needs no gradient"):
                function(x, gain=gain)
        with pytest.raises(TypeError, match="None"):
            function(x, gain=None)


class TestMindSpore:
    def test_the_layer_follows_its_mode_and_refuses_assignment(self):
        layer, x = (
            emitted(gs.ops.rrelu, "mindspore").Rrelu(lower=0.25, upper=0.75),
            ms.Tensor(-np.ones(50, "f")),
        )
        with graph_mode():
            assert set(layer.set_train(False)(x).asnumpy()) == {-0.5}
            assert len(set(layer.set_train()(x).asnumpy())) > 40
        with pytest.raises(AttributeError, match="would keep the old `upper`"):
            layer.upper = 1.0

    def test_without_a_seed_a_function_called_twice_by_name_draws_twice(self, monkeypatch):
        monkeypatch.setitem(ms.set_seed.__globals__, "_GLOBAL_SEED", None)
        function = emitted(jitter, "mindspore").jitter

        @ms.jit
        def twice(x):
            return function(x) - function(x)

        assert twice(ms.Tensor(np.ones(8, "f"))).asnumpy().all()

    @pytest.mark.parametrize("seed", [None, 1])
    def test_two_calls_in_a_graph_draw_twice(self, seed, monkeypatch):
        monkeypatch.setitem(ms.set_seed.__globals__, "_GLOBAL_SEED", seed)
        module = emitted(jitter, "mindspore")
        first, second = module.Jitter(), module.Jitter()

        @ms.jit
        def draws(x):
            return ms.ops.stack([module.jitter(x), module.jitter(x), first(x), second(x)])

        assert len(np.unique(draws(ms.Tensor(np.ones(8, "f"))).asnumpy(), axis=0)) == 4

    def test_an_eager_derivative_of_a_compiled_gradient_raises(self):
        rbf = emitted(gs.ops.rbf, "mindspore").rbf

        @ms.jit
        def first(x):
            return ms.grad(rbf)(x)

        with pytest.raises(Exception, match="first-order gradients only"):
            ms.grad(first)(ms.Tensor(f32([0.5])))

    def test_an_option_may_be_a_parameter_that_is_not_learned(self):
        function, x = emitted(shifted, "mindspore").shifted, ms.Tensor(f32([1]))
        gain = ms.Parameter(ms.Tensor(np.float32(2)), "gain")
        with pytest.raises(ValueError, match="needs no gradient"):
            function(x, gain=gain)
        gain.requires_grad = False

        @ms.jit
        def compiled(x):
            return function(x, 1, gain=gain)

        assert compiled(x).item() == 4
        ms.ops.assign(gain, ms.Tensor(np.float32(3)))
        assert compiled(x).item() == 6

    def test_a_graph_keeps_float64_numbers(self):
        x = np.array([1.0, 2.0])
        assert_equal(COMPILED[1].run(shifted, x, gain=0.3).value, 0.3 * (x + 0.1))


class TestJax:
    def test_vmap_and_a_traced_option(self):
        sign = emitted(gs.ops.sign_ste, "jax").sign_ste
        slopes = jax.jit(jax.vmap(jax.grad(lambda x, clip: sign(x, clip=clip))))(f32([2, 2]), f32([1, 3]))
        assert slopes.tolist() == [0, 1]
        with pytest.raises(ValueError, match="needs no gradient"):
            jax.grad(lambda clip: sign(0.5, clip=clip))(1.0)

    def test_noise_needs_a_key(self):
        with pytest.raises(TypeError, match="`key=`"):
            emitted(jitter, "jax").jitter(f32([1]))


class TestTensorFlow:
    def test_the_layer_follows_its_mode(self):
        layer, x = emitted(gs.ops.rrelu, "tensorflow").Rrelu(lower=0.25, upper=0.75, name="a"), -tf.ones(50)
        assert set(layer.call(x).numpy()) == {-0.5}
        assert len(set(layer.call(x, training=True).numpy())) > 40
        assert layer.get_config()["upper"] == 0.75

    def test_forward_mode_raises_in_a_graph_too(self):
        def forward(x):
            with tf.autodiff.ForwardAccumulator(x, x):
                return rbf(x)

        rbf = emitted(gs.ops.rbf, "tensorflow").rbf
        for function in (forward, tf.function(forward, autograph=False)):
            with pytest.raises(NotImplementedError, match="in reverse mode"):
                function(tf.ones(2))

    def test_vectorized_map_gives_the_value_and_refuses_the_gradient(self):
        sign, x = emitted(gs.ops.sign_ste, "tensorflow").sign_ste, tf.Variable([0.5, -2.0])
        assert_equal(tf.vectorized_map(sign, x + 0).numpy(), [1, -1])
        with tf.GradientTape() as tape, pytest.raises(NotImplementedError, match=r"Use `tf\.map_fn`"):
            tape.gradient(tf.vectorized_map(sign, x + 0), x)

    def test_a_gathered_gradient_is_summed_before_the_rule(self):
        x = tf.Variable([0.0, 0.0])
        with tf.GradientTape() as tape:
            y = tf.gather(emitted(gs.ops.lower_bound, "tensorflow").lower_bound(x, 1.0), [0, 0, 1])
        assert_equal(tape.gradient(y, x, tf.constant([2.0, -1, -1])).numpy(), [0, -1])

    def test_a_saved_model_keeps_the_rule(self, tmp_path):
        model, x = tf.Module(), tf.Variable([0.5, 2.0])
        sign = emitted(gs.ops.sign_ste, "tensorflow").sign_ste
        model.call = tf.function(lambda x: sign(x), input_signature=[tf.TensorSpec([None])])
        tf.saved_model.save(model, str(tmp_path))
        for one in (model, tf.saved_model.load(str(tmp_path))):
            with tf.GradientTape(persistent=True) as tape:
                y = one.call(x)
            assert_close(tape.gradient(y, x).numpy(), [1, 0])
