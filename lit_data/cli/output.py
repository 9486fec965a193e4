"""How the tools print. Results go to standard output, and all else to standard error."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from lit_data.errors import LitDataError, LitDataWarning, printable


def progress_bar(title: str, total: int | None, unit: str) -> Any:
    """Return a bar that shows after a second, and seldom fills a log."""
    interval = 0.1 if sys.stderr.isatty() else 10.0
    return tqdm(
        desc=title, total=total, unit=f" {unit}", delay=1, mininterval=interval, leave=False
    )


def show(*lines: str) -> None:
    """Print lines that may hold names from the data."""
    try:
        print(*map(printable, lines), sep="\n", flush=True)
    except BrokenPipeError:  # A reader such as `head` has had enough. The work still finishes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def writing(path: str | Path, mode: str = "w") -> IO[Any]:
    """Open a result's file, in a new folder if need be."""
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path).open(mode)
    except OSError as error:
        raise LitDataError(f"Cannot write {path}: {error.strerror}. Check --out.") from error


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align rows of cells: the first column to the left, the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def in_bytes(size: float) -> str:
    """Write a size as people read it."""
    return str(tqdm.format_sizeof(size, "B")) if size >= 1000 else f"{size:.0f}B"


def counted(count: int, noun: str) -> str:
    """Write a number of things whose plural takes an s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Gather what the library warns of or logs, in place of printing it.

    Bad samples are passed over, as they may be millions and are reported in another way.
    """
    found: list[str] = []
    logger, show_other = logging.getLogger("lit_data"), warnings.showwarning

    def collect_warning(message: Any, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, LitDataWarning):
            show_other(message, category, *place)
        elif str(message) not in found:
            found.append(str(message))

    def collect_record(record: logging.LogRecord) -> bool:
        if not str(record.msg).startswith("Skipped bad sample"):
            collect_warning(record.getMessage(), LitDataWarning)
        return False

    outer, logger.filters = logger.filters, [collect_record]
    try:
        with warnings.catch_warnings(action="always", category=LitDataWarning):
            warnings.showwarning = collect_warning  # type: ignore[assignment]
            yield found
    finally:
        logger.filters = outer


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each of the library's warnings once, as one line without its source code."""
    show_other, shown = warnings.showwarning, set()

    def show_warning(message: Any, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, LitDataWarning):
            show_other(message, category, *place)
        elif str(message) not in shown:
            shown.add(str(message))
            tqdm.write(f"lit-data: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield
