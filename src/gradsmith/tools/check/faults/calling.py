"""Faults in how an op is called, which keep its rule from running."""

from collections.abc import Sequence
from typing import Any

from gradsmith.adapters import Checker
from gradsmith.adapters.checking import Function
from gradsmith.tools.check import source
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.opening import name_of
from gradsmith.tools.check.rule_calls import RuleCalls, rule_calls_of
from gradsmith.tools.check.runs import weights
from gradsmith.tools.check.subject import Subject

OUTDATED = (
    "`{name}` is a legacy Function, with `forward(self, ...)`. Those are no longer called as instances, and "
    "`apply` never runs their `__init__`."
)


def check_calls(subject: Subject, findings: Findings) -> RuleCalls:
    calls = rule_calls_of(subject)
    report_calls(calls, subject.adapter, subject.name, findings)
    idle = idle_rules(calls, subject.adapter, subject.layers)
    if idle:
        # A hook may call it during backward.
        ran, run = rule_calls_of(subject, weights).ran, subject.attempt(subject.example, weights)
        has_gradient = run is None or any(one.any() for one in run.gradients.values())
        for method in idle:
            if method.__code__ not in ran and not (has_gradient and is_a_helper(method)):
                report_idle(method, subject.adapter, findings)
    return calls


def report_calls(calls: RuleCalls, adapter: Checker, fallback: str, findings: Findings) -> None:
    """Reports each op that is called in a way that does not run their rule."""
    # An instance does no harm in itself: `Function().apply(x)` works.
    applied = {id(made.call.op) for made in calls.made if not made.call.fault}
    for call, line, _ in calls.made:
        name = name_of(call.op)
        if call.fault == "missing-apply" and id(call.op) not in applied:
            message = f"`{name}(...)` makes an instance of the Function, and runs nothing."
            message = OUTDATED.format(name=name) if call.rewrite else message
            fix = call.rewrite or f"Write `{name}.apply(...)`."
            findings.add("missing-apply", line or fallback, message, fix, about=name)
        elif call.fault == "bypassed-rule":
            message = (
                f"The forward method of `{name}` is called directly, so the framework differentiates it and "
                f"never runs its rule."
            )
            fix = adapter.direct_call_fix.format(name=name)
            findings.add("bypassed-rule", line or fallback, message, fix, about=name)


def idle_rules(calls: RuleCalls, adapter: Checker, layers: Sequence[Any]) -> list[Function]:
    """The methods that look like rules, of the layers that have run, and have run no real rule."""
    ruled = {layer for made in calls.made for layer in made.inside}
    plain = [layer for layer in layers if id(layer) in calls.entered - ruled]
    return [method for method in adapter.idle_rules(plain) if method.__code__ not in calls.ran]


def is_a_helper(method: Function) -> bool:
    """Whether it is a static formula, which other code may use, and takes neither a layer nor a context."""
    return method.__code__.co_varnames[:1] not in (("self",), ("ctx",))


def report_idle(method: Function, adapter: Checker, findings: Findings) -> None:
    message = f"`{method.__qualname__}` is never called: the framework does not look for it on a layer."
    where = source.definition(method) or method.__qualname__
    findings.add("bypassed-rule", where, message, adapter.idle_rule_fix, about=method)
