"""Calling an op on a framework's own tensors: `vjp`, `explain`, warnings and bad input."""

import warnings

import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_equal, assert_same, f32
from tests.conformance.test_cases import not_the_derivative

pytestmark = pytest.mark.needs("eager")


def test_inputs_may_be_passed_by_name(backend):
    y = gs.ops.prelu(weight=0.5, x=backend.tensor(f32([-2, 2])))
    assert_same(backend.array(y), f32([-1, 2]))


def test_vjp_needs_no_tape(backend):
    x, weight, dy = (backend.tensor(f32(v)) for v in ([[-1, 2], [-3, -4]], [0.5, 0.25], [[1, 2], [3, 4]]))
    dx, dweight = gs.ops.prelu.vjp(dy, x, weight)
    assert_same(backend.array(dx), f32([[0.5, 2], [1.5, 1]]))
    assert_same(backend.array(dweight), f32([-10, -16]))
    assert gs.ops.lower_bound.vjp(dy, x, weight)[1] is None
    assert gs.ops.prelu.vjp(dy, x, 0.5)[1] is None


def test_vjp_of_integers_gives_floats(backend):
    x, y = (backend.tensor(np.array(v, np.int32)) for v in ([1, 2, 3], [2, 3, 5]))
    assert_same(backend.array(not_the_derivative(x, y)), f32([6, 17, 43]))
    dx, dy = not_the_derivative.vjp(1.0, x, y)
    assert_same(backend.array(dx), f32([1, 1, 1]))
    assert_same(backend.array(dy), f32([4, 6, 10]))


def test_vjp_takes_a_numpy_scalar_as_a_number(backend):
    (dx,) = gs.ops.sign_ste.vjp(np.float32(3), backend.tensor(f32([0.5, 2])))
    assert_same(backend.array(dx), f32([3, 0]))


def test_vjp_refuses_a_dy_of_another_shape(backend):
    with pytest.raises(gs.GradsmithError, match=r"(?s)`rbf.vjp` takes `dy` first.*\(2,\)"):
        gs.ops.rbf.vjp(backend.tensor(f32([1, 2, 3])), backend.tensor(f32([1, 2])))


def test_explain_gives_both_formulas_and_the_path(backend):
    text = gs.ops.sign_ste.explain(backend.tensor(np.zeros(80, np.float32)))
    for part in ("where(x >= 0.0, 1.0, -1.0)", "abs(x) <= clip", "saved for backward:", "path:", "because"):
        assert part in text


def test_a_float_option_takes_a_tensor_with_no_axes(backend):
    y = gs.ops.leaky_relu(backend.tensor(f32([-2, 2])), slope=backend.tensor(f32(0.25)))
    assert_equal(backend.array(y), [-0.5, 2])


def test_an_option_must_be_a_scalar(backend):
    x = backend.tensor(f32([-2, 2]))
    with pytest.raises(
        gs.GradsmithError, match=r"(?s)`slope` of `leaky_relu` must be a scalar.*positional input"
    ):
        gs.ops.leaky_relu(x, slope=x)


def test_shapes_must_broadcast(backend):
    with pytest.raises(gs.GradsmithError, match=r"(?s)`prelu`.*do not broadcast.*\(2, 3\).*\(2,\).*axis"):
        gs.ops.prelu(backend.tensor(np.zeros((2, 3), np.float32)), backend.tensor(f32([1, 2])))


def test_an_input_must_be_a_tensor_or_a_number(backend):
    with pytest.raises(
        gs.GradsmithError, match=r"(?s)`weight` of `prelu` is a `list`.*tensor or a real number"
    ):
        gs.ops.prelu(backend.tensor(f32([1, 2])), [1, 2])


def test_a_captured_tensor_is_refused(backend):
    outside = backend.tensor(f32([1, 2]))

    @gs.op
    def scaled(x):
        return x * outside

    with pytest.raises(gs.GradsmithError, match=r"(?s)`scaled` uses a tensor captured.*another input"):
        scaled(outside)


def test_an_op_can_be_used_after_an_error(backend):
    x = backend.tensor(f32([-1, 2]))
    with pytest.raises(gs.GradsmithError, match="Python's `if`"):
        gs.op(lambda x: x if x > 0 else 0)(x)
    assert_equal(backend.array(gs.ops.sign_ste(x)), [-1, 1])


@pytest.mark.needs("float16")
def test_a_number_that_rounds_to_zero_warns_once(backend):
    bounded = gs.op(lambda x, bound: gs.ops.lower_bound(x, bound))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (np.float32, np.float16, np.float16):
            y = bounded(backend.tensor(np.zeros(2, dtype)), 1e-9)
            assert_same(backend.array(y), np.full(2, 1e-9, dtype))
    (warning,) = [one for one in caught if "rounds to 0" in str(one.message)]
    assert "`bound`" in str(warning.message)
    assert "float16" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.needs("eager")
@pytest.mark.parametrize("dtype_name", ["float64", "int64"])
def test_an_array_as_an_options_default_is_read_at_each_call(backend, dtype_name):
    default = np.array(2, dtype_name)
    op = gs.op(lambda x, *, gain=default: x * gain)
    for gain in (2, 2, 3):
        default[()] = gain
        y, (dx,) = backend.run(op, f32([1, 2]))
        assert_equal(y, [gain, 2 * gain])
        assert_equal(dx, [gain, gain])
