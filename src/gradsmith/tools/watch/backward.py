"""The gradients of each call, taken from hooks on the nodes of the autograd graph.

A hook on an input would see the gradient from all its consumers. So we find the nodes that the call itself
has made and that lead to the input, and add up what they send. The graph stays as it is.

No hook may hold a node or a tensor: the garbage collector cannot see a cycle through the graph.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from gradsmith.adapters import Watcher
from gradsmith.adapters.watching import LEAF, Edge, ViewBase
from gradsmith.tools.model.tree import parent_of
from gradsmith.tools.watch.journal import Event, Journal, TrainingStep, WatchedCall
from gradsmith.tools.watch.nonfinite import Origins
from gradsmith.tools.watch.statistics import Measurer, Statistics, over_time, size_of, unscaled

Convert = Callable[[Any], Any]


class _BackwardPass:
    """The state of one running backward pass."""

    def __init__(self, scale: float | None, is_full: bool):
        self.scale, self.is_full = scale, is_full
        # The calls that wait for more of their inputs' gradient, innermost last.
        self.waiting: dict[Flow, None] = {}
        self.is_finite = True


class BackwardPasses:
    """The backward passes that are running. Those of checkpoints nest."""

    def __init__(self, journal: Journal, origins: Origins, measure: Measurer, adapter: Watcher):
        self.journal, self._origins, self._measure = journal, origins, measure
        self.adapter = adapter
        self._running: dict[int | None, _BackwardPass] = {}
        self.ran = False
        # Equal events are one object, or the garbage collector would walk a dozen more for each call.
        self._event = cache(Event)
        # The keys of the leaves that the watched calls lead to.
        self.leaves: set[Hashable] = set()
        # The keys of the edges whose gradient is multiplied by zero on purpose.
        self.muted: set[Hashable] = set()

    def mute(self, node: Any, since: int) -> None:
        """Notes all that leads to `node`, back to the start of a call."""
        stack = [node]
        while stack:
            for source, slot in stack.pop().next_functions:
                if source is not None and (key := self.adapter.key_of(source, slot)) not in self.muted:
                    self.muted.add(key)
                    stack += [source] * (self.adapter.serial_of(source) >= since)

    def current(self) -> _BackwardPass:
        number = self.adapter.backward_pass()
        if number not in self._running:
            scaler = self.journal.options.scaler
            scale = None if scaler is None else self.adapter.scale_of(scaler)
            self._running[number] = _BackwardPass(scale, self.adapter.is_full_pass())
            self.ran = self.journal.saw_backward = True
            self.journal.expects_grads |= self._running[number].is_full
            self.adapter.after_pass(partial(self._end, number))
        return self._running[number]

    def _end(self, number: int | None) -> None:
        if number in self._running:
            self._settle(self._running[number])
            del self._running[number]

    def _settle(self, running: _BackwardPass) -> None:
        for flow in reversed(list(running.waiting)):
            flow.finish()

    def abandon(self) -> None:
        """Drops what a pass that raised has left behind."""
        for running in self._running.values():
            for flow in running.waiting:
                flow.clear()
        self._running.clear()
        self.leaves.clear()
        self.muted.clear()

    def log(self, step: TrainingStep, hook: str, name: str) -> None:
        step.events.append(self._event(hook, name, self.adapter.grad_enabled()))

    def measure(self, gradient: Any) -> Statistics:
        return unscaled(self._measure(gradient), self.current().scale or 1)

    def check(
        self, figures: Statistics, maker: WatchedCall | str, place: str, is_summed: bool = False
    ) -> None:
        """Reports the first gradient of a pass that is not finite.

        With `is_summed` it has come from several calls, whose own shares may show the cause.
        """
        running = self.current()
        if not figures.nonfinite or not running.is_finite:
            return
        for flow in reversed(list(running.waiting)) if is_summed else ():
            flow.publish_so_far()
        if running.is_finite:
            running.is_finite = False
            self._origins.gradient(maker, figures, place, running.scale)

    def parameter(self, step: TrainingStep, name: str, key: Hashable, gradient: Any) -> None:
        self.log(step, "post_accumulate_grad", name)
        self.journal.expects_grads = True
        # The user's own hook may have taken the gradient already.
        figures = None if gradient is None else self.measure(gradient)
        is_zero = figures is not None and figures.zeros == size_of(figures)
        if is_zero and self.adapter.zeros_for_unused and key not in self.leaves:
            return
        self.journal.reached.add(name)
        if figures is None:
            return
        if not is_zero or key in self.muted:
            self.journal.moved.add(name)
        step.grads[name] = self.journal.grads[name] = figures
        if figures.nonfinite:
            owner = parent_of(name)
            call = next((call for call in step.calls if call.name == owner), owner)
            self.check(figures, call, f"the gradient of `{name}`", is_summed=True)


class Tap:
    """The gradient of one result, which a call and the parents that hand it on have in common."""

    def __init__(self, passes: BackwardPasses, step: TrainingStep, edge: Edge, base: ViewBase | None):
        self._passes = passes
        self.listeners: list[tuple[Flow, str]] = []
        self.base_key = base.edge.key if base else None
        self._is_modified = base.is_modified if base else lambda: False
        for place, if_modified in [(edge, False), *([(base.edge, True)] if base else [])]:
            hook = partial(self._arrive, place.slot, place.convert, if_modified)
            step.handles.append(passes.adapter.hook_node(place.node, hook, before=True))

    def _arrive(self, slot: int, convert: Convert, if_modified: bool, gradients: tuple[Any, ...]) -> None:
        if gradients[slot] is None or self._is_modified() != if_modified:
            return
        gradient = convert(gradients[slot])
        figures = self._passes.measure(gradient)
        for flow, path in reversed(self.listeners):
            flow.receive(path, gradient, figures)
            if if_modified:
                flow.bypass(path, figures)
        outermost = self.listeners[-1][0].call
        place = f"the gradient that it sends to `{outermost.name}`" if outermost.name else "its gradient"
        self._passes.check(figures, outermost._parent or "(loss)", place, is_summed=True)


class Flow:
    """One call's part in a backward pass."""

    def __init__(self, passes: BackwardPasses, step: TrainingStep, call: WatchedCall):
        self._passes, self._step, self.call = passes, step, call
        self._pass: _BackwardPass | None = None
        # The paths of each input, and how many edges lead to it.
        self._paths: dict[Hashable, list[str]] = {}
        self._edges: Counter[Hashable] = Counter()
        # The paths of the input and the result that `blocked` compares.
        self.compared: tuple[str, str] | None = None
        # From the path of a result to that of the input which it is a view of.
        self.views: dict[str, str] = {}
        self.clear()

    def clear(self) -> None:
        self._sums: dict[Hashable, Any] = {}
        self._missing: Counter[Hashable] = Counter()
        self._live = 0
        self._mask: Any = None

    def attach(self, roots: Iterable[Any], since: int, inputs: Mapping[str, list[Edge]]) -> None:
        """Hooks the call's nodes that lead to its inputs. An input's own edge precedes any stand-in."""
        targets: dict[Hashable, dict[Hashable, Convert]] = {}
        for path, edges in inputs.items():
            self._paths.setdefault(edges[0].key, []).append(path)
            for edge in edges:
                targets.setdefault(edge.key, {})[edges[0].key] = edge.convert
        for node, found in self._consumers(roots, since, targets):
            parts = [(index, key, convert) for index, target in found for key, convert in target.items()]
            self._edges.update(key for _, key, _ in parts)
            self._step.handles.append(
                self._passes.adapter.hook_node(node, partial(self._send, parts), before=False)
            )

    def leads_to(self, path: str) -> bool:
        """Whether the call's own nodes lead to this input."""
        return any(path in paths and self._edges[key] for key, paths in self._paths.items())

    def _consumers(
        self, roots: Iterable[Any], since: int, targets: Mapping[Hashable, Any]
    ) -> Iterator[tuple[Any, list[tuple[int, Any]]]]:
        adapter, seen, stack = self._passes.adapter, set(), list(roots)
        while stack:
            node = stack.pop()
            serial = adapter.serial_of(node)
            if serial == LEAF and adapter.zeros_for_unused:
                self._passes.leaves.add(adapter.key_of(node, 0))
            if not since <= serial < LEAF or serial in seen:
                continue
            seen.add(serial)
            if adapter.is_muting(node):
                self._passes.mute(node, since)
            found = []
            for index, (source, slot) in enumerate(node.next_functions):
                if source is not None:
                    target = targets.get(adapter.key_of(source, slot))
                    if target is None:
                        stack.append(source)
                    else:
                        found.append((index, target))
            if found:
                yield node, found

    def _begin(self) -> _BackwardPass:
        running = self._passes.current()
        if running is not self._pass:
            self._pass = running
            self.clear()
            self._missing.update(self._edges)
            self.call.output_grads, self.call.input_grads, self.call.blocked = {}, {}, None
            running.waiting[self] = None
            self._passes.log(self._step, "backward_pre", self.call.name)
        return running

    def receive(self, path: str, gradient: Any, figures: Statistics) -> None:
        self._begin()
        self.call.output_grads[path] = figures
        if self.call._axis is not None and path == next(iter(self.call.outputs)):
            norms = over_time(self._passes.adapter.to_numpy(gradient), self.call._axis, of_norms=True)
            self.call._norms = [norm / (self._passes.current().scale or 1) for norm in norms]
        if self.compared is not None and path == self.compared[1] and not np.isnan(figures.norm):
            self._live = size_of(figures) - figures.zeros
            if self._live and figures.zeros:
                self._mask = self._passes.adapter.to_numpy(gradient) != 0

    def bypass(self, path: str, figures: Statistics) -> None:
        """Takes the gradient of a view that was modified in place, which skips the call's own nodes."""
        if (source := self.views.get(path)) is None:
            return
        if size_of(self.call.inputs[source]) == size_of(figures):
            self.call.input_grads[source] = replace(figures, shape=self.call.inputs[source].shape)
            if self._live and self.compared == (source, path):
                self.call.blocked, self.call._live = 0.0, (self._live, self._live)
        self._live = 0

    def _send(
        self, parts: list[tuple[int, Hashable, Convert]], gradients: tuple[Any, ...], incoming: object
    ) -> None:
        running = self._begin()
        for index, key, convert in parts:
            if gradients[index] is not None:
                part = convert(gradients[index])
                self._sums[key] = (
                    self._passes.adapter.add(self._sums[key], part) if key in self._sums else part
                )
            self._missing[key] -= 1
            if not self._missing[key] and key in self._sums:
                self._publish(key, self._sums.pop(key))
        if self in running.waiting and not any(self._missing.values()):
            self.finish()

    def publish_so_far(self) -> None:
        for key, gradient in self._sums.items():
            self._publish(key, gradient)

    def _publish(self, key: Hashable, gradient: Any) -> None:
        figures, paths = self._passes.measure(gradient), self._paths[key]
        self.call.input_grads.update(dict.fromkeys(paths, figures))
        if self._live and self.compared is not None and self.compared[0] in paths:
            stopped = figures.zeros
            if stopped and self._mask is not None:
                stopped = int(np.count_nonzero(self._mask & (self._passes.adapter.to_numpy(gradient) == 0)))
            self.call.blocked = stopped / self._live
            self.call._live = self._live, size_of(figures) - figures.zeros
        self._passes.check(figures, self.call, f"the gradient of its argument `{paths[0]}`")

    def finish(self) -> None:
        assert self._pass is not None
        self.publish_so_far()
        if self._live and self.compared is not None and self.compared[0] not in self.call.input_grads:
            key = next(key for key, paths in self._paths.items() if self.compared[0] in paths)
            # Other passes skip the gradients that they do not need.
            if self._pass.is_full or not self._edges[key]:
                self.call.blocked, self.call._live = 1.0, (self._live, 0)
        self._pass.waiting.pop(self, None)
        self.clear()
        self._passes.log(self._step, "backward", self.call.name)
