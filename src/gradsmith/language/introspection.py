"""Reading a user's function from outside: its signature, and mistakes that tracing cannot see."""

import dis
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any


def read_signature(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, with its text in place of an annotation that names something undefined.

    Python 3.14 evaluates annotations only when asked, so they may use names imported under `TYPE_CHECKING`.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        found = inspect.signature(function, annotation_format=Format.FORWARDREF)
        if "ForwardRef(" not in repr([one.annotation for one in found.parameters.values()]):
            return found
        texts = inspect.signature(function, annotation_format=Format.STRING).parameters
        return found.replace(
            parameters=[
                one.replace(annotation=texts[name].annotation)
                if "ForwardRef(" in repr(one.annotation)
                else one
                for name, one in found.parameters.items()
            ]
        )
    return inspect.signature(function)


def inverted_parameters(function: Callable[..., Any]) -> set[str]:
    """The parameters that the function applies `~` to, and never assigns."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    instructions = list(dis.get_instructions(code)) if code else []
    assigned = {name for one in instructions if "STORE_" in one.opname for name in _variables(one)}
    return {
        name
        for load, operation in itertools.pairwise(instructions)
        if operation.opname == "UNARY_INVERT" and not operation.is_jump_target
        for name in _variables(load)[-1:]
    } - assigned


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """The local variables that it reads or writes. Python 3.13 has instructions for two."""
    if "_FAST" not in instruction.opname and "_DEREF" not in instruction.opname:
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
