"""The op under test, as a function from NumPy arrays to NumPy arrays."""

import inspect
import math
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters import Checker
from gradsmith.adapters.checking import Job, Opened, Seen
from gradsmith.adapters.models import Array
from gradsmith.adapters.undo import Undo
from gradsmith.language.introspection import read_signature
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.tools.check.clock import Clock
from gradsmith.tools.check.runs import (
    Between,
    Dy,
    Failure,
    NoTensor,
    Probe,
    ProbeRun,
    has_gradient,
    rounded,
    same,
    weights,
)
from gradsmith.tools.model import nested

# With more elements than this in all, a subject is checked against the clock.
LARGE = 20_000


class TensorSlot(NamedTuple):
    """A tensor that the subject reads: an argument, or the state of a layer."""

    name: str
    dtype: str
    example: Array
    wanted: bool  # whether it is differentiated
    like: Any = None
    is_state: bool = False
    # Whether a model is known to pass one of its own parameters as this argument.
    is_weight: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_DTYPES


@dataclass(frozen=True)
class SlotRef:
    """A placeholder for the tensor of a slot, among the arguments."""

    slot: int


@dataclass(frozen=True, eq=False)
class Subject:
    """The op under test with its arguments, in which a `SlotRef` stands for each tensor."""

    name: str
    framework: str
    adapter: Checker
    opened: Opened
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    slots: tuple[TensorSlot, ...]
    layers: tuple[Any, ...]
    clock: Clock
    is_guessed: bool = False
    # If set, the value is the gradient of this slot, and so the gradient is of second order.
    gradient_of: int | None = None
    # If set, this is the position of the only result that is used.
    result: int | None = None

    @property
    def example(self) -> Probe:
        return Probe(tuple(slot.example for slot in self.slots))

    @cached_property
    def size(self) -> int:
        return sum(slot.example.size for slot in self.slots)

    @cached_property
    def names(self) -> list[str]:
        """The names of the positional arguments."""
        return argument_names(signature_of(self.opened), len(self.args))

    @cached_property
    def passed(self) -> int:
        """The number of slots among the arguments. They come first, and may include a layer's state."""
        return len(nested.leaves((self.args, self.kwargs), SlotRef))

    @cached_property
    def wanted(self) -> list[int]:
        return [position for position, slot in enumerate(self.slots) if slot.wanted]

    @cached_property
    def data(self) -> int | None:
        """The slot of the data, which is the input that is tried at all kinds of values."""
        floats = [i for i, slot in enumerate(self.slots) if slot.is_float and not slot.is_state]
        return next((i for i in floats if self.slots[i].wanted), floats[0] if floats else None)

    @cached_property
    def takes_spikes(self) -> bool:
        """Whether the data's example is a fair number of zeros and ones, and so may be all that it takes."""
        values = np.zeros(0) if self.data is None else self.slots[self.data].example
        return values.size >= 8 and np.unique(values).tolist() == [0, 1]

    @cached_property
    def numbers(self) -> list[float]:
        given = (*self.args, *self.kwargs.values())
        return [float(one) for one in given if type(one) in (int, float) and abs(one) < 1e30]

    def dtype(self, probe: Probe, slot: int) -> str:
        one = self.slots[slot]
        is_fixed = not one.is_float or (one.is_state and self.adapter.assigns_state)
        return one.dtype if is_fixed else probe.dtype or one.dtype

    def exact(self, probe: Probe, slot: int) -> Array:
        """The values of one slot as the subject gets them, rounded to its dtype."""
        array, one, dtype = probe.arrays[slot], self.slots[slot], self.dtype(probe, slot)
        is_exact = not one.is_float or (array is one.example and dtype in (one.dtype, "float64"))
        return array if is_exact else rounded(array, dtype)

    def call(self, tensors: Sequence[Any], factor: float = 1.0) -> list[Any]:
        """The results that are tensors. `factor` multiplies each argument that is a Python float."""
        args = [one * factor if type(one) is float else one for one in filled(self.args, tensors)]
        result = self.opened.call(*args, **filled(self.kwargs, tensors))
        results = list(
            filter(self.adapter.is_tensor, nested.leaves(result, self.adapter.tensor_type).values())
        )
        if not results:
            raise NoTensor(f"it returns a `{type(result).__name__}` in place of a tensor")
        return results if self.result is None else [results[self.result]]

    def tensors(self, probe: Probe, undo: Undo) -> list[Any]:
        """New tensors for the probe. Those of a layer's state are put into the layer until `undo` ends."""
        tensors = [
            self.adapter.tensor(self.exact(probe, i), self.dtype(probe, i), slot.like)
            for i, slot in enumerate(self.slots)
        ]
        for i, slot in enumerate(self.slots):
            if not slot.is_state and probe.scattered == "inputs":
                tensors[i] = self.adapter.scattered(tensors[i])
            elif not slot.is_state and slot.like is not None:
                tensors[i] = self.adapter.laid_out(tensors[i], slot.like)
        stand_ins = {id(slot.like): tensors[i] for i, slot in enumerate(self.slots) if slot.is_state}
        self.adapter.substitute(self.layers, stand_ins, undo)
        return tensors

    def run(self, probe: Probe, dy: Dy | None = None, seed: int = 0) -> ProbeRun:
        """The value, and with `dy` the gradients. The same seed gives the same draws."""
        seeds_framework = self.adapter.always_seeds or self._draws_by_itself
        with self.clock.run(self.size > LARGE):
            return _Runner(self, probe, dy, seed, seeds_framework).run()

    def outcome(self, probe: Probe, dy: Dy | None = None, seed: int = 0) -> ProbeRun | Failure:
        try:
            return self.run(probe, dy, seed)
        except Failure as failure:
            return failure

    def attempt(self, probe: Probe, dy: Dy | None = None, seed: int = 0) -> ProbeRun | None:
        outcome = self.outcome(probe, dy, seed)
        return outcome if isinstance(outcome, ProbeRun) else None

    @cached_property
    def _draws_by_itself(self) -> bool:
        probes = [self.example]
        if self.data is not None:
            # Noise may fall on one side only, as a random slope does.
            probes.append(self.example.replacing(self.data, -self.example.arrays[self.data]))
        for probe in probes:
            with suppress(Failure):
                first, *others = [_Runner(self, probe, weights, 0, False).run() for _ in range(4)]
                if not all(same(first, other) for other in others):
                    return True
        return False


def signature_of(opened: Opened) -> inspect.Signature:
    try:
        return opened.signature or read_signature(opened.forward)
    except (TypeError, ValueError):  # a built-in
        return inspect.signature(lambda *args, **kwargs: None)


def argument_names(signature: inspect.Signature, count: int) -> list[str]:
    named = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*named, *(f"x{place or ''}" for place in range(len(named), count))][:count]


def filled(template: Any, tensors: Sequence[Any]) -> Any:
    """The arguments with tensors in their places, and in new containers."""
    if isinstance(template, SlotRef):
        return tensors[template.slot]
    if type(template) is dict:
        return {key: filled(value, tensors) for key, value in template.items()}
    if isinstance(template, tuple) and hasattr(template, "_fields"):
        return type(template)(*[filled(value, tensors) for value in template])
    if type(template) in (tuple, list):
        return type(template)([filled(value, tensors) for value in template])
    # `torch.compile` traces this, and in torch 2.9 it cannot take a union of types.
    if template is None or isinstance(template, (int, float, str)):
        return template
    return nested.mapped(template, SlotRef, lambda _, one: tensors[one.slot])


class _Runner:
    """One call of a subject, which notes whatever it overwrites."""

    def __init__(self, subject: Subject, probe: Probe, dy: Dy | None, seed: int, seeds_framework: bool):
        self.subject, self.adapter, self.probe, self.dy = subject, subject.adapter, probe, dy
        self.seed, self.seeds_framework = seed, seeds_framework
        self.result = ProbeRun()
        self.results: Sequence[Any] = []
        # What backward must leave alone: its name, the tensor, and its values.
        self.watched: list[tuple[str, Any, Array]] = []

    def _seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        if self.seeds_framework:
            self.adapter.seed(seed)

    def run(self) -> ProbeRun:
        self._seed(self.seed)
        subject, run = self.subject, self.result
        wanted = [slot for slot in subject.wanted if slot not in self.probe.frozen]
        try:
            with Undo() as undo:
                tensors = subject.tensors(self.probe, undo)
                job = Job(self._forward, tensors, wanted, self._upstream, run.seen, subject.layers)
                has_backward = self.dy is not None and bool(wanted)
                gradients = self.adapter.run(
                    job._replace(has_backward=has_backward, records=self.probe.records)
                )
                if run.dy is None:
                    self._read(self.results)
                for slot, gradient in zip(wanted, gradients, strict=False):
                    if gradient is not None:
                        run.gradients[slot] = self._fitted(self.adapter.array(gradient), slot)
                for what, tensor, before in self.watched:
                    run.seen.compare(what, before, self.adapter.array(tensor), subject.opened.rule)
        except Exception as error:
            raise Failure(error, run) from error
        return run

    def _forward(self, tensors: Sequence[Any]) -> list[Any]:
        subject = self.subject
        if subject.gradient_of is not None:
            job = Job(subject.call, tensors, [subject.gradient_of], self._ones, Seen(), subject.layers)
            self.results = [self.adapter.gradient(job)]
            return list(self.results)
        between = self.probe.between
        self.results = subject.call(tensors) if between is None else self._with_second_call(tensors, between)
        if self.dy is not None and self.adapter.is_mutable:
            for position, slot in enumerate(subject.slots):
                if not slot.is_state:
                    self._watch_input(position, tensors[position])
        return self.results

    def _with_second_call(self, tensors: Sequence[Any], between: Between) -> list[Any]:
        subject, others = self.subject, list(tensors)
        for position, slot in enumerate(subject.slots):
            if slot.is_float and not slot.is_state:
                factor, shift = between[:2] if position == subject.data else (1.25, 0.0)
                others[position] = tensors[position] * factor + shift
        results = subject.call(tensors)
        if between.factor:
            second = subject.call(others, 1.25)
            if between.is_used:
                results[0] = results[0] + 0 * second[0]
        # Noise that backward draws must not depend on what has come between.
        self._seed(self.seed + 1)
        return results

    def _watch_input(self, slot: int, tensor: Any) -> None:
        name, opened = self.subject.slots[slot].name, self.subject.opened
        after = self.adapter.array(tensor)
        if not self.adapter.declares_overwrite(opened, tensor, self.results):
            self.result.seen.compare(name, self.subject.exact(self.probe, slot), after, opened.forward)
        self.watched.append((name, tensor, after))

    def _read(self, results: Sequence[Any]) -> list[Array]:
        arrays = [self.adapter.array(result) for result in results]
        run = self.result
        run.values = np.concatenate([array.real.astype(np.float64).ravel() for array in arrays])
        run.shapes = [array.shape for array in arrays]
        run.dtypes = [self.adapter.dtype_of(result) for result in results]
        return arrays

    def _ones(self, results: Sequence[Any]) -> list[Any]:
        """The dy for a gradient that serves as the value. With all ones, a softmax's would be zero."""
        shapes = [tuple(result.shape) for result in results]
        fill = np.ones if self.probe.wide else weights
        return [
            self.adapter.tensor(fill(math.prod(shape)).reshape(shape), self.adapter.dtype_of(result), result)
            for result, shape in zip(results, shapes, strict=True)
        ]

    def _upstream(self, results: Sequence[Any]) -> list[Any]:
        arrays, run, adapter = self._read(results), self.result, self.adapter
        size = run.values.size
        flat = np.broadcast_to(np.asarray(self.dy(size) if callable(self.dy) else self.dy), size)
        parts = np.split(flat, np.cumsum([array.size for array in arrays])[:-1])
        dys = []
        for result, array, dtype, part in zip(results, arrays, run.dtypes, parts, strict=True):
            dy = None
            if has_gradient(dtype):
                dy = (
                    adapter.expanded(self.dy, result)
                    if isinstance(self.dy, float)
                    else adapter.tensor(part.reshape(array.shape), dtype, result)
                )
                dy = adapter.scattered(dy) if self.probe.scattered == "dy" else dy
                if adapter.is_mutable:
                    self.watched += [("dy", dy, adapter.array(dy)), ("result", result, array)]
            dys.append(dy)
        run.dy = flat
        return dys

    def _fitted(self, gradient: Array, slot: int) -> Array:
        """The gradient in the shape of its input, which some frameworks do not give it."""
        gradient, shape = gradient.astype(np.float64), self.probe.arrays[slot].shape
        if gradient.size == math.prod(shape):
            return gradient.reshape(shape)
        lead = gradient.ndim - len(shape)
        if lead < 0 or any(n not in (1, got) for n, got in zip(shape, gradient.shape[lead:], strict=True)):
            name = self.subject.slots[slot].name
            raise ValueError(f"the gradient of `{name}` has shape {gradient.shape}, and `{name}` has {shape}")
        if not self.result.seen.unreduced:
            self.result.seen.unreduced.append((self.subject.opened.rule, gradient.shape, shape))
        axes = (*range(lead), *(lead + axis for axis, size in enumerate(shape) if size == 1))
        return np.asarray(gradient.sum(axes)).reshape(shape)
