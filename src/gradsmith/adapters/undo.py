"""The list of changes that a tool makes to a model or a framework, which it reverses when it ends."""

import copy
from collections.abc import Iterable, MutableMapping
from contextlib import ExitStack
from typing import Any


class Undo(ExitStack):
    """A stack of actions that each reverse one change. Add the action before you make the change."""

    def override(self, table: MutableMapping[str, Any], key: str, value: Any) -> None:
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value

    def preserve(self, objects: Iterable[Any]) -> None:
        """Puts the objects' attributes back afterwards, and what their lists, dicts and sets held."""
        for attributes in map(vars, objects):
            for container in (attributes, *attributes.values()):
                if isinstance(container, dict | list | set):
                    self.callback(refill, container, copy.copy(container))


def refill(container: Any, content: Any) -> None:
    # Only what has changed, since some containers are frozen.
    if _identities(container) != _identities(content):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(content)


def _identities(container: Any) -> list[int]:
    return [id(item) for item in (*container, *(container.values() if isinstance(container, dict) else ()))]
