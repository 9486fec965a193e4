"""How the tools print. Results go to standard output, and all else to standard error."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from lit_data.errors import LitDataError, LitDataWarning, for_message


def show(*lines: str) -> None:
    """Print lines that may hold names from the data."""
    try:
        print(*map(for_message, lines), sep="\n", flush=True)
    except BrokenPipeError:  # A reader such as `head` has had enough. The work still finishes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def writing(path: str | Path, mode: str = "w") -> IO[Any]:
    """Open a result's file, in a new folder if need be."""
    with blaming_output(Path(path)):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path).open(mode)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align rows of cells: the first column to the left, the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def counted(count: int, noun: str) -> str:
    """Write a number of things whose plural takes an s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Gather what the library warns of or logs, in place of printing it.

    Bad samples are passed over, as they may be millions and are reported in another way.
    """
    found: list[str] = []
    logger = logging.getLogger("lit_data")

    def collect_record(record: logging.LogRecord) -> bool:
        if not str(record.msg).startswith("Skipped bad sample"):
            collect(record.getMessage())
        return False

    outer, logger.filters = logger.filters, [collect_record]
    try:
        with warnings_to(found.append) as collect:
            warnings.simplefilter("always", LitDataWarning)
            yield found
    finally:
        logger.filters = outer


@contextmanager
def warnings_to(take: Callable[[str], None]) -> Iterator[Callable[..., None]]:
    """Hand each of the library's warnings to a function, once and without its source code."""
    show_other, seen = warnings.showwarning, set()

    def show_warning(message: Any, category: type[Warning] = LitDataWarning, *place: Any) -> None:
        if not issubclass(category, LitDataWarning):
            show_other(message, category, *place)
        elif str(message) not in seen:
            seen.add(str(message))
            take(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield show_warning


def print_warning(message: str) -> None:
    """Print one line, above any progress bar."""
    tqdm.write(f"lit-data: warning: {message}", file=sys.stderr)


@contextmanager
def blaming_output(output: Path) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into an error that names the place."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise LitDataError(f"Cannot write to {output}: {cause}. Check --out.") from error
