"""Reading TSV and CSV files as people have them, without ever losing a row to a quote.

A field counts as quoted only if it is quoted properly, as pandas and Excel do it. Any other quote
is text. The `csv` module cannot do that: with quoting on, `"big dog` swallows the rows below.
"""

import math
import re
import warnings
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from lit_data.errors import LitDataError, LitDataWarning, printable
from lit_data.readers.lines import Line, text_lines
from lit_data.readers.shard_cache import ShardCache
from lit_data.readers.storage import Storage

_DELIMITERS = ("\t", ";", ",")
_HEAD_LINES = 32
_MAX_LINES_IN_FIELD = 1000
_ROWS_IN_BLOCK = 2048
_INSIDE_QUOTES = r'[^"]*+(?:""[^"]*+)*+'
_NO_VALUE = frozenset({"", "none", "null", "nan", "na", "n/a", "#n/a"})
# With exactly three digits after it, a comma could also separate thousands.
_DECIMAL_COMMA = re.compile(r"[+-]?(?:\d+,(?:\d{1,2}|\d{4,})|0,\d+)")


class Block(NamedTuple):
    """Some consecutive rows of a table.

    Attributes:
        lines: The line on which each row starts.
        columns: The cells by column, without the spaces round them.
    """

    lines: Sequence[int]
    columns: dict[str, list[str]]


class Table:
    """One pass through a file whose cells are separated by tabs, semicolons or commas.

    Attributes:
        path: The file.
        names: The header's `column_name`s. It is empty if no header was found.
        misfits: The lines that `blocks` has passed over for having too many or too few cells.
    """

    def __init__(self, path: str, lines: Iterator[Line], header_has: Collection[str]) -> None:
        self.path = path
        self.names: list[str] = []
        self.misfits: list[int] = []
        self._lines = lines
        self._ahead = deque(islice(lines, _HEAD_LINES))
        self._delimiter, self._width = self._find_header(set(header_has)) or self._guess_format()
        self._quoted = re.compile(rf'"({_INSIDE_QUOTES})(?:(") *(?={self._delimiter}|\Z)|\Z)')

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and cells of each row below the header that is not blank."""
        delimiter, ahead, lines = self._delimiter, self._ahead, self._lines
        blank, opening = f"{delimiter} ", f'{delimiter}"'
        while line := (ahead.popleft() if ahead else next(lines, None)):
            number, text = line
            if '"' in text and (text[0] == '"' or opening in text):
                cells = self._split_with_quotes(number, text)
                if any(cells):
                    yield number, cells
            elif text.lstrip(blank):
                yield number, text.split(delimiter)

    def blocks(self, required: Collection[str], optional: Collection[str] = ()) -> Iterator[Block]:
        """Yield the named columns a block at a time. Optional ones that are absent are left out.

        Raises:
            LitDataError: If a required column is missing, or a named one is there twice.
        """
        self.require(required)
        places = {name: self._place(name) for name in (*required, *optional) if name in self.names}
        rows = self._fitting_rows(least=1 + max(places[name] for name in required))
        while block := list(islice(rows, _ROWS_IN_BLOCK)):
            lines, cells = zip(*block, strict=True)
            columns = {name: [row[i].strip() for row in cells] for name, i in places.items()}
            yield Block(lines, columns)

    def require(self, names: Collection[str]) -> None:
        """Fail, listing what the file has, unless it has all these columns."""
        if missing := [name for name in names if name not in self.names]:
            raise LitDataError(
                f"{printable(self.path)} has no column {missing[0]!r}. Its columns are "
                f"{self.names}. Correct the header, or the name that asks for this column."
            )

    def _place(self, name: str) -> int:
        if self.names.count(name) > 1:
            raise LitDataError(f"{printable(self.path)} has two columns {name!r}. Rename one.")
        return self.names.index(name)

    def _fitting_rows(self, least: int) -> Iterator[tuple[int, list[str]]]:
        width, first_name = self._width, self._header[0]
        for row in self.rows():
            number, cells = row
            if len(cells) != width:
                if len(cells) < least or "".join(cells[width:]).strip():
                    self.misfits.append(number)
                    continue
                cells += [""] * (width - len(cells))  # Editors trim the last, empty cells.
            if cells[0].lstrip("\ufeff") != first_name or cells[1:width] != self._header[1:]:
                yield row  # Files that were joined repeat the header.

    def _find_header(self, wanted: set[str]) -> tuple[str, int] | None:
        for place, (_, text) in enumerate(self._ahead):
            for delimiter in _DELIMITERS:
                cells = [cell.strip('"') for cell in text.rstrip(delimiter).split(delimiter)]
                names = [column_name(cell) for cell in cells]
                if wanted <= set(names):
                    self.names, self._header = names, cells
                    self._ahead = deque(islice(self._ahead, place + 1, None))
                    return delimiter, len(names)
        return None

    def _guess_format(self) -> tuple[str, int]:
        texts = [text for _, text in self._ahead]
        delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in text for text in texts))
        return delimiter, 1 + max((text.count(delimiter) for text in texts), default=0)

    def _split_with_quotes(self, number: int, text: str) -> list[str]:
        literal = text.split(self._delimiter)
        cells, is_open = self._parse(text)
        if is_open and (joined := self._join_following(number, text)):
            return joined
        return literal if len(cells) != self._width == len(literal) else cells

    def _parse(self, text: str) -> tuple[list[str], bool]:
        """Split a row, and tell whether a quote in it could still be closed on a later line."""
        cells, start, is_open = [], 0, False
        while start <= len(text):
            quoted = self._quoted.match(text, start)
            if quoted and quoted[2]:
                cell, stop = quoted[1].replace('""', '"'), quoted.end()
            else:
                is_open |= bool(quoted)
                stop = text.find(self._delimiter, start)
                stop = len(text) if stop < 0 else stop
                cell = text[start:stop]
            cells.append(cell)
            start = stop + 1
        return cells, is_open

    def _join_following(self, number: int, text: str) -> list[str] | None:
        """Read a row with line breaks in quoted fields, or return None if it is no such row."""
        texts = [text]
        is_whole = self._is_whole_row(text)
        for following in self._peek(_MAX_LINES_IN_FIELD):
            if is_whole and self._delimiter == "\t" and self._is_whole_row(following):
                return None  # Captions hold no tabs, so these are two rows and a stray quote.
            texts.append(following)
            if '"' in following:
                cells, is_open = self._parse("\n".join(texts))
                if not is_open:
                    break
        else:
            return None
        if len(cells) > self._width or not any("\n" in cell for cell in cells):
            return None
        if is_whole and all(map(self._is_whole_row, texts[1:])):
            warnings.warn(
                f"{printable(self.path)}, lines {number} to {number + len(texts) - 1}: read as one "
                "row with a quoted line break. If they are separate rows, remove the stray quotes.",
                LitDataWarning,
                stacklevel=2,
            )
        for _ in texts[1:]:
            self._ahead.popleft()
        return cells

    def _is_whole_row(self, text: str) -> bool:
        return text.count(self._delimiter) + 1 >= self._width

    def _peek(self, count: int) -> Iterator[str]:
        for place in range(count):
            if place == len(self._ahead):
                self._ahead.extend(islice(self._lines, 1))
            if place < len(self._ahead):
                yield self._ahead[place][1]


@contextmanager
def open_table(storage: Storage, path: str, header_has: Collection[str]) -> Iterator[Table]:
    """Open a table. Its header is the first line near the top that has the given columns.

    Title rows above the header are passed over. If there is no such line, `Table.names` is empty
    and `Table.rows` starts at the top.
    """
    with ShardCache(storage).open(path) as file:  # A remote or gzipped one is fetched whole.
        yield Table(path, text_lines(file, path, storage.max_line_length), header_has)


def column_name(text: str) -> str:
    """Spell a column's name in lower case, with underscores between its words."""
    return "_".join(text.casefold().replace("-", " ").split())


def has_value(cell: str) -> bool:
    """Tell a value from an empty cell, or from one of the words that tools write for such."""
    return cell.casefold() not in _NO_VALUE


def parse_number(cell: str) -> float | None:
    """Read a finite number, such as `512.0`, `1e3` or `9,5`. A cell without a value gives None.

    Raises:
        ValueError: If it is no number, or an ambiguous one such as `1,024`.
    """
    if not has_value(cell):
        return None
    text = cell.replace("\N{MINUS SIGN}", "-")
    try:
        number = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{cell!r} is not a plain number, such as 1024 or 0.5")
    return number
