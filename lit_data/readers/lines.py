"""The lines of a text file, whatever its byte-order mark and line ends."""

import codecs
from collections.abc import Iterator
from typing import IO

from lit_data.errors import LitDataError, printable

_CHUNK_BYTES = 2**18
_ENCODING_OF_MARK = {  # UTF-32's mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class LineQueue:
    """The lines of a file in UTF-8, UTF-16 or UTF-32 that have not been taken yet.

    They come in chunks, as handling a thousand at once is several times as fast as one by one.
    Reading raises `LitDataError` at a line that is in another encoding, or over `max_length`.

    Attributes:
        number: The next line's number, counted from 1.
        max_length: The most characters in a line.
    """

    def __init__(self, file: IO[bytes], path: str, max_length: int) -> None:
        self.number = 1
        self.max_length = max_length
        self._chunks = _chunks_of_lines(file, path, max_length)
        self._lines: list[str] = []
        self._start = 0

    def peek(self, place: int = 0) -> str | None:
        """Return the line that is some places ahead, or None past the end."""
        while self._start + place >= len(self._lines):
            chunk = next(self._chunks, None)
            if chunk is None:
                return None
            self._lines, self._start = self._lines[self._start :] + chunk, 0
        return self._lines[self._start + place]

    def peek_chunk(self) -> list[str]:
        """Return the next lines that are at hand. Only at the end are there none."""
        self.peek()
        return self._lines[self._start :]

    def take(self, count: int) -> list[str]:
        """Remove and return some lines that have been peeked at."""
        self._start += count
        self.number += count
        return self._lines[self._start - count : self._start]


def _chunks_of_lines(file: IO[bytes], path: str, max_length: int) -> Iterator[list[str]]:
    data = file.read(_CHUNK_BYTES)
    decoder = codecs.getincrementaldecoder(_encoding_of(data))()
    # Scraped captions hold stray carriage returns, so those end lines only if nothing else does.
    line_end = "\r" if b"\r" in data and b"\n" not in data else "\n"
    number, unfinished = 1, ""
    while data:
        # Growing reads keep the rounds for a long line few.
        following = file.read(max(_CHUNK_BYTES, len(unfinished) // 2))
        try:
            text = unfinished + decoder.decode(data, final=not following)
        except UnicodeDecodeError as error:
            number += error.object[: error.start].count(line_end.encode())
            raise LitDataError(
                f"{printable(path)}, line {number}: {error.object[error.start : error.end]!r} is "
                f"not {error.encoding.upper()} text. Save the file as UTF-8."
            ) from error
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).split(line_end)
        if len(text) > max_length and len(longest := max(lines, key=len)) > max_length:
            raise LitDataError(
                f"{printable(path)}, line {number + lines.index(longest)}: longer than "
                f"`max_line_length`, {max_length}. Check the file, or raise that limit."
            )
        data, unfinished = following, lines.pop() if following else ""
        number += len(lines)
        yield lines


def _encoding_of(head: bytes) -> str:
    for mark, encoding in _ENCODING_OF_MARK.items():
        if head.startswith(mark):
            return encoding
    if head[1:4:2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if head[0:4:2] == b"\0\0" else "utf-8-sig"
