"""What a row becomes: a captioned image at its bucket's size, with whatever else is asked for."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from lit_data.arrays import Size, SourceImage, size_of
from lit_data.datasets.base import Sample
from lit_data.datasets.mixins import PairedTransformMixin
from lit_data.errors import BadSampleError
from lit_data.families.super_resolution.buckets import Bucket
from lit_data.families.super_resolution.entries import JsonlEntry
from lit_data.families.super_resolution.pairs import Pairs
from lit_data.families.super_resolution.settings import Settings
from lit_data.families.super_resolution.stored import Latents, TextFeatures
from lit_data.readers.images.decode import lazy_image, lazy_image_for
from lit_data.readers.images.orientation import require_upright_bucket
from lit_data.sources.captions import may_mirror
from lit_data.sources.probing import trusts_sizes
from lit_data.storage.files import Blob, Storage
from lit_data.transforms.geometry import CENTER, Place, covering_size, crop_rect
from lit_data.views.description import Degraded, View, covering
from lit_data.views.in_worker import as_array


class AspectDraws(NamedTuple):
    """A sample's random choices, but for its degradation.

    Attributes:
        place: Where the crop lies.
        flip: Whether the image is mirrored.
        short: Whether the short caption is wanted.
        length: How much of the long caption is kept, as `choose_caption` takes it.
        caption: A uniform draw among a row's captions, or None for the likeliest.
    """

    place: Place
    flip: bool
    short: bool
    length: float | None
    caption: float | None


class AspectRecipe(PairedTransformMixin):
    """Describes samples. A few `examples`, and `path_of` each, show where stored files lie."""

    def __init__(
        self,
        storage: Storage,
        settings: Settings,
        examples: Sequence[JsonlEntry],
        path_of: Callable[[int], str],
    ) -> None:
        self.storage, self.settings, self.flip = storage, settings, settings.flip
        self.notes: dict[str, str] = {}
        self.latents: Latents | None = None
        self.text_features: TextFeatures | None = None
        self.pairs: Pairs | None = None
        if settings.latents:
            self.latents = Latents(storage, settings.latents, examples)
            self.notes["latents"] = str(self.latents.location)
        if folder := settings.text_features:
            length, odds = settings.max_text_length, settings.short_caption_probability
            self.text_features = TextFeatures(storage, folder, examples, length, odds)
            self.notes["text features"] = str(self.text_features.location)
        if settings.load_images and (folder := settings.low_quality_root):
            named = [(entry.image_path, path_of(n)) for n, entry in enumerate(examples)]
            self.pairs = Pairs(storage, folder, named)
            settings.require_multiples_of(self.pairs.scale)
            self.notes["low-quality images"] = str(self.pairs)

    def without_augmentation(self) -> Self:
        """Return the recipe that evaluation would have for the same files."""
        plain = copy.copy(self)
        plain.settings, plain.flip = self.settings.for_evaluation(), False
        return plain

    def draw(self, rng: np.random.Generator) -> AspectDraws:
        """Make every draw, used or not, so that one option never changes another's outcome."""
        settings = self.settings
        top, left, coin, length = rng.random(4).tolist()
        # Stored features are those of whole captions.
        varies = settings.vary_caption_length and not self.text_features
        return AspectDraws(
            place=(top, left)
            if settings.training and settings.crop in ("random", "patch")
            else CENTER,
            flip=self.draw_flip(rng),
            short=coin < settings.short_caption_probability,
            length=length if varies else None,
            caption=coin if settings.training and not self.text_features else None,
        )

    def open(
        self, blob: Blob, bucket: Bucket, ratio: float, size: Size | None = None
    ) -> SourceImage:
        """Open an upright image, in full if its own pixels count. `ratio` chose its bucket."""
        if self.pairs or self.settings.crop == "patch":
            image = lazy_image(blob, size=size, upright=True)
        else:
            image = lazy_image_for(self.storage, blob, bucket.size, size)
        if len(self.settings.buckets) > 1 and trusts_sizes(self.storage):
            require_upright_bucket(blob, size_of(image), (ratio, bucket.ratio))
        return image

    def describe(
        self,
        entry: JsonlEntry,
        bucket: Bucket,
        read_image: Callable[[], SourceImage],
        caption: Callable[[AspectDraws], str],
        rng: np.random.Generator,
    ) -> Sample:
        """Return the image or its latents, a low-quality copy, the caption and the bucket."""
        draws = self.draw(rng)
        sample: Sample
        if self.latents:
            sample = {"latents": self.latents.read(entry, bucket.scales)}
        else:
            sample = self._fitted(entry, read_image(), bucket, draws.place)
        text = caption(draws)
        if draws.flip and may_mirror(self.storage.rules, text):
            sample = self.mirrored(sample, ["image", "low_quality"])
        if self.pairs:
            sample["degradation"] = {}
        elif self.settings.degradation:
            drawn = self.settings.degradation.draw(rng)
            noise = drawn.draw_noise(bucket.size, rng)
            sample["low_quality"] = Degraded(sample["image"], drawn, noise, self.settings.enlarge)
            sample["degradation"] = drawn.as_fields()

        sample["caption"] = text
        if self.text_features:
            sample |= self.text_features.read(entry, draws.short)
        sample["bucket"] = bucket.ratio
        if bucket.scales:
            sample["scale_schedule"] = list(bucket.scales)
        return sample

    def _fitted(
        self, entry: JsonlEntry, image: SourceImage, bucket: Bucket, place: Place
    ) -> Sample:
        crop, size = self.settings.crop, bucket.size
        self._require_fitting(entry.image_path, image, bucket)
        if self.pairs:
            target, low = self.pairs.views(entry.image_path, image, size, crop, place)
            if self.settings.enlarge:  # A view is resized once, so the small step is taken here.
                low = View.of(as_array(low.alone()), size, "bilinear")
            return {"image": target.alone(), "low_quality": low.alone()}
        if crop == "patch":
            view = View.of(image, window=crop_rect(size_of(image), size, place))
        elif crop == "none":
            view = View.of(image, size, "lanczos")
        else:
            view = covering(image, size, "lanczos", place)
        return {"image": view.alone()}

    def _require_fitting(self, name: str, image: SourceImage, bucket: Bucket) -> None:
        (height, width), crop = size_of(image), self.settings.crop
        if crop == "patch" and (height < bucket.size[0] or width < bucket.size[1]):
            raise BadSampleError(name, "image smaller than its patch", f"it is {width} x {height}")
        # Enlarging a sliver until it covers the bucket could take all the memory there is.
        covered = math.prod(covering_size((height, width), bucket.size))
        if crop in ("center", "random") and covered > self.storage.max_pixels:
            detail = f"{width} x {height} would be over `max_pixels` once it covers its bucket"
            raise BadSampleError(name, "image too large for its bucket", detail)
