"""The forward of a fused module. It runs a kernel only for calls that it has seen to equal that kernel."""

import inspect
from collections.abc import Hashable
from typing import Any

from gradsmith.adapters import Fuser
from gradsmith.adapters.lifting import Inexpressible
from gradsmith.errors import GradsmithError, warn
from gradsmith.tools.fuse.calls import Call
from gradsmith.tools.fuse.kernels import Fitted, Kernel, listed
from gradsmith.tools.fuse.snapshot import PLAIN, Snapshot

# The calls between two comparisons with the module's own code. The gap doubles from the first to the last.
FIRST_GAP, LAST_GAP = 4, 100
# Each new kind of call costs a trace. Beyond any of these, new kinds run the module's own code.
_MOST_STATES, _MOST_KINDS, _MOST_MISSES = 16, 256, 8


class FusedForward:
    """The callable that a fused module has as its `forward`."""

    def __init__(self, name: str, module: Any, kernel: Kernel, adapter: Fuser):
        self._name, self._module, self._kernel, self._adapter = name, module, kernel, adapter
        # By the module's settings: a snapshot that keeps them alive, and what to run for each kind of call.
        self._states: dict[Hashable, tuple[Snapshot, dict[Hashable, Fitted | None]]] = {}
        self._misses = 0
        self._current: tuple[Snapshot, dict[Hashable, Fitted | None] | None] | None = None
        self.schedule_checks(FIRST_GAP)

    def schedule_checks(self, gap: int) -> None:
        self._gap = self._until_check = gap

    def expect(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Decides now what a call like this one will run."""
        self._choice(args, kwargs)

    def for_copy(self, module: Any) -> "FusedForward":
        return FusedForward(self._name, module, self._kernel, self._adapter)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self._module).forward.__get__(self._module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._adapter.is_plain():
            tensors, fitted = self._choice(args, kwargs)
            if fitted is not None:
                result = fitted(tensors)
                if not self._kernel.has_second_derivative:
                    self._adapter.before_second_derivative(listed(result), self._refuse)
                return result
        return type(self._module).forward(self._module, *args, **kwargs)

    def _choice(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Fitted | None]:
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
            if self._until_check <= 0 and self._adapter.backward_pass() is None:
                fitted = self._checked(snapshot, args, kwargs)
        elif kind not in kinds and len(kinds) < _MOST_KINDS and self._misses < _MOST_MISSES:
            fitted = kinds[kind] = self._fitted(snapshot, args, kwargs)
            if fitted is None:
                # The cause may be one that no guard sees, and then it affects the other kinds too.
                self._misses, self._until_check = self._misses + 1, 0
        return tensors, fitted

    def _look(self) -> tuple[Snapshot, dict[Hashable, Fitted | None] | None]:
        """The module as it is now, and its kinds of call, unless it has to run its own code."""
        snapshot = Snapshot(self._module, self._adapter)
        is_known = snapshot.state in self._states
        if snapshot.has_inner_hooks or (not is_known and len(self._states) == _MOST_STATES):
            return snapshot, None
        return snapshot, self._states.setdefault(snapshot.state, (snapshot, {}))[1]

    def _fitted(self, snapshot: Snapshot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fitted | None:
        try:
            call = Call(self._module, args, kwargs, snapshot, self._adapter)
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
        self._adapter.set_forward(self._module, self)

    def remove(self) -> None:
        if vars(self._module).get("forward") is self:
            self._adapter.set_forward(self._module, None)
