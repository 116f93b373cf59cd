"""A search for the ops with rules that some code calls, by profiling one forward pass."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gradsmith.adapters import Checker
from gradsmith.adapters.checking import RuleCall
from gradsmith.adapters.undo import Undo
from gradsmith.language.scope import CURRENT, Scope
from gradsmith.runtime.op import Op
from gradsmith.tools.check import source
from gradsmith.tools.check.runs import Dy
from gradsmith.tools.check.subject import Subject
from gradsmith.tools.model import nested

# How many ways of calling one op are kept, each with other options or other inputs that need a gradient.
_MOST_WAYS = 3
_FORWARDS = ("forward", "construct", "hybrid_forward")


class MadeCall(NamedTuple):
    """One call of an op with a rule, without its arguments."""

    call: RuleCall
    # The line that makes the call, if that is in users' code.
    line: source.SourceLine | None
    # The ids of the layers that it is inside, innermost first.
    inside: tuple[int, ...]


class Part(NamedTuple):
    """An op that has been called, with copies of its arguments."""

    call: RuleCall
    # The ids of the copies whose originals needed a gradient, and of those that are a layer's parameters.
    wanted: frozenset[int] = frozenset()
    weights: frozenset[int] = frozenset()
    # Whether one gradsmith op has called it inside another. Its arguments are then NumPy arrays.
    is_nested: bool = False


class RuleCalls:
    """The record of the calls that a profiler has seen in some code, whose `layers` are known."""

    def __init__(self, adapter: Checker, layers: Collection[Any], keeps_parts: bool = True):
        self._adapter, self._layers, self._keeps_parts = adapter, set(map(id, layers)), keeps_parts
        self._weights = {
            id(one.tensor) for layer in layers for one in adapter.members(layer) if one.is_parameter
        }
        self.made: list[MadeCall] = []
        self.parts: dict[Hashable, Part] = {}
        self._ways: Counter[object] = Counter()
        # The ids of the layers that have been called, and all the code that has run.
        self.entered: set[int] = set()
        self.ran: set[CodeType] = set()

    def observe(self, undo: Undo) -> bool:
        """Starts to record calls, and says whether that is possible."""
        return profile(self._on_call, undo)

    def _on_call(self, frame: FrameType) -> None:
        self.ran.add(frame.f_code)
        if frame.f_code.co_name in _FORWARDS:
            self.entered.add(id(frame.f_locals.get("self")))
        if self._keeps_parts and (call := op_call(frame) or self._adapter.rule_call(frame)):
            inside = tuple(dict.fromkeys(self._layers_around(frame)))
            self.made.append(MadeCall(call._replace(args=(), kwargs={}), source.caller_of(frame), inside))
            if not call.fault:
                self._keep(call)

    def _layers_around(self, frame: FrameType | None) -> Iterator[int]:
        while frame is not None:
            if frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self._layers:
                yield id(frame.f_locals["self"])
            frame = frame.f_back

    def _keep(self, call: RuleCall) -> None:
        adapter, kind = self._adapter, kind_of(call.op)
        if self._ways[kind] == _MOST_WAYS:
            return
        arguments = nested.arguments(call.args, call.kwargs)
        tensors = nested.leaves(arguments, adapter.tensor_type)
        # A layer has its options as attributes.
        settings = vars(call.op) if adapter.is_module(call.op) else {}
        options = [one for name, one in (*arguments.items(), *settings.items()) if str(name)[0] != "_"]
        needs = {path: adapter.needs_gradient(one) for path, one in tensors.items()}
        way = kind, *needs.items(), *(one for one in options if isinstance(one, int | float | str | None))
        if way in self.parts:
            return
        # A checkpoint gets a module and its parameters, and must find that they are the same tensors.
        shared = self._weights if any(map(callable, arguments.values())) else ()
        copies = nested.mapped(
            arguments, adapter.tensor_type, lambda _, one: one if id(one) in shared else self._copied(one)
        )
        ids = {path: id(one) for path, one in nested.leaves(copies, adapter.tensor_type).items()}
        wanted = frozenset(ids[path] for path in ids if needs[path])
        # A view of a parameter counts too.
        owners = {path: {id(one), id(getattr(one, "_base", None))} for path, one in tensors.items()}
        weights = frozenset(ids[path] for path in ids if owners[path] & self._weights)
        args, kwargs = nested.split(copies)
        self.parts[way] = Part(call._replace(args=args, kwargs=kwargs), wanted, weights)
        self._ways[kind] += 1

    def _copied(self, tensor: Any) -> Any:
        can_change = self._adapter.is_mutable and self._adapter.is_tensor(tensor)
        return self._adapter.snapshot(tensor) if can_change else tensor


def kind_of(op: Any) -> object:
    """The key under which calls of one op are grouped: the op if it has a name, and otherwise its class."""
    return op if hasattr(op, "__name__") or hasattr(op, "_qualname") else type(op)


def profile(on_call: Callable[[FrameType], None], undo: Undo) -> bool:
    """Hands each new Python frame to `on_call`.

    It returns False, and does nothing, under a profiler in C such as cProfile, which could not be put back.
    """
    previous = sys.getprofile()
    if previous is not None and not callable(previous):
        return False
    undo.callback(sys.setprofile, previous)
    sys.setprofile(lambda frame, event, _: on_call(frame) if event == "call" else None)
    return True


def rule_calls_of(subject: Subject, dy: Dy | None = None) -> RuleCalls:
    """The calls that a subject makes. With `dy`, backward runs too, and no calls are kept but in `ran`."""
    calls = RuleCalls(subject.adapter, subject.layers, keeps_parts=dy is None)
    with Undo() as undo:
        calls.observe(undo)
        subject.attempt(subject.example, dy)
    return calls


def op_call(frame: FrameType, scope: Scope | None = None) -> RuleCall | None:
    """The call of a gradsmith op that this frame begins, in the trace `scope` or else outside any trace."""
    if frame.f_code is not Op.__call__.__code__ or CURRENT.get() is not scope:
        return None
    values = frame.f_locals
    return RuleCall(values["self"], values["inputs"], values["options"])
