"""What stands behind an op: its function and rule, traced once for each set of fixed options."""

import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gradsmith.compiler.formula import Formula
from gradsmith.compiler.memo import keep, picker
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError, warn
from gradsmith.language.captured import Captured
from gradsmith.language.signature import Fixed, Signature
from gradsmith.language.tracing import Function, trace

# By key, for compilers whose graphs can hold a string but not an object.
DEFINITIONS: "weakref.WeakValueDictionary[str, Definition]" = weakref.WeakValueDictionary()
# An op warns when a fixed option has had this many values, and forgets its oldest trace beyond the limit.
_MANY_VALUES = 33
_MOST_TRACES = 128


class _Shortcut(NamedTuple):
    """The quick way to sort the arguments of calls with the same `Positions`, and their programs."""

    defaults: tuple[Any, ...]
    operands: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    fixed: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    programs: dict[tuple[Any, ...], Program]  # by the fixed options that are given


class Definition:
    """An op's function and rule, with the formulas and programs that have been traced from them."""

    def __init__(self, function: Function, op: Function, *, widens: bool = False):
        self.op, self.widens = op, widens
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.signature = Signature(self.name, function)
        self.rule: Function | None = None
        # Never the same in two processes, so that no cache on disk can confuse two versions of an op.
        self.key = f"{self.name}-{uuid.uuid4().hex}"
        self._arity = len(self.signature.inputs)
        self._formulas: dict[Fixed, Formula] = {}
        self._programs: dict[Fixed, Program] = {}
        self._by_default: tuple[Program, tuple[Any, ...]] | None = None
        self._shortcuts: dict[object, _Shortcut] = {}
        # Known from the first trace on.
        self._captured = Captured(self.name, ())
        self._is_warned = False
        DEFINITIONS[self.key] = self

    @property
    def step(self) -> "Definition":
        """The definition of one step of a scan. Any other op is its own step."""
        return self

    @property
    def is_scan(self) -> bool:
        return self.step is not self

    def attach(self, rule: Function) -> None:
        fix = (
            f"In a notebook, run the cell that defines `{self.name}` again too, before this one. Otherwise "
            f"use `{self.name}.with_grad(rule)` to get a copy with another rule."
        )
        if self.rule is not None:
            raise GradsmithError(f"`{self.name}` already has a rule, so a second `.grad` is refused.\n{fix}")
        if self._formulas:
            raise GradsmithError(
                f"`{self.name}` has already been used, so it is too late for `.grad`.\n{fix}"
            )
        self.signature.check_rule(rule)
        self.rule = rule

    def formula(self, fixed: Fixed) -> Formula:
        if self._captured.watched:
            self._captured.check()
        if found := self._formulas.get(fixed):
            return found
        if not self._formulas:
            self._captured = Captured(self.name, (self.function, self.rule))
        # Two threads may both trace. They then agree on the one result that is kept.
        traced = trace(self.function, self.rule, self.signature, fixed, self._captured)
        found = self._formulas.setdefault(fixed, traced)
        self._limit_traces()
        return found

    def _limit_traces(self) -> None:
        known = list(self._formulas)
        for old in known[:-_MOST_TRACES]:
            self._formulas.pop(old, None)
            self._programs.pop(old, None)
            self._shortcuts.clear()
        for name, values in zip(self.signature.options, zip(*known, strict=True), strict=True):
            if not self._is_warned and len({one for one in values if one and one[0] is int}) >= _MANY_VALUES:
                self._is_warned = True
                warn(
                    f"`{self.name}` has been traced and compiled for {_MANY_VALUES} values of its int option "
                    f"`{name}`, and each new value costs that again.\n"
                    f"Declare it as `{name}: float`, so that changing it compiles nothing."
                )

    def program(self, fixed: Fixed) -> Program:
        return self._programs.get(fixed) or self._programs.setdefault(fixed, self._program(fixed))

    def _program(self, fixed: Fixed) -> Program:
        return Program.of(self.formula(fixed), widens=self.widens)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Program, tuple[Any, ...]]:
        """The program for a call, and the values of its inputs and float options."""
        if self._captured.watched:
            self._captured.check()
        by_default = not kwargs and len(args) == self._arity
        if by_default and self._by_default is not None:
            program, scalars = self._by_default
            return program, args + scalars
        named = tuple(kwargs.values())
        key = len(args), tuple(kwargs), type(named[0]) if len(named) == 1 else tuple(map(type, named))
        if (shortcut := self._shortcuts.get(key)) is not None:
            defaults, operands, fixed_of, programs = shortcut
            given = args + named + defaults
            if (known := programs.get(fixed_of(given))) is not None:
                return known, operands(given)
        inputs, scalars, fixed = self.signature.bind(args, kwargs)
        program = self.program(fixed)
        if by_default and not self.signature.has_array_default:
            self._by_default = program, scalars
        elif (at := self.signature.positions(len(args), kwargs)) is not None:
            new = _Shortcut(at.defaults, picker(at.operands), picker(at.fixed), {})
            shortcut = keep(self._shortcuts, key, self._shortcuts.get(key, new))
            keep(shortcut.programs, shortcut.fixed(args + named), program)
        return program, inputs + scalars
