"""The target "tensorflow" of `gs.emit`: an op as a standalone module for TensorFlow."""

from collections.abc import Sequence
from functools import partial

from gradsmith.adapters.emitting import drop_in, emitter, formulas
from gradsmith.adapters.emitting.draft import Draft
from gradsmith.adapters.emitting.layers import LayerStyle, layer
from gradsmith.frameworks.tensorflow.dialect import DIALECT

_HELPERS = "gradsmith.frameworks.tensorflow.tools.emitting_helpers", "gradsmith.frameworks.tensorflow.floats"


def _declare(state: Sequence[drop_in.Owned]) -> list[str]:
    weights = (f"own(self, {one.name!r}, {one.literal}, {one.trainable})" for one in state)
    return [drop_in.assignment(_flat(one), weight) for one, weight in zip(state, weights, strict=True)]


def _flat(one: drop_in.Owned) -> str:
    return one.name.replace(".", "_")


_OWNERSHIP = drop_in.Ownership(
    _declare,
    lambda one: f"tf.convert_to_tensor({drop_in.attribute(_flat(one))})",
    reshaped="tf.reshape({w}, {shape})",
    aligned="tf.reshape({w}, [-1] + [1] * (len({x}.shape) - {axis} - 1))",
)
_LAYER = LayerStyle(
    "tf.keras.layers.Layer",
    "call(self, {})",
    _OWNERSHIP,
    in_mode="{op}({arguments}, training=bool(training))",
    mode_parameter="training=False",
    takes_kwargs=True,
)


@emitter
class TensorFlowEmitter:
    target, rank, helpers = "tensorflow", 6, _HELPERS

    def write(self, draft: Draft) -> str:
        # One text serves eager code, graphs and XLA, so it has what XLA needs.
        runner = partial(formulas.usual_runner, spelling=formulas.for_xla(DIALECT, "{}.static"))
        function = draft.function(runner, decorator="tf.autograph.experimental.do_not_convert")
        return draft.text("for TensorFlow", [function, layer(draft, _LAYER)])
