"""The search for parameters that a forward pass has made, which an optimiser made earlier never sees."""

from typing import Any

from gradsmith.adapters import Models
from gradsmith.tools.model.tree import Tree

CODE = "late-parameter"
FIX = "Make it in `__init__` and set its values in place, or call the model before you make the optimiser."


class Census:
    """A model's trainable parameters at one moment. Those of lazy modules exist already, without values."""

    def __init__(self, model: Any, framework: str, adapter: Models):
        self._about = model, framework, adapter
        self._before = {names[0]: member.tensor for names, member in Tree(*self._about).members()}

    def newcomers(self) -> dict[str, str]:
        """The name of each trainable parameter that has been made since, and a message about it."""
        known, found = set(map(id, self._before.values())), {}
        for (name, *_), member in Tree(*self._about).members():
            old = self._before.get(name)
            # Sharding swaps a parameter for one of another type, and back.
            if (
                member.trainable
                and id(member.tensor) not in known
                and type(old) in (type(None), type(member.tensor))
            ):
                deed = "makes this parameter" if old is None else "replaces this parameter with a new one"
                found[name] = f"Forward {deed}, so an optimiser that was made earlier never updates it."
        return found
