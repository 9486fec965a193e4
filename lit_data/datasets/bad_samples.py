"""Naming and counting the samples that workers could not read."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lit_data.errors import BadSampleError, LitDataError, printable

logger = logging.getLogger("lit_data")

_JUDGED_AFTER = 100
_REMEMBERED_NAMES = 100_000


class Skip(NamedTuple):
    """A bad sample and what was wrong with it."""

    sample_id: str
    error: BadSampleError

    def __str__(self) -> str:
        return f"{printable(self.sample_id)}: {self.error}"


def refusal(case: object) -> LitDataError:
    """Return the error that a bad sample becomes with `on_error="raise"`."""
    return LitDataError(f'Bad sample {case}. Repair or remove it, or set `on_error="skip"`.')


def too_many(bad: int, total: int, max_bad_fraction: float) -> bool:
    """Tell whether the share of bad samples is over the limit, among enough to judge it."""
    return total >= _JUDGED_AFTER and bad > max_bad_fraction * total


class SkipLedger:
    """Tallies one split's bad samples in the main process, as their batches are handed out."""

    def __init__(self, max_bad_fraction: float) -> None:
        self.max_bad_fraction = max_bad_fraction
        self.by_reason: Counter[str] = Counter()
        self._named: set[str] = set()
        self.latest: Skip | None = None
        self.judge_afresh()

    def judge_afresh(self) -> None:
        """Start the share of bad samples from zero, as each round of evaluation does."""
        self._read = self._bad = 0

    def record(self, good: int, skips: Sequence[Skip]) -> None:
        """Add a batch: log each bad sample once, and fail if there have been too many."""
        self._read += good + len(skips)
        self._bad += len(skips)
        for skip in skips:
            self.by_reason[skip.error.reason] += 1
            if skip.sample_id not in self._named:
                logger.warning("Skipped bad sample %s", skip)
                if len(self._named) < _REMEMBERED_NAMES:
                    self._named.add(skip.sample_id)
            self.latest = skip

        if too_many(self._bad, self._read, self.max_bad_fraction):
            raise LitDataError(
                f"{self._bad} of {self._read} samples read were bad, more than `max_bad_fraction` "
                f"({self.max_bad_fraction}): {dict(self.by_reason)}. The latest was "
                f"{self.latest}. Repair the data or raise the limit."
            )
