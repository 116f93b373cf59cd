"""What a layer is in every framework: an op, with some of its parameters bound."""

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from gradsmith.errors import GradsmithError
from gradsmith.language.definition import Definition
from gradsmith.language.kinds import framework_of
from gradsmith.language.signature import REQUIRED
from gradsmith.language.state import Buffer, Description, Param
from gradsmith.runtime.op import definition_of

# An option of this name is not an attribute of its own: it follows the layer's mode.
MODE = "training"


class Bindings(NamedTuple):
    """A layer's attributes, each under the name of the op's own parameter."""

    state: dict[str, Description]  # for the framework to make tensors of
    plain: dict[str, Any]  # numbers and existing parameters bound to inputs, and every other option
    axes: dict[str, int | None]  # for each bound input


def bindings(
    op: object, arguments: Mapping[str, Any], is_taken: Callable[[str], bool], parameter: type[Any]
) -> Bindings:
    """Checks the arguments of a layer's constructor.

    `is_taken` tells the attributes of the base class, and `parameter` is the framework's class of parameters.
    """
    signature = definition_of(op, "A layer").signature
    signature.check_known(arguments)
    if MODE in arguments and MODE in signature.options:
        raise GradsmithError(
            f"Option `{MODE}` of `{signature.name}` follows the layer's mode, and cannot be bound.\n"
            f"Leave it out, and switch the layer between training and evaluation."
        )
    options = {name: signature.defaults[name] for name in signature.options if name != MODE}
    result = Bindings({}, {}, {})
    for name, value in {**options, **arguments}.items():
        subject = f"`{name}` of `{signature.name}`"
        if is_taken(name):
            raise GradsmithError(f"{subject} would hide the layer's own `{name}`.\nRename it in the op.")
        if name in signature.inputs:
            result.axes[name] = value._axis if isinstance(value, Description) else None
            if not isinstance(value, (Description, numbers.Real, parameter)):
                raise GradsmithError(
                    f"Input {subject} is bound to a `{type(value).__name__}`.\n"
                    f"Bind a number, a `gs.Param` to learn it, a `gs.Buffer` to keep it fixed, or an "
                    f"existing `{parameter.__name__}` to share it."
                )
            if isinstance(value, parameter) and len(sizes := list(value.shape or ())) == 1 and sizes[0] > 1:
                raise _no_axis(subject, name, sizes[0])
        elif value is REQUIRED:
            raise GradsmithError(f"Option {subject} has no default.\nPass `{name}=` to the layer.")
        elif isinstance(value, Param):
            raise learned_option(signature.name, name)
        elif isinstance(value, Buffer):
            # A buffer is a run-time scalar, whatever the option's kind.
            signature.option(name, value._value)
        else:
            value = signature.option(name, value)
            if framework_of(type(value)):
                raise GradsmithError(
                    f"Option {subject} is bound to a tensor.\nBind a number or a `gs.Buffer`."
                )
        (result.state if isinstance(value, Description) else result.plain)[name] = value
    return result


def learned_option(op: str, name: str) -> GradsmithError:
    return GradsmithError(
        f"Option `{name}` of `{op}` is bound to a learnable parameter, and options get no gradient.\n"
        f"To learn it, make it a positional input of the op. To save it, bind a `gs.Buffer`."
    )


def binds_input(layer: Any, name: str, value: Any) -> bool:
    """Whether this assignment binds an input, whose default the layer would otherwise go on using.

    It refuses a `gs.Param` or `gs.Buffer`, since only the constructor makes tensors of those.
    """
    if isinstance(value, Description) and "op" in vars(layer):
        signature = layer.op._definition.signature
        if name in signature.defaults:
            kind = f"gs.{type(value).__name__}"
            raise GradsmithError(
                f"`{name}` of `{signature.name}` cannot be assigned a `{kind}`.\n"
                f"Pass `{name}={kind}(...)` to the layer's constructor, or assign one of the framework's own "
                f"parameters."
            )
    return isinstance(value, numbers.Real) and has_default(layer, name)


def has_default(layer: Any, name: str) -> bool:
    """Whether `name` is an input of the layer's op that a call may leave out."""
    if "op" not in vars(layer):
        return False
    signature = layer.op._definition.signature
    return name in signature.inputs and signature.defaults[name] is not REQUIRED


def summary(layer: Any, bound: Sequence[str], kind_of: Callable[[str], str | None]) -> str:
    """The op and the attributes, for a `repr`. `kind_of` a name is "Param", "Buffer" or None."""
    parts = [layer.op.__name__]
    for name in (*bound, *(name for name in layer.op._definition.signature.options if name != MODE)):
        value, axis = getattr(layer, name), layer._axes.get(name)
        if (kind := kind_of(name)) is None:
            parts.append(f"{name}={value!r}")
        else:
            shape = None if value.shape is None else tuple(value.shape)  # Gluon may not know it yet
            parts.append(f"{name}={kind}(shape={shape}{'' if axis is None else f', axis={axis}'})")
    return ", ".join(parts)


def call_inputs(
    definition: Definition, bound: Collection[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of a layer's call, by the names of the inputs that are not bound.

    A keyword may also give a scan's state that is bound, in order to carry on from an earlier call.
    """
    free = [name for name in definition.signature.inputs if name not in bound]
    # The compiler of torch 2.9 takes any `zip` for a strict one.
    given = {name: args[position] for position, name in enumerate(free[: len(args)])}
    if len(args) > len(free) or any(
        name in given or (name not in free and name not in _states(definition)) for name in kwargs
    ):
        raise GradsmithError(
            f"This layer of `{definition.name}` is called with ({', '.join(free)}), and got {len(args)} "
            f"argument(s) by position and {sorted(kwargs)} by name.\n"
            f"Everything else is an attribute of the layer."
        )
    return {**given, **kwargs}


def refuse_unread_tensors(layer: Any, arguments: Collection[str]) -> None:
    """Raises if a call would use an input's default, although a plain tensor was assigned to that input."""
    signature = layer.op._definition.signature
    for name in signature.inputs:
        if name not in arguments and hasattr(vars(layer).get(name), "shape"):
            raise GradsmithError(
                f"`{name}` of `{signature.name}` was assigned a plain tensor, which this layer cannot keep.\n"
                f"Pass `{name}=gs.Buffer(...)` to the layer's constructor, or assign a number."
            )


def data_of(definition: Definition, inputs: Mapping[str, Any]) -> list[Any]:
    """The arguments that bound tensors line up with. That leaves out a scan's states, which lack an axis."""
    states = _states(definition)
    return [value for name, value in inputs.items() if name not in states]


def _states(definition: Definition) -> tuple[str, ...]:
    return definition.signature.states if definition.is_scan else ()


def aligned_shape(
    definition: Definition,
    name: str,
    shape: Sequence[int],
    axis: int | None,
    data: Sequence[int],
    time: Any = None,
) -> tuple[int, ...]:
    """The shape in which a bound tensor lines up with data of the shape `data`. `time` is a scan's axis."""
    if len(shape) != 1:
        return tuple(shape)
    subject = f"`{name}` of `{definition.name}`"
    # `axis` counts in the data's shape, and a scan's state lacks the time axis.
    is_state = name in _states(definition)
    if shape[0] == 1:
        return (1,) if len(data) > (1 if is_state else 0) else ()
    if axis is None:
        raise _no_axis(subject, name, shape[0])
    if not -len(data) <= axis < len(data) or data[axis] != shape[0]:
        raise GradsmithError(
            f"{subject} has {shape[0]} elements for axis {axis}, and the data has shape {tuple(data)}.\n"
            f"Give it the size and axis of the data's channels."
        )
    following = range(axis % len(data) + 1, len(data))
    time = time if is_state else None
    return (shape[0], *(1 for other in following if time not in (other, other - len(data))))


def _no_axis(subject: str, name: str, size: int) -> GradsmithError:
    return GradsmithError(
        f"{subject} is a vector of {size} elements, and has no axis.\n"
        f"Make the layer with `{name}=gs.Param(0, shape={size}, axis=...)`, or `gs.Buffer`, to say where it "
        f"lines up. To share an existing vector, then assign it: `layer.{name} = parameter`."
    )
