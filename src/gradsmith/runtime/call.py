"""A call of an op whose operands have been checked, and the task that computes it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gradsmith.compiler.graph import Graph, Scan
from gradsmith.compiler.program import Program
from gradsmith.runtime.operands import Dtypes


@dataclass(frozen=True)
class Task:
    """A graph to compute, with its dtypes and no shapes. It is an op's own graph, or a derivative of that."""

    graph: Graph
    compute: str
    result: str
    program: Program  # the op that the graph comes from
    place: Any  # as in the call

    def derived(self, graph: Graph, result: str) -> "Task":
        return Task(graph, self.compute, result, self.program, self.place)

    @property
    def result_dtypes(self) -> list[str]:
        """The dtype of each output. A scan's last states stay in the compute dtype."""
        finals = len(self.graph.finals) if isinstance(self.graph, Scan) else 0
        return [self.result] * (len(self.graph.outputs) - finals) + [self.compute] * finals

    @property
    def constants(self) -> list[int]:
        """The positions of the op's options and noise, which get no gradient of any order."""
        constants = self.program.graph.inputs[self.program.arity :]
        return [position for position, node in enumerate(self.graph.inputs) if node in constants]

    def __repr__(self) -> str:
        return self.graph.name


class Call(NamedTuple):
    """One call of an op, checked. Its shapes are the framework's own, and the runtime never looks inside."""

    program: Program
    values: list[Any]  # for each operand, a tensor or a float
    names: list[str | None]  # the dtype of each operand, or None for a number, and then of each random draw
    shapes: list[Any]  # of each operand, and then of each random draw
    shape: Any  # the result's
    dtypes: Dtypes
    place: Any = None  # where the framework will compute it, such as a device. It is hashable
    extra: Any = None  # the back end's own record of the call, such as JAX's random key

    @property
    def task(self) -> Task:
        return Task(self.program.graph, *self.dtypes, self.program, self.place)

    @property
    def tensor_inputs(self) -> list[int]:
        """The positions of the inputs that can have a gradient."""
        return [position for position in range(self.program.arity) if self.names[position]]

    @property
    def gradient_dtypes(self) -> list[str]:
        return [self.dtypes.of_gradient(name) for name in self.names]

    @property
    def noise_shapes(self) -> list[Any]:
        return self.shapes[len(self.shapes) - len(self.program.noise) :]
