"""Parquet files with the images or videos inside, as Hugging Face's `datasets` writes them."""

import io
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np
from typing_extensions import override

from lit_data.arrays import by_groups
from lit_data.datasets.sharded import Window
from lit_data.errors import BadSampleError, or_error
from lit_data.plans.windows import default_window
from lit_data.readers.media import Measures, measure
from lit_data.readers.parquet import ParquetRows, RowGroup, RowGroupReader
from lit_data.readers.rows import RowFile
from lit_data.sources.cells import STATUS, BlockRows, name_of
from lit_data.sources.columns import ColumnFinder, Columns
from lit_data.sources.options import SourceOptions, usual_columns
from lit_data.sources.source import Measurer, Row, Source
from lit_data.storage.files import Blob, BlobOrError, is_remote
from lit_data.storage.packed import starts_of
from lit_data.storage.shard_cache import open_in_ranges
from lit_data.storage.stamps import stamp_of

_WINDOW_BYTES = 2 * 2**30
_WIDEST_WINDOW = 128
_STAMPED_BYTES = 2**16
_REMEMBERED_GROUPS = 4096


class ParquetSource(Source):
    """A row holds its image or video in a binary column. Its id is `<file>:<row from 0>`.

    Row groups are the shards. The index names each by its number, first row, bytes and column.
    """

    kind = "Parquet with the files inside"
    split_keys_move = True
    waits_for_servers = False  # Row groups are fetched whole.

    @override
    def read_shard(self, shard: int, rows: list[Row]) -> list[BlobOrError]:
        return self._reader.read(self._group_of(shard), [int(row.media_name) for row in rows])

    def read_inside(self, shard: int, wanted: list[tuple[Row, str]]) -> list[BlobOrError]:
        """Read the files that some rows hold in other columns. An empty cell is a missing file."""

        def read(column: str, numbers: list[int]) -> list[BlobOrError]:
            found = self._reader.read(self._group_of(shard, column), numbers)
            return [_named(each, column) if isinstance(each, Blob) else each for each in found]

        numbers = [int(row.media_name) for row, _ in wanted]
        return by_groups(read, [column for _, column in wanted], numbers)

    def window(self, asked: Window) -> Window:
        """Unless a number is asked for, mix about 2 GiB of row groups, which may be tiny."""
        if isinstance(asked, int):
            return asked
        sizes = [int(name.split(" ")[2]) for name in self.packed.strings("shard_names")]
        fitting = _WINDOW_BYTES * len(sizes) // max(sum(sizes), 1)
        return max(default_window(len(sizes)), min(fitting, _WIDEST_WINDOW))

    @override
    def fetch_ahead(self, shards: Sequence[int]) -> None:
        if self._is_remote:
            groups = (self._group_of(n, name) for n in shards for name in self._columns_in(n))
            self._reader.fetch_ahead(list(groups))

    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        """Open a file, to read all its columns that are needed but the large one."""
        table = ParquetRows(self.storage, self.paths[file])
        if not sum(table.row_groups[0]):
            return table, None
        inside = column_of_files(table, self.options)
        if inside is None:
            raise ColumnFinder(table, self.options).no_media()
        usual = usual_columns(table.names, "media")
        paths = next((name for name in usual if not table.holds_bytes(name)), None)
        paths = inside if paths is None and table.has_paths(inside) else paths
        finder = ColumnFinder(table, self.options, paths=paths)
        return table, finder.columns({}, read=[STATUS], inside=inside)

    def paths_of(self, file: int, columns: Columns, rows: BlockRows) -> list[str]:
        """Return the names that the files had before they were packed, if those are known."""
        is_known = self.storage.rules.reads_published_forms
        names = rows.unreported().converted((is_known and columns.paths) or "", name_of)
        return [(name or "").replace("\\", "/") for name in names]

    def media_names(self, file: int, rows: BlockRows, columns: Columns) -> list[str]:
        """Return the rows' numbers, and drop failed downloads."""
        rows.drop_failed_downloads()
        return list(map(str, rows.block.lines))

    @override
    def shards_of(self, file: int, rows: BlockRows, columns: Columns) -> tuple[int, Sequence[str]]:
        counts, sizes = cast(ParquetRows, rows.table).row_groups
        starts = starts_of(counts)
        groups = (starts.searchsorted(np.asarray(rows.block.lines), "right") - 1).tolist()
        names = {n: f"{n} {starts[n]} {sizes[n]} {columns.inside}" for n in set(groups)}
        return file, list(map(names.__getitem__, groups))

    def stamp_of_numbers(self, file: int) -> int:
        """Hash its first image, and its footer, which has the size of every column chunk."""
        with open_in_ranges(self.storage, self.paths[file]) as content:
            head = content.read(_STAMPED_BYTES)
            content.seek(max(len(head), content.seek(0, io.SEEK_END) - _STAMPED_BYTES))
            return stamp_of(head + content.read()) | 1

    def measurer(self, file: int) -> Measurer:
        """Measure a row group at a time."""
        table = ParquetRows(self.storage, self.paths[file])

        def measure_group(number: str, first: str, _: str, column: str) -> dict[int, Any]:
            contents = enumerate(table.contents(int(number), column), int(first))
            return {row: or_error(self._measure, table.path, row, data) for row, data in contents}

        outcome_of = lru_cache(1)(lambda shard: or_error(measure_group, *shard.split(" ", 3)))

        def measure_row(shard: str, row: str) -> Measures:
            outcome = outcome_of(shard)
            found = outcome[int(row)] if isinstance(outcome, dict) else outcome
            if isinstance(found, BadSampleError):
                raise found.with_traceback(None)
            return cast(Measures, found)

        return measure_row

    @override
    def id_of(self, shard: int, name: str) -> str:
        return f"{self.short_names[self.file_of(shard)]}:{name}"

    @cached_property
    def _groups(self) -> dict[tuple[int, str | None], RowGroup]:
        return {}

    @cached_property
    def _is_remote(self) -> bool:
        return any(map(is_remote, self.paths))

    @cached_property
    def _reader(self) -> RowGroupReader:
        return RowGroupReader(self.storage)

    def _measure(self, path: str, row: int, content: bytes | None) -> Measures:
        blob = self.storage.blob(content or b"", f"{path}, row {row}")
        return measure(blob, self.options.kind)

    def _columns_in(self, shard: int) -> list[str | None]:
        """List a row group's columns of files, for `_group_of`. Its first row tells the fields'."""
        if not self.options.fields:
            return [None]
        row = self.row(int(self.packed["shards"].searchsorted(np.int32(shard))))
        files = self.field_files(row).values()
        return [None, *(file.inside for file in files if file and file.inside)]

    def _group_of(self, shard: int, column: str | None = None) -> RowGroup:
        """Return a row group's files in a column, by default the rows' own."""
        if (group := self._groups.get((shard, column))) is None:
            if len(self._groups) >= _REMEMBERED_GROUPS:
                self._groups.clear()
            file = self.file_of(shard)
            number, first_row, _, own = self.packed.string("shard_names", shard).split(" ", 3)
            place = self.paths[file], self.packed.string("revisions", file), column or own
            group = self._groups[shard, column] = RowGroup(*place, int(number), int(first_row))
        return group


def _named(blob: Blob, column: str) -> BlobOrError:
    blob = blob._replace(name=f"{blob.name}, {column}")
    return blob if blob.size else blob.fault("missing file")


def column_of_files(table: ParquetRows, options: SourceOptions) -> str | None:
    """Return the column that holds the images or videos, or None if the table only names them."""
    finder, inside = ColumnFinder(table, options), table.columns_with_bytes()
    if named := options.columns.get("media"):
        column = finder.find(named) or named
        return column if table.holds_bytes(column) else None
    # A binary column of another name, beside the paths, may hold embeddings.
    usual_paths = [name for name in table.names if name not in inside]
    if not inside or (
        not finder.for_role("media", inside) and finder.for_role("media", usual_paths)
    ):
        return None
    if not finder.for_role("media", inside):
        taken = set(map(finder.find, options.fields.values()))
        inside = [name for name in inside if name not in taken] or inside
    return finder.media(inside)
