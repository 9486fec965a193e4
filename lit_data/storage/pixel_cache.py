"""Keeping decoded pixels on a node's disk, for later passes and runs.

Each split of each data set has a folder below `pixels/`, which holds these files:

- `sample_size` has the bytes that a sample is expected to take. Its time is that of the last use.
- `ledger` grows by a byte for each block that is written, so any process sees the folder's size.
- `XX/NAME` is an entry: a header, and then one array, with a checksum for each band of its rows.

Entries take no locks. One that is cut, damaged or of another revision of its file fails its
checksums, and is written again. A full cache takes no more entries and drops none, so data that is
too large has a fixed part in it.
"""

import errno
import io
import logging
import math
import os
import re
import shutil
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

import deflate
import msgspec
import numpy as np
import psutil
import xxhash
from filelock import FileLock

from lit_data.arrays import Array
from lit_data.credentials import unsigned
from lit_data.errors import for_message
from lit_data.progress import in_bytes
from lit_data.storage.files import Blob, Storage, Unread

logger = logging.getLogger("lit_data")

_FORMAT = 2  # Raise it when entries change, or the pixels that a file gives.
# Other releases of these may give other pixels.
_LIBRARIES = ("av", "decord", "opencv-python-headless", "pillow", "simplejpeg", "torch")

_PREFIX = struct.Struct("<II")  # The length and the checksum of the rest of the header.
_BLOCK, _LEAST_BAND, _MOST_BANDS = 2**12, 2**16, 512
_LONGEST_HEADER = _MOST_HELD = 2**28
_TRIALS = 3  # A batch may have nothing worth keeping, or only bad samples.
_FOLDER_NAME = re.compile(r"[0-9a-f]{32}")
_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs|cifs|smb|lustre|gpfs|beegfs|ceph|gluster|weka|panfs|afs|9p|virtiofs|webdav|(mac)?fuse(?!blk)"
)

_current: ContextVar["PixelCache | None"] = ContextVar("pixel cache", default=None)

current_cache = _current.get
"""Returns the cache of the batch that this thread is loading, if that is on."""


class EntryKey(NamedTuple):
    """Says where an entry lies, and what it must have been made of."""

    name: str
    revision: bytes

    @classmethod
    def of(cls, blob: Blob, *how: object) -> "EntryKey":
        """Name what is made of a file in some way. A small file goes by its content."""
        content = blob.content
        if isinstance(content, Unread):
            name, revision = blob.name, content.revision.encode()
        else:
            name, revision = xxhash.xxh3_128_hexdigest(content), b""
        return cls(name, revision).then(blob.max_pixels, *blob.decoding, *how)

    def then(self, *how: object) -> "EntryKey":
        """Name what is made of this entry's content in some way."""
        name = xxhash.xxh3_128_hexdigest(repr((self.name, how)).encode())
        return EntryKey(name, self.revision)


class _Header(msgspec.Struct, array_like=True, gc=False):
    name: str
    revision: bytes
    facts: Any
    shape: tuple[int, ...]
    dtype: str
    band_rows: int
    checksums: bytes


class Entry(NamedTuple):
    """Some rows of a cached array, and the MessagePack values that were stored with it."""

    rows: Array
    facts: Any


class PixelCache:
    """One process's use of a split's folder. A fault of the disk never raises.

    The first batch that should be cached is a trial. Its entries are held in memory, and tell how
    large the whole split will be.

    Args:
        storage: Its `pixel_cache`, `cache_dir` and `cache_size` count.
        title: What the log calls the data.
        settings: Plain values that tell the data from others. No entry's validity rests on them.
        count: How many samples the data has.

    Attributes:
        passes: How often the run is known to go through the data.
    """

    def __init__(self, storage: Storage, title: str, settings: Any, count: int) -> None:
        self.storage, self.title, self.settings, self.count = storage, title, settings, count
        self.passes, self._trials_left = 1.0, _TRIALS
        self._room: int | None = None  # For all folders, 0 if it is off, or None if undecided.
        self._limit: int | None = None  # What the others leave of that, as of this batch.
        self._held: list[tuple[EntryKey, list[bytes]]] | None = None
        self._tried_bytes = 0

    @cached_property
    def folder(self) -> str:
        """Where its entries lie. Each user has their own."""
        text = unsigned(repr([_FORMAT, _versions(), os.environ.get("HOME"), self.settings]))
        return f"{self.storage.cache_dir}/pixels/{xxhash.xxh3_128_hexdigest(text.encode())}"

    @contextmanager
    def for_batch(self, passes: float, samples: int) -> Iterator[None]:
        """Decide whether the cache is on, around the loading of some samples."""
        choice, self.passes, self._limit = self.storage.pixel_cache, passes, None
        if self._room is None and not (
            choice or (choice is None and _is_local(self.storage.cache_dir))
        ):
            self._room = 0
        try:
            if self._room:
                os.utime(f"{self.folder}/sample_size")
        except OSError:  # It has been cleared.
            self._room, self._trials_left = None, _TRIALS
        if self._room is None and (sample_size := _sample_size_in(self.folder)):
            self._begin(sample_size)
        if self._room is None and self._trials_left and (choice or passes > 1):
            self._held, self._tried_bytes = [], 0
        try:
            with self.in_use():
                yield
        finally:
            if self._held is not None:
                self._end_trial(self._held, samples)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make it this thread's `current_cache` during a block, if it is on."""
        token = _current.set(self if self._room or self._held is not None else None)
        try:
            yield
        finally:
            _current.reset(token)

    def get(self, key: EntryKey, start: int = 0, stop: int | None = None) -> Entry | None:
        """Return an entry's array, or some of its rows, unless it is missing or unsound."""
        try:
            with io.FileIO(self._path_of(key)) as file:
                return _read_entry(file, key, start, stop)
        except (OSError, ValueError, struct.error):
            return None

    def put(self, key: EntryKey, array: Array, facts: Any = None) -> None:
        """Store an array, if there is room."""
        if self._held is not None:
            self._tried_bytes += _BLOCK * _blocks_of(array.nbytes)
            if self._tried_bytes <= _MOST_HELD:
                self._held.append((key, list(map(bytes, _encoded(key, array, facts)))))
        elif self.has_room(array.nbytes) or os.path.exists(self._path_of(key)):  # noqa: PTH110
            self._write(key, _encoded(key, array, facts))

    def has_room(self, size: int) -> bool:
        """Tell whether an array of so many bytes would be stored."""
        if self._held is not None or not self._room:
            return self._held is not None
        if self._limit is None:
            others = (each for each in _folders(self.storage.cache_dir) if each != self.folder)
            self._limit = self._room - sum(map(_size_of, others))
        return _size_of(self.folder) + _BLOCK * _blocks_of(size) <= self._limit

    def _path_of(self, key: EntryKey) -> str:
        return f"{self.folder}/{key.name[:2]}/{key.name[2:]}"

    def _write(self, key: EntryKey, parts: list[Any]) -> None:
        path, size = self._path_of(key), sum(map(len, parts))
        try:
            with suppress(FileExistsError):
                os.mkdir(path.rpartition("/")[0])  # noqa: PTH102 (a Path would take longer)
            # Never emptied first, as another process may be reading or writing the same bytes.
            with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                added = math.ceil(size / _BLOCK) - math.ceil(
                    os.fstat(file.fileno()).st_size / _BLOCK
                )
                if added > 0 and not self.has_room((added - 1) * _BLOCK):
                    raise OSError(errno.ENOSPC, "the cache is full")
                file.writelines(parts)
            with open(f"{self.folder}/ledger", "ab") as ledger:  # noqa: PTH123
                ledger.write(bytes(max(added, 0)))
        except OSError:
            self._limit = 0  # Until the next batch.
            with suppress(OSError):
                Path(path).unlink()

    def _end_trial(self, held: list[tuple[EntryKey, list[bytes]]], samples: int) -> None:
        self._held, self._trials_left = None, 0 if self._tried_bytes else self._trials_left - 1
        if self._tried_bytes:
            self._begin(_sample_size_in(self.folder) or -(-self._tried_bytes // samples))
            for key, parts in held if self._room else ():
                self._write(key, parts)

    def _begin(self, sample_size: int) -> None:
        """Switch the cache on if the data fits or the user insists. Old folders make room."""
        storage, own, needed = self.storage, Path(self.folder), sample_size * self.count
        try:
            storage.cache_dir.mkdir(parents=True, exist_ok=True)
            used = sum(map(_size_of, _folders(storage.cache_dir)))
            free = shutil.disk_usage(storage.cache_dir).free + used
            room = min(storage.cache_size // 2, free // 4)
            if needed <= room or storage.pixel_cache:
                own.parent.mkdir(exist_ok=True)
                with FileLock(own.with_name("lock")):
                    if self._claim(sample_size, room):
                        self._room = room
                        return
        except OSError as error:
            logger.warning("%s", for_message(f"Cannot keep pixels in {own}: {error.strerror}."))
            self._room = 0
        if _sample_size_in(self.folder):  # Otherwise another process may yet find that it fits.
            self._room = 0

    def _claim(self, sample_size: int, room: int) -> bool:
        """Remove folders that no run is using until there is room, and begin this one."""
        own, needed, started = Path(self.folder), sample_size * self.count, self.storage.started
        others = [each for each in _folders(self.storage.cache_dir) if each != self.folder]
        unused = sorted((each for each in others if _last_use(each) < started), key=_last_use)
        room -= sum(_size_of(each) for each in others if each not in unused)
        if needed > room and not self.storage.pixel_cache:
            return False
        while unused and min(needed, room) + sum(map(_size_of, unused)) > room:
            shutil.rmtree(unused.pop(0), ignore_errors=True)
        is_first = _last_use(self.folder) < started
        limit = room - sum(map(_size_of, unused))
        if is_first and _size_of(self.folder) > 1.25 * limit:  # It was filled when there was more.
            shutil.rmtree(own, ignore_errors=True)
        own.mkdir(0o700, exist_ok=True)
        if not _sample_size_in(self.folder):
            (own / "sample_size").write_text(str(sample_size))
        os.utime(own / "sample_size", (now := time.time(), now))
        if is_first:
            part = f"{in_bytes(max(limit, 0))} of " if needed > limit else ""
            message = f"Keeping {part}about {in_bytes(needed)} of decoded {self.title} in {own}"
            logger.warning("%s", for_message(f"{message}. `pixel_cache=False` turns that off."))
        return True


@contextmanager
def uncached() -> Iterator[None]:
    """Leave this thread without a `current_cache` during a block."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


# An entry's file


def _encoded(key: EntryKey, array: Array, facts: Any) -> list[Any]:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    row_size = max(1, len(content) // max(1, len(array)))
    band_rows = max(-(-len(array) // _MOST_BANDS), -(-_LEAST_BAND // row_size))
    checksums = _checksums(content, band_rows * row_size)
    header = msgspec.msgpack.encode(
        _Header(*key, facts, array.shape, array.dtype.str, band_rows, checksums)
    )
    return [_PREFIX.pack(len(header), deflate.crc32(header)) + header, content]


def _read_entry(file: io.FileIO, key: EntryKey, start: int, stop: int | None) -> Entry | None:
    head = file.read(_BLOCK)
    length, checksum = _PREFIX.unpack_from(head)
    if (end := _PREFIX.size + length) > len(head) and length < _LONGEST_HEADER:
        head += file.read(end - len(head))
    if deflate.crc32(encoded := head[_PREFIX.size : end]) != checksum:
        return None
    header = _decode_header(encoded)
    if (header.name, header.revision) != key:
        return None
    (count, *shape), step = header.shape, header.band_rows
    stop = count if stop is None else stop
    first, last = start // step, -(-stop // step)
    rows = np.empty((min(last * step, count) - first * step, *shape), header.dtype)
    if rows.size:
        content, band_size = rows.reshape(-1).view(np.uint8).data, step * rows[0:1].nbytes
        file.seek(end + first * band_size)
        expected = header.checksums[4 * first : 4 * last]
        if file.readinto(content) != len(content) or _checksums(content, band_size) != expected:
            return None
    return Entry(rows[start - first * step : stop - first * step], header.facts)


def _checksums(content: memoryview, band_size: int) -> bytes:
    sums = [deflate.crc32(content[n : n + band_size]) for n in range(0, len(content), band_size)]
    return struct.pack(f"<{len(sums)}I", *sums)


def _blocks_of(size: int) -> int:
    """Count the blocks of an entry whose array has some size."""
    return 1 + math.ceil(size / _BLOCK)


_decode_header = msgspec.msgpack.Decoder(_Header).decode


# The folders


def pixel_folders(cache_dir: Path) -> list[tuple[Path, int, float]]:
    """List each folder with its bytes and the time of its last use."""
    return [(Path(each), _size_of(each), _last_use(each)) for each in _folders(cache_dir)]


def remove_pixels(folder: Path) -> bool:
    """Remove a folder, and tell whether it is gone. A running job may be writing into it."""
    (folder / "sample_size").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    return not folder.exists()


def _folders(cache_dir: Path) -> list[str]:
    with suppress(OSError), os.scandir(f"{cache_dir}/pixels") as listed:
        return [
            f"{cache_dir}/pixels/{each.name}"
            for each in listed
            if _FOLDER_NAME.fullmatch(each.name) and each.is_dir(follow_symlinks=False)
        ]
    return []


def _size_of(folder: str) -> int:
    with suppress(OSError):
        return _BLOCK * os.stat(f"{folder}/ledger").st_size  # noqa: PTH116
    return 0


def _last_use(folder: str) -> float:
    with suppress(OSError):
        return Path(folder, "sample_size").stat().st_mtime
    return 0.0


def _sample_size_in(folder: str) -> int:
    with suppress(OSError, ValueError), io.FileIO(f"{folder}/sample_size") as file:
        return max(0, int(file.readall()))
    return 0


@cache
def _versions() -> list[str]:
    return [each.version for name in _LIBRARIES for each in distributions(name=name)]


@cache
def _is_local(folder: Path) -> bool:
    """Tell whether a folder lies on one of this machine's own disks."""
    real = folder.resolve()
    mounts = [
        each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)
    ]
    # Of two at one place, the later hides the earlier.
    own = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return own is not None and not _NETWORK_FILE_SYSTEMS.match(own.fstype)
