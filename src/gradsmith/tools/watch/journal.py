"""The journal of a run: figures and names, and never a tensor unless `stop=True` asks for inputs."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradsmith.tools.report import Finding
from gradsmith.tools.watch.statistics import Statistics

# Whole steps are forgotten, oldest first, beyond this many calls, or with `every` this many steps.
KEPT_CALLS = 20_000
KEPT_STEPS = 16


class Options(NamedTuple):
    """The arguments of `gs.watch`."""

    every: int | None
    memory: bool
    scaler: Any
    stop: bool
    ignored: frozenset[str]


class Event(NamedTuple):
    """One firing of a hook, on the module or parameter `name`."""

    hook: str
    name: str
    grad_enabled: bool


@dataclass(eq=False, slots=True)
class WatchedCall:
    """One call of one module. The gradients are those of the last backward pass that reached it."""

    name: str
    inputs: dict[str, Statistics]
    outputs: dict[str, Statistics] = field(default_factory=dict)
    output_grads: dict[str, Statistics] = field(default_factory=dict)
    input_grads: dict[str, Statistics] = field(default_factory=dict)
    blocked: float | None = None
    saved_bytes: int | None = None
    _parent: "WatchedCall | None" = field(default=None, repr=False)
    _is_leaf: bool = field(default=True, repr=False)
    # Whether it only prepares its caller's weights, as a parametrisation does, or is inside such a call.
    _is_helper: bool = field(default=False, repr=False)
    # Whether it is an innermost call that works on data. A helper is not, nor one that hands it on.
    _is_layer: bool = field(default=True, repr=False)
    # The non-zero elements of the gradient on its way in and out, where `blocked` is known.
    _live: tuple[int, int] = field(default=(0, 0), repr=False)
    # Whether it turned inputs that need a gradient into floats that have none.
    _cuts: bool = field(default=False, repr=False)
    # For a scan: its time axis, and at each step the first result's mean and its gradient's norm.
    _axis: int | None = field(default=None, repr=False)
    _means: Sequence[float] = field(default=(), repr=False)
    _norms: Sequence[float] = field(default=(), repr=False)
    _arguments: dict[str, Any] | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class ParameterStatistics(Statistics):
    """A parameter's statistics, and those of its gradient."""

    grad: Statistics | None = None


class ModuleInfo(NamedTuple):
    """A module, as the module tree shows it."""

    type: str
    training: bool
    # What people are told that it is: the op of a plain gradsmith layer, and otherwise its class.
    kind: str


class MemberInfo(NamedTuple):
    """A parameter or buffer, as the module tree shows it."""

    names: list[str]
    shape: tuple[int, ...]
    dtype: str
    is_parameter: bool
    trainable: bool
    persistent: bool


@dataclass(eq=False)
class TrainingStep:
    """One watched step: the calls from the model's first to the end of a backward pass."""

    number: int
    calls: list[WatchedCall] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # The parameters' gradients.
    grads: dict[str, Statistics] = field(default_factory=dict)
    # To remove the hooks on this step's graph.
    handles: list[Any] = field(default_factory=list)

    def remove_hooks(self) -> None:
        for handle in self.handles:
            handle.remove()
        self.handles.clear()


class Journal:
    """The steps that a run still keeps, and what it knows for good from all of them."""

    def __init__(self, options: Options):
        self.options = options
        self.steps: deque[TrainingStep] = deque()
        self.forgotten = 0
        self._kept_calls = 0
        self.values: dict[str, Statistics] = {}
        self.grads: dict[str, Statistics] = {}
        self.members: list[MemberInfo] = []
        self.modules: dict[str, ModuleInfo] = {}
        self.findings: dict[tuple[str, str, str], Finding] = {}
        # The parameters that have had a gradient, and whether all the others should have had one too.
        self.reached: set[str] = set()
        # The parameters whose gradient, and the modules whose result, has ever been other than zero.
        # A parameter that the model multiplies by zero on purpose counts too.
        self.moved: set[str] = set()
        self.fired: set[str] = set()
        self.expects_grads = False
        self.saw_backward = False

    def begin(self, number: int) -> None:
        self._kept_calls += len(self.steps[-1].calls) if self.steps else 0
        self.steps.append(TrainingStep(number))
        most_steps = KEPT_STEPS if self.options.every else KEPT_CALLS
        while len(self.steps) > most_steps or (self._kept_calls > KEPT_CALLS and len(self.steps) > 1):
            oldest = self.steps.popleft()
            oldest.remove_hooks()
            self._kept_calls -= len(oldest.calls)
            self.forgotten += 1

    def add(self, finding: Finding) -> None:
        """Keeps only the first of a kind in one place, so that a long run does not repeat itself."""
        self.findings.setdefault((finding.code, finding.severity, finding.where), finding)

    def latest(self) -> TrainingStep:
        """The last step that had a backward pass, if any had."""
        trained = (step for step in reversed(self.steps) if any(call.output_grads for call in step.calls))
        return next(trained, self.steps[-1] if self.steps else TrainingStep(0))
