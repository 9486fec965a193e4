"""Recognising gzip by its content, and saying that it is damaged."""

from typing import IO

from lit_data.errors import LitDataError, printable

_GZIP_MAGIC = b"\x1f\x8b\x08"


def is_gzip(file: IO[bytes]) -> bool:
    """Look at the start of a newly opened file, and go back there."""
    magic = file.read(len(_GZIP_MAGIC))
    file.seek(0)
    return magic == _GZIP_MAGIC


def cannot_decompress(path: str, cause: Exception) -> LitDataError:
    """Return the error for a damaged gzip file."""
    return LitDataError(f"Cannot decompress {printable(path)}: {cause}. Copy or download it again.")
