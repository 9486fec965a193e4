"""Letting one process of many nodes build a file, without a lock that could outlive it.

A builder creates `NAME.0.claim`, and rewrites it every few seconds. Whoever has watched it stay
the same for a quiet spell takes the builder for dead, and goes for `NAME.1.claim`. No clocks are
compared. A claim only saves work: if two processes do build a file, they write the same.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

from lit_data.errors import LitDataError
from lit_data.storage.files import Storage, is_remote
from lit_data.storage.remote import with_retries

QUIET_SPELL = 15.0
_BEATS_PER_SPELL = 6


class Claim:
    """The right to build the file at a path or URL. Writing raises `OSError` or `LitDataError`."""

    def __init__(self, storage: Storage, target: str) -> None:
        self._storage, self._target = storage, target
        self._filesystem, self._inner = storage.filesystem(target)
        self._watched: dict[int, tuple[bytes, float]] = {}
        self._number = 0

    def take(self) -> bool:
        """Try to get the claim, and tell whether that worked."""
        for self._number in count():
            try:
                self._write("xb")
                return True
            except FileExistsError:
                if not self._is_quiet():
                    break
        return False

    @contextmanager
    def renewed(self) -> Iterator[None]:
        """Show during a block that the claim's owner lives, and then remove it."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(QUIET_SPELL / _BEATS_PER_SPELL):
                with suppress(OSError, LitDataError):
                    self._write("wb")

        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            yield
        finally:
            done.set()
            heart.join()
            for number in range(self._number + 1):
                with suppress(OSError):  # What stays behind goes quiet.
                    self._filesystem.rm_file(f"{self._inner}.{number}.claim")

    def _write(self, mode: str) -> None:
        def write(path: str) -> None:
            with self._filesystem.open(path, mode) as file:
                file.write(uuid.uuid4().bytes)

        request = partial(write, f"{self._inner}.{self._number}.claim")
        with_retries(self._target, request) if is_remote(self._target) else request()

    def _is_quiet(self) -> bool:
        try:
            beat = self._storage.read(f"{self._target}.{self._number}.claim")
        except LitDataError:  # Its owner has just finished, or it is another user's.
            beat = b""
        seen, since = self._watched.get(self._number, (None, 0.0))
        if beat != seen:
            self._watched[self._number] = beat, time.monotonic()
        return beat == seen and time.monotonic() - since > QUIET_SPELL
