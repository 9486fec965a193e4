"""The plan of a mixture: several plans take turns, each going through its own passes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.base import Plan, Ticket
from lit_data.plans.schedule import Position, Schedule
from lit_data.plans.seeding import hash_key

_TOLERATED_DISTORTION = 1.5


class MixturePlan(Plan):
    """Gives each source its share of a pass, which has as many batches as all sources together.

    A source goes on where it stopped, so one with more than its natural share repeats its data
    within a pass, and one with less takes several passes to get through it.

    A source is one lane, so that all ranks share it at a step. If it is synced itself, each of
    its lanes is a lane here.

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
        self._lanes = [
            (source, lane)
            for source, stream in enumerate(self.streams)
            for lane in range(len(stream.lengths))
        ]
        super().__init__(np.concatenate([s.lengths for s in self.streams]), seed, synced=True)

    def records(self, ticket: Ticket) -> list[int]:
        """Return the records of a batch."""
        source, own = self._source_ticket(ticket)
        plan, first_record = self.streams[source].plan, self.first_records[source]
        return [first_record + record for record in plan.records(own)]

    def substitutes(self, ticket: Ticket, slot: int, count: int) -> list[int]:
        """Return the substitutes that the batch's source would take."""
        source, own = self._source_ticket(ticket)
        plan, first_record = self.streams[source].plan, self.first_records[source]
        return [first_record + record for record in plan.substitutes(own, slot, count)]

    def fields(self, ticket: Ticket) -> dict[str, Any]:
        """Return the fields that the source's plan gives the batch."""
        source, own = self._source_ticket(ticket)
        return self.streams[source].plan.fields(own)

    def window(self, ticket: Ticket) -> Sequence[int]:
        """Return the source's window, each shard numbered `shard * sources + source`."""
        source, own = self._source_ticket(ticket)
        shards = self.streams[source].plan.window(own)
        return [shard * len(self.streams) + source for shard in shards]

    def fingerprint(self) -> str:
        """Return a text that changes with the shares and with any source's plan or seed."""
        plans = [stream.plan for stream in self.streams]
        parts = [f"{plan.seed}:{plan.fingerprint()}" for plan in plans]
        return f"{hash_key(super().fingerprint(), *parts):016x}"

    def cautions(self, world_size: int) -> list[str]:
        """Return the sources' own cautions, and name those that cannot get their share."""
        steps = np.array([stream.steps(world_size) for stream in self.streams])
        cautions = []
        for source, (stream, got) in enumerate(zip(self.streams, steps / steps.sum(), strict=True)):
            name, asked = self.names[source], self.shares[source]
            found = list(stream.plan.cautions(world_size))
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
            cautions += [f"Source {name}: {caution}" for caution in found]
        return cautions

    def batches_before(self, pass_index: int, stage: int) -> Array:
        """Spread the sources evenly, and keep the lanes of each in step with its own plan."""
        counts = super().batches_before(pass_index, stage)
        if 0 < stage < self.stage_count:
            for source, stream in enumerate(self.streams):
                if len(stream.lengths) > 1:
                    first = self._lanes.index((source, 0))
                    progress = stream.batches_before(pass_index, stage, self.stage_count)
                    counts[first : first + len(progress)] = progress
        return counts

    def _source_ticket(self, ticket: Ticket) -> tuple[int, Ticket]:
        source, lane = self._lanes[ticket.lane]
        return source, self.streams[source].ticket(ticket.pass_index, lane, ticket.number)


class _Stream:
    """A source's endless sequence of batches, of which each pass of the mixture takes a stretch.

    Attributes:
        cycle: The batches in one of the source's own passes.
        stretch: The batches in one of the mixture's passes.
        lengths: How the stretch divides among the lanes.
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

    def ticket(self, pass_index: int, lane: int, number: int) -> Ticket:
        """Translate a place in the mixture's pass into the source's own ticket."""
        plan, count = self.plan, pass_index * int(self.lengths[lane]) + number
        if not plan.synced:
            return self.schedule.ticket(Position(*divmod(count, self.cycle)), rank=0)
        own_pass, own_number = divmod(count, int(plan.lengths[lane]))
        return Ticket(own_pass, lane, own_number)

    def batches_before(self, pass_index: int, stage: int, stages: int) -> Array:
        """Count each lane's batches in a part of a pass, at the pace of the source's plan."""
        first = pass_index * self.stretch
        start, now, end = (
            self._taken_before(first + self.stretch * part // stages) for part in (0, stage, stages)
        )
        return np.asarray((now - start) * self.lengths // np.maximum(end - start, 1))

    def _taken_before(self, count: int) -> Array:
        own_pass, offset = divmod(count, self.cycle)
        within = self.schedule.taken_before(Position(own_pass, offset))
        return np.asarray(own_pass * self.plan.lengths + within)
