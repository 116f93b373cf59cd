"""Caches for what is derived from a graph: plans, generated source and kernels."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from gradsmith.compiler.graph import Graph

Rest = ParamSpec("Rest")
Key = TypeVar("Key")
T = TypeVar("T")
_KEPT = 256


def per_graph(
    function: Callable[Concatenate[Graph, Rest], T],
) -> Callable[Concatenate[Graph, Rest], T]:
    """Like `functools.cache`, for a function of a graph and positional arguments, but freed with the graph.

    Two threads may both compute a result. Both get the one that is kept, so a result lives as long as its
    graph, and native code may hold its address.
    """

    @functools.wraps(function)
    def remembered(graph: Graph, /, *args: Rest.args, **kwargs: Rest.kwargs) -> T:
        assert not kwargs
        key = function, args
        if key not in graph.memos:
            graph.memos.setdefault(key, function(graph, *args, **kwargs))
        return graph.memos[key]  # type: ignore[return-value]

    return cast("Callable[Concatenate[Graph, Rest], T]", remembered)


class OnePerClass(dict[type, object]):
    """A table from a class to its one instance here, which is made on first use."""

    if TYPE_CHECKING:

        def __getitem__(self, kind: type[T], /) -> T: ...

    def __missing__(self, kind: type) -> object:
        return self.setdefault(kind, kind())


def keep(cache: dict[Key, T], key: Key, value: T) -> T:
    """Adds to a cache that is keyed by shape. Shapes may never repeat, so a full cache drops its oldest.

    Freeing one entry for each new one also keeps Python's garbage collector from running, which it does when
    the number of objects grows.
    """
    cache[key] = value
    # A list, because another thread may be changing the cache.
    for oldest in list(cache)[:-_KEPT]:
        cache.pop(oldest, None)
    return value


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """A function that takes the items at `positions` from a sequence, without running any Python."""
    start = positions[0] if positions else 0
    if list(positions) == list(range(start, start + len(positions))):
        return itemgetter(slice(start, start + len(positions)))
    return itemgetter(*positions)
