"""The target "tensorflow" of `gs.emit`: an op as a standalone module for TensorFlow."""

from functools import partial

from gradsmith.adapters.emitting import emitter, formulas
from gradsmith.adapters.emitting.draft import Draft, LayerStyle
from gradsmith.frameworks.tensorflow.dialect import DIALECT

_HELPERS = "gradsmith.frameworks.tensorflow.tools.emitting_helpers", "gradsmith.frameworks.tensorflow.floats"
_LAYER = LayerStyle(
    "tf.keras.layers.Layer",
    "call(self, {})",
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
        return draft.text("for TensorFlow", [function, draft.layer(_LAYER)])
