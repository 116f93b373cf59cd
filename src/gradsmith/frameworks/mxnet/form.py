"""One use of an op as a node of an MXNet graph, and the text that stands for it in an exported model.

Users store that text, so version 1 must load in every later release. docs/mxnet.md describes it.
"""

import functools
import importlib
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.language.config import kernels_enabled
from gradsmith.language.definition import Definition
from gradsmith.language.signature import Fixed
from gradsmith.runtime import layers, operands
from gradsmith.runtime.op import Op
from gradsmith.runtime.operands import Shape

VERSION = 1
# Where MXNet's `LeakyReLU` puts gamma: a vector on axis 1 (0 if there is no other), a matrix on 0 and 1.
CHANNELS = "channels"
Axis = int | str | None
_CATALOGUE = "gradsmith.ops"


class Form(NamedTuple):
    """The form of a call: its op and everything else about it, except its tensors and its numbers' values."""

    definition: Definition
    fixed: Fixed
    tensors: tuple[str, ...]  # the input or option that each of the node's inputs is for
    numbers: tuple[str, ...]  # the same for its numbers
    axes: tuple[tuple[str, Axis], ...]  # the tensors that a layer owns, which line up with the others
    follows_mode: bool  # MXNet's mode sets the option `training` each time the node runs
    kernels: bool

    def program(self, training: bool = False) -> Program:
        fixed = list(self.fixed)
        if self.follows_mode:
            fixed[self.definition.signature.options.index(layers.MODE)] = (bool, training)
        return self.definition.program(tuple(fixed))

    def programs(self) -> list[Program]:
        """The program for prediction, and then the one for training if the form follows the mode."""
        return [self.program(training) for training in (False, True)[: 1 + self.follows_mode]]

    @property
    def names(self) -> list[str]:
        """The names of the op's inputs and float options, in order."""
        signature = self.definition.signature
        options = zip(signature.options, self.fixed, strict=True)
        return [*signature.inputs, *(name for name, value in options if value is None)]

    @property
    def data(self) -> list[str]:
        """The tensors that the layer's own line up with."""
        definition = self.definition
        owned = {*dict(self.axes), *(() if definition.step is definition else definition.signature.states)}
        return [
            name for name in self.definition.signature.inputs if name in self.tensors and name not in owned
        ]

    @property
    def wanted(self) -> list[int]:
        """The positions of all tensor inputs. MXNet says which gradients it wants only as backward runs."""
        return [at for at, name in enumerate(self.definition.signature.inputs) if name in self.tensors]

    def by_operand(self, of_tensors: Sequence[Any], otherwise: Any) -> list[Any]:
        known = dict(zip(self.tensors, of_tensors, strict=True))
        return [known.get(name, otherwise) for name in self.names]

    def dtypes(self, of_tensors: Sequence[str]) -> operands.Dtypes:
        if "bfloat16" in of_tensors:
            raise GradsmithError(
                f"`{self.definition.name}` got a bfloat16 tensor, and MXNet has no arithmetic for those.\n"
                f"Convert it to float32 or float16."
            )
        return operands.dtypes(self.program(), self.by_operand(of_tensors, None))

    def shapes(self, of_tensors: Sequence[Shape]) -> list[Shape]:
        """The shape in which each input and float option broadcasts."""
        program, names = self.program(), self.names
        shapes: list[Shape] = self.by_operand(of_tensors, ())
        for position in range(program.arity, len(shapes)):
            if shapes[position] not in ((), (1,)):
                raise GradsmithError(
                    f"{operands.describe(program, position)} must be a scalar, and has the shape "
                    f"{shapes[position]}.\nFor a value per element or channel, make it a positional input."
                )
            # With no tensor among the inputs, the result has the shape of MXNet's scalars.
            shapes[position] = () if names.index(self.tensors[0]) < program.arity else shapes[position]
        data = self.data
        if data and self.axes:
            widest = operands.result_shape(
                program, [shape if name in data else () for name, shape in zip(names, shapes, strict=True)]
            )
            for name, axis in self.axes:
                at = names.index(name)
                shapes[at] = self._aligned(name, shapes[at], axis, widest)
        return shapes

    def _aligned(self, name: str, shape: Shape, axis: Axis, data: Shape) -> Shape:
        if axis == CHANNELS and len(shape) == 2:
            return (*shape, *[1] * (len(data) - 2))
        timing = self.program().timing
        return layers.aligned_shape(
            self.definition, name, shape, axis_in(data, axis), data, timing and timing.axis
        )


def axis_in(data: Shape, axis: Axis) -> int | None:
    return min(1, len(data) - 1) if isinstance(axis, str) else axis


# What this process has written. It finds its ops here, since a name may be missing or given to another op.
WRITTEN: dict[str, Form] = {}


def write(form: Form) -> str:
    definition = form.definition
    name = _import_name(definition.op)
    options = {
        option: value[1]
        for option, value in zip(definition.signature.options, form.fixed, strict=True)
        if value is not None and not (form.follows_mode and option == layers.MODE)
    }
    is_universal = form.kernels and name is not None and name.startswith(f"{_CATALOGUE}:")
    optional = {
        "numbers": form.numbers,
        "options": options,
        "axes": dict(form.axes),
        "follows_mode": form.follows_mode,
        "local": None if is_universal else f"{definition.key}{'' if form.kernels else '-portable'}",
    }
    fields = {"version": VERSION, "op": name, "tensors": form.tensors}
    text = json.dumps({**fields, **{key: value for key, value in optional.items() if value}})
    WRITTEN[text] = form
    return text


def read(text: str) -> Form:
    """The form that another process wrote."""
    fields = _fields(text)
    definition = _imported(fields["op"], fields.get("local", ""))._definition
    tensors, numbers = tuple(fields["tensors"]), tuple(fields.get("numbers", ()))
    axes, follows_mode = fields.get("axes", {}), fields.get("follows_mode", False)
    options = fields.get("options", {})
    given = {**options, **dict.fromkeys((*tensors, *numbers), 0.0)}
    if follows_mode:
        given[layers.MODE] = False
    fixed = definition.signature.bind((), given).fixed
    form = Form(definition, fixed, tensors, numbers, tuple(axes.items()), follows_mode, kernels_enabled())
    if not set(options).isdisjoint(definition.signature.inputs) or not set(form.names) >= {
        *tensors,
        *numbers,
    }:
        raise _damaged(text)
    return form


def _import_name(op: Any) -> str | None:
    try:
        return f"{op.__module__}:{op.__reduce__()}"
    except GradsmithError:
        return None


def _fields(text: str) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(text)
        version = fields["version"]
        if version == VERSION and _is_well_formed(fields):
            return fields
        is_newer = version > VERSION
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        is_newer = False
    if is_newer:
        raise GradsmithError(
            f"This model holds an op in version {version} of gradsmith's format, and this release reads up "
            f"to version {VERSION}.\nUpgrade gradsmith."
        )
    raise _damaged(text)


def _damaged(text: str) -> GradsmithError:
    return GradsmithError(f"A gradsmith node has a damaged `call`: {text[:200]!r}.\nExport the model again.")


def _is_well_formed(fields: dict[str, Any]) -> bool:
    tensors, options, axes = fields["tensors"], fields.get("options", {}), fields.get("axes", {})
    names = [*(tensors + fields.get("numbers", [])), *options]
    return (
        isinstance(fields["op"], str | None)
        and isinstance(fields.get("local", ""), str)
        and isinstance(fields.get("follows_mode", False), bool)
        and all(isinstance(name, str) for name in names)
        and len(set(names)) == len(names)
        and len(tensors) > 0
        and all(isinstance(value, int | str | None) for value in options.values())
        and all(
            name in tensors and (axis == CHANNELS or isinstance(axis, int | None))
            for name, axis in axes.items()
        )
    )


def _imported(name: str | None, local: str) -> Op[...]:
    if name is None:
        raise GradsmithError(
            f"This model uses the op `{local.partition('-')[0]}`, which had no import name when it was "
            f"exported.\nDefine the op at the top level of a module, and export the model again."
        )
    module, _, path = name.partition(":")
    found: Any = None
    # Importing a package's `__main__` would run it as a program.
    if re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name) and "__main__" not in module.split(".")[1:]:
        try:
            found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except (ImportError, AttributeError) as error:
            raise GradsmithError(
                f"This model uses the op `{name}`, which cannot be imported ({error}).\n"
                f"Make that module importable, with the op in it, before loading the model."
            ) from error
    if not isinstance(found, Op):
        raise GradsmithError(f"This model names {name!r}, which is no gradsmith op.\nExport the model again.")
    return found
