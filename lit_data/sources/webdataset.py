"""WebDataset shards, as img2dataset and video2dataset write them, and their Parquet sidecars."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from typing_extensions import override

from lit_data.errors import BadSampleError, LitDataError, only, or_error
from lit_data.readers.media import KIND_OF_EXTENSION, Measures, measure, media_kind
from lit_data.readers.parquet import ParquetRows
from lit_data.readers.rows import RowFile
from lit_data.readers.tar import Member, TarIndex
from lit_data.readers.text import decode_caption, is_same_caption
from lit_data.sources.cells import STATUS, BlockRows, as_list
from lit_data.sources.columns import WORKED_OUT_SPLIT, ColumnError, ColumnFinder, Columns
from lit_data.sources.options import SPLIT, USUAL_NAMES, CaptionRule, usual_columns
from lit_data.sources.source import OF_THE_OTHER_KIND, Measurer, Row, TarSource
from lit_data.sources.tar_rows import (
    EXTENSIONS,
    KEY,
    REPEATED,
    SidecarRows,
    TarRows,
    has_media,
    is_among,
    require_one_sample,
)
from lit_data.storage.files import Blob, BlobOrError, changed_during_run, is_pipe, is_remote
from lit_data.storage.indexes import current_revision, look_up_all
from lit_data.storage.shard_lists import sibling_of

_SAMPLES_TRIED = 8
_Found = Member | BadSampleError


class WebDatasetSource(TarSource):
    """A row is a sample: one image or video, a `txt` caption, and the keys of a `json` as columns.

    With a sidecar, `00000.parquet` beside `00000.tar`, the rows come from that, if it has `key`.
    Indexing is then spared a pass through the tar, unless it needs a column that the sidecar lacks.
    """

    kind = "WebDataset shards"
    allow_pipes = True  # Shard names come from the user's arguments and folder listings alone.
    lists_every_file = True

    @override
    def read_shard(self, shard: int, rows: list[Row]) -> list[BlobOrError]:
        return self._read_rows(shard, rows, warn=True)

    def read_header(self, row: Row) -> Blob:
        """Read the whole file, but leave any warning about its tar to loading."""
        return only(self._read_rows(row.shard, [row], warn=False))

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
            if isinstance(member, Member) or member.reason == REPEATED:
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
        finder = ColumnFinder(sidecar, options, has_keys=True)
        has_captions = options.caption or usual_columns(sidecar.names, "caption")
        follows = self.storage.rules.follows_sidecars
        with suppress(ColumnError):
            columns = finder.columns({"media": KEY}, read=[STATUS])
            if not self._lacks(columns) and (has_captions or not follows):
                return sidecar, columns
        if not follows:
            return self._open_tar(tar)
        joined = SidecarRows(sidecar, self._rows_of(tar))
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
            for extensions in (each for each, media in found.items() if not self._is_main(media)):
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

    def _is_main(self, member: str | None) -> bool:
        """Tell whether a sample's only image is its own, and not a field's such as `source.jpg`."""
        if not member or "." not in member or member.lower() == self._wanted.lower():
            return bool(member)
        return not is_among(member, self.options.fields.values())

    def _if_main(self, tar: str, row: Row, found: _Found) -> _Found:
        if not isinstance(found, Member) or self._is_main(found.name[len(row.media_name) + 1 :]):
            return found
        return BadSampleError(f"{tar}:{row.media_name}", "missing member", "it has only its fields")

    def _rows_of(self, tar: str) -> TarRows:
        return TarRows(self._tars, tar, self._wanted, self.options.fields.values())

    def _open_tar(self, tar: str) -> tuple[RowFile, Columns | None]:
        if not (table := self._rows_of(tar)).names:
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
        finder = ColumnFinder(table, self.options, own, has_keys=True)
        if not tar_captions:
            return finder.columns({"media": KEY}, read=read)
        first = "txt" if "txt" in table.names else finder.for_role("caption", table.names)
        if not first and self.storage.rules.reads_published_forms:
            first = next(
                (
                    n
                    for n in table.further_names
                    if n.removesuffix(".txt") in USUAL_NAMES["caption"]
                ),
                None,
            )
        columns = finder.columns({"media": KEY}, CaptionRule([first]) if first else None, read)
        others = [name for name in usual_columns(table.names, "caption") if name != first]
        if len(others) != 1 or not self.storage.rules.follows_sidecars:
            return columns
        must_agree = isinstance(table, TarRows) and table.packed.meta["has_caption_members"]
        return columns._replace(other_captions={others[0]: must_agree})

    def _lacks(self, columns: Columns) -> bool:
        """Tell whether the tar may have a column that is asked for, even one that has a default."""
        asked = self.options.filter_and_keep_columns
        return bool(columns.absent) or (SPLIT in asked and WORKED_OUT_SPLIT in columns.found)

    def _compares_captions(self, file: int) -> bool:
        """Tell whether a shard's captions are a sidecar's, which the tar's own must agree with."""
        has_sidecar = not self.packed.string("revisions", file).endswith("|None")
        return has_sidecar and not self.options.caption and self.storage.rules.follows_sidecars

    def _read_rows(self, shard: int, rows: list[Row], warn: bool) -> list[BlobOrError]:
        """Read each sample's image or video, and check that their tar still goes with the index."""
        file = self.file_of(shard)
        tar = self.paths[file]
        if self.packed.string("revisions", file).partition("|")[0] != self._tars.revision(tar):
            raise changed_during_run(tar)  # Its keys may now go with other captions.
        index = self._tars.index(tar, warn=warn)
        members, texts = _find_members(tar, index, [row.media_name for row in rows], self._wanted)
        if self.options.fields:
            members = [self._if_main(tar, *each) for each in zip(rows, members, strict=True)]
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


def _find_members(
    tar: str, index: TarIndex, keys: list[str], wanted: str
) -> tuple[list[_Found], list[Member | None]]:
    """Find each sample's member by its kind or extension, such as `depth.png`, and its `txt`."""
    samples = own = index.members_of(keys)
    if infix := wanted.rpartition(".")[0]:
        alike = index.members_of([f"{key}.{infix}" for key in keys])
        samples = [{f"{infix}.{end}": each for end, each in members.items()} for members in alike]
    elif index.infixes:
        samples = [
            each if has_media(each) else _named_members(index, key) | each
            for key, each in zip(keys, own, strict=True)
        ]
    chosen: dict[tuple[str, ...], str | None] = {}

    def member_of(key: str, members: dict[str, Member]) -> Member:
        require_one_sample(tar, index, key, members)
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


def _named_members(index: TarIndex, key: str) -> dict[str, Member]:
    """Return a sample's members such as `image.png`."""
    found = index.members_of([f"{key}.{infix}" for infix in index.infixes])
    pairs = zip(index.infixes, found, strict=True)
    return {f"{infix}.{end}": each for infix, own in pairs for end, each in own.items()}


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
    if not has_media(extensions):
        found = found or [each for each in extensions if media_kind(each) == wanted]
    if len(found) > 1:
        raise LitDataError(
            f"{where} has several {wanted} in one sample: {found}. "
            f'Name one with `columns={{"media": "{found[0]}"}}`.'
        )
    return found[0] if found else None
