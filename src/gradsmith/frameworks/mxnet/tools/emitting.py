"""The target "mxnet" of `gs.emit`: an op as a standalone module for MXNet.

Built-in operators serve rules that are linear in `dy`. Any other rule needs a CustomOp.
"""

import hashlib
from collections.abc import Sequence

from gradsmith.adapters.emitting import drop_in, emitter, formulas
from gradsmith.adapters.emitting.draft import Draft
from gradsmith.adapters.emitting.layers import LayerStyle, layer
from gradsmith.compiler.differentiate import nonlinear_rule
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.program import Program
from gradsmith.compiler.source import Dialect
from gradsmith.frameworks.mxnet.dialect import DIALECT, with_slopes

_HELPERS = ("gradsmith.frameworks.mxnet.tools.emitting_helpers", "gradsmith.frameworks.mxnet.operators")


def _declare(state: Sequence[drop_in.Owned]) -> list[str]:
    return [f"own(self, {one.name!r}, {one.literal}, {one.trainable})" for one in state]


_OWNERSHIP = drop_in.Ownership(
    _declare,
    lambda one: f"state[{one.name!r}]",
    "**state",
    # A Symbol has no number of axes to ask for.
    aligned="F.reshape_like({w}, F.stop_gradient(F.sum({x}, axis={axis}, keepdims=True, exclude=True)))",
)
_LAYER = LayerStyle(
    "mx.gluon.HybridBlock",
    "hybrid_forward(self, F, {})",
    _OWNERSHIP,
    "in_mode({op}, {arguments})",
    takes_kwargs=True,
)
_BUILT_IN = formulas.Spelling(DIALECT, ("F", "dtype", "number"), sees_unused=False)
# In a CustomOp each value keeps its own shape, and these two do not broadcast.
_BROADCASTING = {"where": "F.where(*alike(a, b, c))", "fmod": "fmod(F, *alike(a, b))"}
_CUSTOM = _BUILT_IN._replace(dialect=Dialect({**DIALECT.templates, **_BROADCASTING}, DIALECT.constant))


@emitter
class MXNetEmitter:
    target, rank, helpers = "mxnet", 4, _HELPERS

    def write(self, draft: Draft) -> str:
        draft.refuse_reductions("MXNet", "Call the op itself there")
        return draft.text("for MXNet", [draft.function(_runner), layer(draft, _LAYER)])


def _runner(draft: Draft, program: Program) -> str:
    is_linear = nonlinear_rule(program.graph, formulas.usage_of(program).wanted) is None
    return formulas.runner(draft, program, (_built_in if is_linear else _custom)(draft, program))


def _built_in(draft: Draft, program: Program) -> str:
    graph = program.graph
    both = with_slopes(graph, range(program.arity))
    slopes = Graph(graph.name, graph.inputs, both.outputs[len(graph.outputs) :])
    value = formulas.forward(draft, graph, _BUILT_IN)
    return f"run(operands, {value}, {formulas.forward(draft, slopes, _BUILT_IN, 'slopes')})"


def _custom(draft: Draft, program: Program) -> str:
    forward = formulas.forward(draft, program.graph, _CUSTOM)
    backward, saved = formulas.backward(draft, program, _CUSTOM)
    # An exported graph holds this name, and all modules in a process share one registry.
    digest = hashlib.sha256((draft.definitions[forward] + draft.definitions[backward]).encode()).hexdigest()
    kind = f'"{draft.name.encode("ascii", "ignore").decode()}_{digest[:12]}"'
    count, results = len(program.graph.inputs), len(program.graph.outputs)
    draft.setup.append(
        f"register({kind}, {forward}, {backward}, count={count}, results={results}, saved={saved})"
    )
    return f"run_custom(operands, {kind}, results={results})"
