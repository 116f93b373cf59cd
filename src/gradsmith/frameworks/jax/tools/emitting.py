"""Writes an op as a standalone module for JAX. This needs no JAX."""

from functools import partial

from gradsmith.adapters.emitting import formulas
from gradsmith.adapters.emitting.module import Module
from gradsmith.adapters.emitting.options import Variant
from gradsmith.frameworks.jax.dialect import DIALECT
from gradsmith.language.definition import Definition
from gradsmith.runtime.fences import fenced, mended_for_xla

_FENCED = fenced(DIALECT)
_SPELLING = formulas.Spelling(
    _FENCED, ("number", "fence", "divisor"), partial(mended_for_xla, dialect=_FENCED)
)


def module_source(definition: Definition) -> str:
    """JAX has no layer class, so the module holds only the function."""
    module = Module(
        definition, ["gradsmith.frameworks.jax.tools.emitting_helpers", "gradsmith.frameworks.jax.portable"]
    )
    extra = ["key"] if any(variant.program.noise for variant in module.variants) else []

    def runner(variant: Variant) -> str:
        call = formulas.by_formulas(module, variant.program, _SPELLING)
        return formulas.runner(module, variant.program, call, extra=extra)

    return module.text("for JAX", [module.function(runner, extra=extra)])
