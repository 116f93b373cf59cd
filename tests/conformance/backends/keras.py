"""Keras has one backend a process. Here it is TensorFlow, and tests/frameworks/keras runs the other two."""

import h5py
import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from tests.conformance.backend import Model, Step
from tests.conformance.backends.tensorflow import TensorFlow


class Keras(TensorFlow):
    name = "keras"
    layers = True
    catalogue = functions = False
    random_ops = 16

    def run(self, op, *inputs, dy=None, **options):
        def through_layer(*given, training=None, **options):
            named = dict(zip(op._definition.signature.inputs, given, strict=False))
            tensors = [named.pop(name) for name, value in list(named.items()) if tf.is_tensor(value)]
            return gs.keras.Layer(op, autocast=False, **named, **options)(*tensors, training=training)

        return super().run(through_layer, *inputs, dy=dy, **options)

    def second_derivative(self, op, x):
        return super().second_derivative(gs.keras.Layer(op), x)

    def layer(self, op, **arguments):
        return KerasModel(self, gs.keras.Layer(op, **arguments))


class Parent(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x)


class KerasModel(Model):
    def __init__(self, backend, layer):
        self.backend, self.layer, self.parent, self.training = backend, layer, Parent(layer), True

    def step(self, x, dy=None):
        array, x, weights = self.backend.array, tf.constant(x), self.parent.trainable_weights
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = self.parent(x, training=self.training)
        dx, *gradients = tape.gradient(y, [x, *weights], None if dy is None else tf.constant(dy))
        return Step(array(y), array(dx), {w.name: array(g) for w, g in zip(weights, gradients, strict=True)})

    def train(self, mode):
        self.training = mode

    def checkpoint(self, folder):
        self.parent.save_weights(folder / "state.weights.h5")
        with h5py.File(folder / "state.weights.h5") as file:
            return {name: np.asarray(value) for name, value in file["layer/vars"].items()}


BACKENDS = [Keras()]
