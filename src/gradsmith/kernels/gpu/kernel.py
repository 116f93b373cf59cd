"""A Triton kernel, compiled for the current device or ahead of time.

Triton's JIT would specialise on each call's arguments: it makes an integer 1 a constant, picks 32 or 64 bits
by value, and passes every float as float32. Here the key alone decides the binary, so the one that is
checked, whether on the device or without one, is the one that runs.
"""

from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gradsmith.compiler import source
from gradsmith.compiler.graph import Graph, Scan
from gradsmith.compiler.memo import per_graph
from gradsmith.kernels.gpu import rows, scans, text
from gradsmith.kernels.gpu.grid import ALIGNMENT, KernelKey

# (programs) -> a function of the kernel's arguments, which queues it on the current stream
Start = Callable[[int], Callable[..., None]]

# Roughly in instructions an element. Each is compiled eight times over.
COST_LIMIT = 2000
_LIBRARY_COST = 25
_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "uint8": "u8",
    "int32": "i32",
    "int64": "i64",
}

# Triton unloads a binary when it is freed, and a CUDA graph may replay it after its op has gone.
_LOADED: list[Any] = []


class Kernel:
    """The source of one kernel, loaded as a module and ready to compile."""

    def __init__(self, graph: Graph, key: KernelKey):
        body = scans.ScanBody if isinstance(graph, Scan) else rows.RowBody if key.groups else text.Body
        self.key, self.text = key, text.write(body(graph, key))
        self.module = source.load_module(self.text.module, {})

    def compile(self, capability: int) -> Any:
        """The binary for a compute capability, such as 90. Compiling needs no GPU."""
        parameters = self.text.parameters
        types = {one.name: "*" * one.is_pointer + _TYPES[one.dtype] for one in parameters}
        hints = {(i,): [["tt.divisibility", ALIGNMENT]] for i, one in enumerate(parameters) if one.is_aligned}
        return triton.compile(
            ASTSource(getattr(self.module, self.text.name), types, attrs=hints),
            target=GPUTarget("cuda", capability, 32),
            options={"num_warps": self.key.warps, **text.OPTIONS},
        )

    def load(self) -> Start:
        """Compiles for the current device, which must also be current whenever the kernel starts."""
        compiled = self.compile(triton.runtime.driver.active.get_current_target().arch)
        _LOADED.append(compiled)
        return lambda programs: compiled[programs, 1, 1]


@per_graph
def is_too_large(graph: Graph) -> bool:
    templates = [text.DIALECT.templates[name] for name in text.operations(graph)]
    return sum(_LIBRARY_COST if "libdevice" in one else 1 for one in templates) > COST_LIMIT
