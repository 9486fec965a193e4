"""TEMPORARY: import from `lit_data.captioned.buckets`."""  # TEMPORARY

from typing import NamedTuple

from lit_data.arrays import Size
from lit_data.captioned.buckets import STANDARD_ASPECTS, Aspect, nearest_aspects

__all__ = ["STANDARD_ASPECTS", "Aspect", "BucketFraming", "nearest_aspects"]


class BucketFraming(NamedTuple):
    """Use `Aspect.size`."""

    image_size: int
    multiple: int
    buckets: bool

    def size(self, aspect: Aspect) -> Size:
        """Use `Aspect.size`."""
        return aspect.size(self.image_size, self.multiple)
