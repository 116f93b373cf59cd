"""The reference evaluator as a step of the extension, for where a kernel is not to be had.

This is the only Python that runs on MXNet's engine threads. It cannot deadlock with a caller that waits for a
result, because every call into MXNet gives up the interpreter lock.
"""

import atexit
import ctypes
import functools
import os
import struct
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from gradsmith.compiler.evaluate import evaluate
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.memo import per_graph
from gradsmith.kernels.layout import Access, Kind
from gradsmith.runtime.schedule import Loop

_Words = ctypes.POINTER(ctypes.c_int64)
_Step = ctypes.CFUNCTYPE(ctypes.c_int64, _Words, ctypes.c_int64, _Words)


def step(loop: Loop) -> tuple[int, list[int]]:
    """The address and the geometry of a function that does what the kernel would."""
    _drain_before_fork_and_exit()
    work, accesses = loop.work, (*loop.reads, *loop.writes)
    function = _function(
        work.graph, work.compute, tuple(one._replace(channels=1, inner=1) for one in accesses)
    )
    geometry = [work.frame.size, *(word for access in accesses for word in (access.channels, access.inner))]
    return ctypes.cast(function, ctypes.c_void_p).value or 0, [
        *geometry,
        len(work.frame.shape),
        *work.frame.shape,
    ]


@per_graph
def _function(graph: Graph, compute: str, slots: tuple[Access, ...]) -> Any:
    return _Step(functools.partial(_guarded, graph, compute, slots))


@functools.cache
def _drain_before_fork_and_exit() -> None:
    """Empties MXNet's queue before a fork or exit, when it waits for threads that need Python's lock."""
    os.register_at_fork(before=mx.nd.waitall)
    atexit.register(mx.nd.waitall)


def _guarded(
    graph: Graph, compute: str, slots: Sequence[Access], geometry: Any, _: int, addresses: Any
) -> int:
    try:
        size, arity = geometry[0], len(graph.inputs)
        operands = [
            (
                one._replace(channels=geometry[1 + 2 * slot], inner=geometry[2 + 2 * slot]),
                addresses[slot],
                size,
            )
            for slot, one in enumerate(slots)
        ]
        rank = 1 + 2 * len(slots)
        shape = geometry[rank + 1 : rank + 1 + geometry[rank]]
        inputs = [np.broadcast_to(_read(*operand), size).reshape(shape) for operand in operands[:arity]]
        results = evaluate(graph, inputs, compute)
        with np.errstate(all="ignore"):
            for operand, result in zip(operands[arity:], results, strict=True):
                _write(*operand, np.broadcast_to(result, shape).ravel())
    except BaseException:  # nothing can be raised through C++
        return 1
    return 0


def _memory(access: Access, address: int, size: int) -> NDArray[Any]:
    dtype = np.dtype(access.dtype or "uint8")
    count = {Kind.FULL: size, Kind.BITS: -(-size // 8)}.get(access.kind, access.channels)
    return np.frombuffer(memoryview((ctypes.c_char * (count * dtype.itemsize)).from_address(address)), dtype)


def _read(access: Access, address: int, size: int) -> Any:
    if access.kind is Kind.NUMBER:
        return struct.unpack("d", struct.pack("q", address))[0]
    memory = _memory(access, address, size)
    if access.kind is Kind.BITS:
        return np.unpackbits(memory, count=size, bitorder="little")
    if access.kind in (Kind.FULL, Kind.SCALAR):
        return memory
    return np.tile(memory.repeat(access.inner), size // (access.channels * access.inner))


def _write(access: Access, address: int, size: int, result: NDArray[Any]) -> None:
    if access.kind is Kind.BITS:
        result = np.packbits(result, bitorder="little")
    elif access.kind is not Kind.FULL:
        combine = np.maximum if access.statistic == "amax" else np.add
        result = combine.reduce(result.reshape(-1, access.channels, access.inner), (0, 2), np.float64)
    _memory(access, address, size)[:] = result
