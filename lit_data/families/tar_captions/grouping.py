"""Which samples may share a batch: those of one bucket, one length and the same fields."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.families.tar_captions.buckets import Aspect, BucketFraming, nearest_aspects
from lit_data.families.tar_captions.conditions import Condition
from lit_data.plans.merging import Group
from lit_data.readers.video.draws import fills, frames_between
from lit_data.sources.base import Source
from lit_data.sources.selection import Grouping

CONDITIONS: tuple[Condition | None, ...] = (None, "camera", "wind", "point")


class SampleGroup(NamedTuple):
    """A bucket, the fields that its samples have, and the length of its clips if that varies."""

    aspect: Aspect
    condition: Condition | None = None
    is_edit: bool = False
    frames: int | None = None

    @property
    def name(self) -> str:
        """The name in `summary()`, such as `16:9` or `16:9 camera`."""
        edit, frames = self.is_edit and "edit", self.frames and f"{self.frames} frames"
        return " ".join(
            str(word) for word in (self.aspect.name, self.condition, edit, frames) if word
        )


@dataclass(frozen=True)
class CaptionGrouping(Grouping):
    """What both ways of grouping have in common."""

    aspects: tuple[Aspect, ...]

    @abstractmethod
    def sample_groups(self) -> list[SampleGroup]:
        """List the groups."""

    def groups(self) -> Sequence[Group]:
        """Describe the groups for merging, which changes only the bucket."""
        return [
            Group(each.name, each.aspect.ratio, self._shape_of(each.aspect), each[1:])
            for each in self.sample_groups()
        ]

    def _shape_of(self, aspect: Aspect) -> float:
        return 1 / aspect.ratio


@dataclass(frozen=True)
class StoredGrouping(CaptionGrouping):
    """STARFlow's groups, which its TSVs name and `index_tables` has stored."""

    def sample_groups(self) -> list[SampleGroup]:
        """List the groups in the order of `group_numbers`."""
        return [SampleGroup(*traits) for traits in product(self.aspects, CONDITIONS, (False, True))]

    def assign(self, source: Source) -> Array:
        """Return the stored numbers."""
        return source.packed["groups"]

    def aspect_of(self, group: int) -> Aspect:
        """Return a group's bucket."""
        return self.aspects[group // (2 * len(CONDITIONS))]


def group_numbers(aspects: Array, conditions: Array, is_edit: Array) -> Array:
    """Number the groups of some rows, given their places among the aspects and `CONDITIONS`."""
    return np.asarray((aspects * len(CONDITIONS) + conditions) * 2 + is_edit, np.int32)


@dataclass(frozen=True)
class NearestGrouping(CaptionGrouping):
    """Gives each row the nearest aspect, and a video the longest of `lengths` that it fills."""

    framing: BucketFraming
    upscale: bool
    lengths: tuple[int, ...] = ()
    rate: float = math.inf

    def sample_groups(self) -> list[SampleGroup]:
        """List the groups by length, and within that by aspect."""
        pairs = product(self.lengths or [None], self.aspects)
        return [SampleGroup(aspect, frames=length) for length, aspect in pairs]

    def assign(self, source: Source) -> Array:
        """Return each row's group. A video that fills no length gets the shortest."""
        numbers = nearest_aspects(source.packed["widths"], source.packed["heights"], self.aspects)
        for length in self.lengths[1:]:
            numbers += self._fill(source, length) * len(self.aspects)
        return numbers

    def misfits(self, source: Source, numbers: Array) -> Iterator[tuple[str, Array]]:
        """Mark the videos that are too short, and without `upscale` what is too small."""
        if self.lengths:
            yield (
                f"videos too short for {self.lengths[0]} frames",
                ~self._fill(source, self.lengths[0]),
            )
        if not self.upscale:
            sizes = [self.framing.size(group.aspect) for group in self.sample_groups()]
            yield "rows smaller than their bucket", source.smaller_than(sizes, numbers)

    def _shape_of(self, aspect: Aspect) -> float:
        height, width = self.framing.size(aspect)
        return height / width

    def _fill(self, source: Source, length: int) -> Array:
        starts, ends, counts, rates = map(
            source.packed.__getitem__, ("starts", "ends", "frame_counts", "rates")
        )
        return fills(frames_between(starts, ends, counts, rates)[1], rates, length, self.rate)
