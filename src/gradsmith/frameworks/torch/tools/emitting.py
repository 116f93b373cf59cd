"""Writes an op as a standalone module for PyTorch. This needs no torch."""

from gradsmith.adapters.emitting import formulas
from gradsmith.adapters.emitting.module import LayerStyle, Module
from gradsmith.adapters.emitting.options import Variant
from gradsmith.frameworks.torch.dialect import DIALECT
from gradsmith.language.definition import Definition

HELPERS = ("gradsmith.frameworks.torch.tools.emitting_helpers", "gradsmith.frameworks.torch.portable")
# `torch.compile` guards on attributes, so an option may be assigned at any time.
LAYER = LayerStyle("torch.nn.Module", "forward(self, {})", is_frozen=False)
# If Dynamo looked inside, it would drop the rule under `torch.func.grad`.
OPAQUE = "torch.compiler.allow_in_graph"


def module_source(definition: Definition) -> str:
    module = Module(definition, HELPERS)

    def runner(variant: Variant) -> str:
        call = formulas.by_formulas(module, variant.program, formulas.Spelling(DIALECT))
        return formulas.runner(module, variant.program, call, decorator=OPAQUE)

    return module.text("for PyTorch", [module.function(runner), module.layer(LAYER)])
