"""The forward and backward scripts of an op, for given shapes and dtypes, from the runtime's schedules."""

import struct
from collections.abc import Sequence

from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.plan import plan
from gradsmith.compiler.program import Program
from gradsmith.frameworks.mxnet.extension.steps import Arena, Location, Region, Script
from gradsmith.frameworks.mxnet.form import Form
from gradsmith.kernels import cpu
from gradsmith.runtime import operands, schedule
from gradsmith.runtime.operands import Shape
from gradsmith.runtime.route import NUMBER, Pass, Route, Spec

_WORDS_A_MODE = 3


def route_of(form: Form, program: Program, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Route:
    """The route for tensors of these shapes and dtypes. Each gradient has the dtype of its input."""
    aligned, (compute, result) = form.shapes(shapes), form.dtypes(dtypes)
    operands.result_shape(program, aligned)
    if program.reduces:
        program = program.with_extents([tuple(size != 1 for size in shape) for shape in aligned])
    stored = [*form.by_operand(dtypes, NUMBER), *["float32"] * len(program.noise)]
    specs = [*map(Spec, program.with_noise(aligned, operands.broadcast), stored)]
    return Route(Pass.over(program.graph, compute, specs, result), form.wanted, stored, with_bits=True)


def kept(form: Form) -> list[int]:
    """The node's inputs that MXNet is to keep for backward.

    It asks before it knows any shape, so this supposes that the data is the largest. Where that turns out
    wrong, forward saves a copy of what is missing.
    """
    names, positions = form.names, frozenset(form.wanted)
    usage = Usage(
        positions,
        scalar=frozenset(range(len(names))) - positions,
        full=frozenset(names.index(name) for name in form.data[:1]),
    )
    saved = {at for program in form.programs() for at in plan(program.graph, usage).saved}
    return [index for index, name in enumerate(form.tensors) if names.index(name) in saved]


def words(form: Form, shapes: Sequence[Shape], dtypes: Sequence[str]) -> list[int]:
    """The form's scripts as 64-bit words, for tensors of these shapes and dtypes.

    A header comes first. For prediction and then for training, it has the bytes that forward saves, and where
    the scripts of forward and backward start.
    """
    header: list[int] = []
    body: list[int] = []
    for program in form.programs():
        mode = _Mode(form, route_of(form, program, shapes, dtypes))
        scripts = mode.forward().words(), mode.backward().words()
        header.append(mode.saved.bytes)
        for script in scripts:
            header.append(2 * _WORDS_A_MODE + len(body))
            body += script
    return [*header[:_WORDS_A_MODE], *header[-_WORDS_A_MODE:], *body]


class _Mode:
    """Prediction or training: where each value of its route lies."""

    def __init__(self, form: Form, route: Route):
        self._form, self._route = form, route
        self._kernels = schedule.Kernels(reduce=form.kernels and not cpu.unavailable())
        self.saved = Arena(Region.SAVED)
        specs = route.work.inputs
        self._noise = [self.saved.new(spec) for spec in specs[len(form.names) :]]
        self._operands = [*map(self._operand, form.names, specs), *self._noise]
        self._bits = [self.saved.new(route.given[bit]) for bit in route.plan.bits]
        # Backward's inputs are each `dy`, then the inputs that MXNet kept.
        places = {index: place for place, index in enumerate(kept(form), len(route.work.outputs))}
        self._for_backward = {
            at: self._seen_by_backward(self._operands[at], places) for at in route.plan.saved
        }

    def _operand(self, name: str, spec: Spec) -> Location:
        form = self._form
        if name in form.tensors:
            return Location(Region.INPUT, form.tensors.index(name), spec)
        if name in form.numbers:
            return Location(Region.NUMBER, form.numbers.index(name))
        # The op has gained this parameter since the model was exported.
        default = form.definition.signature.defaults[name]
        return Location(Region.LITERAL, struct.unpack("q", struct.pack("d", default))[0])

    def _seen_by_backward(self, buffer: Location, places: dict[int, int]) -> Location:
        if buffer.region is not Region.INPUT:
            return buffer
        return buffer._replace(at=places[buffer.at]) if buffer.at in places else self.saved.new(buffer.spec)

    def forward(self) -> Script:
        work = self._route.work
        results = [Location(Region.OUTPUT, at, spec) for at, spec in enumerate(work.outputs)]
        script = Script(results, self._form.kernels)
        if work.frame.size:
            for noise in self._noise:
                script.draw(noise)
            for at, buffer in self._for_backward.items():
                if buffer.region is not self._operands[at].region:
                    script.copy(self._operands[at], buffer)
            script.run(
                schedule.of_pass(self._route.forward, self._kernels), self._operands, [*results, *self._bits]
            )
        return script

    def backward(self) -> Script:
        route = self._route
        targets = [
            one._replace(region=Region.OUTPUT) if one.region is Region.INPUT else None
            for one in self._operands
        ]
        script = Script(sorted(filter(None, targets)), self._form.kernels)
        if route.work.frame.size:
            dys = [Location(Region.INPUT, at, spec) for at, spec in enumerate(route.work.outputs)]
            given = [*dys, *self._for_backward.values(), *self._bits]
            script.run(schedule.of_backward(route, route.given, self._kernels), given, targets)
        for target, gradient in zip(targets, route.plan.backward.gradients, strict=True):
            if target and not (gradient is not None and route.work.frame.size):
                script.clear(target)
        return script
