"""Scans, reductions and several results under JAX's transforms."""

import jax
import numpy as np

from tests.frameworks.coupled import arrays, assert_all_close, each, gradients, scanned, tangents
from tests.processes import run_python


def gradient_of(function):
    return jax.grad(lambda *inputs: sum(result.sum() for result in function(*inputs)), (0, 1))


@each
def test_forward_mode(function):
    inputs, directions = arrays(), arrays(seed=1)
    _, found = jax.jit(lambda *pair: jax.jvp(function, *pair))(inputs, directions)
    assert_all_close(found, tangents(function, inputs, directions))


@each
def test_vmap_on_either_side_of_a_gradient(function):
    (x, w), (other, _) = arrays(2, 3, 5), arrays(2, 3, 5, seed=1)
    batch, expected = np.stack([x, other], 2), [gradients(function, one, w) for one in (x, other)]
    dx, dw = map(np.stack, zip(*expected, strict=True))
    assert_all_close(jax.jit(jax.vmap(gradient_of(function), (2, None)))(batch, w), (dx, dw))
    found = jax.jit(gradient_of(jax.vmap(function, (2, None))))(batch, w)
    assert_all_close(found, (np.moveaxis(dx, 0, 2), dw.sum(0)))
    found = jax.jit(gradient_of(jax.vmap(function, (None, 0))))(x, np.stack([w, w]))
    assert_all_close(found, (2 * dx[0], np.stack([dw[0]] * 2)))


@each
def test_both_modes_agree_on_a_hessian_under_checkpointing(function):
    x, w = arrays(2, 3, 2)
    first = lambda w: gradient_of(jax.checkpoint(function))(x, w)[1]  # noqa: E731
    moved = [
        gradients(function, x, w + step)[1] - gradients(function, x, w - step)[1] for step in np.eye(2) / 500
    ]
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(jax.jit(jacobian(first))(w), np.stack(moved) * 250, 1e-3, 1e-3)


@each
def test_an_export_serves_every_size(function):
    shapes = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(one), np.float32) for one in ("a, b, 4", "4")]
    exported = jax.export.export(jax.jit(gradient_of(function)))(*shapes)
    for shape in ((2, 3, 4), (1, 1, 4)):
        assert_all_close(exported.call(*arrays(*shape)), gradients(function, *arrays(*shape)))


def test_a_scan_is_not_unrolled():
    short, long = (str(jax.make_jaxpr(gradient_of(scanned))(*arrays(2, n, 4))) for n in (3, 300))
    assert short.count("tanh") == long.count("tanh") > 0


SHARDED = """
import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from tests.frameworks import coupled

x, w = coupled.arrays(2, 4, 6)
for function in (coupled.scanned, coupled.reduced):
    expected = (*function(x, w), *coupled.gradients(function, x, w))
    loss = lambda *inputs: sum(result.sum() for result in function(*inputs))
    both = jax.jit(lambda *inputs: (*function(*inputs), *jax.grad(loss, (0, 1))(*inputs)))
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh := jax.make_mesh((2,), ("split",), (kind,))):
            for spec in (P("split"), P(None, "split"), P(None, None, "split")):
                coupled.assert_all_close(both(jax.device_put(x, NamedSharding(mesh, spec)), w), expected)
                print("ok")
"""


def test_any_axis_may_be_sharded():
    """One split falls in the middle of a group."""
    printed = run_python(SHARDED, env={"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"})
    assert printed.split() == ["ok"] * 12
