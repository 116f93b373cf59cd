"""A scan on the portable path: its step, evaluated in a loop. Only MXNet differentiates this loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gradsmith.compiler.graph import Graph, Node, Scan
from gradsmith.runtime.portable import Tensor


@dataclass(frozen=True)
class Stepper:
    """One scan on one framework's tensors. Every value of a step keeps a time axis of size 1."""

    scan: Scan
    # (graph, a tensor or a float for each input) -> the outputs, in the compute dtype and one step's shape.
    evaluate: Callable[[Graph, Sequence[Any]], Sequence[Tensor]]

    def first(self, known: dict[Node, Any]) -> list[Tensor]:
        """The first states."""
        states = self.scan.states
        return list(self.evaluate(self.scan.start, [known.get(state, 0.0) for state in states]))

    def sequences(self, known: dict[Node, Any]) -> list[Node]:
        """The inputs that may differ from step to step."""
        axis, shapes = self.scan.axis, {node: getattr(value, "shape", ()) for node, value in known.items()}
        timed = [
            node for node, shape in shapes.items() if len(shape) >= -axis and node not in self.scan.states
        ]
        return [node for node in timed if shapes[node][axis] != 1]

    def step(self, known: dict[Node, Any], states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The next states, and this step's results. `known` has this step's value of each input."""
        scan, known = self.scan, {**known, **dict(zip(self.scan.states, states, strict=True))}
        outputs = list(self.evaluate(scan.step, [known[node] for node in scan.step.inputs]))
        return outputs[scan.sequences :], outputs[: scan.sequences]

    def run(
        self,
        values: Sequence[Any],
        length: int,
        joined: Callable[[list[Tensor]], Tensor],
        split: Callable[[Tensor], Sequence[Tensor]] | None = None,
    ) -> list[Tensor]:
        """The scan's outputs, from a Python loop.

        `joined` concatenates steps, of which there may be none. `split` cuts a sequence into all its steps at
        once. Without it, each step is sliced out in its turn.
        """
        scan = self.scan
        known = dict(zip(scan.inputs, values, strict=True))
        if scan.history:
            earlier, leaves = scan.history
            past = Stepper(earlier, self.evaluate).run(
                [known[node] for node in earlier.inputs], length, joined
            )
            known.update(zip(leaves, past, strict=True))
        states, sequences = self.first(known), self.sequences(known)
        pieces = {node: split(known[node]) for node in sequences} if split and length else {}
        steps: list[list[Tensor]] = [[]] * length
        for time in reversed(range(length)) if scan.is_reversed else range(length):
            index = (..., slice(time, time + 1), *[slice(None)] * (-1 - scan.axis))
            now = {node: pieces[node][time] if pieces else known[node][index] for node in sequences}
            states, steps[time] = self.step({**known, **now}, states)
        results = [joined([step[output] for step in steps]) for output in range(scan.sequences)]
        return [*results, *(states[index] for index in scan.finals)]
