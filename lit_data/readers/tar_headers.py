"""Walking through a tar's headers, without ever taking a cut for its end."""

import os
import re
import tarfile
import zlib
from collections.abc import Generator, Iterator
from typing import IO, cast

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
