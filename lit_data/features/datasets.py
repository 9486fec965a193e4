"""The dataset that a run with stored features reads."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import NamedTuple, cast

import numpy as np
from typing_extensions import override

from lit_data.datasets.base import (
    AFTER_TRANSFORMS,
    BatchedDataset,
    Generators,
    LiveFields,
    Outcome,
    RecordDataset,
    Sample,
    Transform,
    has_captions,
)
from lit_data.datasets.exclusion import records_named
from lit_data.datasets.layout import BatchLayout
from lit_data.datasets.wrapper import DatasetWrapper
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.features.captions import (
    NEEDS_IMAGES,
    OnCaptions,
    Watching,
    columns_of,
    final_caption,
    first_sample,
    has_live_fields,
    live_part,
    require_caption,
    require_fixed_result,
)
from lit_data.features.files import Stamps, decode_fields
from lit_data.features.recipes import Pipeline
from lit_data.features.signatures import differing_fields
from lit_data.features.store import FeatureStore, StoredSample
from lit_data.features.variants import Variant, Variants, have_changed, sign
from lit_data.plans.base import Plan, Subset
from lit_data.plans.buckets import Groups
from lit_data.plans.identities import Identities
from lit_data.plans.seeding import hash_key, weighted_choice
from lit_data.storage.files import is_remote
from lit_data.storage.overlap import IN_FLIGHT
from lit_data.storage.packed import PackedIndex

STALE = "stale features"


class _Visit(NamedTuple):
    """What is drawn for one of the inner records, with the generator that is left."""

    record: int
    live: LiveFields | None
    variant: int
    coin: float
    caption: str | None
    seed: int
    rng: np.random.Generator


class _Found(NamedTuple):
    """A visit's rows, its sample as it was `made` for them, and that with the live caption."""

    visit: _Visit
    rows: Sequence[StoredSample]
    made: Sample
    sample: Sample


class FeatureDataset(BatchedDataset, DatasetWrapper):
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
        self.index_skips, self._lit_held_out = inner.index_skips, inner._lit_held_out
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

    @override
    def name_batch(self, records: list[int]) -> list[str]:
        return self.inner.name_batch(self.joined["records"].take(records).tolist())

    def describe_batch(self, records: list[int], rngs: Generators) -> Iterator[Outcome]:
        """Draw each record's variant and caption, and return them with their features."""
        visits = list(map(self._draw, self.joined["records"].take(records).tolist(), rngs))
        entries, variants = self.joined["entries"][records].T, [visit.variant for visit in visits]
        rows = [
            store.read_all(own, variants)
            for store, own in zip(self._of_samples, entries, strict=True)
        ]
        made: Iterable[Variant | BadSampleError | None] = repeat(None)
        if self.load_images and self.variants:
            made = self.variants.describe_batch([visit.record for visit in visits], variants, rngs)
        found = map(partial(or_error, self._find), visits, made, *rows)
        if self._of_captions:
            return self._with_captions_features(list(found))
        return (
            or_error(self._joined, each) if isinstance(each, _Found) else each for each in found
        )

    def _draw(self, record: int, rng: np.random.Generator) -> _Visit:
        live = self.inner.live_fields(record) if self._needs_live_fields else None
        if live and self._draws_captions and not live.captions:
            return _Visit(record, live, 0, 0.0, None, 0, rng)
        variant, coin = int(rng.integers(self._count)) if self._count > 1 else 0, rng.random()
        caption, seed = None, 0
        if live and self._draws_captions:
            caption = self._live_caption(live, rng.random())
            seed = int(rng.integers(2**63))
        if live and live.forbids_flip and self._has_flipped_all():
            variant -= variant % 2
        return _Visit(record, live, variant, coin, caption, seed, rng)

    def _live_caption(self, live: LiveFields, draw: float) -> str:
        caption = live.captions[weighted_choice(live.weights, draw)]
        if self.pipeline.caption_transform is None:
            return caption
        drawn = self.pipeline.caption_transform(caption, draw)
        if self._of_captions:
            require_fixed_result(self.pipeline, caption, drawn)
        return drawn

    def _find(
        self,
        visit: _Visit,
        variant: Variant | BadSampleError | None,
        *rows: StoredSample | BadSampleError,
    ) -> _Found:
        if self._draws_captions and visit.live and not visit.live.captions:
            self.inner.describe_record(visit.record, visit.rng)  # This says what is wrong with it.
        for each in (*rows, variant):
            if isinstance(each, BadSampleError):
                raise each
        found = cast("Sequence[StoredSample]", rows)
        sample = made = self._sample(visit, cast("Variant | None", variant), found)
        if visit.caption is not None and visit.caption != made.get("caption"):
            sample = {n: v for n, v in made.items() if n not in ("tokens", "token_mask")}
            sample["caption"] = visit.caption
        return _Found(visit, found, made, sample)

    def _with_captions_features(self, found: list[_Found | BadSampleError]) -> Iterator[Outcome]:
        finals = [
            or_error(self._final_caption, each) if isinstance(each, _Found) else each
            for each in found
        ]
        captions = [final for final in finals if isinstance(final, str)]
        rows = zip(*(store.read_captions(captions) for store in self._of_captions), strict=True)
        for each, final in zip(found, finals, strict=True):
            texts = next(rows) if isinstance(final, str) else [final]
            errors = [text for text in texts if isinstance(text, BadSampleError)]
            yield errors[0] if errors else or_error(self._joined, each, final, texts)

    def _joined(
        self, found: _Found, final: str | None = None, texts: Sequence[StoredSample] = ()
    ) -> Sample:
        """Add the features to a sample, and the steps that check it after the transforms."""
        visit, rows, made, sample = found
        sample = self._dropped(sample, visit.coin)
        steps = self._checks_of_captions(final, texts) if texts else []
        if self._on_captions.steps:  # The images' transforms see what they saw in the sweep.
            steps.insert(
                0, partial(self._with_live_fields, live_part(sample), visit.seed, visit.coin)
            )
            sample = made
        if self.transforms and rows:
            steps.insert(0, partial(self._require_signed, self._of_samples, rows))
        if steps:
            sample[AFTER_TRANSFORMS] = steps
        features: Sample = {}
        for each in (*rows, *texts):
            features |= each.features
        if taken := features.keys() & sample.keys():
            raise LitDataError(
                f"`{min(taken)}` is both a stored feature and a field of the batch. Switch off the "
                "option that adds the field, or store the feature under another name."
            )
        # Without an image, Lightning takes the batch size from the first of these.
        if not self.ragged:
            return features | sample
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

    @override
    def list_identities(self) -> Identities | None:
        known = self.inner.list_identities()
        return known.take(self.joined["records"]) if known and len(known) > len(self) else known

    @override
    def records_to_search(self, ids: Collection[str]) -> Iterable[int]:
        inner = list(records_named(self.inner, ids))
        return list(np.flatnonzero(np.isin(self.joined["records"], inner)).tolist())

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
        width = super().parallel_reads(record) if self.load_images else 1
        may_overlap = not self.load_images or self.inner.overlaps_reads
        return IN_FLIGHT if may_overlap and any(is_remote(s.folder) for s in self.stores) else width

    def _dropped(self, sample: Sample, coin: float) -> Sample:
        return self.pipeline.drop_caption(sample, coin) if self.pipeline.drop_caption else sample

    def _has_flipped_all(self) -> bool:
        """Tell whether some store has flipped its odd variants whatever their captions say."""
        is_blind = (not has_captions(store.settings.fields) for store in self._of_samples)
        return self.storage.rules.alternates_flips and any(is_blind)

    def _sample(
        self, visit: _Visit, variant: Variant | None, found: Sequence[StoredSample]
    ) -> Sample:
        """Return the sample that some rows are of, or raise `BadSampleError` if one is stale."""
        live = visit.live
        stamps: Stamps = found[0].row.stamps if found else {}
        if not self.load_images:
            sample = columns_of(live)
            for each in reversed(found):
                sample |= decode_fields(each.row.fields)
            for name in self._unstored:  # Smaller ones of the same name would not make a batch.
                sample.pop(name, None)
        elif variant:
            sample, stamps = variant
        else:
            sample = self.inner.describe_record(visit.record, visit.rng)
        for store, each in zip(self._of_samples, found, strict=True):
            if each.row.stamps is not stamps and have_changed(each.row.stamps, stamps):
                remedy = "its files have changed since they were encoded; run the sweep again"
                raise BadSampleError(store.folder, STALE, remedy)
        return sample

    def _final_caption(self, found: _Found) -> str:
        record, live, sample = found.visit.record, found.visit.live, found.sample
        if "caption" not in sample:
            raise LitDataError(f"{self._of_captions[0].folder} needs captions. This data has none.")
        # A caption from a store has been through the transforms.
        if not (live and (self.transforms or self._on_captions.steps)):
            return cast(str, sample["caption"])
        return final_caption(self.pipeline, self.inner.sample_id(record), sample["caption"], live)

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
            now = each.row.signature and sign(sample, store.settings.fields, self.pipeline)
            if now and (fields := differing_fields(each.row.signature, now)):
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
