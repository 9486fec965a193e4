"""A sample's further files, such as a mask: finding them while indexing, and reading them later."""

import copy
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError, NoDataError, warn
from lit_data.readers.media import extension_of, media_kind
from lit_data.readers.rows import RowFile
from lit_data.sources.cells import BlockRows, name_of
from lit_data.sources.columns import Columns, FieldColumn
from lit_data.sources.options import ANY_EXTENSION
from lit_data.sources.source import FIELD, INSIDE, FieldFile, Row, Source, TarSource
from lit_data.storage.changes import digest_of, stamps_of_texts
from lit_data.storage.files import BlobOrError, Storage, is_remote, join
from lit_data.storage.folders import list_folder
from lit_data.storage.locations import is_relative, plain_path, without_dots
from lit_data.storage.packed import PackedIndex, pack_strings
from lit_data.storage.shard_lists import without_query
from lit_data.storage.stamps import note_content

ARE_FIELDS = "images and videos that are fields of other samples"

_MISSING = ("missing file", "missing member")
_LOCAL_ROWS_TRIED, _REMOTE_ROWS_TRIED = 256, 16


class FieldIndexer:
    """Works out the cell that says where each of a row's fields lies.

    A cell holds a path from the source's `location`, or `INSIDE` and the name of a member or a
    column of the row's own shard. It is None if the row has no such file.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._of_others: set[str] = set()

    def begin(self, file: int, table: RowFile, columns: Columns) -> None:
        """Find the rows of a folder or a tar that are no samples, but other rows' fields.

        A file that another row names stays a sample if it has fields of its own, none of which is
        that file itself.
        """
        self._of_others = set()
        may_name_rows = any(not each.is_member for each in columns.fields.values())
        if not (self.source.lists_every_file and may_name_rows):
            return
        named: dict[str, set[str]] = {}
        keys = [*columns.for_measuring(), *columns.field_keys]
        for rows, names in self.source.scan(file, copy.copy(table), columns, keys):
            cells = self.cells(file, rows, columns, names).values()
            for name, *own in zip(names, *cells, strict=True):
                own = [self._cell_of(name) if self._is_own(file, name, c) else c for c in own if c]
                named[name] = {self._row_named(file, cell) for cell in own}
        by_path = {self._row_named(file, self._cell_of(name)): name for name in named}
        rows_of = {name: set(filter(None, map(by_path.get, own))) for name, own in named.items()}
        taken = {other for name, own in rows_of.items() for other in own - {name}}
        self._of_others = {name for name in taken if name in rows_of[name] or not rows_of[name]}

    def drop_fields_of_others(self, rows: BlockRows, names: list[str]) -> None:
        """Leave out the rows that `begin` has found."""
        if self._of_others:
            rows.drop(np.array([name in self._of_others for name in names]), ARE_FIELDS)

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
                    by_stem[name[: -len(extension_of(name)) - 1]].append(name)
        return self._listings[folder]

    def _is_own(self, file: int, name: str, cell: str) -> bool:
        """Tell whether a loose path with `.*` fits a row's own image or video."""
        own, path = name.rpartition(".")[0] + ANY_EXTENSION, partial(self.source.loose_path, file)
        is_alike = cell.rpartition("/")[2] == own.rpartition("/")[2]
        return is_alike and not cell.startswith(INSIDE) and path(cell) == path(own)

    def _cell_of(self, name: str) -> str:
        """Return a cell that would name a row's own image or video."""
        return INSIDE + name + ANY_EXTENSION if isinstance(self.source, TarSource) else name

    def _row_named(self, file: int, cell: str) -> str:
        """Return what a cell has in common with all others that name the same row."""
        is_inside = cell.startswith(INSIDE)
        return cell.rpartition(".")[0] if is_inside else self.source.loose_path(file, cell)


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


class FieldFiles:
    """Reads the files of some rows' fields, and stamps them for stored features.

    A field's name is also its file's role in `stamped_files`.

    Args:
        source: The indexed source.
        optional: The fields that a row may lack.
    """

    def __init__(self, source: Source, optional: Collection[str] = ()) -> None:
        self.source, self.storage, self.optional = source, source.storage, optional

    def files(self, row: Row) -> Mapping[str, FieldFile | None]:
        """Return where each of a row's fields lies, or None if its cell is empty."""
        return self.source.field_files(row)

    def read(self, rows: Sequence[Row]) -> list[dict[str, BlobOrError]]:
        """Read all fields of some rows. Each shard is opened once."""
        if not any(found := list(map(self.files, rows))):
            return [{}] * len(rows)
        files = list(zip(rows, found, strict=True))
        wanted = [(row, file) for row, own in files for file in own.values() if file]
        blobs = iter(self.source.read_files(wanted))
        return [
            {name: next(blobs) if file else self._lacking(row, name) for name, file in own.items()}
            for row, own in files
        ]

    def is_absent(self, name: str, blob: BlobOrError) -> bool:
        """Tell whether an optional field has no file. If so, that is stamped as an empty one."""
        if name in self.optional and isinstance(blob, BadSampleError) and blob.reason in _MISSING:
            note_content(name, b"")
            return True
        return False

    def read_stamped(self, row: Row, name: str) -> bytes:
        """Return the bytes that a field's stamp is taken of."""
        if self.is_absent(name, blob := self.read([row])[0][name]):
            return b""
        if isinstance(blob, BadSampleError):
            raise blob
        return blob.data

    def stamped_values(self, row: Row) -> dict[str, str]:
        """Return the names of the fields inside a shard, which its revision does not cover."""
        files = self.source.field_files(row).items()
        return {
            f"{n} name": f.inside.removeprefix(row.media_name) for n, f in files if f and f.inside
        }

    def check(self) -> None:
        """Fail if none of some rows has a field's file, as its name is then wrong."""
        source = self.source
        for name, column in source.options.fields.items():
            rows = source.examples(_LOCAL_ROWS_TRIED if source.is_local else _REMOTE_ROWS_TRIED)
            files = [(row, file) for row in rows if (file := source.field_files(row)[name])]
            if not rows or any(source.has_file(*each) for each in files):
                continue
            example = f", such as {files[0][1]}" if files else ""
            problem = f"None of the {len(rows)} rows tried of {source} has its `{name}`{example}."
            if name not in self.optional:
                raise NoDataError(f"{problem} Check {column!r} in `fields`.")
            warn(f"{problem} Check {column!r} in `fields`, unless so few should have one.")

    @property
    def are_remote(self) -> bool:
        """Whether loose files among the fields lie on a server, to go by the first row."""
        has_any = self.source.options.fields and len(self.source)
        files = self.files(self.source.row(0)).values() if has_any else ()
        return any(file and not file.inside and is_remote(file.path) for file in files)

    def _lacking(self, row: Row, name: str) -> BadSampleError:
        return BadSampleError(self.source.row_id(row), _MISSING[0], f"it names no {name}")
