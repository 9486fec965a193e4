"""The datasets that a sweep and a run with stored features read.

Their samples are *variants*: draws that a sample's id and a number decide. A store finds a sample
by its *key*.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, earlier_equals
from lit_data.datasets.base import RecordDataset, Sample
from lit_data.datasets.layout import BatchLayout
from lit_data.datasets.sharded import ShardedDataset
from lit_data.datasets.wrapper import DatasetWrapper
from lit_data.errors import LitDataError
from lit_data.family import CaptionDrop, SplitDescription
from lit_data.features.files import decode_fields
from lit_data.features.store import FeatureStore
from lit_data.plans.base import Plan, Subset
from lit_data.plans.buckets import BucketPlan, Groups, group_numbers
from lit_data.plans.seeding import evaluation_generator, hash_key, keyed_generator
from lit_data.plans.shard_groups import ShardGroups, pack_shard_groups
from lit_data.progress import progress_bar
from lit_data.storage.indexes import cached_index
from lit_data.storage.overlap import IN_FLIGHT
from lit_data.storage.packed import PackedIndex, pack_strings

NOT_STORED = "samples without stored features"


def keys_of(records: RecordDataset) -> PackedIndex:
    """Return the `keys` of all records, which stay when others are added or left out.

    A key covers more than the id, as an id may come to mean another sample: a line of an edited
    table, an image with a new caption, or one that has moved to another bucket.
    """

    def build() -> PackedIndex:
        keys = np.zeros(len(records), np.uint64)
        with progress_bar("Matching features", "samples", total=len(records)) as bar:
            for group, members in records.groups().items():
                for record in map(int, members):
                    identity = records.feature_identity(record)
                    keys[record] = hash_key(group, records.sample_id(record), *identity)
                    bar.update()
        return PackedIndex({"keys": keys + earlier_equals(keys).astype(np.uint64)})

    return cached_index(
        records.storage, "feature-keys-2", build, depends_on=records.identity_indexes()
    )


def places_among(known: Array, keys: Array) -> Array:
    """Return the place of each key among some distinct ones, or -1."""
    if np.array_equal(known[: len(keys)], keys):  # As when the data is just as it was swept.
        return np.arange(len(keys))
    if not len(known):
        return np.full(len(keys), -1)
    order = known.argsort()
    places = order[known[order].searchsorted(keys).clip(max=len(known) - 1)]
    return np.where(known[places] == keys, places, -1)


class VariantDataset(DatasetWrapper):
    """What sweeping and training have in common, so that both make the very same samples.

    Args:
        inner: A split's records.
        variants: How many augmented draws each has, or 0 for one that is not augmented.

    Attributes:
        per_record: How many different samples a record gives, which is at least one.
        load_images: Whether the samples are made, and not only read from a store.
    """

    load_images = True

    def __init__(self, inner: RecordDataset, variants: int) -> None:
        self.inner = inner.without_caption_dropout() if variants else inner.without_augmentation()
        super().__init__(inner.storage, {"": self.inner})
        self.variants, self.per_record = variants, max(1, variants)
        self.index_skips = inner.index_skips

    @override
    def group_batch_sizes(self, batch_size: int) -> dict[str, int]:
        return self.inner.group_batch_sizes(batch_size)

    def _describe_variant(self, record: int, variant: int, rng: np.random.Generator) -> Sample:
        """Describe a variant of an inner record, and leave `rng` as that variant's generator.

        The user's transforms go on to draw from it, and so do what they did in the sweep.
        """
        name = self.inner.sample_id(record)
        own = keyed_generator("variant", name, variant) if self.variants else None
        rng.bit_generator.state = (own or evaluation_generator(name)).bit_generator.state
        sample = self.inner.describe_record(record, rng)
        return sample | {"variant": variant} if self.variants else sample


class SweptDataset(VariantDataset):
    """A record for each variant of each inner record."""

    def __len__(self) -> int:
        return len(self.inner) * self.per_record

    @override
    def locate(self, record: int) -> tuple[RecordDataset, int]:
        return self.inner, record // self.per_record

    def groups(self) -> Groups:
        """Return the inner groups, with each record's variants in a row."""
        count = self.per_record
        return {
            name: (np.asarray(group, np.int64)[:, None] * count + np.arange(count)).reshape(-1)  # type: ignore[misc]
            for name, group in self.inner.groups().items()
        }

    @override
    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        return self._describe_variant(*divmod(record, self.per_record), rng)


class FeatureDataset(VariantDataset):
    """The inner records that some stores all have. A visit draws one of a record's variants.

    Args:
        inner: A split's records.
        keys: Their keys, which others may follow.
        stores: They have the same variants, and different features.
        load_images: Make each sample again. Otherwise its fields come from the first store.
        drop_caption: Decides at each visit whether the caption is dropped.
    """

    def __init__(
        self,
        inner: RecordDataset,
        keys: PackedIndex,
        stores: Sequence[FeatureStore],
        load_images: bool,
        drop_caption: CaptionDrop | None,
    ) -> None:
        super().__init__(inner, stores[0].settings.variants)
        self.stores, self.load_images, self.drop_caption = stores, load_images, drop_caption
        features = {name: kind for store in stores for name, kind in store.features.items()}
        self.ragged = [name for name, kind in features.items() if kind["ragged"]]

        def join() -> PackedIndex:
            own = keys["keys"][: len(inner)]
            entries = np.stack([places_among(store.index["keys"], own) for store in stores], axis=1)
            records = np.flatnonzero((entries >= 0).all(axis=1))
            return PackedIndex(
                {"records": _narrowed(records), "entries": _narrowed(entries[records])}
            )

        indexes = [keys, *(store.index for store in stores)]
        self.joined = cached_index(self.storage, "feature-join-2", join, depends_on=indexes)
        self.left_out[NOT_STORED] = self.left_out.get(NOT_STORED, 0) + len(inner) - len(self)
        draws = f"{self.variants} variants" if self.variants else "not augmented"
        self.notes["features"] = f"{', '.join(features)}; {draws}"

    def __len__(self) -> int:
        return len(self.joined["records"])

    @override
    def locate(self, record: int) -> tuple[RecordDataset, int]:
        return self.inner, int(self.joined["records"][record])

    def layout_from(self, layout: BatchLayout) -> BatchLayout:
        """Add the features to the layout of the inner samples."""
        return replace(layout, ragged=(*layout.ragged, *self.ragged))

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Draw a variant, and return it with its features."""
        variant, coin = int(rng.integers(self.per_record)), rng.random()
        entries = zip(self.stores, self.joined["entries"][record].tolist(), strict=True)
        found = [store.read(entry, variant) for store, entry in entries]
        if self.load_images:
            sample = self._describe_variant(self.locate(record)[1], variant, rng)
        else:
            sample = decode_fields(found[0].fields)
        sample = self.drop_caption(sample, coin) if self.drop_caption else sample
        features = {name: value for each in found for name, value in each.features.items()}
        if taken := features.keys() & sample.keys():
            raise LitDataError(
                f"`{min(taken)}` is both a stored feature and a field of the batch. Switch off the "
                "option that adds the field, or store the feature under another name."
            )
        # Without an image, Lightning takes the batch size from the first of these.
        stacked = {name: value for name, value in features.items() if name not in self.ragged}
        return stacked | sample | features

    def groups(self) -> Groups:
        """Return what is left of the inner groups."""
        groups = self.inner.groups()
        if subset := self._subset():
            groups = {name: subset.of(records) for name, records in groups.items()}
        return {name: records for name, records in groups.items() if len(records)}

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return the inner plan, less the records that are not stored."""
        plan, subset = self.inner.plan(batch_size, seed), self._subset()
        return plan.restricted(subset) if subset else plan

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Pass the window on, if its images are needed."""
        if self.load_images:
            self.inner.fetch_ahead(shards)

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return the inner jobs, if the images are needed."""
        return self.inner.indexing_jobs() if self.load_images else ()

    def fingerprint(self) -> str:
        """Return a string that changes with the records and with the number of variants."""
        return f"{hash_key(super().fingerprint(), self.variants):016x}"

    @property
    @override
    def has_views(self) -> bool:
        return self.load_images and self.inner.has_views

    @override
    def parallel_reads(self, record: int) -> int:
        return super().parallel_reads(record) if self.load_images else IN_FLIGHT

    def _subset(self) -> Subset | None:
        if len(self) == len(self.inner):
            return None
        kept = np.zeros(len(self.inner), bool)
        kept[self.joined["records"]] = True
        return Subset(kept)


def _narrowed(numbers: Array) -> Array:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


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
    """The records of a store's latest sweep. They have the plan that the data itself gives them.

    The store's `index` begins with their keys, as `keys_of` would give them.
    """

    def __init__(self, store: FeatureStore, description: SplitDescription) -> None:
        self.index, listed = store.index, store.index.meta["listed"]

        def pack() -> PackedIndex:
            columns = (self.index[name] for name in ("groups", "shards", "weights"))
            return PackedIndex(pack_shard_groups(*columns))

        parts = cached_index(store.storage, "feature-parts-2", pack, depends_on=[self.index])
        groups = ShardGroups(parts, listed["groups"])
        super().__init__(store.storage, groups, listed.get("window"), description.sync_buckets)
        self.batch_limits, self.left_out = description.batch_limits, dict(listed["left_out"])
        self.notes["source"] = f"the samples that {store.folder} lists"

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
