"""The interface that a framework provides, so that ops run on its tensors.

To add a framework:

1. Name its top-level module in `language/kinds.py`, and make its folder in `frameworks/`.
2. Write a `Dialect` (`compiler/source.py`), which spells each primitive in the framework's operators, and
   a `Portable` (`runtime/portable.py`), which runs the generated source under the custom-gradient hook.
3. In `backend.py`, subclass `Entry` (`runtime/entry.py`) with the members of `Backend` below, and name an
   instance `ENTRY`. `frameworks/numpy` is the shortest example. For one with autograd, see `frameworks/jax`.
4. Add `tests/conformance/backends/<name>.py`. The suite fails without it.

Kernels are optional, and need `Fused` below. So are the tools: `gradsmith/adapters` says what each needs.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.plan import Plan, plan
from gradsmith.compiler.program import Program
from gradsmith.language.definition import Definition
from gradsmith.runtime import operands
from gradsmith.runtime.call import Call
from gradsmith.runtime.portable import Portable, Tensor
from gradsmith.runtime.schedule import Expand, Loop, Reduce, Runner


class Backend(Protocol):
    """What the runtime asks of a framework. The abstract members are required, and the rest have defaults."""

    name: str  # of its folder
    portable: Portable

    @abstractmethod
    def tensor(self, value: Any) -> Tensor | None:
        """The value as a dense tensor of this framework, or None if it is not one."""

    @abstractmethod
    def dtype_of(self, tensor: Tensor) -> str | None:
        """The dtype's name, as in NumPy. None for a compiler's stand-in for a number."""

    @abstractmethod
    def noise(self, call: Call) -> list[Tensor]:
        """For each random draw, uniform values in [0, 1) in the compute dtype."""

    @abstractmethod
    def upstream(self, call: Call, dy: Tensor | float) -> Tensor:
        """`dy` as a tensor of the result's shape. Raises a ValueError if it does not broadcast to that."""

    @abstractmethod
    def path(self, call: Call) -> str:
        """For `explain`: the path that the call takes, and why."""

    def operand(self, program: Program, position: int, value: Any) -> Tensor | None:
        """As `tensor`, for an input or option. It raises for a kind that ops refuse, such as a sparse one."""
        return self.tensor(value)

    def deciding(self, program: Program, values: Sequence[Any], names: list[str | None]) -> list[str | None]:
        """The operands' dtypes `names`, with None for each tensor that counts as a number."""
        return names

    def shape_of(self, value: Tensor | float) -> Any:
        return tuple(getattr(value, "shape", ()))

    def broadcast(self, shapes: Sequence[Any], /) -> Any:
        """The shape that they broadcast to. Raises a ValueError if there is none."""
        return operands.broadcast(shapes)

    def sizes(self, shape: Any) -> tuple[Any, ...]:
        """A shape for a message."""
        return tuple(shape)

    def one_step(self, shape: Any, axis: int) -> Any:
        """The shape with size 1 on the negative `axis`."""
        return operands.one_step(shape, axis)

    def is_long(self, size: Any) -> bool:
        """Whether one of `sizes` counts as other than 1. An unknown size does."""
        return not (isinstance(size, int) and size == 1)

    def outline(self, value: Tensor | float) -> Any:
        """What backward keeps of an input, to sum a gradient to its shape."""
        return self.shape_of(value)

    def place(self, program: Program, values: Sequence[Any]) -> Any:
        """See `Call.place`."""
        return None

    def usage(self, call: Call) -> Usage:
        """What backward may rely on, when every tensor among the inputs needs a gradient."""
        return operands.usage(call.tensor_inputs, call.shapes, call.shape)

    def plan(self, call: Call) -> Plan:
        """For `explain`: the plan that the call follows."""
        return plan(call.program.graph, self.usage(call))

    def returned(self, call: Call, tensor: Tensor) -> Any:
        """A result or a gradient, as the caller gets it."""
        return tensor

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether the tensor is part of a graph that keeps Python's values for good."""
        return False

    def prepare(self, definition: Definition) -> None:
        """Readies an op for a compiler that parses Python."""
        return None


class Fused(Protocol):
    """What a framework provides to run a schedule from Python: a function for each kind of step."""

    def loop(self, step: Loop) -> Runner: ...

    def expand(self, step: Expand) -> Runner: ...

    def reduce(self, step: Reduce) -> Runner: ...
