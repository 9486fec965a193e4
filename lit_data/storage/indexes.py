"""Building an index once, and finding it again in a node's cache or in a shared `index_dir`."""

import hashlib
import json
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from filelock import FileLock

from lit_data.credentials import unsigned
from lit_data.errors import LitDataError, warn
from lit_data.parallel import thread_map
from lit_data.storage.claims import Claim
from lit_data.storage.files import (
    Info,
    Storage,
    changed_during_run,
    is_pipe,
    is_remote,
    join,
    publish,
    resolve,
    revision_of,
    revision_tag,
)
from lit_data.storage.locations import is_local_file
from lit_data.storage.overlap import uninterrupted
from lit_data.storage.packed import PackedIndex
from lit_data.storage.remote import ask_any_replica, is_http, with_retries

T = TypeVar("T")

Build = Callable[[], PackedIndex]
IsCurrent = Callable[[PackedIndex], bool]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_IN_ONE_REQUEST = 2**24
_ANSWERS_PER_REPLICA = 20  # With this many, the chance of missing a replica is about 1e-6.
_MOST_ANSWERS = 1000


def cached_index(
    storage: Storage,
    kind: str,
    build: Build,
    *,
    files: Sequence[str] = (),
    settings: Any = None,
    revision: Any = None,
    depends_on: Sequence[PackedIndex] | None = None,
    is_current: IsCurrent = lambda index: True,
    shared: bool = False,
    build_parts: Callable[[slice], object] = lambda share: None,
) -> PackedIndex:
    """Return an index, which is built only if no sound, current one is cached.

    Processes that ask at once wait for the first, so a node builds each index once.

    Args:
        storage: Says where the cache is.
        kind: A name with a version, such as `coco-1`. Raise the version when `build` changes.
        build: Makes the index.
        files: The files that it describes. When one changes, the index is replaced.
        settings: JSON values that it depends on. Other settings get an index of their own.
        revision: JSON values that change with the data. When they do, the index is replaced.
        depends_on: The indexes that it is computed from. When one changes, it is replaced. If the
            list is empty, or one of them exists only in memory, nothing is cached.
        is_current: A further test of a cached index, for files that only the index names.
        shared: If the user has set `index_dir`, let one node build it there for all.
        build_parts: For an index that is merged from shared indexes of its files, builds a slice
            of those. Each rank first builds its own slice. The rank that merges them then asks for
            all, and so builds any that a killed rank has left.
    """

    def build_all(cached: PackedIndex | None = None) -> PackedIndex:
        build_parts(slice(None))
        return cached or build()

    if depends_on is not None:
        stored = [index.stored for index in depends_on if index.stored]
        if not stored or len(stored) < len(depends_on):
            return build_all()
        settings = [settings, [path.name for path, _ in stored]]
        revision = [revision, [checksum for _, checksum in stored]]
    entry, cluster = _CacheEntry(storage, kind, files, settings, revision), storage.cluster
    if not shared or storage.index_dir is None:
        return entry.get(build_all, is_current)

    file = _SharedFile(entry, storage.index_dir)
    if not file.exists() and cluster.world_size > 1:
        build_parts(slice(cluster.rank, None, cluster.world_size))
    # A node that has the index from an earlier run shares it too. If it went ahead instead, it
    # would wait at the first collective call for as long as the others take to build it.
    return entry.get(
        lambda: file.fetch_or_build(lambda: build_all(entry.open(is_current)), is_current),
        lambda index: is_current(index) and file.exists(),
    )


def has_index(storage: Storage, kind: str, files: Sequence[str] = (), settings: Any = None) -> bool:
    """Tell whether a `shared` index with these arguments was stored, without reading `files`."""
    entry = _CacheEntry(storage, kind, files, settings)
    if storage.exists(str(entry.path)):
        return True
    return storage.index_dir is not None and _SharedFile(entry, storage.index_dir).exists()


def last_index(storage: Storage, kind: str, settings: Any) -> PackedIndex | None:
    """Return what the node's cache has for these arguments, of whatever revision."""
    return PackedIndex.open(_CacheEntry(storage, kind, (), settings).path)


def digest(value: Any, size: int = 12) -> str:
    """Hash JSON values to `size` bytes, in hex. The signatures of signed URLs are left out."""
    text = unsigned(json.dumps(value, sort_keys=True))
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()


def _save(index: PackedIndex, path: Path, *, has_rivals: bool = False) -> int:
    """Write an index to a local file through `publish`, and return its checksum."""
    published = publish(path, private=index.is_private, has_rivals=has_rivals)
    with published as draft, draft.open("wb") as file:
        return index.write(file)


class _CacheEntry:
    """The file of one index in a node's cache. Its name stays when the data changes."""

    def __init__(
        self, storage: Storage, kind: str, files: Sequence[str], settings: Any, revision: Any = None
    ) -> None:
        self.storage = storage
        self.name = f"{kind}-{digest([files, settings])}"
        self.path = storage.cache_dir / "indexes" / f"{self.name}.index"
        self._files, self._given_revision, self._revision = files, revision, ""

    @property
    def revision(self) -> str:
        """A string that changes with the data. The files are looked up once."""
        # Before Python 3.12 `cached_property` would make all threads' look-ups share one lock.
        if not self._revision:
            self._revision = digest([revisions(self.storage, self._files), self._given_revision])
        return self._revision

    def open(self, is_current: IsCurrent) -> PackedIndex | None:
        """Return the index, if a sound and current one is there."""
        revision, index = self.revision, PackedIndex.open(self.path)
        if index and index.meta.get("revision") == revision and is_current(index):
            return index
        return None

    def get(self, build: Build, is_current: IsCurrent) -> PackedIndex:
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
            return PackedIndex.open(self.path, _save(index, self.path)) or index
        except OSError as error:
            self._warn_uncached(error)
            return index

    def _warn_uncached(self, error: OSError) -> None:
        warn(
            f"Cannot write to the cache folder {self.path.parent}: {error.strerror or error}. The "
            "index stays in memory and is built again next time. Set `cache_dir` or LIT_DATA_CACHE "
            "to a writable folder with free space."
        )


class _SharedFile:
    """The file of one index in `index_dir`, named after its `_CacheEntry` and its revision.

    Every node checks its copy, so a damaged file is simply built again. An index that holds a
    table's credentials must be readable by its owner alone. An object store cannot promise that,
    so there each node builds its own, and an empty file tells the others not to wait.
    """

    def __init__(self, entry: _CacheEntry, folder: str) -> None:
        self.storage, self.folder, self.revision = entry.storage, folder, entry.revision
        self.path = join(folder, f"{entry.name}-{entry.revision}.index")
        self._was_seen = self._is_private = False
        self._refused: str | None = None  # The revision of a file that proved useless.

    def exists(self) -> bool:
        self._was_seen = self._was_seen or self.storage.exists(self.path, fresh=True)
        return self._was_seen

    def fetch_or_build(self, build: Build, is_current: IsCurrent) -> PackedIndex:
        claim, pause = Claim(self.storage, self.path), _FIRST_PAUSE
        while not (index := self._fetch(is_current)):
            if self._is_private:
                return build()
            try:
                is_ours = claim.take()
            except (OSError, LitDataError, NotImplementedError) as error:
                self._warn_unshared(error)
                return build()
            if is_ours:
                with claim.renewed():  # The last owner may have finished a moment ago.
                    return self._fetch(is_current) or self._share(build())
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return index

    def _fetch(self, is_current: IsCurrent) -> PackedIndex | None:
        if not self.exists():
            return None
        info = self.storage.info(self.path, fresh=True)
        is_readable = is_remote(self.path) or os.access(self.path, os.R_OK)
        self._is_private = not is_readable or (is_remote(self.path) and info["size"] == 0)
        if self._is_private or revision_of(info) == self._refused:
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
            index.stored = None  # The copy has been removed, but stays mapped.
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

    def _share(self, index: PackedIndex) -> PackedIndex:
        index.meta["revision"] = self.revision
        try:
            if is_remote(self.path):  # An upload appears only once it is complete.
                filesystem, inner = self.storage.filesystem(self.path)
                with self._scratch_file() as copy:
                    copy.touch()
                    if not index.is_private:
                        _save(index, copy)
                    with_retries(self.path, lambda: filesystem.put_file(str(copy), inner))
            else:
                _save(index, Path(self.path), has_rivals=True)
        except (OSError, LitDataError) as error:
            self._warn_unshared(error)
        return index

    @contextmanager
    def _scratch_file(self) -> Iterator[Path]:
        """Yield a temporary path, in the cache folder if possible, as /tmp may be RAM."""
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


# Telling whether a file has changed


def look_up_all(look_up: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Call a function for each path, on threads if several of them are remote."""
    return list(thread_map(look_up, paths, when=sum(map(is_remote, paths)) > 1))


def revisions(storage: Storage, paths: Sequence[str]) -> list[str]:
    """Return each file's `current_revision`."""
    return look_up_all(partial(current_revision, storage), paths)


def current_revision(storage: Storage, path: str) -> str:
    """Return a string that changes when a file does. It reads the file only if it must."""
    return settled_revision(storage, path, storage.info(path))


def require_revision(storage: Storage, path: str, revision: str) -> None:
    """Look a file up again, and fail if it no longer has the revision that was indexed."""
    if settled_revision(storage, path, storage.info(path, fresh=True)) != revision:
        raise changed_during_run(path)


def settled_revision(storage: Storage, path: str, info: Info) -> str:
    """Return the revision in a file's `info`, where that can be relied on.

    A server that gives no `ETag` or time tells nothing, so its file is read and stamped once in
    each run. A command's output is taken to change with its directory and the tars that it names.

    Each web server makes its `ETag` from its own copy's time or inode, and a load balancer hands
    requests to any of them. So the first revision seen holds for as long as a replica gives it.
    """
    if is_pipe(path):
        here = str(Path.cwd())
        return _once_a_run(storage, [path, here], lambda: digest([here, _tars_in(storage, path)]))
    if not revision_tag(info):
        return _once_a_run(storage, path, partial(_stamp_whole, storage, path))
    revision = revision_of(info)
    if not is_http(path):
        return revision

    @cache
    def is_same_file(known: str) -> bool:
        is_same_size = known.partition(":")[0] == str(info["size"])
        return known == revision or (is_same_size and _is_still_served(storage, path, known))

    first_seen = cached_index(
        storage,
        "revision-1",
        lambda: PackedIndex({}, {"of": revision}),
        settings=path,
        is_current=lambda index: is_same_file(index.meta["of"]),
    )
    return str(first_seen.meta["of"])


def _once_a_run(storage: Storage, settings: Any, work_out: Callable[[], str]) -> str:
    """Return a revision that the first of a run's processes to ask has worked out."""
    index = cached_index(
        storage,
        "run-revision-1",
        lambda: PackedIndex({}, {"at": time.time(), "of": work_out()}),
        settings=settings,
        is_current=lambda index: index.meta["at"] >= storage.started,
    )
    return str(index.meta["of"])


def _tars_in(storage: Storage, pipe: str) -> list[str]:
    """Return the revisions of the local tars that a command names."""
    with suppress(ValueError):  # The shell will say what is wrong with it.
        words = shlex.shlex(pipe.removeprefix("pipe:"), posix=True, punctuation_chars=True)
        words.whitespace_split = True
        names = [resolve(word) for word in words if ".tar" in word or ".tgz" in word]
        return revisions(storage, list(filter(is_local_file, names)))
    return []


def _stamp_whole(storage: Storage, url: str) -> str:
    filesystem, inner = storage.filesystem(url)

    def read() -> str:
        stamp = xxhash.xxh3_64()
        with filesystem.open(inner, "rb", **({"block_size": 0} if is_http(url) else {})) as file:
            while chunk := file.read(_IN_ONE_REQUEST):
                stamp.update(chunk)
        return stamp.hexdigest()

    return with_retries(url, read)


def _is_still_served(storage: Storage, url: str, revision: str) -> bool:
    """Ask until a revision comes back, or until each replica has given another many times."""
    heard, times = set(), set()
    for answers in range(1, _MOST_ANSWERS):
        heard.add(revision_of(info := ask_any_replica(url, storage.options)))
        times.add(info.get("Last-Modified", ""))
        if revision in heard:
            return True
        if len(heard) == answers == 2 * _ANSWERS_PER_REPLICA:
            # Ignore ETags that change on every request, and go by the time.
            return any(each in revision for each in times)
        if answers >= _ANSWERS_PER_REPLICA * len(heard):
            break
    return False
