"""The protocols that a framework may implement for the tools, and the lookup that finds its implementations.

An adapter is a class that implements one of them, in a file of `frameworks/<name>/tools/`. Each is optional,
and a tool supports the frameworks that have its file: see the `AdapterKind`s at the end. Write one as

    @final
    class Watcher(models.Interceptor, adapters.Watcher): ...

with the protocol's name. `@final` makes mypy insist on every member that has no default here. `Tensors`,
`Models` and `Interceptor` are what several adapters have in common, so implement them once, in `models.py`.
With a `models.py`, also set `MODEL_NAME` in `tools/__init__.py`, which must not import the framework.
A method that takes an `Undo` changes something, and adds to it what puts that back.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import resources
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from gradsmith.adapters.checking import Forward, Function, Job, Opened, RuleCall, StandIns, Transform
from gradsmith.adapters.fusing import Attributes, Finish
from gradsmith.adapters.lifting import Branches, BranchTrace
from gradsmith.adapters.models import Around, Array, Member, NoiseSource, Roots, Types, Unreadable
from gradsmith.adapters.undo import Undo
from gradsmith.adapters.watching import Edge, Listener, Packed, ViewBase
from gradsmith.errors import GradsmithError
from gradsmith.language.kinds import FRAMEWORKS
from gradsmith.runtime import dispatch


class Tensors(Protocol):
    """Conversions between a framework's tensors and NumPy, and control of its random generator."""

    tensor_type: ClassVar[Types]

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        """A new tensor. It can stand in for `like`, which is an example, a result or a layer's state."""

    def to_numpy(self, tensor: Any) -> Array | None:
        """The values, maybe in the tensor's own memory, or None if it has none.

        Watching and recording need floats of under 32 bits widened to float32.
        """
        return np.asarray(tensor)

    def array(self, tensor: Any) -> Array:
        """A copy of the values, for a tensor that must have some."""
        if (values := self.to_numpy(tensor)) is None:
            raise Unreadable(f"the values of a {self.dtype_of(tensor)} tensor cannot be read")
        return values.copy()

    def snapshot(self, tensor: Any) -> Any:
        """A copy that is in no autograd graph."""
        return self.tensor(self.array(tensor), self.dtype_of(tensor))

    def dtype_of(self, tensor: Any) -> str:
        return str(np.dtype(tensor.dtype).name)

    def shape_of(self, tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.shape or ())

    def seed(self, seed: int) -> None:
        return None

    def keep_generator(self, undo: Undo) -> None:
        return None


class Models(Tensors, Protocol):
    """The reader of one module, of which `tools.model.tree` makes a model. By default nothing is a module."""

    def is_module(self, value: object) -> bool:
        return False

    def children(self, module: Any) -> Mapping[str, Any]:
        """A shared child appears under each of its names."""
        return {}

    def members(self, module: Any) -> Iterable[Member]:
        return ()

    def is_ready(self, tensor: Any) -> bool:
        """False for a member whose shape is unknown until the first call."""
        return True


class Interceptor(Models, Protocol):
    """Access to a running model's module calls, which `gs.watch`, `gs.record` and `gs.diff` all need."""

    def intercept(self, module: Any, around: Around, undo: Undo) -> None:
        """Sends calls through `around`. Unlike a hook it may skip one, and the module cannot notice it."""

    def require_visible(self, model: Any, tool: str) -> None:
        """Raises if the model's calls run outside Python."""
        return None

    def run_eagerly(self, undo: Undo) -> None:
        """Makes compiled code run as Python, where the framework has a switch for that."""
        return None

    def backward_pass(self) -> int | None:
        """The number of the backward pass that is running, if modules can be called during one."""
        return None

    def is_training(self, module: Any) -> bool:
        return bool(module.training)


class Checker(Models, Protocol):
    """The adapter for `gs.check`. It opens a subject, which is the op under test, and runs it both ways."""

    dtypes: ClassVar[tuple[str, ...]] = ("float32", "float64", "float16", "bfloat16")
    # A part of one of the framework's error messages -> the code of the fault that it stands for.
    symptoms: ClassVar[Mapping[str, str]] = {}
    # Whether users' code can overwrite a tensor.
    is_mutable: ClassVar[bool] = True
    # Where seeding is slow, or cannot be undone, it is kept for a subject that proves random.
    always_seeds: ClassVar[bool] = True
    # Whether a layer's state is assigned in place, keeps its dtype, and may be made by the first call.
    assigns_state: ClassVar[bool] = False
    # Whether any function may have other code for its value when it is differentiated.
    has_two_forwards: ClassVar[bool] = False
    # The advice for a forward method that is called directly, and for a rule that is never looked for.
    direct_call_fix: ClassVar[str] = "Call the object itself, as in `op(x)`."
    idle_rule_fix: ClassVar[str] = "Move it into an autograd Function."

    def run(self, job: Job) -> Sequence[Any]:
        """Calls forward as training would. After a backward, gives a gradient or None for each wanted."""

    def gradient(self, job: Job) -> Any:
        """From inside `run`, the one wanted gradient, to be differentiated again. It may raise instead."""
        return self.run(job)[0]

    def open(self, subject: Any) -> Opened:
        return Opened(subject, subject)

    def set_modes(self, undo: Undo) -> None:
        return None

    def is_tensor(self, value: object) -> bool:
        """Whether this is a tensor that can be probed."""
        return isinstance(value, self.tensor_type)

    def requires_grad(self, tensor: Any) -> bool:
        """Whether the user has marked an example or a buffer as wanting a gradient."""
        return False

    def needs_gradient(self, tensor: Any) -> bool:
        """Whether a gradient could flow back through a tensor of the running forward pass."""
        return self.requires_grad(tensor)

    def has_rule(self, value: object) -> bool:
        """Whether this is the class or the function of an op with a hand-written gradient."""
        return False

    def laid_out(self, tensor: Any, like: Any) -> Any:
        """The tensor with the strides of `like`, if that has the same shape."""
        return tensor

    def scattered(self, tensor: Any) -> Any:
        """The same values in another order in memory, or the tensor itself where users cannot tell."""
        return tensor

    def expanded(self, value: float, like: Any) -> Any:
        """One value in the shape of `like`, with stride 0 if the framework has strides."""
        return self.tensor(np.full(tuple(like.shape), value), self.dtype_of(like), like)

    def data_of(self, member: Member, label: str) -> Any:
        """The tensor that forward reads for a member, or None. `label` names the member in an error."""
        return member.tensor

    def substitute(self, layers: Sequence[Any], stand_ins: StandIns, undo: Undo) -> None:
        """Makes the layers use `stand_ins`. Whatever they then do to themselves is undone too."""
        return None

    def declares_overwrite(self, opened: Opened, tensor: Any, results: Sequence[Any]) -> bool:
        return False

    def rule_call(self, frame: FrameType) -> RuleCall | None:
        """The call that a new frame begins, if it is the forward of an op that has a rule."""
        return None

    def idle_rules(self, layers: Sequence[Any]) -> list[Function]:
        """Methods of these layers that look like rules, though the framework does not look for them."""
        methods = filter(inspect.isfunction, (getattr(type(layer), "backward", None) for layer in layers))
        # A training framework's hook `backward(loss)` is no rule.
        return [one for one in methods if "loss" not in inspect.signature(one).parameters]

    def transforms(self) -> Mapping[str, Transform]:
        """Other ways to use an op, by the words that follow "It fails"."""
        return {}


class Watcher(Interceptor, Protocol):
    """The adapter for `gs.watch`: hooks on modules, parameters and saved tensors, and the autograd graph.

    A node of that graph has `next_functions`, as in torch.
    """

    # Whether a parameter that backward does not reach gets zeros, rather than no call of its hook.
    zeros_for_unused: ClassVar[bool] = False

    def listen(self, modules: Mapping[str, Any], listener: Listener, undo: Undo) -> None: ...
    def grad_enabled(self) -> bool: ...
    def after_pass(self, callback: Callable[[], None]) -> None: ...

    def on_gradient(self, parameter: Any, callback: Callable[[Hashable, Any], None]) -> Any:
        """Calls back with the key of the parameter's edge and its gradient, until the result's `remove`."""

    def hook_node(self, node: Any, hook: Callable[..., None], *, before: bool) -> Any:
        """Calls `hook` before or after the node runs, with torch's arguments, until the result's `remove`."""
        return node.register_prehook(hook) if before else node.register_hook(hook)

    def saving(self, packed: Packed, module: Any, nested: bool) -> AbstractContextManager[object] | None:
        """Calls `packed` with whatever is kept for backward. None where that cannot be seen."""

    def compiled(self, module: Any) -> str | None:
        """What it means for the report that this module is compiled, if it is."""

    def scale_of(self, scaler: Any) -> float | None: ...
    def add(self, left: Any, right: Any) -> Any: ...
    def alias(self, tensor: Any) -> Any: ...
    def version_of(self, tensor: Any) -> int: ...

    def storage_of(self, tensor: Any) -> tuple[Hashable, int] | None:
        """Where a tensor's memory is, and its size in bytes."""

    def next_serial(self) -> int:
        """The number that the next node will get. Nodes are numbered in the order in which they are made."""

    def serial_of(self, node: Any) -> int: ...

    def key_of(self, node: Any, slot: int) -> Hashable:
        """A key that tells edges apart without keeping the graph alive."""

    def edge_of(self, tensor: Any) -> Edge | None: ...

    def base_of(self, tensor: Any) -> ViewBase | None:
        return None

    def is_muting(self, node: Any) -> bool:
        """Whether a node multiplies by the number 0, as code does to keep an idle parameter in the graph."""
        return False

    def is_transformed(self) -> bool:
        """Whether tensors are stand-ins here, which have no values to read."""
        return False

    def is_full_pass(self) -> bool:
        """Whether the running pass goes to every leaf, and is not a query for a few gradients."""
        return False

    def better_error(self, error: Exception) -> GradsmithError | None:
        """An error that names the cause, if watching is what has caused this one."""
        return None


class Tape(Protocol):
    """One forward and backward pass of a module, for a `Replayer`."""

    def run(self, forward: Callable[[], Roots], weights: Sequence[Any]) -> list[Array | None]:
        """The weights' gradients. Those of tapped tensors have been delivered by then."""

    def constant(self, values: Array, dtype: str) -> Any:
        """A new tensor, which the model may modify."""

    def tap(self, tensor: Any, deliver: Callable[[Array], None]) -> Any:
        """A copy that needs a gradient, and delivers it if one arrives. None where gradients are off."""

    def hold(self, tensor: Any) -> Any:
        """The tensor as it is now, to go backward from even if it is then modified in place."""


class Replayer(Interceptor, Protocol):
    """The adapter for `gs.diff`. It runs a port's modules on a recording's weights and inputs."""

    # A finding's code -> the framework's own usual cause of it.
    advice: ClassVar[Mapping[str, str]] = {}
    # What a checkpoint's name must end in, and the call that loads one.
    checkpoint_suffix: ClassVar[str] = ""
    loader: ClassVar[str]
    replaces_noise: ClassVar[bool] = False
    # Whether BatchNorm's running variance divides by the batch's size, where others divide by one less.
    keeps_biased_variance: ClassVar[bool] = False

    def tape(self, module: Any, training: bool) -> Tape: ...

    def borrow(self, modules: Sequence[Any], weights: Sequence[Any], undo: Undo) -> None:
        """Afterwards the weights and the modes are as they were, whatever has been assigned."""

    def assign(self, weight: Any, values: Array) -> None:
        """Gives a member's tensor these values, and their shape."""

    def values_of(self, weight: Any) -> Array:
        """A copy of the values of a member's tensor."""
        return self.array(weight)

    def replace_noise(self, source: NoiseSource, undo: Undo) -> None:
        """Makes uniform, normal, Bernoulli and dropout draws take their noise from `source`.

        A Bernoulli draw is 1, and a dropout keeps an element, where uniform noise is below the probability.
        """
        return None

    def settings_of(self, module: Any) -> Mapping[str, Any]:
        """A module's own attributes. `momentum` is the share that a running statistic takes from a batch."""
        return dict(vars(module))

    def save(self, model: Any, path: Path) -> None:
        """Writes the framework's own kind of checkpoint."""

    def load(self, model: Any, path: Path) -> None:
        """Loads one as `loader` does."""

    def is_container(self, module: Any) -> bool:
        """Whether it only holds state or children, and cannot be called."""
        return False

    def set_training(self, module: Any, training: bool) -> None: ...

    def forward_of(self, module: Any) -> Function:
        """A function whose signature tells which keywords a call of the module takes."""


class Recorder(Replayer, Protocol):
    """The adapter for `gs.record`. Its `Tape` must also tap tensors that are not constants."""

    def needs_gradient(self, tensor: Any) -> bool: ...
    def random_state(self) -> bytes: ...


class Lifter(Protocol):
    """The adapter that `gs.lift` needs besides a `Checker`: a tracer of the framework's operators."""

    def trace(
        self, call: Forward, tensors: Sequence[Any], wanted: Sequence[int], way: Branches
    ) -> BranchTrace:
        """The formulas of one run of `call` and its backward, along the branches that `way` takes."""


class Fuser(Interceptor, Protocol):
    """The adapter for `gs.fuse`. It reads a module, runs it on the side, and swaps its forward."""

    lifter: Lifter

    def attributes(self, module: Any) -> Attributes: ...
    def set_forward(self, module: Any, forward: Callable[..., Any] | None) -> None: ...
    def intercept_forward(self, module: Any, around: Around, undo: Undo) -> None: ...

    def isolate(self, modules: Sequence[Any], undo: Undo) -> None:
        """Whatever the modules then do to themselves or to their tensors is undone."""

    def record_gradients(self, undo: Undo) -> None: ...

    def step_aside(self, undo: Undo) -> None:
        """Hides what runs next from the generators, and from whatever watches the running forward."""

    def is_plain(self) -> bool:
        """Whether no compiler, transform or global hook is at work."""

    def layout(self, value: Any) -> Hashable | None:
        """All about a tensor but its values, or None for anything but a plain dense tensor."""

    def mode(self, tensor: Any) -> Hashable:
        """The framework's switches that affect a call with this tensor."""

    def arithmetic(self, tensors: Sequence[Any]) -> Hashable:
        """What a kernel's trials depend on besides its formulas: narrow dtypes, and the kind of device."""

    def size(self, tensor: Any) -> int: ...
    def version_of(self, tensor: Any) -> int: ...
    def needs_gradient(self, tensor: Any) -> bool: ...
    def finish(self, result: Any) -> Finish: ...

    def stand_in(self, tensor: Any, wanted: bool) -> Any:
        """A copy of the same class that is in no autograd graph."""

    def scratch(self, value: Any) -> Any:
        """A copy that a model may modify, if this is a tensor."""

    def gradients(
        self, results: Sequence[Any], sources: Sequence[Any], dys: Sequence[Any], again: bool = False
    ) -> Sequence[Any]:
        """Zeros where there is none. With `again`, they can be differentiated."""

    def wait(self, tensor: Any) -> None:
        """Returns when the tensor's device has finished its work."""

    def before_second_derivative(self, results: Sequence[Any], action: Callable[[], None]) -> None:
        """Calls `action` if a backward that is itself recorded reaches these."""


class Machine(Protocol):
    """The adapter that tells `gradsmith doctor` which threads and devices a framework finds."""

    def thread_pool(self) -> str: ...

    def native_part(self) -> str:
        """Whether it is in use, and if not, how to get it."""

    def build_native_part(self) -> Path:
        """For `gradsmith build`: the library in the cache."""

    def on_gpu(self) -> Any:
        """A tensor on the current GPU, or None if there is none."""


_Adapter = TypeVar("_Adapter")


class AdapterKind(Generic[_Adapter]):
    """One kind of adapter: the file of a framework's `tools/` that holds it, and its class's name."""

    def __init__(self, file: str, name: str):
        self.file, self.name = file, name

    def frameworks(self) -> list[str]:
        """The frameworks that have this adapter, installed or not. None of them is imported."""
        folder, names = resources.files("gradsmith.frameworks"), dict.fromkeys(FRAMEWORKS.values())
        return [name for name in names if (folder / name / "tools" / f"{self.file}.py").is_file()]

    def of(self, framework: str) -> _Adapter:
        adapter: _Adapter = getattr(dispatch.load(framework, f"tools.{self.file}"), self.name)()
        return adapter


def model_name(framework: str) -> str:
    """What error messages call a framework's models, such as "a torch Module"."""
    return str(dispatch.load(framework, "tools").MODEL_NAME)


CHECKER = AdapterKind[Checker]("checking", "Checker")
WATCHER = AdapterKind[Watcher]("watching", "Watcher")
REPLAYER = AdapterKind[Replayer]("replaying", "Replayer")
RECORDER = AdapterKind[Recorder]("recording", "Recorder")
LIFTER = AdapterKind[Lifter]("lifting", "Lifter")
FUSER = AdapterKind[Fuser]("fusing", "Fuser")
MACHINE = AdapterKind[Machine]("machine", "Machine")
