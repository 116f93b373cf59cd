"""The pass that `gs.record` captures: each call's arguments, results, gradients and noise."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from gradsmith.adapters import Recorder, Tensors
from gradsmith.adapters.models import Array, NoiseKind, Roots
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.tools.model import nested
from gradsmith.tools.record.content import Arrays, Draw, RecordedCall
from gradsmith.tools.record.harness import Harness
from gradsmith.tools.record.noise import Fresh
from gradsmith.tools.record.readings import Reading
from gradsmith.tools.record.storage import DTYPES
from gradsmith.tools.record.values import Opaque, Stored, neutral
from gradsmith.tools.record.verdict import judged


def captured(
    adapter: Recorder, harness: Harness, arrays: Arrays, arguments: Any, seed: int
) -> list[RecordedCall]:
    """The calls of a pass that gives the model's own result, although each call works on copies."""
    passes = partial(_RecordingPass, adapter, harness, arrays, arguments, seed)
    recorded, plain = passes().run(), passes().run(plain=True)
    if recorded.agrees_with(plain) or not plain.agrees_with(passes().run(plain=True)):
        return recorded.calls
    # The caller counts on what a child does to its arguments, so such children get the originals.
    recorded = passes({call.name for call in recorded.calls if call.overwrites}).run()
    if not recorded.agrees_with(plain):
        raise GradsmithError(
            "The model gives another result when its modules work on copies of their arguments and results.\n"
            "Look for an in-place change to a tensor that a module has returned as a view, and avoid it."
        )
    return recorded.calls


def store(adapter: Tensors, arrays: Arrays, tensor: Any) -> Stored | Opaque:
    values, dtype = adapter.to_numpy(tensor), adapter.dtype_of(tensor)
    if values is None or dtype not in DTYPES:
        return Opaque("tensor without values" if values is None else f"{dtype} tensor")
    return Stored(arrays.add(values), dtype)


class _RecordingPass:
    """One forward and backward of the whole model. Modules in `untouched` get their arguments uncopied."""

    def __init__(
        self,
        adapter: Recorder,
        harness: Harness,
        arrays: Arrays,
        arguments: Any,
        seed: int,
        untouched: Collection[str] = (),
    ):
        self._harness, self._arrays, self._arguments = harness, arrays, arguments
        self._seed, self._untouched = seed, untouched
        self._adapter, self._tree = adapter, harness.sandbox.tree
        self._names = {id(module): name for name, module in self._tree.modules.items()}
        self._tape = adapter.tape(self._tree.model, True)
        self._open: list[int] = []
        self._drawn = 0
        self.calls: list[RecordedCall] = []
        self.results: list[Reading] = []

    def run(self, plain: bool = False) -> "_RecordingPass":
        sandbox = self._harness.sandbox
        sandbox.handler = None if plain else self._handle
        self._adapter.seed(self._seed)
        with Undo() as undo:
            undo.preserve(self._tree.modules.values())
            self._adapter.replace_noise(Fresh(self._seed, self._keep), undo)
            self._tape.run(partial(self._forward, plain), [])
        sandbox.handler = None
        self._harness.prepare()
        return self

    def agrees_with(self, other: "_RecordingPass") -> bool:
        if [one.actual.shape for one in self.results] != [one.actual.shape for one in other.results]:
            return False
        readings = [a._replace(expected=b.actual) for a, b in zip(self.results, other.results, strict=True)]
        return not any(verdict.wrong for verdict in judged(readings, lambda nudge: []))

    def _forward(self, plain: bool) -> Roots:
        adapter, noise = self._adapter, np.random.default_rng(self._seed)
        args, kwargs = nested.split(
            nested.mapped(self._arguments, adapter.tensor_type, lambda _, one: adapter.snapshot(one))
        )
        tensors = nested.leaves(self._tree.model(*args, **kwargs), adapter.tensor_type)
        if not tensors:
            raise GradsmithError(
                "The model's result holds no tensor, so there is nothing to go backward from.\n"
                "Return tensors, alone or in tuples, lists, dicts or dataclasses."
            )
        for path, tensor in tensors.items():
            if adapter.dtype_of(tensor) in DTYPES:
                values = np.array(adapter.to_numpy(tensor))
                self.results.append(Reading("forward", path, values, values, (adapter.dtype_of(tensor),)))
        floats = [
            tensor for tensor in tensors.values() if adapter.dtype_of(tensor) in FLOAT_DTYPES and not plain
        ]
        return [(tensor, _upstream(noise, adapter.shape_of(tensor))) for tensor in floats]

    def _handle(
        self, module: Any, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        arguments = nested.arguments(args, kwargs)
        call = RecordedCall(
            self._names[id(module)], self._open[-1] if self._open else None, self._neutral(arguments)
        )
        # A checkpoint that runs a call again must find the same graph, but nothing is kept of that.
        is_repeat = self._adapter.backward_pass() is not None
        is_untouched = call.name in self._untouched and bool(self.calls)
        if not is_untouched:
            arguments = self._tapped(arguments, call.arguments, everything=not self.calls)
        self._open.append(len(self.calls))
        self.calls += [] if is_repeat else [call]
        try:
            args, kwargs = nested.split(arguments)
            result = real(*args, **kwargs)
        finally:
            self._open.pop()
        call.result = self._neutral(result)
        call.overwrites = self._harness.has_changed(call.arguments, arguments)
        for path, value in nested.leaves(call.arguments, Opaque).items():
            call.skipped = f"its argument `{path}` is a `{value.kind}`, which a recording cannot hold"
        if is_untouched:
            call.skipped = "its caller depends on what it does to its arguments"
        call.inline = bool(call.skipped or nested.leaves(call.result, Opaque))
        # A result that the module has detached gets a gradient too, to show a port that would pass it on.
        is_fed = any(stored.grad for stored in nested.leaves(call.arguments, Stored).values())
        return result if is_untouched else self._tapped(result, call.result, everything=is_fed)

    def _keep(self, kind: NoiseKind, values: Array) -> None:
        if self._open and self._adapter.backward_pass() is None:
            self.calls[self._open[-1]].draws.append(Draw(self._drawn, kind, self._arrays.add(values)))
            self._drawn += 1

    def _neutral(self, value: Any) -> Any:
        return neutral(value, self._adapter.tensor_type, partial(store, self._adapter, self._arrays))

    def _tapped(self, value: Any, recorded: Any, everything: bool) -> Any:
        """`value` with a copy of each differentiable tensor, whose gradient is that of this use alone."""
        places = nested.leaves(recorded, Stored)

        def tap(path: str, tensor: Any) -> Any:
            stored = places.get(path)
            if stored is None or stored.dtype not in FLOAT_DTYPES:
                return tensor
            if not everything and not self._adapter.needs_gradient(tensor):
                return tensor
            copy = self._tape.tap(
                tensor, lambda gradient: setattr(stored, "grad", self._arrays.add(gradient))
            )
            if copy is None:
                return tensor
            stored.grad = self._arrays.add(np.zeros_like(self._arrays[stored.key]))
            return copy

        return nested.mapped(value, self._adapter.tensor_type, tap)


def _upstream(noise: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """An upstream gradient with no element near zero. Half are negative, since a rule may read the sign."""
    size = int(np.prod(shape))
    signs = noise.permutation(1 - 2 * (np.arange(size) % 2))
    return np.asarray(signs * noise.uniform(0.5, 1.5, size), np.float32).reshape(shape)
