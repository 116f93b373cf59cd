"""The adapter that runs a subject's forward and backward under the tracer of `traces/`."""

import gc
import re
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, final

import torch
from torch import Tensor

from gradsmith import adapters
from gradsmith.adapters import axes
from gradsmith.adapters.checking import Forward, Seen
from gradsmith.adapters.lifting import Branches, BranchTrace, Cut, Inexpressible
from gradsmith.adapters.undo import Undo
from gradsmith.compiler.formula import reduces
from gradsmith.compiler.graph import Node, leaf, substitute
from gradsmith.frameworks.torch import private_tools
from gradsmith.frameworks.torch.tools import checking_graph
from gradsmith.frameworks.torch.tools.traces import scalars, table, unseen
from gradsmith.frameworks.torch.tools.traces.elements import Element, is_linear
from gradsmith.frameworks.torch.tools.traces.tracer import Tracer

private_tools.for_lift()

# Autograd's nodes whose formulas hold the length of their reduction as a number.
_COUNTING = re.compile("(Mean|Var|Std|VarMean)Backward")


@final
class Lifter(adapters.Lifter):
    """torch's `Lifter`."""

    def trace(
        self, call: Forward, tensors: Sequence[Tensor], wanted: Sequence[int], way: Branches
    ) -> BranchTrace:
        trace, made = self._traced(call, tensors, wanted, way)
        if way.is_literal and any(one() is not None for one in made):
            gc.collect()
            if any(one() is not None for one in made):
                raise Inexpressible("keeps a tensor after it returns, such as an extra loss or a gradient")
        return trace

    def _traced(
        self, call: Forward, tensors: Sequence[Tensor], wanted: Sequence[int], way: Branches
    ) -> tuple[BranchTrace, list[Callable[[], object]]]:
        """The trace, and weak references to the memory of each tensor that the code computed or was given."""
        tracer = Tracer(way, frozenset(one.dtype for one in tensors))
        for tensor, node in zip(tensors, way.leaves, strict=True):
            tracer.outlines.leaf(node, outline := way.shapes.get(node, tuple(tensor.shape)))
            value = table.condition(node) if tensor.dtype == torch.bool else node
            tracer.write(tensor, Element(value, outline))
        sources = [tensors[position].requires_grad_() for position in wanted]
        with Undo() as undo:
            # Its search for NaN would be traced, as a branch on data.
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
            scalars.tensors_in_math(way.modules, undo)
            scalars.tensors_as_items(tracer.is_scalar, undo)
            undo.enter_context(tracer)
            given = [one.clone() if type(one) is Tensor else one for one in tensors]
            unseen.watch(tracer, [*tensors, *given], undo)
            tracer.operators = 0
            at_first = [_node_of(tracer, one) for one in (*tensors, *given)]
            results = call(given)
            values = tuple(_value(tracer, one, results[0]) for one in results)
            backward = _Backward(tracer, results, values, undo)
            found = backward.run(sources)
        now = [_node_of(tracer, one) for one in (*tensors, *given)]
        changed = [i % len(tensors) for i, node in enumerate(now) if node is not at_first[i]]
        gradients = {
            position: tracer.outlines.gradient(_element(tracer, one), way.leaves[position], way.dys[0])
            for position, one in zip(wanted, found, strict=True)
            if one is not None
        }
        shared = [error for size, error in tracer.draws if size != results[0].numel()]
        if refusals := [*tracer.unused.values(), *shared]:
            raise refusals[0]
        notes = tracer.doubts, tracer.unseen, tracer.ties, tracer.numbers, tracer.operators
        computed = (
            one for one, known in tracer.written() if isinstance(known, Element) and known.node.leaves
        )
        made = {one.untyped_storage() for one in computed} - {one.untyped_storage() for one in tensors}
        return BranchTrace(values, gradients, backward.cuts, changed, *notes), [*map(weakref.ref, made)]


def _node_of(tracer: Tracer, tensor: Tensor) -> Node | None:
    known = tracer.known(tensor)
    return known.node if isinstance(known, Element) else None


def _element(tracer: Tracer, tensor: Tensor) -> Element:
    value = tracer.read(tensor)
    if value.mask is not None:
        raise Inexpressible("returns only the elements that a mask selects (`index`)")
    return value._replace(node=table.number(value.node))


def _value(tracer: Tracer, result: Tensor, first: Tensor) -> Node:
    """The formula of a result, which must have the shape of the inputs that it reads."""
    value, shape = _element(tracer, result), tuple(result.shape)
    if result.shape != first.shape:
        raise Inexpressible(
            f"returns tensors of the shapes {tuple(first.shape)} and {shape}",
            "An op's results all have one shape, so lift a function for each.",
        )
    if value.outline is not None:
        whole = axes.joined([value.outline, tracer.outlines.of(value.node)])
        if not axes.is_same(shape, whole) or len(shape) > len(whole):
            raise value.cause or Inexpressible(f"returns the shape {shape} for inputs of the shape {whole}")
    return value.node


class _Backward:
    """The traced backward pass of some results."""

    def __init__(self, tracer: Tracer, results: Sequence[Tensor], values: Sequence[Node], undo: Undo):
        self._tracer, self._results = tracer, results
        self.cuts: list[Cut] = []
        way = tracer.way
        way.dys.extend(leaf("dy") for _ in results[len(way.dys) :])
        made_by = {tensor.grad_fn: known for tensor, known in tracer.written()}
        for node in checking_graph.nodes_of(results):
            if _COUNTING.match(node.name()):
                lengths = tracer.lengths_by_node.get(node._sequence_nr(), {})
                undo.callback(node.register_prehook(partial(self._use_lengths, lengths)).remove)
                undo.callback(node.register_hook(partial(self._use_lengths, {})).remove)
            elif checking_graph.is_custom(node) and not way.is_literal:
                value = made_by.get(node)
                # A rule on a statistic sees a sum over that statistic's own axes, which its formula has.
                if not reduces([value.node] if isinstance(value, Element) else values):
                    leaves = value.node.leaves if isinstance(value, Element) else frozenset()
                    undo.callback(node.register_hook(partial(self._cut, leaves)).remove)
        self._lengths = tracer.lengths
        if not way.is_literal:
            checking_graph.audit(results, Seen(), undo)

    def run(self, sources: Sequence[Tensor]) -> Sequence[Tensor | None]:
        tracer, outlines = self._tracer, self._tracer.outlines
        outlines.whole = tuple(self._results[0].shape)
        roots, dys = [], []
        for result, node in zip(self._results, tracer.way.dys, strict=False):
            outlines.leaf(node, outlines.whole)
            if result.requires_grad:
                roots.append(result)
                dys.append(torch.ones_like(result, memory_format=torch.contiguous_format))
                outlines.gradients.add(node)
                tracer.write(dys[-1], Element(node, outlines.whole))
        if not roots or not sources:
            return [None] * len(sources)
        return torch.autograd.grad(roots, sources, dys, allow_unused=True)

    def _use_lengths(self, lengths: dict[float, Node], *_: object) -> None:
        self._tracer.lengths = lengths or self._lengths

    def _cut(self, leaves: frozenset[Node], gradients: Any, dys: Any) -> tuple[Tensor | None, ...] | None:
        """A hook that puts leaves in the place of what a rule returns, if that is not linear in `dy`."""
        tracer, outlines = self._tracer, self._tracer.outlines
        try:
            dy = tracer.read(dys[0]) if len(dys) == 1 and dys[0] is not None else None
            values = {i: _element(tracer, one) for i, one in enumerate(gradients) if one is not None}
        except Inexpressible:
            return None
        if dy is None or (arriving := outlines.summand(dy)) is None:
            return None
        summed = leaf("summed")
        formulas = substitute((one.node for one in values.values()), {dy.node: summed})
        if reduces(formulas) or all(is_linear(one, [summed]) for one in formulas):
            return None
        answers, replaced = {}, list(gradients)
        for (position, value), formula in zip(values.items(), formulas, strict=True):
            answers[answer := leaf("answer")] = formula
            outlines.gradients.add(answer)
            replaced[position] = gradients[position].clone()
            is_whole = axes.is_same(value.outline or (), outlines.whole or ())
            tracer.write(
                replaced[position], Element(answer, value.outline, share=None if is_whole else answer)
            )
        self.cuts.append(Cut(summed, arriving, answers, leaves))
        return tuple(replaced)
