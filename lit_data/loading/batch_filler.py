"""Filling every slot of a training batch with a good sample, the same one in every run."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from lit_data.datasets.bad_samples import Skip
from lit_data.datasets.base import Sample
from lit_data.errors import LitDataError
from lit_data.plans.base import Plan
from lit_data.plans.schedule import BatchPart
from lit_data.plans.seeding import keyed_generator

Draw = tuple[int, np.random.Generator]
"""A record, and the generator that it is loaded with."""

Read = Callable[[Sequence[Draw], dict[str, Any]], list[Sample | Skip]]
"""Loads some records and adds some fields to them."""

_MAX_SUBSTITUTES = 32
_MAX_STAND_INS = 8


class BatchFiller:
    """Reads one batch, or the part of it that one of several ranks takes.

    A bad sample is replaced from its group. If the group seems to have no good one, as when a
    damaged image is alone in its bucket, another batch stands in for the whole.

    Attributes:
        chosen: The record in each slot.
        draws: What to read first, for this rank's slots.
        fields: What to add to each sample.
    """

    def __init__(self, read: Read, plan: Plan, key: BatchPart) -> None:
        self.read, self.plan, self.key, self._part = read, plan, key.batch, key
        self.chosen, self.fields = plan.records(key.batch), plan.fields(key.batch)
        self._slots = self._share_of(range(len(self.chosen)))
        self.draws = [self._draw(slot, self.chosen[slot]) for slot in self._slots]
        self._bad: set[int] = set()
        self._elsewhere = list(range(self._slots[0]))  # Earlier slots, which other ranks fill.

    def samples(self, outcomes: list[Sample | Skip], skips: list[Skip]) -> list[Sample]:
        """Return this rank's samples, given what reading `draws` gave, and add the bad ones."""
        samples = []
        for slot, outcome in zip(self._slots, outcomes, strict=True):
            sample = self._accept(self.chosen[slot], outcome, skips) or self._replace(slot, skips)
            if sample is None:
                return list(self._share_of(self._stand_in(skips)))
            samples.append(sample)
        return samples

    def _share_of(self, whole: Sequence[Any]) -> Sequence[Any]:
        size = len(whole) // self._part.parts
        return whole[self._part.part * size :][:size]

    def _draw(self, slot: int, record: int) -> Draw:
        return record, keyed_generator(self.plan.seed, "sample", *self.key, slot, record)

    def _accept(self, record: int, outcome: Sample | Skip, skips: list[Skip]) -> Sample | None:
        if record in self._bad:
            return None
        if not isinstance(outcome, Skip):
            return outcome
        self._bad.add(record)
        skips.append(outcome)
        return None

    def _attempt(self, slot: int, record: int, skips: list[Skip]) -> Sample | None:
        if record in self._bad:
            return None
        (outcome,) = self.read([self._draw(slot, record)], self.fields)
        if sample := self._accept(record, outcome, skips):
            self.chosen[slot] = record
        return sample

    def _replace(self, slot: int, skips: list[Skip]) -> Sample | None:
        attempts = (self._attempt(slot, record, skips) for record in self._candidates(slot))
        return next(filter(None, attempts), None)

    def _candidates(self, slot: int) -> Iterator[int]:
        """Yield the records to try for a slot. Those that the batch holds are the last resort."""
        near = self.plan.substitutes(self.key, slot, _MAX_SUBSTITUTES)
        self._settle_rivals(slot, near)
        held = self.chosen.__contains__
        yield from sorted(near, key=held)
        # Only now, as finding these goes through all of the group's shards.
        yield from sorted(self.plan.far_substitutes(self.key, slot, _MAX_SUBSTITUTES), key=held)
        yield from self.chosen

    def _settle_rivals(self, slot: int, substitutes: list[int]) -> None:
        """Fill the other ranks' earlier slots that may take one of these, as one rank would."""
        for other in [each for each in self._elsewhere if each < slot]:
            theirs = self.plan.substitutes(self.key, other, _MAX_SUBSTITUTES)
            if other in self._elsewhere and not set(theirs).isdisjoint(substitutes):
                self._elsewhere.remove(other)
                bad = set(self._bad)  # What they meet is theirs to count, and ours if we meet it.
                if not self._attempt(other, self.chosen[other], []):
                    self._replace(other, [])
                self._bad = bad

    def _stand_in(self, skips: list[Skip]) -> list[Sample]:
        for attempt in range(_MAX_STAND_INS):
            records, fields = self.plan.stand_in(self.key, attempt)
            draws = [self._draw(*pair) for pair in enumerate(records) if pair[1] not in self._bad]
            outcomes = zip(draws, self.read(draws, fields), strict=True)
            found = [self._accept(record, each, skips) for (record, _), each in outcomes]
            if good := list(filter(None, found)):
                return list(islice(cycle(good), len(records)))
        raise LitDataError(
            f"Found no replacement for a bad sample: all {len(self._bad)} records tried are bad, "
            f"such as {skips[-1]}. Repair or remove them."
        )
