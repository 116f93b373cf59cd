"""The kernel of a scan. Each program takes a block of one step's elements through all of time.

The states, and the inputs that all steps share, stay in registers. A backward is one kernel with two loops:
the first writes the states of every step to scratch memory, and the second reads them from the last step
back.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.compiler.graph import Node, Scan, leaves_of
from gradsmith.kernels.gpu import grid, text
from gradsmith.kernels.gpu.grid import ALIGNMENT, CHANNEL_KINDS, AnyGrid, KernelKey, Slot
from gradsmith.kernels.layout import Access, Frame, Kind

# Smaller than other kernels' blocks, since only one step's elements can be shared out among the programs.
BLOCK = 256
WARPS = 2


class ScanGrid(AnyGrid):
    """The grid of a scan.

    `shape` is that of a sequence in memory: the axes before time as one, time, and those after it.
    """

    def __init__(
        self,
        scan: Scan,
        compute: str,
        shape: tuple[int, int, int],
        inputs: Sequence[Access],
        outputs: Sequence[Access],
        like: KernelKey | None = None,
    ):
        outer, self.steps, inner = self.shape = shape
        self.size, self.inputs, self.outputs = outer * inner, inputs, outputs
        self._scan, self.scratch = (
            scan,
            [self.size * self.steps] * len(scan.history[1] if scan.history else ()),
        )
        self.programs = grid.blocks(self.size, BLOCK)
        self.key = like or KernelKey(
            compute,
            grid.indexes_for((self.size + BLOCK + inner) * self.steps),
            tuple(grid.input_slot(access, None) for access in inputs),
            tuple(_output_slot(access, compute) for access in outputs),
            None,
            inner % ALIGNMENT == 0,
            warps=WARPS,
        )
        self.integers = [self.size, self.steps, inner, *grid.input_integers(inputs, self.key)]

    @staticmethod
    def shape_of(scan: Scan, frame: Frame) -> tuple[int, int, int]:
        time = len(frame.shape) + scan.axis
        steps = frame.shape[time]
        after = frame.order[frame.order.index(time) + 1 :] if steps > 1 else frame.order
        inner = math.prod(frame.shape[axis] for axis in after)
        return frame.size // (steps * inner), steps, inner

    def partial_shape(self, output: Access) -> tuple[int, int, int] | None:
        if output.kind in CHANNEL_KINDS:
            return self.size // (output.channels * output.inner), output.channels, output.inner
        return (1, 1, self.programs) if output.kind is Kind.SCALAR else None

    def sample(self) -> "ScanGrid":
        key, inner = self.key, grid.ragged(BLOCK // 2, self.key.is_even)
        return ScanGrid(self._scan, key.compute, (2, 3, inner), *grid.sample_operands(key, inner), like=key)


def _output_slot(access: Access, compute: str) -> Slot:
    """The partial sums of a gradient by channel are each element's own sum over time."""
    if access.kind in CHANNEL_KINDS:
        return Slot(Kind.FULL, compute)
    return Slot(access.kind, compute if access.kind is Kind.SCALAR else access.dtype)


class _Loop(NamedTuple):
    """The pieces of one loop over time."""

    before: list[str]  # statements that set the first states
    during: list[str]  # statements that load and compute one step
    results: list[str]  # an expression for each sequence
    states: list[str]  # a variable for each state
    update: str  # the statement that ends a step


class ScanBody(text.Body):
    """The statements of a kernel on a `ScanGrid`.

    `index` counts the elements of one step, and `place` is where this step has them in a sequence.
    """

    graph: Scan

    def lines(self) -> list[str]:
        scan, key = self.graph, self.key
        self.integer("size", key.is_even)
        self.integer("steps")
        self.integer("inner", key.is_even)
        given, loads = self.inputs({node for node in scan.inputs if scan.reads(node)})
        variables = dict(zip(scan.inputs, given, strict=True))
        timed = [one for one, slot in zip(scan.inputs, key.inputs, strict=True) if slot.kind is Kind.SEQUENCE]
        each_step = {node: loads.pop(node) for node in timed if node in loads}
        pointers = [self.pointer("out", slot) for slot in key.outputs]
        lines = [
            *text.flat_indexes(key.indexes, BLOCK),
            "first = index // inner * (steps * inner) + index % inner",
            *loads.values(),
        ]
        if scan.history:
            lines += self._replay(*scan.history, variables, each_step)

        loop, after = self._loop(scan, variables, each_step), []
        for slot, pointer, result in zip(key.outputs, pointers, loop.results, strict=False):
            if slot.kind is Kind.SEQUENCE:
                loop.during.append(self.store(slot, pointer, result))
                continue
            # From -0.0, so that the sum over a single step is that step, whatever its sign.
            total = self.names.fresh("total")
            loop.before.append(f"{total} = tl.full(index.shape, 0.0, tl.float64) * -1.0")
            loop.during.append(f"{total} += ({result}).to(tl.float64)")
            after.append(self.store(slot, pointer, f"{total}.to(FLOAT)"))
        for output, final in enumerate(scan.finals, scan.sequences):
            after.append(self.store(key.outputs[output], pointers[output], loop.states[final]))
        return [*lines, *loop.before, *text.repeating("steps", [*loop.during, loop.update]), *after]

    def _replay(
        self, earlier: Scan, past: Sequence[Node], variables: dict[Node, str], each_step: dict[Node, str]
    ) -> list[str]:
        """The loop that writes the history to scratch memory. It adds `past` to both tables, as loads."""
        loop = self._loop(earlier, variables, each_step)
        for node, result in zip(past, loop.results, strict=True):
            address = f"{self.pointer('history', Slot(Kind.FULL, self.key.compute))} + (time * size + index)"
            loop.during.append(f"tl.store({address}, {result}, inside)")
            variables[node] = text.fresh(self.names, node.attr)
            each_step[node] = f"{variables[node]} = tl.load({address}, inside)"
        # A program reads only what it wrote, but the compiler may give an element to another of its threads.
        return [*loop.before, *text.repeating("steps", [*loop.during, loop.update]), "tl.debug_barrier()"]

    def _loop(self, scan: Scan, inputs: dict[Node, str], each_step: dict[Node, str]) -> _Loop:
        variables, before, read = dict(inputs), [], leaves_of(scan.step.outputs)
        for state in scan.states:
            variables[state] = text.fresh(self.names, f"{state.attr}_state")
            start = inputs.get(state, "tl.full((), 0.0, FLOAT)")
            before.append(f"{variables[state]} = tl.broadcast_to({start}, index.shape)")
        statements, results = text.listing(scan.step, [variables[x] for x in scan.step.inputs], self.names)
        during = [
            f"time = {'steps - 1 - turn' if scan.is_reversed else 'turn'}",
            "place = first + time * inner",
            *(load for node, load in each_step.items() if node in read),
            *statements,
        ]
        states = [variables[state] for state in scan.states]
        nexts = [f"tl.broadcast_to({result}, index.shape)" for result in results[scan.sequences :]]
        # In one statement, since a state's next value may read another state.
        update = f"{', '.join(states)} = {', '.join(nexts)}"
        return _Loop(before, during, results[: scan.sequences], states, update)
