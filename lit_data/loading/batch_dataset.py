"""What a worker does: it turns a batch key into a batch, and remembers nothing."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from lit_data.datasets.bad_samples import Skip, SkipCounter, refuse_if_strict
from lit_data.datasets.base import RecordDataset, Sample, Transform
from lit_data.datasets.layout import Batch, BatchLayout
from lit_data.errors import BadSampleError, LitDataError
from lit_data.loading.buffers import BufferPool
from lit_data.loading.collation import PackedBatch, as_tensors, collate, contiguous_copy, map_fields
from lit_data.options import LoaderOptions
from lit_data.plans.base import BatchKey, Plan
from lit_data.plans.seeding import keyed_generator, seeded_global_generators

_MAX_SUBSTITUTES = 32


@dataclass(frozen=True)
class BatchResult:
    """A worker's answer to a batch key.

    Attributes:
        content: The batch, or None if there is an error or every sample was dropped.
        skips: The bad samples that were met on the way.
        error: Travels as a value, so that users see its message and not a worker's traceback.
    """

    content: PackedBatch | Batch | None
    skips: list[Skip] = field(default_factory=list)
    error: LitDataError | None = None

    def batch(self) -> Batch | None:
        """Return the batch as tensors."""
        return self.content.unpack() if isinstance(self.content, PackedBatch) else self.content

    def accept(self, skip_counter: SkipCounter) -> Batch | None:
        """Raise the error, or count the samples and return the batch."""
        if self.error:
            raise self.error
        batch = self.batch()
        skip_counter.record(len(batch["sample_id"]) if batch else 0, self.skips)
        return batch

    def pin_memory(self) -> "BatchResult":
        """Copy the batch to page-locked memory. The DataLoader's pinning thread calls this."""
        batch = self.batch()
        return replace(self, content=batch and map_fields(batch, Tensor, Tensor.pin_memory))


@dataclass(eq=False)
class BatchDataset(Dataset[BatchResult], ABC):
    """The DataLoader's dataset: loads, transforms and collates the samples of one batch."""

    records: RecordDataset
    layout: BatchLayout
    transform: Transform | None
    options: LoaderOptions
    fetches_ahead = True  # Off where no later batch will be read.

    def __post_init__(self) -> None:
        self.renew_pool()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, key: Any) -> BatchResult:
        if not isinstance(key, tuple | list):
            raise TypeError("This dataset reads whole batches. Iterate over its loader instead.")
        skips: list[Skip] = []
        try:
            samples = self.samples(key, skips)
            return BatchResult(self.collate(samples) if samples else None, skips)
        except LitDataError as error:
            return BatchResult(None, skips, error)

    def collate(self, samples: list[Sample]) -> PackedBatch:
        """Write samples into one buffer, which a worker shares with the main process."""
        in_worker = get_worker_info() is not None
        allocate = self.pool.allocate_shared if in_worker else self.pool.allocate_private
        return collate(self.layout.for_fields(samples[0]), samples, allocate, self.options.uint8)

    def renew_pool(self) -> BufferPool:
        """Start a pool for a new set of workers."""
        # The batches read ahead, the one in use, and the one before it, which loops still hold.
        waiting = self.options.prefetch_factor + self.options.background_prefetch
        self.pool = BufferPool(max_lent=waiting + 2)
        return self.pool

    @abstractmethod
    def samples(self, key: Any, skips: list[Skip]) -> list[Sample]:
        """Return the samples of a batch, adding the bad ones to `skips`."""

    def _try_load(
        self, record: int, rng: np.random.Generator, skips: list[Skip], /, **fields: Any
    ) -> Sample | None:
        sample_id = self.records.sample_id(record)
        try:
            loaded = {"sample_id": sample_id} | self.records.load(record, rng) | fields
            layout = self.layout.for_fields(loaded)
            sample = as_tensors(layout, loaded)
            if self.transform is None:
                return sample
            return _transformed(contiguous_copy(layout, sample), self.transform, rng)
        except BadSampleError as error:
            refuse_if_strict(self.options, [Skip(sample_id, error)])
            skips.append(Skip(sample_id, error))
            return None


@dataclass(eq=False)
class TrainingDataset(BatchDataset):
    """Reads a plan's batches, replacing each bad sample by another from the same group."""

    plan: Plan

    def samples(self, key: BatchKey, skips: list[Skip]) -> list[Sample]:
        """Return a sample for each slot of a key's batch."""
        if self.fetches_ahead and (shards := self.plan.shard_window(key)):
            self.records.fetch_ahead(shards)
        chosen = self.plan.records(key)
        bad: set[int] = set()
        return [self._fill_slot(key, slot, chosen, bad, skips) for slot in range(len(chosen))]

    def _fill_slot(
        self, key: BatchKey, slot: int, chosen: list[int], bad: set[int], skips: list[Skip]
    ) -> Sample:
        fields = self.plan.fields(key)

        def attempt(record: int) -> Sample | None:
            rng = keyed_generator(self.plan.seed, "sample", *key, slot, record)
            sample = None if record in bad else self._try_load(record, rng, skips, **fields)
            if sample is None:
                bad.add(record)
            else:
                chosen[slot] = record
            return sample

        if sample := attempt(chosen[slot]):
            return sample
        # Records that the batch holds already are the last resort.
        substitutes = self.plan.substitutes(key, slot, _MAX_SUBSTITUTES)
        for record in sorted(substitutes, key=chosen.__contains__):
            if sample := attempt(record):
                return sample
        raise LitDataError(
            f"Found no replacement for a bad sample: all {len(bad)} records tried are bad, "
            f"such as {skips[-1]}. Repair or remove them."
        )


class EvaluationDataset(BatchDataset):
    """Reads a list of records, dropping the bad ones."""

    def samples(self, key: list[int], skips: list[Skip]) -> list[Sample]:
        """Return the good samples among some records."""
        # Keyed by name and without the seed, so that all runs are scored on the same inputs.
        generators = (keyed_generator("evaluation", self.records.sample_id(r)) for r in key)
        pairs = zip(key, generators, strict=True)
        return [sample for record, rng in pairs if (sample := self._try_load(record, rng, skips))]


def _transformed(sample: Sample, transform: Transform, rng: np.random.Generator) -> Sample:
    with seeded_global_generators(int(rng.integers(2**63))):
        return transform(sample, rng)
