"""`gs.record`: one forward and backward pass of a model, kept call by call."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from gradsmith.adapters import RECORDER, Recorder, Tensors
from gradsmith.adapters.models import Array, NoiseKind, Roots
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.tools import progress
from gradsmith.tools.model import nested
from gradsmith.tools.model.tree import tree_of
from gradsmith.tools.record.content import Arrays, Content, Draw, RecordedCall, RecordedModule, Weight
from gradsmith.tools.record.harness import Harness, Loan, Sandbox
from gradsmith.tools.record.noise import Fresh
from gradsmith.tools.record.storage import DTYPES, Recording
from gradsmith.tools.record.trial import Conditions, Reading, Trial
from gradsmith.tools.record.values import Opaque, Stored, neutral, plain_settings
from gradsmith.tools.record.verdict import are_identical, judged

# A call with more results than this keeps only the sum of their gradients.
_MOST_RESULTS = 8


def record(model: Any, *args: Any, kwargs: Mapping[str, Any] | None = None, seed: int = 0) -> Recording:
    """Records `model(*args, **kwargs)` for `gs.diff`, and leaves the model as it was.

    `seed` fixes the upstream gradient and the model's own noise.
    """
    tree = tree_of(model, "`gs.record`", RECORDER)
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(type(key) is str for key in kwargs)):
        raise GradsmithError(f"`kwargs` is a `{type(kwargs).__name__}`.\nPass a dict of keyword arguments.")
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise GradsmithError(f"`seed` is {seed!r}.\nPass a whole number, from 0.")
    sandbox, arrays, arguments = Sandbox(tree), Arrays(), nested.arguments(args, kwargs or {})
    with Undo() as undo:
        sandbox.open(undo)
        harness = _harness(sandbox, arrays)
        passes = partial(_RecordingPass, tree.adapter, harness, arrays, arguments, int(seed))
        calls = harness.content.calls = _faithful(passes).calls
        harness.ends = harness.content.ends()
        for index in progress.shown(harness.content.in_order_of_return(), "gs.record, calls"):
            calls[index].skipped = calls[index].skipped or _replay(tree.adapter, harness, index, arrays)
    return Recording(harness.content)


def _harness(sandbox: Sandbox, arrays: Arrays) -> Harness:
    """The model as a port of itself."""
    tree, adapter = sandbox.tree, sandbox.adapter
    modules = {
        name: RecordedModule(
            [], type(one).__name__, adapter.is_training(one), plain_settings(adapter.settings_of(one))
        )
        for name, one in tree.modules.items()
    }
    for name, first in tree.first_names.items():
        modules[first].names.append(name)
    loans = []
    for names, member in tree.members():
        value = _store(adapter, arrays, member.tensor)
        if not isinstance(value, Stored):
            raise GradsmithError(
                f"`{names[0]}` is a {value.kind}, which a recording cannot hold.\n"
                f"Record a model whose weights are real numbers, and are in memory."
            )
        loans.append(
            Loan(
                Weight(names, member.trainable, value, member.persistent),
                member,
                adapter.shape_of(member.tensor),
            )
        )
    content = Content(
        tree.framework, [*modules.values()], [loan.weight for loan in loans], [], arrays.__getitem__
    )
    return Harness(sandbox, content, tree.modules, loans)


def _store(adapter: Tensors, arrays: Arrays, tensor: Any) -> Stored | Opaque:
    values, dtype = adapter.to_numpy(tensor), adapter.dtype_of(tensor)
    if values is None or dtype not in DTYPES:
        return Opaque("tensor without values" if values is None else f"{dtype} tensor")
    return Stored(arrays.add(values), dtype)


def _faithful(passes: Callable[..., "_RecordingPass"]) -> "_RecordingPass":
    """A recorded pass that gives the model's own result, although each call works on copies."""
    recorded, plain = passes().run(), passes().run(plain=True)
    if recorded.agrees_with(plain) or not plain.agrees_with(passes().run(plain=True)):
        return recorded
    # The caller counts on what a child does to its arguments, so such children get the originals.
    recorded = passes(recorded.mutators).run()
    if not recorded.agrees_with(plain):
        raise GradsmithError(
            "The model gives another result when its modules work on copies of their arguments and results.\n"
            "Look for an in-place change to a tensor that a module has returned as a view, and avoid it."
        )
    return recorded


def _replay(adapter: Recorder, harness: Harness, index: int, arrays: Arrays) -> str | None:
    """Takes what the call's own code does to the weights, or says why the reference cannot repeat it."""
    call = harness.content.calls[index]
    module = harness.modules[call.name]

    def run(**conditions: Any) -> Trial:
        return Trial(harness, index, module, Conditions(**conditions)).run(compare_weights=False)

    state = adapter.random_state()
    try:
        trial = run()
        if trial.template is not None:
            harness.templates[index] = trial.template
        call.random = not trial.noise.is_paired or (not trial.noise.count and adapter.random_state() != state)
        if not call.random and (
            trial.misfits
            or any(one.wrong for one in judged(trial.readings, lambda nudge: run(nudge=nudge).readings))
        ):
            call.random = not are_identical(trial.readings, run().readings)
            if not call.random:
                return "it depends on state besides its arguments and weights"
        results = [path for path, stored in nested.leaves(call.result, Stored).items() if stored.grad]
        paths = {id(stored): path for path, stored in nested.leaves(call.arguments, Stored).items()}
        for result in results if 1 < len(results) <= _MOST_RESULTS and not call.random else ():
            gradients = (one for one in run(only=result).readings if one.kind == "input-grad")
            call.result_grads[result] = {
                paths[id(one.stored)]: arrays.add(one.actual) for one in gradients if one.actual.any()
            }
    except Exception as error:
        return f"it fails when it is run alone ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    shapes = {loan.weight.names[0]: loan.shape for loan in harness.loans_within(module)}
    direct = {loan.weight.names[0] for loan in harness.loans_of(module)}
    for name, gradient in trial.weight_grads.items():
        if name in direct or gradient.any():
            call.weight_grads[name] = arrays.add(gradient.reshape(shapes[name]))
    call.updates = {name: arrays.add(values) for name, values in trial.updates.items()}
    return None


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
        # The modules that have changed their arguments.
        self.mutators: set[str] = set()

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
        if self._has_changed(call.arguments, arguments):
            self.mutators.add(call.name)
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
        return neutral(value, self._adapter.tensor_type, partial(_store, self._adapter, self._arrays))

    def _has_changed(self, recorded: Any, arguments: Any) -> bool:
        before, after = nested.leaves(recorded, Stored), nested.leaves(arguments, self._adapter.tensor_type)
        return before.keys() != after.keys() or not all(
            np.array_equal(self._arrays[stored.key], self._adapter.array(after[path]), equal_nan=True)
            for path, stored in before.items()
        )

    def _tapped(self, value: Any, recorded: Any, everything: bool) -> Any:
        """With a copy for each differentiable tensor, whose gradient is that of this use alone."""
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
    """Half of each sign, since a rule may read the sign, and none near zero."""
    size = int(np.prod(shape))
    signs = noise.permutation(1 - 2 * (np.arange(size) % 2))
    return np.asarray(signs * noise.uniform(0.5, 1.5, size), np.float32).reshape(shape)
