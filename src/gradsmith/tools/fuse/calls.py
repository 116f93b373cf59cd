"""One call of a module, which can be run on the side: traced or repeated, and leaving no mark."""

import copy
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gradsmith.adapters import Fuser, axes
from gradsmith.adapters.lifting import Branches, BranchTrace, Inexpressible
from gradsmith.adapters.undo import Undo, refill
from gradsmith.compiler.graph import Node, leaf, walk
from gradsmith.compiler.source import Names
from gradsmith.tools.fuse.snapshot import PLAIN, Snapshot
from gradsmith.tools.lift.exploring import Traced, explore

# A run on the side changes a module and patches the framework, so two must not overlap.
_ASIDE = threading.RLock()
_STATEFUL = "updates its own state"


class Observation(NamedTuple):
    """What a trace has shown of one call."""

    traced: Traced
    # The formulas as data that compares equal: the values under None, and then each gradient by its input.
    formulas: dict[str | None, Hashable]
    # The class of the result if it is a tuple or a list, and the shape and the `Fuser.finish` of its tensors.
    container: type | None
    shape: axes.Shape
    finishes: list[Any]


class ModuleCall:
    """A module with its arguments. Its tensors are those among them, and then the module's own."""

    def __init__(
        self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], snapshot: Snapshot, adapter: Fuser
    ):
        self.module, self.snapshot, self.adapter = module, snapshot, adapter
        self._count = len(args)
        self._given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._keys = [key for key, value in self._given.items() if not isinstance(value, PLAIN)]
        self.tensors = [self._given[key] for key in self._keys]
        self.tensors += [place.table[place.key] for place in snapshot.places]
        for value in self.tensors:
            if adapter.layout(value) is None:
                raise Inexpressible(f"takes or holds a `{type(value).__name__}`, which is no plain tensor")
        names = Names(())
        labels = [f"x{key}" if isinstance(key, int) else key for key in self._keys]
        labels += [f"own_{place.name}" for place in snapshot.places]
        self.names = [names.fresh(label) for label in labels]
        self.sizes = [adapter.size(one) for one in self.tensors]
        # The position of the largest argument, if there is one.
        self.data = max(range(len(self._keys)), key=self.sizes.__getitem__, default=None)

    def wanted(self, every_argument: bool = False) -> list[int]:
        """The positions of the tensors that need a gradient, or that may in a later call."""
        return [
            position
            for position, tensor in enumerate(self.tensors)
            if self.adapter.needs_gradient(tensor)
            or (every_argument and position < len(self._keys) and "float" in self.adapter.dtype_of(tensor))
        ]

    def arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        given = {**self._given, **dict(zip(self._keys, tensors, strict=False))}
        return [given.pop(position) for position in range(self._count)], given

    def own_code(self, tensors: Sequence[Any]) -> Any:
        args, kwargs = self.arguments(tensors)
        return type(self.module).forward(self.module, *args, **kwargs)

    @contextmanager
    def aside(self, wanted: Sequence[int] = (), values: Sequence[Any] = ()) -> Iterator[list[Any]]:
        """A block with copies of the tensors, or of `values`. The module has them in place of its own."""
        with _ASIDE, Undo() as undo:
            self.adapter.step_aside(undo)
            tensors = [
                self.adapter.stand_in(one, i in wanted) for i, one in enumerate(values or self.tensors)
            ]
            for table in self.snapshot.tables:
                undo.callback(refill, table, copy.copy(table))
            for place, tensor in zip(self.snapshot.places, tensors[len(self._keys) :], strict=True):
                undo.callback(place.table.__setitem__, place.key, place.table[place.key])
                place.table[place.key] = tensor
            yield tensors

    def read(self, wanted: Sequence[int]) -> Observation:
        """Traces the call. It raises `Inexpressible` unless an op can do all that the call does."""
        leaves = [leaf(name) for name in self.names]
        others = frozenset(node for position, node in enumerate(leaves) if position != self.data)
        scalars = frozenset(node for node, size in zip(leaves, self.sizes, strict=True) if size == 1) & others
        outcomes: list[tuple[type | None, axes.Shape, list[Any]]] = []

        def forward(tensors: Sequence[Any]) -> list[Any]:
            before = self.snapshot.all_identities()
            result = self.own_code(tensors)
            if self.snapshot.all_identities() != before:
                raise Inexpressible(_STATEFUL)
            container = type(result) if type(result) in (tuple, list) and result else None
            results = list(result) if container else [result]
            for one in results:
                if self.adapter.layout(one) is None or "float" not in self.adapter.dtype_of(one):
                    raise Inexpressible("returns something other than float tensors")
            finishes = [self.adapter.finish(one) for one in results]
            outcomes.append((container, self.adapter.shape_of(results[0]), finishes))
            return results

        def run(way: Branches) -> BranchTrace:
            with self.aside() as tensors:
                before = self.snapshot.all_identities()
                trace = self.adapter.lifter.trace(forward, tensors, wanted, way)
                if self.snapshot.all_identities() != before:
                    raise Inexpressible(f"{_STATEFUL} in backward")
                return trace

        traced = explore(run, Branches(leaves, scalars, others, is_literal=True))
        if changed := traced.notes.changed:
            raise Inexpressible(_STATEFUL if max(changed) >= len(self._keys) else "modifies its input")
        if doubts := traced.notes.doubts + traced.notes.ties:
            raise doubts[0]
        if any(outcome != outcomes[0] for outcome in outcomes):
            raise Inexpressible("lets a scalar decide what kind of result it has")
        formulas: dict[str | None, Hashable] = {
            None: (self.adapter.arithmetic(self.tensors), _as_data(traced, traced.values))
        }
        for node in (leaves[position] for position in wanted):
            gradient = traced.gradients.get(node)
            formulas[node.attr] = gradient and _as_data(traced, [*traced.values, gradient])
        return Observation(traced, formulas, *outcomes[0])


def _as_data(traced: Traced, roots: Sequence[Node]) -> Hashable:
    order = {node: index for index, node in enumerate(walk(roots))}
    steps = (
        (node.op, repr(node.attr), *map(order.get, node.args), node in traced.dys and traced.dys.index(node))
        for node in order
    )
    return *steps, *map(order.get, roots)
