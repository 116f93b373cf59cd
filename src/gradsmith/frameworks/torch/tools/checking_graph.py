"""The audit of an autograd graph's hand-written nodes, while backward runs through them."""

import functools
import gc
import inspect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradsmith.adapters.checking import Function, Seen
from gradsmith.adapters.undo import Undo
from gradsmith.frameworks.torch.eager.calls import Gradsmith
from gradsmith.frameworks.torch.tools import models

# The module in which torch makes a Function for each operator that is given a rule by `register_autograd`.
OPERATORS = "torch._library.autograd"
# How far into containers, objects and closures a cycle is looked for.
_CYCLE_DEPTH = 3
_values_of = models.Interceptor().to_numpy


def rule_of(function: Any) -> Function:
    """The user's code for the gradient of a Function."""
    rule: Function = function.vjp if function.vjp is not torch.autograd.Function.vjp else function.backward
    if function.__module__ == OPERATORS:
        rule = getattr(inspect.getclosurevars(rule).nonlocals.get("info"), "_backward_fn", None) or rule
    return rule


def is_custom(node: object) -> bool:
    return isinstance(node, BackwardCFunction)


def nodes_of(results: Sequence[Tensor]) -> list[Any]:
    found: dict[Any, None] = {}
    pending = [result.grad_fn for result in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found[node] = None
            models.keep_freeing_shallow(node)
            pending += [following for following, _ in node.next_functions]
    return list(found)


def refuses_backward(tensor: Tensor) -> bool:
    """Whether `once_differentiable` has put its error into the graph."""
    return any(node.name().endswith("::Error") for node in nodes_of([tensor]))


def audit(results: Sequence[Tensor], seen: Seen, undo: Undo) -> None:
    """A node is its Function's `ctx`. An attribute `apply` on it is what the engine then calls."""
    nodes = nodes_of(results)
    # The native node follows a rule too, though it is no Function.
    seen.rules += [Gradsmith.backward for one in nodes if not is_custom(one) and "Gradsmith" in one.name()]
    for node in filter(is_custom, nodes):
        function = node._forward_cls
        seen.rules.append(rule_of(function))
        if not function.__module__.startswith(("gradsmith.", "torch.")):
            cycles = [name for name, value in vars(node).items() if _leads_to(node, value, _CYCLE_DEPTH)]
            seen.cycles += [(_saver_of(function), name) for name in cycles]
            # This breaks the subject's cycles as well as ours.
            undo.callback(vars(node).clear)
            node.apply = functools.partial(_audited_apply, node, seen)


def _saver_of(function: Any) -> Function:
    has_setup = function.setup_context is not torch.autograd.Function.setup_context
    saver: Function = function.setup_context if has_setup else function.forward
    return saver


def _audited_apply(node: Any, seen: Seen, *dys: Tensor | None) -> Any:
    rule = rule_of(node._forward_cls)
    # A copy, so that the other gradients are what the code meant. An expanded dy is a probe, and stays.
    dys = tuple(dy.clone() if isinstance(dy, Tensor) and dy.is_contiguous() else dy for dy in dys)
    watched = [*(("dy", dy) for dy in dys), *(("saved", saved) for saved in _saved(node))]
    read = [(what, one, _values_of(one)) for what, one in watched if isinstance(one, Tensor)]
    before = [(what, one, values.copy()) for what, one, values in read if values is not None]
    try:
        gradients = type(node).apply(node, *dys)
    finally:
        for what, tensor, array in before:
            # A rule may free what it has saved.
            if (after := _values_of(tensor)) is not None:
                seen.compare(what, array, after.copy(), rule)
    listed = gradients if isinstance(gradients, tuple) else (gradients,)
    needed = [one for one, is_needed in zip(listed, node.needs_input_grad, strict=False) if is_needed]
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    for gradient, (following, place) in zip(needed, edges, strict=False):
        # The engine sums such a gradient before any hook sees it.
        if isinstance(gradient, Tensor) and not gradient.is_nested:
            seen.returned(rule, gradient.shape, following._input_metadata[place].shape)
    return gradients


def _saved(node: Any) -> list[Tensor]:
    # Under checkpointing a tensor can be unpacked only once, and that turn is the rule's.
    if not all(hasattr(saved, "unpack_hook") for saved in node._raw_saved_tensors):
        # torch 2.9 cannot tell. Another thread is outside this pass, and has a turn of its own.
        with ThreadPoolExecutor(1) as thread:
            return list(thread.submit(lambda: node.saved_tensors).result())
    if any(saved.unpack_hook is not None for saved in node._raw_saved_tensors):
        return []
    return list(node.saved_tensors)


def _leads_to(node: object, value: Any, depth: int) -> bool:
    if value is node or (isinstance(value, Tensor) and value.grad_fn is node):
        return True
    if not depth or isinstance(value, Tensor | type) or inspect.ismodule(value):
        return False
    if inspect.isfunction(value):
        value = gc.get_referents(*value.__closure__ or ())
    elif not isinstance(value, dict | list | tuple):
        value = getattr(value, "__dict__", {})
    inside = value.values() if isinstance(value, dict) else value
    return any(_leads_to(node, one, depth - 1) for one in inside)
