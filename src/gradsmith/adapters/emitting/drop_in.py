"""The records from which a drop-in class is written: a layer that owns a lifted Module's state."""

import keyword
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradsmith.adapters.models import Array

# A longer list of values gets lines of its own.
_WIDTH = 50


class Owned(NamedTuple):
    """A parameter or a buffer of the original."""

    name: str  # dotted, if it belongs to a child
    values: Array
    dtype: str
    is_parameter: bool
    trainable: bool
    persistent: bool
    # Its other names, if it is tied.
    aliases: Sequence[str] = ()
    # The op's input that it goes to, if the op reads it.
    input: str | None = None
    # The axis of the data that it lies along, or else the shape that the original gives it before use.
    axis: int | None = None
    shape: tuple[int, ...] | None = None

    @property
    def literal(self) -> str:
        """Its values as a NumPy expression."""
        dtype, flat = "float32" if self.dtype == "bfloat16" else self.dtype, self.values.reshape(-1)
        texts = [text.replace("inf", "np.inf").replace("nan", "np.nan") for text in map(str, flat)]
        if len(set(texts)) <= 1:
            return f'np.full({self.values.shape}, {texts[0] if texts else 0}, "{dtype}")'
        listed = ", ".join(texts)
        if len(listed) > _WIDTH:
            listed = "\n" + textwrap.indent(textwrap.fill(listed, 96), "    ") + "\n"
        return f'np.array([{listed}], "{dtype}")' + f".reshape({self.values.shape})" * (self.values.ndim != 1)


class DropIn(NamedTuple):
    """The original's class name, and its state."""

    name: str
    state: Sequence[Owned]


class Ownership(NamedTuple):
    """The way that a framework's layer holds state."""

    # The constructor's statements for all of it.
    declare: Callable[[Sequence[Owned]], list[str]]
    # The expression that reads one in the layer's call.
    read: Callable[[Owned], str]
    # What the call takes besides the data, if the framework passes the state in.
    parameter: str = ""
    # The state `{w}` in another shape, and lined up with an axis of the data `{x}`.
    reshaped: str = "{w}.reshape({shape})"
    aligned: str = "{w}.reshape((-1,) + (1,) * ({x}.ndim - {axis} - 1))"


def attribute(name: str) -> str:
    """The expression for a dotted name, whose parts may be numbers."""
    expression = "self"
    for part in filter(None, name.split(".")):
        expression = f"{expression}.{part}" if _is_plain(part) else f"getattr({expression}, {part!r})"
    return expression


def assignment(name: str, value: str) -> str:
    owner, _, last = name.rpartition(".")
    return (
        f"{attribute(name)} = {value}"
        if _is_plain(last)
        else f"setattr({attribute(owner)}, {last!r}, {value})"
    )


def in_containers(
    state: Sequence[Owned], container: str, tensor: Callable[[Owned], str], is_buffer: Callable[[Owned], bool]
) -> list[str]:
    """Statements that make an empty child for each part of a dotted name, and put each `tensor` in them."""
    parts = (name.split(".") for one in state for name in (one.name, *one.aliases))
    children = dict.fromkeys(".".join(names[:end]) for names in parts for end in range(1, len(names)))
    statements = [assignment(child, container) for child in children]
    for one in state:
        for name, value in {one.name: tensor(one), **dict.fromkeys(one.aliases, attribute(one.name))}.items():
            statements.append(
                _buffer(name, value, one.persistent) if is_buffer(one) else assignment(name, value)
            )
    return statements


def _buffer(name: str, tensor: str, persistent: bool) -> str:
    owner, _, last = name.rpartition(".")
    return f"{attribute(owner)}.register_buffer({last!r}, {tensor}{', persistent=False' * (not persistent)})"


def _is_plain(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")
