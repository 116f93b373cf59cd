"""The splitting of a traced backward at the rules that are not linear in `dy`.

In `x * bound(s)`, the rule of `bound` must see its gradient summed to the shape of `s`, whatever that is. A
nested op does. So the rest of backward from there on becomes the rule of a nested op, called a stage, whose
value nothing reads. Apart from such rules backward is linear, so the stages' gradients simply add up.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradsmith.adapters.lifting import Branches, BranchTrace
from gradsmith.compiler.formula import Formula, Rule
from gradsmith.compiler.graph import Node, leaves_of, substitute, walk


class StageOp(NamedTuple):
    """A nested op. To other stages and to the main op, its `dy` is the leaf of its value."""

    dy: Node
    inputs: tuple[Node, ...]
    gradients: dict[Node, Node]


def split(
    trace: BranchTrace, gradients: dict[Node, Node], way: Branches
) -> tuple[dict[Node, Node], list[StageOp]]:
    """The main op's gradients, and the stages, each after those that it takes as inputs."""
    sources = [*way.dys, *(answer for cut in trace.cuts for answer in cut.answers)]
    everything = leaves_of(trace.values).intersection(way.leaves)
    stages: list[StageOp] = []
    reads: dict[Node, frozenset[Node]] = {}
    for cut in reversed(trace.cuts):
        reached = {key: node for key, node in gradients.items() if not node.leaves.isdisjoint(cut.answers)}
        own = _part(reached, sources, cut.answers)
        read = (node for node in walk(own.values()) if node.op == "leaf" and node is not cut.dy)
        inputs = tuple(dict.fromkeys([*(one for one in way.leaves if one in cut.leaves), *own, *read]))
        reads[cut.dy] = frozenset(inputs).union(*(reads.get(one, ()) for one in inputs))
        if everything <= reads[cut.dy]:
            # It has the result's shape, so there is nothing to sum.
            whole = substitute(cut.answers.values(), {cut.dy: cut.arriving})
            inlined = substitute(gradients.values(), dict(zip(cut.answers, whole, strict=True)))
            gradients = dict(zip(gradients, inlined, strict=True))
        elif own:
            rest = _part(reached, sources, {one: one for one in sources if one not in cut.answers})
            untouched = {key: node for key, node in gradients.items() if key not in reached}
            gradients = {**untouched, **rest, cut.dy: cut.arriving}
            stages.append(StageOp(cut.dy, inputs, own))
    return gradients, stages


def _part(
    gradients: Mapping[Node, Node], sources: Sequence[Node], kept: Mapping[Node, Node]
) -> dict[Node, Node]:
    """The gradients where some sources have these values, and the others contribute nothing."""
    rule = Rule(tuple(sources), (), tuple(gradients.values()))
    given = {index: kept[source] for index, source in enumerate(sources) if source in kept}
    found = Formula("part", (), (), (), (), lambda _: rule).gradients(given, ())
    return {key: node for key, node in zip(gradients, found, strict=True) if node is not None}
