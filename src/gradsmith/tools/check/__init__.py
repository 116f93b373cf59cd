"""`gs.check`: finds the faults in an op that was written by hand, in any framework.

`opening` makes a `Subject` of what the user gave, and `probes` chooses its inputs. Then `conduct`,
`gradients`, `extremes` and `comparing` each look for their own faults, on NumPy arrays.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from gradsmith.tools.check import opening
from gradsmith.tools.check.faults import comparing, conduct, extremes, gradients
from gradsmith.tools.check.findings import CheckReport, Findings
from gradsmith.tools.check.probes import Probes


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
        opened = bench.open(subject, examples, kwargs)
        rule_calls = conduct.check_calls(opened, findings)
        if conduct.check_example(opened, findings):
            probes = Probes(opened)
            reference = None if against is None else bench.open_beside(opened, against)
            conduct.check_backward(probes, findings)
            gradients.check_first_order(probes, rule_calls, bench, findings)
            gradients.note_if_unjudged(opened, findings)
            gradients.check_second_order(probes, findings)
            extremes.check_finite(probes, findings)
            extremes.check_dtypes(probes, findings)
            extremes.check_nan(probes, reference, findings)
            if reference is not None:
                comparing.check_against(probes, reference, findings)
            conduct.check_transforms(opened, findings)
    return CheckReport(opened, findings)
