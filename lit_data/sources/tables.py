"""Tables that list loose files: plain ones, and Infinity's JSONL."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from typing_extensions import override

from lit_data.credentials import PublicNames, any_has_secrets, unsigned
from lit_data.readers.media import ANIMATION_EXTENSIONS
from lit_data.readers.rows import JsonlRows, RowFile
from lit_data.readers.tables import Block
from lit_data.sources.cells import BlockRows
from lit_data.sources.clips import ClipRows
from lit_data.sources.columns import ColumnFinder, Columns
from lit_data.sources.formats import format_of, open_rows
from lit_data.sources.infinity import (
    example_paths,
    find_images,
    infinity_columns,
    infinity_could_read,
)
from lit_data.sources.options import SourceOptions
from lit_data.sources.source import GIVEN_ID, LooseSource, Row
from lit_data.storage.files import Blob, Location, Storage, is_remote
from lit_data.storage.indexes import require_revision
from lit_data.storage.locations import is_local_file, plain_path
from lit_data.storage.shard_lists import without_query


class TableSource(LooseSource):
    """CSV, TSV, JSON, JSONL or Parquet files with a column of paths."""

    kind = "table of loose files"
    names_repeat = is_table = True
    of_either_kind = ANIMATION_EXTENSIONS

    def __init__(self, storage: Storage, paths: Sequence[str], options: SourceOptions) -> None:
        super().__init__(storage, paths, options)
        self._working_directory = str(Path.cwd())
        self._found: dict[str, Location] = {}
        self._opened_at = time.time_ns()

    def _read_file(self, row: Row) -> Blob:
        """Read a row's file. Fail if both it and its table are new, as the caption may be too."""
        blob = super()._read_file(row)
        if blob.status and blob.status.st_ctime_ns > self._opened_at:
            self._require_table(row)
        return blob

    def location(self, file: int) -> Location:
        """Return the `root`, or else the table's folder or where Infinity's images are found."""
        if self.options.root:
            return Location(self.options.root)
        if (folder := _folder_of(self.paths[file])) not in self._found:
            self._found[folder] = self._find_location(folder)
        return self._found[folder]

    @override
    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        table = open_rows(self.storage, self.paths[file], self.options.media_columns)
        if not table.names:
            return table, None
        finds_times = self.options.kind == "videos" and "start" not in self.options.columns
        if finds_times and self.storage.rules.reads_published_forms:
            table = ClipRows.around(table)
        finder = ColumnFinder(table, self.options)
        return table, finder.columns({"media": finder.media()}, cuts=True)

    def public_names(
        self, file: int, table: RowFile, columns: Columns
    ) -> Callable[[list[str]], list[str]]:
        """Once a name has a secret, read all of the table's names, to keep them distinct."""

        @cache
        def namer() -> Callable[[str], str]:
            if not self.storage.rules.has_public_ids:
                return unsigned
            again = copy.copy(table)  # It is in the middle of a pass.
            column = columns.roles["media"]
            blocks = columns.blocks(again, [column])
            return PublicNames(
                [url for rows in blocks for url in self._paths_in(file, rows, column)]
            )

        def public(names: list[str]) -> list[str]:
            if not any_has_secrets(names):
                return names
            location = self.location(file)
            return [namer()(name) if is_remote(location.of(name)) else name for name in names]

        return public

    @override
    def _paths_in(self, file: int, rows: BlockRows, column: str) -> list[str]:
        def exists(row: int, name: str) -> bool:
            return is_local_file(self.location(file).of(name))

        return rows.as_written(column, list(map(plain_path, rows.names(column))), exists)

    def _require_table(self, row: Row) -> None:
        file = self.file_of(row.shard)
        require_revision(self.storage, self.paths[file], self.packed.string("revisions", file))

    def _is_searched(self, table: str) -> bool:
        """Tell whether a table's images are looked for in several folders, as Infinity's are."""
        may_be = self.options.searches_as_infinity and format_of(self.storage, table) == "jsonl"
        return may_be and infinity_could_read(self.storage, table)

    def _find_location(self, folder: str) -> Location:
        """Return where the paths in the tables of one folder start from."""
        tables = [path for path in self.paths if _folder_of(path) == folder]
        if not self._is_searched(tables[0]):
            return Location(folder)
        paths, is_first = example_paths(self.storage, tables), self.options.searches_as_infinity
        return find_images(self.storage, tables[0], paths, self._working_directory, is_first)


class InfinitySource(TableSource):
    """Infinity's JSONL, indexed like any table. Its ids and default captions are Infinity's."""

    kind = "Infinity's JSONL"
    names_repeat, numbers_lines = False, True
    of_either_kind = frozenset()

    def row_id(self, row: Row) -> str:
        """Return `<file name>:<line number from 1>`, unless a column gives the ids."""
        if GIVEN_ID in row.cells:
            return super().row_id(row)
        return f"{self.short_names[self.file_of(row.shard)]}:{self.packed['lines'][row.number]}"

    @override
    def ids_of(self, file: int, block: Block, names: list[str]) -> Sequence[str]:
        return [f"{self.short_names[file]}:{line}" for line in block.lines]

    @override
    def describe_container(self, file: int, container: str) -> tuple[str, str]:
        return describe_folder(container)

    def relative_path(self, file: int, name: str) -> str:
        """Return a path as it is written, as several files usually share one folder of images."""
        return name

    @override
    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        table = JsonlRows(self.storage, self.paths[file])
        return table, infinity_columns(table, self.options) if table.names else None

    @override
    def _is_searched(self, table: str) -> bool:
        return True


def _folder_of(table: str) -> str:
    return without_query(table).rpartition("/")[0]


def describe_folder(folder: str) -> tuple[str, str]:
    """Name a folder of Infinity's images by its last part, as lines are rewritten for a move."""
    return folder.rpartition("/")[2], folder
