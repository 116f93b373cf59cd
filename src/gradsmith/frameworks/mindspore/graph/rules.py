"""A route as a Cell with `bprop`, which is how a rule enters a compiled graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from gradsmith.compiler.source import Names
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore import cells, portable
from gradsmith.frameworks.mindspore.graph import custom
from gradsmith.runtime.route import BITS, Pass, Route, Spec

_GLOBALS = ("forward", "stage", "seal", "sealed")


def cell(route: Route, *, fused: bool, is_stage: bool = False) -> nn.Cell:
    """The route's Cell, which returns the pass's outputs and then any bits.

    It owns no Parameter, since `bprop` would leave one a gradient of zeros.
    """
    work, planned = route.forward, route.plan
    if fused:
        forward, call = custom.function(work), "forward({})"
    else:
        forward = portable.function(work.graph, work.usage())
        call = f"forward(ms.{work.compute}, ms.{work.outputs[0].dtype}, {{}})"
    name = Names({*cells.RESERVED, *_GLOBALS}).fresh(work.graph.name)
    text = cells.cell_source(
        name,
        route.work.graph,
        planned.backward,
        f"sealed({call})" if is_stage else call,
        [f"stage({index})({{}})" for index in range(len(planned.backward.stages))],
        bits=planned.bits,
        reserved=_GLOBALS,
    )
    if is_stage:
        parts = [f"seal(parts[{index}], parts[{index}])" for index in range(len(work.outputs))]
        text += cells.define("def sealed(parts)", [f"return {cells.as_tuple(parts)}"])
    scope = {"forward": forward, "stage": _stage_maker(route, fused), "seal": _Seal()}
    return getattr(portable.load(text, scope), name)()


def _stage_maker(route: Route, fused: bool) -> Callable[[int], Any]:
    """A function from a stage's number to its Cell. Stages have stages, so each is made when first needed."""
    made: dict[int, nn.Cell] = {}

    def stage(index: int) -> nn.Cell:
        if index not in made:
            made[index] = _stage_cell(list(route.stages.values())[index], fused)
        return made[index]

    maker: Callable[[int], Any] = ms.constexpr(stage, reuse_result=False)
    return maker


def _stage_cell(work: Pass, fused: bool) -> nn.Cell:
    if not fused:
        # The Cell that calls it does the sums.
        work = replace(work, outputs=[Spec(work.frame.shape, work.compute)] * len(work.outputs))
    dtypes = [spec.dtype for spec in work.inputs]
    wanted = [position for position, dtype in enumerate(dtypes) if dtype != BITS]
    return cell(Route(work, wanted, dtypes, with_bits=fused), fused=fused, is_stage=True)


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
