"""How far each source of a mixture has come in its own passes."""

from dataclasses import replace
from typing import cast

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.base import BatchKey, Cursor, Plan
from lit_data.plans.lanes import LanePlan
from lit_data.plans.schedule import Position, Schedule


class SourceStream:
    """A source's endless sequence of batches, of which each pass of the mixture takes a stretch.

    Attributes:
        cycle: The batches in one of the source's own passes.
        stretch: The batches in one of the mixture's passes.
        lengths: How the stretch divides among the groups.
    """

    def __init__(self, plan: Plan, stretch: int) -> None:
        self.plan = plan
        self.schedule = Schedule(plan, 1)
        self.cycle = self.schedule.steps_per_pass
        self.stretch = stretch
        own = self._cycles = plan.lengths if plan.synced else np.array([self.cycle])
        self.lengths = np.maximum(np.rint(own * (stretch / self.cycle)).astype(np.int64), own > 0)
        self._lead, self._lead_in_all = np.zeros_like(own), 0

    def steps(self, world_size: int) -> int:
        """Count the source's steps in a pass of the mixture."""
        return int(np.maximum(self.lengths // world_size, self.lengths > 0).sum())

    def go_on(self, pass_index: int, is_aligned: bool) -> Array:
        """Begin a pass of the mixture at the plan's cursors, and count the batches that it skips.

        If the source's passes are aligned with the mixture's, they stay so. Else none is skipped.
        """
        passes = np.array([cursor.pass_index for cursor in self.plan.batching.cursors])
        taken = passes * self.plan.lengths + self.plan.skipped
        ahead = (taken if self.plan.synced else taken.sum()) - pass_index * self.lengths
        if is_aligned:
            return np.asarray(ahead)
        self._lead, self._lead_in_all = ahead, int(taken.sum()) - pass_index * self.stretch
        return np.zeros(len(ahead), np.int64)

    def cursors(self, pass_index: int, taken: Array) -> tuple[Cursor, ...]:
        """Say where the source's lanes stand at some place in the mixture's pass."""
        plan, counts = cast(LanePlan, self.plan), self._lead + pass_index * self.lengths + taken
        if plan.synced:
            return plan.cursors(*np.divmod(counts, np.maximum(self._cycles, 1)))
        position = self._position(int(counts[0]))
        return plan.cursors(position.pass_index, self.schedule.taken_before(position))

    def batch_key(self, pass_index: int, group: int, number: int) -> BatchKey:
        """Translate a place in the mixture's pass into the source's own key."""
        count = int(self._lead[group]) + pass_index * int(self.lengths[group]) + number
        if not self.plan.synced:
            return self.schedule.batch_key(self._position(count), rank=0)
        own_pass, own_number = divmod(count, int(self._cycles[group]))
        return BatchKey(own_pass, group, own_number)

    def batches_before(self, pass_index: int, segment: int, segments: int) -> Array:
        """Count each group's batches in a part of a pass, at the pace of the source's plan."""
        first = self._lead_in_all + pass_index * self.stretch
        start, now, end = (
            self._taken_before(first + self.stretch * part // segments)
            for part in (0, segment, segments)
        )
        return np.asarray((now - start) * self.lengths // np.maximum(end - start, 1))

    def _position(self, count: int) -> Position:
        own_pass, offset = divmod(count, self.cycle)
        cursors = self.plan.batching.cursors
        if cursors and cursors[0].pass_index == own_pass:
            return replace(Position.at_cursors(self.plan, own_pass), offset=offset)
        return Position(own_pass, offset)

    def _taken_before(self, count: int) -> Array:
        own_pass, offset = divmod(count, self.cycle)
        within = self.schedule.taken_before(Position(own_pass, offset))
        return np.asarray(own_pass * self.plan.lengths + within)
