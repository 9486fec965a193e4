"""What a worker of `lit-data check` does: it reads records as a loader would, and keeps none."""

import heapq
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lit_data.cli.output import collected_warnings
from lit_data.datasets.bad_samples import Skip
from lit_data.datasets.base import Sample
from lit_data.errors import Ambiguities, Ambiguity, LitDataError
from lit_data.loading.batches import BatchDataset
from lit_data.plans.buckets import Groups

_RECORDS_PER_TASK = 32
_SECONDS_LOST_TO_AN_OUTAGE = 20


class Task(NamedTuple):
    """Some records of one bucket or category, for one worker to check.

    Attributes:
        records: The records to check.
        alike: Whether they must fit into one batch. In batches of one, samples may differ.
        previous: The record before them, if they must fit with that too.
    """

    records: list[int]
    alike: bool
    previous: list[int]


@dataclass
class Findings:
    """What a task found.

    Attributes:
        read: How many records it tried.
        skips: The bad samples.
        ambiguities: Of each good sample, one file for each way in which it may be misread.
        errors: The sample's id and the message of each error that would stop a run.
        warnings: What else the library had to say.
    """

    read: int
    skips: list[Skip] = field(default_factory=list)
    ambiguities: list[Ambiguity] = field(default_factory=list)
    errors: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def tasks_for(groups: Groups, batch_sizes: Mapping[str, int]) -> Iterator[Task]:
    """Yield all groups' tasks in the order of their records, so that shards are read once."""
    return heapq.merge(*(_tasks_of(groups[name], batch_sizes[name] > 1) for name in groups))


def _tasks_of(group: Sequence[int], alike: bool) -> Iterator[Task]:
    for start in range(0, len(group), _RECORDS_PER_TASK):
        records = [int(record) for record in group[start : start + _RECORDS_PER_TASK]]
        yield Task(records, alike, [int(group[start - 1])] if start and alike else [])


@dataclass(frozen=True)
class Inspector:
    """Loads, transforms and collates records, without replacing the bad ones."""

    dataset: BatchDataset

    def __call__(self, task: Task) -> Findings:
        """Check a task's records. Each is collated with one other, to find shapes that differ."""
        findings, lost = Findings(len(task.records)), 0.0
        with collected_warnings() as findings.warnings:
            companion = self._companion(task.previous)
            for record in task.records:
                started = time.monotonic()
                try:
                    samples = self._read(record, findings)
                    if samples:
                        self.dataset.collate(companion + samples)
                    if task.alike and not companion:
                        companion = samples
                except LitDataError as error:
                    # A missing tar fails at once, but a dead server only after many retries.
                    lost += time.monotonic() - started
                    if lost > _SECONDS_LOST_TO_AN_OUTAGE:
                        raise
                    findings.errors.append((self.dataset.records.sample_id(record), str(error)))
                except Exception as error:
                    error.add_note(f"The sample is {self.dataset.records.sample_id(record)!r}.")
                    raise
        return findings

    def _read(self, record: int, findings: Findings) -> list[Sample]:
        self.dataset.ambiguities = noted = Ambiguities(thorough=True)
        samples = self.dataset.samples([record], findings.skips)
        findings.ambiguities += noted.take() if samples else []
        return samples

    def _companion(self, previous: list[int]) -> list[Sample]:
        try:
            return self.dataset.samples(previous, [])
        except LitDataError:  # Its own task reports that.
            return []
