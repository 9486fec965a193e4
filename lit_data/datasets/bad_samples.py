"""What becomes of bad samples: they are counted and logged, and too many stop the run."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lit_data.errors import Ambiguity, BadSampleError, LitDataError, for_message, warn
from lit_data.options import LoaderOptions
from lit_data.plans.seeding import Permutation, keyed_generator

logger = logging.getLogger("lit_data")

_JUDGED_AFTER = 100
_REMEMBERED_NAMES = 100_000
_AUDITED_AT_A_TIME, _LEAST_AUDITED = 16, 512
_ENOUGH_EVIDENCE = math.log(1e12)  # A thousand checks then raise one false alarm in a billion.


class Skip(NamedTuple):
    """A bad sample and what was wrong with it."""

    sample_id: str
    error: BadSampleError

    def __str__(self) -> str:
        return f"{for_message(self.sample_id)}: {self.error}"


def refuse_if_strict(options: LoaderOptions, cases: Iterable[object]) -> None:
    """Raise for the first of some faults if `on_error` says so, whether indexing or loading."""
    for case in cases if options.on_error == "raise" else ():
        raise LitDataError(f'Bad sample {case}. Repair or remove it, or set `on_error="skip"`.')


def log_skip(case: object) -> None:
    """Log that a bad sample is left out."""
    logger.warning("Skipped bad sample %s", case)


def require_few_bad(
    by_reason: Mapping[str, int], total: int, example: object, max_bad_fraction: float
) -> None:
    """Fail if the share of bad samples is over the limit, among enough to judge it."""
    if total >= _JUDGED_AFTER and sum(by_reason.values()) > max_bad_fraction * total:
        raise too_many_bad(by_reason, total, example, max_bad_fraction)


def too_many_bad(
    by_reason: Mapping[str, int], total: int, example: object, max_bad_fraction: float
) -> LitDataError:
    """Return the error for data that is over the limit."""
    return LitDataError(
        f"{sum(by_reason.values())} of {total} samples are bad, more than `max_bad_fraction` "
        f"({max_bad_fraction}): {dict(by_reason)}. One is {example}. Repair the data or raise "
        "the limit."
    )


class SkipCounter:
    """Tallies one split's bad samples in the main process, as their batches are handed out.

    Args:
        warned: The kinds of ambiguous files that have been warned of. All splits share the set.

    Attributes:
        by_reason: Counts a bad sample each time that it is met.
        distinct: Counts each bad sample once, up to a limit.
        read: The samples since `judge_afresh`, good or bad.
    """

    def __init__(self, warned: set[str]) -> None:
        self._warned = warned
        self.by_reason, self.distinct = Counter[str](), Counter[str]()
        self._named: set[str] = set()
        self.latest: Skip | None = None
        self.judge_afresh()

    def judge_afresh(self) -> None:
        """Start the share of bad samples from zero, as each round of evaluation does."""
        self.read, self._bad, self._next_audit = 0, 0, _JUDGED_AFTER

    def record(self, good: int, skips: Sequence[Skip]) -> None:
        """Add a batch, and log each bad sample once."""
        self.read += good + len(skips)
        self._bad += len(skips)
        for skip in skips:
            self.by_reason[skip.error.reason] += 1
            if skip.sample_id not in self._named:
                log_skip(skip)
                if len(self._named) < _REMEMBERED_NAMES:
                    self._named.add(skip.sample_id)
                    self.distinct[skip.error.reason] += 1
            self.latest = skip

    def warn_once(self, ambiguities: Sequence[Ambiguity]) -> None:
        """Warn of the first ambiguous file of each kind."""
        for ambiguity in ambiguities:
            if ambiguity.reason not in self._warned:
                self._warned.add(ambiguity.reason)
                warn(f"{ambiguity} `lit-data check` counts such files.")

    def calls_for_audit(self, limit: float) -> bool:
        """Tell whether the share so far is over the limit. After a yes, the reads must double."""
        if self.read < self._next_audit or self._bad <= limit * self.read:
            return False
        self._next_audit = 2 * self.read
        return True


class Audit:
    """Judges whether the data as a whole has more bad samples than `max_bad_fraction`.

    What a rank has read so far cannot tell: it may have begun in the one bad tar of a thousand. So
    an audit reads on through one fixed shuffle of all records, no further than it takes to judge.
    """

    def __init__(self, max_bad_fraction: float) -> None:
        self.limit = max_bad_fraction
        self._tried, self._read, self._bad = 0, 0, Counter[str]()

    def judge(
        self, counter: SkipCounter, size: int, read: Callable[[int, np.random.Generator], object]
    ) -> None:
        """Fail if there is no doubt that the data is over the limit.

        Args:
            counter: What the run has met.
            size: How many records there are.
            read: Loads a record, and returns a `Skip` if it is bad.
        """
        if counter.distinct.total() > self.limit * size:
            raise too_many_bad(counter.distinct, size, counter.latest, self.limit)
        for _ in range(max(_LEAST_AUDITED, counter.read // 4) // _AUDITED_AT_A_TIME):
            places = range(size)[self._tried :][:_AUDITED_AT_A_TIME]
            self._tried += len(places)
            for record in Permutation(size, "audit").take(places).tolist():
                try:
                    outcome = read(record, keyed_generator("audit", record))
                except LitDataError:  # Such as a missing tar. The run reports it if it gets there.
                    continue
                self._read += 1
                if isinstance(outcome, Skip):
                    self._bad[outcome.error.reason] += 1
            bad = self._bad.total()
            if bad > self.limit * size or _evidence(bad, self._read, self.limit) > _ENOUGH_EVIDENCE:
                raise too_many_bad(self._bad, self._read, counter.latest, self.limit)
            if bad <= self.limit * self._read or self._tried == size:
                return


def _evidence(bad: int, read: int, limit: float) -> float:
    """Measure how unlikely so many bad samples are in data that is just at the limit.

    The result is minus the logarithm of Chernoff's bound on that probability.
    """
    if bad <= limit * read:
        return 0.0
    pairs = (bad, limit), (read - bad, 1 - limit)
    return sum(count * math.log(count / read / share) for count, share in pairs if count)
