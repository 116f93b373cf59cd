"""An op's parameters: which are inputs and which are options, and how a call or a rule matches them."""

import difflib
import inspect
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.errors import GradsmithError
from gradsmith.language.introspection import read_signature
from gradsmith.language.kinds import framework_of
from gradsmith.language.value import TracedValue, as_float

REQUIRED: Any = inspect.Parameter.empty
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_PLAIN_OPTIONS = (float, int, bool, str, type(None))

# For each option: None if it is a run-time scalar, else its type and value (the type tells True from 1).
Fixed = tuple[tuple[type, Any] | None, ...]


class SortedArguments(NamedTuple):
    """A call's arguments, sorted by their role."""

    inputs: tuple[Any, ...]
    scalars: tuple[Any, ...]  # the run-time options: floats, and tensors that the framework has yet to check
    fixed: Fixed


class Positions(NamedTuple):
    """Where the values lie in calls that are written alike: as many by position, and the same keywords.

    The positions count in the positional arguments, then the keywords' values, then `defaults`.
    """

    defaults: tuple[Any, ...]
    operands: list[int]  # of the inputs and the run-time options
    fixed: list[int]  # of the fixed options that are given


class State:
    """The default of a parameter of a scan that is carried from step to step. `first` is its first value."""

    __module__ = "gradsmith"

    def __init__(self, first: float = 0.0):
        if not isinstance(first, numbers.Real):
            raise GradsmithError(
                f"`gs.State` cannot start from a `{type(first).__name__}`.\n"
                f"Give it a number. To start from a tensor, pass that in the call, by the state's name."
            )
        self.first: float = as_float(first)

    def __repr__(self) -> str:
        return f"State({self.first})"


class Signature:
    """The parameters of an op's function, sorted into inputs, states and options."""

    def __init__(self, name: str, function: Callable[..., Any]):
        self.name = name
        parameters = _parameters(function, f"`gs.op` needs a Python function, and got `{name}`")
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise GradsmithError(
                    f"`{name}` takes `{parameter}`, so its inputs and options are not known.\n"
                    f"Name each input as a positional parameter, and each option after a `*`."
                )
        self.inputs = tuple(p.name for p in parameters if p.kind in _POSITIONAL)
        self.options = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.states = tuple(p.name for p in parameters if isinstance(p.default, State))
        self.defaults = {p.name: p.default.first if p.name in self.states else p.default for p in parameters}
        self.float_options = frozenset(
            p.name for p in parameters if p.kind is p.KEYWORD_ONLY and _is_float(p)
        )
        # The number in such an array is read at each call, since it may have been changed in place.
        self.has_array_default = any(isinstance(self.defaults[name], np.ndarray) for name in self.options)
        if not self.inputs:
            raise GradsmithError(f"`{name}` has no input.\nGive it at least one positional parameter.")

    def __str__(self) -> str:
        return ", ".join([*self.inputs, *(["*", *self.options] if self.options else [])])

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> SortedArguments:
        given = {**self.defaults, **kwargs}
        if len(given) > len(self.defaults):
            self.check_known(kwargs)
        if len(args) > len(self.inputs):
            raise GradsmithError(
                f"`{self.name}` takes {len(self.inputs)} positional input(s), and got {len(args)}.\n"
                f"Call it as `{self.name}({self})`, with options by name."
            )
        for name, value in zip(self.inputs, args, strict=False):
            if name in kwargs:
                raise GradsmithError(
                    f"`{self.name}` got `{name}` both by position and by name.\nPass it once."
                )
            given[name] = value
        for name, value in given.items():
            if value is REQUIRED:
                raise GradsmithError(f"`{self.name}` is missing `{name}`.\nCall it as `{self.name}({self})`.")
        scalars = []
        fixed: list[tuple[type, Any] | None] = []
        for name in self.options:
            value = self.option(name, given[name])
            if value is None or isinstance(value, int | str):
                fixed.append((type(value), value))
            else:
                fixed.append(None)
                scalars.append(value)
        return SortedArguments(tuple([given[name] for name in self.inputs]), tuple(scalars), tuple(fixed))

    def positions(self, count: int, kwargs: Mapping[str, Any]) -> Positions | None:
        """The positions in a call that `bind` has accepted, which has `count` positional arguments.

        They hold for every call whose keywords have the same types. There are none if an option needs a look
        at each value, as an array does. An int that is given for a float option is passed on as an int.
        """
        names = [*self.inputs[:count], *kwargs]
        left = [name for name in self.defaults if name not in names]
        given = {name: kwargs.get(name, self.defaults[name]) for name in self.options}
        if any(type(value) not in _PLAIN_OPTIONS for value in given.values()):
            return None
        scalars = [name for name, value in given.items() if type(self.option(name, value)) is float]
        place = [*names, *left].index
        return Positions(
            tuple(self.option(name, given[name]) if name in given else self.defaults[name] for name in left),
            [place(name) for name in (*self.inputs, *scalars)],
            [place(name) for name in kwargs if name in given and name not in scalars],
        )

    def check_known(self, names: Mapping[str, Any]) -> None:
        for name in names:
            if name not in self.defaults:
                close = difflib.get_close_matches(name, self.defaults, n=1)
                hint = f"Did you mean `{close[0]}`? " if close else ""
                raise GradsmithError(
                    f"`{self.name}` got the unknown option `{name}`.\n{hint}It takes `{self.name}({self})`."
                )

    def option(self, name: str, value: Any) -> Any:
        """The value as an int, bool, str or None if it is fixed at tracing, else as a run-time scalar."""
        if type(value) is float:
            return value
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if value is None or isinstance(value, bool | str | TracedValue):
            return value
        if isinstance(value, int) and name not in self.float_options:
            return value
        if isinstance(value, numbers.Real):
            return as_float(value)
        # A symbolic tensor may have no shape yet.
        shape = getattr(value, "shape", ())
        has_axes = isinstance(shape, tuple) and len(shape) > 0
        if framework_of(type(value)) and not has_axes:
            return value
        what = f"a tensor of shape {tuple(shape)}" if has_axes else f"a `{type(value).__name__}`"
        raise GradsmithError(
            f"Option `{name}` of `{self.name}` must be a scalar, and is {what}.\nPass a number, a 0-d "
            f"tensor, a bool, a str or None. For a value per element or channel, make `{name}` a positional "
            f"input."
        )

    def check_rule(self, rule: Callable[..., Any]) -> None:
        expected = f"Write it as `def rule(dy, {self})`."
        parameters = _parameters(rule, f"The rule of `{self.name}` must be a Python function")
        positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        # Names are free, but one of the op's own in another place means that arguments are mixed up.
        places = {name: place for place, name in enumerate(("dy", *self.inputs))}
        fits = len(positional) <= 1 + len(self.inputs) and all(
            places.get(name, place) == place for place, name in enumerate(positional) if place or name != "dy"
        )
        try:
            read_signature(rule).bind(None, *self.inputs, **dict.fromkeys(self.options))
        except TypeError:
            fits = False
        if not fits:
            raise GradsmithError(
                f"The rule of `{self.name}` has the wrong signature, `{read_signature(rule)}`. A rule "
                f"takes the upstream gradient, then the op's own parameters.\n{expected}"
            )


def _parameters(function: Callable[..., Any], complaint: str) -> list[inspect.Parameter]:
    try:
        return list(read_signature(function).parameters.values())
    except (TypeError, ValueError):
        pass  # torch 2.9's compiler, which may be tracing this, crashes on `raise ... from None`.
    raise GradsmithError(f"{complaint}.\nDefine one with `def`, and decorate it.")


def _is_float(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is REQUIRED:
        return isinstance(parameter.default, float | np.floating)
    # By its text, which also covers `float | None` and postponed annotations.
    return re.search(r"\bfloat(16|32|64|ing)?\b(?!['\"]\s*[],])", str(parameter.annotation)) is not None
