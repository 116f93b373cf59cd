"""The fit of a recorded call's arguments to the signature of the port's module."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from gradsmith.adapters import Tensors
from gradsmith.language.introspection import read_signature
from gradsmith.tools.model import nested
from gradsmith.tools.record.values import Stored, dtype_class, numbers_in

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)

# What becomes of keywords that are still left over: they are dropped, or go to the optional parameters that
# are open, with tensors first or in their own order.
Leftover = Literal["dropped", "tensors first", "in order"]


class Fit:
    """The parameter of `forward` that each recorded argument goes to.

    A keyword goes by name. One that `forward` lacks takes the place of a required parameter that is still
    open. `leftover` says what becomes of the rest.
    """

    def __init__(
        self, forward: Callable[..., Any], recorded: Mapping[Any, Any], leftover: Leftover = "dropped"
    ):
        try:
            parameters = read_signature(forward).parameters.values()
        except (TypeError, ValueError):  # a built-in
            parameters = inspect.signature(lambda *args, **kwargs: None).parameters.values()
        kinds = {one.kind for one in parameters}
        self._named = {one.name: one for one in parameters if one.kind not in _VARIADIC}
        self._positional = [name for name, one in self._named.items() if one.kind in _POSITIONAL]
        # The recorded position or keyword -> the parameter's name, or a position or keyword among the rest.
        self._places: dict[Any, Any] = {}
        for key, value in recorded.items():
            if isinstance(key, int):
                # A tensor too many makes the call raise, which says so.
                fits = key < len(self._positional) or _Parameter.VAR_POSITIONAL in kinds or _has_tensor(value)
            else:
                fits = key in self._named or _Parameter.VAR_KEYWORD in kinds
            if fits and self._place(key) not in self._places.values():
                self._places[key] = self._place(key)
        unknown = [key for key in recorded if isinstance(key, str) and key not in self._places]
        open_ = [name for name in self._named if name not in self._places.values()]
        if leftover == "dropped":
            open_ = [name for name in open_ if self._named[name].default is _Parameter.empty]
        if _Parameter.VAR_POSITIONAL in kinds and not open_:
            first = max([len(self._positional), *(key + 1 for key in recorded if isinstance(key, int))])
            self._places.update({key: first + offset for offset, key in enumerate(unknown)})
        likely = sorted(unknown, key=lambda key: (not _has_tensor(recorded[key]), recorded[key] is None))
        likely = unknown if leftover == "in order" else likely
        self._places.update(zip((key for key in unknown if key in likely[: len(open_)]), open_, strict=False))
        self.dropped = [key for key in recorded if key not in self._places]

    def renamed(self, recorded: Mapping[Any, Any]) -> dict[Any, Any]:
        """The recorded arguments that are not dropped, under the parameters' names."""
        return {place: recorded[key] for key, place in self._places.items()}

    def completed(self, given: Mapping[Any, Any]) -> dict[Any, Any]:
        """The arguments of a call that the port makes, under the same names, and with its defaults."""
        named = {self._place(key): value for key, value in given.items()}
        defaults = {name: one.default for name, one in self._named.items() if one.default is not one.empty}
        return named | {name: default for name, default in defaults.items() if name not in named}

    def differing(self, recorded: Mapping[Any, Any], given: Mapping[Any, Any], adapter: Tensors) -> list[Any]:
        """The parameters where the port's call and the recorded one differ in ways that no reading shows.

        A trial reads the values of the tensors and the numbers that both calls pass in the same place.
        """

        def dtypes(value: Any) -> list[str]:
            stored = [one.dtype for one in nested.leaves(value, Stored).values()]
            real = map(adapter.dtype_of, nested.leaves(value, adapter.tensor_type).values())
            return sorted(map(dtype_class, (*stored, *real)))

        passed = self.renamed(recorded)
        expected, actual, found = self.completed(passed), self.completed(given), []
        for name in {**expected, **actual}:
            pair = expected.get(name), actual.get(name)
            theirs, ours = (numbers_in(one, (int, float, str, np.generic)) for one in pair)
            for path in numbers_in(pair[0]).keys() & numbers_in(pair[1]).keys() if name in passed else ():
                del theirs[path], ours[path]
            found += [name] * (theirs != ours or dtypes(pair[0]) != dtypes(pair[1]))
        return found

    def call(self, arguments: Mapping[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments to call with. It leaves positional ones positional."""
        rest, kwargs = nested.split(self.renamed(arguments))
        by_position = {place for key, place in self._places.items() if isinstance(key, int)}
        by_position |= {name for name in kwargs if self._is_positional_only(name)}
        count = max(
            (i + 1 for i, name in enumerate(self._positional) if rest or name in by_position), default=0
        )
        args = [kwargs.pop(name, self._named[name].default) for name in self._positional[:count]]
        if missing := [
            name for name, one in zip(self._positional, args, strict=False) if one is _Parameter.empty
        ]:
            raise TypeError(f"it needs the argument `{missing[0]}`")
        return (*args, *rest), kwargs

    def _place(self, key: Any) -> Any:
        return self._positional[key] if isinstance(key, int) and key < len(self._positional) else key

    def _is_positional_only(self, name: str) -> bool:
        return name in self._named and self._named[name].kind is _Parameter.POSITIONAL_ONLY


def _has_tensor(value: Any) -> bool:
    return bool(nested.leaves(value, Stored))
