"""The list of changes that a tool makes to a model or a framework, which it reverses when it ends.

Ctrl-C may come between any two lines. `uninterrupted` puts it off while a change is made or reversed, and
`SureExit` covers the moment before `__exit__` has begun.
"""

import copy
import importlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

_Entered = TypeVar("_Entered")
# The module beneath `signal`, whose wrappers take ten times as long as the calls.
signal = importlib.import_module("_signal")
# Those whose handlers usually raise: Ctrl-C, and the alarm of a timeout.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(signal, name)]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A short block that a signal cannot cut in two. Its handler runs afterwards."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {one: handler for one in _SIGNALS if is_main and callable(handler := signal.getsignal(one))}
    caught: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, caught.__setitem__)
        yield
    finally:
        with ExitStack() as ending:
            ending.callback(lambda: [handlers[number](number, frame) for number, frame in caught.items()])
            for number, handler in handlers.items():
                ending.callback(signal.signal, number, handler)


class SureExit:
    """A decorator for an `__exit__` that may be called twice. It runs even if an interrupt pre-empts it.

    Python looks for signals on entering a function, before any `try` in it. But a `with` statement fetches
    `__exit__` first, and lets go of it however it ends. So a finaliser of that object calls the method again.
    """

    def __init__(self, method: Callable[..., Any]):
        self._method = method

    def __get__(self, instance: Any, owner: object = None) -> Callable[..., None]:
        if instance is None:
            return self._method
        bound = partial(self._method, instance)
        # Whoever looks at the method of an open context must not close it.
        if not instance._is_open:
            weakref.finalize(bound, self._method, instance, None, None, None).atexit = False
        return bound


class Undo:
    """A stack of actions that each reverse one change.

    Add the action before you make the change. Where only the change can give it, do both `uninterrupted`.
    """

    def __init__(self) -> None:
        self._actions = ExitStack()
        self._is_open = False

    def __enter__(self) -> "Undo":
        return self

    @SureExit
    def __exit__(self, *failure: object) -> None:
        self.close()

    def close(self) -> None:
        if self._is_open:
            with uninterrupted():
                self._is_open = False
                self._actions.close()

    def callback(self, action: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        self._is_open = True
        self._actions.callback(action, *args, **kwargs)

    def enter_context(self, context: AbstractContextManager[_Entered]) -> _Entered:
        with uninterrupted():
            self._is_open = True
            return self._actions.enter_context(context)

    def override(self, table: MutableMapping[str, Any], key: str, value: Any) -> None:
        """Sets an entry of a table for the time being."""
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value

    def preserve(self, objects: Iterable[Any]) -> None:
        """Puts the objects' attributes back afterwards, and what their lists, dicts and sets held."""
        kept = [
            (container, copy.copy(container) if container else ())
            for attributes in map(vars, objects)
            for container in (attributes, *attributes.values())
            if isinstance(container, (dict, list, set))
        ]
        self.callback(lambda: [*starmap(refill, kept)])


def refill(container: Any, content: Any) -> None:
    """Gives a list, dict or set its earlier content, unless it has that: some containers are frozen."""
    if (container or content) and _identities(container) != _identities(content):
        container.clear()
        (container.extend if hasattr(container, "extend") else container.update)(content)


def _identities(container: Any) -> list[int]:
    return [id(item) for item in (*container, *(container.values() if isinstance(container, dict) else ()))]
