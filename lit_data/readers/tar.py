"""Reading tar members by offset, from disk, from the shard cache or from the server."""

import os
import tarfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import IO, Any

from lit_data.errors import BadSampleError, LitDataError, warn
from lit_data.readers.tar_index import Member, TarIndex, plain_name, scan_tar
from lit_data.storage.files import Blob, Storage, cannot_open, is_pipe, is_remote, with_retries
from lit_data.storage.index_cache import cached_index
from lit_data.storage.packed import PackedIndex
from lit_data.storage.shard_cache import ShardCache

_OPEN_INDEXES = 128


class TarReader:
    """Reads members of tars that are named by path, URL or `pipe:` command.

    It keeps no tar open between reads, so it is safe to fork, to pickle and to share between
    threads, and a shard that leaves the cache frees its space at once.

    `allow_pipes` runs `pipe:` names as shell commands. It is only for names that the user typed.
    """

    def __init__(self, storage: Storage, *, allow_pipes: bool = False) -> None:
        self.storage = storage
        self._cache = ShardCache(storage, allow_pipes=allow_pipes)
        self._index_of = lru_cache(_OPEN_INDEXES)(self._load_index)
        self._reported: set[str] = set()
        self._ranges_work = True
        self._process = os.getpid()
        self._window: tuple[str, ...] = ()
        self._unfetched: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(TarReader, allow_pipes=self._cache.allow_pipes), (self.storage,)

    def revision(self, tar: str) -> str:
        """Return a string that changes when the tar does."""
        return self._cache.origin(tar).revision

    def index(self, tar: str, *, warn: bool = True) -> TarIndex:
        """Return a tar's members, which a node lists once, and by default warn of a cut."""
        index = self._index_of(tar)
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
        where = f"{tar}:{member.name}"
        self.storage.check_member_size(member.size, where)
        data = self._content(tar, member)
        if len(data) < member.size:
            raise BadSampleError(where, "truncated tar", "it ends inside this member")
        return Blob(data, where, self.storage.max_pixels)

    def fetch_ahead(self, tars: Sequence[str]) -> None:
        """Take note of the tars in use, and fetch the new ones among them in the background.

        From then on a member of any other tar is asked of the server by itself, if it allows.
        """
        known = set(self._window if self._process == os.getpid() else ())
        self._process, self._window = os.getpid(), tuple(tars)
        if new := [tar for tar in tars if tar not in known and (is_remote(tar) or is_pipe(tar))]:
            self._unfetched = self._unfetched.intersection(tars).union(new)
            threading.Thread(target=self._prefetch, args=(self._window,), daemon=True).start()

    def _prefetch(self, window: Sequence[str]) -> None:
        # Any fault comes up again, and is reported, when a member is read.
        with suppress(LitDataError):
            for tar in window:
                if file := self._cache.open_if_present(tar):  # So that none of these makes way.
                    file.close()
                    self._unfetched.discard(tar)
            for tar in window:
                if tar in self._unfetched:
                    self._cache.prefetch(tar)

    def _load_index(self, tar: str) -> TarIndex:
        def scan() -> PackedIndex:
            with self._cache.open(tar) as file:
                return scan_tar(file, tar)

        # The revision goes in as a setting, which spares a second look-up on the server.
        return TarIndex(cached_index(self.storage, "tar-3", [], scan, [tar, self.revision(tar)]))

    def _find(self, tar: str, name: str) -> Member:
        index = self.index(tar)
        if member := index.find(name):
            return member
        reason = "truncated tar" if index.cut else "missing member"
        raise BadSampleError(f"{tar}:{name}", reason, index.cut or "")

    def _content(self, tar: str, member: Member) -> bytes:
        in_use = not self._window or tar in self._window
        file = self._cache.open_if_present(tar, refresh=in_use)
        if file is None and self._window and tar not in self._unfetched:
            # A rare bucket's batch reaches back to shards that have left the cache.
            if in_use:
                self._check_cache_size(tar)
            if (data := self._ask_server(tar, member)) is not None:
                return data
        with file or self._cache.open(tar) as opened:
            self._unfetched.discard(tar)
            return _read_at(opened, member)

    def _ask_server(self, tar: str, member: Member) -> bytes | None:
        """Fetch one member by a range request, or return None if that cannot be done."""
        start, end = member.offset - tarfile.BLOCKSIZE, member.offset + member.size
        size = self._cache.origin(tar).size
        if not (self._ranges_work and is_remote(tar) and size and end <= size):
            return None
        filesystem, inner = self.storage.filesystem(tar)
        try:
            data: bytes = with_retries(
                tar, partial(filesystem.cat_file, inner, start=start, end=end)
            )
        except FileNotFoundError as error:
            raise cannot_open(tar, "no such file") from error
        # The header tells whether the server ignored the range, or holds a compressed tar.
        self._ranges_work = len(data) == end - start and _starts_with_header_of(data, member)
        return data[tarfile.BLOCKSIZE :] if self._ranges_work else None

    def _check_cache_size(self, tar: str) -> None:
        if (self._cache.origin(tar).size or 0) * len(self._window) > self.storage.cache_size:
            self._warn_once(
                f"The cache of {self.storage.cache_size:,} bytes cannot hold the shards in use, so "
                "data is fetched more than once. Raise `cache_size` or lower `shard_window`."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            warn(message)


def _read_at(file: IO[bytes], member: Member) -> bytes:
    file.seek(member.offset)
    return file.read(member.size)


def _starts_with_header_of(data: bytes, member: Member) -> bool:
    try:
        header = tarfile.TarInfo.frombuf(data[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    # A long or non-ASCII name is in an earlier header, and this one has only a stand-in.
    is_named = header.name.isascii() and member.name.isascii() and len(header.name) < 100
    return header.size == member.size and (not is_named or plain_name(header.name) == member.name)
