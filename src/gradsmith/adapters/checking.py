"""What `gs.check` needs from a framework. Each folder's `checking.py` has a subclass named `Adapter`."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradsmith.errors import GradsmithError

Array = NDArray[Any]
Function = Callable[..., Any]
# The subject's tensors -> its results.
Forward = Callable[[Sequence[Any]], list[Any]]
# The results -> an upstream gradient for each, or None for one that is not a float.
Upstream = Callable[[Sequence[Any]], list[Any]]
# Calls a forward under vmap or a compiler, given its arguments and which of them are differentiated.
Transform = Callable[[Forward, Sequence[Any], Sequence[bool]], object]


class Opened(NamedTuple):
    """A subject as something to call."""

    call: Function
    # The user's own code for the value, and for the gradient if the subject is itself a rule.
    forward: Function
    rule: Function | None = None
    # Where `forward` takes other parameters than `call`.
    signature: inspect.Signature | None = None


class Held(NamedTuple):
    """A parameter or buffer of a layer."""

    name: str
    tensor: Any
    is_learned: bool


class Entry(NamedTuple):
    """A call, inside the subject, of an op that has a rule. `fault` is a code if it is called wrongly."""

    op: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    fault: str | None = None


class Overwrite(NamedTuple):
    what: str  # "dy", "saved", "result", or the name of an input
    before: Array
    after: Array
    culprit: Function | None


@dataclass
class Seen:
    """What the rules did during one backward pass."""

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
    """Raised where the framework itself would be silent or obscure."""

    def __init__(self, got: int, expected: int):
        super().__init__(f"it returns {got} gradient(s) for {expected} input(s)")


class Adapter:
    dtypes: ClassVar[tuple[str, ...]] = ("float32", "float64", "float16", "bfloat16")
    # A part of one of the framework's error messages -> the code of the fault that it stands for.
    symptoms: ClassVar[Mapping[str, str]] = {}
    # Whether users' code can overwrite a tensor.
    is_mutable = True
    # Where seeding is slow, or cannot be undone, it is kept for a subject that proves random.
    always_seeds = True

    def is_tensor(self, value: object) -> bool:
        raise NotImplementedError

    def dtype(self, tensor: Any) -> str:
        return str(np.dtype(tensor.dtype).name)

    def array(self, tensor: Any) -> Array:
        """A copy, in any NumPy dtype that holds the values."""
        return np.array(tensor)

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        """A new tensor. It can stand in for `like`, which is an example, a result or a layer's state."""
        raise NotImplementedError

    def expanded(self, value: float, like: Any) -> Any:
        """One value in the shape of `like`, with stride 0 if the framework has strides."""
        return self.tensor(np.full(tuple(like.shape), value), self.dtype(like), like)

    def requires_grad(self, tensor: Any) -> bool:
        return False

    def open(self, subject: Any) -> Opened:
        return Opened(subject, subject)

    def layers(self, value: object) -> list[Any]:
        """`value` and the layers inside it, if it is a layer."""
        return []

    def state(self, layer: Any) -> list[Held]:
        """The parameters and buffers of a layer and of those inside it."""
        return []

    def holding(self, layers: Sequence[Any], stand_ins: Mapping[int, Any]) -> AbstractContextManager[object]:
        """The layers use `stand_ins`, by the id of what each replaces, and afterwards are as they were."""
        return nullcontext()

    def session(self) -> AbstractContextManager[object]:
        """Sets the modes that checking needs, and afterwards restores them and the generator."""
        return nullcontext()

    def seed(self, seed: int) -> None:
        """Seeds the framework's own generator."""

    def run(
        self,
        forward: Forward,
        tensors: Sequence[Any],
        wanted: Sequence[int],
        upstream: Upstream | None,
        seen: Seen,
    ) -> Sequence[Any]:
        """Calls `forward` as training would. With `upstream`, gives a gradient or None for each wanted."""
        raise NotImplementedError

    def gradient(self, forward: Forward, tensors: Sequence[Any], position: int, upstream: Upstream) -> Any:
        """From inside `run`, a gradient that can be differentiated again. Raises if that is refused."""
        raise NotImplementedError

    def declares_overwrite(self, opened: Opened, tensor: Any, results: Sequence[Any]) -> bool:
        return False

    def entry(self, frame: FrameType) -> Entry | None:
        """What a frame that has just begun means, if it is the forward of an op that has a rule."""
        return None

    def idle_rules(self, layers: Sequence[Any]) -> list[Function]:
        """Methods of these layers that look like rules, and that the framework never calls."""
        return []

    def transforms(self) -> Mapping[str, Transform]:
        return {}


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
    signature = inspect.signature(function)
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


def methods_named_backward(layers: Iterable[Any]) -> list[Function]:
    """A training framework's hook `backward(loss)` is no rule."""
    methods = [getattr(type(layer), "backward", None) for layer in layers]
    return [one for one in methods if inspect.isfunction(one) and "loss" not in without(one, 0).parameters]


@contextmanager
def borrowed(layers: Sequence[Any], own: frozenset[str], stand_ins: Mapping[int, Any]) -> Iterator[None]:
    """Gives each layer copies of its attributes, but for the framework's `own`, and then its old ones back.

    So a counter, a cache or a membrane potential is the same at the start of every call.
    """
    kept = [dict(vars(layer)) for layer in layers]
    memo = {**stand_ins, **{id(layer): layer for layer in layers}}
    try:
        for layer, attributes in zip(layers, kept, strict=True):
            for name in attributes.keys() - own:
                vars(layer)[name] = _copied(attributes[name], memo)
        yield
    finally:
        for layer, attributes in zip(layers, kept, strict=True):
            vars(layer).clear()
            vars(layer).update(attributes)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    if value is None or isinstance(value, int | float | str) or callable(value):
        return value
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # a lock, a file, a tensor with a history
        memo.pop(id(value), None)
        return copy.copy(value) if type(value) in (list, dict, set) else value
