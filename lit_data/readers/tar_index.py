"""Finding where a tar's members lie. Nothing is ever extracted, and no link is followed."""

import os
import unicodedata
import zlib
from collections.abc import Collection, Iterator
from typing import IO, NamedTuple, cast

import deflate
import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.readers.media import KIND_OF_EXTENSION
from lit_data.readers.tar_headers import CutError, regular_files
from lit_data.storage.folders import is_clutter, is_hidden
from lit_data.storage.packed import PackedIndex, pack_strings

_CHUNK_SIZE = 2**22


class Member(NamedTuple):
    """A file in a tar. `offset` is that of its data, in the uncompressed tar."""

    name: str
    offset: int
    size: int


class TarSample(NamedTuple):
    """The members of one key, by what follows it: `jpg` in lower case, or `depth.png`."""

    key: str
    members: dict[str, Member]


class TarIndex:
    """A tar's whole, regular files, less clutter. Of two with one name the later counts.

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

    def holds(self, member: Member, data: bytes) -> bool:
        """Tell whether some bytes are a member's. It takes an index with checksums."""
        rows = [row for row, each in self._near(_split_name(member.name)[0]) if each == member]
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
        """Return the member of a name, with or without `./` before it."""
        name = plain_name(name)
        return next(
            (each for _, each in self._near(_split_name(name)[0]) if each.name == name), None
        )

    def sample(self, key: str) -> TarSample:
        """Return the members that are a key and one extension. There may be none."""
        named = ((_split_name(member.name), member) for _, member in self._near(key))
        return TarSample(key, {extension: each for (own, extension), each in named if own == key})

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

    def _near(self, key: str) -> Iterator[tuple[int, Member]]:
        """Yield the rows whose key hashes alike. A dictionary would be built in every worker."""
        packed, wanted = self._packed, np.uint32(_hash_of(key))
        start, stop = (packed["hashes"].searchsorted(wanted, side) for side in ("left", "right"))
        for row in packed["hash_rows"][start:stop].tolist():
            yield row, Member(packed.string("names", row), *packed["extents"][row].tolist())


def plain_name(name: str) -> str:
    """Drop `./` and doubled slashes, turn backslashes, and compose the accents that macOS parts."""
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
    meta = {"cut": cut, "cut_member": cut_member, "repeated_keys": repeated}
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
