"""The receiver for Keras's own types. A layer takes symbolic tensors, and Keras's backend takes variables."""

from typing import Any

import keras

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.keras.layer import Layer, as_operand
from gradsmith.language.definition import Definition
from gradsmith.language.kinds import framework_of
from gradsmith.runtime import layers
from gradsmith.runtime.dispatch import Receiver
from gradsmith.runtime.entry import Arguments, Keywords


class _Keras:
    def apply(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Any:
        if any(keras.backend.is_keras_tensor(value) for value in (*args, *kwargs.values())):
            return _symbolic(definition, args, kwargs)
        return _on_backend(definition, "__call__", args, kwargs)

    def vjp(self, definition: Definition, dy: Any, args: Arguments, kwargs: Keywords) -> Any:
        return _on_backend(definition, "vjp", (dy, *args), kwargs)

    def explain(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Any:
        return _on_backend(definition, "explain", args, kwargs)


ENTRY: Receiver = _Keras()


def _on_backend(definition: Definition, method: str, args: Arguments, kwargs: Keywords) -> Any:
    for value in (*args, *kwargs.values()):
        if framework_of(type(value)) == "keras" and not isinstance(value, keras.Variable):
            raise GradsmithError(
                f"`{definition.name}` needs values here, and got a `{type(value).__name__}`.\n"
                f"Pass a tensor of the backend, or a variable."
            )
    options = {name: as_operand(value) for name, value in kwargs.items()}
    return getattr(definition.op, method)(*map(as_operand, args), **options)


def _symbolic(definition: Definition, args: Arguments, kwargs: Keywords) -> Any:
    """The result of a call on symbolic tensors. A functional model is made of layers, so it becomes one."""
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
