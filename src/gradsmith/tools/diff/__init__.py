"""`gs.diff`: proves a ported model against a recording, one layer at a time.

`matching` pairs modules and weights, `examiner` runs each call, `judge` draws the findings with `hints`
and `remarks`, and `causes` groups them.
"""

from typing import Any

from gradsmith.adapters import REPLAYER
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.tools import files, progress
from gradsmith.tools.diff.causes import Caused
from gradsmith.tools.diff.judge import Judge
from gradsmith.tools.diff.matching import Matching
from gradsmith.tools.diff.names import Renames
from gradsmith.tools.diff.report import Comparison, old_recording
from gradsmith.tools.model.tree import label, tree_of
from gradsmith.tools.record import storage
from gradsmith.tools.record.harness import Harness, Sandbox
from gradsmith.tools.report import Finding


def diff(
    recording_or_path: storage.Recording | files.PathLike,
    port: Any,
    names: Renames | None = None,
    *,
    lend: bool = True,
) -> Comparison:
    """Runs each layer of `port` on the reference's own weights, inputs, noise and upstream gradient.

    `names` maps modules and weights of the reference to the port's, where they differ. With `lend=False` the
    port keeps its own weights, which have to be the reference's. The port is left as it was.
    """
    if not isinstance(lend, bool):
        raise GradsmithError(f"`lend` is {lend!r}.\nPass True or False.")
    with storage.opened(recording_or_path) as content:
        tree = tree_of(port, "`gs.diff`", REPLAYER)
        matching, sandbox = Matching(content, tree, names, lend), Sandbox(tree)
        harness = Harness(sandbox, content, matching.modules, matching.loans)
        judge = Judge(harness, matching)
        with Undo() as undo:
            sandbox.open(undo)
            harness.prepare()
            for index in progress.shown(content.in_order_of_return(), "gs.diff, calls"):
                judge.examine(index)
    found = [*judge.findings.values(), *matching.findings, *old_recording(content)]
    if not judge.layers:
        fix = "Map the modules that have other names."
        found.append(
            Caused(Finding("nothing-compared", "error", label(""), "Every layer was skipped.", fix), None)
        )
    reference = f"{content.modules[0].type} ({content.framework})"
    title = f"gs.diff of {type(port).__name__} ({tree.framework}) against {reference}"
    return Comparison(title, found, judge.layers, list(judge.skipped), lend)
