"""The check of every custom op that a Python module defines, for `gradsmith check FILE`."""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

from gradsmith.adapters import CHECKER, Checker
from gradsmith.errors import GradsmithError
from gradsmith.runtime.op import Op
from gradsmith.tools.audit.report import AuditReport
from gradsmith.tools.check import phases
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.opening import Bench
from gradsmith.tools.report import Finding


def survey(module: ModuleType, title: str) -> AuditReport:
    report, ops = AuditReport(f"Check of {title}"), dict(_defined_in(module))
    with Bench("`gradsmith check`") as bench:
        for done, (name, op) in enumerate(ops.items()):
            bench.clock.job = f"gradsmith check, op {done + 1} of {len(ops)}, {name}"
            bench.clock.allow(math.inf)
            try:
                subject = replace(bench.open(op, (), None), name=name)
            except GradsmithError as error:
                message = f"It needs examples, and is not checked. {str(error).splitlines()[0]}"
                fix = f"Call `gs.check({name}, ...)` with some, or name a function that supplies them."
                report.add(Finding("incomplete", "note", name, message, fix))
                report.leave_out(name, "needs examples")
                continue
            bench.clock.allow(phases.ALLOWED)
            report.include(phases.Examination(subject, bench, Findings(()), in_full=False).run())
    if not ops:
        message = "It defines no custom op at its top level or in a class, so there was nothing to check."
        report.add(
            Finding(
                "incomplete", "note", title, message, f"Name a layer or a function, as in `{title}:name`."
            )
        )
    return report


def _defined_in(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Each op once, with its dotted name. What the module only imports is left out."""
    checkers = [CHECKER.of(name) for name in CHECKER.frameworks() if name in sys.modules]
    seen: set[int] = set()
    pending: list[tuple[str, Any]] = [("", module)]
    for prefix, owner in pending:
        for name, value in list(vars(owner).items()):
            value = value.__func__ if isinstance(value, staticmethod) else value
            is_op = isinstance(value, Op) or any(checker.has_rule(value) for checker in checkers)
            if not (is_op or isinstance(value, type)) or id(value) in seen:
                continue
            seen.add(id(value))
            if module.__name__ not in _homes_of(value, checkers):
                continue
            if is_op:
                own = value.__qualname__ if isinstance(value, type) else "<"
                yield prefix + name if "<" in own else own, value
            else:
                pending.append((f"{prefix}{name}.", value))


def _homes_of(value: Any, checkers: list[Checker]) -> list[object]:
    """The modules of its code. An op may wrap a library's function, and add only a rule."""
    if isinstance(value, type):
        return [value.__module__]
    if isinstance(value, Op):
        parts = [value, value._definition.step.rule]
    else:
        opened = next(checker for checker in checkers if checker.has_rule(value)).open(value)
        parts = [opened.forward, opened.rule]
    return [getattr(part, "__module__", None) for part in parts]
