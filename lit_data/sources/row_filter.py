"""Sorting out the rows of a table that cannot be used, a block at a time."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.credentials import without_secrets
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import Block, has_value, parse_number
from lit_data.sources.values import text_of

STATUS = "status"


class RowFilter:
    """Reads a block's columns as arrays, and tracks which rows are still in use.

    A column that the table lacks reads as one without values. `left_out` counts the dropped rows by
    reason, and `faults` keeps the first example of each reason that is a fault in the file.
    """

    def __init__(
        self, table: RowFile, block: Block, left_out: Counter[str], faults: dict[str, str]
    ) -> None:
        self.table, self.block = table, block
        self.left_out, self.faults = left_out, faults
        self.kept = np.ones(len(block.lines), bool)

    def drop(self, rows: Array, reason: str, fault: str | None = None) -> None:
        """Leave out the rows of a mask. With `fault`, which says what is wrong, users are told."""
        dropped = np.flatnonzero(rows & self.kept)
        if len(dropped):
            self.kept[dropped] = False
            self.left_out[reason] += len(dropped)
            if fault:
                case = f"{self.table.where(self.block, dropped[0])}: {fault}"
                self.faults.setdefault(reason, without_secrets(case))

    def drop_failed_downloads(self) -> None:
        """Leave out the rows whose `status` img2dataset or video2dataset has set to a failure."""
        if statuses := self.block.columns.get(STATUS):
            failed = [str(status).startswith("failed_to_") for status in statuses]
            self.drop(np.array(failed), "failed downloads")

    def filled(self, column: str) -> Array:
        """Tell which rows have a value in a column."""
        cells = self.block.columns.get(column)
        if cells is None:
            return np.zeros_like(self.kept)
        return np.fromiter(map(has_value, cells), bool, len(cells))

    def names(self, column: str, *, exact: bool = False) -> list[str]:
        """Return a column of files' names, and drop the rows that have none.

        They lose the spaces round them, unless they are `exact`, as the names in a listing are.
        """
        names = self.block.columns[column]
        if not self.table.is_text and not (exact and set(map(type, names)) == {str}):
            names = [name or "" for name in self.converted(column, text_of)]
        if not all(names):
            empty = np.array([not name for name in names])
            self.drop(empty, f"rows without a {column}", f"{column} is empty")
        return names

    def as_written(
        self, column: str, names: list[str], exists: Callable[[int, str], bool]
    ) -> list[str]:
        """Undo the tidying of a column's names in the rows where a file has the very name."""
        written = self.block.written.get(column, self.block.columns[column])
        if written == names:
            return names
        cells = (cell.removeprefix("./") if isinstance(cell, str) else None for cell in written)
        return [
            cell if cell and name and cell != name and exists(row, cell) else name
            for row, (cell, name) in enumerate(zip(cells, names, strict=True))
        ]

    def converted(self, column: str, convert: Callable[[Any], Any]) -> list[Any]:
        """Convert each cell of a column. Rows that raise `ValueError` are dropped, and get None."""
        cells = self.block.columns[column]
        with suppress(ValueError):
            return list(map(convert, cells))
        values, errors = [], {}
        for row, cell in enumerate(cells):
            try:
                values.append(convert(cell))
            except ValueError as error:
                values.append(None)
                errors[row] = str(error)
        if bad := [row for row in errors if self.kept[row]]:
            mask = np.isin(np.arange(len(cells)), bad)
            self.drop(mask, f"rows with a bad {column}", f"{column} {errors[bad[0]]}")
        return values

    def parsed(self, column: str | None, parse: Callable[[Any], float | None]) -> Array:
        """Return a converted column as numbers, NaN for None."""
        if column is None or column not in self.block.columns:
            return np.full(len(self.kept), np.nan)
        return np.array(self.converted(column, parse), np.float64)

    def sides(self, column: str | None) -> Array:
        """Return a column of widths or heights, as `parse_side` reads them."""
        cells: list[Any] = self.block.columns.get(column, [""]) if column else [""]
        types = set(map(type, cells))
        if types == {str} and all(cells) and "".join(cells).encode(errors="replace").isdigit():
            sides = np.fromstring(" ".join(cells), np.int64, sep=" ")  # Three times as fast.
        elif types <= {int, type(None)} and max(map(abs, filter(None, cells)), default=0) < 2**63:
            sides = np.array(cells, np.float64)
        else:
            return self.parsed(column, lambda cell: parse_side(text_of(cell) or ""))
        return np.where(sides > 0, sides, np.nan)


@lru_cache(2**14)  # A million rows hold only a few thousand sizes.
def parse_side(cell: str) -> int | None:
    """Read a width or a height, or raise `ValueError`. Tools write 0 or -1 for an unknown one."""
    side = parse_number(cell)
    if side is not None and not side.is_integer():
        raise ValueError(f"{cell!r} is not a whole number of pixels")
    return int(side) if side is not None and side > 0 else None
