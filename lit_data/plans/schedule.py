"""Dealing a plan's batches out to ranks, from any position."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.plans.base import Plan, Ticket


class Grouping(NamedTuple):
    """From offset `start` on, a pass takes `size` batches in a row from one lane."""

    start: int
    size: int


@dataclass(frozen=True)
class Position:
    """A place in the endless sequence of batches.

    Attributes:
        pass_index: The pass through the data.
        offset: The batches that all ranks together have taken in this pass.
        groupings: How this pass has been grouped so far. Only synced plans group; a resume on
            another number of ranks may regroup what is left of the pass.
    """

    pass_index: int = 0
    offset: int = 0
    groupings: tuple[Grouping, ...] = (Grouping(0, 1),)

    def next_pass(self) -> "Position":
        """Return the start of the following pass."""
        return Position(self.pass_index + 1, 0, (Grouping(0, self.groupings[-1].size),))


class Schedule:
    """Gives each rank one batch a step. When too few are left for a step, the next pass starts.

    Raises:
        LitDataError: If a pass has fewer batches than there are ranks.
    """

    def __init__(self, plan: Plan, world_size: int) -> None:
        self.plan = plan
        self.world_size = world_size
        self._order = _PassOrder(plan, 0, self.start().groupings)
        self.steps_per_pass = self._order.length // world_size
        if not self.steps_per_pass:
            raise LitDataError(
                f"The training data makes {self._order.length} batches, too few for "
                f"{world_size} ranks. Lower `batch_size`, use fewer devices or add data."
            )

    def start(self) -> Position:
        """Return the position of the very first step."""
        return self.adopt(Position())

    def adopt(self, position: Position) -> Position:
        """Continue from a position that another number of ranks may have left.

        The order stays as it is wherever it can. If steps would straddle two lanes of a synced
        plan, the batches not yet taken are regrouped.
        """
        start, size = position.groupings[-1]
        taken = position.offset - start
        if not self.plan.synced or not (size % self.world_size or taken % self.world_size):
            return position
        earlier = position.groupings if taken else position.groupings[:-1]
        return replace(position, groupings=(*earlier, Grouping(position.offset, self.world_size)))

    def advance(self, position: Position, steps: int) -> Position:
        """Return the position some steps later, in constant time."""
        steps_left = self._steps_left(position)
        if steps <= steps_left:
            return replace(position, offset=position.offset + steps * self.world_size)
        following = position.next_pass()
        passes, last_step = divmod(steps - steps_left - 1, self._steps_left(following))
        return replace(
            following,
            pass_index=following.pass_index + passes,
            offset=(last_step + 1) * self.world_size,
        )

    def ticket(self, position: Position, rank: int) -> Ticket:
        """Return a rank's batch for the step that starts at a position."""
        if not self._steps_left(position):
            position = position.next_pass()
        return self._order_at(position).ticket(position.offset + rank)

    def tickets(self, position: Position, rank: int) -> Iterator[Ticket]:
        """Yield a rank's batches from a position on, through pass after pass."""
        while True:
            yield self.ticket(position, rank)
            position = self.advance(position, 1)

    def taken_before(self, position: Position) -> Array:
        """Count each lane's batches that a pass holds before a position."""
        return self._order_at(position).taken_before(position.offset)

    def _steps_left(self, position: Position) -> int:
        return max(0, self._order_at(position).length - position.offset) // self.world_size

    def _order_at(self, position: Position) -> "_PassOrder":
        order = self._order  # Read once: a prefetching thread may replace it.
        if (order.pass_index, order.groupings) != (position.pass_index, position.groupings):
            order = self._order = _PassOrder(self.plan, position.pass_index, position.groupings)
        return order


class _Stage(NamedTuple):
    first_group: int
    groups_before: Array
    lanes: Array


class _PassOrder:
    """The order of one pass from its latest grouping on, worked out a stage at a time."""

    def __init__(self, plan: Plan, pass_index: int, groupings: tuple[Grouping, ...]) -> None:
        self.plan = plan
        self.pass_index = pass_index
        self.groupings = groupings
        self.start, self.size = groupings[-1]
        if len(groupings) == 1:
            self.taken = np.zeros_like(plan.lengths)
            # A lane too short for one group repeats records rather than vanish from the pass.
            self.groups = np.maximum(plan.lengths // self.size, plan.lengths > 0)
        else:
            self.taken = _PassOrder(plan, pass_index, groupings[:-1]).taken_before(self.start)
            self.groups = np.maximum(plan.lengths - self.taken, 0) // self.size
        self.length = self.start + int(self.groups.sum()) * self.size
        self._stage = _Stage(0, self.taken, np.empty(0, np.int64))
        self._counted: dict[int, Array] = {}

    def ticket(self, offset: int) -> Ticket:
        if len(self.groups) == 1:  # One lane has no turns to work out.
            return Ticket(self.pass_index, 0, int(self.taken[0]) + offset - self.start)
        lane, taken = self._locate(offset)
        return Ticket(self.pass_index, lane, int(taken[lane]))

    def taken_before(self, offset: int) -> Array:
        """Count each lane's batches before an offset."""
        if offset >= self.length:
            return np.asarray(self.taken + self.groups * self.size)
        return self._locate(offset)[1]

    def _locate(self, offset: int) -> tuple[int, Array]:
        group, within_group = divmod(offset - self.start, self.size)
        stage = self._stage_of(group)
        turn = group - stage.first_group
        groups = stage.groups_before + np.bincount(stage.lanes[:turn], minlength=len(self.groups))
        taken = self.taken + groups * self.size
        lane = int(stage.lanes[turn])
        taken[lane] += within_group
        return lane, taken

    def _stage_of(self, group: int) -> _Stage:
        stage = self._stage
        if not 0 <= group - stage.first_group < len(stage.lanes):
            # With many ranks every step is in a new stage, but its search mostly repeats the last.
            known, counted = self._counted, {}

            def groups_before(n: int) -> Array:
                if n not in counted:
                    counted[n] = known[n] if n in known else self._groups_before(n)
                return counted[n]

            numbers = range(self.plan.stage_count)
            number = bisect_right(numbers, group, key=lambda n: groups_before(n).sum()) - 1
            before = groups_before(number)
            counts = groups_before(number + 1) - before
            self._counted = counted
            lanes = self.plan.interleave(self.pass_index, number, counts)
            stage = self._stage = _Stage(int(before.sum()), before, lanes)
        return stage

    def _groups_before(self, stage: int) -> Array:
        """Count each lane's groups in earlier stages. Each goes with its first or last batch."""
        before = self.plan.batches_before(self.pass_index, stage)
        due = before - self.taken
        begun = -(-due // self.size)
        waiting = self.plan.steps_wait & (before < self.plan.lengths)
        groups = np.where(waiting, due // self.size, begun)
        return np.asarray(np.minimum(np.maximum(groups, 0), self.groups))
