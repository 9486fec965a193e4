"""The plan of a run whose data has changed in the middle of a pass."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, narrowed
from lit_data.plans.base import Batching, BatchKey, Cursor, Outline, ResizablePlan

PAST_THE_END = 2**62
"""A cursor that lies after all of a group's draws."""


class ContinuedPlan(ResizablePlan):
    """Finishes a pass with the draws that it has not had. Every other pass is the fresh plan's.

    In that pass a group's sequence begins with the draws that were seen, which are never asked for,
    and goes on with those of `rest`. So the change looks like any other cursor, and the batch size
    and the number of ranks can change on top of it.

    Args:
        fresh: The plan of the present data.
        seen: How often each record has come up in its group's pass.
        passes: That pass, for each group.

    Attributes:
        rest: The plan of the draws that are left.
        starts: Where each group goes on.
    """

    def __init__(self, fresh: ResizablePlan, seen: Array, passes: Sequence[int]) -> None:
        self.fresh, self.seen, self.passes = fresh, seen, np.array(passes)
        draws = fresh.draws(len(seen), [Cursor(index, 0) for index in passes], whole=True)
        self.rest = fresh.of_draws(draws - np.minimum(seen, draws))
        self._before = np.maximum(fresh.counts - self.rest.counts, 0)
        self.starts = tuple(map(Cursor, passes, self._before.tolist()))
        self.steps_wait, sizes = fresh.steps_wait, fresh.batching.sizes
        super().__init__(fresh.names, fresh.counts, fresh.used, sizes, fresh.seed, fresh.synced)

    @override
    def records(self, key: BatchKey) -> list[int]:
        plan, own = self._source_of(key)
        return plan.records(own)

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return records from the same shards, and then any that the fresh plan would take."""
        plan, own = self._source_of(key)
        near = plan.substitutes(own, slot, count)
        others = self.fresh.substitutes(key, slot, count) if len(near) < count else []
        return near if plan is self.fresh else list(dict.fromkeys(near + others))[:count]

    @override
    def far_substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        return self.fresh.far_substitutes(key, slot, count)

    @override
    def fields(self, key: BatchKey) -> dict[str, Any]:
        return self.fresh.fields(key)

    @override
    def shard_window(self, key: BatchKey) -> Sequence[int]:
        plan, own = self._source_of(key)
        return plan.shard_window(own)

    def rebatched(self, batching: Batching) -> Any:
        """Return the fresh plan for a batching without cursors, which is of a run's start."""
        return super().rebatched(batching) if batching.cursors else self.fresh.rebatched(batching)

    @override
    def outline(self) -> Outline:
        return self.fresh.outline()

    @override
    def draws(self, count: int, cursors: Sequence[Cursor], *, whole: bool = False) -> Array:
        goes_on = self.passes == [cursor.pass_index for cursor in cursors]
        if whole or not goes_on.any():
            return self.fresh.draws(count, cursors, whole=whole)
        moved_on = [Cursor(p, n * (not on)) for (p, n), on in zip(cursors, goes_on, strict=True)]
        seen, since = self.seen, self.rest.draws(count, self._in_rest(cursors))
        if not goes_on.all():  # Some groups have begun another pass, as they may in a mixture.
            ends = [
                Cursor(p, PAST_THE_END * int(on))
                for (p, _), on in zip(cursors, goes_on, strict=True)
            ]
            seen = seen * (self.fresh.draws(count, ends) > 0)
            since = since + self.fresh.draws(count, moved_on)
        return narrowed(seen.astype(np.uint32) + since)

    @override
    def of_draws(self, draws: Array) -> ResizablePlan:
        return self.fresh.of_draws(draws)

    @override
    def fingerprint(self) -> str:
        return self.fresh.fingerprint()

    @property
    @override
    def segment_count(self) -> int:
        return self.fresh.segment_count

    def batches_before(self, pass_index: int, segment: int) -> Array:
        """Spread the segments of the rest over those of the fresh plan."""
        counts, count = self.fresh.batches_before(pass_index, segment), self.segment_count
        if not (0 < segment < count and (in_rest := self._is_in_rest(pass_index)).any()):
            return counts
        own = self.rest.batches_before(pass_index, segment * self.rest.segment_count // count)
        own = (own - self.rest.skipped).clip(0) + self.skipped
        return np.where(in_rest, np.minimum(own, self.lengths), counts)

    def _is_in_rest(self, pass_index: int) -> Array:
        """Tell which groups take a pass from the rest. One that fills no batch there does not."""
        return np.asarray((self.passes == pass_index) & (self.rest.full_batches > 0))

    def _source_of(self, key: BatchKey) -> tuple[ResizablePlan, BatchKey]:
        number = key.number - int(self.skipped[key.group])
        if number < 0 or not self._is_in_rest(key.pass_index)[key.group]:
            return self.fresh, key
        return self.rest, key._replace(number=number + int(self.rest.skipped[key.group]))

    def _in_rest(self, cursors: Sequence[Cursor]) -> tuple[Cursor, ...]:
        """Return where the groups stand in the rest. One that has moved on has taken nothing."""
        return tuple(
            Cursor(start.pass_index, max(taken - start.records, 0) * (index == start.pass_index))
            for (index, taken), start in zip(cursors, self.starts, strict=True)
        )

    @override
    def _cut(self, batching: Batching) -> None:
        super()._cut(batching)
        of_rest = Batching(batching.sizes, cursors=self._in_rest(batching.cursors or self.starts))
        self.fresh = cast(ResizablePlan, self.fresh.rebatched(batching))
        self.rest = cast(ResizablePlan, self.rest.rebatched(of_rest))
