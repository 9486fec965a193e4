"""Reading tar members by offset, from disk, from the shard cache or from the server."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from lit_data.credentials import without_secrets
from lit_data.errors import BadSampleError, warn
from lit_data.readers.tar_index import Member, TarIndex, scan_tar
from lit_data.storage.files import (
    Blob,
    Storage,
    cannot_open,
    changed_during_run,
    is_pipe,
    is_remote,
)
from lit_data.storage.index_dir import has_index, shared_index
from lit_data.storage.open_indexes import OpenIndexes
from lit_data.storage.overlap import overlap_width, waiting
from lit_data.storage.packed import PackedIndex
from lit_data.storage.prefetch import Prefetcher
from lit_data.storage.ranges import read_at
from lit_data.storage.remote import RangesIgnoredError, takes_many_requests
from lit_data.storage.shard_cache import ShardCache

_KIND = "tar-5"


class TarReader:
    """Reads members of tars that are named by path, URL or `pipe:` command.

    It keeps no tar open between reads, so it is safe to fork, to pickle and to share between
    threads, and a shard that leaves the cache frees its space at once.

    Args:
        storage: Says where the cache is, how to reach URLs and what to fetch.
        allow_pipes: Run `pipe:` names as shell commands. Only for names that the user typed.
    """

    def __init__(self, storage: Storage, *, allow_pipes: bool = False) -> None:
        self.storage = storage
        self._cache = ShardCache(storage, allow_pipes=allow_pipes)
        self._indexes = OpenIndexes()
        self._reported: set[str] = set()
        self._ranges_work = True
        self._ahead = Prefetcher(
            self._cache, lambda tar: is_remote(tar) or is_pipe(tar), daemon=True
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(TarReader, allow_pipes=self._cache.allow_pipes), (self.storage,)

    def revision(self, tar: str) -> str:
        """Return a string that changes when the tar does."""
        return self._cache.origin(tar).revision

    def index(self, tar: str, *, warn: bool = True) -> TarIndex:
        """Return a tar's members, which are listed once, and by default warn of a cut."""
        index = TarIndex(self._indexes.get(tar, self._load_index))
        if index.cut and warn:
            self._warn_once(
                f"{tar} is incomplete: {index.cut}. The {len(index):,} files before "
                "that are used. Copy or download it again."
            )
        return index

    def read(self, tar: str, member: str | Member) -> Blob:
        """Return a member's content. Given its name, it is looked up in the tar's index.

        Raises:
            BadSampleError: If the member is missing, cut or over `max_member_size`.
            LitDataError: If the tar is missing, out of reach or not a tar.
        """
        if isinstance(member, str):
            member = self._find(tar, member)
        where = f"{without_secrets(tar)}:{member.name}"
        self.storage.check_member_size(member.size, where)
        data = self._content(tar, member)
        if len(data) < member.size:
            raise BadSampleError(where, "truncated tar", "it ends inside this member")
        return self.storage.blob(data, where)

    def fetch_ahead(self, tars: Sequence[str]) -> None:
        """Take note of the tars in use, and get the new ones among them ready in the background.

        From then on a member of any other tar is asked of the server by itself, if it allows.
        """
        by_ranges = self._prefers_ranges(has_window=True)
        self._ahead.move_to(tars, self._needs_download if by_ranges else None)

    def _prefers_ranges(self, has_window: bool) -> bool:
        """Tell whether a batch's members cost less than their tars would."""
        if self.storage.fetch != "auto":
            return self.storage.fetch == "ranges" and overlap_width() > 0
        # One node uses all of a tar in a window. And requests that go one by one are too slow.
        return overlap_width() > 1 and (self.storage.cluster.has_several_nodes or not has_window)

    def _needs_download(self, tar: str) -> bool:
        """Tell whether ranges are no use for a tar, and on the way get its offsets."""
        if not (self.storage.index_dir or has_index(self.storage, _KIND, [], self._key(tar))):
            return True
        return not self._takes_ranges(tar)

    def _takes_ranges(self, tar: str) -> bool:
        # A compressed tar has another size than its content.
        is_possible = self._ranges_work and is_remote(tar)
        return is_possible and self.index(tar, warn=False).size == self._cache.origin(tar).size

    def _key(self, tar: str) -> list[str]:
        """Make the revision a setting, which spares a second look-up on the server."""
        return [tar, self.revision(tar)]

    def _load_index(self, tar: str) -> PackedIndex:
        def scan() -> PackedIndex:
            with self._cache.open(tar) as file:
                return scan_tar(file, tar, with_checksums=is_remote(tar))

        is_slow = is_remote(tar) and takes_many_requests(self.storage.filesystem(tar)[0])
        with waiting() if is_slow else nullcontext():
            return shared_index(self.storage, _KIND, [], scan, self._key(tar))

    def _find(self, tar: str, name: str) -> Member:
        index = self.index(tar)
        if member := index.find(name):
            return member
        reason = "truncated tar" if index.cut else "missing member"
        raise BadSampleError(f"{without_secrets(tar)}:{name}", reason, index.cut or "")

    def _content(self, tar: str, member: Member) -> bytes:
        window, unfetched = self._ahead.window, self._ahead.unfetched
        in_use = not window or tar in window
        file = self._cache.open_if_present(tar, refresh=in_use)
        if file is None:
            by_ranges = self._prefers_ranges(bool(window))
            # A rare bucket's batch reaches back to shards that have left the cache.
            if by_ranges or (window and tar not in unfetched):
                if in_use and not by_ranges:
                    self._check_cache_size(tar)
                if (data := self._ask_server(tar, member)) is not None:
                    return data
            file = self._cache.open(tar)
        unfetched.discard(tar)
        return read_at(file, member.offset, member.offset + member.size)

    def _ask_server(self, tar: str, member: Member) -> bytes | None:
        """Fetch one member by a range request, or return None if that cannot be done."""
        if not self._takes_ranges(tar):
            return None
        span = range(member.offset, member.offset + member.size)
        try:
            data = self.storage.request(tar, span) if span else b""
        except FileNotFoundError as error:
            raise cannot_open(tar, "no such file") from error
        except RangesIgnoredError:
            self._ranges_work = False
            return None
        if (index := self.index(tar, warn=False)).holds(member, data):
            return data
        if index.holds(member, data := read_at(self._cache.open(tar), span.start, span.stop)):
            return data  # The answer was garbled, and the tar is as it was.
        raise changed_during_run(tar)

    def _check_cache_size(self, tar: str) -> None:
        if (self._cache.origin(tar).size or 0) * len(self._ahead.window) > self.storage.cache_size:
            self._warn_once(
                f"The cache of {self.storage.cache_size:,} bytes cannot hold the shards in use, so "
                "data is fetched more than once. Raise `cache_size` or lower `shard_window`."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            warn(message)
