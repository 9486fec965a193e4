"""Captions apart from their images: their transforms, their keys, and a sweep of each one once."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.datasets.base import (
    AFTER_TRANSFORMS,
    CAPTION_FIELDS,
    Fields,
    LiveFields,
    RecordDataset,
    Sample,
    Transform,
)
from lit_data.datasets.exclusion import records_named
from lit_data.datasets.layout import BatchLayout
from lit_data.datasets.user_transforms import TransformChain
from lit_data.datasets.wrapper import DatasetWrapper
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.features.recipes import Pipeline
from lit_data.features.signatures import stamp_of_value
from lit_data.loading.collation import as_tensors
from lit_data.plans.buckets import Groups
from lit_data.plans.seeding import evaluation_generator, keyed_generator, seeded_global_generators
from lit_data.progress import progress_bar
from lit_data.storage.changes import stamps_of_texts
from lit_data.storage.indexes import cached_index
from lit_data.storage.packed import PackedIndex, starts_of

LIVE_FIELDS = (*sorted(CAPTION_FIELDS), "caption_dropped", "meta", "label")

NEEDS_IMAGES = "\0needs images"
"""Marks a sample whose live fields were changed by a transform that fails without its images."""

_NAMES = ("sample_id", "source")
_NO_IMAGES = BatchLayout({})


def has_live_fields(records: RecordDataset) -> bool:
    """Tell whether a dataset can give its captions without reading an image."""
    return bool(len(records)) and records.live_fields(0) is not None


def is_per_caption(records: RecordDataset, fields: Fields) -> bool:
    """Tell whether a sweep of some fields can visit each caption once, and no image."""
    return fields is not None and CAPTION_FIELDS.issuperset(fields) and has_live_fields(records)


@dataclass(frozen=True)
class OnCaptions:
    """Runs the user's transforms on a sample's `LIVE_FIELDS`. It passes over any that fails."""

    steps: Sequence[Transform]

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Return what the transforms make of those fields."""
        live = live_part(sample)
        for step in self.steps:
            live = _without_images(step, live, rng) or live
        return live

    def seeded(self, sample: Sample, seed: int = 0) -> Sample:
        """Do the same with generators of its own, and tensors in place of arrays."""
        with seeded_global_generators(seed):
            return self(as_tensors(_NO_IMAGES, live_part(sample)), keyed_generator(seed))

    def passes_over(self, sample: Sample) -> bool:
        """Tell whether any transform wants more than a sample's live fields."""
        with seeded_global_generators(0):
            live, rng = as_tensors(_NO_IMAGES, live_part(sample)), keyed_generator()
            return not all(or_error(_without_images, step, live, rng) for step in self.steps)


@dataclass(frozen=True)
class Watching:
    """Runs the user's transforms on a whole sample, and marks it if it `NEEDS_IMAGES`."""

    steps: Sequence[Transform]

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Transform a sample."""
        marks = {}
        for step in self.steps:
            before = deepcopy(live_part(sample))  # A step may change them in place.
            sample = _apply(step, sample, rng)
            # A `label` that a step adds is its own field, like any other that it adds.
            after = {n: v for n, v in live_part(sample).items() if n != "label" or n in before}
            has_changed = stamp_of_value(before) != stamp_of_value(after)
            if has_changed and OnCaptions([step]).passes_over(before):
                marks[NEEDS_IMAGES] = True
        return sample | marks


def live_part(sample: Sample) -> Sample:
    """Return a sample's live fields, its id and its source, in a fixed order."""
    return {name: sample[name] for name in (*_NAMES, *LIVE_FIELDS) if name in sample}


def _apply(step: Transform, sample: Sample, rng: np.random.Generator) -> Sample:
    return TransformChain([step], [name for name in _NAMES if name in sample])(sample, rng)


def _without_images(step: Transform, live: Sample, rng: np.random.Generator) -> Sample | None:
    try:
        return _apply(step, dict(live), rng)
    except BadSampleError:
        raise
    except Exception:  # It is the user's code, and may ask for an image in any way.
        return None


def columns_of(live: LiveFields | None) -> Sample:
    """Return a record's kept columns and its label, as far as it has them."""
    fields: Sample = {"meta": live.meta} if live and live.meta else {}
    return fields | {"label": live.label} if live and live.label is not None else fields


def live_sample(pipeline: Pipeline, sample_id: str, caption: str, live: LiveFields) -> Sample:
    """Return a sample that has a caption, its kept columns and its label, and no image."""
    sample: Sample = {"sample_id": sample_id, "caption": caption, "caption_dropped": False}
    return sample | pipeline.added_fields | columns_of(live)


def first_sample(records: RecordDataset, record: int, pipeline: Pipeline) -> Sample:
    """Return a record's first caption as a `live_sample` with tokens, to try transforms on."""
    live = cast(LiveFields, records.live_fields(record))
    sample = live_sample(pipeline, records.sample_id(record), "".join(live.captions[:1]), live)
    return pipeline.drop_caption(sample, 1.0) if pipeline.drop_caption else sample


def final_caption(pipeline: Pipeline, sample_id: str, caption: str, live: LiveFields) -> str:
    """Return what the user's transforms make of a caption."""
    if not pipeline.on_captions:
        return caption
    sample = live_sample(pipeline, sample_id, caption, live)
    return str(OnCaptions(pipeline.on_captions)(sample, evaluation_generator(""))["caption"])


def require_fixed_result(pipeline: Pipeline, caption: str, drawn: str) -> None:
    """Fail if a `caption_transform` has `drawn` another text than the one that is stored."""
    if drawn != (fixed := pipeline.rewritten(caption)):
        raise LitDataError(
            f"`caption_transform` made {drawn[:60]!r} of a caption, and then {fixed[:60]!r}. "
            "Features for each caption need it to make the same of it always. Otherwise encode the "
            "captions in training, or sweep whole samples, with `variants`."
        )


def require_caption(expected: str, sample: Sample) -> Sample:
    """Fail if the transforms have not given a sample the `final_caption` that was looked up."""
    if sample.get("caption", expected) != expected and not sample.get("caption_dropped"):
        raise LitDataError(
            f"A transform made {sample['caption'][:60]!r} of the caption of {sample['sample_id']}, "
            f"and {expected[:60]!r} without its image. Features for each caption need a transform "
            "that always makes the same of it. Otherwise sweep whole samples, with `variants`."
        )
    return sample


def caption_index(records: RecordDataset, pipeline: Pipeline) -> PackedIndex:
    """Return the `caption_keys` of all records' final captions, and their `caption_starts`."""

    def build() -> PackedIndex:
        keys, counts = [np.empty(0, np.uint64)], []
        for record in progress_bar("Matching captions", "samples", range(len(records))):
            live = cast(LiveFields, records.live_fields(record))
            texts = live.captions
            if pipeline.changes_captions:
                final = partial(final_caption, pipeline, records.sample_id(record), live=live)
                try:
                    texts = list(map(final, map(pipeline.rewritten, texts)))
                except BadSampleError:  # Loading rejects it again, and counts it.
                    texts = []
            keys.append(stamps_of_texts(texts))
            counts.append(len(texts))
        return PackedIndex(
            {"caption_keys": np.concatenate(keys), "caption_starts": starts_of(counts)}
        )

    sources = [] if pipeline.changes_captions else records.identity_indexes()  # Code has no key.
    return cached_index(
        records.storage,
        "caption-keys-1",
        build,
        settings=records.caption_settings(),
        depends_on=sources,
    )


class DistinctCaptions(DatasetWrapper):
    """A record for each caption of a dataset. It has the id of the first sample with that caption.

    Attributes:
        keys: The captions' keys.
    """

    def __init__(self, inner: RecordDataset, fields: Fields, pipeline: Pipeline) -> None:
        super().__init__(inner.storage, {"": inner})
        self.inner, self.pipeline, self.index_skips = inner, pipeline, inner.index_skips
        self._has_tokens = set(fields or ()) != {"caption"}
        self._all = caption_index(inner, pipeline)
        self._firsts = np.sort(np.unique(self._all["caption_keys"], return_index=True)[1])
        self.keys: Array = self._all["caption_keys"][self._firsts]

    def __len__(self) -> int:
        return len(self._firsts)

    @override
    def locate(self, record: int) -> tuple[RecordDataset, int]:
        place = self._all["caption_starts"].searchsorted(self._firsts[record], "right")
        return self.inner, int(place) - 1

    @override
    def groups(self) -> Groups:
        return {"all": range(len(self))}

    def records_to_search(self, ids: Collection[str]) -> Iterable[int]:
        """Return the captions that only samples with those ids have."""
        is_other = np.ones(len(self.inner), bool)
        is_other[list(records_named(self.inner, ids))] = False
        needed = self._all["caption_keys"][is_other.repeat(np.diff(self._all["caption_starts"]))]
        return list(np.flatnonzero(~np.isin(self.keys, needed)).tolist())

    @override
    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        own, pipeline = self.locate(record)[1], self.pipeline
        live = cast(LiveFields, self.inner.live_fields(own))
        written = live.captions[self._firsts[record] - self._all["caption_starts"][own]]
        name, text = self.sample_id(record), written
        if pipeline.caption_transform:
            text = pipeline.caption_transform(written, rng.random())
            require_fixed_result(pipeline, written, text)
        sample = live_sample(pipeline, name, text, live)
        final = final_caption(pipeline, name, text, live)
        if self._has_tokens and final != text:
            raise LitDataError(
                "A transform changes captions, whose `tokens` are made before it runs. Sweep "
                '`fields=["caption"]`, and let the model tokenise them.'
            )
        sample[AFTER_TRANSFORMS] = [partial(require_caption, final)]
        return pipeline.drop_caption(sample, 1.0) if pipeline.drop_caption else sample

    @override
    def stamped_files(self, record: int) -> Mapping[str, str]:
        return {}

    @override
    def parallel_reads(self, record: int) -> int:
        return 1
