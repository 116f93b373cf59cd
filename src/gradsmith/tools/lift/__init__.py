"""`gs.lift`: a hand-written torch op becomes a gradsmith op.

`parameters` decides what the op will take, `tracing` gets its formulas, `building` makes the op of them, and
`verifying` compares it with the original on the probes of `gs.check`.
"""

import sys
from typing import Any

from gradsmith.adapters import LIFTER
from gradsmith.adapters.lifting import Inexpressible
from gradsmith.errors import GradsmithError, warn
from gradsmith.runtime.op import Op
from gradsmith.tools.check import source
from gradsmith.tools.check.faults import conduct
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.opening import Bench
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.subject import Subject
from gradsmith.tools.lift import building, parameters, tracing, verifying


def lift(subject: object, *examples: Any) -> Op[...]:
    """The op that equals an elementwise torch Function, Module or callable, gradient included.

    It takes the same arguments, and then a Module's parameters and buffers. With no examples, they are
    made up from the signature.
    """
    if isinstance(subject, Op):
        return subject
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
            lifted, traced = _lifted(original, bench, findings)
        except Inexpressible as error:
            raise _refusal(original, error) from None
    for code, meaning in (("mutates-grad", "dy"), ("mutates-input", "an input or a saved tensor")):
        if found := findings.found.get((code, None)):
            warn(
                f"`{original.name}` overwrites {meaning} ({found.where}). The lifted op computes what "
                f"that code meant, and modifies nothing.\nRun `gs.check` on the original to see the fault."
            )
    for name, shape in traced.shapes.items():
        warn(
            f"`{original.name}` reshapes `{name}` to {shape}, and an op broadcasts as NumPy does.\n"
            f"Pass it in that shape, or give its `axis` in a layer."
        )
    # It will be pickled by the name that it gets where it is made.
    lifted.__module__ = sys._getframe(1).f_globals.get("__name__", "__main__")
    return lifted


def _lifted(original: Subject, bench: Bench, findings: Findings) -> tuple[Op[...], tracing.Traced]:
    original = parameters.in_full(original)
    listed = parameters.of(original)
    traced = tracing.trace(original, listed)
    lifted = building.op(original, listed, traced)
    probes = Probes(original)
    verifying.verify(probes, listed, traced, lifted, bench)
    conduct.check_overwrites(probes, findings)
    return lifted, traced


def _refuse_faults(original: Subject, findings: Findings) -> None:
    """Code that does not run, or does not run its own rule, has no one meaning to lift."""
    conduct.check_calls(original, findings)
    runs = conduct.check_example(original, findings)
    for finding in findings.found.values():
        if finding.code == "bypassed-rule" or (not runs and finding.severity == "error"):
            said = finding.message.partition("\n")[0]
            raise GradsmithError(
                f"`{original.name}` cannot be lifted: it has the fault `{finding.code}` ({finding.where}). "
                f"{said}\n{finding.fix}"
            )


def _refusal(original: Subject, error: Inexpressible) -> GradsmithError:
    # Frames beyond the tracer's own belong to whoever called `gs.lift`.
    inside = error.stack[: next((i for i, one in enumerate(error.stack) if one[0] == tracing.__name__), 0)]
    lines = [
        source.SourceLine(file, number) for module, file, number in inside if source.is_users_module(module)
    ]
    place = f" ({lines[0]})" if lines else ""
    return GradsmithError(f"`{original.name}` cannot be lifted: it {error.action}{place}.\n{error.fix}")
