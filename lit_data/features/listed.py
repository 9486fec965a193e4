"""A store's list of the records that were swept, which stands in for data that is not at hand."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.datasets.base import RecordDataset, Sample
from lit_data.datasets.sharded import ShardedDataset
from lit_data.features.datasets import NOT_STORED
from lit_data.features.keys import derived_index
from lit_data.features.store import FeatureStore
from lit_data.plans.base import Plan
from lit_data.plans.buckets import BucketPlan, group_numbers
from lit_data.plans.shard_groups import ShardGroups, pack_shard_groups
from lit_data.storage.packed import PackedIndex, pack_strings


class Inventory(NamedTuple):
    """A source's kind, and a string that changes with its rows."""

    kind: str
    digest: str


class Listing(NamedTuple):
    """What a DataModule that can do without its images says of a split, before indexing it.

    Attributes:
        names: The last part of each path that it was given.
        selection: The options that decide its records, as JSON values.
        inventory: Describes its files, or raises `NoDataError`.
        sync_buckets: Whether all ranks take the same group at each step.
        batch_limits: The groups whose batches are smaller than others, by name.
        unstored: The fields beside the images that are not worth storing.
        min_sizes: The sizes under which its buckets are merged, if the batch size decides them.
    """

    names: list[str]
    selection: dict[str, Any]
    inventory: Callable[[], Inventory]
    sync_buckets: bool
    batch_limits: Mapping[str, int] = {}
    unstored: tuple[str, ...] = ()
    min_sizes: list[int] | None = None


def list_records(records: RecordDataset, stored: Array) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the arrays and JSON values from which `ListedRecords` gets the `stored` records."""
    if isinstance(records, ShardedDataset):
        names, window = records.shard_groups.group_names, {"window": records.window}
        groups, shards, weights = records.shard_groups.columns()
    else:
        names, window = list(records.groups()), {}
        groups = group_numbers(records.groups(), len(records))
        shards, weights = np.zeros(len(records)), np.ones(len(records))
    arrays = pack_strings("ids", map(records.sample_id, np.flatnonzero(stored).tolist()))
    arrays |= {
        "groups": groups[stored].astype(np.int32),
        "shards": shards[stored].astype(np.int32),
        "weights": weights[stored],
    }
    left_out = records.left_out | {NOT_STORED: int((~stored).sum())}
    return arrays, {"groups": names, "left_out": left_out, **window}


class ListedRecords(ShardedDataset):
    """The records of a store's latest sweep. They have the plan that the data itself gives them."""

    def __init__(self, store: FeatureStore, listing: Listing) -> None:
        self.index, listed = store.index, store.index.meta["listed"]

        def pack() -> PackedIndex:
            columns = (self.index[name] for name in ("groups", "shards", "weights"))
            return PackedIndex(pack_shard_groups(*columns))

        parts = derived_index(store.storage, "feature-parts-1", [self.index], pack)
        groups = ShardGroups(parts, listed["groups"])
        super().__init__(store.storage, groups, listed.get("window"), listing.sync_buckets)
        self.batch_limits, self.left_out = listing.batch_limits, dict(listed["left_out"])
        self.notes["source"] = f"the samples that {store.folder} lists"

    @property
    def keys(self) -> PackedIndex:
        """What `keys_of` would give, and then those of other entries."""
        return self.index

    def __len__(self) -> int:
        return len(self.index["groups"])

    def sample_id(self, record: int) -> str:
        """Return the id that the record had."""
        return self.index.string("ids", record)

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Fail, as its samples are read from the store."""
        raise NotImplementedError("These records have no images.")

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return the kind of plan that the swept dataset had."""
        if "window" in self.index.meta["listed"]:
            return super().plan(batch_size, seed)
        return BucketPlan(self.groups(), batch_size, seed, self.sync_buckets)
