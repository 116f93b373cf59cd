"""The numbers that an op reads from outside: globals, closure variables, and their attributes and items.

An op is traced once for each set of fixed options. Were such a number to change between two traces, the op
would mean two things. So every trace sees the values that the first one saw, and a change gets a warning.
"""

import dis
import inspect
import numbers
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gradsmith.errors import warn

_PLAIN = (numbers.Real, str)
# A trace changes the user's variables for a moment, so no other thread may check or trace meanwhile.
_TRACING = threading.RLock()


class _Link(NamedTuple):
    """One step on the way to a number, such as `config` and then `.rate`, and what it first led to."""

    get: Callable[[], Any]
    put: Callable[[Any], None]
    first: Any
    # The attribute or the key, after the first step.
    key: Any = None
    is_attribute: bool = False


class Captured:
    """The captured numbers of some functions, and of the plain functions that those call."""

    def __init__(self, op: str, functions: Iterable[Any]):
        self._op = op
        # By the number's spelling, and the id of the function that reads it.
        self._chains: dict[tuple[str, int], list[_Link]] = {}
        pending, seen = [*functions], set()
        while pending:
            function = pending.pop()
            # A nested op stands for its function.
            function = inspect.getattr_static(function, "__wrapped__", function)
            if (
                isinstance(function, FunctionType)
                and id(function) not in seen
                and not _is_library(function.__module__)
            ):
                seen.add(id(function))
                for name, chain in _chains(function, function.__code__):
                    if isinstance(root := chain[0].first, ModuleType) and _is_library(root.__name__):
                        continue
                    if isinstance(chain[-1].first, _PLAIN):
                        self._chains[name, id(function)] = chain
                    elif callable(chain[-1].first):
                        pending.append(chain[-1].first)
        # Empty for most ops, and once there has been a warning.
        self.watched = [link for chain in self._chains.values() for link in chain]

    def check(self) -> None:
        """Warns, once, if a number is no longer what it was."""
        try:
            for link in self.watched:
                if link.get() is not link.first:
                    break
            else:
                return
        except (LookupError, ValueError):  # it has been deleted
            pass
        with _TRACING:
            for (name, _), chain in self._chains.items():
                old, new = chain[-1].first, _follow(chain)
                if self.watched and isinstance(new, _PLAIN) and old != new and (old == old or new == new):
                    self.watched = []
                    warn(
                        f"`{self._op}` reads `{name}`, which has changed from {old!r} to {new!r}. "
                        f"The op keeps {old!r}, which it had when it was first used.\n"
                        f"Make it an option, or define the op again."
                    )

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Gives each captured number its first value again, for the length of the block."""
        if not self._chains:
            yield
            return
        with _TRACING, ExitStack() as stack:
            for link in (link for chain in self._chains.values() for link in chain):
                with suppress(LookupError, ValueError):
                    if (now := link.get()) is not link.first:
                        stack.callback(link.put, now)
                        link.put(link.first)
            yield


def _is_library(module: object) -> bool:
    """Whether this is a module whose numbers, such as `math.pi`, never change."""
    return str(module).partition(".")[0] in ("gradsmith", "numpy", *sys.stdlib_module_names)


def _chains(function: FunctionType, code: CodeType) -> Iterator[tuple[str, list[_Link]]]:
    """Each variable from outside that the code reads and never assigns, followed through `.a` and `["b"]`."""
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    assigned = {one.argval for one in instructions if one.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for place, one in enumerate(instructions):
        if isinstance(one.argval, CodeType):
            yield from _chains(function, one.argval)
        elif one.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and one.argval not in assigned:
            # A built-in, or a variable that has no value yet, is no number.
            with suppress(LookupError, ValueError):
                if one.opname == "LOAD_GLOBAL":
                    link = _entry(function.__globals__, one.argval)
                else:
                    cell = cells[one.argval], "cell_contents"
                    link = _Link(partial(getattr, *cell), partial(setattr, *cell), getattr(*cell))
                yield _extended(one.argval, [link], instructions, place + 1)


def _extended(
    name: str, chain: list[_Link], instructions: list[dis.Instruction], place: int
) -> tuple[str, list[_Link]]:
    """The spelling and the chain, extended by each `.a` or `["b"]` that follows in the code.

    It reads only stored values, so that no property or other code of the user's runs.
    """
    owner, (one, *after) = chain[-1].first, instructions[place : place + 2]
    is_item = bool(after) and (after[0].opname == "BINARY_SUBSCR" or after[0].argrepr == "[]")
    if is_item and one.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(owner) in (dict, list):
        link = _entry(owner, one.argval)._replace(key=one.argval)
        return _extended(f"{name}[{one.argval!r}]", [*chain, link], instructions, place + 2)
    if one.opname == "LOAD_ATTR" and one.argval in (table := getattr(owner, "__dict__", {})):
        put = (
            partial(setattr, owner, one.argval)
            if isinstance(owner, type)
            else partial(table.__setitem__, one.argval)
        )
        link = _Link(partial(table.__getitem__, one.argval), put, table[one.argval], one.argval, True)
        return _extended(f"{name}.{one.argval}", [*chain, link], instructions, place + 1)
    return name, chain


def _entry(table: Any, key: Any) -> _Link:
    return _Link(partial(table.__getitem__, key), partial(table.__setitem__, key), table[key])


def _follow(chain: list[_Link]) -> Any:
    """What the chain's spelling gives now, or None."""
    try:
        value = chain[0].get()
        for link in chain[1:]:
            value = (vars(value) if link.is_attribute else value)[link.key]
    except (LookupError, ValueError, TypeError):
        return None
    return value
