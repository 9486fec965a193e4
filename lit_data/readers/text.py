"""Turning bytes into text, and text into lines. Nothing else chooses an encoding."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any

from lit_data.errors import LitDataError

_CHUNK_SIZE = 2**18


def open_text(content: Any, errors: str = "strict", newline: str | None = None) -> io.TextIOWrapper:
    """Read bytes or a binary file as UTF-8, UTF-16 or UTF-32, with `open`'s other arguments."""
    file = io.BufferedReader(io.BytesIO(content) if isinstance(content, bytes) else content)
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors, newline)


def not_text(error: UnicodeDecodeError) -> str:
    """Say which bytes could not be read, and what to do."""
    found = error.object[error.start : error.end]
    return f"{found!r} is not {error.encoding.upper()} text; save the file as UTF-8"


class LineQueue:
    """The lines of a file that have not been taken yet.

    They come in chunks, as handling a thousand at once is several times as fast as one by one.
    Reading raises `LitDataError` at a line that is in another encoding, or over `max_length`.

    Attributes:
        number: The next line's number, counted from 1.
        max_length: The most characters in a line.
    """

    def __init__(
        self, file: IO[bytes], path: str, max_length: int, chunk_size: int = _CHUNK_SIZE
    ) -> None:
        self.number = 1
        self.max_length = max_length
        self._chunks = _chunks_of_lines(file, path, max_length, chunk_size)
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


def _chunks_of_lines(file: IO[bytes], path: str, max_length: int, size: int) -> Iterator[list[str]]:
    reader: Any = open_text(file, newline="")
    number, unfinished = 1, ""
    try:
        chunk = reader.read(size)
        # Scraped captions hold stray carriage returns, which end lines only if nothing else does.
        line_end = "\r" if "\r" in chunk and "\n" not in chunk else "\n"
        while chunk:
            # Growing reads keep the rounds for a long line few.
            text, chunk = unfinished + chunk, reader.read(max(size, len(unfinished) // 2))
            lines = (text.replace("\r\n", "\n") if "\r" in text else text).split(line_end)
            if len(text) > max_length and len(longest := max(lines, key=len)) > max_length:
                raise LitDataError(
                    f"{path}, line {number + lines.index(longest)}: longer than "
                    f"`max_line_length`, {max_length}. Check the file, or raise that limit."
                )
            unfinished = lines.pop() if chunk else ""
            number += len(lines)
            yield lines
    except UnicodeDecodeError as error:
        line = _line_at(file, reader.buffer.tell() - len(error.object) + error.start)
        raise LitDataError(f"{path}, line {line}: {not_text(error)}.") from error
    finally:
        reader.close()


def _line_at(file: IO[bytes], offset: int) -> int:
    file.seek(0)
    chunks = (file.read(min(_CHUNK_SIZE, offset - n)) for n in range(0, offset, _CHUNK_SIZE))
    return 1 + sum(chunk.count(b"\n") or chunk.count(b"\r") for chunk in chunks)
