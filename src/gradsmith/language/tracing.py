"""Runs a user's function and rule on traced values, to get their graphs."""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from gradsmith.compiler.formula import Formula, Rule
from gradsmith.compiler.graph import Node, leaf, substitute
from gradsmith.errors import GradsmithError
from gradsmith.language import draws
from gradsmith.language.captured import Captured
from gradsmith.language.introspection import inverted_parameters
from gradsmith.language.scope import CURRENT, Misuse, Scope
from gradsmith.language.signature import Fixed, Signature
from gradsmith.language.value import TracedValue, float_node

Function = Callable[..., Any]


def trace(
    function: Function, rule: Function | None, signature: Signature, fixed: Fixed, captured: Captured
) -> Formula:
    inputs = tuple(leaf(name) for name in signature.inputs)
    options = tuple(leaf(name) for name, value in zip(signature.options, fixed, strict=True) if value is None)
    scope = Scope(signature.name, inputs)
    with captured.as_at_first(), _tracing(scope, function, f"`{signature.name}`"):
        result = _run(function, [*map(TracedValue, inputs)], signature, _options(signature, fixed, options))
        is_tuple = isinstance(result, tuple | list)
        results = result if is_tuple else [result]
        if not results or any(one is None for one in results):
            raise Misuse(
                f"returns {result!r}", "End it with a `return` of its result, or of a tuple of them."
            )
        values = tuple(map(float_node, results))
    trace_rule = None if rule is None else partial(_trace_rule, function, rule, signature, fixed, captured)
    return Formula(signature.name, inputs, options, tuple(scope.noise), values, trace_rule, is_tuple)


def _trace_rule(
    function: Function, rule: Function, signature: Signature, fixed: Fixed, captured: Captured, op: Formula
) -> Rule:
    dys = tuple(leaf("dy") for _ in op.values)
    scope = Scope(op.name, (*dys, *op.inputs))
    with captured.as_at_first(), _tracing(scope, rule, f"The rule of `{op.name}`"):
        dy = tuple(map(TracedValue, dys)) if op.is_tuple else TracedValue(dys[0])
        result = _run(
            rule, (dy, *map(TracedValue, op.inputs)), signature, _options(signature, fixed, op.options)
        )
        results = result if isinstance(result, tuple | list) else (result,)
        if len(results) != len(op.inputs):
            raise Misuse(
                f"returns {len(results)} gradient(s) for {len(op.inputs)} input(s)",
                f"Return one for each of ({', '.join(signature.inputs)}), with None for an input that gets "
                f"none. Options get no entry.",
            )
        gradients = tuple(None if gradient is None else float_node(gradient) for gradient in results)
        pairs = draws.paired(function, op.noise, scope.noise)
    shared = iter(substitute((node for node in gradients if node is not None), pairs))
    own = (draw.leaf for draw in scope.noise if draw.leaf not in pairs)
    return Rule(dys, (*op.leaves, *own), tuple(None if node is None else next(shared) for node in gradients))


def _run(function: Function, inputs: Sequence[Any], signature: Signature, options: dict[str, Any]) -> Any:
    flags = {name for name, value in options.items() if isinstance(value, bool)}
    if flags and (inverted := sorted(flags & inverted_parameters(function))):
        raise Misuse(
            f"applies `~` to the bool option `{inverted[0]}`, which gives -2 or -1, and both count as true",
            f"Write `not {inverted[0]}`.",
        )
    try:
        return function(*inputs, **options)
    except TypeError as error:
        for name, value in options.items():
            if isinstance(value, str | None) and f"'{type(value).__name__}'" in str(error):
                raise Misuse(f"computes with `{name}={value!r}`", f"Pass a number as `{name}`.") from error
        raise


def _options(signature: Signature, fixed: Fixed, leaves: Sequence[Node]) -> dict[str, Any]:
    scalars = iter(leaves)
    return {
        name: TracedValue(next(scalars)) if value is None else value[1]
        for name, value in zip(signature.options, fixed, strict=True)
    }


@contextmanager
def _tracing(scope: Scope, function: Function, subject: str) -> Iterator[None]:
    """Makes `scope` current, and turns what goes wrong into an error that names the op and the place."""
    outermost = CURRENT.get() is None
    token = CURRENT.set(scope)
    try:
        yield
    except Misuse as error:
        raise GradsmithError(f"{subject} {error.mistake}{_place(error, function)}.\n{error.fix}") from error
    except RecursionError:
        if not outermost:
            raise
        raise GradsmithError(
            f"{subject} calls itself, or nests ops deeper than Python's recursion limit.\n"
            f"An op may call itself only in its rule. Write a deep chain as a loop."
        ) from None
    except (TypeError, ValueError) as error:
        if TracedValue.__name__ not in str(error) and "<traced value>" not in str(error):
            raise
        raise GradsmithError(
            f"{subject} uses a traced value in something outside gradsmith's language"
            f"{_place(error, function)}: {error}\n"
            f"Use operators and gradsmith's own functions, such as `gs.exp`."
        ) from error
    finally:
        CURRENT.reset(token)


def _place(error: BaseException, function: Function) -> str:
    """The innermost line of the function's own file that the error passed, or else its definition."""
    code = getattr(function, "__code__", None)
    if code is None:
        return ""
    lines = [
        line
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == code.co_filename
    ]
    return f" ({os.path.basename(code.co_filename)}, line {lines[-1] if lines else code.co_firstlineno})"
