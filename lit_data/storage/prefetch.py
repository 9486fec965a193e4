"""Fetching shards into the cache before they are needed."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from lit_data.errors import LitDataError
from lit_data.storage.shard_cache import ShardCache


class Prefetcher:
    """Follows a plan's window, and fetches the shards that enter it in the background.

    Args:
        cache: Where they go.
        is_slow: Tells whether a shard is worth a thread.
        daemon: Whether the process may end in the middle of a fetch.

    Attributes:
        window: The shards in use, or none if the plan has no window.
        unfetched: Those of them that have not yet been seen in the cache.
    """

    def __init__(self, cache: ShardCache, is_slow: Callable[[str], bool], daemon: bool) -> None:
        self.cache, self.is_slow, self.daemon = cache, is_slow, daemon
        self.window: tuple[str, ...] = ()
        self.unfetched: set[str] = set()
        self._process = os.getpid()

    def move_to(
        self, shards: Sequence[str], is_wanted: Callable[[str], bool] | None = None
    ) -> None:
        """Take note of the shards in use, and start to fetch the new ones that are wanted."""
        known = set(self.window if self._process == os.getpid() else ())
        self._process, self.window = os.getpid(), tuple(shards)
        if new := [shard for shard in shards if shard not in known and self.is_slow(shard)]:
            self.unfetched = self.unfetched.intersection(shards).union(new)
            arguments = self.window, is_wanted
            threading.Thread(target=self._fetch, args=arguments, daemon=self.daemon).start()

    def _fetch(self, window: Sequence[str], is_wanted: Callable[[str], bool] | None) -> None:
        # Any fault comes up again, and is reported, when the shard is read.
        with suppress(LitDataError):
            for shard in window:
                if file := self.cache.open_if_present(shard):  # So that none of these makes way.
                    file.close()
                    self.unfetched.discard(shard)
            for shard in window:
                if shard in self.unfetched and threading.main_thread().is_alive():
                    if is_wanted is None or is_wanted(shard):
                        self.cache.prefetch(shard)
                    else:
                        self.unfetched.discard(shard)
