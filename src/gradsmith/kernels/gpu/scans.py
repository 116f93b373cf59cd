"""The kernel of a scan. Each program takes a block of one step's elements through all of time.

The states, and the inputs that all steps share, stay in registers. A backward is two such kernels: one writes
the states of every step, and the other reads them from the last step to the first.
"""

import math
from collections.abc import Sequence

from gradsmith.compiler.graph import Scan, leaves_of
from gradsmith.kernels.gpu import grid, text
from gradsmith.kernels.gpu.grid import ALIGNMENT, CHANNEL_KINDS, AnyGrid, KernelKey, Slot
from gradsmith.kernels.layout import Access, Frame, Kind

# Smaller than other kernels' blocks, since only one step's elements can be shared out among the programs.
BLOCK = 256
WARPS = 2


class ScanGrid(AnyGrid):
    """`shape` is that of a sequence in memory: the axes before time as one, time, and those after it."""

    def __init__(
        self,
        compute: str,
        shape: tuple[int, int, int],
        inputs: Sequence[Access],
        outputs: Sequence[Access],
        like: KernelKey | None = None,
    ):
        outer, self.steps, inner = self.shape = shape
        self.size, self.inputs, self.outputs = outer * inner, inputs, outputs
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
        return ScanGrid(key.compute, (2, 3, inner), *grid.sample_operands(key, inner), like=key)


def _output_slot(access: Access, compute: str) -> Slot:
    """The partial sums of a gradient by channel are each element's own sum over time."""
    if access.kind in CHANNEL_KINDS:
        return Slot(Kind.FULL, compute)
    return Slot(access.kind, compute if access.kind is Kind.SCALAR else access.dtype)


class ScanBody(text.Body):
    """`index` counts the elements of one step, and `place` is where this step has them in a sequence."""

    graph: Scan

    def lines(self) -> list[str]:
        scan, key = self.graph, self.key
        assert scan.history is None
        self.integer("size", key.is_even)
        self.integer("steps")
        self.integer("inner", key.is_even)
        given, loads = self.inputs({*leaves_of(scan.step.outputs), *scan.states})
        variables = dict(zip(scan.inputs, given, strict=True))
        timed = [one for one, slot in zip(scan.inputs, key.inputs, strict=True) if slot.kind is Kind.SEQUENCE]

        first, time = self.names.fresh("first"), "(steps - 1 - turn)" if scan.is_reversed else "turn"
        during = [f"place = {first} + {time} * inner", *(loads.pop(node) for node in timed if node in loads)]
        before = [
            *text.flat_indexes(key.indexes, BLOCK),
            f"{first} = index // inner * (steps * inner) + index % inner",
            *loads.values(),
        ]
        for state in scan.states:
            start = variables.get(state, "tl.full((), 0.0, FLOAT)")
            variables[state] = text.fresh(self.names, f"{state.attr}_state")
            before.append(f"{variables[state]} = tl.broadcast_to({start}, index.shape)")
        states = [variables[state] for state in scan.states]
        statements, results = text.listing(scan.step, [variables[x] for x in scan.step.inputs], self.names)
        during += statements

        after = []
        for slot, result in zip(key.outputs[: scan.sequences], results, strict=False):
            pointer = self.pointer("out", slot)
            if slot.kind is Kind.SEQUENCE:
                during.append(self.store(slot, pointer, result))
                continue
            # From -0.0, so that the sum over a single step is that step, whatever its sign.
            total = self.names.fresh("total")
            before.append(f"{total} = tl.full(index.shape, 0.0, tl.float64) * -1.0")
            during.append(f"{total} += ({result}).to(tl.float64)")
            after.append(self.store(slot, pointer, f"{total}.to(FLOAT)"))
        for slot, final in zip(key.outputs[scan.sequences :], scan.finals, strict=True):
            after.append(self.store(slot, self.pointer("last", slot), states[final]))
        # In one statement, since a state's next value may read another state.
        nexts = [f"tl.broadcast_to({result}, index.shape)" for result in results[scan.sequences :]]
        during.append(f"{', '.join(states)} = {', '.join(nexts)}")
        return [*before, *text.repeating("steps", during), *after]
