"""Making the very sample that a store's row is of, in a sweep and in training alike.

Such a sample is a *variant*: a draw that its id and a number decide. It comes with the stamps of
what it was made of.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from typing_extensions import override

from lit_data.datasets.base import (
    AFTER_TRANSFORMS,
    CAPTION_FIELDS,
    BatchedDataset,
    Fields,
    Generators,
    Outcome,
    RecordDataset,
    Sample,
    Transform,
    has_captions,
)
from lit_data.datasets.exclusion import records_named
from lit_data.datasets.mixins import PairedTransformMixin
from lit_data.datasets.wrapper import DatasetWrapper
from lit_data.errors import BadSampleError, LitDataError, NoDataError, or_error
from lit_data.features.captions import (
    NEEDS_IMAGES,
    DistinctCaptions,
    OnCaptions,
    Watching,
    has_live_fields,
    is_per_caption,
)
from lit_data.features.files import Stamps, encode_fields
from lit_data.features.recipes import DEGRADED_FIELDS, Pipeline
from lit_data.features.signatures import flattened, masked, signature_of, stamp_of_value
from lit_data.plans.buckets import Groups
from lit_data.plans.seeding import evaluation_generator, hash_key, keyed_generator
from lit_data.storage.stamps import stamp_of, taking_stamps
from lit_data.views.pixel_work import Deferred, MaskDistances, Views, finished

SWEPT_FIELD = "\0swept"
"""Holds a sample's `SweptSample`."""

LARGEST_UNASKED = 1024
"""The most values that a field may have, to be stored only because a transform has added it."""

Variant = tuple[Sample, Stamps]

_INDIRECT = "?"  # Before a role, it says that only a transform can have carried it into the fields.


def is_needed(role: str, fields: Fields) -> bool:
    """Tell whether some fields may rest on the file or the value that has a role."""
    return fields is None or any(name.startswith(re.split("[ .]", role)[0]) for name in fields)


def have_changed(stored: Stamps, present: Stamps) -> bool:
    """Compare the stamps of the roles that two samples both have, but for the indirect ones."""
    return any(present.get(n, s) != s and not n.startswith(_INDIRECT) for n, s in stored.items())


def may_have_changed(stored: Stamps, present: Stamps) -> bool:
    """Also compare what the given fields rest on only if a transform makes them."""
    plain = ({n.removeprefix(_INDIRECT): s for n, s in each.items()} for each in (stored, present))
    return have_changed(*plain)


def value_stamps(records: RecordDataset, record: int, *, with_captions: bool) -> Stamps:
    """Stamp a record's `stamped_values`, and perhaps its live captions."""
    values = dict(records.stamped_values(record))
    if with_captions and (live := records.live_fields(record)):
        values["caption"] = live.captions, live.weights
    return {role: stamp_of_value(value) for role, value in values.items()}


class Variants:
    """Makes the variants of some records.

    Args:
        records: A split's records.
        count: How many augmented draws each has, or 0 for one that is not augmented.
        fields: What the model is given. Without captions, what they say prevents no flip.

    Attributes:
        records: Those records, as the variants are made from them.
        per_record: How many different samples a record gives, which is at least one.
    """

    def __init__(self, records: RecordDataset, count: int, fields: Fields) -> None:
        self.records = (
            records.without_caption_dropout() if count else records.without_augmentation()
        )
        self.count, self.per_record, self.fields = count, max(1, count), fields
        self._makers = [self.records] * 2
        rules = records.storage.rules
        if count and rules.alternates_flips and isinstance(records, PairedTransformMixin):
            heeds_texts = has_captions(fields) or not has_live_fields(records)
            storage = replace(
                records.storage, rules=rules._replace(keeps_left_and_right=heeds_texts)
            )
            self._makers = [copy.copy(self.records) for _ in range(2)]
            for flips, maker in zip((False, True), self._makers, strict=True):
                vars(maker).update(_lit_flips=flips, storage=storage)

    def describe_batch(
        self, records: list[int], variants: list[int], rngs: Generators
    ) -> Iterator[Variant | BadSampleError]:
        """Describe some variants, and stamp what each reads.

        Each of `rngs` is left as its variant's generator. The user's transforms go on to draw from
        it, and so do what they did in the sweep.
        """
        for name, variant, rng in zip(
            self.records.name_batch(records), variants, rngs, strict=True
        ):
            own = keyed_generator("variant", name, variant) if self.count else None
            rng.bit_generator.state = (own or evaluation_generator(name)).bit_generator.state
        made = {}
        for parity in {variant % 2 for variant in variants}:
            slots = [slot for slot, variant in enumerate(variants) if variant % 2 == parity]
            batch = [records[slot] for slot in slots], [rngs[slot] for slot in slots]
            made[parity] = iter(self._makers[parity].describe_batch(*batch))
        for record, variant in zip(records, variants, strict=True):
            with taking_stamps() as read:
                sample = next(made[variant % 2])
            if isinstance(sample, BadSampleError):
                yield sample
            else:
                yield or_error(self._stamped, record, variant, sample, read)

    def _stamped(self, record: int, variant: int, sample: Sample, read: Stamps) -> Variant:
        if (files := self.records.stamped_files(record)) is None:
            stamps = {name: stamp_of_value(value) for name, value in flattened(sample)}
        else:
            found = {role: read.get(role, read.get(path)) for role, path in files.items()}
            stamps = {role: stamp for role, stamp in found.items() if stamp is not None}
            stamps |= value_stamps(self.records, record, with_captions=False)
        return sample | {"variant": variant} if self.count else sample, stamps

    def stamps_now(self, record: int, roles: Collection[str], *, needs_files: bool) -> list[Stamps]:
        """Read what has some roles in a record, and return each variant's stamps.

        A file that cannot be read has changed only if the run `needs_files`.
        """
        roles, variants = {role.removeprefix(_INDIRECT) for role in roles}, range(self.per_record)
        if (files := self.records.stamped_files(record)) is None:
            rngs = [keyed_generator() for _ in variants]
            made = self.describe_batch([record] * len(variants), list(variants), rngs)
            return [now[1] if isinstance(now, tuple) else dict.fromkeys(roles, 0) for now in made]
        stamps = value_stamps(self.records, record, with_captions="caption" in roles)
        for role in files.keys() & roles:
            try:
                stamps[role] = stamp_of(self.records.read_stamped(record, role, files[role]))
            except (BadSampleError, NoDataError):
                stamps |= {role: 0} if needs_files else {}
        return [stamps] * len(variants)


class SweptSample(NamedTuple):
    """What a writer needs of a sample. It travels beside the batch, so no model can change it.

    Attributes:
        store: The name of the store that it is for.
        record: Its number in that store's `SweptDataset`.
        sample_id: Its id.
        fields: What `encode_fields` made of those of its fields that are stored.
        stamps: Those of what it was made of.
        signature: That of what the model is given.
        too_large: The fields that a transform added, and that are left out for their size.
        needs_images: Whether a transform that fails without images has changed its live fields.
    """

    store: str
    record: int
    sample_id: str
    fields: bytes
    stamps: Stamps
    signature: bytes
    too_large: list[str]
    needs_images: bool


class SweptDataset(BatchedDataset, DatasetWrapper):
    """A record for each variant of each inner record, or for each of their distinct captions.

    Attributes:
        inner: The split's records, as training has them.
        variants: What makes the samples.
        per_caption: Whether they are captions alone.
        transforms: Those that they go through.
        runs_code: Whether the user's code shapes what the model is given.
        may_mix: Whether a transform may carry what is not given into the fields that are.
        store: The name of their store, while a writer wants a `SweptSample` of each.
        excluded: The ids of the samples that the sweep passes over.
        unstored: The fields beside the images that are not worth storing. It is None if the store
            cannot stand in for the data, and so needs only numbers and strings.
    """

    def __init__(
        self, inner: RecordDataset, count: int, fields: Fields, pipeline: Pipeline
    ) -> None:
        self.inner, self.fields, self.pipeline = inner, fields, pipeline
        self.per_caption, steps = is_per_caption(inner, fields), pipeline.of_variants(count)
        self.transforms: list[Transform] = list(steps)
        self._on_captions = OnCaptions([step for step in steps if step in pipeline.on_captions])
        is_apart = fields is not None and not self.per_caption
        self.may_mix = is_apart and bool(self._on_captions.steps)
        self._has_live_captions = not has_captions(fields) and has_live_fields(inner)
        if self.per_caption:
            inner, count = DistinctCaptions(inner, fields, pipeline), 0
            self.transforms = [OnCaptions(pipeline.on_captions)] if pipeline.on_captions else []
        elif self.may_mix and self._has_live_captions:
            self.transforms = [Watching(steps)]
        rewrites = pipeline.caption_transform and count and has_captions(fields)
        self.runs_code = bool(self.transforms or rewrites)
        self.variants = Variants(inner, count, fields)
        super().__init__(inner.storage, {"": self.variants.records})
        self.index_skips, self._lit_held_out = inner.index_skips, self.inner._lit_held_out
        self.store: str | None = None
        self.excluded: frozenset[str] = frozenset()
        self.unstored: tuple[str, ...] | None = None

    def for_store(self, name: str) -> Self:
        """Return a copy that adds a `SweptSample` to each sample."""
        own = copy.copy(self)
        own.store = name
        return own

    def __len__(self) -> int:
        return len(self.variants.records) * self.variants.per_record

    @override
    def locate(self, record: int) -> tuple[RecordDataset, int]:
        return self.variants.records, record // self.variants.per_record

    def groups(self) -> Groups:
        """Return the inner groups, with each record's variants in a row."""
        count = self.variants.per_record
        return {
            name: (np.asarray(group, np.int64)[:, None] * count + np.arange(count)).reshape(-1)  # type: ignore[misc]
            for name, group in self.variants.records.groups().items()
        }

    @override
    def records_to_search(self, ids: Collection[str]) -> Iterable[int]:
        count, records = self.variants.per_record, records_named(self.variants.records, ids)
        return (record * count + variant for record in records for variant in range(count))

    @override
    def group_batch_sizes(self, batch_size: int) -> dict[str, int]:
        return self.variants.records.group_batch_sizes(batch_size)

    @override
    def describe_batch(self, records: list[int], rngs: Generators) -> Iterator[Outcome]:
        own, variants = (each.tolist() for each in np.divmod(records, self.variants.per_record))
        for record, made in zip(
            records, self.variants.describe_batch(own, variants, rngs), strict=True
        ):
            yield or_error(self._with_last_step, record, *made) if isinstance(made, tuple) else made

    def _with_last_step(self, record: int, sample: Sample, stamps: Stamps) -> Sample:
        own = record // self.variants.per_record
        if (fields := self.fields) is not None:
            stamps = self._needed_stamps(own, stamps)
            if not self.transforms:  # Spare the pixel work that nothing needs.
                deferred = {name for name, value in sample.items() if isinstance(value, Deferred)}
                sample = {n: v for n, v in sample.items() if n in fields or n not in deferred}
        last: Callable[[Sample], Sample] = _unmarked
        if self.store is not None:
            last = partial(self._swept, record, stamps, dict(sample))
        sample[AFTER_TRANSFORMS] = [*sample.get(AFTER_TRANSFORMS, ()), last]
        return sample

    def _needed_stamps(self, record: int, stamps: Stamps) -> Stamps:
        """Leave out what the given fields cannot rest on."""
        needed = {role: stamp for role, stamp in stamps.items() if is_needed(role, self.fields)}
        if self.may_mix:
            stamps = stamps | value_stamps(self.variants.records, record, with_captions=True)
            needed |= {_INDIRECT + role: s for role, s in stamps.items() if role not in needed}
        return needed

    def _swept(self, record: int, stamps: Stamps, loaded: Sample, sample: Sample) -> Sample:
        """Add a `SweptSample`, given the sample before and after the transforms."""
        name, needs_images = self.sample_id(record), NEEDS_IMAGES in sample
        sample = _unmarked(sample)
        added = sample.keys() - loaded.keys() - {"sample_id", "source"} - {*(self.fields or ())}
        stored = self._stored_fields(sample)
        if added and self._has_live_captions:  # Training makes those anew that need no image.
            live = {"sample_id": name} | self.pipeline.added_fields | loaded
            anew = added.intersection(self._on_captions.seeded(live))
            stored = {field: value for field, value in stored.items() if field not in anew}
        too_large = [n for n in added & stored.keys() if _count_of(stored[n]) > LARGEST_UNASKED]
        stored = {field: value for field, value in stored.items() if field not in too_large}
        try:
            fields = encode_fields(stored)
        except TypeError as error:
            raise LitDataError(
                f"A field of {name!r} is not plain: {error}. Let `transform` add only tensors, "
                "numbers, strings, and lists or dictionaries of those."
            ) from error
        signed = self.fields and [*self.fields, *added & stored.keys()]
        parts = fields, stamps, sign(sample, signed, self.pipeline), too_large, needs_images
        return sample | {SWEPT_FIELD: SweptSample(str(self.store), record, name, *parts)}

    def _stored_fields(self, sample: Sample) -> Sample:
        """Choose what a batch without images needs, and cannot take from the data."""
        if self.per_caption:
            return {}
        left_out = {"sample_id", "source", *self.pipeline.layout.pixels, *(self.unstored or ())}
        if self.fields is not None:  # What the model was not given may change under the store.
            live = CAPTION_FIELDS if self._has_live_captions else ()
            label = ["label"] if self.inner._lit_classes else []
            left_out |= {*live, *label, "meta", *DEGRADED_FIELDS} - {*self.fields}
        fields = {name: value for name, value in sample.items() if name not in left_out}
        if self.unstored is None:
            fields = {n: v for n, v in fields.items() if isinstance(v, str | int | float)}
        if isinstance(meta := fields.get("meta"), dict):
            fields["meta"] = {name: masked(value) for name, value in meta.items()}
        return fields


def _unmarked(sample: Sample) -> Sample:
    sample.pop(NEEDS_IMAGES, None)
    return sample


def sign(sample: Sample, fields: Fields, pipeline: Pipeline) -> bytes:
    """Return the signature of some fields of a sample that has been through the transforms."""
    given = {n: v for n, v in sample.items() if n != "source" and (fields is None or n in fields)}
    for name, value in given.items():
        if isinstance(value, Views | MaskDistances):
            pixels = finished(value)
            given[name] = np.moveaxis(pixels, -1, -3) if name in pipeline.layout.pixels else pixels
    return signature_of(given, pipeline.layout, hash_key(sample["sample_id"]))


def _count_of(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_count_of, value.values() if isinstance(value, Mapping) else value))
    return int(np.prod(getattr(value, "shape", ())))
