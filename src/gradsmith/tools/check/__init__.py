"""`gs.check`: finds the faults in an op that was written by hand, in any framework.

`opening` makes a `Subject` of what the user gave, and `probes` chooses its inputs. Then `phases` runs the
searches in `faults/`, which work on NumPy arrays. `first_order` repeats some of them on the ops inside the
subject, which `rule_calls` and `parts/` find.
"""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from gradsmith.tools.check import opening, phases
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.report import CheckReport


def check(
    subject: object,
    *examples: Any,
    kwargs: Mapping[str, Any] | None = None,
    against: object = None,
    ignore: Iterable[str] = (),
) -> CheckReport:
    """Audits a Function, layer, callable or op, as called with `examples` and `kwargs`.

    With no examples, they are made up from its signature. `against` is another op that it should equal, in
    any framework. `ignore` lists the codes of findings that are intended.
    """
    findings = Findings(ignore)
    with opening.Bench("`gs.check`") as bench:
        started = time.monotonic()
        opened = bench.open(subject, examples, kwargs)
        bench.clock.job = f"gs.check of {opened.name}"
        bench.clock.allow(max(phases.ALLOWED - (time.monotonic() - started), phases.ALLOWED / 2))
        return CheckReport(phases.Examination(opened, bench, findings).run(against))
