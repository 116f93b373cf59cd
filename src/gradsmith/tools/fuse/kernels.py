"""The op that takes a module's place, and its fitting to one kind of call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradsmith.adapters import axes
from gradsmith.compiler.graph import leaves_of
from gradsmith.tools.fuse.calls import ModuleCall, Observation
from gradsmith.tools.lift import building
from gradsmith.tools.lift.parameters import OpParameter


class FusedOp:
    """The op of one observation. It serves every call whose own observation has the same formulas."""

    def __init__(self, call: ModuleCall, observation: Observation):
        traced, self._formulas = observation.traced, observation.formulas
        used = leaves_of(traced.formulas).union(traced.gradients)
        # The data comes first, since that decides the dtype of the result.
        order = sorted(range(len(call.names)), key=lambda position: position != call.data)
        self.inputs = [call.names[i] for i in order if traced.leaves[call.names[i]] in used or i == call.data]
        widen = any(one.dtype_name == "float32" for one in observation.finishes)
        listed = [OpParameter(name, 0, False) for name in self.inputs]
        self.op = building.op(type(call.module).__name__, listed, traced, widen)
        # A rule has lost the module's `detach`s and inner rules, which a second derivative may need. This
        # is None until it has been tried.
        self.has_second_derivative: bool | None = None

    def fitted(self, call: ModuleCall, observation: Observation) -> "Fitted | None":
        """What to run for this kind of call, or None if its formulas or its result's shape are others."""
        is_same = all(self._formulas.get(name, 0) == one for name, one in observation.formulas.items())
        if not is_same or not set(call.names).issuperset(self.inputs):
            return None
        positions = [call.names.index(name) for name in self.inputs]
        shapes = [observation.traced.shapes.get(name) for name in self.inputs]
        own = (call.adapter.shape_of(call.tensors[position]) for position in positions)
        if axes.joined(used or stored for used, stored in zip(shapes, own, strict=True)) != observation.shape:
            return None
        # The kernel's backward reads its inputs, where the module's may have kept only what it made of them.
        # So an observer that then updates a scale in place would change the gradient.
        largest = max(call.sizes) if call.wanted() else 0
        copies = [call.sizes[position] < largest for position in positions]
        return Fitted(self, list(map(_Input, positions, shapes, copies)), observation)


class _Input(NamedTuple):
    """Where an input of the op comes from: one of the call's tensors, reshaped and copied if need be."""

    position: int
    shape: axes.Shape | None
    is_copied: bool

    def of(self, tensors: Sequence[Any]) -> Any:
        tensor = tensors[self.position].clone() if self.is_copied else tensors[self.position]
        return tensor.reshape(self.shape) if self.shape else tensor


class Fitted:
    """A function from a call's tensors to what the module would return."""

    def __init__(self, kernel: FusedOp, inputs: list[_Input], observation: Observation):
        self._op, self._inputs = kernel.op, inputs
        self._container, self._finishes = observation.container, observation.finishes
        # Its calls since it was last compared with the module's own code.
        self.unchecked = 0

    def __call__(self, tensors: Sequence[Any]) -> Any:
        results = self._op(*[one.of(tensors) for one in self._inputs])
        if self._container is None:
            return self._finishes[0](results)
        pairs = zip(self._finishes, results if type(results) is tuple else (results,), strict=True)
        return self._container(finish(result) for finish, result in pairs)


def listed(result: Any) -> Sequence[Any]:
    """The tensors that a module has returned."""
    return result if type(result) in (tuple, list) else (result,)
