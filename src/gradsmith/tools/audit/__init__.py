"""`gs.audit`: checks every hand-written gradient that a model uses.

The model runs once under the profiler of `check.rule_calls`. Each op that it calls is then checked alone.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradsmith.adapters import RECORDER, WATCHER, Checker, Recorder
from gradsmith.adapters.models import Roots
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime.op import Op, ScanOp
from gradsmith.tools.audit.report import AuditReport
from gradsmith.tools.check import phases
from gradsmith.tools.check.faults import calling
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.opening import Bench, name_of
from gradsmith.tools.check.parts import nesting, sampling
from gradsmith.tools.check.rule_calls import Part, RuleCalls, kind_of
from gradsmith.tools.check.runs import Failure, ProbeRun
from gradsmith.tools.model import late, nested
from gradsmith.tools.model.tree import Tree, label, tree_of

_TOOL = "`gs.audit`"
# Seconds for each op that cannot be made small.
_ALLOWED = 4.0


def audit(
    model: Any, *args: Any, kwargs: Mapping[str, Any] | None = None, ignore: Iterable[str] = ()
) -> AuditReport:
    """Runs `model(*args, **kwargs)`, and checks each hand-written op that it calls, as `gs.check` would.

    The model is a torch Module or a MindSpore Cell, and is left as it was. `ignore` lists the codes of
    findings that are intended.
    """
    findings, model = Findings(ignore, _TOOL), _with_weights(model)
    # A recording refuses lazy modules, and an audit takes them as a watch does.
    framework = tree_of(model, _TOOL, WATCHER).framework
    tree = Tree(model, framework, RECORDER.of(framework))
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise GradsmithError(f"`kwargs` is a `{type(kwargs).__name__}`.\nPass a dict of keyword arguments.")
    report = AuditReport(f"Audit of {type(model).__name__}")
    with Bench(_TOOL) as bench:
        checker = bench.adapter(tree.framework)
        calls = _observed(tree, checker, nested.arguments(args, kwargs or {}), findings)
        names = {id(module): label(name) for name, module in tree.modules.items()}
        users: dict[object, dict[str, None]] = {}
        for call, _, inside in calls.made:
            places = dict.fromkeys(names[one] for one in inside[:1])
            users.setdefault(name_of(call.op) if call.fault else kind_of(call.op), {}).update(places)
        _note_idle(tree, checker, calls, findings)
        for (code, about), finding in findings.found.items():
            if code not in findings.ignored:
                report.add(finding, about if about in users else None, list(users.get(about, ())))
        parts = [
            (part, list(users[kind_of(called.call.op)]))
            for called in calls.parts.values()
            for part in _hand_written(called, framework, bench)
        ]
        for done, (part, modules) in enumerate(parts):
            name = name_of(part.call.op)
            bench.clock.job = f"gs.audit, op {done + 1} of {len(parts)}, {name}"
            bench.clock.allow(_ALLOWED)
            _check(part, tree.framework, bench, findings, modules, report)
    if not parts and not any(made.call.fault for made in calls.made):
        message = "The model called no custom op with a hand-written gradient, so there was nothing to check."
        report.note("unsupported", label(""), message, "If it has some, call it in training mode.", findings)
    return report


def _with_weights(model: Any) -> Any:
    """The model, or a copy if its first call would make the weights of lazy modules."""
    tree = tree_of(model, _TOOL, WATCHER)
    return (
        model if all(tree.adapter.is_ready(one.tensor) for _, one in tree.members()) else copy.deepcopy(model)
    )


def _hand_written(part: Part, framework: str, bench: Bench) -> Iterator[Part]:
    """The part if a user has written its rule, or else the ops inside it of which that is true."""
    op = part.call.op
    rule = op._definition.step.rule if isinstance(op, Op) else None
    if str(getattr(rule, "__module__", "")).startswith("gradsmith."):
        return
    if not isinstance(op, Op) or (rule is not None and not isinstance(op, ScanOp)):
        yield part
        return
    try:
        subject = sampling.whole(part, framework, bench)
    except GradsmithError:
        yield part  # to be listed as not checked
        return
    for inner in nesting.contents_of(subject, bench).parts:
        yield from _hand_written(inner, framework, bench)


def _observed(tree: Tree[Recorder], checker: Checker, arguments: Any, findings: Findings) -> RuleCalls:
    """The calls of one forward pass. Its inputs need a gradient, unless the model cannot take that."""
    for taps in (True, False):
        calls = RuleCalls(checker, tree.modules.values())
        try:
            _run(tree, checker, arguments, taps, calls, findings)
            break
        except GradsmithError:
            raise
        except Exception as error:
            summary = Failure(error, ProbeRun()).summary
            if any(made.call.fault == "missing-apply" for made in calls.made[-1:]) or (
                isinstance(error, AttributeError) and any(made.call.rewrite for made in calls.made[-1:])
            ):
                message = f"The model fails, so only the ops up to there are checked: {summary}"
                findings.add("incomplete", label(""), message, "Mend its errors first.")
                break
            if not taps:
                raise GradsmithError(
                    f"The model fails on these arguments: {summary}\n"
                    f"Pass the ones that you call it with, as in `gs.audit(model, x, kwargs={{...}})`."
                ) from error
    calling.report_calls(calls, checker, label(""), findings)
    return calls


def _run(
    tree: Tree[Recorder], checker: Checker, arguments: Any, taps: bool, calls: RuleCalls, findings: Findings
) -> None:
    adapter, modules = tree.adapter, list(tree.modules.values())
    tensors = [one.tensor for _, one in tree.members()]
    tape = adapter.tape(tree.model, True)

    def given(path: str, tensor: Any) -> Any:
        own = adapter.snapshot(tensor)
        tapped = tape.tap(own, lambda _: None) if taps and adapter.dtype_of(own) in FLOAT_DTYPES else None
        return own if tapped is None else tapped

    def forward() -> Roots:
        args, kwargs = nested.split(nested.mapped(arguments, adapter.tensor_type, given))
        with Undo() as watching:
            if not calls.observe(watching):
                raise GradsmithError(f"{_TOOL} cannot run under a profiler.\nCall it outside cProfile.")
            tree.model(*args, **kwargs)
        return []

    with Undo() as undo:
        undo.preserve(modules)
        adapter.borrow(modules, [one for one in tensors if adapter.is_ready(one)], undo)
        checker.substitute(modules, {id(one): one for one in tensors}, undo)
        adapter.run_eagerly(undo)
        # The same report each time.
        np.random.seed(0)
        adapter.seed(0)
        census = late.Census(tree.model, tree.framework, adapter)
        tape.run(forward, [])
        for name, message in census.newcomers().items():
            findings.add(late.CODE, name, message, late.FIX, about=name)


def _note_idle(tree: Tree[Recorder], checker: Checker, calls: RuleCalls, findings: Findings) -> None:
    for method in calling.idle_rules(calls, checker, list(tree.modules.values())):
        # Backward does not run here, so a method that the class hands to a hook is given the benefit.
        if not calling.is_a_helper(method) and not _is_named(method, calls):
            calling.report_idle(method, checker, findings)
    called = {kind_of(made.call.op) for made in calls.made}
    for name, module in tree.modules.items():
        if checker.has_rule(type(module)) and type(module) not in called:
            message = (
                f"`{type(module).__name__}` has a rule, and was not called in Python, so it is not checked."
            )
            fix = "Pass arguments that reach it, outside `ms.jit`, or pass it to `gs.check`."
            findings.add("incomplete", label(name), message, fix, about=name)


def _is_named(method: Any, calls: RuleCalls) -> bool:
    file = method.__code__.co_filename
    return any(code.co_filename == file and method.__name__ in code.co_names for code in calls.ran)


def _check(
    part: Part, framework: str, bench: Bench, outer: Findings, users: list[str], report: AuditReport
) -> None:
    name = name_of(part.call.op)
    examination = phases.examine_part(part, framework, bench, outer)
    if examination is None:
        message = "It is not checked: it gets no real float tensor, or one without values, as under `vmap`."
        report.note(
            "incomplete", name, message, "If gradients flow through it, pass it to `gs.check`.", outer
        )
        return
    found = examination.findings.found
    # An op that only prepares the data needs no backward.
    if "NotImplementedError" in getattr(found.get(("crash", None)), "message", ""):
        found["unsupported", "backward"] = replace(
            found.pop(("crash", None)), code="unsupported", severity="note"
        )
    report.include(examination, users)
