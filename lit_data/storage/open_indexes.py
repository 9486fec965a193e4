"""Keeping shards' indexes open, within the process's limit of open files."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lit_data.storage.packed import PackedIndex

_OPEN_INDEXES = 256

# Whose index of which shard, from the least recently used on.
_in_use: "OrderedDict[tuple[weakref.ref[OpenIndexes], str], None]" = OrderedDict()


class OpenIndexes:
    """Keeps the indexes of the shards that were used last open, and checks each file once.

    A shuffle of many shards opens an index for nearly every sample. Each takes a descriptor, so all
    the sources of a process share one limit.
    """

    def __init__(self) -> None:
        self._open: dict[str, PackedIndex] = {}
        self._checked: dict[str, tuple[Path, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenIndexes, ()

    def get(self, shard: str, load: Callable[[str], PackedIndex]) -> PackedIndex:
        """Return a shard's index, which `load` gives the first time."""
        index = self._open.get(shard)
        if index is None and shard in self._checked:
            index = PackedIndex.open(*self._checked[shard])
        index = self._open[shard] = index or load(shard)
        if index.stored:
            self._checked[shard] = index.stored
        key = weakref.ref(self), shard
        _in_use.pop(key, None)
        _in_use[key] = None
        if len(_in_use) > _OPEN_INDEXES:
            (owner, oldest), _ = _in_use.popitem(last=False)
            if indexes := owner():
                indexes._open.pop(oldest, None)
        return index
