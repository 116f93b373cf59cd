"""Finds the ops with rules that a subject calls, and how it calls them, by profiling one forward pass."""

import sys
from types import FrameType
from typing import Any

from gradsmith.adapters.checking import Entry
from gradsmith.language.scope import CURRENT
from gradsmith.runtime.op import Op
from gradsmith.tools.check import source
from gradsmith.tools.check.subject import Subject

# Each with the line that makes the call, if that is in users' code.
Entries = list[tuple[Entry, source.Line | None]]


def entries_of(subject: Subject) -> Entries:
    found: Entries = []

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and (entry := _op_entry(frame) or subject.adapter.entry(frame)):
            found.append((entry, source.caller_of(frame)))

    previous = sys.getprofile()
    # A profiler written in C, such as cProfile, could not be put back.
    if previous is None or callable(previous):
        sys.setprofile(on_event)
        try:
            subject.attempt(subject.example)
        finally:
            sys.setprofile(previous)
    return found


def _op_entry(frame: FrameType) -> Entry | None:
    if frame.f_code is not Op.__call__.__code__ or CURRENT.get() is not None:
        return None
    values = frame.f_locals
    return Entry(values["self"], values["inputs"], values["options"])
