"""Calls a CPU kernel on torch tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gradsmith.compiler.source import load_module
from gradsmith.frameworks.torch.fused import threads
from gradsmith.frameworks.torch.fused.buffers import Buffers
from gradsmith.frameworks.torch.private import empty_on_cpu
from gradsmith.frameworks.torch.tensors import name_of
from gradsmith.kernels.cpu.kernel import prepare
from gradsmith.kernels.layout import Kind

if TYPE_CHECKING:
    from gradsmith.frameworks.torch.fused.steps import Pass, Step


def step(work: "Pass", values: Sequence[Any]) -> "Step":
    buffers = Buffers(work, values, empty_on_cpu)
    kernel, geometry = prepare(
        work.graph, name_of(work.compute), work.frame.size, buffers.inputs, buffers.outputs, threads.pool()
    )
    bind = _unrolled(tuple(access.kind is Kind.NUMBER for access in buffers.inputs), len(buffers.outputs))
    call = functools.partial(bind, kernel.call, geometry, empty_on_cpu, buffers.allocations, buffers.readable)
    if buffers.is_direct:
        return call(buffers.extents)
    # `readable` has checked the storages by then, and its copies have other extents.
    run = call([(position, 0, 0) for position, _, _ in buffers.extents])
    return lambda values: buffers.finished(run(buffers.readable(values)))


@functools.cache
def _unrolled(is_number: tuple[bool, ...], count: int) -> Callable[..., Callable[[Sequence[Any]], list[Any]]]:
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
        "def bind(kernel, geometry, empty, allocations, refuse, extents):",
        f"    [{', '.join(f'(_, {x}_size, {x}_extent)' for x in tensors)}] = extents",
        f"    [{', '.join(f'({y}_shape, {y}_strides, {y}_dtype)' for y in outputs)}] = allocations",
        "    def run(values):",
        f"        [{', '.join(inputs)}] = values",
        f"        if {' or '.join(short) or False}:",
        "            refuse(values)",
        *(f"        {y} = empty({y}_shape, {y}_strides, {y}_dtype)" for y in outputs),
        f"        if kernel(geometry.address, threads.count(), {', '.join(operands)}):",
        "            raise MemoryError('no memory for the partial sums of a gradient')",
        f"        return [{', '.join(outputs)}]",
        "    return run",
    ]
    bind: Callable[..., Any] = load_module("\n".join(lines) + "\n", {"threads": threads}).bind
    return bind
