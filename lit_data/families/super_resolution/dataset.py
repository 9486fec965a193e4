"""The dataset of both DataModules."""

import math
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array, size_of
from lit_data.datasets.base import RecordDataset, Sample
from lit_data.datasets.mixins import ImageReaderMixin, PairedTransformMixin
from lit_data.errors import BadSampleError
from lit_data.families.super_resolution.buckets import Bucket, nearest
from lit_data.families.super_resolution.entries import JsonlEntry, choose_caption
from lit_data.families.super_resolution.records import JsonlRecords
from lit_data.families.super_resolution.settings import Settings
from lit_data.families.super_resolution.stored import Latents, TextFeatures
from lit_data.plans.base import Plan
from lit_data.plans.buckets import BucketPlan, Groups
from lit_data.transforms.degradation import degrade
from lit_data.transforms.geometry import cover_and_crop, covering_size
from lit_data.transforms.resizing import resize

_CENTER = (0.5, 0.5)


class AspectDraws(NamedTuple):
    """A sample's random choices, but for its degradation.

    Attributes:
        place: Where the crop lies, as `cover_and_crop` takes it.
        flip: Whether the image is mirrored.
        short: Whether the short caption is wanted.
        length: How much of the long caption is kept, as `choose_caption` takes it.
    """

    place: tuple[float, float]
    flip: bool
    short: bool
    length: float | None


class AspectDataset(ImageReaderMixin, PairedTransformMixin, RecordDataset):
    """A captioned image at its bucket's size, with whatever else the settings ask for."""

    def __init__(self, records: JsonlRecords, settings: Settings) -> None:
        super().__init__(records.storage)
        self.records = records
        self.settings = settings
        self.flip = settings.flip
        self.latents: Latents | None = None
        self.text_features: TextFeatures | None = None
        if settings.latents:
            self.latents = Latents(self.storage, settings.latents, records.examples())
            self.notes["latents"] = str(self.latents.location)
        else:
            self.notes["images"] = str(records.images)
        if folder := settings.text_features:
            length, odds = settings.max_text_length, settings.short_caption_probability
            self.text_features = TextFeatures(
                self.storage, folder, records.examples(), length, odds
            )
            self.notes["text features"] = str(self.text_features.location)
        self.notes |= records.notes()

    def __len__(self) -> int:
        return len(self.records)

    def sample_id(self, record: int) -> str:
        """Return `<file name>:<line number from 1>`."""
        return self.records.name(record)

    def groups(self) -> Groups:
        """Return the records by their bucket's ratio."""
        return {str(bucket.ratio): span for bucket, span in self.records.by_bucket().items()}

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return a plan in which each record comes up once a pass."""
        return BucketPlan(self.groups(), batch_size, seed, synced=self.settings.sync_buckets)

    def fingerprint(self) -> str:
        """Cover the images' names too, as the ids say only how many lines each file has."""
        return f"{super().fingerprint()}{self.records.checksum():016x}"

    def load(self, record: int, rng: np.random.Generator) -> Sample:
        """Return the image or its latents, a degraded copy, the caption and the bucket."""
        entry, bucket = self.records.entry(record), self.records.bucket(record)
        draws = self.draw(rng)

        sample: Sample
        if self.latents:
            sample = {"latents": self.latents.read(entry, bucket.scales)}
        else:
            sample = {"image": self._fitted_image(entry, bucket, draws.place)}
        if draws.flip:
            sample = self.mirrored(sample, ["image"])
        if self.settings.degradation:
            drawn = self.settings.degradation.draw(rng)
            sample["low_quality"] = degrade(sample["image"], drawn, rng)
            sample["degradation"] = drawn.as_fields()

        sample["caption"] = choose_caption(entry, draws.short, draws.length)
        if self.text_features:
            sample |= self.text_features.read(entry, draws.short)
        sample["bucket"] = bucket.ratio
        if bucket.scales:
            sample["scale_schedule"] = list(bucket.scales)
        return sample

    def draw(self, rng: np.random.Generator) -> AspectDraws:
        """Make every draw, used or not, so that one option never changes another's outcome."""
        settings = self.settings
        top, left, coin, length = rng.random(4).tolist()
        # Stored features are those of whole captions.
        varies = settings.vary_caption_length and not self.text_features
        return AspectDraws(
            place=(top, left) if settings.crop == "random" else _CENTER,
            flip=self.draw_flip(rng),
            short=coin < settings.short_caption_probability,
            length=length if varies else None,
        )

    def _fitted_image(self, entry: JsonlEntry, bucket: Bucket, place: tuple[float, float]) -> Array:
        path = self.records.images.of(entry.image_path)
        image = self.read_image_for(path, bucket.size)
        (height, width), table = size_of(image), self.records.buckets
        ratios = [height / width]
        if self.storage.reduced_jpeg:  # It rounds each side up.
            ratios += [(height - 1) / width, height / max(width - 1, 1)]
        if math.isnan(entry.ratio) and bucket not in [table[n] for n in nearest(table, ratios)]:
            remedy = "give its line an `h_div_w`, or touch the JSONL file to index it again"
            raise BadSampleError(path, "image changed since indexing", remedy)
        if self.settings.crop == "none":
            return resize(image, bucket.size, "lanczos", planar=True)
        # Enlarging a sliver until it covers the bucket could take all the memory there is.
        if math.prod(covering_size((height, width), bucket.size)) > self.storage.max_pixels:
            detail = f"{width} x {height} would be over `max_pixels` once it covers its bucket"
            raise BadSampleError(path, "image too large for its bucket", detail)
        return cover_and_crop(image, bucket.size, "lanczos", place)
