"""A trial: one recorded call run alone, with its children's recorded results in their place.

To the call's own code, a child's result is one more argument, and a child's argument one more result. So
forward gives both kinds of result, and backward, from the recorded gradients of both, gives the gradients of
both kinds of argument and of the weights.

A recorded result is *served* in place of a child only if the child's own trial has tested the same thing. If
the port calls the child otherwise or has changed it, or the child does more than give that result, it runs.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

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
from gradsmith.tools.record.readings import Nudge, Reading, other_shape, paired
from gradsmith.tools.record.values import Stored, numbers_in
from gradsmith.tools.record.weights import TrialWeights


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
        # Whether the call changes an argument in place, and whether it leaves state for a later call.
        self.overwrites = self.leaves_state = False
        # The calls inside this one that no recorded result has stood in for, in order.
        self.inlined = dict.fromkeys(range(index + 1, harness.ends[index]))
        # Those of them that have run although they could have been served, each with a sentence on why.
        self.unserved: dict[int, str] = {}
        self._queues: dict[int, deque[int]] = {}
        for inner in self.inlined:
            if not self._content.calls[inner].inline:
                for counterpart in harness.counterparts(self._content.calls[inner].name):
                    self._queues.setdefault(id(counterpart), deque()).append(inner)
        self.noise = self._replay()
        # The children with a detached argument, whose results have a gradient here. They are worth probing.
        self.suspects: set[int] = set()
        # The result in the model's own containers, with `Stored` for tensors, if it can be served.
        self.template: Any = None
        self._served: list[tuple[Any, int, list[Array]]] = []
        self._roots: Roots = []
        self._taps: list[tuple[str, Stored]] = []
        self._gradients: dict[int, Array] = {}
        # The ids of the modules that have really run.
        self._ran: set[int] = set()
        self._undo = Undo()
        self.weights = TrialWeights(harness, self._undo)

    @property
    def parts(self) -> list[RecordedCall]:
        """This call, and those of the reference's children whose work the model does by itself."""
        calls = self._content.calls
        return [self._call, *(calls[inner] for inner in self.inlined if not calls[inner].inline)]

    def run(self, compare_weights: bool = True) -> "Trial":
        harness, conditions, weights = self._harness, self.conditions, self.weights
        learned = weights.learned(self._module, self._call)
        loans = [loan for loan in learned if loan.member.trainable]
        with self._undo:
            for loan in harness.loans_of(self._module) if conditions.nudge else ():
                weights.change(loan, partial(self._nudged, dtype=loan.weight.value.dtype))
            if conditions.transposed:
                weights.change(conditions.transposed, lambda values: values.swapaxes(0, 1))
            weights.protect(self._module)
            # Their hooks lead back here, in a cycle through the graph that the garbage collector cannot see.
            self._undo.callback(self._roots.clear)
            harness.sandbox.handler = self._handle
            self._undo.callback(setattr, harness.sandbox, "handler", None)
            try:
                with Undo() as undo:
                    if self.noise.has_draws and conditions.replays_noise:
                        self._adapter.replace_noise(self.noise, undo)
                    weights.take_gradients(
                        loans, self._tape.run(self._forward, [one.member.tensor for one in loans])
                    )
            finally:
                weights.take_updates()
            self.leaves_state = weights.has_new_state()
        self._read_taps()
        if compare_weights and conditions.only is None:
            self.readings += weights.read_gradients(learned, self.parts)
            self.readings += weights.read_updates(self.parts, self.misfits)
        return self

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

    def _forward(self) -> Roots:
        call, kind = self._call, self._adapter.tensor_type
        arguments = self._made(call.arguments, "the gradient of its argument `{}`")
        args, kwargs = self.fit.call(arguments)
        result = self._module(*args, **kwargs)
        if call.parent is not None and not self.conditions.nudge and not self._harness.is_reference:
            self.overwrites = self._harness.has_changed(call.arguments, arguments)
        recorded, tensors = nested.leaves(call.result, Stored), nested.leaves(result, kind)
        if call.parent is not None and 0 < len(tensors) < len(recorded):
            self.unreturned = [
                path for path in list(recorded)[1:] if path not in tensors and self._is_idle(recorded[path])
            ]
            recorded = {path: stored for path, stored in recorded.items() if path not in self.unreturned}
        pairs = self._take(recorded, tensors, "its result `{}`")
        self._take_numbers(call.result, result, "its result `{}`")
        if not call.inline and not self.misfits and len(pairs) == len(tensors):
            result = nested.mapped(result, (int, float), numbers_in(call.result).get)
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
            self._ran.add(id(module))
            self.weights.protect(module)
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
        if len(tensors) >= len(stored) and (why := self._need_to_run(inner, module, fit, arguments)):
            self.unserved[inner] = why
            self.noise.expect(range(inner, self._harness.ends[inner]))
            return None
        for done in range(inner, self._harness.ends[inner]):
            self.inlined.pop(done, None)
        what = f"what it passes to `{label(call.name)}` as `{{}}`"
        self._take(stored, tensors, what, inner in self.conditions.probed)
        self._served.append((module, inner, [reading.actual for reading in self.readings[start:]]))
        self._take_numbers(recorded, given, what)
        return inner

    def _need_to_run(self, inner: int, module: Any, fit: Fit, arguments: dict[Any, Any]) -> str | None:
        """A sentence on what the child's own trial has not tested. Only running it shows if that matters."""
        harness, call = self._harness, self._content.calls[inner]
        # The fault of a child that runs would be blamed on its parent too.
        if harness.is_reference or inner in harness.faulty:
            return None
        if names := fit.differing(call.arguments, arguments, self._adapter):
            listed = ", ".join(f"`{name}`" for name in names)
            return f"It does not give `{call.name}` the reference's {listed}."
        if inner in harness.unservable:
            return harness.unservable[inner]
        if name := next(filter(None, map(self.weights.changed_attribute, harness.within(module))), None):
            return f"It changes `{name}` within `{call.name}`."
        return None

    def _take_numbers(self, recorded: Any, given: Any, what: str) -> None:
        """Reads the Python numbers that both have in one place. They may have come from the arguments."""
        numbers = nested.leaves(given, (int, float))
        for path, number in numbers_in(recorded).items():
            if path in numbers:
                dtypes = (
                    "float64",
                    *(one.dtype for one in nested.leaves(self._call.arguments, Stored).values()),
                )
                pair = np.array(float(number)), np.array(float(numbers[path]))
                self.readings.append(Reading("forward", what.replace("{}", path), *pair, dtypes))

    def _repeated(self, module: Any, arguments: dict[Any, Any]) -> int | None:
        """The served call that a checkpoint is running again, if it is one."""
        tensors = nested.leaves(arguments, self._adapter.tensor_type)
        arrays: list[Any] = [self._adapter.to_numpy(tensor) for tensor in tensors.values()]
        served = [(inner, seen) for other, inner, seen in self._served if other is module]
        equal = [inner for inner, seen in served if all(map(np.array_equal, seen, arrays))]
        return next(iter(equal), served[0][0] if served and id(module) not in self._ran else None)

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

        # The model may fill a list or a dict that it is given, and the recording must not keep that.
        return nested.mapped(recorded, Stored, make, copies_all=True)

    def _take(
        self, recorded: Mapping[str, Stored], tensors: Mapping[str, Any], what: str, probe: bool = False
    ) -> dict[str, Stored]:
        """Reads the tensors that the model has made, and goes backward from them later."""
        pairs, only = paired(recorded, tensors), self.conditions.only
        self.misfits += [
            f"It lacks {what.replace('{}', path)}: there are only the tensors {list(tensors)}."
            for path, stored in recorded.items()
            if len(pairs) < len(recorded) and stored not in pairs.values()
        ]
        for path, stored in pairs.items():
            tensor, place = tensors[path], what.replace("{}", path)
            expected, actual = self._content.read(stored.key), np.array(self._adapter.to_numpy(tensor))
            if actual.shape != expected.shape and not actual.size == expected.size == 1:
                self.misfits.append(other_shape(place, actual, expected))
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


def _is_detached(stored: Stored) -> bool:
    return stored.dtype in FLOAT_DTYPES and stored.grad is None
