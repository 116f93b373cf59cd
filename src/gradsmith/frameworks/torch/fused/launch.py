"""The function that calls a CPU kernel on torch tensors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from gradsmith.compiler.source import load_module
from gradsmith.frameworks.torch.fused import buffers, threads
from gradsmith.frameworks.torch.private import empty_on_cpu
from gradsmith.kernels.cpu.binding import SIZE_THAT_RELEASES_THE_LOCK
from gradsmith.kernels.cpu.geometry import Geometry
from gradsmith.kernels.cpu.kernel import Kernel, prepare
from gradsmith.runtime.route import Pass
from gradsmith.runtime.schedule import Loop, Runner


class _Wiring(NamedTuple):
    """Which values a kernel reads, and which are returned. Its outputs are numbered after the values."""

    values: int
    inputs: tuple[int, ...]
    tensors: tuple[int, ...]  # the positions among the inputs that hold no number
    outputs: int
    results: tuple[int | None, ...]


class Launch:
    """A loop's kernel, with all that a call of it needs."""

    def __init__(self, work: Pass, kernel: Kernel, geometry: Geometry):
        self.kernel, self.geometry = kernel, geometry
        self.releases_gil = work.frame.size >= SIZE_THAT_RELEASES_THE_LOCK
        self.allocations, self.footprints = buffers.allocations(work), buffers.footprints(work)

    def runner(self, inputs: tuple[int, ...], values: int, results: tuple[int | None, ...]) -> Runner:
        wiring = _Wiring(values, inputs, tuple(self.footprints), len(self.allocations), results)
        return _unrolled(wiring, self.geometry.most_parts > 1)(self, empty_on_cpu)


def step(loop: Loop) -> Runner:
    """The function that runs a loop. Its attribute `launch` is for callers with a quicker way to run it."""
    work, count = loop.work, len(loop.inputs)
    prepared = prepare(work.graph, work.compute, work.frame, loop.reads, loop.writes, threads.pool())
    outputs = range(count, count + len(loop.outputs))
    return Launch(work, *prepared).runner(tuple(range(count)), count, tuple(outputs))


@functools.cache
def _unrolled(wiring: _Wiring, is_parallel: bool) -> Callable[..., Runner]:
    """The call, written out for so many operands. Loops over them would cost more than a small kernel."""
    names = [f"x{i}" for i in range(wiring.values + wiring.outputs)]
    inputs, outputs = [names[i] for i in wiring.inputs], names[wiring.values :]
    operands = [f"{x}.data_ptr()" if i in wiring.tensors else x for i, x in enumerate(inputs)]
    operands += [f"{y}.data_ptr()" for y in outputs]
    team = "threads.count()" if is_parallel else "1"
    short = [
        f"{inputs[i]}.untyped_storage().nbytes() < ({inputs[i]}.storage_offset() + footprint{i}) * size{i}"
        for i in wiring.tensors
    ]
    lines = [
        "def bind(launch, empty):",
        "    kernel, geometry, footprints = launch.kernel.call, launch.geometry, launch.footprints",
        f"    [{', '.join(f'(size{i}, footprint{i}, _)' for i in wiring.tensors)}] = footprints.values()",
        f"    [{', '.join(f'({y}_shape, {y}_strides, {y}_dtype)' for y in outputs)}] = launch.allocations",
        "    def run(values):",
        f"        [{', '.join(names[: wiring.values])}] = values",
        f"        if {' or '.join(short) or False}:",
        "            for position, footprint in footprints.items():",
        f"                footprint.check(values[{wiring.inputs}[position]])",
        *(f"        {y} = empty({y}_shape, {y}_strides, {y}_dtype)" for y in outputs),
        f"        if kernel(geometry.address, {team}, {', '.join(operands)}):",
        "            raise MemoryError('no memory for the partial sums of a gradient')",
        f"        return ({''.join('None, ' if i is None else f'{names[i]}, ' for i in wiring.results)})",
        "    run.launch = launch",
        "    return run",
    ]
    bind: Callable[..., Runner] = load_module("\n".join(lines) + "\n", {"threads": threads}).bind
    return bind
