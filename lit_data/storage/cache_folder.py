"""A folder of downloads that all of a node's processes share, and that never outgrows its limit.

`KEY.tar` is complete. `unfinished/KEY.BYTES.partial` is being written by whoever holds the lock of
`KEY`, and counts as at least `BYTES`. It takes its final name only once it is whole. The system
frees the lock of a killed process, which is how the others know that its partial files are litter.
`sums/KEY` holds the checksums of `KEY.tar`, a 4,000th of its size, which the limit leaves out.
`locks/total` is at least the size of all complete files, which spares each download a count.
"""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from lit_data.errors import LitDataError
from lit_data.storage.checked_file import CheckedCopy, write_sums

_POLL_SECONDS = 0.002
_FILES_PER_SPARE = 64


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
    """What spares threads that download side by side from polling each other's file locks."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.turn = threading.Lock()
        self.writing: set[tuple[Path, str]] = set()


_own = _ThisProcess()


class CacheFolder:
    """Makes room for new files by removing those that were used longest ago."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.limit = limit
        self._unfinished, self._total_file = path / "unfinished", path / "locks" / "total"

    def open(self, key: str, *, refresh: bool = True) -> CheckedCopy | None:
        """Open a complete file, if there is one, and by default put off its removal."""
        path = self.path / f"{key}.tar"
        try:
            file = CheckedCopy(path, self._sums(key))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        if refresh:
            with suppress(OSError):  # It may be another user's, or just have been removed.
                os.utime(path)
        return file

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
        """Remove a key's files, and after a block its partial ones. The caller holds its lock."""
        with self._counting():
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

    def publish(self, key: str, partial: Path) -> CheckedCopy:
        """Declare a partial file complete, and return it open, which no removal can undo."""
        sums = self._sums(key)
        sums.parent.mkdir(exist_ok=True)
        write_sums(partial, sums)  # They also show what a power cut has lost, so nothing is synced.
        with self._counting():  # A file renamed during a count could be missed by it.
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
        with self._counting():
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
    def _counting(self) -> Iterator[None]:
        with _own.turn, self.lock("folder").acquire(poll_interval=_POLL_SECONDS):
            yield

    def _shrink_to(self, room: int) -> None:
        entries = sorted(_entries(self.path, ".tar"), reverse=True)
        totals = list(accumulate((entry.size for entry in entries), initial=0))
        kept = bisect_right(totals, room) - 1
        if kept < len(entries):  # A few more go, so that a full cache is counted seldom too.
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
