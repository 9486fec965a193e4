"""What a mixture's workers hold: its sources' records, layouts and transforms, as one of each."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from lit_data.datasets.base import RecordDataset, Sample, Transform
from lit_data.datasets.layout import BatchLayout
from lit_data.plans.base import Plan
from lit_data.plans.buckets import Groups
from lit_data.plans.mixture import MixturePlan
from lit_data.plans.seeding import hash_key
from lit_data.storage.files import Storage

SourceKey = str | int
"""A source's key in a dictionary of sources, or its place in a list."""


class MixtureSource(NamedTuple):
    """One source's records in one split, and how they are batched."""

    key: SourceKey
    records: RecordDataset
    batch_size: int
    seed: int
    weight: float | None

    def group_name(self, own: str) -> str:
        """Return the mixture's name for one of this source's groups."""
        return str(self.key) if own == "all" else f"{self.key}: {own}"


class MixedDataset(RecordDataset):
    """The records of several datasets, numbered one after the other."""

    def __init__(self, storage: Storage, sources: Sequence[MixtureSource]) -> None:
        super().__init__(storage)
        self.sources = list(sources)
        self.starts = [0, *accumulate(len(source.records) for source in sources)]
        for key, records, batch_size, _, _ in sources:
            self.left_out |= {f"{key}: {reason}": n for reason, n in records.left_out.items()}
            self.notes[f"{key}: batch size"] = str(batch_size)
            self.notes |= {f"{key}: {name}": note for name, note in records.notes.items()}

    def __len__(self) -> int:
        return self.starts[-1]

    def sample_id(self, record: int) -> str:
        """Name a record as its source does."""
        source, own = self._locate(record)
        return source.records.sample_id(own)

    def load(self, record: int, rng: np.random.Generator) -> Sample:
        """Read a record through its source, and say which that is."""
        source, own = self._locate(record)
        return source.records.load(own, rng) | {"source": source.key}

    def groups(self) -> Groups:
        """Return each source's groups."""
        return {
            source.group_name(name): _Shifted(own, start)
            for source, start in zip(self.sources, self.starts, strict=False)
            for name, own in source.records.groups().items()
        }

    def group_batch_sizes(self, batch_size: int) -> dict[str, int]:
        """Return the sizes that each source gives its own groups."""
        return {
            source.group_name(name): size
            for source in self.sources
            for name, size in source.records.group_batch_sizes(source.batch_size).items()
        }

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return the sources' plans in turns. Each has its own batch size, so none is needed."""
        plans = {
            repr(key): records.plan(size, hash_key(seed, key, own_seed))
            for key, records, size, own_seed, _ in self.sources
        }
        return MixturePlan(plans, self.starts, [source.weight for source in self.sources], seed)

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Pass a window on to the source that it belongs to."""
        count = len(self.sources)
        self.sources[shards[0] % count].records.fetch_ahead([shard // count for shard in shards])

    def faults(self) -> Iterator[tuple[str, str]]:
        """Name each source's faults, under the reasons of `left_out`."""
        for source in self.sources:
            yield from (
                (f"{source.key}: {reason}", case) for reason, case in source.records.faults()
            )

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return every source's jobs."""
        return [job for source in self.sources for job in source.records.indexing_jobs()]

    def fingerprint(self) -> str:
        """Return a string that changes with any source's records or batch size."""
        texts = [f"{source.batch_size}:{source.records.fingerprint()}" for source in self.sources]
        return f"{hash_key(*texts):016x}"

    def fingerprint_of_sources(self) -> str:
        """Return a string that changes with any source's records alone."""
        return f"{hash_key(*(source.records.fingerprint() for source in self.sources)):016x}"

    def _lit_overlap_width(self, record: int) -> int:
        source, own = self._locate(record)
        return source.records._lit_overlap_width(own)

    def _lit_describe(self, record: int, rng: np.random.Generator) -> Sample:
        source, own = self._locate(record)
        return source.records._lit_describe(own, rng) | {"source": source.key}

    def _locate(self, record: int) -> tuple[MixtureSource, int]:
        number = bisect_right(self.starts, record) - 1
        return self.sources[number], record - self.starts[number]


@dataclass(frozen=True)
class MixedLayout(BatchLayout):
    """Stands for the layout of whichever source a sample or batch names."""

    layouts: Mapping[SourceKey, BatchLayout] = field(default_factory=dict)

    def for_fields(self, fields: Mapping[str, Any]) -> BatchLayout:
        """Return the source's layout, with `source` as a field of the whole batch."""
        layout = self.layouts[fields["source"]].for_fields(fields)
        return replace(layout, shared=(*layout.shared, "source"))


@dataclass(frozen=True)
class MixedTransform:
    """Applies the transforms of a sample's source."""

    transforms: Mapping[SourceKey, Transform]

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Transform a sample."""
        return self.transforms[sample["source"]](sample, rng)


class _Shifted(Sequence[int]):
    """A source's records under the mixture's numbers, without a copy."""

    def __init__(self, records: Sequence[int], shift: int) -> None:
        self.records, self.shift = records, shift

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return _Shifted(self.records[place], self.shift)
        return int(self.records[place]) + self.shift
