"""The interface between `gs.emit` and a framework. The modules here hold what all its targets share."""

from typing import Protocol

from gradsmith.adapters.emitting.draft import Draft


class Emitter(Protocol):
    """The writer of one target: a class under `@emitter`, in a framework's `tools/*emitting.py`.

    That file must not import its framework, since a target need not be installed.
    """

    target: str  # the name that users pass
    rank: int  # its place in the list of targets, in messages and `--help`

    @property
    def helpers(self) -> tuple[str, ...]:
        """Modules of ours, from which the draft copies the functions that its code calls."""

    def write(self, draft: Draft) -> str:
        """The module's source, from a draft that holds only the op so far."""


EMITTERS: list[Emitter] = []


def emitter(kind: type[Emitter]) -> type[Emitter]:
    """Makes a class known to `gs.emit`, and has mypy check it against the protocol."""
    EMITTERS.append(kind())
    return kind
