"""Leaving records out of a plan."""

from collections.abc import Sequence

import numpy as np

from lit_data.arrays import Array
from lit_data.storage.packed import starts_of


class Subset:
    """The records that a mask keeps, numbered anew in their order.

    Attributes:
        before: How many of them lie before each of the old numbers, and then how many there are.
    """

    def __init__(self, kept: Array) -> None:
        self.kept = kept
        self.before = starts_of(kept).astype(np.min_scalar_type(len(kept)))

    def of(self, records: Sequence[int]) -> Sequence[int]:
        """Return the new numbers of those that are kept among some records."""
        old = np.asarray(records, np.int64)
        return self.before[old[self.kept[old]]]  # type: ignore[return-value]
