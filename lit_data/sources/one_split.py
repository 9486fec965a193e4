"""Refusing rows that belong to several splits, by a column or by their files' folders."""

from collections.abc import Iterable
from typing import Any

from lit_data.errors import LitDataError
from lit_data.storage.split_names import SplitFinder

SPLIT = "split"
"""The role of the column that names a row's split. Without one, its folders stand for it."""


class OneSplit:
    """Checks the rows of a source as they are indexed."""

    def __init__(self) -> None:
        self._by_value, self._by_folder = SplitFinder(), SplitFinder()

    def add(self, where: str, values: Iterable[Any], folders: Iterable[str]) -> None:
        """Look at some rows' values in the split column, and at the folders of those without."""
        self._by_value.add(sorted({value for value in values if value and isinstance(value, str)}))
        self._by_folder.add(sorted(folders))
        if found := self._by_value.found or self._by_folder.found:
            kept = found[0] if self._by_value.found else "train"
            raise LitDataError(
                f"{where} holds several splits, such as {found[0]!r} and {found[1]!r}. Choose one "
                f'with `filters=[("split", "==", "{kept}")]`, or use all rows with '
                '`columns={"split": None}`.'
            )
