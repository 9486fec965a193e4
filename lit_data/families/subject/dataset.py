"""From a record to an image, its subjects and its prompt."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, in_slots
from lit_data.datasets.base import RecordDataset, Sample
from lit_data.datasets.mixins import ImageReaderMixin, TarReaderMixin
from lit_data.datasets.sharded import Window
from lit_data.families.subject.cutouts import (
    Backgrounds,
    SubjectDraws,
    augmented,
    on_background,
    on_white,
)
from lit_data.families.subject.prompts import PromptWriter
from lit_data.families.subject.records import IndexedRecords, SubjectRecords
from lit_data.families.subject.scan import BadSample, Scanner, SelectedSample
from lit_data.families.subject.selection import Box, Frame, Subject
from lit_data.plans.base import Plan
from lit_data.plans.seeding import hash_key
from lit_data.storage.files import changed_during_run
from lit_data.storage.packed import PackedIndex
from lit_data.transforms.geometry import CENTER, Place
from lit_data.transforms.masks import fill_holes


class SubjectOptions(NamedTuple):
    """What is made of each record. The attributes are the DataModule's arguments."""

    subject_size: int
    max_subjects: int
    backgrounds: Backgrounds | None
    prompts: PromptWriter
    augment: bool


class SampleDraws(NamedTuple):
    """All that is random about a sample: where its square lies, and each slot's own draws."""

    place: Place
    subjects: list[SubjectDraws]


class SubjectDataset(TarReaderMixin, ImageReaderMixin, RecordDataset):
    """A record is a sample that the filter accepts."""

    allow_pipes = Scanner.allow_pipes
    overlaps_reads = True

    def __init__(
        self,
        records: SubjectRecords,
        options: SubjectOptions,
        *,
        training: bool,
        shard_window: Window,
    ) -> None:
        super().__init__(records.scanner.storage)
        self.records = records
        self.shards = records.shards
        self.framing = records.scanner.framing
        self.options = options
        self.training = training
        self.shard_window = shard_window
        self.left_out, self.notes, self.index_skips = records.left_out, records.notes, records.bad

    def __len__(self) -> int:
        return len(self.records)

    @override
    def shard_path(self, shard: int) -> str:
        return self.shards.path(shard)

    def sample_id(self, record: int) -> str:
        """Return the shard's name and the sample's key."""
        shard, found = self.records.locate(record)
        return f"{self.shards.name(shard)}/{found.key}"

    @override
    def plan(self, batch_size: int, seed: int) -> Plan:
        return self.records.plan(batch_size, seed, self.shard_window)

    def fingerprint(self) -> str:
        """Cover the shards' names and the filter. Unlike the default, it opens no shard."""
        thresholds = map(str, self.records.scanner.thresholds)
        return f"{hash_key(*self.shards.names(), *thresholds):016x}"

    @override
    def faults(self) -> Iterable[tuple[str, str]]:
        return self.records.faults()

    def without_augmentation(self) -> Self:
        """Return the records with the middle square, and their subjects as they are."""
        plain = copy.copy(self)
        plain.training = False
        return plain

    @override
    def load(self, record: int, rng: np.random.Generator) -> Sample:
        place: Place = (rng.random(), rng.random()) if self.training else CENTER
        augment = self.training and self.options.augment
        subject_draws = [SubjectDraws.draw(rng, augment) for _ in range(self.options.max_subjects)]
        return self.make(record, SampleDraws(place, subject_draws))

    def make(self, record: int, draws: SampleDraws) -> Sample:
        """Crop the square, write the prompt, then mask and cut out each subject."""
        shard, found = self.records.locate(record)
        if isinstance(found, BadSample):
            raise found.error()
        frame, subjects = self._frame(found, draws.place)
        image, ids = self._read(shard, found)
        image, ids = frame.image(image), frame.ids(ids)

        slots, side = self.options.max_subjects, self.options.subject_size
        labels = [subject.label for subject in subjects[:slots]]
        prompt = self.options.prompts.write(found.caption, labels, found.key)
        subjects = subjects[: len(prompt.positions)]

        masks = np.zeros((slots, *ids.shape), bool)
        images = np.zeros((slots, side, side, 3), np.uint8)
        for slot, subject in enumerate(subjects):
            fill_holes(ids == subject.id, out=masks[slot])
            images[slot] = self._cut_out(image, masks[slot], subject.box, draws.subjects[slot])

        boxes = np.array([subject.box for subject in subjects], np.float32) / len(image)
        token_mask = np.zeros(len(prompt.tokens), bool)
        token_mask[prompt.positions] = True
        return {
            "image": image,
            "prompt": prompt.text,
            "tokens": prompt.tokens,
            "segmentation": ids[None].astype(np.int32),
            "subject_images": images,
            "subject_masks": masks,
            "subject_boxes": in_slots(boxes, slots),
            "subject_valid": np.arange(slots) < len(subjects),
            "subject_labels": labels[: len(subjects)],
            "subject_token_index": in_slots(np.array(prompt.positions, np.int64), slots),
            "subject_token_mask": token_mask,
        }

    @override
    def feature_identity(self, record: int) -> Sequence[Any]:
        found = self.records.locate(record)[1]
        if isinstance(found, BadSample):
            return ()
        return found.caption, found.size, [(s.label, s.box, s.id) for s in found.subjects]

    @override
    def identity_indexes(self) -> Sequence[PackedIndex]:
        return [self.records.index] if isinstance(self.records, IndexedRecords) else []

    def _frame(self, found: SelectedSample, place: Place) -> tuple[Frame, list[Subject]]:
        frame = self.framing.frame(found.size, found.bounds, place)
        if subjects := self.framing.usable_subjects(frame, found.subjects):
            return frame, subjects
        # A box on a limit can round the other way here, so take the square that the scan accepted.
        frame = self.framing.frame(found.size, found.bounds, CENTER)
        return frame, self.framing.usable_subjects(frame, found.subjects)

    def _read(self, shard: int, found: SelectedSample) -> tuple[Array, Array]:
        tar = self.shard_path(shard)
        if self._tars.revision(tar) != self.records.scanner.revision(shard):
            raise changed_during_run(tar)  # The offsets are those of the revision that was scanned.
        image, ids = self.read_member(shard, found.image), self.read_member(shard, found.ids)
        return self.decode_image(image, size=found.size), self.read_map(ids, "ids")

    def _cut_out(self, image: Array, mask: Array, box: Box, draws: SubjectDraws) -> Array:
        x0, y0, x1, y1 = box
        pixels, mask = image[y0:y1, x0:x1], mask[y0:y1, x0:x1]
        if backgrounds := self.options.backgrounds:
            background = backgrounds.square(draws.background, draws.background_crop)
            cutout = on_background(pixels, mask, background, draws.position)
        else:
            cutout = on_white(pixels, mask)
        return augmented(cutout, draws, self.options.subject_size)
