"""The portable path: an op and its derivatives in a framework's own operators.

Each stage of a backward is a graph too, and is run like the op itself. So derivatives of every order come
from our rules, and never from the framework's, which differ at ties, kinks and NaN.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gradsmith.compiler.differentiate import Backward, Stage
from gradsmith.compiler.graph import Node
from gradsmith.runtime.call import Task

# Any framework's tensor.
Tensor = Any


class Portable(NamedTuple):
    """The three functions that make up a framework's portable path."""

    # The custom-gradient hook. (task, a tensor or a float for each input) -> the outputs, in the task's
    # result dtype and the shape of all the inputs. Their gradients have to come from `gradients` below.
    run: Callable[[Task, Sequence[Tensor]], Sequence[Tensor]]
    # (tensor, outlines) -> the tensor, summed to the shape that the outlines broadcast to.
    sum_to: Callable[[Tensor, Sequence[Any]], Tensor]
    # (tensor, dtype) -> the tensor in that dtype, rounded once.
    round_to: Callable[[Tensor, str], Tensor]

    def gradients(
        self,
        task: Task,
        backward: Backward,
        known: Mapping[Node, Tensor],
        outlines: Sequence[Any],
        dtypes: Sequence[str],
    ) -> list[Tensor | None]:
        """A gradient or None for each input of the task. They can be differentiated in their turn.

        `known` has every leaf that `backward` reads. For each input, `outlines` has what
        `Backend.outline` gives, and `dtypes` the dtype of its gradient.
        """

        def run_stage(stage: Stage, values: list[Tensor]) -> list[Tensor]:
            results = self.run(task.derived(stage.graph, task.compute), values)
            return [
                self.sum_to(result, [outlines[position] for position in like])
                for result, (_, like) in zip(results, stage.sums, strict=True)
            ]

        pairs = zip(backward.run(known, run_stage), dtypes, strict=True)
        return [None if gradient is None else self.round_to(gradient, dtype) for gradient, dtype in pairs]
