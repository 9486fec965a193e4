"""Reading Parquet: its columns in blocks, and the files inside it one by one."""

import io
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import deflate
import msgspec
from typing_extensions import override

from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.readers.rows import BLOCK_ROWS, RowFile
from lit_data.readers.tables import Block
from lit_data.storage.cache_folder import DamageError
from lit_data.storage.files import Blob, BlobOrError, Storage, Unread, is_remote
from lit_data.storage.indexes import digest, require_revision
from lit_data.storage.samples import LARGEST_FETCHED_AT_ONCE
from lit_data.storage.shard_cache import CopyCache, Prefetcher, open_in_ranges, read_at, regrouped

MAGIC = b"PAR1"

_BUFFER_SIZE = 4 * 2**20  # Without one, pyarrow reads a row group of any size into memory.
_FILES_AT_A_TIME = _OPEN_FOOTERS = 16
_WRITE_SIZE = 32 * 2**20
_BYTES = "\0bytes"
_BINARY = ("binary", "large_binary", "binary_view")
_ITEM = re.compile(r"(.+)\.(\d{1,9})")
_EXTENT = struct.Struct("<qqIQ")


class _Place(NamedTuple):
    """A column, and of a `{bytes, path}` one part. In a list of files, `item` is one's place."""

    column: str
    part: str | None
    item: int | None = None


class ParquetRows(RowFile):
    """A Parquet file. Hugging Face's `{bytes, path}` columns read as their paths.

    `contents` reads a list of one file as that file. Of a longer one, `images.0` is the first.
    """

    is_typed = True

    @property
    @override
    def names(self) -> list[str]:
        return list(self._schema.names)

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        """Yield some columns. Rows are numbered from 0."""
        if not names:
            count = self._metadata.num_rows
            yield from (
                Block(range(count)[n:][:BLOCK_ROWS], {}) for n in range(0, count, BLOCK_ROWS)
            )
            return
        has_files = any(name.endswith(_BYTES) for name in names)
        yield from self._blocks(names, _FILES_AT_A_TIME if has_files else BLOCK_ROWS)

    def first_cells(self, count: int, names: Sequence[str] | None = None) -> dict[str, list[Any]]:
        """Read no more than those rows, and no column of bytes."""
        plain = [
            name
            for name in names or self.names
            if self._is_struct(name) or not self.holds_bytes(name)
        ]
        block = next(self._blocks(plain, count), None) if plain else None
        return block.columns if block else {}

    def to_keep(self, name: str, is_media: bool) -> str:
        """Of a `{bytes, path}` column choose the bytes, or for the media column any paths."""
        if not self._is_struct(name) or self._lacks(name, "bytes"):
            return name
        return name if is_media and not self._lacks(name, "path") else name + _BYTES

    def class_names(self, name: str) -> list[str] | None:
        """Return the names of a column that `datasets` wrote as a `ClassLabel`."""
        with suppress(LookupError, TypeError, ValueError):
            written = msgspec.json.decode(self._schema.metadata[b"huggingface"])
            if (feature := written["info"]["features"][name])["_type"] == "ClassLabel":
                return list(map(str, feature["names"]))
        return None

    @override
    def where(self, block: Block, row: int) -> str:
        return f"{self.path}, row {block.lines[row]}"

    def columns_with_bytes(self) -> list[str]:
        """Return the columns that can hold a file, or failing that a list of files."""
        found = list(filter(self.holds_bytes, self.names))
        return [name for name in found if not _is_list(self._schema.field(name).type)] or found

    def has_paths(self, name: str) -> bool:
        """Tell whether a column of files has their names too."""
        place = self._place_of(name)
        return bool(place.part) and not self._lacks(place.column, "path")

    def holds_bytes(self, name: str) -> bool:
        """Tell whether a column, or an item of one, holds files."""
        place = self._place_of(name)
        if place.column not in self.names or place.part is None:
            return place.column in self.names and str(self._item_type(place.column)) in _BINARY
        return not self._lacks(place.column, "bytes")  # `datasets` leaves out those of loose files.

    def may_hold_bytes(self, name: str) -> bool:
        """Tell the same of a column that may be empty in all of the first rows."""
        place = self._place_of(name)
        return self.holds_bytes(name) or bool(place.part and self._lacks(place.column, "path"))

    @cached_property
    def row_groups(self) -> tuple[list[int], list[int]]:
        """The row groups' counts of rows, and of bytes."""
        groups = list(map(self._metadata.row_group, range(self._metadata.num_row_groups)))
        return [group.num_rows for group in groups], [group.total_byte_size for group in groups]

    def contents(self, group: int, name: str) -> Iterator[bytes | None]:
        """Yield the files of a row group. If it cannot be decoded, its rows are bad samples."""
        place = self._place_of(name + _BYTES)
        leaves, is_list = [self._leaf_of(place)], _is_list(self._schema.field(place.column).type)
        with self._opened(group) as file:
            for batch in file.iter_batches(_FILES_AT_A_TIME, [group], leaves, use_threads=False):
                files = _values(batch, place)
                yield from map(partial(self._only_file, name), files) if is_list else files

    @cached_property
    def _metadata(self) -> Any:
        with self._opened() as file:
            return file.metadata

    @cached_property
    def _schema(self) -> Any:
        return self._metadata.schema.to_arrow_schema()

    @contextmanager
    def _opened(self, group: int | None = None) -> Iterator[Any]:
        import pyarrow.parquet  # Slow to import, and other data never needs it.

        with open_in_ranges(self.storage, self.path) as content:
            try:
                yield pyarrow.parquet.ParquetFile(
                    content,
                    metadata=vars(self).get("_metadata"),
                    buffer_size=_BUFFER_SIZE,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
            except MemoryError:
                raise
            except (pyarrow.ArrowException, OSError, ValueError) as error:
                if group is not None:
                    where = f"{self.path}, row group {group}"
                    raise BadSampleError(where, "damaged row group", str(error)) from error
                raise LitDataError(
                    f"{self.path} is cut, damaged or no Parquet file ({str(error).rstrip('.')}). "
                    "Copy or download it again."
                ) from error

    def _blocks(self, names: Sequence[str], size: int) -> Iterator[Block]:
        first, places = 0, {name: self._place_of(name) for name in names}
        leaves = list(map(self._leaf_of, places.values()))
        with self._opened() as file:
            for batch in file.iter_batches(size, columns=leaves, use_threads=False):
                columns = {name: _values(batch, place) for name, place in places.items()}
                yield Block(range(first, first + len(batch)), columns)
                first += len(batch)

    def _place_of(self, name: str) -> _Place:
        column, item = name.removesuffix(_BYTES), None
        if column not in self.names and (numbered := _ITEM.fullmatch(column)):
            column, item = numbered[1], int(numbered[2])
        part = "bytes" if name.endswith(_BYTES) else "path"
        return _Place(
            column, part if column in self.names and self._is_struct(column) else None, item
        )

    def _leaf_of(self, place: _Place) -> str:
        """Return the path that reads only one part of a column. A list's has steps in between."""
        if place.part is None:
            return place.column
        paths = (leaf.path for leaf in self._metadata.schema)
        return str(
            next(p for p in paths if p.startswith(f"{place.column}.") and p.endswith(place.part))
        )

    def _item_type(self, name: str) -> Any:
        """Return a column's type without any list or dictionary encoding round it."""
        kind = self._schema.field(name).type
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        return kind

    def _is_struct(self, name: str) -> bool:
        kind = self._item_type(name)
        return {kind.field(n).name for n in range(kind.num_fields)} == {"bytes", "path"}

    def _only_file(self, name: str, cell: Any) -> Any:
        if not isinstance(cell, list):
            return cell
        if len(cell) > 1:
            raise LitDataError(
                f"{self.path} has {len(cell)} files in a row of {name!r}. Choose one with "
                f'`columns={{"media": "{name}.0"}}`, or with such a name in `fields`.'
            )
        return cell[0] if cell else None

    def _lacks(self, name: str, part: str) -> bool:
        """Tell whether the `bytes` or the `path` of a column is null in all of the first group."""
        if not self._metadata.num_row_groups:
            return False
        first = self._metadata.row_group(0)
        chunks = map(first.column, range(first.num_columns))
        leaf = self._leaf_of(_Place(name, part))
        chunk = next(each for each in chunks if each.path_in_schema == leaf)
        return bool(chunk.statistics and chunk.statistics.null_count == chunk.num_values > 0)


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _values(batch: Any, place: _Place) -> list[Any]:
    column, part, item = batch[place.column], place.part, place.item
    if _is_list(column.type) and (part or item is not None):
        lists = column.to_pylist()
        if part:
            lists = [[each and each[part] for each in files or ()] for files in lists]
        if item is None:
            return list(lists)
        return [own[item] if len(own or ()) > item else None for own in lists]
    if part:
        column = column.flatten()[column.type.get_field_index(part)]
    if getattr(column.type, "unit", None) == "ns" and hasattr(column.type, "tz"):
        import pyarrow  # Python's own times end at microseconds.

        column = column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
    return list(column.to_pylist())


@dataclass(frozen=True)
class RowGroup:
    """The files in one column of a row group, as they were in one revision of the Parquet file."""

    path: str
    revision: str
    column: str
    number: int
    first_row: int

    def __str__(self) -> str:
        return f"{self.path}, row group {self.number}"

    @cached_property
    def key(self) -> str:
        """The name of its copy in the cache."""
        return digest(astuple(self), size=16)


class RowGroupReader(CopyCache[RowGroup]):
    """Reads single rows. Parquet cannot, so a node decodes each row group into its shard cache.

    A copy holds the files end to end, and then their extents, in reverse order. An extent has
    checksums of its own, as the cache's would take a whole block for each tiny file.
    """

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        # Not a daemon, as a thread that Python ends inside pyarrow aborts the process.
        self._ahead = Prefetcher(self, lambda group: is_remote(group.path), daemon=False)
        # A footer describes every row group, so reading it for each would take quadratic time.
        self._table = lru_cache(_OPEN_FOOTERS)(lambda path, revision: ParquetRows(storage, path))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroupReader, (self.storage,)

    def read(self, group: RowGroup, rows: list[int]) -> list[BlobOrError]:
        """Return the files in some of a group's rows. Large ones are left `Unread`."""
        with suppress(OSError, DamageError), self.folder.open_unchecked(group.key) as file:
            return self._read_rows(file, group, rows)
        try:
            with self.open(group) as checked:  # This fetches a missing or a damaged copy.
                return self._read_rows(checked, group, rows)
        except BadSampleError as error:
            return [error.with_traceback(None)] * len(rows)

    def fetch_ahead(self, groups: Sequence[RowGroup]) -> None:
        """Start to fetch those of some groups that are remote."""
        self._ahead.move_to(groups)

    def _read_rows(self, file: IO[bytes], group: RowGroup, rows: list[int]) -> list[BlobOrError]:
        storage, found = self.storage, list[BlobOrError]()
        largest = min(storage.max_member_size, LARGEST_FETCHED_AT_ONCE)
        for row in rows:
            file.seek(-_EXTENT.size * (row - group.first_row + 1), io.SEEK_END)
            offset, size, checksum, own = _EXTENT.unpack(file.read(_EXTENT.size))
            if own != _sum_of_extent(row, offset, size):
                raise DamageError(group)
            name = f"{group.path}, row {row}"
            if size > largest:
                found.append(or_error(self._unread, group, offset, size, name))
                continue
            file.seek(offset)
            if deflate.crc32(content := file.read(size)) != checksum:
                raise DamageError(group)
            found.append(storage.blob(content, name))
        return found

    def _unread(self, group: RowGroup, offset: int, size: int, name: str) -> Blob:
        def read(start: int, stop: int) -> bytes:
            return read_at(self.open(group), offset + start, offset + stop)

        self.storage.check_member_size(size, name)
        return self.storage.blob(Unread(size, group.key, read), name)

    @override
    def _key_of(self, group: RowGroup) -> str:
        return group.key

    @override
    def _write_copy(self, group: RowGroup, key: str) -> Path:
        # Checked first too, or a changed file might be reported as a damaged row group.
        require_revision(self.storage, group.path, group.revision)
        chunks = regrouped(self._pieces(group), _WRITE_SIZE)
        copy = self.folder.write_growing(key, chunks, "decoded")
        require_revision(self.storage, group.path, group.revision)
        return copy

    def _pieces(self, group: RowGroup) -> Iterator[bytes]:
        offset, extents = 0, []
        contents = self._table(group.path, group.revision).contents(group.number, group.column)
        for row, content in enumerate((each or b"" for each in contents), group.first_row):
            yield content
            sums = deflate.crc32(content), _sum_of_extent(row, offset, len(content))
            extents.append(_EXTENT.pack(offset, len(content), *sums))
            offset += len(content)
        yield from reversed(extents)


def _sum_of_extent(row: int, offset: int, size: int) -> int:
    return (row * 0x9E3779B97F4A7C15 + offset * 0xBF58476D1CE4E5B9 + size + 1) % 2**64
