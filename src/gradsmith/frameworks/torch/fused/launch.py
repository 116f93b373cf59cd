"""The function that calls a CPU kernel on torch tensors."""

import functools
from collections.abc import Callable

from gradsmith.compiler.source import load_module
from gradsmith.frameworks.torch.fused import buffers, threads
from gradsmith.frameworks.torch.private import empty_on_cpu
from gradsmith.kernels.cpu.kernel import prepare
from gradsmith.kernels.layout import Kind
from gradsmith.runtime.schedule import Loop, Runner


def step(loop: Loop) -> Runner:
    work = loop.work
    kernel, geometry = prepare(work.graph, work.compute, work.frame, loop.reads, loop.writes, threads.pool())
    bind = _unrolled(tuple(access.kind is Kind.NUMBER for access in loop.reads), len(loop.writes))
    return bind(kernel.call, geometry, empty_on_cpu, buffers.allocations(work), buffers.extents(work))


@functools.cache
def _unrolled(is_number: tuple[bool, ...], count: int) -> Callable[..., Runner]:
    """The call, written out for so many operands. Loops over them would cost more than a small kernel."""
    inputs, outputs = [f"x{i}" for i in range(len(is_number))], [f"y{i}" for i in range(count)]
    tensors = [name for name, number in zip(inputs, is_number, strict=True) if not number]
    operands = [
        f"{name}.data_ptr()" if name in (*tensors, *outputs) else name for name in (*inputs, *outputs)
    ]
    short = [
        f"{x}.untyped_storage().nbytes() < ({x}.storage_offset() + {x}_extent) * {x}_size" for x in tensors
    ]
    lines = [
        "def bind(kernel, geometry, empty, allocations, extents):",
        f"    [{', '.join(f'({x}_size, {x}_extent, _)' for x in tensors)}] = extents.values()",
        f"    [{', '.join(f'({y}_shape, {y}_strides, {y}_dtype)' for y in outputs)}] = allocations",
        "    def run(values):",
        f"        [{', '.join(inputs)}] = values",
        f"        if {' or '.join(short) or False}:",
        "            for position, extent in extents.items():",
        "                extent.check(values[position])",
        *(f"        {y} = empty({y}_shape, {y}_strides, {y}_dtype)" for y in outputs),
        f"        if kernel(geometry.address, threads.count(), {', '.join(operands)}):",
        "            raise MemoryError('no memory for the partial sums of a gradient')",
        f"        return [{', '.join(outputs)}]",
        "    return run",
    ]
    bind: Callable[..., Runner] = load_module("\n".join(lines) + "\n", {"threads": threads}).bind
    return bind
