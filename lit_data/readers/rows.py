"""Files of rows with named columns, read a block at a time whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
from typing_extensions import override

from lit_data.errors import BadSampleError, or_error
from lit_data.readers.jsonl import LineScanner, decode_line, is_blank, line_too_long
from lit_data.readers.tables import Block, column_name, open_table
from lit_data.readers.text import whole_characters
from lit_data.storage.files import Blob, Storage

BLOCK_ROWS = 2**13

Record = dict[str, Any]

_JSON_OBJECT = msgspec.json.Decoder(Record)


class RowFile(ABC):
    """One file's rows.

    Attributes:
        faults: The rows that the last pass of `blocks` passed over because they are broken.
        left_out: Counts of what else is there but makes no row, by reason.
    """

    is_text = False
    """Whether every cell is a string, even those that hold numbers."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.storage = storage
        self.path = path
        self.faults: list[BadSampleError] = []
        self.left_out: dict[str, int] = {}

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The columns. A file without rows may have none."""

    @abstractmethod
    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        """Yield some columns. A value that a row lacks is None, or in text an empty string."""

    def to_keep(self, name: str, is_media: bool) -> str:
        """Return the name under which `blocks` gives a column that the user keeps in batches."""
        return name

    def where(self, block: Block, row: int) -> str:
        """Name one of a block's rows, for a message."""
        return f"{self.path}, line {block.lines[row]}"


class CsvRows(RowFile):
    """A CSV or TSV file, whose header is the first line that has one of some columns."""

    is_text = True

    def __init__(self, storage: Storage, path: str, header_has: Collection[str]) -> None:
        super().__init__(storage, path)
        self._header_has = list(map(column_name, header_has))

    @cached_property
    def names(self) -> list[str]:
        """The header's columns, or failing that the first row's cells."""
        with open_table(self.storage, self.path, self._header_has, any_of=True) as table:
            return table.names or next(table.rows(), (0, []))[1]

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        """Yield some columns. Every row must reach as far as the first of them."""
        with open_table(self.storage, self.path, self._header_has, any_of=True) as table:
            yield from table.blocks(names[:1], names[1:])
        self.faults = [
            BadSampleError(f"{self.path}, line {line}", "rows with too many or too few cells")
            for line in table.misfits
        ]


class RecordRows(RowFile):
    """Rows that are dictionaries, each with keys of its own."""

    @abstractmethod
    def records(self) -> Iterator[tuple[int, Record | BadSampleError]]:
        """Yield each row's number, and its content or what is wrong with it."""

    @cached_property
    def names(self) -> list[str]:
        """The keys that any row has."""
        found: Record = {}
        for _, record in self._sound_records():
            found |= record
        return list(found)

    @override
    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        records = self._sound_records()
        while some := list(islice(records, BLOCK_ROWS)):
            columns = {name: [record.get(name) for _, record in some] for name in names}
            yield Block([number for number, _ in some], columns)

    def _sound_records(self) -> Iterator[tuple[int, Record]]:
        self.faults = []
        for number, record in self.records():
            if isinstance(record, BadSampleError):
                self.faults.append(record)
            else:
                yield number, record


class JsonlRows(RecordRows):
    """A JSON Lines file."""

    def records(self) -> Iterator[tuple[int, Record | BadSampleError]]:
        """Yield each line that is not blank."""
        for number, line in enumerate(LineScanner(self.storage).scan(self.path), 1):
            if line is None:
                yield number, line_too_long(f"{self.path}:{number}", self.storage.max_line_length)
            elif not is_blank(line):
                yield number, or_error(decode_record, line, f"{self.path}:{number}")


def decode_json_member(blob: Blob) -> Record:
    """Decode the JSON file that goes with a sample, or raise `BadSampleError`."""
    try:
        return decode_record(blob.data, blob.name)
    except BadSampleError as error:
        raise blob.fault("broken json", error.detail) from error


def decode_record(content: bytes, where: str) -> Record:
    """Decode a JSON object, or raise `BadSampleError`."""
    try:
        return _JSON_OBJECT.decode(content)
    except (ValueError, RecursionError):
        items = decode_line(content, Record, where).items()
        return {key: whole_characters(v) if isinstance(v, str) else v for key, v in items}
