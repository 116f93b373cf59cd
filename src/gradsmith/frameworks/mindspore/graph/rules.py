"""A task as a Cell with `bprop`, which is how a rule enters a compiled graph."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from gradsmith.compiler.source import Names
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore import cells, portable
from gradsmith.frameworks.mindspore.graph import custom
from gradsmith.frameworks.mindspore.tasks import BITS, Route, Task

_GLOBALS = ("forward", "stage", "seal", "sealed")


def cell(route: Route, *, is_stage: bool = False) -> nn.Cell:
    """It returns a tuple: the task's outputs, then any bits. It owns no Parameter, which would get zeros."""
    task, planned = route.forward, route.plan
    if task.fused:
        forward, call = custom.function(task), "forward({})"
    else:
        forward = portable.function(task)
        call = f"forward(ms.{task.compute}, ms.{task.outputs[0].dtype}, {{}})"
    name = Names({*cells.RESERVED, *_GLOBALS}).fresh(task.graph.name)
    text = cells.cell_source(
        name,
        route.task.graph,
        planned.backward,
        f"sealed({call})" if is_stage else call,
        [f"stage({index})({{}})" for index in range(len(planned.backward.stages))],
        bits=planned.bits,
        reserved=_GLOBALS,
    )
    if is_stage:
        parts = [f"seal(parts[{index}], parts[{index}])" for index in range(len(task.outputs))]
        text += cells.define("def sealed(parts)", [f"return {cells.as_tuple(parts)}"])
    scope = {"forward": forward, "stage": _stage_maker(route), "seal": _Seal()}
    return getattr(portable.load(text, scope), name)()


def _stage_maker(route: Route) -> Callable[[int], Any]:
    """Every stage has stages of its own, so each is made only when a derivative reaches it."""

    def stage(index: int) -> nn.Cell:
        return _stage_cell(list(route.stages.values())[index])

    maker: Callable[[int], Any] = ms.constexpr(stage, reuse_result=False)
    return maker


def _stage_cell(task: Task) -> nn.Cell:
    if "cell" not in task.cache:
        wanted = frozenset(position for position, spec in enumerate(task.inputs) if spec.dtype != BITS)
        task.cache["cell"] = cell(task.route(wanted), is_stage=True)
    return task.cache["cell"]


@ms.constexpr  # type: ignore[untyped-decorator]
def _refuse() -> None:
    raise GradsmithError(
        "This takes a second derivative in PyNative mode of an op inside an `ms.jit` function, for which "
        "MindSpore drops the op's rule.\nPut both `ms.grad` calls inside `ms.jit`, or use no `ms.jit`."
    )


def _refusing_bprop(value: Any, other: Any, out: Any, dout: Any) -> Any:
    return _refuse(), other


class _Seal(ops.Primitive):  # type: ignore[misc]
    """MindSpore's own no-op, with a derivative that raises.

    In MindSpore 2.10, PyNative differentiates a compiled backward after its Cells are inlined, and so with
    its own derivatives in place of ours. Only a primitive lasts that long.
    """

    def __init__(self) -> None:
        super().__init__("Depend")
        self.add_prim_attr("gradsmith_seal", True)

    def get_bprop(self) -> Callable[..., Any]:
        return _refusing_bprop
