"""Indexing tars, and reading their members by offset from disk, the shard cache or a server.

Nothing is ever extracted, and no link is followed.
"""

import os
import re
import tarfile
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple, cast

import deflate
import numpy as np

from lit_data.arrays import Array
from lit_data.credentials import without_secrets
from lit_data.errors import BadSampleError, LitDataError, only, or_error, warn
from lit_data.readers.media import KIND_OF_EXTENSION
from lit_data.storage.files import (
    Blob,
    BlobOrError,
    Storage,
    Unread,
    cannot_open,
    changed_during_run,
    is_pipe,
    is_remote,
)
from lit_data.storage.folders import is_clutter, is_hidden
from lit_data.storage.indexes import cached_index, has_index, require_revision
from lit_data.storage.overlap import overlap_width, waiting
from lit_data.storage.packed import OpenIndexes, PackedIndex, pack_strings
from lit_data.storage.remote import RangesIgnoredError, takes_many_requests
from lit_data.storage.samples import LARGEST_FETCHED_AT_ONCE, local_revision
from lit_data.storage.shard_cache import Prefetcher, ShardCache, read_at

_CHUNK_SIZE = 2**22

_KIND = "tar-6"
_MOST_INFIXES = 8


class Member(NamedTuple):
    """A file in a tar. `offset` is that of its data, in the uncompressed tar."""

    name: str
    offset: int
    size: int


class TarSample(NamedTuple):
    """A WebDataset sample. `members` are keyed by what follows `key`, as `jpg` or `depth.png`."""

    key: str
    members: dict[str, Member]


class TarIndex:
    """Lists a tar's complete, regular files, without clutter. If a name repeats, the last counts.

    Attributes:
        cut: Where the tar is cut or damaged, if it is.
        size: Its bytes, once decompressed.
    """

    def __init__(self, packed: PackedIndex) -> None:
        self._packed = packed
        self.cut: str | None = packed.meta["cut"]
        self.size: int = packed.meta["size"]

    def __len__(self) -> int:
        return len(self._packed["extents"])

    @property
    def repeated_keys(self) -> Collection[str]:
        """The samples of which some member is hidden by a later one of the same name."""
        return cast(Collection[str], self._packed.meta["repeated_keys"])

    @property
    def infixes(self) -> list[str]:
        """The commonest words before an image's or a video's extension, as in `k.source.jpg`."""
        return cast(list[str], self._packed.meta["infixes"])

    def holds(self, member: Member, data: bytes) -> bool:
        """Compare some bytes with a member's checksum. The index must have `with_checksums`."""
        (near,) = self._near([_split_name(member.name)[0]])
        rows = [row for row, each in near if each == member]
        return len(data) == member.size and deflate.crc32(data) in self._packed["checksums"][rows]

    def members(self) -> Iterator[Member]:
        """Yield the members in the tar's order."""
        return map(Member, self._packed.strings("names"), *self._packed["extents"].T.tolist())

    def hidden(self) -> list[str]:
        """Name the members in hidden or system folders, unless the tar is of such a folder."""
        names = list(self._packed.strings("names"))
        hidden = [name for name in names if any(map(is_hidden, name.split("/")))]
        return hidden if len(hidden) < len(names) else []

    def find(self, name: str) -> Member | None:
        """Return one of `find_all`."""
        return self.find_all([name])[0]

    def find_all(self, names: Iterable[str]) -> list[Member | None]:
        """Return the members of some names, with or without `./` before them."""
        names = list(map(plain_name, names))
        found = zip(names, self._near([_split_name(name)[0] for name in names]), strict=True)
        return [next((each for _, each in near if each.name == name), None) for name, near in found]

    def members_of(self, keys: list[str]) -> list[dict[str, Member]]:
        """Return for each key the members that are it and one extension. There may be none."""
        found = []
        for key, near in zip(keys, self._near(keys), strict=True):
            named = [(_split_name(member.name), member) for _, member in near]
            found.append({extension: each for (own, extension), each in named if own == key})
        return found

    def samples(self) -> list[TarSample]:
        """Group the members as WebDataset samples, wherever in the tar they lie.

        A sample is left out if the tar ends inside one of its members, or if it is `hidden`.
        """
        grouped: dict[str, dict[str, Member]] = {}
        hidden = set(self.hidden())
        for member in (each for each in self.members() if each.name not in hidden):
            key, extension = _split_name(member.name)
            grouped.setdefault(key, {})[extension] = member
        owners = {key: _owner_of(key, grouped) for key in grouped}
        samples = {key: dict(grouped[key]) for key, owner in owners.items() if key == owner}
        for key, owner in owners.items():
            if key != owner:
                infix = key[len(owner) + 1 :]
                samples[owner] |= {f"{infix}.{ending}": m for ending, m in grouped[key].items()}
        if cut_member := self._packed.meta["cut_member"]:
            key = _split_name(cut_member)[0]
            samples.pop(owners.get(key) or _owner_of(key, grouped | {key: {}}), None)
        return [TarSample(key, members) for key, members in samples.items()]

    def _near(self, keys: list[str]) -> list[list[tuple[int, Member]]]:
        """List the rows that hash like each key. A dictionary would be built in every worker."""
        packed, wanted = self._packed, np.array(list(map(_hash_of, keys)), np.uint32)
        starts, stops = (
            packed["hashes"].searchsorted(wanted, s).tolist() for s in ("left", "right")
        )
        spans = list(map(range, starts, stops))
        rows = packed["hash_rows"][[place for span in spans for place in span]]
        members = map(
            Member, packed.take_strings("names", rows), *packed["extents"][rows].T.tolist()
        )
        found = zip(rows.tolist(), members, strict=True)
        return [list(islice(found, len(span))) for span in spans]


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

    def find_all(
        self, tar: str, names: list[str], *, warn: bool = True
    ) -> list[Member | BadSampleError]:
        """Look some members up in a tar's index."""
        index = self.index(tar, warn=warn)
        reason = "truncated tar" if index.cut else "missing member"
        return [
            member or BadSampleError(f"{without_secrets(tar)}:{name}", reason, index.cut or "")
            for name, member in zip(names, index.find_all(names), strict=True)
        ]

    def read_all(self, tar: str, members: Sequence[Member | BadSampleError]) -> list[BlobOrError]:
        """Open a tar once, and return some members. Large ones are left `Unread`.

        One that is missing, cut or over `max_member_size` gives a `BadSampleError`.

        Raises:
            LitDataError: If the tar is missing, out of reach or not a tar.
        """
        window, shown = self._ahead.window, without_secrets(tar)
        with (
            self._cache.open_if_present(tar, refresh=not window or tar in window)
            or nullcontext() as file
        ):
            return [
                or_error(self._blob_of, tar, file, each, f"{shown}:{each.name}")
                if isinstance(each, Member)
                else each
                for each in members
            ]

    def read(self, tar: str, member: str | Member) -> Blob:
        """Do as `read_all` does for one member or its name, but read it at once, or raise."""
        members = self.find_all(tar, [member]) if isinstance(member, str) else [member]
        blob = only(self.read_all(tar, members))
        return blob._replace(content=blob.data)

    def fetch_ahead(self, tars: Sequence[str]) -> None:
        """Set the tars in use, and fetch the new ones among them in the background.

        From then on a member of any other tar is asked of the server by itself, if it allows.
        """
        by_ranges = self._prefers_ranges(has_window=True)
        self._ahead.move_to(tars, self._needs_download if by_ranges else None)

    def _prefers_ranges(self, has_window: bool) -> bool:
        """Tell whether to fetch members by range requests, and not to download their tars."""
        if self.storage.fetch != "auto":
            return self.storage.fetch == "ranges" and overlap_width() > 0
        # Ranges are too slow unless many are requested at once. They save nothing on a single node
        # with a window of shards, as that reads every member of those tars anyway.
        return overlap_width() > 1 and (self.storage.cluster.has_several_nodes or not has_window)

    def _needs_download(self, tar: str) -> bool:
        """Tell whether a tar cannot be read by ranges. If it can, this loads its index."""
        if not (self.storage.index_dir or has_index(self.storage, _KIND, settings=self._key(tar))):
            return True
        return not self._takes_ranges(tar)

    def _takes_ranges(self, tar: str) -> bool:
        # A compressed tar has another size than its content.
        is_possible = self._ranges_work and is_remote(tar)
        return is_possible and self.index(tar, warn=False).size == self._cache.origin(tar).size

    def _key(self, tar: str) -> list[str]:
        """Return the index's settings. Naming the tar in `files` would cost a second look-up."""
        return [tar, self.revision(tar)]

    def _load_index(self, tar: str) -> PackedIndex:
        def scan() -> PackedIndex:
            with self._cache.open(tar) as file:
                return scan_tar(file, tar, with_checksums=is_remote(tar))

        is_slow = is_remote(tar) and takes_many_requests(self.storage.filesystem(tar)[0])
        with waiting() if is_slow else nullcontext():
            return cached_index(self.storage, _KIND, scan, settings=self._key(tar), shared=True)

    def _blob_of(self, tar: str, file: IO[bytes] | None, member: Member, name: str) -> Blob:
        self.storage.check_member_size(member.size, name)
        if member.size <= LARGEST_FETCHED_AT_ONCE:
            return self.storage.blob(self._read_part(tar, file, member, name, 0, member.size), name)
        revision = f"{member.offset} {self.revision(tar)}"
        if file and not self._cache.origin(tar).key:
            revision += f" {local_revision(os.fstat(file.fileno()))}"
        read = partial(self._read_part, tar, None, member, name)
        return self.storage.blob(Unread(member.size, revision, read), name)

    def _read_part(
        self, tar: str, file: IO[bytes] | None, member: Member, name: str, start: int, stop: int
    ) -> bytes:
        """Read some bytes of a member, from its tar's `file` if that is open."""
        span = range(member.offset + start, member.offset + stop)
        if file:
            self._ahead.unfetched.discard(tar)
            file.seek(span.start)
        data = file.read(len(span)) if file else self._fetch(tar, member, span)
        if len(data) < len(span):
            raise BadSampleError(name, "truncated tar", "it ends inside this member")
        return data

    def _fetch(self, tar: str, member: Member, span: range) -> bytes:
        window, unfetched = self._ahead.window, self._ahead.unfetched
        in_use = not window or tar in window
        file = self._cache.open_if_present(tar, refresh=in_use)
        if file is None:
            by_ranges = self._prefers_ranges(bool(window))
            # A batch of a rare bucket may need a shard that has left the cache. Do not download it
            # again for one member.
            if by_ranges or (window and tar not in unfetched):
                if in_use and not by_ranges:
                    self._check_cache_size(tar)
                if (data := self._ask_server(tar, member, span)) is not None:
                    return data
            file = self._cache.open(tar)
        unfetched.discard(tar)
        return read_at(file, span.start, span.stop)

    def _ask_server(self, tar: str, member: Member, span: range) -> bytes | None:
        """Fetch bytes of a member by a range request, or return None if that cannot be done."""
        if not self._takes_ranges(tar):
            return None
        try:
            data = self.storage.request(tar, span) if span else b""
        except FileNotFoundError as error:
            raise cannot_open(tar, "no such file") from error
        except RangesIgnoredError:
            self._ranges_work = False
            return None
        if len(span) < member.size:  # The index has checksums of whole members only.
            require_revision(self.storage, tar, self.revision(tar))
            return data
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


def plain_name(name: str) -> str:
    """Drop `./` and doubled slashes, make backslashes slashes, and compose accents (NFC)."""
    if name.isascii() and "/" not in name and "\\" not in name and name != ".":
        return name
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    return unicodedata.normalize("NFC", "/".join(parts))


def scan_tar(file: IO[bytes], path: str, *, with_checksums: bool = False) -> PackedIndex:
    """Read a tar's headers, and return what a `TarIndex` is made from.

    Checksums take a pass through all members. They vouch for the answers to range requests.

    Raises:
        LitDataError: If the file is not a tar.
    """
    extents: dict[str, tuple[int, int]] = {}
    cut, cut_member, repeated = None, None, dict[str, None]()
    try:
        for written, offset, size in regular_files(file):
            if _is_data(name := plain_name(written)):
                if name in extents:
                    repeated[_split_name(name)[0]] = None
                extents[name] = offset, size
    except CutError as error:
        if error.foreign:
            raise LitDataError(
                f"{path} is not a tar or a .tar.gz. Check the path, or download it again."
            ) from None
        cut, cut_member = str(error), error.member and plain_name(error.member)
    arrays: dict[str, Array] = {
        "extents": np.array(list(extents.values()), np.int64).reshape(-1, 2)
    }
    hashes = np.array([_hash_of(_split_name(name)[0]) for name in extents], np.uint32)
    order = hashes.argsort(kind="stable").astype(np.uint32)
    arrays |= pack_strings("names", extents) | {"hashes": hashes[order], "hash_rows": order}
    if with_checksums:
        arrays["checksums"] = np.array([_checksum(file, *e) for e in extents.values()], np.uint32)
    dotted = (name.rpartition("/")[2].split(".") for name in extents if name.count(".") > 1)
    infixes = Counter(p[-2] for p in dotted if len(p) > 2 and p[-1].lower() in KIND_OF_EXTENSION)
    meta: dict[str, Any] = {"cut": cut, "cut_member": cut_member, "repeated_keys": repeated}
    meta["infixes"] = [infix for infix, _ in infixes.most_common(_MOST_INFIXES)]
    return PackedIndex(arrays, meta | {"size": file.seek(0, os.SEEK_END)})


def _checksum(file: IO[bytes], offset: int, size: int) -> int:
    file.seek(offset)
    checksum = 0
    for start in range(0, size, _CHUNK_SIZE):
        checksum = deflate.crc32(file.read(min(_CHUNK_SIZE, size - start)), checksum)
    return checksum


def _is_data(name: str) -> bool:
    return bool(name) and ".." not in name.split("/") and not is_clutter(name)


def _owner_of(key: str, grouped: dict[str, dict[str, Member]]) -> str:
    """Return `k` for `k.depth` if `k` has an image or a video, and otherwise the key itself.

    A key with its own image and caption is a sample of its own.
    """
    own, start = grouped[key].keys(), key
    while "." in start.rpartition("/")[2]:
        start = start.rpartition(".")[0]
        theirs = grouped.get(start, {}).keys()
        if not theirs.isdisjoint(KIND_OF_EXTENSION):
            texts = theirs - KIND_OF_EXTENSION.keys()
            has_caption = "txt" in own or (texts and texts <= own)
            is_whole = has_caption and not own.isdisjoint(KIND_OF_EXTENSION)
            return key if is_whole else _owner_of(start, grouped)
    return key


def _hash_of(key: str) -> int:
    return zlib.crc32(key.encode(errors="surrogatepass"))


def _split_name(name: str) -> tuple[str, str]:
    key, dot, extension = name.rpartition(".")
    return (key, extension.lower()) if dot and "/" not in extension else (name, "")


# Walking through the headers. `tarfile` alone would take a cut header for the tar's end.

Extent = tuple[str, int, int]
"""A regular file's name as it is written, the offset of its data, and its size."""

_MAX_HEADER_SIZE = 2**20
_LONG_NUMBER = re.compile(rb"(?<!\d)\d{513}")
_BLOCK = tarfile.BLOCKSIZE
# A header's name, size, checksum and type, if it has nothing that adds to the name.
_SIMPLE_HEADER = re.compile(rb"(.{100}).{24}([0-7]{11})[\0 ].{12}([0-7]{6})\0 ([0x]).{188}\0", re.S)
_ONLY_TIMES = re.compile(rb"(?:\d\d [acm]time=[\d.]+\n)+")


class CutError(Exception):
    """The tar cannot be read to its end. `foreign` says that it never was a tar."""

    def __init__(self, where: str, member: str | None = None, foreign: bool = False) -> None:
        super().__init__(where)
        self.member = member
        self.foreign = foreign


class _HeaderFile:
    """Keeps `tarfile` from reading or skipping whatever size a damaged header claims."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._size = size
        self.tell = file.tell
        self.next_member()

    def seek(self, offset: int) -> int:
        return self._file.seek(min(offset, self._size))

    def next_member(self) -> None:
        self._room = _MAX_HEADER_SIZE + 4 * _BLOCK  # With the blocks that announce its parts.

    def read(self, size: int) -> bytes:
        # Newer releases of `tarfile` read a long header in pieces, so all of a member's count.
        if not 0 <= size <= self._room:
            raise tarfile.ReadError(f"a header of over {_MAX_HEADER_SIZE} bytes")
        self._room -= size
        data = self._file.read(size)
        # Older releases of `tarfile` take quadratic time over a run of digits.
        if size > tarfile.BLOCKSIZE and _LONG_NUMBER.search(data):
            raise tarfile.ReadError("a number that is longer than a block")
        return data


def regular_files(file: IO[bytes]) -> Iterator[Extent]:
    """Yield each whole, regular file. Then raise `CutError` unless the tar ends properly."""
    size, offset = file.seek(0, os.SEEK_END), 0
    while True:  # One round for each of the tars that `cat` may have joined.
        offset = yield from _simple_files(file, offset, size)
        for header, end in _headers_from(file, offset, size):
            if header.isreg() and not header.issparse():
                if header.offset_data + header.size > size:
                    raise CutError(f"it ends inside {header.name}", header.name)
                yield header.name, header.offset_data, header.size
            offset = end
        if offset >= size:
            raise CutError(f"it ends at byte {size:,} with no end mark")
        following = _skip_zeros(file, offset)
        if following is None:
            return
        if following == offset:
            foreign = offset == 0 and not has_tar_magic(file)
            raise CutError(f"the header at byte {offset:,} is cut or damaged", foreign=foreign)
        offset = following


def _simple_files(file: IO[bytes], offset: int, size: int) -> Generator[Extent, None, int]:
    """Yield files for as long as their headers say nothing special, and return where that ends.

    `tarfile` would take seconds for one shard of img2dataset, and a shuffle's first batch waits
    for as many shards as it has samples.
    """
    while True:
        file.seek(offset)
        data, start = file.read(3 * _BLOCK), 0
        header = _simple_header(data, start)
        # Python's own tars give each file an extended header for its time's fraction.
        if (
            header
            and header[4] == b"x"
            and _ONLY_TIMES.fullmatch(data, _BLOCK, _BLOCK + int(header[2], 8))
        ):
            start = 2 * _BLOCK
            header = _simple_header(data, start)
        if not header or header[4] != b"0":
            return offset
        start, length = offset + start + _BLOCK, int(header[2], 8)
        if start + length > size:
            return offset
        yield header[1].partition(b"\0")[0].decode(errors="surrogateescape"), start, length
        offset = start + length + -length % _BLOCK


def _simple_header(data: bytes, start: int) -> re.Match[bytes] | None:
    block = data[start : start + _BLOCK]
    if len(block) < _BLOCK or not (header := _SIMPLE_HEADER.match(block)):
        return None
    # Adler-32's low half is one more than the sum of the bytes, in which the checksum's are spaces.
    total = (zlib.adler32(block) & 0xFFFF) - 1 - sum(header[3]) + 7 * ord(" ")
    return header if total == int(header[3], 8) else None


def _headers_from(file: IO[bytes], start: int, size: int) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Yield headers, each with the offset of the next, for as long as they can be read."""
    file.seek(start)
    try:
        guarded = _HeaderFile(file, size)
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], guarded), encoding="utf-8")
        for header in archive:
            # A negative size would send `tarfile` round in circles.
            if header.size < 0 or archive.offset < header.offset_data or "\0" in header.name:
                return
            yield header, archive.offset
            guarded.next_member()
    except (tarfile.TarError, ValueError, IndexError, RecursionError):
        return


def _skip_zeros(file: IO[bytes], offset: int) -> int | None:
    """Return the offset of the first block that is not all zeros, if there is one."""
    file.seek(offset)
    while chunk := file.read(_MAX_HEADER_SIZE):
        if rest := chunk.lstrip(b"\0"):
            return (file.tell() - len(rest)) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
    return None


def has_tar_magic(file: IO[bytes]) -> bool:
    """Tell whether a file starts with a tar header, sound or not."""
    file.seek(257)
    return file.read(5) == b"ustar"
