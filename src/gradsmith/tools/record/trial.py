"""A trial: one recorded call run alone, with its children's recorded results in their place.

To the call's own code, a child's result is one more argument, and a child's argument one more result. So
forward gives both kinds of result, and backward, from the recorded gradients of both, gives the gradients of
both kinds of argument and of the weights.
"""

import copy
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from gradsmith.adapters.models import Array, Roots
from gradsmith.adapters.undo import Undo
from gradsmith.language.introspection import read_signature
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.tools.model import nested
from gradsmith.tools.model.tree import label
from gradsmith.tools.record.harness import Harness, Loan
from gradsmith.tools.record.values import Stored

ReadingKind = Literal["forward", "input-grad", "parameter-grad"]
Nudge = Callable[[Array], Array]


class Reading(NamedTuple):
    """One array of the reference's, and what the model gave for it."""

    kind: ReadingKind
    what: str
    expected: Array
    actual: Array
    dtypes: tuple[str, ...]


class Unpaired(Exception):
    """The model's tensors cannot be paired with the recorded ones."""


class Trial:
    """One run of the recorded call `index` on `module`. `nudge` changes every float array that goes in.

    Where the reference has detached a child's argument, there is no gradient to go backward from. For the
    children in `probed` one is made up, so that a port which lets it through is caught.
    """

    def __init__(
        self,
        harness: Harness,
        index: int,
        module: Any,
        nudge: Nudge | None = None,
        probed: Collection[int] = (),
    ):
        self._harness, self._index, self._module = harness, index, module
        self._nudge, self._probed = nudge, probed
        self._content, self._adapter = harness.content, harness.sandbox.adapter
        self._call = harness.content.calls[index]
        training = harness.recorded[self._call.name].training
        self._tape = self._adapter.tape(module, training)
        self.readings: list[Reading] = []
        # By weight. Only `run` with `compare_weights` makes readings of these.
        self.weight_grads: dict[str, Array] = {}
        # The calls inside this one that no recorded result has stood in for, in order.
        self.inlined = dict.fromkeys(range(index + 1, harness.ends[index]))
        self._queues: dict[int, deque[int]] = {}
        for inner in self.inlined:
            if not self._content.calls[inner].inline:
                for counterpart in harness.counterparts(self._content.calls[inner].name):
                    self._queues.setdefault(id(counterpart), deque()).append(inner)
        # The children with a detached argument, whose results have a gradient here. They are worth probing.
        self.suspects: set[int] = set()
        self._served: list[tuple[Any, int, list[Array]]] = []
        self._roots: Roots = []
        self._taps: list[tuple[str, Stored]] = []
        self._gradients: dict[int, Array] = {}
        self._ran: dict[int, Any] = {}
        self._undo = Undo()

    def run(self, compare_weights: bool = True) -> "Trial":
        harness = self._harness
        learned = self._learned()
        loans = [loan for loan in learned if loan.member.trainable]
        with self._undo:
            for loan in harness.loans_of(self._module) if self._nudge else ():
                self._undo.callback(harness.assign, loan)
                harness.assign(loan, partial(self._nudged, dtype=loan.weight.value.dtype))
            # Their hooks lead back here, in a cycle through the graph that the garbage collector cannot see.
            self._undo.callback(self._roots.clear)
            harness.sandbox.handler = self._handle
            self._undo.callback(setattr, harness.sandbox, "handler", None)
            gradients = self._tape.run(self._forward, [loan.member.tensor for loan in loans])
        for number, (what, stored) in enumerate(self._taps):
            expected = self._content.read(stored.grad or "")
            actual = self._gradients.get(number, np.zeros_like(expected))
            self.readings.append(Reading("input-grad", what, expected, actual, (stored.dtype,)))
        for loan, gradient in zip(loans, gradients, strict=True):
            if gradient is not None:
                name = loan.weight.names[0]
                self.weight_grads[name] = self.weight_grads.get(name, 0) + gradient.reshape(-1)
        if compare_weights:
            self._read_weights(learned)
        return self

    def _learned(self) -> list[Loan]:
        """The weights that the reference trains, and this call may use."""
        loans = {id(loan): loan for loan in self._harness.loans_within(self._module)}
        if elsewhere := set(self._call.weight_grads) - {loan.weight.names[0] for loan in loans.values()}:
            loans |= {
                id(one): one for one in self._harness.loans.values() if one.weight.names[0] in elsewhere
            }
        return [loan for loan in loans.values() if loan.weight.trainable]

    def _read_weights(self, loans: list[Loan]) -> None:
        calls = self._content.calls
        # What the model does by itself, where the reference has a child, includes that child's part.
        parts = [self._call, *(calls[inner] for inner in self.inlined if not calls[inner].inline)]
        for name, loan in {loan.weight.names[0]: loan for loan in loans}.items():
            keys = [call.weight_grads[name] for call in parts if name in call.weight_grads]
            actual = self.weight_grads.get(name)
            if keys or (actual is not None and actual.any()):
                expected = sum(map(self._content.read, keys), np.zeros((), np.float32)).reshape(-1)
                actual = np.zeros_like(expected) if actual is None else actual
                dtypes = loan.weight.value.dtype, self._adapter.dtype_of(loan.member.tensor)
                expected = np.broadcast_to(expected, actual.shape)
                self.readings.append(
                    Reading("parameter-grad", f"the gradient of `{name}`", expected, actual, dtypes)
                )

    def _forward(self) -> Roots:
        arguments = self._made(self._call.arguments, "the gradient of its argument `{}`")
        args, kwargs = _fitted(self._adapter.forward_of(self._module), *nested.split(arguments))
        result = self._module(*args, **kwargs)
        pairs = self._take(self._call.result, result, "its result `{}`")
        if not self._call.inline and len(pairs) == len(nested.leaves(result, self._adapter.tensor_type)):
            template = nested.mapped(result, self._adapter.tensor_type, lambda path, _: pairs[path])
            self._harness.templates[self._index] = template
        return self._roots

    def _handle(
        self, module: Any, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        arguments = nested.arguments(args, kwargs)
        if self._adapter.backward_pass() is not None:
            inner = self._repeated(module, arguments)
        else:
            # The first call is the one on trial.
            inner = self._serve(module, arguments) if self._ran else None
        if inner is None:
            self._protect(module)
            return real(*args, **kwargs)
        call = self._content.calls[inner]
        what = f"the gradient that it sends to the result `{{}}` of `{label(call.name)}`"
        result = self._harness.templates.get(inner, call.result)
        if not any(map(_is_detached, nested.leaves(call.arguments, Stored).values())):
            return self._made(result, what)
        return self._made(result, what, partial(self._suspect, inner))

    def _suspect(self, inner: int, gradient: Array) -> None:
        if gradient.any():
            self.suspects.add(inner)

    def _serve(self, module: Any, arguments: dict[Any, Any]) -> int | None:
        """The next recorded call of this module, if there is one."""
        queue = self._queues.get(id(module), deque())
        while queue and queue[0] not in self.inlined:
            queue.popleft()
        if not queue:
            return None
        inner = queue.popleft()
        for done in range(inner, self._harness.ends[inner]):
            self.inlined.pop(done, None)
        call, start = self._content.calls[inner], len(self.readings)
        what = f"what it passes to `{label(call.name)}` as `{{}}`"
        self._take(call.arguments, arguments, what, inner in self._probed)
        self._served.append((module, inner, [reading.actual for reading in self.readings[start:]]))
        given = nested.leaves(arguments, (int, float))
        for path, number in nested.leaves(_without_tensors(call.arguments), (int, float)).items():
            if path in given:
                numbers = np.array(float(number)), np.array(float(given[path]))
                self.readings.append(Reading("forward", what.replace("{}", path), *numbers, ("float64",)))
        return inner

    def _repeated(self, module: Any, arguments: dict[Any, Any]) -> int | None:
        """The call that a checkpoint is running again."""
        tensors = nested.leaves(arguments, self._adapter.tensor_type)
        arrays: list[Any] = [self._adapter.to_numpy(tensor) for tensor in tensors.values()]
        served = [(inner, seen) for other, inner, seen in self._served if other is module]
        equal = [inner for inner, seen in served if all(map(np.array_equal, seen, arrays))]
        return next(iter(equal), served[0][0] if served else None)

    def _protect(self, module: Any) -> None:
        """The next trial must not see what this one does to a module's attributes and running statistics."""
        if id(module) not in self._ran:
            self._ran[id(module)] = module
            for loan in self._harness.loans_of(module):
                self._undo.callback(self._harness.assign, loan)
            self._undo.preserve([module])

    def _nudged(self, values: Array, dtype: str) -> Array:
        return self._nudge(values) if self._nudge and dtype in FLOAT_DTYPES else values

    def _made(self, recorded: Any, what: str, also: Callable[[Array], None] | None = None) -> Any:
        """`recorded` with real tensors in it. Their gradients are compared where the reference has one."""

        def make(path: str, stored: Stored) -> Any:
            values = self._nudged(self._content.read(stored.key), stored.dtype)
            tensor = self._tape.constant(values, stored.dtype)
            if stored.dtype not in FLOAT_DTYPES or (stored.grad is None and also is None):
                return tensor
            number = None
            if stored.grad is not None and self._adapter.backward_pass() is None:
                number = len(self._taps)
                self._taps.append((what.replace("{}", path), stored))
            tapped = self._tape.tap(tensor, partial(deliver, number))
            return tensor if tapped is None else tapped

        def deliver(number: int | None, gradient: Array) -> None:
            if number is not None:
                self._gradients[number] = gradient
            if also is not None:
                also(gradient)

        return nested.mapped(_fresh(recorded), Stored, make)

    def _take(self, recorded: Any, given: Any, what: str, probe: bool = False) -> dict[str, Stored]:
        """Reads the tensors that the model has made, and goes backward from them later."""
        tensors = nested.leaves(given, self._adapter.tensor_type)
        pairs = _paired(nested.leaves(recorded, Stored), tensors, what)
        for path, stored in pairs.items():
            tensor, place = tensors[path], what.replace("{}", path)
            expected, actual = self._content.read(stored.key), np.array(self._adapter.to_numpy(tensor))
            if actual.shape != expected.shape and not actual.size == expected.size == 1:
                raise Unpaired(
                    f"The shape of {place} is {actual.shape}, and the reference's {expected.shape}."
                )
            dtype = self._adapter.dtype_of(tensor)
            self.readings.append(Reading("forward", place, expected, actual, (stored.dtype, dtype)))
            if stored.grad is not None and dtype in FLOAT_DTYPES:
                upstream = self._nudged(self._content.read(stored.grad), stored.dtype)
                self._roots.append((self._tape.hold(tensor), upstream))
            elif probe and dtype in FLOAT_DTYPES:
                self._roots.append(
                    (self._tape.hold(tensor), np.random.default_rng(0).normal(size=actual.shape))
                )
        return pairs


def _paired(recorded: Mapping[str, Stored], given: Mapping[str, Any], what: str) -> dict[str, Stored]:
    """By the model's paths. A port may have a tuple for a dict, or other names for its keywords."""
    if set(recorded) <= set(given):
        return {path: recorded[path] for path in given if path in recorded}
    if len(recorded) == len(given):
        others = iter(stored for path, stored in recorded.items() if path not in given)
        return {path: recorded.get(path) or next(others) for path in given}
    missing = next(path for path in recorded if path not in given)
    raise Unpaired(f"It lacks {what.replace('{}', missing)}: there are only the tensors {list(given)}.")


def _fitted(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Keywords that the module does not know go by position."""
    try:
        read_signature(forward).bind(*args, **kwargs)
    except TypeError:
        return (*args, *kwargs.values()), {}
    except ValueError:
        pass
    return args, kwargs


def _is_detached(stored: Stored) -> bool:
    return stored.dtype in FLOAT_DTYPES and stored.grad is None


def _without_tensors(recorded: Any) -> Any:
    return nested.mapped(recorded, Stored, lambda path, stored: None)


def _fresh(recorded: Any) -> Any:
    """The model may fill an empty list or dict that it is given, and the recording must not keep that."""
    return copy.deepcopy(
        recorded, {id(stored): stored for stored in nested.leaves(recorded, Stored).values()}
    )
