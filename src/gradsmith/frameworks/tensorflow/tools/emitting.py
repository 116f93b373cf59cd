"""Writes an op as a standalone module for TensorFlow. This needs no TensorFlow."""

from functools import partial

from gradsmith.adapters.emitting import formulas
from gradsmith.adapters.emitting.module import LayerStyle, Module
from gradsmith.adapters.emitting.options import Variant
from gradsmith.frameworks.tensorflow.dialect import DIALECT
from gradsmith.language.definition import Definition
from gradsmith.runtime.fences import fenced, mended_for_xla

_FENCED = fenced(DIALECT)
# One text serves eager code, graphs and XLA, so it has what XLA needs.
_SPELLING = formulas.Spelling(
    _FENCED, ("number", "fence", "divisor"), partial(mended_for_xla, dialect=_FENCED)
)
_LAYER = LayerStyle(
    "tf.keras.layers.Layer",
    "call(self, {})",
    in_mode="{op}({arguments}, training=bool(training))",
    mode_parameter="training=False",
    base_arguments="**kwargs",
)


def module_source(definition: Definition) -> str:
    module = Module(definition, ["gradsmith.frameworks.tensorflow.tools.emitting_helpers"])

    def runner(variant: Variant) -> str:
        call = formulas.by_formulas(module, variant.program, _SPELLING)
        return formulas.runner(module, variant.program, call)

    function = module.function(runner, decorator="tf.autograph.experimental.do_not_convert")
    return module.text("for TensorFlow", [function, module.layer(_LAYER)])
