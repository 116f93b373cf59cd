"""The count of the bytes that each call keeps for backward."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from gradsmith.adapters import Watcher
from gradsmith.tools.model import nested
from gradsmith.tools.watch.journal import WatchedCall


class _Claim:
    """A token that lives as long as the graph keeps a storage, after which its address may be reused."""

    __slots__ = ("__weakref__",)


class Ledger:
    """The storages that the graph keeps. Each is charged to the first call that saves it."""

    def __init__(self, adapter: Watcher):
        self._tensor_type, self._storage_of = adapter.tensor_type, adapter.storage_of
        self._claims: weakref.WeakValueDictionary[Hashable, _Claim] = weakref.WeakValueDictionary()
        self._exempt: set[Hashable] = set()

    def exempt(self, parameters: Iterable[Any]) -> None:
        self._exempt = {storage[0] for storage in map(self._storage_of, parameters) if storage is not None}

    def charge(self, call: WatchedCall, kept: Any) -> list[_Claim]:
        """Adds what is new in `kept` to the call. Keep the result for as long as `kept`."""
        storages = [self._storage_of(tensor) for tensor in nested.leaves(kept, self._tensor_type).values()]
        if not storages or None in storages:
            # The user's own pack hook, or a checkpoint's, has made something else of the tensor.
            call.saved_bytes = None
        claims = []
        for address, size in filter(None, storages):
            claim = self._claims.get(address)
            if claim is None:
                claim = self._claims[address] = _Claim()
                if call.saved_bytes is not None and address not in self._exempt:
                    call.saved_bytes += size
            claims.append(claim)
        return claims
