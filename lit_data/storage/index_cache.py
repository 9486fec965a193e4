"""Building an index once, and finding it again."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from lit_data.errors import warn
from lit_data.progress import progress_bar
from lit_data.storage.files import Storage, is_remote, whole_or_absent
from lit_data.storage.overlap import in_threads, uninterrupted
from lit_data.storage.packed import PackedIndex

T = TypeVar("T")

IsCurrent = Callable[[PackedIndex], bool]
"""A further test of a cached index, for sources that only the index knows."""

_OPEN_INDEXES = 128


def cached_index(
    storage: Storage,
    kind: str,
    sources: Sequence[str],
    build: Callable[[], PackedIndex],
    settings: Any = None,
    is_current: IsCurrent = lambda index: True,
) -> PackedIndex:
    """Return the index of some files, built only if no sound, current one is cached.

    Processes that ask at once wait for the first, so a node builds each index once.

    Args:
        storage: Says where the cache is.
        kind: A name with a version, such as `coco-1`. Raise it when `build` changes.
        sources: The files or folders that the index describes. A change to one rebuilds it.
        build: Makes the index.
        settings: JSON values that the index depends on.
        is_current: What else a cached index must pass.
    """
    return CacheEntry(storage, kind, sources, settings).get(build, is_current)


class CacheEntry:
    """The place of one index in a node's cache. The arguments are those of `cached_index`.

    Attributes:
        name: Its name, which stays when the sources change.
        path: Its file.
    """

    def __init__(self, storage: Storage, kind: str, sources: Sequence[str], settings: Any) -> None:
        self.storage, self.sources = storage, sources
        self.name = f"{kind}-{digest([sources, settings])}"
        self.path = storage.cache_dir / "indexes" / f"{self.name}.index"
        self._revision = ""

    @property
    def revision(self) -> str:
        """A string that changes with the sources, which are looked up once."""
        self._revision = self._revision or digest(revisions(self.storage, self.sources))
        return self._revision

    def open(self, is_current: IsCurrent) -> PackedIndex | None:
        """Return the index, if a sound and current one is there."""
        revision, index = self.revision, PackedIndex.open(self.path)
        is_of_sources = index and index.meta.get("revision") == revision
        return index if index and is_of_sources and is_current(index) else None

    def get(self, build: Callable[[], PackedIndex], is_current: IsCurrent) -> PackedIndex:
        """Return the index, which is built and stored if need be."""
        if index := self.open(is_current):
            return index
        with uninterrupted(), ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path.with_suffix(".lock")))
            except OSError as error:
                self._warn_uncached(error)
                return build()
            return self.open(is_current) or self._store(build())

    def _store(self, index: PackedIndex) -> PackedIndex:
        index.meta["revision"] = self.revision
        try:
            # Under the lock one name will do, and the next build overwrites what a killed one left.
            with whole_or_absent(self.path) as partial, partial.open("wb") as file:
                checksum = index.write(file)
            return PackedIndex.open(self.path, checksum) or index
        except OSError as error:
            self._warn_uncached(error)
            return index

    def _warn_uncached(self, error: OSError) -> None:
        warn(
            f"Cannot write to the cache folder {self.path.parent}: {error.strerror or error}. The "
            "index stays in memory and is built again next time. Set `cache_dir` or LIT_DATA_CACHE "
            "to a writable folder with free space."
        )


class OpenIndexes:
    """Keeps the indexes of the shards that were used last open, and checks each file once.

    A shuffle of many shards opens an index for nearly every sample.
    """

    def __init__(self) -> None:
        self._open: OrderedDict[str, PackedIndex] = OrderedDict()
        self._checked: dict[str, tuple[Path, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenIndexes, ()

    def get(self, shard: str, load: Callable[[str], PackedIndex]) -> PackedIndex:
        """Return a shard's index, which `load` gives the first time."""
        index = self._open.pop(shard, None)
        if index is None and shard in self._checked:
            index = PackedIndex.open(*self._checked[shard])
        index = self._open[shard] = index or load(shard)
        if index.stored:
            self._checked[shard] = index.stored
        if len(self._open) > _OPEN_INDEXES:
            self._open.popitem(last=False)
        return index


def with_progress(items: Iterable[T], path: str, unit: str) -> Iterable[T]:
    """Show how far the indexing of a file or folder has come."""
    bar: Iterable[T] = progress_bar(f"Indexing {path.rpartition('/')[2]}", unit, items)
    return bar


def revisions(storage: Storage, paths: Sequence[str]) -> list[str]:
    """Return each file's `Storage.revision`."""
    return look_up_all(storage.revision, paths)


def look_up_all(look_up: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Ask something about each of some files, and about remote ones side by side."""
    mapped = map if sum(map(is_remote, paths)) < 2 else in_threads
    return list(mapped(look_up, paths))


def digest(value: Any) -> str:
    """Hash some JSON values to a part of a file's name."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()
