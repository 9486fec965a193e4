"""Files that load, but that may have been meant otherwise than they are read.

A decoder notes each as it meets it. The notes travel with the batch, so that the main process can
warn once however many workers there are, and `lit-data check` can count them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_collector: "ContextVar[Ambiguities | None]" = ContextVar("ambiguities", default=None)


class Ambiguity(NamedTuple):
    """One such file.

    Attributes:
        source: The file.
        reason: A few fixed words, under which it is counted.
        advice: How it is read, and the option that settles it.
    """

    source: str
    reason: str
    advice: str

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}. {self.advice}"


class Ambiguities:
    """Keeps the first ambiguity of each reason until they are taken.

    Attributes:
        thorough: Whether decoders also look for what is too common to warn of.
    """

    def __init__(self, thorough: bool = False) -> None:
        self.thorough = thorough
        self.first: dict[str, Ambiguity] = {}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Hear what this thread notes during a block."""
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    def take(self) -> list[Ambiguity]:
        """Return what has been noted, and forget it."""
        return [self.first.pop(reason) for reason in list(self.first)]


def note_ambiguity(source: str, reason: str, advice: str) -> None:
    """Report a file to the loader that is reading it, if one is."""
    if collector := _collector.get():
        collector.first.setdefault(reason, Ambiguity(source, reason, advice))


def is_thorough() -> bool:
    """Tell whether the files are being checked, and not read for a run."""
    collector = _collector.get()
    return collector is not None and collector.thorough
