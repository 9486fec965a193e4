"""Tables that list loose files: plain ones, and Infinity's JSONL."""

import copy
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from lit_data.arrays import evenly_spaced
from lit_data.credentials import PublicNames, any_has_secrets, unsigned
from lit_data.readers.images.headers import read_header
from lit_data.readers.media import (
    ANIMATION_EXTENSIONS,
    Measures,
    extension_of,
    measure_file,
    media_kind,
)
from lit_data.readers.parquet import ParquetRows
from lit_data.readers.rows import CsvRows, JsonlRows, Record, RowFile
from lit_data.readers.tables import Block
from lit_data.sources.base import Row, Source
from lit_data.sources.captions import CaptionRule, folder_of
from lit_data.sources.columns import USUAL_NAMES, ColumnFinder, Columns
from lit_data.sources.formats import format_of
from lit_data.sources.options import OF_THE_OTHER_KIND, SourceOptions
from lit_data.sources.row_filter import RowFilter
from lit_data.storage.files import Blob, Storage, is_remote, join
from lit_data.storage.index_dir import shared_index
from lit_data.storage.locations import (
    Location,
    find_images,
    is_local_file,
    plain_path,
    require_any,
)
from lit_data.storage.packed import PackedIndex
from lit_data.storage.shard_lists import without_query

INFINITY_CAPTIONS = {"long_caption": 0.8, "text": 0.2}

_FILES_TRIED = 16
_LINES_TRIED = 1000


class LooseSource(Source):
    """A source whose rows name files by their paths."""

    is_sharded = False

    @abstractmethod
    def location(self, file: int) -> Location:
        """Return where the paths of one of the source's own `paths` start from."""

    def path(self, row: Row) -> str:
        """Return where a row's file lies."""
        return self.location(self.file_of(row.shard)).of(row.file)

    def name_of(self, row: Row) -> str:
        """Return a file's `relative_path`, without the secrets of a URL."""
        return self.relative_path(self.file_of(row.shard), row.public_name)

    def relative_path(self, file: int, name: str) -> str:
        """Return a path as it is written, below its table's folder if tables lie in several."""
        folder = "" if self.options.root else self.short_names[file].rpartition("/")[0]
        return join(folder, name) if folder else name

    def read(self, row: Row) -> Blob:
        """Return a row's file."""
        return self.storage.read_sample(self.path(row))

    def read_header(self, row: Row) -> Blob:
        """Return the start of a row's image."""
        return read_header(self.storage, self.path(row))

    @property
    def is_local(self) -> bool:
        """Go by a few rows."""
        return not any(is_remote(self.path(row)) for row in self.examples())

    def examples(self) -> list[Row]:
        """Return a few rows from all over, enough to tell a wrong folder."""
        return list(map(self.row, evenly_spaced(len(self), _FILES_TRIED)))

    def check_files(self) -> None:
        """Fail if none of a few files exists."""
        paths = list(map(self.path, self.examples()))
        require_any(self.storage, paths, "Check the folder that the paths start from.")

    def home_of(self, file: int) -> str:
        """Return the folder in which a file's rows are looked for."""
        return str(self.location(file))

    def file_names(self, file: int, rows: RowFilter, columns: Columns) -> list[str]:
        """Return the paths, and drop the videos among images or the images among videos."""
        names = self._paths_in(file, rows, columns.roles["media"])
        kind = self.options.kind
        is_other = np.array([self._is_other_kind(name) for name in names])
        rows.drop(is_other, OF_THE_OTHER_KIND[kind])
        return names

    def split_keys(self, file: int, block: Block, names: list[str]) -> Sequence[str]:
        """Return the paths, so that all rows of one file share a split."""
        return [self.relative_path(file, name) for name in names]

    def folders_of(self, file: int, names: list[str]) -> list[str]:
        """Count the folders of `relative_path` too."""
        return [folder_of(self.relative_path(file, name)) for name in names]

    def measurer(self, file: int, columns: Columns) -> Callable[[str, str], Measures]:
        """Measure a file by its path."""
        location = self.location(file)
        return lambda _, name: measure_file(self.storage, location.of(name), self.options.kind)

    def _paths_in(self, file: int, rows: RowFilter, column: str) -> list[str]:
        return rows.names(column, exact=True)

    def _is_other_kind(self, name: str) -> bool:
        return media_kind(name) not in (self.options.kind, None)


class _ListedSource(LooseSource):
    """Loose files whose paths were written into tables."""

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

    def public_names(
        self, file: int, table: RowFile, columns: Columns
    ) -> Callable[[list[str]], list[str]]:
        """Go through all of the table's names first, once any is found to have a secret."""

        @cache
        def namer() -> Callable[[str], str]:
            if not self.storage.rules.has_public_ids:
                return unsigned
            again = copy.copy(table)  # It is in the middle of a pass.
            column = columns.roles["media"]
            blocks = (RowFilter(again, each, Counter(), {}) for each in again.blocks([column]))
            return PublicNames(
                [url for rows in blocks for url in self._paths_in(file, rows, column)]
            )

        def public(names: list[str]) -> list[str]:
            if not any_has_secrets(names):
                return names
            location = self.location(file)
            return [namer()(name) if is_remote(location.of(name)) else name for name in names]

        return public

    def _paths_in(self, file: int, rows: RowFilter, column: str) -> list[str]:
        def exists(row: int, name: str) -> bool:
            return is_local_file(self.location(file).of(name))

        return rows.as_written(column, list(map(plain_path, rows.names(column))), exists)

    def _is_searched(self, table: str) -> bool:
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

        paths = shared_index(self.storage, "infinity-examples-1", tables, build).meta["paths"]
        is_first = self.options.searches_as_infinity
        return find_images(self.storage, tables[0], paths, self._working_directory, is_first)


class TableSource(_ListedSource):
    """CSV, TSV, JSONL or Parquet files with a column of paths."""

    kind = "table of loose files"
    names_repeat = True

    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        """Open a table."""
        table = open_rows(self.storage, self.paths[file], self.options)
        if not table.names:
            return table, None
        finder = ColumnFinder(table, self.options)
        return table, finder.columns({"media": finder.media()}, cuts=True)

    def _is_other_kind(self, name: str) -> bool:
        return super()._is_other_kind(name) and extension_of(name) not in ANIMATION_EXTENSIONS


class InfinitySource(_ListedSource):
    """JSONL files with `image_path`, and `h_div_w` or `long_caption`."""

    kind = "Infinity's JSONL"
    stored = ("long_caption_type",)

    def name_of(self, row: Row) -> str:
        """Return `<file name>:<line number from 1>`."""
        name = self.short_names[self.file_of(row.shard)]
        return f"{name}:{self.packed['lines'][row.number]}"

    def relative_path(self, file: int, name: str) -> str:
        """Return a path as it is written, as several files usually share one folder of images."""
        return name

    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        """Open a file. Its captions are drawn as Infinity's are by default."""
        table = JsonlRows(self.storage, self.paths[file])
        if not table.names:
            return table, None
        finder = ColumnFinder(table, self.options)
        roles = {
            "media": finder.media()
            if "media" in self.options.columns
            else finder.require("image_path")
        }
        if "h_div_w" in table.names and not self.options.needs_sizes:
            roles["ratio"] = "h_div_w"
        present = {name: odds for name, odds in INFINITY_CAPTIONS.items() if name in table.names}
        rule = CaptionRule(list(present), list(present.values())) if present else None
        return table, finder.columns(roles, rule, read=self.stored)

    def _is_searched(self, table: str) -> bool:
        return True


def _folder_of(table: str) -> str:
    return without_query(table).rpartition("/")[0]


def open_rows(storage: Storage, path: str, options: SourceOptions) -> RowFile:
    """Open a table of any format."""
    match format_of(storage, path):
        case "parquet":
            return ParquetRows(storage, path)
        case "jsonl":
            return JsonlRows(storage, path)
    media = options.columns.get("media")
    return CsvRows(storage, path, [media] if media else USUAL_NAMES["media"])


def first_records(storage: Storage, path: str) -> Iterator[Record]:
    """Yield the sound ones among the first lines of a JSONL file."""
    lines = islice(JsonlRows(storage, path).records(), _LINES_TRIED)
    return (record for _, record in lines if isinstance(record, dict))


def has_image_path(lines: Iterable[object], keys: Collection[str]) -> bool:
    """Tell whether any of some lines is an object with `image_path` and one of some keys."""
    objects = (line for line in lines if isinstance(line, dict) and "image_path" in line)
    return any(not line.keys().isdisjoint(keys) for line in objects)
