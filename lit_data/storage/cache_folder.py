"""The cache folder: its downloads, which never outgrow a limit, and listing and clearing it.

All of a node's processes share `shards/`, which holds these files:

- `KEY.tar` is a complete download.
- `sums/KEY` has its size (8 bytes) and a CRC-32 of each block (4 bytes). The limit leaves it out.
- `unfinished/KEY.BYTES.partial` is being written by whoever holds `locks/KEY`, and counts as at
  least `BYTES`. If that lock is free, the writer was killed and the file may be removed.
- `locks/total` is at least the size of all complete files, which spares each download a count.
"""

import io
import os
import re
import stat
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, cast

import deflate
from filelock import BaseFileLock, FileLock, Timeout

from lit_data.errors import LitDataError
from lit_data.storage.files import RangeFile
from lit_data.storage.packed import remove_unless_held
from lit_data.storage.pixel_cache import pixel_folders, remove_pixels

_POLL_SECONDS = 0.002
_FILES_PER_SPARE = 64

_BLOCK_SIZE = 2**14
_SIZE_BYTES, _SUM_BYTES = 8, 4


class CacheFullError(LitDataError):
    """There is no room, even with every complete file removed.

    Attributes:
        rival: The key of a download that is in the way, or None if the cache is simply too small.
    """

    def __init__(self, rival: str | None) -> None:
        super().__init__(rival)
        self.rival = rival


class _Entry(NamedTuple):
    last_used: int
    key: str
    name: str
    size: int


class _ThisProcess:
    """State that this process's threads share, so that they need not poll file locks."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.folder_lock = threading.Lock()
        self.writing: set[tuple[Path, str]] = set()


_own = _ThisProcess()


class DamageError(LitDataError):
    """A copy no longer holds what was written."""

    def __str__(self) -> str:
        return f"The cached file {self.args[0]} is damaged. Check the disk, or set `cache_dir`."


def write_sums(path: Path, sums: Path) -> None:
    """Write a file's size and checksums to `sums`."""
    with path.open("rb") as file, sums.open("wb") as output:
        output.write(_encoded_size(path.stat().st_size))
        output.writelines(map(_sum_of, iter(partial(file.read, _BLOCK_SIZE), b"")))


class CheckedCopy:
    """An open download whose reads are checked, so that a bad disk is not blamed on the data.

    A read checks only the blocks that it touches, so opening a shard of any size costs the same.
    It stays readable if the files are removed.

    Raises:
        OSError: If either file cannot be opened.
    """

    def __init__(self, path: str | Path, sums: str | Path) -> None:
        self._file = io.FileIO(path)
        try:
            self._sums = io.FileIO(sums)
        except OSError:
            self._file.close()
            raise

    def size(self) -> int:
        """Return the copy's length, or raise `DamageError`."""
        size = self._file.seek(0, io.SEEK_END)
        if _read_at(self._sums, 0, _SIZE_BYTES) != _encoded_size(size):
            raise DamageError(self._file.name)
        return size

    def read(self, start: int, length: int) -> bytes:
        """Return bytes as `RangeFile` asks for them, or raise `DamageError`."""
        stop = self.size() if length < 0 else min(start + length, self.size())
        if start >= stop:
            return b""
        first, skipped = divmod(start, _BLOCK_SIZE)
        count = -(-stop // _BLOCK_SIZE) - first
        data = memoryview(_read_at(self._file, first * _BLOCK_SIZE, count * _BLOCK_SIZE))
        found = b"".join(_sum_of(data[n * _BLOCK_SIZE :][:_BLOCK_SIZE]) for n in range(count))
        if found != _read_at(self._sums, _SIZE_BYTES + first * _SUM_BYTES, count * _SUM_BYTES):
            raise DamageError(self._file.name)
        return bytes(data[skipped : skipped + stop - start])

    def is_sound(self) -> bool:
        """Check the whole copy."""
        step = 256 * _BLOCK_SIZE
        try:
            for start in range(0, self.size(), step):
                self.read(start, step)
        except DamageError:
            return False
        return True

    def close(self) -> None:
        """Close both files."""
        self._file.close()
        self._sums.close()


def open_checked(copy: CheckedCopy, renew: Callable[[], CheckedCopy]) -> IO[bytes]:
    """Return a copy as a binary file. If it meets damage, it goes on in the one `renew` returns."""

    def call(method: Callable[..., Any], *arguments: int) -> Any:
        nonlocal copy
        try:
            return method(copy, *arguments)
        except DamageError:
            copy.close()
        copy = renew()
        return method(copy, *arguments)

    read, size = partial(call, CheckedCopy.read), partial(call, CheckedCopy.size)
    return cast(IO[bytes], RangeFile(read, size, lambda: copy.close()))


class CacheFolder:
    """Makes room for new files by removing those that were used longest ago."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.limit = limit
        self._unfinished, self._total_file = path / "unfinished", path / "locks" / "total"

    def open(self, key: str, *, refresh: bool = True) -> CheckedCopy | None:
        """Open a complete file, if there is one, and by default mark it as just used."""
        # This runs for every sample, and making a Path would take longer than opening its file.
        path = f"{self.path}/{key}.tar"
        try:
            file = CheckedCopy(path, f"{self.path}/sums/{key}")
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        if refresh:
            with suppress(OSError):  # It may be another user's, or just have been removed.
                os.utime(path)
        return file

    def open_unchecked(self, key: str) -> IO[bytes]:
        """Open a complete file that has checksums of its own, or raise `OSError`."""
        os.utime(path := f"{self.path}/{key}.tar")
        return io.FileIO(path)

    def lock(self, key: str) -> FileLock:
        """Return the lock that gives the right to write a key's files."""
        locks = self.path / "locks"
        locks.mkdir(parents=True, exist_ok=True)
        return FileLock(locks / key)

    def wait_for(self, key: str) -> None:
        """Return once nobody is writing a key's files."""
        with self.lock(key):
            pass

    @contextmanager
    def attempt(self, key: str) -> Iterator[None]:
        """Clear a key's files for a new download in the block. The caller holds the key's lock."""
        with self._folder_locked():
            self._remove(key)
        self._unfinished.mkdir(exist_ok=True)
        self._discard(key)
        _own.writing.add((self.path, key))
        try:
            yield
        finally:
            self._discard(key)
            _own.writing.discard((self.path, key))

    def reserve(self, key: str, size: int) -> Path:
        """Return a new partial file that may grow to a size."""
        partial = self._unfinished / f"{key}.{size}.partial"
        with self._room_for(key, size):
            partial.touch()
        return partial

    def write_growing(self, key: str, chunks: Iterable[bytes], tag: str) -> Path:
        """Write a partial file of unknown size, making room as it grows."""
        partial = self._unfinished / f"{key}.0.{tag}.partial"
        with partial.open("wb") as file:
            for chunk in chunks:
                with self._room_for(key, len(chunk)):
                    file.write(chunk)
                    file.flush()
        return partial

    def commit(self, key: str, partial: Path) -> CheckedCopy:
        """Give a partial file its final name, and return it open, in case it is removed at once."""
        sums = self._sums(key)
        sums.parent.mkdir(exist_ok=True)
        write_sums(partial, sums)  # They detect a power cut too, so no fsync is needed.
        # `publish` will not do: the rename must happen under this lock, or a count could miss it.
        with self._folder_locked():
            if (total := self._total()) is not None:
                self._set_total(total + partial.stat().st_size)
            os.utime(partial)
            return CheckedCopy(partial.replace(self.path / f"{key}.tar"), sums)

    def forget(self, key: str) -> None:
        """Remove what is noted about a complete file that somebody else has removed."""
        self._sums(key).unlink(missing_ok=True)
        self._total_file.unlink(missing_ok=True)

    def _sums(self, key: str) -> Path:
        return self.path / "sums" / key

    def _remove(self, key: str) -> None:
        (self.path / f"{key}.tar").unlink(missing_ok=True)
        self._sums(key).unlink(missing_ok=True)

    @contextmanager
    def _room_for(self, key: str, size: int) -> Iterator[None]:
        with self._folder_locked():
            listed = _entries(self._unfinished, ".partial")
            partials = [entry for entry in listed if entry.key == key or self._is_live(entry)]
            if size + sum(entry.size for entry in partials if entry.key == key) > self.limit:
                raise CacheFullError(None)
            room = self.limit - size - sum(entry.size for entry in partials)
            if room < 0:
                # Given up under the lock, so that two downloads never wait for each other.
                self._discard(key)
                raise CacheFullError(next(e.key for e in partials if e.key != key))
            if (total := self._total()) is None or total > room:
                self._shrink_to(room)
            yield

    @contextmanager
    def _folder_locked(self) -> Iterator[None]:
        with _own.folder_lock, self.lock("folder").acquire(poll_interval=_POLL_SECONDS):
            yield

    def _shrink_to(self, room: int) -> None:
        entries = sorted(_entries(self.path, ".tar"), reverse=True)
        totals = list(accumulate((entry.size for entry in entries), initial=0))
        kept = bisect_right(totals, room) - 1
        if kept < len(entries):  # Remove a few more, so that a full cache is seldom recounted.
            kept -= kept // _FILES_PER_SPARE
        for entry in entries[kept:]:
            self._remove(entry.key)
        self._set_total(totals[kept])

    def _total(self) -> int | None:
        try:
            return int(self._total_file.read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def _set_total(self, total: int) -> None:
        self._total_file.unlink(missing_ok=True)  # It may be another user's.
        self._total_file.write_text(str(total))

    def _is_live(self, partial: _Entry) -> bool:
        """Tell whether a partial file is still being written, and remove it if not."""
        if (self.path, partial.key) in _own.writing:
            return True
        try:
            with self.lock(partial.key).acquire(blocking=False):
                (self._unfinished / partial.name).unlink(missing_ok=True)
        except Timeout:
            return True
        return False

    def _discard(self, key: str) -> None:
        for path in self._unfinished.glob(f"{key}.*.partial"):
            path.unlink(missing_ok=True)


def _entries(folder: Path, suffix: str) -> Iterator[_Entry]:
    with os.scandir(folder) as listed:  # Paths would take longer than the system does.
        files = [file for file in listed if file.name.endswith(suffix)]
    for file in files:
        with suppress(FileNotFoundError):
            status = file.stat()
            key, claim, *_ = file.name.split(".")
            size = max(status.st_size, int(claim) if claim.isdecimal() else 0)
            yield _Entry(status.st_mtime_ns, key, file.name, size)


def _read_at(file: io.FileIO, start: int, size: int) -> bytes:
    try:
        file.seek(start)
        data = file.read(size)
        while len(data) < size and (more := file.read(size - len(data))):
            data += more  # The system hands over at most 2 GiB at a time.
    except OSError as error:  # A bad sector.
        raise DamageError(file.name) from error
    return data


def _encoded_size(size: int) -> bytes:
    return size.to_bytes(_SIZE_BYTES, "little")


def _sum_of(block: bytes | memoryview) -> bytes:
    """Return zlib's CRC-32, which libdeflate computes several times as fast."""
    return int(deflate.crc32(block)).to_bytes(_SUM_BYTES, "little")


# Listing and removing our own files, for `lit-data cache`

CachePart = Literal["indexes", "shards", "pixels"]

_NAMES: dict[CachePart, re.Pattern[str]] = {
    "indexes": re.compile(r"(?P<kind>[\w-]+)-[0-9a-f]{24}\.(index|(index\.)?partial)"),
    "shards": re.compile(r"[0-9a-f]{32}\.(tar|\d+\.(\w+\.)?partial)"),
}


class CachedFile(NamedTuple):
    """An index, a downloaded or decompressed shard, or a folder of decoded pixels.

    Attributes:
        part: The subfolder that it lies in.
        kind: What it is, such as `coco-1`.
        path: Where it is.
        size: Its bytes.
        modified: When it was written or, for the others, last read.
    """

    part: CachePart
    kind: str
    path: Path
    size: int
    modified: float


def cached_files(cache_dir: Path) -> Iterator[CachedFile]:
    """Yield the plain files that have the place and the hashed name that we give ours."""
    yield from (CachedFile("pixels", "split", *each) for each in pixel_folders(cache_dir))
    for part, pattern in _NAMES.items():
        for path in chain((cache_dir / part).glob("*"), (cache_dir / part).glob("unfinished/*")):
            with suppress(FileNotFoundError):  # A running job has just removed it.
                match, status = pattern.fullmatch(path.name), path.lstat()
                if match and stat.S_ISREG(status.st_mode):
                    finished = path.suffix != ".partial"
                    kind = match.groupdict().get("kind", "tar") if finished else "unfinished"
                    yield CachedFile(part, kind, path, status.st_size, status.st_mtime)


def remove(file: CachedFile) -> bool:
    """Remove a file unless a job is writing or has mapped it, and tell whether it is gone.

    A job that reads a shard keeps what it has open, and fetches the shard again when it must.
    """
    try:
        if file.part == "pixels":  # A job that uses them decodes them again.
            return remove_pixels(file.path)
        with _writers_lock(file).acquire(blocking=False):
            removed = remove_unless_held(file.path)
            if removed and file.path.suffix == ".tar":
                CacheFolder(file.path.parent, limit=0).forget(file.path.stem)
            return removed
    except FileNotFoundError:
        return True
    except Timeout:
        return False
    except OSError as error:
        raise LitDataError(
            f"Cannot remove {file.path}: {error.strerror or error}. "
            "Clear the cache as the user who owns it."
        ) from error


def _writers_lock(file: CachedFile) -> BaseFileLock:
    key = file.path.name.partition(".")[0]
    if file.part == "indexes":
        return FileLock(file.path.with_name(f"{key}.lock"))
    shards = next(folder for folder in file.path.parents if folder.name == file.part)
    return CacheFolder(shards, limit=0).lock(key)
