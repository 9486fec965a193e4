"""WebDataset shards, as img2dataset and video2dataset write them, and their Parquet sidecars."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
from typing_extensions import override

from lit_data.credentials import without_secrets
from lit_data.errors import BadSampleError, LitDataError, only, or_error
from lit_data.readers.media import KIND_OF_EXTENSION, Measures, measure, media_kind
from lit_data.readers.parquet import ParquetRows
from lit_data.readers.rows import Record, RecordRows, RowFile, decode_json_member
from lit_data.readers.tables import Block, column_name
from lit_data.readers.tar import Member, TarIndex, TarReader, TarSample
from lit_data.readers.text import decode_caption, is_same_caption
from lit_data.sources.cells import STATUS, BlockRows, as_list
from lit_data.sources.columns import SPLIT, CaptionRule, ColumnError, ColumnFinder, Columns
from lit_data.sources.source import OF_THE_OTHER_KIND, Measurer, Row, TarSource
from lit_data.storage.files import Blob, BlobOrError, changed_during_run, is_pipe, is_remote
from lit_data.storage.folders import HIDDEN
from lit_data.storage.indexes import cached_index, current_revision, look_up_all
from lit_data.storage.packed import BytesColumnWriter, PackedIndex
from lit_data.storage.shard_lists import sibling_of

KEY, EXTENSIONS = "key", "__extensions__"

_TEXT_MEMBERS = ("txt", "caption", "cls")
_SAMPLES_TRIED = 8
_REPEATED = "repeated key"


class WebDatasetSource(TarSource):
    """A row is a sample: one image or video, a `txt` caption, and the keys of a `json` as columns.

    With a sidecar, `00000.parquet` beside `00000.tar`, the rows come from that, if it has `key`.
    Indexing is then spared a pass through the tar, unless it needs a column that the sidecar lacks.
    """

    kind = "WebDataset shards"
    allow_pipes = True  # Shard names come from the user's arguments and folder listings alone.

    def read_shard(self, shard: int, rows: list[Row], name: str | None) -> list[BlobOrError]:
        """Read the samples' images or videos, or their members with the extension `name`."""
        return self._read_rows(shard, rows, name or self._wanted, warn=True)

    def read_header(self, row: Row) -> Blob:
        """Read the whole file, but leave any warning about its tar to loading."""
        return only(self._read_rows(row.shard, [row], self._wanted, warn=False))

    @property
    def needs_probe(self) -> bool:
        """Whether there are recorded sizes to confirm, or captions from a sidecar."""
        return super().needs_probe or any(map(self._compares_captions, range(len(self.paths))))

    @override
    def shard_path(self, shard: int) -> str:
        return self.paths[self.file_of(shard)]

    @override
    def shard_name(self, shard: int) -> str:
        return self.short_names[self.file_of(shard)]

    def check_files(self) -> None:
        """Fail unless the first tar has what its first rows say."""
        faults = []
        for row in self.rows(range(min(len(self), _SAMPLES_TRIED))):
            tar = self.shard_path(row.shard)
            index = self._tars.index(tar, warn=False)
            (member,), _ = _find_members(tar, index, [row.media_name], self._wanted)
            if isinstance(member, Member) or member.reason == _REPEATED:
                return
            faults.append(member)
        raise LitDataError(
            f"The first {len(faults)} rows name no {self.options.kind} in their tar, such as "
            f"{faults[0]}. Check `frames`, and that each sidecar belongs to its tar."
        )

    def revisions(self) -> list[str]:
        """Cover each tar and its sidecar."""
        return look_up_all(self._revision_of, self.paths)

    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        """Open a shard's sidecar, with the shard itself if more is needed; or else the shard."""
        tar, options = self.paths[file], self.options
        path = self._sidecar_of(tar)
        if path is None or KEY not in (sidecar := ParquetRows(self.storage, path)).names:
            return self._open_tar(tar)
        finder = ColumnFinder(sidecar, options)
        has_captions = options.caption or finder.usual_captions(sidecar.names)
        follows = self.storage.rules.follows_sidecars
        with suppress(ColumnError):
            columns = finder.columns({"media": KEY}, read=[STATUS])
            if not self._lacks(columns) and (has_captions or not follows):
                return sidecar, columns
        if not follows:
            return self._open_tar(tar)
        joined = JoinedRows(sidecar, TarRows(self._tars, tar))
        return joined, self._columns_of(
            joined, sidecar.names, tar_captions=not has_captions, read=[STATUS]
        )

    def media_names(self, file: int, rows: BlockRows, columns: Columns) -> list[str]:
        """Return the keys, and drop failed downloads and samples without an image or a video."""
        cells = rows.block.columns
        if STATUS in columns.read:
            rows.drop_failed_downloads()
        if EXTENSIONS in cells:
            where, kind = rows.table.path, self.options.kind
            found = {e: _matching(where, e.split(), self._wanted) for e in set(cells[EXTENSIONS])}
            for extensions in (each for each, media in found.items() if not media):
                reason = f"samples of {extensions} without {self._wanted}"
                if any(KIND_OF_EXTENSION.get(e, kind) != kind for e in extensions.split()):
                    reason = OF_THE_OTHER_KIND[kind]
                rows.drop(np.array(cells[EXTENSIONS]) == extensions, reason)
        return rows.names(KEY, exact=True)

    @override
    def measurer(self, file: int) -> Measurer:
        tar, kind = self.paths[file], self.options.kind

        def measure_key(_: str, key: str) -> Measures:
            members, _texts = _find_members(tar, self._tars.index(tar), [key], self._wanted)
            return measure(only(self._tars.read_all(tar, members)), kind)

        return measure_key

    @cached_property
    def _wanted(self) -> str:
        """The extension that the user named for `media`, or else `images` or `videos`."""
        return self.options.columns.get("media") or self.options.kind

    def _open_tar(self, tar: str) -> tuple[RowFile, Columns | None]:
        if not (table := TarRows(self._tars, tar)).names:
            return table, None
        columns = self._columns_of(
            table, table.names, tar_captions=not self.options.caption, read=[]
        )
        return table, columns._replace(read=[EXTENSIONS])

    def _columns_of(
        self, table: RowFile, own: list[str], tar_captions: bool, read: list[str]
    ) -> Columns:
        """Find the columns of a table that has a tar's samples. `own` is as in `ColumnFinder`.

        With `tar_captions` a caption is the sample's `txt`, or else its `caption` member or key.
        """
        finder = ColumnFinder(table, self.options, own)
        if not tar_captions:
            return finder.columns({"media": KEY}, read=read)
        first = "txt" if "txt" in table.names else finder.for_role("caption", table.names)
        columns = finder.columns({"media": KEY}, CaptionRule([first]) if first else None, read)
        others = [name for name in finder.usual_captions(table.names) if name != first]
        if len(others) != 1 or not self.storage.rules.follows_sidecars:
            return columns
        must_agree = isinstance(table, TarRows) and table.packed.meta["has_caption_members"]
        return columns._replace(other_captions={others[0]: must_agree})

    def _lacks(self, columns: Columns) -> bool:
        """Tell whether the tar may have a column that is asked for, even one that has a default."""
        asked = self.options.filter_and_keep_columns
        return bool(columns.absent) or (SPLIT in asked and SPLIT not in columns.named)

    def _compares_captions(self, file: int) -> bool:
        """Tell whether a shard's captions are a sidecar's, which the tar's own must agree with."""
        has_sidecar = not self.packed.string("revisions", file).endswith("|None")
        return has_sidecar and not self.options.caption and self.storage.rules.follows_sidecars

    def _read_rows(self, shard: int, rows: list[Row], wanted: str, warn: bool) -> list[BlobOrError]:
        """Read a member of each sample, and check that their tar still goes with the index."""
        file = self.file_of(shard)
        tar = self.paths[file]
        if self.packed.string("revisions", file).partition("|")[0] != self._tars.revision(tar):
            raise changed_during_run(tar)  # Its keys may now go with other captions.
        index = self._tars.index(tar, warn=warn)
        members, texts = _find_members(tar, index, [row.media_name for row in rows], wanted)
        pairs = zip(rows, texts, strict=True) if self._compares_captions(file) else ()
        compared = [
            (row, text) for row, text in pairs if text and _is_worth_reading(tar, row, text)
        ]
        blobs = self._tars.read_all(tar, members + [text for _, text in compared])
        for (row, _), blob in zip(compared, blobs[len(rows) :], strict=True):
            if isinstance(blob, Blob):
                _require_one_caption(tar, row, blob)
        return blobs[: len(rows)]

    def _sidecar_of(self, tar: str) -> str | None:
        sidecar = None if is_pipe(tar) else sibling_of(tar, ".parquet")
        return sidecar if sidecar and self.storage.exists(sidecar) else None

    def _revision_of(self, tar: str) -> str:
        sidecar, revision = self._sidecar_of(tar), partial(current_revision, self.storage)
        return f"{revision(tar)}|{sidecar and revision(sidecar)}"


class TarRows(RecordRows):
    """A tar's samples with their text and JSON, which a node reads once."""

    def __init__(self, tars: TarReader, path: str) -> None:
        super().__init__(tars.storage, path)
        self.tars = tars
        settings = [path, tars.revision(path), self.storage.max_member_size]
        self.packed = cached_index(
            self.storage, "tar-rows-3", self._scan, settings=settings, shared=True
        )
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
                _require_one_sample(self.path, index, sample.key)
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

    @override
    def where(self, block: Block, row: int) -> str:
        return self.sidecar.where(block, row)


def _find_members(
    tar: str, index: TarIndex, keys: list[str], wanted: str
) -> tuple[list[Member | BadSampleError], list[Member | None]]:
    """Find each sample's member by its kind or extension, such as `depth.png`, and its `txt`."""
    samples = own = index.members_of(keys)
    if infix := wanted.rpartition(".")[0]:
        alike = index.members_of([f"{key}.{infix}" for key in keys])
        samples = [{f"{infix}.{end}": each for end, each in members.items()} for members in alike]
    chosen: dict[tuple[str, ...], str | None] = {}

    def member_of(key: str, members: dict[str, Member]) -> Member:
        _require_one_sample(tar, index, key)
        if (extensions := tuple(members)) not in chosen:
            chosen[extensions] = _matching(f"{tar}:{key}", extensions, wanted)
        if extension := chosen[extensions]:
            return members[extension]
        reason = "truncated tar" if index.cut else "missing member"
        detail = index.cut or f"it has {list(members)}, but no {wanted}"
        raise BadSampleError(f"{tar}:{key}", reason, detail)

    found = list(map(partial(or_error, member_of), keys, samples))
    pairs = zip(found, own, strict=True)
    return found, [
        each.get("txt") if isinstance(member, Member) else None for member, each in pairs
    ]


def _listed_captions(row: Row) -> list[str]:
    return as_list(row.cells[row.rule.sources[0]]) or [""]


def _is_worth_reading(tar: str, row: Row, text: Member) -> bool:
    """Tell whether to compare a `txt` with its sidecar's. A remote one must differ in length."""
    if not (row.rule.sources and is_remote(tar)):
        return bool(row.rule.sources)
    return not 0 <= text.size - len(_listed_captions(row)[0].encode()) <= len("\r\n")


def _require_one_caption(tar: str, row: Row, text: Blob) -> None:
    """Fail if a sample's `txt` is not the caption that its sidecar gave it."""
    listed = _listed_captions(row)
    own = "" if text.content == listed[0].encode() else or_error(decode_caption, text)
    if own and isinstance(own, str) and not is_same_caption(own, listed):
        raise LitDataError(
            f"{tar}:{row.media_name} has two captions: {own[:60]!r} in the tar, and "
            f'{listed[0][:60]!r} in its sidecar. Choose with `columns={{"caption": "txt"}}` or '
            f'`columns={{"caption": "{row.rule.sources[0]}"}}`.'
        )


def _matching(where: str, extensions: Collection[str], wanted: str) -> str | None:
    """Return the one of a sample's extensions that is `wanted`, or is of that kind of file."""
    found = [e for e in extensions if wanted.lower() in (e.lower(), KIND_OF_EXTENSION.get(e))]
    if len(found) > 1:
        raise LitDataError(
            f"{where} has several {wanted} in one sample: {found}. "
            f'Name one with `columns={{"media": "{found[0]}"}}`.'
        )
    return found[0] if found else None


def _doubtful_extras(samples: list[TarSample]) -> dict[str, int]:
    """Count the further images of samples without any text, as those may be meant as samples."""
    bare = (each.members for each in samples if all(media_kind(f".{e}") for e in each.members))
    count = sum("." in extension for members in bare for extension in members)
    return {"images such as a.1.jpg, which count as part of a.jpg": count} if count else {}


def _require_one_sample(tar: str, index: TarIndex, key: str) -> None:
    """Refuse a key that a tar has twice."""
    if key in index.repeated_keys:
        raise BadSampleError(f"{tar}:{key}", _REPEATED, "no caption can be matched with it")


def _encoded(record: dict[str, Any], tar: str) -> bytes:
    try:
        return msgspec.msgpack.encode(record)
    except (UnicodeEncodeError, OverflowError, RecursionError) as error:
        where = f"{tar}:{record[KEY]}"
        raise BadSampleError(where, "rows with an unusable value", str(error)) from error
