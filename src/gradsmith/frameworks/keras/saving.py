"""Ops and bound arguments, as a Keras file holds them. Users store these, so every name here has to stay."""

import sys
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from gradsmith.errors import GradsmithError
from gradsmith.language.definition import DEFINITIONS
from gradsmith.language.state import Buffer, Description, Param
from gradsmith.runtime.op import Op

PACKAGE = "gradsmith"


def op_from(config: Mapping[str, Any]) -> Op[...]:
    name = str(config.get("op"))
    module, _, path = name.partition(":")
    unnamed = DEFINITIONS.get(path)
    found = keras.saving.get_registered_object(name) or (unnamed.op if unnamed else _imported(module, path))
    if not isinstance(found, Op):
        cause = "that is no gradsmith op" if module in sys.modules else "loading a file imports nothing"
        raise GradsmithError(
            f"This Keras model uses the op {name!r}, and {cause}.\nImport or define it before loading, or "
            f"pass `custom_objects={{{name!r}: op}}`."
        )
    return found


def _imported(module: str, path: str) -> object:
    """The object at a dotted path in a module that is already imported, or None.

    A file is untrusted, so this imports nothing, and reads dictionaries where `getattr` could run code.
    """
    found: object = sys.modules.get(module)
    for part in path.split("."):
        try:
            found = object.__getattribute__(found, "__dict__").get(part)
        except AttributeError:
            return None
    return found


def state_config(state: Description) -> dict[str, Any]:
    """A `Param` or `Buffer` as JSON. It has the starting value, and the weights file has the latest."""
    values = state._value
    is_uniform = values.size > 0 and bool((values == values.flat[0]).all())
    return {
        "kind": "Buffer" if isinstance(state, Buffer) else "Param",
        "value": values.flat[0].item() if is_uniform else values.tolist(),
        "shape": list(values.shape),
        "axis": state._axis,
        "dtype": state._dtype,
        **({"persistent": state._persistent} if isinstance(state, Buffer) else {}),
    }


def arguments_from(config: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {
            name: _state_from(value) if isinstance(value, Mapping) else value
            for name, value in config["arguments"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise GradsmithError(
            f"The saved arguments of the layer {config.get('name')!r} cannot be read ({error!r}).\n"
            f"The file is damaged, or a later release of gradsmith wrote it."
        ) from None


def _state_from(config: Mapping[str, Any]) -> Description:
    value = np.broadcast_to(config["value"], config["shape"])
    kind = {"Param": Param, "Buffer": Buffer}[config["kind"]]
    extra = {"persistent": config["persistent"]} if kind is Buffer else {}
    state: Description = kind(value, axis=config["axis"], dtype=config["dtype"], **extra)
    return state


class _SavedOp:
    """The stand-in for `Op` when Keras loads a file. Keras calls its `from_config` to get the op."""

    from_config = staticmethod(op_from)


keras.saving.register_keras_serializable(PACKAGE, "Op")(Op)
keras.saving.get_custom_objects()[f"{PACKAGE}>Op"] = _SavedOp
