"""`gs.convert`, which puts a recording's weights into a port for good, and the port's checkpoint."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gradsmith.adapters import REPLAYER, Replayer
from gradsmith.adapters.models import Array
from gradsmith.errors import GradsmithError
from gradsmith.tools import files
from gradsmith.tools.diff.causes import Caused
from gradsmith.tools.diff.matching import Matching, first_difference
from gradsmith.tools.diff.names import Renames
from gradsmith.tools.diff.report import ByCause, old_recording
from gradsmith.tools.model.tree import Tree, tree_of
from gradsmith.tools.record import storage
from gradsmith.tools.record.harness import Harness, Sandbox
from gradsmith.tools.report import Finding


def convert(
    recording_or_path: storage.Recording | files.PathLike, port: Any, names: Renames | None = None
) -> ByCause:
    """Gives `port` the reference's weights and buffers, and reports those that do not fit.

    `names` is as for `gs.diff`. What does not fit keeps its values.
    """
    return _converted(recording_or_path, tree_of(port, "`gs.convert`", REPLAYER), names)


def to_checkpoint(recording: Path, port: Any, names: Renames | None, path: Path) -> ByCause:
    """Converts, and if that gives no error, writes the port's own kind of checkpoint and reads it back."""
    tree = tree_of(port, "`gradsmith convert`", REPLAYER)
    adapter = tree.adapter
    if not path.name.endswith(adapter.checkpoint_suffix) and not files.is_stream(path):
        raise GradsmithError(
            f"{tree.framework} loads only checkpoints whose name ends in `{adapter.checkpoint_suffix}`.\n"
            f"Write `-o {path.with_suffix(adapter.checkpoint_suffix)}`."
        )
    ready = (member.tensor for _, member in tree.members() if adapter.is_ready(member.tensor))
    fresh = {id(tensor): adapter.values_of(tensor) for tensor in ready}
    report = _converted(recording, tree, names)
    if not report.ok:
        return report.with_more([], f"; `{path}` was not written")
    with files.replacing(path) as temporary, tempfile.TemporaryDirectory(dir=temporary.parent) as folder:
        # Under a name that the framework accepts.
        written = Path(folder) / f"checkpoint{adapter.checkpoint_suffix}"
        try:
            adapter.save(port, written)
            found = list(_read_back(tree, written, fresh))
        except (GradsmithError, OSError):
            raise
        except Exception as error:
            raise GradsmithError(
                f"{tree.framework} cannot save and load this port: {' '.join(str(error).split())[:400]}\n"
                f"Check that `{adapter.loader}` works for a checkpoint of the port's own."
            ) from error
        shutil.move(written, temporary)
    return report.with_more(found, f"; load `{path}` with `{adapter.loader}`")


def _converted(
    source: storage.Recording | files.PathLike, tree: Tree[Replayer], names: Renames | None
) -> ByCause:
    adapter = tree.adapter
    with storage.opened(source, "`gs.convert`") as content:
        matching = Matching(content, tree, names)
        harness = Harness(Sandbox(tree), content, matching.modules, matching.loans)
        # What the port started with no longer matters, and no gradient is compared.
        found = [one for one in matching.findings if one.finding.code not in ("initial-value", "converted")]
        for loan in matching.loans:
            values, dtype = harness.values(loan), adapter.dtype_of(loan.member.tensor)
            adapter.assign(loan.member.tensor, values)
            if (
                place := first_difference(values, adapter.values_of(loan.member.tensor), (dtype,))
            ) is not None:
                message = f"It holds {values.reshape(-1)[place]:.6g}, and the port's {dtype} cannot."
                finding = Finding("weight-value", "error", loan.weight.names[0], message, "Widen its dtype.")
                found.append(Caused(finding, "dtype"))
    reference = f"{content.modules[0].type} ({content.framework})"
    title = f"gs.convert of {reference} into {type(tree.model).__name__} ({tree.framework})"
    return ByCause(title, [*found, *old_recording(content)], f"; {len(matching.loans)} weights converted")


def _read_back(tree: Tree[Replayer], path: Path, fresh: dict[int, Array]) -> Iterator[Caused]:
    """Spoils every weight, loads the checkpoint, and names what a port that is built anew would lack."""
    adapter = tree.adapter
    members = {names[0]: member for names, member in tree.members() if member.persistent}
    wanted = {name: adapter.values_of(member.tensor) for name, member in members.items()}
    for name, member in members.items():
        adapter.assign(member.tensor, (wanted[name] == 0).astype(wanted[name].dtype))
    adapter.load(tree.model, path)
    loaded = {names[0]: member.tensor for names, member in tree.members()}
    for name, member in members.items():
        values, first = wanted[name], fresh.get(id(member.tensor))
        if not np.array_equal(adapter.values_of(loaded[name]), values, equal_nan=True):
            is_needed = first is None or not np.array_equal(first, values, equal_nan=True)
            message = f"`{adapter.loader}` leaves this out. "
            message += f"The port's own values are {'not ' * is_needed}the reference's."
            fix = adapter.advice.get("not-loaded", "Set it after loading.") * is_needed
            yield Caused(
                Finding("not-loaded", "warning" if is_needed else "note", name, message, fix),
                ("not-loaded", is_needed),
            )
        elif first is not None and first.size != values.size:
            message = f"The port starts with the shape {first.shape}, and the checkpoint has {values.shape}."
            yield Caused(
                Finding("not-loaded", "warning", name, message, "Resize it before you load."), "size"
            )
