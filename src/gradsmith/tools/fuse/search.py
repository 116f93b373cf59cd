"""The search of a model, from the top down, for the largest modules that are worth fusing."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from gradsmith.adapters import Fuser
from gradsmith.adapters.lifting import Inexpressible
from gradsmith.errors import GradsmithError
from gradsmith.tools.fuse import trials
from gradsmith.tools.fuse.calls import ModuleCall, Observation
from gradsmith.tools.fuse.forward import FIRST_GAP, FusedForward
from gradsmith.tools.fuse.kernels import FusedOp
from gradsmith.tools.fuse.report import FusedModule, LeftAlone
from gradsmith.tools.fuse.snapshot import Snapshot
from gradsmith.tools.lift.exploring import place_of, refusing_python_noise
from gradsmith.tools.model.tree import Tree, joined, label

# A smaller gain could be chance.
_LEAST_GAIN = 1.15


class FirstCall(NamedTuple):
    """Copies of the arguments that a module first got in the model's run."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Whether the model went on to overwrite the largest argument of this call or a later one.
    is_overwritten: bool = False


class Search:
    """A finished search, with its results in `fused` and `left`. It has installed no forward yet."""

    def __init__(self, tree: Tree[Fuser], calls: Mapping[str, FirstCall]):
        self._tree, self._adapter, self._calls = tree, tree.adapter, calls
        self.fused: list[FusedModule] = []
        self.left: list[LeftAlone] = []
        # Modules with the same formulas share a kernel, and with the same layouts their trials too.
        self._kernels: dict[Hashable, FusedOp] = {}
        self._verdicts: dict[Hashable, trials.Times | Inexpressible] = {}
        pending, seen = [""], set()
        while pending:
            if (name := tree.first_names[pending.pop()]) not in seen:
                seen.add(name)
                if name not in calls or not self._fuses(name):
                    pending += [
                        joined(name, key) for key in reversed(list(tree.adapter.children(tree.modules[name])))
                    ]

    def _fuses(self, name: str) -> bool:
        module = self._tree.modules[name]
        try:
            self.fused.append(self._examined(name, module))
        except Inexpressible as error:
            self.left.append(LeftAlone(name, type(module).__name__, f"{error.action}{place_of(error)}"))
            return False
        return True

    def _examined(self, name: str, module: Any) -> FusedModule:
        if "forward" in vars(module):
            raise Inexpressible("has a `forward` that other code has put on it")
        if (snapshot := Snapshot(module, self._adapter)).obstacles:
            raise Inexpressible(snapshot.obstacles[0])
        args, kwargs, is_overwritten = self._calls[name]
        call = ModuleCall(module, args, kwargs, snapshot, self._adapter)
        if not call.tensors:
            raise Inexpressible("reads no tensor")
        with refusing_python_noise():
            wanted, observation = _widest(call)
        if observation.traced.notes.operators < 2 or any(
            one.op == "leaf" for one in observation.traced.values
        ):
            raise Inexpressible("runs one operator at most, or returns a tensor as it is")
        if is_overwritten and call.wanted():
            raise Inexpressible(
                "has an input that is later overwritten, and a kernel's backward would read it"
            )
        formulas = tuple(observation.formulas.items())
        key = formulas, *map(self._adapter.layout, call.tensors)
        if formulas not in self._kernels:
            self._kernels[formulas] = FusedOp(call, observation)
        forward = FusedForward(label(name), module, self._kernels[formulas], self._adapter)
        if key not in self._verdicts:
            try:
                self._verdicts[key] = _tried(call, wanted, observation, self._kernels[formulas], forward)
            except Inexpressible as error:
                self._verdicts[key] = error
            except GradsmithError as error:
                self._verdicts[key] = Inexpressible(f"gives an op that fails: {str(error).splitlines()[0]}")
        if isinstance(verdict := self._verdicts[key], Inexpressible):
            raise verdict
        forward.expect(args, kwargs)
        forward.schedule_checks(FIRST_GAP)
        return FusedModule(name, type(module).__name__, verdict, forward)


def _widest(call: ModuleCall) -> tuple[list[int], Observation]:
    """The positions that get a gradient, if possible every float argument, and their observation."""
    every, needed = call.wanted(every_argument=True), call.wanted()
    observation = call.read(needed)
    if every != needed and observation.traced.notes.operators > 1:
        try:
            wider = call.read(every)
        except Inexpressible:
            return needed, observation
        if observation.formulas.items() <= wider.formulas.items():
            return every, wider
    return needed, observation


def _tried(
    call: ModuleCall, wanted: list[int], observation: Observation, kernel: FusedOp, forward: FusedForward
) -> trials.Times:
    if (fitted := kernel.fitted(call, observation)) is None:
        raise Inexpressible("returns another shape than its inputs have")
    forward.schedule_checks(sys.maxsize)
    times = trials.times(call, forward)
    if times.own < _LEAST_GAIN * times.fused:
        raise Inexpressible(f"gains too little: fused, it is {times.own / times.fused:.2f}x as fast")
    trials.verify(call, fitted, wanted)
    if kernel.has_second_derivative is None:
        kernel.has_second_derivative = trials.has_second_derivative(call, fitted, wanted)
    return times
