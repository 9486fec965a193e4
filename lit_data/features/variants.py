"""Making the very sample that a store's row is of, in a sweep and in training alike.

Such a sample is a *variant*: a draw that its id and a number decide. It comes with the stamps of
what it was made of.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from typing_extensions import override

from lit_data.datasets.base import (
    AFTER_TRANSFORMS,
    CAPTION_FIELDS,
    Fields,
    RecordDataset,
    Sample,
    Transform,
    has_captions,
)
from lit_data.datasets.mixins import PairedTransformMixin
from lit_data.datasets.wrapper import DatasetWrapper
from lit_data.errors import BadSampleError, LitDataError, NoDataError, or_error
from lit_data.features.captions import (
    DistinctCaptions,
    OnCaptions,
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


def is_needed(role: str, fields: Fields) -> bool:
    """Tell whether some fields may rest on the file or the value that has a role."""
    return fields is None or any(name.startswith(role.partition(" ")[0]) for name in fields)


def have_changed(stored: Stamps, present: Stamps) -> bool:
    """Compare the stamps of the roles that two samples both have."""
    return any(present.get(role, stamp) != stamp for role, stamp in stored.items())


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

    def describe(
        self, record: int, variant: int, rng: np.random.Generator
    ) -> tuple[Sample, Stamps]:
        """Describe a variant and stamp what that reads. It leaves `rng` as the variant's generator.

        The user's transforms go on to draw from it, and so do what they did in the sweep.
        """
        name = self.records.sample_id(record)
        own = keyed_generator("variant", name, variant) if self.count else None
        rng.bit_generator.state = (own or evaluation_generator(name)).bit_generator.state
        with taking_stamps() as read:
            sample = self._makers[variant % 2].describe_record(record, rng)
        if (files := self.records.stamped_files(record)) is None:
            stamps = {name: stamp_of_value(value) for name, value in flattened(sample)}
        else:
            found = {role: read.get(role, read.get(path)) for role, path in files.items()}
            stamps = {role: stamp for role, stamp in found.items() if stamp is not None}
            stamps |= self.value_stamps(record)
        return sample | {"variant": variant} if self.count else sample, stamps

    def value_stamps(self, record: int) -> Stamps:
        """Stamp a record's `stamped_values`."""
        values = self.records.stamped_values(record)
        return {role: stamp_of_value(value) for role, value in values.items()}

    def are_stale(self, record: int, stored: Sequence[Stamps], *, needs_files: bool) -> list[bool]:
        """Read what a record is made of, and tell for each variant's stamps whether they differ.

        A file that cannot be read has changed only if the run `needs_files`.
        """
        if (files := self.records.stamped_files(record)) is None:
            made = (
                or_error(self.describe, record, n, keyed_generator()) for n in range(len(stored))
            )
            pairs = zip(stored, made, strict=True)
            return [
                isinstance(now, BadSampleError) or have_changed(old, now[1]) for old, now in pairs
            ]
        stamps = self.value_stamps(record)
        for role in files.keys() & {role for each in stored for role in each}:
            try:
                stamps[role] = stamp_of(self.records.read_stamped(record, role, files[role]))
            except (BadSampleError, NoDataError):
                stamps |= {role: 0} if needs_files else {}
        return [have_changed(each, stamps) for each in stored]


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
    """

    store: str
    record: int
    sample_id: str
    fields: bytes
    stamps: Stamps
    signature: bytes
    too_large: list[str]


class SweptDataset(DatasetWrapper):
    """A record for each variant of each inner record, or for each of their distinct captions.

    Attributes:
        inner: The split's records, as training has them.
        variants: What makes the samples.
        per_caption: Whether they are captions alone.
        transforms: Those that they go through.
        store: The name of their store, while a writer wants a `SweptSample` of each.
        unstored: The fields beside the images that are not worth storing. It is None if the store
            cannot stand in for the data, and so needs only numbers and strings.
    """

    def __init__(
        self, inner: RecordDataset, count: int, fields: Fields, pipeline: Pipeline
    ) -> None:
        self.inner, self.fields, self.pipeline = inner, fields, pipeline
        self.per_caption, self._has_live_fields = (
            is_per_caption(inner, fields),
            has_live_fields(inner),
        )
        self.transforms: list[Transform] = [*pipeline.of_variants(count)]
        if self.per_caption:
            inner, count = DistinctCaptions(inner, fields, pipeline), 0
            self.transforms = [OnCaptions(pipeline.augmenting)] if pipeline.augmenting else []
        self.variants = Variants(inner, count, fields)
        super().__init__(inner.storage, {"": self.variants.records})
        self.index_skips = inner.index_skips
        self.store: str | None = None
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
    def group_batch_sizes(self, batch_size: int) -> dict[str, int]:
        return self.variants.records.group_batch_sizes(batch_size)

    @override
    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        own, variant = divmod(record, self.variants.per_record)
        sample, stamps = self.variants.describe(own, variant, rng)
        if (fields := self.fields) is not None:
            stamps = self._needed_stamps(own, stamps, sample)
            if not self.transforms:  # Spare the pixel work that nothing needs.
                sample = {
                    n: v for n, v in sample.items() if n in fields or not isinstance(v, Deferred)
                }
        if self.store is not None:
            add = partial(self._with_swept_sample, record, stamps, set(sample))
            sample[AFTER_TRANSFORMS] = [*sample.get(AFTER_TRANSFORMS, ()), add]
        return sample

    def _needed_stamps(self, record: int, stamps: Stamps, sample: Sample) -> Stamps:
        """Leave out what the given fields cannot rest on. A transform may join any two images."""
        files = self.variants.records.stamped_files(record)
        if files is None and not sample.keys() >= {*(self.fields or ())}:
            return stamps
        joined = files if files and self.transforms else ()
        return {
            role: stamp
            for role, stamp in stamps.items()
            if role in joined or is_needed(role.partition(".")[0], self.fields)
        }

    def _with_swept_sample(
        self, record: int, stamps: Stamps, own: set[str], sample: Sample
    ) -> Sample:
        name, (stored, too_large) = self.sample_id(record), self._stored_fields(sample, own)
        try:
            fields = encode_fields(stored)
        except TypeError as error:
            raise LitDataError(
                f"A field of {name!r} is not plain: {error}. Let `transform` add only tensors, "
                "numbers, strings, and lists or dictionaries of those."
            ) from error
        signature = sign(sample, self.fields, self.pipeline)
        swept = SweptSample(str(self.store), record, name, fields, stamps, signature, too_large)
        return sample | {SWEPT_FIELD: swept}

    def _stored_fields(self, sample: Sample, own: set[str]) -> tuple[Sample, list[str]]:
        """Choose what a batch without images needs, given the fields that no transform added."""
        left_out = {"sample_id", "source", *self.pipeline.layout.pixels, *(self.unstored or ())}
        if self.fields is not None:  # What the model was not given may change under the store.
            live = CAPTION_FIELDS if self._has_live_fields and not has_captions(self.fields) else ()
            left_out |= {*live, "meta", *DEGRADED_FIELDS, *sample.keys() - own} - {*self.fields}
        fields = {name: value for name, value in sample.items() if name not in left_out}
        if self.unstored is None:
            fields = {n: v for n, v in fields.items() if isinstance(v, str | int | float)}
        if isinstance(meta := fields.get("meta"), dict):
            fields["meta"] = {name: masked(value) for name, value in meta.items()}
        unasked = fields.keys() - own if self.fields is None else ()
        too_large = [name for name in unasked if _count_of(fields[name]) > LARGEST_UNASKED]
        return {n: value for n, value in fields.items() if n not in too_large}, too_large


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
