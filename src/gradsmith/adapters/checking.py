"""The records that `gs.check` and a `Checker` exchange, and the helpers that checkers share."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.language.introspection import read_signature
from gradsmith.language.kinds import FRAMEWORKS

Function = Callable[..., Any]
# The id of a layer's parameter or buffer -> the tensor that takes its place.
StandIns = Mapping[int, Any]
# The subject's tensors -> its results.
Forward = Callable[[Sequence[Any]], list[Any]]
# The results -> an upstream gradient for each, or None for one that is not a float.
Upstream = Callable[[Sequence[Any]], list[Any]]
# Calls a forward under vmap or a compiler, given its arguments and which of them are differentiated.
Transform = Callable[[Forward, Sequence[Any], Sequence[bool]], object]


class Opened(NamedTuple):
    """A subject as something to call, with the user's code that findings point to."""

    call: Function
    # The user's own code for the value, and for the gradient if the subject is itself a rule.
    forward: Function
    rule: Function | None = None
    # Where `forward` takes other parameters than `call`.
    signature: inspect.Signature | None = None
    op: Any = None  # the subject, if it is a gradsmith op


class RuleCall(NamedTuple):
    """A call, inside the subject, of an op that has a rule. `fault` is a code if it is called wrongly."""

    op: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    fault: str | None = None
    # How to rewrite the op, if it is in a style that the framework has dropped.
    rewrite: str | None = None


class Overwrite(NamedTuple):
    """A write in place to a tensor that should have been left alone."""

    what: str  # "dy", "saved", "result", or the name of an input
    before: Array
    after: Array
    culprit: Function | None


@dataclass
class Seen:
    """The record of what the rules did during one backward pass."""

    rules: list[Function] = field(default_factory=list)
    overwrites: list[Overwrite] = field(default_factory=list)
    # A rule, the shape of a gradient that it returned, and the shape of that input.
    unreduced: list[tuple[Function | None, tuple[int, ...], tuple[int, ...]]] = field(default_factory=list)
    # A forward, and the attribute of `ctx` through which it made a reference cycle.
    cycles: list[tuple[Function, str]] = field(default_factory=list)
    # The positions of the results that the subject declares to have no gradient.
    constant: list[int] = field(default_factory=list)

    def compare(self, what: str, before: Array, after: Array, culprit: Function | None) -> None:
        if not np.array_equal(before, after, equal_nan=True):
            self.overwrites.append(Overwrite(what, before, after, culprit))

    def returned(self, rule: Function, got: Sequence[int], expected: Sequence[int]) -> None:
        if math.prod(got) > math.prod(expected):
            self.unreduced.append((rule, tuple(got), tuple(expected)))


class WrongCount(Exception):
    """The error for a wrong number of gradients, where the framework would be silent or obscure."""

    def __init__(self, got: int, expected: int):
        super().__init__(f"it returns {got} gradient(s) for {expected} input(s)")


class Job(NamedTuple):
    """One forward of a subject, and usually a backward, that a `Checker` is asked to run."""

    forward: Forward
    tensors: Sequence[Any]
    # The positions of the tensors that are differentiated.
    wanted: Sequence[int]
    upstream: Upstream
    seen: Seen
    layers: Sequence[Any] = ()
    has_backward: bool = True
    # False for a forward as in inference.
    records: bool = True

    def forward_with(self, positions: Sequence[int], chosen: Sequence[Any]) -> list[Any]:
        """The results with `chosen` at these positions, for a framework that differentiates functions."""
        given = dict(zip(positions, chosen, strict=True))
        return self.forward([given.get(position, tensor) for position, tensor in enumerate(self.tensors)])

    def roots(self, results: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Each float result, with its upstream gradient."""
        return [pair for pair in zip(results, self.upstream(results), strict=True) if pair[1] is not None]


def instance_of(subject: Any) -> Any:
    """A layer as it stands, or a new one of a layer class."""
    if not isinstance(subject, type):
        return subject
    try:
        return subject()
    except Exception as error:
        raise GradsmithError(
            f"`{subject.__name__}()` cannot be built without help: {error}\n"
            f"Pass an instance. For the command, assign one to a name in the file, and name that."
        ) from error


def without(function: Function, leading: int, names: Iterable[str] = ()) -> inspect.Signature:
    """The signature of `function` less its first parameters, such as `ctx`, and less `names`."""
    signature = read_signature(function)
    parameters = [
        parameter
        for place, parameter in enumerate(signature.parameters.values())
        if (place >= leading or parameter.kind is parameter.VAR_POSITIONAL) and parameter.name not in names
    ]
    return signature.replace(parameters=parameters)


def arguments_of(frame: FrameType) -> tuple[Any, ...]:
    """The positional arguments of a frame that has just begun."""
    names, rest, _, values = inspect.getargvalues(frame)
    return (*(values[name] for name in names[: frame.f_code.co_argcount]), *(values[rest] if rest else ()))


def users_call(frame: FrameType) -> RuleCall | None:
    """The call that the frame of an op's `__call__` begins, if the op's function is not a library's."""
    (op, *args), (_, _, keywords, values) = arguments_of(frame), inspect.getargvalues(frame)
    package = str(getattr(op, "__module__", "")).partition(".")[0]
    is_users = package not in FRAMEWORKS and not package.startswith("gradsmith")
    return RuleCall(op, tuple(args), values[keywords] if keywords else {}) if is_users else None


def subclass_with(code: CodeType, base: type, method: str) -> Any:
    """The subclass of `base` that has this code as `method`, for a static method, or None."""
    pending: list[type] = base.__subclasses__()
    while pending:
        kind = pending.pop()
        if getattr(inspect.unwrap(getattr(kind, method)), "__code__", None) is code:
            return kind
        pending += type.__subclasses__(kind)
    return None


def isolate(
    layers: Sequence[Any], built_in: frozenset[str], tables: Sequence[str], stand_ins: StandIns, undo: Undo
) -> None:
    """Gives each layer copies of its attributes, except those `built_in`, and then its old ones back.

    So a counter, a cache or a membrane potential is the same at the start of every call. `tables` names the
    built-in dicts of parameters, buffers and children, which get the `stand_ins`.
    """
    memo = {**stand_ins, **{id(layer): layer for layer in layers}}
    for layer in layers:
        attributes: dict[str, Any] = layer.__dict__
        # The actions run last to first. They cost less than a search for what has changed.
        undo.callback(attributes.update, dict(attributes))
        undo.callback(attributes.clear)
        for name in attributes.keys() - built_in:
            attributes[name] = _copied(attributes[name], memo)
        for name in tables:
            if isinstance(table := attributes[name], dict):
                attributes[name] = table.copy()
                attributes[name].update({k: stand_ins[id(v)] for k, v in table.items() if id(v) in stand_ins})
                continue
            # A scripted module has a view of its tensors, which cannot be copied.
            for key, old in list(table.items()):
                if id(old) in stand_ins:
                    undo.override(table, key, stand_ins[id(old)])


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    if value is None or isinstance(value, int | float | str) or callable(value):
        return value
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # a lock, a file, a tensor with a history
        memo.pop(id(value), None)
        return copy.copy(value) if type(value) in (list, dict, set) else value
