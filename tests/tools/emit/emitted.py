"""Runs emitted modules through the conformance suite's back ends, with gradsmith not importable."""

import functools
import inspect
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.compiler.source import load_module
from tests.conformance import test_catalogue as catalogue
from tests.conformance import test_random_ops as random_ops
from tests.conformance.backend import assert_close, assert_equal, assert_no_gradient, assert_same, f32
from tests.conformance.catalogue import RECORDS
from tests.conformance.test_formats import every_step, noisy, probe_steps

# For frameworks that are slow to compile. Between them these have every kind of rule and option.
FEW_RECORDS = ("elu", "mish", "lsq", "qrelu", "clip_grad", "spike_ste", "gelu tanh", "gaussian_likelihood")


@contextmanager
def without_gradsmith():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "gradsmith"]:
            patch.setitem(sys.modules, name, None)
        yield


@functools.cache
def emitted(op, target):
    text = gs.emit(op, target)
    if target == "gradsmith":
        return load_module(text, {})
    with without_gradsmith():
        return load_module(text, {})


class Emitting:
    """A back end that runs the emitted function in the op's place."""

    def __init__(self, backend, target, random_ops=6, records=RECORDS):
        self.backend, self.target, self.random_ops, self.records = backend, target, random_ops, records

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def function(self, op):
        function = getattr(emitted(op, self.target), op.__name__.replace("<lambda>", "lambda1"))
        if self.target == "jax" and "key" not in inspect.signature(function).parameters:
            return lambda *inputs, key=None, **options: function(*inputs, **options)
        return function

    def run(self, op, *inputs, dy=None, **options):
        fixed = {name: options.pop(name) for name in ("bits", "approximate") if name in options}
        function = self.function(gs.op(functools.partial(op, **fixed)) if fixed else op)
        if self.target == "gradsmith":
            return self.backend.run(function, *inputs, dy=dy, **options)
        with without_gradsmith():
            return self.backend.run(function, *inputs, dy=dy, **options)


@gs.op
def bounded_product(x, scale):
    return x * gs.ops.lower_bound(scale, 1.0)


@gs.op
def bounded_twice(x):
    return 3 * gs.ops.lower_bound(x, 1.0) - gs.ops.lower_bound(x, 1.0)


@gs.op
def shifted(x, by=0.1, *, gain=2.0):
    return gain * (x + by)


@gs.op
def jitter(x):
    return x * gs.uniform()


@gs.op
def jitter_by_column(x, scale):
    return x * jitter(scale)


@gs.op
def noisy_rule(x):
    return x * gs.uniform()


@noisy_rule.grad
def _(dy, x):
    return dy * (noisy_rule(x) + 10 * gs.floor(1000 * gs.uniform()))


def underscored(name):
    """An op whose names a class would change, or a rule would replace."""

    def function(_, __y, *, __x=2.0):
        return _ * __y * __x

    function.__name__ = name
    return gs.op(function).with_grad(lambda dy, _, __y, *, __x: (5 * dy * __x, None))


def assert_underscores_work(emitting, name):
    op, x, options = underscored(name), f32([1, 2]), {"__x": 3.0}
    y, (dx, _) = emitting.run(op, x, x.copy(), **options)
    assert_equal(y, [3, 12])
    assert_equal(dx, [15, 15])
    module = emitted(op, emitting.target)
    for kind in set(getattr(module, "__all__", ())) - {name}:
        assert_equal(emitting.backend.run(getattr(module, kind)(**options), x, x.copy()).value, [3, 12])


class InEveryMode:
    """Needs the fixture `emitting`."""

    def test_sign_and_its_option(self, emitting):
        x = f32([-2, -1, 0, 0.5, 1, 2])
        y, (dx,) = emitting.run(gs.ops.sign_ste, x)
        assert_equal(y, [-1, -1, 1, 1, 1, 1])
        assert_equal(dx, [0, 1, 1, 1, 1, 0])
        assert_equal(emitting.run(gs.ops.sign_ste, x, clip=0.5).gradients[0], [0, 0, 1, 1, 0, 0])
        assert_equal(emitting.run(gs.ops.sign_ste, x, clip=None).gradients[0], [1] * 6)

    @pytest.mark.parametrize("name", ["_", "__f"])
    def test_names_with_underscores(self, emitting, name):
        assert_underscores_work(emitting, name)

    def test_lower_bound_reads_the_sign_of_dy(self, emitting):
        for dy, expected in (([0, 2, 15], [0, 2, 0]), ([-1, -1, -1], [-1, -1, -1])):
            y, (dx, dbound) = emitting.run(gs.ops.lower_bound, f32([1, 2, 3]), f32([0, 1, 5]), dy=f32(dy))
            assert_equal(y, [1, 2, 5])
            assert_equal(dx, expected)
            assert_no_gradient(dbound)

    def test_a_nested_rule_sees_the_summed_gradient(self, emitting):
        # Element by element, the columns would get -1 and -3.
        x = f32([[2, 1], [-1, -3]])
        y, (dx, dscale) = emitting.run(bounded_product, x, f32([0.5, 0.5]))
        assert_equal(y, x)
        assert_equal(dx, np.ones((2, 2)))
        assert_equal(dscale, [0, -2])

    def test_backward_sees_the_draw_of_forward(self, emitting):
        x = -np.ones(500, np.float32)
        y, (dx,) = emitting.run(gs.ops.rrelu, x, lower=0.25, upper=0.5, training=True)
        assert_equal(dx, -y)
        assert 0.25 <= dx.min() < 0.27
        assert 0.48 < dx.max() <= 0.5


class InOneMode:
    """Needs the fixture `main`."""

    def test_the_catalogue_matches_its_mathematics(self, main):
        for name in main.records:
            catalogue.test_op_matches_its_mathematics_and_stays_finite(main, name)

    def test_random_ops_match_the_reference(self, main):
        with np.errstate(all="ignore"):
            random_ops.test_random_composite_ops_agree_with_float64(main)

    @pytest.mark.parametrize("name", ["div", "mod", "round", "clip", "logic"])
    def test_edges(self, main, name):
        with np.errstate(all="ignore"):
            random_ops.test_exact_primitive_on_every_pair_of_edges(main, name)

    def test_number_formats_keep_their_bits(self, main):
        probe_steps(lambda x: main.run(every_step, x).value)

    def test_a_rule_replays_normal_noise(self, main):
        y, (dx,) = main.run(noisy, np.zeros(50, np.float32))
        assert_close(dx, y, atol=1e-6)
        assert y.std() > 0.5

    def test_two_calls_of_a_rule_stay_apart(self, main):
        assert_equal(main.run(bounded_twice, f32([0, 2])).gradients[0], [-1, 2])

    def test_numbers_round_to_the_compute_dtype(self, main):
        x = np.array([1.0, 2.0])
        assert_same(main.run(shifted, x, 0.1, gain=0.3).value, 0.3 * (x + 0.1))

    @pytest.mark.parametrize("op", [gs.ops.prelu, bounded_product])
    def test_each_result_has_its_own_dtype(self, main, op):
        y, (dx, dweight) = main.run(op, np.array([[-2, -3]], np.float16).T, f32([1.5]))
        assert_same(y, np.array([[-3, -4.5]], np.float16).T)
        assert_same(dx, np.full((2, 1), 1.5, np.float16))
        assert_same(dweight, f32([-5]))

    def test_the_result_is_rounded_once(self, main):
        # Through float32 the sum would land on a tie, and go down to 1.
        y, _ = main.run(shifted, np.ones(1, np.float16), np.array([2**-11 + 2**-40]), gain=1.0)
        assert_same(y, np.array([1 + 2**-10], np.float16))

    def test_integers_become_floats(self, main):
        y, (_, dby) = main.run(shifted, np.array([1, 2], np.int32), f32([0.5]))
        assert_same(y, f32([3, 5]))
        assert_same(dby, f32([4]))

    def test_nested_noise_has_the_shape_of_its_own_inputs(self, main):
        y, (_, dscale) = main.run(jitter_by_column, np.ones((3, 20), np.float32), np.ones(20, np.float32))
        assert (y == y[0]).all()
        assert len(set(y[0])) > 15
        assert_close(dscale, 3 * y[0])

    def test_a_rule_replays_a_draw_and_adds_its_own(self, main):
        y, (dx,) = main.run(noisy_rule, np.ones(50))
        assert_close(dx % 10, y, atol=1e-9)
        assert len(set(dx // 10)) > 40
