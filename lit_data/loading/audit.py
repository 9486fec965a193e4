"""Judging whether the data as a whole has too many bad samples.

What a rank has read so far cannot tell: it may have begun in the one bad tar of a thousand. So a
high share there only leads to an audit, which reads records that are drawn from all the data.
"""

import math
from collections import Counter

from lit_data.datasets.bad_samples import Skip, SkipCounter, too_many_bad
from lit_data.errors import LitDataError
from lit_data.loading.batch_dataset import BatchDataset
from lit_data.plans.seeding import Permutation, keyed_generator

_AT_A_TIME = 16
_LEAST_BUDGET = 512
_EVIDENCE = math.log(1e12)  # Which leaves room for a thousand looks at odds of one in a billion.


class Audit:
    """Reads on through one fixed shuffle of a dataset, no further than it takes to judge it."""

    def __init__(self, dataset: BatchDataset) -> None:
        self.dataset, self.limit = dataset, dataset.options.max_bad_fraction
        self._tried, self._read, self._bad = 0, 0, Counter[str]()

    def judge(self, counter: SkipCounter) -> None:
        """Fail if there is no doubt that the data is over `max_bad_fraction`."""
        size = len(self.dataset)
        if counter.distinct.total() > self.limit * size:
            raise too_many_bad(counter.distinct, size, counter.latest, self.limit)
        for _ in range(max(_LEAST_BUDGET, counter.read // 4) // _AT_A_TIME):
            self._read_on()
            bad = self._bad.total()
            if bad > self.limit * size or _evidence(bad, self._read, self.limit) > _EVIDENCE:
                raise too_many_bad(self._bad, self._read, counter.latest, self.limit)
            if bad <= self.limit * self._read or self._tried == size:
                return

    def _read_on(self) -> None:
        places = range(len(self.dataset))[self._tried :][:_AT_A_TIME]
        self._tried += len(places)
        for record in Permutation(len(self.dataset), "audit").take(places).tolist():
            try:
                (outcome,) = self.dataset.read([(record, keyed_generator("audit", record))], {})
            except LitDataError:  # Such as a missing tar, which the run reports if it gets there.
                continue
            self._read += 1
            if isinstance(outcome, Skip):
                self._bad[outcome.error.reason] += 1


def _evidence(bad: int, read: int, limit: float) -> float:
    """Return minus the log of Chernoff's bound on the odds of so many, with data at the limit."""
    if bad <= limit * read:
        return 0.0
    pairs = (bad, limit), (read - bad, 1 - limit)
    return sum(count * math.log(count / read / share) for count, share in pairs if count)
