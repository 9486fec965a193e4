"""The progress bar of indexing and of the tools."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from lit_data.errors import for_message


def progress_bar(
    title: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None
) -> Any:
    """Return a bar that shows after a second, and seldom fills a log."""
    interval = 0.1 if sys.stderr.isatty() else 10.0
    style = {"unit": f" {unit}", "delay": 1, "mininterval": interval, "leave": False}
    return tqdm(items, for_message(title), total, **style)
