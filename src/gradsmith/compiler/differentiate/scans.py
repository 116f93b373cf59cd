"""The derivatives of a scan. They are scans too, which gives every order."""

from dataclasses import replace
from typing import Any

from gradsmith.compiler.differentiate import forward
from gradsmith.compiler.differentiate.backward import Backward, Stage, Sum, Usage
from gradsmith.compiler.differentiate.reverse import Reverse
from gradsmith.compiler.graph import Graph, Node, Scan, const, leaf, substitute
from gradsmith.compiler.memo import per_graph
from gradsmith.errors import GradsmithError


def backward(scan: Scan, usage: Usage) -> Backward:
    """The backward of a scan.

    Its first stage is a scan that recovers each step's states. Its second runs the step's backward in the
    opposite direction. What is left of the step's backward reads no state, so it runs on all steps at once.
    """
    states, count = frozenset(scan.positions), scan.sequences
    unused = frozenset(index for index in usage.unused if index < count)
    step = Reverse(
        scan.step, Usage(usage.wanted | states, usage.scalar - states, usage.full | states, unused)
    ).backward()
    dys = (*step.dys[:count], *(step.dys[count + state] for state in scan.finals))
    gradients = tuple(step.gradients[i] if i in usage.wanted else None for i in range(len(scan.inputs)))
    if not any(gradients):
        return Backward(dys, (), gradients)
    first, *later = step.stages
    values = {one.leaf: value for one, value in zip(first.sums, first.graph.outputs, strict=True)}
    past = {state: leaf(f"past_{state.attr}") for state in scan.states if step.reads(state)}
    of_states = [step.gradients[position] for position in scan.positions]
    nexts = [const(0.0) if gradient is None else values[gradient] for gradient in of_states]
    finals = tuple(index for index, gradient in enumerate(of_states) if gradient and gradient in gradients)
    sums = [_keeping_time(scan, one, step) for one in first.sums if one.leaf not in of_states]
    nodes = substitute([*(values[one.leaf] for one in sums), *nexts], past)
    used = [dy for index, dy in enumerate(dys) if index not in usage.unused]
    reverse = Scan(
        first.graph.name,
        (*used, *past.values(), *scan.inputs),
        (*nodes[: len(sums)], *(nodes[len(sums) + index] for index in finals)),
        axis=scan.axis,
        states=step.dys[count:],
        nexts=nodes[len(sums) :],
        finals=finals,
        is_reversed=not scan.is_reversed,
        clock=scan.clock,
    )
    sums += [one for index in finals for one in first.sums if one.leaf is of_states[index]]
    history = scan.changed(name=f"{scan.name}_history", outputs=tuple(past), finals=())
    whole = tuple(range(len(scan.inputs)))
    stages = [Stage(history, tuple(Sum(node, whole) for node in past.values()))] if past else []
    stages.append(Stage(reverse, tuple(sums)))
    stages += [Stage(one.graph, tuple(_keeping_time(scan, own, step) for own in one.sums)) for one in later]
    return Backward(dys, tuple(stages), gradients)


def with_history_inside(derived: Backward) -> Backward:
    """The same backward for a kernel: one scan, which has no derivative, takes the place of the first two."""
    first, second = (*(stage.graph for stage in derived.stages), None, None)[:2]
    if not isinstance(first, Scan) or not isinstance(second, Scan) or first.is_reversed:
        return derived
    merged = _merged(second, first, tuple(one.leaf for one in derived.stages[0].sums))
    return replace(derived, stages=(Stage(merged, derived.stages[1].sums), *derived.stages[2:]))


@per_graph
def _merged(reverse: Any, history: Scan, past: tuple[Node, ...]) -> Graph:
    merged: Scan = reverse.changed(
        inputs=tuple(node for node in reverse.inputs if node not in past), history=(history, past)
    )
    return merged


def tangents(scan: Scan, moving: tuple[int, ...]) -> Scan:
    """The forward mode of a scan. It is a scan in which each state's tangent is one more state."""
    positions = (*moving, *(position for position in scan.positions if position not in moving))
    step = forward.tangents(scan.step, positions, scan.positions)
    seeds: dict[int, Node] = dict(zip(positions, step.inputs[len(scan.step.inputs) :], strict=True))
    results, nexts = step.outputs[: scan.sequences], step.outputs[scan.sequences :]
    return scan.changed(
        name=step.name,
        inputs=(*scan.inputs, *(seeds[position] for position in moving)),
        outputs=(*results, *(nexts[index] for index in scan.finals)),
        states=(*scan.states, *(seeds[position] for position in scan.positions)),
        nexts=(*scan.nexts, *nexts),
        finals=tuple(len(scan.states) + index for index in scan.finals),
    )


def _keeping_time(scan: Scan, one: Sum, step: Backward) -> Sum:
    """The same sum, with the time axis kept if a rule will read it. That rule sees each step by itself."""
    if one.leaf in step.gradients:
        return one
    if scan.clock is None:
        raise GradsmithError(
            f"`{scan.name}` has no derivative of this order: a rule in its step calls an op whose own rule "
            f"is not linear in `dy`.\nWrap that call in `gs.stop_gradient`, or loop over `.step`."
        )
    return Sum(one.leaf, (*one.like, scan.inputs.index(scan.clock)))
