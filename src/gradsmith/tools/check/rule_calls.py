"""A search for the ops with rules that a subject calls, by profiling one forward pass."""

import sys
from types import FrameType
from typing import Any

from gradsmith.adapters.checking import RuleCall
from gradsmith.language.scope import CURRENT
from gradsmith.runtime.op import Op
from gradsmith.tools.check import source
from gradsmith.tools.check.subject import Subject

# Each with the line that makes the call, if that is in users' code.
RuleCalls = list[tuple[RuleCall, source.SourceLine | None]]


def rule_calls_of(subject: Subject) -> RuleCalls:
    found: RuleCalls = []

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and (call := _op_call(frame) or subject.adapter.rule_call(frame)):
            found.append((call, source.caller_of(frame)))

    previous = sys.getprofile()
    # A profiler written in C, such as cProfile, could not be put back.
    if previous is None or callable(previous):
        sys.setprofile(on_event)
        try:
            subject.attempt(subject.example)
        finally:
            sys.setprofile(previous)
    return found


def _op_call(frame: FrameType) -> RuleCall | None:
    if frame.f_code is not Op.__call__.__code__ or CURRENT.get() is not None:
        return None
    values = frame.f_locals
    return RuleCall(values["self"], values["inputs"], values["options"])
