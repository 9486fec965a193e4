"""A video's file: reading it in parts, and caching the tables that say where its frames are."""

import io
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from lit_data.readers.video.timeout import call_within, untimed
from lit_data.storage.files import Blob, Storage, Unread, is_remote
from lit_data.storage.indexes import cached_index, last_index
from lit_data.storage.overlap import around_waits, overlap_width, overlapped, waiting
from lit_data.storage.packed import PackedIndex

Effort = Literal["index", "packets", "frames"]
"""What a table is made from: the file's index if that will do, all packets, or all frames."""

LARGEST_READ = 2**22
_SMALLEST_READ, _READ_AHEAD_GROWTH = 2**16, 4
_PARTS_HELD = 4
_HEAD_BYTES = 256

_KIND = "video-1"
# A video under both limits is listed for each clip, so that short clips do not flood the cache.
_FEWEST_CACHED_PACKETS, _SMALLEST_CACHED_FILE = 720, 2**24

# The tables that this process has checked: each one's file, checksum, and file's state back then.
_checked: OrderedDict[tuple[object, ...], tuple[Path, int, tuple[int, ...]]] = OrderedDict()
_MOST_CHECKED = 2**14


class VideoFile:
    """A blob as a file for FFmpeg. It holds the last few parts that it has read.

    Args:
        blob: The content.
        storage: Says where to cache tables. Without it, none is cached.
        timeout: Seconds that making a table may take; 0 waits for ever.

    Attributes:
        reads_zeros: Makes `read` give zeros and fetch nothing.
    """

    def __init__(self, blob: Blob, storage: Storage | None = None, timeout: float = 0) -> None:
        self.blob, self.reads_zeros = blob, False
        self._storage, self._timeout = storage, timeout
        self._position, self._head = 0, b""
        self._failure: BaseException | None = None
        self._parts: deque[tuple[int, bytes]] = deque(maxlen=_PARTS_HELD)
        if not isinstance(blob.content, Unread):
            self._parts.append((0, blob.content))

    @property
    def head(self) -> bytes:
        """The first bytes, which tell the format."""
        # Before Python 3.12 `cached_property` holds one lock for all files, which would deadlock.
        self._head = self._head or self.peek(0, _HEAD_BYTES)
        return self._head

    def peek(self, start: int, stop: int, *, ahead: int = _SMALLEST_READ) -> bytes:
        """Return some bytes. If any have to be fetched, fetch at least `ahead`."""
        pieces, stop = [], min(stop, self.blob.size)
        while start < stop and (piece := self._piece(start, stop, ahead)):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)

    def whole(self) -> bytes:
        """Return all the bytes."""
        return untimed(lambda: self.blob.data)

    def read(self, size: int, /) -> bytes:
        """Read on. A failure looks like the file's end, and is raised by `raising_failures`."""
        start, stop = self._position, min(self._position + size, self.blob.size)
        if self._failure or start >= stop:
            return b""
        try:
            data = bytes(stop - start) if self.reads_zeros else self._piece(start, stop)
        except BaseException as error:
            self._failure, data = error, b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        """Move as any file does."""
        if (position := offset + (0, self._position, self.blob.size)[whence]) < 0:
            raise ValueError(f"negative seek value {position}")
        self._position = position
        return position

    def tell(self) -> int:
        """Return the position."""
        return self._position

    @contextmanager
    def raising_failures(self) -> Iterator[None]:
        """After a block, raise what made `read` fail, in place of what FFmpeg has made of it."""
        try:
            yield
        finally:
            if self._failure:
                raise self._failure

    def _piece(self, start: int, stop: int, ahead: int = _SMALLEST_READ) -> bytes:
        """Return the first of some bytes, or all of them."""
        for first, part in self._parts:
            if first <= start < first + len(part):
                return part[start - first : stop - first]
            if ahead and start == first + len(part):
                ahead = max(ahead, min(_READ_AHEAD_GROWTH * len(part), LARGEST_READ))
        part = untimed(partial(self.blob.read, start, max(stop, start + ahead)))
        self._parts.append((start, part))
        return part[: stop - start]

    # Cached tables

    def known_table(self, effort: Effort) -> PackedIndex | None:
        """Return a table of this very content, if a sound one is cached."""
        if not (self._storage and isinstance(self.blob.content, Unread)):
            return None
        settings = self._settings(effort)
        key = self._storage.cache_dir, self._revision, *settings
        with suppress(KeyError, OSError):  # Checking it for each clip would cost its whole length.
            path, checksum, state = _checked[key]
            if state == _state_of(path) and (table := PackedIndex.open(path, checksum)):
                return table
        table = last_index(self._storage, _KIND, settings)
        if not (table and table.stored and table.meta.get("content") == self._revision):
            return None
        with suppress(OSError):
            _checked[key] = *table.stored, _state_of(table.stored[0])
        if len(_checked) > _MOST_CHECKED:
            _checked.popitem(last=False)
        return table

    def table(self, effort: Effort, make: Callable[[], PackedIndex]) -> PackedIndex:
        """Return a cached table, or make it. Its `sizes` has a row for each packet."""
        if not (self._storage and isinstance(self.blob.content, Unread)):
            return make()

        def build() -> PackedIndex:
            table = make()
            table.meta["content"] = self._revision
            return table

        settings, revision = self._settings(effort), self._revision
        cached = partial(cached_index, self._storage, _KIND, settings=settings, revision=revision)
        if known := self.known_table(effort):
            return known
        if self.blob.size >= _SMALLEST_CACHED_FILE:
            return untimed(lambda: self._build_once(cached, build))
        table = build()
        is_long = len(table["sizes"]) >= _FEWEST_CACHED_PACKETS
        return untimed(lambda: cached(lambda: table)) if is_long else table

    def _build_once(
        self, cached: Callable[..., PackedIndex], build: Callable[[], PackedIndex]
    ) -> PackedIndex:
        """Build a table under the cache's lock, while the batch's other samples go on."""
        width, timed = overlap_width(), partial(call_within, self._timeout, build)

        def in_an_overlap() -> PackedIndex:
            # The lock hides the batch's `Overlap`, without which a tar would be downloaded whole.
            with around_waits(nullcontext), overlapped([timed], width) as results:
                return next(results)

        with waiting() if is_remote(self.blob.name) else nullcontext():
            return cached(in_an_overlap if width else timed)

    @property
    def _revision(self) -> str:
        assert isinstance(self.blob.content, Unread)
        return f"{self.blob.size} {self.blob.content.revision}"

    def _settings(self, effort: Effort) -> list[object]:
        return [self.blob.name, effort, self.blob.max_pixels, self.blob.decoding.transparency]


def _state_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns
