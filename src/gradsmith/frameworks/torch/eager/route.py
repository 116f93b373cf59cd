"""A route of the runtime, bound to functions on torch's tensors."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradsmith.compiler.graph import Node
from gradsmith.compiler.memo import keep, picker
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import autograd, private, tensors
from gradsmith.frameworks.torch.eager import native
from gradsmith.frameworks.torch.fused import bits, gpu
from gradsmith.frameworks.torch.fused.guards import layout_key
from gradsmith.frameworks.torch.fused.steps import Steps
from gradsmith.language.config import kernels_enabled
from gradsmith.runtime import operands, running
from gradsmith.runtime.call import Call, Task
from gradsmith.runtime.route import Pass, Route, Spec
from gradsmith.runtime.schedule import Runner, Schedule, of_backward, of_pass

# The most layouts of one size that keep a guard. A further one replaces the oldest.
RECENT_LAYOUTS = 4


class BoundRoute:
    """The cached decisions for calls with one layout: what to save, and which kernels to run.

    It holds no tensors, so caching it frees them as usual.
    """

    def __init__(self, call: Call, wanted: Sequence[int], *, with_bits: bool = True):
        self._task = task = call.task
        self.steps = Steps(call.place, kernels_enabled())
        specs = [
            *map(self.steps.spec_of, call.values),
            *(Spec(shape, task.compute) for shape in call.noise_shapes),
        ]
        work = Pass.over(task.graph, task.compute, specs, task.result)
        self.route = route = Route(work, wanted, call.gradient_dtypes, with_bits=with_bits)
        self.wanted, self.result = bool(wanted), task.result
        self.is_tuple, self.lost = call.program.is_tuple, operands.ROUNDS_TO_ZERO[task.result]
        self.number_inputs = [i for i in range(call.program.arity) if not call.names[i]]
        # With a strong reference to itself, a route that left the cache would wait for the garbage collector.
        self.forward: Runner = partial(BoundRoute._first_forward, weakref.proxy(self))

        plan, inputs = route.plan, task.graph.inputs
        saved = [position for position in plan.saved if call.names[position]]
        numbers = [position for position in plan.saved if not call.names[position]]
        first_bit = len(inputs) + len(work.outputs)
        # From the values, followed by forward's outputs.
        self.to_save = picker([*saved, *range(first_bit, first_bit + len(plan.bits))])
        self.numbers = picker(numbers)
        self._kept = [*(inputs[i] for i in saved), *plan.bits, *(inputs[i] for i in numbers)]
        self._backwards = {frozenset[int](): BoundBackward(task, route, self.steps, self._kept)}
        self.backward_for = self._backwards[frozenset()].backward_for

    def path(self) -> str:
        """The path that the route takes and why, in words for `explain`."""
        if (reason := self.steps.why_no_kernel(self.route.forward)) is not None:
            return f"portable, because {reason}"
        path = gpu.PATH if gpu.serves(self.steps.device) else _cpu_path()
        reason = next(filter(None, map(self.steps.why_no_kernel, self.route.stages.values())), None)
        return path if reason is None else f"{path}. Backward is portable, because {reason}"

    def gradients(
        self, dys: Sequence[Tensor | None], saved: Sequence[Tensor], numbers: Sequence[float]
    ) -> Sequence[Any]:
        """Runs backward for any number of results, of which some may have no `dy`."""
        given = (*(dy for dy in dys if dy is not None), *saved)
        return self.backward(dys).backward_for(given, tuple(numbers))((*given, *numbers))

    def backward(self, dys: Sequence[Tensor | None]) -> "BoundBackward":
        """The backward from those results that have a `dy`."""
        if (unused := operands.unused(dys)) not in self._backwards:
            self._backwards[unused] = BoundBackward(
                self._task, self.route.without(unused), self.steps, self._kept
            )
        return self._backwards[unused]

    def schedule(self) -> Schedule:
        """The schedule of forward."""
        return of_pass(self.route.forward, self.steps.abilities)

    def _first_forward(self, values: Sequence[Any]) -> Sequence[Tensor]:
        self.forward = _bound(self.schedule(), self.steps)
        return self.forward(values)


class BoundBackward:
    """A route's backward, for whatever layouts its tensors come back in.

    It takes each `dy`, the saved tensors, the bits and the numbers. It returns None for the route, which is
    the first argument of the autograd Function, and then a gradient for each input of the graph.
    """

    def __init__(self, task: Task, route: Route, steps: Steps, kept: Sequence[Node]):
        self._task, self.route, self._steps = task, route, steps
        self._leaves = [*(dy for dy in route.plan.backward.dys if dy in route.given), *kept]
        self._backwards: dict[object, Runner] = {}
        # A guard, whether kernels were on, and the backward for both. The newest is first.
        self._recent: tuple[tuple[Callable[..., bool], bool, Runner], ...] = ()

    def backward_for(self, given: tuple[Tensor, ...], numbers: tuple[float, ...]) -> Runner:
        """The function that runs backward on these tensors.

        It is chosen anew for each call: a hook may have handed back anything, and the mode may have changed.
        """
        if torch.is_grad_enabled() or not private.seems_plain_mode():
            return self._portable
        for are_alike, kernels, backward in self._recent:
            if are_alike(*given) and kernels is kernels_enabled():
                return backward
        values = given + numbers
        if not private.is_plain_mode() or (key := layout_key(values)) is None:
            return self._portable
        backward = self._backwards.get(key) or keep(self._backwards, key, self._new_backward(values))
        recent = (private.tensor_guard(given), kernels_enabled(), backward), *self._recent
        self._recent = recent[:RECENT_LAYOUTS]
        return backward

    def _check_shapes(self, values: Sequence[Any]) -> None:
        for node, value in zip(self._leaves, values, strict=True):
            shape = (
                bits.shape_for(self.route.work.frame) if node.is_condition else self.route.given[node].shape
            )
            if isinstance(value, Tensor) and value.shape != shape:
                raise GradsmithError(
                    f"Backward of `{self._task.graph.name}` expected `{node.attr}` in the shape {shape}, and "
                    f"got {tuple(value.shape)}.\nA saved-tensor hook must keep shapes, and under "
                    f"checkpointing it must also keep the memory layout of the checkpoint's inputs."
                )

    def _portable(self, values: Sequence[Any]) -> tuple[Tensor | None, ...]:
        self._check_shapes(values)
        route = self.route
        known = {
            node: bits.unpack(value, route.work.frame, self._steps.device) if node.is_condition else value
            for node, value in zip(self._leaves, values, strict=True)
        }
        shapes = [spec.shape for spec in route.work.inputs]
        return (
            None,
            *autograd.PORTABLE.gradients(self._task, route.plan.backward, known, shapes, route.dtypes),
        )

    def _new_backward(self, values: Sequence[Any]) -> Runner:
        if (planned := self.schedule(values)) is not None:
            return _bound(planned._replace(results=(None, *planned.results)), self._steps)
        if not any(odd := self._odd_bits(values)):
            return self._portable

        def mended(values: Sequence[Any]) -> list[Any]:
            return [v.to(torch.uint8).contiguous() if bad else v for v, bad in zip(values, odd, strict=True)]

        run = self._new_backward(mended(values))
        return lambda values: run(mended(values))

    def schedule(self, values: Sequence[Any]) -> Schedule | None:
        """The schedule for values that are laid out like these, or None if no kernel can read them."""
        self._check_shapes(values)
        is_elsewhere = any(tensors.has_device(one) and one.device != self._steps.device for one in values)
        if is_elsewhere or any(self._odd_bits(values)):
            return None
        given = {
            node: self.route.given[node] if node.is_condition else self._steps.spec_of(value)
            for node, value in zip(self._leaves, values, strict=True)
        }
        return self._passed_on(given) or of_backward(self.route, given, self._steps.abilities)

    def _odd_bits(self, values: Sequence[Any]) -> list[bool]:
        """For each value, whether it holds bits that a saved-tensor hook has converted or spaced out."""
        pairs = zip(self._leaves, values, strict=True)
        return [node.is_condition and (v.dtype != torch.uint8 or not v.is_contiguous()) for node, v in pairs]

    def _passed_on(self, given: dict[Node, Spec]) -> Schedule | None:
        """An empty schedule, if the one gradient is `dy` itself. torch's addition makes no copy either."""
        backward, passes = self.route.plan.backward, list(self.route.stages.values())
        if len(passes) != 1 or len(backward.dys) != 1 or passes[0].graph.outputs != backward.dys[:1]:
            return None
        results = tuple(None if node is None else 0 for node in backward.gradients)
        fits = passes[0].outputs[0][:2] == given[backward.dys[0]][:2]
        return Schedule((), tuple(given.values()), results) if fits else None


def _bound(planned: Schedule, steps: Steps) -> Runner:
    runners = running.runners(planned, steps)
    if len(runners) == 1 and (launch := getattr(runners[0], "launch", None)):
        (only,) = planned.steps
        run: Runner = launch.runner(only.inputs, only.outputs[0], planned.results)
        return run
    return running.joined(planned, runners)


def _cpu_path() -> str:
    from gradsmith.frameworks.torch.fused import threads

    pool = "on torch's thread pool" if threads.pool() else "run serially as torch's thread pool was not found"
    reason = "the inputs are plain CPU tensors in eager mode"
    return f"fused CPU kernels, because {reason}; {pool}; with {native.status()}"
