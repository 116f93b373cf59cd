"""What `gs.record` and `gs.diff` ask of each framework's `recording`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]
# Runs forward, and gives the tensors to go backward from, each with its upstream gradient.
Forward = Callable[[], list[tuple[Any, Array]]]


class Tape(Protocol):
    """One forward and backward pass."""

    def run(self, forward: Forward, weights: Sequence[Any]) -> list[Array | None]:
        """The weights' gradients. Those of tapped tensors have been delivered by then."""

    def constant(self, values: Array, dtype: str) -> Any:
        """A tensor of its own, which the model may modify."""

    def tap(self, tensor: Any, deliver: Callable[[Array], None]) -> Any:
        """A copy that needs a gradient, and delivers it if one arrives. None where gradients are off."""

    def hold(self, tensor: Any) -> Any:
        """The tensor as it is now, to go backward from even if it is then modified in place."""
