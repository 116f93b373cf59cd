"""The pairing of each recorded module and weight with the port's."""

import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any

from gradsmith.adapters import Models
from gradsmith.adapters.models import Member
from gradsmith.errors import GradsmithError
from gradsmith.tools.model.tree import Tree, joined, parent_of
from gradsmith.tools.record.content import Content, Weight
from gradsmith.tools.record.harness import Loan
from gradsmith.tools.report import Finding, Severity

# What the frameworks' built-in layers call the same weight.
_SYNONYMS = (
    ("weight", "gamma", "embedding_table", "w", "alpha"),
    ("bias", "beta"),
    ("running_mean", "moving_mean"),
    ("running_var", "moving_variance"),
)
# Counters that only some frameworks keep.
_DISPENSABLE = ("num_batches_tracked",)
_USE_NAMES = 'Add it to the port, or map it with `names={"reference name": "port name"}`.'


class Matching:
    """A port's modules and weights by their recorded names, with a finding for each misfit."""

    def __init__(self, content: Content, tree: Tree[Models], names: Mapping[str, str] | None):
        self._content, self._tree = content, tree
        self._members = {name: member for aliases, member in tree.members() for name in aliases}
        self._recorded = {name for module in content.modules for name in module.names}
        self._recorded.update(name for weight in content.weights for name in weight.names)
        self._names = self._checked({} if names is None else names)
        self.findings: list[Finding] = []
        # The recorded modules that own a weight which the port has not received, and the port's likewise.
        self.incomplete: set[str] = set()
        self.modules: dict[str, Any] = {
            name: tree.modules[tree.first_names[self._translated(name)]]
            for module in content.modules
            for name in module.names
            if self._translated(name) in tree.first_names
        }
        self._loans: dict[int, Loan] = {}
        self._claimed: set[int] = set()
        for weight in content.weights:
            self._match(weight)
        self.loans = list(self._loans.values())
        for aliases, member in tree.members():
            if id(member.tensor) not in self._claimed:
                message = "The port has this weight, and the reference does not, so it kept its own values."
                self._unmatched(aliases[0], message, "Remove it, or map the reference's to it with `names`.")

    def _checked(self, names: Any) -> Mapping[str, str]:
        if not isinstance(names, Mapping) or not all(
            type(one) is str for pair in names.items() for one in pair
        ):
            raise GradsmithError(
                "`names` must map names in the reference to names in the port.\n"
                'Write `names={"encoder.0": "enc.conv1"}`, for a module or a weight.'
            )
        for theirs, ours in names.items():
            _require(theirs, self._recorded, "reference")
            _require(ours, {*self._tree.first_names, *self._members}, "port")
        return names

    def _translated(self, name: str) -> str:
        """A module's new name holds for all that is inside it."""
        if name in self._names or not name:
            return self._names.get(name, "")
        return joined(self._translated(parent_of(name)), name.rpartition(".")[2])

    def _member(self, name: str) -> Member | None:
        translated, (owner, _, last) = self._translated(name), name.rpartition(".")
        if translated in self._members:
            return self._members[translated]
        others = (other for group in _SYNONYMS if last in group for other in group)
        # GDN has a `beta` and a `gamma` of its own, which must not be taken for another weight's synonym.
        free = (other for other in others if joined(owner, other) not in self._recorded)
        candidates = (joined(parent_of(translated), other) for other in free)
        return next((self._members[one] for one in candidates if one in self._members), None)

    def _match(self, weight: Weight) -> None:
        name = weight.names[0]
        members = {id(one.tensor): one for one in map(self._member, weight.names) if one is not None}
        if not members:
            self._unmatched(name, "The reference has this weight, and the port does not.", _USE_NAMES)
        if len(members) > 1 and weight.trainable:
            message = f"It is one weight with `{weight.names[1]}` in the reference, and not in the port."
            self._add(
                "tied-weight", "warning", name, message, "Share one parameter, or training will differ."
            )
        for key, member in members.items():
            self._claimed.add(key)
            if key in self._loans:
                message = f"It is one weight with `{self._loans[key].weight.names[0]}` in the port only."
                self._add("tied-weight", "error", name, message, "Give each a parameter of its own.")
            elif (shape := self._shape(weight, member)) is not None:
                self._loans[key] = Loan(weight, member, shape)
            if member.trainable and not weight.trainable:
                message = "The port would train this weight, and the reference does not."
                self._add("trainable", "warning", name, message, "Freeze it, or make it a buffer.")

    def _shape(self, weight: Weight, member: Member) -> tuple[int, ...] | None:
        """In which the port takes the values, if it can."""
        name, adapter = weight.names[0], self._tree.adapter
        theirs, ours = self._content.read(weight.value.key).shape, adapter.shape_of(member.tensor)
        # MindSpore's Conv1d has an extra axis, and MXNet has no scalars.
        if [size for size in theirs if size != 1] == [size for size in ours if size != 1]:
            return tuple(ours)
        could_be = all(size <= 0 or size == wanted for size, wanted in zip(ours, theirs, strict=False))
        if not adapter.is_ready(member.tensor) and len(ours) in (0, len(theirs)) and could_be:
            return theirs
        message = f"Its shape is {ours} in the port, and {theirs} in the reference."
        if not weight.trainable and 0 in (math.prod(ours), math.prod(theirs)):
            self._add("resized", "note", name, f"{message} It was resized for the comparison.", "")
            return theirs
        self.incomplete.update(map(parent_of, weight.names))
        self._add("weight-shape", "error", name, f"{message} It was not copied.", "Check the layer's sizes.")
        return None

    def _unmatched(self, name: str, message: str, fix: str) -> None:
        if name.rpartition(".")[2] in _DISPENSABLE:
            self._add("unmatched-weight", "note", name, message, "")
        else:
            self.incomplete.add(parent_of(name))
            self._add("unmatched-weight", "warning", name, message, fix)

    def _add(self, code: str, severity: Severity, where: str, message: str, fix: str) -> None:
        self.findings.append(Finding(code, severity, where, message, fix))


def _require(name: str, known: Collection[str], side: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean `{close[0]}`?" if close else "Each entry goes from the reference to the port."
        raise GradsmithError(f"`names` has `{name}`, and the {side} has no such module or weight.\n{hint}")
