"""The plan for sharded data: a window moves over the shards, and batches are drawn from it.

Each pass shuffles the shards, and each stage moves the window on. A shard gives an equal part of
its records to every stage that it is in the window for. A lane's batches are cut from its stages'
records, shuffled within each stage and laid end to end. So a node needs few shards at a time and
each for one stretch of the pass, and yet a batch mixes shards.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.base import Plan, Ticket, repeat_cautions
from lit_data.plans.seeding import Permutation, cycled_shuffle, hash_key, keyed_integers
from lit_data.plans.shard_groups import ShardRuns
from lit_data.storage.packed import starts_of

_LARGEST_DEFAULT_WINDOW = 16
_MOST_STAGES_PER_SHARD = 16
_KEPT_PASSES = 3


def default_window(shard_count: int) -> int:
    """Return an eighth of the shards, from 2 to 16. A cache twice as large then holds them."""
    return min(max(shard_count // 8, 2), _LARGEST_DEFAULT_WINDOW)


class WindowPlan(Plan):
    """Draws each record as often as its weight says, from a moving window of shards.

    Args:
        runs: The records by lane, shard and weight.
        batch_size: Records in a batch. A smaller lane is filled by repeating its records.
        seed: The DataModule's seed.
        synced: Give all ranks the same lane at each step.
        window: How many shards are mixed at a time. With all of them it is a full shuffle.
    """

    steps_wait = True

    def __init__(
        self,
        runs: ShardRuns,
        batch_size: int,
        seed: int,
        *,
        synced: bool = False,
        window: int | None = None,
    ) -> None:
        self.runs = runs
        self.batch_size = batch_size
        used = runs["numerator"] > 0
        self.shard_count = len(np.unique(runs["shard"][used]))
        window = max(1, min(window or default_window(self.shard_count), self.shard_count))
        # A wide window moves by a block of shards, which bounds the work of laying out a pass.
        self.block_size = -(-window // _MOST_STAGES_PER_SHARD)
        self.window_blocks = -(-window // self.block_size)
        self.draw_counts = runs.fewest_draws()
        has_records = np.bincount(runs["lane"][used], minlength=len(self.draw_counts)) > 0
        super().__init__(np.maximum(self.draw_counts // batch_size, has_records), seed, synced)
        self._passes: tuple[_Pass, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_passes": ()}

    def records(self, ticket: Ticket) -> list[int]:
        """Return the records of a batch."""
        layout, lane = self._pass(ticket.pass_index), ticket.lane
        places = range(ticket.number * self.batch_size, (ticket.number + 1) * self.batch_size)
        if self.draw_counts[lane] < self.batch_size:
            pool = layout.pool(lane)
            key = (self.seed, "order", ticket.pass_index, lane)
            return pool.records(cycled_shuffle(pool.size, places, *key))
        return layout.records(lane, np.asarray(places))

    def substitutes(self, ticket: Ticket, slot: int, count: int) -> list[int]:
        """Return distinct records from the window; if it has too few, from the rest of the lane."""
        layout, found = self._pass(ticket.pass_index), dict[int, None]()
        for stage in (self._stage_of(ticket), None):
            if len(found) < count:
                pool = layout.pool(ticket.lane, stage)
                places = self._substitute_places(ticket, slot, pool.size, count)
                found |= dict.fromkeys(pool.records(places))
        return list(found)[:count]

    def window(self, ticket: Ticket) -> Sequence[int]:
        """Return the shards in a batch's window, and then those that enter it next."""
        layout, stage = self._pass(ticket.pass_index), self._stage_of(ticket)
        # A synced step of a rare lane gathers batches from stages that are long over.
        if self.synced and ticket.lane != np.diff(layout.drawn[:, stage : stage + 2]).argmax():
            return ()
        first, end = stage * self.block_size, (stage + self.window_blocks + 1) * self.block_size
        return [int(shard) for shard in layout.shards[first:end]]

    def fingerprint(self) -> str:
        """Return a text that changes with the runs and the window."""
        columns = ("starts", "lane", "shard", "numerator", "denominator")
        sums = [zlib.crc32(self.runs[column].astype("<i8").tobytes()) for column in columns]
        return f"{hash_key(super().fingerprint(), self.block_size, self.window_blocks, *sums):016x}"

    def cautions(self, world_size: int) -> list[str]:
        """Name the lanes whose records are repeated."""
        lanes = np.flatnonzero(self.lengths).tolist()
        sizes = {self.runs.lane_names[lane]: int(self.draw_counts[lane]) for lane in lanes}
        return repeat_cautions(sizes, self.batch_size * (world_size if self.synced else 1))

    @property
    def stage_count(self) -> int:
        """How many places the window takes in a pass."""
        return max(1, -(-self.shard_count // self.block_size) - self.window_blocks + 1)

    def batches_before(self, pass_index: int, stage: int) -> Array:
        """Count each lane's batches whose records all belong to earlier stages."""
        if stage >= self.stage_count:
            return self.lengths
        whole = self._pass(pass_index).drawn[:, stage] // self.batch_size
        return np.asarray(np.minimum(whole, self.draw_counts // self.batch_size))

    def _stage_of(self, ticket: Ticket) -> int:
        """Return the stage of a batch's last record."""
        if self.draw_counts[ticket.lane] < self.batch_size:
            return self.stage_count - 1
        drawn = self._pass(ticket.pass_index).drawn[ticket.lane]
        stage = np.searchsorted(drawn, (ticket.number + 1) * self.batch_size) - 1
        return min(int(stage), self.stage_count - 1)

    def _pass(self, index: int) -> "_Pass":
        kept = self._passes  # Read once: a prefetching thread may replace it.
        layout = next((layout for layout in kept if layout.index == index), None)
        if layout is None:
            layout = _Pass(self, index)
            self._passes = (layout, *kept)[:_KEPT_PASSES]
        return layout


class _Pool:
    """The records of some runs, each once."""

    def __init__(self, runs: ShardRuns, chosen: Array) -> None:
        self.runs, self.chosen = runs, chosen
        self.starts = starts_of(runs["starts"][chosen + 1] - runs["starts"][chosen])
        self.size = int(self.starts[-1])

    def records(self, places: Array) -> list[int]:
        which = np.searchsorted(self.starts, places, side="right") - 1
        return list(self.runs.records(self.chosen[which], places - self.starts[which]).tolist())


class _Pass:
    """One pass's order of shards, and what each run gives to each stage.

    Attributes:
        shards: The shards in the order in which they enter the window.
        drawn: `[lanes, stages + 1]`, each lane's draws before each stage.
    """

    def __init__(self, plan: WindowPlan, index: int) -> None:
        self.runs, self.seed, self.index = plan.runs, plan.seed, index
        self.width, self.stage_count = plan.window_blocks, plan.stage_count
        used = np.flatnonzero(self.runs["numerator"])
        shards, shard_of = np.unique(self.runs["shard"][used], return_inverse=True)
        places = Permutation(len(shards), self.seed, "shards", index).take(np.arange(len(shards)))
        self.shards = shards[np.argsort(places)]

        # From here on, the arrays list the runs by lane and then by their shard's place.
        order = np.lexsort((places[shard_of], self.runs["lane"][used]))
        self.run = used[order]
        self.lane = self.runs["lane"][self.run]
        self.block = places[shard_of][order] // plan.block_size
        self.draws = self.runs.draws(index)[self.run]
        self.keys = (keyed_integers(len(used), self.seed, "runs", index) >> 1).astype(np.int64)
        self.drawn = self._count_draws(len(plan.lengths))

    def records(self, lane: int, places: Array) -> list[int]:
        """Return the records at some places of a lane, which starts again after its end."""
        drawn = self.drawn[lane]
        places = places % drawn[-1]
        stages = np.searchsorted(drawn, places, side="right") - 1
        records = np.empty_like(places)
        for stage in np.unique(stages).tolist():
            chosen = stages == stage
            records[chosen] = self._records_of_stage(lane, stage, places[chosen] - drawn[stage])
        return list(records.tolist())

    def pool(self, lane: int, stage: int | None = None) -> _Pool:
        """Return a lane's records: those in a stage's window, or all."""
        return _Pool(self.runs, self.run[self._span(lane, stage)])

    def _records_of_stage(self, lane: int, stage: int, places: Array) -> Array:
        span = self._span(lane, stage)
        given = self._given_before(span, stage)
        starts = starts_of(self._given_before(span, stage + 1) - given)
        order = Permutation(int(starts[-1]), self.seed, "order", self.index, lane, stage)
        places = order.take(places)
        which = np.searchsorted(starts, places, side="right") - 1
        turns = given[which] + places - starts[which]
        draws = _spread(turns, self.draws[span][which], self.keys[span][which])
        return self.runs.drawn(self.run[span][which], draws, self.index, self.seed)

    def _span(self, lane: int, stage: int | None) -> slice:
        start, end = np.searchsorted(self.lane, [lane, lane + 1])
        if stage is not None:
            start, end = start + np.searchsorted(self.block[start:end], [stage, stage + self.width])
        return slice(start, end)

    def _given_before(self, span: slice, stage: int | Array) -> Array:
        """Count the draws that some runs give to earlier stages."""
        first = np.maximum(self.block[span] - self.width + 1, 0)
        stay = np.minimum(self.block[span] + 1, self.stage_count) - first
        elapsed = np.clip(stage - first, 0, stay)
        return np.asarray((self.draws[span] * elapsed + self.keys[span] % stay) // stay)

    def _count_draws(self, lane_count: int) -> Array:
        counts = np.zeros((lane_count, self.stage_count + 1), np.int64)
        latest, every = np.minimum(self.block, self.stage_count - 1), slice(None)
        after = self.draws
        for back in range(min(self.width, self.stage_count)):
            stage = np.maximum(latest - back, 0)
            before = self._given_before(every, stage)
            np.add.at(counts, (self.lane, stage + 1), after - before)
            after = before
        return np.cumsum(counts, axis=1)


def _spread(turns: Array, sizes: Array, keys: Array) -> Array:
    """Map `range(size)` onto itself by a keyed stride, so that neighbours go to other stages."""
    strides = (keys >> 32) % sizes
    while (shared := np.gcd(strides, sizes) > 1).any():
        strides += shared
    return np.asarray((turns * strides + (keys >> 8)) % sizes)
