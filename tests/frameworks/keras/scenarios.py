"""What has to work on each of Keras's backends. A process has one, so this runs in three."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest

import gradsmith as gs
import gradsmith.keras
from tests.frameworks.coupled import V, W, arrays, assert_all_close, leaky, normed, polar

PINNED = Path(__file__).parents[2] / "fixtures" / "keras" / "release-0.1.keras"
X = np.random.default_rng(0).standard_normal((16, 3), np.float32)


@gs.op
def shifted(x, shift, *, gain=1.0):
    return gain * (x + shift)


def model_of_every_kind(own=shifted):
    """The pinned file is this model, saved on JAX after `assign([0.5, 0.25, 2])` on the weight of `prelu`."""
    inputs = keras.Input((3,))
    x = gs.keras.Layer(gs.ops.prelu, weight=gs.Param(0.25, shape=3, axis=-1), name="prelu")(inputs)
    x = gs.keras.Layer(own, shift=gs.Buffer([1, 0, -1], axis=1, persistent=False), gain=gs.Buffer(2))(x)
    x = gs.keras.Layer(gs.ops.rrelu, lower=0.25, upper=0.75)(x)
    x = keras.layers.Dense(3, activation=gs.ops.leaky_relu, kernel_initializer="identity")(x)
    return keras.Model(inputs, gs.ops.lower_bound(x, -0.015) + gs.ops.swiglu(inputs, up=x))


def expected(weight):
    x = 2 * (np.where(X > 0, X, weight * X) + np.array([1, 0, -1]))
    x = np.where(x > 0, x, 0.005 * x)
    return np.maximum(x, -0.015) + X / (1 + np.exp(-X)) * x


def assert_predicts(model, values):
    np.testing.assert_allclose(keras.ops.convert_to_numpy(model(X)), values, rtol=1e-5, atol=1e-6)


def fit_and_save(folder):
    model = model_of_every_kind()
    assert_predicts(model, expected(0.25))
    model.compile("sgd", "mse")
    model.fit(X, X, batch_size=8, verbose=0)
    assert (model.get_layer("prelu").weight.numpy() != 0.25).all()
    model.save(folder / f"{keras.backend.backend()}.keras")
    np.save(folder / f"{keras.backend.backend()}.npy", model.predict(X, verbose=0))


def load_others(folder):
    """The backends whose models load here."""
    paths = sorted(path for path in folder.glob("*.keras") if path.stem != keras.backend.backend())
    for path in paths:
        assert_predicts(keras.saving.load_model(path), np.load(path.with_suffix(".npy")))
    pinned = keras.saving.load_model(PINNED, custom_objects={"my_project.ops:shifted": shifted})
    assert_predicts(pinned, expected(np.array([0.5, 0.25, 2])))
    return [path.stem for path in paths]


def trainer(layer):
    """A function that finds the layer's gradient at 0.75, by one step of Keras's own training."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(0.75))
    model = keras.Sequential([keras.Input((1,)), dense, layer])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: y)

    def gradient():
        dense.kernel.assign([[0.75]])
        model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
        return 0.75 - dense.kernel.numpy().item()

    return gradient


def training_follows_the_rule_and_the_options():
    plain, buffered = (gs.keras.Layer(gs.ops.sign_ste, clip=clip) for clip in (0.25, gs.Buffer(1)))
    gradient = trainer(buffered)
    assert gradient() == 1
    buffered.clip = 0.5
    assert gradient() == 0

    gradient = trainer(plain)
    plain.clip = 1.0
    assert gradient() == 1
    if keras.backend.backend() == "torch":
        plain.clip = 0.5
        assert gradient() == 0
    else:
        with pytest.raises(gs.GradsmithError, match=r"(?s)`clip` of `sign_ste` cannot change.*gs.Buffer"):
            plain.clip = 0.5
        assert plain.clip == 1


def a_callback_changes_an_option_or_is_told_how():
    layer, refusals = gs.keras.Layer(gs.ops.leaky_relu, slope=gs.Buffer(1)), []

    class Annealing(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            try:
                layer.slope = 0.5
            except gs.GradsmithError as error:
                refusals.append(str(error))
                self.model.layers[-1].slope = 0.5

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), layer])
    model.compile("sgd", "mse")
    model.fit(X, X, verbose=0, callbacks=[Annealing()])
    assert layer.slope.numpy() == 0.5
    assert len(refusals) == (keras.backend.backend() == "jax")


def each_step_draws_new_noise():
    noisy = gs.op(lambda x: x * gs.uniform())
    gradient = trainer(gs.keras.Layer(noisy))
    assert len({gradient() for _ in range(3)}) == 3


def an_op_takes_a_variable_beside_a_tensor():
    class Own(keras.Layer):
        def __init__(self):
            super().__init__()
            self.slope = self.add_weight((), "ones")

        def call(self, x):
            return gs.ops.prelu(-x, self.slope)

    layer = Own()
    trainer(layer)()
    assert layer.slope.numpy() == 1.75
    # On a busy machine, a step of Keras 3.16 on TensorFlow 2.22 may update a weight before backward has read
    # it, with TensorFlow's own operators too. So this gradient is taken with the slope frozen.
    frozen = Own()
    frozen.trainable = False
    assert trainer(frozen)() == -1


def a_model_with_a_scan_fits_and_loads():
    x, state = keras.Input((None, 4)), keras.Input((4,))
    y, last = gs.keras.Layer(leaky, w=gs.Param(W, axis=-1), return_state=True)(x, state)
    y = gs.keras.Layer(normed, w=gs.Param(W, axis=-1))(y)
    model = keras.Model([x, state], [*polar(y, 0.5), last, leaky(x, 0.5, v=last)])
    assert [one.shape for one in model.outputs] == [(None, None, 4)] * 2 + [(None, 4), (None, None, 4)]
    data = arrays()[0], np.tile(V, (4, 1))
    y, last = leaky(data[0], W, data[1], return_state=True)
    expected = [*polar(normed(y, W), 0.5), last, leaky(data[0], 0.5, last)]
    assert_all_close(model.predict(data, verbose=0), expected)
    model.compile(keras.optimizers.SGD(0.01), ["mse"] * 4)
    losses = model.fit(data, [one * 0 for one in expected], epochs=3, verbose=0).history["loss"]
    assert losses[2] < losses[0]
    assert all((keras.ops.convert_to_numpy(weight) != W).all() for weight in model.trainable_weights)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        loaded = keras.saving.load_model(f"{folder}/model.keras")
    assert_all_close(loaded.predict(data, verbose=0), model.predict(data, verbose=0))


def run_all(folder):
    an_op_takes_a_variable_beside_a_tensor()
    training_follows_the_rule_and_the_options()
    a_callback_changes_an_option_or_is_told_how()
    each_step_draws_new_noise()
    a_model_with_a_scan_fits_and_loads()
    fit_and_save(Path(folder))
    return load_others(Path(folder))
