"""The way into a framework: what calling an op, `op.vjp` and `op.explain` do, written once."""

import contextlib
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.compiler.differentiate import differentiate
from gradsmith.compiler.program import Program
from gradsmith.language.definition import Definition
from gradsmith.language.value import as_float
from gradsmith.runtime import operands
from gradsmith.runtime.backend import Backend
from gradsmith.runtime.call import Call
from gradsmith.runtime.explain import explanation
from gradsmith.runtime.portable import Tensor

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]


class Entry(Backend):
    """The base class of every back end.

    By itself it takes the portable path. A framework with kernels overrides `forward` and `gradients`, and
    may put a shortcut for repeated calls in front of `apply`.
    """

    def apply(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Any:
        return self.result(self.bind(definition, args, kwargs))

    def vjp(self, definition: Definition, dy: Any, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
        call = self.bind(definition, args, kwargs)
        dy = self.checked_dy(call, dy)
        gradients = self.gradients(call, self.graph_inputs(call), dy)[: call.program.arity]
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
        shapes = [self.shape_of(value) for value in values]
        try:
            shape = self.broadcast(shapes)
        except ValueError:
            raise operands.not_broadcastable(program, [*map(self.sizes, shapes)]) from None
        names += [dtypes.compute] * len(program.noise)
        shapes = program.with_noise(shapes, self.broadcast)
        return Call(program, values, names, shapes, shape, dtypes, self.place(program, values))

    def checked_dy(self, call: Call, dy: Any) -> Tensor:
        is_number = isinstance(dy, numbers.Real)
        given = as_float(dy) if is_number else self.tensor(dy)
        if given is not None and (
            is_number or re.match("bool|u?int|b?float", self.dtype_of(given) or "float")
        ):
            with contextlib.suppress(ValueError):
                return self.upstream(call, given)
        raise operands.wrong_dy(call.program, dy, self.sizes(call.shape))

    def graph_inputs(self, call: Call) -> list[Any]:
        """A value for each input of the program's graph: the operands, then fresh noise."""
        operands.warn_if_lost(call.program, call.values, call.dtypes.result)
        return [*call.values, *self.noise(call)] if call.program.noise else call.values

    def result(self, call: Call) -> Any:
        return self.returned(call, self.forward(call, self.graph_inputs(call))[0])

    def forward(self, call: Call, values: Sequence[Any]) -> Sequence[Tensor]:
        """The outputs of the program's graph."""
        return self.portable.run(call.task, values)

    def gradients(self, call: Call, values: Sequence[Any], dy: Tensor) -> Sequence[Tensor | None]:
        """A gradient or None for each input of the program's graph."""
        graph = call.program.graph
        backward = differentiate(graph, self.usage(call))
        known = dict(zip((*backward.dys, *graph.inputs), (dy, *values), strict=True))
        outlines = [self.outline(value) for value in values]
        return self.portable.gradients(call.task, backward, known, outlines, call.gradient_dtypes)
