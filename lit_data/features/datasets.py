"""The dataset that a run with stored features reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from torch import Tensor
from typing_extensions import override

from lit_data.datasets.base import (
    AFTER_TRANSFORMS,
    LiveFields,
    RecordDataset,
    Sample,
    has_captions,
)
from lit_data.datasets.layout import BatchLayout
from lit_data.datasets.wrapper import DatasetWrapper
from lit_data.errors import BadSampleError, LitDataError
from lit_data.features.captions import (
    OnCaptions,
    final_caption,
    first_sample,
    has_live_fields,
    require_caption,
)
from lit_data.features.files import Stamps, decode_fields
from lit_data.features.recipes import Pipeline
from lit_data.features.signatures import differing_fields
from lit_data.features.store import FeatureStore, StoredSample
from lit_data.features.variants import Variants, have_changed, sign
from lit_data.plans.base import Plan, Subset
from lit_data.plans.buckets import Groups
from lit_data.plans.seeding import hash_key, weighted_choice
from lit_data.storage.overlap import IN_FLIGHT
from lit_data.storage.packed import PackedIndex

STALE = "stale features"


class FeatureDataset(DatasetWrapper):
    """The inner records that some stores all have. A visit draws one of a record's variants.

    What no store rests on stays live: it is read from the data, and drawn anew at each visit.

    Args:
        inner: A split's records.
        stores: They have different features. Those of samples have the same variants.
        joined: The `records` to use, and their `entries` in each store of samples.
        load_images: Make each sample again. Otherwise its fields come from the stores.
        pipeline: What else the DataModule does to them.

    Attributes:
        variants: What makes the samples, unless all stores are of captions.
        transforms: Those that the loader runs. Live captions also go through the others.
    """

    def __init__(
        self,
        inner: RecordDataset,
        stores: Sequence[FeatureStore],
        joined: PackedIndex,
        load_images: bool,
        pipeline: Pipeline,
    ) -> None:
        self.stores, self.joined = stores, joined
        self.load_images, self.pipeline = load_images, pipeline
        self._of_captions = [store for store in stores if store.settings.per_caption]
        self._of_samples = [store for store in stores if not store.settings.per_caption]
        self.inner, self.variants = inner.without_caption_dropout(), variants_for(inner, stores)
        super().__init__(inner.storage, {"": self.inner})
        self.index_skips = inner.index_skips
        self._count = self.variants.count if self.variants else 0
        given = [store.settings.fields for store in self._of_samples]
        is_live = has_live_fields(inner)
        self._draws_captions = is_live and not any(map(has_captions, given))
        self._needs_live_fields = is_live and (None not in given or bool(self._of_captions))
        is_plain = self.variants is not None and not self._count
        for_images = pipeline.transforms if is_plain else pipeline.augmenting
        self.transforms = list(for_images) if load_images else []
        others = [step for step in pipeline.augmenting if step not in self.transforms]
        self._on_captions = OnCaptions(others) if self._draws_captions and others else None

        features = {name: kind for store in stores for name, kind in store.features.items()}
        self.ragged = [name for name, kind in features.items() if kind["ragged"]]
        self._unstored = [n for store in stores for n in store.index.meta.get("too_large", ())]
        draws = f"{self._count} variants" if self._count else "not augmented"
        kind = draws if self.variants else "by caption"
        self.notes["features"] = f"{', '.join(features)}; {kind}"

    def __len__(self) -> int:
        return len(self.joined["records"])

    @override
    def locate(self, record: int) -> tuple[RecordDataset, int]:
        return self.inner, int(self.joined["records"][record])

    def require_live_captions(self) -> None:
        """Fail if a transform cannot do to the captions what it would beside their images."""
        if self._on_captions:
            self._on_captions.require_all_changes(
                self._first_live_sample(), self.pipeline.layout.pixels
            )

    def skips_transform(self) -> bool:
        """Tell whether a `train_transform` goes unused, as the images were not augmented."""
        if self.variants is None or self._count:
            return False
        steps = [step for step in self.pipeline.augmenting if step not in self.pipeline.transforms]
        if steps and self._draws_captions:
            return bool(OnCaptions(steps).skipped(self._first_live_sample()))
        return bool(steps)

    def layout_from(self, layout: BatchLayout) -> BatchLayout:
        """Add the features to the layout of the inner samples."""
        return replace(layout, ragged=(*layout.ragged, *self.ragged))

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Draw a variant and a caption, and return them with their features."""
        own = int(self.joined["records"][record])
        live = self.inner.live_fields(own) if self._needs_live_fields else None
        variant, coin = int(rng.integers(max(1, self._count))), rng.random()
        caption, steps = None, list[Callable[[Sample], Sample]]()
        if live and self._draws_captions:
            if not live.captions:
                return self.inner.describe_record(own, rng)  # This says what is wrong with it.
            caption = live.captions[weighted_choice(live.weights, rng.random())]
            if self._on_captions:
                steps.append(partial(self._on_captions.seeded, int(rng.integers(2**63))))
        if live and live.forbids_flip and self._has_flipped_all():
            variant -= variant % 2
        entries = zip(self._of_samples, self.joined["entries"][record].tolist(), strict=True)
        found = [store.read(entry, variant) for store, entry in entries]
        sample = self._sample(own, variant, found, live, rng)
        if caption not in (None, sample.get("caption")):
            sample = {n: v for n, v in sample.items() if n not in ("tokens", "token_mask")}
            sample["caption"] = caption

        features = {name: value for each in found for name, value in each.features.items()}
        final = None
        if self._of_captions:
            final = self._final_caption(own, sample, live)
            features |= self._features_of_caption(final)
        sample = self.pipeline.drop_caption(sample, coin) if self.pipeline.drop_caption else sample
        if self.transforms or steps:
            sample[AFTER_TRANSFORMS] = [*steps, partial(self._checked, found, final)]
        if taken := features.keys() & sample.keys():
            raise LitDataError(
                f"`{min(taken)}` is both a stored feature and a field of the batch. Switch off the "
                "option that adds the field, or store the feature under another name."
            )
        # Without an image, Lightning takes the batch size from the first of these.
        stacked = {name: value for name, value in features.items() if name not in self.ragged}
        return stacked | sample | features

    @override
    def load(self, record: int, rng: np.random.Generator) -> Sample:
        return {n: value for n, value in super().load(record, rng).items() if n != AFTER_TRANSFORMS}

    def groups(self) -> Groups:
        """Return what is left of the inner groups."""
        groups = self.inner.groups()
        if subset := self._subset():
            groups = {name: subset.of(records) for name, records in groups.items()}
        return {name: records for name, records in groups.items() if len(records)}

    @override
    def group_batch_sizes(self, batch_size: int) -> dict[str, int]:
        return self.inner.group_batch_sizes(batch_size)

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return the inner plan, less the records that are not stored."""
        plan, subset = self.inner.plan(batch_size, seed), self._subset()
        return plan.restricted(subset) if subset else plan

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Pass the window on, if its images are needed."""
        if self.load_images:
            (self.variants.records if self.variants else self.inner).fetch_ahead(shards)

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return the inner jobs, if the images are needed."""
        return self.inner.indexing_jobs() if self.load_images else ()

    def fingerprint(self) -> str:
        """Return a string that changes with the records and with the number of variants."""
        return f"{hash_key(super().fingerprint(), self._count):016x}"

    @property
    @override
    def has_views(self) -> bool:
        return self.load_images and self.inner.has_views

    @override
    def parallel_reads(self, record: int) -> int:
        return super().parallel_reads(record) if self.load_images else IN_FLIGHT

    def _first_live_sample(self) -> Sample:
        return first_sample(self.inner, self.locate(0)[1], self.pipeline)

    def _has_flipped_all(self) -> bool:
        """Tell whether some store has flipped its odd variants whatever their captions say."""
        is_blind = (not has_captions(store.settings.fields) for store in self._of_samples)
        return self.storage.rules.alternates_flips and any(is_blind)

    def _sample(
        self,
        record: int,
        variant: int,
        found: Sequence[StoredSample],
        live: LiveFields | None,
        rng: np.random.Generator,
    ) -> Sample:
        """Return the sample that some rows are of, or raise `BadSampleError` if one is stale."""
        stamps: Stamps = found[0].stamps if found else {}
        if not self.load_images:
            sample: Sample = {"meta": live.meta} if live and live.meta else {}
            for each in reversed(found):
                sample |= decode_fields(each.fields)
            for name in self._unstored:  # Smaller ones of the same name would not make a batch.
                sample.pop(name, None)
        elif self.variants:
            sample, stamps = self.variants.describe(record, variant, rng)
        else:
            sample = self.inner.describe_record(record, rng)
        for store, each in zip(self._of_samples, found, strict=True):
            if each.stamps is not stamps and have_changed(each.stamps, stamps):
                remedy = "its files have changed since they were encoded; run the sweep again"
                raise BadSampleError(store.folder, STALE, remedy)
        return sample

    def _final_caption(self, record: int, sample: Sample, live: LiveFields | None) -> str:
        if "caption" not in sample:
            raise LitDataError(f"{self._of_captions[0].folder} needs captions. This data has none.")
        # A caption from a store has been through the transforms.
        if not (live and (self.transforms or self._on_captions)):
            return cast(str, sample["caption"])
        return final_caption(
            self.pipeline, self.inner.sample_id(record), sample["caption"], live.meta
        )

    def _features_of_caption(self, caption: str) -> dict[str, Tensor]:
        found = (store.read_caption(caption).features for store in self._of_captions)
        return {name: value for features in found for name, value in features.items()}

    def _checked(
        self, found: Sequence[StoredSample], caption: str | None, sample: Sample
    ) -> Sample:
        """Refuse a sample that the transforms have made otherwise than its features expect."""
        if sample.get("caption_dropped"):  # A transform may draw otherwise for an empty caption.
            return sample
        for store, each in zip(self._of_samples, found, strict=True):
            if each.signature and self.transforms:
                now = sign(sample, store.settings.fields, self.pipeline)
                if fields := differing_fields(each.signature, now):
                    remedy = f"the transforms give another `{fields[0]}`; sweep into a new folder"
                    raise BadSampleError(store.folder, STALE, remedy)
        return sample if caption is None else require_caption(caption, sample)

    def _subset(self) -> Subset | None:
        if len(self) == len(self.inner):
            return None
        kept = np.zeros(len(self.inner), bool)
        kept[self.joined["records"]] = True
        return Subset(kept)


def variants_for(records: RecordDataset, stores: Sequence[FeatureStore]) -> Variants | None:
    """Return what makes the samples of some stores, or None if all are of captions."""
    settings = [store.settings for store in stores if not store.settings.per_caption]
    if not settings:
        return None
    widest = max(settings, key=lambda each: has_captions(each.fields))
    return Variants(records, widest.variants, widest.fields)
