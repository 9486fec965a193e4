"""A WebDataset shard's samples as rows of columns, by themselves or joined to a sidecar's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import msgspec

from lit_data.credentials import without_secrets
from lit_data.errors import BadSampleError
from lit_data.readers.media import decode_caption, media_kind
from lit_data.readers.parquet import ParquetRows
from lit_data.readers.rows import Record, RecordRows, RowFile, decode_json_member
from lit_data.readers.tables import Block, column_name
from lit_data.readers.tar import TarReader
from lit_data.readers.tar_index import TarIndex, TarSample
from lit_data.storage.folders import HIDDEN
from lit_data.storage.index_dir import shared_index
from lit_data.storage.packed import BytesColumnWriter, PackedIndex

KEY, EXTENSIONS = "key", "__extensions__"
_TEXT_MEMBERS = ("txt", "caption", "cls")


class TarRows(RecordRows):
    """A tar's samples with their text and JSON, which a node reads once."""

    def __init__(self, tars: TarReader, path: str) -> None:
        super().__init__(tars.storage, path)
        self.tars = tars
        settings = [path, tars.revision(path), self.storage.max_member_size]
        self.packed = shared_index(self.storage, "tar-rows-3", [], self._scan, settings)
        self.faults = [BadSampleError(*parts) for parts in self.packed.meta["faults"]]
        self.left_out = self.packed.meta["left_out"]

    @property
    def names(self) -> list[str]:
        """The keys that any sample has."""
        return list(self.packed.meta["names"])

    def records(self) -> Iterator[tuple[int, Record | BadSampleError]]:
        """Yield the faults, and then the samples."""
        yield from ((-1, BadSampleError(*parts)) for parts in self.packed.meta["faults"])
        for number in range(len(self.packed["records.starts"]) - 1):
            content = self.packed["records"][self.packed.span("records.starts", number)]
            yield number, msgspec.msgpack.decode(content.data)

    def where(self, block: Block, row: int) -> str:
        """Name a sample by its key."""
        return f"{self.path}:{block.columns[KEY][row]}"

    def _scan(self) -> PackedIndex:
        index, names, encoded = self.tars.index(self.path, warn=False), dict[str, Any](), []
        faults = [(without_secrets(self.path), "truncated tar", index.cut)] if index.cut else []
        samples = index.samples()
        for sample in samples:
            try:
                require_one_sample(self.path, index, sample.key)
                record = self._record_of(sample)
                encoded.append(_encoded(record | {EXTENSIONS: " ".join(sample.members)}, self.path))
                names |= record
            except BadSampleError as error:
                faults.append((error.source, error.reason, error.detail))
        with closing(BytesColumnWriter(self.storage.cache_dir)) as writer:
            writer.extend(encoded)
            hidden = Counter(HIDDEN for name in index.hidden() if media_kind(name))
            left_out = _doubtful_extras(samples) | hidden
            meta: dict[str, Any] = {"names": list(names), "faults": faults, "left_out": left_out}
            meta["has_caption_members"] = any("caption" in each.members for each in samples)
            return PackedIndex(writer.arrays("records"), meta)

    def _record_of(self, sample: TarSample) -> Record:
        member = sample.members.get("json")
        record = decode_json_member(self.tars.read(self.path, member)) if member else {}
        for extension in _TEXT_MEMBERS:
            if member := sample.members.get(extension):
                text = decode_caption(self.tars.read(self.path, member))
                record[extension] = int(text) if extension == "cls" and text.isdecimal() else text
        return record | {KEY: sample.key}


class JoinedRows(RowFile):
    """A sidecar's rows, with the columns that only its tar has."""

    def __init__(self, sidecar: ParquetRows, tar: TarRows) -> None:
        super().__init__(sidecar.storage, sidecar.path)
        self.sidecar, self.tar = sidecar, tar

    @property
    def names(self) -> list[str]:
        """The sidecar's columns, and then the tar's others."""
        listed = set(map(column_name, self.sidecar.names))
        return self.sidecar.names + [n for n in self.tar.names if column_name(n) not in listed]

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        """Yield some columns, and count the samples that have no row."""
        records = {own[KEY]: own for _, own in self.tar.records() if isinstance(own, dict)}
        unlisted, listed = set(records), set(self.sidecar.names)
        for block in self.sidecar.blocks([name for name in names if name in listed]):
            keys = list(map(str, block.columns[KEY]))
            unlisted.difference_update(keys)
            own = [records.get(key, {}) for key in keys]
            added = {name: [each.get(name) for each in own] for name in names if name not in listed}
            yield Block(block.lines, block.columns | added)
        self.left_out = (
            {"samples that their sidecar does not list": len(unlisted)} if unlisted else {}
        )

    def where(self, block: Block, row: int) -> str:
        """Name a row of the sidecar."""
        return self.sidecar.where(block, row)


def _doubtful_extras(samples: list[TarSample]) -> dict[str, int]:
    """Count the further images of samples without any text, as those may be meant as samples."""
    bare = (each.members for each in samples if all(media_kind(f".{e}") for e in each.members))
    count = sum("." in extension for members in bare for extension in members)
    return {"images such as a.1.jpg, which count as part of a.jpg": count} if count else {}


def require_one_sample(tar: str, index: TarIndex, key: str) -> None:
    """Refuse a key that a tar has twice."""
    if key in index.repeated_keys:
        raise BadSampleError(f"{tar}:{key}", "repeated key", "no caption can be matched with it")


def _encoded(record: dict[str, Any], tar: str) -> bytes:
    try:
        return msgspec.msgpack.encode(record)
    except (UnicodeEncodeError, OverflowError, RecursionError) as error:
        where = f"{tar}:{record[KEY]}"
        raise BadSampleError(where, "rows with an unusable value", str(error)) from error
