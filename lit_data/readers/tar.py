"""Reading tar members by offset, from disk, from the shard cache or from the server."""

import tarfile
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from lit_data.errors import BadSampleError, warn
from lit_data.readers.tar_index import Member, TarIndex, plain_name, scan_tar
from lit_data.storage.files import Blob, Storage, cannot_open, is_pipe, is_remote, with_retries
from lit_data.storage.index_cache import cached_index
from lit_data.storage.packed import PackedIndex
from lit_data.storage.prefetch import Prefetcher
from lit_data.storage.shard_cache import ShardCache

_OPEN_INDEXES = 128


class TarReader:
    """Reads members of tars that are named by path, URL or `pipe:` command.

    It keeps no tar open between reads, so it is safe to fork, to pickle and to share between
    threads, and a shard that leaves the cache frees its space at once.

    Args:
        storage: Says where the cache is and how to reach URLs.
        allow_pipes: Run `pipe:` names as shell commands. Only for names that the user typed.
        singly: Ask the server for single members of any tar that is neither cached nor in a
            window. That suits a full shuffle, which would fetch each tar again and again.
    """

    def __init__(
        self, storage: Storage, *, allow_pipes: bool = False, singly: bool = False
    ) -> None:
        self.storage = storage
        self.singly = singly
        self._cache = ShardCache(storage, allow_pipes=allow_pipes)
        self._index_of = lru_cache(_OPEN_INDEXES)(self._load_index)
        self._reported: set[str] = set()
        self._ranges_work = True
        self._ahead = Prefetcher(
            self._cache, lambda tar: is_remote(tar) or is_pipe(tar), daemon=True
        )
        self._verified: dict[str, tuple[Path, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(TarReader, allow_pipes=self._cache.allow_pipes, singly=self.singly)
        return make, (self.storage,)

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
        self._ahead.move_to(tars)

    def _load_index(self, tar: str) -> TarIndex:
        def scan() -> PackedIndex:
            with self._cache.open(tar) as file:
                return scan_tar(file, tar)

        # A shuffle of many tars opens an index for nearly every sample, so each is checked once.
        packed = PackedIndex.open(*self._verified[tar]) if tar in self._verified else None
        # The revision goes in as a setting, which spares a second look-up on the server.
        packed = packed or cached_index(self.storage, "tar-4", [], scan, [tar, self.revision(tar)])
        if packed.stored:
            self._verified[tar] = packed.stored
        return TarIndex(packed)

    def _find(self, tar: str, name: str) -> Member:
        index = self.index(tar)
        if member := index.find(name):
            return member
        reason = "truncated tar" if index.cut else "missing member"
        raise BadSampleError(f"{tar}:{name}", reason, index.cut or "")

    def _content(self, tar: str, member: Member) -> bytes:
        window, unfetched = self._ahead.window, self._ahead.unfetched
        in_use = not window or tar in window
        file = self._cache.open_if_present(tar, refresh=in_use)
        if file is None and (window or self.singly) and tar not in unfetched:
            # A rare bucket's batch reaches back to shards that have left the cache.
            if in_use:
                self._check_cache_size(tar)
            if (data := self._ask_server(tar, member)) is not None:
                return data
        with file or self._cache.open(tar) as opened:
            unfetched.discard(tar)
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
        if (self._cache.origin(tar).size or 0) * len(self._ahead.window) > self.storage.cache_size:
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
