"""The text of `op.explain`: both formulas, what is saved for backward, and the path."""

import math
import textwrap
from collections.abc import Sequence

from gradsmith.compiler.differentiate import Backward
from gradsmith.compiler.formats import FORMATS
from gradsmith.compiler.graph import Graph, Node, Scan
from gradsmith.compiler.plan import Plan
from gradsmith.compiler.primitives import PRIMITIVES, REDUCTIONS
from gradsmith.compiler.program import Program
from gradsmith.compiler.source import OPERATORS, Dialect, Names, listing
from gradsmith.runtime.call import Call
from gradsmith.runtime.operands import Shape, bits_of

LANGUAGE = Dialect(
    {
        **{
            name: f"{name}({', '.join('abc'[: one.arity])})"
            for name, one in PRIMITIVES.items()
            if not one.passes_through
        },
        **OPERATORS,
        **{f"round_{name}": f"round_float(a, {name!r})" for name in FORMATS},
        "nearest": "nearest(a, ...)",
        **{name: f"{name}(a, b, group=c)" for name in REDUCTIONS},
        "mod": "a % b",
        "floordiv": "a // b",
        "pow": "a ** b",
        "power": "a ** b",
    }
)


def explanation(call: Call, plan: Plan, path: str) -> str:
    """The whole text. The call's shapes must be tuples, in which a size that is no int counts as 1."""
    program, shapes, shape, dtypes = call.program, call.shapes, call.shape, call.dtypes
    sizes = [
        math.prod(size for size in one if isinstance(size, int)) * bits_of(name) // 8 if name else 0
        for one, name in zip(shapes, call.names, strict=True)
    ]
    names = Names()
    backward = plan.backward
    leaves = (
        *program.graph.inputs,
        *backward.dys,
        *plan.bits,
        *(s.leaf for t in backward.stages for s in t.sums),
    )
    named = {node: names.fresh(node.attr) for node in dict.fromkeys(leaves)}
    graph = program.graph
    ys = [names.fresh("y") for _ in range(graph.sequences if isinstance(graph, Scan) else len(graph.outputs))]
    results = [f"{name} = " for name in (*ys, *(named[bit] for bit in plan.bits))]

    saved = [f"{named[program.graph.inputs[i]]}: {sizes[i]:,} bytes" for i in plan.saved if sizes[i]]
    saved += [f"{named[bit]}: {-(-math.prod(shape) // 8):,} bytes, at 1 bit an element" for bit in plan.bits]
    sections = {
        "forward": _assignments(plan.forward, results, named, names),
        "backward": _backward(program, backward, shapes, shape, named, names),
        "saved for backward": saved or ["nothing"],
        "path": [path],
    }
    lines = [f"{program.name}: {dtypes.result} {shape}, computed in {dtypes.compute}"]
    for title, body in sections.items():
        lines += [f"{title}:", textwrap.indent("\n".join(body), "    ")]
    return "\n".join(lines)


def _assignments(graph: Graph, targets: Sequence[str], named: dict[Node, str], names: Names) -> list[str]:
    if isinstance(graph, Scan):
        named.update({node: names.fresh(node.attr) for node in graph.states if node not in named})
        nexts = [f"next {named[state]} = " for state in graph.states]
        body = _assignments(graph.step, [*targets[: graph.sequences], *nexts], named, names)
        finals = zip(targets[graph.sequences :], graph.finals, strict=False)
        header = f"for each step{', from the last' * graph.is_reversed}:"
        return [
            header,
            *(f"    {line}" for line in body),
            *(to + named[graph.states[at]] for to, at in finals),
        ]
    statements, results = listing(graph, LANGUAGE, [named[node] for node in graph.inputs], names)
    return [*statements, *(target + result for target, result in zip(targets, results, strict=True))]


def _backward(
    program: Program,
    backward: Backward,
    shapes: Sequence[Shape],
    shape: Shape,
    named: dict[Node, str],
    names: Names,
) -> list[str]:
    lines: list[str] = []
    written: set[Node] = set()
    for stage in backward.stages:
        targets = []
        for node, _ in stage.sums:
            targets.append(f"{named[node]} {'+=' if node in written else '='} ")
            written.add(node)
        for line in _assignments(stage.graph, targets, named, names):
            like = next(
                (
                    one.like
                    for one, to in zip(stage.sums, targets, strict=True)
                    if line.lstrip().startswith(to)
                ),
                None,
            )
            is_summed = like is not None and all(shapes[position] != shape for position in like)
            lines.append(f"{line}  # summed over broadcast axes" if is_summed else line)
    without = [f"`{program.label(i)}`" for i in range(program.arity) if backward.gradients[i] is None]
    return [*lines, *([f"# no gradient for {', '.join(without)} in this call"] if without else [])]
