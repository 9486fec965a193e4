"""Finding the records that a split's stores can all serve, and saying why others are not."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from lit_data.arrays import Array, narrowed, places_among
from lit_data.datasets.bad_samples import logger
from lit_data.datasets.base import RecordDataset, has_captions
from lit_data.errors import LitDataError, UnreachableError, for_message, warn
from lit_data.features.captions import DistinctCaptions, caption_index, has_live_fields
from lit_data.features.datasets import FeatureDataset, variants_for
from lit_data.features.listing import NOT_STORED, ListedRecords
from lit_data.features.matching import UNKNOWN, Purpose, keys_of, match, revisions_of
from lit_data.features.recipes import Pipeline
from lit_data.features.remaking import Remade, Remaker
from lit_data.features.store import FeatureStore
from lit_data.features.variants import SweptDataset, Variants, have_changed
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
    remakers = [
        Remaker(SweptDataset(inner, s.settings.variants, s.settings.fields, pipeline), s)
        for s in stores
        if not (s.settings.per_caption or isinstance(inner, ListedRecords))
    ]
    joined = _join(inner, stores, remakers, pipeline, load_images)
    needs_images = any(store.index.meta.get("needs_images") for store in stores)
    for column, remaker in enumerate(remakers if has_images else ()):
        remade = _check_some(remaker, joined["records"], joined["entries"][:, column], load_images)
        needs_images |= any(each.sample.needs_images for each in remade)
    for store in stores:
        if store.settings.per_caption and store.settings.fields != ["caption"]:
            _check_tokens(inner, store, pipeline)
    dataset = FeatureDataset(inner, stores, joined, load_images, pipeline)
    if needs_images and not load_images and dataset.passes_over(pipeline.on_captions):
        raise LitDataError(
            "A transform changes captions or `meta`, but fails without images. Let each transform "
            'work on those fields alone, as with `if "image" in sample`; or load the images.'
        )
    changed = joined.meta["changed"]
    for reason, count in (NOT_STORED, len(inner) - len(dataset) - changed), (CHANGED, changed):
        dataset.left_out[reason] = dataset.left_out.get(reason, 0) + count
    return dataset


def _check_some(remaker: Remaker, records: Array, entries: Array, is_loaded: bool) -> list[Remade]:
    """Make a few samples again, and also fail if all of them are of other files."""
    is_current = np.ones((len(records), remaker.swept.variants.per_record), bool)
    remade = remaker.require_same(
        records, entries.astype(np.int64), is_current, is_loaded=is_loaded
    )
    if remade and all(have_changed(each.row.stamps, each.sample.stamps) for each in remade):
        raise LitDataError(
            f"The features in {remaker.store.folder} are of other samples: all that were tried "
            "have changed. Check that this is the data that was swept, or run the sweep again."
        )
    return remade


def _check_tokens(inner: RecordDataset, store: FeatureStore, pipeline: Pipeline) -> None:
    """Check a store of captions by its result, as their keys do not cover their tokens."""
    if not isinstance(inner, ListedRecords) and has_live_fields(inner):
        swept = SweptDataset(inner, 0, store.settings.fields, pipeline)
        entries = store.entries_of(cast(DistinctCaptions, swept.variants.records).keys)
        records = np.flatnonzero(entries >= 0)
        _check_some(Remaker(swept, store), records, entries[records], is_loaded=True)


def _join(
    inner: RecordDataset,
    stores: Sequence[FeatureStore],
    remakers: Sequence[Remaker],
    pipeline: Pipeline,
    load_images: bool,
) -> PackedIndex:
    """Return the usable `records`, their `entries` in each store of samples, and the `changed`."""
    of_samples = [store for store in stores if not store.settings.per_caption]
    is_listed, variants = isinstance(inner, ListedRecords), variants_for(inner, stores)
    sweeps = [remaker.swept for remaker in remakers]
    keys = [keys_of(each.variants.records, each.fields, each.may_mix) for each in sweeps]
    purpose: Purpose = "with images" if load_images else "without images"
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
                entries[:, n], _, stale = match(remakers[n], keys[n]["keys"], revisions[n], purpose)
                is_stale |= stale.any(axis=1)
            is_stored &= entries[:, n] >= 0
        for store in (each for each in stores if each.settings.per_caption and captions):
            index = cast(PackedIndex, captions)
            is_lacking = store.entries_of(index["caption_keys"]) < 0
            is_stored &= np.diff(starts_of(is_lacking)[index["caption_starts"]]) == 0
        records = np.flatnonzero(is_stored & ~is_stale)
        arrays = {"records": narrowed(records), "entries": narrowed(entries[records])}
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
    listed = inner.index if isinstance(inner, ListedRecords) else None
    if listed is not None and "caption_keys" in listed and not pipeline.changes_captions:
        return listed
    records = variants.records if variants and is_fixed else inner
    return caption_index(records, pipeline) if has_live_fields(records) else None


def report_left_out(split: str, dataset: FeatureDataset) -> None:
    """Log how many samples the stores cannot serve, and fail if that is all of them."""
    folders, changed = " and ".join(s.folder for s in dataset.stores), dataset.left_out[CHANGED]
    lost = dataset.left_out[NOT_STORED] + changed
    not_finite = sum(store.index.meta.get("not_finite", 0) for store in dataset.stores)
    causes = f" {changed:,} have changed since they were encoded." if changed else ""
    if not_finite:
        dataset.notes["infinite or NaN features"] = f"{not_finite:,}, which were not stored"
        causes += f" The model gave infinite or NaN features for {not_finite:,}."
    if not len(dataset) and not_finite >= lost:
        raise LitDataError(
            f"{folders} has no {split} samples.{causes} Check it and its `precision`."
        )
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
