"""The dataset that a run with stored features reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from typing_extensions import override

from lit_data.datasets.base import (
    AFTER_TRANSFORMS,
    LiveFields,
    RecordDataset,
    Sample,
    Transform,
    has_captions,
)
from lit_data.datasets.layout import BatchLayout
from lit_data.datasets.wrapper import DatasetWrapper
from lit_data.errors import BadSampleError, LitDataError
from lit_data.features.captions import (
    NEEDS_IMAGES,
    OnCaptions,
    Watching,
    final_caption,
    first_sample,
    has_live_fields,
    live_part,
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
        transforms: Those that the loader runs.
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
        self._needs_live_fields = is_live and given != [None] * len(stores)
        self._has_tokens = any(s.settings.fields != ["caption"] for s in self._of_captions)
        steps = pipeline.of_variants(self._count) if self.variants else pipeline.augmenting
        # Live captions go through the transforms by themselves, unless their images are live too.
        is_apart = self._draws_captions and (self.variants or not load_images)
        self._on_captions = OnCaptions(pipeline.on_captions if is_apart else [])
        self.transforms: list[Transform] = list(steps) if load_images else []
        if self.transforms and self._on_captions.steps:
            self.transforms = [Watching(steps)]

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

    def passes_over(self, steps: Sequence[Transform]) -> bool:
        """Tell whether any of some transforms cannot be applied to the live captions."""
        if not (steps and self._draws_captions and len(self)):
            return False
        sample = first_sample(self.inner, self.locate(0)[1], self.pipeline)
        return OnCaptions(steps).passes_over(sample)

    def skips_transform(self) -> bool:
        """Tell whether a `train_transform` goes unused, as the images were not augmented."""
        always, steps = self.pipeline.transforms, self.pipeline.augmenting
        if self.variants is None or self._count or len(steps) == len(always):
            return False
        return not self._draws_captions or self.passes_over([s for s in steps if s not in always])

    def layout_from(self, layout: BatchLayout) -> BatchLayout:
        """Add the features to the layout of the inner samples."""
        return replace(layout, ragged=(*layout.ragged, *self.ragged))

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Draw a variant and a caption, and return them with their features."""
        own = int(self.joined["records"][record])
        live = self.inner.live_fields(own) if self._needs_live_fields else None
        variant, coin = int(rng.integers(max(1, self._count))), rng.random()
        caption, seed = None, 0
        if live and self._draws_captions:
            if not live.captions:
                return self.inner.describe_record(own, rng)  # This says what is wrong with it.
            caption = live.captions[weighted_choice(live.weights, rng.random())]
            seed = int(rng.integers(2**63))
        if live and live.forbids_flip and self._has_flipped_all():
            variant -= variant % 2
        entries = zip(self._of_samples, self.joined["entries"][record].tolist(), strict=True)
        found = [store.read(entry, variant) for store, entry in entries]
        sample = made = self._sample(own, variant, found, live, rng)
        if caption not in (None, made.get("caption")):
            sample = {n: v for n, v in made.items() if n not in ("tokens", "token_mask")}
            sample["caption"] = caption
        final = self._final_caption(own, sample, live) if self._of_captions else None
        texts = [store.read_caption(cast(str, final)) for store in self._of_captions]
        sample = self._dropped(sample, coin)

        steps = self._checks_of_captions(final, texts)
        if self._on_captions.steps:  # The images' transforms see what they saw in the sweep.
            steps.insert(0, partial(self._with_live_fields, live_part(sample), seed, coin))
            sample = made
        if self.transforms and found:
            steps.insert(0, partial(self._require_signed, self._of_samples, found))
        if steps:
            sample[AFTER_TRANSFORMS] = steps
        features = {name: value for each in found + texts for name, value in each.features.items()}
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

    def _dropped(self, sample: Sample, coin: float) -> Sample:
        return self.pipeline.drop_caption(sample, coin) if self.pipeline.drop_caption else sample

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
        if not (live and (self.transforms or self._on_captions.steps)):
            return cast(str, sample["caption"])
        return final_caption(
            self.pipeline, self.inner.sample_id(record), sample["caption"], live.meta
        )

    def _checks_of_captions(
        self, final: str | None, found: Sequence[StoredSample]
    ) -> list[Callable[[Sample], Sample]]:
        """Return what confirms that a sample ends up with the caption and tokens that it should."""
        checks: list[Callable[[Sample], Sample]] = []
        if final is not None and self.pipeline.on_captions:
            checks.append(partial(require_caption, final))
        if self._has_tokens:
            checks.append(partial(self._require_signed, self._of_captions, found))
        return checks

    def _with_live_fields(self, live: Sample, seed: int, coin: float, sample: Sample) -> Sample:
        """Put in the live fields, unless the transforms can change those only beside the images."""
        live = self._on_captions.seeded(live_part(sample) | live, seed)
        if sample.pop(NEEDS_IMAGES, False):
            return live | self._dropped(sample, coin)
        return sample | live

    def _require_signed(
        self, stores: Sequence[FeatureStore], found: Sequence[StoredSample], sample: Sample
    ) -> Sample:
        """Refuse a sample that has come out otherwise than the one that was encoded."""
        if sample.get("caption_dropped"):  # A transform may draw otherwise for an empty caption.
            return sample
        for store, each in zip(stores, found, strict=True):
            now = each.signature and sign(sample, store.settings.fields, self.pipeline)
            if now and (fields := differing_fields(each.signature, now)):
                remedy = "sweep again, and if that encodes nothing, into a new folder"
                raise BadSampleError(store.folder, STALE, f"`{fields[0]}` has changed; {remedy}")
        return sample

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
