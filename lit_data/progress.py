"""The progress bar of indexing and of the tools, and how they write sizes."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

from lit_data.credentials import without_secrets
from lit_data.errors import for_message

T = TypeVar("T")


def progress_bar(
    title: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None
) -> Any:
    """Return a bar that shows after a second, and seldom fills a log."""
    interval = 0.1 if sys.stderr.isatty() else 10.0
    style = {"unit": f" {unit}", "delay": 1, "mininterval": interval, "leave": False}
    return tqdm(items, for_message(title), total, **style)


def with_progress(items: Iterable[T], path: str, unit: str) -> Iterable[T]:
    """Show how far the indexing of a file or folder has come."""
    bar: Iterable[T] = progress_bar(
        f"Indexing {without_secrets(path).rpartition('/')[2]}", unit, items
    )
    return bar


def in_bytes(size: float) -> str:
    """Write a size as people read it."""
    return str(tqdm.format_sizeof(size, "B")) if size >= 1000 else f"{size:.0f}B"
