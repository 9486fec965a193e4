"""Building an index once, and finding it again."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from lit_data.errors import warn
from lit_data.progress import progress_bar
from lit_data.storage.files import Storage, is_remote, whole_or_absent
from lit_data.storage.packed import PackedIndex

T = TypeVar("T")

_PARALLEL_REQUESTS = 32


def cached_index(
    storage: Storage,
    kind: str,
    sources: Sequence[str],
    build: Callable[[], PackedIndex],
    settings: Any = None,
    is_current: Callable[[PackedIndex], bool] = lambda index: True,
) -> PackedIndex:
    """Return the index of some files, built only if no sound, current one is cached.

    Processes that ask at once wait for the first, so a node builds each index once.

    Args:
        storage: Says where the cache is.
        kind: A name with a version, such as `coco-1`. Raise it when `build` changes.
        sources: The files or folders that the index describes. A change to one rebuilds it.
        build: Makes the index.
        settings: JSON values that the index depends on.
        is_current: A further test of a cached index, for sources that only the index knows.
    """
    path = _path(storage, kind, sources, settings)
    revision = _digest(revisions(storage, sources))
    if (index := _open_current(path, revision)) and is_current(index):
        return index

    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        except OSError as error:
            _warn_uncached(path, error)
            return build()
        if (index := _open_current(path, revision)) and is_current(index):
            return index
        index = build()
        index.meta["revision"] = revision
        try:
            # Under the lock one name will do, and the next build overwrites what a killed one left.
            with whole_or_absent(path) as partial, partial.open("wb") as file:
                checksum = index.write(file)
            return PackedIndex.open(path, checksum) or index
        except OSError as error:
            _warn_uncached(path, error)
            return index


def has_index(storage: Storage, kind: str, sources: Sequence[str], settings: Any = None) -> bool:
    """Tell whether `cached_index` has stored such an index, without touching its sources."""
    return storage.exists(str(_path(storage, kind, sources, settings)))


def with_progress(items: Iterable[T], path: str, unit: str) -> Iterable[T]:
    """Show how far the indexing of a file or folder has come."""
    bar: Iterable[T] = progress_bar(f"Indexing {path.rpartition('/')[2]}", unit, items)
    return bar


def revisions(storage: Storage, paths: Sequence[str]) -> list[str]:
    """Return each file's `Storage.revision`."""
    return look_up_all(storage.revision, paths)


def look_up_all(look_up: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Ask something about each of some files, and about remote ones side by side."""
    if sum(map(is_remote, paths)) < 2:
        return list(map(look_up, paths))
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return list(pool.map(look_up, paths))


def _path(storage: Storage, kind: str, sources: Sequence[str], settings: Any) -> Path:
    return storage.cache_dir / "indexes" / f"{kind}-{_digest([sources, settings])}.index"


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()


def _open_current(path: Path, revision: str) -> PackedIndex | None:
    index = PackedIndex.open(path)
    return index if index and index.meta.get("revision") == revision else None


def _warn_uncached(path: Path, error: OSError) -> None:
    warn(
        f"Cannot write to the cache folder {path.parent}: {error.strerror or error}. The index "
        "stays in memory and is built again next time. Set `cache_dir` or LIT_DATA_CACHE to a "
        "writable folder with free space."
    )
