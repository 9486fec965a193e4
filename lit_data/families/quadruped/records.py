"""Numbering the windows of a split."""

from collections.abc import Callable, Sequence
from itertools import chain, groupby, pairwise
from typing import Literal, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.families.quadruped.catalog import Catalog
from lit_data.families.quadruped.files import FrameFiles, gaps_among, stem_of
from lit_data.families.quadruped.selection import FrameSpan
from lit_data.plans.base import BatchKey
from lit_data.plans.buckets import BucketPlan, Groups
from lit_data.plans.seeding import hash_key
from lit_data.plans.subset import Subset
from lit_data.storage.packed import starts_of

Cut = Literal["single", "dense", "strided", "disjoint"]
"""How frames are cut into windows: one frame each, from every start, from every F-th start, or
likewise with no frame in two windows."""


class FrameWindow(NamedTuple):
    """The frames of one sample, before a short window is padded."""

    frames: list[FrameFiles]
    category: str
    sequence_index: int
    first_index: int
    has_boxes: bool


class WindowRecords:
    """The windows of some spans of frames, found by arithmetic and not listed one by one.

    Args:
        catalog: The files.
        spans: The frames, with each group's together.
        cut: How sequences are cut. Single images always make a window each.
        num_frames: The most frames in a window.
        feature_root: The tree that is parallel to `root`, if there is one.
        has_flow: Whether a window must not span a missing frame, across which no flow is stored.
        group_of: Names a span's group; by default, after its category.

    Attributes:
        groups: The records of each group.
        spans_of: The spans of each group.
        starts: The first record of each span, and then the number of records.
        gaps: How many places there are at which a missing frame has cut a sequence.
    """

    def __init__(
        self,
        catalog: Catalog,
        spans: Sequence[FrameSpan],
        cut: Cut,
        num_frames: int,
        feature_root: str | None,
        has_flow: bool,
        group_of: Callable[[FrameSpan], str] = lambda span: span.category,
    ) -> None:
        self._index, self._roots = catalog.index, catalog.roots
        self._cut, self._feature_root = cut, feature_root
        self._categories = list(dict.fromkeys(span.category for span in spans))
        numbers = {name: number for number, name in enumerate(self._categories)}

        grouped: dict[str, list[FrameSpan]] = {}
        for name, members in groupby(spans, group_of):
            grouped.setdefault(name, []).extend(members)
        rows = []
        for sequence, span in enumerate(chain.from_iterable(grouped.values())):
            length = num_frames if span.folder.is_sequence and cut != "single" else 1
            own = length, numbers[span.category], span.folder.root, span.folder.has_boxes, sequence
            for part in self._unbroken(span) if has_flow and length > 1 else [span.frames]:
                first_index = span.first_index + part.start - span.frames.start
                rows.append(_Row(part.start, len(part), first_index, *own))
        self._rows, self.gaps = np.array(rows, np.int32), len(rows) - len(spans)
        self._row_starts = starts_of(len(self._window_starts(row)) for row in rows)
        sequences = [row.sequence for row in rows]
        self.starts = self._row_starts[np.searchsorted(sequences, range(len(spans) + 1))]
        bounds = starts_of(map(len, grouped.values())).tolist()
        self.spans_of = {name: range(*bounds[n : n + 2]) for n, name in enumerate(grouped)}
        self.groups = {
            name: range(self.starts[members.start], self.starts[members.stop])
            for name, members in self.spans_of.items()
        }

    def __len__(self) -> int:
        return int(self.starts[-1])

    def window(self, record: int) -> FrameWindow:
        """Return a record's frames."""
        number = int(self._row_starts.searchsorted(record, "right")) - 1
        row = _Row(*self._rows[number].tolist())
        start = self._window_starts(row)[record - self._row_starts[number]]
        if self._cut == "strided" and row.window_length > 1:
            start = min(start, max(0, row.length - 2))  # A lone last frame would show no motion.
        positions = range(start, min(start + row.window_length, row.length))
        frames = [self._files(row.first_frame + position, row.root) for position in positions]
        category = self._categories[row.category]
        return FrameWindow(
            frames, category, row.sequence, row.first_index + start, bool(row.has_boxes)
        )

    def _unbroken(self, span: FrameSpan) -> list[range]:
        """Cut a span wherever a frame is missing."""
        whole, frames = span.folder.frames, span.frames
        gaps = gaps_among(len(whole), lambda place: stem_of(self._index.path(whole[place])))
        cuts = [whole[place] for place in gaps if whole[place] in frames[1:]]
        return [range(*ends) for ends in pairwise([frames.start, *cuts, frames.stop])]

    def _window_starts(self, row: "_Row") -> range:
        if row.window_length == 1:
            return range(row.length)
        if self._cut == "dense":
            return range(max(1, row.length - 1))
        return range(0, row.length, row.window_length)

    def _files(self, frame: int, root_number: int) -> FrameFiles:
        crop, root = self._index.path(frame), self._roots[root_number]
        feature_root = self._feature_root if root.option == "root" else None
        return FrameFiles(crop, stem_of(crop).removeprefix(root.base), feature_root)


class _Row(NamedTuple):
    """A span, or its part between two missing frames, as plain numbers."""

    first_frame: int
    length: int
    first_index: int
    window_length: int
    category: int
    root: int
    has_boxes: int
    sequence: int


class OneWindowPlan(BucketPlan):
    """Visits each sequence once a pass, at a window that is drawn anew each time.

    `spans_of` and `starts` are those of `WindowRecords`.
    """

    def __init__(self, spans_of: Groups, starts: Array, batch_size: int, seed: int) -> None:
        super().__init__(spans_of, batch_size, seed)
        self.starts = starts

    def records(self, key: BatchKey) -> list[int]:
        """Return a window of each of a batch's sequences."""
        sequences = super().records(key)
        return [self._draw(span, *key, slot) for slot, span in enumerate(sequences)]

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return windows of the category's sequences, going round them if they are few."""
        sequences = super().substitutes(key, slot, count)
        turns = range(count)
        return [self._draw(sequences[n % len(sequences)], *key, slot, n) for n in turns]

    def restricted(self, subset: Subset) -> "OneWindowPlan":
        """Return the plan of the sequences that have windows left."""
        starts = subset.before[self.starts]
        spans_of = {
            name: [span for span in spans if starts[span] < starts[span + 1]]
            for name, spans in zip(self.names, self.buckets, strict=True)
        }
        return OneWindowPlan(spans_of, starts, self.batching.sizes[0], self.seed)

    def _draw(self, span: int, *draw: int) -> int:
        first, stop = self.starts[span : span + 2].tolist()
        return int(first + hash_key(self.seed, "window", *draw) % (stop - first))
