"""Ops on Keras's own types: symbolic tensors, which a layer takes, and variables, which the backend does."""

from collections.abc import Mapping
from typing import Any

import keras

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.keras.layer import Layer, as_operand
from gradsmith.language.definition import Definition
from gradsmith.language.kinds import framework_of
from gradsmith.runtime import layers


def call(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if any(keras.backend.is_keras_tensor(value) for value in (*args, *kwargs.values())):
        return _symbolic(definition, args, kwargs)
    return _on_backend(definition, definition.op, args, kwargs)


def vjp(definition: Definition, dy: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return _on_backend(definition, definition.op.vjp, (dy, *args), kwargs)  # type: ignore[attr-defined]


def explain(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return _on_backend(definition, definition.op.explain, args, kwargs)  # type: ignore[attr-defined]


def _on_backend(definition: Definition, method: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    for value in (*args, *kwargs.values()):
        if framework_of(type(value)) == "keras" and not isinstance(value, keras.Variable):
            raise GradsmithError(
                f"`{definition.name}` needs values here, and got a `{type(value).__name__}`.\n"
                f"Pass a tensor of the backend, or a variable."
            )
    return method(*map(as_operand, args), **{name: as_operand(value) for name, value in kwargs.items()})


def _symbolic(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """A functional model is made of layers, so this call becomes one."""
    signature = definition.signature
    inputs = dict(zip(signature.inputs, signature.bind(args, kwargs).inputs, strict=True))
    for name, value in inputs.items():
        if isinstance(value, keras.Variable):
            raise GradsmithError(
                f"Input `{name}` of `{definition.name}` is a variable, which a model built from symbolic "
                f"tensors would neither train nor save.\nUse `gs.keras.Layer` with `{name}=gs.Param(...)`."
            )
    tensors = {
        name: value
        for name, value in inputs.items()
        if hasattr(value, "shape") and framework_of(type(value)) != "numpy"
    }
    bound = {name: value for name, value in {**kwargs, **inputs}.items() if name not in tensors}
    mode = {layers.MODE: bound.pop(layers.MODE)} if layers.MODE in bound else {}
    layer = Layer(definition.op, **bound)  # type: ignore[arg-type]
    # As in any other call of an op, the inputs decide the dtype.
    layer.autocast = False
    return layer(*tensors.values(), **mode)
