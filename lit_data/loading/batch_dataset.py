"""What a worker does: it turns a batch key into a batch, which depends on nothing else."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from lit_data.ambiguities import Ambiguities, Ambiguity
from lit_data.datasets.bad_samples import Skip, SkipCounter, refuse_if_strict
from lit_data.datasets.base import RecordDataset, Sample, Transform
from lit_data.datasets.layout import Batch, BatchLayout
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.loading.batch_filler import BatchFiller, Draw
from lit_data.loading.buffers import BufferPool
from lit_data.loading.collation import as_tensors, collate, contiguous_copy, with_channels_first
from lit_data.loading.packed_batch import PackedBatch, map_fields
from lit_data.loading.read_ahead import Begun, ReadAhead
from lit_data.options import LoaderOptions
from lit_data.plans.base import Plan
from lit_data.plans.schedule import BatchPart
from lit_data.plans.seeding import evaluation_generator, seeded_global_generators
from lit_data.storage.overlap import has_waited, overlapped
from lit_data.views import in_worker, on_device
from lit_data.views.description import distinct_views, is_encoded

PixelWork = Callable[[], Sample]
"""What is left to do for a sample whose files have been read."""

Loaded = Sample | PixelWork | BadSampleError


@dataclass(frozen=True)
class BatchResult:
    """A worker's answer to a batch key.

    Attributes:
        content: The batch, or None if there is an error or every sample was dropped.
        skips: The bad samples that were met on the way.
        error: Travels as a value, so that users see its message and not a worker's traceback.
        ambiguities: The first file of each kind that may have been meant otherwise.
    """

    content: PackedBatch | Batch | None
    skips: list[Skip] = field(default_factory=list)
    error: LitDataError | None = None
    ambiguities: list[Ambiguity] = field(default_factory=list)

    def batch(self) -> Batch | None:
        """Return the batch as tensors."""
        return self.content.unpack() if isinstance(self.content, PackedBatch) else self.content

    def accept(self, skip_counter: SkipCounter) -> Batch | None:
        """Raise the error, or count the samples and return the batch."""
        if self.error:
            raise self.error
        batch = self.batch()
        skip_counter.record(len(batch["sample_id"]) if batch else 0, self.skips)
        skip_counter.warn_once(self.ambiguities)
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
        self.ambiguities = Ambiguities()
        self.renew_pool()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, key: Any) -> BatchResult:
        if not isinstance(key, tuple | list):
            raise TypeError("This dataset reads whole batches. Iterate over its loader instead.")
        skips: list[Skip] = []
        try:
            samples = self.samples(key, skips)
            content = self.collate(samples) if samples else None
            return BatchResult(content, skips, ambiguities=self.ambiguities.take())
        except LitDataError as error:
            return BatchResult(None, skips, error)

    def collate(self, samples: list[Sample]) -> PackedBatch:
        """Write samples into one buffer, which a worker shares with the main process."""
        allocate = self.pool.allocate_shared if get_worker_info() else self.pool.allocate_private
        layout, options = self.layout.for_fields(samples[0]), self.options
        return collate(layout, samples, allocate, options.uint8, options.device_transforms)

    def renew_pool(self) -> BufferPool:
        """Start a pool for a new set of workers."""
        # The batches read ahead, the one in use, and the one before it, which loops still hold.
        waiting = self.options.prefetch_factor + self.options.background_prefetch
        self.pool = BufferPool(max_lent=waiting + 2)
        return self.pool

    @abstractmethod
    def samples(self, key: Any, skips: list[Skip]) -> list[Sample]:
        """Return the samples of a batch, adding the bad ones to `skips`."""

    def read(self, draws: Sequence[Draw], fields: dict[str, Any]) -> list[Sample | Skip]:
        """Load some records, their requests side by side, and transform each on this thread."""
        with overlapped(self._loads(draws), self._width(draws)) as loaded:
            return self._finish_all(draws, loaded, fields)

    def _width(self, draws: Sequence[Draw]) -> int:
        return self.records._lit_overlap_width(draws[0][0]) if draws else 1

    def _loads(self, draws: Sequence[Draw]) -> list[Callable[[], Loaded]]:
        return [partial(or_error, self._load, *draw) for draw in draws]

    def _finish_all(
        self, draws: Sequence[Draw], loaded: Iterator[Loaded], fields: dict[str, Any]
    ) -> list[Sample | Skip]:
        """Do all the Python first and the pixels afterwards, so that each finds warm caches."""
        steps = deque[Sample | Skip | Callable[[], Sample | Skip]]()
        for (record, rng), each in zip(draws, loaded, strict=True):
            finish = partial(self._finish, self.records.sample_id(record), each, fields, rng)
            steps.append(finish if callable(each) else finish())
        # Each step is dropped once it is taken, and its decoded sources with it.
        outcomes = [step() if callable(step) else step for step in (steps.popleft() for _ in draws)]
        refuse_if_strict(self.options, (each for each in outcomes if isinstance(each, Skip)))
        return outcomes

    def _load(self, record: int, rng: np.random.Generator) -> Sample | PixelWork:
        """Read a record. Do its pixel work too, or return that to be done later."""
        execute = on_device.decoded if self.options.device_transforms else in_worker.resized
        with self.ambiguities.collecting():
            sample = self.records._lit_describe(record, rng)
            # Decoded sources would take much memory, and remote reads need work to fill the waits.
            can_wait = is_encoded(sample) and not has_waited()
            return partial(execute, sample) if can_wait else execute(sample)

    def _finish(
        self, sample_id: str, loaded: Loaded, fields: dict[str, Any], rng: np.random.Generator
    ) -> Sample | Skip:
        if callable(loaded):
            with self.ambiguities.collecting():
                loaded = or_error(loaded)
        if not isinstance(loaded, BadSampleError):
            loaded = or_error(self._as_sample, {"sample_id": sample_id} | loaded | fields, rng)
        return Skip(sample_id, loaded) if isinstance(loaded, BadSampleError) else loaded

    def _as_sample(self, loaded: Sample, rng: np.random.Generator) -> Sample:
        layout = self.layout.for_fields(loaded)
        # A mixture may have transforms for its other sources.
        is_for_device = self.options.device_transforms and distinct_views(loaded.values())
        if self.transform is None or is_for_device:
            return as_tensors(layout, loaded)
        sample = as_tensors(layout, in_worker.rendered(loaded))
        transformed = _transformed(contiguous_copy(layout, sample), self.transform, rng)
        return with_channels_first(layout, transformed)


@dataclass(eq=False)
class TrainingDataset(BatchDataset):
    """Reads a plan's batches, replacing each bad sample by another from the same group."""

    plan: Plan
    _read_ahead: ReadAhead | None = field(default=None, init=False)

    def samples(self, key: BatchPart, skips: list[Skip]) -> list[Sample]:
        """Return a sample for each slot of a key's part of a batch."""
        ahead = self._read_ahead
        if key.following and ahead is None:  # Only a worker's keys have any.
            ahead = self._read_ahead = ReadAhead()
        filler, loads = (ahead and ahead.take(key)) or self._begin(key)
        if ahead is None or loads is None:
            return filler.samples(self.read(filler.draws, filler.fields), skips)
        with ahead.results(loads, key.following, self._begin) as loaded:
            outcomes = self._finish_all(filler.draws, loaded, filler.fields)
        return filler.samples(outcomes, skips)

    def _begin(self, key: BatchPart) -> Begun:
        plan = self.plan
        if key.batching != plan.batching:  # A state was loaded, perhaps after this worker began.
            plan = self.plan = cast(Plan, plan.rebatched(key.batching))
        filler = BatchFiller(self.read, plan, key)
        width = self._width(filler.draws)
        if self.fetches_ahead and (shards := plan.shard_window(key.batch)):
            with overlapped([], width):  # What is worth fetching depends on how it will be read.
                self.records.fetch_ahead(shards)
        if self._read_ahead is None or width == 1:
            return Begun(filler, None)
        return Begun(filler, self._read_ahead.overlap.submit(self._loads(filler.draws)))


class EvaluationDataset(BatchDataset):
    """Reads a list of records, dropping the bad ones."""

    def samples(self, key: list[int], skips: list[Skip]) -> list[Sample]:
        """Return the good samples among some records."""
        draws = [(record, evaluation_generator(self.records.sample_id(record))) for record in key]
        outcomes = self.read(draws, {})
        skips += [outcome for outcome in outcomes if isinstance(outcome, Skip)]
        pairs = zip(key, outcomes, strict=True)
        return [self._accepted(record, own) for record, own in pairs if not isinstance(own, Skip)]

    def _accepted(self, record: int, sample: Sample) -> Sample:
        return sample


def _transformed(sample: Sample, transform: Transform, rng: np.random.Generator) -> Sample:
    with seeded_global_generators(int(rng.integers(2**63))):
        return transform(sample, rng)
