"""The way into a framework: what calling an op, `op.vjp` and `op.explain` do, written once."""

import contextlib
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.compiler.differentiate import differentiate
from gradsmith.compiler.extents import Extent
from gradsmith.compiler.graph import Scan
from gradsmith.compiler.program import Program
from gradsmith.language.definition import Definition
from gradsmith.language.value import as_float
from gradsmith.runtime import operands
from gradsmith.runtime.backend import Backend
from gradsmith.runtime.call import Call
from gradsmith.runtime.explain import explanation
from gradsmith.runtime.portable import Tensor
from gradsmith.runtime.scans import timing

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]
_REAL = re.compile("bool|u?int|b?float")


class Entry(Backend):
    """The base class of every back end.

    By itself it takes the portable path. A framework with kernels overrides `forward` and `gradients`, and
    may put a shortcut for repeated calls in front of `apply`.
    """

    def apply(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Any:
        return self.result(self.bind(definition, args, kwargs))

    def vjp(self, definition: Definition, dy: Any, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
        call = self.bind(definition, args, kwargs)
        program, dys = call.program, self.checked_dys(call, dy)
        if all(one is None for one in dys):
            return (None,) * program.arity
        gradients = list(self.gradients(call, self.graph_inputs(call), dys)[: program.arity])
        if isinstance(scan := program.graph, Scan):
            for position in (at for at in scan.positions if gradients[at] is not None):
                gradients[position] = timing.without_time(self, gradients[position], scan.axis)
        return tuple(None if gradient is None else self.returned(call, gradient) for gradient in gradients)

    def explain(self, definition: Definition, args: Arguments, kwargs: Keywords) -> str:
        call = self.bind(definition, args, kwargs)
        listed = call._replace(shapes=[*map(self.sizes, call.shapes)], shape=self.sizes(call.shape))
        return explanation(listed, self.plan(call), self.path(call))

    def bind(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Call:
        return self.check(*definition.bind(args, kwargs))

    def check(self, program: Program, given: Sequence[Any]) -> Call:
        """The call of `program` on these operands. Raises an error that names any that is wrong."""
        values = []
        for position, value in enumerate(given):
            tensor = None if type(value) is float else self.operand(program, position, value)
            values.append(operands.number(program, position, value, self.name) if tensor is None else tensor)
        names = [None if type(value) is float else self.dtype_of(value) for value in values]
        dtypes = operands.dtypes(program, self.deciding(program, values, names))
        if program.timing:
            program, values = timing.fitted(self, program, values)
        shapes = [self.shape_of(value) for value in values]
        try:
            shape = self.broadcast(shapes)
        except ValueError:
            raise operands.not_broadcastable(program, [*map(self.sizes, shapes)]) from None
        if program.reduces:
            program = program.with_extents([self._extent(program, one) for one in shapes])
        call = Call(program, values, names, shapes, shape, dtypes, self.place(program, values))
        if isinstance(scan := program.graph, Scan) and scan.clock:
            clock = timing.clock(self, call, scan)
            values, names, shapes = (
                [*values, clock],
                [*names, dtypes.compute],
                [*shapes, self.shape_of(clock)],
            )
        names += [dtypes.compute] * len(program.noise)
        return Call(
            program, values, names, program.with_noise(shapes, self.broadcast), shape, dtypes, call.place
        )

    def _extent(self, program: Program, shape: Any) -> Extent:
        sizes = self.sizes(shape)
        if any(size is ... for size in sizes):
            raise operands.unknown_rank(program, "has a reduction")
        return tuple(map(self.is_long, sizes))

    def checked_dys(self, call: Call, dy: Any) -> list[Tensor | None]:
        """For each result, its `dy` in its shape, or None."""
        graph = call.program.graph
        if not call.program.is_tuple:
            return [self._checked_dy(call, dy)]
        if not isinstance(dy, tuple | list) or len(dy) != len(graph.outputs):
            raise operands.wrong_dys(call.program)
        count = graph.sequences if isinstance(graph, Scan) else len(dy)
        dys = [None if one is None else self._checked_dy(call, one) for one in dy[:count]]
        if isinstance(graph, Scan):
            step = call._replace(shape=self.one_step(call.shape, graph.axis))
            dys += [None if one is None else self._checked_dy(step, one, graph.axis) for one in dy[count:]]
        return dys

    def _checked_dy(self, call: Call, dy: Any, lacks_axis: int | None = None) -> Tensor:
        is_number = isinstance(dy, numbers.Real)
        given = as_float(dy) if is_number else self.tensor(dy)
        if given is not None and (is_number or re.match(_REAL, self.dtype_of(given) or "float")):
            with contextlib.suppress(ValueError):
                return self.upstream(call, timing.with_time(self, given, lacks_axis) if lacks_axis else given)
        sizes = self.sizes(call.shape)
        raise operands.wrong_dy(
            call.program, dy, [n for axis, n in enumerate(sizes, -len(sizes)) if axis != lacks_axis]
        )

    def graph_inputs(self, call: Call) -> list[Any]:
        """A value for each input of the program's graph: the operands, then fresh noise."""
        operands.warn_if_lost(call.program, call.values, call.dtypes.result)
        return [*call.values, *self.noise(call)] if call.program.noise else call.values

    def result(self, call: Call) -> Any:
        results = self.forward(call, self.graph_inputs(call))
        if not call.program.is_tuple:
            return self.returned(call, results[0])
        if isinstance(scan := call.program.graph, Scan):
            states = (self.last_state(state, scan.axis) for state in results[scan.sequences :])
            results = [*results[: scan.sequences], *states]
        return tuple(self.returned(call, result) for result in results)

    def last_state(self, state: Tensor, axis: int) -> Tensor:
        """A scan's last state as the caller gets it, without its time axis of size 1."""
        return timing.without_time(self, state, axis)

    def forward(self, call: Call, values: Sequence[Any]) -> Sequence[Tensor]:
        """The outputs of the program's graph."""
        return self.portable.run(call.task, values)

    def gradients(
        self, call: Call, values: Sequence[Any], dys: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        """A gradient or None for each input of the program's graph."""
        graph = call.program.graph
        backward = differentiate(graph, self.usage(call)._replace(unused=operands.unused(dys)))
        known = dict(zip((*backward.dys, *graph.inputs), (*dys, *values), strict=True))
        outlines = [self.outline(value) for value in values]
        return self.portable.gradients(call.task, backward, known, outlines, call.gradient_dtypes)
