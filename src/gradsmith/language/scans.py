"""What stands behind a scan: the definition of its step, and two more options."""

from dataclasses import replace
from typing import Any

from gradsmith.compiler.formula import Formula
from gradsmith.compiler.program import Program, Timing
from gradsmith.errors import GradsmithError
from gradsmith.language.definition import Definition
from gradsmith.language.signature import Fixed
from gradsmith.language.tracing import Function

# The fixed options of every scan. They follow the step's own.
AXIS, RETURN_STATE = "axis", "return_state"


class ScanDefinition(Definition):
    """The definition of a scan. It takes its formulas from its step, and adds a `Timing` to its programs."""

    def __init__(self, step: Definition, op: Function, axis: int):
        super().__init__(step.function, op, widens=step.widens)
        self._step, signature = step, self.signature
        if not signature.states or not set(signature.states) < set(signature.inputs):
            raise GradsmithError(
                f"The scan `{self.name}` needs at least one state and one other input, all positional.\n"
                f"Write its step as `def {self.name}(x, v=gs.State(0.0))`, with any options after a `*`."
            )
        for name in {AXIS, RETURN_STATE}.intersection(signature.defaults):
            raise GradsmithError(
                f"`{self.name}` has a parameter `{name}`, as every scan does.\nRename yours."
            )
        signature.options += (AXIS, RETURN_STATE)
        signature.defaults.update({AXIS: self._checked_axis(axis), RETURN_STATE: False})

    @property
    def step(self) -> Definition:
        return self._step

    def attach(self, rule: Function) -> None:
        self._step.attach(rule)

    def formula(self, fixed: Fixed) -> Formula:
        return self._step.formula(fixed[:-2])

    def _program(self, fixed: Fixed) -> Program:
        axis, returns_states = (None if option is None else option[1] for option in fixed[-2:])
        if not isinstance(returns_states, bool):
            raise GradsmithError(f"`{RETURN_STATE}` of `{self.name}` is not a bool.\nPass True or False.")
        step, states = self._step.program(fixed[:-2]), self.signature.states
        self._captured = self._step._captured
        if len(step.graph.outputs) <= len(states):
            raise GradsmithError(
                f"The step of `{self.name}` returns {len(step.graph.outputs)} value(s), and needs at least "
                f"{len(states) + 1}.\nReturn one or more results, and then the next value of each state: "
                f"`return result, {', '.join(states)}`."
            )
        if step.reduces:
            raise GradsmithError(
                f"The step of `{self.name}` has a reduction, and a scan runs each element by itself.\n"
                f"Reduce outside and pass that as an input, or write a Python loop over `{self.name}.step`."
            )
        positions = tuple(map(self.signature.inputs.index, states))
        return replace(step, timing=Timing(positions, self._checked_axis(axis), returns_states))

    def _checked_axis(self, axis: Any) -> int:
        if type(axis) is not int:
            raise GradsmithError(
                f"`{AXIS}` of `{self.name}` is not an int.\nPass the number of the time axis."
            )
        return axis
