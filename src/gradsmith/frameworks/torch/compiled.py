"""Ops under `torch.compile`. Importing this loads Dynamo, so it is imported only from inside Dynamo.

Dynamo records one opaque call, and AOTAutograd then traces through it, custom backward included. If Dynamo
looked inside, it would drop the rule under `torch.func.grad`, and refuse a Function with a `jvp`.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradsmith.language.definition import DEFINITIONS, Definition


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def gradsmith_op(key: str, dy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op: Any = DEFINITIONS[key].op
    return op(*args, **kwargs) if dy is None else op.vjp(dy, *args, **kwargs)


@torch.compiler.disable(reason="gradsmith runs this outside the graph")  # type: ignore[untyped-decorator, no-untyped-call]
def uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function unseen by Dynamo, such as the backward of a forward that it did not compile."""
    return function(*args)


def call(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any], dy: Any = None) -> Any:
    signature = definition.signature
    # Dynamo makes an int symbolic once it has changed, but a fixed option needs a graph for each value.
    options = {
        name: operator.index(value)
        if type(value) is int and name in signature.options and name not in signature.float_options
        else value
        for name, value in kwargs.items()
    }
    return gradsmith_op(definition.key, dy, args, options)
