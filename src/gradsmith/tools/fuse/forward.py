"""The forward of a fused module. It runs a kernel only for calls that it has seen to equal that kernel."""

import copy
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any, NoReturn

from gradsmith.adapters import Fuser
from gradsmith.adapters.lifting import Inexpressible
from gradsmith.errors import GradsmithError, warn
from gradsmith.tools.fuse.calls import ModuleCall
from gradsmith.tools.fuse.kernels import Fitted, FusedOp, listed
from gradsmith.tools.fuse.snapshot import PLAIN, Snapshot
from gradsmith.tools.lift.exploring import refusing_python_noise

# The calls between two comparisons with the module's own code. The gap doubles from the first to the last.
FIRST_GAP, LAST_GAP = 4, 100
# Each new kind of call costs a trace. Beyond any of these, new kinds run the module's own code.
_MOST_STATES, _MOST_KINDS, _MOST_MISSES = 16, 256, 8


class FusedForward:
    """The callable that a fused module has as its `forward`.

    A kind of call is a set of layouts, plain arguments and modes. Each new kind is traced once.
    """

    def __init__(self, name: str, module: Any, kernel: FusedOp, adapter: Fuser):
        self._name, self._module, self._kernel, self._adapter = name, module, kernel, adapter
        # By the module's settings: a snapshot that keeps them alive, and what to run for each kind of call.
        self._states: dict[Hashable, tuple[Snapshot, dict[Hashable, Fitted | None]]] = {}
        self._misses = 0
        # Other code may have wrapped it, and then goes on calling it.
        self._is_removed = False
        self._current: tuple[Snapshot, dict[Hashable, Fitted | None] | None] | None = None
        self.schedule_checks(FIRST_GAP)

    def schedule_checks(self, gap: int) -> None:
        """Sets the number of calls until the next comparison with the module's own code."""
        self._gap = self._until_check = gap

    def expect(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Decides now what a call like this one will run."""
        self._choice(args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedForward":
        twin = FusedForward(self._name, copy.deepcopy(self._module, memo), self._kernel, self._adapter)
        twin._is_removed = self._is_removed
        return twin

    def __reduce__(self) -> NoReturn:
        raise GradsmithError(
            f"Something holds the forward of the fused `{self._name}`, which cannot be pickled.\n"
            f"Save the `state_dict()`, or call `undo()` on what `gs.fuse` returned before you take its "
            f"forward."
        )

    @property
    def __wrapped__(self) -> Any:
        return type(self._module).forward.__get__(self._module)

    @property
    def __code__(self) -> Any:
        """The module's own code. `torch.export` and others read a forward's parameters from it."""
        return self.__wrapped__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._adapter.is_plain() and not self._is_removed:
            tensors, fitted = self._choice(args, kwargs)
            if fitted is not None:
                result = fitted(tensors)
                if not self._kernel.has_second_derivative:
                    self._adapter.before_second_derivative(listed(result), self._refuse)
                return result
        return type(self._module).forward(self._module, *args, **kwargs)

    def _choice(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Fitted | None]:
        """The call's tensors, and the kernel to run on them, or None for the module's own code."""
        if self._current is None or not self._current[0].is_current():
            self._current = self._look()
        snapshot, kinds = self._current
        if kinds is None:
            return [], None
        layout, given = self._adapter.layout, (*args, *kwargs.values())
        tensors = [one for one in given if not isinstance(one, PLAIN)]
        tensors += [table[key] for _, table, key in snapshot.places]
        layouts = tuple(map(layout, tensors))
        if not layouts or None in layouts:
            return [], None
        plain = [repr(one) if isinstance(one, PLAIN) else None for one in given]
        kind = layouts, self._adapter.mode(tensors[0]), *plain, *kwargs
        if (fitted := kinds.get(kind)) is not None:
            self._until_check -= 1
            # Where kinds take turns, the module's own count could always run out on the same one.
            fitted.unchecked += 1
            is_due = self._until_check <= 0 or fitted.unchecked >= LAST_GAP
            if is_due and self._adapter.backward_pass() is None:
                fitted.unchecked = 0
                fitted = self._checked(snapshot, args, kwargs)
        elif kind not in kinds and len(kinds) < _MOST_KINDS and self._misses < _MOST_MISSES:
            fitted = kinds[kind] = self._fitted(snapshot, args, kwargs, is_new=True)
            if fitted is None:
                # The cause may be one that no guard sees, and then it affects the other kinds too.
                self._misses, self._until_check = self._misses + 1, 0
        return tensors, fitted

    def _look(self) -> tuple[Snapshot, dict[Hashable, Fitted | None] | None]:
        """The module as it is now, and its kinds of call, unless it has to run its own code."""
        snapshot = Snapshot(self._module, self._adapter)
        is_known = snapshot.state in self._states
        if snapshot.obstacles or (not is_known and len(self._states) == _MOST_STATES):
            return snapshot, None
        return snapshot, self._states.setdefault(snapshot.state, (snapshot, {}))[1]

    def _fitted(
        self, snapshot: Snapshot, args: tuple[Any, ...], kwargs: dict[str, Any], is_new: bool = False
    ) -> Fitted | None:
        try:
            call = ModuleCall(self._module, args, kwargs, snapshot, self._adapter)
            # Another thread's draw looks the same, and must not unfuse a module.
            with refusing_python_noise() if is_new else nullcontext():
                return self._kernel.fitted(call, call.read(call.wanted()))
        except Inexpressible:
            return None

    def _checked(self, snapshot: Snapshot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fitted | None:
        self.schedule_checks(min(2 * self._gap, LAST_GAP))
        if (fitted := self._fitted(snapshot, args, kwargs)) is None:
            self.remove()
            warn(
                f"`{self._name}` no longer computes what was fused, so it runs its own code from now on. It "
                f"reads something that has changed, such as a global, and up to {LAST_GAP} of its latest "
                f"calls have used the old value.\nMake that an attribute of the module, and fuse again."
            )
        return fitted

    def _refuse(self) -> None:
        self.remove()
        raise GradsmithError(
            f"Backward has `create_graph=True`, and the second derivative of the fused `{self._name}` is not "
            f"that of its own code.\nIt is now unfused, so run forward again. To unfuse every module, call "
            f"`undo()` on what `gs.fuse` returned."
        )

    def install(self) -> None:
        self._is_removed = False
        self._adapter.set_forward(self._module, self)

    def remove(self) -> None:
        self._is_removed = True
        if vars(self._module).get("forward") is self:
            self._adapter.set_forward(self._module, None)
