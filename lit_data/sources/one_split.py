"""Refusing rows that belong to several splits, by a column or by their files' folders."""

from collections.abc import Iterable
from typing import Any

from lit_data.errors import LitDataError
from lit_data.storage.split_names import SplitFinder, names_a_split, split_of

SPLIT = "split"
"""The role of the column that names a row's split. Without one, its folders stand for it."""


def value_of(cell: Any) -> str:
    """Return a cell of that column as text, which is empty unless it may name a split."""
    return cell if isinstance(cell, str) else ""


def split_for_filters(value: str, folder: str) -> str:
    """Return a row's `split` where no column has that name, from another or from its folder."""
    return value if names_a_split(value) else split_of(folder)


class OneSplit:
    """Checks the rows of a source as they are indexed."""

    def __init__(self) -> None:
        self._by_value, self._by_folder = SplitFinder(), SplitFinder()

    def add(self, where: str, rows: Iterable[tuple[str | None, str]]) -> None:
        """Look at some rows: the `value_of` each one's cell if it has one, and its folder."""
        for value, folder in sorted(set(rows), key=str):
            is_named = bool(value and names_a_split(value))
            if value is not None:
                self._by_value.note(None, not is_named or split_of(value) == "train", value)
            if not is_named:
                self._by_folder.add([folder])
        if found := self._by_value.found or self._by_folder.found:
            kept = found[0] if self._by_value.found and names_a_split(found[0]) else "train"
            raise LitDataError(
                f"{where} holds several splits, such as {found[0]!r} and {found[1]!r}. Choose one "
                f'with `filters=[("split", "==", "{kept}")]`, or use all rows with '
                '`columns={"split": None}`.'
            )
