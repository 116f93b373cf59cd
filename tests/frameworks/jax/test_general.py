"""Ops under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import f32
from tests.processes import run_python

X = f32([0.3, 2])
# Its value is flat, so any derivative that JAX takes itself is 0.
step = gs.op(lambda x: gs.floor(x)).with_grad(lambda dy, x: dy * gs.sin(x))
scaled_bound = gs.op(lambda w, v: gs.ops.lower_bound(w, 0.11) * v)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-6, strict=False)


def total(function):
    return lambda *inputs: function(*inputs).sum()


def scanned(x):
    return jax.lax.scan(lambda carry, one: (carry + step(one), None), 0.0, x)[0]


def branched(x):
    return jax.lax.cond(x[0] > 0, total(step), jnp.sum, x)


WAYS = {
    "plain": total(step),
    "jit": jax.jit(total(step)),
    "vmap": total(jax.vmap(step)),
    "scan": scanned,
    "cond": branched,
    "checkpoint": jax.checkpoint(total(step)),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_mode_and_order_follows_the_rule(way):
    function = WAYS[way]

    @jax.jit
    def derivatives(x):
        second = [
            outer(inner(function))(x)
            for outer in (jax.jacfwd, jax.jacrev)
            for inner in (jax.jacfwd, jax.grad)
        ]
        return jax.grad(function)(x), jax.jacfwd(function)(x), second

    *first, second = derivatives(X)
    assert_close(first, [np.sin(X)] * 2)
    assert_close(second, [np.diag(np.cos(X))] * 4)


def test_derivatives_need_no_jit():
    assert_close(jax.grad(jax.grad(jax.grad(step)))(0.3), -np.sin(0.3))
    with jax.disable_jit():
        assert_close(jax.jvp(step, [0.3], [2.0])[1], 2 * np.sin(0.3))


def test_gradients_per_example():
    assert_close(jax.vmap(jax.grad(gs.ops.sign_ste))(f32([0.5, 2])), [1, 0])


def test_vmap_over_any_axis_of_inputs_of_any_rank():
    x, weight = -np.arange(1, 25, dtype=np.float32).reshape(2, 4, 3), f32([1, 2, 3, 4])
    mapped = jax.vmap(gs.ops.prelu, in_axes=(1, 0), out_axes=1)
    dx, dweight = jax.jit(jax.grad(total(mapped), (0, 1)))(x, weight)
    assert_close(dx, np.broadcast_to(weight[:, None], x.shape))
    assert_close(dweight, x.sum((0, 2)))


def test_the_hessian_has_mixed_terms():
    op = gs.op(lambda a, b: a * a * b)
    assert_close(jax.jit(jax.hessian(lambda v: op(v[0], v[1])))(f32([3, 5])), [[10, 6], [6, 0]])


def test_the_other_branch_leaks_no_nan_in_forward_mode():
    op = gs.op(lambda x: gs.where(x > 0, gs.sqrt(x), 0))
    assert_close(jax.jvp(op, [f32([-1, 0, 4])], [f32([1, 1, 1])])[1], [0, 0, 0.25])


def test_a_nested_rule_sees_the_gradient_summed_over_a_mapped_axis():
    mapped = jax.vmap(scaled_bound, in_axes=(None, 0))
    assert_close(jax.grad(total(mapped))(0.05, f32([1, -3])), -2)


def test_a_rule_that_is_not_linear_works_in_scan_and_checkpoint():
    def loss(x):
        body = jax.checkpoint(lambda carry, pair: (carry + gs.ops.lower_bound(pair[0], 0.11) * pair[1], None))
        return jax.lax.scan(body, 0.0, (x, f32([-1, 1, 1])))[0]

    assert_close(jax.grad(loss)(f32([0.05, 0.05, 0.5])), [-1, 0, 1])


def test_a_rule_that_is_not_linear_has_no_forward_mode():
    with pytest.raises(gs.GradsmithError, match=r"(?s)`lower_bound` has no forward-mode.*reverse mode"):
        jax.jvp(lambda x: gs.ops.lower_bound(x, 1), [X], [X])


def test_an_input_that_backward_does_not_read_is_not_saved():
    _, pullback = jax.vjp(gs.ops.round_ste, jnp.ones(1000))
    assert sum(np.size(saved) for saved in jax.tree.leaves(pullback)) == 0


def test_an_exported_gradient_takes_any_batch_size():
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2"), jnp.float32)
    exported = jax.export.export(jax.jit(jax.grad(total(gs.ops.prelu), 1)))(batch, X)
    assert_close(exported.call(-np.ones((3, 2), np.float32), X), [-3, -3])


SHARDED = """
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
import gradsmith as gs

op = gs.op(lambda w, v: gs.ops.lower_bound(w, 0.11) * gs.ops.round_ste(v))
w, v = np.float32([0.05, 0.05]), np.float32([[1, 2], [-3, 1], [2, -1], [-4, 1]])

def check(function, mesh):
    given = jax.device_put(w, NamedSharding(mesh, P())), jax.device_put(v, NamedSharding(mesh, P("batch")))
    y = jax.jit(function)(*given)
    dw, dv = jax.jit(jax.grad(lambda *inputs: function(*inputs).sum(), (0, 1)))(*given)
    np.testing.assert_allclose(y, 0.11 * v, 1e-6)
    # The rule sees the sum over all devices, -4 and 3. One device at a time would give -7 and -1.
    np.testing.assert_array_equal(dw, [-4, 0])
    np.testing.assert_allclose(dv, np.full(v.shape, 0.11), 1e-6)
    tangent = jax.jit(lambda w, v: jax.jvp(lambda v: function(w, v), [v], [v])[1])(*given)
    np.testing.assert_allclose(tangent, 0.11 * v, 1e-6)
    print(y.addressable_shards[0].data.shape)

for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("batch",), (kind,))
    with jax.set_mesh(mesh):
        check(op, mesh)
        check(jax.vmap(op, (None, 0)), mesh)
        check(jax.shard_map(op, in_specs=(P(), P("batch")), out_specs=P("batch")), mesh)
"""


def test_sharded_arrays_stay_sharded_and_gradients_sum_over_devices():
    printed = run_python(SHARDED, env={"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"})
    assert printed.splitlines() == ["(1, 2)"] * 6
