"""A store's list of the records that were swept, which stands in for data that is not at hand."""

from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.datasets.base import RecordDataset, Sample
from lit_data.datasets.sharded import ShardedDataset
from lit_data.family import SplitDescription
from lit_data.features.datasets import NOT_STORED
from lit_data.features.keys import derived_index
from lit_data.features.store import FeatureStore
from lit_data.plans.base import Plan
from lit_data.plans.buckets import BucketPlan, group_numbers
from lit_data.plans.shard_groups import ShardGroups, pack_shard_groups
from lit_data.storage.packed import PackedIndex, pack_strings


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

    def __init__(self, store: FeatureStore, description: SplitDescription) -> None:
        self.index, listed = store.index, store.index.meta["listed"]

        def pack() -> PackedIndex:
            columns = (self.index[name] for name in ("groups", "shards", "weights"))
            return PackedIndex(pack_shard_groups(*columns))

        parts = derived_index(store.storage, "feature-parts-1", [self.index], pack)
        groups = ShardGroups(parts, listed["groups"])
        super().__init__(store.storage, groups, listed.get("window"), description.sync_buckets)
        self.batch_limits, self.left_out = description.batch_limits, dict(listed["left_out"])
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


from lit_data.family import Inventory as Inventory  # noqa: E402 TEMPORARY

Listing = SplitDescription  # TEMPORARY
