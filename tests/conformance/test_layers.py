"""What every framework's layer does."""

import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_close, assert_equal, f32

pytestmark = pytest.mark.needs("layers")


def test_sign_as_a_layer(backend):
    y, dx, parameters = backend.layer(gs.ops.sign_ste, clip=1.0).step(f32([-2, -1, 0, 0.5, 1, 2]))
    assert_equal(y, [-1, -1, 1, 1, 1, 1])
    assert_equal(dx, [0, 1, 1, 1, 1, 0])
    assert parameters == {}


@pytest.mark.parametrize("bound", [gs.Buffer([0.11]), 0.11], ids=["buffer", "number"])
def test_a_layer_keeps_its_rule(backend, bound):
    y, dx, parameters = backend.layer(gs.ops.lower_bound, bound=bound).step(
        f32([0.05, 0.05, 0.5]), f32([-1, 1, 1])
    )
    assert_close(y, [0.11, 0.11, 0.5])
    assert_equal(dx, [-1, 0, 1])
    assert parameters == {}


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 3, 4, 3), 1), ((2, 3, 4, 3), -1), ((3, 3), 0), ((2, 3, 3), -2)]
)
def test_a_learnable_vector_lines_up_with_its_axis(backend, shape, axis):
    random = np.random.default_rng(0)
    x, dy = random.standard_normal((2, *shape)).astype(np.float32)
    weight = np.expand_dims(f32([0.1, 0.2, 0.3]), [i for i in range(len(shape)) if i != axis % len(shape)])
    y, dx, parameters = backend.layer(gs.ops.prelu, weight=gs.Param([0.1, 0.2, 0.3], axis=axis)).step(x, dy)
    assert_close(y, np.where(x > 0, x, weight * x))
    assert_close(dx, np.where(x > 0, dy, weight * dy))
    by_channel = np.moveaxis(np.where(x > 0, 0, x * dy), axis, 0).reshape(3, -1)
    assert_close(parameters["weight"], by_channel.sum(1), atol=1e-5)


def test_a_learnable_scalar(backend):
    _, _, parameters = backend.layer(gs.ops.prelu, weight=gs.Param(0.25)).step(f32([[-1, 2], [-3, 4]]))
    assert_equal(parameters["weight"].reshape(-1), [-4])


@pytest.mark.filterwarnings("ignore:Parameter .* is already initialized")
def test_an_existing_parameter_is_shared(backend, tmp_path):
    first, x = backend.layer(gs.ops.prelu, weight=gs.Param(0.25)), f32([-1, 2, -3])
    first.step(x)
    second = backend.layer(gs.ops.prelu, weight=first.layer.weight)
    assert second.layer.weight is first.layer.weight
    y, _, parameters = second.step(2 * x)
    assert_equal(y, [-0.5, 4, -1.5])
    assert_equal(parameters["weight"].reshape(-1), [-8])
    assert_equal(second.checkpoint(tmp_path)["weight"].reshape(-1), [0.25])


@pytest.mark.needs("eager")
def test_an_existing_vector_is_shared_by_assigning_it(backend):
    first, second = (backend.layer(gs.ops.prelu, weight=gs.Param([n, 2], axis=0)) for n in (3, 4))
    with pytest.raises(gs.GradsmithError, match=r"has no axis.\n.*`layer.weight = parameter`"):
        backend.layer(gs.ops.prelu, weight=first.layer.weight)
    second.layer.weight = first.layer.weight
    assert_equal(second.step(f32([[-1], [-1]])).value, [[-3], [-2]])


@pytest.mark.parametrize(("clip", "expected"), [(0.5, [0, 0, 1]), (None, [1, 1, 1])])
def test_changing_an_option_after_the_graph_is_built_works_or_raises(backend, clip, expected):
    model, x = backend.layer(gs.ops.sign_ste, clip=1.0), f32([2, 0.75, 0.25])
    assert_equal(model.step(x).gradient, [0, 1, 1])
    try:
        model.layer.clip = clip
        gradient = model.step(x).gradient
    except gs.GradsmithError as error:
        refusal = str(error)
    else:
        assert model.layer.clip == clip
        assert_equal(gradient, expected)
        return
    assert not backend.eager
    assert "`clip`" in refusal


def test_a_number_assigned_to_an_input_takes_the_place_of_its_default(backend):
    model = backend.layer(gs.ops.ternary_ste)
    model.layer.threshold = 0.5
    assert_equal(model.step(f32([0.25, 0.75])).value, [0, 1])


def test_a_tensor_assigned_to_an_input_is_used_or_refused(backend):
    model, x = backend.layer(gs.ops.ternary_ste), f32([0.25, 0.75])
    model.layer.threshold = backend.tensor(f32([0.5]))
    if type(model.layer).__module__ == "gradsmith.torch":
        assert_equal(model.step(x).value, [0, 1])
        return
    with pytest.raises(gs.GradsmithError, match="`threshold` of `ternary_ste` was assigned a plain tensor"):
        model.step(x)


def test_only_the_constructor_takes_a_param_or_a_buffer(backend):
    model = backend.layer(gs.ops.ternary_ste)
    for name, value in (("threshold", gs.Param(0.5)), ("clip", gs.Buffer(0.5))):
        with pytest.raises(gs.GradsmithError, match=f"`{name}` of `ternary_ste` cannot be assigned a `gs"):
            setattr(model.layer, name, value)
    assert (model.layer.clip, getattr(model.layer, "threshold", None)) == (1, None)


def test_an_option_named_training_follows_the_mode(backend):
    model, x = backend.layer(gs.ops.rrelu, lower=0.25, upper=0.75), -np.ones(256, np.float32)
    for training in (True, False, True):
        model.train(training)
        y, dx, _ = model.step(x)
        assert_equal(dx, -y)
        if training:
            assert len(np.unique(y)) > 200
        else:
            assert_equal(y, x / 2)


def test_checkpoints_hold_state_under_the_names_of_the_op(backend, tmp_path):
    op = gs.op(
        lambda x, weight, bias, shift, *, gain=1.0, power=1: gain * (x * weight + bias + shift) ** power
    )
    model = backend.layer(
        op,
        weight=gs.Param([2, 3], axis=-1),
        bias=gs.Buffer([0.5]),
        shift=gs.Buffer(1, persistent=False),
        gain=gs.Buffer(4),
    )
    assert_equal(model.step(f32([[1, 1]])).value, [[14, 18]])
    state = {name: value.reshape(-1).tolist() for name, value in model.checkpoint(tmp_path).items()}
    assert state == {"weight": [2, 3], "bias": [0.5], "gain": [4]}


def test_a_layer_takes_a_new_shape(backend):
    model = backend.layer(gs.ops.prelu, weight=gs.Param([0.5, 0.25], axis=1))
    for batch in (1, 3):
        y, _, parameters = model.step(-np.ones((batch, 2, 2), np.float32))
        assert_equal(y, [[[-0.5, -0.5], [-0.25, -0.25]]] * batch)
        assert_equal(parameters["weight"], [-2 * batch] * 2)


@pytest.mark.needs("eager")
def test_a_vector_of_the_wrong_length_is_named(backend):
    model = backend.layer(gs.ops.prelu, weight=gs.Param(0.25, shape=3, axis=1))
    with pytest.raises(
        gs.GradsmithError, match=r"`weight` of `prelu` has 3 elements for axis 1.*\(2, 4, 3\)"
    ):
        model.step(np.zeros((2, 4, 3), np.float32))


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (abs, {}, "needs a gradsmith op"),
        (gs.ops.sign_ste, {"clipp": 1.0}, "Did you mean `clip`"),
        (gs.ops.sign_ste, {"clip": gs.Param(1.0)}, "options get no gradient"),
        (gs.ops.sign_ste, {"clip": gs.Buffer([1, 2], axis=0)}, "must be a scalar"),
        (gs.ops.prelu, {"weight": [1, 2]}, "Bind a number, a `gs.Param`"),
        (gs.ops.rrelu, {"training": True}, "follows the layer's mode"),
        (gs.op(lambda x, *, gain: x * gain), {}, "`gain` of `<lambda>` has no default"),
    ],
)
def test_bad_arguments_are_named(backend, op, arguments, message):
    with pytest.raises(gs.GradsmithError, match=message):
        backend.layer(op, **arguments)
