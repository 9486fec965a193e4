"""The plan of a mixture: several plans take turns, each going through its own passes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self, cast

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.plans.base import Batching, BatchKey, Cursor, Plan, Standing, Weights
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
        phases: Each source's share of the steps, by the step from which it holds. The first is 0.
            Without shares, each source has its count of batches.
        seed: The DataModule's seed.
        weights: The present shares, by default the first.
    """

    steps_wait = is_mixture = True

    def __init__(
        self,
        plans: Mapping[str, Plan],
        first_records: Sequence[int],
        phases: Mapping[int, Weights],
        seed: int,
        weights: Weights | None = None,
    ) -> None:
        weights = phases[0] if weights is None else weights
        natural = [int(plan.lengths.sum()) for plan in plans.values()]
        self.phases, self.shares = phases, np.array(weights or natural) / np.sum(weights or natural)
        self.names, self.first_records, self.is_aligned = list(plans), first_records, not weights
        stretches = [max(s > 0, round(s * sum(natural))) for s in self.shares.tolist()]
        self.streams = list(map(_SourceStream, plans.values(), map(int, stretches)))
        self._groups = [
            (source, group)
            for source, stream in enumerate(self.streams)
            for group in range(len(stream.lengths))
        ]
        lengths = np.concatenate([stream.lengths for stream in self.streams])
        sizes = [size for plan in plans.values() for size in plan.batching.sizes]
        super().__init__(lengths, sizes, seed, synced=True)
        self.batching = replace(self.batching, weights=weights)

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
        plans, start = [], 0
        for source in self.sources:
            span = slice(start, start := start + len(source.batching.sizes))
            own = Batching(batching.sizes[span], batching.spreads_weights, batching.cursors[span])
            if (plan := source.rebatched(own)) is None:
                return None
            plans.append(plan)
        return self._begun(plans, batching)

    @property
    @override
    def sources(self) -> Sequence[Plan]:
        return [stream.plan for stream in self.streams]

    @override
    def with_sources(self, sources: Sequence[Plan], weights: Weights | None = None) -> Self:
        plans = dict(zip(self.names, sources, strict=True))
        return type(self)(plans, self.first_records, self.phases, self.seed, weights)

    @override
    def standings(self, pass_index: int, taken: Array) -> list[Standing]:
        pairs = zip(self.streams, self._by_source(np.minimum(taken, self.lengths)), strict=True)
        return [stream.standing(pass_index, own, self.is_aligned) for stream, own in pairs]

    def going_on(self, standings: Sequence[Standing], pass_index: int, weights: Weights) -> Plan:
        """Go on in the same pass if that is every source's. Otherwise begin the mixture's next."""
        plans = [standing.plan for standing in standings]
        cursors = (p.batching.cursors or [Cursor(0, 0)] * len(p.batching.sizes) for p in plans)
        batching = Batching(
            tuple(chain.from_iterable(plan.batching.sizes for plan in plans)),
            all(plan.batching.spreads_weights for plan in plans),
            tuple(chain.from_iterable(cursors)),
            pass_index,
            weights,
            tuple(np.concatenate(list(map(_batches_given, standings))).tolist()),
        )
        if not self._begun(plans, batching).is_aligned:
            batching = replace(batching, pass_index=pass_index + 1)
        return cast(Plan, self.with_sources(plans).rebatched(batching))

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

    def _begun(self, plans: Sequence[Plan], batching: Batching) -> Self:
        """Return the mixture of some plans, which begins a pass at the batching's `starts`.

        If that pass is every source's own, the batches before the starts are skipped, so that it
        stays so. Otherwise the sources are shifted, and none is skipped.
        """
        mixture = self.with_sources(plans, batching.weights)
        mixture.batching, starts = batching, np.array(batching.starts, np.int64)
        if not batching.cursors:
            return mixture
        if not batching.starts:  # Earlier formats have only the cursors.
            passes = ([cursor.pass_index for cursor in plan.batching.cursors] for plan in plans)
            standings = map(Standing, plans, map(np.array, passes), (p.skipped for p in plans))
            starts = np.concatenate(list(map(_batches_given, standings)))
        ahead = starts - batching.pass_index * mixture.lengths
        mixture.is_aligned &= bool(((ahead >= 0) & (ahead <= mixture.lengths)).all())
        if mixture.is_aligned:
            mixture.skipped = ahead
        else:
            for stream, own in zip(mixture.streams, mixture._by_source(starts), strict=True):
                stream.begin(batching.pass_index, own)
        return mixture

    def _by_source(self, values: Array) -> list[Array]:
        return np.split(values, np.cumsum([len(stream.lengths) for stream in self.streams])[:-1])

    def _numbered(self, source: int, records: list[int]) -> list[int]:
        return [self.first_records[source] + record for record in records]

    def _source_key(self, key: BatchKey) -> tuple[int, BatchKey]:
        source, group = self._groups[key.group]
        return source, self.streams[source].batch_key(key.pass_index, group, key.number)


def _batches_given(standing: Standing) -> Array:
    """Count a source's batches over all passes, for each group that it has in a mixture."""
    counts = standing.passes * standing.plan.lengths + standing.taken
    return np.asarray(counts if standing.plan.synced else counts.sum(keepdims=True))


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
        shares = np.rint(own * (stretch / self.cycle)).astype(np.int64)
        self.lengths = np.maximum(shares, own * stretch > 0)
        self._shift, self._total_shift = np.zeros_like(own), 0

    def steps(self, world_size: int) -> int:
        """Count the source's steps in a pass of the mixture."""
        return int(np.maximum(self.lengths // world_size, self.lengths > 0).sum())

    def begin(self, pass_index: int, starts: Array) -> None:
        """Have a pass of the mixture begin after so many of each group's batches."""
        self._shift = starts - pass_index * self.lengths
        self._total_shift = int(starts.sum()) - pass_index * self.stretch

    def standing(self, pass_index: int, taken: Array, is_aligned: bool) -> Standing:
        """Say where the source stands at some place in the mixture's pass."""
        plan, passes = self.plan, np.full_like(taken, pass_index)
        if not is_aligned:
            counts = self._shift + pass_index * self.lengths + taken
            passes, taken = np.divmod(counts, np.maximum(self._cycles, 1))
        if plan.synced:
            return Standing(plan, passes, taken)
        position = self._position(int(passes[0]), int(taken[0]))
        return plan.standings(position.pass_index, self.schedule.taken_before(position))[0]

    def batch_key(self, pass_index: int, group: int, number: int) -> BatchKey:
        """Translate a place in the mixture's pass into the source's own key."""
        count = int(self._shift[group]) + pass_index * int(self.lengths[group]) + number
        if not self.plan.synced:
            return self.schedule.batch_key(self._position(*divmod(count, self.cycle)), rank=0)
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

    def _position(self, own_pass: int, offset: int) -> Position:
        cursors = self.plan.batching.cursors
        if cursors and cursors[0].pass_index == own_pass:
            return replace(Position.at_cursors(self.plan, own_pass), offset=offset)
        return Position(own_pass, offset)

    def _taken_before(self, count: int) -> Array:
        own_pass, offset = divmod(count, self.cycle)
        within = self.schedule.taken_before(Position(own_pass, offset))
        return np.asarray(own_pass * self.plan.lengths + within)
