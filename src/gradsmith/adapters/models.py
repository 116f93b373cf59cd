"""What the tools for whole models need of every framework. Each folder's `models` fills in the rest."""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

# (the real call, its arguments, its keyword arguments) -> what the caller gets
Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Member(NamedTuple):
    """A parameter or a buffer of one module."""

    name: str
    tensor: Any
    is_parameter: bool
    trainable: bool
    persistent: bool = True


@contextmanager
def overridden(attributes: MutableMapping[str, Any], name: str, value: Any) -> Iterator[None]:
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


@contextmanager
def wrapped(module: Any, method: str, around: Around) -> Iterator[None]:
    """Sends one object's calls of a method through `around`."""
    real = getattr(module, method)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self is module:
            return around(real, args, kwargs)
        return getattr(type(self), method)(self, *args, **kwargs)

    # As a method of the same name, it is bound anew in a deep copy, and a pickle holds the class's own.
    call.__name__ = method
    with overridden(vars(module), method, MethodType(call, module)):
        yield


@contextmanager
def preserved(objects: Iterable[Any]) -> Iterator[None]:
    """Puts the objects' attributes back afterwards, and what their lists, dicts and sets held."""
    saved: list[tuple[Any, Any]] = [(vars(one), dict(vars(one))) for one in objects]
    saved += [
        (value, copy.copy(value))
        for _, attributes in saved
        for value in attributes.values()
        if isinstance(value, dict | list | set)
    ]
    try:
        yield
    finally:
        for container, content in saved:
            _refill(container, content)


def _refill(container: Any, content: Any) -> None:
    # Only what has changed, since some containers are frozen.
    if _identities(container) == _identities(content):
        return
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


def _identities(container: Any) -> list[int]:
    return [id(item) for item in (*container, *(container.values() if isinstance(container, dict) else ()))]
