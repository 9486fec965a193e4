"""The lines of a text file, whatever its byte-order mark and line ends."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from typing import IO

from lit_data.errors import LitDataError, printable

Line = tuple[int, str]
"""A line's number, counted from 1, and its text without the line end."""

_HEAD_BYTES = 2**16
_ENCODING_OF_MARK = {  # UTF-32's mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def text_lines(file: IO[bytes], path: str, max_length: int) -> Iterator[Line]:
    """Yield every line of a seekable file in UTF-8, UTF-16 or UTF-32.

    Raises:
        LitDataError: If the file is in another encoding, or a line is over `max_length`.
    """
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    encoding = _encoding_of(head)
    # Scraped captions hold stray carriage returns, so those end lines only if nothing else does.
    line_end = "\r" if b"\r" in head and b"\n" not in head else "\n"
    text = io.TextIOWrapper(file, encoding, newline=line_end)
    number = 0
    try:
        for number, line in enumerate(iter(partial(text.readline, max_length + 1), ""), start=1):
            if len(line) > max_length:
                raise LitDataError(
                    f"{printable(path)}, line {number}: longer than `max_line_length`, "
                    f"{max_length}. Check that this is the right file, or raise the limit."
                )
            yield number, line.rstrip("\r\n")
    except UnicodeDecodeError as error:
        number += 1 + error.object[: error.start].count(line_end.encode())
        raise LitDataError(
            f"{printable(path)}, line {number}: {error.object[error.start : error.end]!r} is not "
            f"{error.encoding.upper()} text. Save the file as UTF-8."
        ) from error


def _encoding_of(head: bytes) -> str:
    for mark, encoding in _ENCODING_OF_MARK.items():
        if head.startswith(mark):
            return encoding
    if head[1:4:2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if head[0:4:2] == b"\0\0" else "utf-8-sig"
