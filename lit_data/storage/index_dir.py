"""Building an index once for all nodes, through a folder that they all see.

A shared index is named after its kind, its settings, and its sources' names and revisions. It is
published whole, and every node checks its copy, so one that is damaged is simply built again.

An index that holds a table's credentials is readable by its owner alone. An object store cannot
promise that, so there each node builds its own, and an empty file tells the others not to wait.
"""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lit_data.errors import LitDataError, warn
from lit_data.storage.claims import Claim
from lit_data.storage.files import Storage, create_file, is_remote, join, revision_of
from lit_data.storage.index_cache import CacheEntry, IsCurrent, digest
from lit_data.storage.packed import PackedIndex
from lit_data.storage.remote import with_retries

BuildParts = Callable[[slice], object]
"""Gets the shared indexes of some of the files from which a larger index is merged."""

_ALL = slice(None)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_IN_ONE_REQUEST = 2**24


def shared_index(
    storage: Storage,
    kind: str,
    sources: Sequence[str],
    build: Callable[[], PackedIndex],
    settings: Any = None,
    is_current: IsCurrent = lambda index: True,
    *,
    revision: Any = None,
    parts: BuildParts = lambda share: None,
) -> PackedIndex:
    """Do as `cached_index` does, and with an `index_dir` let one node build for all.

    `revision` has JSON values for the changes that `is_current` notices and `sources` do not show.
    Each rank first gets its share of the `parts`. The one that merges them gets all, and so builds
    those that a killed rank has left.
    """
    entry = CacheEntry(storage, kind, sources, settings)

    def build_all(cached: PackedIndex | None = None) -> PackedIndex:
        parts(_ALL)
        return cached or build()

    if storage.index_dir is None:
        return entry.get(build_all, is_current)
    shared, cluster = _SharedFile(entry, storage.index_dir, revision), storage.cluster
    if not shared.exists() and cluster.world_size > 1:
        parts(slice(cluster.rank, None, cluster.world_size))
    # A node that has the index from an earlier run hands it over, lest it wait alone for the rest.
    return entry.get(
        lambda: shared.fetch_or_build(lambda: build_all(entry.open(is_current)), is_current),
        lambda index: is_current(index) and shared.exists(),
    )


def has_index(storage: Storage, kind: str, sources: Sequence[str], settings: Any = None) -> bool:
    """Tell whether `shared_index` has stored such an index, without reading its sources."""
    entry = CacheEntry(storage, kind, sources, settings)
    if storage.exists(str(entry.path)):
        return True
    return storage.index_dir is not None and _SharedFile(entry, storage.index_dir).exists()


class _SharedFile:
    def __init__(self, entry: CacheEntry, folder: str, revision: Any = None) -> None:
        self.storage, self.folder, self.revision = entry.storage, folder, entry.revision
        self.path = join(folder, f"{entry.name}-{digest([entry.revision, revision])}.index")
        self._was_seen = self._is_withheld = False
        self._refused: str | None = None

    def exists(self) -> bool:
        self._was_seen = self._was_seen or self.storage.exists(self.path, fresh=True)
        return self._was_seen

    def fetch_or_build(
        self, build: Callable[[], PackedIndex], is_current: IsCurrent
    ) -> PackedIndex:
        claim, pause = Claim(self.storage, self.path), _FIRST_PAUSE
        while not (index := self._fetch(is_current)):
            if self._is_withheld:
                return build()
            try:
                if not is_remote(self.folder):
                    Path(self.folder).mkdir(parents=True, exist_ok=True)
                is_ours = claim.take()
            except (OSError, LitDataError, NotImplementedError) as error:
                self._warn_unshared(error)
                return build()
            if is_ours:
                with claim.renewed():  # The last owner may have finished a moment ago.
                    return self._fetch(is_current) or self._publish(build())
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return index

    def _fetch(self, is_current: IsCurrent) -> PackedIndex | None:
        if not self.exists():
            return None
        info = self.storage.info(self.path, fresh=True)
        is_readable = is_remote(self.path) or os.access(self.path, os.R_OK)
        self._is_withheld = not is_readable or (is_remote(self.path) and info["size"] == 0)
        if self._is_withheld or revision_of(info) == self._refused:
            return None
        with self._scratch_file() as copy:
            try:
                self._download(copy, info["size"])
            except OSError as error:
                raise LitDataError(
                    f"Cannot copy {self.path} to {copy.parent}: {error.strerror or error}. "
                    "Make `index_dir` readable, and set `cache_dir` to a folder with free space."
                ) from error
            index = PackedIndex.open(copy)
        if index and index.meta.get("revision") == self.revision and is_current(index):
            index.stored = None  # Its file is gone, and it lives on in memory.
            return index
        if index is None:
            warn(f"The shared index {self.path} is damaged, and is built again.")
        self._refused = revision_of(info)
        return None

    def _download(self, copy: Path, size: int | None) -> None:
        if not is_remote(self.path):
            shutil.copyfile(self.path, copy)
        elif size is not None and size <= _IN_ONE_REQUEST:
            copy.write_bytes(self.storage.read(self.path))
        else:
            filesystem, inner = self.storage.filesystem(self.path)
            with_retries(self.path, lambda: filesystem.get_file(inner, str(copy)))

    def _publish(self, index: PackedIndex) -> PackedIndex:
        index.meta["revision"] = self.revision
        try:
            if is_remote(self.path):  # An object shows only once it is whole.
                filesystem, inner = self.storage.filesystem(self.path)
                with self._scratch_file() as copy:
                    copy.touch() if index.is_private else _write(index, copy)
                    with_retries(self.path, lambda: filesystem.put_file(str(copy), inner))
            else:
                partial = Path(f"{self.path}.{uuid.uuid4().hex}.partial")
                try:
                    _write(index, partial).replace(self.path)
                finally:
                    partial.unlink(missing_ok=True)
        except (OSError, LitDataError) as error:
            self._warn_unshared(error)
        return index

    @contextmanager
    def _scratch_file(self) -> Iterator[Path]:
        """Yield a path in the cache if that can be written, as the usual place may be RAM."""
        try:
            folder = tempfile.TemporaryDirectory(dir=self.storage.cache_dir)
        except OSError:
            folder = tempfile.TemporaryDirectory()
        try:
            yield Path(folder.name, "index")
        finally:
            with suppress(OSError):  # Windows keeps a file that is mapped.
                folder.cleanup()

    def _warn_unshared(self, error: Exception) -> None:
        cause = error.__cause__ or error
        warn(
            f"Cannot write to `index_dir`, {self.folder} ({type(cause).__name__}), so each node "
            "builds what that lacks by itself. Make it writable, at least for `lit-data index`."
        )


def _write(index: PackedIndex, path: Path) -> Path:
    with create_file(path, private=index.is_private) as file:
        index.write(file)
    return path
