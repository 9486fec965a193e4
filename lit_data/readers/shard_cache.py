"""Giving every shard a plain local file: remote, piped and compressed ones get a cached copy."""

import gzip
import hashlib
import subprocess
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from filelock import Timeout

from lit_data.errors import LitDataError, printable
from lit_data.readers.cache_folder import CacheFolder, CacheFullError
from lit_data.readers.storage import (
    Storage,
    cannot_open,
    is_pipe,
    is_remote,
    revision_of,
    with_retries,
)

_GZIP_MAGIC = b"\x1f\x8b\x08"
_CHUNK_SIZE = 4 * 2**20


class Origin(NamedTuple):
    """What is known of a shard before it is read.

    Attributes:
        revision: Changes when the shard does.
        size: Its bytes, or None if only reading can tell.
        key: The name of its copy in the cache, or None if it is read in place.
    """

    revision: str
    size: int | None
    key: str | None


class ShardCache:
    """Opens shards. Processes that want the same one at once share one download.

    A shard is looked up once, so one that changes during a run is noticed by the next run.

    Args:
        storage: Says where the cache is, how large it may grow and how to reach URLs.
        allow_pipes: Run `pipe:` shards as shell commands. Only for names that the user typed.
    """

    def __init__(self, storage: Storage, *, allow_pipes: bool = False) -> None:
        self.storage = storage
        self.allow_pipes = allow_pipes
        self.folder = CacheFolder(storage.cache_dir / "shards", storage.cache_size)
        self._origins: dict[str, Origin] = {}

    def origin(self, shard: str) -> Origin:
        """Look a shard up."""
        if shard not in self._origins:
            self._origins[shard] = self._look_up(shard)
        return self._origins[shard]

    def open_if_present(self, shard: str, *, refresh: bool = True) -> IO[bytes] | None:
        """Open a shard if that takes no download. `refresh` keeps its copy for longer."""
        key = self.origin(shard).key
        return self.storage.open(shard) if key is None else self.folder.open(key, refresh=refresh)

    def open(self, shard: str) -> IO[bytes]:
        """Open a shard's uncompressed content, fetching it first if need be."""
        return self.open_if_present(shard) or self._fetch(shard, wait=True)

    def prefetch(self, shard: str) -> None:
        """Fetch a shard, unless it is present or somebody else is fetching it."""
        with suppress(Timeout):
            (self.open_if_present(shard) or self._fetch(shard, wait=False)).close()

    def _look_up(self, shard: str) -> Origin:
        if is_pipe(shard) and not self.allow_pipes:
            raise LitDataError(
                f"The shard {printable(shard)} is a command, and commands named in data files are "
                "never run. Give its path or URL."
            )
        info = self.storage.info(shard)
        revision = revision_of(info)
        if not (is_pipe(shard) or is_remote(shard)):
            with self.storage.open(shard) as file:
                if not _is_compressed(file):
                    return Origin(revision, info["size"], None)
        key = hashlib.blake2b(ascii((shard, revision)).encode(), digest_size=16).hexdigest()
        return Origin(revision, info["size"], key)

    def _fetch(self, shard: str, wait: bool) -> IO[bytes]:
        key = self.origin(shard).key
        assert key is not None
        try:
            with self.folder.lock(key).acquire(blocking=wait):
                return self.folder.open(key) or self._store_when_there_is_room(shard, key)
        except Timeout:
            raise
        except OSError as error:
            raise LitDataError(
                f"Cannot keep {printable(shard)} in {self.folder.path}: {error.strerror or error}. "
                "Set `cache_dir` or LIT_DATA_CACHE to a writable folder with `cache_size` free."
            ) from error

    def _store_when_there_is_room(self, shard: str, key: str) -> IO[bytes]:
        while True:  # Ends, as each round waits for another download to finish.
            try:
                with self.folder.attempt(key):
                    return self.folder.publish(key, self._uncompressed_copy(shard, key))
            except CacheFullError as full:
                if full.rival is None:
                    raise LitDataError(
                        f"The shard {printable(shard)} does not fit into the cache of "
                        f"{self.folder.limit:,} bytes. Raise `cache_size`."
                    ) from None
                self.folder.wait_for(full.rival)

    def _uncompressed_copy(self, shard: str, key: str) -> Path:
        original = self._download(shard, key) if is_pipe(shard) or is_remote(shard) else Path(shard)
        with original.open("rb") as file:
            if original != Path(shard) and not _is_compressed(file):
                return original
            return self.folder.spool(key, _inflated(file, shard), "inflated")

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
            raise ConnectionError(f"received {received:,} of {size:,} bytes")
        return target

    def _download_stream(self, shard: str, key: str) -> Path:
        with closing(_output_of(shard) if is_pipe(shard) else self._stream(shard)) as chunks:
            return self.folder.spool(key, chunks, "streamed")

    def _stream(self, url: str) -> Generator[bytes, None, None]:
        filesystem, inner = self.storage.filesystem(url)
        with filesystem.open(inner, "rb") as file:
            yield from _regrouped(iter(partial(file.read, _CHUNK_SIZE), b""))


def _is_compressed(file: IO[bytes]) -> bool:
    magic = file.read(len(_GZIP_MAGIC))
    file.seek(0)
    return magic == _GZIP_MAGIC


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
        yield from _regrouped(pieces())
    except (gzip.BadGzipFile, zlib.error) as error:
        raise LitDataError(
            f"Cannot decompress {printable(shard)}: {error}. Copy or download it again."
        ) from error


def _regrouped(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Join small pieces, as the cache counts its files before each write."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_SIZE:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
