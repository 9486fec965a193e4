"""Reading any line of some JSON Lines files in place, by its offset."""

import codecs
import io
import zlib
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, Any, TypeVar, cast

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError, LitDataError, printable
from lit_data.readers.json_files import decode_json
from lit_data.storage.files import (
    RetriedReads,
    Storage,
    changed_during_run,
    is_remote,
    join,
    read_range,
)
from lit_data.storage.folders import is_folder, list_folder
from lit_data.storage.packed import PackedIndex

T = TypeVar("T")

_BUFFER_BYTES = 2**20
_SHOWN_NAMES = 5
_UTF16_OF_MARK = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_BLANK = codecs.BOM_UTF8 + b" \t\r\n"


def jsonl_files(storage: Storage, path: str) -> list[str]:
    """Return a folder's `.jsonl` files in sorted order, or the one file that the path names."""
    if path.lower().endswith(".jsonl") or not is_folder(storage, path):
        return [path]
    listing = list_folder(storage, path)
    files = [join(path, name) for name in listing.files if name.lower().endswith(".jsonl")]
    if not files:
        found = ([f"{name}/" for name in listing.folders] + listing.files)[:_SHOWN_NAMES]
        raise LitDataError(
            f"{printable(path)} holds no .jsonl file. Its first entries are {found}. "
            "Give the folder that holds the files, uncompressed, or one such file."
        )
    return files


def is_blank(line: bytes) -> bool:
    """Tell whether a line holds nothing but white space and a byte-order mark."""
    return not line.lstrip(_BLANK)


def decode_line(line: bytes, schema: type[T], source: str) -> T:
    """Decode one line into a msgspec schema. If it does not fit, only that sample is bad."""
    try:
        return cast(T, decode_json(line, schema, source, "a JSON object"))
    except LitDataError as error:
        cause = error.__cause__
        detail = getattr(cause, "msg", None) or str(cause)
        if isinstance(cause, RecursionError):
            detail = "it is nested deeper than Python's recursion limit"
        raise BadSampleError(source, "broken line", detail) from cause


def line_too_long(source: str, limit: int) -> BadSampleError:
    """Make the error for a line that is over the limit."""
    return BadSampleError(source, "line too long", f"it is over `max_line_length`, {limit}")


class LineScanner:
    """Goes through files once, noting where their lines lie for a `LineIndex`."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._starts = array("q", [0])  # As if the files were joined end to end.
        self._checksums = array("I")
        self._first_rows = [0]
        self._encodings: list[str | None] = []

    def scan(self, path: str) -> Iterator[bytes | None]:
        """Yield each line of a file in UTF-8, or None for one over the limit, which is not held."""
        limit, starts = self.storage.max_line_length, self._starts
        with self.storage.open(path) as source, _buffered(source, path) as file:
            encoding = _UTF16_OF_MARK.get(file.peek(2)[:2])
            self._encodings.append(encoding)
            newline, position = "\n".encode(encoding or "utf-8"), starts[-1]
            pieces = _pieces_of_lines(file, encoding, limit + 1)
            for line in pieces:
                size, piece = len(line), line
                while piece and not piece.endswith(newline):
                    size += len(piece := next(pieces, b""))
                starts.append(position := position + size)
                text = _as_utf8(line, encoding) if size <= limit else None
                self._checksums.append(zlib.crc32(text or b""))
                yield text
        self._first_rows.append(len(starts) - 1)

    def packed(self, arrays: dict[str, Array], meta: dict[str, Any]) -> PackedIndex:
        """Return the index of what was scanned, along with the caller's own values."""
        offsets = {"starts": np.asarray(self._starts), "first_rows": np.array(self._first_rows)}
        arrays = arrays | {"checksums": np.asarray(self._checksums)}
        return PackedIndex(offsets | arrays, {"encodings": self._encodings} | meta)


class LineIndex:
    """The lines of some files as numbered rows, blank lines included. It holds no file open.

    Args:
        storage: How to reach the files.
        paths: The files, in the order in which they were scanned.
        packed: What `LineScanner.packed` returned.
    """

    def __init__(self, storage: Storage, paths: Sequence[str], packed: PackedIndex) -> None:
        self.storage = storage
        self.paths = paths
        self.packed = packed

    def source(self, row: int) -> str:
        """Return `<path>:<line number from 1>`."""
        file, first_row = self._file_of(row)
        return f"{self.paths[file]}:{row - first_row + 1}"

    def read(self, row: int) -> bytes:
        """Return a line in UTF-8."""
        file, first_row = self._file_of(row)
        starts, path = self.packed["starts"], self.paths[file]
        start, stop = (starts[row : row + 2] - starts[first_row]).tolist()
        if stop - start > self.storage.max_line_length:
            raise line_too_long(self.source(row), self.storage.max_line_length)
        try:
            line = read_range(self.storage, path, start, stop)
        except OSError as error:
            raise LitDataError(
                f"Cannot read {printable(path)} any more: {error.strerror or 'no such file'}. "
                "Leave the files in place while they are in use."
            ) from error
        line = _as_utf8(line, self.packed.meta["encodings"][file])
        if zlib.crc32(line) != self.packed["checksums"][row]:
            raise changed_during_run(path)
        return line

    def _file_of(self, row: int) -> tuple[int, int]:
        first_rows = self.packed["first_rows"]
        file = int(first_rows.searchsorted(row, side="right")) - 1
        return file, int(first_rows[file])


def _buffered(file: Any, path: str) -> io.BufferedReader:
    """Give any file the standard library's `readline`, which is fast and takes a limit."""
    return io.BufferedReader(RetriedReads(file, path) if is_remote(path) else file, _BUFFER_BYTES)


def _pieces_of_lines(file: IO[bytes], encoding: str | None, most: int) -> Iterator[bytes]:
    """Yield a file's lines as they are stored, a long one in several pieces."""
    if encoding is None:
        yield from iter(partial(file.readline, most), b"")
        return
    # A replacement character is as long as the half of a pair that it stands for.
    text = io.TextIOWrapper(file, encoding, errors="replace", newline="\n")
    for piece in iter(partial(text.readline, most), ""):
        yield piece.encode(encoding)
    text.detach()


def _as_utf8(line: bytes, encoding: str | None) -> bytes:
    return line if encoding is None else line.decode(encoding, errors="replace").encode()
