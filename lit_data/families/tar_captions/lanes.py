"""What rows must have in common to share a batch."""

from itertools import product
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.families.tar_captions.buckets import Aspect
from lit_data.families.tar_captions.conditions import Condition

CONDITIONS: tuple[Condition | None, ...] = (None, "camera", "wind", "point")


class Lane(NamedTuple):
    """A bucket, and the fields that its samples have."""

    aspect: Aspect
    condition: Condition | None
    is_edit: bool

    @property
    def name(self) -> str:
        """The name in `summary()`, such as `16:9` or `16:9 camera`."""
        words = self.aspect.name, self.condition, "edit" if self.is_edit else None
        return " ".join(filter(None, words))


def all_lanes(aspects: list[Aspect]) -> list[Lane]:
    """List the lanes of some buckets, in the order of `lane_numbers`."""
    return [Lane(*traits) for traits in product(aspects, CONDITIONS, (False, True))]


def lane_numbers(aspects: Array, conditions: Array, is_edit: Array) -> Array:
    """Number the lanes of some rows, given their places among the aspects and `CONDITIONS`."""
    return np.asarray((aspects * len(CONDITIONS) + conditions) * 2 + is_edit, np.int32)
