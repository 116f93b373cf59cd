"""Emitted ops with reductions. One module has to serve every shape."""

import jax
import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.language.maths.reductions import mean_by_first_axis
from tests.conformance import test_reductions as reductions
from tests.conformance.backend import assert_close, assert_equal, f32
from tests.tools.emit.emitted import emitted
from tests.tools.emit.test_emit_frameworks import COMPILED, MAIN, _away_from_the_checkout  # noqa: F401

IN_PROCESS = [MAIN[0], MAIN[-1]]


def each(emitters):
    return pytest.mark.parametrize("emitting", emitters, ids=lambda one: f"{one.target}-{one.name}")


def assert_as_the_op(emitting, op, *shapes):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=shape) for shape in shapes]
    dy = random.normal(size=np.broadcast_shapes(*shapes))
    value, gradients = emitting.run(op, *inputs, dy=dy)
    assert_close(value, op(*inputs), 1e-9, 1e-12)
    for actual, expected in zip(gradients, op.vjp(dy, *inputs), strict=True):
        assert_close(actual, expected, 1e-9, 1e-12)


@gs.op
def everything(x, w):
    """Its axes count from either end, and its rules are not linear, and see a run's sum."""
    scale = gs.ops.clip_grad(gs.sum(w, 0) + gs.amax(w), limit=1.0)
    return reductions.clipped_by_norm(x * scale) * gs.mean(x, None) + gs.amin(x * w, group=2)


@each([*MAIN, *COMPILED])
def test_in_every_mode(emitting):
    assert_as_the_op(emitting, everything, (2, 3, 5), (3, 5))


@each(MAIN)
@pytest.mark.parametrize("shapes", [((2, 3), (2, 1)), ((2, 3), (1,)), ((1,), (2, 3)), ((1, 1), (1,))])
def test_axes_of_size_1_and_other_ranks(emitting, shapes):
    assert_as_the_op(emitting, everything, *shapes)


@each(IN_PROCESS)
@pytest.mark.parametrize("seed", range(24))
def test_a_random_chain(emitting, seed):
    reductions.test_a_random_chain(emitting, seed)


@each(MAIN)
def test_an_axis_out_of_range_raises(emitting):
    with pytest.raises(Exception, match="`everything` takes `sum` over `axis=0` of a value with 0 axes"):
        emitting.run(everything, f32([1, 2]), 2.0)


@gs.op
def by_first_axis(x):
    return x / mean_by_first_axis(abs(x))


@gs.op
def first(a, b):
    return a


@gs.op
def repeated(x):
    return gs.sum(first(gs.amax(x), x))


@gs.op
def guarded(x, w):
    return gs.where(x > 0, x * gs.sqrt(gs.amax(w * w, 0)), gs.mean(w))


@gs.op
def borrowing(x, w):
    return x + w


@borrowing.grad
def _(dy, x, w):
    return guarded.vjp(dy, x, w)


@each(IN_PROCESS)
@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (3, 1)])
def test_other_kinds_of_reduction(emitting, shape):
    assert_as_the_op(emitting, by_first_axis, shape)
    assert_as_the_op(emitting, borrowing, (2, 3, 4), shape)
    assert_equal(emitting.run(repeated, np.ones(shape)).value, np.full(shape, shape[-1]))


QUANTISERS = (
    "absmax_quantize minmax_quantize bitnet_weight xnor_weight mx_quantize nvfp4_quantize nf4_quantize"
)


@each(IN_PROCESS)
@pytest.mark.parametrize("name", [*QUANTISERS.split(), "rms_norm"])
def test_the_catalogue(emitting, name):
    assert_as_the_op(emitting, getattr(gs.ops, name), (3, 2, 70), *[(70,)] * (name == "rms_norm"))


@each(MAIN[1:4])
def test_a_quantiser_with_groups_and_a_number_format(emitting):
    assert_as_the_op(emitting, gs.ops.nvfp4_quantize, (3, 40))


@gs.op
def counted_twice(x, w):
    return x * w


@counted_twice.grad
def _(dy, x, w):
    return dy * w, gs.sum(dy * x)


@each(IN_PROCESS)
def test_a_rule_that_would_count_twice_raises(emitting):
    assert_as_the_op(emitting, counted_twice, (2, 3), (3,))
    with pytest.raises(Exception, match="count twice"):
        emitting.run(counted_twice, np.ones((2, 3)), np.ones((2, 1)))


def test_transforms_see_one_example():
    x, w = np.random.default_rng(0).normal(size=(2, 4, 3, 5)).astype(np.float32)
    expected = np.stack([everything.vjp(1.0, *pair)[1] for pair in zip(x, w, strict=True)])
    in_torch, in_jax = (emitted(everything, target).everything for target in ("torch", "jax"))
    gradient = torch.vmap(torch.func.grad(lambda w, x: in_torch(x, w).sum()))
    for function in (gradient, torch.compile(gradient, backend="aot_eager", fullgraph=True)):
        assert_close(function(torch.tensor(w), torch.tensor(x)).numpy(), expected, 1e-4, 1e-5)
    assert_close(np.asarray(jax.vmap(jax.grad(lambda w, x: in_jax(x, w).sum()))(w, x)), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("target", ["mxnet", "triton"])
@pytest.mark.parametrize("op", [everything, reductions.clipped_by_norm])
def test_other_targets_refuse(op, target):
    with pytest.raises(gs.GradsmithError, match=r"it has a reduction.\n.*pass it as an input"):
        gs.emit(op, target)
