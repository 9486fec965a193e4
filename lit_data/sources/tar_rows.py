"""A tar's samples as the rows of a table, by themselves or joined to the rows of a sidecar."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import msgspec
import numpy as np
from typing_extensions import override

from lit_data.credentials import without_secrets
from lit_data.errors import BadSampleError
from lit_data.readers.media import KIND_OF_EXTENSION, media_kind
from lit_data.readers.parquet import ParquetRows
from lit_data.readers.rows import Record, RecordRows, RowFile, decode_json_member
from lit_data.readers.tables import Block, column_name
from lit_data.readers.tar import TarIndex, TarReader, TarSample
from lit_data.readers.text import decode_caption
from lit_data.sources.joins import find_keys, index_keys
from lit_data.sources.options import ANY_EXTENSION
from lit_data.storage.changes import UNENCODABLE
from lit_data.storage.folders import HIDDEN
from lit_data.storage.indexes import cached_index
from lit_data.storage.packed import BytesColumnWriter, PackedIndex

KEY, EXTENSIONS = "key", "__extensions__"
REPEATED = "repeated key"

_EXTRAS = "images such as a.1.jpg, which count as part of a.jpg"
_TEXT_MEMBERS = ("txt", "caption", "cls")
_TEXTS_OF_MEDIA = frozenset(f"{extension}.txt" for extension in KIND_OF_EXTENSION)
_MOST_FURTHER_MEMBERS = 256


class TarRows(RecordRows):
    """A tar's samples with their text and JSON, which a node reads once.

    Args:
        tars: Reads the tar.
        path: The tar.
        media: The member that the user named, which may tell where a sample's key ends.
        fields: The members that are the samples' fields.
    """

    name_columns = (KEY,)

    def __init__(
        self, tars: TarReader, path: str, media: str, fields: Collection[str] = ()
    ) -> None:
        super().__init__(tars.storage, path)
        self.tars, self._media = tars, media.lower() if "." in media else ""
        self.packed = self._read = self._with_members([])
        self.faults = [BadSampleError(*parts) for parts in self.packed.meta["faults"]]
        extras = sum(
            n for end, n in self.packed.meta["extras"].items() if not is_among(end, fields)
        )
        self.left_out = +Counter({_EXTRAS: extras, HIDDEN: self.packed.meta["hidden"]})

    @property
    def names(self) -> list[str]:
        """The keys that any sample has."""
        return list(self.packed.meta["names"])

    @property
    def further_names(self) -> list[str]:
        """The extensions of the other members that are no image or video."""
        return [
            name for name in self.packed.meta["members"] if name not in self.packed.meta["names"]
        ]

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        """Yield some columns. Further members take another pass through the tar."""
        members = sorted(set(names).intersection(self.further_names))
        self._read = self._with_members(members) if members else self.packed
        return super().blocks(names)

    def records(self) -> Iterator[tuple[int, Record | BadSampleError]]:
        """Yield the faults, and then the samples, each with its place among all."""
        packed = self._read
        yield from ((-1, BadSampleError(*parts)) for parts in packed.meta["faults"])
        for row, number in enumerate(packed["numbers"].tolist()):
            content = packed["records"][packed.span("records.starts", row)]
            yield number, msgspec.msgpack.decode(content.data)

    def where(self, block: Block, row: int) -> str:
        """Name a sample by its key."""
        return f"{self.path}:{block.columns[KEY][row]}"

    def _with_members(self, members: list[str]) -> PackedIndex:
        storage, tar = self.storage, [self.path, self.tars.revision(self.path)]
        settings = [tar, storage.max_member_size, storage.rules.version, self._media, members]
        scan = partial(self._scan, members)
        return cached_index(storage, "tar-rows-5", scan, settings=settings, shared=True)

    def _scan(self, members: list[str]) -> PackedIndex:
        index, names, encoded = self.tars.index(self.path, warn=False), Record(), {}
        faults = [(without_secrets(self.path), "truncated tar", index.cut)] if index.cut else []
        samples = index.samples()
        if self.storage.rules.reads_published_forms:
            samples = _with_named_members(samples, self._media)
        for number, sample in enumerate(samples):
            try:
                require_one_sample(self.path, index, sample.key, sample.members)
                record = self._record_of(sample, members)
                encoded[number] = _encoded(
                    record | {EXTENSIONS: " ".join(sample.members)}, self.path
                )
                names |= record
            except BadSampleError as error:
                faults.append((error.source, error.reason, error.detail))
        extensions = dict.fromkeys(each for sample in samples for each in sample.members)
        meta = {
            "names": list(names),
            "members": [e for e in extensions if e and e != "json" and not media_kind(f".{e}")][
                :_MOST_FURTHER_MEMBERS
            ],
            "faults": faults,
            "extras": _doubtful_extras(samples),
            "hidden": sum(map(bool, map(media_kind, index.hidden()))),
            "has_caption_members": "caption" in extensions,
        }
        with closing(BytesColumnWriter(self.storage.cache_dir)) as writer:
            writer.extend(list(encoded.values()))
            numbers = np.array(list(encoded), np.int32)
            return PackedIndex(writer.arrays("records") | {"numbers": numbers}, meta)

    def _record_of(self, sample: TarSample, further: list[str]) -> Record:
        members, read = sample.members, partial(self.tars.read, self.path)
        record = decode_json_member(read(members["json"])) if "json" in members else {}
        if self.storage.rules.reads_published_forms and "txt" not in members:  # As in `a.jpg.txt`.
            members = members | {
                "txt" if e in _TEXTS_OF_MEDIA else e: m for e, m in members.items()
            }
        for extension in (*_TEXT_MEMBERS, *further):
            if extension.endswith(".json") and extension in members:
                record[extension] = decode_json_member(read(members[extension]))
            elif extension in members:
                text = decode_caption(read(members[extension]))
                record[extension] = int(text) if extension == "cls" and text.isdecimal() else text
        return record | {KEY: sample.key}


class SidecarRows(RowFile):
    """A sidecar's rows, joined by `key` with the columns that only its tar has."""

    name_columns = (KEY,)

    def __init__(self, sidecar: ParquetRows, tar: TarRows) -> None:
        super().__init__(sidecar.storage, sidecar.path)
        self.sidecar, self.tar = sidecar, tar

    @property
    def names(self) -> list[str]:
        """The sidecar's columns, and then the tar's others."""
        return self.sidecar.names + self._unlisted(self.tar.names)

    @property
    @override
    def further_names(self) -> list[str]:
        return self._unlisted(self.tar.further_names)

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        """Yield some columns, and count the samples that have no row."""
        listed = [KEY, *(name for name in names if name in self.sidecar.names and name != KEY)]
        added = [name for name in names if name not in listed]
        of_tar = [block.columns for block in self.tar.blocks([KEY, *added])]
        index = PackedIndex(*index_keys((own[KEY] for own in of_tar), "exact"))
        columns = {name: [*(cell for own in of_tar for cell in own[name]), None] for name in added}
        rows, is_listed = np.append(index["rows"], -1), np.zeros(len(index["rows"]) + 1, bool)
        for block in self.sidecar.blocks(listed):
            own = rows[find_keys(index, block.columns[KEY], "exact")].tolist()
            is_listed[own] = True
            joined = {name: [cells[row] for row in own] for name, cells in columns.items()}
            yield Block(block.lines, block.columns | joined)
        unlisted = int((~is_listed[:-1]).sum())
        self.left_out = {"samples that their sidecar does not list": unlisted} if unlisted else {}

    @override
    def where(self, block: Block, row: int) -> str:
        return self.sidecar.where(block, row)

    def _unlisted(self, names: Iterable[str]) -> list[str]:
        listed = set(map(column_name, self.sidecar.names))
        return [name for name in names if column_name(name) not in listed]


def has_media(extensions: Collection[str]) -> bool:
    """Tell whether a sample has an image or a video whose name is only its key and an extension."""
    return not KIND_OF_EXTENSION.keys().isdisjoint(extensions)


def is_among(ending: str, fields: Iterable[str]) -> bool:
    """Tell whether a member's ending, such as `mask.png`, is that of one of some fields."""
    spellings = ending.lower(), ending.lower().rpartition(".")[0] + ANY_EXTENSION
    return any(each.lower() in spellings for each in fields)


def require_one_sample(tar: str, index: TarIndex, key: str, extensions: Collection[str]) -> None:
    """Refuse a sample of which a tar has some member twice."""
    if repeated := index.repeated_keys:
        named = (f"{key}.{each}".rpartition(".")[0] for each in extensions if media_kind(each))
        if key in repeated or (
            not has_media(extensions) and any(each in repeated for each in named)
        ):
            raise BadSampleError(f"{tar}:{key}", REPEATED, "no caption can be matched with it")


def _with_named_members(samples: list[TarSample], media: str) -> list[TarSample]:
    """Make one sample of `k.source.jpg`, `k.target.jpg` and `k.txt`, as WebDataset does.

    Keys may have dots. So images stay apart if they are numbered, as `a.1.jpg` and `a.2.jpg` are,
    or have texts of their own, or share none; unless the user's `media` names one of them.
    """
    by_key, families = {each.key: each for each in samples}, defaultdict[str, list[str]](list)
    for key in by_key:
        if "." in key.rpartition("/")[2]:
            families[key.rpartition(".")[0]].append(key)
    owners: dict[str, str] = {}
    for key, found in families.items():
        parts = {
            k: by_key[k].members for k in found if k not in families or has_media(by_key[k].members)
        }
        own = by_key[key].members if key in by_key else {}
        images = [members for members in parts.values() if has_media(members)]
        is_named = any(f"{k[len(key) + 1 :]}.{e}".lower() == media for k in parts for e in parts[k])
        texts = (
            {"txt"}
            if "txt" in own
            else {e for each in images for e in each if not media_kind(f".{e}")}
        )
        are_samples = any(map(texts.intersection, images)) or any(
            k[len(key) + 1 :].isdecimal() for k in parts
        )
        is_tied = is_named or (not are_samples and (own or len(images) < len(parts)))
        if images and is_tied and not has_media(own):
            owners |= dict.fromkeys(parts, key)
    merged = defaultdict[str, dict[str, Any]](dict)
    for key, members in samples if owners else ():
        prefix = f"{key[len(owners[key]) + 1 :]}." if key in owners else ""
        merged[owners.get(key, key)] |= {prefix + e: member for e, member in members.items()}
    return [TarSample(*item) for item in merged.items()] if owners else samples


def _doubtful_extras(samples: list[TarSample]) -> dict[str, int]:
    """Count by their endings the further images of samples without text, which may be samples."""
    bare = (each.members for each in samples if all(media_kind(f".{e}") for e in each.members))
    return Counter(end for members in bare if has_media(members) for end in members if "." in end)


def _encoded(record: dict[str, Any], tar: str) -> bytes:
    try:
        return msgspec.msgpack.encode(record)
    except UNENCODABLE as error:
        where = f"{tar}:{record[KEY]}"
        raise BadSampleError(where, "rows with an unusable value", str(error)) from error
