"""Turns an op's plan into the extension's forward and backward passes, for given shapes and dtypes."""

import struct
from collections.abc import Sequence

import numpy as np

from gradsmith.compiler.differentiate import Stage, Usage
from gradsmith.compiler.graph import Node
from gradsmith.compiler.plan import Plan, plan
from gradsmith.compiler.program import Program
from gradsmith.frameworks.mxnet.extension.steps import BITS, Arena, Pass, Place, Value
from gradsmith.frameworks.mxnet.form import Form
from gradsmith.runtime import operands
from gradsmith.runtime.operands import Shape

_WORDS_A_MODE = 3


def wanted(form: Form) -> list[int]:
    """Every tensor among the inputs: MXNet says which gradients it wants only as backward runs."""
    return [at for at, name in enumerate(form.definition.signature.inputs) if name in form.tensors]


def planned(form: Form, program: Program, shapes: Sequence[Shape]) -> Plan:
    """`shapes` are those of the inputs and float options."""
    shape = operands.result_shape(program, shapes)
    return plan(program.graph, operands.usage(wanted(form), operands.with_noise(program, shapes), shape))


def kept(form: Form) -> list[int]:
    """The node's inputs that MXNet is to keep for backward.

    It asks before it knows any shape, so this supposes that the data is the largest. Where that turns out
    wrong, forward saves a copy of what is missing.
    """
    names, positions = form.names, frozenset(wanted(form))
    usage = Usage(
        positions,
        scalar=frozenset(range(len(names))) - positions,
        full=frozenset(names.index(name) for name in form.data[:1]),
    )
    saved = {at for program in form.programs() for at in plan(program.graph, usage).saved}
    return [index for index, name in enumerate(form.tensors) if names.index(name) in saved]


def schedule(form: Form, shapes: Sequence[Shape], dtypes: Sequence[str]) -> list[int]:
    """For prediction and for training: the bytes saved, and where forward and backward start. Then those."""
    header: list[int] = []
    body: list[int] = []
    for program in form.programs():
        mode = _Mode(form, program, shapes, dtypes)
        passes = mode.forward().words(), mode.backward().words()
        header.append(mode.saved.bytes)
        for words in passes:
            header.append(2 * _WORDS_A_MODE + len(body))
            body += words
    return [*header[:_WORDS_A_MODE], *header[-_WORDS_A_MODE:], *body]


class _Mode:
    def __init__(self, form: Form, program: Program, shapes: Sequence[Shape], dtypes: Sequence[str]):
        self._form, self._graph = form, program.graph
        self._dtypes = form.dtypes(dtypes)
        aligned = form.shapes(shapes)
        self._plan = planned(form, program, aligned)
        self._shape = operands.result_shape(program, aligned)
        self.saved = Arena(Place.SAVED)
        self._operands = [
            self._operand(name, shape, dtypes) for name, shape in zip(form.names, aligned, strict=True)
        ]
        self._noise = [
            self.saved.new(shape, "float32")
            for shape in operands.with_noise(program, aligned)[len(aligned) :]
        ]
        self._operands += self._noise
        self._bits = [self.saved.new(self._shape, BITS) for _ in self._plan.bits]
        # Backward's inputs are `dy`, then the inputs that MXNet kept.
        places = {index: place for place, index in enumerate(kept(form), 1)}
        self._for_backward = {
            at: self._seen_by_backward(self._operands[at], places) for at in self._plan.saved
        }

    def _operand(self, name: str, shape: Shape, dtypes: Sequence[str]) -> Value:
        form = self._form
        if name in form.tensors:
            index = form.tensors.index(name)
            return Value(Place.INPUT, index, shape, dtypes[index])
        if name in form.numbers:
            return Value(Place.NUMBER, form.numbers.index(name))
        # The op has gained this parameter since the model was exported.
        default = form.definition.signature.defaults[name]
        return Value(Place.LITERAL, struct.unpack("q", struct.pack("d", default))[0])

    def _seen_by_backward(self, value: Value, places: dict[int, int]) -> Value:
        if value.place is not Place.INPUT:
            return value
        return (
            value._replace(at=places[value.at])
            if value.at in places
            else self.saved.new(value.shape, value.dtype)
        )

    def forward(self) -> Pass:
        result = Value(Place.OUTPUT, 0, self._shape, self._dtypes.result)
        steps = Pass([result], self._dtypes.compute, self._form.kernels)
        if result.size:
            for noise in self._noise:
                steps.draw(noise)
            for at, value in self._for_backward.items():
                if value.place is not self._operands[at].place:
                    steps.copy(self._operands[at], value)
            steps.elementwise(self._plan.forward, self._shape, self._operands, [result, *self._bits])
        return steps

    def backward(self) -> Pass:
        tensors = sorted(
            (value.at, at) for at, value in enumerate(self._operands) if value.place is Place.INPUT
        )
        outputs = {at: self._operands[at]._replace(place=Place.OUTPUT) for _, at in tensors}
        steps = Pass(list(outputs.values()), self._dtypes.compute, self._form.kernels)
        dy = Value(Place.INPUT, 0, self._shape, self._dtypes.result)
        terms = self._stages(steps, dy, outputs) if dy.size else None
        for at, output in outputs.items():
            own = terms[at] if terms else None
            if own is None:
                steps.clear(output)
            elif own != (output,):
                steps.total(own, output)
        return steps

    def _stages(self, steps: Pass, dy: Value, outputs: dict[int, Value]) -> list[tuple[Value, ...] | None]:
        """For each operand, the terms of its gradient. As tuples, which `Backward.run` adds by joining."""
        backward = self._plan.backward

        def target(node: Node, like: Sequence[int]) -> Value:
            if (finished := backward.finished_by(node)) is not None:
                return outputs[finished]
            return steps.temporary(np.broadcast_shapes(*(self._operands[at].shape for at in like)))

        def summed(terms: tuple[Value, ...]) -> Value:
            if len(terms) == 1:
                return terms[0]
            total = steps.temporary(terms[0].shape)
            steps.total(terms, total)
            return total

        def run_stage(stage: Stage, inputs: list[tuple[Value, ...]]) -> list[tuple[Value, ...]]:
            targets = [target(*one) for one in stage.sums]
            values = [summed(terms) for terms in inputs]
            # The gradient that enters a stage comes first, and has its shape.
            steps.elementwise(stage.graph, values[0].shape, values, targets)
            return [(value,) for value in targets]

        known = {
            backward.dys[0]: dy,
            **dict(zip(self._plan.bits, self._bits, strict=True)),
            **{self._graph.inputs[at]: value for at, value in self._for_backward.items()},
        }
        return backward.run({node: (value,) for node, value in known.items()}, run_stage)
