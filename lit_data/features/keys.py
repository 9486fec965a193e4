"""The keys under which samples are stored."""

from collections.abc import Callable, Sequence

import numpy as np

from lit_data.arrays import Array, earlier_equals
from lit_data.datasets.base import RecordDataset
from lit_data.plans.seeding import hash_key
from lit_data.progress import progress_bar
from lit_data.storage.files import Storage
from lit_data.storage.index_cache import cached_index
from lit_data.storage.packed import PackedIndex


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

    return derived_index(records.storage, "feature-keys-1", records.identity_indexes(), build)


def places_among(known: Array, keys: Array) -> Array:
    """Return the place of each key among some distinct ones, or -1."""
    if np.array_equal(known[: len(keys)], keys):  # As when the data is just as it was swept.
        return np.arange(len(keys))
    if not len(known):
        return np.full(len(keys), -1)
    order = known.argsort()
    places = order[known[order].searchsorted(keys).clip(max=len(known) - 1)]
    return np.where(known[places] == keys, places, -1)


def derived_index(
    storage: Storage, kind: str, indexes: Sequence[PackedIndex], build: Callable[[], PackedIndex]
) -> PackedIndex:
    """Return an index that depends on some others alone. It is cached if they all are."""
    stored = [index.stored for index in indexes if index.stored]
    if not stored or len(stored) < len(indexes):
        return build()
    names, checksums = [path.name for path, _ in stored], [checksum for _, checksum in stored]

    def build_marked() -> PackedIndex:
        index = build()
        index.meta["of"] = checksums
        return index

    return cached_index(storage, kind, [], build_marked, names, lambda i: i.meta["of"] == checksums)
