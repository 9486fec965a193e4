"""Reading Parquet: its columns in blocks, and the files inside it one by one."""

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any

import deflate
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
_EXTENT = struct.Struct("<qqIQ")


class ParquetRows(RowFile):
    """A Parquet file. Hugging Face's `{bytes, path}` columns read as their paths."""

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
        places = {name: self._place_of(name) for name in names}
        leaves = [".".join(filter(None, place)) for place in places.values()]
        has_files = any(part == "bytes" for _, part in places.values())
        first, size = 0, _FILES_AT_A_TIME if has_files else BLOCK_ROWS
        with self._opened() as file:
            for batch in file.iter_batches(size, columns=leaves, use_threads=False):
                columns = {name: _values(batch, *place) for name, place in places.items()}
                yield Block(range(first, first + len(batch)), columns)
                first += len(batch)

    def to_keep(self, name: str, is_media: bool) -> str:
        """Of a `{bytes, path}` column choose the bytes, or for the media column any paths."""
        if not self._is_struct(name) or self._lacks(name, "bytes"):
            return name
        return name if is_media and not self._lacks(name, "path") else name + _BYTES

    @override
    def where(self, block: Block, row: int) -> str:
        return f"{self.path}, row {block.lines[row]}"

    def columns_with_bytes(self) -> list[str]:
        """Return the columns that can hold files."""
        return [field.name for field in self._schema if self._holds_bytes(field)]

    @cached_property
    def row_groups(self) -> tuple[list[int], list[int]]:
        """The row groups' counts of rows, and of bytes."""
        groups = list(map(self._metadata.row_group, range(self._metadata.num_row_groups)))
        return [group.num_rows for group in groups], [group.total_byte_size for group in groups]

    def contents(self, group: int, name: str) -> Iterator[bytes | None]:
        """Yield the files of a row group. If it cannot be decoded, its rows are bad samples."""
        part = "bytes" if self._is_struct(name) else None
        leaves = [f"{name}.{part}" if part else name]
        with self._opened(group) as file:
            for batch in file.iter_batches(_FILES_AT_A_TIME, [group], leaves, use_threads=False):
                yield from _values(batch, name, part)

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

    def _place_of(self, name: str) -> tuple[str, str | None]:
        """Return the column that a name stands for, and which part of it if it has two."""
        if name.endswith(_BYTES):
            return name.removesuffix(_BYTES), "bytes"
        return name, "path" if self._is_struct(name) else None

    def _is_struct(self, name: str) -> bool:
        kind = self._schema.field(name).type
        return {kind.field(n).name for n in range(kind.num_fields)} == {"bytes", "path"}

    def _holds_bytes(self, field: Any) -> bool:
        if not self._is_struct(field.name):
            return str(field.type) in ("binary", "large_binary", "binary_view")
        return not self._lacks(field.name, "bytes")  # `datasets` leaves out those of loose files.

    def _lacks(self, name: str, part: str) -> bool:
        """Tell whether the `bytes` or the `path` of a column is null in all of the first group."""
        if not self._metadata.num_row_groups:
            return False
        first = self._metadata.row_group(0)
        chunks = map(first.column, range(first.num_columns))
        chunk = next(each for each in chunks if each.path_in_schema == f"{name}.{part}")
        return bool(chunk.statistics and chunk.statistics.null_count == chunk.num_values > 0)


def _values(batch: Any, name: str, part: str | None) -> list[Any]:
    column = batch[name]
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
