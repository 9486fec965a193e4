"""Evaluation batches: each record once, in order, in as many steps on every rank."""

import heapq
from collections.abc import Iterator, Mapping

from lit_data.errors import LitDataError
from lit_data.plans.buckets import Groups

UNEVEN_STEPS_RISK = (
    "Epoch-level logging and torchmetrics are safe, but `self.log(on_step=True, sync_dist=True)` "
    "or any other collective call in each step will fail or hang."
)


class EvaluationPlan:
    """Cuts each group into batches, then halves the largest until they divide among the ranks.

    Raises:
        LitDataError: If there are fewer records than ranks.
    """

    def __init__(self, groups: Groups, batch_sizes: Mapping[str, int], world_size: int) -> None:
        self.world_size = world_size
        self._groups = list(groups.values())
        record_count = sum(map(len, self._groups))
        if record_count < world_size:
            raise LitDataError(
                f"The evaluation data has {record_count} samples, too few for {world_size} ranks. "
                "Use fewer devices or add data."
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

    def steps(self, rank: int) -> int:
        """Count a rank's batches."""
        return len(range(rank, len(self._batches), self.world_size))

    def batches(self, rank: int) -> Iterator[list[int]]:
        """Yield the records of each of a rank's batches."""
        for group, start, stop in self._batches[rank :: self.world_size]:
            yield [int(self._groups[group][i]) for i in range(start, stop)]

    def warnings(self) -> list[str]:
        """Return what users should be warned of."""
        if self.even:
            return []
        return [
            f"{len(self._batches)} evaluation batches cannot be split evenly among "
            f"{self.world_size} ranks, so the ranks differ by one step. {UNEVEN_STEPS_RISK}"
        ]

    def _halve_largest(self, times: int) -> None:
        heap = [(start - stop, group, start, stop) for group, start, stop in self._batches]
        heapq.heapify(heap)
        for _ in range(times):
            _, group, start, stop = heapq.heappop(heap)
            middle = (start + stop + 1) // 2
            heapq.heappush(heap, (start - middle, group, start, middle))
            heapq.heappush(heap, (middle - stop, group, middle, stop))
        self._batches = sorted((group, start, stop) for _, group, start, stop in heap)
