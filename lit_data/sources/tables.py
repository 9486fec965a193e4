"""Tables that list loose files: plain ones, and Infinity's JSONL."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from typing_extensions import override

from lit_data.arrays import evenly_spaced
from lit_data.credentials import PublicNames, any_has_secrets, unsigned
from lit_data.readers.media import ANIMATION_EXTENSIONS
from lit_data.readers.rows import JsonlRows, RowFile
from lit_data.sources.cells import BlockRows
from lit_data.sources.columns import CaptionRule, ColumnFinder, Columns, SourceOptions
from lit_data.sources.formats import first_records, format_of, has_image_path, open_rows
from lit_data.sources.source import LooseSource
from lit_data.storage.files import Location, Storage, is_remote
from lit_data.storage.indexes import cached_index
from lit_data.storage.locations import find_images, is_local_file, plain_path
from lit_data.storage.packed import PackedIndex
from lit_data.storage.shard_lists import without_query

INFINITY_CAPTIONS = {"long_caption": 0.8, "text": 0.2}

_FILES_TRIED = 16


class TableSource(LooseSource):
    """CSV, TSV, JSONL or Parquet files with a column of paths."""

    kind = "table of loose files"
    names_repeat = True
    of_either_kind = ANIMATION_EXTENSIONS

    def __init__(self, storage: Storage, paths: Sequence[str], options: SourceOptions) -> None:
        super().__init__(storage, paths, options)
        self._working_directory = str(Path.cwd())
        self._found: dict[str, Location] = {}

    def location(self, file: int) -> Location:
        """Return the `root`, or else the table's folder or where Infinity's images are found."""
        if self.options.root:
            return Location(self.options.root)
        if (folder := _folder_of(self.paths[file])) not in self._found:
            tables = [path for path in self.paths if _folder_of(path) == folder]
            is_searched = self._is_searched(tables[0])
            self._found[folder] = self._find_images(tables) if is_searched else Location(folder)
        return self._found[folder]

    @override
    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        table = open_rows(self.storage, self.paths[file], self.options)
        if not table.names:
            return table, None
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
            blocks = (BlockRows(again, each) for each in again.blocks([column]))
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

    def _is_searched(self, table: str) -> bool:
        """Tell whether a table's images are looked for in several folders, as Infinity's are."""
        may_be = self.options.searches_as_infinity and format_of(self.storage, table) == "jsonl"
        return may_be and has_image_path(first_records(self.storage, table), INFINITY_CAPTIONS)

    def _find_images(self, tables: Sequence[str]) -> Location:
        def build() -> PackedIndex:
            lines = (
                line for table in tables for _, line in JsonlRows(self.storage, table).records()
            )
            written = (line.get("image_path") for line in lines if isinstance(line, dict))
            paths = [path for path in written if path and isinstance(path, str)]
            some = [plain_path(paths[n]) for n in evenly_spaced(len(paths), _FILES_TRIED)]
            return PackedIndex({}, {"paths": some, "private": any_has_secrets(some)})

        index = cached_index(self.storage, "infinity-examples-1", build, files=tables, shared=True)
        paths, is_first = index.meta["paths"], self.options.searches_as_infinity
        return find_images(self.storage, tables[0], paths, self._working_directory, is_first)


class InfinitySource(TableSource):
    """JSONL files with `image_path`, and `h_div_w` or `long_caption`."""

    kind = "Infinity's JSONL"
    names_repeat, numbers_lines = False, True
    of_either_kind = frozenset()

    def sample_id(self, number: int) -> str:
        """Return `<file name>:<line number from 1>`."""
        name = self.short_names[self.file_of(self.packed["shards"][number])]
        return f"{name}:{self.packed['lines'][number]}"

    def relative_path(self, file: int, name: str) -> str:
        """Return a path as it is written, as several files usually share one folder of images."""
        return name

    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        """Open a file. Its captions are drawn as Infinity's are by default."""
        table = JsonlRows(self.storage, self.paths[file])
        if not table.names:
            return table, None
        finder, is_named = ColumnFinder(table, self.options), "media" in self.options.columns
        roles = {"media": finder.media() if is_named else finder.require("image_path")}
        if "h_div_w" in table.names and not self.options.needs_sizes:
            roles["ratio"] = "h_div_w"
        present = {name: odds for name, odds in INFINITY_CAPTIONS.items() if name in table.names}
        rule = CaptionRule(list(present), list(present.values())) if present else None
        stored = ["long_caption_type"] * ("long_caption_type" in table.names)
        return table, finder.columns(roles, rule)._replace(stored=stored)

    @override
    def _is_searched(self, table: str) -> bool:
        return True


def _folder_of(table: str) -> str:
    return without_query(table).rpartition("/")[0]
