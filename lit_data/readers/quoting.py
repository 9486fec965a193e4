"""Splitting a table's lines into cells, without ever losing a row to a quote.

A cell counts as quoted only if it is quoted properly, as pandas and Excel do it. Any other quote
is text. The `csv` module cannot do that: with quoting on, `"big dog` swallows the rows below.
"""

import re

from lit_data.errors import warn
from lit_data.readers.text import LineQueue

_MAX_LINES_IN_ROW = 1000
_INSIDE_QUOTES = r'[^"]*+(?:""[^"]*+)*+'


class RowSplitter:
    """Takes rows from the lines of one table.

    `width`, the number of cells that a row should have, settles what a doubtful quote means.
    """

    def __init__(self, path: str, delimiter: str, width: int) -> None:
        self.path = path
        self.delimiter = delimiter
        self.width = width
        self._opening = f'{delimiter}"'
        self._quoted = re.compile(rf'"({_INSIDE_QUOTES})(?:(") *(?={delimiter}|\Z)|\Z)')

    def take_row(self, lines: LineQueue) -> list[str]:
        """Take the next line, and those that continue it, and return their cells."""
        (text,) = lines.take(1)
        literal = text.split(self.delimiter)
        if not (text.startswith('"') or self._opening in text):
            return literal
        cells, is_open = self._parse(text)
        if is_open and (joined := self._take_continued(text, lines)):
            return joined
        return literal if len(cells) != self.width == len(literal) else cells

    def _parse(self, text: str) -> tuple[list[str], bool]:
        """Split a row, and tell whether a quote in it could still be closed on a later line."""
        cells, start, is_open = [], 0, False
        while start <= len(text):
            quoted = self._quoted.match(text, start)
            if quoted and quoted[2]:
                stop = quoted.end()
                cells.append(quoted[1].replace('""', '"'))
            else:  # All is plain up to the next cell that starts with a quote.
                is_open |= bool(quoted)
                stop = text.find(self._opening, start)
                stop = len(text) if stop < 0 else stop
                cells += text[start:stop].split(self.delimiter)
            start = stop + 1
        return cells, is_open

    def _take_continued(self, text: str, lines: LineQueue) -> list[str] | None:
        """Read a row with line breaks in quoted cells, or return None if it is no such row."""
        texts, is_whole, is_open = [text], self._is_whole_row(text), True
        room = lines.max_length - len(text)
        while is_open:
            following = lines.peek(len(texts) - 1)
            if following is None or len(texts) == _MAX_LINES_IN_ROW:
                return None
            if (room := room - len(following)) < 0:
                return None
            if is_whole and self.delimiter == "\t" and self._is_whole_row(following):
                return None  # Captions hold no tabs, so these are two rows and a stray quote.
            texts.append(following)
            if '"' in following:
                _, is_open = self._parse(f'"{following}')  # It goes on inside the quotes.
        cells, _ = self._parse("\n".join(texts))
        if len(cells) > self.width or not any("\n" in cell for cell in cells):
            return None
        if all(map(self._is_whole_row, texts)):
            first = lines.number - 1
            warn(
                f"{self.path}, lines {first} to {first + len(texts) - 1}: read as one "
                "row with a quoted line break. If they are separate rows, remove the stray quotes."
            )
        lines.take(len(texts) - 1)
        return cells

    def _is_whole_row(self, text: str) -> bool:
        return text.count(self.delimiter) + 1 >= self.width
