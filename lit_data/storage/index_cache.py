"""Building an index once, and finding it again."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, TypeVar

from filelock import FileLock

from lit_data.credentials import unsigned, without_secrets
from lit_data.errors import warn
from lit_data.progress import progress_bar
from lit_data.storage.files import (
    Info,
    Storage,
    create_file,
    is_remote,
    revision_of,
    whole_or_absent,
)
from lit_data.storage.overlap import in_threads, uninterrupted
from lit_data.storage.packed import PackedIndex
from lit_data.storage.remote_options import is_http
from lit_data.storage.replicas import is_still_served

T = TypeVar("T")

IsCurrent = Callable[[PackedIndex], bool]
"""A further test of a cached index, for sources that only the index knows."""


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
            with (
                whole_or_absent(self.path) as draft,
                create_file(draft, private=index.is_private) as file,
            ):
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


def with_progress(items: Iterable[T], path: str, unit: str) -> Iterable[T]:
    """Show how far the indexing of a file or folder has come."""
    bar: Iterable[T] = progress_bar(
        f"Indexing {without_secrets(path).rpartition('/')[2]}", unit, items
    )
    return bar


def revisions(storage: Storage, paths: Sequence[str]) -> list[str]:
    """Return each file's `current_revision`."""
    return look_up_all(partial(current_revision, storage), paths)


def current_revision(storage: Storage, path: str, *, fresh: bool = False) -> str:
    """Return a string that changes when a file does, without reading the file."""
    return settled_revision(storage, path, storage.info(path, fresh=fresh))


def settled_revision(storage: Storage, path: str, info: Info) -> str:
    """Return the revision that a look-up gave, or the one that another replica gave before."""
    revision = revision_of(info)
    if not is_http(path):
        return revision

    @cache
    def is_same_file(known: str) -> bool:
        is_same_size = known.partition(":")[0] == str(info["size"])
        return known == revision or (is_same_size and is_still_served(storage, path, known))

    first_seen = CacheEntry(storage, "revision-1", [], path).get(
        lambda: PackedIndex({}, {"of": revision}), lambda index: is_same_file(index.meta["of"])
    )
    return str(first_seen.meta["of"])


def look_up_all(look_up: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Ask something about each of some files, and about remote ones side by side."""
    mapped = map if sum(map(is_remote, paths)) < 2 else in_threads
    return list(mapped(look_up, paths))


def digest(value: Any, size: int = 12) -> str:
    """Hash some JSON values to so many bytes of a file's name. Signing a URL anew keeps it."""
    text = unsigned(json.dumps(value, sort_keys=True))
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()
