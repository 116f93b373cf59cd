"""Chooses the values of an op's fixed options that an emitted module holds.

Python's `if` may branch on such an option, so each value needs a trace of its own. A module holds both values
of a bool, each value of a `Literal`, the default of any other option, and both None and a number for
`float | None`. If that makes too many combinations, it holds only the defaults. It refuses the rest.
"""

import ast
import inspect
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from gradsmith.compiler.formula import Formula
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.language.definition import Definition
from gradsmith.language.introspection import read_signature
from gradsmith.language.signature import REQUIRED
from gradsmith.runtime.layers import MODE

# Stands for every value of a run-time scalar.
NUMBER: Any = ...
_MOST_VARIANTS = 64


class Variant(NamedTuple):
    """The op as traced for one combination of its fixed options."""

    options: dict[str, Any]  # for each option, its fixed value or NUMBER
    formula: Formula
    program: Program

    @property
    def scalars(self) -> list[str]:
        return [name for name, value in self.options.items() if value is NUMBER]


def variants(definition: Definition) -> list[Variant]:
    """The variants that a module holds, with the defaults first. Those of a scan are its step's.

    A combination that the op itself refuses is left out.
    """
    parameters = read_signature(definition.function).parameters
    choices = {name: _choices(definition, parameters[name]) for name in definition.step.signature.options}
    if math.prod(map(len, choices.values())) > _MOST_VARIANTS:
        defaulted = (name for name in choices if parameters[name].default is not REQUIRED and name != MODE)
        choices.update({name: choices[name][:1] for name in list(defaulted)})
    if math.prod(map(len, choices.values())) > _MOST_VARIANTS:
        raise _needs_wrapping(
            definition,
            f"has more than {_MOST_VARIANTS} combinations of fixed options",
            next(name for name, values in choices.items() if len(values) > 1),
        )
    first, *others = (dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values()))
    found = [_first_variant(definition, first)]
    for options in others:
        with suppress(Exception):
            found.append(_variant(definition, options))
    return found


def _variant(definition: Definition, options: dict[str, Any]) -> Variant:
    fixed = tuple(None if value is NUMBER else (type(value), value) for value in options.values())
    return Variant(options, definition.step.formula(fixed), definition.step.program(fixed))


def _first_variant(definition: Definition, options: dict[str, Any]) -> Variant:
    signature = definition.signature
    guessed = [
        name
        for name, value in options.items()
        if value is NUMBER and name not in signature.float_options and signature.defaults[name] is REQUIRED
    ]
    try:
        return _variant(definition, options)
    except Exception as error:
        if not guessed:
            raise
        cause = f"does not trace with a float as `{guessed[0]}`, which has no default"
        raise _needs_wrapping(definition, cause, guessed[0]) from error


def _choices(definition: Definition, parameter: inspect.Parameter) -> list[Any]:
    signature, name = definition.signature, parameter.name
    annotation = "" if parameter.annotation is REQUIRED else str(parameter.annotation)
    values = [] if parameter.default is REQUIRED else [signature.option(name, parameter.default)]
    values = [value if value is None or isinstance(value, int | str) else NUMBER for value in values]
    if name in signature.float_options or (not annotation and values in ([], [None])):
        values.append(NUMBER)
    if re.search(r"\bbool\b", annotation) or isinstance(parameter.default, bool):
        values += [False, True]
    values += _literals(annotation)
    if not values:
        raise _needs_wrapping(
            definition, f"has the option `{name}`, which is fixed at tracing and has no default", name
        )
    if re.search(r"\b(None|Optional)\b", annotation):
        values.append(None)
    return list(dict.fromkeys(values))


def _literals(annotation: str) -> Iterator[Any]:
    """The values of each `Literal`. They are read from text, so a postponed annotation works too."""
    for listed in re.findall(r"\bLiteral(\[.*?\])", annotation):
        with suppress(ValueError, SyntaxError):
            yield from (value for value in ast.literal_eval(listed) if isinstance(value, int | str))


def _needs_wrapping(definition: Definition, cause: str, option: str) -> GradsmithError:
    name, signature = definition.name, definition.signature
    inputs = declared = ", ".join(signature.inputs)
    kind, called = "op", f"{name}.step" if signature.states else name
    if definition.step is not definition:
        states = {one: f"{one}=gs.State({signature.defaults[one]})" for one in signature.states}
        kind = "scan"
        declared = ", ".join(states.get(one, one) for one in signature.inputs)
    return GradsmithError(
        f"`{name}` cannot be emitted: it {cause}.\nEmit an op that sets it: put `@gs.{kind}` on "
        f"`def my_{name}({declared}): return {called}({inputs}, {option}=...)`."
    )
