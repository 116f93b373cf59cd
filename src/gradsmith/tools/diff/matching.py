"""The pairing of each recorded module and weight with the port's."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from gradsmith.adapters import Replayer
from gradsmith.adapters.models import Array, Member
from gradsmith.errors import GradsmithError
from gradsmith.tools.diff.causes import Caused
from gradsmith.tools.diff.names import Layout, Renames, Side, Translator
from gradsmith.tools.model.tree import Tree, parent_of
from gradsmith.tools.record.content import Content, Weight
from gradsmith.tools.record.harness import Loan
from gradsmith.tools.record.verdict import TOLERANCES, is_short, typical
from gradsmith.tools.report import Finding, Severity

# Counters that only some frameworks keep.
_DISPENSABLE = ("num_batches_tracked",)
_RUNNING = ("running_mean", "running_var", "moving_mean", "moving_variance")
_USE_NAMES = 'Add it to the port, or map it with `names={"reference name": "port name"}`.'


class Matching:
    """A port's modules and weights by their recorded names, with a finding for each misfit.

    With `lend`, the port is to take the recorded values. Without, its own have to equal them.
    """

    def __init__(self, content: Content, tree: Tree[Replayer], names: Renames | None, lend: bool = True):
        self._content, self._tree, self._adapter, self._lend = content, tree, tree.adapter, lend
        self._members = {name: member for aliases, member in tree.members() for name in aliases}
        self._types = {name: module.type for module in content.modules for name in module.names}
        reference = Side(self._types, {name for weight in content.weights for name in weight.names})
        self._names = Translator(names, reference, Side(tree.first_names, self._members))
        self.modules: dict[str, Any] = {
            name: tree.modules[tree.first_names[translated]]
            for name in self._types
            if (translated := self._names.translated(name)) in tree.first_names
        }
        self.findings: list[Caused] = []
        # The recorded layers that lack a weight's right values, each with the cause of that.
        self.incomplete: dict[str, Hashable] = {}
        # The recorded layers that own a weight with an error.
        self.faulty: set[str] = set()
        self._called = {call.name for call in content.calls}
        self._updated = {name for call in content.calls for name in call.updates}
        self._loans: dict[int, Loan] = {}
        self._claimed: set[int] = set()
        for weight in content.weights:
            self._match(weight)
        self.loans = list(self._loans.values())
        self._report_extra_weights()

    def absence(self, name: str) -> Hashable:
        """The cause of all that follows from a module that only one side has, at or above this name."""
        while name and name not in self.modules:
            name = parent_of(name)
        return "absent", self._types.get(name)

    def _match(self, weight: Weight) -> None:
        name = weight.names[0]
        found = (self._members.get(self._names.translated(one)) for one in weight.names)
        members = {id(one.tensor): one for one in found if one is not None}
        if not members:
            message = "The reference has this weight, and the port does not."
            severity = _gravity(name, weight.trainable, name in self._updated)
            self._add(
                "unmatched-weight", severity, name, message, _USE_NAMES * (severity != "note"), lacks=True
            )
        if len(members) > 1 and weight.trainable:
            message = f"It is one weight with `{weight.names[1]}` in the reference, and not in the port."
            self._add(
                "tied-weight", "warning", name, message, "Share one parameter, or training will differ."
            )
        for key, member in members.items():
            self._claimed.add(key)
            if key in self._loans:
                message = f"It is one weight with `{self._loans[key].weight.names[0]}` in the port only."
                self._add(
                    "tied-weight", "error", name, message, "Give each a parameter of its own.", lacks=True
                )
            elif (loan := self._loan(weight, member)) is not None:
                self._loans[key] = loan
            if member.trainable and not weight.trainable:
                message = "The port would train this weight, and the reference does not."
                self._add("trainable", "warning", name, message, "Freeze it, or make it a buffer.")
            elif weight.trainable and not member.trainable and not self._shows_gradient(name, key):
                message = "The reference trains this weight, and the port would not."
                self._add("trainable", "warning", name, message, "Make it a trainable parameter.")

    def _shows_gradient(self, name: str, key: int) -> bool:
        """Whether the recording has a gradient of this weight, which a port that freezes it will miss."""
        found = (call.weight_grads[name] for call in self._content.calls if name in call.weight_grads)
        is_compared = key in self._loans and self._loans[key].keeps_gradient
        return is_compared and any(self._content.read(one).any() for one in found)

    def _loan(self, weight: Weight, member: Member) -> Loan | None:
        name, recorded = weight.names[0], self._content.read(weight.value.key)
        layout = next((self._names.layouts[one] for one in weight.names if one in self._names.layouts), None)
        values = recorded if layout is None else _laid_out(name, layout, recorded)
        is_ready = self._adapter.is_ready(member.tensor)
        if not self._lend and not is_ready:
            raise GradsmithError(
                f"The port's `{name}` has no values yet, so there is nothing to compare as it stands.\n"
                f"Load its checkpoint first, or let `gs.diff` lend it the reference's weights."
            )
        if (shape := self._shape(weight, member, values.shape)) is None:
            return None
        own = self._adapter.values_of(member.tensor) if is_ready else None
        if own is not None and own.size == values.size:
            self._compare(weight, member, values.reshape(-1), own.reshape(-1))
        keeps_gradient = layout is None or _only_moves(layout, recorded, values)
        if weight.trainable and not keeps_gradient:
            message = "Its function in `names` does more than move elements, so its gradient is not compared."
            self._add("converted", "note", name, message, "")
        return Loan(weight, member, shape, layout, keeps_gradient, None if self._lend else own)

    def _shape(self, weight: Weight, member: Member, theirs: tuple[int, ...]) -> tuple[int, ...] | None:
        """The shape in which the port takes the values, if it can."""
        name, ours = weight.names[0], self._adapter.shape_of(member.tensor)
        # MindSpore's Conv1d has an extra axis, and MXNet has no scalars.
        if [size for size in theirs if size != 1] == [size for size in ours if size != 1]:
            return tuple(ours)
        could_be = all(size <= 0 or size == wanted for size, wanted in zip(ours, theirs, strict=False))
        if not self._adapter.is_ready(member.tensor) and len(ours) in (0, len(theirs)) and could_be:
            return theirs
        message = f"Its shape is {ours} in the port, and {theirs} in the reference."
        if not weight.trainable and 0 in (math.prod(ours), math.prod(theirs)):
            if self._lend or not math.prod(theirs):
                self._add("resized", "note", name, message + " It was resized." * self._lend, "")
                return theirs if self._lend else None
            fix = "Give it the reference's size, and load it."
        elif sorted(ours) == sorted(theirs):
            entry = f'"{name}": ("{self._names.translated(name)}", np.transpose)'
            fix = f"If it is transposed, write `names={{{entry}}}`."
        else:
            fix = "Check the layer's sizes."
        self._add(
            "weight-shape", "error", name, message + " It was not copied." * self._lend, fix, lacks=True
        )
        return None

    def _compare(self, weight: Weight, member: Member, theirs: Array, ours: Array) -> None:
        """Reports a difference in the port's own values, where one matters."""
        name, is_saved = weight.names[0], weight.persistent and member.persistent
        if self._lend and is_saved and not _looks_chosen(theirs):
            return
        dtypes = weight.value.dtype, self._adapter.dtype_of(member.tensor)
        if (place := first_difference(theirs, ours, dtypes)) is None:
            return
        message = f"Element {place} is " if theirs.size > 1 else "It is "
        message += f"{float(ours[place]):.6g} in the port, and {float(theirs[place]):.6g} in the reference."
        if not is_saved:
            fix = "No checkpoint holds this buffer, so give it the right value in the port's constructor."
            self._add("unsaved-buffer", "error", name, message, fix, lacks=not self._lend)
        elif name.rpartition(".")[2] in _DISPENSABLE:
            return
        elif self._lend:
            fix = "That matters only if you train the port from scratch: then give it the same start."
            self._add("initial-value", "note", name, f"{message} The reference's is plainly not random.", fix)
        else:
            fix = "Load the converted checkpoint, and check what its loader leaves out."
            self._add("weight-value", "error", name, message, fix, lacks=True)

    def _report_extra_weights(self) -> None:
        recorded = {id(module): name for name, module in reversed(self.modules.items())}
        for (name, *_), member in self._tree.members():
            if id(member.tensor) not in self._claimed:
                owner = parent_of(name)
                while owner and id(self._module(owner)) not in recorded:
                    owner = parent_of(owner)
                theirs, severity = (
                    recorded.get(id(self._module(owner)), ""),
                    _gravity(name, member.trainable, False),
                )
                message = "The port has this weight, and the reference does not, so it kept its own values."
                fix = "Remove it, or map the reference's to it with `names`." * (severity != "note")
                finding = Finding("unmatched-weight", severity, name, message, fix)
                self._keep(finding, theirs, is_absent=owner != parent_of(name), lacks=True)

    def _module(self, name: str) -> Any:
        return self._tree.modules[self._tree.first_names[name]]

    def _add(
        self, code: str, severity: Severity, name: str, message: str, fix: str, lacks: bool = False
    ) -> None:
        """`lacks` says that the layer runs without the weight's right values."""
        owner = parent_of(name)
        is_absent = code == "unmatched-weight" and owner not in self.modules
        self._keep(Finding(code, severity, name, message, fix), owner, is_absent, lacks)

    def _keep(self, finding: Finding, owner: str, is_absent: bool, lacks: bool) -> None:
        cause: Hashable = finding.code, finding.severity
        if finding.severity == "note":
            self.findings.append(Caused(finding, cause))
            return
        if finding.code != "weight-value":
            cause = self.absence(owner) if is_absent else (finding.code, self._types.get(owner))
        self.findings.append(Caused(finding, cause))
        if lacks:
            self.incomplete.setdefault(owner, cause)
        while owner and not (owner in self.modules and owner in self._called):
            owner = parent_of(owner)
        if lacks:
            self.incomplete.setdefault(owner, cause)
        if finding.severity == "error":
            self.faulty.add(owner)


def first_difference(theirs: Array, ours: Array, dtypes: tuple[str, ...]) -> int | None:
    """The flat index of the first element that differs by more than the rounding of these dtypes."""
    tolerance = max(TOLERANCES.get(dtype, 0) for dtype in dtypes)
    theirs, ours = (
        one.reshape(-1).astype(np.float64) if tolerance else one.reshape(-1) for one in (theirs, ours)
    )
    is_close = (
        np.isclose(ours, theirs, tolerance, tolerance * typical(theirs), True)
        if tolerance
        else ours == theirs
    )
    return None if is_close.all() else int(np.argmin(is_close))


def _gravity(name: str, is_trained: bool, is_updated: bool) -> Severity:
    """The severity for a weight that one side lacks. If a constant matters, the layer's values show that."""
    last = name.rpartition(".")[2]
    changes = (is_updated or last in _RUNNING) and last not in _DISPENSABLE
    return "error" if is_trained else "warning" if changes else "note"


def _looks_chosen(values: Array) -> bool:
    """Whether a weight holds only a few values, or only short numbers."""
    sample = values[:: max(1, values.size // 1024)].astype(np.float64)
    return bool(len(np.unique(sample)) <= min(3, sample.size // 2) or is_short(sample).all())


def _laid_out(name: str, layout: Layout, values: Array) -> Array:
    try:
        result = np.asarray(layout(values.copy()))
        if result.dtype.kind not in "biuf":
            raise TypeError(f"it returns `{result.dtype}`, and no real numbers")
    except Exception as error:
        raise GradsmithError(
            f"The function in `names` for `{name}` fails on its array of shape {values.shape}: {error}\n"
            f"Give one that takes a NumPy array, and returns the port's."
        ) from error
    return result


def _only_moves(layout: Layout, before: Array, after: Array) -> bool:
    """Whether each element of the result is another one of the argument, as after a transpose or a slice."""
    with np.errstate(all="ignore"):
        places = np.asarray(layout(np.arange(before.size, dtype=np.float64).reshape(before.shape))).reshape(
            -1
        )
    if len(np.unique(places)) < after.size or not np.isin(places, np.arange(before.size)).all():
        return False
    return np.array_equal(before.reshape(-1)[places.astype(np.int64)], after.reshape(-1), equal_nan=True)
