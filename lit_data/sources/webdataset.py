"""WebDataset shards, as img2dataset and video2dataset write them."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.readers.media import KIND_OF_EXTENSION, Measures, decode_caption, measure
from lit_data.readers.parquet import ParquetRows
from lit_data.readers.rows import RowFile
from lit_data.readers.tar_index import Member, TarIndex, TarSample
from lit_data.sources.base import Row
from lit_data.sources.captions import CaptionRule, is_same_caption
from lit_data.sources.columns import ColumnError, ColumnFinder, Columns
from lit_data.sources.one_split import SPLIT
from lit_data.sources.options import OF_THE_OTHER_KIND
from lit_data.sources.row_filter import STATUS, RowFilter
from lit_data.sources.tar_rows import EXTENSIONS, KEY, JoinedRows, TarRows, require_one_sample
from lit_data.sources.tars import TarSource
from lit_data.storage.files import Blob, changed_during_run, is_pipe, is_remote
from lit_data.storage.index_cache import current_revision, look_up_all
from lit_data.storage.shard_lists import sibling_of

_SAMPLES_TRIED = 8


class WebDatasetSource(TarSource):
    """A row is a sample: one image or video, a `txt` caption, and the keys of a `json` as columns.

    With a sidecar, `00000.parquet` beside `00000.tar`, the rows come from that, if it has `key`.
    Indexing is then spared a pass through the tar, unless it needs a column that the sidecar lacks.
    """

    kind = "WebDataset shards"
    allow_pipes = True  # Shard names come from the user's arguments and folder listings alone.

    def read(self, row: Row) -> Blob:
        """Return a sample's image or video."""
        return self._read_row(row, warn=True)

    def read_header(self, row: Row) -> Blob:
        """Do the same, but leave any warning about the tar to loading."""
        return self._read_row(row, warn=False)

    @property
    def needs_probe(self) -> bool:
        """Count the captions of sidecars too."""
        return super().needs_probe or any(map(self._compares_captions, range(len(self.paths))))

    def tar_path(self, shard: int) -> str:
        """Return a shard's path, URL or command."""
        return self.paths[self.file_of(shard)]

    def tar_name(self, shard: int) -> str:
        """Return a shard's path below the folder that all share."""
        return self.short_names[self.file_of(shard)]

    def check_files(self) -> None:
        """Fail unless the first tar has what its first rows say."""
        faults = []
        for row in map(self.row, range(min(len(self), _SAMPLES_TRIED))):
            try:
                tar = self.tar_path(row.shard)
                self._media_in(tar, self._sample(self.tars.index(tar, warn=False), row.file))
                return
            except BadSampleError as error:
                faults.append(error)
        raise LitDataError(
            f"The first {len(faults)} rows name no {self.options.kind} in their tar, such as "
            f"{faults[0]}. Check `frames`, and that each sidecar belongs to its tar."
        )

    def revisions(self) -> list[str]:
        """Cover each tar and its sidecar."""
        return look_up_all(self._revision_of, self.paths)

    def is_slow_to_index(self, table: RowFile, columns: Columns | None) -> bool:
        """Count a shard without a sidecar too, as it has to be read."""
        return not isinstance(table, ParquetRows) or super().is_slow_to_index(table, columns)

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
        joined = JoinedRows(sidecar, TarRows(self.tars, tar))
        return joined, self._columns_of(
            joined, sidecar.names, takes_own=not has_captions, read=[STATUS]
        )

    def file_names(self, file: int, rows: RowFilter, columns: Columns) -> list[str]:
        """Return the keys, and drop failed downloads and samples without an image or a video."""
        cells = rows.block.columns
        if STATUS in columns.read:
            rows.drop_failed_downloads()
        if EXTENSIONS in cells:
            where, kind = rows.table.path, self.options.kind
            found = {each: self._media_of(where, each.split()) for each in set(cells[EXTENSIONS])}
            for extensions in (each for each, media in found.items() if not media):
                reason = f"samples of {extensions} without {self._wanted}"
                if any(KIND_OF_EXTENSION.get(e, kind) != kind for e in extensions.split()):
                    reason = OF_THE_OTHER_KIND[kind]
                rows.drop(np.array(cells[EXTENSIONS]) == extensions, reason)
        return rows.names(KEY, exact=True)

    def measurer(self, file: int, columns: Columns) -> Callable[[str, str], Measures]:
        """Measure a sample by its key."""
        return lambda _, key: measure(self._read_key(self.paths[file], key)[0], self.options.kind)

    @cached_property
    def _wanted(self) -> str:
        return self.options.columns.get("media") or self.options.kind

    def _open_tar(self, tar: str) -> tuple[RowFile, Columns | None]:
        if not (table := TarRows(self.tars, tar)).names:
            return table, None
        columns = self._columns_of(table, table.names, takes_own=not self.options.caption, read=[])
        return table, columns._replace(read=[EXTENSIONS])

    def _columns_of(
        self, table: RowFile, own: list[str], takes_own: bool, read: list[str]
    ) -> Columns:
        """With `takes_own`, a caption is the sample's `txt`, or else `caption` or its JSON's."""
        finder = ColumnFinder(table, self.options, own)
        if not takes_own:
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
        asked = {*self.options.keep, *(each.column for each in self.options.filters.all())}
        return bool(columns.absent) or (SPLIT in asked and SPLIT not in columns.named)

    def _compares_captions(self, file: int) -> bool:
        has_sidecar = not self.packed.string("revisions", file).endswith("|None")
        return has_sidecar and not self.options.caption and self.storage.rules.follows_sidecars

    def _read_row(self, row: Row, warn: bool) -> Blob:
        file = self.file_of(row.shard)
        tar = self.paths[file]
        if self.packed.string("revisions", file).partition("|")[0] != self.tars.revision(tar):
            raise changed_during_run(tar)  # Its keys may now go with other captions.
        blob, text = self._read_key(tar, row.file, warn=warn)
        if text and row.rule.sources and self._compares_captions(file):
            self._require_one_caption(tar, row, text)
        return blob

    def _require_one_caption(self, tar: str, row: Row, text: Member) -> None:
        """Fail if a sample's `txt` is not the caption that its sidecar gave it."""
        column = row.rule.sources[0]
        listed = cell if isinstance(cell := row.cells[column], list) else [cell or ""]
        is_as_long = 0 <= text.size - len(listed[0].encode()) <= len("\r\n")
        if is_as_long and is_remote(tar):  # Not worth a request for each sample.
            return
        own = or_error(decode_caption, self.tars.read(tar, text))
        if own and isinstance(own, str) and not is_same_caption(own, listed):
            raise LitDataError(
                f"{tar}:{row.file} has two captions: {own[:60]!r} in the tar, and "
                f'{listed[0][:60]!r} in its sidecar. Choose with `columns={{"caption": "txt"}}` or '
                f'`columns={{"caption": "{column}"}}`.'
            )

    def _read_key(self, tar: str, key: str, warn: bool = True) -> tuple[Blob, Member | None]:
        """Return a sample's image or video, and its `txt` member."""
        index = self.tars.index(tar, warn=warn)
        require_one_sample(tar, index, key)
        sample = self._sample(index, key)
        own = index.sample(key) if "." in self._wanted else sample
        blob = self.tars.read(tar, sample.members[self._media_in(tar, sample)])
        return blob, own.members.get("txt")

    def _sample(self, index: TarIndex, key: str) -> TarSample:
        """Return a key's members, or for a `media` such as `depth.png` those like it."""
        infix = self._wanted.rpartition(".")[0]
        if not infix:
            return index.sample(key)
        members = index.sample(f"{key}.{infix}").members
        return TarSample(key, {f"{infix}.{ending}": each for ending, each in members.items()})

    def _media_in(self, tar: str, sample: TarSample) -> str:
        if extension := self._media_of(f"{tar}:{sample.key}", sample.members):
            return extension
        cut = self.tars.index(tar, warn=False).cut
        detail = cut or f"it has {list(sample.members)}, but no {self._wanted}"
        raise BadSampleError(
            f"{tar}:{sample.key}", "truncated tar" if cut else "missing member", detail
        )

    def _media_of(self, where: str, extensions: Collection[str]) -> str | None:
        found = [
            e for e in extensions if self._wanted.lower() in (e.lower(), KIND_OF_EXTENSION.get(e))
        ]
        if len(found) > 1:
            raise LitDataError(
                f"{where} has several {self._wanted} in one sample: {found}. "
                f'Name one with `columns={{"media": "{found[0]}"}}`.'
            )
        return found[0] if found else None

    def _sidecar_of(self, tar: str) -> str | None:
        sidecar = None if is_pipe(tar) else sibling_of(tar, ".parquet")
        return sidecar if sidecar and self.storage.exists(sidecar) else None

    def _revision_of(self, tar: str) -> str:
        sidecar, revision = self._sidecar_of(tar), partial(current_revision, self.storage)
        return f"{revision(tar)}|{sidecar and revision(sidecar)}"
