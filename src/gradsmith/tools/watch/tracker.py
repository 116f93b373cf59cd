"""The tracker, which follows the module calls of a watched model."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradsmith.adapters import Watcher
from gradsmith.adapters.undo import Undo, uninterrupted
from gradsmith.adapters.watching import Edge, ViewBase
from gradsmith.runtime.op import Op, ScanOp
from gradsmith.tools.model import late, nested
from gradsmith.tools.model.tree import Tree, joined, label
from gradsmith.tools.report import Finding
from gradsmith.tools.watch import health
from gradsmith.tools.watch.backward import BackwardPasses, Flow, Tap
from gradsmith.tools.watch.journal import (
    KEPT_CALLS,
    Journal,
    MemberInfo,
    ModuleInfo,
    TrainingStep,
    WatchedCall,
)
from gradsmith.tools.watch.memory import Ledger
from gradsmith.tools.watch.nonfinite import Origins, Taint
from gradsmith.tools.watch.statistics import Measurer, Statistics, over_time


@dataclass
class _OpenCall:
    """A call that has not yet returned. It has no `call` if it is not watched."""

    name: str
    call: WatchedCall | None = None
    # Whether a checkpoint is running an earlier call again.
    is_repeat: bool = False
    taint: Taint = field(default_factory=Taint)
    arguments: Any = None
    inputs: dict[str, tuple[Edge, ViewBase | None]] = field(default_factory=dict)
    # The serial number of the first node that it makes, if it builds a graph.
    since: int | None = None
    is_saving: bool = False
    cleanup: Undo = field(default_factory=Undo)
    # The model's parameters before the call, if it is the first of its module that nothing encloses.
    census: late.Census | None = None
    # Of its children's results.
    taps: dict[Hashable, Tap] = field(default_factory=dict)


class _Stack(threading.local):
    """One thread's open calls, outermost first."""

    def __init__(self) -> None:
        self.frames: list[_OpenCall] = []


class Tracker:
    """The `Listener` of a run: it divides calls into training steps, measures them, and sets their hooks."""

    def __init__(self, tree: Tree[Watcher], journal: Journal):
        self._tree, self._journal, self._adapter = tree, journal, tree.adapter
        self._measure = Measurer(self._adapter)
        self._origins = Origins(journal)
        self._passes = BackwardPasses(journal, self._origins, self._measure, self._adapter)
        self._ledger = Ledger(self._adapter)
        self._stack = _Stack()
        self._number = -1
        # The step in progress, if it is a watched one.
        self._step: TrainingStep | None = None
        self._is_due = True
        self._was_inference = self._awaits_lazy = False
        # This step's calls by their inputs, for a checkpoint to find them again.
        self._originals: dict[Hashable, deque[WatchedCall]] = {}
        self._step_hooks = Undo()
        # The ids of the parameters, and the modules whose census has been taken in this step.
        self._weights: set[int] = set()
        self._counted: set[str] = set()

    def start(self, undo: Undo) -> None:
        self._adapter.require_visible(self._tree.model, "`gs.watch`")
        self._is_due = True
        with uninterrupted():
            self._adapter.listen(self._tree.modules, self, undo)
            # This runs first: once MindSpore has cleared a failed pass, parameters' hooks cannot be removed.
            undo.callback(self._stop)

    def _stop(self) -> None:
        # An interrupt skips the forward hooks.
        while self._stack.frames:
            self._stack.frames.pop().cleanup.close()
        for step in self._journal.steps:
            step.remove_hooks()
        self._end_step()

    def enter(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        frames = self._stack.frames
        caller = frames[-1] if frames else None
        in_backward = self._adapter.backward_pass() is not None
        self._passes.ran |= in_backward
        frame = _OpenCall(name)
        frames.append(frame)
        if self._adapter.is_transformed():
            self._journal.add(health.transformed())
            return
        if caller is None and not in_backward:
            self._begin_step_if_due(name)
        if self._step is None:
            return
        self._passes.log(self._step, "forward_pre", name)
        frame.arguments = nested.arguments(args, kwargs)
        tensors = nested.leaves(frame.arguments, self._adapter.tensor_type)
        inputs = {path: self._measure(tensor) for path, tensor in tensors.items()}
        frame.call = self._original(name, inputs) if in_backward else None
        frame.is_repeat = frame.call is not None
        if frame.call is None:
            self._add_call(self._step, frame, caller, inputs)
        if caller is None and not in_backward and name not in self._counted:
            self._counted.add(name)
            frame.census = late.Census(self._tree.modules[name], self._tree.framework, self._adapter)
        if self._adapter.grad_enabled():
            edges = {path: self._adapter.edge_of(tensor) for path, tensor in tensors.items()}
            frame.inputs = {p: (edge, self._adapter.base_of(tensors[p])) for p, edge in edges.items() if edge}
            frame.since = self._adapter.next_serial()
        if self._journal.options.memory and not frame.is_repeat:
            self._count_saved(frame, caller)

    def leave(self, name: str, result: Any) -> Any:
        frames = self._stack.frames
        if not frames or frames[-1].name != name:
            return result
        frames[-1].cleanup.close()
        frame = frames.pop()
        caller, call, step = frames[-1] if frames else None, frame.call, self._step
        if call is None or step is None:
            if caller is None and step is None:
                self._listen_for_backward(result)
            return result
        self._passes.log(step, "forward", name)
        newcomers = frame.census.newcomers() if frame.census else {}
        for path, message in newcomers.items():
            self._journal.add(Finding(late.CODE, "warning", joined(name, path), message, late.FIX))
        if caller is None and (self._awaits_lazy or newcomers):
            self._read_model(step)
        if not frame.is_repeat:
            tensors = nested.leaves(result, self._adapter.tensor_type)
            call.outputs = {path: self._measure(tensor) for path, tensor in tensors.items()}
            self._classify(call)
            module = self._tree.modules[name]
            if tensors and isinstance(vars(module).get("op"), ScanOp):
                call._axis = axis = module.axis
                call._means = over_time(self._adapter.to_numpy(next(iter(tensors.values()))), axis)
            self._origins.leaving(call, frame.taint, caller.taint if caller else None)
        if frame.since is not None and result is not None:
            result = self._with_new_nodes(result, frame.since)
            self._attach(step, call, frame, caller, result)
        return result

    def _begin_step_if_due(self, name: str) -> None:
        """Begins a step if backward has ended the last one. In inference, each call of the model is one."""
        is_inference = not name and not self._adapter.grad_enabled() and not self._tree.model.training
        # With `every`, memory must stay bounded even if backward never comes.
        is_full = self._journal.options.every and self._step and len(self._step.calls) > KEPT_CALLS
        if self._is_due or self._passes.ran or is_full or (is_inference and self._was_inference):
            self._end_step()
            self._is_due = self._passes.ran = False
            self._number += 1
            if self._number % (self._journal.options.every or 1) == 0:
                self._journal.begin(self._number)
                self._origins.next_step()
                self._step = self._journal.steps[-1]
                self._read_model(self._step)
        self._was_inference = is_inference

    def _end_step(self) -> None:
        step, self._step = self._step, None
        self._step_hooks.close()
        self._passes.abandon()
        self._measure.forget()
        self._originals.clear()
        self._counted.clear()
        if step is not None:
            for call in step.calls:
                call._arguments = None
            for finding in health.of_step(step):
                self._journal.add(finding)

    def _read_model(self, step: TrainingStep) -> None:
        """Takes the parameters as this step uses them, before an optimiser has changed them."""
        adapter, journal = self._adapter, self._journal
        self._step_hooks.close()
        members = self._tree.members()
        ready = [(names, member) for names, member in members if adapter.is_ready(member.tensor)]
        self._awaits_lazy = len(ready) < len(members)
        journal.modules = {
            name: ModuleInfo(type(module).__name__, adapter.is_training(module), _kind_of(module))
            for name, module in self._tree.modules.items()
        }
        journal.members = [
            MemberInfo(names, adapter.shape_of(one.tensor), adapter.dtype_of(one.tensor), *one[2:])
            for names, one in ready
        ]
        parameters = {names[0]: member for names, member in ready if member.is_parameter}
        journal.values = {name: self._measure(member.tensor) for name, member in parameters.items()}
        self._weights = {id(member.tensor) for member in parameters.values()}
        self._ledger.exempt(member.tensor for member in parameters.values())
        with uninterrupted():
            for name, member in parameters.items():
                if member.trainable:
                    arrive = partial(self._on_gradient, step, name)
                    self._step_hooks.callback(self._adapter.on_gradient(member.tensor, arrive).remove)

    def _on_gradient(self, step: TrainingStep, name: str, key: Hashable, gradient: Any) -> None:
        # MindSpore keeps the hook if a backward pass has raised.
        if step is self._step:
            self._passes.parameter(step, name, key, gradient)

    def _listen_for_backward(self, result: Any) -> None:
        """Sets the only hooks of a step that is not watched, which tell when it is over."""

        def note(gradients: object) -> None:
            self._passes.ran = True

        if self._adapter.grad_enabled() and not self._adapter.is_transformed():
            for tensor in nested.leaves(result, self._adapter.tensor_type).values():
                edge = self._adapter.edge_of(tensor)
                if edge is not None and edge.node is not None:
                    base = self._adapter.base_of(tensor)
                    node = base.edge.node if base else edge.node
                    self._step_hooks.callback(self._adapter.hook_node(node, note, before=True).remove)

    def _add_call(
        self, step: TrainingStep, frame: _OpenCall, caller: _OpenCall | None, inputs: dict[str, Statistics]
    ) -> None:
        call = frame.call = WatchedCall(frame.name, inputs, _parent=caller.call if caller else None)
        step.calls.append(call)
        tensors = nested.leaves(frame.arguments, self._adapter.tensor_type)
        self._originals.setdefault(_signature(frame.name, inputs), deque()).append(call)
        if call._parent is not None:
            call._parent._is_leaf = False
            has_data = not self._weights.issuperset(map(id, tensors.values()))
            call._is_helper = call._parent._is_helper or (not has_data and bool(call._parent.inputs))
        if self._journal.options.stop:
            call._arguments = {path: self._adapter.snapshot(tensor) for path, tensor in tensors.items()}
        frame.taint = self._origins.entering(call, caller.taint if caller else None)

    def _classify(self, call: WatchedCall) -> None:
        # A tensor that is measured twice without a change gives the same object.
        given = set(map(id, call.inputs.values()))
        if call._is_helper or (call._parent and all(id(one) in given for one in call.outputs.values())):
            call._is_layer = False
        elif call._parent is not None:
            call._parent._is_layer = False
        if any(one.norm or one.nonfinite for one in list(call.outputs.values())[:1]):
            self._journal.fired.add(call.name)

    def _original(self, name: str, inputs: dict[str, Statistics]) -> WatchedCall | None:
        """The call that a checkpoint is repeating. Backward meets equal calls from the last to the first."""
        calls = self._originals.get(_signature(name, inputs))
        if not calls:
            return None
        calls.rotate()
        return calls[0]

    def _count_saved(self, frame: _OpenCall, caller: _OpenCall | None) -> None:
        is_nested = caller is not None and caller.is_saving
        hooks = self._adapter.saving(self._packed, self._tree.modules[frame.name], is_nested)
        if hooks is not None and frame.call is not None:
            if not isinstance(hooks, nullcontext):
                frame.cleanup.enter_context(hooks)
            frame.call.saved_bytes, frame.is_saving = 0, True

    def _packed(self, kept: Any) -> Callable[[], str]:
        """Returns what to call at each unpacking, which gives the name of the module."""
        frames, step = self._stack.frames, self._step
        if step is None or not frames or frames[-1].call is None or frames[-1].is_repeat:
            return lambda: label("")
        self._passes.log(step, "pack", frames[-1].name)
        return partial(self._unpacked, frames[-1].name, self._ledger.charge(frames[-1].call, kept))

    def _unpacked(self, name: str, claims: object) -> str:
        # The graph may outlive the `with` block.
        if self._step is not None:
            self._passes.log(self._step, "unpack", name)
        return label(name)

    def _with_new_nodes(self, result: Any, since: int) -> Any:
        """The result, with a view of any tensor that is only handed on, to give it a gradient of its own."""
        if type(result) is tuple:
            return tuple(self._with_new_nodes(item, since) for item in result)
        edge = self._adapter.edge_of(result) if isinstance(result, self._adapter.tensor_type) else None
        if edge is None:
            return result
        is_new = edge.node is not None and self._adapter.serial_of(edge.node) >= since
        return result if is_new else self._adapter.alias(result)

    def _attach(
        self, step: TrainingStep, call: WatchedCall, frame: _OpenCall, caller: _OpenCall | None, result: Any
    ) -> None:
        adapter, flow = self._adapter, Flow(self._passes, step, call)
        tensors = nested.leaves(result, self._adapter.tensor_type)
        outputs = {
            path: edge for path, one in tensors.items() if (edge := adapter.edge_of(one)) and edge.node
        }
        for path, edge in outputs.items():
            place = adapter.serial_of(edge.node), edge.slot
            tap = frame.taps.get(place) or Tap(self._passes, step, edge, adapter.base_of(tensors[path]))
            tap.listeners.append((flow, path))
            for source, (direct, base) in frame.inputs.items():
                if tap.base_key == (base.edge if base else direct).key and not (base and base.is_modified()):
                    flow.views[path] = source
            (caller or frame).taps[place] = tap
        inputs = {
            path: [edge, base.edge] if base and base.is_modified() else [edge]
            for path, (edge, base) in frame.inputs.items()
        }
        # A module may also leave a result, such as an extra loss, on itself or in an argument.
        kept = vars(self._tree.modules[frame.name]).values()
        aside = [one for one in kept if isinstance(one, self._adapter.tensor_type)]
        aside += nested.leaves(frame.arguments, self._adapter.tensor_type).values()
        roots = [
            edge.node for edge in (*outputs.values(), *map(adapter.edge_of, aside)) if edge and edge.node
        ]
        flow.attach(roots, frame.since or 0, inputs)
        first_in, first_out = next(iter(call.inputs), ""), next(iter(call.outputs), "")
        # An argument that the result does not use, such as one that gives only a shape, is not blocked.
        if not flow.leads_to(first_in):
            first_in = next(filter(flow.leads_to, inputs), first_in)
        # A result that is only handed on, in a container that we do not rebuild, has no node to follow.
        is_own = first_out in outputs and adapter.serial_of(outputs[first_out].node) >= (frame.since or 0)
        has_both = first_in in inputs and is_own
        if has_both and call.inputs[first_in].shape == call.outputs[first_out].shape:
            flow.compared = first_in, first_out
        call._cuts = bool(inputs and tensors and not outputs)


def _signature(name: str, inputs: dict[str, Statistics]) -> Hashable:
    # As text, because NaN equals nothing.
    return name, *(f"{figures.shape} {figures.mean} {figures.norm}" for figures in inputs.values())


def _kind_of(module: object) -> str:
    op, name = vars(module).get("op"), type(module).__name__
    return op.__name__ if name == "Layer" and isinstance(op, Op) else name
