"""Finding the records that a split's stores can all serve, and saying why others are not."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from lit_data.arrays import Array
from lit_data.datasets.bad_samples import logger
from lit_data.datasets.base import RecordDataset, has_captions
from lit_data.errors import LitDataError, UnreachableError, for_message, warn
from lit_data.features.captions import caption_index, has_live_fields
from lit_data.features.datasets import FeatureDataset, variants_for
from lit_data.features.listing import NOT_STORED, ListedRecords
from lit_data.features.matching import (
    UNKNOWN,
    keys_of,
    match,
    places_among,
    require_same_samples,
    revisions_of,
)
from lit_data.features.recipes import Pipeline
from lit_data.features.store import FeatureStore
from lit_data.features.variants import SweptDataset, Variants
from lit_data.storage.changes import digest_of
from lit_data.storage.indexes import cached_index
from lit_data.storage.packed import PackedIndex, starts_of

CHANGED = "samples that have changed since their sweep"


def joined_dataset(
    inner: RecordDataset,
    stores: Sequence[FeatureStore],
    pipeline: Pipeline,
    *,
    load_images: bool,
    has_images: bool,
) -> FeatureDataset:
    """Return the records that are stored as they are now, or fail if a store is of other samples.

    Args:
        inner: A split's records.
        stores: Its stores.
        pipeline: What else the DataModule does to them.
        load_images: Whether the run loads images.
        has_images: Whether `inner` could.
    """
    of_samples = [store for store in stores if not store.settings.per_caption]
    joined = _join(inner, stores, pipeline, load_images)
    for column, store in enumerate(of_samples if has_images else ()):
        swept = SweptDataset(inner, store.settings.variants, store.settings.fields, pipeline)
        is_current = np.ones((len(joined["records"]), swept.variants.per_record), bool)
        entries = joined["entries"][:, column].astype(np.int64)
        if not require_same_samples(swept, store, joined["records"], entries, is_current):
            raise LitDataError(
                f"The features in {store.folder} are of other samples: all that were tried have "
                "changed since. Check that this is the data that was swept, or run the sweep again."
            )
    dataset = FeatureDataset(inner, stores, joined, load_images, pipeline)
    changed = joined.meta["changed"]
    for reason, count in (NOT_STORED, len(inner) - len(dataset) - changed), (CHANGED, changed):
        dataset.left_out[reason] = dataset.left_out.get(reason, 0) + count
    return dataset


def _join(
    inner: RecordDataset, stores: Sequence[FeatureStore], pipeline: Pipeline, load_images: bool
) -> PackedIndex:
    """Return the usable `records`, their `entries` in each store of samples, and the `changed`."""
    of_samples = [store for store in stores if not store.settings.per_caption]
    is_listed, variants = isinstance(inner, ListedRecords), variants_for(inner, stores)
    keys = [] if is_listed else [keys_of(inner, store.settings.fields) for store in of_samples]
    with inner.storage.looking_up_once():
        revisions = [_revisions_to_check(inner, each, load_images) for each in keys]
    captions = _captions_of(inner, variants, pipeline) if len(stores) > len(of_samples) else None

    def build() -> PackedIndex:
        is_stored, is_stale = np.ones(len(inner), bool), np.zeros(len(inner), bool)
        entries = np.zeros((len(inner), len(of_samples)), np.int64)
        for n, store in enumerate(of_samples):
            if isinstance(inner, ListedRecords):
                entries[:, n] = places_among(store.index["keys"], inner.keys_for(store))
            else:
                own = cast(Variants, variants), store, keys[n]["keys"], revisions[n]
                entries[:, n], _, stale = match(*own, needs_files=load_images)
                is_stale |= stale.any(axis=1)
            is_stored &= entries[:, n] >= 0
        for store in (each for each in stores if each.settings.per_caption and captions):
            index = cast(PackedIndex, captions)
            is_lacking = store.entries_of(index["caption_keys"]) < 0
            is_stored &= np.diff(starts_of(is_lacking)[index["caption_starts"]]) == 0
        records = np.flatnonzero(is_stored & ~is_stale)
        arrays = {"records": _narrowed(records), "entries": _narrowed(entries[records])}
        return PackedIndex(arrays, {"changed": int(is_stale.sum())})

    return cached_index(
        inner.storage,
        "feature-join-3",
        build,
        settings=[load_images, is_listed],
        revision=digest_of(*revisions),
        depends_on=[*keys, *(store.index for store in stores), *([captions] if captions else [])],
    )


def _revisions_to_check(records: RecordDataset, keys: PackedIndex, load_images: bool) -> Array:
    """Return the records' revisions. Remote files that are loaded are checked only then."""
    if load_images:
        return revisions_of(records, keys, remote=False)
    try:
        return revisions_of(records, keys, remote=True)
    except UnreachableError as error:
        say_unreachable(error)
        return np.full(len(records), UNKNOWN, np.uint64)


def say_unreachable(error: LitDataError) -> None:
    """Log that a run without images goes on, although it cannot look at the data."""
    logger.warning("The stored features are not checked against the data. %s", error)


def _captions_of(
    inner: RecordDataset, variants: Variants | None, pipeline: Pipeline
) -> PackedIndex | None:
    """Return the keys of the captions that each record may come with, if they can be told."""
    is_fixed = variants is not None and has_captions(variants.fields)
    if (
        isinstance(inner, ListedRecords)
        and "caption_keys" in inner.index
        and not pipeline.augmenting
    ):
        return inner.index
    records = variants.records if variants and is_fixed else inner
    return caption_index(records, pipeline) if has_live_fields(records) else None


def _narrowed(numbers: Array) -> Array:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def report_left_out(split: str, dataset: FeatureDataset) -> None:
    """Log how many samples the stores cannot serve, and fail if that is all of them."""
    folders, changed = " and ".join(s.folder for s in dataset.stores), dataset.left_out[CHANGED]
    lost = dataset.left_out[NOT_STORED] + changed
    not_finite = sum(store.index.meta.get("not_finite", 0) for store in dataset.stores)
    causes = f" {changed:,} have changed since they were encoded." if changed else ""
    if not_finite:
        dataset.notes["infinite or NaN features"] = f"{not_finite:,}, which were not stored"
        causes += f" The model gave infinite or NaN features for {not_finite:,}."
    if not len(dataset):
        raise LitDataError(
            f"None of the {lost:,} samples of the {split} data is in {folders} with its present "
            f"files, caption, size and bucket.{causes} Check that this is the data that was swept, "
            "and that it is split as it was; or run the sweep again."
        )
    if lost:
        message = f"Left out {lost:,} of {lost + len(dataset):,} {split} samples"
        advice = "Running the sweep again adds those that can be read."
        logger.warning(
            "%s", for_message(f"{message}, which are not in {folders}.{causes} {advice}")
        )
    sizes = {str(s.settings.min_sizes) for s in dataset.stores if not s.settings.per_caption}
    if lost and len(sizes) > 1:
        warn(
            f"{folders} were swept at different batch sizes, so the samples of rare buckets are "
            "left out. Sweep into new folders with one `batch_size` or `min_bucket_size`."
        )
