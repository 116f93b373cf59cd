"""Nested calls: an op called inside another op or a rule. Its graph is copied in, and keeps its rule."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from gradsmith.compiler.differentiate import Stage, Usage, differentiate, nonlinear_rule
from gradsmith.compiler.formula import Formula, Noise, Origin, complete, count_operations
from gradsmith.compiler.graph import Graph, Node, leaves_of, substitute
from gradsmith.language.definition import Definition
from gradsmith.language.scope import Misuse, current
from gradsmith.language.value import TracedValue, float_node


def apply(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    formula, operands = _bind(definition, args, kwargs)
    current().grow(formula.size + 1)
    results = tuple(map(TracedValue, formula.call(_with_noise(definition, formula, operands, formula.noise))))
    return results if formula.is_tuple else results[0]


def vjp(
    definition: Definition, dy: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[TracedValue | None, ...]:
    """`op.vjp` inside a trace. It gives gradients for each element, like a rule, and sums nothing."""
    formula, operands = _bind(definition, args, kwargs)
    results, noise = complete(formula)
    dys = dy if formula.is_tuple else (dy,)
    if not isinstance(dys, tuple | list) or len(dys) != len(results):
        raise Misuse(
            f"calls `{formula.name}.vjp` without a `dy` for each of its {len(results)} result(s)",
            "Pass a tuple, with None for a result that is not used.",
        )
    graph = Graph(formula.name, (*formula.inputs, *formula.options, *(draw.leaf for draw in noise)), results)
    inputs = frozenset(range(len(formula.inputs)))
    if formula.reduces and formula.trace_rule is None and (culprit := nonlinear_rule(graph, inputs)):
        raise Misuse(
            f"calls `{formula.name}.vjp`, which has both a reduction and the nonlinear rule of `{culprit}`",
            "Write that gradient out.",
        )
    unused = frozenset(index for index, one in enumerate(dys) if one is None and formula.is_tuple)
    backward = differentiate(graph, Usage(inputs, full=frozenset(range(len(graph.inputs))), unused=unused))
    known = dict(zip(graph.inputs, _with_noise(definition, formula, operands, noise, True), strict=True))
    known.update((backward.dys[i], float_node(one)) for i, one in enumerate(dys) if i not in unused)

    def copy_in(stage: Stage, values: list[Node]) -> tuple[Node, ...]:
        current().grow(count_operations(stage.graph.outputs))
        return substitute(stage.graph.outputs, dict(zip(stage.graph.inputs, values, strict=True)))

    gradients = backward.run(known, copy_in)[: len(formula.inputs)]
    if formula.reduces:
        gradients = [gradient and formula.spread(gradient, operands) for gradient in gradients]
    return tuple(None if gradient is None else TracedValue(gradient) for gradient in gradients)


def explain(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> NoReturn:
    raise Misuse(f"calls `{definition.name}.explain`", "Call it outside the op, with real tensors.")


def _bind(
    definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Formula, list[Node]]:
    scope = current()
    if definition.is_scan:
        raise Misuse(
            f"calls the scan `{definition.name}`",
            f"Call the scan outside, and pass its result as an input. For one step, call "
            f"`{definition.name}.step`.",
        )
    inputs, scalars, fixed = definition.signature.bind(args, kwargs)
    formula = definition.formula(fixed)
    options = [float_node(value) for value in scalars]
    per_element = scope.inputs | {draw.leaf for draw in scope.noise}
    for option, value in zip(formula.options, options, strict=True):
        if not per_element.isdisjoint(value.leaves):
            raise Misuse(
                f"passes a value that differs per element as the option `{option.attr}` of `{formula.name}`",
                f"An option is a scalar with no gradient, so make `{option.attr}` a positional input.",
            )
    return formula, [*map(float_node, inputs), *options]


def _with_noise(
    definition: Definition,
    formula: Formula,
    operands: list[Node],
    noise: Sequence[Noise],
    is_vjp: bool = False,
) -> list[Node]:
    known = dict(zip((*formula.inputs, *formula.options), operands, strict=True))
    for position, draw in enumerate(noise):
        own = position if position < len(formula.noise) else -1
        outer = Origin(definition.function, formula.name, own, tuple(operands), is_vjp)
        inner = (one._replace(operands=substitute(one.operands, known)) for one in draw.origins)
        known[draw.leaf] = current().draw(
            leaves_of(known[node] for node in draw.like), draw.leaf.attr, (outer, *inner)
        )
    return list(known.values())
