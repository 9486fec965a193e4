"""The plan of a mixture: several plans take turns, each going through its own passes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.plans.base import Batching, BatchKey, Cursor, Plan, ResizablePlan
from lit_data.plans.schedule import Position, Schedule
from lit_data.plans.seeding import hash_key

_TOLERATED_DISTORTION = 1.5


class MixturePlan(Plan):
    """Gives each source its share of a pass, which has as many batches as all sources together.

    A source goes on where it stopped, so one with more than its natural share repeats its data
    within a pass, and one with less takes several passes to get through it.

    A source is one group, so that all ranks share it at a step. If it is synced itself, each of
    its groups is a group here.

    Args:
        plans: Each source's own plan, by what messages call it.
        first_records: The mixture's number for each source's record 0.
        weights: Each source's share of the steps; None for its count of batches.
        seed: The DataModule's seed.
    """

    steps_wait = True

    def __init__(
        self,
        plans: Mapping[str, Plan],
        first_records: Sequence[int],
        weights: Sequence[float | None],
        seed: int,
    ) -> None:
        natural = [int(plan.lengths.sum()) for plan in plans.values()]
        asked = np.array([weight or n for weight, n in zip(weights, natural, strict=True)])
        self.weights, self.shares = weights, asked / asked.sum()
        self.names, self.first_records = list(plans), first_records
        stretches = [max(1, round(share * sum(natural))) for share in self.shares.tolist()]
        self.streams = list(map(_SourceStream, plans.values(), stretches))
        self._groups = [
            (source, group)
            for source, stream in enumerate(self.streams)
            for group in range(len(stream.lengths))
        ]
        lengths = np.concatenate([stream.lengths for stream in self.streams])
        sizes = [size for plan in plans.values() for size in plan.batching.sizes]
        super().__init__(lengths, sizes, seed, synced=True)

    @override
    def records(self, key: BatchKey) -> list[int]:
        source, own = self._source_key(key)
        return self._numbered(source, self.streams[source].plan.records(own))

    @override
    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        source, own = self._source_key(key)
        return self._numbered(source, self.streams[source].plan.substitutes(own, slot, count))

    @override
    def far_substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        source, own = self._source_key(key)
        return self._numbered(source, self.streams[source].plan.far_substitutes(own, slot, count))

    def stand_in(self, key: BatchKey, attempt: int) -> tuple[list[int], dict[str, Any]]:
        """Return another batch of the same source, as the other ranks take that too."""
        source, own = self._source_key(key)
        records, fields = self.streams[source].plan.stand_in(own, attempt)
        return self._numbered(source, records), fields

    def rebatched(self, batching: Batching) -> "MixturePlan | None":
        """Give each source the sizes and cursors of its own groups."""
        if len(batching.sizes) != len(self.batching.sizes):
            return None
        plans, start = {}, 0
        for name, stream in zip(self.names, self.streams, strict=True):
            span = slice(start, start := start + len(stream.plan.batching.sizes))
            own = replace(batching, sizes=batching.sizes[span], cursors=batching.cursors[span])
            if (plan := stream.plan.rebatched(own)) is None:
                return None
            plans[name] = plan
        mixture = MixturePlan(plans, self.first_records, self.weights, self.seed)
        mixture.batching = batching
        if batching.cursors:
            is_aligned = not any(self.weights)
            skipped = [s.go_on(batching.pass_index, is_aligned) for s in mixture.streams]
            mixture.skipped = np.concatenate(skipped)
        return mixture

    def cursors(self, pass_index: int, taken: Array) -> tuple[Cursor, ...] | None:
        """Return every source's cursors, each in that source's own pass."""
        if not all(isinstance(stream.plan, ResizablePlan) for stream in self.streams):
            return None
        ends = np.cumsum([len(stream.lengths) for stream in self.streams])
        pairs = zip(self.streams, np.split(np.minimum(taken, self.lengths), ends[:-1]), strict=True)
        return tuple(cursor for stream, own in pairs for cursor in stream.cursors(pass_index, own))

    def resized(self, sizes: tuple[int, ...], pass_index: int, taken: Array) -> Plan | None:
        """With weights, begin a new pass of the mixture. Each source still goes on where it is."""
        plan = super().resized(sizes, pass_index, taken)
        if plan and any(self.weights):
            return self.rebatched(replace(plan.batching, pass_index=pass_index + 1))
        return plan

    @override
    def fields(self, key: BatchKey) -> dict[str, Any]:
        source, own = self._source_key(key)
        return self.streams[source].plan.fields(own)

    def shard_window(self, key: BatchKey) -> Sequence[int]:
        """Return the source's window, each shard numbered `shard * sources + source`."""
        source, own = self._source_key(key)
        shards = self.streams[source].plan.shard_window(own)
        return [shard * len(self.streams) + source for shard in shards]

    def fingerprint(self) -> str:
        """Return a string that changes with the shares and with any source's plan or seed."""
        plans = [stream.plan for stream in self.streams]
        parts = [f"{plan.seed}:{plan.fingerprint()}" for plan in plans]
        return f"{hash_key(super().fingerprint(), *parts):016x}"

    def warnings(self, world_size: int) -> list[str]:
        """Return the sources' own warnings, and name those that cannot get their share."""
        steps = np.array([stream.steps(world_size) for stream in self.streams])
        warnings = []
        for source, (stream, got) in enumerate(zip(self.streams, steps / steps.sum(), strict=True)):
            name, asked = self.names[source], self.shares[source]
            found = list(stream.plan.warnings(world_size))
            if not stream.plan.synced and stream.cycle < world_size:
                found.append(
                    f"It makes {stream.cycle} batches for {world_size} ranks, so a step repeats "
                    "its records. Lower its `batch_size` or add data to avoid that."
                )
            if got > asked * _TOLERATED_DISTORTION:
                found.append(
                    f"It gets {got:.1%} of the steps and not {asked:.1%}, as a pass has only "
                    f"{steps.sum()}. Raise its weight, lower the batch sizes or add data."
                )
            warnings += [f"Source {name}: {warning}" for warning in found]
        return warnings

    def batches_before(self, pass_index: int, segment: int) -> Array:
        """Spread the sources evenly, and keep the groups of each in step with its own plan."""
        counts = super().batches_before(pass_index, segment)
        if 0 < segment < self.segment_count:
            for source, stream in enumerate(self.streams):
                if len(stream.lengths) > 1:
                    first = self._groups.index((source, 0))
                    progress = stream.batches_before(pass_index, segment, self.segment_count)
                    counts[first : first + len(progress)] = progress
        return counts

    def _numbered(self, source: int, records: list[int]) -> list[int]:
        return [self.first_records[source] + record for record in records]

    def _source_key(self, key: BatchKey) -> tuple[int, BatchKey]:
        source, group = self._groups[key.group]
        return source, self.streams[source].batch_key(key.pass_index, group, key.number)


class _SourceStream:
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
        self._shift, self._total_shift = np.zeros_like(own), 0

    def steps(self, world_size: int) -> int:
        """Count the source's steps in a pass of the mixture."""
        return int(np.maximum(self.lengths // world_size, self.lengths > 0).sum())

    def go_on(self, pass_index: int, is_aligned: bool) -> Array:
        """Begin a pass of the mixture at the plan's cursors, and count the batches that it skips.

        If the source's passes coincide with the mixture's, the batches before the cursors are
        skipped, so that they still do. Otherwise the source is shifted, and none is skipped.
        """
        passes = np.array([cursor.pass_index for cursor in self.plan.batching.cursors])
        taken = passes * self.plan.lengths + self.plan.skipped
        ahead = (taken if self.plan.synced else taken.sum()) - pass_index * self.lengths
        if is_aligned:
            return np.asarray(ahead)
        self._shift, self._total_shift = ahead, int(taken.sum()) - pass_index * self.stretch
        return np.zeros(len(ahead), np.int64)

    def cursors(self, pass_index: int, taken: Array) -> tuple[Cursor, ...]:
        """Say where the source's groups stand at some place in the mixture's pass."""
        plan, counts = (
            cast(ResizablePlan, self.plan),
            self._shift + pass_index * self.lengths + taken,
        )
        if plan.synced:
            return plan.cursors(*np.divmod(counts, np.maximum(self._cycles, 1)))
        position = self._position(int(counts[0]))
        return plan.cursors(position.pass_index, self.schedule.taken_before(position))

    def batch_key(self, pass_index: int, group: int, number: int) -> BatchKey:
        """Translate a place in the mixture's pass into the source's own key."""
        count = int(self._shift[group]) + pass_index * int(self.lengths[group]) + number
        if not self.plan.synced:
            return self.schedule.batch_key(self._position(count), rank=0)
        own_pass, own_number = divmod(count, int(self._cycles[group]))
        return BatchKey(own_pass, group, own_number)

    def batches_before(self, pass_index: int, segment: int, segments: int) -> Array:
        """Count each group's batches in a part of a pass, at the pace of the source's plan."""
        first = self._total_shift + pass_index * self.stretch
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
