"""The parts of a gradsmith op: the ops that it nests, or for a scan with a rule, its step.

Nested ops are copied into one graph, so no run shows their arguments. A second op is therefore made of the
same function, which returns those arguments as its results, and that is run on NumPy arrays.
"""

import functools
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.checking import RuleCall
from gradsmith.adapters.undo import Undo
from gradsmith.compiler.graph import walk
from gradsmith.language.scans import AXIS
from gradsmith.language.scope import CURRENT
from gradsmith.language.value import TracedValue, float_node
from gradsmith.runtime.op import Op, ScanOp
from gradsmith.tools.check.opening import Bench
from gradsmith.tools.check.parts import sampling
from gradsmith.tools.check.rule_calls import Part, op_call, profile
from gradsmith.tools.check.subject import LARGE, Subject, filled
from gradsmith.tools.model import nested

# The primitives with which a user says that a gradient is not to be the derivative.
_SHAPERS = ("surrogate", "stop_gradient")


class Contents(NamedTuple):
    """The sources of an op's gradient, other than a rule of its own."""

    parts: tuple[Part, ...] = ()
    # The name of `gs.surrogate` or `gs.stop_gradient`, if the op uses either.
    shaper: str = ""


def contents_of(subject: Subject, bench: Bench) -> Contents:
    """The contents of a subject. One that is no op has none, and nor has an op that a rule speaks for."""
    op = subject.opened.op
    if op is None or (subject.opened.rule and not isinstance(op, ScanOp)):
        return Contents()
    spy = _Spy(op)
    values = iter(spy.run(_on_numpy(subject, bench)))
    parts: dict[object, Part] = {}
    for call in spy.calls:
        given = nested.mapped(nested.arguments(call.args, call.kwargs), TracedValue, lambda *_: next(values))
        options = {name: given[name] for name in call.op._definition.signature.options if name in given}
        given |= {name: float(one.flat[0]) for name, one in options.items() if isinstance(one, np.ndarray)}
        args, kwargs = nested.split(given)
        way = call.op, repr([one for one in given.values() if not isinstance(one, np.ndarray)])
        parts.setdefault(way, Part(RuleCall(call.op, args, kwargs), is_nested=True))
    return Contents(tuple(parts.values()), spy.shaper)


def _on_numpy(subject: Subject, bench: Bench) -> Subject:
    slots = tuple(
        slot._replace(like=None, dtype="float32" if slot.dtype.endswith("float16") else slot.dtype)
        for slot in subject.slots
    )
    adapter = bench.adapter("numpy")
    # JAX's key means nothing to NumPy.
    kwargs = {name: value for name, value in subject.kwargs.items() if name != "key"}
    opened = adapter.open(subject.opened.op)
    twin = replace(subject, framework="numpy", adapter=adapter, opened=opened, kwargs=kwargs, slots=slots)
    return sampling.smaller(twin) if twin.size > LARGE else twin


class _Spy:
    """A copy of an op that returns the traced arguments of each call that the op makes."""

    def __init__(self, op: Op[...]):
        self._op = op
        self.calls: list[RuleCall] = []
        self.shaper = ""

    def run(self, subject: Subject) -> tuple[Any, ...]:
        definition = self._op._definition
        function = functools.wraps(definition.function)(lambda *args, **kwargs: self._traced(args, kwargs))
        is_scan = isinstance(self._op, ScanOp)
        copy = ScanOp(function, definition.signature.defaults[AXIS]) if is_scan else Op(function)
        with Undo() as undo:
            arrays = subject.tensors(subject.example, undo)
        np.random.seed(0)
        first, *values = copy(*filled(subject.args, arrays), **filled(subject.kwargs, arrays))
        if not first.size:
            self.calls.clear()
        return tuple(values)

    def _traced(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        step, scope, calls = self._op._definition.step, CURRENT.get(), list[RuleCall]()

        def note(frame: FrameType) -> None:
            calls.extend(filter(None, [op_call(frame, scope)]))

        with Undo() as undo:
            profile(note, undo)
            result = step.function(*inputs, **options)
        results = result if isinstance(result, tuple | list) else [result]
        if step.rule is None:
            used = {node.op for node in walk(map(float_node, results))}
            self.calls, self.shaper = calls, next((name for name in _SHAPERS if name in used), "")
        else:
            self.calls = [RuleCall(step.op, inputs, options)]
        arguments = nested.leaves([nested.arguments(one.args, one.kwargs) for one in self.calls], TracedValue)
        states = len(step.signature.states) if isinstance(self._op, ScanOp) else 0
        # A scan needs two results to return a tuple, and must end with its next states.
        return inputs[0], *arguments.values(), inputs[0], *results[len(results) - states :]
