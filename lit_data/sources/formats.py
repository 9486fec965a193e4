"""Telling what format a file has, and opening a table of any format."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal

from lit_data.readers.media import extension_of, media_kind
from lit_data.readers.parquet import MAGIC, ParquetRows
from lit_data.readers.rows import CsvRows, JsonlRows, Record, RowFile
from lit_data.readers.tar import has_tar_magic
from lit_data.readers.text import open_text
from lit_data.sources.columns import USUAL_NAMES, SourceOptions
from lit_data.storage.files import Storage, is_gzip, is_pipe
from lit_data.storage.shard_cache import open_in_ranges
from lit_data.storage.shard_lists import is_tar, without_query

Format = Literal["tar", "parquet", "jsonl", "csv", "media", "unknown"]

_HEAD_BYTES = 2**14
_LINES_TRIED = 1000
_BY_EXTENSION: dict[str, Format] = {
    "parquet": "parquet",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "csv": "csv",
    "tsv": "csv",
}


def format_by_name(path: str) -> Format | None:
    """Return the format that a name stands for. Its reader says if the content is another."""
    if is_pipe(path):
        return "tar"
    if media_kind(name := without_query(path)):  # Nearly all of a large folder's names end here.
        return "media"
    if is_tar(path):
        return "tar"
    if name.lower().endswith((".csv.gz", ".tsv.gz")):
        return "csv"
    return _BY_EXTENSION.get(extension_of(name))


def format_of(storage: Storage, path: str) -> Format:
    """Return a file's format, from its content if its name does not tell."""
    return format_by_name(path) or _format_by_content(head_of(storage, path))


def head_of(storage: Storage, path: str) -> bytes:
    """Return a file's first bytes."""
    with open_in_ranges(storage, path) as file:
        return file.read(_HEAD_BYTES)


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


def _format_by_content(head: bytes) -> Format:
    if compressed := is_gzip(io.BytesIO(head)):
        with suppress(EOFError, gzip.BadGzipFile, zlib.error):
            head = gzip.GzipFile(fileobj=io.BytesIO(head)).read1(_HEAD_BYTES)
    if has_tar_magic(io.BytesIO(head)):
        return "tar"
    if head.startswith(MAGIC) and not compressed:
        return "parquet"
    line = open_text(head, errors="replace").read().lstrip().partition("\n")[0].rstrip()
    if line.startswith("{"):  # A JSON document that spans lines has no whole object on its first.
        return "jsonl" if len(line) > 1 and not compressed else "unknown"
    is_text = line.replace("\t", "").isprintable() and "\ufffd" not in line
    return "csv" if line and is_text and not line.startswith(("[", "<")) else "unknown"
