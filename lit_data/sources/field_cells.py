"""Finding each row's further files while indexing, and the rows that are only such files."""

import copy
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from itertools import compress
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError, NoDataError
from lit_data.readers.media import media_kind
from lit_data.readers.rows import RowFile
from lit_data.sources.cells import BlockRows, name_of, stem_of
from lit_data.sources.columns import Columns, FieldColumn
from lit_data.sources.options import ANY_EXTENSION
from lit_data.sources.source import FIELD, INSIDE, Source, TarSource
from lit_data.storage.changes import digest_of, stamps_of_texts
from lit_data.storage.files import Storage, join
from lit_data.storage.folders import list_folder
from lit_data.storage.locations import is_relative, plain_path, without_dots
from lit_data.storage.packed import PackedIndex, pack_strings
from lit_data.storage.shard_lists import without_query

ARE_FIELDS = "images and videos that are fields of other samples"

_PLACEHOLDER = re.compile(r"\{(?:stem|key)(?::[^{}]*)?\}")


class FieldIndexer:
    """Works out the cell that says where each of a row's fields lies.

    A cell holds a path from the source's `location`, or `INSIDE` and the name of a member or a
    column of the row's own shard. It is None if the row has no such file.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._listings: dict[str, dict[str, list[str]]] = {}

    def cells(
        self, file: int, rows: BlockRows, columns: Columns, names: list[str]
    ) -> dict[str, list[Any]]:
        """Return the cells of a block's fields, given its `media_names`."""
        found = {}
        for field, column in columns.fields.items():
            cells = self._as_written(rows, column, names)
            if any(cell and cell.endswith(ANY_EXTENSION) for cell in cells):
                cells = self._with_extensions(file, rows, field, cells, names)
            found[FIELD + field] = cells
        return found

    @property
    def folders(self) -> list[str]:
        """Those that have been listed for a `.*`."""
        return list(self._listings)

    def watched(self) -> dict[str, Array]:
        """Return the arrays by which `have_same_files` tells that a listed folder has changed."""
        digests = _digests(self.source.storage, self.folders)
        return pack_strings("listed", self.folders) | pack_strings("lists", digests)

    def _as_written(self, rows: BlockRows, column: FieldColumn, names: list[str]) -> list[Any]:
        if column.is_member:
            return [f"{INSIDE}{name}.{column.text}" for name in names]
        if not (column.key or column.is_template):
            return [INSIDE + column.text] * len(names)
        texts = rows.converted(column.key, name_of) if column.key else [column.text] * len(names)
        texts = [text and plain_path(text) for text in texts]
        if column.is_template:
            texts = [text and _beside(name, text) for name, text in zip(names, texts, strict=True)]
        if not isinstance(self.source, TarSource):
            return texts
        # Only the user's own template leads out of a tar, and never a name that the data holds.
        may_leave = column.is_template and _leaves(os.path.expanduser(column.text))  # noqa: PTH111
        return [text and (text if may_leave and _leaves(text) else INSIDE + text) for text in texts]

    def _with_extensions(
        self, file: int, rows: BlockRows, field: str, cells: list[Any], names: list[str]
    ) -> list[Any]:
        """Complete the loose paths that end in `.*`, and drop the rows that several files fit.

        It never stands for a row's own file. A tar's members are looked up when they are read.
        """
        found, several = list(cells), dict[int, list[str]]()
        for row, (cell, name) in enumerate(zip(cells, names, strict=True)):
            if not (cell and cell.endswith(ANY_EXTENSION)) or cell.startswith(INSIDE):
                continue
            folder, _, stem = self.source.loose_path(file, cell[:-2]).rpartition("/")
            fitting = self._listing(folder).get(stem, [])
            if self._is_own(file, name, cell):
                fitting = [each for each in fitting if each != name.rpartition("/")[2]]
            if len(fitting) > 1:
                several[row] = fitting
            elif fitting:
                found[row] = cell[:-2] + fitting[0][len(stem) :]
        if kept := [row for row in several if rows.kept[row]]:
            fault = f"it may be any of {several[kept[0]]}; keep one, or name the extension"
            rows.drop(np.isin(np.arange(len(cells)), kept), f"rows with several {field}", fault)
        return found

    def _listing(self, folder: str) -> dict[str, list[str]]:
        """Return a folder's images, and beside videos its videos too, by their stems."""
        if folder not in self._listings:
            by_stem = self._listings[folder] = defaultdict(list)
            for name in _files_in(self.source.storage, folder):
                if media_kind(name) in ("images", self.source.options.kind):
                    by_stem[stem_of(name)].append(name)
        return self._listings[folder]

    def _is_own(self, file: int, name: str, cell: str) -> bool:
        """Tell whether a loose path with `.*` fits a row's own image or video."""
        own, path = name.rpartition(".")[0] + ANY_EXTENSION, partial(self.source.loose_path, file)
        is_alike = cell.rpartition("/")[2] == own.rpartition("/")[2]
        return is_alike and not cell.startswith(INSIDE) and path(cell) == path(own)


class FieldRows:
    """Finds the rows of a folder or a tar that are no samples, but files of fields.

    Such a row either lies where a template puts its files and is named like them, or is named in
    another row's cell and names no other file itself.
    """

    def __init__(self, indexer: FieldIndexer) -> None:
        self.source, self._indexer = indexer.source, indexer
        self._named: set[str] = set()
        self._fits_all: dict[str, bool] = {}

    def begin(self, file: int, table: RowFile, columns: Columns) -> None:
        """Note the rows that the columns of an opened file name."""
        fields = {n: each for n, each in columns.fields.items() if not self._pattern_of(each)}
        self._named, without_fields = set(), set[str]()
        if not (fields and self.source.lists_every_file):
            return
        columns = columns._replace(fields=fields)
        has_templates = any(each.is_template for each in fields.values())
        keys = [*columns.for_measuring(), *columns.field_keys]
        for rows, names in self.source.scan(file, copy.copy(table), columns, keys):
            cells = self._indexer.cells(file, rows, columns, names).values()
            for name, *own in zip(names, *cells, strict=True):
                path = self._path_of(file, name)
                named = {self._path_of(file, _as_row(cell)) for cell in own if cell}
                self._named |= named - {path}
                is_own = not named.isdisjoint([path, stem_of(path) + ANY_EXTENSION])
                if not named or (is_own and has_templates):
                    without_fields.add(path)
        self._named &= without_fields

    def drop(self, file: int, rows: BlockRows, columns: Columns, names: list[str]) -> None:
        """Leave such rows out of a block, given its `media_names`."""
        if self._named:
            rows.drop(np.array([self._path_of(file, n) in self._named for n in names]), ARE_FIELDS)
        for field, column in columns.fields.items() if self.source.lists_every_file else ():
            fit = self._fitting(file, column, names)
            if field not in self._fits_all and (fit & rows.kept).any():
                self._fits_all[field] = not (~fit & rows.kept).any() and self._is_all(field, column)
            if not self._fits_all.get(field):
                rows.drop(fit, ARE_FIELDS)

    def _fitting(self, file: int, column: FieldColumn, names: list[str]) -> Array:
        """Tell which rows have a path that a field's template gives."""
        if not (found := self._pattern_of(column)):
            return np.zeros(len(names), bool)

        way, pattern = found

        @cache
        def holds_fields(folder: str) -> bool:
            own = f"{folder}/a".lstrip("/")
            return self._path_of(file, own) == self._path_of(file, _beside(own, f"{way}a"))

        parts = (name.rpartition("/") for name in names)
        fit = [bool(pattern.fullmatch(name)) and holds_fields(at) for at, _, name in parts]
        return np.array(fit, bool)

    def _pattern_of(self, column: FieldColumn) -> tuple[str, re.Pattern[str]] | None:
        """Return the folder of a template that needs only a row's name, and its files' names."""
        text = f"{{key}}.{column.text}" if column.is_member else plain_path(column.text)
        folder, slash, name = text.rpartition("/")
        needs_columns = "{" in folder + _PLACEHOLDER.sub("", name)
        if needs_columns or not (column.is_member or column.is_template):
            return None
        extension = r"\.[^.]+" if name.endswith(ANY_EXTENSION) else ""
        name = name.removesuffix(ANY_EXTENSION)
        if isinstance(self.source, TarSource):  # Its rows go by keys.
            name, extension = name if extension else stem_of(name), ""
        pattern = ".+".join(map(re.escape, _PLACEHOLDER.split(name))) + extension
        return folder + slash, re.compile(pattern, re.IGNORECASE | re.DOTALL)

    def _is_all(self, field: str, column: FieldColumn) -> bool:
        """Tell whether a template fits every row, and so tells no fields from samples."""
        if column.is_member and "." not in column.text:
            return True
        by_stem: dict[str, str] = {}
        for file in range(len(self.source.paths)):
            table, columns = self.source.open_file(file)
            keys = columns.for_measuring() if columns else []
            for rows, names in self.source.scan(file, table, columns, keys) if columns else ():
                kept = list(compress(names, rows.kept.tolist()))
                if not self._fitting(file, column, kept).all():
                    return False
                for path in (self._path_of(file, name) for name in kept):
                    if (other := by_stem.setdefault(stem_of(path), path)) != path:
                        raise LitDataError(
                            f"Either of {other} and {path} may be the other's `{field}`. Name the "
                            "extension in `fields`, or give a glob of the main files."
                        )
        return True

    def _path_of(self, file: int, name: str) -> str:
        return self.source.loose_path(file, name)


def _as_row(cell: str) -> str:
    """Return the name that a field's file has as a row. In a tar that is its key."""
    return cell[1:].rpartition(".")[0] if cell.startswith(INSIDE) else cell


def have_same_files(storage: Storage, index: PackedIndex) -> bool:
    """Tell whether the folders that were listed for a `.*` still have the same names in them."""
    return list(index.strings("lists")) == _digests(storage, index.strings("listed"))


def _digests(storage: Storage, folders: Iterable[str]) -> list[str]:
    return [digest_of(stamps_of_texts(["\0".join(_files_in(storage, f))])) for f in folders]


def _files_in(storage: Storage, folder: str) -> list[str]:
    try:
        return list_folder(storage, folder).files
    except NoDataError:
        return []


def _beside(name: str, path: str) -> str:
    """Follow a path from the folder of a row's image or video."""
    folder = without_query(name).rpartition("/")[0]
    path = os.path.expanduser(path) if path.startswith("~/") else path  # noqa: PTH111
    return without_dots(join(folder, path) if folder else path)


def _leaves(path: str) -> bool:
    return path.startswith("../") or not is_relative(path)
