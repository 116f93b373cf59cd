"""`gs.diff`: proves a ported model against a recording, one layer at a time."""

from collections.abc import Mapping
from typing import Any

from gradsmith.adapters import REPLAYER
from gradsmith.adapters.undo import Undo
from gradsmith.tools import files, progress
from gradsmith.tools.diff.examiner import Examiner
from gradsmith.tools.diff.matching import Matching
from gradsmith.tools.diff.report import Comparison
from gradsmith.tools.model.tree import label, tree_of
from gradsmith.tools.record import storage
from gradsmith.tools.record.harness import Harness, Sandbox
from gradsmith.tools.report import Finding


def diff(
    recording_or_path: storage.Recording | files.PathLike, port: Any, names: Mapping[str, str] | None = None
) -> Comparison:
    """Runs each layer of `port` on the reference's own weights, inputs and upstream gradient.

    `names` maps modules and weights of the reference to the port's, where they differ. The port is left as
    it was.
    """
    with storage.opened(recording_or_path) as content:
        tree = tree_of(port, "`gs.diff`", REPLAYER)
        matching, sandbox = Matching(content, tree, names), Sandbox(tree)
        harness = Harness(sandbox, content, matching.modules, matching.loans)
        examiner = Examiner(harness, matching.incomplete)
        with Undo() as undo:
            sandbox.open(undo)
            harness.prepare()
            for index in progress.shown(content.in_order_of_return(), "gs.diff, calls"):
                examiner.examine(index)
    findings = [*examiner.findings.values(), *matching.findings]
    if not examiner.layers:
        fix = "Record in eval mode, and map the modules that have other names."
        findings.append(Finding("nothing-compared", "error", label(""), "Every layer was skipped.", fix))
    reference = f"{content.modules[0].type} ({content.framework})"
    title = f"gs.diff of {type(port).__name__} ({tree.framework}) against {reference}"
    return Comparison(title, findings, examiner.layers, list(examiner.skipped))
