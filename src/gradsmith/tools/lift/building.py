"""The builder of an ordinary op from traced formulas."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradsmith.compiler.formula import count_operations
from gradsmith.compiler.graph import Node, const, substitute, walk
from gradsmith.compiler.source import Names
from gradsmith.errors import GradsmithError
from gradsmith.language import maths
from gradsmith.language.scope import current
from gradsmith.language.value import TracedValue, float_node
from gradsmith.runtime.op import Op
from gradsmith.tools.lift.exploring import Traced
from gradsmith.tools.lift.parameters import OpParameter

Known = dict[Node, Any]


def op(title: str, listed: list[OpParameter], traced: Traced, widen: bool = False) -> Op[...]:
    """The op that has these parameters and formulas. `title` is the original's name."""
    name = title if title.isidentifier() else "lifted"
    inputs = [one.name for one in listed if not one.is_option]
    gradients = [traced.gradients.get(traced.leaves[one]) for one in inputs]
    # A rule sees the value's draws, in the value's order, and then its own.
    drawn, all_drawn = _noise(traced, traced.values), _noise(traced, traced.formulas)
    drawn_by_rule = all_drawn if _noise(traced, list(traced.gradients.values())) else []

    def bound(args: Sequence[Any], options: Mapping[str, Any], noise: Sequence[Node]) -> Known:
        for one in listed:
            value = options.get(one.name)
            if one.is_fixed and (isinstance(value, TracedValue) or value != one.value):
                got = "a float or a tensor" if isinstance(value, TracedValue) else repr(value)
                raise GradsmithError(
                    f"`{name}` was lifted for `{one.name}={one.value!r}`, and got {got}.\n"
                    f"Lift the original again, with that value among the examples."
                )
        given = {**dict(zip(inputs, args, strict=True)), **options}
        known = {node: given[key] for key, node in traced.leaves.items() if key in given}
        return known | {node: maths.uniform() for node in noise}

    def function(*args: Any, **options: Any) -> Any:
        if traced.stages:
            return staged(bound(args, options, all_drawn))
        return _one_or_all(_filled(traced.values, bound(args, options, drawn)))

    def rule(dy: Any, /, *args: Any, **options: Any) -> Any:
        return _filled(gradients, bound(args, options, drawn_by_rule) | _upstream(traced.dys, dy))

    staged = _staged(name, traced)
    function.__doc__ = f"`{title}`, lifted from torch."
    return _declared(name, listed, function, None if traced.stages else rule, widen)


class _Rearranged(Op[...]):
    """An op with options that its original takes by position. It takes them there too."""

    # The original's positional parameters that the op has.
    order: Sequence[str] = ()

    def _named(self, args: Sequence[Any], options: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        inputs = self._definition.signature.inputs
        moved = {name: value for name, value in zip(self.order, args, strict=False) if name not in inputs}
        if not isinstance(next(iter(moved.values()), None), numbers.Real) or moved.keys() & options.keys():
            return args, options
        kept = [value for name, value in zip(self.order, args, strict=False) if name in inputs]
        return (*kept, *args[len(self.order) :]), {**options, **moved}

    def __call__(self, /, *inputs: Any, **options: Any) -> Any:
        args, named = self._named(inputs, options)
        return super().__call__(*args, **named)

    def vjp(self, dy: Any, /, *inputs: Any, **options: Any) -> tuple[Any, ...]:
        args, named = self._named(inputs, options)
        return super().vjp(dy, *args, **named)

    def explain(self, /, *inputs: Any, **options: Any) -> str:
        args, named = self._named(inputs, options)
        return super().explain(*args, **named)


def _staged(name: str, traced: Traced) -> Callable[[Known], Any]:
    """The function that calls each stage, and then the main op."""
    stages = [
        _nested(f"{name}_stage", stage.inputs, (const(0.0),), (stage.dy,), stage.gradients)
        for stage in traced.stages
    ]

    def call(known: Known) -> Any:
        for stage, nested in zip(traced.stages, stages, strict=True):
            known[stage.dy] = nested(*(known[node] for node in stage.inputs))
        return _nested(f"{name}_main", list(known), traced.values, traced.dys, traced.gradients)(
            *known.values()
        )

    return call


def _nested(
    name: str, inputs: Sequence[Node], values: Sequence[Node], dys: Sequence[Node], gradients: Known
) -> Op[...]:
    def function(*args: Any) -> Any:
        return _one_or_all(_filled(values, dict(zip(inputs, args, strict=True))))

    def rule(dy: Any, /, *args: Any) -> Any:
        known = dict(zip(inputs, args, strict=True)) | _upstream(dys, dy)
        return _filled([gradients.get(node) for node in inputs], known)

    names = Names(())
    return _declared(name, [OpParameter(names.fresh(one.attr), 0, False) for one in inputs], function, rule)


def _declared(name: str, listed: list[OpParameter], function: Any, rule: Any, widen: bool = False) -> Op[...]:
    function.__name__ = function.__qualname__ = name
    function.__signature__, function.__annotations__ = _signature(listed), {}
    declared = (_Rearranged if any(one.is_moved for one in listed) else Op)(function, widen=widen)
    if isinstance(declared, _Rearranged):
        declared.order = [one.name for one in listed if one.is_moved or not one.is_option]
    if rule is not None:
        upstream = OpParameter(Names(one.name for one in listed).fresh("dy"), None, False)
        rule.__signature__ = _signature([upstream, *listed])
        declared.grad(rule)
    return declared


def _filled(nodes: Sequence[Node | None], known: Known) -> tuple[TracedValue | None, ...]:
    """The formulas as values of the op that is being traced, with the `known` values for their leaves."""
    given = [node for node in nodes if node is not None]
    current().grow(count_operations(given))
    found = iter(substitute(given, {node: float_node(value) for node, value in known.items()}))
    return tuple(None if node is None else TracedValue(next(found)) for node in nodes)


def _one_or_all(results: tuple[Any, ...]) -> Any:
    return results if len(results) > 1 else results[0]


def _upstream(dys: Sequence[Node], dy: Any) -> Known:
    return dict(zip(dys, dy if len(dys) > 1 else [dy], strict=True))


def _noise(traced: Traced, roots: Sequence[Node]) -> list[Node]:
    given = {*traced.dys, *traced.leaves.values(), *(stage.dy for stage in traced.stages)}
    return [node for node in walk(roots) if node.op == "leaf" and node not in given]


def _signature(listed: Sequence[OpParameter]) -> inspect.Signature:
    declared = []
    for one in sorted(listed, key=lambda one: one.is_option):
        kind = inspect.Parameter.KEYWORD_ONLY if one.is_option else inspect.Parameter.POSITIONAL_OR_KEYWORD
        is_float = one.is_option and one.is_number and not isinstance(one.value, bool)
        annotation = float if is_float else inspect.Parameter.empty
        declared.append(inspect.Parameter(one.name, kind, default=one.default, annotation=annotation))
    return inspect.Signature(declared)
