"""A script: what the extension runs. It is a list of calls to C functions with the signature of a kernel."""

import ctypes
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from mxnet.base import _LIB

from gradsmith.compiler.graph import Graph
from gradsmith.frameworks.mxnet.extension import interpreted
from gradsmith.kernels import cpu
from gradsmith.language.config import KERNELS_OFF
from gradsmith.runtime.route import Spec
from gradsmith.runtime.schedule import Expand, Loop, Reduce, Schedule

DTYPES = dict(enumerate(("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")))
DTYPES[12] = "bfloat16"
TYPE_CODES = {name: code for code, name in DTYPES.items()}
_ALIGNMENT = 64
_helpers: dict[str, int] = {}
# A graph owns its code, and the extension keeps only the address. The op may not hold the graph: when two
# threads plan at once, one plan replaces the other.
_scheduled: set[Graph] = set()


class Region(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    NUMBER = 2
    LITERAL = 3
    SCRATCH = 4  # lives for one script
    SAVED = 5  # lives from forward to backward
    GENERATOR = 6


class Location(NamedTuple):
    """Where a number or a dense tensor lies. `at` is an index, an offset in bytes, or a literal's bits."""

    region: Region
    at: int
    spec: Spec = Spec()


class Arena:
    """A region that is handed out piece by piece."""

    def __init__(self, region: Region):
        self._region = region
        self.bytes = 0

    def new(self, spec: Spec) -> Location:
        buffer = Location(self._region, self.bytes, spec)
        self.bytes += -(-spec.bytes // _ALIGNMENT) * _ALIGNMENT
        return buffer


def use_library(library: ctypes.CDLL) -> None:
    _helpers.update(
        {
            name: _address(library, f"gradsmith_{name}")
            for name in ("expand", "reduce", "copy", "clear", "draw")
        }
    )


def why_no_kernel(graph: Graph, enabled: bool) -> str | None:
    return cpu.why_not(graph) if enabled else KERNELS_OFF


class Script:
    """A script in the making: calls are added to it, and `words` encodes them for the extension."""

    def __init__(self, outputs: Sequence[Location], kernels: bool):
        self._outputs, self._kernels = outputs, kernels
        self._scratch = Arena(Region.SCRATCH)
        self._calls: list[list[int]] = []

    def words(self) -> list[int]:
        header = [*(output.spec.bytes for output in self._outputs), self._scratch.bytes, len(self._calls)]
        return [*header, *(word for call in self._calls for word in call)]

    def copy(self, source: Location, target: Location) -> None:
        self._call(_helpers["copy"], [target.spec.bytes], [source, target])

    def clear(self, target: Location) -> None:
        self._call(_helpers["clear"], [target.spec.bytes], [target])

    def draw(self, target: Location) -> None:
        self._call(_helpers["draw"], [math.prod(target.spec.shape)], [Location(Region.GENERATOR, 0), target])

    def run(self, schedule: Schedule, inputs: Sequence[Location], targets: Sequence[Location | None]) -> None:
        """The schedule's results go to `targets`, and its other values to scratch memory."""
        placed = dict([*enumerate(inputs), *zip(schedule.results, targets, strict=True)])
        buffers = [placed.get(value) or self._scratch.new(spec) for value, spec in enumerate(schedule.specs)]
        for step in schedule.steps:
            function, geometry = self._loop(step) if isinstance(step, Loop) else _broadcast(step)
            self._call(function, geometry, [buffers[value] for value in (*step.inputs, *step.outputs)])

    def _loop(self, loop: Loop) -> tuple[int, list[int]]:
        _scheduled.add(loop.work.graph)
        if why_no_kernel(loop.work.graph, self._kernels) is None and not loop.work.obstacle:
            try:
                return _kernel(loop)
            except cpu.CannotLoad as error:
                cpu.give_up(loop.work.graph, error)
        return interpreted.step(loop)

    def _call(self, function: int, geometry: Sequence[int], operands: Sequence[Location]) -> None:
        places = [word for buffer in operands for word in (buffer.region, buffer.at)]
        self._calls.append([function, len(geometry), *geometry, len(operands), *places])


def _broadcast(step: Expand | Reduce) -> tuple[int, list[int]]:
    source, target = step.source, step.target
    helper, small, large = (
        ("expand", source, target) if isinstance(step, Expand) else ("reduce", target, source)
    )
    own = (1,) * (len(large.shape) - len(small.shape)) + small.shape
    strides = [0 if length == 1 else math.prod(own[axis + 1 :]) for axis, length in enumerate(own)]
    header = [
        TYPE_CODES[source.dtype],
        TYPE_CODES[target.dtype],
        math.prod(large.shape),
        math.prod(own),
        len(own),
    ]
    return _helpers[helper], [*header, *large.shape, *strides]


def _kernel(loop: Loop) -> tuple[int, list[int]]:
    from gradsmith.kernels.cpu.geometry import Pool
    from gradsmith.kernels.cpu.kernel import prepare

    work = loop.work
    kernel, geometry = prepare(work.graph, work.compute, work.frame, loop.reads, loop.writes, Pool.of(_LIB))
    return kernel.address, list(geometry.words)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
