"""Letting one process among several nodes write to a shared folder or URL."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from lit_data.errors import LitDataError
from lit_data.storage.files import Storage, is_remote
from lit_data.storage.remote import with_retries

CLAIM_TIMEOUT = 15.0
_RENEWALS_PER_TIMEOUT = 6


class Claim:
    """The right to write a shared file. Unlike a lock, it cannot outlive a killed owner.

    The owner creates `NAME.0.claim`, and rewrites it every few seconds. A process that sees it
    unchanged for `CLAIM_TIMEOUT` takes the owner for dead, and tries `NAME.1.claim`. No clocks are
    compared. An owner that is suspended for so long loses its claim without knowing.

    Writing a claim raises `OSError` or `LitDataError`.

    Attributes:
        has_live_owner: Whether `take` has seen another process renew it.
    """

    def __init__(self, storage: Storage, target: str) -> None:
        self._storage, self._target = storage, target
        self._filesystem, self._inner = storage.filesystem(target)
        self._watched: dict[int, tuple[bytes, float]] = {}
        self._number, self.has_live_owner = 0, False

    def take(self) -> bool:
        """Try to get the claim, and tell whether that worked."""
        if not is_remote(self._target):
            Path(self._target).parent.mkdir(parents=True, exist_ok=True)
        for self._number in count():
            try:
                self._write("xb")
                return True
            except FileExistsError:
                if not self._has_expired():
                    break
        return False

    @contextmanager
    def renewed(self) -> Iterator[None]:
        """Rewrite the claim during a block, and then remove it."""
        done = threading.Event()

        def renew() -> None:
            while not done.wait(CLAIM_TIMEOUT / _RENEWALS_PER_TIMEOUT):
                with suppress(OSError, LitDataError):
                    self._write("wb")

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            for number in range(self._number + 1):
                with suppress(OSError):  # A claim that is left behind expires.
                    self._filesystem.rm_file(f"{self._inner}.{number}.claim")

    def _write(self, mode: str) -> None:
        def write() -> None:
            with self._filesystem.open(f"{self._inner}.{self._number}.claim", mode) as file:
                file.write(uuid.uuid4().bytes)

        if is_remote(self._target):
            with_retries(self._target, write)
        else:
            write()

    def _has_expired(self) -> bool:
        try:
            content = self._storage.read(f"{self._target}.{self._number}.claim")
        except LitDataError:  # Its owner has just finished, or it is another user's.
            content = b""
        seen, since = self._watched.get(self._number, (None, 0.0))
        if content != seen:
            self.has_live_owner |= bool(seen and content)
            self._watched[self._number] = content, time.monotonic()
        return content == seen and time.monotonic() - since > CLAIM_TIMEOUT
