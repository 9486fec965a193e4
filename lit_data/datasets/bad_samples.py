"""What becomes of the samples that indexing or a worker could not read."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lit_data.ambiguities import Ambiguity
from lit_data.errors import BadSampleError, LitDataError, for_message, warn
from lit_data.options import LoaderOptions

logger = logging.getLogger("lit_data")

_JUDGED_AFTER = 100
_REMEMBERED_NAMES = 100_000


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
    """Name a bad sample that is left out."""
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

    `warned` holds the kinds of ambiguous files that have been warned of. Splits share it.

    Attributes:
        by_reason: Counts each time that one is met.
        distinct: Counts each of them once, up to a limit.
        read: The samples since `judge_afresh`, good or bad.
    """

    def __init__(self, max_bad_fraction: float, warned: set[str]) -> None:
        self.max_bad_fraction, self._warned = max_bad_fraction, warned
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

    def calls_for_audit(self) -> bool:
        """Tell whether the share so far is over the limit, at most once in twice as many reads."""
        if self.read < self._next_audit or self._bad <= self.max_bad_fraction * self.read:
            return False
        self._next_audit = 2 * self.read
        return True
