"""Reading shards and other large files: through a copy in the cache, or by range requests."""

import gzip
import io
import os
import subprocess
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Generic, NamedTuple, TypeVar, cast

from filelock import Timeout
from typing_extensions import override

from lit_data.errors import LitDataError, warn
from lit_data.storage.cache_folder import CacheFolder, CacheFullError, CheckedCopy, open_checked
from lit_data.storage.files import (
    RangeFile,
    Storage,
    cannot_decompress,
    cannot_open,
    changed_during_run,
    is_gzip,
    is_pipe,
    is_remote,
    local_info,
    open_local,
    revision_of,
)
from lit_data.storage.indexes import digest, require_revision, settled_revision
from lit_data.storage.overlap import uninterrupted
from lit_data.storage.remote import RangesIgnoredError, with_retries

T = TypeVar("T")

_CHUNK_SIZE = 4 * 2**20
_RANGE_SIZE = 2**16


class CopyCache(ABC, Generic[T]):
    """Opens shards through copies in the cache folder. A subclass names and writes the copies.

    Processes that want the same shard at once share one fetch, and a damaged copy is fetched
    again. Messages name a shard by its `str`.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.folder = CacheFolder(storage.cache_dir / "shards", storage.cache_size)

    @abstractmethod
    def _key_of(self, shard: T) -> str:
        """Return the name of a shard's copy. It must change when the shard does."""

    @abstractmethod
    def _write_copy(self, shard: T, key: str) -> Path:
        """Write a shard's content to a partial file of `folder`, and return that file."""

    def open_if_present(self, shard: T, *, refresh: bool = True) -> IO[bytes] | None:
        """Open a shard if that takes no download. `refresh` keeps its copy for longer."""
        copy = self.folder.open(self._key_of(shard), refresh=refresh)
        return self._as_file(shard, copy) if copy else None

    def open(self, shard: T) -> IO[bytes]:
        """Open a shard's content, fetching it first if need be."""
        return self.open_if_present(shard) or self._as_file(shard, self._fetch(shard))

    def prefetch(self, shard: T) -> None:
        """Fetch a shard, unless it is present or somebody else is fetching it."""
        with suppress(Timeout):
            (self.open_if_present(shard) or self._fetch(shard, wait=False)).close()

    def _as_file(self, shard: T, copy: CheckedCopy) -> IO[bytes]:
        return open_checked(copy, lambda: self._fetch(shard, suspect=True))

    def _fetch(self, shard: T, *, wait: bool = True, suspect: bool = False) -> CheckedCopy:
        """Return a copy, fetched now unless another process has just done so."""
        key = self._key_of(shard)
        try:
            with uninterrupted(), self.folder.lock(key).acquire(blocking=wait):
                if copy := self.folder.open(key):
                    if not suspect or copy.is_sound():
                        return copy
                    copy.close()
                    warn(
                        f"The copy of {shard} in {self.folder.path} was damaged, and is fetched "
                        "again. If this recurs, check the disk."
                    )
                return self._store_when_there_is_room(shard, key)
        except Timeout:
            raise
        except OSError as error:
            raise LitDataError(
                f"Cannot keep {shard} in {self.folder.path}: {error.strerror or error}. "
                "Set `cache_dir` or LIT_DATA_CACHE to a writable folder with `cache_size` free."
            ) from error

    def _store_when_there_is_room(self, shard: T, key: str) -> CheckedCopy:
        while True:  # Ends, as each round waits for another download to finish.
            try:
                with self.folder.attempt(key):
                    return self.folder.commit(key, self._write_copy(shard, key))
            except CacheFullError as full:
                if full.rival is None:
                    raise LitDataError(
                        f"The shard {shard} does not fit into the cache of "
                        f"{self.folder.limit:,} bytes. Raise `cache_size`."
                    ) from None
                self.folder.wait_for(full.rival)


class Origin(NamedTuple):
    """What is known of a shard before it is read.

    Attributes:
        revision: Changes when the shard does.
        size: Its bytes, or None if only reading can tell.
        key: The name of its copy in the cache, or an empty string if it is read in place.
    """

    revision: str
    size: int | None
    key: str


class ShardCache(CopyCache[str]):
    """Opens shards as plain local files. Remote, piped and compressed ones get a cached copy.

    Offsets are valid for one revision only, so opening raises `LitDataError` if a shard has changed
    since its first look-up.

    Args:
        storage: Says where the cache is, how large it may grow and how to reach URLs.
        allow_pipes: Run `pipe:` shards as shell commands. Only for names that the user typed.
        inflate: Decompress gzipped files, as opposed to giving them as they are.
    """

    def __init__(
        self, storage: Storage, *, allow_pipes: bool = False, inflate: bool = True
    ) -> None:
        super().__init__(storage)
        self.allow_pipes = allow_pipes
        self.inflate = inflate
        self._origins: dict[str, Origin] = {}

    def origin(self, shard: str) -> Origin:
        """Look a shard up."""
        if shard not in self._origins:
            self._origins[shard] = self._look_up(shard)
        return self._origins[shard]

    @override
    def open_if_present(self, shard: str, *, refresh: bool = True) -> IO[bytes] | None:
        origin = self.origin(shard)
        if origin.key:
            return super().open_if_present(shard, refresh=refresh)
        file = self.storage.open(shard)
        if revision_of(local_info(os.fstat(file.fileno()))) != origin.revision:
            file.close()
            raise changed_during_run(shard)
        return file

    def _look_up(self, shard: str) -> Origin:
        if is_pipe(shard) and not self.allow_pipes:
            raise LitDataError(
                f"The shard {shard} is a command, and commands named in data files are "
                "never run. Give its path or URL."
            )
        info = self.storage.info(shard)
        revision = settled_revision(self.storage, shard, info)
        if not (is_pipe(shard) or is_remote(shard)):
            with self.storage.open(shard) as file:
                if not (self.inflate and is_gzip(file)):
                    return Origin(revision, info["size"], "")
        return Origin(revision, info["size"], digest([shard, revision, self.inflate], size=16))

    @override
    def _key_of(self, shard: str) -> str:
        return self.origin(shard).key

    @override
    def _write_copy(self, shard: str, key: str) -> Path:
        copy = self._uncompressed_copy(shard, key)
        require_revision(self.storage, shard, self.origin(shard).revision)
        if not self.inflate:  # A table, whose URLs may have credentials.
            copy.chmod(0o600)
        return copy

    def _uncompressed_copy(self, shard: str, key: str) -> Path:
        original = self._download(shard, key) if is_pipe(shard) or is_remote(shard) else Path(shard)
        with original.open("rb") as file:
            if original != Path(shard) and not (self.inflate and is_gzip(file)):
                return original
            return self.folder.write_growing(key, _inflated(file, shard), "inflated")

    def _download(self, shard: str, key: str) -> Path:
        size = self.origin(shard).size
        if size is None or is_pipe(shard):
            request = partial(self._download_stream, shard, key)
        else:
            request = partial(self._download_file, shard, size, self.folder.reserve(key, size))
        try:
            return with_retries(shard, request)
        except FileNotFoundError as error:
            raise cannot_open(shard, "no such file") from error

    def _download_file(self, url: str, size: int, target: Path) -> Path:
        filesystem, inner = self.storage.filesystem(url)
        filesystem.get_file(inner, str(target))
        if (received := target.stat().st_size) != size:
            require_revision(self.storage, url, self.origin(url).revision)
            raise ConnectionError(f"received {received:,} of {size:,} bytes")
        return target

    def _download_stream(self, shard: str, key: str) -> Path:
        with closing(_output_of(shard) if is_pipe(shard) else self._stream(shard)) as chunks:
            return self.folder.write_growing(key, chunks, "streamed")

    def _stream(self, url: str) -> Generator[bytes, None, None]:
        filesystem, inner = self.storage.filesystem(url)
        with filesystem.open(inner, "rb") as file:
            yield from regrouped(iter(partial(file.read, _CHUNK_SIZE), b""))


def _output_of(pipe: str) -> Generator[bytes, None, None]:
    command = pipe.removeprefix("pipe:")
    with subprocess.Popen(
        command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout is not None
        yield from iter(partial(process.stdout.read, _CHUNK_SIZE), b"")
    if process.returncode:
        raise ChildProcessError(f"the command ended with status {process.returncode}")


def _inflated(file: IO[bytes], shard: str) -> Iterator[bytes]:
    def pieces() -> Iterator[bytes]:
        # A file that ends early gives a tar that is cut, which the tar's index reports.
        with gzip.GzipFile(fileobj=file) as stream, suppress(EOFError):
            yield from iter(partial(stream.read1, _CHUNK_SIZE), b"")

    try:
        yield from regrouped(pieces())
    except (gzip.BadGzipFile, zlib.error) as error:
        raise cannot_decompress(shard, error) from error


def regrouped(pieces: Iterator[bytes], size: int = _CHUNK_SIZE) -> Iterator[bytes]:
    """Join small pieces, as the cache counts its files before each write."""
    held, total = [], 0
    for piece in pieces:
        held.append(piece)
        if (total := total + len(piece)) >= size:
            yield b"".join(held)
            held, total = [], 0
    yield b"".join(held)


class Prefetcher(Generic[T]):
    """Follows a plan's window, and fetches the shards that enter it in the background.

    Args:
        cache: Where they go.
        is_slow: Tells whether a shard is worth a thread.
        daemon: Whether the process may end in the middle of a fetch.

    Attributes:
        window: The shards in use, or none if the plan has no window.
        unfetched: Those of them that have not yet been seen in the cache.
    """

    def __init__(self, cache: CopyCache[T], is_slow: Callable[[T], bool], daemon: bool) -> None:
        self.cache, self.is_slow, self.daemon = cache, is_slow, daemon
        self.window: tuple[T, ...] = ()
        self.unfetched: set[T] = set()
        self._process = os.getpid()

    def move_to(self, shards: Sequence[T], is_wanted: Callable[[T], bool] | None = None) -> None:
        """Set the shards in use, and start to fetch the new ones that are wanted."""
        known = set(self.window if self._process == os.getpid() else ())
        self._process, self.window = os.getpid(), tuple(shards)
        if new := [shard for shard in shards if shard not in known and self.is_slow(shard)]:
            self.unfetched = self.unfetched.intersection(shards).union(new)
            arguments = self.window, is_wanted
            threading.Thread(target=self._fetch, args=arguments, daemon=self.daemon).start()

    def _fetch(self, window: Sequence[T], is_wanted: Callable[[T], bool] | None) -> None:
        # Any fault comes up again, and is reported, when the shard is read.
        with suppress(LitDataError):
            for shard in window:
                if file := self.cache.open_if_present(shard):  # Marks it as used, so it stays.
                    file.close()
                    self.unfetched.discard(shard)
            for shard in window:
                if shard in self.unfetched and threading.main_thread().is_alive():
                    if is_wanted is None or is_wanted(shard):
                        self.cache.prefetch(shard)
                    else:
                        self.unfetched.discard(shard)


def read_range(storage: Storage, path: str, start: int, stop: int) -> bytes:
    """Read the bytes from `start` up to `stop`, or up to the end of a shorter file.

    Raises:
        OSError: If the file is missing or cannot be read.
    """
    if not is_remote(path):
        return read_at(io.BufferedReader(open_local(path)[0]), start, stop)
    try:
        return storage.request(path, range(start, stop))
    except RangesIgnoredError:
        if not start:  # An image's header, which is not worth a place in the cache.
            return storage.request(path)[:stop]
        return read_at(ShardCache(storage, inflate=False).open(path), start, stop)


def open_unbuffered(storage: Storage, path: str) -> io.RawIOBase:
    """Open a file whose reads are those of `read_range`."""
    if not is_remote(path):
        return open_local(path)[0]
    file = RangeFile(lambda start, count: read_range(storage, path, start, start + count), int)
    return cast(io.RawIOBase, file)


def read_at(file: IO[bytes], start: int, stop: int) -> bytes:
    """Read a part of an open file, and close it."""
    with file:
        file.seek(start)
        return file.read(stop - start)


def open_in_ranges(storage: Storage, path: str) -> IO[bytes]:
    """Open a file of which only parts are needed. A remote one is read by range requests."""
    if not is_remote(path):
        return storage.open(path)
    if (size := storage.info(path)["size"]) is None:
        return io.BytesIO(storage.read(path))

    def read(start: int, count: int) -> bytes:
        stop = size if count < 0 else min(start + count, size)
        return read_range(storage, path, start, stop) if start < stop else b""

    return io.BufferedReader(RangeFile(read, lambda: size), _RANGE_SIZE)
