"""Sending the requests of a worker's next batches while it decodes the present one.

It changes no batch. Without it, each batch would begin with a wait in which nothing is done.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from itertools import islice, tee
from typing import Any, NamedTuple

from lit_data.errors import LitDataError
from lit_data.loading.batch_filler import BatchFiller
from lit_data.plans.schedule import BatchPart
from lit_data.storage.overlap import IN_FLIGHT, Overlap, Pending

_MOST_BATCHES_AHEAD = 8
_BATCHES_JUDGED = 8


def with_following(keys: Iterator[BatchPart], workers: int, size: int) -> Iterator[BatchPart]:
    """Add to each key the next ones of its worker, as torch deals keys out in turn."""
    reach = workers * min(-(-IN_FLIGHT // size), _MOST_BATCHES_AHEAD)
    (keys,) = tee(keys, 1)  # Which can be copied.
    for key in keys:
        yield key._replace(following=tuple(islice(copy(keys), workers - 1, reach, workers)))


class Begun(NamedTuple):
    """A batch, and the loads of its records if they may overlap."""

    filler: BatchFiller
    loads: Pending | None


class ReadAhead:
    """The batches that one worker has begun."""

    def __init__(self) -> None:
        self.overlap = Overlap(IN_FLIGHT)
        self._begun: dict[BatchPart, Begun] = {}
        self._latest: deque[tuple[int, int]] = deque(maxlen=_BATCHES_JUDGED)

    def take(self, key: BatchPart) -> Begun | None:
        """Return a key's batch if it was begun. If it was not, the others are not wanted either."""
        if (begun := self._begun.pop(key._replace(following=()), None)) is None:
            self._begun.clear()
            self.overlap.cancel()
        return begun

    @contextmanager
    def results(
        self, loads: Pending, following: tuple[BatchPart, ...], begin: Callable[[BatchPart], Begun]
    ) -> Iterator[Iterator[Any]]:
        """Give the results of a batch's loads, while those of the following ones go on."""
        for key in following if self._waits_as_a_rule() else ():
            with suppress(LitDataError):  # It comes up again in that batch's own turn.
                if key not in self._begun:
                    self._begun[key] = begin(key)
        waits, count = self.overlap.waits, len(loads)
        with self.overlap.results(loads) as results:
            yield results
        self._latest.append((self.overlap.waits - waits, count))

    def _waits_as_a_rule(self) -> bool:
        """Whole shards cost a few requests too, but reading ahead would evict them too early."""
        waits, samples = (sum(batch[column] for batch in self._latest) for column in (0, 1))
        is_known = samples >= IN_FLIGHT or len(self._latest) == _BATCHES_JUDGED
        return is_known and 2 * waits >= samples
