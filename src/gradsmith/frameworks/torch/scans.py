"""A scan's values on torch's tensors, for the portable path's Function.

Plain tensors get the kernels here too, so a second derivative and `vmap` are fused. To `torch.compile` a
scan is one opaque operator, since a loop would be unrolled.
"""

import functools
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradsmith.compiler.graph import Graph, Scan
from gradsmith.compiler.memo import keep, per_graph
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import private
from gradsmith.frameworks.torch.fused import steps
from gradsmith.frameworks.torch.fused.guards import layout_key
from gradsmith.frameworks.torch.tensors import DTYPES, broadcast
from gradsmith.language.config import kernels_enabled
from gradsmith.runtime import operands, running, schedule
from gradsmith.runtime.call import Task
from gradsmith.runtime.route import Pass
from gradsmith.runtime.schedule import Runner

# A compiled graph can hold a string, but not an object.
_TASKS: "weakref.WeakValueDictionary[str, Task]" = weakref.WeakValueDictionary()


def evaluate(task: Task, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The task's outputs, each in its own shape, dtype and memory."""
    if private.is_recording_operators():
        raise cannot_record(task.program.name)
    if private.is_compiling():
        results: list[Tensor] = _operator()(_key(task.graph, task)[0], tensors)
        return results
    return _run(task, tensors, private.is_plain_mode())


def cannot_record(name: str) -> GradsmithError:
    return GradsmithError(
        f"The scan `{name}` cannot be exported, traced or functionalised: standard operators cannot hold its "
        f"loop and its gradient.\nCall `{name}.step` in a Python loop there, or use `torch.compile`."
    )


def _run(task: Task, tensors: Sequence[Tensor], may_fuse: bool) -> Sequence[Tensor]:
    key = layout_key(tensors) if may_fuse and task.place.type in steps.DEVICES else None
    if key is None:
        results = steps.looped(task.graph, tensors, DTYPES[task.compute], task.place)
        return [
            result.to(DTYPES[dtype], copy=True)
            for result, dtype in zip(results, task.result_dtypes, strict=True)
        ]
    runners = _runners(task.graph, task)
    if key not in runners:
        fused = steps.Steps(task.place, kernels_enabled())
        work = Pass.over(task.graph, task.compute, [*map(fused.spec_of, tensors)], task.result)
        return keep(runners, key, running.bind(schedule.of_pass(work, fused.abilities), fused))(tensors)
    return runners[key](tensors)


@per_graph
def _runners(graph: Graph, task: Task) -> dict[object, Runner]:
    return {}


@per_graph
def _key(graph: Graph, task: Task) -> tuple[str, Task]:
    """The name by which a compiled graph finds a task, and the copy of the task that keeps it listed.

    The name is never the same in two processes, so no cache on disk can confuse two scans.
    """
    key, kept = f"{graph.name}-{uuid.uuid4().hex}", replace(task)
    _TASKS[key] = kept
    return key, kept


@functools.cache
def _operator() -> Any:
    @torch.library.custom_op(
        "gradsmith::scan", mutates_args=(), schema="(str key, Tensor[] tensors) -> Tensor[]"
    )
    def scan(key: str, tensors: list[Tensor]) -> list[Tensor]:
        return [result.contiguous() for result in _run(_TASKS[key], tensors, not private.MISSING)]

    @scan.register_fake
    def _(key: str, tensors: list[Tensor]) -> list[Tensor]:
        task, shape = _TASKS[key], broadcast([tensor.shape for tensor in tensors])
        assert isinstance(task.graph, Scan)
        shapes = [
            *[shape] * task.graph.sequences,
            *[operands.one_step(shape, task.graph.axis)] * len(task.graph.finals),
        ]
        pairs = zip(shapes, task.result_dtypes, strict=True)
        return [torch.empty(own, dtype=DTYPES[dtype], device=task.place) for own, dtype in pairs]

    return scan
