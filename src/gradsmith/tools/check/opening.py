"""The code that makes a `Subject` of what the user gave: its framework, its tensors and its layers."""

import functools
import inspect
import io
import random
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters import CHECKER, Checker
from gradsmith.adapters.checking import Opened
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.language import kinds
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime.op import Op
from gradsmith.tools.check import guessing
from gradsmith.tools.check.clock import Clock
from gradsmith.tools.check.runs import Failure, weights
from gradsmith.tools.check.subject import SlotRef, Subject, TensorSlot, argument_names, signature_of
from gradsmith.tools.model import nested
from gradsmith.tools.model.tree import Tree

# The frameworks that users' code may be written for. NumPy has no tape, and runs only gradsmith's ops.
_FRAMEWORKS = [name for name in CHECKER.frameworks() if name != "numpy"]
# How many calls deep a plain function is searched for its framework and its layers.
_DEPTH = 3


class Reference(NamedTuple):
    """The op that a subject is compared with."""

    subject: Subject
    # For each of its slots, the slot of the other subject that it reads, or None for its own state.
    sources: tuple[int | None, ...]


class Bench(Undo):
    """The context in which subjects are opened, and run quietly. It restores every generator and mode."""

    def __init__(self, tool: str):
        super().__init__()
        self._tool = tool
        self._adapters: dict[str, Checker] = {}
        self.clock = Clock()

    def __enter__(self) -> "Bench":
        self.callback(self.clock.progress.close)
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        self.enter_context(np.errstate(all="ignore"))
        self.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # A stray `print` would run hundreds of times.
        self.enter_context(redirect_stdout(io.StringIO()))
        return self

    def open(self, given: object, examples: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Subject:
        self._check_callable(given, "its subject")
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise GradsmithError(
                f"`kwargs` is a `{type(kwargs).__name__}`.\nPass a dict of names and values."
            )
        kwargs = dict(kwargs or {})
        attempts = []
        for framework in self._frameworks(given, [*examples, *kwargs.values()]):
            opened = self._opened(given, framework)
            build = functools.partial(self._subject, given, framework, opened)
            if examples:
                attempts.append(guessing.tried(build(examples, kwargs)))
                # Only now, since a decorator may take other arguments than its signature says.
                if attempts[-1].failure is not None:
                    _check_arguments(given, signature_of(opened), examples, kwargs)
            else:
                attempts.append(guessing.guess(signature_of(opened), kwargs, build))
            if attempts[-1].failure is None:
                return attempts[-1].subject
        furthest = max(attempts, key=guessing.merit)
        if not examples:
            guessing.blame_the_guess(furthest)
        return furthest.subject

    def open_as_called(self, framework: str, given: object, args: Sequence[Any], kwargs: Any) -> Subject:
        """The subject for an op with arguments that it is known to take, so that no trial is needed."""
        return self._subject(given, framework, self._opened(given, framework), args, kwargs)

    def open_beside(self, subject: Subject, given: object) -> Reference:
        """`given` as a reference for the subject. A further argument of it gets the state of that name."""
        self._check_callable(given, "`against`")
        known = ["numpy"] if isinstance(given, Op) else _frameworks_used_by(given)
        failures = []
        for framework in dict.fromkeys([*known, *({subject.framework} - {"numpy"} or _imported())]):
            reference = self._beside(subject, given, framework)
            try:
                reference.subject.run(reference.subject.example, weights)
            except Failure as failure:
                failures.append(failure.summary)
            else:
                return reference
        cause = failures[0] if failures else "its framework is not known"
        raise GradsmithError(
            f"`against` fails on the arguments of `{subject.name}`: {cause}\n"
            f"Wrap `{name_of(given)}` in a function that takes the same arguments, or check it first."
        )

    def _beside(self, subject: Subject, given: object, framework: str) -> Reference:
        adapter, opened = self.adapter(framework), self._opened(given, framework)
        state = {slot.name.replace(".", "_"): i for i, slot in enumerate(subject.slots) if slot.is_state}
        further = list(signature_of(opened).parameters)[len(subject.args) :]
        sources = list(range(subject.passed))
        kwargs = dict(subject.kwargs)
        for name in further:
            if name in state and name not in kwargs:
                kwargs[name] = SlotRef(len(sources))
                sources.append(state[name])
        slots = [subject.slots[source]._replace(is_state=False) for source in sources]
        if framework != subject.framework:
            slots = [slot._replace(like=None) for slot in slots]
        layers, its_state = _state(framework, adapter, [opened.call])
        every = (*slots, *its_state)
        other = Subject(
            name_of(given), framework, adapter, opened, subject.args, kwargs, every, layers, self.clock
        )
        if any(slot.is_float and slot.dtype not in adapter.dtypes for slot in slots):
            narrowed = [slot._replace(dtype="float32") if slot.is_float else slot for slot in other.slots]
            other = replace(other, slots=tuple(narrowed))
        return Reference(other, (*sources, *[None] * len(its_state)))

    def _check_callable(self, given: object, role: str) -> None:
        if not callable(given):
            raise GradsmithError(
                f"{self._tool} got a `{type(given).__name__}` as {role}, which cannot be called.\n"
                f"Pass a Function class, a layer, a function or a gradsmith op."
            )

    def _frameworks(self, given: object, values: Sequence[Any]) -> list[str]:
        """The frameworks to try, in order."""
        of_tensors = {_framework_of(one) for one in _leaves(values) if hasattr(one, "shape")} - {None}
        of_subject = None if _is_function(given) else _framework_of(given)
        if len(named := sorted(filter(None, {*of_tensors, of_subject}))) > 1:
            raise GradsmithError(
                f"`{name_of(given)}` and its examples mix {' and '.join(named)}.\n"
                f"Give examples of its own framework, or NumPy arrays."
            )
        found = named or (["numpy"] if isinstance(given, Op) else _frameworks_used_by(given) or _imported())
        if not found:
            raise GradsmithError(
                f"{self._tool} cannot tell which framework `{name_of(given)}` is written for.\n"
                f"Pass example tensors, or import the framework at the top of its file."
            )
        return found

    def adapter(self, framework: str) -> Checker:
        if framework not in self._adapters:
            self._adapters[framework] = CHECKER.of(framework)
            self._adapters[framework].keep_generator(self)
            self._adapters[framework].set_modes(self)
        return self._adapters[framework]

    def _opened(self, given: object, framework: str) -> Opened:
        adapter = self.adapter(framework)
        if isinstance(given, type):
            # A layer that is built here starts from the same weights each time.
            np.random.seed(0)
            if adapter.always_seeds:
                adapter.seed(0)
        opened = adapter.open(given)
        if isinstance(given, Op):
            definition = given._definition
            return opened._replace(forward=definition.function, rule=definition.step.rule, op=given)
        return opened

    def _subject(
        self, given: object, framework: str, opened: Opened, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Subject:
        adapter, name = self.adapter(framework), name_of(given)
        slots: list[TensorSlot] = []
        names = argument_names(signature_of(opened), len(args))
        placed = tuple(_placed(one, label, adapter, slots) for one, label in zip(args, names, strict=True))
        by_name = {label: _placed(value, label, adapter, slots) for label, value in kwargs.items()}
        if not any(slot.wanted for slot in slots):
            slots = [slot._replace(wanted=slot.is_float) for slot in slots]
        layers, state = _state(framework, adapter, [opened.call, *_leaves([placed, by_name])])
        # An argument may also be a layer's parameter, and must then stay one tensor.
        unpassed = {id(slot.like): slot for slot in state}
        slots = [unpassed.pop(id(slot.like), slot) for slot in slots]
        state = list(unpassed.values())
        if not any(slot.wanted for slot in (*slots, *state)):
            raise GradsmithError(
                f"`{name}` is given no float tensor, so it has no gradient to look at.\n"
                f"Pass a float tensor as an example for each input."
            )
        return Subject(
            name, framework, adapter, opened, placed, by_name, (*slots, *state), layers, self.clock
        )


def name_of(given: Any) -> str:
    if isinstance(given, functools.partial):
        return name_of(given.func)
    if inspect.ismethod(given) and given.__name__ in ("apply", "forward", "construct", "__call__"):
        return name_of(given.__self__)
    # A custom operator of torch's has only the second.
    name = getattr(given, "__name__", None) or getattr(given, "_qualname", None)
    return name if isinstance(name, str) else type(given).__name__


def _check_arguments(given: object, signature: inspect.Signature, args: Sequence[Any], kwargs: Any) -> None:
    try:
        if isinstance(given, Op):
            given._definition.signature.bind(args, {name: kwargs[name] for name in kwargs.keys() - {"key"}})
        else:
            signature.bind(*args, **kwargs)
    except TypeError as error:
        raise GradsmithError(
            f"The examples do not fit `{name_of(given)}({', '.join(signature.parameters)})`: {error}.\n"
            f"Pass one example for each positional argument, and the others in `kwargs`."
        ) from None


def _placed(value: Any, name: str, adapter: Checker, slots: list[TensorSlot]) -> Any:
    """`value` with a `SlotRef` for each tensor in it, whose slots are added to `slots`."""
    if type(value) is dict:
        return {key: _placed(item, f"{name}[{key!r}]", adapter, slots) for key, item in value.items()}
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        items = [_placed(item, f"{name}[{i}]", adapter, slots) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if nested.items_of(value) is not None:
        # A dataclass, or a mapping of another kind.
        return nested.mapped(
            value,
            (np.ndarray, *(types if isinstance(types := adapter.tensor_type, tuple) else [types])),
            lambda path, leaf: _placed(leaf, f"{name}.{path}", adapter, slots),
        )
    if isinstance(value, np.ndarray):
        is_too_wide = value.dtype == np.float64 and "float64" not in adapter.dtypes
        slots.append(_slot(name, "float32" if is_too_wide else value.dtype.name, value, False))
    elif adapter.is_tensor(value):
        if (values := adapter.to_numpy(value)) is None:
            raise GradsmithError(
                f"`{name}` has no values that can be read, as on the meta device or under `vmap`.\n"
                f"Pass an ordinary tensor."
            )
        slot = _slot(name, adapter.dtype_of(value), values, adapter.requires_grad(value))
        slots.append(slot._replace(like=value))
    else:
        return value
    return SlotRef(len(slots) - 1)


def _slot(name: str, dtype: str, array: Any, wanted: bool) -> TensorSlot:
    if "complex" in dtype:
        raise GradsmithError(f"`{name}` is complex, and only real ops can be probed.\nPass real tensors.")
    is_float = dtype in FLOAT_DTYPES
    return TensorSlot(name, dtype, np.array(array, np.float64 if is_float else None), wanted and is_float)


def _state(
    framework: str, adapter: Checker, values: Sequence[Any]
) -> tuple[tuple[Any, ...], list[TensorSlot]]:
    """The layers that these values are or refer to, and their parameters and buffers."""
    roots = [one for value in values for one in _reachable(value) if adapter.is_module(one)]
    trees = [Tree(root, framework, adapter) for root in roots]
    layers = {id(layer): layer for tree in trees for layer in tree.modules.values()}
    slots: dict[int, TensorSlot] = {}
    for tree in trees:
        for (name, *_), member in sorted(tree.members(), key=lambda pair: not pair[1].is_parameter):
            tensor = adapter.data_of(member, f"`{name}` of `{type(tree.model).__name__}`")
            if tensor is not None and id(tensor) not in slots:
                is_taken = any(slot.name == name for slot in slots.values())
                label = f"{name}_{len(slots)}" if is_taken else name
                is_learned = member.trainable if member.is_parameter else adapter.requires_grad(tensor)
                slot = _slot(label, adapter.dtype_of(tensor), adapter.array(tensor), is_learned)
                slots[id(tensor)] = slot._replace(like=tensor, is_state=True)
    return tuple(layers.values()), list(slots.values())


def _leaves(value: Any, depth: int = 8) -> Iterator[Any]:
    """A value and all that it contains, to a depth that ends any cycle."""
    yield value
    for _, item in (nested.items_of(value) or ()) if depth else ():
        yield from _leaves(item, depth - 1)


def _reachable(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """`value`, and what its code refers to, short of a framework's own code."""
    yield value
    inside: list[Any] = []
    if isinstance(value, functools.partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        inside = [value.__self__, value.__func__]
    elif inspect.isfunction(value):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                inside.append(cell.cell_contents)
        if _framework_of(value) is None:
            names = value.__code__.co_names
            inside += [*(value.__defaults__ or ()), *(value.__globals__.get(name) for name in names)]
    elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        inside = [value.__wrapped__]
    for one in inside if depth else ():
        yield from _reachable(one, depth - 1)


def _is_function(value: Any) -> bool:
    return inspect.isfunction(value) or inspect.isbuiltin(value) or inspect.ismethod(value)


def _framework_of(value: Any) -> str | None:
    if inspect.ismodule(value) or _is_function(value):
        module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        name = kinds.FRAMEWORKS.get(str(module).partition(".")[0])
    else:
        name = kinds.framework_of(value if isinstance(value, type) else type(value))
    return name if name in _FRAMEWORKS else None


def _frameworks_used_by(given: object) -> list[str]:
    """The frameworks that its code names, or else those that its module imports."""
    module = sys.modules.get(getattr(given, "__module__", None) or "")
    for values in (_reachable(given), list(getattr(module, "__dict__", {}).values())):
        if found := list(dict.fromkeys(filter(None, map(_framework_of, values)))):
            return found
    return []


def _imported() -> list[str]:
    return [name for name in _FRAMEWORKS if name in sys.modules]
