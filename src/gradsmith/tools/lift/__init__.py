"""`gs.lift`: a hand-written torch op becomes a gradsmith op.

`parameters` decides what the op will take, `tracing` gets its formulas, `building` makes the op of them, and
`verifying` compares it with the original on the probes of `gs.check`. `attempting` runs those steps.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradsmith.adapters import LIFTER
from gradsmith.adapters.lifting import Inexpressible
from gradsmith.errors import GradsmithError, warn
from gradsmith.runtime.op import Op
from gradsmith.tools.check.faults import calling, conduct
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.opening import Bench
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.subject import Subject
from gradsmith.tools.lift import attempting, parameters, resizing
from gradsmith.tools.lift.exploring import place_of


class StateInput(NamedTuple):
    """The op's input for a parameter or a buffer, and the shape that the original gives it first, if any."""

    input: str
    shape: tuple[int, ...] | None


class Lifted(NamedTuple):
    """An op, and its inputs for the original's state, by the state's dotted names."""

    op: Op[...]
    state: dict[str, StateInput]


def lift(subject: object, *examples: Any) -> Op[...]:
    """The op that equals a torch Function, Module or callable, gradient included.

    It takes the same arguments, and then a Module's parameters and buffers. With no examples, they are
    made up from the signature.
    """
    if isinstance(subject, Op):
        return subject
    warn_of_shapes(lifted := lift_with_state(subject, examples))
    # It will be pickled by the name that it gets where it is made.
    lifted.op.__module__ = sys._getframe(1).f_globals.get("__name__", "__main__")
    return lifted.op


def warn_of_shapes(lifted: Lifted) -> None:
    for name, shape in lifted.state.values():
        if shape is not None:
            warn(
                f"`{lifted.op.__name__}` reshapes `{name}` to {shape}, and an op broadcasts as NumPy does.\n"
                f"Pass it in that shape, or give its `axis` in a layer."
            )


def lift_with_state(subject: object, examples: Sequence[Any]) -> Lifted:
    """The lifted op, and where the subject's state goes in it. It warns of how the two may differ."""
    findings = Findings(())
    with Bench("`gs.lift`") as bench:
        original = bench.open(subject, examples, None)
        if original.framework not in LIFTER.frameworks():
            raise GradsmithError(
                f"`gs.lift` reads {' or '.join(LIFTER.frameworks())} code, and `{original.name}` is written "
                f"for {original.framework}.\n"
                f"Write it with `@gs.op`, and compare the two with `gs.check(op, against=original)`."
            )
        _refuse_faults(original, findings)
        try:
            lifted, caveats = _lifted(original, bench, findings)
        except Inexpressible as error:
            raise _refusal(original, error) from None
    for code, meaning in (("mutates-grad", "dy"), ("mutates-input", "an input or a saved tensor")):
        if found := findings.found.get((code, None)):
            warn(
                f"`{original.name}` overwrites {meaning} ({found.where}). The lifted op computes what "
                f"that code meant, and modifies nothing.\nRun `gs.check` on the original to see the fault."
            )
    for caveat in caveats:
        warn(caveat)
    return lifted


def _lifted(original: Subject, bench: Bench, findings: Findings) -> tuple[Lifted, list[str]]:
    """The op, and the warnings about where it and the original may differ."""
    original = parameters.in_full(original)
    lifted = attempting.verified(original, bench)
    conduct.check_overwrites(Probes(original), findings)
    caveats = [
        f"`{original.name}` {tie.action}{place_of(tie)}, and the lifted op shares it evenly among them.\n"
        f"Use `amax` or `amin` in the original, which do the same."
        for tie in lifted.traced.notes.ties[:1]
    ]
    caveats += [
        f"`{original.name}` {one.action}{place_of(one)}. The lifted op goes on as the example did there, "
        f"whatever its input.\nUnless that is only a check or a log, compute it with torch's operators."
        for one in lifted.traced.notes.unseen[:1]
    ]
    if not attempting.holds_at_other_ranks(original, lifted):
        deed = "reduces over other axes" if lifted.traced.reduces else "computes something else"
        caveats.append(
            f"`{original.name}` {deed} when its input has more axes, and the lifted op does not.\n"
            f"Call the op only with as many axes as the example has."
        )
    inputs = {original.slots[one.value.slot].name: one.name for one in lifted.listed if one.origin is None}
    shapes = {
        slot.name: resizing.lined_up(slot.example.shape, lifted.traced.shapes[inputs[slot.name]])
        for slot in original.slots
        if slot.is_state and inputs.get(slot.name) in lifted.traced.shapes
    }
    return Lifted(
        lifted.op, {key: StateInput(name, shapes.get(key)) for key, name in inputs.items()}
    ), caveats


def _refuse_faults(original: Subject, findings: Findings) -> None:
    """Raises for code that does not run, or does not run its own rule. It has no one meaning to lift."""
    calling.check_calls(original, findings)
    runs = conduct.check_example(original, findings)
    for finding in findings.found.values():
        if finding.code == "bypassed-rule" or (not runs and finding.severity == "error"):
            said = finding.message.partition("\n")[0]
            raise GradsmithError(
                f"`{original.name}` cannot be lifted: it has the fault `{finding.code}` ({finding.where}). "
                f"{said}\n{finding.fix}"
            )


def _refusal(original: Subject, error: Inexpressible) -> GradsmithError:
    return GradsmithError(
        f"`{original.name}` cannot be lifted: it {error.action}{place_of(error)}.\n{error.fix}"
    )
