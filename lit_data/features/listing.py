"""The list of records in a store's index, by which it stands in for the data."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from typing import Any, cast

import numpy as np

from lit_data.arrays import Array, Numbering
from lit_data.datasets.base import LiveFields, Sample, has_captions
from lit_data.datasets.exclusion import records_named
from lit_data.datasets.held_out import HeldOutList
from lit_data.datasets.sharded import ShardedDataset
from lit_data.family import SplitDescription
from lit_data.features.captions import caption_index, has_live_fields
from lit_data.features.files import decode_fields, encode_fields
from lit_data.features.matching import keys_of
from lit_data.features.signatures import masked
from lit_data.features.store import FeatureStore
from lit_data.features.variants import SweptDataset
from lit_data.plans.base import Plan
from lit_data.plans.buckets import BucketPlan, group_numbers
from lit_data.plans.identities import Identities
from lit_data.plans.shard_groups import ShardGroups, pack_shard_groups
from lit_data.storage.indexes import cached_index
from lit_data.storage.packed import BytesColumnWriter, PackedIndex, pack_strings, starts_of

NOT_STORED = "samples without stored features"


def list_records(swept: SweptDataset, stored: Array) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the arrays and JSON values from which `ListedRecords` gets the `stored` records."""
    records, chosen = swept.inner, np.flatnonzero(stored).tolist()
    if isinstance(records, ShardedDataset):
        names, window = records.shard_groups.group_names, {"window": records.window}
        groups, shards, weights = records.shard_groups.columns()
    else:
        names, window = list(records.groups()), {}
        groups = group_numbers(records.groups(), len(records))
        shards, weights = np.zeros(len(records)), np.ones(len(records))
    arrays = pack_strings("ids", map(records.sample_id, chosen))
    arrays |= {
        "groups": groups[stored].astype(np.int32),
        "shards": shards[stored].astype(np.int32),
        "weights": weights[stored],
    }
    if has_captions(swept.fields):  # For joining it with a store of the images alone.
        arrays["image_keys"] = keys_of(records, ["image"])["keys"][stored]
    if has_live_fields(records):
        arrays |= _live_columns(swept, stored, chosen)
    if known := records.list_identities():
        arrays |= known.take(stored).arrays()
    excluded = records_named(records, swept.excluded)
    left_out = records.left_out | {NOT_STORED: int((~stored).sum())}
    return arrays, {
        "groups": names,
        "left_out": left_out,
        "classes": records._lit_classes,
        "held_out": records._lit_held_out,
        "excluded": [name for record, name in excluded.items() if not stored[record]],
        **window,
    }


def _live_columns(swept: SweptDataset, stored: Array, chosen: list[int]) -> dict[str, Array]:
    """List the captions' keys unless a transform may change them, and any `LiveFields`.

    Each sweep lists them anew, as they may change while the rows stay.
    """
    records, arrays = swept.variants.records if has_captions(swept.fields) else swept.inner, {}
    if not swept.pipeline.changes_captions:
        captions = caption_index(records, swept.pipeline)
        counts = np.diff(captions["caption_starts"])
        arrays["caption_keys"] = captions["caption_keys"][stored.repeat(counts)]
        arrays["caption_starts"] = starts_of(counts[stored])
    if swept.fields is None and swept.variants.count < 2:
        return arrays

    def encoded(record: int) -> bytes:
        live = cast(LiveFields, records.live_fields(record))
        if swept.fields is None:  # Its rows have the rest.
            return encode_fields([[], [], live.forbids_flip])
        meta = {name: masked(value) for name, value in live.meta.items()}
        return encode_fields(list(live._replace(meta=meta)))

    with closing(BytesColumnWriter(records.storage.cache_dir)) as column:
        column.extend(list(map(encoded, chosen)))
        return arrays | column.arrays("live")


class ListedRecords(ShardedDataset):
    """The records of a store's latest sweep. They have the plan that the data itself gives them.

    The store's `index` begins with their keys, as `keys_of` would give them. The `known` classes
    keep their numbers.

    Attributes:
        excluded: The ids of samples that the data has, but that the sweep has passed over.
    """

    def __init__(
        self, store: FeatureStore, description: SplitDescription, known: Sequence[str]
    ) -> None:
        self.index, listed = store.index, store.index.meta["listed"]
        numbers = Numbering({name: n for n, name in enumerate(known)})
        self._class_numbers = [numbers[name] for name in listed.get("classes", ())]
        self._lit_classes = list(numbers) if self._class_numbers else []

        def pack() -> PackedIndex:
            columns = (self.index[name] for name in ("groups", "shards", "weights"))
            return PackedIndex(pack_shard_groups(*columns))

        parts = cached_index(store.storage, "feature-parts-2", pack, depends_on=[self.index])
        groups = ShardGroups(parts, listed["groups"])
        super().__init__(store.storage, groups, listed.get("window"), description.sync_buckets)
        self.batch_limits, self.left_out = description.batch_limits, dict(listed["left_out"])
        self.notes["source"] = f"the samples that {store.folder} lists"
        self.excluded: list[str] = listed.get("excluded", [])
        self._lit_held_out = listed.get("held_out") and HeldOutList(*listed["held_out"])

    def __len__(self) -> int:
        return len(self.index["groups"])

    def sample_id(self, record: int) -> str:
        """Return the id that the record had."""
        return self.index.string("ids", record)

    def name_batch(self, records: list[int]) -> list[str]:
        """Return the ids that some records had."""
        return self.index.take_strings("ids", np.array(records, np.intp))

    def list_identities(self) -> Identities | None:
        """Return those that the data had, unless the store is older than they are."""
        return Identities.from_arrays(self.index) if "identities.keys" in self.index else None

    def records_to_search(self, ids: Collection[str]) -> Iterable[int]:
        """Go through the ids in blocks."""
        return (record for record, name in enumerate(self.index.strings("ids")) if name in ids)

    def keys_for(self, store: FeatureStore) -> Array:
        """Return the records' keys in this store or in another."""
        is_other = "image_keys" in self.index and not has_captions(store.settings.fields)
        return self.index["image_keys" if is_other else "keys"][: len(self)]

    def live_fields(self, record: int) -> LiveFields | None:
        """Return what the record had at the latest sweep."""
        if "live" not in self.index:
            return None
        content = self.index["live"][self.index.span("live.starts", record)]
        live = LiveFields(*decode_fields(content.data))
        return live if live.label is None else live._replace(label=self._class_numbers[live.label])

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Fail, as its samples are read from the store."""
        raise NotImplementedError("These records have no images.")

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return the kind of plan that the swept dataset had."""
        if "window" in self.index.meta["listed"]:
            return super().plan(batch_size, seed)
        return BucketPlan(self.groups(), batch_size, seed, self.sync_buckets)
