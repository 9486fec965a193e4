"""Dealing a plan's batches out to ranks, from any position."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.plans.base import Batching, BatchKey, Plan


class StepSize(NamedTuple):
    """From offset `start` on, a pass takes `size` batches in a row from one group."""

    start: int
    size: int


@dataclass(frozen=True)
class Position:
    """A place in the endless sequence of batches.

    Attributes:
        pass_index: The pass through the data.
        offset: The batches that all ranks together have taken in this pass.
        step_sizes: Those that this pass has had. Only synced plans have one above 1, and a resume
            on another number of ranks may add one for the rest of the pass. If the first starts
            after 0, the pass began at the plan's cursors.
    """

    pass_index: int = 0
    offset: int = 0
    step_sizes: tuple[StepSize, ...] = (StepSize(0, 1),)

    @classmethod
    def at_cursors(cls, plan: Plan, pass_index: int) -> "Position":
        """Return where a plan goes on after its batch sizes, data or weights have changed."""
        skipped = int(plan.skipped.sum())
        return cls(pass_index, skipped, (StepSize(skipped, 1),))

    def next_pass(self) -> "Position":
        """Return the start of the following pass."""
        return Position(self.pass_index + 1, 0, (StepSize(0, self.step_sizes[-1].size),))


class BatchPart(NamedTuple):
    """The key that a worker gets for a training batch.

    Attributes:
        batch: The batch's place in the plan.
        batching: How the plan is cut, which a loaded state may have changed since the worker began.
        part: Which part of the batch this rank takes.
        parts: How many ranks share the batch, as after a resume on more ranks.
        following: The keys that the same worker is likely to get next.
    """

    batch: BatchKey
    batching: Batching
    part: int = 0
    parts: int = 1
    following: tuple["BatchPart", ...] = ()


class Schedule:
    """Gives each rank one batch a step. When too few are left for a step, the next pass starts.

    With `parts`, that many of the `ranks` share each batch, and count as one in `world_size`.

    Raises:
        LitDataError: If a pass has fewer batches than there are ranks.
    """

    def __init__(self, plan: Plan, ranks: int, parts: int = 1) -> None:
        self.plan, self.parts = plan, parts
        self.world_size = ranks // parts
        self._order = first = _PassOrder(plan, 0, self.start().step_sizes)
        if plan.batching.weights != plan.phases[0]:  # All of a mixture's epochs have one length.
            first = _PassOrder(plan.with_sources(plan.sources), 0, first.step_sizes)
        self.steps_per_pass = first.length // self.world_size
        if not self.steps_per_pass:
            raise LitDataError(
                f"The training data makes {first.length} batches, too few for "
                f"{ranks} ranks. Lower `batch_size`, use fewer devices or add data."
            )

    def of_plan(self, plan: Plan) -> "Schedule":
        """Deal another plan out to the same ranks."""
        return Schedule(plan, self.world_size * self.parts, self.parts)

    def start(self) -> Position:
        """Return the position of the very first step."""
        return self.adopt(Position())

    def adopt(self, position: Position) -> Position:
        """Continue from a position that another number of ranks may have left.

        The order stays as it is wherever it can. If steps would straddle two groups of a synced
        plan, the batches not yet taken get a new step size.
        """
        start, size = position.step_sizes[-1]
        taken = position.offset - start
        if not self.plan.synced or not (size % self.world_size or taken % self.world_size):
            return position
        earlier = position.step_sizes if taken else position.step_sizes[:-1]
        return replace(position, step_sizes=(*earlier, StepSize(position.offset, self.world_size)))

    def advance(self, position: Position, steps: int) -> Position:
        """Return the position some steps later, in constant time."""
        steps_left = self.steps_left(position)
        if steps <= steps_left:
            return replace(position, offset=position.offset + steps * self.world_size)
        following = position.next_pass()
        passes, last_step = divmod(steps - steps_left - 1, self.steps_left(following))
        return replace(
            following,
            pass_index=following.pass_index + passes,
            offset=(last_step + 1) * self.world_size,
        )

    def batch_key(self, position: Position, rank: int) -> BatchKey:
        """Return a rank's batch for the step that starts at a position."""
        if not self.steps_left(position):
            position = position.next_pass()
        return self._order_at(position).batch_key(position.offset + rank)

    def batch_keys(self, position: Position, rank: int) -> Iterator[BatchKey]:
        """Yield a rank's batches from a position on, through pass after pass."""
        while True:
            yield self.batch_key(position, rank)
            position = self.advance(position, 1)

    def batch_parts(self, position: Position, rank: int) -> Iterator[BatchPart]:
        """Yield what one of the `ranks` asks its workers for, from a position on."""
        team, part = divmod(rank, self.parts)
        for key in self.batch_keys(position, team):
            yield BatchPart(key, self.plan.batching, part, self.parts)

    def taken_before(self, position: Position) -> Array:
        """Count each group's batches that a pass holds before a position."""
        return self._order_at(position).taken_before(position.offset)

    def steps_left(self, position: Position) -> int:
        """Count the steps from a position to the end of its pass."""
        return max(0, self._order_at(position).length - position.offset) // self.world_size

    def _order_at(self, position: Position) -> "_PassOrder":
        order = self._order  # Read once: a prefetching thread may replace it.
        if (order.pass_index, order.step_sizes) != (position.pass_index, position.step_sizes):
            order = self._order = _PassOrder(self.plan, position.pass_index, position.step_sizes)
        return order


class _Segment(NamedTuple):
    first_step: int
    steps_before: Array
    groups: Array


class _PassOrder:
    """The order of one pass since its step size last changed, worked out a segment at a time."""

    def __init__(self, plan: Plan, pass_index: int, step_sizes: tuple[StepSize, ...]) -> None:
        self.plan = plan
        self.pass_index = pass_index
        self.step_sizes = step_sizes
        self.start, self.size = step_sizes[-1]
        if not self.start:
            self.taken = np.zeros_like(plan.lengths)
            # A group too short for one step repeats records rather than vanish from the pass.
            self.steps = np.maximum(plan.lengths // self.size, plan.lengths > 0)
        else:
            self.taken = plan.skipped
            if earlier := step_sizes[:-1]:
                self.taken = _PassOrder(plan, pass_index, earlier).taken_before(self.start)
            self.steps = np.maximum(plan.lengths - self.taken, 0) // self.size
        self.length = self.start + int(self.steps.sum()) * self.size
        self._segment = _Segment(0, self.taken, np.empty(0, np.int64))
        self._counted: dict[int, Array] = {}

    def batch_key(self, offset: int) -> BatchKey:
        if len(self.steps) == 1:  # One group has no turns to work out.
            return BatchKey(self.pass_index, 0, int(self.taken[0]) + offset - self.start)
        group, taken = self._locate(offset)
        return BatchKey(self.pass_index, group, int(taken[group]))

    def taken_before(self, offset: int) -> Array:
        """Count each group's batches before an offset."""
        if offset >= self.length:
            return np.asarray(self.taken + self.steps * self.size)
        return self._locate(offset)[1]

    def _locate(self, offset: int) -> tuple[int, Array]:
        step, within_step = divmod(offset - self.start, self.size)
        segment = self._segment_of(step)
        turn = step - segment.first_step
        steps = segment.steps_before + np.bincount(segment.groups[:turn], minlength=len(self.steps))
        taken = self.taken + steps * self.size
        group = int(segment.groups[turn])
        taken[group] += within_step
        return group, taken

    def _segment_of(self, step: int) -> _Segment:
        segment = self._segment
        if not 0 <= step - segment.first_step < len(segment.groups):
            # With many ranks every step is in a new segment, whose search mostly repeats the last.
            known, counted = self._counted, {}

            def steps_before(n: int) -> Array:
                if n not in counted:
                    counted[n] = known[n] if n in known else self._steps_before(n)
                return counted[n]

            numbers = range(self.plan.segment_count)
            number = bisect_right(numbers, step, key=lambda n: steps_before(n).sum()) - 1
            before = steps_before(number)
            counts = steps_before(number + 1) - before
            self._counted = counted
            groups = self.plan.interleave(self.pass_index, number, counts)
            segment = self._segment = _Segment(int(before.sum()), before, groups)
        return segment

    def _steps_before(self, segment: int) -> Array:
        """Count each group's steps in earlier segments. Each goes with its first or last batch."""
        before = self.plan.batches_before(self.pass_index, segment)
        due = before - self.taken
        begun = -(-due // self.size)
        waiting = self.plan.steps_wait & (before < self.plan.lengths)
        steps = np.where(waiting, due // self.size, begun)
        return np.asarray(np.minimum(np.maximum(steps, 0), self.steps))
