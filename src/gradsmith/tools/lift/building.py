"""The builder of an ordinary op from traced formulas."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.compiler.formula import count_operations
from gradsmith.compiler.graph import Node, substitute, walk
from gradsmith.compiler.source import Names
from gradsmith.errors import GradsmithError
from gradsmith.language import maths
from gradsmith.language.scope import current
from gradsmith.language.value import TracedValue, float_node
from gradsmith.runtime.op import Op
from gradsmith.tools.check.subject import Subject
from gradsmith.tools.lift.parameters import OpParameter
from gradsmith.tools.lift.tracing import Traced


def op(original: Subject, listed: list[OpParameter], traced: Traced) -> Op[...]:
    name = original.name if original.name.isidentifier() else "lifted"
    inputs = [one.name for one in listed if not one.is_option]
    fixed = {one.name: one.value for one in listed if one.is_fixed}
    results = [traced.gradients.get(one) for one in inputs]
    gradients = [node for node in results if node is not None]
    # A rule sees the value's draws, in the value's order, and then its own.
    drawn = _noise(traced, [traced.value])
    drawn_by_rule = _noise(traced, [traced.value, *gradients]) if _noise(traced, gradients) else []

    def filled(nodes: Sequence[Node], noise: Sequence[Node], given: Mapping[str, Any], dy: Any = 0) -> Any:
        for key, value in fixed.items():
            if given[key] != value:
                raise GradsmithError(
                    f"`{name}` was lifted for `{key}={value!r}`, and got {given[key]!r}.\n"
                    f"Lift the original again, with that value among the examples."
                )
        known = {node: float_node(given[key]) for key, node in traced.leaves.items()}
        known |= {node: float_node(maths.uniform()) for node in noise}
        current().grow(count_operations(nodes))
        return map(TracedValue, substitute(nodes, {**known, traced.dy: float_node(dy)}))

    def function(*args: Any, **options: Any) -> Any:
        return next(filled([traced.value], drawn, {**dict(zip(inputs, args, strict=True)), **options}))

    def rule(dy: Any, /, *args: Any, **options: Any) -> Any:
        found = filled(gradients, drawn_by_rule, {**dict(zip(inputs, args, strict=True)), **options}, dy)
        return tuple(None if node is None else next(found) for node in results)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{original.name}`, lifted from {original.framework}."
    function.__signature__ = _signature(listed)  # type: ignore[attr-defined]
    function.__annotations__ = {}
    upstream = OpParameter(Names(one.name for one in listed).fresh("dy"), None, False)
    rule.__signature__ = _signature([upstream, *listed])  # type: ignore[attr-defined]
    lifted: Op[...] = Op(function)
    lifted.grad(rule)
    return lifted


def _noise(traced: Traced, roots: Sequence[Node]) -> list[Node]:
    given = {traced.dy, *traced.leaves.values()}
    return [node for node in walk(roots) if node.op == "leaf" and node not in given]


def _signature(listed: Sequence[OpParameter]) -> inspect.Signature:
    declared = []
    for one in sorted(listed, key=lambda one: one.is_option):
        kind = inspect.Parameter.KEYWORD_ONLY if one.is_option else inspect.Parameter.POSITIONAL_OR_KEYWORD
        is_float = one.is_option and one.is_number and not isinstance(one.value, bool)
        annotation = float if is_float else inspect.Parameter.empty
        declared.append(inspect.Parameter(one.name, kind, default=one.default, annotation=annotation))
    return inspect.Signature(declared)
