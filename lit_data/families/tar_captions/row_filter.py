"""Sorting out the rows of shard TSVs that cannot be used, a block at a time."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from lit_data.arrays import Array
from lit_data.readers.tables import Block, has_value, parse_number


class RowFilter:
    """Reads a block's columns as arrays, and tracks which rows are still in use.

    A column that the table lacks reads as one without values. `left_out` counts the dropped rows by
    reason, and `faults` keeps the first example of each reason that is a fault in the file.
    """

    def __init__(
        self, path: str, block: Block, left_out: Counter[str], faults: dict[str, str]
    ) -> None:
        self.path, self.block = path, block
        self.left_out, self.faults = left_out, faults
        self.kept = np.ones(len(block.lines), bool)

    def drop(self, rows: Array, reason: str, fault: str | None = None) -> None:
        """Leave out the rows of a mask. With `fault`, which says what is wrong, users are told."""
        dropped = np.flatnonzero(rows & self.kept)
        if len(dropped):
            self.kept[dropped] = False
            self.left_out[reason] += len(dropped)
            if fault:
                line = self.block.lines[dropped[0]]
                self.faults.setdefault(reason, f"{self.path}, line {line}: {fault}")

    def filled(self, column: str) -> Array:
        """Tell which rows have a value in a column."""
        cells = self.block.columns.get(column)
        if cells is None:
            return np.zeros_like(self.kept)
        return np.fromiter(map(has_value, cells), bool, len(cells))

    def parsed(self, column: str, parse: Callable[[str], float | None]) -> Array:
        """Return a column as numbers, NaN for None. Rows that raise `ValueError` are dropped."""
        cells = self.block.columns.get(column)
        if cells is None:
            return np.full(len(self.kept), np.nan)
        try:
            return np.array(list(map(parse, cells)), np.float64)
        except ValueError:
            return np.array([self._parsed_cell(column, n, parse) for n in range(len(cells))], float)

    def sides(self, column: str) -> Array:
        """Return a column of widths or heights, as `parse_side` reads them."""
        cells = self.block.columns.get(column, [""])
        digits = "".join(cells)
        if not (all(cells) and digits.isascii() and digits.encode().isdigit()):
            return self.parsed(column, parse_side)
        sides = np.fromstring(" ".join(cells), np.int64, sep=" ")  # Three times as fast.
        return np.where(sides > 0, sides, np.nan)

    def _parsed_cell(
        self, column: str, row: int, parse: Callable[[str], float | None]
    ) -> float | None:
        try:
            return parse(self.block.columns[column][row])
        except ValueError as error:
            rows = np.arange(len(self.kept)) == row
            self.drop(rows, f"rows with a bad {column}", f"{column} {error}")
            return None


@lru_cache(2**14)  # A million rows hold only a few thousand sizes.
def parse_side(cell: str) -> int | None:
    """Read a width or a height, or raise `ValueError`. Tools write 0 or -1 for an unknown one."""
    side = parse_number(cell)
    if side is not None and not side.is_integer():
        raise ValueError(f"{cell!r} is not a whole number of pixels")
    return int(side) if side is not None and side > 0 else None
