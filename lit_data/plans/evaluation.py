"""Evaluation batches: each record once, in order, in as many steps on every rank."""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate, chain, repeat
from typing import NamedTuple

from lit_data.arrays import evenly_spaced
from lit_data.errors import LitDataError
from lit_data.plans.buckets import Groups

UNEVEN_STEPS_RISK = (
    "Epoch-level logging and torchmetrics are safe, but `self.log(on_step=True, sync_dist=True)` "
    "or any other collective call in each step will fail or hang. `pad_evaluation=True` evens them."
)
_PADDING_TRIES = 32


class PaddedKey(NamedTuple):
    """The key of a step that must have a batch, to keep the ranks in step.

    Attributes:
        records: The step's own records. There are none where a rank has run out.
        padding: The records to try, one by one, if none of those can be read.
    """

    records: list[int]
    padding: list[int]


class EvaluationPlan:
    """Cuts each group into batches, then halves the largest until they divide among the ranks.

    A `padded` plan gives a rank that still falls short one more step, without records.

    Raises:
        LitDataError: If there are fewer records than ranks, unless it is padded or ranks
            `may_idle`.
    """

    def __init__(
        self,
        groups: Groups,
        batch_sizes: Mapping[str, int],
        world_size: int,
        padded: bool = False,
        may_idle: bool = False,
    ) -> None:
        self.world_size = world_size
        self.padded = padded
        self._groups = list(groups.values())
        record_count = sum(map(len, self._groups))
        if record_count < world_size and not (padded or may_idle):
            raise LitDataError(
                f"The evaluation data has {record_count} samples, too few for {world_size} ranks. "
                "Use fewer devices, add data, or set `pad_evaluation=True`."
            )
        self._batches = [
            (group, start, min(start + batch_sizes[name], len(records)))
            for group, (name, records) in enumerate(groups.items())
            for start in range(0, len(records), batch_sizes[name])
        ]
        missing = -len(self._batches) % world_size
        self.even = len(self._batches) + missing <= record_count
        if self.even and missing:
            self._halve_largest(missing)

    def interleave(self) -> None:
        """Go through all groups side by side, so that a remote shard is needed for one stretch."""
        self._batches.sort(key=lambda batch: self._groups[batch[0]][batch[1]])

    def steps(self, rank: int) -> int:
        """Count a rank's batches."""
        return len(range(0 if self.padded else rank, len(self._batches), self.world_size))

    def batches(self, rank: int) -> Iterator[list[int]]:
        """Yield the records of each of a rank's batches."""
        for group, start, stop in self._batches[rank :: self.world_size]:
            yield [int(self._groups[group][i]) for i in range(start, stop)]

    def padded_batches(self, rank: int) -> Iterator[PaddedKey]:
        """Yield a key for each of a rank's steps."""
        padding, last = cache(self._padding_for), len(self._batches) - 1
        own = chain(self.batches(rank), repeat([]))
        for step, records in zip(range(self.steps(rank)), own, strict=False):
            group, _, _ = self._batches[min(step * self.world_size + rank, last)]
            yield PaddedKey(records, padding(group))

    def warnings(self) -> list[str]:
        """Return what users should be warned of."""
        if self.even or self.padded:
            return []
        return [
            f"{len(self._batches)} evaluation batches cannot be split evenly among "
            f"{self.world_size} ranks, so the ranks differ by one step. {UNEVEN_STEPS_RISK}"
        ]

    def _padding_for(self, group: int) -> list[int]:
        """Return records to pad with: first from all over the step's own group, then from any."""
        starts = [0, *accumulate(map(len, self._groups))]
        near = (starts[group] + i for i in evenly_spaced(len(self._groups[group]), _PADDING_TRIES))
        padding = []
        for place in dict.fromkeys(chain(near, evenly_spaced(starts[-1], _PADDING_TRIES))):
            number = bisect_right(starts, place) - 1
            padding.append(int(self._groups[number][place - starts[number]]))
        return padding

    def _halve_largest(self, times: int) -> None:
        heap = [(start - stop, group, start, stop) for group, start, stop in self._batches]
        heapq.heapify(heap)
        for _ in range(times):
            _, group, start, stop = heapq.heappop(heap)
            middle = (start + stop + 1) // 2
            heapq.heappush(heap, (start - middle, group, start, middle))
            heapq.heappush(heap, (middle - stop, group, middle, stop))
        self._batches = sorted((group, start, stop) for _, group, start, stop in heap)
