"""The translation of the reference's names for modules and weights into the port's."""

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gradsmith.adapters.models import Array
from gradsmith.errors import GradsmithError
from gradsmith.tools.model.tree import joined, parent_of

Layout = Callable[[Array], Any]
# What users pass as `names`.
Renames = Mapping[str, str | tuple[str, Layout]]

# What the frameworks' built-in layers call the same weight or child.
_SYNONYMS = (
    ("weight", "gamma", "embedding_table", "w", "alpha"),
    ("bias", "beta"),
    ("running_mean", "moving_mean"),
    ("running_var", "moving_variance"),
    ("linear1", "dense1"),
    ("linear2", "dense2"),
)


class Side:
    """The names of one model's modules and weights."""

    def __init__(self, modules: Collection[str], weights: Collection[str]):
        self.modules, self.weights = modules, weights
        self.all = {*modules, *weights}


class Translator:
    """The user's `names`, checked, together with the synonyms that are known already."""

    def __init__(self, names: Renames | None, reference: Side, port: Side):
        self._reference, self._port = reference, port
        self._names: dict[str, str] = {}
        self.layouts: dict[str, Layout] = {}
        given: Any = {} if names is None else names
        for theirs, ours in given.items() if isinstance(given, Mapping) else [("", None)]:
            if isinstance(ours, tuple | list) and len(ours) == 2 and callable(ours[1]):
                ours, self.layouts[theirs] = ours
            if not isinstance(theirs, str) or not isinstance(ours, str):
                raise GradsmithError(
                    "`names` must map names in the reference to names in the port.\n"
                    'Write `names={"encoder.0": "enc.conv1"}` for a module or a weight, and '
                    '`{"head.weight": ("top.kernel", np.transpose)}` for a weight in another layout.'
                )
            _require(theirs, reference.all, "reference")
            _require(ours, port.all, "port")
            if theirs in self.layouts and theirs not in reference.weights:
                raise GradsmithError(
                    f"`names` has a function for `{theirs}`, which is a module.\n"
                    f"Give it for a weight, such as `{joined(theirs, 'weight')}`."
                )
            self._names[theirs] = ours

    def translated(self, name: str) -> str:
        """A module's new name holds for all that is inside it."""
        if name in self._names or not name:
            return self._names.get(name, "")
        owner, last = parent_of(name), name.rpartition(".")[2]
        parent = self.translated(owner)
        known = self._port.weights if name in self._reference.weights else self._port.modules
        others = (other for group in _SYNONYMS if last in group for other in group)
        # GDN has a `beta` and a `gamma` of its own, which must not be taken for another weight's synonym.
        free = (other for other in others if joined(owner, other) not in self._reference.all)
        candidates = (joined(parent, one) for one in (last, *free))
        return next((one for one in candidates if one in known), joined(parent, last))


def _require(name: str, known: Collection[str], side: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean `{close[0]}`?" if close else "Each entry goes from the reference to the port."
        raise GradsmithError(f"`names` has `{name}`, and the {side} has no such module or weight.\n{hint}")
