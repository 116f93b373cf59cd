"""Writes an op as a standalone module for MXNet. This needs no MXNet.

Built-in operators serve rules that are linear in `dy`. Any other rule needs a CustomOp.
"""

import hashlib
from functools import partial

from gradsmith.adapters.emitting import formulas
from gradsmith.adapters.emitting.module import LayerStyle, Module
from gradsmith.adapters.emitting.options import Variant
from gradsmith.compiler.differentiate import nonlinear_rule
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.program import Program
from gradsmith.compiler.source import Dialect
from gradsmith.frameworks.mxnet.dialect import DIALECT, with_slopes
from gradsmith.language.definition import Definition

_HELPERS = ("gradsmith.frameworks.mxnet.tools.emitting_helpers", "gradsmith.frameworks.mxnet.operators")
_LAYER = LayerStyle(
    "mx.gluon.HybridBlock",
    "hybrid_forward(self, F, {})",
    in_mode="in_mode({op}, {arguments})",
    base_arguments="**kwargs",
)
_BUILT_IN = formulas.Spelling(DIALECT, ("F", "dtype", "number"))
# In a CustomOp each value keeps its own shape, and these two do not broadcast.
_BROADCASTING = {"where": "F.where(*alike(a, b, c))", "fmod": "fmod(F, *alike(a, b))"}
_CUSTOM = _BUILT_IN._replace(dialect=Dialect({**DIALECT.templates, **_BROADCASTING}, DIALECT.constant))


def module_source(definition: Definition) -> str:
    module = Module(definition, _HELPERS)
    setup: list[str] = []
    public = [module.function(partial(_runner, module, setup)), module.layer(_LAYER)]
    return module.text("for MXNet", public, list(dict.fromkeys(setup)))


def _runner(module: Module, setup: list[str], variant: Variant) -> str:
    program = variant.program
    is_linear = nonlinear_rule(program.graph, frozenset(range(program.arity))) is None
    return formulas.runner(
        module, program, _built_in(module, program) if is_linear else _custom(module, setup, program)
    )


def _built_in(module: Module, program: Program) -> str:
    graph = program.graph
    slopes = Graph(graph.name, graph.inputs, with_slopes(graph, range(program.arity)).outputs[1:])
    functions = (
        formulas.forward(module, graph, _BUILT_IN),
        formulas.forward(module, slopes, _BUILT_IN, "slopes"),
    )
    return f"run(operands, {', '.join(functions)})"


def _custom(module: Module, setup: list[str], program: Program) -> str:
    functions = formulas.forward(module, program.graph, _CUSTOM), formulas.backward(module, program, _CUSTOM)
    # An exported graph holds this name, and all modules in a process share one registry.
    digest = hashlib.sha256("".join(module.definitions[name] for name in functions).encode()).hexdigest()
    kind = f'"{module.name.encode("ascii", "ignore").decode()}_{digest[:12]}"'
    count, saved = len(program.graph.inputs), formulas.saved(program)
    setup.append(f"register({kind}, {', '.join(functions)}, count={count}, saved={saved})")
    return f"run_custom(operands, {kind})"
