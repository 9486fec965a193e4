"""The plan of a mixture: several plans take turns, each going through its own passes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.base import BatchKey, Plan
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
        self.shares = asked / asked.sum()
        self.names, self.first_records = list(plans), first_records
        stretches = [max(1, round(share * sum(natural))) for share in self.shares.tolist()]
        self.streams = list(map(_Stream, plans.values(), stretches))
        self._groups = [
            (source, group)
            for source, stream in enumerate(self.streams)
            for group in range(len(stream.lengths))
        ]
        super().__init__(np.concatenate([s.lengths for s in self.streams]), seed, synced=True)

    def records(self, key: BatchKey) -> list[int]:
        """Return the records of a batch."""
        source, own = self._source_key(key)
        plan, first_record = self.streams[source].plan, self.first_records[source]
        return [first_record + record for record in plan.records(own)]

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return the substitutes that the batch's source would take."""
        source, own = self._source_key(key)
        plan, first_record = self.streams[source].plan, self.first_records[source]
        return [first_record + record for record in plan.substitutes(own, slot, count)]

    def fields(self, key: BatchKey) -> dict[str, Any]:
        """Return the fields that the source's plan gives the batch."""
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

    def _source_key(self, key: BatchKey) -> tuple[int, BatchKey]:
        source, group = self._groups[key.group]
        return source, self.streams[source].batch_key(key.pass_index, group, key.number)


class _Stream:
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
        own = plan.lengths if plan.synced else np.array([self.cycle])
        self.lengths = np.maximum(np.rint(own * (stretch / self.cycle)).astype(np.int64), own > 0)

    def steps(self, world_size: int) -> int:
        return int(np.maximum(self.lengths // world_size, self.lengths > 0).sum())

    def batch_key(self, pass_index: int, group: int, number: int) -> BatchKey:
        """Translate a place in the mixture's pass into the source's own key."""
        plan, count = self.plan, pass_index * int(self.lengths[group]) + number
        if not plan.synced:
            return self.schedule.batch_key(Position(*divmod(count, self.cycle)), rank=0)
        own_pass, own_number = divmod(count, int(plan.lengths[group]))
        return BatchKey(own_pass, group, own_number)

    def batches_before(self, pass_index: int, segment: int, segments: int) -> Array:
        """Count each group's batches in a part of a pass, at the pace of the source's plan."""
        first = pass_index * self.stretch
        start, now, end = (
            self._taken_before(first + self.stretch * part // segments)
            for part in (0, segment, segments)
        )
        return np.asarray((now - start) * self.lengths // np.maximum(end - start, 1))

    def _taken_before(self, count: int) -> Array:
        own_pass, offset = divmod(count, self.cycle)
        within = self.schedule.taken_before(Position(own_pass, offset))
        return np.asarray(own_pass * self.plan.lengths + within)
