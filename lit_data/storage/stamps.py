"""Stamps, which tell files apart by their content, and taking them while the files are read.

A stamp survives a copy or a move, but needs the bytes. A *revision* needs none, and tells only
that a file is untouched.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import xxhash

_taken: ContextVar[dict[str, int] | None] = ContextVar("stamps", default=None)


def stamp_of(content: bytes | memoryview) -> int:
    """Hash some bytes to 64 bits. Stores hold the values.

    A CRC-32 would not do: the CRCs inside a PNG cancel half of its bits.
    """
    return xxhash.xxh3_64_intdigest(content)


@contextmanager
def taking_stamps() -> Iterator[dict[str, int]]:
    """Gather the stamps of the files that this thread reads during a block, by their names."""
    token = _taken.set(stamps := dict[str, int]())
    try:
        yield stamps
    finally:
        _taken.reset(token)


def is_taking_stamps() -> bool:
    """Tell whether files must be read whole, as their stamps are being taken."""
    return _taken.get() is not None


def note_content(name: str, content: bytes | memoryview) -> None:
    """Stamp a file that has just been read, if stamps are being taken."""
    if is_taking_stamps():
        note_stamp(name, stamp_of(content))


def note_stamp(name: str, stamp: int) -> None:
    """Do the same for a file whose stamp is known."""
    if (stamps := _taken.get()) is not None:
        stamps[name] = stamp
