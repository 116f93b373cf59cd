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
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.tools.model import nested
from gradsmith.tools.model.tree import label
from gradsmith.tools.record.content import Draw, RecordedCall
from gradsmith.tools.record.fitting import Fit, Leftover
from gradsmith.tools.record.harness import Harness, Loan
from gradsmith.tools.record.noise import Replay
from gradsmith.tools.record.values import Stored

ReadingKind = Literal["forward", "input-grad", "parameter-grad", "buffer-update"]
Nudge = Callable[[Array], Array]


class Reading(NamedTuple):
    """One array of the reference's, and what the model gave for it."""

    kind: ReadingKind
    what: str
    expected: Array
    actual: Array
    dtypes: tuple[str, ...]
    # The recorded tensor that this is the value or the gradient of, if any.
    stored: Stored | None = None
    # How many children had returned when the model made this value.
    after: int = 0
    # For an update, the values that it started from.
    before: Array | None = None


class Conditions(NamedTuple):
    """How a trial differs from a plain repetition of the recorded call."""

    # Changes every float array that goes in.
    nudge: Nudge | None = None
    # Where the reference has detached a child's argument, there is no gradient to go backward from. For
    # these children one is made up, so that a port which lets it through is caught.
    probed: frozenset[int] = frozenset()
    leftover: Leftover = "dropped"
    mirrored: Collection[int] = ()  # see `Replay`
    box_muller: bool = False  # see `Replay`
    replays_noise: bool = True
    # The path of the one result to go backward from. Only the arguments' gradients are then read.
    only: str | None = None
    # A weight of the module's own, whose first two axes are swapped.
    transposed: Loan | None = None


class Trial:
    """One run of the recorded call `index` on `module`."""

    def __init__(self, harness: Harness, index: int, module: Any, conditions: Conditions = Conditions()):  # noqa: B008
        self._harness, self._index, self._module, self.conditions = harness, index, module, conditions
        self._content, self._adapter = harness.content, harness.sandbox.adapter
        self._call = harness.content.calls[index]
        self._tape = self._adapter.tape(module, harness.recorded[self._call.name].training)
        self.fit = Fit(self._adapter.forward_of(module), self._call.arguments, conditions.leftover)
        self.readings: list[Reading] = []
        # A sentence for each tensor that the model lacks, or has in another shape.
        self.misfits: list[str] = []
        # The paths of results that the model lacks, and that nothing in the reference takes a gradient from.
        self.unreturned: list[str] = []
        # By weight: its gradient, and its new values if the call has changed them.
        self.weight_grads: dict[str, Array] = {}
        self.updates: dict[str, Array] = {}
        # The calls inside this one that no recorded result has stood in for, in order.
        self.inlined = dict.fromkeys(range(index + 1, harness.ends[index]))
        # Those of them that have run because the model gives them a tensor that the reference does not.
        self.extended: set[int] = set()
        self._queues: dict[int, deque[int]] = {}
        for inner in self.inlined:
            if not self._content.calls[inner].inline:
                for counterpart in harness.counterparts(self._content.calls[inner].name):
                    self._queues.setdefault(id(counterpart), deque()).append(inner)
        self.noise = self._replay()
        # The children with a detached argument, whose results have a gradient here. They are worth probing.
        self.suspects: set[int] = set()
        self.template: Any = None
        self._served: list[tuple[Any, int, list[Array]]] = []
        self._roots: Roots = []
        self._taps: list[tuple[str, Stored]] = []
        self._gradients: dict[int, Array] = {}
        # By the id of each module that has run: the module, and its loans with their names and first values.
        self._ran: dict[int, tuple[Any, dict[str, tuple[Loan, Array]]]] = {}
        self._undo = Undo()

    @property
    def parts(self) -> list[RecordedCall]:
        """This call, and those of the reference's children whose work the model does by itself."""
        calls = self._content.calls
        return [self._call, *(calls[inner] for inner in self.inlined if not calls[inner].inline)]

    def run(self, compare_weights: bool = True) -> "Trial":
        harness, conditions = self._harness, self.conditions
        learned = self._learned()
        loans = [loan for loan in learned if loan.member.trainable]
        with self._undo:
            for loan in harness.loans_of(self._module) if conditions.nudge else ():
                self._change(loan, partial(self._nudged, dtype=loan.weight.value.dtype))
            if conditions.transposed:
                self._change(conditions.transposed, lambda values: values.swapaxes(0, 1))
            # Their hooks lead back here, in a cycle through the graph that the garbage collector cannot see.
            self._undo.callback(self._roots.clear)
            harness.sandbox.handler = self._handle
            self._undo.callback(setattr, harness.sandbox, "handler", None)
            with Undo() as undo:
                if self.noise.has_draws and conditions.replays_noise:
                    self._adapter.replace_noise(self.noise, undo)
                gradients = self._tape.run(self._forward, [loan.member.tensor for loan in loans])
            self._take_updates()
        self._read_taps()
        for loan, gradient in zip(loans, gradients, strict=True):
            if gradient is not None:
                name = loan.weight.names[0]
                self.weight_grads[name] = self.weight_grads.get(name, 0) + gradient.reshape(-1)
        if compare_weights and conditions.only is None:
            self._read_weights(learned)
            self._read_updates()
        return self

    def _change(self, loan: Loan, change: Nudge) -> None:
        self._undo.callback(self._harness.assign, loan)
        self._harness.assign(loan, change)

    def _replay(self) -> Replay:
        calls, ends = self._content.calls, self._harness.ends
        served = {inner for key, queue in self._queues.items() if key != id(self._module) for inner in queue}
        expected: list[tuple[int, Draw]] = []
        spare: list[tuple[int, Draw]] = []
        end_of_served = 0
        for index in (self._index, *self.inlined):
            end_of_served = max(end_of_served, ends[index] if index in served else 0)
            (spare if index < end_of_served else expected).extend((index, one) for one in calls[index].draws)
        # The source holds no reference to the trial, which can so be freed at once.
        content, index, inlined, nudge = self._content, self._index, self.inlined, self.conditions.nudge
        return Replay(
            expected,
            spare,
            lambda key: nudge(content.read(key)) if nudge else content.read(key),
            lambda owner: owner == index or owner in inlined,
            self.conditions.mirrored,
            self.conditions.box_muller,
        )

    def _learned(self) -> list[Loan]:
        """The weights that the reference trains, and this call may use."""
        loans = {id(loan): loan for loan in self._harness.loans_within(self._module)}
        if elsewhere := set(self._call.weight_grads) - {loan.weight.names[0] for loan in loans.values()}:
            loans |= {
                id(one): one for one in self._harness.loans.values() if one.weight.names[0] in elsewhere
            }
        return [loan for loan in loans.values() if loan.weight.trainable]

    def _read_taps(self) -> None:
        paths = {id(stored): path for path, stored in nested.leaves(self._call.arguments, Stored).items()}
        for number, (what, stored) in enumerate(self._taps):
            expected = self._content.read(stored.grad or "")
            if (only := self.conditions.only) is not None:
                if id(stored) not in paths:
                    continue
                key = self._call.result_grads.get(only, {}).get(paths[id(stored)])
                expected = np.zeros_like(expected) if key is None else self._content.read(key)
                what = f"{what} from its result `{only}`"
            actual = self._gradients.get(number, np.zeros_like(expected))
            self.readings.append(Reading("input-grad", what, expected, actual, (stored.dtype,), stored))

    def _read_weights(self, loans: list[Loan]) -> None:
        parts = self.parts
        if self._content.version == 1 and any(call.random for call in parts):
            return
        for name, loan in {loan.weight.names[0]: loan for loan in loans}.items():
            keys = [call.weight_grads[name] for call in parts if name in call.weight_grads]
            actual = self.weight_grads.get(name)
            if loan.keeps_gradient and (keys or (actual is not None and actual.any())):
                expected: Array = np.zeros((), np.float32)
                if keys:
                    expected = loan.laid_out(np.asarray(sum(map(self._content.read, keys)))).reshape(-1)
                actual = np.zeros_like(expected) if actual is None else actual
                expected, what = np.broadcast_to(expected, actual.shape), f"the gradient of `{name}`"
                self.readings.append(Reading("parameter-grad", what, expected, actual, self._dtypes(loan)))

    def _take_updates(self) -> None:
        for module, before in self._ran.values():
            # By name, since a module may assign a new tensor.
            for member in self._adapter.members(module):
                if member.name in before:
                    loan, old = before[member.name]
                    new = self._adapter.values_of(member.tensor)
                    if not np.array_equal(new, old, equal_nan=True):
                        self.updates[loan.weight.names[0]] = new

    def _read_updates(self) -> None:
        parts = self.parts
        loans = {loan.weight.names[0]: loan for _, own in self._ran.values() for loan, _ in own.values()}
        for name, loan in loans.items() if self._content.version > 1 else ():
            keys = [call.updates[name] for call in parts if name in call.updates]
            # Each recorded update starts from the first values, so two do not tell where they end together.
            if len(keys) == 1 or (not keys and name in self.updates):
                first = self._harness.values(loan)
                expected = loan.laid_out(self._content.read(keys[0])) if keys else first
                actual, what = self.updates.get(name, first), f"`{name}` after the call"
                if actual.size == expected.size:
                    flat = expected.reshape(-1), actual.reshape(-1)
                    self.readings.append(
                        Reading("buffer-update", what, *flat, self._dtypes(loan), before=first)
                    )
                else:
                    self.misfits.append(_other_shape(what, actual, expected))

    def _dtypes(self, loan: Loan) -> tuple[str, str]:
        return loan.weight.value.dtype, self._adapter.dtype_of(loan.member.tensor)

    def _forward(self) -> Roots:
        call, kind = self._call, self._adapter.tensor_type
        args, kwargs = self.fit.call(self._made(call.arguments, "the gradient of its argument `{}`"))
        result = self._module(*args, **kwargs)
        recorded, tensors = nested.leaves(call.result, Stored), nested.leaves(result, kind)
        if call.parent is not None and 0 < len(tensors) < len(recorded):
            self.unreturned = [
                path for path in list(recorded)[1:] if path not in tensors and self._is_idle(recorded[path])
            ]
            recorded = {path: stored for path, stored in recorded.items() if path not in self.unreturned}
        pairs = self._take(recorded, tensors, "its result `{}`")
        if not call.inline and not self.misfits and len(pairs) == len(tensors):
            self.template = nested.mapped(result, kind, lambda path, _: pairs[path])
        return self._roots

    def _is_idle(self, stored: Stored) -> bool:
        return stored.grad is not None and not self._content.read(stored.grad).any()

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
        call, start = self._content.calls[inner], len(self.readings)
        fit = Fit(
            self._adapter.forward_of(module), call.arguments, self._harness.leftovers.get(inner, "dropped")
        )
        recorded, given = fit.renamed(call.arguments), fit.completed(arguments)
        stored, tensors = nested.leaves(recorded, Stored), nested.leaves(given, self._adapter.tensor_type)
        if len(tensors) > len(stored):
            # Only running the child can tell whether that tensor, such as a mask, changes anything.
            self.extended.add(inner)
            return None
        for done in range(inner, self._harness.ends[inner]):
            self.inlined.pop(done, None)
        what = f"what it passes to `{label(call.name)}` as `{{}}`"
        self._take(stored, tensors, what, inner in self.conditions.probed)
        self._served.append((module, inner, [reading.actual for reading in self.readings[start:]]))
        numbers = nested.leaves(given, (int, float))
        for path, number in nested.leaves(_without_tensors(recorded), (int, float)).items():
            if path in numbers:
                pair = np.array(float(number)), np.array(float(numbers[path]))
                self.readings.append(Reading("forward", what.replace("{}", path), *pair, ("float64",)))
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
            before = {}
            for member in self._adapter.members(module):
                if loan := self._harness.loans.get(id(member.tensor)):
                    self._undo.callback(self._harness.assign, loan)
                    before[member.name] = loan, self._adapter.values_of(member.tensor)
            self._ran[id(module)] = module, before
            self._undo.preserve([module])

    def _nudged(self, values: Array, dtype: str) -> Array:
        nudge = self.conditions.nudge
        return nudge(values) if nudge and dtype in FLOAT_DTYPES else values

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

    def _take(
        self, recorded: Mapping[str, Stored], tensors: Mapping[str, Any], what: str, probe: bool = False
    ) -> dict[str, Stored]:
        """Reads the tensors that the model has made, and goes backward from them later."""
        pairs, only = _paired(recorded, tensors), self.conditions.only
        self.misfits += [
            f"It lacks {what.replace('{}', path)}: there are only the tensors {list(tensors)}."
            for path, stored in recorded.items()
            if len(pairs) < len(recorded) and stored not in pairs.values()
        ]
        for path, stored in pairs.items():
            tensor, place = tensors[path], what.replace("{}", path)
            expected, actual = self._content.read(stored.key), np.array(self._adapter.to_numpy(tensor))
            if actual.shape != expected.shape and not actual.size == expected.size == 1:
                self.misfits.append(_other_shape(place, actual, expected))
                continue
            dtypes = stored.dtype, self._adapter.dtype_of(tensor)
            self.readings.append(
                Reading("forward", place, expected, actual, dtypes, stored, len(self._served))
            )
            if dtypes[1] not in FLOAT_DTYPES:
                continue
            if only is not None and nested.leaves(self._call.result, Stored)[only] is not stored:
                continue
            if stored.grad is not None:
                upstream = self._nudged(self._content.read(stored.grad), stored.dtype)
                self._roots.append((self._tape.hold(tensor), upstream))
            elif probe:
                self._roots.append(
                    (self._tape.hold(tensor), np.random.default_rng(0).normal(size=actual.shape))
                )
        return pairs


def _paired(recorded: Mapping[str, Stored], given: Mapping[str, Any]) -> dict[str, Stored]:
    """By the model's paths. A port may have a tuple for a dict, or other names for its keys."""
    if len(recorded) != len(given):
        return {path: recorded[path] for path in given if path in recorded}
    others = iter(stored for path, stored in recorded.items() if path not in given)
    return {path: recorded.get(path) or next(others) for path in given}


def _other_shape(what: str, actual: Array, expected: Array) -> str:
    return f"The shape of {what} is {actual.shape}, and the reference's {expected.shape}."


def _is_detached(stored: Stored) -> bool:
    return stored.dtype in FLOAT_DTYPES and stored.grad is None


def _without_tensors(recorded: Any) -> Any:
    return nested.mapped(recorded, Stored, lambda path, stored: None)


def _fresh(recorded: Any) -> Any:
    """The model may fill an empty list or dict that it is given, and the recording must not keep that."""
    return copy.deepcopy(
        recorded, {id(stored): stored for stored in nested.leaves(recorded, Stored).values()}
    )
