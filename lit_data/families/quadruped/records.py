"""Numbering the windows of a split."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from lit_data.families.quadruped.catalog import Catalog
from lit_data.families.quadruped.files import FrameFiles, stem_of
from lit_data.families.quadruped.selection import Run
from lit_data.plans.base import Ticket
from lit_data.plans.buckets import BucketPlan
from lit_data.plans.seeding import hash_key
from lit_data.storage.packed import starts_of

Cut = Literal["single", "dense", "strided", "disjoint"]
"""How frames are cut into windows: one frame each, from every start, from every F-th start, or
likewise with no frame in two windows."""


class Window(NamedTuple):
    """The frames of one sample, before a short window is padded."""

    frames: list[FrameFiles]
    category: str
    sequence_index: int
    first_index: int


class WindowRecords:
    """The windows of some runs of frames, found by arithmetic and not listed one by one.

    Args:
        catalog: The files.
        runs: The frames, with each group's together.
        cut: How sequences are cut. Single images always make a window each.
        num_frames: The most frames in a window.
        feature_root: The tree that is parallel to `root`, if there is one.
        group_of: Names a run's group; by default, after its category.

    Attributes:
        groups: The records of each group.
        runs_of: The runs of each group.
        starts: The first record of each run, and then the number of records.
    """

    def __init__(
        self,
        catalog: Catalog,
        runs: Sequence[Run],
        cut: Cut,
        num_frames: int,
        feature_root: str | None,
        group_of: Callable[[Run], str] = lambda run: run.category,
    ) -> None:
        self._index, self._roots = catalog.index, catalog.roots
        self._cut, self._feature_root = cut, feature_root
        self._categories = list(dict.fromkeys(run.category for run in runs))
        numbers = {name: number for number, name in enumerate(self._categories)}

        grouped: dict[str, list[Run]] = {}
        for name, members in groupby(runs, group_of):
            grouped.setdefault(name, []).extend(members)
        rows = [
            _Row(
                run.frames.start,
                len(run.frames),
                run.first_index,
                num_frames if run.folder.is_sequence and cut != "single" else 1,
                numbers[run.category],
                run.folder.root,
            )
            for members in grouped.values()
            for run in members
        ]
        self._rows = np.array(rows, np.int32)
        self.starts = starts_of(len(self._window_starts(row)) for row in rows)
        bounds = starts_of(map(len, grouped.values())).tolist()
        self.runs_of = {name: range(*bounds[n : n + 2]) for n, name in enumerate(grouped)}
        self.groups = {
            name: range(self.starts[members.start], self.starts[members.stop])
            for name, members in self.runs_of.items()
        }

    def __len__(self) -> int:
        return int(self.starts[-1])

    def window(self, record: int) -> Window:
        """Return a record's frames."""
        run = int(self.starts.searchsorted(record, "right")) - 1
        row = _Row(*self._rows[run].tolist())
        start = self._window_starts(row)[record - self.starts[run]]
        if self._cut == "strided" and row.window_length > 1:
            start = min(start, max(0, row.length - 2))  # A lone last frame would show no motion.
        positions = range(start, min(start + row.window_length, row.length))
        frames = [self._files(row.first_frame + position, row.root) for position in positions]
        return Window(frames, self._categories[row.category], run, row.first_index + start)

    def _window_starts(self, row: "_Row") -> range:
        if row.window_length == 1:
            return range(row.length)
        if self._cut == "dense":
            return range(max(1, row.length - 1))
        return range(0, row.length, row.window_length)

    def _files(self, frame: int, root_number: int) -> FrameFiles:
        crop, root = self._index.path(frame), self._roots[root_number]
        feature_root = None if root.is_test_root else self._feature_root
        return FrameFiles(crop, stem_of(crop).removeprefix(root.base), feature_root)


class _Row(NamedTuple):
    """A run, as plain numbers."""

    first_frame: int
    length: int
    first_index: int
    window_length: int
    category: int
    root: int


class OneWindowPlan(BucketPlan):
    """Visits each sequence once a pass, at a window that is drawn anew each time."""

    def __init__(self, windows: WindowRecords, batch_size: int, seed: int) -> None:
        super().__init__(windows.runs_of, batch_size, seed)
        self.starts = windows.starts

    def records(self, ticket: Ticket) -> list[int]:
        """Return a window of each of a batch's sequences."""
        sequences = super().records(ticket)
        return [self._draw(run, *ticket, slot) for slot, run in enumerate(sequences)]

    def substitutes(self, ticket: Ticket, slot: int, count: int) -> list[int]:
        """Return windows of the category's sequences, going round them if they are few."""
        sequences = super().substitutes(ticket, slot, count)
        turns = range(count)
        return [self._draw(sequences[n % len(sequences)], *ticket, slot, n) for n in turns]

    def _draw(self, run: int, *key: int) -> int:
        first, stop = self.starts[run : run + 2].tolist()
        return int(first + hash_key(self.seed, "window", *key) % (stop - first))
