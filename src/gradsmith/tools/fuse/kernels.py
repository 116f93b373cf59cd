"""The op that takes a module's place, and its fitting to one kind of call."""

from collections.abc import Sequence
from typing import Any

from gradsmith.adapters import axes
from gradsmith.compiler.graph import leaves_of
from gradsmith.tools.fuse.calls import Call, Reading
from gradsmith.tools.lift import building
from gradsmith.tools.lift.parameters import OpParameter


class Kernel:
    """The op of one reading. It serves every call whose own reading has the same formulas."""

    def __init__(self, call: Call, reading: Reading):
        traced, self._formulas = reading.traced, reading.formulas
        used = leaves_of(traced.formulas).union(traced.gradients)
        # The data comes first, since that decides the dtype of the result.
        order = sorted(range(len(call.names)), key=lambda position: position != call.data)
        self.inputs = [call.names[i] for i in order if traced.leaves[call.names[i]] in used or i == call.data]
        widen = any(one.dtype_name == "float32" for one in reading.finishes)
        listed = [OpParameter(name, 0, False) for name in self.inputs]
        self.op = building.op(type(call.module).__name__, listed, traced, widen)
        # A rule has lost the module's `detach`s and inner rules, which a second derivative may need. This
        # is None until it has been tried.
        self.has_second_derivative: bool | None = None

    def fitted(self, call: Call, reading: Reading) -> "Fitted | None":
        is_same = all(self._formulas.get(name, 0) == one for name, one in reading.formulas.items())
        if not is_same or not set(call.names).issuperset(self.inputs):
            return None
        positions = [call.names.index(name) for name in self.inputs]
        shapes = [reading.traced.shapes.get(name) for name in self.inputs]
        own = (call.adapter.shape_of(call.tensors[position]) for position in positions)
        if axes.joined(used or stored for used, stored in zip(shapes, own, strict=True)) != reading.shape:
            return None
        return Fitted(self, list(zip(positions, shapes, strict=True)), reading)


class Fitted:
    """A function from a call's tensors to what the module would return."""

    def __init__(self, kernel: Kernel, inputs: list[tuple[int, axes.Shape | None]], reading: Reading):
        self._op, self._inputs = kernel.op, inputs
        self._container, self._finishes = reading.container, reading.finishes

    def __call__(self, tensors: Sequence[Any]) -> Any:
        results = self._op(*[tensors[i].reshape(shape) if shape else tensors[i] for i, shape in self._inputs])
        if self._container is None:
            return self._finishes[0](results)
        pairs = zip(self._finishes, results if type(results) is tuple else (results,), strict=True)
        return self._container(finish(result) for finish, result in pairs)


def listed(result: Any) -> Sequence[Any]:
    """The tensors that a module has returned."""
    return result if type(result) in (tuple, list) else (result,)
